"""Turn a run's objects into checkpoints, and a checkpoint back into its objects."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from trialstore._backends.memory import MemoryFolder
from trialstore._backends.posix import dedup as sharing
from trialstore._errors import UnsupportedStateError, warn
from trialstore._format import container, encode, tensors
from trialstore._format.container import Snapshot
from trialstore._storage import background, states
from trialstore._store.claim import Owner
from trialstore._store.record import KEY
from trialstore._store.trial_dir import Slot
from trialstore._torch import rng
from trialstore._torch.distributed import Ranks
from trialstore._torch.tracker import RANKS_KEY, Tracker


class Capture(NamedTuple):
    snapshot: Snapshot
    steady: set[str]

    def frozen(self) -> Capture:
        return Capture(tensors.freeze(self.snapshot), self.steady)


class Keeper:
    """`owner` is None on every rank but the first."""

    def __init__(self, slot: Slot, owner: Owner | None, ranks: Ranks) -> None:
        self.tracker = Tracker()
        self._slot, self._owner, self._ranks = slot, owner, ranks
        self._loaded: states.Loaded | None = None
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
        self.tracker.enter(self._loaded and self._loaded.state, seed)
        return self._loaded and self._loaded.info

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

    def begin(self) -> None:
        self.tracker.start()
        if self._loaded is None:
            with suppress(UnsupportedStateError):  # a lazy layer has no values yet
                self._watch(self.tracker.large_modules(sharing.SMALLEST))
            return
        (saved, info), self._loaded = self._loaded, None
        origin = f"step {info['step']} of trial {self._slot.folder.label}"
        is_fork = info["trial"] != self._slot.id and self._slot.stored().parent is not None
        self._watch({name: state for name, state in saved.items() if name != KEY})
        self.tracker.restore(saved, info, origin, is_fork)

    def _watch(self, state: dict[str, Any]) -> None:
        """Show the watcher the tensors before the first step, so that it sees which change."""
        if self._shares:
            self._watcher.steady(encode.encode(state, allow_pickle=self._slot.home.allow_pickle))

    def capture(self) -> Capture:
        state = self.tracker.capture(with_replicas=not self._ranks.rank)
        snapshot = encode.encode(state, allow_pickle=self._slot.home.allow_pickle)
        if not self._shares:
            return Capture(snapshot, set())
        steady = self._watcher.steady(snapshot, self.tracker.trained_addresses)
        return Capture(snapshot, steady)

    def commit(self, capture: Capture, info: dict[str, Any]) -> None:
        snapshot, owner, writer = capture.snapshot, self._owner, self._slot.home.writer
        if self._ranks.size > 1:
            own = b"" if owner else container.to_bytes(replace(snapshot, saved=None))
            parts = self._ranks.gather(bytes(own))
            snapshot = encode.merge(
                snapshot, encode.encode({RANKS_KEY: parts[1:]}, allow_pickle=False)
            )
        info = {**info, **self.tracker.info()}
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
        self.tracker.objects.clear()
        self._loaded = None


def _submit(
    writer: background.Writer, owner: Owner, snapshot: Snapshot, steady: set[str]
) -> background.Save:
    return writer.submit(owner.slot.folder, snapshot, lambda frozen: owner.commit(frozen, steady))
