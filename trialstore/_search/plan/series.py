"""Read-only values by step. A fork has its parent's, and copies would grow as a search's square."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import chain, islice
from numbers import Real
from types import MappingProxyType

_CHUNK = 16
_NUMBERS: tuple[type, ...] = int, Real


class _Series(Mapping[int, float]):
    """A long curve, in chunks that other curves may share.

    It answers all that a dict's proxy does, so that code tried on short curves works on long ones.
    """

    __slots__ = ("_chunks",)

    def __init__(self, chunks: tuple[dict[int, float], ...]) -> None:
        self._chunks = chunks

    def __getitem__(self, step: int) -> float:
        if not isinstance(step, _NUMBERS):
            raise KeyError(step)
        at = bisect_right(self._chunks, step, key=lambda chunk: next(iter(chunk)))
        return self._chunks[max(0, at - 1)][step]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._chunks)

    def __reversed__(self) -> Iterator[int]:
        return chain.from_iterable(map(reversed, reversed(self._chunks)))

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[int, float]:
        return dict(chain.from_iterable(map(dict.items, self._chunks)))

    def keys(self) -> KeysView[int]:
        return self.copy().keys()

    def values(self) -> ValuesView[float]:
        return self.copy().values()

    def items(self) -> ItemsView[int, float]:
        return self.copy().items()

    def __or__(self, other: Mapping[int, float]) -> dict[int, float]:
        return {**self.copy(), **other}

    def __ror__(self, other: Mapping[int, float]) -> dict[int, float]:
        return {**other, **self.copy()}


class SeriesPool:
    """A maker of curves, which share the stretches in which they are equal."""

    def __init__(self) -> None:
        self._chunks: dict[bytes, dict[int, float]] = {}

    def series(self, pairs: Iterable[tuple[int, float]]) -> Mapping[int, float]:
        """A read-only curve of `pairs`, which are in the order of their steps."""
        rest = iter(pairs)
        chunks = []
        chunk = dict(islice(rest, _CHUNK))
        while len(chunk) == _CHUNK:
            key = array("d", [*chunk, *chunk.values()]).tobytes()  # in which NaN equals NaN
            chunks.append(self._chunks.setdefault(key, chunk))
            chunk = dict(islice(rest, _CHUNK))
        if not chunks:
            return MappingProxyType(chunk)
        return _Series((*chunks, chunk) if chunk else tuple(chunks))
