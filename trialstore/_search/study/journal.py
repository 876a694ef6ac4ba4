"""The embedded study: Optuna's journal storage, on a file in the experiment's bookkeeping."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._checks import is_name
from trialstore._handles.store import Experiment, directory_of
from trialstore._search.study.mirror import StudyMirror
from trialstore._search.study.replay import CheckedStorage
from trialstore._store import steering
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.logs.change_log import ChangeReader
from trialstore._store.trial_dir import possible_trials


class _Storage(CheckedStorage):
    """The embedded study's storage. It sees deletions and withdrawals while it is open."""

    def __init__(self, directory: ExperimentDir) -> None:
        self._directory = directory
        self._changes = ChangeReader(directory.bookkeeping)
        self._deletions = ChangeReader(directory.bookkeeping)
        super().__init__(directory.bookkeeping)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Storage, (self._directory,)

    def _take_withdrawals(self) -> bool:
        """Turn PRUNED the trials that were withdrawn after they were read. Say if any were."""
        had_any = bool(self.file.withdrawn)
        for trial_id in list(self.file.withdrawn):
            trial = super().get_trial(trial_id)  # the storage's own object, not a copy
            trial.state = TrialState.PRUNED
            self.file.withdrawn.discard(trial_id)
        return had_any

    def _withdraw_deleted(self) -> None:
        """A deletion leaves that to the study's next reader, who does it for many at once."""
        if self._directory.bookkeeping.stat(steering.DELETED) is not None:
            changed, is_all = self._deletions.read()
            with suppress(OSError):  # a reader may have no right to write
                steering.withdraw_deleted(self._directory, changed if is_all else None)

    def get_trial(self, trial_id: int) -> FrozenTrial:
        trial = super().get_trial(trial_id)
        self._take_withdrawals()
        return trial

    def get_all_trials(self, *args: Any, **kwargs: Any) -> list[FrozenTrial]:
        self._withdraw_deleted()
        trials = super().get_all_trials(*args, **kwargs)
        return self.get_all_trials(*args, **kwargs) if self._take_withdrawals() else trials

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        """A study that the user has kept follows the store too."""
        self._directory.folder.refresh()
        changed, is_all = self._changes.read()
        study = optuna.load_study(study_name=self.get_study_name_from_id(study_id), storage=self)
        _follow(study, self._directory, changed if is_all else possible_trials(self._directory))
        return super().get_best_trial(study_id)


def _follow(study: optuna.Study, directory: ExperimentDir, names: Iterable[str]) -> None:
    with suppress(OSError):  # a reader may have no right to write
        StudyMirror(study, directory).follow(filter(is_name, names), {})


def load_study(
    directory: ExperimentDir,
    sampler: optuna.samplers.BaseSampler | None,
    pruner: optuna.pruners.BasePruner | None = None,
) -> optuna.Study:
    """The embedded study as its journal has it. It is made if need be."""
    storage = _Storage(directory)
    if not optuna.get_all_study_names(storage):
        with directory.lock():
            if not optuna.get_all_study_names(storage):
                optuna.create_study(
                    storage=storage,
                    study_name=f"{directory.folder.parent().name}/{directory.folder.name}",
                    directions=[
                        optuna.study.StudyDirection[direction.upper()]
                        for direction in directory.fix_direction().directions
                    ],
                )
    # Not by its name, since the folder may have been renamed.
    name = optuna.get_all_study_names(storage)[0]
    pruner = pruner or optuna.pruners.NopPruner()
    return optuna.load_study(study_name=name, storage=storage, sampler=sampler, pruner=pruner)


def open_study(
    experiment: Experiment,
    *,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
) -> optuna.Study:
    """The study kept in the experiment's folder. It is made, and brought up to date, if need be.

    Args:
        experiment: From `Store.experiment`.
        sampler: By default, Optuna's.
        pruner: By default, none.

    Raises:
        CorruptStateError: The study's journal is damaged.
    """
    directory = directory_of(experiment)
    directory.folder.refresh()
    study = load_study(directory, sampler, pruner)
    _follow(study, directory, possible_trials(directory))
    return study
