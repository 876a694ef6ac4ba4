"""Turn the values that a loop has stored into plain data.

A number or a text stands for itself. A tuple is a reference: ``("old", address)`` is an object that
was there as the loop began, and ``("new", index)`` is an entry in the list of the objects that the
loop made. So an object that two variables share is described once. `rebuild` is the inverse.
"""

from __future__ import annotations

import array
import decimal
import enum
import functools
import io
import logging
import os
import pickle
import re
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from trialstore._format import encode
from trialstore._format.tree import FACTORIES
from trialstore._frames import sets
from trialstore._torch.base import attributes, sharding
from trialstore._torch.graph import checksums, kinds, tables
from trialstore._torch.graph.baseline import SHORTEST_SECRET, Address, Baseline, Node, code_key
from trialstore._torch.graph.kinds import Kind
from trialstore._torch.objects import stateful

DEVICE_NAME = re.compile(r"cuda(:\d+)?")
NO_POSITION = (
    "whose position can't be saved. Give it to trialstore.loop itself, or draw from a "
    "StatefulDataLoader in a generator function"
)
_SECRETS_NAME = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL|UR[LI]|DSN", re.IGNORECASE)
_MANY_FLOATS = 256  # so many are stored as an array, which is quicker than JSON
# Their functions only compute, and torch's layers and schedulers keep them as attributes.
_HARMLESS_MODULES = (
    "torch.nn.functional",
    "torch._C._nn",
    "torch.optim.lr_scheduler",
    "torch.optim.swa_utils",
)
_EMPTY_LAYER = vars(nn.Module())


class Unsaveable(Exception):
    """A value can't be described. The message says what it is, and never shows its contents."""


def class_name(kind: type) -> tuple[str, str]:
    return str(kind.__module__), kind.__qualname__


