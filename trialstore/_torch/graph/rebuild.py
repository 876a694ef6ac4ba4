"""Turn what `describe` made of a loop's values back into objects.

Nothing is imported, and no code of a class that a checkpoint names is run: an instance is laid out
by the compiled class beneath it, and its attributes are set directly.
"""

from __future__ import annotations

import array
import decimal
import functools
import io
import logging
import os
import random
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from trialstore._errors import LostStateError, warn
from trialstore._frames import sets
from trialstore._torch.base import attributes
from trialstore._torch.graph import kinds, tables
from trialstore._torch.graph.baseline import Address, Baseline
from trialstore._torch.graph.describe import find_by_name, is_known, methods_named
from trialstore._torch.objects import stateful

_NOT_YET: Any = object()


class Missing(Exception):
    """Something that a saved value needs is not there. The message names it."""


class LeftHandle:
    """Stands in for a file or the like inside an object that the loop made, and refuses any use."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise LostStateError(
            f"An object that the loop made holds a {self._kind}, which a resume can't open again. "
            "Make that object before the loop, or name it in the loop's ignore=[...]."
        )


class _CutGraph(torch.autograd.Function):
    """Gives a tensor that was part of a graph a gradient function that says so."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor, name: str) -> torch.Tensor:
        ctx.variable = name
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise LostStateError(
            f"{ctx.variable} was computed before the resume, and its graph can't be saved. Call "
            "backward() in the step that computes it, or detach it there."
        )


