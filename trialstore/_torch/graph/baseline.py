"""Note what every object that a loop can reach holds as the loop starts."""

from __future__ import annotations

import queue
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

from trialstore._errors import MisuseError
from trialstore._frames import bytecode
from trialstore._torch.base import naming, references
from trialstore._torch.forks import rebasing
from trialstore._torch.graph import checksums, iterators, kinds, tables
from trialstore._torch.graph.kinds import ABSENT, INSIDE, Contents, Kind
from trialstore._torch.graph.preexisting import Program
from trialstore._torch.objects import stateful

# A root's name, and then a key for each step from there. A key is an attribute's name, an item's
# index, or for a dict's entry, its key in a tuple.
Address = tuple[Any, ...]

TRACKED = "run.track"  # the name of the root that has the tracked objects
LOOPING = ""  # and of the one that has the variables of the function that loops
_WORDS = re.compile(r"[\w .-]*")
_MANY_NUMBERS = 64  # a list of at least so many numbers is watched by its checksum alone
SHORTEST_SECRET = 8
_MANY_ROWS = 1000  # in a longer container, a tuple of values counts as one value
# A tracked model may point to the trainer that drives it, which its adapter saves.
_DRIVERS = frozenset({"lightning.pytorch", "pytorch_lightning", "transformers", "accelerate"})
# The modules of the functions that make an EMA's update, and that `torch.no_grad()` wraps with.
_TORCHS_FACTORIES = ("torch.optim.swa_utils", "torch.utils._contextlib")
_NO_PARTS: Mapping[str, Any] = MappingProxyType({})


@dataclass
class Root:
    """A set of named values from which objects are reached, such as a function's variables.

    Attributes:
        name: What starts the addresses that lead from it.
        read: Gives the values that matter to the loop.
        write: Sets some of them.
        read_all: Gives the others too. Only their names are of use.
        known: The names that it may have.
        needed: The names that the code is sure to depend on.
        shared: The names whose values outlive the run, so that a change to one is not saved.
    """

    name: str
    read: Callable[[], Mapping[str, Any]]
    write: Callable[[Mapping[str, Any]], None]
    read_all: Callable[[], Mapping[str, Any]] = dict
    known: Collection[str] = ()
    needed: Collection[str] = ()
    shared: Collection[str] = ()


