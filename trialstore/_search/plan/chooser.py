"""Choose the trial that runs next, and carry out a scheduler's decisions on the way to it.

Each decision is one durable change to one record. All but `decide` runs under the guard.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from trialstore._errors import CorruptStateError, warn
from trialstore._search.index import Index
from trialstore._search.plan.schedule import Schedule
from trialstore._search.plan.step_budget import StepBudget
from trialstore._search.study import samplers
from trialstore._search.study.study_sync import StudySync
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import (
    EVERY_RUNG,
    Cause,
    Outcome,
    Record,
    SearchState,
    Status,
)
from trialstore._store.trial_dir import TrialDir
from trialstore.schedulers.base import Decision, Fork, Resume, Retire
from trialstore.schedulers.views import SearchView


class Choice(NamedTuple):
    trial: str
    unwritten: Record | None = None  # a new or a promoted trial's, which its claim will write


def _trials_in(decision: Decision) -> list[str]:
    if isinstance(decision, Fork):
        return [decision.parent, decision.replaces]
    return [decision.trial] if isinstance(decision, Resume | Retire) else []


def note_search(record: Record, **fields: Any) -> None:
    record.search = replace(record.search_state, **fields)


class Chooser:
    def __init__(
        self,
        experiment: ExperimentDir,
        index: Index,
        sync: StudySync,
        schedule: Schedule | None,
        budget: StepBudget | None,
        n_trials: float,
    ) -> None:
        self._experiment = experiment
        self._index = index
        self._sync = sync
        self._schedule = schedule
        self._budget = budget
        self._n_trials = n_trials
        self._question: SearchView | None = None  # what `choose` needs a decision on
        self._has_decided = False  # since the last `choose`
        self._successors: dict[str, str] = {}  # forks, by the trial that has yet to give way
        self.created: int | None = 0  # the trials that it has made; None once that doesn't matter

    def observe(self, trial: str, record: Record | None) -> None:
        if self._schedule is not None:
            self._schedule.standings.observe(trial, record)
            if record is not None and record.search_state.replaces is not None:
                self._successors[record.search_state.replaces] = trial

    def start_over(self) -> None:
        """A decision is recent only for the very next choice."""
        self._question = None
        self._has_decided = False

    def pending_rung(self, record: Record) -> int | None:
        return None if self._schedule is None else self._schedule.rungs.pending(record)

    def ready(self) -> list[str]:
        def order(trial: str) -> tuple[bool, bool, int, str]:
            record = self._index.records[trial]
            return record.cause is not Cause.ENQUEUED, not record.paused_itself, len(trial), trial

        return sorted(self._index.ready, key=order)

    def _is_ending(self) -> bool:
        return self._budget is not None and self._budget.is_ending()

    def has_room(self) -> bool:
        return len(self._index.configurations) < self._n_trials and not self._is_ending()

    def can_start(self) -> bool:
        return self.has_room() and not self._sync.is_exhausted()

    def view(self, schedule: Schedule, can_start: bool) -> SearchView:
        steps_left = None if self._budget is None else max(0, self._budget.left)
        return schedule.standings.view(can_start, steps_left)

    def decide(self) -> bool:
        """Outside the guard: get the decision that `choose` lacked, and say if it lacked one."""
        if self._schedule is None or self._question is None:
            return False
        self._schedule.decide(self._question)
        self._has_decided = True
        return True

    def choose(self) -> Choice | None:
        """With None, see whether `decide` brings one."""
        is_recent = self._has_decided
        self.start_over()
        self.retire_replaced()
        if self._budget is not None and self._budget.is_ending():
            return self._choose_finalist(self._budget)
        while not self._index.ready:
            can_start = self.can_start()
            decision = None
            if self._schedule is not None:
                if not self._schedule.stands(
                    view := self.view(self._schedule, can_start), is_recent
                ):
                    self._question = view
                    return None
                decision = self._schedule.decision
                is_recent = False
            if decision is None and can_start:
                return Choice(self.new_id(), self.first_record())
            if decision is None:
                return self.choose() if self._index.drop_missing() else None
            if self._index.drop_missing(_trials_in(decision)):
                continue
            if isinstance(decision, Resume) and (record := self._promoted(decision)):
                return Choice(decision.trial, record)
            self._carry_out(decision)
        first = self.ready()[0]
        return self.choose() if self._index.drop_missing([first]) else Choice(first)

    def _choose_finalist(self, budget: StepBudget) -> Choice | None:
        trial = budget.finalist()
        if trial is None or trial in self._index.running:
            return None
        if self._index.drop_missing([trial]) or not self._promote(trial, EVERY_RUNG):
            return self.choose()
        return Choice(trial)

    def new_id(self) -> str:
        while True:
            self._index.highest_id += 1
            if (
                TrialDir(self._experiment, trial := str(self._index.highest_id)).folder.stat()
                is None
            ):
                return trial

    def first_record(self) -> Record:
        self._count_as_ours()
        return Record(search=SearchState())

    def _count_as_ours(self) -> None:
        self.created = None if self.created is None else self.created + 1

    def _carry_out(self, decision: Decision) -> None:
        if isinstance(decision, Fork):
            self._fork(decision)
        elif isinstance(decision, Resume):
            self._promote(decision.trial, EVERY_RUNG if decision.to_end else None)
        elif isinstance(decision, Retire):
            self._retire(decision.trial, decision.reason)
        else:
            params = samplers.open_to_a_scheduler(self._sync.study.sampler, decision.params)
            self._index.update(self.new_id(), lambda record: note_search(record, proposed=params))
            self._count_as_ours()

    def _retire(self, trial: str, reason: str) -> None:
        pruned = Outcome(Status.PRUNED, Cause.SCHEDULER, reason)
        self._index.amend(trial, lambda record: record.become(pruned))

    def retire_replaced(self) -> None:
        """A fork is made before the trial that it replaces is retired, so a crash loses neither."""
        while self._successors:
            weak, fork = self._successors.popitem()
            is_held = weak in self._index.records and self._index.records[weak].is_held
            if is_held and not self._index.drop_missing([weak]):
                self._retire(weak, f"it gave way to trial {fork}")

    def _promote(self, trial: str, past: int | None = None) -> bool:
        """By default, past the rung at which it waits. False if it no longer does."""
        return self._index.amend(trial, partial(self._let_past, past)) is not None

    def _let_past(self, rung: int | None, record: Record) -> None:
        note_search(record, cleared=rung or self.pending_rung(record))
        # If its value passed several rungs, it now waits at the next.
        note_search(record, ready=self.pending_rung(record) is None)
        self.note_rungs(record)

    def _promoted(self, resume: Resume) -> Record | None:
        """The record of a trial that is to run at once, so that its claim writes the decision."""
        record = TrialDir(self._experiment, resume.trial).settle()
        if not record.is_held or record.search != self._index.records[resume.trial].search:
            return None
        self._let_past(EVERY_RUNG if resume.to_end else None, record)
        return record if record.is_ready else None

    def _fork(self, fork: Fork) -> None:
        parent = self._index.records[fork.parent]
        child = self.new_id()
        rung = self.pending_rung(parent) or 0
        params = {**parent.params, **fork.params}
        search = SearchState(
            parent.search_state.distributions,
            ready=True,
            cleared=rung,
            replaces=fork.replaces,
            since=rung,
            place=self._index.records[fork.replaces].place(fork.replaces),
        )
        try:
            record = TrialDir(self._experiment, fork.parent).fork(
                parent.progress.step, child, params, search
            )
        except (CorruptStateError, FileNotFoundError) as error:
            warn(f"Trial {fork.replaces} goes on, as trial {fork.parent} can't be forked: {error}")
            self._promote(fork.replaces)
            return
        self._count_as_ours()
        self._index.note(child, record)
        self.retire_replaced()

    def note_rungs(self, record: Record) -> None:
        if self._schedule is not None:
            values = self._schedule.rungs.values(record)
            reached = [rung for rung, _ in values if rung > record.search_state.since]
            if record.status is Status.COMPLETE:  # its last step was never judged
                reached = [rung for rung in reached if rung < record.progress.step]
            note_search(record, rungs=tuple(reached))