class Rebuilder:
    """Rebuilds the values of one checkpoint.

    Args:
        made: The entries of `Describer.made`.
        value_at: Gives the old object at an address, or raises `Missing`.
        device_for: Says where a tensor belongs that was saved from the named device.
    """

    def __init__(
        self,
        made: Sequence[dict[str, Any]],
        baseline: Baseline,
        value_at: Callable[[Address], Any],
        device_for: Callable[[str], torch.device],
        is_fork: bool,
    ) -> None:
        self._is_fork = is_fork
        self._settings: dict[int, float] = {}  # by a float's id, what the parent had in its place
        self._old_columns = baseline.text_columns()  # before any table is patched
        self._made = made
        self._baseline = baseline
        self._value_at = value_at
        self._device_for = device_for
        self._objects = [_NOT_YET] * len(made)
        self._unfilled: deque[int] = deque()
        self._name = ""

    def rebuild(self, described: Any, name: str) -> Any:
        """The value, with all that it holds. `name` is that of the variable that gets it."""
        return self._whole(self._value, described, name)

    def rebuild_items(self, described: Any, name: str) -> Any:
        return self._whole(self._items, described, name)

    def _whole(self, rebuild: Callable[[Any], Any], described: Any, name: str) -> Any:
        self._name = name
        value = rebuild(described)
        # A key's hash may depend on its attributes, so dicts and sets get their keys last.
        fills = []
        optimizers = []
        while self._unfilled:
            index = self._unfilled.popleft()
            fills.append(self._fill(self._objects[index], self._made[index]))
            if isinstance(self._objects[index], Optimizer) and self._is_fork:
                optimizers.append(self._objects[index])
        for fill in reversed(fills):
            fill()
        for optimizer in optimizers:
            self._fit_rate(optimizer)
        return value

    def _value(self, described: Any) -> Any:
        if type(described) is not tuple:
            return described
        tag, target = described
        if tag == "old":
            return self._value_at(target)
        if tag == "setting":
            return self._setting(*target)
        if tag in ("environment", "class attribute"):
            return self._text(target)
        if tag != "new":
            device = self._device_for(target) if target.startswith("cuda") else torch.device(target)
            return device if tag == "device" else str(device)
        if self._objects[target] is _NOT_YET:
            entry = self._made[target]
            self._objects[target] = _REBUILDERS[entry["is"]](self, entry)
            if entry["is"] in ("object", "objects") or "attributes" in entry:
                self._unfilled.append(target)
        return self._objects[target]

    def _setting(self, address: Address, then: float) -> float:
        """A fork gets its own value of the setting that a float came from."""
        now = then
        if self._is_fork:
            with suppress(Missing):
                now = self._value_at(address)
        now = now if type(now) in (int, float) else then
        self._settings[id(now)] = then
        return now

    def _text(self, source: Any) -> str:
        if isinstance(source, str):
            text = os.environ.get(source)
        else:
            text = vars(self._class({"class": source[:2]})).get(source[2])
        if not isinstance(text, str):
            raise Missing(f"{source if isinstance(source, str) else source[2]}, which is not set")
        return text

    def _fit_rate(self, optimizer: Optimizer) -> None:
        """In a fork, scale a rate that has decayed since the parent's loop made the optimizer."""
        now: Any = optimizer.defaults.get("lr")
        then = self._settings.get(id(now))
        if then is None:
            warn(
                f"In this fork, {self._name} has the settings that its parent's loop made it with. "
                "Make it before the loop, or give it a rate that is in a variable there."
            )
        for group in optimizer.param_groups:
            if then and id(group["lr"]) not in self._settings:
                group["lr"] *= now / then

    def _table(self, entry: dict[str, Any], live: Any = None) -> Any:
        try:
            return tables.rebuild(entry["table"], self._old_columns, live)
        except KeyError:
            raise Missing("a column of text that no table has before the loop") from None

    def fill_table(self, live: Any, saved: dict[str, Any]) -> None:
        """Make an old table the saved one. Raises `Missing`."""
        self._table({"table": saved}, live)

    def _file(self, entry: dict[str, Any]) -> Any:
        contents, position = entry["contents"] or (b"", 0)
        file = io.BytesIO(contents) if isinstance(contents, bytes) else io.StringIO(contents)
        file.seek(position)
        return file

    def _time(self, entry: dict[str, Any]) -> Any:
        name = "Timestamp" if entry["class"] == "Timestamp" else "Timedelta"
        return self._class({"class": ("pandas", name)})(entry["text"])

    def _items(self, described: Any) -> list[Any]:
        if isinstance(described, np.ndarray):
            return list(described.tolist())
        return list(map(self._value, described))

    @functools.cached_property
    def _known_classes(self) -> dict[str, type]:
        """The classes that the program can reach. A function's or a script's have no other name."""
        old = self._baseline.program.preexisting.objects.values()
        objects = [*old, *(node.obj for node in self._baseline.nodes.values())]
        found = [each if isinstance(each, type) else type(each) for each in objects]
        return {kind.__qualname__: kind for kind in found}

    def _class(self, entry: dict[str, Any]) -> Any:
        module, name = entry["class"]
        found = find_by_name(module, name)
        if found is None or module in ("__main__", "__mp_main__"):
            found = self._known_classes.get(name, found)
        if not isinstance(found, type) or hasattr(found, "__del__"):
            raise Missing(f"the class {module}.{name}, which is not imported before the loop")
        return found

    def _object(self, entry: dict[str, Any]) -> Any:
        """An object that is still empty, unless it is one that can't be filled later."""
        kind = self._class(entry)
        base: Any = kinds.native_base(kind)
        if issubclass(base, tuple | frozenset):
            return base.__new__(kind, self._items(entry["items"]))
        if base not in kinds.PLAIN_BASES:
            raise Missing(f"the class {kind.__name__}, which can't be built")
        obj = base.__new__(kind)
        if isinstance(obj, nn.Module):
            vars(obj).update(vars(nn.Module()))
        elif isinstance(obj, OrderedDict):
            OrderedDict.__init__(obj)
        elif isinstance(obj, deque):
            deque.__init__(obj, (), entry["maxlen"])
        return obj

    def _fill(self, obj: Any, entry: dict[str, Any]) -> Callable[[], None]:
        """Set an object's attributes, and return the function that gives it its items."""
        for name, value in entry.get("attributes", {}).items():
            if isinstance(obj, nn.Module):
                vars(obj)[name] = self._value(value)
            elif isinstance(obj, types.FunctionType):
                setattr(obj, name, self._value(value))
            else:
                attributes.put(obj, name, self._value(value))
        if entry.get("has_keys_as_attributes"):
            object.__setattr__(obj, "__dict__", obj)
        if isinstance(obj, defaultdict):
            obj.default_factory = self._value(entry["factory"])
        if "keys" in entry:
            pairs = zip(self._items(entry["keys"]), self._items(entry["values"]), strict=True)
            return functools.partial(put_entries, obj, list(pairs))
        items = self._items(entry.get("items", ()))
        return functools.partial(put_items, obj, items, entry.get("layout"))

    def _objects_array(self, entry: dict[str, Any]) -> Any:
        return np.empty(entry["shape"], object)

    def _tensor(self, entry: dict[str, Any]) -> Any:
        gradient = entry.get("gradient")
        if "base" in entry:
            base = self._value(entry["base"])
            shape, stride, offset = entry["view"]
            follows_base = gradient == "graph" and base.requires_grad
            source = base if follows_base else base.detach()
            try:
                tensor = source.as_strided(shape, stride, base.storage_offset() + offset)
            except RuntimeError:
                raise Missing("a part of a tensor that is smaller now") from None
            if follows_base:
                return tensor
        else:
            tensor = entry["value"].detach()
            if entry["device"] != "cpu":
                tensor = tensor.to(self._device_for(entry["device"]))
        if entry.get("is_parameter"):
            return nn.Parameter(tensor, requires_grad=gradient is not None)
        if gradient == "graph":
            anchor = torch.zeros((), requires_grad=True)
            with torch.enable_grad():
                return _CutGraph.apply(tensor, anchor, self._name)  # type: ignore[no-untyped-call]
        return tensor.requires_grad_(gradient is not None)

    def _array(self, entry: dict[str, Any]) -> Any:
        if "tensor" in entry:
            return self._value(entry["tensor"]).detach().cpu().numpy()
        base = self._value(entry["base"])
        shape, strides, offset = entry["view"]
        try:
            return np.ndarray(shape, base.dtype, base, offset, strides)
        except (TypeError, ValueError):
            raise Missing("a part of an array that is smaller now") from None

    def _random(self, entry: dict[str, Any]) -> Any:
        kind = self._class(entry)
        state = entry["state"]
        generator: Any
        if issubclass(kind, torch.Generator):
            is_on_cpu = entry["device"] == "cpu"
            generator = torch.Generator("cpu" if is_on_cpu else self._device_for(entry["device"]))
        elif issubclass(kind, random.Random):
            generator = random.Random(0)
        else:
            bits = vars(np.random).get(state["bit_generator"])
            if not (isinstance(bits, type) and issubclass(bits, np.random.BitGenerator)):
                raise Missing(f"the bit generator {state['bit_generator']}")
            seeds = np.random.SeedSequence(**entry.get("seeds", {"entropy": 0}))
            is_legacy = issubclass(kind, np.random.RandomState)
            generator = (np.random.RandomState if is_legacy else np.random.Generator)(bits(seeds))
        stateful.set_random_state(generator, state)
        return generator

    def _handle(self, entry: dict[str, Any]) -> Any:
        if entry["stream"] is None:
            return LeftHandle(entry["class"][1])
        return sys.stdout if entry["stream"] == "stdout" else sys.stderr

    def _method(self, entry: dict[str, Any]) -> Any:
        owner = self._value(entry["self"])
        if "function" in entry:
            return types.MethodType(self._value(entry["function"]), owner)
        found = methods_named(owner, entry["name"])[entry.get("skipped", 0) :]
        if not found:
            raise Missing(f"the method {entry['name']} of {type(owner).__name__}")
        return types.MethodType(found[0], owner)

    def _partial(self, entry: dict[str, Any]) -> Any:
        function, arguments, keywords = self._items(entry["parts"])
        made = functools.partial(function)
        made.__setstate__((function, arguments, keywords, None))  # type: ignore[attr-defined]
        return made

    def _function(self, entry: dict[str, Any]) -> Any:
        found = self._baseline.inner_functions.get(entry["code"])
        if found is None:
            raise Missing(f"the function {entry['name']}, whose code has changed")
        code, namespace = found
        cells = tuple(self._items(entry["cells"]))
        return types.FunctionType(code, namespace, entry["name"], closure=cells)

    def _named(self, entry: dict[str, Any]) -> Any:
        name = entry["name"]
        found = find_by_name(entry["module"], name)
        if found is None or not is_known(self._baseline, entry["module"], name):
            raise Missing(f"the function {name}, which the program does not name")
        return found

    def _member(self, entry: dict[str, Any]) -> Any:
        members = getattr(self._class(entry), "__members__", {})
        if entry["name"] not in members:
            raise Missing(f"{entry['class'][1]}.{entry['name']}")
        return members[entry["name"]]

    def _weakref(self, entry: dict[str, Any]) -> Any:
        target = self._value(entry["target"])
        return weakref.ref(set() if target is None else target)  # the set dies at once


