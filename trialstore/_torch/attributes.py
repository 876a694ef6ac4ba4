"""Save and restore the attributes that training changes and ``state_dict()`` leaves out.

Only what has changed since the loop began is saved. So constants cost nothing, and a fork keeps
those that it was built with.
"""

import enum
import math
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from trialstore._errors import warn
from trialstore._format import encode
from trialstore._torch import ownership, references, trees, wrappers
from trialstore._torch.marks import LARGEST, Mark
from trialstore._torch.references import Scope
from trialstore._torch.trees import LIVE, Path

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# What is saved by its own state wherever it is found.
_NESTED = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, *GENERATORS)
_SAVED_OTHERWISE: dict[type, tuple[str, ...]] = {
    nn.Module: ("training",),
    Optimizer: ("state", "param_groups", "defaults"),
    LRScheduler: ("optimizer",),
    DataLoader: ("dl_state_dict", "end_of_dataloader", "remainder"),  # accelerate's
}
_MODULES_OWN = frozenset(vars(nn.Module()))
_DEEPEST = 6
_ABSENT = Mark(object())


def has_state_dict(obj: Any) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


def resolve(obj: Any, path: Path) -> Any:
    """The object at `path`, or None if there is none."""
    for key in path:
        if isinstance(obj, nn.Module):
            layer = wrappers.unwrapped(obj)
            inside = wrappers.children(layer)
            obj = inside[key] if key in inside else vars(layer).get(key)
        elif isinstance(obj, dict):
            obj = obj.get(key)
        elif isinstance(obj, list | tuple | deque):
            obj = obj[key] if type(key) is int and key < len(obj) else None
        else:
            obj = getattr(obj, "__dict__", {}).get(key)
    return obj


def _is_looked_into(obj: Any) -> bool:
    kind = type(obj)
    if isinstance(obj, type | enum.Enum):
        return False
    if isinstance(obj, DataLoader | Dataset | Sampler) or ownership.is_users(kind):
        return True
    held = getattr(obj, "__dict__", {}).values()
    wraps_scheduler = any(isinstance(each, LRScheduler) for each in held)  # as accelerate's does
    return hasattr(kind, "state_dict") and (wraps_scheduler or not ownership.is_framework(kind))


def _hooks(layer: nn.Module) -> int:
    own = (vars(each) for each in layer.modules())
    return sum(len(v) for each in own for k, v in each.items() if k.endswith("_hooks") and v)


class _Holder:
    """One object's attributes, as they were at the start."""

    def __init__(self, obj: Any, path: Path) -> None:
        self.obj, self.path = obj, path
        self._vars = vars(obj)
        self._values = tuple(self._vars.values())
        self._is_layer = isinstance(obj, nn.Module)
        self.marks = {name: Mark(value) for name, value in self._state().items()}
        self._mutable = [mark for mark in self.marks.values() if mark.is_mutable]
        self._now = wrappers.buffers(obj) if self._is_layer else {}
        self._buffers = dict(self._now)
        has_flag = any(mark.value is False or mark.value is None for mark in self.marks.values())
        is_own_layer = self._is_layer and not ownership.is_framework(type(obj))
        self._hooks = _hooks(obj) if has_flag and is_own_layer else None

    def _state(self) -> dict[str, Any]:
        obj = self.obj
        names = self._vars.keys() - _MODULES_OWN if self._is_layer else set(self._vars)
        for kind, saved_otherwise in _SAVED_OTHERWISE.items():
            if isinstance(obj, kind):
                names.difference_update(saved_otherwise)
        found = {
            name: self._vars[name]
            for name in sorted(names)
            if name[:1] != "_" or name in ownership.private_names(type(obj))
        }
        if self._is_layer:
            own = wrappers.parameters(obj)
            # Pruning, and the spectral and weight norms, compute these at each call.
            found = {
                k: v for k, v in found.items() if f"{k}_orig" not in own and f"{k}_v" not in own
            }
            found.update(wrappers.unsaved_buffers(obj))
        return found

    def changes(self) -> dict[str, Any]:
        if (
            len(self._vars) == len(self._values)
            and all(map(operator.is_, self._vars.values(), self._values))
            and (not self._mutable or all(mark.matches(mark.value) for mark in self._mutable))
            and (not (self._now or self._buffers) or self._has_same_buffers())
        ):
            return {}
        now = self._state().items()
        changed = {k: v for k, v in now if not self.marks.get(k, _ABSENT).matches(v)}
        if not changed and self._has_same_buffers():  # as after train() or eval()
            self._values = tuple(self._vars.values())
        return changed

    def _has_same_buffers(self) -> bool:
        now, then = self._now.values(), self._buffers.values()
        return len(now) == len(then) and all(map(operator.is_, now, then))

    def has_new_hooks(self) -> bool:
        return self._hooks is not None and _hooks(self.obj) > self._hooks