def find_by_name(module: str, name: str) -> Any:
    """A class or function of a module that is already imported, or None. It runs no code."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    return getattr(found, "__func__", found)  # of a static method


def methods_named(owner: Any, name: str) -> list[Any]:
    """The functions that an object's classes have under that name, in Python's order of lookup."""
    kind = owner if isinstance(owner, type) else type(owner)
    found = [vars(base).get(name) for base in kind.__mro__]
    functions = [getattr(each, "__func__", each) for each in found]  # of a class method
    return [each for each in functions if isinstance(each, types.FunctionType)]


def is_known(baseline: Baseline, module: str, name: str) -> bool:
    """Whether a checkpoint may name that function or class, which the program will then call."""
    if module in ("builtins", "collections") and name in FACTORIES:
        return True
    found = find_by_name(module, name)
    is_harmless = module in _HARMLESS_MODULES and getattr(found, "__module__", None) == module
    return is_harmless or baseline.names(name.rpartition(".")[2])


class Describer:
    """Describes the values of one checkpoint.

    Args:
        address_of: Gives a node's address.
        reach: Is told of each old object that a value refers to.

    Attributes:
        made: The entries for the objects that the loop made.
        objects: Those objects, in the same order.
    """

    def __init__(
        self,
        baseline: Baseline,
        address_of: Callable[[Node], Address],
        reach: Callable[[Node], None],
        allow_pickle: bool,
    ) -> None:
        self.made: list[dict[str, Any]] = []
        self.objects: list[Any] = []
        self._baseline = baseline
        self._address_of = address_of
        self._reach = reach
        self._allow_pickle = allow_pickle
        self._indices: dict[int, int] = {}
        self._storages: dict[int, torch.Tensor] | None = None

    def describe(self, value: Any) -> Any:
        """Describe a value and all that it holds. If that raises `Unsaveable`, nothing is kept."""
        return self._whole(self._refer, value)

    def describe_items(self, items: Iterable[Any]) -> Any:
        """As `describe`, for each item."""
        return self._whole(self._items, items)

    def reference_to(self, obj: Any) -> tuple[str, int] | None:
        """The reference to an object that has been described as new."""
        index = self._indices.get(id(obj))
        return None if index is None else ("new", index)

    def _whole(self, describe: Callable[[Any], Any], value: Any) -> Any:
        first = len(self.made)
        try:
            described = describe(value)
            # Not by recursion, since a tree of the user's may be deep.
            while len(self.made) < len(self.objects):
                self.made.append(self._entry(self.objects[len(self.made)]))
        except Unsaveable:
            for obj in self.objects[first:]:
                del self._indices[id(obj)]
            del self.objects[first:], self.made[first:]
            self._storages = None
            raise
        return described

    def _refer(self, value: Any) -> Any:
        if type(value) in kinds.NUMBERS:
            return value
        kind = kinds.kind_of(value)
        if kind is Kind.TEXT:
            return self._text(value)
        if isinstance(value, torch.device):
            return "device", str(value)
        if kind is Kind.CONSTANT:
            return value
        node = self._baseline.nodes.get(id(value))
        if node is not None and not _is_in_set(node):
            self._reach(node)
            return "old", self._address_of(node)
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.objects)
            self.objects.append(value)
        return "new", self._indices[id(value)]

    def _text(self, text: Any) -> Any:
        if type(text) is str and DEVICE_NAME.fullmatch(text):
            return "device name", text
        is_short = isinstance(text, str | bytes) and len(text) <= 1  # Python shares those
        found = None if is_short else self._baseline.find_text(text)
        if found is None:
            return text if is_short else self._secrets.get(text, text)
        holder, key = found
        return "old", (*self._address_of(holder), key)

    @functools.cached_property
    def _secrets(self) -> dict[Any, Any]:
        """References to the strings outside the baseline: in the environment, or in a class."""
        found: dict[Any, Any] = {
            value: ("environment", name)
            for name, value in os.environ.items()
            if _SECRETS_NAME.search(name) and len(value) >= SHORTEST_SECRET
        }
        for kind in self._baseline.program.preexisting.classes:
            for name, value in vars(kind).items():
                if type(value) is str and len(value) >= SHORTEST_SECRET and name[:2] != "__":
                    found[value] = "class attribute", (*class_name(kind), name)
        return found

    @functools.cached_property
    def old_columns(self) -> Container[Any]:
        return self._baseline.text_columns().keys()

    def _attribute(self, value: Any) -> Any:
        """A float that came from a setting says so, since a fork may have another there."""
        found = self._baseline.find_setting(value) if type(value) is float else None
        if found is None:
            return self._refer(value)
        holder, key = found
        return "setting", ((*self._address_of(holder), key), value)

    def _items(self, items: Iterable[Any]) -> Any:
        items = list(items)
        present = set(map(type, items))
        if present == {float} and len(items) >= _MANY_FLOATS:
            return np.array(items)
        return items if present <= kinds.NUMBERS else list(map(self._refer, items))

    def _entry(self, obj: Any) -> dict[str, Any]:
        try:
            return _DESCRIBERS[kinds.kind_of(obj)](self, obj)
        except Unsaveable:
            if not (self._allow_pickle and _survives_pickling(obj)):
                raise
            return {"is": "value", "value": obj}

    def _object(self, obj: Any) -> dict[str, Any]:
        kind = type(obj)
        base = kinds.native_base(kind)
        if hasattr(kind, "__del__") or not (base in kinds.PLAIN_BASES or issubclass(base, tuple)):
            raise Unsaveable(f"a new {kind.__name__}, which holds something outside Python")
        entry: dict[str, Any] = {"is": "object", "class": class_name(kind)}
        held = kinds.contents(obj, Kind.OBJECT)
        if held.entries is not None:
            entry["keys"] = self._items(held.entries)
            entry["values"] = list(map(self._attribute, held.entries.values()))
        elif held.items is not None:
            entry["items"] = self._items(held.items)
            if layout := sets.layout_of(obj, held.items):
                entry["layout"] = layout
        if isinstance(obj, deque):
            entry["maxlen"] = obj.maxlen
        elif isinstance(obj, defaultdict):
            entry["factory"] = self._refer(obj.default_factory)
        own = attributes.of(obj)
        if own is obj:
            entry["has_keys_as_attributes"] = True
        elif own:
            entry["attributes"] = {
                name: self._attribute(value)
                for name, value in own.items()
                if not _comes_by_itself(obj, name, value)
            }
        return entry

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        if nn.parameter.is_lazy(tensor):
            return {"is": "value", "value": tensor}
        is_usual = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta
        if not (is_usual or sharding.is_dtensor(tensor)):
            raise Unsaveable(f"a new {type(tensor).__name__}, whose values can't be stored")
        entry: dict[str, Any] = {"is": "tensor"}
        own = dict(kinds.contents(tensor, Kind.TENSOR).attributes)
        own.pop(kinds.REQUIRES_GRAD, None)
        if own.pop(kinds.HOOKS, 0) and tensor.is_leaf:
            raise Unsaveable("a new tensor with a hook, and hooks are never stored")
        if own and isinstance(tensor, nn.Parameter):
            entry["attributes"] = {name: self._attribute(value) for name, value in own.items()}
        if isinstance(tensor, nn.Parameter):
            entry["is_parameter"] = True
        if tensor.requires_grad:
            entry["gradient"] = "leaf" if tensor.is_leaf else "graph"
        base = self._base_of(tensor)
        if base is None:
            return {**entry, "value": tensor.detach(), "device": str(tensor.device)}
        # A copy would stop following the tensor whose memory it shares.
        offset = tensor.storage_offset() - base.storage_offset()
        view = list(tensor.shape), list(tensor.stride()), offset
        return {**entry, "base": self._refer(base), "view": view}

    def _base_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A known tensor that fills the memory of which this one is a view."""
        if self._storages is None:
            nodes = self._baseline.nodes.values()
            old = [node.obj for node in nodes if node.kind is Kind.TENSOR]
            self._storages = {_storage(each): each for each in reversed(old) if _is_whole(each)}
        if not checksums.is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        base = self._storages.get(_storage(tensor))
        if base is None and _is_whole(tensor):
            self._storages[_storage(tensor)] = tensor
        return base if base is not None and base.dtype == tensor.dtype else None

    def _array(self, array: Any) -> dict[str, Any]:
        if type(array) is np.memmap:
            return {"is": "value", "value": np.array(array)}
        if type(array) is not np.ndarray:
            raise Unsaveable(f"a new {type(array).__name__}, which is more than an array")
        if array.dtype == object:
            return {"is": "objects", "shape": array.shape, "items": self._items(array.flat)}
        base: Any = array.base
        if isinstance(base, torch.Tensor):
            return {"is": "array", "tensor": self._refer(base)}
        is_known = id(base) in self._baseline.nodes or id(base) in self._indices
        is_known |= isinstance(getattr(base, "base", None), torch.Tensor)
        is_alike = type(base) is np.ndarray and base.dtype == array.dtype
        if is_known and is_alike and base.flags.c_contiguous and array.size:
            view = array.shape, array.strides, array.ctypes.data - base.ctypes.data
            return {"is": "array", "base": self._refer(base), "view": view}
        if not encode.is_plain(array):
            raise Unsaveable(f"a new array of the dtype {array.dtype}, which can't be stored")
        return {"is": "value", "value": array}

    def _table(self, table: Any) -> dict[str, Any]:
        saved = tables.describe(table, self.old_columns)
        if saved is None:
            raise Unsaveable(f"a new {type(table).__name__} with values that are not plain data")
        return {"is": "table", "table": saved}

    def _random(self, generator: Any) -> dict[str, Any]:
        state = stateful.state_of(generator)
        device = str(getattr(generator, "device", "cpu"))
        name = class_name(type(generator))
        entry = {"is": "random", "class": name, "state": state, "device": device}
        seeds = kinds.contents(generator, Kind.RANDOM).attributes.get("seed_seq")
        return {**entry, "seeds": seeds.state} if type(seeds) is np.random.SeedSequence else entry

    def _handle(self, handle: Any) -> dict[str, Any]:
        if isinstance(handle, logging.Logger):
            return {"is": "logger", "name": handle.name}
        stream = kinds.standard_stream(handle)
        return {"is": "handle", "stream": stream, "class": class_name(type(handle))}

    def _callable(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, types.MethodType):
            return self._method(obj)
        if type(obj) is functools.partial:
            parts = self._items([obj.func, obj.args, obj.keywords])
            return {"is": "partial", "parts": parts}
        if isinstance(obj, types.CellType):
            return {"is": "cell", "attributes": self._held_by(obj)}
        if isinstance(obj, types.MappingProxyType):
            return {"is": "view", "of": self._held_by(obj)[kinds.INSIDE]}
        if isinstance(obj, types.FunctionType):
            key = code_key(obj.__code__, obj.__globals__)
            if key in self._baseline.inner_functions:
                return self._inner_function(obj, key)
        return self._named(obj)

    def _method(self, method: types.MethodType) -> dict[str, Any]:
        entry = {"is": "method", "self": self._refer(method.__self__)}
        name = getattr(method, "__name__", "")
        found = methods_named(method.__self__, name)
        if method.__func__ not in found:
            return {**entry, "function": self._refer(method.__func__)}
        return {**entry, "name": name, "skipped": found.index(method.__func__)}

    def _held_by(self, obj: Any) -> dict[str, Any]:
        held = kinds.contents(obj, Kind.CALLABLE).attributes
        return {name: self._attribute(value) for name, value in held.items()}

    def _inner_function(self, function: types.FunctionType, key: str) -> dict[str, Any]:
        """A lambda or an inner function, whose code a resume finds in the program by `key`."""
        changing = self._baseline.program.changing_variables(function.__code__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            # A new cell would not follow the running function's variable.
            if name in changing and id(cell) not in self._baseline.nodes:
                raise Unsaveable(
                    f"the function {function.__name__}, which uses the changing variable {name}. "
                    f"Give it a parameter {name}={name}, or define it before the loop"
                )
        settings = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        own = {**vars(function), **settings}
        return {
            "is": "function",
            "name": function.__name__,
            "code": key,
            "cells": self._items(function.__closure__ or ()),
            "attributes": {name: self._refer(value) for name, value in own.items()},
        }

    def _fixed(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, enum.Enum) and obj.name in type(obj).__members__:
            return {"is": "member", "class": class_name(type(obj)), "name": obj.name}
        if type(obj) is weakref.ref:
            return {"is": "weakref", "target": self._refer(obj())}
        if class_name(type(obj))[1] in ("Timestamp", "Timedelta"):  # pandas'
            return {"is": "time", "class": type(obj).__name__, "text": obj.isoformat()}
        if isinstance(obj, re.Pattern):
            return {"is": "pattern", "parts": self._items([obj.pattern, int(obj.flags)])}
        return self._named(obj)

    def _named(self, obj: Any) -> dict[str, Any]:
        """A function or class, which a resume takes only if the program's own code names it."""
        name = getattr(obj, "__name__", None)
        if not callable(obj) or not isinstance(name, str):
            raise Unsaveable(f"a new {type(obj).__name__}, which can't be stored")
        module = getattr(obj, "__module__", None) or "numpy"  # a ufunc may have none
        if isinstance(obj, types.FunctionType | type):
            name = obj.__qualname__
        if find_by_name(module, name) is not obj or not is_known(self._baseline, module, name):
            raise Unsaveable(f"the function {obj.__name__}, and code is never stored")
        return {"is": "named", "module": module, "name": name}

    def _opaque(self, obj: Any) -> dict[str, Any]:
        if type(obj) is bytearray:
            return {"is": "value", "value": obj}
        if isinstance(obj, io.BytesIO | io.StringIO):
            return {"is": "file", "contents": None if obj.closed else (obj.getvalue(), obj.tell())}
        if type(obj) is array.array:
            return {"is": "buffer", "code": obj.typecode, "bytes": obj.tobytes()}
        if type(obj) is decimal.Decimal:
            return {"is": "decimal", "text": str(obj)}
        if type(obj) is slice:
            return {"is": "slice", "parts": self._items([obj.start, obj.stop, obj.step])}
        raise Unsaveable(f"a new {type(obj).__name__}, which holds something outside Python")

    def _iterator(self, iterator: Any) -> dict[str, Any]:
        raise Unsaveable(f"a new {type(iterator).__name__}, {NO_POSITION}")


_DESCRIBERS: dict[Kind, Callable[[Describer, Any], dict[str, Any]]] = {
    Kind.OBJECT: Describer._object,
    Kind.LAYER: Describer._object,
    Kind.TENSOR: Describer._tensor,
    Kind.ARRAY: Describer._array,
    Kind.TABLE: Describer._table,
    Kind.RANDOM: Describer._random,
    Kind.HANDLE: Describer._handle,
    Kind.CALLABLE: Describer._callable,
    Kind.FIXED: Describer._fixed,
    Kind.OPAQUE: Describer._opaque,
    Kind.ITERATOR: Describer._iterator,
}


def _is_in_set(node: Node) -> bool:
    """Whether its address is a place in a set, which another process would order otherwise."""
    parent = node.parent
    return parent is not None and isinstance(parent.obj, set) and type(node.obj) is not tuple


def _comes_by_itself(obj: Any, name: str, value: Any) -> bool:
    """Whether a rebuilt object has that attribute anyway, or does without it."""
    if isinstance(obj, nn.Module):
        return name in _EMPTY_LAYER and isinstance(value, dict | set) and not value
    # A scheduler wraps its optimizer's `step`, only to warn if they are called in the wrong order.
    return isinstance(obj, Optimizer) and name == "step"


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_whole(tensor: torch.Tensor) -> bool:
    if not checksums.is_dense(tensor) or not tensor.numel():
        return False
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _survives_pickling(obj: Any) -> bool:
    if kinds.kind_of(obj) is Kind.ITERATOR:
        return False  # it would come back over a copy of what it goes through
    try:
        pickle.loads(pickle.dumps(obj))
    except Exception:
        return False
    return True
