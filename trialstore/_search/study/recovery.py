"""Bring the store and the study level after deaths, damage and deletions. Under the guard."""

from __future__ import annotations

import logging
from collections.abc import Collection

from msgspec.structs import replace
from optuna.trial import FrozenTrial, TrialState

from trialstore._search.index import Index
from trialstore._search.study.following import Follower
from trialstore._search.study.params import add_params
from trialstore._search.study.study_sync import StudySync, unguarded_askers
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import TRANSITIONS, Cause, Outcome, Record, Status
from trialstore._store.trial_dir import TrialDir, is_trial


def warn_failed(trial: str, record: Record) -> None:
    logging.getLogger("trialstore").warning("Trial %s failed: %s", trial, record.reason)


def warn_if_stuck(trial: str, record: Record) -> None:
    if record.cut_short > 1 and record.died_at == record.progress.step:
        logging.getLogger("trialstore").warning(
            "Trial %s has been preempted or killed %d times without getting past step %d. If a "
            "step and its save outlast the notice, it never will: use shorter steps.",
            *(trial, record.cut_short, record.died_at),
        )


class Recovery:
    def __init__(
        self, experiment: ExperimentDir, index: Index, sync: StudySync, max_retries: int
    ) -> None:
        self._experiment = experiment
        self._index = index
        self._sync = sync
        self._max_retries = max_retries
        self.follower = Follower(sync, experiment)

    def recover_records(self) -> Collection[str | None]:
        """At the start of a call. Returns the trials that the study knows."""
        self.sweep()
        last = {self._sync.trial_of(attempt): attempt for attempt in self._sync.all()}
        for trial, attempt in last.items():
            if trial is not None and trial not in self._index.deleted:
                record = self._index.records.get(trial)
                if record is None or record.cause is Cause.REBUILT:
                    self._recover(trial, attempt)
        self._index.refresh()
        return last.keys()

    def level(self) -> None:
        """At each end of a call: see to all that was changed or deleted, and warn if we can't."""
        self.sweep()
        self.follower.follow(self._index.records, warns=True)

    def _recover(self, trial: str, last: FrozenTrial) -> None:
        """Give a trial whose record was damaged what its last attempt knows."""

        def recover(record: Record) -> None:
            add_params(record, last.params, last.distributions)
            record.search = replace(record.search_state, attempt=last.number)
            can_end = record.owner is None and Status.COMPLETE in TRANSITIONS[record.status]
            if last.state == TrialState.COMPLETE and can_end:
                record.become(Outcome(Status.COMPLETE, result=last.values))

        if is_trial(TrialDir(self._experiment, trial).folder.names()):
            self._index.update(trial, recover)

    def sweep(self) -> None:
        """Settle the trials and close the attempts that dead workers left."""
        self._index.refresh()
        for trial in sorted(self._index.ready):
            record = self._index.records.get(trial)
            if record and record.cause is Cause.REBUILT:  # it may have been complete
                for attempt in self._sync.all(TrialState.COMPLETE):
                    if self._sync.trial_of(attempt) == trial:
                        self._recover(trial, attempt)
            self.fail_if_deadly(trial)
        for attempt in self._sync.dead():
            self._close_dead(attempt)
        self.follower.catch_up()

    def fail_if_deadly(self, trial: str) -> None:
        record = self._index.records.get(trial)
        if record and record.status is Status.INTERRUPTED and record.deaths > self._max_retries:
            if self._index.drop_missing([trial]):
                return
            reason = f"its worker died {record.deaths} times after step {record.died_at}"
            reason += "" if record.traceback is None else f"; {record.reason}"
            failed = Outcome(Status.FAILED, Cause.DEATH, reason, record.traceback)
            if record := self._index.amend(trial, lambda record: record.become(failed)):
                warn_failed(trial, record)

    def _close_dead(self, attempt: FrozenTrial) -> None:
        trial = self._sync.trial_of(attempt)
        if trial is None:
            self._sync.put_back(attempt.number)
            return
        record = TrialDir(self._experiment, trial).stored()
        if record.owner is not None and record.search_state.attempt == attempt.number:
            return

        def adopt(record: Record) -> None:
            add_params(record, attempt.params, attempt.distributions)
            if record.search_state.attempt is None:
                record.search = replace(record.search_state, attempt=attempt.number)

        # One that died before its first claim still holds a queued trial or a grid's cell.
        is_first = record.search_state.attempt is None and record.owner is None
        is_deleted = trial in self._index.deleted
        if not is_deleted and (is_first or attempt.params.keys() - record.params.keys()):
            record = self._index.update(trial, adopt)
        self._sync.close(attempt.number, record)

    def forget_dead_askers(self) -> None:
        for token in unguarded_askers(self._experiment):
            if not self._experiment.leases.is_held(token):
                self._experiment.leases.revoke(token)
