"""Have Optuna replay an experiment's journal, and name the file if that makes no sense.

Each line has a checksum. So this only meets what was edited by hand, or written by another tool.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from trialstore._backends.base import Folder
from trialstore._checks import is_name
from trialstore._errors import TrialStoreError
from trialstore._format import documents
from trialstore._format.records import Count
from trialstore._store.logs.journal_file import ATTEMPT_ATTR, JournalFile


class Journal(BaseJournalBackend):
    """Optuna's interface to the journal in `folder`."""

    def __init__(self, folder: Folder) -> None:
        self.file = JournalFile(folder)
        self.line_number = 0  # of the line that Optuna was last given

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal, (self.file.folder,)

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(self.file.read(log_number_from), log_number_from + 1):
            self.line_number = number
            yield line

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.file.append(logs)


class _Link(Struct):
    """The user attribute that ties an Optuna trial to its folder."""

    experiment: str
    trial: str
    worker: str | None = None  # the two are set together, when a worker takes the trial
    number: Count | None = None

    def __post_init__(self) -> None:
        if (self.worker is None) != (self.number is None):
            raise ValueError("it has only one of a worker and a number")
        if not is_name(self.trial) or (self.worker is not None and not is_name(self.worker)):
            raise ValueError("it names no possible folder")


class _UserAttrs(Struct):
    """The user attributes that we rely on."""

    link: _Link | msgspec.UnsetType = field(default=msgspec.UNSET, name=ATTEMPT_ATTR)


class _SystemAttrs(Struct):
    """The system attributes that we rely on."""

    fixed_params: dict[str, Any] = field(default_factory=dict)
    search_space: dict[str, Any] = field(default_factory=dict)
    grid_id: Count = 0


class _Replayed(Struct):
    """The fields of a trial that Optuna takes from the journal without a look."""

    values: list[float] | None
    intermediate_values: dict[Count, float]
    params: dict[str, Any]
    user_attrs: _UserAttrs
    system_attrs: _SystemAttrs


def _check_trial(trial: FrozenTrial, objectives: int) -> None:
    """Raise one of `documents.MALFORMED` if using the trial would."""
    msgspec.convert(trial, _Replayed, from_attributes=True)
    if not all(map(documents.is_shallow, (trial.user_attrs, trial.system_attrs))):
        raise ValueError("its attributes are nested too deeply")
    needs_values = trial.state == TrialState.COMPLETE or trial.values is not None
    if needs_values and len(trial.values or ()) != objectives:
        raise ValueError("it does not have a value for each objective")
    for name, distribution in trial.distributions.items():
        distribution.to_internal_repr(trial.params[name])


class CheckedStorage(JournalStorage):
    """Optuna's storage on the journal in `folder`. Making one raises JournalError for damage."""

    def __init__(self, folder: Folder) -> None:
        journal = Journal(folder)
        self.file = journal.file
        try:
            super().__init__(journal)
        except (TrialStoreError, OSError):
            raise
        except Exception as error:
            why = f"Optuna can't replay it ({error!r:.200})"
            raise self.file.error(f"is damaged at line {journal.line_number}: {why}") from error
        studies = self.get_all_studies()
        if journal.line_number and not studies:
            raise self.file.error("is damaged: it holds no study")
        for study in studies:
            study_id = self.get_study_id_from_name(study.study_name)
            for trial in super().get_all_trials(study_id, deepcopy=False):
                try:
                    _check_trial(trial, len(study.directions))
                except documents.MALFORMED as error:
                    why = f"is damaged in Optuna's trial {trial.number}: {error!s:.200}"
                    raise self.file.error(why) from error
