"""FreezeThaw's rungs in one search, and the steps that have gone into each."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count, pairwise, takewhile

import numpy as np

from trialstore._store.record import Status
from trialstore.schedulers._space import Array
from trialstore.schedulers.views import SearchView, TrialView

GROWTH = 2  # from one rung to the next


def rungs_from(first: int) -> Iterator[int]:
    """Every step that may be a rung, whatever the trials' length."""
    return (first * GROWTH**power for power in count())


def _is_near(rung: int, last_step: int) -> bool:
    """Whether a rung is so close to the last step that a pause there would save little."""
    return rung * math.sqrt(GROWTH) > last_step


def _expected_length(trials: Sequence[TrialView]) -> int:
    """The steps of the longest training: by the loops, unless they have no length or stop early."""
    longest_loop = max((trial.last_step or 0 for trial in trials), default=0)
    complete = [trial for trial in trials if trial.status == Status.COMPLETE]
    stops_early = any(trial.step < (trial.last_step or 0) for trial in complete)
    if longest_loop and not stops_early:
        return longest_loop

    furthest = max((trial.step for trial in trials), default=0)
    has_ended = any(trial.step == furthest for trial in complete)
    guess = furthest if has_ended else GROWTH * furthest
    return min(guess, longest_loop) if longest_loop else guess


class Ladder:
    """The rungs of one search, of which the highest is the expected last step.

    Attributes:
        first: The lowest rung.
    """

    def __init__(self, trials: Sequence[TrialView], first: int) -> None:
        self.first = first
        self._last = max(_expected_length(trials), first + 1)
        later = rungs_from(GROWTH * first)
        between = takewhile(lambda rung: not _is_near(rung, self._last), later)
        self._rungs = [first, *between, self._last]

    def time(self, steps: Array | int) -> Array:
        """How far on each step is, from 0 at the first rung to 1 at the last, on a log scale."""
        times = np.log(steps / self.first) / math.log(self._last / self.first)
        return np.asarray(np.clip(times, 0, 1))

    def skips(self, trial: TrialView) -> bool:
        """Whether a trial needs no decision at the rung where it waits."""
        rung = trial.waits_at or 0
        if max(trial.history) >= GROWTH * rung:
            return True  # it reports so seldom that the same value stands for the next rung
        last_step = min(trial.last_step or self._last, self._last)
        return rung > self.first and _is_near(rung, last_step)

    def next_rung(self, step: int) -> int:
        """The rung to which a trial trains from `step`."""
        return self._rungs[min(bisect_right(self._rungs, step), len(self._rungs) - 1)]

    def goal(self, trial: TrialView) -> int:
        """The step at which a trial that trains on will next be judged, or will end."""
        rung = self.next_rung(max(trial.step, trial.passed))
        return max(trial.step + 1, min(rung, trial.last_step or rung))

    def steps_used(self, search: SearchView) -> dict[int, int]:
        """For each rung, all the steps trained on the way to it from the rung before.

        A running trial counts as if it had arrived, so that other workers turn to other rungs.
        """
        steps = np.array([trial.step for trial in search.trials])
        stretches = [(trial.step, self.goal(trial)) for trial in search.running]
        starts, goals = np.array(stretches, dtype=int).reshape(-1, 2).T

        # A start that failed counts in full, or failures would make new trials look cheap.
        used = {self.first: self.first * len(steps)}
        for below, rung in pairwise(self._rungs):
            trained = steps.clip(below, rung) - below
            under_way = goals.clip(below, rung) - starts.clip(below, rung)
            used[rung] = int(trained.sum() + under_way.sum())
        return used
