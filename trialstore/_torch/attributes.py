"""Save and restore the attributes that training changes and ``state_dict()`` leaves out.

Only what has changed since the loop began is saved. So constants cost nothing, and a fork keeps
those that it was built with.
"""

import enum
import operator
import random
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from trialstore._torch import attribute_changes, ownership
from trialstore._torch.attribute_changes import Change, Doubt
from trialstore._torch.base import naming, sharding, trees
from trialstore._torch.base.references import Scope
from trialstore._torch.base.trees import Path
from trialstore._torch.marks import ABSENT, GENERATORS, NESTED, Mark

_SAVED_OTHERWISE: dict[type, tuple[str, ...]] = {
    Optimizer: ("state", "param_groups", "defaults"),
    LRScheduler: ("optimizer",),
    DataLoader: ("dl_state_dict", "end_of_dataloader", "remainder"),  # accelerate's
}
_MODULES_OWN = frozenset(vars(nn.Module()))
_DEEPEST = 6


def has_state_dict(obj: Any) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


def resolve(obj: Any, path: Path) -> Any:
    """The object at `path`, or None if there is none."""
    for key in path:
        if isinstance(obj, nn.Module):
            layer = naming.unwrapped(obj)
            inside = naming.children(layer)
            obj = inside[key] if key in inside else vars(layer).get(key)
        elif isinstance(obj, dict):
            obj = obj.get(key)
        elif isinstance(obj, list | tuple | deque):
            obj = obj[key] if type(key) is int and key < len(obj) else None
        else:
            obj = ownership.attributes(obj).get(key)
    return obj


def _is_looked_into(obj: Any) -> bool:
    kind = type(obj)
    if isinstance(obj, type | enum.Enum):
        return False
    if isinstance(obj, DataLoader | Dataset | Sampler) or ownership.is_users(kind):
        return True
    held = ownership.attributes(obj).values()
    wraps_scheduler = any(isinstance(each, LRScheduler) for each in held)  # as accelerate's does
    return hasattr(kind, "state_dict") and (wraps_scheduler or not ownership.is_framework(kind))


def _hooks(layer: nn.Module) -> int:
    own = (vars(each) for each in layer.modules())
    return sum(len(v) for each in own for k, v in each.items() if k.endswith("_hooks") and v)


class _Holder:
    """One object's attributes, as they were at the start."""

    def __init__(self, obj: Any, path: Path) -> None:
        self.obj = obj
        self.path = path
        self._vars = ownership.attributes(obj)
        self._values = tuple(self._vars.values())
        self.is_layer = isinstance(obj, nn.Module)
        self._first = first = self._state()
        self.objects = {k: Mark(v) for k, v in first.items() if type(v) not in trees.SCALARS}
        self._mutable = [mark for mark in self.objects.values() if mark.is_mutable]
        self._now = naming.buffers(obj) if self.is_layer else {}
        self._buffers = dict(self._now)
        is_own_layer = self.is_layer and not ownership.is_framework(type(obj))
        has_flag = is_own_layer and any(v is False or v is None for v in first.values())
        self._hooks = _hooks(obj) if has_flag else None

    @cached_property
    def marks(self) -> dict[str, Mark]:
        """Most objects never change, and never need those of their scalars."""
        return {name: self.objects.get(name) or Mark(v) for name, v in self._first.items()}

    def _state(self) -> dict[str, Any]:
        obj = self.obj
        names = self._vars.keys() - _MODULES_OWN if self.is_layer else set(self._vars)
        for kind, saved_otherwise in () if self.is_layer else _SAVED_OTHERWISE.items():
            if isinstance(obj, kind):
                names.difference_update(saved_otherwise)
        if not self.is_layer and sharding.is_zero(obj):
            names.discard("optim")
        found = {
            name: self._vars[name]
            for name in sorted(names)
            if name[:1] != "_" or name in ownership.private_names(type(obj))
        }
        if self.is_layer:
            # Pruning, and the spectral and weight norms, compute these at each call.
            for name, _ in naming.parameters(obj).items():  # a scripted layer has no more
                if name.endswith(("_orig", "_v")):
                    found.pop(name.rpartition("_")[0], None)
            found.update(naming.unsaved_buffers(obj) if naming.buffers(obj) else ())
        return found

    def changes(self) -> dict[str, Any]:
        if (
            len(self._vars) == len(self._values)
            and all(map(operator.is_, self._vars.values(), self._values))
            and (not self._mutable or all(mark.matches(mark.value) for mark in self._mutable))
            and (not (self._now or self._buffers) or self._has_same_buffers())
        ):
            return {}
        now = dict.fromkeys(self.marks, ABSENT.value) | self._state()
        changed = {k: v for k, v in now.items() if not self.marks.get(k, ABSENT).matches(v)}
        if not changed and self._has_same_buffers():  # as after train() or eval()
            self._values = tuple(self._vars.values())
        return changed

    def _has_same_buffers(self) -> bool:
        now = self._now.values()
        then = self._buffers.values()
        return len(now) == len(then) and all(map(operator.is_, now, then))

    def has_new_hooks(self) -> bool:
        return self._hooks is not None and _hooks(self.obj) > self._hooks


