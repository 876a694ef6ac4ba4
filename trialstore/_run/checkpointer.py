"""Turn a run's objects into checkpoints, and a checkpoint back into its objects."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trialstore._errors import RanksApartError, UnsupportedStateError, warn
from trialstore._format import tensors
from trialstore._format.container import Snapshot
from trialstore._format.header import KEY
from trialstore._run import change_watcher
from trialstore._storage import background, states
from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.record import Status
from trialstore._store.trial_dir import TrialDir
from trialstore._torch.base import sharding, trees
from trialstore._torch.objects import in_place
from trialstore._torch.tracker import RANKS_KEY, Tracker


class Capture(NamedTuple):
    snapshot: Snapshot
    unchanging: set[str]
    offer: Any = None  # what a rank tells the others of it

    def frozen(self) -> Capture:
        return self._replace(snapshot=tensors.freeze(self.snapshot))


def warn_if_other_ranks(loaded: states.Loaded, then: int, now: int) -> None:
    if then != now:
        warn(
            f"Step {loaded.info['step']} was saved by {then} ranks and is resumed by {now}, "
            "so this resume is not exact."
        )


class Checkpointer:
    """Of a run in one process. `joint` has that of several ranks."""

    def __init__(self, tracker: Tracker, trial: TrialDir, claim: Claim | None) -> None:
        self.loaded: states.Loaded | None = None  # from the run's entry until the restore
        self._tracker = tracker
        self._trial = trial
        self._claim = claim
        self._allow_pickle = trial.experiment.allow_pickle
        self._writer = trial.experiment.writer
        self._watcher = change_watcher.ChangeWatcher()
        self._layouts = sharding.Layouts()
        self._saves: deque[background.Save] = deque()
        self._is_fork = False

    def _claimed(self) -> Claim:
        assert self._claim is not None
        return self._claim

    def enter(self, seed: int | None) -> Progress:
        """Load the checkpoint to resume from, replay its entry's RNGs, and return its history."""
        progress = self._resume()
        self._tracker.enter(self.loaded.state if self.loaded else None, seed)
        return progress

    def _resume(self) -> Progress:
        if self._claimed().before.status is Status.INTERRUPTED:  # perhaps on several ranks
            self._claimed().drop_unfinished()
        self.loaded, progress = self._claimed().resume(partial(self._trial.load, to_restore=True))
        if (loaded := self.loaded) is not None:
            embedded = loaded.state.pop(RANKS_KEY, ())  # where format 1 kept the other ranks' parts
            warn_if_other_ranks(loaded, len(loaded.parts) or len(embedded) + 1, 1)
        self._is_fork = self._forks()
        return progress

    def _forks(self) -> bool:
        """Whether the objects take the settings that they are now built with."""
        if self.loaded is None:
            return False
        info = self.loaded.info
        record = self._claimed().record
        is_fork = info["trial"] != self._trial.id and record.parent is not None
        return bool(is_fork or record.search_state.extended == info["step"])

    def restore(self, last_step: int | None, reading: AbstractContextManager[None]) -> None:
        """As the loop starts. It also shows the watcher the tensors, so it sees which change."""
        self._tracker.start(self.loaded.state if self.loaded else None)
        if self.loaded is None:
            with suppress(UnsupportedStateError):  # the first save will say why
                self._watch(self._tracker.large_modules(change_watcher.SMALLEST))
            return
        with reading:
            if (unread := self.loaded.unread) is not None:
                unread.read(in_place.places(self._tracker.objects, self.loaded.state))
            self._fit()
        saved = self.loaded.state
        info = self.loaded.info
        self.loaded = None
        origin = f"step {info['step']} of trial {self._trial.folder.label}"
        self._watch({name: state for name, state in saved.items() if name != KEY})
        self._tracker.restore(saved, info, origin, self._is_fork, last_step)

    def _fit(self) -> None:
        assert self.loaded is not None
        self._tracker.reshard(self.loaded.state)

    def _watch(self, state: dict[str, Any]) -> None:
        if sharding.dtensors() or trees.has_tensor_of(change_watcher.SMALLEST, state):
            self._watcher.unchanging(self._encode(state)[0])

    def _encode(self, state: dict[str, Any]) -> tuple[Snapshot, dict[str, sharding.Layout]]:
        return sharding.encoded(state, self._allow_pickle, self._layouts)

    def capture(self) -> Capture:
        snapshot, layouts = self._encode(self._tracker.capture())
        for name, layout in layouts.items():
            if layout.region.shape != layout.shape:
                raise RanksApartError.of_shards(name)
        return Capture(
            snapshot, self._watcher.unchanging(snapshot, self._tracker.trained_addresses)
        )

    def commit(self, capture: Capture, progress: Progress, info: dict[str, Any]) -> None:
        info = {"step": progress.step, **info, **self._tracker.info()}
        write = partial(self._claimed().commit, progress=progress, unchanging=capture.unchanging)
        self._submit(replace(capture.snapshot, info=info), write)

    def _submit(self, snapshot: Snapshot, write: Callable[[Snapshot], None]) -> None:
        def timed(frozen: Snapshot) -> None:
            began = time.thread_time()
            write(frozen)
            self._trial.experiment.save_interval.note_background_write(time.thread_time() - began)

        if self._writer is None or self._trial.folder.in_memory:
            write(snapshot)
        else:
            self._saves.append(self._writer.submit(self._trial.folder, snapshot, timed))

    def drop_unfinished(self) -> None:
        """What a save that failed has left. One process's leaves nothing."""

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
