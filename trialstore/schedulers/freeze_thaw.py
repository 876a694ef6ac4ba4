"""Freeze-thaw: train next whatever a model of the learning curves expects the most of."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from trialstore._checks import check_count
from trialstore._store.ranking import score
from trialstore._store.record import Status
from trialstore.schedulers._curve_model import CurveModel, Inputs
from trialstore.schedulers._space import Array, Space
from trialstore.schedulers.base import Resume, Scheduler, Start
from trialstore.schedulers.views import SearchView, TrialView, age

_GROWTH = 1.7  # from one rung to the next
_RANDOM_STARTS = 10
_WORTHWHILE = 0.1  # the chance of a new best for which a trial resumes once none can start
# These bound the cost of a decision.
_MOST_TRIALS, _MOST_MODELLED, _MOST_FITTED, _CANDIDATES = 300, 256, 96, 96


@dataclass(frozen=True)
class FreezeThaw(Scheduler):
    """Model the learning curves, and train whichever trial is likeliest to end as the best.

    That is a paused trial, or a new configuration that the model proposes.

    Args:
        min_steps: The steps that a trial trains before it can first be paused.
    """

    min_steps: int = 1

    def __post_init__(self) -> None:
        check_count(self.min_steps, "min_steps", 1)

    def rungs(self) -> Iterator[int]:
        rung = int(self.min_steps)
        while True:
            yield rung
            rung = math.ceil(rung * _GROWTH)

    def decide(self, search: SearchView) -> Start | Resume | None:
        if len(search.reached.get(self.min_steps, ())) < _RANDOM_STARTS and search.can_start:
            return None
        if not search.can_start and not search.waiting:
            return None
        trials = _shortlist(search)
        if not any(_has_value(trial) for trial in trials):
            return None
        forecast = _Forecast(search, trials, self.min_steps)
        gains, chances = forecast.of_waiting()
        if search.can_start:
            gain, start = forecast.propose()
            if gain >= gains.max(initial=0):
                return start
        elif not (gains := gains * (chances >= _WORTHWHILE)).any():
            return None if search.running else _finalist(search)
        return Resume(forecast.waiting[gains.argmax()].id)

    def prospects(self, search: SearchView) -> Sequence[str]:
        trials = _shortlist(search)
        if not any(_has_value(trial) for trial in trials):
            return ()
        forecast = _Forecast(search, trials, self.min_steps)
        return [
            forecast.waiting[i].id for i in np.argsort(-forecast.of_waiting()[0], kind="stable")
        ]


def _has_value(trial: TrialView) -> bool:
    return trial.value is not None and not math.isnan(trial.value)


def _finalist(search: SearchView) -> Resume | None:
    """A search ends with its best trial complete, or the study would name another."""
    rivals = (
        t for t in search.trials if t.status == Status.COMPLETE or (t.waits_at and _has_value(t))
    )
    best = min(rivals, key=lambda t: (score(t.value, search.sign), t.waits_at or 0), default=None)
    return Resume(best.id, to_end=True) if best is not None and best.waits_at else None


def _shortlist(search: SearchView) -> Sequence[TrialView]:
    """In a large search: the first trials, the newest, and the best at each rung."""
    if len(search.trials) <= _MOST_TRIALS:
        return search.trials
    rankings = [*search.reached.values(), *search.waiting.values()]
    third = _MOST_TRIALS // 3
    best = (trial for ranking in rankings for trial in ranking[: 1 + 2 * third // len(rankings)])
    return sorted(
        {*search.trials[:third], *search.trials[-third:], *search.running, *best}, key=age
    )


@lru_cache(maxsize=2 * _MOST_TRIALS)
def _observations(trial: TrialView, sign: int) -> list[tuple[int, float]]:
    """Its best score so far, at each rung and at its last step. A NaN or a failure is worst."""
    found, best, rungs = [], math.inf, list(trial.rung_values)
    last = max(trial.history, default=0)
    for step, value in trial.history.items():
        best = min(best, score(value, sign))
        if step == last or (rungs and step >= rungs[0]):
            found.append((step, math.inf if math.isnan(value) else best))
            rungs = [rung for rung in rungs if rung > step]
    if trial.status == Status.FAILED:
        found.append((trial.step + 1, math.inf))
    return found


def _normal_scores(values: Array) -> Array:
    """By rank, so that neither the values' scale nor a diverged trial matters."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    shares = (counts.cumsum() - counts / 2) / len(values)
    return np.array([*map(NormalDist().inv_cdf, shares.tolist())])[which]


