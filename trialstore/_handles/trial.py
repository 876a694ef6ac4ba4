"""A trial, its checkpoints and its runs. Each leads to the others, so they share this file."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from trialstore._checks import check_count, check_name
from trialstore._errors import MisuseError, RestoreError
from trialstore._format.header import KEY
from trialstore._handles.trial_storage import TrialStorage, save_post_mortem
from trialstore._run.hooks import Hooks, Verdict
from trialstore._run.steps import Steps
from trialstore._storage import background, states
from trialstore._storage.base import BaseStorage
from trialstore._storage.storages import load_onto
from trialstore._store import steering
from trialstore._store.record import Record
from trialstore._store.trial_dir import TrialDir

if TYPE_CHECKING:
    import torch

    from trialstore._format.devices import Device

T = TypeVar("T")


def directory_of(trial: Trial) -> TrialDir:
    """The folder behind a handle, for the rest of the package."""
    return trial._dir  # noqa: SLF001


def _with_step(trial: TrialDir, step: int | None, use: Callable[[int], T]) -> T:
    """Call `use` with `step`, or with the newest step even while retention moves on."""
    step = None if step is None else check_count(step, "A step", 0)
    tried = None
    while True:
        chosen = step if step is not None else max(trial.steps(), default=None)
        if chosen is None or chosen == tried:
            raise trial.missing(step)
        try:
            return use(chosen)
        except FileNotFoundError:
            tried = chosen


class Trial:
    """A live view of a trial, from `Experiment.trial`. Each attribute is read when you ask.

    It creates nothing until it is written to.

    Attributes:
        id: Its folder's name.
        storage: Its folder as a storage, for your own states and metadata.
    """

    def __init__(self, directory: TrialDir, alias: TrialDir | None = None) -> None:
        self._dir = directory
        self._alias = alias  # the symlink by which it was named
        self.id = directory.id
        self.storage: BaseStorage = TrialStorage(directory)

    def __repr__(self) -> str:
        return f"<Trial {self._dir.folder.label}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(self._dir.folder.label)

    def _fresh(self) -> TrialDir:
        """Its folder, in which a read sees every save so far. Each public call starts here."""
        background.catch_up_with(self._dir.folder)
        return self._dir

    def _record(self) -> Record:
        return self._fresh().current()

    @property
    def path(self) -> Path | None:
        """The trial's folder; None in memory or in a bucket."""
        return self._dir.folder.path

    @property
    def status(self) -> str:
        """Its status: new, running, paused, interrupted, complete, pruned or failed."""
        return self._record().status.value

    @property
    def reason(self) -> str | None:
        """Why it is paused, interrupted, pruned or failed."""
        return self._record().reason

    @property
    def traceback(self) -> str | None:
        """The traceback of the exception that failed it."""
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
        """What its search suggested, by name."""
        return self._record().typed_params()

    @property
    def history(self) -> dict[int, float]:
        """The value that it reported in each step."""
        return self._record().progress.history

    @property
    def metrics(self) -> dict[int, dict[str, float]]:
        """The other numbers that it reported in each step, by name."""
        return self._record().progress.metrics

    @property
    def ancestry(self) -> list[tuple[str, int]]:
        """The trial and step that it was forked from, then that trial's, and so on."""
        found: list[tuple[str, int]] = []
        parent = self._record().parent
        while parent is not None and parent not in found:
            found.append(parent)
            parent = TrialDir(self._dir.experiment, parent[0]).stored().parent
        return found

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that it keeps, oldest first."""
        steps = self._fresh().steps()
        history = self.history  # read second, so that it covers them all
        return [Checkpoint(self, step, history.get(step)) for step in steps]

    def load(self, step: int | None = None, device: Device | None = None) -> Any:
        """Read a checkpoint.

        Args:
            step: By default, the newest.
            device: Where to put the tensors. By default, on the CPU.

        Returns:
            The state of each trained module, optimizer and tracked object under its name, and
            `Run.state` under ``["trialstore"]["state"]``.

        Raises:
            StateNotFoundError: No checkpoint of that step is kept.
            CorruptStateError: It is damaged.
        """
        folder = self._dir.folder
        allow_pickle = self._dir.experiment.allow_pickle

        def load(step: int) -> Any:
            file = states.step_file(step)
            return load_onto(device, folder, file, allow_pickle=allow_pickle, foreign=False)

        return _with_step(self._fresh(), step, load)

    def fork(
        self, new_id: str | int, step: int | None = None, *, params: Mapping[str, Any] | None = None
    ) -> Trial:
        """Make a paused trial that continues from a checkpoint. No tensor data is copied.

        Args:
            new_id: The new trial's folder name.
            step: The checkpoint to continue from. By default, the newest.
            params: Values that replace this trial's, for when a search takes the fork up: see
                `enqueue`. It inherits the others.

        Raises:
            StateNotFoundError: No checkpoint of that step is kept.
            MisuseError: There is already a trial of that name, or a parameter is unknown or can't
                have that value.
        """
        child = TrialDir(self._dir.experiment, check_name(new_id, "trial's id"))
        values = steering.forks_params(self._fresh(), {} if params is None else params)
        try:
            _with_step(self._dir, step, lambda step: self._dir.fork(step, child.id, values))
        except FileExistsError:
            raise MisuseError(
                f"Cannot fork to {child.folder.label}: it exists. Choose another id."
            ) from None
        return Trial(child)

    def enqueue(self) -> None:
        """Have a search's worker take it up next: to retry it, train it longer, or enrol a fork.

        It is paused until then, unless it is running already. One that was complete or pruned runs
        to its end whatever the scheduler says. One that was complete also takes the settings that
        it is now built with, as a fork does, and keeps its value until it has trained on.

        Raises:
            StateNotFoundError: There is no such trial, or its newest checkpoint was collected.
        """
        steering.enqueue(self._fresh())

    def delete(self) -> None:
        """Delete its folder, pinned checkpoints too. Its forks stay whole.

        It still counts toward a search's `n_trials`, and is never again the embedded study's best.

        Raises:
            TrialBusyError: It is running.
            StateNotFoundError: There is no such trial.
        """
        trial = self._fresh()
        steering.delete(self._alias or trial)

    def run(self, *, distributed: bool = True) -> Run:
        """Own the trial in a ``with`` block, and continue it whatever its status.

        Args:
            distributed: Under torch.distributed, whether every rank enters this run together.

        Raises:
            TrialBusyError: On entering, if the trial has a live owner.
        """
        self._fresh()
        return Run(self, Hooks(), distributed)


@dataclass(frozen=True)
class Checkpoint:
    """A trial's state after one step, from `Trial.checkpoints` or `Experiment.best`.

    Attributes:
        trial: The trial that keeps it.
        step: The steps that had been trained.
        value: What was reported in that step, if anything.
    """

    trial: Trial
    step: int
    value: float | None

    def _fresh(self) -> TrialDir:
        return self.trial._fresh()  # noqa: SLF001

    @property
    def path(self) -> Path | None:
        """The ``.state`` file; None in memory or in a bucket."""
        return directory_of(self.trial).folder.child(states.step_file(self.step)).path

    @property
    def pinned(self) -> bool:
        """Whether `pin` keeps it."""
        return self._fresh().is_pinned(self.step)

    def load(self, device: Device | None = None) -> Any:
        """Read this checkpoint, as `Trial.load` does."""
        return self.trial.load(self.step, device)

    def restore(self, /, **objects: Any) -> None:
        """Load the named objects, and read nothing else. They stay on the devices they are on.

        Args:
            **objects: Each under the name of its variable, or that by which it was tracked.

        Raises:
            RestoreError: The checkpoint has no such name, or its state does not fit the object.
        """
        from trialstore._torch import restoring
        from trialstore._torch.objects import stateful

        for name, obj in objects.items():
            stateful.check_trackable(name, obj)
        trial = self._fresh()
        origin = f"step {self.step} of trial {trial.folder.label}"

        def load(step: int) -> Any:
            loaded = trial.load(step, {*objects, KEY}, to_restore=True)
            inside = restoring.names_needed(loaded.state, objects) - loaded.state.keys()
            if inside - loaded.state[KEY].get("inner", {}).keys():
                return trial.load(step, {*objects, *inside, KEY}, to_restore=True)
            return loaded

        loaded = _with_step(trial, self.step, load)
        if missing := [name for name in objects if name not in restoring.saved_names(loaded.state)]:
            names = [name for name in self.load() if not name.startswith(KEY)]
            raise RestoreError(f"There is no {missing[0]} in {origin}, which holds {names}.")
        restoration = restoring.outside_a_run(objects, loaded.state, origin)
        if loaded.unread is not None:
            loaded.unread.read(restoration.targets())
        restoration.load_alone()

    def pin(self) -> None:
        """Keep this checkpoint from retention and collection.

        Raises:
            StateNotFoundError: It is already gone.
        """
        self._fresh().pin(self.step)

    def unpin(self) -> None:
        """Let retention and collection take it again."""
        self._fresh().unpin(self.step)


class Run:
    """Sole ownership of a trial, for the length of a ``with`` block or a call of the objective.

    Loop over `steps`, or if a trainer owns the loop, call `start`, `begin_step`, `end_step` and
    `unwind` from its hooks.

    Attributes:
        trial: The trial that it runs.
        device: This worker's: the CPU, unless `optimize` was given devices.
    """

    def __init__(self, trial: Trial, hooks: Hooks, distributed: bool = False) -> None:
        from trialstore._run.run import ActiveRun

        post_mortem = partial(save_post_mortem, trial.storage, directory_of(trial))
        self._active = ActiveRun(directory_of(trial), hooks, distributed, post_mortem)
        self.trial = trial
        self.device: torch.device = self._active.device

    def __enter__(self) -> Run:
        self._active.enter(sys._getframe(1))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        return self._active.exit(error)

    @property
    def state(self) -> dict[str, Any]:
        """Plain data such as counters, saved and restored with the tracked objects."""
        return self._active.tracker.run_state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._active.tracker.run_state = state

    @property
    def step(self) -> int:
        """The step under way; outside the loop, the last one begun."""
        return self._active.step

    @property
    def value(self) -> float | None:
        """The last value reported, in this run or before it."""
        return self._active.value

    @property
    def resumed(self) -> bool:
        """Whether the trial had a checkpoint when this run began."""
        return self._active.resumed

    def track(self, /, **objects: Any) -> None:
        """Name objects to save and restore, besides those that the loop finds by itself.

        A trainer needs it, and so does an object that is older than the run or that no variable
        leads to. Inside the loop, it replaces the object that had the name.

        Args:
            **objects: Any objects. One with ``state_dict`` and ``load_state_dict`` is saved by
                those, and by the attributes that training changes and they leave out.

        Raises:
            UnsupportedStateError: One is a class, or a single number or string.
        """
        self._active.track(objects)

    def steps(self, n: int, *, ignore: Iterable[str] = ()) -> Steps[int]:
        """Loop over 1 to `n`, as ``trialstore.loop(range(1, n + 1))`` does.

        A step is saved when the loop asks for the next. At a pause, a prune or a stop the loop
        leaves the ``with`` block, so the code after it runs only for a finished trial.

        Args:
            n: The last step.
            ignore: Variables or dotted attributes, such as a cache, to neither save nor compare.
        """
        n = check_count(n, "The number of steps", 0)
        self._active.check_open("steps")
        return Steps(range(1, n + 1), ignore, self._active)

    def report(self, /, value: Any = None, *others: NoReturn, **metrics: Any) -> None:
        """Record numbers for this step. A later call in the step overrides.

        Args:
            value: What schedulers, pruners and `Experiment.best` go by.
            *others: Refused, with an error that shows the right call.
            **metrics: Any other single numbers, by name.

        Raises:
            MisuseError: No step is under way, or one of them is not a number.
        """
        if others:
            raise MisuseError(
                "run.report takes no step, since the run counts its own. Call run.report(loss), or "
                "Optuna's trial.report(loss, epoch). Other numbers go by name: run.report(loss, "
                "accuracy=accuracy)."
            )
        self._active.report(value, metrics)

    def pause(self) -> None:
        """Pause the trial at the end of this step, unless it is the last."""
        self._active.pause()

    def saved_state(self) -> dict[str, Any]:
        """A copy of what the next loop will restore `state` to; empty if it does not resume.

        Raises:
            MisuseError: A loop is under way.
        """
        return self._active.saved_state()

    def start(self, n: int | None = None, *, ignore: Iterable[Any] = ()) -> Verdict:
        """Restore the tracked objects, then `state`, then the RNGs. It stands in for `steps`.

        It keeps no variables. It may be called again once a loop has ended, as for each fold.

        Args:
            n: The number of steps in this loop, if that is known. Otherwise tell `end_step` which
                is the last; a trial that ended so then trains on only with a higher `n`.
            ignore: Parts of the tracked objects to neither save nor compare. Each is a dotted name,
                such as "model.cache", or the part itself.

        Returns:
            Whether a step follows. None does if, say, the trial has already reached `n`.
        """
        n = None if n is None else check_count(n, "The number of steps", 0)
        return self._active.start(n, ignore=[ignore] if isinstance(ignore, str) else [*ignore])

    def begin_step(self) -> int:
        """Begin the next step, and return its number.

        Raises:
            MisuseError: The last verdict was not `Verdict.CONTINUE`, or a step is under way.
        """
        return self._active.begin_step()

    def end_step(self, *, last: bool = False) -> Verdict:
        """End the step: save the tracked objects and the RNGs as they are now, and judge the trial.

        Args:
            last: Whether no step follows, as after early stopping. One rank's True is enough.

        Returns:
            Whether a step follows. A pause, prune or stop stands, whatever the caller does next.

        Raises:
            MisuseError: No step is under way.
        """
        return self._active.end_step(last)

    def unwind(self) -> None:
        """After a pause, a prune or a stop, leave the ``with`` block as `steps` does. Else return.

        Call it once the trainer has ended. It unwinds as a BaseException, which the run catches.
        """
        self._active.unwind()