class Node:
    """One object, and what it held as the loop began."""

    __slots__ = (
        "_entry_lists",
        "checksum",
        "children",
        "held",
        "is_changed",
        "is_ignored",
        "is_member",
        "is_shared",
        "is_taken_in",
        "is_tracked",
        "is_watched",
        "key",
        "kind",
        "memory",
        "modules",
        "new_parts",
        "number",
        "obj",
        "parent",
        "summary",
    )

    def __init__(self, obj: Any, parent: Node | None, key: Any) -> None:
        self.obj = obj
        self.parent = parent
        self.key = key
        self.kind = kinds.kind_of(obj)
        self.held = Contents({})
        self.children: list[tuple[Any, Node]] = []
        self._entry_lists: dict[str, list[Any]] | None = None
        self.checksum: Any = None  # of data that `held` does not show
        self.memory = references.memory_of(obj)
        self.number: float | None = None  # for a tensor of one float, its value
        self.summary: Any = None  # its part of a fingerprint, once that has been worked out
        self.is_changed = False  # its data has been seen to change; or a module is saved whole
        self.is_shared = False
        self.is_watched = True  # if it is shared: something in it is the trial's own
        self.is_ignored = False
        self.is_member = False
        self.is_tracked = False
        self.modules: tuple[Node, ...] = ()  # for a tensor, the members whose states have it
        # For a layer: the parts that a resume must put in it again, each with its predecessor.
        self.new_parts: Mapping[str, Node | None] = _NO_PARTS
        self.is_taken_in = False  # it is such a part, or a layer in one

    def ancestry(self) -> Iterator[Node]:
        """Itself, and then each object on the way back to its root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    @property
    def address(self) -> Address:
        return tuple(reversed([node.key for node in self.ancestry()]))

    def now(self) -> Contents:
        """What the object holds now."""
        if self.parent is None:
            return Contents(self.obj.read())
        return kinds.contents(self.obj, self.kind)

    def value_at(self, key: Any) -> Any:
        """What it held under `key`, or ABSENT."""
        if isinstance(key, tuple) and len(key) == 2:
            if self._entry_lists is None:
                entries = self.held.entries or {}
                self._entry_lists = {"key": list(entries), "value": list(entries.values())}
            return value_in(Contents({}, items=self._entry_lists[key[0]]), key[1])
        return value_in(self.held, key)


def value_in(held: Contents, key: Any) -> Any:
    """The value under one key of an address, or ABSENT."""
    if isinstance(key, str):
        return held.attributes.get(key, ABSENT)
    if isinstance(key, int):
        items = held.items or ()
        return items[key] if -len(items) <= key < len(items) else ABSENT
    entries = held.entries or {}
    if len(key) == 1:
        return entries.get(key[0], ABSENT)
    part, index = key
    found = list(entries if part == "key" else entries.values())
    return found[index] if index < len(found) else ABSENT


def follow(obj: Any, keys: Address) -> Any:
    """What those keys of an address lead to from `obj` now, or ABSENT."""
    for key in keys:
        obj = value_in(kinds.contents(obj, kinds.kind_of(obj)), key)
    return obj


def _is_plain_key(key: Any) -> bool:
    return kinds.is_value(key) or (type(key) is tuple and all(map(_is_plain_key, key)))


def slots(held: Contents, from_the_end: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each value in `held`, with its key for an address."""
    yield from held.attributes.items()
    if held.items:
        yield from enumerate(held.items, -len(held.items) if from_the_end else 0)
    for index, (key, value) in enumerate((held.entries or {}).items()):
        if _is_plain_key(key):
            yield (key,), value
        else:
            yield ("key", index), key
            yield ("value", index), value


def label(address: Address) -> str:
    """An address as users write it in ``ignore``, such as ``agent.memory`` or ``models.0``."""
    keys = [str(key[-1] if isinstance(key, tuple) else key) for key in address[1:] if key != INSIDE]
    return ".".join(key if _WORDS.fullmatch(key) else "*" for key in keys)  # no URL or the like


def checksum(node: Node) -> Any:
    """What shows a change to the data in an object now, or None if it has no such data."""
    obj = node.obj
    if node.kind is Kind.TENSOR:
        return checksums.of_tensor(obj)
    if node.kind is Kind.ARRAY and node.held.items is None:
        return checksums.of_array(obj)
    if node.kind is Kind.TABLE:
        return tables.checksums_of(obj)
    if node.kind is Kind.ITERATOR:
        return iterators.position(obj), bool(iterators.passed_on(obj))
    if node.kind is Kind.OPAQUE and not node.held.attributes:
        return checksums.of_opaque(obj)
    return checksums.of_numbers(obj) if type(obj) is list and node.held.items is None else None


