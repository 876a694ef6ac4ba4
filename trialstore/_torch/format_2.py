"""Read what a checkpoint of format 2 has of the objects inside tracked ones, and of attributes.

It has no variables. A tracked object's extras have both, by their paths within that object.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from trialstore._errors import warn
from trialstore._torch.base import attributes, naming, references, trees
from trialstore._torch.base.references import Scope
from trialstore._torch.base.trees import Path
from trialstore._torch.forks.rebasing import Rebaser, number_in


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
            obj = attributes.of(obj).get(key)
    return obj


def nested(state: Any, extra: Mapping[str, Any]) -> Iterator[tuple[Path, Any, Any]]:
    """The path, the state if it has one, and the extras of each member inside a tracked object."""
    for path, inner in extra.get("nested", {}).items():
        yield path, (state if "as_outer" in inner else inner.get("state")), inner


def saved_attributes(obj: Any, extra: Mapping[str, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each holder's attributes with their saved values, in the form that `resharding` takes."""
    for path, entry in extra.get("attributes", {}).items():
        yield dict(attributes.of(resolve(obj, path))), entry.get("values", {}), {}


class Attributes:
    """The saved attributes of one tracked object and of those inside it.

    Make it before ``load_state_dict``, and `apply` it afterwards, to set what that has not.
    """

    def __init__(self, name: str, obj: Any, extra: Mapping[str, Any]) -> None:
        self._name = name
        self._obj = obj
        self._extra = extra
        self._entries = extra.get("attributes", {})
        self._before = {path: _attributes_of(self._holder(path)) for path in self._entries}
        self._sizes = {
            (path, name): len(value)
            for path, own in self._before.items()
            for name, value in own.items()
            if isinstance(value, trees.CONTAINERS)
        }

    def _holder(self, path: Path) -> Any:
        holder = resolve(self._obj, path)
        return naming.unwrapped(holder) if isinstance(holder, nn.Module) else holder

    def apply(self, scope: Scope, rebaser: Rebaser | None) -> None:
        for path in self._entries:
            if self._holder(path) is not None:
                self._apply_to(path, scope, rebaser)
        for path, then in self._extra.get("replaced", {}).items():
            layer = resolve(self._obj, tuple(path.split(".")))
            now = layer and f"{type(layer).__name__}({layer.extra_repr()})"
            if now != then:
                warn(f"{self._name}.{path} was replaced in the loop by {then}, and is now {now}.")

    def _unloaded(self, path: Path, part: str) -> dict[str, Any]:
        """That part of an entry, less the attributes that ``load_state_dict`` has set."""
        now = _attributes_of(self._holder(path))
        before = self._before[path]
        return {
            name: value
            for name, value in self._entries[path].get(part, {}).items()
            if now.get(name) is before.get(name)
            if (path, name) not in self._sizes or len(now[name]) == self._sizes[path, name]
        }

    def _apply_to(self, path: Path, scope: Scope, rebaser: Rebaser | None) -> None:
        holder = self._holder(path)
        entry = self._entries[path]
        label = trees.label(self._name, *path)
        own = _attributes_of(holder)
        values = self._unloaded(path, "values")
        members = self._unloaded(path, "members")
        objects = self._unloaded(path, "objects")
        for name, then in self._unloaded(path, "functions").items():
            if getattr(own.get(name), "__name__", None) != then:
                warn(f"{label}.{name} was replaced in the loop by {then}, which was not saved.")
        if lost := self._unloaded(path, "lost"):
            if values or members or objects or any(lost.values()):
                warn(f"{label} changed its {trees.some(lost)} in the loop, which was not saved.")
            return  # a flag that says "set up" must not come back without what it set up
        values = references.attach(values, entry, lambda: own, scope)
        values = _with_views(values, entry, scope)
        for name, value in _rebased(label, values, entry, own, rebaser).items():
            if name in entry.get("buffers", ()):
                holder.register_buffer(name, value, persistent=False)
            elif not (name in entry.get("in_place", ()) and _refill(own.get(name), value)):
                attributes.put(holder, name, value)
        for name, value in members.items():
            attributes.put(holder, name, type(own[name])(value))
        for name in objects.keys() & own.keys():
            inner = copy.copy(own[name])
            attributes.put(holder, name, inner)
            present = dict(attributes.of(inner))
            for key, value in references.attach(objects[name], {}, present.copy, scope).items():
                attributes.put(inner, key, value)
        for name in entry.get("deleted", ()):
            attributes.remove(holder, name)


def _attributes_of(obj: Any) -> dict[str, Any]:
    buffers = naming.unsaved_buffers(obj) if isinstance(obj, nn.Module) else {}
    return {**buffers, **attributes.of(obj)}


def _with_views(values: Any, entry: Mapping[str, Any], scope: Scope) -> Any:
    """Have the tensors that shared a parameter's memory share it again."""
    saved = trees.tensors(values)
    changes = {}
    for path, (name, stride, has_graph) in entry.get("views", {}).items():
        if path in saved and name in scope.parameters:
            base = scope.parameters[name] if has_graph else scope.parameters[name].detach()
            changes[path] = base.as_strided(saved[path].shape, stride)
    return trees.replaced(values, changes)


def _rebased(label: str, values: Any, entry: Any, own: Any, rebaser: Rebaser | None) -> Any:
    """`values`, as if training had begun with the settings that the object has now."""
    changes = {}
    for path, then in entry.get("built", {}).items():
        saved = _setting_at(values, path)
        now = _setting_at(own, path)
        if saved is None or now is None or isinstance(saved, torch.Tensor):
            continue
        if type(saved) is type(then) and saved == then:
            changes[path] = now
        elif rebaser and number_in(then) is not None and number_in(now) is not None:
            name = trees.label(label, *path)
            changes[path] = rebaser.rebase(name, saved, then, now, is_attribute=True)
    return trees.replaced(values, changes)


def _setting_at(values: Any, path: Path) -> Any:
    for key in path:
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _refill(live: Any, value: Any) -> bool:
    """Change a container in place, as training did, for whoever else holds it."""
    if isinstance(live, dict) and isinstance(value, dict):
        live.clear()
        for key, item in value.items():
            live[key] = item
    elif type(live) is not type(value):
        return False
    elif isinstance(live, set | list | deque | bytearray):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(value)
    elif isinstance(live, np.ndarray) and (live.shape, live.dtype) == (value.shape, value.dtype):
        live[...] = value
    else:
        return False
    return True
