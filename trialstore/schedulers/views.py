"""What a scheduler sees: frozen views of the trials' records, ranked at each rung."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optuna.distributions import BaseDistribution

from trialstore._store import ranking


@dataclass(frozen=True, eq=False)
class TrialView:
    """One trial, as a scheduler sees it.

    Attributes:
        id: Its folder's name.
        status: As `Trial.status`.
        step: The steps that it has trained. A running trial may be further on.
        last_step: The step at which it is expected to end, if that is known. That is its loop's
            length, or in a search whose trials have several loops, a complete trial's total.
        params: Its parameters.
        distributions: Optuna's distribution for each parameter.
        history: The value that it reported at each step.
        value: The last of those.
        rung_values: For each rung that it has reached, its first value at or past it.
        waits_at: The rung at which it waits for the scheduler, if it does.
        passed: The highest rung that it was let past.
        forked_at: The rung at which a scheduler forked it, or 0.
        is_feasible: Whether it meets every constraint that it has set so far.
    """

    id: str
    status: str
    step: int
    last_step: int | None
    params: Mapping[str, Any]
    distributions: Mapping[str, BaseDistribution] = field(repr=False)
    history: Mapping[int, float] = field(repr=False)
    value: float | None
    rung_values: Mapping[int, float] = field(repr=False)
    waits_at: int | None
    passed: int
    forked_at: int
    is_feasible: bool = True


def age(trial: TrialView) -> tuple[int, str]:
    """A sort key, oldest first."""
    return ranking.age(trial.id)


def merit_at(rung: int, sign: int, trial: TrialView) -> tuple[bool, bool, float]:
    """How good a trial is at a rung. Lower is better: feasible, then infeasible, then NaN."""
    value = trial.rung_values[rung]
    if math.isnan(value):
        return True, True, 0
    return False, not trial.is_feasible, sign * value


def rank_at(rung: int, sign: int) -> Callable[[TrialView], tuple[Any, ...]]:
    """A sort key, best first. Of two equals, the older is first."""
    return lambda trial: (merit_at(rung, sign, trial), age(trial))


@dataclass(frozen=True, eq=False)
class SearchView:
    """A search, as its scheduler sees it. Rankings have the best trial first.

    Feasible trials come before infeasible ones, and NaN is last.

    Attributes:
        trials: All of them, oldest first.
        running: Those that workers have.
        reached: For each rung, the ranking of the trials that have reached it. A fork is in
            none below the rung at which it was made.
        waiting: For each rung at which trials wait, their ranking.
        can_start: Whether there is room for a new configuration.
        steps_left: What is left of `step_budget`, if there is one.
        sign: 1 when minimizing, and -1 when maximizing.
        seed: The same in every worker, for a scheduler that draws random numbers.
    """

    trials: Sequence[TrialView] = field(repr=False)
    running: Sequence[TrialView] = field(repr=False)
    reached: Mapping[int, Sequence[TrialView]] = field(repr=False)
    waiting: Mapping[int, Sequence[TrialView]] = field(repr=False)
    can_start: bool
    steps_left: int | None
    sign: int
    seed: str

    def place(self, trial: TrialView, rung: int) -> int:
        """How many trials rank above this one at a rung that it has reached."""
        rank = rank_at(rung, self.sign)
        return bisect_left(self.reached[rung], rank(trial), key=rank)
