"""A trial's folder as a storage for the user's own states and metadata."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trialstore._backends.base import Fence
from trialstore._errors import MisuseError
from trialstore._format.header import KEY
from trialstore._storage import states
from trialstore._storage.base import Name, file_name
from trialstore._storage.meta import BaseMetaStorage, plain_json
from trialstore._storage.storages import FolderStorage
from trialstore._store.trial_dir import TrialDir


class TrialStorage(FolderStorage):
    """Its checkpoints can be read, but only a run writes them."""

    def __init__(self, trial: TrialDir) -> None:
        super().__init__(trial.folder, trial.experiment.allow_pickle)
        self._trial, self.meta = trial, _TrialMeta(trial)

    @property
    def _fences(self) -> tuple[Fence, ...]:
        return self._trial.fences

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

    def __init__(self, trial: TrialDir) -> None:
        self._trial = trial

    def load(self) -> dict[str, Any]:
        return self._trial.user_data()

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        with self._trial.editing_user_data() as data:
            yield data
            if KEY in data:
                raise MisuseError(f"The key {KEY!r} is reserved in a trial's metadata.")
            data.update(plain_json(data))