class Watch:
    """Finds the objects inside a tracked one, and then what changes in their attributes.

    `taken` has the ids of the objects that are watched already, and gains this one's.
    """

    def __init__(self, obj: Any, taken: set[int], scope: Scope) -> None:
        self.nested: dict[Path, Any] = {}
        self.ids: set[int] = set()
        self._holders: list[_Holder] = []
        self._obj = obj
        self._taken = taken
        self._enter(obj, (), 0, scope)

    def _enter(self, obj: Any, path: Path, depth: int, scope: Scope) -> None:
        found = {path: obj}
        if isinstance(obj, nn.Module):
            layers = scope.layout(obj).layers.items()
            found = {(*path, *filter(None, name.split("."))): layer for name, layer in layers}
        holders = []
        for place, each in found.items():
            if id(each) not in self.ids and (each is obj or id(each) not in self._taken):
                self.ids.add(id(each))
                if not isinstance(each, GENERATORS):
                    holders.append(_Holder(each, place))
        self._taken.update(self.ids)
        # A data set's caches are not state, and can be huge. Its generators are.
        is_data = isinstance(obj, Dataset)
        self._holders += [] if is_data else holders
        for holder in holders if depth < _DEEPEST else ():
            for name, mark in holder.objects.items():
                for keys, inner in mark.others.items():
                    if not is_data or isinstance(inner, (*GENERATORS, Dataset)):
                        self._consider(
                            holder.obj, inner, (*holder.path, name, *keys), depth + 1, scope
                        )

    def _consider(self, outer: Any, obj: Any, path: Path, depth: int, scope: Scope) -> None:
        if id(obj) in self._taken or not all(type(key) in (str, int) for key in path):
            return
        if isinstance(outer, DataLoader) and has_state_dict(naming.base_loader(outer)):
            return  # its state has its sampler's and its data set's
        if isinstance(obj, NESTED) and type(obj) is not random.SystemRandom:
            self.nested[path] = obj
        elif not _is_looked_into(obj):
            return
        self._enter(obj, path, depth, scope)

    def capture(self, states: Mapping[Path, Any], scope: Scope) -> dict[Path, Any]:
        """The changes, by holder. `states` has the state dicts, which need no second copy."""
        saved: dict[Path, Any] = {}
        covered: set[int] | None = None
        for holder in self._holders:
            if not (changed := holder.changes()):
                continue
            if resolve(self._obj, holder.path) is not holder.obj and not holder.is_layer:
                continue  # another has taken its place, and is saved as a whole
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
            if entry := attribute_changes.describe(holder.obj, holder.marks, changed, scope):
                if any(value is True for value in changed.values()) and holder.has_new_hooks():
                    entry["lost"] = {**entry.get("lost", {}), "hooks": False}
                saved[holder.path] = entry
        return saved


def _ids_in(state: Any, depth: int = 0) -> set[int]:
    found = {id(state)}
    if isinstance(state, dict) and depth < 3:
        found = found.union(*(_ids_in(value, depth + 1) for value in state.values()))
    return found


def prepare(
    name: str, obj: Any, saved: Mapping[Path, Any], is_fork: bool
) -> Callable[[Scope], list[Doubt]]:
    """Call before ``load_state_dict``, and the result after it, to set what it has not."""

    def holder_at(path: Path) -> Any:
        holder = resolve(obj, path)
        return naming.unwrapped(holder) if isinstance(holder, nn.Module) else holder

    changes = {p: Change(trees.label(name, *p), holder_at(p), entry) for p, entry in saved.items()}

    def finish(scope: Scope) -> list[Doubt]:
        return [
            doubt
            for path, change in changes.items()
            if (holder := holder_at(path)) is not None
            for doubt in change.apply(holder, scope, is_fork)
        ]

    return finish
