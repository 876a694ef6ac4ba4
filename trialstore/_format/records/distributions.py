"""Read Optuna's JSON of a parameter's distribution, without importing Optuna.

Listing, forking and collecting need to know what a parameter may be, and must start quickly.
"""

from __future__ import annotations

import enum
import json
import math
import sys
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from trialstore._format import documents

# Keys that we add to a distribution's JSON, and that Optuna passes over.
TUPLES = "tuples"  # its lists were tuples
MEMBERS = "members"  # for each choice of an enum, its module, class and name


class _Choices(Struct):
    """The attributes of a categorical distribution."""

    choices: Annotated[list[Any], Meta(min_length=1)]

    def is_sound(self) -> bool:
        return documents.is_shallow(self.choices)

    def can_take(self, value: Any) -> bool:
        return value in self.choices or (type(value) is float and math.isnan(value))


class _FloatRange(Struct):
    """The attributes of a distribution of floats."""

    low: float
    high: float
    step: float | None
    log: bool

    def is_sound(self) -> bool:
        if not self.low <= self.high:
            return False
        if self.step is None:
            return self.low > 0 or not self.log
        return 0 < self.step < math.inf and math.isfinite(self.high - self.low) and not self.log

    def can_take(self, value: Any) -> bool:
        number = _as_float(value)
        return not math.isnan(number) and (number > 0 or not self.log)


class _IntRange(Struct):
    """The attributes of a distribution of whole numbers."""

    low: float
    high: float
    step: float
    log: bool

    def is_sound(self) -> bool:
        is_range = -math.inf < self.low <= self.high < math.inf and 1 <= self.step < math.inf
        return is_range and (not self.log or (self.low >= 1 and self.step == 1))

    def can_take(self, value: Any) -> bool:
        number = _as_float(value)
        return math.isfinite(number) and (number > 0 or not self.log)


_Attributes = _Choices | _FloatRange | _IntRange
_KINDS: dict[str, type[_Attributes]] = {
    "CategoricalDistribution": _Choices,
    "FloatDistribution": _FloatRange,
    "IntDistribution": _IntRange,
}


def _as_float(value: Any) -> float:
    """The float that Optuna would make of `value`, or NaN if it would refuse."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


@lru_cache(maxsize=256)
def _attributes(stored: str) -> _Attributes | None:
    """The attributes of a stored distribution, or None if Optuna would refuse them."""
    try:
        fields = json.loads(stored)
        attributes = msgspec.convert(fields["attributes"], _KINDS[fields["name"]])
    except documents.MALFORMED:
        return None
    return attributes if attributes.is_sound() else None


def choices_of(stored: str) -> list[Any] | None:
    """The choices of a categorical distribution; None for any other."""
    attributes = _attributes(stored)
    return attributes.choices if isinstance(attributes, _Choices) else None


def can_take(stored: str, value: Any) -> bool:
    """Whether Optuna would take `value`. A queued number may lie outside its range, or be text."""
    attributes = _attributes(stored)
    return attributes is not None and attributes.can_take(value)


def is_of_its_kind(stored: str, value: Any) -> bool:
    """Whether Optuna would take `value`, and hand the objective that very value."""
    if not can_take(stored, value):
        return False
    attributes = _attributes(stored)
    if isinstance(attributes, _Choices):
        return True
    is_number = type(value) in (int, float)
    return is_number and (isinstance(attributes, _FloatRange) or value == int(value))


def typed(stored: str, value: Any) -> Any:
    """A parameter as it was suggested: JSON made a list of a tuple, and a name of a member."""
    if TUPLES not in stored and MEMBERS not in stored:  # most need not even be parsed
        return value
    fields = json.loads(stored)
    for choice, member in zip(choices_of(stored) or (), fields.get(MEMBERS, ()), strict=False):
        if member and choice == value:
            module, class_name, name = member
            if (found := _loaded_enum(module, class_name)) is not None:
                return found.__members__.get(name, value)
    return _as_tuples(value) if TUPLES in fields else value


def _loaded_enum(module: str, class_name: str) -> enum.EnumMeta | None:
    """Find an enum among the loaded modules. A stored name must not run code, so none is loaded."""
    found: Any = sys.modules.get(module)
    for name in class_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, enum.EnumMeta) else None


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