class Watch:
    """Finds the objects inside a tracked one, and then what changes in their attributes.

    `taken` has the ids of the objects that are watched already, and gains this one's.
    """

    def __init__(self, obj: Any, taken: set[int]) -> None:
        self.nested: dict[Path, Any] = {}
        self.ids: set[int] = set()
        self._holders: list[_Holder] = []
        self._taken = taken
        self._enter(obj, (), 0)

    def _enter(self, obj: Any, path: Path, depth: int) -> None:
        found = {path: obj}
        if isinstance(obj, nn.Module):
            layers = wrappers.Names(obj).layers.items()
            found = {(*path, *filter(None, name.split("."))): layer for name, layer in layers}
        holders = []
        for place, each in found.items():
            if id(each) not in self.ids and (each is obj or id(each) not in self._taken):
                self.ids.add(id(each))
                if hasattr(each, "__dict__") and not isinstance(each, GENERATORS):
                    holders.append(_Holder(each, place))
        self._taken.update(self.ids)
        # A data set's caches are not state, and can be huge. Its generators are.
        is_data = isinstance(obj, Dataset)
        self._holders += [] if is_data else holders
        for holder in holders if depth < _DEEPEST else ():
            for name, mark in holder.marks.items():
                for keys, inner in mark.others.items():
                    if not is_data or isinstance(inner, (*GENERATORS, Dataset)):
                        self._consider(holder.obj, inner, (*holder.path, name, *keys), depth + 1)

    def _consider(self, outer: Any, obj: Any, path: Path, depth: int) -> None:
        if id(obj) in self._taken or not all(type(key) in (str, int) for key in path):
            return
        if isinstance(outer, DataLoader) and has_state_dict(wrappers.base_loader(outer)):
            return  # its state has its sampler's and its data set's
        if isinstance(obj, _NESTED) and type(obj) is not random.SystemRandom:
            self.nested[path] = obj
        elif not _is_looked_into(obj):
            return
        self._enter(obj, path, depth)

    def capture(self, states: Mapping[Path, Any], scope: Scope) -> dict[Path, Any]:
        """The changes, by holder. `states` has the state dicts, which need no second copy."""
        saved: dict[Path, Any] = {}
        covered: set[int] | None = None
        for holder in self._holders:
            if not (changed := holder.changes()):
                continue
            covered = _ids_in(states) if covered is None else covered
            state = None if isinstance(holder.obj, nn.Module) else states.get(holder.path)
            keys = state if isinstance(state, dict) else {}
            if isinstance(holder.obj, LRScheduler):
                changed = {name: value for name, value in changed.items() if name not in keys}
            changed = {
                name: value
                for name, value in changed.items()
                if type(value) in trees.SCALARS
                or not (id(value) in covered or name in keys or name.lstrip("_") in keys)
            }
            if entry := _entry(holder, changed, scope):
                saved[holder.path] = entry
        return saved


def _ids_in(state: Any, depth: int = 0) -> set[int]:
    found = {id(state)}
    if isinstance(state, dict) and depth < 3:
        found = found.union(*(_ids_in(value, depth + 1) for value in state.values()))
    return found


def _entry(holder: _Holder, changed: dict[str, Any], scope: Scope) -> dict[str, Any]:
    values, members, lost = {}, {}, {}
    for name, value in changed.items():
        if isinstance(value, torch.device | torch.distributions.Distribution):
            continue
        if isinstance(value, enum.Enum) and type(value) is type(
            holder.marks.get(name, _ABSENT).value
        ):
            members[name] = value.value
        elif _size(value, scope) > LARGEST:
            lost[name] = getattr(value, "grad_fn", None) is None  # or else it is an activation
        elif encode.is_plain(plain := _without_graph(value, scope)):
            values[name] = plain
        elif not (isinstance(value, dict) and ownership.is_framework(type(value))):  # an output
            lost[name] = _may_hold_state(value)
    if any(value is True for value in values.values()) and holder.has_new_hooks():
        lost["hooks"] = False
    if ownership.is_framework(type(holder.obj)):
        lost = {}
    marks = {name: holder.marks.get(name, _ABSENT) for name in values}
    at_start = {(k, *path): t for k, mark in marks.items() for path, t in mark.tensors.items()}
    values, notes = references.detach("", values, scope, at_start)
    built = {name: mark.value for name, mark in marks.items()}
    entry = {
        "values": values,
        "members": members if encode.is_plain(members) else {},
        "lost": lost,
        "built": {k: v for k, v in built.items() if type(v) is float and 0 < abs(v) < math.inf},
        "in_place": [k for k in values if changed[k] is built[k]],
        "buffers": [name for name in values if name not in vars(holder.obj)],
        **notes,
    }
    return {key: part for key, part in entry.items() if part}


