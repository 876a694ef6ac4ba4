"""Turn a run's objects into checkpoints, and a checkpoint back into its objects."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trialstore._backends import shared
from trialstore._backends.base import Put
from trialstore._backends.memory import MemoryFolder
from trialstore._errors import UnsupportedStateError, warn
from trialstore._format import container, encode, tensors
from trialstore._format.container import Snapshot
from trialstore._format.header import KEY
from trialstore._run import change_watcher
from trialstore._storage import background, states
from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.trial_dir import TrialDir
from trialstore._torch import in_place, rng, trees
from trialstore._torch.distributed import Ranks
from trialstore._torch.tracker import RANKS_KEY, Tracker


class Capture(NamedTuple):
    snapshot: Snapshot
    unchanging: set[str]

    def frozen(self) -> Capture:
        return Capture(tensors.freeze(self.snapshot), self.unchanging)


class Checkpointer:
    """`claim` is None on every rank but the first."""

    def __init__(
        self, tracker: Tracker, trial: TrialDir, claim: Claim | None, ranks: Ranks
    ) -> None:
        self.loaded: states.Loaded | None = None  # from the run's entry until the restore
        self._tracker, self._trial, self._claim, self._ranks = tracker, trial, claim, ranks
        self._allow_pickle, self._writer = trial.experiment.allow_pickle, trial.experiment.writer
        self._watcher = change_watcher.ChangeWatcher()
        self._saves: deque[background.Save] = deque()

    def enter(self, seed: int | None) -> Progress:
        """Load the checkpoint to resume from, replay its entry's RNGs, and return its history."""

        def resume() -> Progress:
            assert self._claim is not None
            self.loaded, progress = self._claim.resume()
            return progress

        progress = self._ranks.lead(resume)
        if self._ranks.rank:
            self._trial.folder.refresh()
        if progress.step and self._ranks.rank:
            self.loaded = self._trial.load(progress.step)
        if self.loaded is not None:
            self._take_own_part(self.loaded)
        self._tracker.enter(self.loaded.state if self.loaded else None, seed)
        return progress

    def _take_own_part(self, loaded: states.Loaded) -> None:
        state, step, rank = loaded.state, loaded.info["step"], self._ranks.rank
        embedded = state.pop(RANKS_KEY, ())  # where format 1 kept the parts
        if (then := len(embedded or loaded.parts) + 1) != self._ranks.size:
            warn(
                f"Step {step} was saved by {then} ranks and is resumed by {self._ranks.size}, "
                "so this resume is not exact."
            )
        if rank >= then:  # a new rank must not repeat rank 0's random stream
            state[KEY].update(entry_rng=rng.capture(), rng=None)
        elif rank:
            folder = self._trial.folder.child(shared.folder_name(states.step_file(step)))
            file = "part" if embedded else shared.file_name(loaded.parts[rank - 1])
            if embedded:
                folder = MemoryFolder.new()
                folder.commit([Put(file, embedded[rank - 1])])
            own = states.load(folder, file, allow_pickle=self._allow_pickle).state
            own[KEY]["extras"] = {**state[KEY]["extras"], **own[KEY]["extras"]}
            state.update(own)

    def restore(self, last_step: int | None) -> None:
        """As the loop starts. It also shows the watcher the tensors, so it sees which change."""
        self._tracker.start()
        if self.loaded is None:
            with suppress(UnsupportedStateError):  # the first save will say why
                self._watch(self._tracker.large_modules(change_watcher.SMALLEST))
            return
        (saved, info, _, unread), self.loaded = self.loaded, None
        if unread is not None:
            unread.read(in_place.places(self._tracker.objects, saved))
        origin = f"step {info['step']} of trial {self._trial.folder.label}"
        record = self._claim.record if self._claim else self._trial.stored()
        is_fork = info["trial"] != self._trial.id and record.parent is not None
        is_fork |= record.search_state.extended == info["step"]  # it too takes the new settings
        self._watch({name: state for name, state in saved.items() if name != KEY})
        self._tracker.restore(saved, info, origin, is_fork, last_step)

    def _watch(self, state: dict[str, Any]) -> None:
        if self._claim is not None and trees.has_tensor_of(change_watcher.SMALLEST, state):
            self._watcher.unchanging(encode.encode(state, allow_pickle=self._allow_pickle))

    def capture(self) -> Capture:
        state = self._tracker.capture(with_replicas=self._claim is not None)
        snapshot = encode.encode(state, allow_pickle=self._allow_pickle)
        if self._claim is None:
            return Capture(snapshot, set())
        return Capture(
            snapshot, self._watcher.unchanging(snapshot, self._tracker.trained_addresses)
        )

    def commit(self, capture: Capture, progress: Progress, info: dict[str, Any]) -> None:
        snapshot, claim = capture.snapshot, self._claim
        own = b"" if claim else bytes(container.to_bytes(replace(snapshot, saved=None)))
        parts = self._ranks.gather(own)[1:]
        snapshot = replace(snapshot, info={"step": progress.step, **info, **self._tracker.info()})

        def write() -> None:
            assert claim is not None
            commit = partial(
                claim.commit, progress=progress, unchanging=capture.unchanging, parts=parts
            )
            if self._writer is None:
                commit(snapshot)
            else:
                self._saves.append(self._writer.submit(self._trial.folder, snapshot, commit))

        self._ranks.lead(write)

    def check_saves(self, wait: bool = False) -> None:
        """Raise the failure of a background save. With `wait`, none is under way afterwards."""
        if wait:
            background.wait_for(self._trial.folder)
        while self._saves and (wait or self._saves[0].done()):
            self._saves.popleft().result()

    def drain(self) -> None:
        """Wait for the writes, whatever becomes of them."""
        while self._saves:
            self._saves.popleft().exception()

    def close(self) -> None:
        """Let go of everything that is the user's."""
        self.drain()
        self._tracker.close()
        self.loaded = None
