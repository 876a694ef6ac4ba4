"""The state that decides what a loader gives next, at moments other than a step's end."""

from __future__ import annotations

import os
import random
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset

from trialstore._adapters.hooks import warn

_INNER = ("dataset", "datasets", "transform", "sampler", "batch_sampler")
_NUMBERS = (bool, int, float)
_VALUE = "value"
_OWN_PID = "pid"  # Transformers' collators reseed when they find themselves in another process


def global_rngs() -> dict[str, Any]:
    """The CPU's, which are all that loading draws from."""
    return {
        "python": _packed(random.getstate()),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }


def set_global_rngs(state: Mapping[str, Any]) -> None:
    random.setstate(_unpacked(state["python"]))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


@contextmanager
def keeping_global_rngs() -> Iterator[None]:
    state = global_rngs()
    yield
    set_global_rngs(state)


def _packed(state: Any) -> Any:
    """The state of Python's generator, with its 625 words as one array."""
    return state[0], np.frombuffer(struct.pack("625I", *state[1]), np.uint32), state[2]


def _unpacked(state: Any) -> Any:
    return state[0], tuple(state[1].tolist()), state[2]


def _describe(name: str, value: Any) -> tuple[str, Any] | None:
    if type(value) in _NUMBERS:
        is_pid = name.endswith("pid") and value == os.getpid()
        return (_OWN_PID, None) if is_pid else (_VALUE, value)
    if isinstance(value, torch.Generator):
        return "torch", value.get_state()
    if isinstance(value, np.random.Generator):
        return "numpy", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "legacy", value.get_state(legacy=False)
    if type(value) is random.Random:
        return "python", _packed(value.getstate())
    return None


def _revive(present: Any, kind: str, state: Any) -> Any:
    """A generator is set in place. One that is made on first use may not be there yet."""
    if kind == "torch":
        return (present or torch.Generator()).set_state(state)
    if kind == "numpy":
        present = present or np.random.Generator(getattr(np.random, state["bit_generator"])())
        present.bit_generator.state = state
    elif kind == "legacy":
        (present := present or np.random.RandomState()).set_state(state)
    elif kind == "python":
        (present := present or random.Random()).setstate(_unpacked(state))
    else:
        return os.getpid() if kind == _OWN_PID else state
    return present


def _holders(name: str, obj: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, Mapping | list | tuple) and not hasattr(obj, "__dict__"):
        # A plain list may be the data itself, and is then long.
        if len(obj) <= 64:
            for key, item in obj.items() if isinstance(obj, Mapping) else enumerate(obj):
                if hasattr(item, "__dict__") and not isinstance(item, torch.Tensor):
                    yield from _holders(f"{name}.{key}", item, depth + 1)
    elif isinstance(getattr(obj, "__dict__", None), dict) and depth < 6:
        yield name, obj
        for key in _INNER:
            yield from _holders(f"{name}.{key}", vars(obj).get(key), depth + 1)


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and not value.dtype.hasobject
    is_numbers = type(value) is list and bool(value) and type(value[0]) in (int, float)
    return is_numbers or type(value) is torch.Tensor


def _excerpt(value: Any) -> Any:
    """A number, or some rows of an array, so that large data costs no more than small."""
    if type(value) is tuple:  # as a TensorDataset has
        return [_excerpt(each) for each in value[:8] if _is_array(each)]
    if not _is_array(value):
        return value if type(value) in _NUMBERS else None
    if isinstance(value, torch.Tensor) and (value.layout is not torch.strided or value.is_nested):
        return None
    if type(value) is list:
        return [each for each in value[:: len(value) // 256 + 1] if type(each) in _NUMBERS]
    if not value.ndim:
        return value.tolist()
    rows = value[:: len(value) // 256 + 1]
    return rows[(slice(None), *[slice(4)] * (value.ndim - 1))].tolist()


def checksum_of_new(loaders: Mapping[str, Any], earlier: Mapping[str, Any]) -> int:
    """Of the loaders' sizes, indices and weights, but for the objects that `earlier` has too."""
    old = {id(holder) for holder in _find(earlier).values()}
    content = [
        (path, name, _excerpt(value))
        for path, holder in _find(loaders).items()
        if id(holder) not in old
        for name, value in vars(holder).items()
        if not isinstance(value, float) and not name.endswith("pid")  # a time, or a process
    ]
    return xxhash.xxh3_64_intdigest(repr(content).encode())


def _find(sources: Mapping[str, Any]) -> dict[str, Any]:
    return dict(pair for item in sources.items() for pair in _holders(*item))


@cache
def _may_be_state(kind: type) -> bool:
    generators = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    return issubclass(kind, (*_NUMBERS, *generators, list, np.ndarray, torch.Tensor))


class Sources:
    """The generators of data sets and collators, and the numbers and arrays that were replaced."""

    def __init__(self, sources: Mapping[str, Any]) -> None:
        self._holders = self._first = _find(sources)
        self._built = {
            (path, name): value
            for path, holder in self._holders.items()
            for name, value in vars(holder).items()
            if type(value) in _NUMBERS or _is_array(value)
        }

    def follow(self, sources: Mapping[str, Any]) -> None:
        self._holders = _find(sources)

    def state(self) -> dict[tuple[str, str], Any]:
        found = {}
        for path, holder in self._holders.items():
            for name, value in vars(holder).items():
                kind: type = type(value)
                if not _may_be_state(kind):  # most are not, and this runs often
                    continue
                built = self._built.get((path, name))
                if value is built or (kind is type(built) in _NUMBERS and value == built):
                    continue
                if own := _describe(name, value):
                    found[path, name] = own
                # Not a cache that was filled, nor the content of a data set that was built anew.
                elif built is not None and holder is self._first[path] and _is_array(value):
                    found[path, name] = _VALUE, value
        return found

    def restore(self, state: Mapping[tuple[str, str], Any]) -> None:
        for (path, name), value in self._built.items():
            vars(self._first[path])[name] = value
        for (path, name), (kind, own) in state.items():
            if path in self._holders:
                attributes = vars(self._holders[path])
                attributes[name] = _revive(attributes.get(name), kind, own)

    def warn_of_iterators(self) -> None:
        for path, holder in self._holders.items():
            held = vars(holder).values() if isinstance(holder, IterableDataset) else ()
            if any(isinstance(each, Iterator) for each in (holder, *held)):
                warn(
                    f"{path} keeps an iterator from epoch to epoch. Its position can't be saved, "
                    "so a resume is not exact. Have __iter__ start anew."
                )
