"""Turn a run's objects into checkpoints, and a checkpoint back into its objects.

A checkpoint has the state of the loop that it was saved in, and the *ends* of the loops before it.
An end is the state in the checkpoint of a loop's last step, which is read back when another loop
follows. So a run with one loop keeps no copy.
"""

from __future__ import annotations

import copy
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trialstore._errors import RanksApartError, UnsupportedStateError, warn
from trialstore._format import encode, tensors
from trialstore._format.container import Snapshot
from trialstore._format.header import KEY
from trialstore._run.checkpoints import change_watcher
from trialstore._run.loop import Loop
from trialstore._storage import background, states
from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.record import Status
from trialstore._store.trial_dir import TrialDir
from trialstore._torch.base import sharding, trees
from trialstore._torch.restoring import Restoration
from trialstore._torch.tracker import Tracker

ENDS_KEY = f"{KEY}.ends"
RANKS_KEY = f"{KEY}.ranks"  # where format 1 kept the other ranks' parts
_INFO_OF_AN_END = ("step", "trial", "ended", "loop", "last_step", "built")


class Capture(NamedTuple):
    """A run's state as it is to be written."""

    snapshot: Snapshot
    unchanging: set[str]  # the tensors that are worth sharing between checkpoints
    info: dict[str, Any]
    offer: Any = None  # what a rank tells the others of it

    def frozen(self) -> Capture:
        """A copy that later changes to the live tensors don't reach."""
        return self._replace(snapshot=tensors.freeze(self.snapshot))


class SavedLoop(NamedTuple):
    """What a checkpoint has of one loop."""

    state: dict[str, Any]
    info: dict[str, Any]
    is_end: bool  # a later loop has trained since


def warn_if_other_ranks(loaded: states.Loaded, then: int, now: int) -> None:
    if then != now:
        warn(
            f"Step {loaded.info['step']} was saved by {then} ranks and is resumed by {now}, so "
            "this resume is not exact. For an exact one, use as many ranks as before."
        )


