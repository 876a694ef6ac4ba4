"""All that a run saves and restores: each loop's state, ``run.state`` and the global RNGs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from trialstore._errors import LostStateError, MisuseError, warn
from trialstore._format.header import KEY
from trialstore._torch import advice, rng, roots
from trialstore._torch.base import references, sharding, trees
from trialstore._torch.base.references import Scope
from trialstore._torch.ddp import DdpWrappers
from trialstore._torch.forks.overrides import Overrides
from trialstore._torch.forks.pace import ForkPoint, Pace
from trialstore._torch.forks.rebasing import Rebaser
from trialstore._torch.graph.fingerprints import Fingerprint
from trialstore._torch.graph.preexisting import Preexisting, Program
from trialstore._torch.graph.survey import Loss
from trialstore._torch.loop_state import LoopState
from trialstore._torch.objects import settings, stateful, trained
from trialstore._torch.objects.settings import RUN_STATE, BuiltSettings
from trialstore._torch.restoring import Restoration

_MUCH_STATE = 256 << 20


class Resumption(NamedTuple):
    """How a saved state is being resumed."""

    built: Mapping[str, BuiltSettings]  # the settings that its objects were built with
    fork: ForkPoint | None  # if the objects are to take the settings that they have now
    had_finished: bool  # and the trial trains on
    compares_data: bool


class Tracker:
    """Keeps the objects of one run, from its entry until `close`.

    Args:
        is_exact: Whether lost state is an error. Otherwise it is a warning.

    Attributes:
        objects: The tracked objects, by name.
        run_state: ``run.state``.
        preexisting: The objects that are older than the run.
    """

    def __init__(self, allow_pickle: bool, is_exact: bool) -> None:
        self.objects: dict[str, Any] = {}
        self.run_state: dict[str, Any] = {}
        self.preexisting = Preexisting()
        self._allow_pickle = allow_pickle
        self._is_exact = is_exact
        self._entry_rng: dict[str, Any] = {}
        self._ddp: DdpWrappers | None = None
        self._loop: LoopState | None = None
        self._said: set[str] = set()
        self._built: dict[str, BuiltSettings] = {}  # as of the last capture
        self._built_run_state: BuiltSettings = {}
        self._run_state_at_start: Mapping[trees.Path, Any] = {}
        self._paces: dict[str, tuple[Any, Pace]] = {}
        self._rebaser = Rebaser()

    def watch_ddp(self, is_alone: bool) -> None:
        """Look out for DDP's wrappers, if there is a process group or a trainer may start one."""
        if sharding.has_process_group() or os.environ.get("WORLD_SIZE", "1") != "1":
            self._ddp = DdpWrappers(is_alone)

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
            if name == KEY or name.startswith(f"{KEY}."):
                raise MisuseError(f"The name {name!r} is reserved. Track the object under another.")
            stateful.check_trackable(name, obj)
        self.objects.update(objects)
        if in_loop and self._loop is not None:
            for name, obj in stateful.in_order(objects):
                self._loop.baseline.track(name, obj)
            self._loop.note_new_members()

    # A loop's start

    def start(
        self,
        frames: Sequence[FrameType],
        ignore: Sequence[str],
        untouched: Sequence[Any],
        is_later_loop: bool,
    ) -> None:
        """Note how everything is as a loop starts, before any restore.

        `frames` are those whose variables are kept. The rest is as for `Program`.
        """
        self.end_loop()
        functions = roots.running(frames, self.preexisting)
        untouched = [self.run_state, *untouched]
        loop = self._watch(Program(self.preexisting, functions, ignore, untouched, is_later_loop))
        self._run_state_at_start = references.identities(self.run_state)
        self._built_run_state = settings.of_run_state(self.run_state)
        rng.note_cuda_seed(self._entry_rng)
        for message in advice.inexact_setups(loop.loaders(), loop.scope):
            self._say(message)

    def _watch(self, program: Program) -> LoopState:
        all_roots = [roots.of_tracked(self.objects), *roots.of_functions(program)]
        self._loop = LoopState(all_roots, program, self._allow_pickle)
        return self._loop

    def _watching(self) -> LoopState:
        """Outside a loop, as for a post-mortem state, only the tracked objects are watched."""
        return self._loop or self._watch(Program(self.preexisting, untouched=[self.run_state]))

    def start_ddp(self, saved: dict[str, Any] | None) -> None:
        """Before the restore, have DDP sum the gradients in the order that it did."""
        if self._ddp is not None:
            orders = saved[KEY].get("gradient_order", {}) if saved else {}
            self._ddp.start(self._watching().scope, orders)

    def end_loop(self) -> None:
        """Let go of the loop's objects, which the user's code may want freed."""
        if self._loop is not None:
            self._loop.close()
        self._loop = None
        self._paces = {}
        self._rebaser = Rebaser()

    # Restoring

    def restoration(self, saved: dict[str, Any], origin: str) -> Restoration:
        """Match a checkpoint's state with the loop's objects. `origin` names the checkpoint."""
        return Restoration(saved, self._watching().baseline, origin)

    def restore(self, restoration: Restoration, resume: Resumption) -> None:
        """Restore the variables and the members, then ``run.state``, and last the RNGs."""
        ours = restoration.state[KEY]
        self._check_names(restoration)
        states = {**restoration.states(), RUN_STATE: ours["state"]}
        objects = {**restoration.objects, RUN_STATE: self.run_state}
        built = self._built_settings(restoration.objects)
        if resume.fork is None:
            restoration.load(states, self.run_state, self.lose)
            settings.keep_saved(objects, states, resume.built, built, restoration.origin)
        else:
            overrides = Overrides(objects, states, resume.built, built, resume.fork)
            self._rebaser = Rebaser(overrides.rate_ratios)
            restoration.load(overrides.states, self.run_state, self.lose, self._rebaser)
            overrides.finish()
            self._paces = {name: (objects[name], pace) for name, pace in overrides.paces.items()}
            for name, problem in restoration.one_each(overrides.problems):
                warn(f"In this fork of {restoration.origin}, {name} {problem}")
        restoration.restore_gradients(self._watching().gradients)
        self._check_differences(restoration, is_fork=resume.fork is not None)
        if resume.compares_data:
            self._compare_data(restoration, resume.had_finished)
        if ours["rng"] is not None:
            rng.restore(ours["rng"], restoration.scope.devices)

    def _built_settings(self, objects: Mapping[str, Any]) -> dict[str, BuiltSettings]:
        loop = self._watching()
        built = {name: loop.built_settings(obj) for name, obj in objects.items()}
        built[RUN_STATE] = self._built_run_state
        return {name: own for name, own in built.items() if own}

    def _check_names(self, restoration: Restoration) -> None:
        """Speak of the objects that only the checkpoint has, or only the code."""
        origin = restoration.origin
        state = restoration.state
        tracked_then = state[KEY].get("tracked", state.keys())
        restored = set(map(id, restoration.objects.values()))
        for name, obj in self.objects.items():
            is_new = name not in tracked_then and id(obj) not in restored
            if is_new and stateful.is_member(obj, is_tracked=True):
                warn(
                    f"{name} is tracked but is not in {origin}, so it starts as it was built. If "
                    "it had another name then, track it under that name."
                )
        loop = self._watching()
        fresh = [node for node in loop.baseline.members if id(node.obj) not in restored]
        has_untrained_module = any(node.is_changed and not node.is_tracked for node in fresh)
        for name in restoration.unmatched:
            if name in tracked_then:
                warn(
                    f"{name} is in {origin} but was not tracked before the loop, so it is not "
                    "restored. Use run.step before the loop to build what a later phase needs."
                )
            elif name in state and has_untrained_module:
                what = f"is in {origin}, but no variable has that name now. Give it its old name"
                self.lose([Loss(name, what)])

    def _check_differences(self, restoration: Restoration, is_fork: bool) -> None:
        for name, differences in restoration.differences.items():
            obj = restoration.objects[name]
            listed = trees.some(difference.text for difference in differences)
            what = f"did not come back as it is in {restoration.origin}: {listed}"
            if isinstance(obj, DataLoader):
                what += ". Call iter() inside the loop, or in a generator function"
            else:
                what += (
                    ". Build it as it was at run.step, and have its load_state_dict() take all "
                    "that its state_dict() gives"
                )
            is_rounding = all(difference.is_rounding for difference in differences)
            if not (is_rounding or restoration.is_from_earlier_release):
                self.lose([Loss(name, what)])
            elif not (is_fork and isinstance(obj, torch.nn.Module)):
                warn(f"{name} {what}. This resume is not exact.")

    def _compare_data(self, restoration: Restoration, only_warns: bool) -> None:
        saved = restoration.state[KEY].get("variables", {}).get("data")
        if not saved:
            return
        loop = self._watching()
        survey, _ = loop.survey(trusts_flags=True)
        names = [
            name
            for key, (name, now) in loop.fingerprints(survey).items()
            if key in saved and not Fingerprint(*saved[key]).matches(now)
        ]
        if not names:
            return
        message = (
            f"The data in {trees.some(names)} is not what it was at {restoration.origin}, so going "
            "on could train on what was validation data. Build it the same way each time, as with "
            f"a seeded generator, or pass ignore=[{names[0]!r}] to the loop if it may differ."
        )
        self.refuse(message, only_warns)

    # Lost state

    def lose(self, losses: Iterable[Loss]) -> None:
        """Raise for the first of these, or if the experiment is not exact, warn of each once."""
        for name, what in losses:
            message = f"The loop's state can't be kept: {name} {what}."
            if name not in self.objects:
                message += f" If no result depends on it, give the loop ignore=[{name!r}]."
            self.refuse(message)

    def refuse(self, message: str, only_warns: bool = False) -> None:
        """Raise `LostStateError`, or if the experiment is not exact, warn once."""
        if self._is_exact and not only_warns:
            raise LostStateError(
                f"{message} To train on all the same, open the experiment with exact=False."
            )
        self._say(message)

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    # Saving

    def end_step(self) -> None:
        """After a fork's first step, see that it went as it was taken to."""
        if self._ddp is not None:
            self._ddp.check_apart()
        faults = [*self._rebaser.stale_caches()]
        for name, (scheduler, pace) in self._paces.items():
            if fault := pace.fault(scheduler):
                faults.append(f"{name} {fault}")
                break  # the schedulers inside it would say the same
        self._paces = {}
        self._rebaser = Rebaser()
        for fault in faults:
            warn(f"In this fork, {fault}")

    def check(self) -> None:
        """Raise now for the lost state that the next capture would find."""
        survey, _ = self._watching().survey()
        self.lose(survey.losses)

    def capture(self, is_post_mortem: bool = False) -> dict[str, Any]:
        """A checkpoint's state, as this rank has it."""
        loop = self._watching()
        states, ours, self._built, survey = loop.capture(self.run_state)
        if not is_post_mortem:
            self.lose(survey.losses)
            self._check_size(survey.sizes)
        scope = loop.scope
        ours["tracked"] = sorted(self.objects)
        at_start = self._run_state_at_start
        ours["state"], notes = references.detach(RUN_STATE, self.run_state, scope, at_start)
        if notes:
            ours["state_notes"] = notes
        if self._ddp is not None and (orders := self._ddp.orders()):
            ours["gradient_order"] = orders
        ours["entry_rng"] = self._entry_rng
        ours["rng"] = rng.capture(scope.devices if rng.uses_cuda() else ())
        tracked = {name: states[name] for name in self.objects if name in states}
        return {**tracked, **states, KEY: ours}

    def _check_size(self, sizes: Mapping[str, int]) -> None:
        total = sum(sizes.values())
        if total > _MUCH_STATE and "size" not in self._said:
            self._said.add("size")
            name = max(sizes, key=sizes.__getitem__)
            warn(
                f"Each checkpoint has {total >> 20} MiB besides modules and optimizers, of which "
                f"{name} is the largest part. If that is only a cache, pass ignore=[{name!r}] to "
                "the loop. Otherwise save_every makes checkpoints rarer."
            )

    def info(self) -> dict[str, Any]:
        """What a checkpoint's header says of the objects of the last capture."""
        built = dict(self._built)
        if self._built_run_state:
            built[RUN_STATE] = self._built_run_state
        on_cpu = (*rng.GENERATORS, DataLoader)
        generators = [name for name, obj in self.objects.items() if isinstance(obj, on_cpu)]
        return {"built": built, "cpu": [KEY, *generators]}

    def large_modules(self, nbytes: int) -> dict[str, Any]:
        """The states of the modules that have a tensor of that size. It draws no random number."""
        loop = self._watching()
        saved = {id(node.obj) for node in loop.baseline.members if node.is_changed}
        return {
            name: loop.scope.layout(obj).bare(obj.state_dict())
            for name, obj in loop.scope.objects.items()
            if id(obj) in saved and trained.has_tensor_of(nbytes, obj)
        }

    def trained_addresses(self) -> set[int]:
        return trained.memory_of(self._watching().scope.objects)

    def is_sharded(self) -> bool:
        scope = Scope(self._watching().scope.objects)
        if any(map(sharding.is_zero, scope.objects.values())):
            return True
        return any(map(sharding.is_dtensor, scope.parameters.values()))

    def close(self) -> None:
        """Let go of everything that is the user's."""
        self.end_loop()
        if self._ddp is not None:
            self._ddp.close()
        self.objects.clear()
        self.preexisting = Preexisting()
