"""The state of one loop: its members, and the changes in everything else that it can reach.

In a checkpoint, a tracked object, a module, an optimizer or a scheduler has its state under its own
name. The rest is under the key "trialstore", as docs/format.md describes.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from trialstore._format.header import KEY
from trialstore._torch.base.references import Scope
from trialstore._torch.gradients import GradientWatch
from trialstore._torch.graph import baseline as baselines
from trialstore._torch.graph import kinds
from trialstore._torch.graph.baseline import Baseline, Node, Root
from trialstore._torch.graph.fingerprints import Fingerprint, Groups
from trialstore._torch.graph.preexisting import Program
from trialstore._torch.graph.survey import Survey
from trialstore._torch.objects import stateful
from trialstore._torch.objects.settings import BuiltSettings
from trialstore._torch.objects.stateful import Member
from trialstore._torch.rng import GENERATORS

_READING_GRADIENTS = frozenset({"grad", "clip_grad_norm_", "clip_grad_value_"})
_TRAINING = frozenset({"optim", "loop", "steps", "step"})


class Named(NamedTuple):
    """A member under the name that it has in a checkpoint."""

    obj: Any
    node: Node | None  # None for a module or an optimizer that the loop made
    is_top_level: bool


class Captured(NamedTuple):
    """What `LoopState.capture` found."""

    states: dict[str, Any]  # for the top level of a checkpoint
    ours: dict[str, Any]  # for its key "trialstore"
    built: dict[str, BuiltSettings]
    survey: Survey


class LoopState:
    """Watches all that one loop can reach, from the loop's start until `close`.

    Attributes:
        baseline: What the objects held at the start.
        gradients: Which gradients are spent.
        scope: The members by name, as of the start or the last capture.
    """

    def __init__(self, roots: Sequence[Root], program: Program, allow_pickle: bool) -> None:
        self.baseline = Baseline(roots, program)
        self._roots = roots
        self._allow_pickle = allow_pickle
        self._members: dict[Node, Member] = {}
        self._groups = Groups(self.baseline)
        # A variable that is never read again can still give a module its name.
        self._first_names = [
            (name, self.baseline.nodes[id(value)])
            for root in roots
            for name, value in sorted(root.read_all().items())
            if id(value) in self.baseline.nodes
        ]
        named = self._name_members(self.baseline.members, None)
        self.scope = Scope({name: each.obj for name, each in named.items()})
        self.note_new_members()
        self.gradients = GradientWatch(drops=not program.functions)  # as trainers do

    def close(self) -> None:
        self.gradients.close()

    def note_new_members(self) -> None:
        """Note how the members are now that the baseline has gained since the last call."""
        known = self._members
        self._members = {
            node: known.get(node) or Member(node.obj, self.scope) for node in self.baseline.members
        }

    def built_settings(self, obj: Any) -> BuiltSettings:
        """The settings that a member had as the loop began."""
        member = self._members.get(self.baseline.nodes.get(id(obj)))  # type: ignore[arg-type]
        return member.built if member else {}

    def loaders(self) -> dict[str, DataLoader[Any]]:
        nodes = self.baseline.nodes.values()
        found = [node for node in nodes if issubclass(type(node.obj), DataLoader)]
        return {baselines.label(node.address): node.obj for node in found if not node.is_ignored}

    def _bindings(self) -> Iterator[tuple[str, Any, bool]]:
        """Each variable's name and value, and whether it is a tracked object's name."""
        for root in self.baseline.roots:
            for name, value in root.now().attributes.items():
                yield name, value, root is self.baseline.roots[0]
        for name, node in self._first_names:
            yield name, node.obj, False

    def _name_members(self, nodes: Sequence[Node], survey: Survey | None) -> dict[str, Named]:
        """Each gets its tracked name, or else its variable's, or else its address."""
        members = {id(node.obj): node for node in nodes}
        named: dict[str, Named] = {}
        taken = {KEY}
        has_name: dict[int, bool] = {}  # and whether it may get another
        for name, value, is_tracked in self._bindings():
            is_free = name not in taken
            taken.add(name)
            node = members.get(id(value))
            if not is_free or not (is_tracked or has_name.get(id(value), True)):
                continue
            if node is None:
                is_made = survey and survey.describer.reference_to(value)
                if not (is_made and isinstance(value, nn.Module | Optimizer)):
                    continue
            has_name[id(value)] = isinstance(value, nn.Module) and not is_tracked
            is_data = isinstance(value, (*GENERATORS, DataLoader))
            named[name] = Named(value, node, is_tracked or not is_data)
        for node in nodes:
            if id(node.obj) not in has_name:
                name = survey.label_of(node) if survey else baselines.label(node.address)
                if _has_left_its_layer(node):
                    name += "'"  # or its parameters would have the names of its successor's
                while name in named or name == KEY:
                    name += "'"
                is_inside = any(each.is_member for each in list(node.ancestry())[1:])
                is_top_level = isinstance(node.obj, nn.Module | Optimizer) and not is_inside
                named[name] = Named(node.obj, node, is_top_level)
        return named

    def survey(self, trusts_flags: bool = False) -> tuple[Survey, Any]:
        """Compare the objects with the baseline. Also returns the function for members' states."""

        @cache
        def state_of(node: Node) -> Any:
            return stateful.state_of(node.obj)

        def state_for_survey(node: Node) -> Any:
            # Asking a loader for its state has it make an iterator, which draws a seed.
            return None if isinstance(node.obj, DataLoader) else state_of(node)

        survey = Survey(self.baseline, state_for_survey, self._allow_pickle, trusts_flags)
        if survey.is_stale:
            survey = Survey(self.baseline, state_for_survey, self._allow_pickle, trusts_flags)
        self.note_new_members()
        return survey, state_of

    def fingerprints(self, survey: Survey) -> dict[str, tuple[str, Fingerprint]]:
        """The name and fingerprint of the data that the loop has only read.

        They are stored under a checksum of the address, since a dict's key may be a secret.
        """
        found = {}
        for node, fingerprint in self._groups.fingerprints(survey.unchanged).items():
            address = survey.address_of(node)
            keys = [key for key in address[1:] if key != kinds.INSIDE]
            checksum = xxhash.xxh3_64_hexdigest(repr(keys).encode(errors="replace"))
            found[checksum] = baselines.label(address), fingerprint
        return found

    def capture(self, run_state: dict[str, Any]) -> Captured:
        survey, state_of = self.survey()
        nodes = [node for node in self.baseline.members if node in survey.reached]
        named = self._name_members(nodes, survey)
        self.scope = Scope({name: each.obj for name, each in named.items()}, self.scope)
        states: dict[str, Any] = {}
        ours: dict[str, Any] = {"members": {}, "inner": {}, "extras": {}}
        built = {}
        for name, (obj, node, is_top_level) in named.items():
            if node is None:  # it is rebuilt from the variables, and its state is for `load`
                states[name] = self._state_of_made(name, obj)
                ours["members"][name] = survey.describer.reference_to(obj)
                continue
            member = self._members[node]
            is_saved = self._is_saved(node, survey)
            if not is_saved and not isinstance(obj, nn.Module):
                continue
            state = state_of(node) if is_saved else {}
            watched = self.baseline.nodes.keys()
            state, extra = member.capture(name, state, self.scope, watched, node.is_tracked)
            ours["members"][name] = "old", survey.address_of(node)
            if extra:
                ours["extras"][name] = extra
            if is_saved:
                (states if is_top_level else ours["inner"])[name] = state
            if is_saved and member.built:
                built[name] = member.built
        if not any(isinstance(named[name].obj, nn.Module) for name in states):
            unused = self._states_of_unused_models(named)
            states |= unused
            ours["members"] |= dict.fromkeys(unused, ("unused", None))
        ours["variables"] = self._variables(survey, run_state)
        return Captured(states, ours, built, survey)

    def _states_of_unused_models(self, taken: Container[str]) -> dict[str, Any]:
        """The models that a step built and no later code uses, as when each fold is one step.

        A resume never restores them, but without them the trial would have nothing to export.
        """
        found = {}
        for root in self._roots:
            for name, value in root.read_all().items():
                is_new = id(value) not in self.baseline.nodes and name not in taken and name != KEY
                if is_new and issubclass(type(value), nn.Module) and _is_trainable(value):
                    found[name] = self._state_of_made(name, value)
        return found

    def _is_saved(self, node: Node, survey: Survey) -> bool:
        """A module that has not changed is data, and a loader between epochs has no position."""
        if isinstance(node.obj, nn.Module):
            return node.is_changed or self._members[node].has_extra_state
        if isinstance(node.obj, DataLoader) and not node.is_tracked:
            return node in survey.loaders_in_use
        return True

    def _state_of_made(self, name: str, obj: Any) -> Any:
        state = stateful.state_of(obj)
        return Member(obj, self.scope).capture(name, state, self.scope, (), False)[0]

    def _variables(self, survey: Survey, run_state: dict[str, Any]) -> dict[str, Any]:
        fingerprints = self.fingerprints(survey)
        found = {
            "patches": survey.patches,
            "made": survey.describer.made,
            "links": survey.links(run_state),
            "doubts": survey.doubts,
            "gradients": list(self._needed_gradients(survey)),
            "keeps_gradients": self.gradients.keeps,
            "data": {key: tuple(fingerprint) for key, (_, fingerprint) in fingerprints.items()},
        }
        return {key: part for key, part in found.items() if part}

    def _needed_gradients(self, survey: Survey) -> Iterator[tuple[Any, Any, bool]]:
        """Each one's parameter, the gradient, and whether an optimizer has stepped with it."""
        objects = [*self.scope.objects.values(), *survey.describer.objects]
        groups = [g for obj in objects if isinstance(obj, Optimizer) for g in obj.param_groups]
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        for node in survey.reached:
            if node.kind is not kinds.Kind.TENSOR or node.is_shared or node.is_ignored:
                continue
            is_pending = node.obj.requires_grad and self._is_pending(node.obj)
            if is_pending and (id(node.obj) in optimized or self._is_used_otherwise(node)):
                reference = "old", survey.address_of(node)
                yield reference, node.obj.grad.detach(), self.gradients.was_used(node.obj)
        for obj in survey.describer.objects:
            if isinstance(obj, torch.Tensor) and self._is_pending(obj):
                yield survey.describer.reference_to(obj), obj.grad, self.gradients.was_used(obj)

    def _is_pending(self, parameter: torch.Tensor) -> bool:
        if "grad" in self.baseline.program.names:  # the code may look at a spent one
            return parameter.is_leaf and parameter.grad is not None
        return self.gradients.is_needed(parameter)

    def _is_used_otherwise(self, parameter: Node) -> bool:
        """Whether the code may use the gradient of a parameter that no optimizer has.

        A teacher or a backbone that was never frozen piles up gradients for nothing.
        """
        if parameter.modules and not any(module.is_changed for module in parameter.modules):
            return False
        if parameter.is_changed:
            return True
        program = self.baseline.program
        if not _READING_GRADIENTS.isdisjoint(program.names):
            return True
        return not _TRAINING.isdisjoint(program.names_after_the_loop)


def _has_left_its_layer(member: Node) -> bool:
    """Whether a member is a layer that began inside another, and so has since been replaced."""
    parent = member.parent
    if parent is None or parent.is_shared:
        return False
    return member.kind is parent.kind is kinds.Kind.LAYER


def _is_trainable(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())
