"""All that a run saves and restores: the tracked objects, ``run.state`` and the global RNGs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trialstore._errors import MisuseError, warn
from trialstore._format.header import KEY
from trialstore._torch import advice, rng
from trialstore._torch.attribute_changes import Doubt
from trialstore._torch.base import references, sharding, trees
from trialstore._torch.base.naming import Names
from trialstore._torch.base.references import Scope
from trialstore._torch.ddp import Wrappers
from trialstore._torch.forks import settings
from trialstore._torch.forks.overrides import Overrides
from trialstore._torch.forks.pace import Pace, Place
from trialstore._torch.forks.settings import RUN_STATE
from trialstore._torch.objects import resharding, stateful, trained

RANKS_KEY = f"{KEY}.ranks"


class Tracker:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.run_state: dict[str, Any] = {}
        self._entry_rng: dict[str, Any] = {}
        self._built: dict[str, settings.BuiltSettings] = {}
        self._tracked: dict[str, stateful.Tracked] = {}
        self._paces: dict[str, Pace] = {}
        self._scope = Scope({})
        self._doubts: list[Doubt] = []
        self._state_at_start: Mapping[trees.Path, Any] = {}
        self.wrappers = Wrappers()

    def enter(self, saved: dict[str, Any] | None, seed: int | None) -> None:
        """Give the code before the loop the random state that it had at the first entry."""
        if saved is not None:
            self._entry_rng = saved[KEY]["entry_rng"]
            rng.restore(self._entry_rng)
            return
        if seed is not None:
            rng.seed_all(seed)
        self._entry_rng = rng.capture()

    def track(self, objects: dict[str, Any], in_loop: bool) -> None:
        for name, obj in objects.items():
            if name in (KEY, RANKS_KEY):
                raise MisuseError(f"The name {name!r} is reserved. Track the object under another.")
            stateful.check_trackable(name, obj)
        self.objects.update(objects)
        if in_loop:
            self._begin(objects)

    def _begin(self, objects: dict[str, Any]) -> None:
        """Note what `objects` are like now, so that a capture can tell what training changed."""
        new = {
            name: obj
            for name, obj in objects.items()
            if name not in self._tracked or self._tracked[name].obj is not obj
        }
        if not new:
            return
        for name in new:
            for label in self._tracked.pop(name).members() if name in self._tracked else ():
                self._built.pop(label, None)
        taken = set(map(id, self.objects.values()))
        scope = self._new_scope()
        taken.update(*(each.watch.ids for each in self._tracked.values()))
        for name, obj in stateful.in_order(new):
            self._tracked[name] = each = stateful.Tracked(name, obj, taken, scope)
            self._built.update(settings.as_built(each.members(), scope))

    def _members(self) -> dict[str, Any]:
        """The tracked objects and those nested in them, by name."""
        found = (each.members().items() for each in self._tracked.values())
        return {**self.objects, **{name: obj for members in found for name, obj in members}}

    def _new_scope(self) -> Scope:
        self._scope = Scope(self._members(), self._scope)
        return self._scope

    def _one_each(self, texts: dict[str, str]) -> Iterator[tuple[str, str]]:
        """One for each tracked object, though several of its members may say the same."""
        for name, each in self._tracked.items():
            if own := [texts[label] for label in each.members() if label in texts]:
                yield name, own[0]
        if RUN_STATE in texts:
            yield RUN_STATE, texts[RUN_STATE]

    def start(self, saved: dict[str, Any] | None) -> None:
        """As the loop starts, and before any restore."""
        self._begin(self.objects)
        self._state_at_start = references.identities(self.run_state)
        if floats := settings.of_run_state(self.run_state):
            self._built[RUN_STATE] = floats
        rng.note_cuda_seed(self._entry_rng)
        held = set(map(id, self._state_at_start.values()))
        for message in advice.inexact_setups(self.objects, self._new_scope(), held):
            warn(message)
        self.wrappers.start(self._scope, saved[KEY].get("gradient_order", {}) if saved else {})

    def _saved_members(self, saved: dict[str, Any]) -> list[resharding.Member]:
        members = resharding.members(self.objects, saved, saved[KEY]["extras"])
        return [*members, (self.run_state, saved[KEY]["state"], {})]

    def has_its_share(self, saved: dict[str, Any]) -> bool:
        return resharding.has_its_share(self._saved_members(saved), self._scope)

    def reshard(self, saved: dict[str, Any], chunks: resharding.Chunks | None = None) -> None:
        """Between `start` and `restore`: split the saved tensors as the live ones are."""
        if chunks is not None or sharding.dtensors() is not None:
            resharding.fit(saved, self._saved_members(saved), self._scope, chunks)

    def is_sharded(self) -> bool:
        scope = self._new_scope()
        return any(map(sharding.is_zero, scope.objects.values())) or (
            sharding.dtensors() is not None
            and any(map(sharding.is_dtensor, scope.parameters.values()))
        )

    def restore(
        self,
        saved: dict[str, Any],
        info: dict[str, Any],
        origin: str,
        is_fork: bool,
        last_step: int | None,
    ) -> None:
        """The objects, then `run_state`, and last the RNGs. `origin` names the checkpoint."""
        ours = saved.pop(KEY)
        for name in self.objects:
            if name not in saved:
                warn(f"{name} is tracked but is not in {origin}, so it starts as it was built.")
        for name in saved:
            if name not in self.objects:
                warn(
                    f"{name} is in {origin} but was not tracked before the loop, so it is not "
                    "restored. Use run.step before the loop to build what a later phase needs."
                )
        present = {name: obj for name, obj in self.objects.items() if name in saved}
        states = stateful.saved_members(present, saved, ours["extras"])
        restore = stateful.Restore(present, ours["extras"], origin, self._scope)
        if is_fork:
            members = {k: v for name in present for k, v in self._tracked[name].members().items()}
            place = Place(info["step"], info.get("last_step"), last_step)
            members[RUN_STATE] = self.run_state
            states[RUN_STATE] = ours["state"]
            overrides = Overrides(members, states, info["built"], self._built, place)
            self._paces = overrides.paces
            states = overrides.states
            ours["state"] = overrides.states[RUN_STATE]
        restore.load(states, is_fork)
        restore.set_modes()
        self._doubts = restore.doubts
        scope = self._new_scope()
        counters = references.attach(
            ours["state"], ours.get("state_notes", {}), lambda: self.run_state, scope
        )
        self.run_state.clear()
        self.run_state.update(counters)
        if is_fork:
            overrides.finish()
            for name, problem in self._one_each(overrides.problems):
                warn(f"In this fork of {origin}, {name} {problem}")
        else:
            self._keep_saved_settings(states, info["built"], origin)
        for name, differences in restore.differences.items():
            if not (is_fork and isinstance(scope.objects[name], torch.nn.Module)):
                warn(
                    f"{name} did not come back as it is in {origin}, so this resume is not exact: "
                    f"{trees.some(differences)}. Build it as it was at run.step, and have its "
                    "load_state_dict() take all that its state_dict() gives."
                )
        if ours["rng"] is not None:
            rng.restore(ours["rng"], scope.devices)

    def _keep_saved_settings(
        self, states: dict[str, Any], old: dict[str, settings.BuiltSettings], origin: str
    ) -> None:
        """A resume that is no fork goes on with the saved settings, and says so."""
        members = self._members()
        changes = {}
        for name in sorted(old.keys() & self._built.keys() & states.keys()):
            obj = members[name]
            new = self._built[name]
            if new == old[name]:
                continue
            if isinstance(obj, torch.optim.Optimizer) or settings.is_scheduler(obj):
                saved = settings.flat(states[name])
                if found := [
                    f"{path.rpartition('/')[2] if 'param_groups/' in path else path} is {now}"
                    f", not {then}"
                    for path, (then, now) in settings.differences(old[name], new).items()
                    # What is not in the state is not restored, and what equals it is no loss.
                    if saved.get(path, now) != now
                ]:
                    changes[name] = found[0]
            for path in sorted(old[name].keys() & new.keys()):
                if not path.startswith(settings.KEYWORD):
                    new[path] = old[name][path]
                elif new[path] != old[name][path]:
                    warn(
                        f"{name}'s function has {path.removeprefix(settings.KEYWORD)}={new[path]}, "
                        f"and had {old[name][path]} at {origin}. A function is not saved, so the "
                        "schedule changes here."
                    )
        if changes:
            listed = "; ".join(f"{name}'s {text}" for name, text in self._one_each(changes))
            warn(
                f"The objects were built with other settings than those of {origin}: {listed}. A "
                "resume keeps the saved ones. To train on with the new ones, fork the trial."
            )

    def end_step(self) -> None:
        """After a fork's first step, see that it went as it was taken to."""
        self.wrappers.check_apart()
        while self._doubts:
            if text := self._doubts.pop()():
                warn(f"In this fork, {text}")
        if self._paces:
            paces, self._paces, members = self._paces, {}, self._members()
            faults = {name: paces[name].fault(members[name]) for name in paces if name in members}
            for name, fault in self._one_each({k: v for k, v in faults.items() if v}):
                warn(f"In this fork, {name} {fault}")

    def capture(self) -> dict[str, Any]:
        """A checkpoint's state, as this rank has it."""
        self._begin(self.objects)  # a run can fail, and be captured, before its loop
        scope = self._new_scope()
        saved = {}
        extras = {}
        for name, _ in stateful.in_order(self.objects):
            saved[name], extra = self._tracked[name].capture(scope)
            extras.update({name: extra} if extra else {})
        state, notes = references.detach("run.state", self.run_state, scope, self._state_at_start)
        ours = {"state": state, "extras": extras, "entry_rng": self._entry_rng}
        ours.update({"state_notes": notes} if notes else {})
        ours.update({"gradient_order": orders} if (orders := self.wrappers.orders()) else {})
        ours["rng"] = rng.capture(scope.devices if rng.uses_cuda() else ())
        return {**{name: saved[name] for name in self.objects}, KEY: ours}

    def info(self) -> dict[str, Any]:
        """What a checkpoint's header says of its objects."""
        return {"built": dict(self._built), "cpu": [KEY, *stateful.generator_names(self.objects)]}

    def large_modules(self, nbytes: int) -> dict[str, Any]:
        """The states of the modules that have a tensor of that size. It draws no random number."""
        large = stateful.modules_with_tensors_of(nbytes, self.objects)
        return {name: Names(module).bare(module.state_dict()) for name, module in large.items()}

    def trained_addresses(self) -> set[int]:
        return trained.trained(self._members())

    def close(self) -> None:
        """Let go of everything that is the user's."""
        self.wrappers.close()
        self.objects.clear()
        self._tracked.clear()
        self._doubts = []
        self._scope = Scope({})
