"""Turn a run's objects into checkpoints, and a checkpoint back into its objects."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from trialstore._errors import UnsupportedStateError, warn
from trialstore._format import container, encode, tensors
from trialstore._format.container import Snapshot
from trialstore._storage import background, sharing, states
from trialstore._storage.memory import MemoryFolder
from trialstore._training import advice, objects, rng, tuning
from trialstore._training.ranks import Ranks
from trialstore._trials.ownership import Owner
from trialstore._trials.records import KEY
from trialstore._trials.slots import Slot

RANKS_KEY = f"{KEY}.ranks"  # a whole .state file from each rank but the first


class Capture(NamedTuple):
    snapshot: Snapshot
    steady: set[str]

    def frozen(self) -> Capture:
        return Capture(tensors.freeze(self.snapshot), self.steady)


class Keeper:
    """`owner` is None on every rank but the first."""

    def __init__(self, slot: Slot, owner: Owner | None, ranks: Ranks) -> None:
        self.tracked: dict[str, Any] = {}
        self._slot, self._owner, self._ranks = slot, owner, ranks
        self._loaded: states.Loaded | None = None
        self._entry_rng: dict[str, Any] = {}
        self._built: dict[str, tuning.Settings] = {}
        self._shares = owner is not None and slot.folder.path is not None
        self._watcher = sharing.ChangeWatcher()
        self._saves: deque[background.Save] = deque()

    def enter(self, seed: int | None) -> dict[str, Any] | None:
        """Load the checkpoint to resume from, replay its entry's RNGs, and return its info."""

        def load() -> int | None:
            assert self._owner is not None
            self._loaded = self._owner.load_newest()
            return self._loaded.info["step"] if self._loaded else None

        step = self._ranks.lead(load)
        if step is not None and self._ranks.rank:
            self._loaded = self._load_for_this_rank(step)
        if self._loaded is not None:
            if (then := len(self._loaded.state.pop(RANKS_KEY, ())) + 1) != self._ranks.size:
                warn(
                    f"Step {step} was saved by {then} ranks and is resumed by {self._ranks.size}, "
                    "so this resume is not exact."
                )
            self._entry_rng = self._loaded.state[KEY]["entry_rng"]
            rng.restore(self._entry_rng)
            return self._loaded.info
        if seed is not None:
            rng.seed_all(seed)
        self._entry_rng = rng.capture()
        return None

    def _load_for_this_rank(self, step: int) -> states.Loaded:
        allow_pickle = self._slot.home.allow_pickle
        loaded = states.load(self._slot.folder, states.step_file(step), allow_pickle=allow_pickle)
        ours, others = loaded.state[KEY], loaded.state.get(RANKS_KEY, ())
        if self._ranks.rank > len(others):  # a new rank must not repeat rank 0's random stream
            ours.update(entry_rng=rng.capture(), rng=None)
            return loaded
        scratch = MemoryFolder.new()
        scratch.write("rank", others[self._ranks.rank - 1])
        own = states.load(scratch, "rank", allow_pickle=allow_pickle).state
        own[KEY]["extras"] = {**ours["extras"], **own[KEY]["extras"]}
        loaded.state.update(own)
        return loaded

    def track(self, found: dict[str, Any], in_loop: bool) -> None:
        self.tracked.update(found)
        if in_loop:
            self._built.update(tuning.as_built(found))

    def begin(self, run_state: dict[str, Any]) -> None:
        """As the loop starts: restore the objects, then `run_state`, and last the RNGs."""
        for message in advice.inexact_setups(self.tracked):
            warn(message)
        self._built = tuning.as_built(self.tracked)
        if self._loaded is None:
            self._watch_modules()
            return
        (saved, info), self._loaded = self._loaded, None
        ours = saved.pop(KEY)
        origin = f"step {info['step']} of trial {self._slot.folder.label}"
        for name in self.tracked:
            if name not in saved:
                warn(f"{name} is tracked but is not in {origin}, so it starts as it was built.")
        for name in saved:
            if name not in self.tracked:
                warn(
                    f"{name} is in {origin} but was not tracked before the loop, so it is not "
                    "restored. Use run.step before the loop to build what a later phase needs."
                )
        present = {name: obj for name, obj in self.tracked.items() if name in saved}
        if info["trial"] != self._slot.id and self._slot.stored().parent is not None:
            saved = tuning.retune(present, saved, info["built"], self._built)
        self._watch(saved)
        objects.restore(present, saved, ours["extras"], origin)
        objects.restore_modes(present, ours["extras"])
        counters = objects.onto_devices_of(lambda: run_state, ours["state"])
        run_state.clear()
        run_state.update(counters)
        if ours["rng"] is not None:
            rng.restore(ours["rng"])

    def _watch(self, state: dict[str, Any]) -> None:
        """Show the watcher the tensors before the first step, so that it sees which change."""
        if self._shares:
            self._watcher.steady(encode.encode(state, allow_pickle=self._slot.home.allow_pickle))

    def _watch_modules(self) -> None:
        # Only modules: asking a loader for its state draws random numbers.
        modules = objects.modules_with_tensors_of(sharing.SMALLEST, self.tracked)
        with suppress(UnsupportedStateError):  # a lazy layer has no values yet
            self._watch(objects.capture(modules)[0])

    def state(self, run_state: dict[str, Any]) -> dict[str, Any]:
        mine = objects.per_rank(self.tracked) if self._ranks.rank else self.tracked
        saved, extras = objects.capture(mine)
        ours = {"state": run_state, "extras": extras, "entry_rng": self._entry_rng}
        return {**saved, KEY: {**ours, "rng": rng.capture()}}

    def capture(self, run_state: dict[str, Any]) -> Capture:
        snapshot = encode.encode(self.state(run_state), allow_pickle=self._slot.home.allow_pickle)
        if not self._shares:
            return Capture(snapshot, set())
        steady = self._watcher.steady(snapshot, lambda: objects.trained_addresses(self.tracked))
        return Capture(snapshot, steady)

    def commit(self, capture: Capture, info: dict[str, Any]) -> None:
        snapshot, owner, writer = capture.snapshot, self._owner, self._slot.home.writer
        if self._ranks.size > 1:
            own = b"" if owner else container.to_bytes(replace(snapshot, saved=None))
            parts = self._ranks.gather(bytes(own))
            snapshot = encode.merge(
                snapshot, encode.encode({RANKS_KEY: parts[1:]}, allow_pickle=False)
            )
        on_cpu = [KEY, *objects.generator_names(self.tracked)]
        info = {**info, "built": dict(self._built), "cpu": on_cpu}
        snapshot, steady = replace(snapshot, info=info), capture.steady

        def write() -> None:
            assert owner is not None
            if writer is None:
                owner.commit(snapshot, steady)
            else:
                self._saves.append(_submit(writer, owner, snapshot, steady))

        self._ranks.lead(write)

    def check_saves(self, wait: bool = False) -> None:
        """Raise the failure of a background save. With `wait`, none is under way afterwards."""
        if wait:
            background.wait_for(self._slot.folder)
        while self._saves and (wait or self._saves[0].done()):
            self._saves.popleft().result()

    def drain(self) -> None:
        """Wait for the writes, whatever becomes of them."""
        while self._saves:
            self._saves.popleft().exception()

    def close(self) -> None:
        """Let go of everything that is the user's."""
        self.drain()
        self.tracked.clear()
        self._loaded = None


def _submit(
    writer: background.Writer, owner: Owner, snapshot: Snapshot, steady: set[str]
) -> background.Save:
    return writer.submit(owner.slot.folder, snapshot, lambda frozen: owner.commit(frozen, steady))
