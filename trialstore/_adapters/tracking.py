"""Show a run the parts of a trainer that training changes. The run saves their attributes."""

from __future__ import annotations

import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

_LIBRARIES = ("lightning", "lightning_fabric", "pytorch_lightning", "transformers")


def package_of(defined: Any) -> str:
    """The top-level package that a class or a function is from."""
    return str(getattr(defined, "__module__", None)).partition(".")[0]


def is_librarys(defined: Any) -> bool:
    """Whether a class or a function is the trainer's own, as opposed to an extension's."""
    return package_of(defined) in _LIBRARIES


def overrides(obj: Any, *hooks: str) -> bool:
    """Whether any of these hooks of a callback or a module is an extension's."""
    return not all(is_librarys(getattr(obj, hook)) for hook in hooks)


def by_name(objects: Iterable[Any], name_of: Callable[[Any], str]) -> dict[str, Any]:
    """The objects under their names. Those of one name are told apart by their order."""
    found = {}
    seen = Counter[str]()
    for obj in objects:
        name = name_of(obj)
        seen[name] += 1
        found[name if seen[name] == 1 else f"{name} {seen[name]}"] = obj
    return found


class Group:
    """Several objects that are tracked as one, so that a member may come or go between runs.

    Args:
        get: Gives a member's state, if it has one.
        put: Takes a member and such a state.
        trainers_parts: What the trainer has and a member may come to refer to. It is not saved,
            but from here a restore finds it again.
    """

    def __init__(
        self,
        members: Mapping[str, Any],
        get: Callable[[Any], Any] = lambda member: None,
        put: Callable[[Any, Any], None] = lambda member, state: None,
        trainers_parts: Mapping[str, Any] | None = None,
    ) -> None:
        self.members = dict(members)
        self._trainers_parts = dict(trainers_parts or {})
        self._get = get
        self._put = put

    @property
    def machinery(self) -> list[Any]:
        """What a run is to ignore in it. Its functions may lead to the whole adapter."""
        return [self._get, self._put, *self._trainers_parts.values()]

    def state_dict(self) -> dict[str, Any]:
        states = {name: self._get(member) for name, member in self.members.items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, member in self.members.items():
            if name in states:
                self._put(member, states[name])


@cache
def _names_used_by(module: str) -> frozenset[str]:
    return frozenset(re.findall(r"\bself\.(\w+)", inspect.getsource(sys.modules[module])))


class SubclassPart:
    """The attributes that a subclass adds to a trainer, or to one of the trainer's callbacks.

    The library's own attributes are its loop's machinery, or paths and times, which no run should
    save. So the others are copied to `stand_in`, and that is tracked.
    """

    def __init__(self, obj: Any) -> None:
        self._obj = obj
        self._left_out = {name for name, _ in inspect.getmembers(type(obj), inspect.isfunction)}
        for kind in filter(is_librarys, type(obj).__mro__):
            self._left_out |= _names_used_by(kind.__module__)
        self.stand_in = Group({})
        self._left_out |= vars(self.stand_in).keys()
        self.copy_from_object()

    def _own(self, obj: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(obj).items() if name not in self._left_out}

    def copy_from_object(self) -> None:
        vars(self.stand_in).update(self._own(self._obj))

    def copy_to_object(self) -> None:
        vars(self._obj).update(self._own(self.stand_in))
