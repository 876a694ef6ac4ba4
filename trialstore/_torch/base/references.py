"""Keep what a state shares with live objects shared, and its tensors on their devices.

A loaded state is a copy on the CPU. Handed over as it is, it would cut an object off from the
optimizer that it drives, or the user from a tensor that they hold.
"""

import io
import pickle
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trialstore._errors import UnsupportedStateError
from trialstore._format import encode
from trialstore._torch.base import trees
from trialstore._torch.base.naming import Names
from trialstore._torch.base.trees import LIVE, Path


class Scope:
    """The members and their parameters, by name, as of now.

    A module that has not changed since an `earlier` scope is not walked again.
    """

    def __init__(self, objects: Mapping[str, Any], earlier: "Scope | None" = None) -> None:
        self._earlier: dict[int, Names] = earlier.layouts if earlier else {}
        self.objects = objects
        self.layouts: dict[int, Names] = {}

    def layout(self, module: nn.Module) -> Names:
        if id(module) not in self.layouts:
            known = self._earlier.get(id(module))
            self.layouts[id(module)] = known if known and known.is_current() else Names(module)
        return self.layouts[id(module)]

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{name}.{key}": parameter
            for name, obj in self.objects.items()
            if isinstance(obj, nn.Module)
            for key, parameter in self.layout(obj).parameters.items()
        }

    @cached_property
    def names(self) -> dict[int, str]:
        """By id. Of an object's names, the same one in whatever order they were given."""
        named = {**self.parameters, **self.objects}
        return {id(named[name]): name for name in sorted(named, reverse=True)}

    @cached_property
    def by_address(self) -> dict[int, nn.Parameter]:
        found = (p for p in self.parameters.values() if type(p) is nn.Parameter)
        return {p.data_ptr(): p for p in found if p.layout is torch.strided and p.data_ptr()}

    def has(self, name: str) -> bool:
        return name in self.objects or name in self.parameters

    def find(self, name: str) -> Any:
        if not self.has(name):
            raise LookupError(f"its state refers to {name}, which is not tracked")
        return self.objects[name] if name in self.objects else self.parameters[name]

    @cached_property
    def devices(self) -> list[torch.device]:
        """Those other than the CPU that the parameters are on."""
        found = dict.fromkeys(parameter.device for parameter in self.parameters.values())
        return [device for device in found if device.type != "cpu"]

    def device_for(self, saved: str) -> torch.device:
        """Where a tensor belongs now that was saved from another device than the CPU."""
        if (device := torch.device(saved)) in self.devices:
            return device
        if self.devices:
            return self.devices[0]
        is_usable = device.type == "cuda" and not self.parameters and torch.cuda.is_available()
        return torch.device("cuda" if is_usable else "cpu")

    def inside(self, value: Any) -> str | None:
        """The name of something tracked that a pickle of `value` would hold a copy of."""
        names = self.names
        found = []

        class Probe(pickle.Pickler):
            """A pickler that only notes which named objects it meets."""

            def persistent_id(self, obj: Any) -> int | None:
                if id(obj) in names:
                    found.append(names[id(obj)])
                return 0 if found or isinstance(obj, torch.Tensor) else None

        with suppress(Exception):  # the encoder explains what can't be pickled
            Probe(io.BytesIO(), protocol=4).dump(value)
        return found[0] if found else None


def identities(state: Any) -> Mapping[Path, Any]:
    """Its leaves, for `detach` to know them by. Weakly, since a state may be made of copies."""
    found: WeakValueDictionary[Path, Any] = WeakValueDictionary()
    for path, leaf in trees.leaves(state).items():
        with suppress(TypeError):
            found[path] = leaf
    return found


