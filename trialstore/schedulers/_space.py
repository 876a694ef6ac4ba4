"""The parameters that a model knows, as points in the unit cube."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from trialstore.schedulers.views import TrialView

Array = NDArray[np.float64]


def _axis(space: Any) -> tuple[float, float, float, bool]:
    """A distribution's low, high, step and log. A category's values are its indices."""
    if isinstance(space, CategoricalDistribution):
        return 0, len(space.choices) - 1, 1, False
    return space.low, space.high, space.step or 0, space.log


def _index(space: BaseDistribution, choice: Any) -> float:
    """A category's index, or NaN if it is not one of the choices."""
    try:
        return space.to_internal_repr(choice)
    except ValueError:
        return math.nan


class Space:
    """The search space that all `trials` share: the parameters that have one range in them all."""

    def __init__(self, trials: Sequence[TrialView]) -> None:
        shared = trials[0].distributions
        is_whole = True
        for own in {id(trial.distributions): trial.distributions for trial in trials}.values():
            if own != shared:
                shared = {name: space for name, space in shared.items() if own.get(name) == space}
                is_whole = False
        self._spaces = {name: shared[name] for name in sorted(shared) if not shared[name].single()}
        axes = np.array([*map(_axis, self._spaces.values())], dtype=float).reshape(-1, 4).T
        self._low = axes[0]
        self._high = axes[1]
        self._step = axes[2]
        self._is_log = axes[3] > 0
        # Half a step more at each end, so that every value has an equal share.
        self._start = self._warp(self._low - self._step / 2)
        self._width = self._warp(self._high + self._step / 2) - self._start
        kinds = [isinstance(space, CategoricalDistribution) for space in self._spaces.values()]
        self.is_category = np.array(kinds, dtype=bool)
        # Then a point that was tried is a configuration that was tried.
        self._is_finite = is_whole and bool(kinds) and bool(self._step.all())

    def _warp(self, values: Array) -> Array:
        return np.where(self._is_log, np.log(np.maximum(values, 1e-300)), values)

    def _points(self, values: Array) -> Array:
        # A queued value may be out of range.
        return np.asarray(((self._warp(values) - self._start) / self._width).clip(-1, 2))

    def _values(self, points: Array) -> Array:
        warped = self._start + points * self._width
        values = np.where(self._is_log, np.exp(warped * self._is_log), warped)
        steps = np.round((values - self._low) / np.where(self._step, self._step, 1))
        values = np.where(self._step, self._low + steps * self._step, values)
        return np.asarray(values.clip(self._low, self._high))

    def encode(self, trials: Sequence[TrialView]) -> Array:
        """Each trial's point. A parameter that it has yet to suggest is put in the middle."""
        columns = []
        for (name, space), is_category in zip(self._spaces.items(), self.is_category, strict=True):
            values = [trial.params.get(name, math.nan) for trial in trials]
            columns.append([_index(space, value) for value in values] if is_category else values)
        points = self._points(np.array(columns, dtype=float).reshape(len(columns), len(trials)).T)
        return np.where(np.isnan(points), 0.5, points)

    def is_untried(self, points: Array, trials: Sequence[TrialView]) -> NDArray[np.bool_]:
        """For each point, whether it may be a configuration that none of `trials` has."""
        tried = {point.tobytes() for point in self.encode(trials)} if self._is_finite else set()
        return np.array([point.tobytes() not in tried for point in points])

    def decode(self, point: Array) -> dict[str, Any]:
        """The parameters at a point."""
        params = {}
        for (name, space), value in zip(self._spaces.items(), self._values(point), strict=True):
            is_int = isinstance(space, IntDistribution)
            params[name] = space.to_external_repr(round(value) if is_int else float(value))
        return params

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Random points, each on values that its parameters can take."""
        return self._points(self._values(rng.random((count, len(self._spaces)))))

    def near(self, points: Array, rng: np.random.Generator) -> Array:
        """A neighbour of each point, at any distance from close to far."""
        spread = np.exp(rng.uniform(math.log(0.03), math.log(0.3), (len(points), 1)))
        moved = points + spread * rng.standard_normal(points.shape) * ~self.is_category
        moved = np.abs(1 - np.abs(1 - moved))  # reflected at the edges
        moved = np.where(rng.random(points.shape) < spread, rng.random(points.shape), moved)
        return self._points(self._values(moved))
