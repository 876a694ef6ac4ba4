"""The parameters that a model knows, as points: a number in [0, 1], a category as its index."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from trialstore.schedulers.views import TrialView

Array = NDArray[np.float64]


class _Number:
    choices = 0

    def __init__(self, space: Any) -> None:
        self._space, margin = space, (space.step or 0) / 2  # so each value has an equal share
        self._low, self._high = self._warp(np.array([space.low - margin, space.high + margin]))

    def _warp(self, values: Array) -> Array:
        return np.log(np.maximum(values, 1e-300)) if self._space.log else values / 2

    def encode(self, values: Any) -> Array:
        known = np.array(values, dtype=float)
        points = (self._warp(known) - self._low) / (self._high - self._low)
        # A queued value may be out of range.
        return np.asarray(np.nan_to_num(points, nan=0.5).clip(-1, 2))

    def _values(self, points: Array) -> Array:
        space, warped = self._space, self._low + points.clip(0, 1) * (self._high - self._low)
        values = np.exp(warped) if space.log else warped * 2
        if space.step is not None:
            values = space.low + np.round((values - space.low) / space.step) * space.step
        return np.asarray(values.clip(space.low, space.high))

    def snap(self, points: Array) -> Array:
        return self.encode(self._values(points))

    def decode(self, point: float) -> Any:
        value = float(self._values(np.array(point)))
        return round(value) if isinstance(self._space, IntDistribution) else value


class _Category:
    def __init__(self, space: CategoricalDistribution) -> None:
        self._space, self.choices = space, len(space.choices)

    def encode(self, values: Any) -> Array:
        return np.array([self._index(value) for value in values])

    def _index(self, value: Any) -> float:
        try:
            return float(self._space.to_internal_repr(value))
        except ValueError:
            return -1

    def snap(self, points: Array) -> Array:
        return points

    def decode(self, point: float) -> Any:
        return self._space.choices[int(point)]


class Space:
    """Of the parameters that all `trials` have, in the same range. `is_whole` if that is all."""

    def __init__(self, trials: Sequence[TrialView]) -> None:
        shared: Mapping[str, BaseDistribution] = trials[0].distributions
        self.is_whole = True
        for trial in trials:
            if (own := trial.distributions) is not shared and own != shared:
                shared = {name: space for name, space in shared.items() if own.get(name) == space}
                self.is_whole = False
        self._axes = {
            name: _Category(space) if isinstance(space, CategoricalDistribution) else _Number(space)
            for name, space in sorted(shared.items())
            if not space.single()
        }
        self.choices = np.array([axis.choices for axis in self._axes.values()], dtype=int)

    def _stack(self, columns: list[Array], rows: int) -> Array:
        return np.array(columns, dtype=float).reshape(len(columns), rows).T

    def encode(self, trials: Sequence[TrialView]) -> Array:
        """A trial that has not got as far as suggesting a parameter is put in its middle."""
        columns = [
            axis.encode([trial.params.get(name, math.nan) for trial in trials])
            for name, axis in self._axes.items()
        ]
        return self._stack(columns, len(trials))

    def decode(self, point: Array) -> dict[str, Any]:
        axes = self._axes.items()
        return {name: axis.decode(each) for (name, axis), each in zip(axes, point, strict=True)}

    def _snap(self, points: Array) -> Array:
        columns = [axis.snap(c) for axis, c in zip(self._axes.values(), points.T, strict=True)]
        return self._stack(columns, len(points))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        points = rng.random((count, len(self.choices)))
        return self._snap(np.where(self.choices, np.floor(points * self.choices), points))

    def near(self, points: Array, rng: np.random.Generator) -> Array:
        """A neighbour of each, at any distance from close to far."""
        spread = np.exp(rng.uniform(math.log(0.03), math.log(0.3), (len(points), 1)))
        moved = points + spread * rng.standard_normal(points.shape)
        moved = 1 - np.abs(1 - np.abs(moved))  # reflected at the edges
        is_redrawn = (rng.random(points.shape) < spread) | (self.choices > 0) & (points < 0)
        kept = np.where(self.choices, points, moved)
        return self._snap(np.where(is_redrawn, self.draw(len(points), rng), kept))
