"""Compare the objects that a loop can reach with their baseline, and say what has changed.

A patch is a dict with the address of an object, under "at", and what differs in it:

- "attributes" and "entries" have the values that were set, and "deleted" the keys that are gone.
- "items" has a sequence's items, with ``("kept", start, stop)`` for a stretch of the old ones.
- "layout" has where the items of a set lie in its table.
- "alias_of" has the address of a tensor whose memory this one has too, or None if it has
  stopped sharing its memory.
- "data" has all the values of a tensor, an array or the like.
- "new_layers" describes the layers and parameters that are among a layer's "attributes".
- "children" has the names of a layer's children, if their order has changed.
- "parts" describes the layers, parameters and hooks that the user's code must put in a layer again,
  and "replaced" has the addresses of their predecessors that are still in use.
- "built" has the numbers that the changed ones started from, for a fork.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer

from trialstore._format import encode
from trialstore._frames import sets
from trialstore._torch.base import naming, references, sharding, trees
from trialstore._torch.forks import rebasing
from trialstore._torch.graph import baseline as baselines
from trialstore._torch.graph import checksums, iterators, kinds, tables
from trialstore._torch.graph.baseline import Address, Baseline, Node
from trialstore._torch.graph.describe import NO_POSITION, Describer, Unsaveable
from trialstore._torch.graph.kinds import ABSENT, HOOKS, Contents, Kind

Patch = dict[str, Any]


class Loss(NamedTuple):
    """State that the loop has changed, and that can't be saved."""

    name: str
    what: str  # continues "name ..."


