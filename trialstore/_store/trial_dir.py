"""One trial's folder: read and change its record, and list, pin, delete and fork its checkpoints.

A record that says "running" names its owner's lease. If that lease is not held the trial is
interrupted, whether or not anyone has written so yet.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from trialstore._backends import addresses, shared
from trialstore._backends.base import Change, Delete, Fence, Folder, Lease, NewFolder, Put
from trialstore._checks import is_name, natural
from trialstore._errors import (
    CorruptStateError,
    StateNotFoundError,
    TrialStoreError,
    unless_unreadable,
    warn,
)
from trialstore._format import documents, records
from trialstore._format.header import KEY
from trialstore._storage import background, meta, states
from trialstore._store import history, ranking
from trialstore._store.experiment_dir import (
    ExperimentDir,
    experiment_folders,
    is_experiment,
    subfolders,
)
from trialstore._store.history import Progress
from trialstore._store.logs import change_log
from trialstore._store.record import OWNER_DIED, Cause, Outcome, Record, SearchState, Status
from trialstore._store.repair import add_inherited, add_noted_params, catch_up, history_of, rebuild

POST_MORTEM = "exception"
DAMAGED = ".damaged"
# Notes in an owner's lease.
LEASE_TRIAL = "trial"
LEASE_PREEMPTED = "preempted"
LEASE_PARAMS = "params"
_LEASE_FAILURE = "failure"
_MOST_HOPS = 40  # Linux follows no more symlinks in one path


def pin_file(step: int) -> str:
    """The name of the empty file that pins a checkpoint."""
    return states.step_file(step).removesuffix(states.SUFFIX) + ".pin"


def is_trial(names: Iterable[str]) -> bool:
    """Whether a folder with these entries is a trial's."""
    return any(name == meta.FILE or name.endswith(states.SUFFIX) for name in names)


def has_post_mortem(folder: Folder) -> bool:
    """Whether the state of that name is a failed run's. The user may have saved one too."""
    try:
        return states.describe(folder, POST_MORTEM + states.SUFFIX).is_post_mortem
    except (TrialStoreError, OSError):
        return False


class Symlinks(NamedTuple):
    """The symlinks among an experiment's entries that lead to trials."""

    moved: set[str]  # each stands for a trial of this experiment that lies elsewhere
    aliases: dict[str, Folder]  # each is only a second name for that trial


def symlinks_in(experiment: ExperimentDir, names: Iterable[str] | None = None) -> Symlinks:
    """Tell what each symlink is. `names` may leave out the entries that are known to be folders.

    A symlink that leads through an entry of any experiment, in any store, is a second name for
    that entry. One that leads straight out of the experiments is a moved trial, if we wrote what
    it leads to.
    """
    folder = experiment.folder
    homes: dict[str, Folder] = {}
    moved_by_target: dict[str, list[str]] = {}
    for name in folder.names() if names is None else names:
        if not is_name(name) or not _is_link(folder, name):
            continue
        target = folder.child(name).resolve()
        with unless_unreadable(OSError):  # such as a symlink that loops
            if not is_trial(target.names()):
                continue
            home = _last_entry_of_an_experiment(folder.child(name))
            if home is not None:
                homes[name] = home
            elif _was_written_by_us(target):
                moved_by_target.setdefault(target.label, []).append(name)
    links = Symlinks(set(), {})
    for twins in moved_by_target.values():
        own_name = _own_name(folder.child(twins[0]), twins)
        links.moved.add(own_name)
        links.aliases.update({name: folder.child(own_name) for name in twins if name != own_name})
    for name, home in homes.items():
        if home.parent().label == folder.resolve().label:
            links.aliases[name] = links.aliases.get(home.name, folder.child(home.name))
        else:
            links.aliases[name] = home
    return links


def _is_link(parent: Folder, name: str) -> bool:
    """Whether the entry exists and is no folder. A plain file counts, and leads to no trial."""
    found = parent.stat(name)
    return found is not None and not found.is_folder


