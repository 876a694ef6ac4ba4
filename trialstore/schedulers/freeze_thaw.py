"""Freeze-thaw: share the steps between the rungs, and give them to the most promising trials.

Each paused trial, and one proposed configuration, bids for the steps to its next rung:

    bid = (expected improvement) ** (1/3) * exp(tilt * the rung's time) / (used + cost)

`used` is all the steps that have gone into that rung, and `cost` is what this trial would add. So
every rung gets about the same number of steps, even when the model is wrong about one of them.
"""

from __future__ import annotations

import heapq
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from trialstore._checks import check_count
from trialstore._store.ranking import score
from trialstore._store.record import Status
from trialstore.schedulers._forecast import Forecast, has_value, is_hopeful, observations, shortlist
from trialstore.schedulers._ladder import Ladder, rungs_from
from trialstore.schedulers._space import Array, Space
from trialstore.schedulers.base import Resume, Scheduler, Start
from trialstore.schedulers.views import SearchView, TrialView

_SAMPLER_STARTS = 10  # they show what the parameters are; after as many, TPE is no longer random
_RANDOM_STARTS = 20  # the sampler's included
_RANDOM_DRAWS = 48  # in search of a configuration that no trial has
_EXPLORE_EVERY = 4  # new configurations, one is drawn at random, in case the model is wrong
_WORTHWHILE = 0.1  # the chance of a new best for which a trial always resumes once none can start

_TILT_LEADERS = 3
_USUAL_SHARE = 0.07  # of all trials, which were ahead of a leader at the first rung
_MOST_TILT = 1.5


@dataclass(frozen=True)
class FreezeThaw(Scheduler):
    """Model the learning curves, and train whichever trial is likeliest to end as the best.

    That is a paused trial, or a new configuration that the model proposes. The rungs are at
    `min_steps` times each power of two, and each gets about the same number of steps.

    Args:
        min_steps: The steps that a trial trains before it can first be paused.
    """

    min_steps: int = 1

    def __post_init__(self) -> None:
        check_count(self.min_steps, "min_steps", 1)

    def rungs(self) -> Iterator[int]:
        """Yield the steps at which trials are judged, from `min_steps` up."""
        return rungs_from(int(self.min_steps))

    def goes_on(self, trial: TrialView, search: SearchView) -> bool | None:
        """Let a trial skip its rung if the ladder allows that. Otherwise `decide` chooses."""
        if not is_hopeful(trial):
            return None
        ladder = Ladder(shortlist(search), int(self.min_steps))
        return True if ladder.skips(trial) else None

    def decide(self, search: SearchView) -> Start | Resume | None:
        """Start or resume whichever trial promises most. The first few are drawn at random."""
        if search.can_start and len(search.reached.get(self.min_steps, ())) < _SAMPLER_STARTS:
            return None
        if not search.can_start and not search.waiting:
            return None
        trials = shortlist(search)
        if not any(map(has_value, trials)):
            return None

        space = Space([trial for trial in trials if trial.history])
        rng = _generator(search)
        if search.can_start and len(search.trials) < _RANDOM_STARTS:
            points = space.draw(_RANDOM_DRAWS, rng)
            untried = points[space.is_untried(points, trials)]
            if len(untried):
                return Start(space.decode(untried[0]))

        auction = _Auction(search, trials, space, int(self.min_steps))
        if search.can_start:
            return auction.winner(rng)
        resume = auction.winner_without_room(rng)
        return resume if resume or search.running else _finalist(search)

    def prospects(self, search: SearchView) -> Sequence[str]:
        """List the ids of the waiting trials that promise most."""
        trials = shortlist(search) if search.waiting else ()
        if not any(map(has_value, trials)):
            return ()
        space = Space([trial for trial in trials if trial.history])
        return _Auction(search, trials, space, int(self.min_steps)).most_promising()


def _generator(search: SearchView) -> np.random.Generator:
    """Random numbers that follow from the search alone, and change with each new trial."""
    seed = random.Random(f"{search.seed}/{len(search.trials)}").getrandbits(64)
    return np.random.default_rng(seed)


