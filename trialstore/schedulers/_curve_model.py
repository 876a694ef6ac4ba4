"""A Gaussian process over learning curves, in NumPy.

Time runs from 0 at the first rung to 1 at the last step. The covariance of two scores, at the times
u and v, is

    1 + uv + Matern(parameters) * [a + b min(u, v) + c uv + d (1 - max(u, v))]
           + (same trial) * [e + f min(u, v)] + noise

So all trials share a line. Similar configurations share a level (a), a drift like a random walk's
(b), a slope (c), and a handicap that only lasts through the start (d). Each trial also has a level
(e) and a drift (f) of its own, for what its parameters don't explain.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trialstore.schedulers._space import Array

Indices = NDArray[np.int64]

# The log-normal priors, as medians and spreads. The variances are a to f, and then the noise.
_VARIANCES = np.array([0.7, 0.5, 0.8, 0.3, 0.15, 0.1, 0.005])
_VARIANCE_SPREADS = np.array([0.8, 0.8, 0.8, 0.8, 0.8, 0.8, 0.3])
_LENGTH = 0.2  # for one parameter; it grows as the root of their number
_LENGTH_SPREAD = 1.0
_SHARED = slice(0, 4)
_OWN = slice(4, 6)
_NOISE = 6
_FIT_STEPS = 8


@dataclass(frozen=True)
class Inputs:
    """Where some scores were observed.

    Attributes:
        points: A row of parameters for each trial.
        owners: For each score, its trial's row.
        times: For each score, its time.
    """

    points: Array
    owners: Indices
    times: Array


def _time_terms(first: Array, second: Array) -> Array:
    """What each of a to f multiplies, for every pair of times."""
    earlier = np.minimum.outer(first, second)
    later = np.maximum.outer(first, second)
    level = np.ones_like(earlier)
    return np.array([level, earlier, np.outer(first, second), 1 - later, level, earlier])


@dataclass(frozen=True)
class Kernel:
    """The settings of the covariance: its variances, and a length scale for each parameter."""

    variances: Array
    lengths: Array
    is_category: NDArray[np.bool_]

    def similarity(self, first: Array, second: Array) -> Array:
        """Matern's 3/2 kernel, for every pair of points."""
        is_number = ~self.is_category
        left = first[:, is_number] / self.lengths[is_number]
        right = second[:, is_number] / self.lengths[is_number]
        squares = (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T
        for axis in np.flatnonzero(self.is_category):
            differs = first[:, axis, None] != second[:, axis]
            squares += differs / (2 * self.lengths[axis] ** 2)
        distances = np.sqrt(3 * np.maximum(squares, 0))
        return np.asarray((1 + distances) * np.exp(-distances))

    def over_time(self, first: Array, second: Array) -> tuple[Array, Array, Array]:
        """For every pair of times: the line, what similar trials share, and a trial's own part."""
        terms = _time_terms(first, second)
        shared = np.tensordot(self.variances[_SHARED], terms[_SHARED], 1)
        own = np.tensordot(self.variances[_OWN], terms[_OWN], 1)
        return 1 + np.outer(first, second), shared, own

    def covariance(self, inputs: Inputs) -> Array:
        """The covariance of the scores at `inputs`, noise included."""
        # There are far fewer trials and distinct times than scores, so each part is looked up.
        owners = inputs.owners
        times, which = np.unique(inputs.times, return_inverse=True)
        line, shared, own = self.over_time(times, times)
        covariance = self.similarity(inputs.points, inputs.points)[:, owners][owners]
        covariance *= shared[:, which][which]
        covariance += line[:, which][which]

        rows, columns = np.nonzero(np.equal.outer(owners, owners))
        covariance[rows, columns] += own[which[rows], which[columns]]
        covariance[np.diag_indices(len(owners))] += self.variances[_NOISE]
        return covariance


def fit_kernel(inputs: Inputs, scores: Array, is_category: NDArray[np.bool_]) -> Kernel:
    """The likeliest kernel for some scores."""
    table = np.column_stack([scores, inputs.times, inputs.owners, inputs.points[inputs.owners]])
    settings = np.exp(_fit(table.tobytes(), tuple(is_category.tolist())))
    variances, lengths = np.split(settings, [len(_VARIANCES)])
    return Kernel(variances, lengths, is_category)


@lru_cache(maxsize=16)
def _fit(table: bytes, is_category: tuple[bool, ...]) -> Array:
    """The logarithms of the likeliest variances and length scales, by a few steps of Rprop.

    The table comes as bytes for the cache's sake, since many decisions find it unchanged.
    """
    axes = len(is_category)
    rows = np.frombuffer(table).reshape(-1, axes + 3)
    likelihood = _Likelihood(rows, np.array(is_category, dtype=bool))
    length = _LENGTH * math.sqrt(axes)
    prior = np.log(np.append(_VARIANCES, np.full(axes, length)))
    spread = np.append(_VARIANCE_SPREADS, np.full(axes, _LENGTH_SPREAD))

    logs: Array = prior
    pace = 0.3 * spread
    before = np.zeros_like(prior)
    for _ in range(_FIT_STEPS):
        uphill = np.sign(likelihood.gradient(logs) - (logs - prior) / spread**2)
        pace *= np.where(uphill * before < 0, 0.5, 1.1)
        logs = logs + pace * uphill
        before = uphill
    return logs


class _Likelihood:
    """The log likelihood of some scores, as a function of the kernel's settings.

    Each of `rows` has a score, its time, its trial and then its parameters. Matrices over pairs of
    scores are kept flat, so that a weighted sum of them is one product.
    """

    def __init__(self, rows: Array, is_category: NDArray[np.bool_]) -> None:
        scores, times, owners = rows.T[:3]
        pairs = len(rows) ** 2
        self._scores = scores
        self._line = (1 + np.outer(times, times)).ravel()

        terms = _time_terms(times, times)
        own = terms[_OWN] * np.equal.outer(owners, owners)
        self._shared = terms[_SHARED].reshape(-1, pairs)
        self._unshared = np.array([*own, np.eye(len(rows))]).reshape(-1, pairs)

        axes = rows.T[3:]
        gaps = axes[:, :, None] - axes[:, None, :]
        squares = np.where(is_category[:, None, None], (gaps != 0) / 2, gaps**2)
        self._squares = 3 * squares.reshape(len(axes), pairs)

    def gradient(self, logs: Array) -> Array:
        """The gradient by the logarithms of the variances and of the length scales."""
        variances, lengths = np.split(np.exp(logs), [len(_VARIANCES)])
        weights = lengths**-2
        distances = np.sqrt(weights @ self._squares)
        decay = np.exp(-distances)
        parts = np.concatenate([(1 + distances) * decay * self._shared, self._unshared])

        size = len(self._scores)
        inverse = np.linalg.inv((self._line + variances @ parts).reshape(size, size))
        solved = inverse @ self._scores
        by_covariance = (np.outer(solved, solved) - inverse).ravel() / 2

        by_variance = variances * (parts @ by_covariance)
        by_square = by_covariance * decay * (variances[_SHARED] @ self._shared)
        return np.append(by_variance, weights * (self._squares @ by_square))


class CurveModel:
    """A Gaussian process that predicts each trial's score at its last step.

    `inputs` has an entry for each of `scores`, and then those that running trials will bring.
    """

    def __init__(self, kernel: Kernel, inputs: Inputs, scores: Array) -> None:
        self._kernel = kernel
        self._inputs = inputs
        factor = np.linalg.cholesky(kernel.covariance(inputs))
        self._whiten = _invert_lower(np.asarray(factor, dtype=float))
        self._white_scores = self._whiten[: len(scores), : len(scores)] @ scores

    def predict(self, points: Array, owners: Indices | None) -> tuple[Array, Array]:
        """The mean and the deviation of each point's score at the last step.

        `owners` says which modelled trial each point is. Without it, they are new configurations.
        """
        inputs = self._inputs
        end = np.ones(1)
        line, shared, own = self._kernel.over_time(inputs.times, end)
        covariance = self._kernel.similarity(inputs.points, points)[inputs.owners]
        covariance *= shared
        covariance += line
        if owners is not None:
            np.add(covariance, own, out=covariance, where=np.equal.outer(inputs.owners, owners))

        white = self._whiten @ covariance
        mean = self._white_scores @ white[: len(self._white_scores)]
        variance = np.sum(self._kernel.over_time(end, end)) - (white**2).sum(0)
        return mean, np.sqrt(np.maximum(variance, 1e-9))


def _invert_lower(matrix: Array) -> Array:
    """Invert a lower triangular matrix by halves, since NumPy's general solver is slow."""
    half = len(matrix) // 2
    if half < 24:
        return np.asarray(np.linalg.inv(matrix), dtype=float)
    top = _invert_lower(matrix[:half, :half])
    bottom = _invert_lower(matrix[half:, half:])
    inverse = np.zeros_like(matrix)
    inverse[:half, :half] = top
    inverse[half:, half:] = bottom
    inverse[half:, :half] = -bottom @ matrix[half:, :half] @ top
    return inverse
