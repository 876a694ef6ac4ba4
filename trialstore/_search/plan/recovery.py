"""Mend the records of a search after deaths and damage, from what its study knows."""

from __future__ import annotations

import logging

from msgspec.structs import replace
from optuna.trial import FrozenTrial, TrialState

from trialstore._search.index import Index
from trialstore._search.study.mirror import StudyMirror
from trialstore._search.study.optuna_private import constraints_of
from trialstore._search.study.params import add_params
from trialstore._search.study.row_index import RowIndex
from trialstore._search.study.rows import FIXED_PARAMS
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import TRANSITIONS, Cause, Outcome, Record, Status
from trialstore._store.trial_dir import TrialDir, is_trial

_log = logging.getLogger("trialstore")


def warn_failed(trial: str, record: Record) -> None:
    _log.warning("Trial %s failed: %s", trial, record.reason)


def warn_if_stuck(trial: str, record: Record) -> None:
    """Warn of a trial that is preempted again and again within the same step."""
    if record.cut_short > 1 and record.died_at == record.progress.step:
        _log.warning(
            "Trial %s has been preempted or killed %d times without getting past step %d. If a "
            "step and its save outlast the notice, it never will: use shorter steps.",
            trial,
            record.cut_short,
            record.died_at,
        )


class Recovery:
    """The part of a coordinator that clears up after dead workers. It runs under the guard."""

    def __init__(
        self,
        experiment: ExperimentDir,
        index: Index,
        row_index: RowIndex,
        mirror: StudyMirror,
        max_retries: int,
    ) -> None:
        self._experiment = experiment
        self._index = index
        self._rows = row_index
        self._mirror = mirror
        self._max_retries = max_retries

    def recover_records(self) -> None:
        """At the start of a call: give each record that lacks something what its row knows."""
        self._index.refresh()
        self._rows.look()
        for trial, row in self._rows.last_rows().items():
            if trial in self._index.deleted:
                continue
            record = self._index.records.get(trial)
            if record is None or record.cause is Cause.REBUILT:
                self._recover(trial, row)
            elif record.owner is None and not record.constraints and constraints_of(row):
                self._recover_constraints(trial, record, row)
        self.sweep(catches_up=False)

    def _recover(self, trial: str, row: FrozenTrial) -> None:
        """Give a trial whose record was damaged what its row knows."""

        def recover(record: Record) -> None:
            add_params(record, row.params, row.distributions)
            record.constraints = constraints_of(row) or record.constraints
            if record.parent and not row.params:  # a young fork's checkpoint has its parent's
                queued = row.system_attrs.get(FIXED_PARAMS, {})
                record.params = {**record.params, **queued}
                record.search = replace(record.search_state, proposed=queued)
            record.search = replace(record.search_state, attempt=row.number)
            can_end = record.owner is None and Status.COMPLETE in TRANSITIONS[record.status]
            if row.state == TrialState.COMPLETE and can_end:
                record.become(Outcome(Status.COMPLETE, result=row.values))

        if is_trial(TrialDir(self._experiment, trial).folder.names()):
            self._index.update(trial, recover)

    def _recover_constraints(self, trial: str, record: Record, row: FrozenTrial) -> None:
        """A record of format 1 or 2 has no constraints."""

        def recover(stored: Record) -> None:
            stored.constraints = constraints_of(row)

        if record.search_state.attempt == row.number and row.state.is_finished():
            self._index.amend(trial, recover)

    def sweep(self, catches_up: bool = True) -> None:
        """Settle the trials and the rows that dead workers left.

        With `catches_up`, the study then follows the records that have changed.
        """
        self._index.refresh()
        self._rows.look()
        for trial in sorted(self._index.ready):
            record = self._index.records.get(trial)
            is_rebuilt = record is not None and record.cause is Cause.REBUILT
            if is_rebuilt and (complete := self._rows.complete_row(trial)):
                self._recover(trial, complete)
            self.fail_if_deadly(trial)
        dead_rows = list(self._rows.dead_rows())
        for row in dead_rows:
            self.settle_row(row)
        if dead_rows:
            self._rows.look()
        if catches_up:
            self._mirror.catch_up(self._index.records)

    def fail_if_deadly(self, trial: str) -> None:
        """Fail a trial that has killed too many workers in a row."""
        record = self._index.records.get(trial)
        if record is None or record.status is not Status.INTERRUPTED:
            return
        if record.deaths <= self._max_retries or self._index.drop_missing([trial]):
            return
        reason = f"its worker died {record.deaths} times after step {record.died_at}"
        if record.traceback is not None:
            reason += f"; {record.reason}"
        failed = Outcome(Status.FAILED, Cause.DEATH, reason, record.traceback)
        written = self._index.amend(trial, lambda stored: stored.become(failed))
        if written is not None:
            warn_failed(trial, written)

    def settle_row(self, row: FrozenTrial) -> None:
        """Park or finish a row that nobody runs, and keep its parameters in its trial's record."""
        trial = self._rows.trial_of(row)
        if trial is None:
            self._mirror.put_back(row)
            return

        def adopt(record: Record) -> None:
            add_params(record, row.params, row.distributions)
            if record.search_state.attempt is None:
                record.search = replace(record.search_state, attempt=row.number)

        stored = TrialDir(self._experiment, trial).stored()
        # A worker that died before its first claim may have taken a queued trial or a grid's cell.
        was_never_claimed = stored.search_state.attempt is None and stored.owner is None
        has_new_params = bool(row.params.keys() - stored.params.keys())
        if trial not in self._index.deleted and (was_never_claimed or has_new_params):
            self._index.update(trial, adopt)
        self._mirror.settle(row, self._index.records.get(trial))
