"""Find and replace the values in a nested state, without changing the state itself."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, tuple, deque)
LIVE = "trialstore.live"  # (LIVE, name) stands in a state for an object that must not be copied


def items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def is_link(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == LIVE


def is_keyed_by_tensors(value: Any) -> bool:
    key = next(iter(value), None) if isinstance(value, dict) else None
    return isinstance(key, torch.Tensor) or is_link(key)


def leaves(state: Any, path: Path = (), parents: Path = ()) -> dict[Path, Any]:
    """All but the scalars, by path. A link, or a dict whose keys are tensors, counts as one."""
    if not isinstance(state, CONTAINERS) or is_link(state) or is_keyed_by_tensors(state):
        return {} if type(state) in SCALARS else {path: state}
    found: dict[Path, Any] = {}
    # The encoder explains what is wrong with a state that is too deep or contains itself.
    if len(parents) < 100 and id(state) not in parents:
        parents = (*parents, id(state))
        for key, value in items(state):
            if type(value) is torch.Tensor:
                found[(*path, key)] = value
            elif type(value) not in SCALARS:
                found.update(leaves(value, (*path, key), parents))
    return found


def tensors(state: Any) -> dict[Path, torch.Tensor]:
    if type(state) is torch.Tensor:
        return {(): state}
    return {path: leaf for path, leaf in leaves(state).items() if isinstance(leaf, torch.Tensor)}


def has_tensor_of(nbytes: int, state: Any, depth: int = 8) -> bool:
    """Whether it holds a tensor or an array of at least that size."""
    for item in state.values() if isinstance(state, dict) else state:
        if type(item) in (torch.Tensor, torch.nn.Parameter, np.ndarray):
            if (item.size if type(item) is np.ndarray else item.numel()) * item.itemsize >= nbytes:
                return True
        elif depth and isinstance(item, CONTAINERS) and has_tensor_of(nbytes, item, depth - 1):
            return True
    return False


def replaced(state: Any, changes: Mapping[Path, Any]) -> Any:
    """A copy with `changes`, which shares all else with `state`."""
    if not changes or () in changes:
        return changes.get((), state)
    below: dict[Any, dict[Path, Any]] = defaultdict(dict)
    for path, value in changes.items():
        below[path[0]][path[1:]] = value
    result = list(state) if isinstance(state, tuple) else copy.copy(state)
    for key, more in below.items():
        result[key] = replaced(state[key], more)
    return getattr(state, "_make", type(state))(result) if isinstance(state, tuple) else result


def label(*path: Any) -> str:
    return ".".join(str(key) for key in path)


def some(names: Iterable[str]) -> str:
    """For a message: the first few."""
    names = list(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
