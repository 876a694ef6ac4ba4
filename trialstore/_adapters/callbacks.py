"""A trainer's callbacks as one tracked object, so that one may come or go between runs."""

from __future__ import annotations

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_CONTAINERS = (list, dict, set, deque)


def by_name(objects: Iterable[Any], name: Callable[[Any], str]) -> dict[str, Any]:
    """Those of one name are told apart by their order."""
    found = {}
    seen = Counter[str]()
    for obj in objects:
        seen[key := name(obj)] += 1
        found[key if seen[key] == 1 else f"{key} {seen[key]}"] = obj
    return found


class Group:
    """Objects without states of their own. A run saves the attributes that training changes."""

    def __init__(self, members: Mapping[str, Any]) -> None:
        self.members = dict(members)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        pass


class Callbacks(Group):
    """`get` gives a callback's state, or nothing; `put` takes the callback and such a state."""

    def __init__(
        self,
        members: Mapping[str, Any],
        get: Callable[[Any], Any],
        put: Callable[[Any, Any], None],
    ) -> None:
        super().__init__(members)
        self._get = get
        self._put = put

    def state_dict(self) -> dict[str, Any]:
        return {key: state for key, each in self.members.items() if (state := self._get(each))}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for key, each in self.members.items():
            if key in states:
                self._put(each, states[key])

    def _containers(self) -> dict[str, Any]:
        return {
            f"{key}.{name}": value
            for key, each in self.members.items()
            if not self._get(each)
            for name, value in vars(each).items()
            if type(value) in _CONTAINERS
        }

    def sizes(self) -> dict[str, int]:
        return {name: len(container) for name, container in self._containers().items()}

    @contextmanager
    def sparing_shared(self, first_sizes: Mapping[str, int]) -> Iterator[None]:
        """Keep a restore from rolling back a list that outlives the run, as one of all results.

        Such a container is known by being larger now than at the trial's first start.
        """
        shared = [
            (container, copy.copy(container))
            for name, container in self._containers().items()
            if len(container) > first_sizes.get(name, len(container))
        ]
        yield
        for container, content in shared:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(content)
