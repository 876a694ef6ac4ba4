"""The handles that users hold: a trial, its checkpoints and its storage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trialstore._backends.base import Folder
from trialstore._checks import check_count, check_name
from trialstore._errors import MisuseError, RestoreError
from trialstore._run.hooks import Referee
from trialstore._storage import background, states
from trialstore._storage.base import Name, file_name
from trialstore._storage.meta import BaseMetaStorage, plain_json
from trialstore._storage.storages import FolderStorage, load_onto
from trialstore._store.record import KEY, Record
from trialstore._store.trial_dir import Slot, pin_file

if TYPE_CHECKING:
    from trialstore._format.devices import Device
    from trialstore._run.run import Run
    from trialstore._store.claim import Owner

T = TypeVar("T")


class TrialStorage(FolderStorage):
    """A trial's folder as a storage. Its checkpoints can be read, but only a run writes them."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot.folder, slot.home.allow_pickle)
        self._slot = slot
        self._fence: Owner | None = None  # set while a run owns the trial through this handle

    @property
    def meta(self) -> BaseMetaStorage:  # type: ignore[override]
        return _TrialMeta(self)

    @property
    def _via(self) -> Folder | None:
        return None if self._fence is None else self._fence.lease.folder

    def _is_checkpoint(self, file: str) -> bool:
        return states.step_of(file) is not None

    def _may_be_foreign(self, file: str) -> bool:
        return not self._is_checkpoint(file)

    def _target(self, name: Name) -> str:
        if self._is_checkpoint(file := file_name(name)):
            raise MisuseError(f"{name!r} is a checkpoint's name, which only a run may write.")
        return file

    def set_base(self, folder: Any) -> None:
        raise MisuseError("A trial's storage stays in its folder. Open a FileStateStorage instead.")


class _TrialMeta(BaseMetaStorage):
    """The user's part of a trial's meta.json."""

    def __init__(self, storage: TrialStorage) -> None:
        self._storage, self._slot = storage, storage._slot

    def load(self) -> dict[str, Any]:
        return self._slot.user_data()

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        with self._slot.editing(self._storage._via) as (data, _):
            yield data
            if KEY in data:
                raise MisuseError(f"The key {KEY!r} is reserved in a trial's metadata.")
            data.update(plain_json(data))
            if self._storage._fence is not None:
                self._storage._fence.check()