class Baseline:
    """The objects that can be reached from some roots, as they were when a loop began.

    The tracked objects are walked first, so that all that is in one has an address that starts
    with its name. Otherwise an object gets its shortest address.

    Attributes:
        roots: A node for each `Root`. The first is that of the tracked objects.
        nodes: The other nodes, by their objects' ids.
        members: The nodes of the objects that have a state of their own.
    """

    def __init__(self, roots: Sequence[Root], program: Program) -> None:
        self.program = program
        self.roots = [Node(root, None, root.name) for root in roots]
        self.nodes: dict[int, Node] = {}
        self.members: list[Node] = []
        self._preexisting = program.preexisting
        self._ignored_ids = set(map(id, program.untouched))
        self._ignored_slots: set[tuple[int, str]] = set()
        self._adopted: set[Node] = set()  # older than the run, but part of a tracked object
        self._added: dict[str, list[Node]] = {}  # by tracking in the loop, for each name
        self._texts: dict[Any, tuple[Node, Any]] | None = None
        self._settings: dict[int, tuple[Node, Any]] | None = None
        for name in program.ignore:
            self._ignore(name)
        self._settle(self._walk(self.roots[:1], self.roots[1:]))

    # Walking

    def _walk(self, *groups: Iterable[Node]) -> list[Node]:
        """Look into the nodes of each group in turn, and into all that they lead to."""
        walked: list[Node] = []
        # The order in a set or in an optimizer may differ between processes, so those come last.
        late: list[Node] = []
        for group in (*groups, late):
            pending = deque(group)
            while pending:
                node = pending.popleft()
                walked.append(node)
                for child in self._look_into(node):
                    is_unordered = child.key == "param_groups" or isinstance(child.obj, set)
                    if is_unordered and group is not late:
                        late.append(child)
                    else:
                        pending.append(child)
        return walked

    def _look_into(self, node: Node) -> Iterator[Node]:
        """Note what an object holds, and yield the nodes that are new."""
        if node.is_ignored or node.kind in (Kind.FIXED, Kind.HANDLE):
            return
        if node.is_shared and id(node.obj) not in self._preexisting.looked_into:
            return
        attributes, entries, items = node.now()
        if type(node.obj) is list and _are_many_numbers(node.obj):
            return
        if node.is_taken_in:
            attributes = {k: v for k, v in attributes.items() if not _is_setting(k, v)}
        node.held = Contents(
            dict(attributes),
            None if entries is None else dict(entries),
            None if items is None else tuple(items),
        )
        has_rows = len(entries or items or ()) > _MANY_ROWS
        if has_rows and entries is None and not attributes and _are_values(node.held.items or ()):
            return
        # Other trials append to a shared list, so what this one added is found from its end.
        for key, value in slots(node.held, from_the_end=node.is_shared):
            if kinds.is_value(value) or (has_rows and type(value) is tuple and _are_values(value)):
                continue
            child = self._link(node, key, value)
            if child is not None:
                yield child

    def _link(self, parent: Node, key: Any, value: Any) -> Node | None:
        """Note that `parent` holds `value`, and return the value's node if that is new."""
        child = self.nodes.get(id(value))
        is_new = child is None
        if child is None:
            child = self.nodes[id(value)] = self._new_node(value, parent, key)
        parent.children.append((key, child))
        return child if is_new else None

    def _new_node(self, obj: Any, parent: Node, key: Any) -> Node:
        node = Node(obj, parent, key)
        node.is_tracked = parent is self.roots[0]
        node.is_taken_in = parent.is_taken_in and node.kind is Kind.LAYER
        is_in_tracked = not node.is_tracked and self.is_in_tracked(parent)
        if not node.is_tracked:
            node.is_ignored = id(obj) in self._ignored_ids or self.is_ignored(parent, key)
            node.is_ignored |= is_in_tracked and _is_driver(obj)
        has_state = stateful.is_member(obj, node.is_tracked)
        if self.program.shares(obj):
            is_part = is_in_tracked and (has_state or _is_part_of_state(parent))
            node.is_shared = not (node.is_tracked or is_part or parent in self._adopted)
            if not node.is_shared:
                self._adopted.add(node)
        elif parent in self._adopted:
            self._adopted.add(node)
        if (
            node.kind is Kind.HANDLE
            and isinstance(obj, queue.Queue)
            and not self._has_threads(parent)
        ):
            node.kind = Kind.OBJECT  # it is only a container
        node.is_ignored |= kinds.is_read_only_map(obj)
        node.is_watched = not node.is_shared
        is_inner_layer = node.kind is parent.kind is Kind.LAYER and not parent.is_shared
        node.is_member = has_state and not (node.is_shared or node.is_ignored or is_inner_layer)
        return node

    def _has_threads(self, holder: Node) -> bool:
        is_named = any("Thread" in name for name in self.program.names)
        own = holder.held.attributes.values()
        return is_named or any(isinstance(value, threading.Thread) for value in own)

    def is_in_tracked(self, node: Node) -> bool:
        """Whether it is a tracked object, or lies in one."""
        if not self.roots[0].children:
            return False
        while node.parent is not None and not node.is_shared:
            node = node.parent
        return node is self.roots[0]

    def _settle(self, nodes: Sequence[Node]) -> None:
        """After a walk: decide which modules are saved whole, and take the others' checksums."""
        members = [node for node in nodes if node.is_member]
        self.members += members
        optimizers = [node.obj for node in self.members if isinstance(node.obj, Optimizer)]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        trained = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        for node in members:
            if node.kind is Kind.LAYER:
                self._claim_tensors(node, trained)
            elif isinstance(node.obj, SequentialLR | ChainedScheduler):
                self._leave_to_its_state(node.value_at("_schedulers"))
        for node in nodes:
            if node.parent is None or node.is_ignored:
                continue
            if not node.is_shared:
                if not any(module.is_changed for module in node.modules):
                    node.checksum = checksum(node)
                    node.number = rebasing.number_in(node.obj)
                if node.kind not in (Kind.FIXED, Kind.HANDLE) and node.parent.is_shared:
                    _watch(node)
            elif _is_weight(node):
                node.checksum = checksum(node)
                _watch(node)
            elif node.parent.parent is None and node.kind in (Kind.OBJECT, Kind.LAYER):
                _watch(node)  # such as `self`, in which the loop may store what it makes

    def _leave_to_its_state(self, schedulers: Sequence[Any]) -> None:
        """The state of a scheduler that combines others has theirs, and a fork fits them as one."""
        for scheduler in schedulers:
            node = self.nodes.get(id(scheduler))
            if node is not None and node.is_member and not node.is_tracked:
                self.members.remove(node)
                node.is_member = False
                node.is_ignored = True

    def _claim_tensors(self, member: Node, trained: Collection[int]) -> None:
        """Tell a module's tensors that its state has them."""
        member.is_changed |= member.is_tracked
        for tensor in stateful.saved_tensors(member.obj):
            node = self.nodes.get(id(tensor))
            if node is not None and not node.is_shared and member not in node.modules:
                node.modules += (member,)
                member.is_changed |= id(tensor) in trained

    # Changes that are taken into the baseline

    def track(self, name: str, obj: Any) -> None:
        """Take in an object that is tracked within the loop. A resume must build it beforehand."""
        root = self.roots[0]
        if root.value_at(name) is obj or not stateful.is_member(obj, is_tracked=True):
            return
        self._forget(self._added.pop(name, ()))
        known = self.nodes.get(id(obj))
        if known is not None and known.is_shared:
            self._forget([each for each in self.nodes.values() if known in each.ancestry()])
        self._added[name] = self.replace(root, name, obj)
        node = self.nodes[id(obj)]
        node.is_tracked = True
        if not node.is_member:
            node.is_member = True
            self.members.append(node)
        if node.kind is Kind.LAYER:
            self._claim_tensors(node, ())

    def replace(self, parent: Node, name: str, value: Any, takes_in: bool = False) -> list[Node]:
        """Go on as if `parent` had held `value` from the start. Returns the new nodes.

        With `takes_in`, a layer's settings count as changes, since a resume may build it otherwise.
        """
        attributes = {**parent.held.attributes, name: value}
        if value is ABSENT:
            del attributes[name]
        parent.held = parent.held._replace(attributes=attributes)
        parent.children = [(key, child) for key, child in parent.children if key != name]
        if value is ABSENT or kinds.is_value(value):
            return []
        child = self._link(parent, name, value)
        if child is not None:
            child.is_taken_in = takes_in and child.kind is Kind.LAYER
        nodes = self._walk([child] if child else [])
        for member in self.modules_around(parent):
            member.is_changed = True
            self._claim_tensors(member, ())
        self._settle(nodes)
        return nodes

    def release_parts(self, replaced: Collection[tuple[Node, str]]) -> None:
        """Have the replaced layers and parameters saved by themselves, since no module has them.

        `replaced` has each one's former parent, and the name that it had there.
        """
        modules = [node for node in self.members if node.kind is Kind.LAYER]
        layers_of = {module: set(map(id, module.obj.modules())) for module in modules}
        for module, layers in layers_of.items():
            if any(id(layer.obj) in layers for layer, _ in replaced):
                self._release_tensors(module)
        in_a_module = set().union(*layers_of.values())
        for layer, name in replaced:
            old = self.nodes.get(id(layer.value_at(name)))
            if old is None or old.kind is not Kind.LAYER or old.is_shared or old.is_ignored:
                continue
            if not (old.is_member or id(old.obj) in in_a_module):
                old.is_member = True
                old.is_changed = True
                self.members.append(old)
                self._claim_tensors(old, ())

    def _release_tensors(self, module: Node) -> None:
        """Tell the tensors that have left a module that its state no longer has them."""
        module.is_changed = True
        present = set(map(id, stateful.saved_tensors(module.obj)))
        for node in self.nodes.values():
            if module in node.modules and id(node.obj) not in present:
                node.modules = tuple(each for each in node.modules if each is not module)
                node.is_changed = True

    def modules_around(self, layer: Node) -> list[Node]:
        """The members whose state dicts take in a layer."""
        modules = (node for node in self.members if node.kind is Kind.LAYER)
        return [node for node in modules if any(each is layer.obj for each in node.obj.modules())]

    def _forget(self, nodes: Collection[Node]) -> None:
        gone = set(nodes)
        for node in gone:
            self.nodes.pop(id(node.obj), None)
        self.members = [node for node in self.members if node not in gone]
        self._texts = None
        self._settings = None

    # What is left alone

    def _ignore(self, dotted: str) -> None:
        first, *rest = dotted.split(".")
        roots = [node.obj for node in self.roots if first in node.obj.known]
        if not roots:
            raise MisuseError(
                f"ignore names {dotted!r}, but there is no variable {first!r} in the function that "
                "loops or in its callers. Give the variable's name, as in 'cache' or 'self.cache'."
            )
        for root in roots:
            holder: Any = root
            name = first
            value = root.read_all().get(first, ABSENT)
            for name in rest:
                holder = naming.unwrapped(value) if isinstance(value, nn.Module) else value
                held = kinds.contents(holder, kinds.kind_of(holder))
                found = (each for key, each in slots(held) if label((None, key)) == name)
                value = next(found, ABSENT)
            self._ignored_slots.add((id(holder), name))
            self._ignored_ids.add(id(value))

    def is_ignored(self, holder: Node, key: Any) -> bool:
        """Whether ``ignore`` names what `holder` has under `key`."""
        if not self._ignored_slots:
            return False
        return (id(holder.obj), label((None, key)).partition(".")[0]) in self._ignored_slots

    def owns(self, holder: Node, key: Any) -> bool:
        """Whether what `holder` has under `key` is the trial's own, and is not ignored."""
        if holder.is_ignored or self.is_ignored(holder, key):
            return False
        is_shared = holder.is_shared if holder.parent else key in holder.obj.shared
        if not is_shared:
            return True
        child = self.nodes.get(id(holder.value_at(key)))
        if child is not None and not child.is_shared and child.kind is not Kind.FIXED:
            return True
        name = key[0] if isinstance(key, tuple) else key
        return self.program.resets.has(holder.obj if holder.parent else None, name)

    def names(self, name: str) -> bool:
        """Whether the program names a function, in its own code or in code that it has."""
        if name in self.program.names:
            return True
        codes = [function.__code__ for function in self._functions()]
        return any(name in code.co_names for code in (*codes, *self._preexisting.functions))

    def _functions(self) -> list[FunctionType]:
        """The functions among its objects, and the methods of their classes."""
        objects = [node.obj for node in self.nodes.values()]
        classes = {base for obj in objects for base in type(obj).__mro__}
        objects += [method for kind in classes for method in vars(kind).values()]
        return [obj for obj in objects if isinstance(obj, FunctionType)]

    @cached_property
    def inner_functions(self) -> dict[str, tuple[CodeType, dict[str, Any]]]:
        """The code and the globals of each function that the program can define, by `code_key`."""
        shared = [obj for obj in self._preexisting.objects.values() if type(obj) is FunctionType]
        outer = [(each.function, each.globals) for each in self.program.functions]
        modules = [sys.modules[name] for name in _TORCHS_FACTORIES if name in sys.modules]
        helpers = [obj for module in modules for obj in vars(module).values()]
        helpers = [obj for obj in helpers if type(obj) is FunctionType]
        functions = [*self._functions(), *shared, *helpers]
        outer += [(each.__code__, each.__globals__) for each in functions]
        found: dict[str, tuple[CodeType, dict[str, Any]]] = {}
        for code, namespace in outer:
            if any(isinstance(constant, CodeType) for constant in code.co_consts):
                for inner in bytecode.read(code).all_inner:
                    found.setdefault(code_key(inner.source, namespace), (inner.source, namespace))
        return found

    def find_text(self, text: Any) -> tuple[Node, Any] | None:
        """An object that held this string as the loop began, and the key that it had."""
        if self._texts is None:
            self._texts = {}
            for node in (*self.roots, *self.nodes.values()):
                for key, value in slots(node.held, node.is_shared):
                    if kinds.kind_of(value) is Kind.TEXT:
                        self._texts.setdefault(_text_key(value), (node, key))
        return self._texts.get(_text_key(text))

    def text_columns(self) -> dict[Any, Any]:
        """The columns of the tables that may hold strings, by the checksums that they had."""
        found = {}
        for node in self.nodes.values():
            if node.kind is Kind.TABLE and not node.is_ignored:
                found.update(
                    tables.texts_of(node.obj, node.checksum or tables.checksums_of(node.obj))
                )
        return found

    def find_setting(self, number: float) -> tuple[Node, Any] | None:
        """The variable, attribute or entry that had this very float, and the key for it."""
        if self._settings is None:
            self._settings = {}
            for node in (*self.roots, *self.nodes.values()):
                if len(node.held.entries or ()) < _MANY_ROWS and not node.is_member:
                    for key, value in slots(node.held._replace(items=None)):
                        if type(value) is float:
                            self._settings.setdefault(id(value), (node, key))
        return self._settings.get(id(number))


