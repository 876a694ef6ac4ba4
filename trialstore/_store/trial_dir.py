"""One trial's folder: read and change its record, and list, pin, delete and fork its checkpoints.

A record that says "running" names its owner's lease. If that lease is not held the trial is
interrupted, whether or not anyone has written so yet.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trialstore._backends import shared
from trialstore._backends.base import Change, Delete, Fence, Folder, Lease, NewFolder, Put
from trialstore._errors import CorruptStateError, StateNotFoundError, TrialStoreError, warn
from trialstore._format import documents
from trialstore._format.fields import are_params
from trialstore._format.header import KEY
from trialstore._storage import background, meta, states
from trialstore._store import change_log, history
from trialstore._store.experiment_dir import ExperimentDir, subfolders
from trialstore._store.history import Progress
from trialstore._store.record import OWNER_DIED, REBUILT, Record, SearchState, Status

POST_MORTEM = "exception"
DAMAGED = ".damaged"
# Notes in an owner's lease.
LEASE_TRIAL = "trial"
LEASE_PREEMPTED = "preempted"
LEASE_PARAMS = "params"


def pin_file(step: int) -> str:
    return states.step_file(step).removesuffix(states.SUFFIX) + ".pin"


def steps_in(names: Iterable[str]) -> list[int]:
    return sorted(step for name in names if (step := states.step_of(name)) is not None)


def is_trial(names: Iterable[str]) -> bool:
    return any(name == meta.FILE or name.endswith(states.SUFFIX) for name in names)


def has_post_mortem(folder: Folder) -> bool:
    """Whether the state of that name is a failed run's. The user may have saved one too."""
    try:
        about = states.describe(folder, POST_MORTEM + states.SUFFIX)
    except (TrialStoreError, OSError):
        return False
    return '"entry_rng"' in about.tree and "step" not in about.info


def trials_in(experiment: ExperimentDir) -> list[TrialDir]:
    experiment.folder.refresh()
    folders = subfolders(experiment.folder)
    return [TrialDir(experiment, each.name) for each in folders if is_trial(each.names())]


def current_records(experiment: ExperimentDir) -> dict[str, Record]:
    background.wait_for(experiment.folder)
    return {trial.id: trial.current() for trial in trials_in(experiment)}


def trial_of_lease(experiment: ExperimentDir, token: str) -> str | None:
    note = experiment.leases.child(token).read_log(LEASE_TRIAL, 0) or b""
    return note.decode(errors="replace") or None


@dataclass
class _MetaFile:
    data: dict[str, Any]  # all of it, with the record as it is stored
    record: Record
    fault: str | None = None  # what was wrong, if the record had to be rebuilt


