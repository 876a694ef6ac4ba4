"""Freeze-thaw: train next whatever a model of the learning curves expects the most of."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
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
_REFIT = 1.4  # the growth in trials from one fit of the kernel to the next
_RANDOM_STARTS = 10
# A proposal is the best of many guesses, and so promises more than it holds.
_NEW_DISCOUNT = 0.5
_EXPLORE_EVERY = 3  # new configurations, one is drawn at random, in case the model is wrong
_WORTHWHILE = 0.1  # the chance of a new best for which a trial resumes once none can start
# These bound the cost of a decision.
_MOST_TRIALS = 300
_MOST_MODELLED = 160
_MOST_FITTED = 80
_CANDIDATES = 48
_DEVIATIONS = np.linspace(-4, 4, 81)
_SHARES = np.array([*map(NormalDist().cdf, _DEVIATIONS)])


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
            if _NEW_DISCOUNT * gain >= gains.max(initial=0):
                return start
        else:
            gains = gains * (chances >= _WORTHWHILE)
            if not gains.any():
                return None if search.running else _finalist(search)
        return Resume(forecast.waiting[gains.argmax()].id)

    def prospects(self, search: SearchView) -> Sequence[str]:
        trials = _shortlist(search) if search.waiting else ()
        if not any(_has_value(trial) for trial in trials):
            return ()
        forecast = _Forecast(search, trials, self.min_steps)
        order = np.argsort(-forecast.of_waiting()[0], kind="stable")
        return [forecast.waiting[i].id for i in order]


def _has_value(trial: TrialView) -> bool:
    return trial.value is not None and not math.isnan(trial.value)


def _is_hopeful(trial: TrialView) -> bool:
    return trial.waits_at is not None and trial.is_feasible and _has_value(trial)


def _finalist(search: SearchView) -> Resume | None:
    """Train the best trial to its end, unless it is complete. The study would name another."""

    def rank(trial: TrialView) -> tuple[bool, float, int]:
        return not trial.is_feasible, score(trial.value, search.sign), trial.waits_at or 0

    rivals = (
        t for t in search.trials if t.status == Status.COMPLETE or (t.waits_at and _has_value(t))
    )
    best = min(rivals, key=rank, default=None)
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
    """A trial's best score so far, at its first rung and its last two.

    A NaN, a failure and an infeasible trial are worst.
    """
    found = []
    best = math.inf
    rungs = list(trial.rung_values)
    last = max(trial.history, default=0)
    for step, value in trial.history.items():
        best = min(best, score(value, sign))
        if step == last or (rungs and step >= rungs[0]):
            found.append((step, math.inf if math.isnan(value) or not trial.is_feasible else best))
            rungs = [rung for rung in rungs if rung > step]
    if trial.status == Status.FAILED:
        found.append((trial.step + 1, math.inf))
    return found[:1] + found[1:][-2:]  # those between add little


def _scores(values: Array) -> Array:
    """A blend of normal scores by rank and of the values, with the worst quarter's cut off.

    Ranks tell the best apart at any scale, but alone they make a mountain of the noise on a
    plateau, and so bury a slow starter just behind it.
    """
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    shares = (counts.cumsum() - counts / 2) / len(values)
    by_rank: Array = np.interp(shares, _SHARES, _DEVIATIONS)[which]
    finite = np.sort(values[np.isfinite(values)]) / 2  # halved, so that no difference overflows
    if not len(finite) or (low := finite[0]) == (high := finite[len(finite) * 3 // 4]):
        return by_rank
    by_value = ((values / 2).clip(low, high) - low) / (high - low)
    return np.asarray(0.4 * by_rank + 0.6 * (by_value - by_value.mean()) / by_value.std())


class _Sample:
    """The observations of as many of `trials` as fit in `most` rows."""

    def __init__(self, trials: Sequence[TrialView], sign: int, most: int) -> None:
        rows = [(i, *seen) for i, t in enumerate(trials) for seen in _observations(t, sign)]
        table = np.array(rows)
        owners = table[:, 0].astype(int)
        scores = _scores(table[:, 2])
        # In turn the best, the newest, and any, so that the model knows the bad regions too.
        best = owners[np.argsort(scores, kind="stable")]
        newest = owners[::-1]
        scattered = owners[np.argsort(owners * 0.618034 % 1, kind="stable")]
        turns = np.column_stack([best, newest, scattered]).ravel()
        order = np.array([*dict.fromkeys(turns.tolist())])
        chosen = np.sort(order[np.bincount(owners)[order].cumsum() <= most])
        kept = np.isin(owners, chosen)
        self.trials = [trials[i] for i in chosen]
        self.owners = np.searchsorted(chosen, owners[kept])  # each row's position in `trials`
        self.steps = table[kept, 1]
        self.scores = scores[kept]


class _Forecast:
    """The model of a search's curves, and what it expects of waiting and of new trials."""

    def __init__(self, search: SearchView, trials: Sequence[TrialView], first: int) -> None:
        self._space = space = Space([trial for trial in trials if trial.history])
        seed = random.Random(f"{search.seed}/{len(search.trials)}").getrandbits(64)
        self._explores = len(search.trials) % _EXPLORE_EVERY == 0
        self._rng = np.random.default_rng(seed)
        self._all = trials
        self._first = first
        # A trial that doesn't know its length may be half way.
        ends = (t.last_step or t.step * (1 if t.status == Status.COMPLETE else 2) for t in trials)
        span = math.log(max(2 * first, *ends) / first)

        def inputs(trials: list[TrialView], owners: NDArray[np.int64], steps: Array) -> Inputs:
            times = (np.log(steps / first) / span).clip(0, 1)
            return Inputs(space.encode(trials)[owners], times, owners)

        observed = [trial for trial in trials if _observations(trial, search.sign)]
        self._sample = sample = _Sample(observed, search.sign, _MOST_MODELLED)
        running = search.running[-_MOST_FITTED:]
        modelled = [*sample.trials, *(trial for trial in running if trial not in sample.trials)]
        owners = np.array([*sample.owners, *map(modelled.index, running)])
        steps = np.append(sample.steps, [max(first, trial.step * _GROWTH) for trial in running])
        seen = inputs(modelled, owners, steps)
        # The kernel is fitted to the older trials, which seldom change, so a fit is mostly reused.
        older = observed[: int(_REFIT ** int(math.log(len(observed), _REFIT)))]
        some = _Sample(older, search.sign, _MOST_FITTED)
        fitted = inputs(some.trials, some.owners, some.steps), some.scores
        self._model = CurveModel(seen, sample.scores, fitted, space.is_category)
        self._points = seen.points[np.unique(owners, return_index=True)[1]]
        self._numbers = [i for i, trial in enumerate(sample.trials) if _is_hopeful(trial)]
        self.waiting = [sample.trials[i] for i in self._numbers]

    def _improvement(self, points: Array, numbers: NDArray[np.int64]) -> tuple[Array, Array]:
        """The expected gain on the best score so far, at the last step, and the chance of any."""
        mean, deviation = self._model.predict(points, numbers)
        z = ((self._sample.scores.min() - mean) / deviation).clip(-30, 30)
        chance = np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in z.tolist()])
        return deviation * (z * chance + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)), chance

    def of_waiting(self) -> tuple[Array, Array]:
        """What each one promises for the steps to its next rung, and its chance of a new best."""
        numbers = np.array(self._numbers, dtype=int)
        gains, chances = self._improvement(self._points[numbers], numbers)
        costs = [max(1, (_GROWTH - 1) * trial.step / self._first) for trial in self.waiting]
        # By the root, since a longer stretch also brings more of the gain in.
        return gains / np.sqrt(costs), chances

    def propose(self) -> tuple[float, Start]:
        """The new configuration to start next, and the most that any new one promises."""
        space = self._space
        rng = self._rng
        ranked = self._sample.owners[np.argsort(self._sample.scores, kind="stable")]
        leaders = [*dict.fromkeys(ranked.tolist())][:8]
        tried = {p.tobytes() for p in space.encode(self._all)} if space.is_finite else set()

        def gains_of(points: Array) -> Array:
            gains = self._improvement(points, np.full(len(points), -1))[0]
            return np.where([point.tobytes() in tried for point in points], 0, gains)

        near = space.near(self._points[rng.choice(leaders, _CANDIDATES)], rng)
        points = np.concatenate([space.draw(_CANDIDATES, rng), near])
        gains = gains_of(points)
        near = space.near(points[rng.choice(np.argsort(-gains)[:4], _CANDIDATES)], rng)
        points = np.concatenate([points, near])
        gains = np.append(gains, gains_of(near))
        # The first are the random ones.
        chosen = (gains > 0).argmax() if self._explores else gains.argmax()
        return gains.max(), Start(space.decode(points[chosen]))
