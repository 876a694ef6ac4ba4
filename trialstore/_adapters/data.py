"""The state that decides what a loader gives next, at moments other than a step's end."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset

from trialstore._errors import warn
from trialstore._torch import rng

# The attributes by which a loader's parts lead to each other.
_INNER = ("dataset", "datasets", "transform", "sampler", "batch_sampler", "batch_samplers")
_NUMBERS = bool, int, float
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_VALUE = "value"
_OWN_PID = "pid"  # Transformers' collators reseed when they find themselves in another process


def global_rngs() -> dict[str, Any]:
    """The states of the CPU's global generators, which are all that loading draws from."""
    return {
        "python": rng.python_state(random),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }


def set_global_rngs(state: Mapping[str, Any]) -> None:
    _set_python_state(random, state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


@contextmanager
def keeping_global_rngs() -> Iterator[None]:
    state = global_rngs()
    yield
    set_global_rngs(state)


def _set_python_state(generator: Any, state: Any) -> None:
    version, words, gauss = state
    rng.set_python_state(generator, (version, bytes(words), gauss))  # format 2 has an array


def _describe(name: str, value: Any) -> tuple[str, Any] | None:
    """The kind and the state of a number or a generator. None for anything else."""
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
        return "python", rng.python_state(value)
    return None


def _revive(present: Any, kind: str, state: Any) -> Any:
    """Undo `_describe`. A generator is set in place, unless it is yet to be made."""
    if kind == "torch":
        present = present or torch.Generator()
        present.set_state(state)
    elif kind == "numpy":
        present = present or np.random.Generator(getattr(np.random, state["bit_generator"])())
        present.bit_generator.state = state
    elif kind == "legacy":
        present = present or np.random.RandomState()
        present.set_state(state)
    elif kind == "python":
        present = present or random.Random()
        _set_python_state(present, state)
    else:
        return os.getpid() if kind == _OWN_PID else state
    return present


def _parts(sources: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """The data sets, samplers and transforms in `sources`, and those inside them, by path."""
    found: dict[str, Any] = {}
    for key, obj in sources.items():
        path = f"{prefix}{key}"
        if isinstance(getattr(obj, "__dict__", None), dict):
            if depth < 6 and not isinstance(obj, torch.Tensor):
                found[path] = obj
                inner = {name: vars(obj).get(name) for name in _INNER}
                found |= _parts(inner, f"{path}.", depth + 1)
        # A long list is the data itself.
        elif isinstance(obj, Mapping | list | tuple) and len(obj) <= 64:
            items = obj.items() if isinstance(obj, Mapping) else enumerate(obj)
            objects = {index: item for index, item in items if hasattr(item, "__dict__")}
            found |= _parts(objects, f"{path}.", depth + 1)
    return found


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
    """A checksum of the loaders' sizes, indices and weights, less the parts of `earlier` ones."""
    old = {id(part) for part in _parts(earlier).values()}
    content = [
        (path, name, _excerpt(value))
        for path, part in _parts(loaders).items()
        if id(part) not in old
        for name, value in vars(part).items()
        if not isinstance(value, float) and not name.endswith("pid")  # a time, or a process
    ]
    return xxhash.xxh3_64_intdigest(repr(content).encode())


def _may_fill(value: Any) -> bool:
    if isinstance(value, list):
        return not value or any(item is None for item in value)
    return isinstance(value, dict)


@cache
def _may_be_state(kind: type) -> bool:
    return issubclass(kind, (*_NUMBERS, *_GENERATORS, list, np.ndarray, torch.Tensor))


class Sources:
    """The data sets, samplers and collators that a trainer's batches come from.

    Their state is their generators, and the numbers and arrays that have been replaced. It is cheap
    enough to take at each batch, and can be put back any number of times.
    """

    def __init__(self, sources: Mapping[str, Any]) -> None:
        self._first = _parts(sources)
        self._parts = self._first
        self._built = {
            (path, name): value
            for path, part in self._parts.items()
            for name, value in vars(part).items()
            if type(value) in _NUMBERS or _is_array(value)
        }

    def follow(self, sources: Mapping[str, Any]) -> None:
        """Go on with `sources`, after the trainer has built its loaders anew."""
        self._parts = _parts(sources)

    def state(self) -> dict[tuple[str, str], Any]:
        found = {}
        for path, part in self._parts.items():
            for name, value in vars(part).items():
                kind: type = type(value)
                if not _may_be_state(kind):  # most are not, and this runs often
                    continue
                built = self._built.get((path, name))
                if value is built or (kind is type(built) in _NUMBERS and value == built):
                    continue
                if own := _describe(name, value):
                    found[path, name] = own
                # Not a cache that was filled, nor the content of a data set that was built anew.
                elif built is not None and part is self._first[path] and _is_array(value):
                    found[path, name] = _VALUE, value
        return found

    def restore(self, state: Mapping[tuple[str, str], Any]) -> None:
        for (path, name), value in self._built.items():
            vars(self._first[path])[name] = value
        for (path, name), (kind, own) in state.items():
            if path in self._parts:
                attributes = vars(self._parts[path])
                attributes[name] = _revive(attributes.get(name), kind, own)

    def caches(self) -> list[Any]:
        """The containers that the data sets may fill as they are read. Those are not state."""
        data_sets = [part for part in self._parts.values() if isinstance(part, Dataset)]
        return [value for part in data_sets for value in vars(part).values() if _may_fill(value)]

    def warn_of_iterators(self) -> None:
        for path, part in self._parts.items():
            inside = vars(part).values() if isinstance(part, IterableDataset) else ()
            if any(isinstance(each, Iterator) for each in (part, *inside)):
                warn(
                    f"{path} keeps an iterator from epoch to epoch. Its position can't be saved, "
                    "so a resume is not exact. Have __iter__ start anew."
                )
