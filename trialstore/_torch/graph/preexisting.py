"""Note which objects are older than a run. Trials share those, so they are never rolled back.

They are found from the objective, or from the function with the ``with`` block: its variables, its
closure, and the globals that it and the functions that it calls name.
"""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialstore._frames import bytecode, variables
from trialstore._frames.resets import RESETTING, Resets
from trialstore._torch.graph import kinds
from trialstore._torch.graph.kinds import Kind

_LONGEST = 1000  # a longer container is data, and is not looked into
_MOST_OBJECTS = 20_000  # beyond these, only layers are looked into
# Every objective names them, and their globals are none of the user's.
_UNFOLLOWED = sys.stdlib_module_names | {"torch", "numpy", "optuna", "trialstore"}
_CACHED_FUNCTION = type(functools.cache(len))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


class Preexisting:
    """The objects that the user's code could reach as a run began, and the names in that code.

    Attributes:
        objects: Those objects, by id.
        looked_into: The ids of those whose contents are in `objects` too.
        positions: By id, where each object that is an item of a list or the like is in that.
        classes: Those that are the program's own classes.
        functions: The code of those that are functions. Their closures are shared.
        globals: For each global that the code names, the namespace that it is in.
        names: Every global and attribute that the code names.
    """

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.looked_into: set[int] = set()
        self.positions: dict[int, int] = {}
        self.classes: list[type] = []
        self.functions: set[types.CodeType] = set()
        self.globals: dict[str, dict[str, Any]] = {}
        self.names: set[str] = set()
        self._packages = {"__main__", "__mp_main__"}
        self._containers: list[tuple[Any, ...]] = []  # so that no id is used again
        self._queue: deque[Any] = deque()

    def add_objective(self, objective: Any) -> None:
        inner = getattr(objective, "func", objective)  # of a partial
        self._packages.add(_package(getattr(inner, "__module__", "")))
        self._add([objective])
        self._walk()

    def add_callers(self, frame: types.FrameType | None) -> None:
        """Add what the function with the ``with`` block has, and any context manager between."""
        for each in variables.stack(frame):
            if variables.is_ours(each):
                return
            self._packages.add(_package(variables.module_of(each)))
            code = bytecode.read(each.f_code)
            if variables.is_top_level(each):
                self._add(variables.read(each, code.names).values())
            else:
                self._add(variables.read(each).values())
            self._add_names(code, each.f_globals, calls=True)
            self._walk()
            if not variables.is_generator(each) and variables.module_of(each) != "contextlib":
                return

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) not in self.objects and not kinds.is_value(value):
                self.objects[id(value)] = value
                self._queue.append(value)

    def _walk(self) -> None:
        while self._queue:
            obj = self._queue.popleft()
            kind = kinds.kind_of(obj)
            if isinstance(obj, type):
                self._add_class(obj)
            elif isinstance(obj, _CACHED_FUNCTION):
                self._add(gc.get_referents(obj))
            elif kind not in (Kind.FIXED, Kind.HANDLE):
                self._look_into(obj, kind)

    def _look_into(self, obj: Any, kind: Kind) -> None:
        if type(obj) in (dict, *kinds.SEQUENCES):
            self._note_positions(obj.values() if type(obj) is dict else obj)
        if isinstance(obj, (dict, *kinds.SEQUENCES)) and len(obj) > _LONGEST:
            return
        if len(self.objects) > _MOST_OBJECTS and kind is not Kind.LAYER:
            return
        if isinstance(obj, types.FunctionType):
            self.functions.add(obj.__code__)
            package = _package(obj.__globals__.get("__name__"))
            if package not in _UNFOLLOWED or package in self._packages:
                code = bytecode.read(obj.__code__)
                self._add_names(code, obj.__globals__, calls=package in self._packages)
        elif isinstance(obj, types.MethodType):
            self._add([obj.__func__])
        elif kind in (Kind.OBJECT, Kind.LAYER) and type(obj).__module__ != "builtins":
            self._add([type(obj)])
        self.looked_into.add(id(obj))
        held = kinds.contents(obj, kind)
        self._add(held.attributes.values())
        self._add(held.entries.values() if held.entries else held.items or ())

    def _note_positions(self, items: Collection[Any]) -> None:
        if len(items) <= _LONGEST or not kinds.is_value(next(iter(items))):
            self.positions.update(zip(map(id, items), itertools.count()))
            self._containers.append(tuple(items))

    def has(self, obj: Any) -> bool:
        return id(obj) in self.objects or id(obj) in self.positions

    def _add_class(self, kind: type) -> None:
        """Only the program's own classes are followed. A library's would lead through all of it."""
        if _package(kind.__module__) not in self._packages:
            return
        self.classes.append(kind)
        for name, value in vars(kind).items():
            if callable(value) or not name.startswith("__"):
                self._add([getattr(value, "__func__", value)])
        self._add(kind.__bases__)

    def _add_names(self, code: bytecode.Code, namespace: dict[str, Any], calls: bool) -> None:
        """Add the globals that `code` names. Without `calls`, not the functions among them."""
        if calls:
            self.names.update(code.names)
        # At the top level, a variable is a global.
        for name in code.globals | (code.loaded & code.names & namespace.keys()):
            value = namespace.get(name)
            if isinstance(value, types.ModuleType):
                if calls and _package(value.__name__) not in _UNFOLLOWED - self._packages:
                    for attribute in code.names.intersection(vars(value)):
                        self._add_global(vars(value), attribute)
            elif calls or not isinstance(value, types.FunctionType | type):
                self._add_global(namespace, name)

    def _add_global(self, namespace: dict[str, Any], name: str) -> None:
        self.globals.setdefault(name, namespace)
        self._add([namespace.get(name)])


