"""The records of a search's trials, kept current by rereading only those that may have changed."""

from __future__ import annotations

from collections.abc import Callable

from trialstore._store.experiment_dir import ExperimentDir, subfolders
from trialstore._store.record import Record, Status
from trialstore._store.trial_dir import TrialDir


class Index:
    """`read` gets one record. It is exact if refreshed under the guard."""

    def __init__(
        self,
        experiment: ExperimentDir,
        read: Callable[[TrialDir], Record],
        observe: Callable[[str, Record | None], None],
    ) -> None:
        self.records: dict[str, Record] = {}
        self.running: set[str] = set()
        self.ready: set[str] = set()
        self.configurations: set[str] = set()
        self.highest_id = -1
        self._experiment, self._read, self._observe = experiment, read, observe
        self._offset: int | None = None
        self._recent: set[str] = set()

    def refresh(self, again: bool = False) -> None:
        """`again` rereads the last refresh's trials, whose change may then have been under way."""
        changed, offset = self._experiment.changes_since(self._offset or 0)
        if changed is None or self._offset is None:
            changed = {*self.records, *(each.name for each in subfolders(self._experiment.folder))}
        for trial in sorted(changed | self.running | (self._recent if again else set())):
            self.note(trial, self._read(TrialDir(self._experiment, trial)))
        self._offset, self._recent = offset, changed

    def note(self, trial: str, record: Record) -> None:
        self.saw_id(trial)
        member = record.search is not None
        if not member and trial not in self.records:
            return
        for group, belongs in (
            (self.running, record.status is Status.RUNNING),
            (self.ready, record.is_ready),
            (self.configurations, record.parent is None),
        ):
            (group.add if member and belongs else group.discard)(trial)
        self.records[trial] = record
        if not member:
            del self.records[trial]
        self._observe(trial, record if member else None)

    def saw_id(self, trial: str) -> None:
        # Not a date or the like that the user gave to a trial of their own.
        if trial.isascii() and trial.isdigit() and len(trial) < 8:
            self.highest_id = max(self.highest_id, int(trial))