def _thin(scores: Array, most: int) -> NDArray[np.int64]:
    """Which rows to keep: the best half of `most`, and an even spread of the others."""
    order = np.argsort(scores, kind="stable")
    if len(order) > most:
        spread = np.linspace(most // 2, len(order) - 1, most - most // 2).astype(int)
        order = np.concatenate([order[: most // 2], order[spread]])
    return np.sort(order)


class _Forecast:
    def __init__(self, search: SearchView, trials: Sequence[TrialView], first: int) -> None:
        self._space = space = Space([trial for trial in trials if trial.history])
        self._points, self._trials = space.encode(trials), trials
        self._rng = np.random.default_rng(
            random.Random(f"{search.seed}/{len(search.trials)}").getrandbits(64)
        )
        rows = [(i, *seen) for i, t in enumerate(trials) for seen in _observations(t, search.sign)]
        owners, steps, values = np.array(rows).T
        scores = _normal_scores(values)
        kept = _thin(scores, _MOST_MODELLED)
        owners, steps, values, scores = (each[kept] for each in (owners, steps, values, scores))
        self._best, self._leaders = scores.min(), owners[np.argsort(scores, kind="stable")]
        running = [i for i, trial in enumerate(trials) if trial.status == Status.RUNNING]
        running = running[-_MOST_FITTED:]
        ahead = [max(first, trials[i].step * _GROWTH) for i in running]
        numbers = np.concatenate([owners, running]).astype(int)
        known = [t.last_step or t.step * (1 if t.status == Status.COMPLETE else 2) for t in trials]
        span = math.log(max(2 * first, *known) / first)
        times = (np.log(np.concatenate([steps, ahead]) / first) / span).clip(0, 1)
        inputs = Inputs(self._points[numbers], times, numbers)
        # The kernel is fitted to a set of trials that seldom changes, so a fit is mostly reused.
        older = int(1.25 ** int(math.log(len(trials), 1.25)))
        sample = np.flatnonzero(owners <= max(older, owners.min()))
        sample = sample[_thin(values[sample], _MOST_FITTED)]
        self._model = CurveModel(inputs, scores, sample, space.choices > 0)
        self._numbers = [i for i, t in enumerate(trials) if t.waits_at and _has_value(t)]
        self.waiting = [trials[i] for i in self._numbers]

    def _improvement(self, points: Array, numbers: NDArray[np.int64]) -> tuple[Array, Array]:
        """On the best score so far, at the last step: the expected one, and the chance of any."""
        mean, deviation = self._model.predict(points, numbers)
        z = ((self._best - mean) / deviation).clip(-30, 30)
        chance = np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in z.tolist()])
        return deviation * (z * chance + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)), chance

    def of_waiting(self) -> tuple[Array, Array]:
        numbers = np.array(self._numbers, dtype=int)
        return self._improvement(self._points[numbers], numbers)

    def propose(self) -> tuple[float, Start]:
        space, rng = self._space, self._rng
        leaders = list(islice(dict.fromkeys(self._leaders.astype(int).tolist()), 8))
        near = space.near(self._points[rng.choice(leaders, _CANDIDATES)], rng)
        points = np.concatenate([space.draw(_CANDIDATES, rng), near])
        gains = self._gains_of_new(points)
        near = space.near(points[rng.choice(np.argsort(-gains)[:4], _CANDIDATES // 2)], rng)
        points, gains = np.concatenate([points, near]), np.append(gains, self._gains_of_new(near))
        return gains.max(), Start(space.decode(points[gains.argmax()]))

    def _gains_of_new(self, points: Array) -> Array:
        gains = self._improvement(points, np.full(len(points), -1))[0]
        if self._space.is_whole:  # then a point that was tried is the same configuration
            tried = {point.tobytes() for point in self._points}
            gains *= [point.tobytes() not in tried for point in points]
        return gains