class Checkpointer(ABC):
    """Saves and loads the checkpoints of one run.

    Attributes:
        loaded: The checkpoint to resume from, until the loop that it was saved in is restored.
        has_same_ranks: Whether as many ranks saved that as are resuming it.
    """

    def __init__(self, tracker: Tracker, trial: TrialDir) -> None:
        self.loaded: states.Loaded | None = None
        self.has_same_ranks = True
        self._tracker = tracker
        self._trial = trial
        self._allow_pickle = trial.experiment.allow_pickle
        self._watcher = change_watcher.ChangeWatcher()
        self._layouts = sharding.Layouts()
        self._saves: deque[background.Save] = deque()
        self._ends: list[dict[str, Any] | None] = []  # None for a loop that had no step

    @abstractmethod
    def resume(self) -> Progress:
        """Load the checkpoint to resume from, and return the history up to it."""

    @abstractmethod
    def capture(self, ours: Mapping[str, Any]) -> Capture:
        """The run's state now. `ours` is added to what it has under the key "trialstore"."""

    @abstractmethod
    def commit(self, capture: Capture, progress: Progress, info: dict[str, Any]) -> None:
        """Write a checkpoint, or have the background writer do so."""

    @abstractmethod
    def _read_back(self, step: int) -> states.Loaded | None:
        """This process's whole state in a checkpoint, or None if it can never be resumed."""

    # Restoring

    def saved_loop(self, index: int) -> SavedLoop | None:
        """What is to be restored as that loop starts, if anything."""
        if self.loaded is None:
            return None
        if index == Loop.from_info(self.loaded.info).index:
            return SavedLoop(self.loaded.state, self.loaded.info, is_end=False)
        end = self.loaded.state[ENDS_KEY][index]
        return end and SavedLoop(end["state"], end["info"], is_end=True)

    def prepare(self, index: int) -> Restoration | None:
        """Read and fit the state that a loop is restored to, once the tracker has started it.

        It also shows the watcher the tensors, so that the first save knows which have changed.
        """
        saved = self.saved_loop(index)
        if saved is None:
            if self.loaded is not None:
                self._ends.append(None)
            with suppress(UnsupportedStateError):  # the first save will say why
                self._watch(self._tracker.large_modules(change_watcher.SMALLEST))
            return None
        restoration = self._fit(index)
        if saved.is_end:
            self._ends.append({"state": restoration.state, "info": saved.info})
            # Training goes on in some of the tensors that a restore is given.
            return self._restoration(saved._replace(state=copy.deepcopy(restoration.state)))
        self._let_go_of_loaded()
        state = restoration.state
        state.pop(ENDS_KEY, None)
        self._watch({name: own for name, own in state.items() if name != KEY})
        return restoration

    def _restoration(self, saved: SavedLoop) -> Restoration:
        origin = f"step {saved.info['step']} of trial {self._trial.folder.label}"
        state = {name: own for name, own in saved.state.items() if name != ENDS_KEY}
        return self._tracker.restoration(state, origin)

    def _read(self, index: int) -> Restoration:
        """Match a loop's saved state with the objects, and read the tensors that are unread."""
        saved = self.saved_loop(index)
        assert self.loaded is not None and saved is not None
        restoration = self._restoration(saved)
        if not saved.is_end and self.loaded.unread is not None:
            self.loaded.unread.read(restoration.targets())
            self.loaded = self.loaded._replace(unread=None)
        return restoration

    def _fit(self, index: int) -> Restoration:
        restoration = self._read(index)
        restoration.reshard(self._tracker.run_state)
        return restoration

    def _let_go_of_loaded(self) -> None:
        self.loaded = None

    def keep_end(self, loop: Loop, step: int) -> None:
        """As another loop starts: have the later checkpoints carry the end of this one."""
        if len(self._ends) > loop.index:
            return  # it was restored from its end
        self.check_saves(wait=True)
        loaded = self._read_back(step) if step > loop.first else None
        if loaded is None:
            self._ends.append(None)
            return
        state = {k: own for k, own in loaded.state.items() if k not in (ENDS_KEY, RANKS_KEY)}
        info = {key: loaded.info[key] for key in _INFO_OF_AN_END if key in loaded.info}
        self._ends.append({"state": state, "info": info})

    # Saving

    def _watch(self, state: dict[str, Any]) -> None:
        if sharding.dtensors() or trees.has_tensor_of(change_watcher.SMALLEST, state):
            self._watcher.unchanging(self._encode(state)[0])

    def _encode(self, state: dict[str, Any]) -> tuple[Snapshot, dict[str, sharding.Layout]]:
        if sharding.dtensors() is None:
            return encode.encode(state, allow_pickle=self._allow_pickle), {}
        return sharding.encoded(state, self._allow_pickle, self._layouts)

    def _capture(self, ours: Mapping[str, Any]) -> tuple[Capture, dict[str, sharding.Layout]]:
        state = self._tracker.capture()
        state[KEY].update(ours)
        info = self._tracker.info()
        if self._ends:
            state[ENDS_KEY] = list(self._ends)
            info["cpu"].append(ENDS_KEY)
        snapshot, layouts = self._encode(state)
        unchanging = self._watcher.unchanging(snapshot, self._tracker.trained_addresses)
        return Capture(snapshot, unchanging, info), layouts

    def _submit(self, snapshot: Snapshot, write: Callable[[Snapshot], None]) -> None:
        def timed(frozen: Snapshot) -> None:
            began = time.thread_time()
            write(frozen)
            self._trial.experiment.save_interval.note_background_write(time.thread_time() - began)

        writer = self._trial.experiment.writer
        if writer is None or self._trial.folder.in_memory:
            write(snapshot)
        else:
            self._saves.append(writer.submit(self._trial.folder, snapshot, timed))

    def _commit_alone(
        self, claim: Claim, capture: Capture, progress: Progress, info: dict[str, Any]
    ) -> None:
        write = partial(claim.commit, progress=progress, unchanging=capture.unchanging)
        self._submit(replace(capture.snapshot, info={**info, **capture.info}), write)

    def drop_unfinished(self) -> None:  # noqa: B027
        """Remove what a save that failed has left. One process's leaves nothing."""

    def check_saves(self, wait: bool = False) -> None:
        """Raise the failure of a background save. With `wait`, none is under way afterwards."""
        if wait:
            background.wait_for(self._trial.folder)
        while self._saves and (wait or self._saves[0].is_over):
            self._saves.popleft().result()

    def drain(self) -> None:
        """Wait for the writes, whatever becomes of them."""
        while self._saves:
            self._saves.popleft().exception()

    def close(self) -> None:
        """Let go of everything that is the user's."""
        self.drain()
        self._let_go_of_loaded()
        self._ends = []


class SoloCheckpointer(Checkpointer):
    """The checkpointer of a run in one process."""

    def __init__(self, tracker: Tracker, trial: TrialDir, claim: Claim) -> None:
        super().__init__(tracker, trial)
        self._claim = claim

    def resume(self) -> Progress:
        if self._claim.before.status is Status.INTERRUPTED:  # perhaps on several ranks
            self._claim.drop_unfinished()
        self.loaded, progress = self._claim.resume(partial(self._trial.load, to_restore=True))
        if self.loaded is not None:
            embedded = self.loaded.state.pop(RANKS_KEY, ())
            saved_by = len(self.loaded.parts) or len(embedded) + 1
            self.has_same_ranks = saved_by == 1
            warn_if_other_ranks(self.loaded, saved_by, 1)
        return progress

    def _read_back(self, step: int) -> states.Loaded:
        return self._trial.load(step)

    def capture(self, ours: Mapping[str, Any]) -> Capture:
        capture, layouts = self._capture(ours)
        for name, layout in layouts.items():
            if layout.region.shape != layout.shape:
                raise RanksApartError.of_shards(name)
        return capture

    def commit(self, capture: Capture, progress: Progress, info: dict[str, Any]) -> None:
        self._commit_alone(self._claim, capture, progress, info)
