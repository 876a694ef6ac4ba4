"""Carry out what a scheduler has decided. Each decision is one durable change to one record."""

from __future__ import annotations

from functools import partial
from typing import Any

from msgspec.structs import replace
from optuna.samplers import BaseSampler

from trialstore._errors import CorruptStateError, warn
from trialstore._search.index import Index
from trialstore._search.plan.schedule import NoSchedule, Schedule
from trialstore._search.study import samplers
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import EVERY_RUNG, Cause, Outcome, Record, SearchState, Status
from trialstore._store.trial_dir import TrialDir
from trialstore.schedulers.base import Decision, Fork, Resume, Retire


def note_search(record: Record, **fields: Any) -> None:
    """Change some fields of a record's search state."""
    record.search = replace(record.search_state, **fields)


def trials_in(decision: Decision) -> list[str]:
    """The existing trials that a decision is about."""
    if isinstance(decision, Fork):
        return [decision.parent, decision.replaces]
    return [decision.trial] if isinstance(decision, Resume | Retire) else []


class Decisions:
    """The part of a coordinator that makes, promotes and retires trials. It runs under the guard.

    Attributes:
        trials_made: How many ids it has given out.
    """

    def __init__(
        self, experiment: ExperimentDir, index: Index, schedule: Schedule, sampler: BaseSampler
    ) -> None:
        self.trials_made = 0
        self._experiment = experiment
        self._index = index
        self._schedule = schedule
        self._sampler = sampler
        self._successors: dict[str, str] = {}  # forks, by the trial that has yet to give way

    def observe(self, trial: str, record: Record | None) -> None:
        """Hear that a trial's record has changed, or with None that the trial is gone."""
        if record is not None and record.search_state.replaces is not None:
            self._successors[record.search_state.replaces] = trial

    def new_id(self) -> str:
        """The id for a trial that is about to be made."""
        self.trials_made += 1
        while True:
            self._index.highest_id += 1
            trial = str(self._index.highest_id)
            if TrialDir(self._experiment, trial).folder.stat() is None:
                return trial

    def carry_out(self, decision: Decision) -> None:
        if isinstance(decision, Fork):
            self._fork(decision)
        elif isinstance(decision, Resume):
            self.promote(decision.trial, EVERY_RUNG if decision.to_end else None)
        elif isinstance(decision, Retire):
            self._retire(decision.trial, decision.reason)
        else:
            params = samplers.open_to_a_scheduler(self._sampler, decision.params)
            self._index.update(self.new_id(), partial(note_search, proposed=params))

    def _retire(self, trial: str, reason: str) -> None:
        pruned = Outcome(Status.PRUNED, Cause.SCHEDULER, reason)
        self._index.amend(trial, lambda record: record.become(pruned))

    def retire_replaced(self) -> None:
        """Retire the trials whose forks exist. The fork comes first, so a crash loses neither."""
        while self._successors and not isinstance(self._schedule, NoSchedule):
            weak, fork = self._successors.popitem()
            is_waiting = weak in self._index.records and self._index.records[weak].is_held
            if is_waiting and not self._index.drop_missing([weak]):
                self._retire(weak, f"it gave way to trial {fork}")

    def promote(self, trial: str, rung: int | None = None) -> bool:
        """Let a trial past `rung`, by default the one where it waits. False if it has changed."""
        return self._index.amend(trial, partial(self._let_past, rung)) is not None

    def _let_past(self, rung: int | None, record: Record) -> None:
        note_search(record, cleared=rung or self._schedule.rungs.pending(record))
        # If its value passed several rungs, it now waits at the next.
        note_search(record, ready=self._schedule.rungs.pending(record) is None)
        self._schedule.note_rungs(record)

    def promoted(self, resume: Resume) -> Record | None:
        """The record of a trial that is to run at once, so that its claim writes the decision."""
        record = TrialDir(self._experiment, resume.trial).settle()
        if not record.is_held or record.search != self._index.records[resume.trial].search:
            return None
        self._let_past(EVERY_RUNG if resume.to_end else None, record)
        return record if record.is_ready else None

    def _fork(self, fork: Fork) -> None:
        """Make the fork, and then retire the trial that it replaces."""
        parent = self._index.records[fork.parent]
        rung = self._schedule.rungs.pending(parent) or 0
        params = {**parent.params, **fork.params}
        # They are only proposed, since a range may depend on a parameter that has changed.
        inherited = {name: params[name] for name in parent.search_state.distributions}
        search = SearchState(
            ready=True,
            cleared=rung,
            replaces=fork.replaces,
            since=rung,
            place=self._index.records[fork.replaces].place(fork.replaces),
            proposed={**parent.search_state.proposed, **inherited},
        )
        child = self.new_id()
        directory = TrialDir(self._experiment, fork.parent)
        try:
            record = directory.fork(parent.progress.step, child, params, search)
        except (CorruptStateError, FileNotFoundError) as error:
            warn(f"Trial {fork.replaces} goes on, as trial {fork.parent} can't be forked: {error}")
            self.promote(fork.replaces)
            return
        self._index.note(child, record)
        self.retire_replaced()
