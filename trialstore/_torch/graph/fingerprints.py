"""Fingerprint the data that a loop only reads, so that a resume notices if it is other data.

A fingerprint has a checksum of shapes, whole numbers and texts. Floats go in as two sums with
random weights, so that data which differs only by rounding still matches. All that is in one long
container or one module shares a fingerprint, which keeps a checkpoint's list of them short.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import PurePath
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from trialstore._frames import bytecode
from trialstore._torch.graph import checksums, kinds, tables
from trialstore._torch.graph.baseline import LOOPING, TRACKED, Baseline, Node
from trialstore._torch.graph.kinds import Kind

LONG_LIST = 10
_LONG_DICT = 100  # a shorter one may be settings, with a time or a folder's name among them
_TOLERANCE = 1e-5  # relative to the data's norm
_HALF_TOLERANCE = 1e-2
_EXACT = (int, str, bytes, np.integer, PurePath)
_GOLDEN_ANGLE = 2.399963229728653
_LARGEST_ARROW_TABLE = 1 << 26


class Fingerprint(NamedTuple):
    """What is kept of some data. It is stored as a tuple."""

    checksum: int = 0
    first_sum: float = 0.0
    second_sum: float = 0.0
    slack: float = 0.0  # the square of the difference that rounding can explain

    def matches(self, other: Fingerprint) -> bool:
        distance = math.hypot(self.first_sum - other.first_sum, self.second_sum - other.second_sum)
        return self.checksum == other.checksum and distance <= math.sqrt(self.slack)


def combine(parts: Iterable[Fingerprint]) -> Fingerprint:
    """One fingerprint for several, in which their order counts."""
    digest = xxhash.xxh3_64()
    sums = 0j
    slack = 0.0
    for index, part in enumerate(parts):
        digest.update(part.checksum.to_bytes(8, "little"))
        angle = index * _GOLDEN_ANGLE
        sums += complex(part.first_sum, part.second_sum) * complex(math.cos(angle), math.sin(angle))
        slack += part.slack
    return Fingerprint(digest.intdigest() >> 1, sums.real, sums.imag, slack)


def _exact(*parts: Any) -> Fingerprint:
    return Fingerprint(xxhash.xxh3_64_intdigest(repr(parts).encode(errors="replace")))


@cache
def _weights() -> Any:
    """Two rows of signs. They come from a hash, which no new version of NumPy can change."""
    blocks = (xxhash.xxh3_128_digest(str(index).encode()) for index in range(checksums.CHUNK // 64))
    bits = np.unpackbits(np.frombuffer(b"".join(blocks), np.uint8))
    return bits.reshape(2, -1) * 2.0 - 1.0


def _of_floats(chunks: Iterable[Any], tolerance: float) -> Fingerprint:
    def of_chunk(chunk: Any) -> Fingerprint:
        values = np.asarray(chunk, np.float64)
        with np.errstate(all="ignore"):
            norm = float(values @ values)
            if not math.isfinite(norm):
                values = np.clip(
                    np.nan_to_num(values, nan=1.0, posinf=2.0, neginf=-2.0), -1e99, 1e99
                )
                norm = float(values @ values)
        first, second = _weights()[:, : len(values)] @ values
        return Fingerprint(0, float(first), float(second), norm * tolerance**2)

    return combine(map(of_chunk, chunks))


def _tensor_chunks(tensor: torch.Tensor) -> Iterator[Any]:
    if tensor.numel() <= checksums.CHUNK:
        yield tensor.to("cpu", torch.float64).reshape(-1).numpy()
    elif tensor.is_contiguous() and tensor.dim() > 1:
        yield from _tensor_chunks(tensor.view(-1))
    elif len(tensor) == 1:
        yield from _tensor_chunks(tensor[0])
    else:
        rows = max(1, checksums.CHUNK * len(tensor) // tensor.numel())
        for start in range(0, len(tensor), rows):
            yield from _tensor_chunks(tensor[start : start + rows])


def of_tensor(tensor: torch.Tensor, checksum: Any = None) -> Fingerprint:
    if not checksums.is_dense(tensor):
        return Fingerprint()
    if not tensor.is_floating_point():
        return _exact(checksum or checksums.of_tensor(tensor))
    tolerance = _TOLERANCE if tensor.itemsize >= 4 else _HALF_TOLERANCE
    floats = _of_floats(_tensor_chunks(tensor.detach()), tolerance)
    return floats._replace(checksum=_exact(tuple(tensor.shape)).checksum)


def of_array(array: Any, checksum: Any = None) -> Fingerprint:
    if array.dtype.kind != "f":
        return _exact(checksum or checksums.of_array(array))
    tolerance = _TOLERANCE if array.itemsize >= 4 else _HALF_TOLERANCE
    floats = _of_floats(checksums.chunks(np.asarray(array)), tolerance)
    return floats._replace(checksum=_exact(array.shape).checksum)


def _of_values(values: Sequence[Any]) -> Fingerprint:
    """Of the numbers and texts among `values`. The objects among them have nodes of their own."""
    parts = []
    for start in range(0, len(values), checksums.CHUNK):
        chunk = values[start : start + checksums.CHUNK]
        present = set(map(type, chunk))
        if present == {float}:
            parts.append(_of_floats([chunk], _TOLERANCE))
        elif present <= {int, bool, str}:
            parts.append(_exact(chunk))
        else:
            flat = [value for each in chunk for value in (each if type(each) is tuple else [each])]
            floats = [value for value in flat if isinstance(value, float | np.floating)]
            others = [value for value in flat if isinstance(value, _EXACT)]
            parts.append(_exact(others))
            parts.append(of_array(np.array(floats, np.float64)))
    return combine(parts)


def of_item(item: Any, depth: int = 4) -> Fingerprint:
    """Of one of a loop's items, such as a batch. Single floats are left out, as times may be."""
    if isinstance(item, torch.Tensor):
        return of_tensor(item)
    if isinstance(item, np.ndarray):
        return of_array(item)
    if isinstance(item, dict | list | tuple) and depth:
        values = item.values() if isinstance(item, dict) else item
        return combine(of_item(value, depth - 1) for value in values)
    return _exact(item) if isinstance(item, int | str) else Fingerprint()


