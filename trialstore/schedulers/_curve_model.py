"""A Gaussian process over learning curves, in NumPy.

A trial's score at time u, which runs from 0 at the first rung to 1 at the last step, is the sum of

- a line in u that all trials share,
- a smooth function of the parameters, and another that drifts with u as a random walk does, and
- the same two again for the trial alone, for what its parameters don't explain.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trialstore.schedulers._space import Array

# The log-normal priors: a median and a spread, for the variances and for each length scale.
# The drift is kept high, since the curves that a search has seen say little of those it has paused.
_VARIANCES = np.log([0.7, 1.2, 0.15, 0.4, 0.005])  # smooth, its drift, own, its drift, noise
_VARIANCE_SPREAD = np.array([0.7, 0.4, 1.0, 0.7, 0.3])
_LENGTH = 0.2
_LENGTH_SPREAD = 1.0
_FIT_STEPS = 8


@dataclass(frozen=True)
class Inputs:
    """What the model is asked about: for each score, its parameters, its time and its trial."""

    points: Array
    times: Array
    trials: NDArray[np.int64]  # -1 for a configuration that no trial has


def _distances(a: Array, b: Array, lengths: Array, is_category: NDArray[np.bool_]) -> Array:
    """The distances between two sets of points, times the root of 3 for Matern's kernel."""
    left, right = (points[:, ~is_category] / lengths[~is_category] for points in (a, b))
    squares = (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T
    for axis in np.flatnonzero(is_category):
        squares += (a[:, axis, None] != b[:, axis]) / (2 * lengths[axis] ** 2)
    return np.asarray(np.sqrt(3 * np.maximum(squares, 0)))


@lru_cache(maxsize=16)
def _fit(table: bytes, categories: tuple[bool, ...]) -> Array:
    """The logarithms of the likeliest variances and length scales, by a few steps of Rprop.

    The table comes as bytes for the cache's sake, since most decisions find it unchanged.
    """
    is_category = np.array(categories, dtype=bool)
    rows = np.frombuffer(table).reshape(-1, len(categories) + 3)
    (scores, times, trials) = rows.T[:3]
    points = rows[:, 3:]
    earlier = np.minimum.outer(times, times)
    same = np.equal.outer(trials, trials)
    line = 1 + np.outer(times, times)
    own = [same, same * earlier, np.eye(len(rows))]
    gaps = points.T[:, :, None] - points.T[:, None, :]
    gaps = np.where(is_category[:, None, None], (gaps != 0) / 2, gaps**2)
    gaps = 3 * gaps.reshape(len(categories), len(rows) ** 2)
    length = math.log(_LENGTH * math.sqrt(max(len(categories), 1)))
    prior = np.concatenate([_VARIANCES, np.full(len(categories), length)])
    spread = np.concatenate([_VARIANCE_SPREAD, np.full(len(categories), _LENGTH_SPREAD)])
    logs = prior.copy()
    pace = 0.3 * spread
    before = np.zeros_like(prior)
    for _ in range(_FIT_STEPS):
        variances = np.exp(logs[:5])
        weights = np.exp(-2 * logs[5:])
        distances = np.sqrt(weights @ gaps).reshape(same.shape)
        decay = np.exp(-distances)
        smooth = (1 + distances) * decay
        parts = np.array([smooth, smooth * earlier, *own]).reshape(5, -1)
        inverse = np.linalg.inv(line + (variances @ parts).reshape(same.shape))
        alpha = inverse @ scores
        slope = (np.outer(alpha, alpha) - inverse) / 2  # of the likelihood, by the covariance
        by_length = slope * decay * (variances[0] + variances[1] * earlier)
        slopes = [variances * (parts @ slope.ravel()), weights * (gaps @ by_length.ravel())]
        uphill = np.sign(np.concatenate(slopes) - (logs - prior) / spread**2)
        pace *= np.where(uphill * before < 0, 0.5, 1.1)
        logs = logs + pace * uphill
        before = uphill
    return logs


class CurveModel:
    """A Gaussian process that predicts each trial's score at its last step.

    `seen` has a row for each of `scores`, and then those that running trials will bring.
    The kernel is fitted to `sample`: other such rows, and their scores.
    """

    def __init__(
        self,
        seen: Inputs,
        scores: Array,
        sample: tuple[Inputs, Array],
        is_category: NDArray[np.bool_],
    ) -> None:
        some, its_scores = sample
        table = np.column_stack([its_scores, some.times, some.trials, some.points])
        settings = np.exp(_fit(table.tobytes(), tuple(is_category.tolist())))
        self._variances = settings[:5]
        self._lengths = settings[5:]
        self._seen = seen
        self._is_category = is_category
        covariance = self._covariance(seen) + self._variances[4] * np.eye(len(seen.times))
        self._whiten = _invert_lower(np.linalg.cholesky(covariance))
        self._white_scores = self._whiten[: len(scores), : len(scores)] @ scores

    def _covariance(self, other: Inputs) -> Array:
        seen = self._seen
        (smooth, drift, own, own_drift, _) = self._variances
        distances = _distances(seen.points, other.points, self._lengths, self._is_category)
        earlier = np.minimum.outer(seen.times, other.times)
        covariance: Array = (1 + distances) * np.exp(-distances) * (smooth + drift * earlier)
        covariance += 1 + np.outer(seen.times, other.times)
        same = np.equal.outer(seen.trials, other.trials)
        covariance[same] += own + own_drift * earlier[same]
        return covariance

    def predict(self, points: Array, trials: NDArray[np.int64]) -> tuple[Array, Array]:
        """The mean and the deviation of each one's score at the last step."""
        white = self._whiten @ self._covariance(Inputs(points, np.ones(len(points)), trials))
        variance = 2 + self._variances[:4].sum() - (white**2).sum(0)
        mean = self._white_scores @ white[: len(self._white_scores)]
        return mean, np.sqrt(np.maximum(variance, 1e-9))


def _invert_lower(matrix: Array) -> Array:
    """Invert a lower triangular matrix by halves, since NumPy's general solver is slow."""
    if (half := len(matrix) // 2) < 24:
        return np.asarray(np.linalg.inv(matrix), dtype=float)
    inverse = np.zeros_like(matrix)
    top = inverse[:half, :half] = _invert_lower(matrix[:half, :half])
    bottom = inverse[half:, half:] = _invert_lower(matrix[half:, half:])
    inverse[half:, :half] = -bottom @ matrix[half:, :half] @ top
    return inverse