@dataclass
class Program:
    """What is known of the code around a loop.

    Attributes:
        preexisting: The objects that are older than the run.
        functions: The functions that are running, from the one that loops outward.
        ignore: The names that the user gave to be ignored.
        untouched: Objects that are restored in another way, such as the loop's own iterator.
        is_later_loop: Whether another loop of the run came before.
    """

    preexisting: Preexisting = field(default_factory=Preexisting)
    functions: Sequence[variables.Variables] = ()
    ignore: Sequence[str] = ()
    untouched: Sequence[Any] = ()
    is_later_loop: bool = False

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Every global and attribute that the program's own code names."""
        own = (function.code.names for function in self.functions)
        return frozenset(self.preexisting.names).union(*own)

    @functools.cached_property
    def names_after_the_loop(self) -> set[str]:
        """The names in the code that follows the loop, and in the functions that this calls."""
        codes = [bytecode.read(code) for code in self.preexisting.functions]
        codes += [inner for function in self.functions for inner in function.code.inner()]
        names = {name for each in self.functions for name in each.code.names_after(each.index)}
        while called := [code for code in codes if code.name in names and not code.names <= names]:
            names = names.union(*(code.names for code in called))
        return names

    @functools.cached_property
    def names_in_the_loop(self) -> set[str]:
        """The variables that the loop's own body names."""
        looping = self.functions[:1]
        return {name for each in looping for name in each.code.names_in_loop(each.index)}

    @functools.cached_property
    def uninitialized(self) -> frozenset[str]:
        """The variables and attributes that get the result of a call such as ``np.empty``."""
        return frozenset().union(*(function.code.uninitialized for function in self.functions))

    @functools.cached_property
    def builds_by_step(self) -> bool:
        """Whether the code before the loop reads ``run.step``."""
        for function in self.functions:
            values = function.read_all()
            for index, (variable, *keys), _ in function.code.mentions:
                is_ours = _package(type(values.get(variable)).__module__) == "trialstore"
                if is_ours and keys == ["step"] and index < function.index:
                    return True
        return False

    def changing_variables(self, code: types.CodeType) -> set[str]:
        """The variables that the running functions around an inner one may yet assign."""
        inner = bytecode.read(code)
        around = [each for each in self.functions if inner in each.code.all_inner]
        return {
            name
            for function in around
            for name in function.code.assigned_after(function.index) & function.known
        }

    @functools.cached_property
    def resets(self) -> Resets:
        return Resets(self.functions, self.preexisting.has)

    def own_attributes(self) -> list[tuple[Any, str]]:
        """The attributes of classes and modules that are the trial's own, each with its holder.

        Those are the ones that the code starts afresh, and all of a class that the call defines.
        """
        found = [
            (holder, name)
            for holder, name in self.resets.in_namespaces
            if _package(holder.__module__ if isinstance(holder, type) else holder.__name__)
            not in _UNFOLLOWED
            and name in self.names
        ]
        for function in self.functions:
            defined = {inner.name for inner in function.code.inner()}
            for variable, value in function.read_all().items():
                is_class = variable in defined and issubclass(type(value), type)
                if is_class and not self.preexisting.has(value):
                    found += [(value, name) for name in self.names]
        return [(holder, name) for holder, name in found if not name.startswith("__")]

    def shares(self, obj: Any) -> bool:
        """Whether it is older than the run, and the code does not reset all of it."""
        if not self.preexisting.has(obj):
            return False
        is_resettable = kinds.kind_of(obj) not in (
            Kind.FIXED,
            Kind.HANDLE,
            Kind.LAYER,
            Kind.CALLABLE,
        )
        may_be_reset = is_resettable and not RESETTING.isdisjoint(self.names)
        return not (may_be_reset and id(obj) in self.resets.objects)
