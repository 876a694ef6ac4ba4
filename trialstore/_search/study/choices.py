"""Hand the objective the very choices that it offered, whatever JSON makes of them on the way.

A study and a record know a choice by a stand-in that JSON can hold. The objective offers its
choices anew at each entry, so the stand-in's position among them is enough to find the real one.
"""

from __future__ import annotations

import enum
from typing import Any

import numpy as np


class _TupleChoice(tuple[Any, ...]):
    """A tuple that equals the list which it comes back as, or Optuna would see another space."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class _MemberName(str):
    """The name of an enum's member. It equals the member, which a grid or a queue may give."""

    member: list[str] | None

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other.name if isinstance(other, enum.Enum) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def member_of(choice: Any) -> list[str] | None:
    """The module, class and name of an enum's member, or of what stands in for one."""
    if isinstance(choice, enum.Enum):
        return [type(choice).__module__, type(choice).__qualname__, choice.name]
    return choice.member if isinstance(choice, _MemberName) else None


def stand_in(choice: Any, keeps_objects: bool) -> Any:
    """What a study knows a choice by. `keeps_objects` is for a study in memory."""
    if isinstance(choice, np.generic):
        return choice.item()
    if isinstance(choice, list | tuple):
        items = (stand_in(item, keeps_objects) for item in choice)
        return _TupleChoice(items) if isinstance(choice, tuple) else list(items)
    if isinstance(choice, dict):
        return {key: stand_in(item, keeps_objects) for key, item in choice.items()}
    if isinstance(choice, enum.Enum) and not (
        keeps_objects or isinstance(choice, str | int | float)
    ):
        name = _MemberName(choice.name)
        name.member = member_of(choice)
        return name
    return choice
