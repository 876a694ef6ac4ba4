"""A trial's parameters and their distributions, from Optuna into its record and back.

A study and a record know a choice by a stand-in that JSON can hold. The objective offers its
choices anew at each entry, so the stand-in's position among them is enough to find the real one.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import optuna
from msgspec.structs import replace
from optuna.distributions import (
    BaseDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
    json_to_distribution,
)

from trialstore._storage.meta import plain_json
from trialstore._store.record import MEMBERS, TUPLES, Record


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


def contains(space: BaseDistribution, value: Any) -> bool:
    """Whether a value is in a distribution's range, or among its choices."""
    try:
        optuna.trial.create_trial(
            state=optuna.trial.TrialState.WAITING, params={"": value}, distributions={"": space}
        )
    except ValueError:
        return False
    return True


def nearest(space: BaseDistribution, value: float) -> float:
    """The number in a numeric distribution that is closest to `value`."""
    assert isinstance(space, FloatDistribution | IntDistribution)
    if space.step is not None:
        value = space.low + round((value - space.low) / space.step) * space.step
    return min(max(value, space.low), space.high)


def distributions(record: Record) -> dict[str, BaseDistribution]:
    """Optuna's distribution for each of a trial's parameters."""
    return {k: json_to_distribution(v) for k, v in record.search_state.distributions.items()}


def unstored(record: Record) -> set[str]:
    """The parameters whose choices JSON refuses or changes, such as classes."""
    search = record.search_state
    return set(record.params).difference(search.distributions, search.proposed)


def _annotated(text: str, choices: Sequence[Any]) -> str:
    """Say what JSON loses of its choices, under keys that Optuna passes over."""
    extras: dict[str, Any] = {}
    if any(isinstance(c, tuple) for c in choices) and not any(type(c) is list for c in choices):
        extras[TUPLES] = True
    members = [member_of(choice) for choice in choices]
    if any(members):
        extras[MEMBERS] = members
    return json.dumps(json.loads(text) | extras) if extras else text


def annotate_choices(record: Record, offered: Mapping[str, Sequence[Any]]) -> None:
    """Note which choices are tuples or enums' members. The study has lost that after a death."""
    texts = record.search_state.distributions
    if annotated := {
        name: _annotated(texts[name], offered[name]) for name in texts if name in offered
    }:
        record.search = replace(record.search_state, distributions={**texts, **annotated})


def add_params(
    record: Record, params: Mapping[str, Any], spaces: Mapping[str, BaseDistribution]
) -> bool:
    """Note the parameters that the record lacks, and say whether there were any."""
    new = {}
    texts = dict(record.search_state.distributions)
    for name in [name for name in params if name not in texts]:
        if name not in record.params:
            new[name] = repr(params[name])  # what can't be stored can still be shown
        with suppress(TypeError):
            text = distribution_to_json(spaces[name])
            if json_to_distribution(text) == spaces[name]:
                # A grid hands out its own value, where the choice is what JSON can hold.
                choices = getattr(spaces[name], "choices", ())
                value = next((each for each in choices if each == params[name]), params[name])
                new[name] = plain_json(value)
                texts[name] = _annotated(text, choices)
    if new:
        record.params = {**record.params, **new}
        record.search = replace(record.search_state, distributions=texts)
    return bool(new)


def drop_unsuggested(record: Record) -> None:
    """Drop what a scheduler's fork inherited, and its objective has not suggested."""
    search = record.search_state
    if search.replaces is not None:
        unused = search.proposed.keys() - search.distributions.keys()
        record.params = {k: v for k, v in record.params.items() if k not in unused}
