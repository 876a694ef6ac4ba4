"""Find what an objective starts afresh in objects that are older than its call.

``self.best = inf`` and ``history.clear()`` make those the trial's own, although ``self`` and
``history`` outlive the trial. ``self.calls += 1`` does not. The code is read in the order in which
it runs, into the methods and functions that it calls, and the first mention of each name decides.
What is assigned along with a record of all trials, under ``if loss < self.best:``, is part of that
record.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from trialstore._frames import bytecode
from trialstore._frames.variables import Variables

# Each puts all of an object in a known state.
RESETTING = frozenset(
    {"clear", "fill", "fill_", "zero_", "seed", "manual_seed", "setattr", "update"}
)
_DEEPEST = 4
_UNKNOWN: Any = object()


class Resets:
    """What the running functions, from the looping one outward, start afresh.

    Args:
        is_shared: Says whether an object is older than the call. Only such code is followed.

    Attributes:
        objects: The ids of the objects that are reset as a whole.
        in_namespaces: Each class or module with an attribute that is started afresh, and its name.
    """

    def __init__(self, functions: Sequence[Variables], is_shared: Callable[[Any], bool]) -> None:
        self.objects: set[int] = set()
        self.in_namespaces: list[tuple[Any, str]] = []
        self._is_shared = is_shared
        self._is_first_a_store: dict[tuple[int | None, str], bool] = {}
        self._positions = {each.code: each.index for each in functions}
        self._followed: set[tuple[bytecode.Code, int]] = set()
        for function in reversed(functions):
            self._read(function.code, function.read_all(), function.globals, _DEEPEST, True)

    def has(self, holder: Any, name: str) -> bool:
        """Whether that attribute or key is started afresh. A global's `holder` is None."""
        return self._is_first_a_store.get((None if holder is None else id(holder), name), False)

    def _read(
        self,
        code: bytecode.Code,
        variables: Mapping[str, Any],
        namespace: Mapping[str, Any],
        depth: int,
        is_set_up: bool,
    ) -> None:
        previous = None
        position = self._positions.get(code, len(code.instructions))
        in_records: set[int] = set()  # the instructions that update a record of all trials
        for index, (first, *keys), is_store in code.mentions:
            is_before_loop = is_set_up and index < position
            path = [None, variables.get(first, namespace.get(first, _UNKNOWN))]
            for key in keys:
                path.append(_look_up(path[-1], key))
            holder, value = path[-2:]
            name = keys[-1] if keys else first
            if holder is not _UNKNOWN and (keys or first in code.outer_variables):
                self._note_mention(holder, name, is_store and index not in in_records)
                branch = code.guarded_updates.get(index, frozenset())
                if position not in branch and not self.has(holder, name):
                    in_records |= branch
            if index in in_records:
                continue
            if is_before_loop and _gets_new_attributes(code, index, previous):
                self.objects.add(id(value))
                if _is_namespace(value):
                    self.in_namespaces += [(value, each) for each in vars(value)]
            previous = None if keys else first
            # In the loop, `update` adds to what other trials have left.
            is_adding = name == "update" and not (is_before_loop and isinstance(holder, dict))
            if keys and name in RESETTING and not is_adding:
                self.objects.add(id(holder))
                if _is_namespace(path[-3]):
                    self.in_namespaces.append((path[-3], keys[-2]))
            if depth and name != "__init__":
                self._follow(*_called(value, holder), depth - 1, is_before_loop)

    def _note_mention(self, holder: Any, name: str, is_store: bool) -> None:
        target = (None if holder is None else id(holder), name)
        if target not in self._is_first_a_store:
            self._is_first_a_store[target] = is_store
            if is_store and _is_namespace(holder):
                self.in_namespaces.append((holder, name))

    def _follow(self, function: Any, owner: Any, depth: int, is_set_up: bool) -> None:
        is_method = owner is not None and not inspect.ismodule(owner)
        if type(function) is not FunctionType:
            return
        if not self._is_shared(owner if is_method else function):
            return
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType):
            return
        code = bytecode.read(function.__code__)
        if (code, id(owner)) in self._followed or code in self._positions:
            return
        self._followed.add((code, id(owner)))
        variables = dict.fromkeys(function.__code__.co_varnames, _UNKNOWN)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is empty
                variables[name] = cell.cell_contents
        if is_method and function.__code__.co_argcount:
            variables[function.__code__.co_varnames[0]] = owner
        self._read(code, variables, function.__globals__, depth, is_set_up)


def _is_namespace(obj: Any) -> bool:
    return issubclass(type(obj), type | ModuleType)


def _called(value: Any, holder: Any) -> tuple[Any, Any]:
    """The function that a call of `value` would run, and its first argument if that is known."""
    if issubclass(type(value), type):
        return _look_up(value, "__init__"), None
    if type(value) is staticmethod:
        return value.__func__, None
    if type(value) is classmethod:
        return value.__func__, holder if _is_namespace(holder) else type(holder)
    return value, holder


def _gets_new_attributes(code: bytecode.Code, index: int, previous: str | None) -> bool:
    """Whether the mention is the x of ``setattr(x)``, ``vars(x).update`` or ``x.__dict__.update``.

    `previous` is the name that was mentioned before it.
    """
    following = code.instructions[index + 1 : index + 4]
    names = [each.argval for each in following if each.opname.endswith(("_ATTR", "_METHOD"))]
    if previous == "vars":
        return names[:1] == ["update"]
    return previous == "setattr" or names[:2] == ["__dict__", "update"]


def _look_up(holder: Any, key: str) -> Any:
    """An entry or an attribute, without running any code of the holder's."""
    if isinstance(holder, dict) and dict.__contains__(holder, key):
        return dict.__getitem__(holder, key)
    is_torchs = inspect.ismodule(holder) and holder.__name__.partition(".")[0] in ("torch", "numpy")
    if holder is _UNKNOWN or is_torchs:
        return _UNKNOWN
    return inspect.getattr_static(holder, key, _UNKNOWN)
