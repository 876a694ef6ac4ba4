"""Decide who runs what. Each worker has a coordinator, and uses it under the guard.

A scheduler's decisions make trials ready; a worker takes up only what is ready.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial

import optuna
from msgspec.structs import replace
from optuna.trial import FrozenTrial, TrialState

from trialstore._backends.base import Fence, Lease
from trialstore._checks import natural
from trialstore._errors import StateNotFoundError
from trialstore._handles.store import ATTEMPT_ATTR
from trialstore._search.index import Index
from trialstore._search.plan.chooser import Choice, Chooser, note_search
from trialstore._search.plan.schedule import Schedule, SchedulerFault
from trialstore._search.plan.step_budget import StepBudget
from trialstore._search.study import samplers
from trialstore._search.study.recovery import Recovery, warn_if_stuck
from trialstore._search.study.study_sync import StudySync
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.history import Progress
from trialstore._store.record import (
    EVERY_RUNG,
    FINISHED,
    Cause,
    Outcome,
    Record,
    Status,
)
from trialstore._store.trial_dir import TrialDir
from trialstore.schedulers.base import Resume
from trialstore.schedulers.views import SearchView

_OUT_OF_STEPS = Outcome(Status.PAUSED, Cause.BUDGET, "the step budget has no step left for it")


class Coordinator:
    def __init__(
        self,
        experiment: ExperimentDir,
        study: optuna.Study,
        max_retries: int,
        schedule: Schedule | None = None,
        n_trials: float = math.inf,
        step_budget: int | None = None,
    ) -> None:
        self.experiment = experiment
        self.sync = StudySync(study, experiment)
        self.schedule = schedule
        self._budget = None
        if step_budget is not None:
            self._budget = StepBudget(step_budget, experiment.settings().sign, schedule is not None)
        self.index = Index(experiment, TrialDir.settle, self._observe)
        self.chooser = Chooser(experiment, self.index, self.sync, schedule, self._budget, n_trials)
        self.recovery = Recovery(experiment, self.index, self.sync, max_retries)
        self._study = samplers.for_sampler(study)
        for attempt in self.sync.all():
            # An id is never used twice, even if its folder was deleted.
            self.index.saw_id(self.sync.trial_of(attempt) or "")

    def _observe(self, trial: str, record: Record | None) -> None:
        if self._budget is not None:
            kept = self.index.records.get(trial, self.index.deleted.get(trial))
            self._budget.observe(trial, kept)
        self.recovery.follower.observe(trial, record)
        self.chooser.observe(trial, record)

    def _dir(self, trial: str) -> TrialDir:
        return TrialDir(self.experiment, trial)

    def open(self, retry_failed: bool | Collection[str] = False) -> None:
        """At the start of a call: bring store and study level, and wake what waits for a call."""
        told = self.recovery.recover_records()
        for trial in sorted(self.index.records, key=natural):
            record = self.index.records[trial]
            is_settled = record.status not in (Status.NEW, Status.RUNNING, Status.INTERRUPTED)
            if trial not in told and is_settled and record.cause is not Cause.ENQUEUED:
                self._add_attempt(trial, self.sync.state_for(record))
            is_wanted = retry_failed if isinstance(retry_failed, bool) else trial in retry_failed
            if record.status is Status.FAILED and is_wanted:
                self.index.amend(trial, _retry)
            elif self._waits_for_a_call(record):
                self.index.amend(trial, lambda record: note_search(record, ready=True))
        self.recovery.level()

    def _waits_for_a_call(self, record: Record) -> bool:
        """It paused itself, or another scheduler left it where this one has no rung."""
        if record.status is not Status.PAUSED or record.is_ready:
            return False
        is_stranded = self.schedule is not None and self.chooser.pending_rung(record) is None
        return record.paused_itself or is_stranded

    # Taking up the next trial

    def _attempt(self, choice: Choice, state: TrialState) -> FrozenTrial:
        trial = choice.trial
        record = choice.unwritten or self.index.records[choice.trial]
        if record.status in FINISHED:
            record = replace(record, progress=self._dir(trial).quietly_stored().progress)
        parent = self.index.records.get(record.parent[0]) if record.parent else None
        after = 0  # a pruner compares whole curves, and a complete trial's is for people
        if self.schedule is not None and state != TrialState.COMPLETE:
            rung = self.schedule.rungs.after(record.search_state.cleared)
            if state.is_finished():
                after = min(record.parent[1], record.progress.step - 1) if record.parent else 0
            elif rung < (record.last_step or EVERY_RUNG):  # it may pause again
                after = record.progress.step
        return self.sync.attempt(trial, record, state, parent, after)

    def _add_attempt(self, trial: str, state: TrialState = TrialState.WAITING) -> None:
        self.sync.study.add_trial(self._attempt(Choice(trial), state))

    def enqueue_ready(self, ending: int | None = None) -> None:
        """For a caller that can't choose what is asked: queue an attempt for every ready trial.

        `ending` is the number of an attempt that Optuna is about to close.
        """
        if self.index.ready:
            unfinished = self.sync.all(TrialState.WAITING, TrialState.RUNNING)
            queued = {
                self.sync.trial_of(attempt) for attempt in unfinished if attempt.number != ending
            }
            for trial in self.chooser.ready():
                if trial not in queued:
                    self._add_attempt(trial)

    def take_up(self, supervisor: str | None) -> tuple[optuna.Trial, Claim] | None:
        """Claim the next trial to run. With None, see whether the chooser can `decide`."""
        self.recovery.sweep()
        while True:
            if self._has_queued(has_room := self.chooser.has_room()):
                self.chooser.start_over()
                asked = self._study.ask()
                if not has_room and ATTEMPT_ATTR not in asked.user_attrs:
                    # Optuna hands out the oldest, so the user's surplus has to go behind a resume.
                    self.sync.put_back(asked.number)
                    continue
                claim = self.claim(asked, supervisor, None)
            elif (choice := self.chooser.choose()) is not None:
                asked, claim = self._start(choice, supervisor)
            else:
                return None
            if claim is not None:
                return asked, claim
            self.sync.close(asked.number)

    def _start(self, choice: Choice, supervisor: str | None) -> tuple[optuna.Trial, Claim | None]:
        """The lease comes first, so that one write to the study makes the attempt and names it."""
        with ExitStack() as undo:
            undo.callback((lease := self.experiment.leases.lease()).close)
            asked = self.sync.start(self._attempt(choice, TrialState.RUNNING), lease.token)
            if (claim := self._claim(asked, choice, supervisor, lease)) is not None:
                undo.pop_all()
            return asked, claim

    def is_finished(self) -> bool:
        """Whether a worker would find nothing to do. It takes the guard, and starts nothing."""
        with self.experiment.lock():
            self.recovery.sweep()
            self.chooser.retire_replaced()
            if self.index.running or self._has_queued(self.chooser.has_room()):
                return False
            if self._budget is not None and self._budget.is_ending():
                return self._budget.finalist() is None
            if self.index.ready or self.chooser.can_start():
                return False
        return self.schedule is None or not self.schedule.decide(
            self.chooser.view(self.schedule, False)
        )

    def has_news(self) -> bool:
        """Without the guard: whether `take_up` may find what it last did not."""
        if self.index.is_outdated() or self._has_queued(self.chooser.has_room()):
            return True
        return next(self.sync.dead(), None) is not None

    def _has_queued(self, has_room: bool) -> bool:
        waiting = self.sync.all(TrialState.WAITING)
        return any(has_room or self.sync.trial_of(attempt) for attempt in waiting)

    def claim(self, asked: optuna.Trial, supervisor: str | None, token: str | None) -> Claim | None:
        """Claim the trial behind an Optuna trial just asked for, unless it is not ready to run.

        `token` is the lease that keeps the attempt alive, by default the claim's own.
        """
        trial = self.sync.trial_of(asked)
        if is_new := trial is None and ATTEMPT_ATTR not in asked.user_attrs:
            self.sync.mark(asked, trial := self.chooser.new_id())
        if trial is None:
            return None
        if token is not None:
            self.sync.name(asked, trial, token)
        first = self.chooser.first_record() if is_new else None
        claim = self._claim(asked, Choice(trial, first), supervisor)
        if claim is not None and token is None:
            try:
                self.sync.name(asked, trial, claim.lease.token)
            except BaseException:
                claim.withdraw()
                raise
        return claim

    def _claim(
        self,
        asked: optuna.Trial,
        choice: Choice,
        supervisor: str | None,
        lease: Lease | None = None,
    ) -> Claim | None:
        trial = choice.trial
        record = choice.unwritten or self._dir(choice.trial).settle()
        self.index.note(trial, record)
        self.recovery.fail_if_deadly(trial)
        if trial not in self.index.ready:
            return None
        warn_if_stuck(trial, record)
        # A seed gives the same stream in every worker and after every restart, so only the
        # worker that has made every trial so far may keep it.
        if self.chooser.created not in (None, len(self.index.records)):
            self._study.sampler.reseed_rng()
            self.chooser.created = None
        if isinstance(self._study.sampler, optuna.samplers.QMCSampler) and not asked.params:
            _ = asked.relative_params  # it draws the next index without a lock of its own
        search = replace(record.search_state, attempt=asked.number, ready=False)
        search = replace(search, allowed=self._allow(trial, record, in_loop=False))
        try:
            return Claim(self._dir(trial), supervisor, search, lease, record)
        except StateNotFoundError:
            self.index.note(trial, Record())
            return None

    # Judging a running trial

    def _allow(self, trial: str, record: Record, in_loop: bool) -> int:
        if self._budget is None:
            return 0
        cleared = record.search_state.cleared
        rung = EVERY_RUNG if self.schedule is None else self.schedule.rungs.after(cleared)
        return self._budget.allow(trial, rung, in_loop)

    def judge(self, claim: Claim, progress: Progress, last_step: int | None) -> Outcome | None:
        """Take a running trial past the rungs that it has earned, or say why it has to pause."""
        trial = claim.trial.id
        before = claim.record.search_state
        record = replace(claim.record, progress=progress, last_step=last_step)
        needs_steps = self._budget is not None and progress.step >= before.allowed
        if self.chooser.pending_rung(record) is None and not needs_steps:
            return None
        record.progress = progress.between(0, progress.step)  # the run goes on changing its own
        record.become(Outcome(Status.PAUSED, Cause.SCHEDULER))  # as it is if it doesn't go on

        def note() -> None:
            self.index.refresh()
            note_search(record, ready=self.chooser.pending_rung(record) is None)
            self.index.note(trial, replace(record))

        def go_on(allowed: int, stored: Record) -> None:
            stored.progress = record.progress
            stored.last_step = last_step
            note_search(stored, cleared=record.search_state.cleared, allowed=allowed)
            self.chooser.note_rungs(stored)

        def look(schedule: Schedule, guard: Fence) -> SearchView:
            note()
            return self.chooser.view(schedule, self.chooser.can_start())

        def write(guard: Fence) -> Record:
            allowed = progress.step
            if self._budget is not None and rung is None:
                note()
                allowed = self._allow(trial, record, in_loop=True)
            return claim.update(partial(go_on, allowed))

        while self.schedule is not None and (rung := self.chooser.pending_rung(record)) is not None:
            view = self.experiment.transact(partial(look, self.schedule))
            if self._budget is not None and self._budget.is_ending():
                resume = Resume(trial, to_end=True) if self._budget.finalist() == trial else None
            else:
                resume = self.schedule.passes(trial, view)
            if resume is None:
                break
            note_search(record, cleared=EVERY_RUNG if resume.to_end else rung)
        rung = self.chooser.pending_rung(record)
        if rung is None or record.search_state.cleared != before.cleared:
            self.index.note(trial, self.experiment.transact(write))
        if rung is not None:
            return Outcome(Status.PAUSED, Cause.SCHEDULER, f"it waits at the rung of step {rung}")
        is_spent = self._budget is not None and claim.record.search_state.allowed <= progress.step
        return _OUT_OF_STEPS if is_spent else None

    def note_release(self, record: Record) -> None:
        note_search(record, ready=record.cause is Cause.BUDGET)
        with suppress(SchedulerFault):  # `judge` has met it too, and the trial must be let go
            self.chooser.note_rungs(record)


def _retry(record: Record) -> None:
    record.become(Outcome(Status.INTERRUPTED, record.cause, record.reason, record.traceback))
    record.deaths = 0
