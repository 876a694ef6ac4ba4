"""Decide who runs what. Each worker has a coordinator, and uses it under the guard.

A scheduler's decisions make trials ready; a worker takes up only what is ready. Each is one
durable change to one record.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._backends.base import Fence, Lease
from trialstore._checks import natural
from trialstore._errors import CorruptStateError, StateNotFoundError, warn
from trialstore._handles.store import ATTEMPT_ATTR
from trialstore._search import samplers
from trialstore._search.index import Index
from trialstore._search.recovery import Recovery, warn_if_stuck
from trialstore._search.schedule import Schedule, SchedulerFault
from trialstore._search.step_budget import StepBudget
from trialstore._search.study_sync import StudySync
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.history import Progress
from trialstore._store.record import (
    EVERY_RUNG,
    FINISHED,
    Cause,
    Outcome,
    Record,
    SearchState,
    Status,
)
from trialstore._store.trial_dir import TrialDir
from trialstore.schedulers.base import Decision, Fork, Resume, Retire
from trialstore.schedulers.views import SearchView

_OUT_OF_STEPS = Outcome(Status.PAUSED, Cause.BUDGET, "the step budget has no step left for it")


class _Choice(NamedTuple):
    trial: str
    unwritten: Record | None = None  # a new or a promoted trial's, which its claim will write


def _trials_in(decision: Decision) -> list[str]:
    if isinstance(decision, Fork):
        return [decision.parent, decision.replaces]
    return [decision.trial] if isinstance(decision, Resume | Retire) else []


def _note(record: Record, **fields: Any) -> None:
    record.search = replace(record.search_state, **fields)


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
        self.experiment, self.sync = experiment, StudySync(study, experiment)
        self.schedule, self._n_trials, self._budget = schedule, n_trials, None
        if step_budget is not None:
            self._budget = StepBudget(step_budget, experiment.settings().sign, schedule is not None)
        self._question: SearchView | None = None  # what `take_up` needs a decision on
        self._has_decided = False  # since the last `take_up`
        self._successors: dict[str, str] = {}  # forks, by the trial that has yet to give way
        self.index = Index(experiment, TrialDir.settle, self._observe)
        self.recovery = Recovery(experiment, self.index, self.sync, max_retries)
        self._study = samplers.for_sampler(study)
        self._created: int | None = 0  # None once the sampler is reseeded
        for attempt in self.sync.all():
            # An id is never used twice, even if its folder was deleted.
            self.index.saw_id(self.sync.trial_of(attempt) or "")

    def _observe(self, trial: str, record: Record | None) -> None:
        if self._budget is not None:
            self._budget.observe(
                trial, self.index.records.get(trial, self.index.deleted.get(trial))
            )
        self.recovery.follower.observe(trial, record)
        if self.schedule is not None:
            self.schedule.standings.observe(trial, record)
            if record is not None and record.search_state.replaces is not None:
                self._successors[record.search_state.replaces] = trial

    def _pending_rung(self, record: Record) -> int | None:
        return None if self.schedule is None else self.schedule.rungs.pending(record)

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
                self.index.amend(trial, lambda record: _note(record, ready=True))
        self.recovery.level()

    def _waits_for_a_call(self, record: Record) -> bool:
        """It paused itself, or another scheduler left it where this one has no rung."""
        if record.status is not Status.PAUSED or record.is_ready:
            return False
        is_stranded = self.schedule is not None and self._pending_rung(record) is None
        return record.paused_itself or is_stranded

    # Choosing the next trial

    def _attempt(self, choice: _Choice, state: TrialState) -> FrozenTrial:
        trial, record = choice.trial, choice.unwritten or self.index.records[choice.trial]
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
        self.sync.study.add_trial(self._attempt(_Choice(trial), state))

    def _ready(self) -> list[str]:
        def order(trial: str) -> tuple[bool, bool, int, str]:
            record = self.index.records[trial]
            return record.cause is not Cause.ENQUEUED, not record.paused_itself, len(trial), trial

        return sorted(self.index.ready, key=order)

    def enqueue_ready(self, ending: int | None = None) -> None:
        """For a caller that can't choose what is asked: queue an attempt for every ready trial.

        `ending` is the number of an attempt that Optuna is about to close.
        """
        if self.index.ready:
            unfinished = self.sync.all(TrialState.WAITING, TrialState.RUNNING)
            queued = {
                self.sync.trial_of(attempt) for attempt in unfinished if attempt.number != ending
            }
            for trial in self._ready():
                if trial not in queued:
                    self._add_attempt(trial)

    def take_up(self, supervisor: str | None) -> tuple[optuna.Trial, Claim] | None:
        """Claim the next trial to run. With None, see whether `decide` brings another."""
        self._question = None
        self.recovery.sweep()
        while True:
            if self._has_queued(has_room := self._has_room()):
                self._has_decided, asked = False, self._study.ask()
                if not has_room and ATTEMPT_ATTR not in asked.user_attrs:
                    # Optuna hands out the oldest, so the user's surplus has to go behind a resume.
                    self.sync.put_back(asked.number)
                    continue
                claim = self.claim(asked, supervisor, None)
            elif (choice := self._choose()) is not None:
                asked, claim = self._start(choice, supervisor)
            else:
                return None
            if claim is not None:
                return asked, claim
            self.sync.close(asked.number)

    def _start(self, choice: _Choice, supervisor: str | None) -> tuple[optuna.Trial, Claim | None]:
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
            self._retire_replaced()
            if self.index.running or self._has_queued(self._has_room()):
                return False
            if self._budget is not None and self._budget.is_ending():
                return self._budget.finalist() is None
            if self.index.ready or self._can_start():
                return False
        return self.schedule is None or not self.schedule.decide(self._view(self.schedule, False))

    def has_news(self) -> bool:
        """Without the guard: whether `take_up` may find what it last did not."""
        if self.index.is_outdated() or self._has_queued(self._has_room()):
            return True
        return next(self.sync.dead(), None) is not None

    def _has_queued(self, has_room: bool) -> bool:
        waiting = self.sync.all(TrialState.WAITING)
        return any(has_room or self.sync.trial_of(attempt) for attempt in waiting)

    def decide(self) -> bool:
        """Outside the guard: get the decision that `take_up` lacked, and say if it lacked one."""
        if self.schedule is None or self._question is None:
            return False
        self.schedule.decide(self._question)
        self._has_decided = True
        return True

    def _is_ending(self) -> bool:
        return self._budget is not None and self._budget.is_ending()

    def _has_room(self) -> bool:
        return len(self.index.configurations) < self._n_trials and not self._is_ending()

    def _can_start(self) -> bool:
        return self._has_room() and not self.sync.is_exhausted()

    def _view(self, schedule: Schedule, can_start: bool) -> SearchView:
        steps_left = None if self._budget is None else max(0, self._budget.left)
        return schedule.standings.view(can_start, steps_left)

    def _choose(self) -> _Choice | None:
        is_recent, self._has_decided = self._has_decided, False
        self._retire_replaced()
        if self._budget is not None and self._budget.is_ending():
            return self._choose_finalist(self._budget)
        while not self.index.ready:
            can_start, decision = self._can_start(), None
            if self.schedule is not None:
                if not self.schedule.stands(
                    view := self._view(self.schedule, can_start), is_recent
                ):
                    self._question = view
                    return None
                decision, is_recent = self.schedule.decision, False
            if decision is None and can_start:
                return _Choice(self._new_id(), self._first_record())
            if decision is None:
                return self._choose() if self.index.drop_missing() else None
            if self.index.drop_missing(_trials_in(decision)):
                continue
            if isinstance(decision, Resume) and (record := self._promoted(decision)):
                return _Choice(decision.trial, record)
            self._carry_out(decision)
        first = self._ready()[0]
        return self._choose() if self.index.drop_missing([first]) else _Choice(first)

    def _choose_finalist(self, budget: StepBudget) -> _Choice | None:
        trial = budget.finalist()
        if trial is None or trial in self.index.running:
            return None
        if self.index.drop_missing([trial]) or not self._promote(trial, EVERY_RUNG):
            return self._choose()
        return _Choice(trial)

    def _new_id(self) -> str:
        while True:
            self.index.highest_id += 1
            if self._dir(trial := str(self.index.highest_id)).folder.stat() is None:
                return trial

    def _first_record(self) -> Record:
        self._count_as_ours()
        return Record(search=SearchState())

    def _count_as_ours(self) -> None:
        self._created = None if self._created is None else self._created + 1

    def _carry_out(self, decision: Decision) -> None:
        if isinstance(decision, Fork):
            self._fork(decision)
        elif isinstance(decision, Resume):
            self._promote(decision.trial, EVERY_RUNG if decision.to_end else None)
        elif isinstance(decision, Retire):
            self._retire(decision.trial, decision.reason)
        else:
            params = samplers.open_to_a_scheduler(self._study.sampler, decision.params)
            self.index.update(self._new_id(), lambda record: _note(record, proposed=params))
            self._count_as_ours()

    def _retire(self, trial: str, reason: str) -> None:
        pruned = Outcome(Status.PRUNED, Cause.SCHEDULER, reason)
        self.index.amend(trial, lambda record: record.become(pruned))

    def _retire_replaced(self) -> None:
        """A fork is made before the trial that it replaces is retired, so a crash loses neither."""
        while self._successors:
            weak, fork = self._successors.popitem()
            is_held = weak in self.index.records and self.index.records[weak].is_held
            if is_held and not self.index.drop_missing([weak]):
                self._retire(weak, f"it gave way to trial {fork}")

    def _promote(self, trial: str, past: int | None = None) -> bool:
        """By default, past the rung at which it waits. False if it no longer does."""
        return self.index.amend(trial, partial(self._let_past, past)) is not None

    def _let_past(self, rung: int | None, record: Record) -> None:
        _note(record, cleared=rung or self._pending_rung(record))
        # If its value passed several rungs, it now waits at the next.
        _note(record, ready=self._pending_rung(record) is None)
        self.note_rungs(record)

    def _promoted(self, resume: Resume) -> Record | None:
        """The record of a trial that is to run at once, so that its claim writes the decision."""
        record = self._dir(resume.trial).settle()
        if not record.is_held or record.search != self.index.records[resume.trial].search:
            return None
        self._let_past(EVERY_RUNG if resume.to_end else None, record)
        return record if record.is_ready else None

    def _fork(self, fork: Fork) -> None:
        parent, child = self.index.records[fork.parent], self._new_id()
        rung, params = self._pending_rung(parent) or 0, {**parent.params, **fork.params}
        search = SearchState(
            parent.search_state.distributions,
            ready=True,
            cleared=rung,
            replaces=fork.replaces,
            since=rung,
            place=self.index.records[fork.replaces].place(fork.replaces),
        )
        try:
            record = self._dir(fork.parent).fork(parent.progress.step, child, params, search)
        except (CorruptStateError, FileNotFoundError) as error:
            warn(f"Trial {fork.replaces} goes on, as trial {fork.parent} can't be forked: {error}")
            self._promote(fork.replaces)
            return
        self._count_as_ours()
        self.index.note(child, record)
        self._retire_replaced()

    def claim(self, asked: optuna.Trial, supervisor: str | None, token: str | None) -> Claim | None:
        """Claim the trial behind an Optuna trial just asked for, unless it is not ready to run.

        `token` is the lease that keeps the attempt alive, by default the claim's own.
        """
        trial = self.sync.trial_of(asked)
        if is_new := trial is None and ATTEMPT_ATTR not in asked.user_attrs:
            self.sync.mark(asked, trial := self._new_id())
        if trial is None:
            return None
        if token is not None:
            self.sync.name(asked, trial, token)
        claim = self._claim(
            asked, _Choice(trial, self._first_record() if is_new else None), supervisor
        )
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
        choice: _Choice,
        supervisor: str | None,
        lease: Lease | None = None,
    ) -> Claim | None:
        trial, record = choice.trial, choice.unwritten or self._dir(choice.trial).settle()
        self.index.note(trial, record)
        self.recovery.fail_if_deadly(trial)
        if trial not in self.index.ready:
            return None
        warn_if_stuck(trial, record)
        # A seed gives the same stream in every worker and after every restart, so only the
        # worker that has made every trial so far may keep it.
        if self._created not in (None, len(self.index.records)):
            self._study.sampler.reseed_rng()
            self._created = None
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
        trial, before = claim.trial.id, claim.record.search_state
        record = replace(claim.record, progress=progress, last_step=last_step)
        needs_steps = self._budget is not None and progress.step >= before.allowed
        if self._pending_rung(record) is None and not needs_steps:
            return None
        record.progress = progress.between(0, progress.step)  # the run goes on changing its own
        record.become(Outcome(Status.PAUSED, Cause.SCHEDULER))  # as it is if it doesn't go on

        def note() -> None:
            self.index.refresh()
            _note(record, ready=self._pending_rung(record) is None)
            self.index.note(trial, replace(record))

        def go_on(allowed: int, stored: Record) -> None:
            stored.progress, stored.last_step = record.progress, last_step
            _note(stored, cleared=record.search_state.cleared, allowed=allowed)
            self.note_rungs(stored)

        def look(schedule: Schedule, guard: Fence) -> SearchView:
            note()
            return self._view(schedule, self._can_start())

        def write(guard: Fence) -> Record:
            allowed = progress.step
            if self._budget is not None and rung is None:
                note()
                allowed = self._allow(trial, record, in_loop=True)
            return claim.update(partial(go_on, allowed))

        while self.schedule is not None and (rung := self._pending_rung(record)) is not None:
            view = self.experiment.transact(partial(look, self.schedule))
            if self._budget is not None and self._budget.is_ending():
                resume = Resume(trial, to_end=True) if self._budget.finalist() == trial else None
            else:
                resume = self.schedule.passes(trial, view)
            if resume is None:
                break
            _note(record, cleared=EVERY_RUNG if resume.to_end else rung)
        rung = self._pending_rung(record)
        if rung is None or record.search_state.cleared != before.cleared:
            self.index.note(trial, self.experiment.transact(write))
        if rung is not None:
            return Outcome(Status.PAUSED, Cause.SCHEDULER, f"it waits at the rung of step {rung}")
        is_spent = self._budget is not None and claim.record.search_state.allowed <= progress.step
        return _OUT_OF_STEPS if is_spent else None

    def note_release(self, record: Record) -> None:
        _note(record, ready=record.cause is Cause.BUDGET)
        with suppress(SchedulerFault):  # `judge` has met it too, and the trial must be let go
            self.note_rungs(record)

    def note_rungs(self, record: Record) -> None:
        if self.schedule is not None:
            values = self.schedule.rungs.values(record)
            reached = [rung for rung, _ in values if rung > record.search_state.since]
            if record.status is Status.COMPLETE:  # its last step was never judged
                reached = [rung for rung in reached if rung < record.progress.step]
            _note(record, rungs=tuple(reached))


def _retry(record: Record) -> None:
    record.become(Outcome(Status.INTERRUPTED, record.cause, record.reason, record.traceback))
    record.deaths = 0
