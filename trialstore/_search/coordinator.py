"""Decide who runs what. Each worker has a coordinator, and uses it only under the guard.

A scheduler's actions make trials ready; a worker takes up only what is ready. Each action is one
durable change to one record.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._checks import natural
from trialstore._errors import CorruptStateError, warn
from trialstore._handles.store import ATTEMPT_ATTR
from trialstore._search.index import Index
from trialstore._search.params import add_params
from trialstore._search.study_sync import StudySync, unguarded_askers
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.history import Progress
from trialstore._store.record import TRANSITIONS, Cause, Outcome, Record, SearchState, Status
from trialstore._store.trial_dir import TrialDir, is_trial
from trialstore.schedulers.base import Action, Fork, Plan, Promote, TrialView


def warn_failed(trial: str, record: Record) -> None:
    logging.getLogger("trialstore").warning("Trial %s failed: %s", trial, record.reason)


def _note(record: Record, **fields: Any) -> None:
    record.search = replace(record.search_state, **fields)


class Coordinator:
    def __init__(
        self,
        experiment: ExperimentDir,
        study: optuna.Study,
        max_retries: int,
        plan: Plan | None = None,
    ) -> None:
        self.experiment, self.plan, self.sync = experiment, plan, StudySync(study, experiment)
        self.index = Index(experiment, TrialDir.settle, self._observe)
        self._study, self._max_retries = study, max_retries
        self._created: int | None = 0  # None once the sampler is reseeded
        for attempt in self.sync.all():
            # An id is never used twice, even if its folder was deleted.
            self.index.saw_id(self.sync.trial_of(attempt) or "")

    def _observe(self, trial: str, record: Record | None) -> None:
        if self.plan is not None:
            self.plan.observe(trial, None if record is None else TrialView.of(trial, record))

    def _pending_rung(self, trial: str, record: Record) -> int | None:
        return None if self.plan is None else self.plan.pending(TrialView.of(trial, record))

    def _dir(self, trial: str) -> TrialDir:
        return TrialDir(self.experiment, trial)

    def _update(self, trial: str, change: Callable[[Record], object]) -> Record:
        self.index.note(trial, record := self._dir(trial).update(change))
        return record

    def _become(self, trial: str, outcome: Outcome) -> Record:
        return self._update(trial, lambda record: record.become(outcome))

    # Bringing the store and the study level

    def open(self, retry_failed: bool = False) -> None:
        """At the start of a call: bring store and study level, and wake what waits for a call."""
        self.sweep()
        attempts: dict[str | None, list[FrozenTrial]] = {}
        for attempt in self.sync.all():
            attempts.setdefault(self.sync.trial_of(attempt), []).append(attempt)
        for trial, its in attempts.items():
            record = self.index.records.get(trial or "")
            if trial is not None and (record is None or record.cause is Cause.REBUILT):
                self._recover(trial, its[-1])
        self.index.refresh()
        for trial in sorted(self.index.records, key=natural):
            record, states = self.index.records[trial], {a.state for a in attempts.get(trial, ())}
            state = self.sync.state_for(record)
            untold = state == TrialState.COMPLETE and not states & {state, TrialState.RUNNING}
            is_settled = record.status not in (Status.NEW, Status.RUNNING, Status.INTERRUPTED)
            if untold or (not states and is_settled):
                self._add_attempt(trial, state)
            if record.status is Status.FAILED and retry_failed:
                self._update(trial, _retry)
            elif self._waits_for_a_call(trial, record):
                self._update(trial, lambda record: _note(record, ready=True))
        self.index.refresh()

    def _waits_for_a_call(self, trial: str, record: Record) -> bool:
        """It paused itself, or another scheduler left it where this one has no rung."""
        if record.status is not Status.PAUSED or record.is_ready:
            return False
        is_stranded = self.plan is not None and self._pending_rung(trial, record) is None
        return record.paused_itself or is_stranded

    def _recover(self, trial: str, last: FrozenTrial) -> None:
        """Give a trial whose record was damaged what its last attempt knows."""

        def recover(record: Record) -> None:
            add_params(record, last.params, last.distributions)
            _note(record, attempt=last.number)
            can_end = record.owner is None and Status.COMPLETE in TRANSITIONS[record.status]
            if last.state == TrialState.COMPLETE and can_end:
                record.become(Outcome(Status.COMPLETE, result=last.values))

        if is_trial(self._dir(trial).folder.names()):
            self._update(trial, recover)

    def sweep(self) -> None:
        """Settle the trials and close the attempts that dead workers left."""
        self.index.refresh()
        for trial in sorted(self.index.ready):
            if self.index.records[trial].cause is Cause.REBUILT:  # it may have been complete
                for attempt in self.sync.all(TrialState.COMPLETE):
                    if self.sync.trial_of(attempt) == trial:
                        self._recover(trial, attempt)
            self._fail_if_deadly(trial)
        for attempt in self.sync.dead():
            self._close_dead(attempt)

    def _fail_if_deadly(self, trial: str) -> None:
        record = self.index.records.get(trial)
        if record and record.status is Status.INTERRUPTED and record.deaths > self._max_retries:
            reason = f"its worker died {record.deaths} times after step {record.died_at}"
            warn_failed(trial, self._become(trial, Outcome(Status.FAILED, Cause.DEATH, reason)))

    def _close_dead(self, attempt: FrozenTrial) -> None:
        trial = self.sync.trial_of(attempt)
        if trial is None:
            self.sync.put_back(attempt.number)
            return
        record = self._dir(trial).stored()
        if record.owner is not None and record.search_state.attempt == attempt.number:
            return

        def adopt(record: Record) -> None:
            add_params(record, attempt.params, attempt.distributions)
            if record.search_state.attempt is None:
                _note(record, attempt=attempt.number)

        # One that died before its first claim still holds a queued trial or a grid's cell.
        is_first = record.search_state.attempt is None and record.owner is None
        if is_first or attempt.params.keys() - record.params.keys():
            record = self._update(trial, adopt)
        self.sync.close(attempt.number, record)

    def forget_dead_askers(self) -> None:
        for token in unguarded_askers(self.experiment):
            if not self.experiment.leases.is_held(token):
                self.experiment.leases.revoke(token)

    # Choosing the next trial

    def _add_attempt(self, trial: str, state: TrialState = TrialState.WAITING) -> None:
        record = self.index.records[trial]
        parent = self.index.records.get(record.parent[0]) if record.parent else None
        self.sync.add(trial, record, state, parent)

    def _ready(self) -> list[str]:
        def order(trial: str) -> tuple[bool, int, str]:
            return not self.index.records[trial].paused_itself, len(trial), trial

        return sorted(self.index.ready, key=order)

    def enqueue_ready(self) -> None:
        """For a caller that can't choose what is asked: queue an attempt for every ready trial."""
        if self.index.ready:
            unfinished = self.sync.all(TrialState.WAITING, TrialState.RUNNING)
            queued = {self.sync.trial_of(attempt) for attempt in unfinished}
            for trial in self._ready():
                if trial not in queued:
                    self._add_attempt(trial)

    def ask(self, n_trials: int) -> optuna.Trial | None:
        """The next Optuna trial to run, if there is anything to run."""
        self.sweep()
        all_started = len(self.index.configurations) >= n_trials
        while self._enqueue_next(all_started):
            asked = self._study.ask()
            if not all_started or ATTEMPT_ATTR in asked.user_attrs:
                return asked
            # Optuna hands out the oldest, so the user's surplus has to go behind a resume.
            self.sync.put_back(asked.number)
        return None

    def _enqueue_next(self, all_started: bool) -> bool:
        waiting = self.sync.all(TrialState.WAITING)
        if any(not all_started or self.sync.trial_of(attempt) for attempt in waiting):
            return True
        all_started = all_started or self.sync.is_exhausted()
        while not self.index.ready:
            action = self.plan.next(all_started, not self.index.running) if self.plan else None
            if action is not None:
                self._carry_out(action)
            elif all_started:
                return False
            else:
                self._create(self._new_id())
        self._add_attempt(self._ready()[0])
        return True

    def _new_id(self) -> str:
        while True:
            self.index.highest_id += 1
            if self._dir(trial := str(self.index.highest_id)).folder.stat() is None:
                return trial

    def _count_as_ours(self) -> None:
        self._created = None if self._created is None else self._created + 1

    def _create(self, trial: str) -> None:
        self._update(trial, _note)
        self._count_as_ours()

    def _carry_out(self, action: Action) -> None:
        if isinstance(action, Fork):
            self._fork(action)
        elif isinstance(action, Promote):
            self._promote(action.trial, action.past)
        else:
            self._become(action.trial, Outcome(Status.PRUNED, Cause.SCHEDULER, action.reason))

    def _promote(self, trial: str, past: int) -> None:
        def promote(record: Record) -> None:
            _note(record, cleared=past)
            # If its value passed several rungs, it now waits at the next.
            _note(record, ready=self._pending_rung(trial, record) is None)
            self.note_rungs(trial, record)

        self._update(trial, promote)

    def _fork(self, fork: Fork) -> None:
        parent, child = self.index.records[fork.parent], self._new_id()
        search = SearchState(
            parent.search_state.distributions,
            ready=True,
            cleared=fork.rung,
            replaces=fork.replaces,
            since=fork.rung,
        )
        try:
            record = self._dir(fork.parent).fork(parent.progress.step, child, fork.params, search)
        except (CorruptStateError, FileNotFoundError) as error:
            warn(f"Trial {fork.replaces} goes on, as trial {fork.parent} can't be forked: {error}")
            self._promote(fork.replaces, fork.rung)
            return
        self._count_as_ours()
        self.index.note(child, record)

    def claim(self, asked: optuna.Trial, supervisor: str | None, token: str | None) -> Claim | None:
        """Claim the trial behind an Optuna trial just asked for, unless it is not ready to run.

        `token` is the lease that keeps the attempt alive, by default the claim's own.
        """
        trial = self.sync.trial_of(asked)
        if trial is None and ATTEMPT_ATTR not in asked.user_attrs:
            self.sync.mark(asked, trial := self._new_id())
            self._create(trial)
        if trial is None:
            return None
        if token is not None:
            self.sync.name(asked, trial, token)
        self.index.note(trial, record := self._dir(trial).settle())
        self._fail_if_deadly(trial)
        if trial not in self.index.ready:
            return None
        # A seed gives the same stream in every worker and after every restart, so only the
        # worker that has made every trial so far may keep it.
        if self._created not in (None, len(self.index.records)):
            self._study.sampler.reseed_rng()
            self._created = None
        if isinstance(self._study.sampler, optuna.samplers.QMCSampler) and not asked.params:
            _ = asked.relative_params  # it draws the next index without a lock of its own
        search = replace(record.search_state, attempt=asked.number, ready=False)
        claim = Claim(self._dir(trial), supervisor, search)
        try:
            if token is None:
                self.sync.name(asked, trial, claim.lease.token)
        except BaseException:
            claim.withdraw()
            raise
        return claim

    # Judging a running trial

    def judge(self, claim: Claim, progress: Progress) -> int | None:
        """Take a running trial past the rungs that it has earned. Returns the one it waits at."""
        trial, record = claim.trial.id, replace(claim.record, progress=progress)
        if self.plan is None or self._pending_rung(trial, record) is None:
            return None
        record.progress = progress.between(0, progress.step)  # the run goes on changing its own

        def clear(stored: Record) -> None:
            stored.progress = record.progress
            _note(stored, cleared=record.search_state.cleared)
            self.note_rungs(trial, stored)

        with self.experiment.lock():
            self.index.refresh()
            self._observe(trial, record)
            while (rung := self._pending_rung(trial, record)) and self.plan.passes(trial, rung):
                _note(record, cleared=rung)
                self._observe(trial, record)
            if record.search_state.cleared != claim.record.search_state.cleared:
                claim.update(clear)
        return rung

    def note_rungs(self, trial: str, record: Record) -> None:
        if self.plan is not None:
            ranks = self.plan.ranks(TrialView.of(trial, record))
            reached = [rung for rung, _ in ranks if rung > record.search_state.since]
            if record.status is Status.COMPLETE:  # its last step was never judged
                reached = [rung for rung in reached if rung < record.progress.step]
            _note(record, rungs=tuple(reached))


def _retry(record: Record) -> None:
    record.become(Outcome(Status.INTERRUPTED, record.cause, record.reason, record.traceback))
    record.deaths = 0