def code_key(code: CodeType, namespace: Mapping[str, Any]) -> str:
    """A checksum by which a resume finds a function's code in the program."""
    module = str(namespace.get("__name__")).replace("__mp_main__", "__main__")
    text = module + bytecode.read(code).signature
    return xxhash.xxh3_128_hexdigest(text.encode(errors="replace"))


def _text_key(text: Any) -> Any:
    """A short word may equal another by chance, so it must be the very same object."""
    return id(text) if isinstance(text, str) and len(text) < SHORTEST_SECRET else text


def _is_setting(name: str, value: Any) -> bool:
    """Whether a layer's attribute is a setting other than a number, such as a mode or a stride."""
    is_part = kinds.kind_of(value) in (Kind.LAYER, Kind.TENSOR, Kind.CONSTANT)
    return not (is_part or name.startswith(("_", f"{kinds.HOOKS}.")))


def _are_values(items: Iterable[Any]) -> bool:
    return all(kinds.kind_of_class(kind) in kinds.VALUES for kind in set(map(type, items)))


def _are_many_numbers(items: list[Any]) -> bool:
    return len(items) >= _MANY_NUMBERS and kinds.NUMBERS.issuperset(map(type, items))


def _is_driver(obj: Any) -> bool:
    return any(
        base.__name__ in ("Trainer", "Accelerator") and kinds.is_in(base.__module__, _DRIVERS)
        for base in type(obj).__mro__
    )


def _is_part_of_state(parent: Node) -> bool:
    """Whether what `parent` holds is a part of a module or an optimizer."""
    return parent.kind is Kind.LAYER or any(
        each.key == "param_groups" for each in parent.ancestry()
    )


def _is_weight(node: Node) -> bool:
    """Whether it is a parameter, or a layer's buffer that its state dict has."""
    if isinstance(node.obj, nn.Parameter):
        return True
    layer = node.parent.obj if node.parent else None
    if not (isinstance(node.obj, torch.Tensor) and isinstance(layer, nn.Module)):
        return False
    return naming.is_saved_buffer(layer, node.key)


def _watch(node: Node) -> None:
    """Have a survey go through the shared objects that lead to `node`."""
    for each in node.ancestry():
        each.is_watched = True