class Survey:
    """One comparison of the objects with their baseline.

    Args:
        state_of: Gives a member's own state. What that holds needs no patch.
        trusts_flags: Whether to go by `Node.is_changed` alone, as just after a restore.

    Attributes:
        reached: The nodes that can still be reached, in the order in which they were found.
        unchanged: Those of them that are the trial's own, and hold the data that they held.
        losses: What can't be saved.
        doubts: What can't be saved either, but a resume may find rebuilt by the user's own code.
        loaders_in_use: The stateful loaders whose batches an iterator is passing on.
        sizes: The bytes of data in the patches, by variable.
        is_stale: Whether it has added new layers to the baseline, and so must be run again.
    """

    def __init__(
        self,
        baseline: Baseline,
        state_of: Callable[[Node], Any],
        allow_pickle: bool,
        trusts_flags: bool = False,
    ) -> None:
        self.reached: dict[Node, None] = dict.fromkeys(baseline.roots)
        self.unchanged: list[Node] = []
        self.patches: list[Patch] = []
        self.losses: list[Loss] = []
        self.doubts: list[dict[str, Any]] = []
        self.loaders_in_use: set[Node] = set()
        self.sizes = Counter[str]()
        self.is_stale = False
        self.describer = Describer(baseline, self.address_of, self._reach, allow_pickle)
        self._baseline = baseline
        self._state_of = state_of
        self._trusts_flags = trusts_flags
        self._queue = deque(baseline.roots)
        self._changed: deque[tuple[Node, Contents | None]] = deque()
        self._routes: dict[Node, tuple[Node, Any]] = {}
        self._replaced: set[tuple[Node, Any]] = set()  # the slots that hold something else now
        self._in_states: deque[Node] = deque()  # which only a member's own state leads to, so far
        self._state_slots: list[tuple[Node, str, Any]] = []
        self._state_keys: dict[Node, set[str]] = {}
        self._tensors: list[Node] = []
        self._replaced_parts: list[tuple[Node, str]] = []
        self._has_dropped_flag = False
        self._is_first_walk = True
        self._run()

    def _run(self) -> None:
        while self._queue or self._changed or self._in_states:
            while self._queue:
                self._look_at(self._queue.popleft())
            self._is_first_walk = False
            if self._changed:
                self._add_patch(*self._changed.popleft())
            elif self._in_states:
                self._pass_through(self._in_states.popleft())
        if self._replaced_parts:
            self._baseline.release_parts(self._replaced_parts)
        self._look_at_tensors()
        self._add_aliases()
        for node in list(self.reached):
            if node.new_parts:
                self._add_parts(node)

    # Finding what has changed

    def _reach(self, node: Node) -> None:
        if node not in self.reached:
            self.reached[node] = None
            self._queue.append(node)

    def _pass_through(self, node: Node) -> None:
        """Look for objects beyond a container that a member's state has already."""
        if node in self.reached:
            return
        is_container = node.held.items is not None or node.held.entries is not None
        is_data = node.kind in (Kind.TENSOR, Kind.ARRAY) or type(node.obj) is list
        if isinstance(node.obj, nn.Parameter) or not (is_container or is_data):
            self._reach(node)
        else:
            self._in_states += [child for _, child in node.children if child.parent is node]

    def _look_at(self, node: Node) -> None:
        if node.is_ignored or not node.is_watched or node.kind is Kind.HANDLE:
            return
        if node.kind is Kind.TENSOR:
            self._tensors.append(node)
            if node.is_shared:
                return
        is_unchanged = node.kind is not Kind.TENSOR  # that is decided last
        if node.checksum is not None and is_unchanged:
            is_unchanged = not self._has_other_data(node)
            if not is_unchanged:
                self._changed.append((node, None))
        elif node.kind not in (Kind.FIXED, Kind.RANDOM):
            now = node.now()
            if node.is_member and node.kind is not Kind.LAYER:
                self._note_state_slots(node, now)
            if node.is_taken_in or not _are_identical(now, node.held):
                self._note_replaced(node, now)
                self._changed.append((node, now))
                is_unchanged = now.items is not None  # its patch may refer to its old items
        if is_unchanged and not node.is_shared:
            self.unchanged.append(node)
        in_state = self._state_keys.get(node, ())
        for key, child in node.children:
            if child in self.reached or (self._replaced and (node, key) in self._replaced):
                continue
            if key in in_state:
                self._in_states.append(child)
                continue
            if self._is_first_walk:
                self._routes[child] = node, key
            self._reach(child)

    def _has_other_data(self, node: Node) -> bool:
        if not node.is_changed and not self._trusts_flags:
            node.is_changed = baselines.checksum(node) != node.checksum
        return node.is_changed

    def _note_replaced(self, node: Node, now: Contents) -> None:
        entries = now.entries or {}
        present = set(map(id, chain(now.items or (), entries, entries.values())))
        for key, child in node.children:
            is_named = isinstance(key, str) or (isinstance(key, tuple) and len(key) == 1)
            is_kept = (
                baselines.value_in(now, key) is child.obj if is_named else id(child.obj) in present
            )
            if not is_kept:
                self._replaced.add((node, key))

    def _note_state_slots(self, node: Node, now: Contents) -> None:
        """Note the attributes that a member's own state has, by their values or their names."""
        keys = self._state_keys[node] = {"param_groups"}
        if isinstance(node.obj, Optimizer) and type(node.obj).__module__.startswith("torch."):
            return
        state = self._state_of(node)
        if not isinstance(state, dict):
            return
        held = _ids_in(state)
        for name, value in now.attributes.items():
            is_named = name in state or name.lstrip("_") in state
            if is_named or (id(value) in held and not kinds.is_value(value)):
                keys.add(name)
                self._state_slots.append((node, name, value))

    def _look_at_tensors(self) -> None:
        """A module is saved whole once one of its tensors has changed."""
        for node in self._tensors:
            modules = [module for module in node.modules if module in self.reached]
            if any(module.is_changed for module in modules):
                continue
            if node.checksum is not None and not self._has_other_data(node):
                continue
            if node.is_shared:
                self._lose_shared(node)
            elif modules and encode.is_plain(self._state_of(modules[0])):
                for module in modules:
                    module.is_changed = True
            else:
                node.is_changed = True
                self._add_patch(node, None)
        for node in self._tensors:
            is_saved = node.is_changed or any(module.is_changed for module in node.modules)
            if not (is_saved or node.is_shared):
                self.unchanged.append(node)

    def _add_aliases(self) -> None:
        """Note the tensors that have come to be another's twin, or have stopped being one.

        Both come of assigning to ``.data``.
        """
        moved = [node for node in self._tensors if node.memory != references.memory_of(node.obj)]
        if not moved:
            return
        # One that has stayed where it was comes first, so that the others are made to follow it.
        firsts: dict[Any, Node] = {}
        has_moved = set(moved)
        users_at_start = Counter(node.memory for node in self._baseline.nodes.values())
        for node in sorted(self._tensors, key=has_moved.__contains__):
            if memory := references.memory_of(node.obj):
                form = memory, node.obj.shape, node.obj.stride(), node.obj.dtype
                first = firsts.setdefault(form, node)
                if first is not node and node in has_moved:
                    twin = self.address_of(first)
                    self.patches.append({"at": self.address_of(node), "alias_of": twin})
                elif node in has_moved and node.memory and users_at_start[node.memory] > 1:
                    self.patches.append({"at": self.address_of(node), "alias_of": None})

    # Addresses

    def address_of(self, node: Node) -> Address:
        """Its address in the baseline, or if the loop has cut that way to it, another.

        A resume may rebuild by ``run.step`` what the loop replaced, so the cut way would lead to
        the replacement.
        """
        keys: list[Any] = []
        while node in self._routes and not self._has_its_address(node):
            node, key = self._routes[node]
            keys.append(key)
        return (*node.address, *reversed(keys))

    def _has_its_address(self, node: Node) -> bool:
        return all(
            (each.parent, each.key) not in self._replaced
            and each.parent.value_at(each.key) is each.obj
            for each in node.ancestry()
            if each.parent is not None
        )

    def label_of(self, node: Node, *keys: Any) -> str:
        return baselines.label((*self.address_of(node), *keys))

    def links(self, run_state: dict[str, Any]) -> list[tuple[Any, Any, Any]]:
        """Where a state has an object that a variable has too. Loading the state would part them.

        Each is a member's address and an attribute, or None and a path in ``run.state``, and then
        the reference to the object.
        """
        found: list[tuple[Any, Any, Any]] = []
        for node, name, value in self._state_slots:
            if (reference := self._reference_if_reached(value)) is not None:
                found.append((self.address_of(node), name, reference))
        for path, value in _mutable_parts(run_state):
            if (reference := self._reference_if_reached(value)) is not None:
                found.append((None, path, reference))
        return found

    def _reference_if_reached(self, value: Any) -> Any:
        if not isinstance(value, dict | list | set | deque | np.ndarray | torch.Tensor):
            return None
        node = self._baseline.nodes.get(id(value))
        if node is None:
            return self.describer.reference_to(value)
        if node not in self.reached or node.is_shared or node.is_ignored:
            return None
        return "old", self.address_of(node)

    # Describing it

    def _add_patch(self, node: Node, now: Contents | None) -> None:
        """Add the patch for what `node` holds `now`, or without that, for its data."""
        patch: Patch = {}
        if now is None:
            self._add_data(node, patch)
        else:
            self._add_attributes(node, now.attributes, patch)
            if now.entries is not None:
                self._add_entries(node, now.entries, patch)
            elif now.items is not None and not node.is_shared:
                self._add_items(node, now.items, patch)
        if patch:
            if any(isinstance(each.obj, set) for each in list(node.ancestry())[1:]):
                self._lose(node, None, "has changed, and is in a set, which has no fixed order")
            self.patches.append({"at": self.address_of(node), **patch})

    def _add_data(self, node: Node, patch: Patch) -> None:
        obj = node.obj
        data: Any = None
        if node.kind is Kind.ITERATOR:
            if not node.checksum[1] and self._passes_on(obj):
                return
            data = iterators.place(obj)
        elif node.kind is Kind.TABLE:
            data = tables.describe(obj, self.describer.old_columns)
        elif isinstance(obj, kinds.IN_MEMORY_FILES) and obj.closed:
            return
        elif type(obj) is list:
            self._add_items(node, obj, patch)
            return
        else:
            data = _plain_data(obj)
        if data is None:
            why = NO_POSITION if node.kind is Kind.ITERATOR else "whose contents can't be saved"
            self._lose(node, None, f"is a {type(obj).__name__}, {why}")
            return
        patch["data"] = data
        self._count(node, None, [data])
        if node.number is not None:
            patch["built"] = {None: node.number}

    def _passes_on(self, iterator: Any) -> bool:
        """Whether a stateful loader that is saved has the whole of this iterator's position."""
        inner = set(map(id, iterators.passed_on(iterator)))
        saved = {id(naming.iterator_of(node.obj)): node for node in self._baseline.members}
        if not inner or not inner <= saved.keys():
            return False
        for key in inner:
            self.loaders_in_use.add(saved[key])
            self._reach(saved[key])
        return True

    def _add_attributes(self, node: Node, now: Mapping[str, Any], patch: Patch) -> None:
        in_state = self._state_keys.get(node, set())
        differences = _differences(node.held.attributes, now)
        if node.is_taken_in:  # a resume may build it with other settings
            differences += [(name, value) for name, value in now.items() if kinds.is_value(value)]
        changed = {
            name: value
            for name, value in differences
            if self._baseline.owns(node, name)
            if name not in in_state or kinds.is_value(value)
        }
        if node.kind is Kind.LAYER:
            changed = self._without_parts(node, changed, patch)
            self._add_order(node, patch)
        elif node.modules:
            changed.pop(kinds.REQUIRES_GRAD, None)  # its module's extras have that
        for name, value in changed.items():
            if value is not ABSENT:
                self._set(node, name, value, patch)
            elif node.parent is not None:
                patch.setdefault("deleted", []).append(name)
        for name in in_state & patch.get("built", {}).keys():
            del patch["built"][name]  # a fork goes by the rules for the state that has it

    def _add_entries(self, node: Node, now: Mapping[Any, Any], patch: Patch) -> None:
        then = node.held.entries or {}
        for key, value in _differences(then, now):
            if not self._baseline.owns(node, (key,)):
                continue
            try:
                described = self.describer.describe(key)
            except Unsaveable as error:
                self._lose(node, None, f"has as a key {error}")
                continue
            if value is ABSENT:
                patch.setdefault("deleted", []).append([described])
            else:
                self._set(node, (key,), value, patch, described)
        expected = [key for key in then if key in now] + [key for key in now if key not in then]
        if not node.is_shared and not all(map(kinds.is_same, expected, now)):
            places = {key: position for position, key in enumerate(expected)}
            patch["order"] = [places[key] for key in now]

    def _set(
        self, node: Node, key: Any, value: Any, patch: Patch, described_key: Any = None
    ) -> None:
        """Add to `patch` that an attribute or an entry has a new value, if that can be said."""
        then = node.value_at(key)
        kind = kinds.kind_of(value)
        if id(value) not in self._baseline.nodes:
            if kind is Kind.HANDLE:
                return
            # The code will make such an iterator again, since it finds none.
            if kind is Kind.ITERATOR and then is None and self._passes_on(value):
                return
        first = len(self.describer.made)
        try:
            described = self.describer.describe(value)
        except Unsaveable as error:
            if not self._can_do_without(node, key):
                self._lose(node, key, f"holds {error}", value)
            return
        self._count(node, key, self._new_data(first))
        if isinstance(key, str):
            patch.setdefault("attributes", {})[key] = described
            if isinstance(node.obj, nn.Module) and key in naming.buffers(node.obj):
                patch.setdefault("buffers", []).append(key)
        else:
            patch.setdefault("entries", []).append([described_key, described])
        number = rebasing.number_in(then)
        if number is not None and (isinstance(key, str) or type(key[0]) in (str, int)):
            patch.setdefault("built", {})[key] = number
        elif node.kind is Kind.LAYER and rebasing.is_cache(then, value):
            patch.setdefault("caches", {})[key] = rebasing.numbers_in(node.held.attributes)

    def _can_do_without(self, node: Node, key: Any) -> bool:
        """Whether Python will raise if the value is missed, or compute it again."""
        is_unset = node.value_at(key) is ABSENT
        if node.parent is None:
            return is_unset or key not in node.obj.needed
        if node.kind is Kind.CALLABLE or node.is_taken_in:
            return is_unset
        declared = getattr(type(node.obj), key, None) if isinstance(key, str) else None
        return isinstance(declared, functools.cached_property)

    def _add_items(self, node: Node, now: Sequence[Any], patch: Patch) -> None:
        then = node.held.items or ()
        if len(now) == len(then) and then and all(map(kinds.is_same, now, then)):
            return
        first = len(self.describer.made)
        try:
            patch["items"] = [
                stretch if isinstance(stretch, tuple) else self.describer.describe_items(stretch)
                for stretch in _stretches(then, now)
            ]
            if layout := sets.layout_of(node.obj, now):
                patch["layout"] = layout
        except Unsaveable as error:
            self._lose(node, None, f"holds {error}")
        self._count(node, None, self._new_data(first))

    def _new_data(self, first: int) -> list[Any]:
        """The data in the entries from `first` on, unless they are of a module."""
        if any(isinstance(obj, nn.Parameter) for obj in self.describer.objects[first:]):
            return []
        return [entry.get("value") for entry in self.describer.made[first:]]

    def _count(self, node: Node, key: Any, data: Sequence[Any]) -> None:
        arrays = [each for each in data if isinstance(each, np.ndarray | torch.Tensor)]
        if arrays and not (key is None and isinstance(node.obj, nn.Parameter)):
            name = self.label_of(node) if key is None else self.label_of(node, key)
            self.sizes[name] += sum(_nbytes(each) for each in arrays)

    # A module's structure

    def _without_parts(self, node: Node, changed: dict[str, Any], patch: Patch) -> dict[str, Any]:
        """Return those of a layer's changes that are saved as any object's attributes are.

        Its other new children, parameters and hooks are taken into the baseline.
        """
        layer = node.obj
        parts = {name: value for name, value in changed.items() if _is_part(node, name, value)}
        are_saved = bool(parts) and self._can_save_parts(node, parts)
        if are_saved:
            patch["new_layers"] = {name: describe_part(layer, name) for name in parts}
            self._replaced_parts += [(node, name) for name in parts]
        # Layers that only trade places can be put back in any model.
        is_rebuilt = not are_saved and not all(self._is_swap(node, *each) for each in parts.items())
        rest = {}
        for name, value in changed.items():
            if naming.is_saved_buffer(layer, name):
                for module in self._baseline.modules_around(node):
                    module.is_changed = True
            elif name in parts and is_rebuilt:
                self._take_in_part(node, name, value)
            elif value is True and "hook" in name:
                # Transformers adds hooks when it first needs them. It will again, without its flag.
                self._has_dropped_flag = True
            elif not (value is ABSENT and _was_lazy(node)):
                rest[name] = value
        return rest

    def _add_order(self, layer: Node, patch: Patch) -> None:
        children = dict(naming.children(layer.obj).items())
        then = layer.held.attributes
        expected = [name for name in then if name in children]
        expected += [name for name in children if name not in then]
        if expected != list(children):
            patch["children"] = list(children)

    def _is_swap(self, node: Node, name: str, value: Any) -> bool:
        is_old = node.value_at(name) is not ABSENT and id(value) in self._baseline.nodes
        return is_old and not _is_hook(name)

    def _can_save_parts(self, node: Node, parts: Mapping[str, Any]) -> bool:
        """Whether a resume can put these in a layer by itself.

        Not in a tracked model, nor in one that the code may build by ``run.step``, since other
        objects are then built on the user's own layers. And not if the change is more than its
        attributes show, as with pruning, which takes a parameter away and computes it.
        """
        if self._baseline.is_in_tracked(node) or self._baseline.program.builds_by_step:
            return False
        if node.new_parts or _was_lazy(node):
            return False
        for name, value in parts.items():
            then = node.value_at(name)
            is_taken_away = isinstance(then, nn.Parameter) and not isinstance(value, nn.Parameter)
            if _is_hook(name) or is_taken_away:
                return False
            if sharding.is_dtensor(then):  # FSDP puts the whole in a shard's place, and back again
                return False
        try:
            self.describer.describe_items(value for value in parts.values() if value is not ABSENT)
        except Unsaveable:
            return False
        return True

    def _take_in_part(self, node: Node, name: str, value: Any) -> None:
        is_lazy = _was_lazy(node)
        if not is_lazy:
            predecessor = self._baseline.nodes.get(id(node.value_at(name)))
            key = name.partition(".")[0]
            node.new_parts = {key: None if _is_hook(name) else predecessor, **node.new_parts}
        self._replaced.discard((node, name))
        self.is_stale = True
        for new in self._baseline.replace(node, name, value, takes_in=not is_lazy)[:1]:
            self._reach(new)

    def _add_parts(self, node: Node) -> None:
        names = sorted(node.new_parts.keys() - ({HOOKS} if self._has_dropped_flag else set()))
        if not names:
            return
        address = self.address_of(node)
        patch: Patch = {"at": address, "parts": {k: describe_part(node.obj, k) for k in names}}
        for name in names:
            predecessor = node.new_parts[name]
            if predecessor not in self.reached or predecessor.obj is node.value_at(name):
                continue
            if self.address_of(predecessor) == (*address, name):
                what = "was replaced in the loop, which has kept the old one. Keep a deep copy"
                self.losses.append(Loss(self.label_of(node, name), what))
            patch.setdefault("replaced", {})[name] = self.address_of(predecessor)
        self.patches.append(patch)

    # What can't be saved

    def _lose_shared(self, node: Node) -> None:
        layers = [each for each in node.ancestry() if each.kind is Kind.LAYER]
        name = self.label_of(layers[-1] if layers else node)
        what = (
            "was trained, but it was made before this call, so trials share it and it can't be "
            "rolled back. Build it inside the objective, or name it in run.track"
        )
        if Loss(name, what) not in self.losses:
            self.losses.append(Loss(name, what))

    def _lose(self, node: Node, key: Any, what: str, value: Any = None) -> None:
        """Note a loss in `node`, or under one of its keys."""
        if key is None and node.parent is not None:
            holder, key = self._routes.get(node, (node.parent, node.key))
            value = node.obj
        else:
            holder = node
        name = self.label_of(holder, key)
        is_rebuildable = callable(value) and hasattr(value, "__name__")
        has_loader = any(each.is_member and each.is_tracked for each in holder.ancestry())
        if not (is_rebuildable or has_loader) or not encode.is_plain(key):
            self.losses.append(Loss(name, what))
            return
        doubt = {"at": self.address_of(holder), "key": key, "name": name, "what": what}
        looks = {"then": looks_of(holder.value_at(key)), "now": looks_of(value)}
        self.doubts.append({**doubt, **looks})


