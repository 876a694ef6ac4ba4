"""Hand the objective the very choices that it offered, whatever JSON makes of them on the way.

A study and a record know a choice by a stand-in that JSON can hold. The objective offers its
choices anew at each entry, so the stand-in's place among them is enough to find the real one.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from trialstore._errors import SearchSpaceError, warn


class _Tuple(tuple[Any, ...]):
    """Equal to the list that it comes back as, or Optuna would see another search space."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class _Name(str):
    """Of an enum's member, and equal to that, as a grid or a queued trial may give it."""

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
    return choice.member if isinstance(choice, _Name) else None


def stand_in(choice: Any, keeps_objects: bool) -> Any:
    if isinstance(choice, np.generic):
        return choice.item()
    if isinstance(choice, list | tuple):
        items = (stand_in(item, keeps_objects) for item in choice)
        return _Tuple(items) if isinstance(choice, tuple) else list(items)
    if isinstance(choice, dict):
        return {key: stand_in(item, keeps_objects) for key, item in choice.items()}
    if isinstance(choice, enum.Enum) and not (
        keeps_objects or isinstance(choice, str | int | float)
    ):
        name = _Name(choice.name)
        name.member = member_of(choice)
        return name
    return choice


class TypedTrial(optuna.Trial):
    """The Optuna trial that an objective gets. `keeps_objects` is for a study in memory.

    `may_fix` says whether a queued value is used for a parameter, or the sampler draws one.
    `offered` is filled with the stand-ins of each parameter's choices.
    """

    __slots__ = ("_chosen", "_keeps_objects", "_may_fix", "_offered")

    def __init__(
        self,
        asked: optuna.Trial,
        keeps_objects: bool,
        may_fix: Callable[[str, BaseDistribution], bool],
        offered: dict[str, list[Any]],
    ) -> None:
        # One state for both: Optuna's constructor would show the trial to the sampler again.
        self.__dict__ = asked.__dict__
        self._chosen: dict[str, Any] = {}
        self._keeps_objects = keeps_objects
        self._may_fix = may_fix
        self._offered = offered

    def _is_fixed_param(self, name: str, distribution: BaseDistribution) -> bool:
        return self._may_fix(name, distribution) and super()._is_fixed_param(name, distribution)

    @property
    def params(self) -> dict[str, Any]:
        return {**super().params, **self._chosen}

    @contextmanager
    def _blaming_a_change(self, name: str, kind: type, **fixed: Any) -> Iterator[None]:
        """`kind` and `fixed` are what Optuna lets no parameter change within a study."""
        try:
            yield
        except ValueError as error:
            known = (trial.distributions for trial in self.study.get_trials(deepcopy=False))
            old = next((spaces[name] for spaces in known if name in spaces), None)
            if old is None or (
                type(old) is kind and all(getattr(old, key) == fixed[key] for key in fixed)
            ):
                raise
            raise SearchSpaceError(
                f"This search space has {name!r} as {old}, and Optuna lets no parameter change its "
                "choices, its kind or its log within a study. No trial is harmed. Change it back, "
                "give it a new name, or start a new experiment."
            ) from error

    def suggest_float(self, name: str, *args: Any, **kwargs: Any) -> float:
        with self._blaming_a_change(name, FloatDistribution, log=kwargs.get("log", False)):
            return float(super().suggest_float(name, *args, **kwargs))  # a queued one may be an int

    def suggest_int(self, name: str, *args: Any, **kwargs: Any) -> int:
        with self._blaming_a_change(name, IntDistribution, log=kwargs.get("log", False)):
            return super().suggest_int(name, *args, **kwargs)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        offered = list(choices)
        stand_ins = [stand_in(choice, self._keeps_objects) for choice in offered]
        with self._blaming_a_change(name, CategoricalDistribution, choices=tuple(stand_ins)):
            value = super().suggest_categorical(name, stand_ins)
        # NaN is not equal to itself.
        equal = [i for i, each in enumerate(stand_ins) if each is value or each == value]
        equal = equal or [i for i, each in enumerate(stand_ins) if each != each]
        if len({type(offered[i]) for i in equal}) > 1:
            warn(
                f"The choices {[offered[i] for i in equal]} of {name!r} are equal, so a study "
                "can't tell them apart, and the first stands for all. Use names for them."
            )
        self._chosen[name] = offered[equal[0]]
        self._offered[name] = stand_ins
        return self._chosen[name]
