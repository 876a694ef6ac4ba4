"""Decide which trial runs next, and how far. Each worker has a coordinator of its own.

A scheduler's decisions make trials ready, and a worker takes up only what is ready. Methods run
under the guard, unless they say otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import optuna
from msgspec.structs import replace
from optuna.trial import FrozenTrial

from trialstore._backends.base import Fence, Lease
from trialstore._checks import natural
from trialstore._errors import StateNotFoundError, warn
from trialstore._format.records import Provenance
from trialstore._search.index import Index
from trialstore._search.plan.decisions import Decisions, note_search, trials_in
from trialstore._search.plan.recovery import Recovery, warn_if_stuck
from trialstore._search.plan.schedule import NoSchedule, Schedule, SchedulerFault
from trialstore._search.plan.step_budget import NoStepBudget, StepBudget
from trialstore._search.study import optuna_private, rows
from trialstore._search.study.mirror import StudyMirror
from trialstore._search.study.row_index import RowIndex
from trialstore._store import repair
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.ranking import age
from trialstore._store.record import EVERY_RUNG, Cause, Outcome, Record, SearchState, Status
from trialstore._store.trial_dir import TrialDir
from trialstore.schedulers.base import Resume
from trialstore.schedulers.views import SearchView

_OUT_OF_STEPS = Outcome(Status.PAUSED, Cause.BUDGET, "the step budget has no step left for it")


class Taken(NamedTuple):
    """A trial that a worker has claimed, and its row in the study."""

    asked: optuna.Trial
    claim: Claim


class _NextTrial(NamedTuple):
    """The trial that is to run next."""

    trial: str
    unwritten: Record | None = None  # a new or a promoted trial's record, which its claim writes


class Coordinator:
    """The chooser of the next trial: it starts, resumes, judges and retires a search's trials.

    Args:
        max_retries: A trial that has killed more workers than this, without progress, fails.
        schedule: By default there is no scheduler.
        budget: By default there is no limit on the steps.
        n_trials: The limit on the configurations.
        ran: What runs the trials that it claims.
    """

    def __init__(
        self,
        experiment: ExperimentDir,
        study: optuna.Study,
        max_retries: int,
        schedule: Schedule | None = None,
        budget: StepBudget | None = None,
        n_trials: float = math.inf,
        ran: Provenance | None = None,
    ) -> None:
        self._experiment = experiment
        self._sampler = study.sampler
        self._schedule = schedule or NoSchedule()
        self._budget = budget or NoStepBudget()
        self._n_trials = n_trials
        self._ran = ran
        self._rows = RowIndex(study, experiment)
        self._mirror = StudyMirror(study, experiment, self._rows)
        self._index = Index(experiment, TrialDir.settle, self._observe)
        self._recovery = Recovery(experiment, self._index, self._rows, self._mirror, max_retries)
        self._decisions = Decisions(experiment, self._index, self._schedule, study.sampler)
        self._question: SearchView | None = None  # what `take_up` needs a decision on
        self._has_decided = False  # since the last `take_up`
        self._has_reseeded = False
        self._rows.look()
        for trial in self._rows.trials:
            self._index.saw_id(trial)  # an id is never used twice, even if its folder was deleted

    def _observe(self, trial: str, record: Record | None) -> None:
        counted = self._index.records.get(trial, self._index.deleted.get(trial))
        self._budget.observe(trial, counted)
        self._mirror.observe(trial, record)
        self._schedule.observe(trial, record)
        self._decisions.observe(trial, record)

    # The start and the end of a call

    def open(self, retry_failed: bool | Collection[str] = False) -> None:
        """At the start of a call: bring store and study level, and wake what waits for a call."""
        self._recovery.recover_records()
        for trial in sorted(self._index.records, key=natural):
            record = self._index.records[trial]
            is_wanted = retry_failed if isinstance(retry_failed, bool) else trial in retry_failed
            if record.status is Status.FAILED and is_wanted:
                self._retry(trial, record)
            elif self._waits_for_a_call(record):
                self._index.amend(trial, partial(note_search, ready=True))
        self.level()

    def _retry(self, trial: str, record: Record) -> None:
        if TrialDir(self._experiment, trial).can_go_on(record):
            self._index.amend(trial, _make_interrupted)
        else:
            warn(
                f"Trial {trial} is not retried: its last checkpoint was collected or removed. To "
                "train it from the start, use study.enqueue_trial(trial.params)."
            )

    def _waits_for_a_call(self, record: Record) -> bool:
        """Whether it paused itself, or another scheduler left it where this one has no rung."""
        if record.status is not Status.PAUSED or record.is_ready:
            return False
        is_stranded = self.has_scheduler and self._schedule.rungs.pending(record) is None
        return record.paused_itself or is_stranded

    def level(self) -> None:
        """See to all that was changed or deleted, and warn of what a user's study can't follow."""
        self._recovery.sweep(catches_up=False)
        self._index.drop_missing()
        trials = {*self._index.records, *self._rows.trials}
        self._mirror.follow(trials, self._index.records, warns=True)

    def sweep(self) -> None:
        """Settle the trials and the rows that dead workers left."""
        self._recovery.sweep()

    # What is asked about the search, outside the guard

    @property
    def has_scheduler(self) -> bool:
        return not isinstance(self._schedule, NoSchedule)

    @property
    def has_running_trials(self) -> bool:
        return bool(self._index.running)

    def records(self) -> dict[str, Record]:
        """The search's records, as they were last read."""
        return dict(self._index.records)

    def left_waiting(self) -> list[str]:
        """The trials that a user has enqueued, and for which the step budget has too few steps."""
        waiting = ((trial, self._index.records[trial]) for trial in self._index.ready)
        enqueued = [t for t, r in waiting if r.cause is Cause.ENQUEUED or r.counts_as_complete]
        is_ending = self._budget.is_ending()
        return sorted((t for t in enqueued if is_ending or self._budget.falls_short(t)), key=age)

    def left_halfway(self) -> list[str]:
        """The once complete trials that have trained on, until the step budget stopped them."""
        halfway = []
        for trial in sorted(self._index.ready, key=age):
            record = self._index.records[trial]
            has_trained_on = record.search_state.extended and not record.counts_as_complete
            if has_trained_on and record.cause is Cause.BUDGET:
                halfway.append(trial)
        return halfway

    def has_news(self) -> bool:
        """Whether `take_up` may find what it last did not."""
        if self._index.is_outdated():
            return True
        self._rows.look()
        has_queued = self._rows.next_queued(self._has_room()) is not None
        return has_queued or any(self._rows.dead_rows())

    def is_finished(self) -> bool:
        """Whether a worker would find nothing to do. It takes the guard, and starts nothing."""
        with self._experiment.lock():
            self._recovery.sweep()
            self._decisions.retire_replaced()
            if self._index.running or self._rows.next_queued(self._has_room()):
                return False
            if self._budget.is_ending():
                return self._last_to_run() is None
            if self._ready() or self._can_start():
                return False
        return self._schedule.decide(self._view(can_start=False)) is None

    def decide(self) -> bool:
        """Get the scheduler's decision that `take_up` lacked, and say whether it lacked one."""
        if self._question is None:
            return False
        self._schedule.decide(self._question)
        self._has_decided = True
        return True

    # Choosing the next trial

    def _has_room(self) -> bool:
        return len(self._index.configurations) < self._n_trials and not self._budget.is_ending()

    def _can_start(self) -> bool:
        return self._has_room() and not self._mirror.is_exhausted()

    def _view(self, can_start: bool) -> SearchView:
        return self._schedule.standings.view(can_start, self._budget.steps_left)

    def _ready(self) -> list[str]:
        """The trials that wait for a worker, in the order in which they get one."""

        def order(trial: str) -> tuple[object, ...]:
            record = self._index.records[trial]
            return record.cause is not Cause.ENQUEUED, not record.paused_itself, age(trial)

        return sorted((t for t in self._index.ready if not self._budget.falls_short(t)), key=order)

    def _choose(self, is_recent: bool = False) -> _NextTrial | None:
        """The next trial. `is_recent` says that the scheduler has only just made its decision."""
        self._decisions.retire_replaced()
        if self._budget.is_ending():
            return self._choose_last()
        while not (ready := self._ready()):
            can_start = self._can_start()
            view = self._view(can_start)
            if not self._schedule.stands(view, is_recent):
                self._question = view
                return None
            is_recent = False
            decision = self._schedule.decision
            if decision is None and can_start:
                return self._new_trial()
            if decision is None:
                return self._choose() if self._index.drop_missing() else None
            if self._index.drop_missing(trials_in(decision)):
                continue
            if isinstance(decision, Resume) and (promoted := self._decisions.promoted(decision)):
                return _NextTrial(decision.trial, promoted)
            self._decisions.carry_out(decision)
        return self._choose() if self._index.drop_missing(ready[:1]) else _NextTrial(ready[0])

    def _last_to_run(self) -> str | None:
        """The trial to take up once the steps that are left are all the finalist's."""
        finalist = self._budget.finalist()
        if finalist is not None:
            record = self._index.records[finalist]
            waits_for_a_call = record.paused_itself and not record.is_ready
            if record.status is not Status.RUNNING and not waits_for_a_call:
                return finalist
        # Only its loop knows whether it needs another step. If it does, it pauses at once.
        for trial in self._ready():
            record = self._index.records[trial]
            if record.status is Status.INTERRUPTED and record.progress.step:
                return trial
        return None

    def _choose_last(self) -> _NextTrial | None:
        trial = self._last_to_run()
        if trial is None:
            return None
        if self._index.drop_missing([trial]):
            return self._choose()
        if trial == self._budget.finalist() and not self._decisions.promote(trial, EVERY_RUNG):
            return self._choose()
        return _NextTrial(trial)

    def _new_trial(self) -> _NextTrial:
        return _NextTrial(self._decisions.new_id(), Record(search=SearchState()))

    # Taking a trial up

    def take_up(self, supervisor: str | None) -> Taken | None:
        """Claim the next trial to run. With None, see whether `decide` brings one.

        `supervisor` is the lease of the process that started this one, if any did.
        """
        self._recovery.sweep()
        while True:
            is_recent = self._has_decided
            self._has_decided = False
            self._question = None
            next_up = self._rows.next_queued(self._has_room()) or self._choose(is_recent)
            if next_up is None:
                self._mirror.catch_up(self._index.records)  # with any trial that was just retired
                return None
            taken = self._start(next_up, supervisor)
            if taken is not None:
                return taken
            self._rows.look()

    def _start(self, next_up: FrozenTrial | _NextTrial, supervisor: str | None) -> Taken | None:
        """Claim a queued row's trial, or a chosen one. None if it turns out not to be ready."""
        with ExitStack() as undo:
            # The lease comes first, so that the write that makes a row also names its worker.
            lease = self._experiment.leases.lease()
            undo.callback(lease.close)
            if isinstance(next_up, _NextTrial):
                choice = next_up
                asked = self._open_row(choice, lease.token)
            elif (popped := self._mirror.take_queued(next_up)) is not None:
                asked = popped
                choice = self._name_row(asked, lease.token)
            else:
                return None
            claim = self._claim(asked, choice, supervisor, lease)
            if claim is not None:
                undo.pop_all()
                return Taken(asked, claim)
        self._rows.look()
        self._mirror.settle(self._mirror.read(asked), self._index.records.get(choice.trial))
        return None

    def _open_row(self, choice: _NextTrial, token: str) -> optuna.Trial:
        record = self._with_what_it_told(choice)
        parent = self._index.records.get(record.parent[0]) if record.parent else None
        self._mirror.catch_up(self._index.records)
        return self._mirror.take_up(
            choice.trial, record, parent, token, inherits_curve=not self.has_scheduler
        )

    def _with_what_it_told(self, choice: _NextTrial) -> Record:
        """A trial's record. A user's fork has only its checkpoint to say what its parent told."""
        record = choice.unwritten or self._index.records[choice.trial]
        if record.parent and record.search_state.attempt is None and not record.search_state.told:
            record = replace(record)
            repair.catch_up(TrialDir(self._experiment, choice.trial).folder, record)
        return record

    def _name_row(self, asked: optuna.Trial, token: str) -> _NextTrial:
        """Tie a row that has come from Optuna's queue to its trial, which may be a new one."""
        trial = self._rows.trial_of(asked)
        choice = self._new_trial() if trial is None else _NextTrial(trial)
        self._mirror.name(asked, choice.trial, token)
        return choice

    def _claim(
        self, asked: optuna.Trial, choice: _NextTrial, supervisor: str | None, lease: Lease | None
    ) -> Claim | None:
        """Claim the chosen trial for this row. None if it turns out not to be ready."""
        trial = choice.trial
        directory = TrialDir(self._experiment, trial)
        record = choice.unwritten or directory.settle()
        self._index.note(trial, record)
        self._recovery.fail_if_deadly(trial)
        if trial not in self._index.ready:
            return None
        warn_if_stuck(trial, record)
        self._prepare_sampler(asked, record)
        search = replace(
            record.search_state,
            attempt=asked.number,
            number=self._mirror.first_number(trial, record, asked),
            told=self._with_what_it_told(choice).search_state.told,
            ready=False,
            allowed=self._allow(trial, record, in_loop=False),
        )
        try:
            return Claim(directory, supervisor, search, lease, record, self._ran)
        except StateNotFoundError:
            self._index.note(trial, Record())
            return None

    def _prepare_sampler(self, asked: optuna.Trial, record: Record) -> None:
        # A seed gives the same stream in every worker and after every restart, so only the
        # worker that has made every trial so far may keep it.
        if not self._has_reseeded and self._decisions.trials_made != len(self._index.records):
            self._sampler.reseed_rng()
            self._has_reseeded = True
        is_undrawn = not asked.params and record.parent is None
        if is_undrawn and isinstance(self._sampler, optuna.samplers.QMCSampler):
            _ = asked.relative_params  # it draws the next index without a lock of its own

    # Under `resumable`, where Optuna asks for the rows and finishes them

    def claim_asked(self, asked: optuna.Trial, token: str) -> Claim | None:
        """Claim the trial behind a row that Optuna has handed out, unless it is not ready to run.

        `token` is the lease that shows that the row is in use.
        """
        self._index.refresh()
        self._rows.look()
        if self._rows.trial_of(asked) is None and rows.link_of(optuna_private.snapshot_of(asked)):
            return None  # it is another experiment's
        return self._claim(asked, self._name_row(asked, token), None, None)

    def enqueue_ready(self, ending: int | None = None) -> None:
        """Put every ready trial in Optuna's queue. `ending` is a row that Optuna will finish."""
        self._recovery.sweep()
        ready = {trial: self._with_what_it_told(_NextTrial(trial)) for trial in self._ready()}
        if ready:
            self._mirror.enqueue(ready, self._index.records, ending)

    def follow(self, trial: str) -> None:
        """Withdraw a trial's earlier result if it no longer holds, or warn that it can't be."""
        self._mirror.follow([trial], {}, warns=True)

    def show_status(self, asked: optuna.Trial, record: Record) -> None:
        """Show a trial's status on a row that Optuna is about to finish."""
        self._mirror.note_status(asked, record)

    def settle_row(self, asked: optuna.Trial) -> None:
        """Park or finish a row that Optuna won't, as the process may be about to end."""
        self._index.refresh()
        self._rows.look()
        self._recovery.settle_row(self._mirror.read(asked))

    def give_up_row(self, asked: optuna.Trial) -> None:
        """Keep Optuna from finishing a row whose trial another worker has taken over."""
        self._mirror.divert(asked)

    # Judging a running trial, and letting it go

    def _allow(self, trial: str, record: Record, in_loop: bool) -> int:
        rung = self._schedule.rungs.after(record.search_state.cleared)
        return self._budget.allow(trial, rung, in_loop)

    def is_at_a_rung(self, record: Record) -> bool:
        return self._schedule.rungs.pending(record) is not None

    def judge(self, claim: Claim, record: Record) -> Outcome | None:
        """Take a running trial past the rungs that it has earned, or say why it has to pause.

        It takes the guard as it needs it, and never while the scheduler decides.

        Args:
            claim: The trial's.
            record: A copy of its record, with all that the run knows by now.
        """
        if not self.is_at_a_rung(record) and not self._budget.has_used_up(record):
            return None
        trial = claim.trial.id
        cleared = record.search_state.cleared
        record.progress = record.progress.between(0, record.progress.step)  # the run's goes on
        record.become(Outcome(Status.PAUSED, Cause.SCHEDULER))  # as it is if it doesn't go on
        rung = self._pass_rungs(trial, record)
        if rung is None or record.search_state.cleared != cleared:
            written = self._experiment.transact(partial(self._write_verdict, claim, record))
            self._index.note(trial, written)
        if rung is not None:
            return Outcome(Status.PAUSED, Cause.SCHEDULER, f"it waits at the rung of step {rung}")
        return _OUT_OF_STEPS if self._budget.has_used_up(claim.record) else None

    def _pass_rungs(self, trial: str, record: Record) -> int | None:
        """Clear in `record` the rungs that it passes, and return the one at which it waits."""
        while (rung := self._schedule.rungs.pending(record)) is not None:
            view = self._experiment.transact(partial(self._view_with, trial, record))
            if self._budget.is_ending():
                resume = Resume(trial, to_end=True) if self._budget.finalist() == trial else None
            else:
                resume = self._schedule.passes(trial, view)
            if resume is None:
                return rung
            note_search(record, cleared=EVERY_RUNG if resume.to_end else rung)
        return None

    def _note_as_paused(self, trial: str, record: Record) -> None:
        self._index.refresh()
        note_search(record, ready=not self.is_at_a_rung(record))
        self._index.note(trial, replace(record))

    def _view_with(self, trial: str, record: Record, guard: Fence) -> SearchView:
        self._note_as_paused(trial, record)
        return self._view(self._can_start())

    def _write_verdict(self, claim: Claim, record: Record, guard: Fence) -> Record:
        """Write the rungs that a running trial has cleared, and the steps that it may train."""
        allowed = record.progress.step
        if self._budget.steps_left is not None and not self.is_at_a_rung(record):
            self._note_as_paused(claim.trial.id, record)
            allowed = self._allow(claim.trial.id, record, in_loop=True)

        def go_on(stored: Record) -> None:
            stored.progress = record.progress
            stored.last_step = record.last_step
            stored.constraints = record.constraints
            stored.params = record.params
            stored.search = replace(record.search_state, ready=False, allowed=allowed)
            self._schedule.note_rungs(stored)

        return claim.update(go_on)

    def note_release(self, record: Record) -> None:
        """Put into the record of a trial that is being let go whether it waits, and where."""
        note_search(record, ready=record.cause is Cause.BUDGET)
        with suppress(SchedulerFault):  # `judge` has met it too, and the trial must be let go
            self._schedule.note_rungs(record)

    def release_row(self, asked: optuna.Trial, record: Record) -> None:
        """Park or finish the row of a trial that has just been let go."""
        self._mirror.release(asked, record)

    def read_row(self, asked: optuna.Trial) -> FrozenTrial:
        return self._mirror.read(asked)


def _make_interrupted(record: Record) -> None:
    record.become(Outcome(Status.INTERRUPTED, record.cause, record.reason, record.traceback))
    record.deaths = 0
