"""Own a trial: claim it, commit its checkpoints, and let it go.

A commit links, syncs, publishes, syncs, and only then deletes, so a trial always has a whole
checkpoint to resume from. Every change goes through the owner's lease, which a takeover revokes.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from trialstore._backends.base import Folder
from trialstore._backends.posix import atomic as files
from trialstore._backends.posix import dedup as sharing
from trialstore._backends.posix import liveness
from trialstore._errors import CorruptStateError, OwnershipLostError, TrialBusyError, warn
from trialstore._format.container import Snapshot
from trialstore._signals import Protected
from trialstore._storage import states
from trialstore._store.record import Progress, Record
from trialstore._store.trial_dir import DAMAGED, LEASE_PREEMPTED, LEASE_TRIAL, Slot, pin_file


@dataclass(frozen=True)
class Retention:
    last: int
    best: int

    def keep(self, steps: Collection[int], ranked: Sequence[int]) -> set[int]:
        """`ranked` is those of `steps` that have a value, best first."""
        return {*heapq.nlargest(self.last, steps), *ranked[: self.best]}


class Owner:
    def __init__(
        self, slot: Slot, supervisor: str | None = None, notes: dict[str, Any] | None = None
    ) -> None:
        """Claim the trial. `notes` are the search's, to be recorded with the claim."""
        self.slot, home = slot, slot.home
        self.was_replaced = False
        with home.guard():
            self.settings = home.fix_direction()
            self.before = slot.settle()
            if self.before.owner is not None:
                raise TrialBusyError(
                    f"Trial {slot.folder.label} is being run by "
                    f"{liveness.holder_of(self.before.owner)}. It is free once that run ends or "
                    "its process dies."
                )
            self.lease = home.leases.lease()
            try:
                # So that a rebuilt record still finds its owner.
                self.lease.folder.append_log(LEASE_TRIAL, slot.id.encode(), end=None, durable=False)
                with slot.changing() as self.record:
                    self.record.status, self.record.owner = "running", self.lease.token
                    self.record.supervisor = supervisor
                    self.record.search = notes or self.record.search
                    self.record.result = self.record.reason = self.record.traceback = None
            except BaseException:
                self.lease.close()
                raise

    def note_preemption(self) -> None:
        """If the kill comes before the step ends, it is not the trial's fault."""
        with suppress(OSError):
            self.lease.folder.append_log(LEASE_PREEMPTED, b"", end=None, durable=False)

    def check(self) -> None:
        self.lease.folder.check_held(self.slot.folder.label)

    def load_newest(self) -> states.Loaded | None:
        """The newest sound checkpoint. Damaged ones are set aside on the way to it."""
        slot, loaded = self.slot, None
        steps = slot.steps()
        for step in reversed(steps):
            file = states.step_file(step)
            try:
                loaded = states.load(slot.folder, file, allow_pickle=slot.home.allow_pickle)
                if loaded.info.get("step") == step:
                    break
                raise CorruptStateError(
                    f"{slot.folder.label}/{file} is not step {step}'s checkpoint."
                )
            except CorruptStateError as error:
                loaded, earlier = None, [s for s in steps if s < step]
                then = f"falls back to step {earlier[-1]}" if earlier else "starts over"
                warn(f"{error} It is set aside as {file}{DAMAGED}, and the trial {then}.")
                self._set_aside(file)
        if max(steps, default=0) < self.before.progress.step:
            warn(
                f"Trial {slot.folder.label} had reached step {self.before.progress.step}, but that "
                f"checkpoint is gone. It goes on from step {loaded.info['step'] if loaded else 0}."
            )
        return loaded

    def _set_aside(self, file: str) -> None:
        folder, via = self.slot.folder, self.lease.folder
        with self.slot.home.guard():
            self.check()
            folder.move(file, via, file, via)
            via.move(file, folder, file + DAMAGED, via)
            self.slot.remove_links(file, via)

    def commit(self, snapshot: Snapshot, steady: Collection[str]) -> None:
        """`steady` names the tensors to share."""
        slot, via, step = self.slot, self.lease.folder, snapshot.info["step"]
        file = states.step_file(step)
        links = via.child(states.links_name(file))
        with Protected():
            try:
                if steady and slot.folder.path is not None:
                    with files.blaming(f"{slot.folder.path}/{file}", via.path):
                        snapshot = sharing.share(snapshot, steady, slot.home.pool, links)
                    slot.remove_checkpoint(step, via)  # what an earlier attempt left
                    self._publish_links(links)
                slot.folder.write(file, snapshot, via)
            except OSError:
                with suppress(OSError):
                    states.remove_links(links, slot.home.pool)
                    files.discard(links.label)
                    if slot.folder.stat(file) is None:
                        slot.remove_links(file, via)
                raise
            self._retain(Progress.from_json({**snapshot.info, "metrics": {}}))

    def _publish_links(self, links: Folder) -> None:
        folder, via = self.slot.folder, self.lease.folder
        if folder.stat(links.name) is None:
            via.move(links.name, folder, links.name, via)
        else:  # someone's stray file has kept an earlier attempt's folder
            for name in states.shared_names(links):
                links.move(name, folder.child(links.name), name, via)

    def _retain(self, progress: Progress) -> None:
        slot, steps = self.slot, self.slot.steps()
        retention = Retention(self.settings.keep_last, self.settings.keep_best)
        kept = retention.keep(steps, progress.ranked(steps, self.settings.sign))
        for step in steps:
            if step not in kept and slot.folder.stat(pin_file(step)) is None:
                file = states.step_file(step)
                # Freeing a large file is slow, and happens at its last close: after the guard.
                with suppress(FileNotFoundError), slot.folder.linger(file), self._guard() as via:
                    if slot.folder.stat(pin_file(step)) is None:
                        slot.remove_checkpoint(step, via)

    @contextmanager
    def _guard(self) -> Iterator[Folder]:
        """Yield the `via` that both a takeover and a pin or fork would have to take away."""
        with self.slot.home.guard() as guard:
            if guard is not None:
                self.check()
            yield guard or self.lease.folder

    @contextmanager
    def changing(self) -> Iterator[Record]:
        with self.slot.changing() as record:
            if record.owner != self.lease.token:
                self.was_replaced = True
                raise OwnershipLostError(
                    f"Trial {self.slot.folder.label} is no longer this process's: it was silent "
                    "for longer than its lease and another took over, or the folder was deleted."
                )
            self.check()
            yield record
        self.record = record

    @contextmanager
    def releasing(self) -> Iterator[Record]:
        """Give the record its final status. The trial is free afterwards, even if that fails."""
        try:
            with self.changing() as record:
                if self.slot.catch_up(record) is None:
                    record.progress = Progress()
                record.owner = record.supervisor = None
                yield record
        finally:
            self.lease.close()

    def withdraw(self) -> None:
        """Let go of a trial that never got going, and leave it as it was."""
        try:
            with suppress(OSError, OwnershipLostError), self.changing() as record:
                vars(record).update(vars(replace(self.before, created=record.created)))
        finally:
            self.lease.close()