def looks_of(value: Any) -> str:
    """What tells whether a value was rebuilt: its class, and a function's name and code."""
    name = getattr(value, "__name__", "") if callable(value) else ""
    code = getattr(value, "__code__", None)
    body = baselines.code_key(code, {}) if code else ""
    return f"{type(value).__name__} {name} {body}"


def describe_part(layer: nn.Module, name: str) -> str:
    """A layer's child, parameter or hooks in words, to tell whether a resume has rebuilt them."""
    held = kinds.contents(layer, Kind.LAYER).attributes
    if name == HOOKS:
        return f"{sum(key.startswith(f'{HOOKS}.') for key in held)} hooks"
    part = held.get(name)
    if isinstance(part, nn.Module):
        return _describe_layer(part)
    return "a parameter" if isinstance(part, nn.Parameter) else "nothing"


def _describe_layer(layer: nn.Module) -> str:
    """Its class, and those of the layers in it. Their settings and weights are restored."""
    inner = ", ".join(map(_describe_layer, layer.children()))
    return f"{type(layer).__name__}({inner})"


def _is_hook(name: str) -> bool:
    return name.startswith(f"{HOOKS}.")


def _is_part(layer: Node, name: str, value: Any) -> bool:
    """Whether a layer has, or had, a child, a parameter or a hook under that name."""
    both = layer.value_at(name), value
    return _is_hook(name) or any(isinstance(each, nn.Module | nn.Parameter) for each in both)


