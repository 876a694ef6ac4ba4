"""Apply a checkpoint's patches to the objects that the code before the loop has built again."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trialstore._errors import RestoreError
from trialstore._torch.base import attributes, naming, references
from trialstore._torch.forks.rebasing import Rebaser, number_in
from trialstore._torch.graph import baseline as baselines
from trialstore._torch.graph import iterators, kinds
from trialstore._torch.graph.baseline import Address, Baseline, Node
from trialstore._torch.graph.kinds import ABSENT, INSIDE, Kind
from trialstore._torch.graph.rebuild import Missing, Rebuilder, put_entries, put_items
from trialstore._torch.graph.survey import Loss, Patch, describe_part, looks_of

REBUILD = (
    "Make the same change before the loop too, once it is due: `if run.step >= 5: change()` for "
    "one made in step 5"
)


class Gone(Missing):
    """An address starts at a variable that the code no longer has, or leads to what is ignored."""


class Finder:
    """Finds objects by their addresses in a baseline.

    Args:
        known: Nodes by the addresses that they were saved under, for a restore of only those.
    """

    def __init__(self, baseline: Baseline, known: Mapping[Address, Node] | None = None) -> None:
        self._baseline = baseline
        self._known = known
        self.is_in_run = known is None

    def node_at(self, address: Address) -> Node:
        """Raises `Missing` if there is none."""
        holder, key = self._slot_at(address)
        return holder if key is None else self._child(holder, key, address)

    def value_at(self, address: Address) -> Any:
        """Raises `Missing` if there is none."""
        holder, key = self._slot_at(address)
        if key is None:
            return holder.obj
        holder = _holder_of(self._baseline, holder, key)
        if key == INSIDE and holder.value_at(key) is ABSENT:
            return holder.obj
        if holder.value_at(key) is ABSENT:
            raise Missing(f"{baselines.label(address)}, which is not there before the loop")
        return holder.value_at(key)

    def _slot_at(self, address: Address) -> tuple[Node, Any]:
        """The node that holds what is at `address`, and the key; or that node itself, and None."""
        node, keys = self._start(address)
        for key in keys[:-1]:
            node = self._child(node, key, address)
        return node, keys[-1] if keys else None

    def _start(self, address: Address) -> tuple[Node, Address]:
        if self._known is not None:
            for length in range(len(address), 1, -1):
                if address[:length] in self._known:
                    return self._known[address[:length]], address[length:]
            raise Gone(baselines.label(address))
        # A variable may have moved to another function, or be tracked now, or no longer.
        roots = sorted(self._baseline.roots, key=lambda root: root.key != address[0])
        if len(address) == 1 and roots[0].key == address[0]:
            return roots[0], ()
        for root in roots:
            if len(address) > 1 and root.value_at(address[1]) is not ABSENT:
                return root, address[1:]
        raise Gone(f"{baselines.label(address)}, which is not there before the loop")

    def _child(self, holder: Node, key: Any, address: Address) -> Node:
        holder = _holder_of(self._baseline, holder, key)
        if holder.is_ignored or self._baseline.is_ignored(holder, key):
            raise Gone(f"{baselines.label(address)}, which is ignored")
        value = holder.value_at(key)
        if key == INSIDE and value is ABSENT:
            return holder  # it was saved in a wrapper, and has none now
        if id(value) not in self._baseline.nodes:
            error = Gone if holder.is_shared else Missing
            raise error(f"{baselines.label(address)}, which is not there before the loop")
        return self._baseline.nodes[id(value)]


def _holder_of(baseline: Baseline, node: Node, key: Any) -> Node:
    """The layer inside `node`, if that is a wrapper which was not there when `key` was saved."""
    if node.kind is Kind.LAYER and key != INSIDE and INSIDE in node.held.attributes:
        return baseline.nodes[id(node.value_at(INSIDE))]
    return node


class Patcher:
    """Restores what a survey found.

    Args:
        saved: The patches, the objects that the loop made, and the rest of what was found.
        rebaser: Fits a parent's numbers to a fork. None for any other resume.

    Attributes:
        losses: What could not be put back.
    """

    def __init__(
        self,
        baseline: Baseline,
        finder: Finder,
        saved: Mapping[str, Any],
        device_for: Callable[[str], torch.device],
        rebaser: Rebaser | None = None,
    ) -> None:
        self.losses: list[Loss] = []
        self.rebuilder = Rebuilder(
            saved.get("made", ()),
            baseline,
            finder.value_at,
            device_for,
            is_fork=rebaser is not None,
        )
        self._baseline = baseline
        self._finder = finder
        self._saved = saved
        self._rebaser = rebaser

    def _found(self, records: str) -> Iterator[tuple[Node, Patch]]:
        """Each saved record of that kind, with the node that it is about."""
        for record in self._saved.get(records, ()):
            try:
                node = self._finder.node_at(record["at"])
            except Gone:
                continue
            except Missing:
                if self._rebaser is None:  # a fork may be built without it
                    what = f"was changed by the loop, and is not there before it. {REBUILD}"
                    self.losses.append(Loss(baselines.label(record["at"]), what))
                continue
            if not node.is_ignored:
                yield _holder_of(self._baseline, node, None), record

    def apply(self) -> None:
        """Apply the patches. This comes before the members load their own states."""
        found = list(self._found("patches"))
        for node, patch in found:
            if not self._finder.is_in_run:
                self._check_callers_layers(node, patch)
            elif "alias_of" in patch and node.kind is Kind.TENSOR and not node.is_shared:
                node.obj.data = node.obj.data.clone()  # it has left the memory that it was built in
        # Views and tables are rebuilt from old objects, which must have their data by then.
        for node, patch in found:
            if "data" in patch and not node.is_shared:
                self._put_data(node, patch)
        for node, patch in found:
            self._put_attributes(node, patch)
            if node.held.entries is not None:
                self._put_entries(node, patch)
            if "items" in patch and not node.is_shared:
                self._put_items(node, patch)
        for node, patch in found:
            self._check_parts(node, patch)
            if patch.get("alias_of") and self._finder.is_in_run and not node.is_shared:
                self._put_alias(node, patch["alias_of"])

    def _put_data(self, node: Node, patch: Patch) -> None:
        data = patch["data"]
        name = baselines.label(patch["at"])
        if self._rebaser and "built" in patch and node.number is not None:
            then = patch["built"][None]
            data = self._rebaser.rebase(name, data, then, node.number, _is_attribute(node))
        node.is_changed = True
        if node.kind is Kind.TABLE:
            try:
                self.rebuilder.fill_table(node.obj, data)
            except Missing as error:
                self.losses.append(Loss(name, f"needs {error}"))
        elif not _fill(node, data):
            kind = type(node.obj).__name__
            self.losses.append(Loss(name, f"is a {kind} that can't take what it was saved with"))

    def _values(self, node: Node, patch: Patch, pairs: Any) -> Iterator[tuple[Any, Any]]:
        """Rebuild the values of the keys that are the trial's own."""
        for key, described in pairs:
            if not self._baseline.owns(node, key):
                continue
            name = baselines.label((*patch["at"], key))
            try:
                value = self.rebuilder.rebuild(described, name)
            except Missing as error:
                if node.parent is not None or key in node.obj.needed:
                    self.losses.append(Loss(name, f"needs {error}"))
                continue
            now = number_in(node.value_at(key))
            if self._rebaser and key in patch.get("built", ()) and now is not None:
                then = patch["built"][key]
                value = self._rebaser.rebase(name, value, then, now, _is_attribute(node))
            yield key, value

    def _put_attributes(self, node: Node, patch: Patch) -> None:
        # Outside a run, the caller has built the layers, and may have an optimizer on them.
        built = () if self._finder.is_in_run else patch.get("new_layers", ())
        pairs = [pair for pair in patch.get("attributes", {}).items() if pair[0] not in built]
        values = dict(self._values(node, patch, pairs))
        if node.parent is None:
            if values:
                node.obj.write({name: values[name] for name in values if name in node.obj.known})
            return
        for name, value in values.items():
            if node.kind is Kind.TENSOR and name == kinds.REQUIRES_GRAD:
                node.obj.requires_grad_(value)
            elif node.kind is Kind.TENSOR and name == kinds.HOOKS:
                if value != node.value_at(name):
                    what = f"was changed in the loop to {value} hooks. {REBUILD}"
                    self.losses.append(Loss(baselines.label((*patch["at"], name)), what))
            elif name in patch.get("buffers", ()):
                node.obj.register_buffer(name, value, persistent=False)
            else:
                attributes.put(node.obj, name, value)
        for name in patch.get("deleted", ()):
            if isinstance(name, str) and self._baseline.owns(node, name):
                attributes.remove(node.obj, name)
        if "children" in patch and node.kind is Kind.LAYER:
            _put_in_order(naming.children(node.obj), patch["children"])
        for name, numbers in patch.get("caches", {}).items():
            if self._rebaser:
                self._rebaser.watch_cache(baselines.label(patch["at"]), node.obj, name, numbers)

    def _put_entries(self, node: Node, patch: Patch) -> None:
        mapping = node.obj
        base = attributes.dict_base(mapping)
        name = baselines.label(patch["at"])
        deleted = [key[0] for key in patch.get("deleted", ()) if not isinstance(key, str)]
        entries = patch.get("entries", ())
        try:
            deleted = self.rebuilder.rebuild_items(deleted, name)
            keys = self.rebuilder.rebuild_items([key for key, _ in entries], name)
        except Missing as error:
            self.losses.append(Loss(name, f"needs {error}"))
            return
        for key in deleted:
            if key in mapping and self._baseline.owns(node, (key,)):
                base.__delitem__(mapping, key)
        pairs = [((key,), value) for key, (_, value) in zip(keys, entries, strict=True)]
        put_entries(mapping, [(key[0], value) for key, value in self._values(node, patch, pairs)])
        if len(patch.get("order", ())) == len(mapping) and not node.is_shared:
            items = list(base.items(mapping))
            base.clear(mapping)
            put_entries(mapping, [items[place] for place in patch.get("order", ())])

    def _put_items(self, node: Node, patch: Patch) -> None:
        name = baselines.label(patch["at"])
        old = node.held.items or ()
        items: list[Any] = []
        try:
            for stretch in patch["items"]:
                if isinstance(stretch, tuple):
                    items += old[stretch[1] : stretch[2]]
                else:
                    items += self.rebuilder.rebuild_items(stretch, name)
        except Missing as error:
            self.losses.append(Loss(name, f"needs {error}"))
            return
        node.is_changed = True
        put_items(node.obj, items, patch.get("layout"))

    def _check_callers_layers(self, node: Node, patch: Patch) -> None:
        for name, saved in patch.get("new_layers", {}).items():
            now = _describe_now(node, name)
            if now != saved:
                raise RestoreError(
                    f"Cannot restore {baselines.label((*patch['at'], name))}: training changed it "
                    f"to {saved}, and the given model has {now}. Make the same change first."
                )

    def _put_alias(self, node: Node, address: Address) -> None:
        with suppress(Missing):  # it is ignored now, or a fork is built without it
            twin = self._finder.value_at(address)
            if isinstance(twin, torch.Tensor) and twin.shape == node.obj.shape:
                node.obj.data = twin.data

    def _check_parts(self, node: Node, patch: Patch) -> None:
        for name, then in patch.get("parts", {}).items():
            now = _describe_now(node, name)
            if name in patch.get("replaced", ()):
                with suppress(Missing):
                    if self._finder.value_at(patch["replaced"][name]) is node.value_at(name):
                        now = "the old one"
            if now != then and self._baseline.owns(node, name):
                what = f"was changed in the loop to {then}, and is now {now}. {REBUILD}"
                self.losses.insert(0, Loss(baselines.label((*node.address, name)), what))

    def relink(self, run_state: dict[str, Any]) -> None:
        """After the members and ``run.state`` have loaded: share again what was shared."""
        for at, key, described in self._saved.get("links", ()):
            try:
                value = self.rebuilder.rebuild(described, "")
                if at is None:
                    _put_in_state(run_state, key, value)
                else:
                    attributes.put(self._finder.node_at(at).obj, key, value)
            except (Missing, LookupError):
                continue  # the other holder is gone, so there is nothing to share it with

    def unresolved_doubts(self) -> Iterator[Loss]:
        """After the members have loaded: what was not saved, and has not been rebuilt either."""
        for node, doubt in self._found("doubts"):
            if self._baseline.owns(node, doubt["key"]) and not self._is_rebuilt(node, doubt):
                yield Loss(doubt["name"], f"{doubt['what']}. {REBUILD}")

    def _is_rebuilt(self, holder: Node, doubt: Mapping[str, Any]) -> bool:
        """Whether the user's own code has seen to a value that could not be saved."""
        then = holder.value_at(doubt["key"])
        now = baselines.value_in(holder.now(), doubt["key"])
        if not kinds.is_same(now, then):
            return True  # by a load_state_dict
        if looks_of(now) == doubt["now"] and (doubt["now"] != doubt["then"] or callable(now)):
            return _has_no_closure(now) or doubt["now"] != doubt["then"]  # by run.step
        node = self._baseline.nodes.get(id(now))
        if node is None or node.checksum is None:
            return node is not None and node.is_ignored
        return bool(baselines.checksum(node) != node.checksum)


