"""Tell without torch that a tree will load. It knows the usual nodes, and vouches for no other."""

import json
import re
from collections.abc import Mapping
from typing import Any

from trialstore._format.header import MAX_DEPTH, TensorEntry

_HEX = {
    "int": re.compile("-?0x[0-9a-f]+").fullmatch,
    "float": re.compile("[0-9a-f]{16}").fullmatch,
    "bytes": re.compile("(?:[0-9a-f]{2}){0,256}").fullmatch,
}


def is_sure_to_load(tree: str, entries: Mapping[str, TensorEntry]) -> bool:
    uses: dict[str, str] = {}

    def is_stored(tag: str, name: str) -> bool:
        if (entry := entries.get(name)) is None or uses.setdefault(name, tag) != tag:
            return False
        numpy_has_it = entry.dtype[:2] not in ("BF", "F8") and len(entry.shape) <= 32
        return tag == "tensor" or (numpy_has_it and entry.nbytes > 0)

    def is_row_of_bytes(name: Any) -> bool:
        if type(name) is not str or name in uses or not is_stored("bytes", name):
            return False
        return entries[name].dtype == "U8" and len(entries[name].shape) == 1

    def are_sure(nodes: Any, depth: int) -> bool:
        if type(nodes) is not list or depth >= MAX_DEPTH:
            return False
        return all(is_sure(node, depth + 1) for node in nodes if type(node) in (list, dict))

    def are_pairs(nodes: Any, depth: int) -> bool:
        if not are_sure(nodes, depth) or len(nodes) % 2:
            return False
        return not any(type(key) in (list, dict) for key in nodes[::2])

    def is_sure(node: Any, depth: int) -> bool:
        if type(node) is not dict:
            return type(node) is not list or are_sure(node, depth)
        if list(node) == ["OrderedDict", "attributes"]:
            return all(are_pairs(pairs, depth) for pairs in node.values())
        if len(node) != 1:
            return False
        ((tag, value),) = node.items()
        if tag in ("dict", "OrderedDict", "Counter"):
            return are_pairs(value, depth)
        if tag == "bytes" and type(value) is dict:
            return is_row_of_bytes(value.get("tensor"))
        if type(value) is not str:
            return tag == "tuple" and are_sure(value, depth)
        if tag in ("tensor", "ndarray"):
            return is_stored(tag, value)
        return tag in _HEX and _HEX[tag](value) is not None

    try:
        return is_sure(json.loads(tree), 0)
    except (ValueError, RecursionError):
        return False
