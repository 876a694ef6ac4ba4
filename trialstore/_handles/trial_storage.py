"""A trial's folder as a storage for the user's own states and metadata."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from trialstore._backends.base import Fence, Put
from trialstore._errors import MisuseError
from trialstore._format.header import KEY
from trialstore._signals import Protected
from trialstore._storage import background, states
from trialstore._storage.base import BaseStorage, Name, file_name
from trialstore._storage.meta import BaseMetaStorage, plain_json
from trialstore._storage.storages import FolderStorage
from trialstore._store.trial_dir import POST_MORTEM, TrialDir, best_of, has_post_mortem, trials_in


class TrialStorage(FolderStorage):
    """A trial's folder as a storage. Its checkpoints can be read, but only a run writes them."""

    def __init__(self, trial: TrialDir) -> None:
        super().__init__(trial.folder, trial.experiment.allow_pickle)
        self._trial = trial
        self.meta = _TrialMeta(trial)

    @property
    def _fences(self) -> tuple[Fence, ...]:
        return self._trial.fences

    def _is_checkpoint(self, file: str) -> bool:
        return states.step_of(file) is not None

    def _may_be_foreign(self, file: str) -> bool:
        return not self._is_checkpoint(file)

    def _target(self, name: Name) -> str:
        file = file_name(name)
        if self._is_checkpoint(file):
            raise MisuseError(
                f"{name!r} is a checkpoint's name, which only a run may write. Choose another name."
            )
        return file

    @contextmanager
    def _taking_away(self, name: Name) -> Iterator[None]:
        """Refuse a checkpoint that is pinned or best. Under the guard, as a pin is made."""
        if (step := states.step_of(file_name(name))) is None:
            yield
            return
        trial = self._trial
        background.catch_up_with(trial.folder)
        with trial.experiment.lock():
            is_pinned = step in trial.steps() and trial.is_pinned(step)
            if is_pinned or _is_best(trial, step):
                raise MisuseError(
                    f"The checkpoint {name!r} of trial {trial.id} stays, since it is "
                    + ("pinned. Unpin it first." if is_pinned else "the experiment's best.")
                )
            yield

    def remove(self, name: Name) -> bool:
        with self._taking_away(name):
            return super().remove(name)

    def rename(self, old: Name, new: Name) -> None:
        with self._taking_away(old):
            super().rename(old, new)

    def set_base(self, folder: Any) -> None:
        raise MisuseError("A trial's storage stays in its folder. Open a FileStateStorage instead.")


def _is_best(trial: TrialDir, step: int) -> bool:
    """Whether that checkpoint is the experiment's best."""

    def is_best_among(trials: list[TrialDir]) -> bool:
        best = best_of(trials, trial.experiment.settings().directions)
        return best is not None and (best.trial, best.step) == (trial.id, step)

    # Most are not even their own trial's best, which is quicker to see.
    return is_best_among([trial]) and is_best_among(trials_in(trial.experiment))


def save_post_mortem(storage: BaseStorage, trial: TrialDir, state: Any) -> None:
    """Save the state of a failed run, marked as ours. It never replaces a state of the user's."""
    from trialstore._format.encode import encode

    if storage.exists(POST_MORTEM) and not has_post_mortem(trial.folder):
        raise MisuseError(f"a state of the user's is named {POST_MORTEM!r}")
    with Protected():
        snapshot = encode(state, allow_pickle=trial.experiment.allow_pickle)
        marked = replace(snapshot, is_post_mortem=True)
        trial.commit([Put(trial.at(file_name(POST_MORTEM)), marked)], *trial.fences)


class _TrialMeta(BaseMetaStorage):
    """The user's part of a trial's meta.json."""

    def __init__(self, trial: TrialDir) -> None:
        self._trial = trial

    def load(self) -> dict[str, Any]:
        background.catch_up_with(self._trial.folder)
        return self._trial.user_data()

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        with self._trial.editing_user_data() as data:
            yield data
            if KEY in data:
                raise MisuseError(
                    f"The key {KEY!r} is reserved in a trial's metadata. Use another key."
                )
            data.update(plain_json(data))
