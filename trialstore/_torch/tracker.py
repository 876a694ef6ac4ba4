"""All that a run saves and restores: the tracked objects, ``run.state`` and the global RNGs."""

from __future__ import annotations

from typing import Any

from trialstore._errors import MisuseError, warn
from trialstore._format.header import KEY
from trialstore._torch import advice, fork_overrides, rng, stateful

RANKS_KEY = f"{KEY}.ranks"


class Tracker:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.run_state: dict[str, Any] = {}
        self._entry_rng: dict[str, Any] = {}
        self._built: dict[str, fork_overrides.Settings] = {}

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
            self._built.update(fork_overrides.as_built(objects))

    def start(self) -> None:
        """As the loop starts, and before any restore."""
        for message in advice.inexact_setups(self.objects):
            warn(message)
        self._built = fork_overrides.as_built(self.objects)

    def restore(
        self, saved: dict[str, Any], info: dict[str, Any], origin: str, is_fork: bool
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
        if is_fork:
            saved = fork_overrides.retune(present, saved, info["built"], self._built)
        stateful.restore(present, saved, ours["extras"], origin)
        stateful.restore_modes(present, ours["extras"])
        counters = stateful.onto_devices_of(lambda: self.run_state, ours["state"])
        self.run_state.clear()
        self.run_state.update(counters)
        if ours["rng"] is not None:
            rng.restore(ours["rng"])

    def capture(self, with_replicas: bool = True) -> dict[str, Any]:
        """A checkpoint's state. Of several ranks, only the first saves what they all have."""
        mine = self.objects if with_replicas else stateful.per_rank(self.objects)
        saved, extras = stateful.capture(mine)
        ours = {"state": self.run_state, "extras": extras, "entry_rng": self._entry_rng}
        return {**saved, KEY: {**ours, "rng": rng.capture()}}

    def info(self) -> dict[str, Any]:
        """What a checkpoint's header says of its objects."""
        return {"built": dict(self._built), "cpu": [KEY, *stateful.generator_names(self.objects)]}

    def large_modules(self, nbytes: int) -> dict[str, Any]:
        """The states of the modules that have a tensor of that size. It draws no random number."""
        return stateful.capture(stateful.modules_with_tensors_of(nbytes, self.objects))[0]

    def trained_addresses(self) -> set[int]:
        return stateful.trained_addresses(self.objects)