def _last_entry_of_an_experiment(link: Folder) -> Folder | None:
    """Follow a symlink hop by hop, and return the last hop that lands in an experiment."""
    last = None
    entry = link
    for _ in range(_MOST_HOPS):
        target = entry.link_target()
        if target is None:
            break
        if is_experiment(target.parent()):
            last = target
        entry = target
    return last


def _was_written_by_us(folder: Folder) -> bool:
    """Whether a folder has a record or a checkpoint. A user's own files may have the same names."""
    with suppress(CorruptStateError):
        record = meta.read(folder).get(KEY)
        if isinstance(record, dict) and "status" in record:
            return True
    for step in states.steps_in(folder.names()):
        with suppress(CorruptStateError, FileNotFoundError, IsADirectoryError):
            if states.describe(folder, states.step_file(step)).info.get("step") == step:
                return True
    return False


def _own_name(trial: Folder, names: list[str]) -> str:
    """Of several symlinks to one moved trial, the one that has its id."""
    for step in states.steps_in(trial.names())[-1:]:
        with suppress(TrialStoreError, OSError):
            written_by = states.describe(trial, states.step_file(step)).info.get("trial")
            if written_by in names:
                return str(written_by)
    return min(names, key=natural)


def original_of(experiment: ExperimentDir, name: str) -> Folder | None:
    """The trial for which that entry is only a second name, if it is."""
    if not _is_link(experiment.folder, name):
        return None
    original = symlinks_in(experiment).aliases.get(name)
    if original is None or original.parent().label == experiment.folder.label:
        return original
    # The trial must be opened with the locks of its own store.
    for sibling in experiment_folders(experiment.root):
        if sibling.resolve().label == original.parent().label:
            return sibling.child(original.name)
    root = addresses.root_of(original.parent())
    return original if root is None else addresses.within(root, original)


def has_trial(experiment: ExperimentDir, name: str) -> bool:
    """Whether that entry is one of the experiment's trials: a folder, or a moved trial's link."""
    if _is_link(experiment.folder, name):
        return name in symlinks_in(experiment).moved
    return is_trial(experiment.folder.child(name).names())


def is_linked_from(root: Folder, moved: Folder) -> bool:
    """Whether any experiment of a store has the folder `moved` as a moved trial."""
    for folder in experiment_folders(root):
        for name in symlinks_in(ExperimentDir(folder)).moved:
            if folder.child(name).resolve().label == moved.label:
                return True
    return False


def possible_trials(experiment: ExperimentDir) -> list[str]:
    """The names of an experiment's folders and of its moved trials, with 9 before 10."""
    names = [each.name for each in subfolders(experiment.folder)]
    others = {name for name in names if not _is_folder(experiment.folder, name)}
    others -= symlinks_in(experiment, others).moved
    return [name for name in names if name not in others]


def _is_folder(parent: Folder, name: str) -> bool:
    found = parent.stat(name)
    return found is not None and found.is_folder


def trials_in(experiment: ExperimentDir) -> list[TrialDir]:
    """An experiment's trials, each once."""
    trials = (TrialDir(experiment, name) for name in possible_trials(experiment))
    return [trial for trial in trials if is_trial(trial.folder.names())]


def current_records(experiment: ExperimentDir) -> dict[str, Record]:
    """Each trial's record by its id, as `TrialDir.current` gives it."""
    background.catch_up_with(experiment.folder)
    return {trial.id: trial.current() for trial in trials_in(experiment)}


def best_of(trials: Iterable[TrialDir], directions: Sequence[str]) -> ranking.Kept | None:
    """The best checkpoint that these trials keep now."""
    steps = {}
    current = {}
    for trial in trials:
        steps[trial.id] = trial.steps()  # first, so that the record covers them all
        current[trial.id] = trial.current()
    return ranking.best_checkpoint(current, steps, directions)


def trial_of_lease(experiment: ExperimentDir, token: str) -> str | None:
    """The id of the trial that a lease was opened to run, if any."""
    note = experiment.leases.child(token).read_log(LEASE_TRIAL, 0) or b""
    return note.decode(errors="replace") or None


