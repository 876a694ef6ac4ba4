"""One trial's folder: read and change its record, and list and delete its checkpoints.

A record that says "running" names its owner's lease. If that lease is not held the trial is
interrupted, whether or not anyone has written so yet.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trialstore._backends.base import Folder
from trialstore._backends.posix import atomic as files
from trialstore._checks import OURS
from trialstore._errors import CorruptStateError, StateNotFoundError, warn
from trialstore._signals import Protected
from trialstore._storage import meta, states
from trialstore._store.experiment_dir import Home, subfolders
from trialstore._store.record import KEY, MALFORMED, Progress, Record

POST_MORTEM = "exception"
DAMAGED = ".damaged"
REBUILT = f"its {meta.FILE} was rebuilt"
# Files in an owner's lease.
LEASE_TRIAL = "trial"
LEASE_PREEMPTED = "preempted"


def pin_file(step: int) -> str:
    return states.step_file(step).removesuffix(states.SUFFIX) + ".pin"


def steps_in(names: Iterable[str]) -> list[int]:
    return sorted(step for name in names if (step := states.step_of(name)) is not None)


def is_trial(names: Iterable[str]) -> bool:
    return any(name == meta.FILE or name.endswith(states.SUFFIX) for name in names)


def slots_of(home: Home) -> list[Slot]:
    return [Slot(home, each.name) for each in subfolders(home.folder) if is_trial(each.names())]


def trial_of_lease(home: Home, token: str) -> str | None:
    return (home.leases.child(token).read_log(LEASE_TRIAL, 0) or b"").decode(
        errors="replace"
    ) or None


@contextmanager
def _still_held(via: Folder | None, what: str) -> Iterator[None]:
    if via is not None:
        via.check_held(what)
    yield


class Slot:
    def __init__(self, home: Home, trial_id: str) -> None:
        self.home, self.id = home, trial_id
        self.folder = home.folder.child(trial_id)

    def steps(self) -> list[int]:
        return steps_in(self.folder.names())

    def missing(self, step: int | None) -> StateNotFoundError:
        steps, record = self.steps(), self.current()
        kept = f"Its checkpoints are at steps {steps}." if steps else "It has no checkpoints."
        if step is None:
            gone = " They were collected or set aside as damaged." if record.progress.step else ""
            return StateNotFoundError(f"Cannot load trial {self.folder.label}. {kept}{gone}")
        if self.folder.stat(states.step_file(step) + DAMAGED):
            why = "was damaged, and is set aside"
        elif 0 < step <= record.progress.step:
            why = "was removed by retention or collection"
            why += ", or skipped under save_every" if self.home.save_every else ""
        else:
            why = "has not been reached"
        return StateNotFoundError(f"Step {step} of trial {self.folder.label} {why}. {kept}")

    def read(self) -> tuple[dict[str, Any], Record | None]:
        """The user's part of meta.json and ours. Raises CorruptStateError."""
        data = meta.read_json(self.folder) or {}
        label = f"{self.folder.label}/{meta.FILE}"
        if KEY not in data:
            return data, None
        try:
            fields = data.pop(KEY)
            meta.check_version(fields, label)
            return data, Record.from_json(fields)
        except MALFORMED as error:
            why = error if isinstance(error, ValueError) else f"its record is malformed ({error!r})"
            raise CorruptStateError(f"{label} is damaged: {why}.") from error

    def _read_or_rebuild(self) -> tuple[dict[str, Any], Record, str | None]:
        """The last is what was wrong, if the record had to be rebuilt."""
        try:
            data, record = self.read()
            if record is None and self.steps():
                data, record = self.read()  # a first run may have begun since the first look
                if record is None:
                    return data, self._rebuild(), f"{self.folder.label} has lost its record."
            return data, record or Record(), None
        except CorruptStateError as error:
            data = {}
            with suppress(CorruptStateError):
                data = meta.read_json(self.folder) or {}
            data.pop(KEY, None)
            return data, self._rebuild(), str(error)

    def _rebuild(self) -> Record:
        record = Record(status="interrupted", reason=REBUILT)
        info = self.catch_up(record)
        if info is not None:
            record.params = info["params"]
            if info["trial"] == self.id:
                record.search = info["search"]
                record.parent = info["parent"] and tuple(info["parent"])
            else:  # still the checkpoint that it was forked from
                record.parent = info["trial"], record.progress.step
        for token in self.home.leases.names():
            if trial_of_lease(self.home, token) == self.id and self.home.leases.is_held(token):
                record.status, record.owner = "running", token
        return record

    def _say_rebuilt(self, fault: str, record: Record) -> None:
        source = "its checkpoint" if record.progress.step else "nothing, as it has no checkpoint"
        warn(
            f"{fault} It is rebuilt from {source}. Lost: the trial's status (now {record.status}), "
            "its returned value, its traceback and any metadata of your own that can't be read."
        )

    def stored(self, repair: bool = True) -> Record:
        """The record as written. With `repair`, a damaged one is replaced where we may write."""
        _, record, fault = self._read_or_rebuild()
        if fault is None:
            return record
        if repair:
            with suppress(OSError), self.changing() as record:
                return record
        self._say_rebuilt(fault, record)
        return record

    def user_data(self) -> dict[str, Any]:
        self.stored()
        return self._read_or_rebuild()[0]

    def has_live_owner(self, record: Record) -> bool:
        return record.owner is not None and self.home.leases.is_held(record.owner)

    def current(self, repair: bool = True) -> Record:
        """The record as it would be written now. It takes no lock and changes nothing."""
        record = self.stored(repair)
        while record.owner is not None and not self.has_live_owner(record):
            # The owner may have let go in the ordinary way since we read.
            dead, record = record.owner, self.stored(repair)
            if record.owner == dead:
                self.catch_up(record)
                record.status, record.reason, record.owner = "interrupted", "its owner died", None
        if record.owner is not None:
            self.catch_up(record)
        return record

    def catch_up(self, record: Record) -> dict[str, Any] | None:
        """Bring `record` level with the checkpoints, and return the newest sound one's info."""
        newest, record.saved, vanished = None, {}, False
        for step in reversed(self.steps()):
            try:
                about = states.describe(self.folder, states.step_file(step))
            except FileNotFoundError:
                vanished = self.folder.stat(states.step_file(step)) is None
            except CorruptStateError:
                pass
            else:
                if about.info.get("step") == step and about.saved is not None:
                    newest, record.saved[step] = newest or about.info, about.saved
            if vanished and newest is None:  # retention has moved on, so there is a newer one
                return self.catch_up(record)
        if newest is not None:
            record.progress = Progress.from_json(newest)
        return newest

    @contextmanager
    def editing(
        self, lease: Folder | None = None, guard: Folder | None = None
    ) -> Iterator[tuple[dict[str, Any], Record]]:
        """One transaction on meta.json, for the owner of `lease` or the holder of `guard`."""
        with meta.transaction(self.folder) as lock:
            # A rename can go through one fence only. It is the first that a successor must take.
            via, other = (guard, lock) if guard else (lock or lease, lock and lease)

            def write(name: str, content: bytes) -> None:
                with Protected():
                    self.folder.write(name, content, via, _still_held(other, self.folder.label))

            data, record, fault = self._read_or_rebuild()
            yield data, record
            record.created = record.created or time.time()
            if fault is not None:
                with suppress(FileNotFoundError):
                    write(meta.FILE + DAMAGED, self.folder.read(meta.FILE))
            write(meta.FILE, json.dumps({**data, KEY: record.to_json()}).encode() + b"\n")
        if fault is not None:
            self._say_rebuilt(fault, record)

    @contextmanager
    def changing(self) -> Iterator[Record]:
        """Change the record under the guard, and let the search's workers know."""
        with self.home.guard() as via, self.editing(guard=via) as (_, record):
            yield record
            self.home.announce(self.id)

    def settle(self) -> Record:
        """Under the guard: fence a dead owner, write that it died, and return the record."""
        record = self.stored()
        if record.owner is None or self.has_live_owner(record):
            return record
        leases, token = self.home.leases, record.owner
        # A lease that is gone was given up by an owner who could not write, as on a full disk.
        to_blame = (
            leases.stat(token) is not None
            and leases.child(token).stat(LEASE_PREEMPTED) is None
            and (record.supervisor is None or leases.is_held(record.supervisor))
        )
        leases.revoke(token)
        with self.changing() as record:
            had_saved = bool(record.saved)
            if self.catch_up(record) is None and not had_saved:
                record.progress = Progress()  # a rung can be passed before the first checkpoint
            record.status, record.reason = "interrupted", "its owner died"
            record.owner = record.supervisor = None
            if record.died_at != record.progress.step:
                record.deaths, record.died_at = 0, record.progress.step
            record.deaths += to_blame
        return record

    def remove_checkpoint(self, step: int, via: Folder | None) -> None:
        file = states.step_file(step)
        self.folder.remove(file, via)
        self.remove_links(file, via)

    def remove_links(self, file: str, via: Folder | None) -> None:
        links = self.folder.child(states.links_name(file))
        if links.stat() is not None:
            # Or a power cut could bring the checkpoint back without them.
            self.folder.sync()
            states.remove_links(links, self.home.pool, via)

    def fork(self, step: int, child: Slot, record: Record) -> None:
        """Make `child` from a checkpoint, whole or not at all, with `record`'s params and notes."""
        file = states.step_file(step)
        states.verify(self.folder, file)
        about = states.describe(self.folder, file)
        record.status, record.progress = "paused", Progress.from_json(about.info)
        record.parent, record.concluded = (self.id, step), step
        record.created = time.time()
        record.saved = {step: record.created}
        lease = self.home.leases.lease()
        try:
            staged = lease.folder.child(f"{OURS}-fork")
            meta.write_json(staged, meta.FILE, {KEY: record.to_json()}, None)
            with self.home.guard() as guard:
                if child.folder.names() or os.path.isfile(child.folder.label):
                    raise FileExistsError(child.folder.label)
                links = self.folder.child(states.links_name(file))
                self.folder.link(file, staged)
                if shared := states.shared_names(links):
                    for name in shared:
                        links.link(name, staged.child(links.name))
                    staged.child(links.name).sync()
                staged.sync()
                self.home.announce(child.id)
                via, name = lease.folder, os.path.basename(files.staging_path("", 0))
                if guard is None:
                    via.move(staged.name, self.home.folder, child.id, via)
                else:  # what was checked and linked holds only for as long as the guard does
                    try:
                        via.move(staged.name, guard, name, guard)
                        guard.move(name, self.home.folder, child.id, guard)
                    finally:
                        files.discard(f"{guard.path}/{name}")
        finally:
            lease.close()