def _size(value: Any, scope: Scope) -> int:
    found = (leaf for leaf in trees.leaves(value).values() if id(leaf) not in scope.names)
    dense = (leaf for leaf in found if getattr(leaf, "layout", torch.strided) is torch.strided)
    return sum(leaf.nbytes for leaf in dense if type(leaf) in (torch.Tensor, np.ndarray))


def _without_graph(value: Any, scope: Scope) -> Any:
    changes: dict[Path, Any] = {}
    for path, leaf in trees.leaves(value).items():
        if id(leaf) in scope.names:
            changes[path] = LIVE, scope.names[id(leaf)]
        elif isinstance(leaf, torch.Tensor) and not leaf.is_leaf:
            changes[path] = leaf.detach()
    return trees.replaced(value, changes)


def _may_hold_state(value: Any) -> bool:
    """As opposed to a function, an open file or a library's cache."""
    stateful = (*_NESTED, *trees.CONTAINERS, enum.Enum, Iterator)
    is_file = hasattr(value, "fileno")
    return not is_file and (isinstance(value, stateful) or ownership.is_users(type(value)))


def prepare(
    name: str, obj: Any, saved: Mapping[Path, Any], is_fork: bool
) -> Callable[[Scope], None]:
    """Call before ``load_state_dict``, and the result after it, to set what it has not."""

    def current(holder: Any, key: str) -> Any:
        return getattr(holder, key, _ABSENT.value)

    def holder_at(path: Path) -> Any:
        holder = resolve(obj, path)
        return wrappers.unwrapped(holder) if isinstance(holder, nn.Module) else holder

    before = {
        (path, key): Mark(current(holder_at(path), key))
        for path, entry in saved.items()
        for part in ("values", "members", "lost")
        for key in entry.get(part, ())
    }

    def finish(scope: Scope) -> None:
        for path, entry in saved.items():
            if (holder := holder_at(path)) is None:
                continue
            values, members, lost = (
                {
                    key: value
                    for key, value in entry.get(part, {}).items()
                    if before[path, key].matches(current(holder, key))
                }
                for part in ("values", "members", "lost")
            )
            if lost:
                if values or members or any(lost.values()):
                    _warn_of(trees.label(name, *path), [*lost], [*values, *members])
                continue  # a flag that says "set up" must not come back without what it set up
            present = {key: current(holder, key) for key in values}
            for key, value in references.attach(values, entry, present.copy, scope).items():
                then, now = entry.get("built", {}).get(key), present[key]
                if is_fork and then and type(now) is type(value) is float and now != value:
                    value = value if now == then else value * now / then
                if key in entry.get("buffers", ()):
                    holder.register_buffer(key, value, persistent=False)
                elif not (key in entry.get("in_place", ()) and _refill(now, value)):
                    vars(holder)[key] = value
            for key, value in members.items():
                vars(holder)[key] = type(current(holder, key))(value)

    return finish


def _refill(live: Any, value: Any) -> bool:
    """Change a container in place, as training did, for whoever else holds it."""
    if type(live) is not type(value):
        return False
    if isinstance(live, dict | set | list | deque):
        live.clear()
        (live.update if isinstance(live, dict | set) else live.extend)(value)
        return True
    if isinstance(live, np.ndarray) and (live.shape, live.dtype) == (value.shape, value.dtype):
        live[...] = value
        return True
    return False


def _warn_of(holder: str, lost: list[str], others: list[str]) -> None:
    also = f", and with it {trees.some(others)}" if others else ""
    warn(
        f"{holder} changed its {trees.some(lost)} in the loop, which is not in its state_dict(), "
        f"and is not plain data of up to 64 MiB. So that starts as it was built{also}. Build it "
        "before the loop, or save it in state_dict(), or for a module in get_extra_state()."
    )
