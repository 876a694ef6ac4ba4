"""Checkpoints that several ranks write together.

Each rank puts its part, under the owner's fence and all at once: its own tree, its shards, and
whatever else of its state differs from rank 0's. When it has heard that every part is durable,
rank 0 publishes the checkpoint itself, which holds what is replicated and names the parts.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any

import xxhash

from trialstore._backends import shared
from trialstore._backends.base import Put
from trialstore._backends.memory import MemoryFolder
from trialstore._errors import (
    CorruptStateError,
    MisuseError,
    OwnershipLostError,
    RemoteError,
    TrialStoreError,
    UnsupportedStateError,
)
from trialstore._format import blocks, container, decode, shards
from trialstore._format.container import Piece, Snapshot
from trialstore._format.header import KEY
from trialstore._ranks.messages import Ranks
from trialstore._run.checkpoints.checkpointer import (
    ENDS_KEY,
    RANKS_KEY,
    Capture,
    Checkpointer,
    warn_if_other_ranks,
)
from trialstore._run.ranks import manifest
from trialstore._run.ranks.manifest import Chunk, Offer
from trialstore._storage import background, parts, states
from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.trial_dir import TrialDir
from trialstore._torch import rng
from trialstore._torch.restoring import Restoration
from trialstore._torch.tracker import Tracker


def _digest(piece: Piece) -> Any:
    """Of every byte: even what DDP replicates may differ in a few, as under local SGD."""
    if piece.stream is None and piece.nbytes:
        content: Any = xxhash.xxh3_128_digest(blocks.view_of(piece.address, piece.nbytes))
    else:
        content = container.checksum_alone(piece)
    return piece.dtype, tuple(piece.shape), content


class JointCheckpointer(Checkpointer):
    """The checkpointer of a run on several ranks.

    `claim` is None on every rank but the first, and `token` is that of its lease.
    """

    def __init__(
        self, tracker: Tracker, trial: TrialDir, claim: Claim | None, ranks: Ranks, token: str
    ) -> None:
        super().__init__(tracker, trial)
        self._claim = claim
        self._ranks = ranks
        self._own: parts.RankState | None = None
        self._saved_by = 0  # how many ranks
        self._planned: tuple[Any, dict[str, shards.Sharded]] = None, {}
        self._token = token
        trial.folder.refresh()
        self._fence = trial.experiment.leases.fence_of(self._token)
        if ranks.rank and not trial.folder.in_memory:
            try:
                self._fence.check(trial.folder.label)
            except OwnershipLostError as error:
                raise MisuseError(
                    f"Rank {ranks.rank} does not see rank 0's claim in {trial.folder.label}. All "
                    "ranks must use the same experiment, in a store that they share."
                ) from error

    # Resuming

    def resume(self) -> Progress:
        if self._claim is None:
            while (step := self._ranks.lead(lambda: None)) is not None:
                self._load_together(step, raises=False)
        else:
            self._claim.drop_unfinished()
            self.loaded, progress = self._claim.resume(partial(self._load_together, raises=True))
            self._ranks.lead(lambda: None)
        progress, is_resumed = self._ranks.lead(lambda: (progress, self.loaded is not None))
        if not is_resumed:
            self.loaded = self._own = None
        elif self.loaded is not None:
            self._take_own_state(self.loaded)
        return progress

    def _load_together(self, step: int, raises: bool) -> Any:
        """Damage that any rank finds is raised on rank 0, which then falls back to another step."""
        if raises:
            if self._trial.folder.in_memory:
                raise MisuseError(
                    "Ranks can't resume from an in-memory store: each has its own. Use a folder "
                    "or a bucket that they all see."
                )
            self._ranks.lead(lambda: step)
        damage = self.loaded = self._own = None
        try:
            self._load(step)
        except CorruptStateError as error:
            damage = RemoteError(error)
        for found in filter(None, self._ranks.gather(damage, "load")):
            if raises:
                found.reraise()
        return self.loaded

    def _load(self, step: int, in_shares: bool = True) -> None:
        folder = self._trial.folder
        file = states.step_file(step)
        ranks = self._ranks
        folder.refresh()
        if not (then := len(states.describe(folder, file).parts)):
            self.loaded = self._trial.load(step, to_restore=True)
            return
        as_saved = in_shares and then == ranks.size
        own = parts.RankState(folder, file, ranks.rank, ranks.size, self._allow_pickle, as_saved)
        self.loaded = states.Loaded(own.state, own.header.info, own.header.parts)
        self._own = own

    def _take_own_state(self, loaded: states.Loaded) -> None:
        state = loaded.state
        rank = self._ranks.rank
        embedded = state.pop(RANKS_KEY, ())
        self._saved_by = len(loaded.parts) or len(embedded) + 1
        self.has_same_ranks = self._saved_by == self._ranks.size
        warn_if_other_ranks(loaded, self._saved_by, self._ranks.size)
        if rank >= self._saved_by:  # a new rank must not repeat rank 0's random stream
            seed = rng.derive_seed(rank, loaded.info["trial"], loaded.info["step"])
            rng.seed_all(seed)
            state[KEY]["rng"] = rng.capture()
        elif rank and embedded:
            (folder := MemoryFolder.new()).commit([Put("part", embedded[rank - 1])])
            own = states.load(folder, "part", allow_pickle=self._allow_pickle).state
            own[KEY]["extras"] = {**state[KEY]["extras"], **own[KEY]["extras"]}
            if loaded.unread is not None:
                loaded.unread.read({})
                self.loaded = loaded._replace(unread=None)
            state.update(own)

    def _fit(self, index: int) -> Restoration:
        assert self.loaded is not None
        run_state = self._tracker.run_state
        restoration = self._read(index)
        if self._own is not None and not restoration.has_its_share(run_state):
            self._load(self.loaded.info["step"], in_shares=False)
            restoration = self._read(index)
        restoration.reshard(run_state, self._own)
        if self._saved_by < self._ranks.size:
            self._keep_own_generators(restoration)
        return restoration

    def _read_back(self, step: int) -> states.Loaded | None:
        if self._trial.folder.in_memory:
            return None
        self._load(step)
        loaded = self.loaded
        assert loaded is not None
        if loaded.unread is not None:
            loaded.unread.read({})
        state = {name: own for name, own in loaded.state.items() if name != ENDS_KEY}
        if self._own is not None:
            self._tracker.restoration(state, "").reshard(self._tracker.run_state, self._own)
        self._let_go_of_loaded()
        return loaded._replace(state=state)

    def _let_go_of_loaded(self) -> None:
        super()._let_go_of_loaded()
        self._own = None

    def _keep_own_generators(self, restoration: Restoration) -> None:
        """A new rank keeps those that it seeded otherwise than rank 0, or it would repeat that."""
        saved = restoration.state
        built = restoration.generator_states()
        encoded = {path: self._encode({"state": state})[0] for path, state in built.items()}
        own = {k: (each.tree, list(map(_digest, each.pieces))) for k, each in encoded.items()}
        firsts = self._ranks.lead(lambda: own)
        if self._ranks.rank >= self._saved_by:
            for path in own:
                if own[path] != firsts.get(path):
                    with suppress(KeyError):  # it was not tracked then
                        reduce(getitem, path[:-1], saved)[path[-1]] = built[path]

    # Saving

    def capture(self, ours: Mapping[str, Any]) -> Capture:
        capture, layouts = self._capture(ours)
        snapshot = capture.snapshot
        items = shards.spread_items(snapshot.tree)
        owned = set(decode.tensor_names(items))
        offer = Offer({}, {}, items, {})
        for piece in snapshot.pieces:
            if (layout := layouts.get(piece.name)) is not None:
                has_twin = layout.splits < self._ranks.size and piece.nbytes
                digest = _digest(piece) if has_twin else None
                offer.chunks[piece.name] = Chunk(piece.dtype, layout, digest)
            elif piece.name in owned:
                offer.owned[piece.name] = piece.dtype, list(piece.shape)
            else:
                offer.digests[piece.name] = _digest(piece)
        return capture._replace(offer=offer)

    def commit(self, capture: Capture, progress: Progress, info: dict[str, Any]) -> None:
        offer = capture.offer
        rank = self._ranks.rank
        step = progress.step
        offers = self._ranks.gather(offer._replace(digests={}) if rank else offer, f"save {step}")
        forms = [(each.chunks, each.owned, len(each.items), set(each.digests)) for each in offers]
        if forms != self._planned[0]:  # they seldom change, and checking them is much of a stall
            self._planned = forms, manifest.sharded(offers)
        sharded = self._planned[1]
        if self._trial.folder.in_memory:
            if sharded:
                raise UnsupportedStateError(
                    "Sharded state needs a store that all ranks share, and an in-memory one is "
                    "not shared. Use a folder or a bucket."
                )
            if self._claim is not None:
                self._commit_alone(self._claim, capture, progress, info)
            return
        replicas = {k for k, digest in offer.digests.items() if offers[0].digests.get(k) == digest}
        spare = {name for name in offer.chunks if rank not in sharded[name].chunks}
        left_out = spare | replicas if rank else spare
        pieces = [piece for piece in capture.snapshot.pieces if piece.name not in left_out]
        info = {**info, **capture.info}

        def write(snapshot: Snapshot) -> None:
            own = [piece for piece in snapshot.pieces if piece.name not in replicas]
            self._put_part(step, Snapshot(snapshot.tree, own, saved=None), capture.unchanging)
            if self._claim is not None:
                self._wait_for_parts(step)
                self._trial.folder.refresh()
                whole = Snapshot(
                    shards.joined(snapshot.tree, [each.items for each in offers]),
                    [piece for piece in snapshot.pieces if piece.name in replicas],
                    info,
                    parts=[self._part_name(step, each) for each in range(self._ranks.size)],
                    sharded=sharded,
                )
                self._claim.commit(whole, progress, capture.unchanging & replicas)

        background.wait_for(self._trial.folder)  # a second copy would double a rank's share
        self._submit(replace(capture.snapshot, pieces=pieces), write)

    def _part_name(self, step: int, rank: int) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self._token}/{step}/{rank}".encode())

    def _put_part(self, step: int, part: Snapshot, unchanging: Collection[str]) -> None:
        ranks = self._ranks
        name = self._part_name(step, self._ranks.rank)
        file = self._trial.at(shared.folder_name(states.step_file(step)), shared.file_name(name))
        unchanging = {piece.name for piece in part.pieces if piece.name in unchanging}
        try:
            self._trial.commit([Put(file, replace(part, part=name), unchanging)], self._fence)
        except Exception as error:
            if ranks.rank:
                ranks.post(f"part {step}", RemoteError(error, f"On rank {ranks.rank}:"))
                ranks.check()  # rank 0 may have failed first, and let go of the trial
            raise
        if ranks.rank:
            ranks.post(f"part {step}", None)

    def _wait_for_parts(self, step: int) -> None:
        """A failure elsewhere does not end this wait, so a save that is under way still counts."""
        ranks = self._ranks
        others = range(1, self._ranks.size)
        ranks.wait(f"part {step}", others, ranks.has_given_up)
        for failure in filter(None, [ranks.read(f"part {step}", r, last=True) for r in others]):
            failure.reraise()

    def check_saves(self, wait: bool = False) -> None:
        super().check_saves(wait)
        if wait:
            self._ranks.gather(None, "saved")

    def drop_unfinished(self) -> None:
        if self._claim is not None:
            with suppress(OSError, TrialStoreError):  # it must not hide the error
                self._claim.drop_unfinished()