def _was_lazy(node: Node) -> bool:
    """A lazy layer drops its hooks as it first runs, and does so again after a resume."""
    return isinstance(node.obj, LazyModuleMixin) or "_initialize_hook" in node.held.attributes


def _are_identical(now: Contents, then: Contents) -> bool:
    if not _hold_the_same(now.attributes, then.attributes):
        return False
    if now.entries is not None and then.entries is not None:
        return _hold_the_same(now.entries, then.entries)
    if now.items is not None and then.items is not None:
        return len(now.items) == len(then.items) and all(map(operator.is_, now.items, then.items))
    return True


def _hold_the_same(now: Mapping[Any, Any], then: Mapping[Any, Any]) -> bool:
    return (
        len(now) == len(then)
        and all(map(operator.is_, now.values(), then.values()))
        and all(map(operator.is_, now, then))
    )


def _differences(then: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """Each key whose value differs, with its value now, or with ABSENT."""
    found = [(k, v) for k, v in list(now.items()) if not kinds.is_same(v, then.get(k, ABSENT))]
    return found + [(key, ABSENT) for key in then if key not in now]


def _stretches(then: Sequence[Any], now: Sequence[Any]) -> list[Any]:
    """`now` as lists of new items, and ``("kept", start, stop)`` for stretches of `then`."""
    if len(now) >= len(then) and all(map(operator.is_, then, now)):
        return [("kept", 0, len(then)), list(now[len(then) :])]
    places = {id(item): at for at, item in enumerate(then) if type(item) not in kinds.NUMBERS}
    found: list[Any] = []
    for item in now:
        place = places.get(id(item))
        last = found[-1] if found else None
        if place is None and isinstance(last, list):
            last.append(item)
        elif place is None:
            found.append([item])
        elif isinstance(last, tuple) and last[2] == place:
            found[-1] = ("kept", last[1], place + 1)
        else:
            found.append(("kept", place, place + 1))
    return found


def _plain_data(obj: Any) -> Any:
    """All the values in a tensor, an array or an object of a compiled class, or None."""
    data: Any
    if isinstance(obj, torch.Tensor):
        is_subclass = checksums.is_dense(obj) and not sharding.is_dtensor(obj)
        data = obj.detach().as_subclass(torch.Tensor) if is_subclass else obj.detach()
    elif isinstance(obj, np.ndarray):
        data = np.asarray(obj)
    elif isinstance(obj, kinds.BUFFERS):
        data = bytes(obj)
    elif hasattr(obj, "__setstate__"):
        reduced = obj.__reduce_ex__(4)
        data = reduced[2] if len(reduced) > 2 else None
        if not encode.is_plain(data) and hasattr(obj, "state"):  # NumPy's bit generators
            data = obj.state
    else:
        return None
    return data if encode.is_plain(data) else None


def _nbytes(array: Any) -> int:
    return int((array.size if isinstance(array, np.ndarray) else array.numel()) * array.itemsize)


def _ids_in(state: Any, depth: int = 3) -> set[int]:
    """The ids of a state, and of the values in its dicts."""
    found = {id(state)}
    if isinstance(state, dict) and depth:
        found = found.union(*(_ids_in(value, depth - 1) for value in state.values()))
    return found


def _mutable_parts(state: Any, path: trees.Path = ()) -> Iterator[tuple[trees.Path, Any]]:
    """Each container and array in ``run.state``, before those inside it."""
    for key, value in trees.items(state):
        if not kinds.is_value(value) and len(path) < 8:
            yield (*path, key), value
            if isinstance(value, dict | list):
                yield from _mutable_parts(value, (*path, key))
