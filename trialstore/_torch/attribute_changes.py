"""Turn the changes in one object's attributes into plain data, and apply them to another.

What training did not change stays as the new object was built, even within a dict that it did.
"""

import copy
import enum
import math
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from trialstore._errors import warn
from trialstore._format import encode
from trialstore._torch import marks, ownership
from trialstore._torch.base import naming, references, trees
from trialstore._torch.base.references import Scope
from trialstore._torch.base.trees import LIVE, Path
from trialstore._torch.marks import ABSENT, Mark

Doubt = Callable[[], str | None]  # asked after a fork's first step, for what is wrong

_PARTS = "values", "members", "objects", "functions", "lost"


def describe(
    obj: Any, started: Mapping[str, Mark], changed: Mapping[str, Any], scope: Scope
) -> dict[str, Any]:
    """`started` has the marks of all of `obj`'s attributes, from the start of the loop."""
    parts: dict[str, dict[str, Any]] = {part: {} for part in _PARTS}
    for name, value in changed.items():
        if found := _sort(name, value, started.get(name, ABSENT), scope):
            parts[found[0]][name] = found[1]
    if ownership.is_framework(type(obj)):
        parts["lost"] = {}
    values = parts["values"]
    first = {name: started.get(name, ABSENT) for name in values}
    at_start = {(k, *path): t for k, mark in first.items() for path, t in mark.tensors.items()}
    parts["values"], notes = references.detach("", values, scope, at_start)
    made = [k for k in values if _is_empty(first[k]) and trees.tensors(values[k])]
    # What training made may follow from any other attribute.
    sources = started if made else first
    entry = {
        **parts,
        **notes,
        "built": {(k, *p): x for k, mark in sources.items() for p, x in mark.settings.items()},
        "made": made,
        "views": _views({name: changed[name] for name in values}, at_start, scope),
        "in_place": [name for name in values if changed[name] is first[name].value],
        "buffers": [name for name in values if name not in ownership.attributes(obj)],
        "deleted": [name for name, value in changed.items() if value is ABSENT.value],
    }
    return {key: part for key, part in entry.items() if part}


def _is_empty(mark: Mark) -> bool:
    return mark is ABSENT or mark.value is None or mark.was_empty


def _sort(name: str, value: Any, mark: Mark, scope: Scope) -> tuple[str, Any] | None:
    """The part of an entry that `value` belongs in, and what stands for it there."""
    kind = type(value)
    is_same_kind = type(value) is type(mark.value)
    if value is ABSENT.value or kind is torch.device or (kind is str and "device" in name):
        return None
    if isinstance(value, Distribution):  # one that was not there at the start is an output
        return ("lost", True) if isinstance(mark.value, Distribution) else None
    if isinstance(value, enum.Enum) and is_same_kind and encode.is_plain(value.value):
        return "members", value.value
    if _size(value) > marks.LARGEST:
        return "lost", not isinstance(value, torch.Tensor) or value.grad_fn is None
    # Changed in place, a dict of any class needs only its items.
    items = dict(value) if isinstance(value, dict) and value is mark.value else value
    if encode.is_plain(plain := _plain(items, mark, scope)):
        return "values", plain
    if is_same_kind and ownership.is_users(kind) and not isinstance(value, trees.CONTAINERS):
        own = _plain(dict(ownership.attributes(value)), ABSENT, scope)
        if own and encode.is_plain(own) and _size(own) <= marks.LARGEST:
            return "objects", own
    if (now := _function_name(value)) and _function_name(mark.value) not in (None, now):
        return "functions", now
    if isinstance(value, dict) and ownership.is_framework(kind):  # a model's output
        return None
    # As opposed to a function, an open file or a library's cache.
    is_stateful = isinstance(value, (*marks.NESTED, *trees.CONTAINERS, enum.Enum, Iterator))
    return "lost", not hasattr(kind, "fileno") and (is_stateful or ownership.is_users(kind))


def _function_name(value: Any) -> str | None:
    return getattr(value, "__name__", None) if callable(value) else None


def _size(value: Any) -> int:
    return sum(
        leaf.nbytes
        for leaf in trees.leaves(value).values()
        if type(leaf) is np.ndarray or (type(leaf) is torch.Tensor and leaf.layout is torch.strided)
    )


def _plain(value: Any, mark: Mark, scope: Scope) -> Any:
    changes: dict[Path, Any] = {}
    for path, leaf in trees.leaves(value).items():
        if id(leaf) in scope.names:
            changes[path] = LIVE, scope.names[id(leaf)]
        elif isinstance(leaf, torch.Tensor) and not leaf.is_leaf:
            changes[path] = leaf.detach()
        elif mark.others.get(path) is leaf:
            changes[path] = LIVE, None
    return trees.replaced(value, changes)


def _views(values: Any, at_start: Mapping[Path, Any], scope: Scope) -> dict[Path, Any]:
    """The tensors that share a parameter's memory. A copy would stop following it."""
    found = {}
    for path, view in trees.tensors(values).items():
        if type(view) is torch.Tensor and view.layout is torch.strided and path not in at_start:
            parameter = scope.by_address.get(view.data_ptr())
            if parameter is not None and parameter.dtype == view.dtype:
                found[path] = scope.names[id(parameter)], view.stride(), view.requires_grad
    return found