def _summarize(node: Node, shared: Mapping[int, int]) -> Fingerprint:
    """`shared` has the positions of shared rows, which is all that is known of them."""
    obj = node.obj
    if node.kind is Kind.TENSOR:
        return of_tensor(obj, node.checksum)
    if node.kind is Kind.TABLE:
        return combine(map(_of_column, tables.columns(obj), node.checksum[1:]))
    if node.kind is Kind.FIXED:
        return _of_arrow_table(obj)
    if node.held.items is not None:
        rows = [shared.get(id(child.obj)) for _, child in node.children if child.is_shared]
        return combine([_of_values(node.held.items), _exact(rows)])
    if node.kind is Kind.ARRAY:
        return of_array(obj, node.checksum)
    if node.held.entries is not None:
        entries = node.held.entries
        if set(map(type, entries)) == {str}:  # it may have been filled from a set
            entries = {key: entries[key] for key in sorted(entries)}
        return combine([_of_values(list(entries)), _of_values(list(entries.values()))])
    return _of_values(obj if type(obj) is list else list(node.held.attributes.values()))


def _of_column(column: Any, checksum: Any) -> Fingerprint:
    is_float = tables.is_numeric(column) and column.dtype.kind == "f"
    return of_array(column.to_numpy()) if is_float else _exact(checksum)


def _is_arrow_table(obj: Any) -> bool:
    return type(obj).__name__ == "Table" and type(obj).__module__.startswith("pyarrow")


def _of_arrow_table(table: Any) -> Fingerprint:
    """A Hugging Face data set keeps the rows of a split or a shuffle in a column of indices."""
    if table.column_names != ["indices"] or table.nbytes > _LARGEST_ARROW_TABLE:
        return _exact(table.shape)
    return of_array(table.column(0).to_numpy())


def _length(node: Node) -> int:
    """How many items or entries it held, if it is a long container, and otherwise 0."""
    if node.held.entries is not None:
        return len(node.held.entries) if len(node.held.entries) >= _LONG_DICT else 0
    items = node.obj if type(node.obj) is list and node.held.items is None else node.held.items
    return len(items) if items is not None and len(items) >= LONG_LIST else 0


def _is_data(node: Node) -> bool:
    """Whether it is compared even outside a long container."""
    if node.kind is Kind.TENSOR:
        return checksums.is_dense(node.obj) and node.obj.numel() > 1
    if node.kind is Kind.ARRAY:
        return bool(node.obj.size > 1)
    return node.kind is Kind.TABLE or bool(_length(node)) or _is_arrow_table(node.obj)


class Groups:
    """The nodes of one baseline, grouped by the fingerprint that each belongs to."""

    def __init__(self, baseline: Baseline) -> None:
        self._program = baseline.program
        self._heads: dict[Node, Node | None] = {}
        self._containers: dict[Node, Node | None] = {}

    def _container_of(self, node: Node) -> Node | None:
        """The outermost long container that it is, or lies in."""
        if node not in self._containers:
            parent = node.parent
            outer = None if parent is None else self._containers.get(parent)
            self._containers[node] = outer or (node if _length(node) else None)
        return self._containers[node]

    def _is_uninitialized(self, node: Node) -> bool:
        if node.kind not in (Kind.TENSOR, Kind.ARRAY) or node.parent is None:
            return False
        initializers = [vars(base).get("__init__") for base in type(node.parent.obj).__mro__]
        codes = [each.__code__ for each in initializers if isinstance(each, FunctionType)]
        is_set_empty = any(node.key in bytecode.read(code).uninitialized for code in codes)
        return (is_set_empty and not node.modules) or node.key in self._program.uninitialized

    def _is_a_result(self, node: Node) -> bool:
        """Whether it holds what earlier loops gave, such as times, and not this one's data."""
        if not self._program.is_later_loop or not self._program.functions or node.parent is None:
            return False
        root, variable, *_ = node.address
        if root == TRACKED or (root == LOOPING and variable in self._program.names_in_the_loop):
            return False
        return node.kind not in (Kind.TENSOR, Kind.ARRAY) or "int" not in str(node.obj.dtype)

    def _head_of(self, node: Node) -> Node | None:
        container = self._container_of(node)
        if self._is_uninitialized(node) or self._is_a_result(container or node):
            return None
        if container is None:
            return (node.modules or (node,))[0] if _is_data(node) else None
        is_instance = node.held.items is None and node.held.entries is None
        if node.kind is Kind.OBJECT and is_instance and type(node.obj) is not list:
            return container if _length(container) >= _LONG_DICT else None
        is_compared = _is_data(node) or node.kind in (Kind.OBJECT, Kind.ARRAY, Kind.TENSOR)
        return container if is_compared else None

    def fingerprints(self, nodes: Iterable[Node]) -> dict[Node, Fingerprint]:
        """By the node that heads each group. In `nodes`, a container precedes what it holds."""
        groups: dict[Node, list[Fingerprint]] = {}
        for node in nodes:
            head = self._heads.get(node, kinds.ABSENT)
            if head is kinds.ABSENT:
                head = self._heads[node] = self._head_of(node)
            if head is not None:
                node.summary = node.summary or _summarize(node, self._program.preexisting.positions)
                groups.setdefault(head, []).append(node.summary)
        return {head: combine(parts) for head, parts in groups.items()}
