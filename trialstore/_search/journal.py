"""The embedded study: an Optuna journal that a killed writer can't block or break.

The file is in Optuna's own format. Its lock dies with its holder, and a torn last record, which
no reader has believed, is cut off by the next writer.
"""

from __future__ import annotations

import json
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from trialstore._backends.base import Folder
from trialstore._backends.posix.logs import parse_record, whole_lines
from trialstore._errors import CorruptStateError, MisuseError
from trialstore._handles.store import Experiment
from trialstore._signals import Protected
from trialstore._store.experiment_dir import JOURNAL, Home

_LOCK = "study.lock"


class Journal(BaseJournalBackend):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._ends = [0]  # where each record ends

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal, (self._folder,)

    def _records_from(self, number: int) -> list[dict[str, Any]]:
        label = f"{self._folder.label}/{JOURNAL}"
        remedy = "Stop all workers and delete it: the next search rebuilds it from the trials."
        end = self._ends[number]
        if (data := self._folder.read_log(JOURNAL, end)) is None:
            raise CorruptStateError(f"{label} was deleted or cut short while in use. {remedy}")
        records: list[dict[str, Any]] = []
        for line in whole_lines(data):
            if (record := parse_record(line)) is None:
                raise CorruptStateError(
                    f"{label} is damaged at line {number + len(records) + 1}. {remedy}"
                )
            records.append(record)
            end += len(line) + 1
            if number + len(records) == len(self._ends):
                self._ends.append(end)
        return records

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        known = min(log_number_from, len(self._ends) - 1)
        records = self._folder.read_steadily(_LOCK, lambda: self._records_from(known))
        return records[log_number_from - known :]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        data = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode()
        with Protected(), self._folder.lock(_LOCK, keep=True):
            self._records_from(len(self._ends) - 1)
            self._folder.append_log(JOURNAL, data, end=self._ends[-1], durable=True)


def home_of(experiment: Experiment) -> Home:
    if not isinstance(experiment, Experiment):
        raise MisuseError(
            f"Expected an experiment, from Store(root).experiment(task, name), not {experiment!r}."
        )
    return experiment._home


def open_study(
    experiment: Experiment,
    *,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
) -> optuna.Study:
    """The study kept in the experiment's folder. It prunes only if given a pruner."""
    home = home_of(experiment)
    storage = JournalStorage(Journal(home.books))
    if not optuna.get_all_study_names(storage):
        with home.guard():
            if not optuna.get_all_study_names(storage):
                optuna.create_study(
                    storage=storage,
                    study_name=f"{experiment.task}/{experiment.name}",
                    direction=optuna.study.StudyDirection[
                        f"{home.fix_direction().direction}".upper()
                    ],
                )
    # Not by its name, since the folder may have been renamed.
    name = optuna.get_all_study_names(storage)[0]
    pruner = pruner or optuna.pruners.NopPruner()
    return optuna.load_study(study_name=name, storage=storage, sampler=sampler, pruner=pruner)
