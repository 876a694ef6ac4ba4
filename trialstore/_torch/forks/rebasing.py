"""Fit the numbers that training changed in a parent to a fork that was built with other ones."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trialstore._errors import warn
from trialstore._torch.base import attributes, trees

CLOCK = re.compile("time|elapsed|second", re.IGNORECASE)
_LONGEST_SET_UP = 3600.0  # a number this close to a clock is taken for a reading of it


def number_in(value: Any) -> int | float | None:
    """`value` as a plain number, if it is one that could be a setting."""
    if type(value) is torch.Tensor and value.numel() == 1 and value.is_floating_point():
        value = value.item() if value.layout is torch.strided and not value.is_meta else None
    elif isinstance(value, np.number):
        value = value.item()
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return value if is_number else None


def numbers_in(values: Mapping[str, Any]) -> dict[str, int | float]:
    return {name: value for name, value in values.items() if type(value) in (int, float)}


def is_cache(then: Any, now: Any) -> bool:
    """Whether an attribute that was empty has got tensors."""
    is_empty = (
        not then if isinstance(then, trees.CONTAINERS) else type(then) in (type(None), object)
    )
    return is_empty and bool(trees.tensors(now))


class Rebaser:
    """Fits the changed variables and attributes of one checkpoint to a fork.

    Args:
        rate_ratios: By what factors the fork's learning rates differ from its parent's.
    """

    def __init__(self, rate_ratios: Collection[float] = ()) -> None:
        self.rate_ratios = rate_ratios
        self._caches: list[tuple[str, Any, str, Any, Mapping[str, Any]]] = []

    def rebase(self, name: str, value: Any, then: float, now: float, is_attribute: bool) -> Any:
        """`value`, as if training had started from `now` and not from `then`.

        A model's float is scaled. A variable is scaled only if it changed as a rate did, since it
        may as well be a sum or a best loss.
        """
        reached = number_in(value)
        if then == now or reached is None or reached == now or is_time(name, now):
            return value
        is_rate = then and any(math.isclose(now / then, ratio) for ratio in self.rate_ratios)
        if then and type(reached) is float and (is_attribute or is_rate):
            return _like(value, _scaled(reached, then, now))
        if is_attribute or type(now) is float:
            warn(
                f"In this fork, {name} was built as {now}, but training has changed that from its "
                f"parent's {then} to {reached}, and it goes on from there. Set it in the loop, "
                "from the step."
            )
        return value

    def watch_cache(self, label: str, layer: Any, name: str, numbers: Mapping[str, Any]) -> None:
        """Note that a layer has tensors that its parent made while it had those `numbers`."""
        own = attributes.of(layer)
        differing = {key: then for key, then in numbers.items() if own.get(key, then) != then}
        if differing and name in own:
            self._caches.append((label, layer, name, own[name], differing))

    def stale_caches(self) -> Iterator[str]:
        """After the fork's first step: what it left alone is a cache, perhaps of other settings."""
        for label, layer, name, cache, differing in self._caches:
            own = attributes.of(layer)
            if own.get(name) is cache:
                key, then = next(iter(differing.items()))
                yield (
                    f"{label} was built with {key}={own[key]}, but has the {name} that its parent "
                    f"made with {then}. If that follows from the setting, make it before the loop."
                )


def is_time(name: str, number: float) -> bool:
    """Whether a variable seems to hold a reading of a clock, or a duration."""
    is_reading = any(
        abs(clock - number) < _LONGEST_SET_UP for clock in (time.time(), time.monotonic())
    )
    return bool(CLOCK.search(name)) or (is_reading and type(number) is float and number > 60)


def _scaled(value: float, then: float, now: float) -> float:
    scaled = value * now / then
    if scaled > 1 and max(value, then, now) < 1:  # a probability or a decay: scale what is left
        return 1 - (1 - value) * (1 - now) / (1 - then)
    return scaled


def _like(model: Any, number: float) -> Any:
    return (
        torch.full_like(model, number) if isinstance(model, torch.Tensor) else type(model)(number)
    )
