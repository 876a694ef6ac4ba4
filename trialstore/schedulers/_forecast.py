"""What FreezeThaw expects of paused trials and of new configurations.

A trial's values become observations, the observations become scores, and a `CurveModel` of those
predicts each trial's score at its last step. Lower is better throughout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trialstore._store.ranking import score
from trialstore._store.record import Status
from trialstore.schedulers._curve_model import CurveModel, Indices, Inputs, fit_kernel
from trialstore.schedulers._ladder import Ladder
from trialstore.schedulers._space import Array, Space
from trialstore.schedulers.views import SearchView, TrialView, age

# These bound the cost of a decision.
_MOST_TRIALS = 360
_MOST_RUNNING = 80
_MOST_MODELLED = 500  # observations
_MOST_FITTED = 80  # observations

_REFIT = 1.3  # the growth in trials from one fit of the kernel to the next
_CANDIDATES = 48  # in each of a proposal's three draws
_LEADERS = 8  # the best trials, near which the second draw looks
_FAVOURITES = 4  # the best candidates, near which the third draw looks
_GOLDEN_RATIO = 0.618034  # its multiples spread evenly over the unit interval


class Observation(NamedTuple):
    """A trial's best value up to a step, signed so that lower is better."""

    step: float  # infinite at a trial's end, however early that came
    best: float  # infinite for NaN, a failure and an infeasible trial


class Outlook(NamedTuple):
    """What some trials or candidates promise at their last step, against the best score so far."""

    gains: Array  # the expected improvement
    chances: Array  # of any improvement


def has_value(trial: TrialView) -> bool:
    """Whether a trial's last reported value is a number."""
    return trial.value is not None and not math.isnan(trial.value)


def is_hopeful(trial: TrialView) -> bool:
    """Whether a trial waits at a rung, and is fit to go on."""
    return trial.waits_at is not None and trial.is_feasible and has_value(trial)


