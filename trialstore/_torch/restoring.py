"""Put one saved state back into the live objects: the patches first, and then the members."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from trialstore._errors import LostStateError, RestoreError, TrialStoreError
from trialstore._format.header import KEY
from trialstore._torch import format_2, roots
from trialstore._torch.base import references, sharding, trees
from trialstore._torch.base.references import Scope
from trialstore._torch.forks.rebasing import Rebaser
from trialstore._torch.gradients import GradientWatch
from trialstore._torch.graph import baseline as baselines
from trialstore._torch.graph.baseline import LOOPING, TRACKED, Address, Baseline, Node
from trialstore._torch.graph.kinds import Kind
from trialstore._torch.graph.patching import REBUILD, Finder, Gone, Patcher
from trialstore._torch.graph.preexisting import Program
from trialstore._torch.graph.rebuild import Missing
from trialstore._torch.graph.survey import Loss
from trialstore._torch.objects import in_place, modules, resharding, stateful
from trialstore._torch.objects.loading import Difference, Loader
from trialstore._torch.objects.settings import RUN_STATE
from trialstore._torch.rng import GENERATORS


class Restoration:
    """A checkpoint's state, matched with the objects of a baseline.

    Its tensors may still be unread or sharded when it is made. See to that, and then call `load`.

    Attributes:
        objects: The live members that the checkpoint has, by their names in it.
        origin: Names the checkpoint.
        unmatched: The names of the checkpoint's other members.
        differences: By member, what it did not get back exactly.
    """

    def __init__(
        self,
        state: dict[str, Any],
        baseline: Baseline,
        origin: str,
        known: Mapping[Address, Node] | None = None,
    ) -> None:
        self.state = state
        self.objects: dict[str, Any] = {}
        self.unmatched: list[str] = []
        self._losses: list[Loss] = []
        self.differences: dict[str, list[Difference]] = {}
        self.is_from_earlier_release = "members" not in state[KEY]
        self._baseline = baseline
        self.origin = origin
        self._finder = Finder(baseline, known)
        self._nodes: dict[str, Node] = {}
        self._nested_paths: dict[str, tuple[str, trees.Path]] = {}  # in format 2
        self._match()
        self.scope = Scope(dict(self.objects))

    # Matching

    def _references(self) -> Mapping[str, Any]:
        if not self.is_from_earlier_release:
            return self.state[KEY]["members"]  # type: ignore[no-any-return]
        return {name: ("old", (TRACKED, name)) for name in self.state if not name.startswith(KEY)}

    def _match(self) -> None:
        for name, (tag, address) in self._references().items():
            if tag == "old":
                self._match_member(name, address)
            elif (
                not self._finder.is_in_run
            ):  # the loop made it, and the caller has brought its like
                self._match_member(name, (TRACKED, name))
        if not self.is_from_earlier_release:
            return
        for name, obj in list(self.objects.items()):
            for path in self.state[KEY]["extras"].get(name, {}).get("nested", ()):
                if (inner := format_2.resolve(obj, path)) is not None:
                    self.objects[trees.label(name, *path)] = inner
                    self._nested_paths[trees.label(name, *path)] = name, path

    def _match_member(self, name: str, address: Address) -> None:
        try:
            node = self._finder.node_at(address)
        except Missing as error:
            self.unmatched.append(name)
            is_needed = (
                name in self.state and self._finder.is_in_run and not isinstance(error, Gone)
            )
            if is_needed:
                self._losses.append(Loss(name, f"is not there before the loop. {REBUILD}"))
            return
        if not (node.is_shared or node.is_ignored):
            self.objects[name] = node.obj
            self._nodes[name] = node

    def states(self) -> dict[str, Any]:
        """The saved states of `objects`. A module that training left alone has none."""
        found = {**self.state[KEY].get("inner", {}), **self.state}
        for label, (name, path) in self._nested_paths.items():
            extra = self.state[KEY]["extras"][name]
            saved = {at: own for at, own, _ in format_2.nested(self.state[name], extra)}
            if saved[path] is not None:
                found[label] = saved[path]
        return {name: found[name] for name in self.objects if name in found}

    def _extra(self, name: str) -> Mapping[str, Any]:
        extras = self.state[KEY]["extras"]
        if name not in self._nested_paths:
            return extras.get(name, {})  # type: ignore[no-any-return]
        outer, path = self._nested_paths[name]
        return extras[outer]["nested"][path]  # type: ignore[no-any-return]

    # Before the load

    def targets(self) -> dict[int, torch.Tensor]:
        """By a saved tensor's id, the parameter that it may be read straight into."""
        patches = self.state[KEY].get("variables", {}).get("patches", ())
        if any("new_layers" in patch or "alias_of" in patch for patch in patches):
            return {}  # a key of a module's state may then lead to other memory
        return in_place.targets(self.objects, self.state)

    def _saved(self, run_state: dict[str, Any]) -> Iterator[resharding.Saved]:
        """Each live thing that may hold DTensors, with what was saved of it."""
        for name, state in self.states().items():
            yield self.objects[name], state, self._extra(name)
            yield from format_2.saved_attributes(self.objects[name], self._extra(name))
        yield run_state, self.state[KEY]["state"], {}
        variables = self.state[KEY].get("variables", {})
        pairs = [(each["at"], each.get("data")) for each in variables.get("patches", ())]
        pairs += [
            (at, saved) for (tag, at), saved, _ in variables.get("gradients", ()) if tag == "old"
        ]
        for address, saved in pairs:
            if isinstance(saved, torch.Tensor):
                with suppress(Missing):
                    yield {0: self._finder.value_at(address)}, {0: saved}, {}

    def has_its_share(self, run_state: dict[str, Any]) -> bool:
        """Whether each optimizer that was saved in shares would be given the one that it needs."""
        return resharding.has_its_share(list(self._saved(run_state)), self.scope)

    def reshard(self, run_state: dict[str, Any], chunks: resharding.Chunks | None = None) -> None:
        """Split the saved tensors as the live ones are."""
        if chunks is not None or sharding.dtensors() is not None:
            resharding.fit(self.state, list(self._saved(run_state)), self.scope, chunks)

    def generator_states(self) -> dict[trees.Path, Any]:
        """The live generators' states, by the paths that they have in the checkpoint."""
        found: dict[trees.Path, Any] = {}
        for name, obj in self.objects.items():
            if isinstance(obj, DataLoader):
                found[KEY, "extras", name, "generators"] = stateful.loader_states(obj)
            elif isinstance(obj, GENERATORS):
                path = (name,) if name in self.state else (KEY, "inner", name)
                found[path] = stateful.state_of(obj)
        return found

    # The load

    def load(
        self,
        states: Mapping[str, Any],
        run_state: dict[str, Any],
        lose: Callable[[Iterable[Loss]], None],
        rebaser: Rebaser | None = None,
    ) -> None:
        """Restore all but the RNGs.

        Args:
            states: From `states`. In a run it has the saved ``run.state`` too.
            lose: Is told of what can't be put back.
        """
        variables = self.state[KEY].get("variables", {})
        device_for = self.scope.device_for
        patcher = self._patcher = Patcher(
            self._baseline, self._finder, variables, device_for, rebaser
        )
        patcher.apply()
        lose([*patcher.losses, *self._losses])
        if self._finder.is_in_run:
            self._add_made_members(patcher)
        self._load_members(states, rebaser)
        if self._finder.is_in_run:
            self._load_run_state(states, run_state)
        patcher.relink(run_state)
        lose(patcher.unresolved_doubts())

    def load_alone(self) -> None:
        """Outside a run, restore what the caller's objects can take."""
        self.reshard({})
        self.load(self.states(), {}, lambda losses: None)

    def one_each(self, texts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """One text for each outermost member, since those inside it may say the same."""
        firsts: dict[str, str] = {}
        for name, text in texts.items():
            firsts.setdefault(self._outermost(name) if name in self.objects else name, text)
        yield from firsts.items()

    def _add_made_members(self, patcher: Patcher) -> None:
        """Other members' states may refer to the modules that the loop made."""
        made = {}
        for name, reference in self._references().items():
            if reference[0] == "new":
                with suppress(Missing):  # its variable has been named among the losses
                    made[name] = patcher.rebuilder.rebuild(reference, name)
        self.scope = Scope({**self.objects, **made})

    def _outermost(self, name: str) -> str:
        """The name of the outermost member that a member lies in, or its own."""
        if name in self._nested_paths:
            return self._nested_paths[name][0]
        around = set(self._nodes[name].ancestry())
        outer = [each for each, node in self._nodes.items() if node in around]
        return min(outer, key=lambda each: len(self._nodes[each].address))

    def _load_members(self, states: Mapping[str, Any], rebaser: Rebaser | None) -> None:
        """A member loads before those inside it, since its loading may reset or replace them."""
        loader = Loader(self.scope)
        self.differences = loader.differences
        groups: dict[str, dict[str, Any]] = {}
        for name, obj in self.objects.items():
            groups.setdefault(self._outermost(name), {})[name] = obj
        for outer, obj in stateful.in_order({name: self.objects[name] for name in groups}):
            old_attributes = format_2.Attributes(outer, obj, self._extra(outer))
            inner = [name for name, _ in stateful.in_order(groups[outer]) if name != outer]
            inside = [name for name in inner if self._inside(outer, name) is self.objects[name]]
            for name in outer, *inner:
                if name in states:
                    self._load_member(loader, name, states[name])
                if name == outer and inside:
                    self._find_rebuilt(loader, outer, inside)
            old_attributes.apply(loader.scope, rebaser)
            if outer in states:
                loader.check(outer, obj, states[outer])
        self.scope = loader.scope
        for name, obj in self.objects.items():
            if isinstance(obj, nn.Module) and self._finder.is_in_run:
                modules.restore_modes(self.scope.layout(obj), self._extra(name))

    def _load_member(self, loader: Loader, name: str, state: Any) -> None:
        node = self._nodes.get(name)
        try:
            loader.load(name, self.objects[name], state, self._extra(name))
        except (TrialStoreError, Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = str(error).strip().removesuffix(".")
            message = f"Cannot restore {name} from {self.origin}: {cause}."
            if not self._finder.is_in_run:
                raise RestoreError(message) from error
            is_tracked = node is None or node.address[0] == TRACKED
            kind = RestoreError if is_tracked else LostStateError
            raise kind(f"{message} Did its structure change in the loop? {REBUILD}.") from error
        if node is not None and node.kind is Kind.LAYER:
            node.is_changed = True

    def _inside(self, outer: str, name: str) -> Any:
        """What `outer` now holds in the place where it held that member as the loop began."""
        if name in self._nested_paths:
            return format_2.resolve(self.objects[outer], self._nested_paths[name][1])
        keys = self._nodes[name].address[len(self._nodes[outer].address) :]
        return baselines.follow(self.objects[outer], keys)

    def _find_rebuilt(self, loader: Loader, outer: str, names: list[str]) -> None:
        """Follow the members inside `outer`, in case its ``load_state_dict`` has replaced them."""
        for name in names:
            now = self._inside(outer, name)
            if type(now) is type(self.objects[name]):
                self.objects[name] = now
        loader.scope = Scope({**loader.scope.objects, **self.objects}, loader.scope)

    def _load_run_state(self, states: Mapping[str, Any], run_state: dict[str, Any]) -> None:
        notes = self.state[KEY].get("state_notes", {})
        loaded = references.attach(states[RUN_STATE], notes, lambda: run_state, self.scope)
        run_state.clear()
        run_state.update(loaded)

    def restore_gradients(self, watch: GradientWatch) -> None:
        """After `load`, give the parameters the gradients that are still to be used."""
        if self.is_from_earlier_release:
            return
        saved = self.state[KEY]["variables"].get("gradients", ())
        watch.drops = True  # or the checkpoint would have had them
        watch.keeps = self.state[KEY]["variables"].get("keeps_gradients", False)
        for node in self._baseline.nodes.values():
            if any(module.is_changed for module in node.modules) and node.obj.is_leaf:
                node.obj.grad = None  # an earlier loop's, which this one has since spent
        for reference, gradient, was_used in saved:
            with suppress(Missing):
                parameter = self._patcher.rebuilder.rebuild(reference, "")
                if parameter.shape == gradient.shape:
                    moved = gradient.to(parameter.device, parameter.dtype)
                    watch.restore(parameter, moved, was_used)


def names_needed(state: Mapping[str, Any], names: Mapping[str, Any]) -> set[str]:
    """The top-level states to load for those members: their own, and those of members inside."""
    members = state[KEY].get("members", {})
    starts = [members[name][1] for name in names if name in members and members[name][0] == "old"]
    starts += [(TRACKED, name) for name in names]
    return {
        name
        for name, (tag, address) in members.items()
        if tag == "old" and any(address[: len(start)] == start for start in starts)
    }


def outside_a_run(objects: dict[str, Any], state: dict[str, Any], origin: str) -> Restoration:
    """The restoration of only these objects, by their names in the checkpoint."""
    baseline = Baseline([roots.of_tracked(objects)], Program())
    known: dict[Address, Node] = {}
    for name, obj in objects.items():
        tag, address = state[KEY].get("members", {}).get(name, ("new", None))
        known[TRACKED, name] = baseline.nodes[id(obj)]
        if tag == "old":
            known[address] = baseline.nodes[id(obj)]
        else:
            known[LOOPING, name] = baseline.nodes[id(obj)]
    return Restoration(state, baseline, origin, known)


def saved_names(state: Mapping[str, Any]) -> list[str]:
    """The names under which `outside_a_run` finds something in a checkpoint."""
    ours = state[KEY]
    patches = ours.get("variables", {}).get("patches", ())
    variables = [
        patch["at"][1] for patch in patches if patch["at"][0] == LOOPING and patch["at"][1:]
    ]
    names = [*state, *ours.get("members", ()), *ours.get("tracked", ()), *variables]
    return [name for name in dict.fromkeys(names) if not name.startswith(KEY)]
