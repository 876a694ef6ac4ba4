"""The embedded study: an Optuna journal that a killed writer can't block or break.

The file is in Optuna's own format, with a checksum on each line. Its lock dies with its holder,
and a torn last record, which no reader has believed, is cut off by the next writer.
"""

from __future__ import annotations

from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from trialstore._backends.base import Append, Folder
from trialstore._errors import CorruptStateError
from trialstore._format import documents
from trialstore._handles.store import Experiment, directory_of
from trialstore._signals import protected_once
from trialstore._store.experiment_dir import JOURNAL

_LOCK = "study.lock"
_ENDING = 18  # the bytes at the end of a line that hold its checksum


class Journal(BaseJournalBackend):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        # Where each record ends, and with what. A journal that was made anew has other bytes there.
        self._ends = [(0, b"")]

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal, (self._folder,)

    def _records_from(self, number: int) -> list[dict[str, Any]]:
        label = f"{self._folder.label}/{JOURNAL}"
        remedy = "Stop all workers and delete it: the next search rebuilds it from the trials."
        end, ending = self._ends[number]
        data = self._folder.read_log(JOURNAL, end - len(ending))
        if data is None or not data.startswith(ending):
            raise CorruptStateError(
                f"{label} was deleted or cut short while in use, or replaced. {remedy}"
            )
        records: list[dict[str, Any]] = []
        for line in documents.whole_lines(data[len(ending) :]):
            if (record := documents.parse_line(line)) is None:
                raise CorruptStateError(
                    f"{label} is damaged at line {number + len(records) + 1}. {remedy}"
                )
            records.append(record)
            end += len(line) + 1
            if number + len(records) == len(self._ends):
                self._ends.append((end, line[-_ENDING:] + b"\n"))
        return records

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        known = min(log_number_from, len(self._ends) - 1)
        records = self._folder.read_consistently(_LOCK, lambda: self._records_from(known))
        return records[log_number_from - known :]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        data = b"".join(map(documents.format_line, logs))
        with protected_once(), self._folder.lock(_LOCK):
            self._records_from(len(self._ends) - 1)
            self._folder.commit([Append(JOURNAL, data, self._ends[-1][0], durable=True)])


def open_study(
    experiment: Experiment,
    *,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
) -> optuna.Study:
    """The study kept in the experiment's folder. It is made if need be.

    Args:
        experiment: From `Store.experiment`.
        sampler: By default, Optuna's.
        pruner: By default, none.

    Raises:
        CorruptStateError: The study's journal is damaged.
    """
    directory = directory_of(experiment)
    storage = JournalStorage(Journal(directory.bookkeeping))
    if not optuna.get_all_study_names(storage):
        with directory.lock():
            if not optuna.get_all_study_names(storage):
                optuna.create_study(
                    storage=storage,
                    study_name=f"{experiment.task}/{experiment.name}",
                    direction=optuna.study.StudyDirection[
                        f"{directory.fix_direction().direction}".upper()
                    ],
                )
    # Not by its name, since the folder may have been renamed.
    name = optuna.get_all_study_names(storage)[0]
    pruner = pruner or optuna.pruners.NopPruner()
    return optuna.load_study(study_name=name, storage=storage, sampler=sampler, pruner=pruner)