def _has_no_closure(function: Any) -> bool:
    return not getattr(function, "__closure__", None) and not getattr(function, "__defaults__", 0)


def _is_attribute(node: Node) -> bool:
    """Whether a fork treats the numbers in it as a model's attributes, and not as variables."""
    return any(each.is_tracked or each.kind is Kind.LAYER for each in node.ancestry())


def _describe_now(node: Node, name: str) -> str:
    """The part that a layer has under that name, in words."""
    return describe_part(node.obj, name) if node.kind is Kind.LAYER else "nothing"


def _put_in_order(children: Any, names: Sequence[str]) -> None:
    for name in names:
        if name in children:
            children[name] = children.pop(name)


def _put_in_state(state: Any, path: Address, value: Any) -> None:
    for key in path[:-1]:
        state = state[key]
    state[path[-1]] = value


def _fill(node: Node, data: Any) -> bool:
    """Give an object the saved data in place, and say whether it could take that."""
    live = node.obj
    if node.kind is Kind.TENSOR:
        if not isinstance(data, torch.Tensor):
            return False
        if not references.fill(live, data):
            with torch.inference_mode(live.is_inference()):
                live.data = data.to(live.device)
    elif node.kind is Kind.ARRAY:
        if not isinstance(data, np.ndarray) or live.shape != data.shape:
            return False
        if live.flags.writeable:  # otherwise it is a view of one that has its own patch
            live[...] = data
    elif node.kind is Kind.ITERATOR:
        return iterators.advance(live, data)
    elif isinstance(live, bytearray):
        live[:] = data
    elif isinstance(live, array.array):
        live[:] = array.array(live.typecode, data)
    elif hasattr(live, "__setstate__"):
        live.__setstate__(data)
    else:
        return False
    return True
