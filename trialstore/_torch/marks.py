"""Remember a value cheaply, so as to tell later whether it has changed, even in place."""

import operator
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trialstore._torch.base import sharding, trees

Check = Callable[[], bool]

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# What is saved by its own state wherever it is found.
NESTED = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, *GENERATORS)
LARGEST = 64 << 20  # what is larger may well have been left out of a state dict on purpose
_MOST_ITEMS = 10_000  # beyond these it is data, and only its length is watched
_MOST_SETTINGS = 256
_SMALL_TENSOR = 1024
_LARGEST_HASHED = 1 << 24


def setting(value: Any) -> bool | int | float | str | None:
    """`value` as a plain number or word, if it is one."""
    if type(value) is torch.Tensor and value.numel() == 1 and value.is_floating_point():
        value = value.item() if value.layout is torch.strided and not value.is_meta else None
    elif isinstance(value, np.number):
        value = value.item()
    return value if type(value) in (bool, int, float, str) and value == value else None


class Mark:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.others: dict[trees.Path, Any] = {}  # the objects in it, which it does not look into
        self.tensors: dict[trees.Path, torch.Tensor] = {}
        self.settings: dict[trees.Path, Any] = {}  # itself, or the items of its dicts
        self.was_empty = isinstance(value, trees.CONTAINERS) and not value
        self._checks: list[Check] = []
        self._budget = _MOST_ITEMS
        self._note(value, (), is_named=True)

    @property
    def is_mutable(self) -> bool:
        return bool(self._checks)

    def matches(self, value: Any) -> bool:
        if value is self.value:
            return all(check() for check in self._checks)
        kind = type(value)
        return kind is type(self.value) and kind in trees.SCALARS and value == self.value

    def _note(self, value: Any, path: trees.Path, is_named: bool) -> None:
        if is_named and len(self.settings) < _MOST_SETTINGS and (own := setting(value)) is not None:
            self.settings[path] = own
        if type(value) in trees.SCALARS or isinstance(value, nn.Parameter):
            return
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            self._checks.append(_tensor_check(value))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                digest = _digest(value)
                self._checks.append(lambda: _digest(value) == digest)
        elif isinstance(value, dict | list | tuple | deque | set | bytearray):
            self._note_container(value, path, is_named)
        else:
            self.others[path] = value

    def _note_container(self, value: Any, path: trees.Path, is_named: bool) -> None:
        size = len(value)
        self._budget -= size
        if self._budget < 0 or len(path) > 8:
            self._checks.append(lambda: len(value) == size)
            return
        is_dict = isinstance(value, dict)
        views: Any = (dict.values, dict.keys) if is_dict else (iter,)
        for view in () if isinstance(value, tuple) else views:
            self._checks.append(_items_check(value, view))
        for key, item in () if isinstance(value, set | bytearray) else trees.items(value):
            self._note(item, (*path, key), is_named and is_dict and type(key) in (str, int))


ABSENT = Mark(object())


def _items_check(container: Any, view: Callable[[Any], Any]) -> Check:
    then = tuple(view(container))
    return lambda: len(container) == len(then) and all(map(operator.is_, view(container), then))


def _tensor_check(tensor: torch.Tensor) -> Check:
    if sharding.is_dtensor(tensor):  # not by its values, since all ranks must give one answer
        version = tensor._version
        return lambda: tensor._version == version
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_meta:
        return lambda: True
    # A write through `.data` leaves the version alone, so the values are compared where it's cheap.
    if tensor.is_cpu and tensor.numel() <= _SMALL_TENSOR:
        then = tensor.detach().clone()
        if torch.equal(tensor, then):  # it holds no NaN
            return lambda: tensor.is_cpu and torch.equal(tensor, then)

    first = stamp(tensor)
    return lambda: stamp(tensor) == first


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _digest(array: Any) -> int:
    stride = array.nbytes // _LARGEST_HASHED
    sample = array.flat[:: 256 * stride + 1] if stride else array
    return xxhash.xxh3_64_intdigest(sample.tobytes())
