"""Asynchronous successive halving, by promotion."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from trialstore._checks import check_count
from trialstore._store import ranking
from trialstore._store.record import Status
from trialstore.schedulers.base import Resume, Scheduler
from trialstore.schedulers.views import SearchView, TrialView, merit_at


@dataclass(frozen=True)
class ASHA(Scheduler):
    """Pause trials at `min_steps` times each power of `reduction_factor`, and resume the best.

    A trial goes on from a rung once it is in the top 1 / `reduction_factor` of those that have
    reached it, unless it only ties for the worst value there.

    Args:
        min_steps: The step of the first rung.
        reduction_factor: Each rung is this many times as far as the one before, and is passed by
            one trial in this many.
    """

    min_steps: int = 1
    reduction_factor: int = 3

    def __post_init__(self) -> None:
        check_count(self.min_steps, "min_steps", 1)
        check_count(self.reduction_factor, "reduction_factor", 2)

    def rungs(self) -> Iterator[int]:
        """Yield `min_steps` times each power of `reduction_factor`."""
        return (int(self.min_steps) * int(self.reduction_factor) ** power for power in count())

    def goes_on(self, trial: TrialView, search: SearchView) -> bool:
        """Whether the trial is in the best share of those that have reached its rung."""
        rung = trial.waits_at
        if rung is None or math.isnan(trial.rung_values[rung]):
            return False
        reached = search.reached[rung]
        if merit_at(rung, search.sign, trial) == merit_at(rung, search.sign, reached[-1]):
            return False
        return search.place(trial, rung) < len(reached) // self.reduction_factor

    def decide(self, search: SearchView) -> Resume | None:
        """Promote the best trial of the highest rung at which one has earned it."""
        for rung in sorted(search.waiting, reverse=True):
            best = search.waiting[rung][0]
            if self.goes_on(best, search):
                return Resume(best.id)
        return None if search.can_start or search.running else _finalist(search)


def _finalist(search: SearchView) -> Resume | None:
    """Train one trial to its end if none is complete and feasible, so that the study has a best."""
    standings = (
        ranking.Standing(t.id, Status(t.status), t.step, t.value, t.is_feasible)
        for t in search.trials
    )
    finalist = ranking.finalist(standings, search.sign)
    waiting = (t for t in search.trials if t.id == finalist and t.waits_at)
    return next((Resume(trial.id, to_end=True) for trial in waiting), None)
