"""Decode the containers and plain values of a tagged tree. It needs neither torch nor NumPy."""

import argparse
import json
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

from trialstore._errors import CorruptStateError
from trialstore._format import header, scalars

# The types that a tag or a defaultdict's factory may name.
FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset),
        *(Counter, OrderedDict, deque),
    )
}
_MAPPINGS = frozenset({"dict", "OrderedDict", "Counter", "defaultdict", "Namespace"})
_COLLECTIONS = frozenset({"tuple", "set", "frozenset", "deque"})


def pairs_in(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    """The keys and values that a node lists in turn."""
    return zip(flat[::2], flat[1::2], strict=True)


class TreeDecoder(ABC):
    """Turns a tree's nodes into values. A subclass says what becomes of tensors and arrays."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._depth = 0

    @abstractmethod
    def _other(self, node: Any, tag: str) -> Any:
        """The value of a node that is no container and no plain value."""

    @abstractmethod
    def _row_of_bytes(self, name: str) -> Any:
        """The stored tensor of that name, as a buffer of bytes."""

    def value(self, node: Any) -> Any:
        """The value of any node. An object's first key is its tag."""
        kind = type(node)
        if kind is list:
            return self._values(node)
        if kind is not dict:
            return node
        tag = next(iter(node))
        if tag in _MAPPINGS:
            return self._mapping(node, tag)
        if tag in _COLLECTIONS:
            return self._collection(node, tag)
        if tag in ("bytes", "bytearray"):
            return self._bytes(node, tag)
        if tag in scalars.PLAIN.decoders:
            return scalars.PLAIN.decoders[tag](node[tag])
        return self._other(node, tag)

    def _values(self, nodes: list[Any]) -> list[Any]:
        if type(nodes) is not list:
            raise TypeError("a collection whose items are no list")
        self._depth += 1
        if self._depth > header.MAX_DEPTH:
            raise CorruptStateError(
                f"{self._label} is nested more than {header.MAX_DEPTH} levels deep."
            )
        values = [self.value(n) if type(n) in (dict, list) else n for n in nodes]
        self._depth -= 1
        return values

    def _collection(self, node: Any, tag: str) -> Any:
        items = self._values(node[tag])
        return deque(items, node["maxlen"]) if tag == "deque" else FACTORIES[tag](items)

    def _mapping(self, node: Any, tag: str) -> Any:
        items = dict(pairs_in(self._values(node[tag])))
        if tag == "dict":
            return items
        if tag == "defaultdict":
            return defaultdict(node["factory"] and FACTORIES[node["factory"]], items)
        if tag == "Namespace":
            namespace = argparse.Namespace()
            vars(namespace).update(items)
            return namespace
        mapping = Counter(items) if tag == "Counter" else OrderedDict(items)
        if "attributes" in node:
            vars(mapping).update(pairs_in(self._values(node["attributes"])))
        return mapping

    def _bytes(self, node: Any, tag: str) -> Any:
        data = node[tag]
        data = bytes.fromhex(data) if type(data) is str else self._row_of_bytes(data["tensor"])
        return FACTORIES[tag](data)


class _WithStandIns(TreeDecoder):
    """Decodes without reading a tensor. It raises for any node whose data could be at fault."""

    def __init__(self, label: str, entries: Mapping[str, header.TensorEntry]) -> None:
        super().__init__(label)
        self._entries = entries
        self._tags: dict[str, str] = {}  # a stored tensor is decoded as one kind of value only

    def _other(self, node: Any, tag: str) -> Any:
        entry = self._entries[node[tag]]
        if len(node) == 1 and self._tags.setdefault(node[tag], tag) == tag:
            numpy_has_it = entry.dtype[:2] not in ("BF", "F8") and len(entry.shape) <= 32
            if tag == "tensor" or (tag == "ndarray" and numpy_has_it and entry.nbytes):
                return []  # like an array, it can't be a key
        raise LookupError(tag)

    def _row_of_bytes(self, name: str) -> Any:
        entry = self._entries[name]
        if name in self._tags or entry.dtype != "U8" or len(entry.shape) != 1:
            raise LookupError(name)
        self._tags[name] = "bytes"
        return b""


def is_sure_to_load(tree: str, entries: Mapping[str, header.TensorEntry]) -> bool:
    """Whether a tree decodes whatever its tensors hold. If not, only a real load can tell."""
    try:
        _WithStandIns("", entries).value(json.loads(tree))
    except Exception:
        return False
    return True