class Trial:
    """A live view of a trial's folder. It creates nothing until it is written to."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self.id = slot.id
        self.storage = TrialStorage(slot)

    def __repr__(self) -> str:
        return f"<Trial {self._slot.folder.label}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and other._slot.folder.label == self._slot.folder.label

    def __hash__(self) -> int:
        return hash(self._slot.folder.label)

    def _record(self) -> Record:
        background.wait_for(self._slot.folder)
        return self._slot.current()

    @property
    def path(self) -> Path | None:
        """The trial's folder; None in memory."""
        return None if self._slot.folder.path is None else Path(self._slot.folder.path)

    @property
    def status(self) -> str:
        """new, running, paused, interrupted, complete, pruned or failed."""
        return self._record().status

    @property
    def reason(self) -> str | None:
        """Why it is paused, interrupted, pruned or failed."""
        return self._record().reason

    @property
    def traceback(self) -> str | None:
        """Of the exception that failed it."""
        return self._record().traceback

    @property
    def step(self) -> int:
        """The last step that was checkpointed, or 0."""
        return self._record().progress.step

    @property
    def value(self) -> Any:
        """What the objective returned, or else the last value reported, or else None."""
        return self._record().value

    @property
    def params(self) -> dict[str, Any]:
        return self._record().params

    @property
    def history(self) -> dict[int, float]:
        """Step to value."""
        return self._record().progress.history

    @property
    def metrics(self) -> dict[int, dict[str, float]]:
        """Step to the other numbers reported in it, by name."""
        return self._record().progress.metrics

    @property
    def ancestry(self) -> list[tuple[str, int]]:
        """The trial and step that it was forked from, then that trial's, and so on."""
        found: list[tuple[str, int]] = []
        parent = self._record().parent
        while parent is not None and parent not in found:
            found.append(parent)
            parent = Slot(self._slot.home, parent[0]).stored().parent
        return found

    def checkpoints(self) -> list[Checkpoint]:
        """Those that are kept, oldest first."""
        background.wait_for(self._slot.folder)
        steps = self._slot.steps()
        history = self.history  # read second, so that it covers them all
        return [Checkpoint(self, step, history.get(step)) for step in steps]

    def _with_step(self, step: int | None, use: Callable[[int], T]) -> T:
        """Call `use` with `step`, or with the newest step even while retention moves on."""
        step = None if step is None else check_count(step, "A step", 0)
        background.wait_for(self._slot.folder)
        tried = None
        while True:
            chosen = step if step is not None else max(self._slot.steps(), default=None)
            if chosen is None or chosen == tried:
                raise self._slot.missing(step)
            try:
                return use(chosen)
            except FileNotFoundError:
                tried = chosen

    def load(self, step: int | None = None, device: Device | None = None) -> Any:
        """A checkpoint's state, by default the newest: each tracked object's under its name."""
        folder, allow_pickle = self._slot.folder, self._slot.home.allow_pickle

        def load(step: int) -> Any:
            file = states.step_file(step)
            return load_onto(device, folder, file, allow_pickle=allow_pickle, foreign=False)

        return self._with_step(step, load)

    def fork(self, new_id: str | int, step: int | None = None) -> Trial:
        """A new, paused trial that continues from a checkpoint. No tensor data is copied."""
        child = Slot(self._slot.home, check_name(new_id, "trial's id"))
        try:
            self._with_step(step, lambda s: self._slot.fork(s, child, Record(params=self.params)))
        except FileExistsError:
            raise MisuseError(f"Cannot fork to {child.folder.label}: it exists.") from None
        return Trial(child)

    def run(self, *, distributed: bool = True) -> Run:
        """Own the trial in a ``with`` block, and continue it whatever its status.

        Under torch.distributed every rank must enter, unless `distributed` is False.
        """
        from trialstore._run.run import Run

        return Run(self, Referee(), distributed)


@dataclass(frozen=True)
class Checkpoint:
    trial: Trial
    step: int
    value: float | None

    @property
    def path(self) -> Path | None:
        """The ``.state`` file; None in memory."""
        return self.trial.path and self.trial.path / states.step_file(self.step)

    @property
    def pinned(self) -> bool:
        return self.trial._slot.folder.stat(pin_file(self.step)) is not None

    def load(self, device: Device | None = None) -> Any:
        return self.trial.load(self.step, device)

    def restore(self, /, **objects_: Any) -> None:
        """Load the named objects, and nothing else, onto the devices that they are on."""
        from trialstore._torch import stateful

        for name, obj in objects_.items():
            stateful.check_trackable(name, obj)
        slot, file = self.trial._slot, states.step_file(self.step)
        allow_pickle, only = slot.home.allow_pickle, {*objects_, KEY}
        state = self.trial._with_step(
            self.step,
            lambda _: states.load(slot.folder, file, allow_pickle=allow_pickle, only=only),
        ).state
        origin = f"step {self.step} of trial {slot.folder.label}"
        if missing := [name for name in objects_ if name not in state]:
            held = [name for name in self.load() if not name.startswith(KEY)]
            raise RestoreError(f"There is no {missing[0]} in {origin}, which holds {held}.")
        stateful.restore(objects_, state, state[KEY]["extras"], origin)

    def pin(self) -> None:
        """Keep this checkpoint from retention and collection."""
        slot = self.trial._slot
        background.wait_for(slot.folder)
        with slot.home.guard() as via:
            if slot.folder.stat(states.step_file(self.step)) is None:
                raise slot.missing(self.step)
            slot.folder.write(pin_file(self.step), b"", via)

    def unpin(self) -> None:
        slot = self.trial._slot
        with slot.home.guard() as via:
            if slot.folder.remove(pin_file(self.step), via):
                slot.folder.sync()