@dataclass
class _MetaFile:
    """A trial's meta.json as it was read."""

    data: dict[str, Any]  # all of it, with the record as it is stored
    record: Record
    fault: str | None = None  # what was wrong, if the record had to be rebuilt


class TrialDir:
    """One trial's folder: its record, the user's metadata and its checkpoints.

    Anyone may use it, and each change takes the guard. What only the owner writes is in `Claim`.
    """

    def __init__(self, experiment: ExperimentDir, trial_id: str) -> None:
        self.experiment = experiment
        self.id = trial_id
        self.folder = experiment.folder.child(trial_id)
        self.lease: Lease | None = None  # set while a run owns the trial through this object

    @property
    def fences(self) -> tuple[Fence, ...]:
        """The fences for the user's own writes, which an owner may not make once it is replaced."""
        return () if self.lease is None else (self.lease,)

    def at(self, *names: str) -> str:
        """An entry's name for `commit`."""
        return "/".join((self.id, *names))

    def commit(self, changes: Sequence[Change], *fences: Fence) -> None:
        self.experiment.folder.commit(changes, *fences)

    # The record

    def read(self) -> tuple[dict[str, Any], Record | None]:
        """Read meta.json, and the record in it. Raises CorruptStateError."""
        data = meta.read(self.folder)
        label = f"{self.folder.label}/{meta.FILE}"
        try:
            return data, Record.from_json(data[KEY], label) if KEY in data else None
        except documents.MALFORMED as error:
            why = error if isinstance(error, ValueError) else f"its record is malformed ({error!r})"
            raise CorruptStateError(f"{label} is damaged: {why}.") from error

    def _read_or_rebuild(self) -> _MetaFile:
        """Read meta.json with a whole record, rebuilt if it is lost. It writes nothing."""
        try:
            data, record = self.read()
            if record is None and self.steps():
                data, record = self.read()  # a first run may have begun since the first look
                if record is None:
                    lost = f"{self.folder.label} has lost its record."
                    return _MetaFile(data, self._rebuild(), lost)
            if record is not None and record.inherited:
                add_inherited(self.folder, record)
            if record is not None and record.owner is not None and record.search is not None:
                note = self.experiment.leases.child(record.owner).read_log(LEASE_PARAMS, 0)
                add_noted_params(record, note or b"")
            return _MetaFile(data, record or Record())
        except CorruptStateError as error:
            data = {}
            with suppress(CorruptStateError):
                data = meta.read(self.folder)
            data.pop(KEY, None)
            return _MetaFile(data, self._rebuild(), str(error))

    def _rebuild(self) -> Record:
        """A record in place of a lost one. If the trial has a live owner, it keeps that."""
        record = rebuild(self.folder)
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
            if dead is not None and record.owner == dead:
                catch_up(self.folder, record)
                record.become(self._outcome_of_death(dead))
        if record.owner is not None:
            catch_up(self.folder, record)
        return record

    def _writes(self, file: _MetaFile) -> list[Change]:
        """The changes that store `file`. A damaged meta.json is set aside first."""
        changes: list[Change] = []
        if file.fault is not None:
            with suppress(FileNotFoundError):
                changes.append(Put(self.at(meta.FILE + DAMAGED), self.folder.read(meta.FILE)))
        file.record.created = file.record.created or time.time()
        file.data[KEY] = file.record.to_json()
        return [*changes, Put(self.at(meta.FILE), documents.to_bytes(file.data))]

    def update(
        self, change: Callable[[Record], object], *fences: Fence, first: Sequence[Change] = ()
    ) -> Record:
        """Apply `change` to the record, under the guard. It may be called again, on another."""

        def write(guard: Fence, lock: Fence) -> _MetaFile:
            file = self._read_or_rebuild()
            change(file.record)
            changes = [*first, change_log.announcement(self.id), *self._writes(file)]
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
        outcome = self._outcome_of_death(token)
        leases.revoke(token)
        noted = record.params, record.search_state.distributions  # which went with the lease

        def note_death(record: Record) -> None:
            record.learn_params(*noted)
            had_saved = bool(record.saved)
            if catch_up(self.folder, record) is None and not had_saved:
                record.progress = Progress()  # a rung can be passed before the first checkpoint
            if record.status is Status.RUNNING:  # unless it has just had to be rebuilt
                record.become(outcome)
            if outcome is OWNER_DIED:
                record.count_death(to_blame)

        return self.update(note_death)

    def note_failure(self, token: str, failure: Outcome) -> None:
        """Leave in the owner's lease why the trial has failed, in case the owner dies unaware."""
        line = documents.format_line({"reason": failure.reason, "traceback": failure.traceback})
        self.commit([self.experiment.lease_note(token, _LEASE_FAILURE, line.decode())])

    def _outcome_of_death(self, token: str) -> Outcome:
        note = self.experiment.leases.child(token).read_log(_LEASE_FAILURE, 0)
        fields = documents.parse_line(note or b"")
        if fields is None:
            return OWNER_DIED
        reason = str(fields.get("reason"))
        return Outcome(Status.FAILED, Cause.ERROR, reason, str(fields.get("traceback")))

    # The user's metadata, which shares meta.json with the record

    def user_data(self) -> dict[str, Any]:
        """The user's keys of meta.json."""
        self.stored()  # which mends a damaged file, and says so
        return _users_part(self._read_or_rebuild())

    @contextmanager
    def editing_user_data(self) -> Iterator[dict[str, Any]]:
        """Yield the user's keys under the file's lock, and write them back."""
        with meta.editing(self.folder) as lock:
            file = self._read_or_rebuild()
            data = _users_part(file)
            yield data
            file.data = dict(data)
            self.commit(self._writes(file), lock, *self.fences)
        self._say_if_rebuilt(file)

    # Checkpoints

    def steps(self) -> list[int]:
        """The steps of the checkpoints that are kept, in order."""
        return states.steps_in(self.folder.names())

    def can_go_on(self, record: Record) -> bool:
        """Whether it still has the checkpoint of the step that it has reached, or needs none."""
        return not record.progress.step or record.progress.step in self.steps()

    def load(
        self, step: int, only: Iterable[str] | None = None, to_restore: bool = False
    ) -> states.Loaded:
        """Load a checkpoint, with the arguments of `states.load`."""
        return states.load(
            self.folder,
            states.step_file(step),
            allow_pickle=self.experiment.allow_pickle,
            only=None if only is None else set(only),
            to_restore=to_restore,
        )

    def missing(self, step: int | None) -> StateNotFoundError:
        """The error that says why there is no checkpoint of that step, or with None of any."""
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
        """Delete the segments that the record has the values of, once no checkpoint needs them."""
        segments = history.segments_of(self.folder)
        if not segments or self.steps():
            return
        record = self.stored(repair=False)
        if record.owner is None:
            files = [history.segment_file(last) for last in segments if last > record.inherited]
            self.commit([Delete(self.at(history.FOLDER, file)) for file in files], guard)

    def fork(
        self, step: int, new_id: str, params: dict[str, Any], search: SearchState | None = None
    ) -> Record:
        """Make a paused trial from a checkpoint, whole or not at all. Raises FileExistsError."""
        file = states.step_file(step)
        now = time.time()
        states.verify(self.folder, file)
        info = states.describe(self.folder, file).info
        parent = self.current()
        progress, gaps = history_of(self.folder, info, parent.progress)
        record = Record(Status.PAUSED, progress=progress, saved={step: now}, concluded=step)
        record.copy_fields(records.facts_in(info), records.TrialFacts)
        record.created = now
        record.inherited = 0 if gaps else history.folded(info)
        record.params = params
        record.parent = (self.id, step)
        record.search = search and replace(search, told=record.search_state.told)
        # Its model is this trial's until it trains, and a constraint may be set after the loop.
        record.constraints = parent.constraints
        record.loops = parent.loops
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
