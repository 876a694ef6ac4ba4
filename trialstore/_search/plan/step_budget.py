"""Hold a search to a total of steps, and keep enough of them to complete its best trial.

A running trial's record names the step up to which it may train, and counts as if it were there.
So workers need not hear of each other's steps, and the steps that a kill lost come back.
"""

from __future__ import annotations

import math

from trialstore._search.plan.lengths import Lengths
from trialstore._store.ranking import age, score
from trialstore._store.record import EVERY_RUNG, Cause, Record, Status


def steps_trained(record: Record) -> int:
    """A trial's steps, without those that a fork inherited."""
    return max(0, record.progress.step - (record.parent[1] if record.parent else 0))


def _promised(record: Record) -> int:
    """The steps that a running trial has been allowed, and is not yet known to have trained."""
    allowed = record.search_state.allowed if record.status is Status.RUNNING else 0
    return max(0, allowed - record.progress.step)


class StepBudget:
    """The steps that a search has left, and which trial may have them.

    Args:
        total: The `step_budget`.
        sign: 1 when minimizing, and -1 when maximizing.
        has_scheduler: Without one, the trials that a scheduler has paused stay as they are.
    """

    def __init__(self, total: int, sign: int, has_scheduler: bool) -> None:
        self._left = total
        self._total = total
        self._sign = sign
        self._has_scheduler = has_scheduler
        self._records: dict[str, Record] = {}
        self._costs: dict[str, int] = {}
        self._lengths = Lengths()
        self._longest_fitting = 0  # of the loops that are no longer than the whole budget

    @property
    def steps_left(self) -> int | None:
        """The steps that are neither trained nor promised. None if there is no limit."""
        return max(0, self._left)

    def observe(self, trial: str, record: Record | None) -> None:
        """Hear that a trial's record has changed, or with None that it counts no more."""
        self._left += self._costs.pop(trial, 0)
        self._records.pop(trial, None)
        if record is None:
            return
        self._records[trial] = record
        self._costs[trial] = steps_trained(record) + _promised(record)
        self._left -= self._costs[trial]
        self._lengths.observe(record)
        if record.last_step and record.last_step <= self._total:
            self._longest_fitting = max(self._longest_fitting, record.last_step)

    @property
    def _longest(self) -> int:
        """The steps of the longest training, or 0 while none is known."""
        if self._lengths.has_several_loops:
            return self._lengths.longest_complete
        return max(self._longest_fitting, self._lengths.longest_complete)

    def _new_end(self, record: Record) -> int | None:
        """For a trial that was complete and then enqueued, the step at which it will now end."""
        if not record.search_state.extended:
            return None
        is_only_a_cap = self._lengths.stops_early and (record.last_step or 0) > self._total
        return None if is_only_a_cap else record.last_step

    def _needs(self, record: Record) -> int:
        """The steps that would complete a trial. While no length is known, half the budget."""
        if record.counts_as_complete and record.cause is Cause.ENQUEUED:
            return 0  # its loop has yet to say how long it is now
        step = record.progress.step + _promised(record)
        # If every loop is longer than the budget, only one that ends early can complete a trial.
        is_exact = self._longest_fitting and not self._lengths.has_several_loops
        last = record.last_step if is_exact else self._new_end(record)
        needs = (last or self._longest or self._total // 2) - step
        if needs <= 0 and not last:
            return max(0, self._left)  # it has outlasted the guess
        if not last and not self._longest:
            # A second loop may show when less than half is left. What is left may still do.
            needs = min(needs, self._left)
        return max(0, needs)

    def _can_go_on(self, record: Record) -> bool:
        if record.status is Status.RUNNING or record.is_ready or record.paused_itself:
            return True
        return record.is_held and self._has_scheduler

    def finalist(self) -> str | None:
        """The best trial that the budget can still complete, unless a complete one is as good."""
        ranked: list[tuple[object, ...]] = []
        for trial, record in self._records.items():
            value = record.progress.value
            needs = self._needs(record)
            has_steps = self._left > 0 or record.status is Status.RUNNING
            fits = self._can_go_on(record) and has_steps and needs <= self._left
            if fits and not math.isnan(value or 0):
                is_chosen = record.search_state.cleared == EVERY_RUNG
                order = (not is_chosen, score(value, self._sign), needs)
                ranked.append((not record.is_feasible, order, age(trial), trial))
            elif record.counts_as_complete:
                order = (True, score(value, self._sign), -1)
                ranked.append((not record.is_feasible, order, age(trial), None))
        best = min(ranked)[-1] if ranked else None
        return best if isinstance(best, str) else None

    def _spare(self, wanted: int, trial: str | None = None) -> int:
        """How many of the `wanted` steps are not kept for another trial than that one."""
        if self._left - wanted >= (self._longest or self._total):
            return wanted  # without a look at every trial
        finalist = self.finalist()
        kept = 0 if finalist is None or finalist == trial else self._needs(self._records[finalist])
        return max(0, min(wanted, self._left - kept))

    def is_ending(self) -> bool:
        """Whether any steps that are left are the finalist's."""
        return not self._spare(1)

    def falls_short(self, trial: str) -> bool:
        """Whether a trial that was complete would give up its result, and not reach a new one."""
        record = self._records[trial]
        if not record.counts_as_complete:
            return False
        needs = self._needs(record)
        return self._spare(needs, trial) < needs

    def has_used_up(self, record: Record) -> bool:
        """Whether a running trial has trained every step that it was allowed."""
        return record.progress.step >= record.search_state.allowed

    def allow(self, trial: str, rung: int, in_loop: bool) -> int:
        """The step up to which a trial may now train, on its way to `rung`."""
        record = self._records[trial]
        step = record.progress.step
        last = self._new_end(record) or self._lengths.of(record) or self._longest
        if not in_loop and (not last or record.counts_as_complete):
            return step  # its loop will say how long it is, and so what to keep for a finalist
        if self.falls_short(trial):
            return step
        goal = min(rung, last if last > step else step + step // 2)
        return step + self._spare(max(1, goal - step), trial)


class NoStepBudget(StepBudget):
    """Stands in for the budget of a search that has none. It has a step for every trial."""

    def __init__(self) -> None:
        super().__init__(0, 1, has_scheduler=False)

    @property
    def steps_left(self) -> None:
        return None

    def observe(self, trial: str, record: Record | None) -> None:
        pass

    def is_ending(self) -> bool:
        return False

    def falls_short(self, trial: str) -> bool:
        return False

    def has_used_up(self, record: Record) -> bool:
        return False

    def allow(self, trial: str, rung: int, in_loop: bool) -> int:
        return 0