class _Auction:
    """The bids of one decision: each waiting trial's, and that of a new configuration."""

    def __init__(
        self, search: SearchView, trials: Sequence[TrialView], space: Space, first: int
    ) -> None:
        self._trials = trials
        self._space = space
        self._explores = len(search.trials) % _EXPLORE_EVERY == 0
        self._ladder = Ladder(trials, first)
        self._used = self._ladder.steps_used(search)
        tilt = _tilt(search, trials, first)
        self._weights = {rung: math.exp(tilt * self._ladder.time(rung)) for rung in self._used}

        self._forecast = Forecast(search, trials, space, self._ladder)
        self._waiting = self._forecast.waiting
        self._outlook = self._forecast.of_waiting()

    def _bid_to_start(self, gains: Array) -> float:
        first = self._ladder.first
        return float(np.cbrt(gains.max())) * self._weights[first] / (self._used[first] + first)

    def _bids_to_resume(self) -> Array:
        rungs = [self._ladder.next_rung(trial.step) for trial in self._waiting]
        weights = np.array([self._weights[rung] for rung in rungs])
        used = np.array([self._used[rung] for rung in rungs])
        costs = np.array([self._ladder.goal(trial) - trial.step for trial in self._waiting])
        return np.asarray(np.cbrt(self._outlook.gains) * weights / (used + costs))

    def winner(self, rng: np.random.Generator) -> Start | Resume:
        """The highest bidder."""
        points, gains = self._forecast.candidates(rng)
        gains = gains * self._space.is_untried(points, self._trials)
        bids = self._bids_to_resume()
        if bids.max(initial=0) > self._bid_to_start(gains):
            return Resume(self._waiting[bids.argmax()].id)
        chosen = np.argmax(gains > 0) if self._explores else gains.argmax()
        return Start(self._space.decode(points[chosen]))

    def winner_without_room(self, rng: np.random.Generator) -> Resume | None:
        """The highest bidder of those that would outbid a new trial, or may well be the best."""
        _, gains = self._forecast.candidates(rng)
        bids = self._bids_to_resume()
        is_worthwhile = (bids > self._bid_to_start(gains)) | (self._outlook.chances >= _WORTHWHILE)
        if not is_worthwhile.any():
            return None
        return Resume(self._waiting[np.argmax(bids * is_worthwhile)].id)

    def most_promising(self) -> list[str]:
        """The ids of the waiting trials by their gains, which outlast the rungs' turns."""
        order = np.argsort(-self._outlook.gains, kind="stable")
        return [self._waiting[position].id for position in order]


def _tilt(search: SearchView, trials: Sequence[TrialView], first: int) -> float:
    """How much the first rung misleads: above 0 if the leading trials began badly.

    A tilt above 0 sends steps to long training, and one below 0 to new trials.
    """

    def best_value(trial: TrialView) -> float:
        return observations(trial, search.sign)[-1].best

    trained_on = [
        trial
        for trial in trials
        if first in trial.rung_values
        and trial.forked_at <= first
        and len(observations(trial, search.sign)) > 1
    ]
    leaders = heapq.nsmallest(_TILT_LEADERS, trained_on, key=best_value)
    if not leaders:
        return 0
    place = fmean(search.place(leader, first) + 0.5 for leader in leaders)
    share = place / len(search.reached[first])
    return min(max(math.log(share / _USUAL_SHARE), -_MOST_TILT), _MOST_TILT)


def _finalist(search: SearchView) -> Resume | None:
    """Train the best trial to its end, unless it is complete. The study would name another."""

    def rank(trial: TrialView) -> tuple[bool, float, int]:
        return not trial.is_feasible, score(trial.value, search.sign), trial.waits_at or 0

    rivals = [
        trial
        for trial in search.trials
        if trial.status == Status.COMPLETE or (trial.waits_at and has_value(trial))
    ]
    best = min(rivals, key=rank, default=None)
    return Resume(best.id, to_end=True) if best is not None and best.waits_at else None