class Change:
    """Make it before ``load_state_dict``, and apply it after, to set what that has not."""

    def __init__(self, label: str, obj: Any, entry: Mapping[str, Any]) -> None:
        self._label = label
        self._entry = entry
        names = {name for part in _PARTS for name in entry.get(part, ())}
        names.update(path[0] for path in entry.get("built", ()))
        self._before = {name: Mark(_current(obj, name)) for name in names}

    def apply(self, obj: Any, scope: Scope, is_fork: bool) -> list[Doubt]:
        values, members, objects, functions, lost = (
            {
                name: value
                for name, value in self._entry.get(part, {}).items()
                if self._before[name].matches(_current(obj, name))
            }
            for part in _PARTS
        )
        for name, then in functions.items():
            if _function_name(_current(obj, name)) != then:
                warn(
                    f"{self._label}.{name} was replaced in the loop by {then}, and a function is "
                    "not saved. Replace it before the loop too, once run.step has reached the "
                    "step that did."
                )
        if lost:
            if values or members or objects or any(lost.values()):
                _warn_of(self._label, [*lost], [*values, *members, *objects])
            return []  # a flag that says "set up" must not come back without what it set up
        own = ownership.attributes(obj)
        present = {name: _current(obj, name) for name in values}
        values = references.attach(values, self._entry, present.copy, scope)
        for name, value in self._rebase(self._as_views(values, scope), is_fork).items():
            if name in self._entry.get("buffers", ()):
                obj.register_buffer(name, value, persistent=False)
            elif not (name in self._entry.get("in_place", ()) and _refill(present[name], value)):
                own[name] = value
        for name, value in members.items():
            own[name] = type(own[name])(value)
        for name in objects.keys() & own.keys():
            own[name] = copy.copy(own[name])
            inner = ownership.attributes(own[name])
            inner.update(references.attach(objects[name], {}, dict(inner).copy, scope))
        for name in self._entry.get("deleted", ()):
            own.pop(name, None)
        made = [name for name in self._entry.get("made", ()) if name in values]
        return [self._doubt(obj, name) for name in made] if is_fork else []

    def _as_views(self, values: dict[str, Any], scope: Scope) -> Any:
        saved = trees.tensors(values)
        changes = {}
        for path, (name, stride, has_graph) in self._entry.get("views", {}).items():
            if path in saved and name in scope.parameters:
                base = scope.parameters[name] if has_graph else scope.parameters[name].detach()
                changes[path] = base.as_strided(saved[path].shape, stride)
        return trees.replaced(values, changes)

    def _built_otherwise(self) -> Iterator[tuple[Path, Any, Any]]:
        for path, then in self._entry.get("built", {}).items():
            if (now := self._before[path[0]].settings.get(path[1:], then)) != then:
                yield path, then, now

    def _rebase(self, values: dict[str, Any], is_fork: bool) -> Any:
        """`values`, as if training had begun with the settings that the object has now."""
        changes = {}
        for path, then, now in self._built_otherwise():
            leaf: Any = values
            for key in path:
                leaf = leaf.get(key) if isinstance(leaf, dict) else None
            if (value := marks.setting(leaf)) == then:
                changes[path] = now
            elif is_fork and value != now and {type(then), type(now), type(value)} <= {int, float}:
                if then and type(value) is float:
                    changes[path] = _scaled(value, then, now)
                else:
                    warn(
                        f"In this fork, {trees.label(self._label, *path)} was built as {now}, but "
                        f"training has changed that from its parent's {then} to {value}, and it "
                        "goes on from there. Set it in the loop, from the step."
                    )
            if path in changes and isinstance(leaf, torch.Tensor):
                leaf.detach().fill_(changes.pop(path))
        return trees.replaced(values, changes)

    def _doubt(self, obj: Any, name: str) -> Doubt:
        """What a step leaves alone is a cache, perhaps of the parent's settings."""
        mark = Mark(_current(obj, name))

        def fault() -> str | None:
            for path, then, now in self._built_otherwise():
                if isinstance(now, numbers.Real) and mark.matches(_current(obj, name)):
                    return (
                        f"{self._label} was built with {trees.label(*path)}={now}, but has the "
                        f"{name} that its parent made with {then}. If that follows from the "
                        "setting, make it before the loop."
                    )
            return None

        return fault


def _current(obj: Any, name: str) -> Any:
    buffers = naming.unsaved_buffers(obj) if isinstance(obj, torch.nn.Module) else {}
    return ownership.attributes(obj).get(name, buffers.get(name, ABSENT.value))


def _scaled(value: float, then: float, now: float) -> float:
    scaled = value * now / then
    if scaled > 1 and max(value, then, now) < 1:  # a probability or a decay: scale what is left
        return 1 - (1 - value) * (1 - now) / (1 - then)
    return scaled if math.isfinite(then) else value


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


def _warn_of(holder: str, lost: list[str], others: list[str]) -> None:
    also = f", and with it {trees.some(others)}" if others else ""
    warn(
        f"{holder} changed its {trees.some(lost)} in the loop, which is not in its state_dict(), "
        f"and is not plain data of up to 64 MiB. So that starts as it was built{also}. Build it "
        "before the loop, or save it in state_dict(), or for a module in get_extra_state()."
    )
