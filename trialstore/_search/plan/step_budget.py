"""Hold a search to a total of steps, and keep enough of them to complete its best trial.

A running trial's record names the step up to which it may train, and counts as if it were there.
So workers need not hear of each other's steps, and the steps that a kill lost come back.
"""

from __future__ import annotations

import math

from trialstore._store.ranking import score
from trialstore._store.record import EVERY_RUNG, Record, Status


def steps_trained(record: Record) -> int:
    """Without those that a fork inherited."""
    return max(0, record.progress.step - (record.parent[1] if record.parent else 0))


def _promised(record: Record) -> int:
    allowed = record.search_state.allowed if record.status is Status.RUNNING else 0
    return max(0, allowed - record.progress.step)


class StepBudget:
    """Without a scheduler, the trials that one has paused stay as they are."""

    def __init__(self, total: int, sign: int, has_scheduler: bool) -> None:
        self.left = total
        self._total = total
        self._sign = sign
        self._has_scheduler = has_scheduler
        self._records: dict[str, Record] = {}
        self._costs: dict[str, int] = {}
        self._length = 0  # of the longest training, once one is known
        self._has_fitting = False  # whether any trial's n is within the whole budget

    def observe(self, trial: str, record: Record | None) -> None:
        self.left += self._costs.pop(trial, 0)
        self._records.pop(trial, None)
        if record is not None:
            self._records[trial] = record
            self._costs[trial] = steps_trained(record) + _promised(record)
            self.left -= self._costs[trial]
            ended_at = record.progress.step if record.status is Status.COMPLETE else 0
            if record.last_step and record.last_step <= self._total:
                self._has_fitting = True
                ended_at = record.last_step
            self._length = max(self._length, ended_at)

    def _needs(self, record: Record) -> int:
        """To be complete. While no trial knows how long it is, we guess half the budget."""
        step = record.progress.step + _promised(record)
        # If every n is beyond the budget, only a loop that ends early can complete a trial.
        last = record.last_step if self._has_fitting else None
        needs = (last or self._length or self._total // 2) - step
        if needs <= 0 and not last:
            return max(0, self.left)  # it has outlasted the guess
        return max(0, needs)

    def finalist(self) -> str | None:
        """The best trial that the budget can still complete, unless a complete one is as good."""
        order: list[tuple[bool, float, int, tuple[int, str], str | None]] = []
        for trial, record in self._records.items():
            value = record.progress.value
            age = (len(trial), trial)
            if record.status is Status.COMPLETE:
                order.append((True, score(value, self._sign), -1, age, None))
            elif (
                record.status is Status.RUNNING
                or record.is_ready
                or (record.is_held and self._has_scheduler)
            ):
                needs = self._needs(record)
                is_chosen = record.search_state.cleared == EVERY_RUNG
                fits = needs <= self.left and (self.left > 0 or record.status is Status.RUNNING)
                if fits and not math.isnan(value or 0):
                    order.append((not is_chosen, score(value, self._sign), needs, age, trial))
        return min(order)[-1] if order else None

    def _spare(self, wanted: int, trial: str | None = None) -> int:
        """How many of the `wanted` steps are not kept for another trial than that one."""
        if self.left - wanted >= (self._length or self._total):
            return wanted  # without a look at every trial
        finalist = self.finalist()
        kept = 0 if finalist is None or finalist == trial else self._needs(self._records[finalist])
        return max(0, min(wanted, self.left - kept))

    def is_ending(self) -> bool:
        """Whether any steps that are left are the finalist's."""
        return not self._spare(1)

    def allow(self, trial: str, rung: int, in_loop: bool) -> int:
        """The step up to which a trial may now train, on its way to `rung`."""
        record = self._records[trial]
        step = record.progress.step
        last = record.last_step or self._length
        if not (last or in_loop):
            return step  # its loop will say how long it is, and so what to keep for a finalist
        goal = min(rung, last if last > step else step + step // 2)
        return step + self._spare(max(1, goal - step), trial)