class TrialDir:
    def __init__(self, experiment: ExperimentDir, trial_id: str) -> None:
        self.experiment = experiment
        self.id = trial_id
        self.folder = experiment.folder.child(trial_id)
        self.lease: Lease | None = None  # set while a run owns the trial through this object

    @property
    def fences(self) -> tuple[Fence, ...]:
        """For the user's own writes, which an owner may not make once it is replaced."""
        return () if self.lease is None else (self.lease,)

    def at(self, *names: str) -> str:
        """An entry's name for `commit`."""
        return "/".join((self.id, *names))

    def commit(self, changes: Sequence[Change], *fences: Fence) -> None:
        self.experiment.folder.commit(changes, *fences)

    # The record

    def read(self) -> tuple[dict[str, Any], Record | None]:
        """meta.json, and the record in it. Raises CorruptStateError."""
        data = meta.read(self.folder)
        label = f"{self.folder.label}/{meta.FILE}"
        try:
            return data, Record.from_json(data[KEY], label) if KEY in data else None
        except documents.MALFORMED as error:
            why = error if isinstance(error, ValueError) else f"its record is malformed ({error!r})"
            raise CorruptStateError(f"{label} is damaged: {why}.") from error

    def _read_or_rebuild(self) -> _MetaFile:
        try:
            data, record = self.read()
            if record is None and self.steps():
                data, record = self.read()  # a first run may have begun since the first look
                if record is None:
                    lost = f"{self.folder.label} has lost its record."
                    return _MetaFile(data, self._rebuild(), lost)
            if record is not None and record.owner is not None and record.search is not None:
                self._add_noted_params(record, record.owner)
            return _MetaFile(data, record or Record())
        except CorruptStateError as error:
            data = {}
            with suppress(CorruptStateError):
                data = meta.read(self.folder)
            data.pop(KEY, None)
            return _MetaFile(data, self._rebuild(), str(error))

    def _add_noted_params(self, record: Record, owner: str) -> None:
        """A damaged note is passed over, since the checkpoints and the study have them too."""
        note = self.experiment.leases.child(owner).read_log(LEASE_PARAMS, 0)
        if note and (fields := documents.parse_line(note)) is not None and are_params(fields):
            record.learn_params(fields["params"], fields["search"].get("distributions", {}))

    def _rebuild(self) -> Record:
        record = Record(**vars(REBUILT))
        info = self.catch_up(record)
        if info is not None:
            record.params = info["params"]
            if info["trial"] == self.id:
                search = info["search"]
                record.search = None if search is None else SearchState.from_json(search)
                record.parent = info["parent"] and tuple(info["parent"])
            else:  # still the checkpoint that it was forked from
                record.parent = info["trial"], record.progress.step
        leases = self.experiment.leases
        for token in leases.names():
            if trial_of_lease(self.experiment, token) == self.id and leases.is_held(token):
                record.begin_run(token)
                break
        return record

    def _say_if_rebuilt(self, file: _MetaFile) -> None:
        if file.fault is not None:
            step = file.record.progress.step
            status = file.record.status
            source = "its checkpoint" if step else "nothing, as it has no checkpoint"
            warn(
                f"{file.fault} It is rebuilt from {source}. Lost: the trial's status (now "
                f"{status}), its returned value, its traceback and any metadata of your own that "
                "can't be read."
            )

    def stored(self, repair: bool = True) -> Record:
        """The record as written. With `repair`, a damaged one is replaced where we may write."""
        file = self._read_or_rebuild()
        if file.fault is not None and repair:
            with suppress(OSError):
                return self.update(lambda record: None)
        self._say_if_rebuilt(file)
        return file.record

    def quietly_stored(self) -> Record:
        """As `stored`, for a second look: it neither repairs nor warns."""
        return self._read_or_rebuild().record

    def _has_dead_owner(self, record: Record) -> bool:
        return record.owner is not None and not self.experiment.leases.is_held(record.owner)

    def current(self, repair: bool = True) -> Record:
        """The record as it would be written now. It takes no lock and changes nothing."""
        record = self.stored(repair)
        while self._has_dead_owner(record):
            # The owner may have let go in the ordinary way since we read.
            dead = record.owner
            record = self.stored(repair)
            if record.owner == dead:
                self.catch_up(record)
                record.become(OWNER_DIED)
        if record.owner is not None:
            self.catch_up(record)
        return record

    def catch_up(
        self,
        record: Record,
        saved: Mapping[int, float] | None = None,
        info: dict[str, Any] | None = None,
    ) -> dict[str, Any] | None:
        """Bring `record` level with the checkpoints, and return the newest sound one's info.

        An owner gives what it knows: when steps were `saved`, and its last checkpoint's `info`.
        """
        newest = None
        record.saved = {}
        vanished = False
        for step in reversed(self.steps()):
            if saved and step in saved and (newest or (info and info["step"] == step)):
                newest = newest or info
                record.saved[step] = saved[step]
                continue
            try:
                about = states.describe(self.folder, states.step_file(step))
            except FileNotFoundError:
                vanished = self.folder.stat(states.step_file(step)) is None
            except CorruptStateError:
                pass
            else:
                if about.info.get("step") == step and about.saved is not None:
                    newest = newest or about.info
                    record.saved[step] = about.saved
            if vanished and newest is None:  # retention has moved on, so there is a newer one
                return self.catch_up(record)
        if newest is not None:
            record.progress = self.history_of(newest, record.progress)[0]
            record.last_step = newest.get("last_step")
            if record.owner and record.search and newest["search"] and newest["trial"] == self.id:
                record.learn_params(newest["params"], newest["search"].get("distributions", {}))
        return newest

    def history_of(
        self, info: dict[str, Any], known: Progress
    ) -> tuple[Progress, list[history.Gap]]:
        """Up to the checkpoint with that `info`. `known` is the record's, and fills any gap."""
        progress, gaps = history.read(self.folder, info, known)
        for after, last in gaps:
            if last > known.step:
                warn(
                    f"{self.folder.label}/{history.FOLDER}/{history.segment_file(last)} is missing "
                    f"or damaged, so what steps {max(after, known.step) + 1} to {last} reported is "
                    "lost. The trial can still resume."
                )
        return progress, gaps

    def _writes(self, file: _MetaFile, record_changed: bool) -> list[Change]:
        changes: list[Change] = []
        if file.fault is not None:
            with suppress(FileNotFoundError):
                changes.append(Put(self.at(meta.FILE + DAMAGED), self.folder.read(meta.FILE)))
        # An unchanged one stays in its format, which a worker of an older release may need.
        if record_changed or KEY not in file.data:
            file.record.created = file.record.created or time.time()
            file.data[KEY] = file.record.to_json()
        return [*changes, Put(self.at(meta.FILE), documents.to_bytes(file.data))]

    def update(
        self, change: Callable[[Record], object], *fences: Fence, first: Sequence[Change] = ()
    ) -> Record:
        """Apply `change` to the record, under the guard. It may be called again, on another."""

        def write(guard: Fence, lock: Fence) -> _MetaFile:
            change((file := self._read_or_rebuild()).record)
            changes = *first, change_log.announcement(self.id), *self._writes(file, True)
            self.commit(changes, guard, lock, *fences)
            return file

        file = self.experiment.transact(
            lambda guard: meta.transact(self.folder, partial(write, guard))
        )
        self._say_if_rebuilt(file)
        return file.record

    def settle(self) -> Record:
        """Under the guard: fence a dead owner, write that it died, and return the record."""
        record = self.stored()
        if (token := record.owner) is None or not self._has_dead_owner(record):
            return record
        leases = self.experiment.leases
        # A lease that is gone was given up by an owner who could not write, as on a full disk.
        to_blame = (
            leases.stat(token) is not None
            and not self.experiment.has_note(token, LEASE_PREEMPTED)
            and (record.supervisor is None or leases.is_held(record.supervisor))
        )
        leases.revoke(token)
        noted = record.params, record.search_state.distributions  # which went with the lease

        def note_death(record: Record) -> None:
            record.learn_params(*noted)
            had_saved = bool(record.saved)
            if self.catch_up(record) is None and not had_saved:
                record.progress = Progress()  # a rung can be passed before the first checkpoint
            if record.status is Status.RUNNING:  # unless it has just had to be rebuilt
                record.become(OWNER_DIED)
            record.count_death(to_blame)

        return self.update(note_death)

    # The user's metadata, which shares meta.json with the record

    def user_data(self) -> dict[str, Any]:
        self.folder.refresh()
        self.stored()
        return _users_part(self._read_or_rebuild())

    @contextmanager
    def editing_user_data(self) -> Iterator[dict[str, Any]]:
        with meta.editing(self.folder) as lock:
            data = _users_part(file := self._read_or_rebuild())
            yield data
            file.data = data | ({KEY: file.data[KEY]} if KEY in file.data else {})
            self.commit(self._writes(file, False), lock, *self.fences)
        self._say_if_rebuilt(file)

    # Checkpoints

    def steps(self) -> list[int]:
        return steps_in(self.folder.names())

    def load(
        self, step: int, only: Iterable[str] | None = None, to_restore: bool = False
    ) -> states.Loaded:
        return states.load(
            self.folder,
            states.step_file(step),
            allow_pickle=self.experiment.allow_pickle,
            only=None if only is None else set(only),
            to_restore=to_restore,
        )

    def missing(self, step: int | None) -> StateNotFoundError:
        steps = self.steps()
        record = self.current()
        kept = f"Its checkpoints are at steps {steps}." if steps else "It has no checkpoints."
        if step is None:
            gone = " They were collected or set aside as damaged." if record.progress.step else ""
            return StateNotFoundError(f"Cannot load trial {self.folder.label}. {kept}{gone}")
        if self.folder.stat(states.step_file(step) + DAMAGED):
            why = "was damaged, and is set aside"
        elif 0 < step <= record.progress.step:
            why = "was removed by retention or collection"
            why += ", or skipped under save_every" if self.experiment.save_interval.may_skip else ""
        else:
            why = "has not been reached"
        return StateNotFoundError(f"Step {step} of trial {self.folder.label} {why}. {kept}")

    def is_pinned(self, step: int) -> bool:
        return self.folder.stat(pin_file(step)) is not None

    def pin(self, step: int) -> None:
        def write(guard: Fence) -> None:
            if self.folder.stat(states.step_file(step)) is None:
                raise self.missing(step)
            self.commit([Put(self.at(pin_file(step)), b"")], guard)

        self.experiment.transact(write)

    def unpin(self, step: int) -> None:
        delete = Delete(self.at(pin_file(step)), durable=True)
        self.experiment.transact(partial(self.commit, [delete]))

    def delete_checkpoint(self, step: int, *fences: Fence) -> None:
        self.commit([Delete(self.at(states.step_file(step)))], *fences)

    def delete_unused_segments(self, guard: Fence) -> None:
        """Once no checkpoint counts on them, and the record has their values."""
        segments = history.segments_of(self.folder)
        if segments and not self.steps() and self.stored(repair=False).owner is None:
            names = (self.at(history.FOLDER, history.segment_file(last)) for last in segments)
            self.commit(list(map(Delete, names)), guard)

    def fork(
        self, step: int, new_id: str, params: dict[str, Any], search: SearchState | None = None
    ) -> Record:
        """Make a paused trial from a checkpoint, whole or not at all. Raises FileExistsError."""
        file = states.step_file(step)
        now = time.time()
        states.verify(self.folder, file)
        info = states.describe(self.folder, file).info
        progress, gaps = history.read(self.folder, info, Progress())
        if gaps:
            progress, gaps = self.history_of(info, self.stored().progress)
        record = Record(Status.PAUSED, progress=progress, params=params, search=search)
        record = replace(record, parent=(self.id, step), concluded=step, created=now)
        record.saved = {step: now}
        record.last_step = info.get("last_step")
        files = {meta.FILE: documents.to_bytes({KEY: record.to_json()})}

        def create(guard: Fence) -> None:
            beside = self.folder.child(shared.folder_name(file))
            names = [file, *(f"{beside.name}/{name}" for name in shared.names_in(beside))]
            for last in history.segments_of(self.folder):
                if last <= history.folded(info):
                    names.append(f"{history.FOLDER}/{history.segment_file(last)}")
            folder = NewFolder(new_id, files, {name: self.at(name) for name in names})
            self.commit([change_log.announcement(new_id), folder], guard, lease)

        with closing(self.experiment.leases.lease()) as lease:
            self.experiment.transact(create)
        return record


def _users_part(file: _MetaFile) -> dict[str, Any]:
    return {key: value for key, value in file.data.items() if key != KEY}