_REBUILDERS: dict[str, Callable[[Rebuilder, dict[str, Any]], Any]] = {
    "object": Rebuilder._object,
    "objects": Rebuilder._objects_array,
    "tensor": Rebuilder._tensor,
    "array": Rebuilder._array,
    "random": Rebuilder._random,
    "handle": Rebuilder._handle,
    "method": Rebuilder._method,
    "partial": Rebuilder._partial,
    "function": Rebuilder._function,
    "cell": lambda self, entry: types.CellType(),
    "view": lambda self, entry: types.MappingProxyType(self._value(entry["of"])),
    "named": Rebuilder._named,
    "member": Rebuilder._member,
    "weakref": Rebuilder._weakref,
    "value": lambda self, entry: entry["value"],
    "table": Rebuilder._table,
    "file": Rebuilder._file,
    "time": Rebuilder._time,
    "logger": lambda self, entry: logging.getLogger(entry["name"]),
    "buffer": lambda self, entry: array.array(entry["code"], entry["bytes"]),
    "decimal": lambda self, entry: decimal.Decimal(entry["text"]),
    "slice": lambda self, entry: slice(*self._items(entry["parts"])),
    "pattern": lambda self, entry: re.compile(*self._items(entry["parts"])),
}


def put_entries(mapping: dict[Any, Any], pairs: Sequence[tuple[Any, Any]]) -> None:
    """Set a dict's entries, past any method of a subclass."""
    for key, value in pairs:
        attributes.dict_base(mapping).__setitem__(mapping, key, value)


def put_items(container: Any, items: Sequence[Any], layout: Sequence[Any] | None) -> None:
    """Replace the items of a list, a deque, a set or an array of objects. Others have none."""
    if isinstance(container, np.ndarray):
        for index, item in zip(np.ndindex(container.shape), items, strict=False):
            container[index] = item
    elif isinstance(container, set) and layout and len(sets.SetLayout(*layout).slots) == len(items):
        sets.fill(container, items, layout)
    elif isinstance(container, list | deque | set):
        base: Any = kinds.native_base(type(container))
        base.clear(container)
        getattr(base, "update" if base is set else "extend")(container, items)