def detach(
    name: str,
    state: Any,
    scope: Scope,
    at_start: Mapping[Path, Any],
    watched: Collection[int] = (),
    is_tracked: bool = True,
) -> tuple[Any, dict[str, Any]]:
    """`state` with links for live objects, and the notes that `attach` needs.

    `at_start` is from `identities`, as the loop began. Objects in `watched` are saved elsewhere.
    """
    if not (found := trees.leaves(state)):
        return state, {}
    links: dict[Path, Any] = {}
    held = []
    devices = {}
    for path, leaf in found.items():
        is_same = at_start.get(path) is leaf
        if isinstance(leaf, torch.Tensor):
            if is_same:
                held.append(trees.label(*path))
            if leaf.device.type != "cpu":
                devices[trees.label(*path)] = str(leaf.device)
        elif trees.is_keyed_by_tensors(leaf):
            if all(id(key) in scope.names for key in leaf):
                links[path] = {(LIVE, scope.names[id(key)]): item for key, item in leaf.items()}
        elif encode.is_plain(leaf):
            pass
        elif not is_tracked:  # the graph sees to it, as to any other attribute
            links[path] = LIVE, None
        elif (other := scope.inside(leaf)) is not None:
            if is_same and (id(leaf) in watched or callable(leaf)):
                links[path] = LIVE, None
            elif id(leaf) in scope.names:
                links[path] = LIVE, scope.names[id(leaf)]
            else:
                raise UnsupportedStateError(
                    f"Cannot save {name}{''.join(f'[{key!r}]' for key in path)}: this "
                    f"{type(leaf).__name__} refers to {other}, and would come back with a copy of "
                    "it that nothing trains. Track it under a name of its own, or save its "
                    "state_dict() in its place."
                )
    notes = {"held": held, "devices": devices}
    return trees.replaced(state, links), {key: note for key, note in notes.items() if note}


def attach(
    state: Any,
    notes: Mapping[str, Any],
    present_state: Callable[[], Any],
    scope: Scope,
    *,
    links_only: bool = False,
) -> Any:
    """The inverse of `detach`. It fills the tensors that the object has held all along."""
    if not (found := trees.leaves(state)):
        return state
    present = trees.leaves(present_state())
    changes = {}
    held = set(notes.get("held", ()))
    devices = notes.get("devices", {})
    moved: dict[tuple[int, torch.device], torch.Tensor] = {}  # so that ties are kept

    def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if (id(tensor), device) not in moved:
            moved[id(tensor), device] = tensor.to(device)
        return moved[id(tensor), device]

    for path, leaf in found.items():
        live = present.get(path)
        if trees.is_link(leaf):
            # Outside a run, the object may be restored without the one that it refers to.
            is_kept = leaf[1] is None or (live is not None and not scope.has(leaf[1]))
            changes[path] = live if is_kept else scope.find(leaf[1])
        elif trees.is_keyed_by_tensors(leaf) and all(map(trees.is_link, leaf)):
            changes[path] = keyed = leaf.copy()
            keyed.clear()
            for (_, name), item in leaf.items():
                key = scope.find(name)
                inner = {p: t.to(key.device) for p, t in trees.tensors(item).items() if t.dim()}
                keyed[key] = trees.replaced(item, inner)
        elif isinstance(leaf, torch.Tensor) and not (links_only or is_lazy(leaf)):
            if isinstance(live, torch.Tensor):
                is_filled = trees.label(*path) in held and fill(live, leaf)
                changes[path] = live if is_filled else move(leaf, live.device)
            elif (device := devices.get(trees.label(*path))) is not None:
                changes[path] = move(leaf, scope.device_for(device))
    return trees.replaced(state, changes)


def memory_of(obj: Any) -> int:
    """The address of a plain tensor's values now. For any other object it is 0."""
    is_plain = type(obj) in (torch.Tensor, nn.Parameter) and obj.layout is torch.strided
    return int(obj.data_ptr()) if is_plain and not obj.is_nested else 0


def fill(live: Any, saved: torch.Tensor) -> bool:
    """Copy `saved` into `live`, if that is a tensor that can take it."""
    if not (
        (type(live) is torch.Tensor or (isinstance(live, torch.Tensor) and not is_lazy(live)))
        and live.shape == saved.shape
        and live.dtype is saved.dtype
        and live.layout is saved.layout is torch.strided
        and (live.is_contiguous() or 0 not in live.stride())
        and not live.is_inference()
    ):
        return False
    # No graph, without the cost of entering no_grad for each tensor.
    target = live.detach() if live.requires_grad else live
    target.copy_(saved.detach() if saved.requires_grad else saved)
    return True