def shortlist(search: SearchView) -> Sequence[TrialView]:
    """The trials to go by. In a large search: the first, the newest, and the best at each rung."""
    if len(search.trials) <= _MOST_TRIALS:
        return search.trials
    third = _MOST_TRIALS // 3
    chosen = {*search.trials[:third], *search.trials[-third:], *search.running}
    rankings = [*search.reached.values(), *search.waiting.values()]
    for ranking in rankings:
        chosen.update(ranking[: 1 + 2 * third // len(rankings)])
    return sorted(chosen, key=age)


@lru_cache(maxsize=2 * _MOST_TRIALS)
def observations(trial: TrialView, sign: int) -> list[Observation]:
    """A trial's observations: one at each rung that it has reached, and one at its last value."""
    found = []
    best = math.inf
    rungs = list(trial.rung_values)
    last = max(trial.history, default=0)
    for step, value in trial.history.items():
        best = min(best, score(value, sign))
        if step == last or (rungs and step >= rungs[0]):
            is_worst = math.isnan(value) or not trial.is_feasible
            found.append(Observation(step, math.inf if is_worst else best))
            rungs = [rung for rung in rungs if rung > step]

    # A trial that will never train on has shown its end. Were that left at an early step, the model
    # would take the trial for a slow starter, and propose more like it.
    is_given_up = trial.waits_at is not None and not is_hopeful(trial)
    if trial.status == Status.FAILED:
        found.append(Observation(math.inf, math.inf))
    elif found and (trial.status == Status.COMPLETE or is_given_up):
        found[-1] = Observation(math.inf, found[-1].best)
    return found


def _scores(values: Array) -> Array:
    """The logarithm of each value's rank, which tells the best apart at any scale."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    shares = (counts.cumsum() - counts / 2) / len(values)
    return np.asarray(1 + np.log(shares[which]))


class _Sample:
    """The scores of as many whole trials as fit in `most` observations.

    Attributes:
        trials: Those that were taken, oldest first.
        owners: For each observation, its trial's position in `trials`.
        steps: Each observation's step.
        scores: Each observation's score.
    """

    def __init__(self, curves: dict[TrialView, list[Observation]], most: int) -> None:
        trials = list(curves)
        sizes = np.array([len(curve) for curve in curves.values()])
        owners = np.repeat(np.arange(len(trials)), sizes)
        steps = np.array([seen.step for curve in curves.values() for seen in curve])
        scores = _scores(np.array([seen.best for curve in curves.values() for seen in curve]))

        # In turn the best, the newest, and any, so that the model knows the bad regions too.
        best = _distinct(owners[np.argsort(scores, kind="stable")])
        newest = np.arange(len(trials))[::-1]
        scattered = np.argsort(np.arange(len(trials)) * _GOLDEN_RATIO % 1)
        order = _distinct(np.column_stack([best, newest, scattered]).ravel())
        chosen = np.sort(order[sizes[order].cumsum() <= most])

        is_kept = np.isin(owners, chosen)
        self.trials = [trials[position] for position in chosen]
        self.owners = np.searchsorted(chosen, owners[is_kept])
        self.steps = steps[is_kept]
        self.scores = scores[is_kept]


def _distinct(positions: Indices) -> Indices:
    """Each position once, in the order in which they first come."""
    return np.array(list(dict.fromkeys(positions.tolist())))


def _sample_to_fit(curves: dict[TrialView, list[Observation]]) -> _Sample:
    """The sample to which the kernel is fitted.

    It is from the older trials, which seldom change, so that a fit is often reused. Each gives only
    its first observation and its last two, which leaves room for more configurations.
    """
    count = int(_REFIT ** int(math.log(len(curves), _REFIT)))
    older = list(curves.items())[:count]
    return _Sample({trial: curve[:1] + curve[1:][-2:] for trial, curve in older}, _MOST_FITTED)


class Forecast:
    """The model of a search's curves, and what it expects of waiting and of new trials.

    Args:
        trials: The search's shortlist, of which at least one has a value.

    Attributes:
        waiting: The modelled trials that are fit to be resumed.
    """

    def __init__(
        self, search: SearchView, trials: Sequence[TrialView], space: Space, ladder: Ladder
    ) -> None:
        self._space = space
        curves = {trial: curve for trial in trials if (curve := observations(trial, search.sign))}
        fitted = _sample_to_fit(curves)
        inputs = Inputs(space.encode(fitted.trials), fitted.owners, ladder.time(fitted.steps))
        kernel = fit_kernel(inputs, fitted.scores, space.is_category)

        # Running trials' next observations have no scores yet, but they lessen the uncertainty.
        sample = _Sample(curves, _MOST_MODELLED)
        running = search.running[-_MOST_RUNNING:]
        modelled = list(dict.fromkeys([*sample.trials, *running]))
        owners = np.array([*sample.owners, *map(modelled.index, running)])
        steps = np.append(sample.steps, [ladder.goal(trial) for trial in running])
        self._points = space.encode(modelled)
        inputs = Inputs(self._points, owners, ladder.time(steps))
        self._model = CurveModel(kernel, inputs, sample.scores)

        self._best_score = sample.scores.min()
        self._leaders = _distinct(sample.owners[np.argsort(sample.scores, kind="stable")])
        self._positions = [i for i, trial in enumerate(modelled) if is_hopeful(trial)]
        self.waiting = [modelled[position] for position in self._positions]

    def _outlook(self, points: Array, positions: Indices | None = None) -> Outlook:
        mean, deviation = self._model.predict(points, positions)
        lead = ((self._best_score - mean) / deviation).clip(-30, 30)
        chances = np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in lead.tolist()])
        density = np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)
        return Outlook(deviation * (lead * chances + density), chances)

    def of_waiting(self) -> Outlook:
        """What each of `waiting` promises."""
        positions = np.array(self._positions, dtype=int)
        return self._outlook(self._points[positions], positions)

    def candidates(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Some new configurations, of which the first are random, and each one's expected gain."""
        anywhere = self._space.draw(_CANDIDATES, rng)
        leaders = self._points[rng.choice(self._leaders[:_LEADERS], _CANDIDATES)]
        points = np.concatenate([anywhere, self._space.near(leaders, rng)])
        gains = self._outlook(points).gains

        favourites = points[rng.choice(np.argsort(-gains)[:_FAVOURITES], _CANDIDATES)]
        closer = self._space.near(favourites, rng)
        return np.concatenate([points, closer]), np.append(gains, self._outlook(closer).gains)
