"""The records of a search's trials, kept current by rereading only those that may have changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from trialstore._store import steering
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.history import Progress
from trialstore._store.logs.change_log import ChangeReader
from trialstore._store.record import FINISHED, Record, Status
from trialstore._store.trial_dir import TrialDir, is_trial, possible_trials


class _Stale(Exception):
    """A stored record is not the one that a change was meant for."""


def _cut(record: Record) -> Record:
    """A record to keep in memory: of a finished trial's curve, only the last value."""
    if record.status not in FINISHED:
        return record
    progress = record.progress
    return replace(record, progress=Progress(progress.step, dict([*progress.history.items()][-1:])))


def _numbered(place: str | None, trial: str, namesakes: int) -> str | None:
    """Tell a trial's own configuration from those of the earlier trials that had its id."""
    return f"{trial}/{namesakes}" if namesakes and place == trial else place


class Index:
    """The records of a search's trials, in memory. It is exact if refreshed under the guard.

    `read` gets one record from the store, and `observe` hears of each one that is taken in.

    Of a finished trial's curve it keeps only the last value, since each fork has its parent's.
    """

    def __init__(
        self,
        experiment: ExperimentDir,
        read: Callable[[TrialDir], Record],
        observe: Callable[[str, Record | None], None],
    ) -> None:
        self.records: dict[str, Record] = {}
        self.running: set[str] = set()
        self.ready: set[str] = set()
        self.deleted: dict[str, Record] = {}  # what still counts of those that `delete` took
        self.configurations = Counter[str]()  # how many trials have had each one's place
        self.highest_id = -1
        self._experiment = experiment
        self._read = read
        self._observe = observe
        self._changes = ChangeReader(experiment.bookkeeping)
        self._recent: set[str] = set()
        self._unread: set[str] = set()  # kept if a read fails
        self._places: dict[str, str] = {}

    def refresh(self, again: bool = False) -> None:
        """Read the records that may have changed.

        `again` rereads the last refresh's trials, whose change may then have been under way.
        """
        changed, is_all = self._changes.read()
        if not is_all:
            folders = possible_trials(self._experiment)
            changed.update(self.records, folders, steering.deleted_ids(self._experiment))
        self._unread |= changed
        for trial in sorted(self._unread | self.running | (self._recent if again else set())):
            self.note(trial, self._read(TrialDir(self._experiment, trial)))
        self._recent = changed
        self._unread = set()

    def is_outdated(self) -> bool:
        """Whether a record has changed or an owner has died. It writes nothing."""
        owners = (self.records[trial].owner or "" for trial in self.running)
        return self._changes.has_news() or not all(map(self._experiment.leases.is_held, owners))

    def drop_missing(self, trials: Iterable[str] | None = None) -> bool:
        """Forget the trials whose folders were deleted by hand, and say whether any were.

        Listing them all is dear, so with `trials` that is done only if one of those is missing.
        """
        folder = self._experiment.folder
        missing = {trial for trial in trials or () if not is_trial(folder.child(trial).names())}
        if missing or trials is None:
            missing |= self.records.keys() - folder.names()
        for trial in missing:
            self.note(trial, Record())
        return bool(missing)

    def update(self, trial: str, change: Callable[[Record], object]) -> Record:
        """Change a trial's stored record, and note the result."""
        record = TrialDir(self._experiment, trial).update(change)
        self.note(trial, record)
        return record

    def amend(self, trial: str, change: Callable[[Record], object]) -> Record | None:
        """As `update`, for a change that was decided on the record that we have.

        No lock keeps a user from deleting that. Then what is there now is noted, and not changed.
        """
        if (known := self.records.get(trial)) is None:
            return None

        def checked(record: Record) -> None:
            if record.search is None or record.status is not known.status:
                raise _Stale
            change(record)

        try:
            return self.update(trial, checked)
        except _Stale:
            self.note(trial, self._read(TrialDir(self._experiment, trial)))
            return None

    def note(self, trial: str, record: Record) -> None:
        """Take in a trial's record. One with no search state means that the trial is gone."""
        self.saw_id(trial)
        member = record.search is not None
        tombstones = steering.tombstones_of(self._experiment, trial, record if member else None)
        tombstone = tombstones.pop() if tombstones and not member else None
        self._note_namesakes(trial, tombstones)
        if not (member or tombstone or trial in self.records or trial in self.deleted):
            return
        for group, belongs in (
            (self.running, record.status is Status.RUNNING),
            (self.ready, record.is_ready),
        ):
            (group.add if member and belongs else group.discard)(trial)
        counted = record if member else tombstone
        place = self._place_of(trial, counted) if counted else None
        self._note_place(trial, _numbered(place, trial, len(tombstones)))
        for records, entry in (
            (self.records, _cut(record) if member else None),
            (self.deleted, tombstone),
        ):
            if entry is None:
                records.pop(trial, None)
            else:
                records[trial] = entry
        self._observe(trial, record if member else None)

    def _note_namesakes(self, trial: str, tombstones: list[Record]) -> None:
        """Count the deleted trials whose id is used again, each under a key that is no id."""
        for count, tombstone in enumerate(tombstones):
            key = f"{trial}/{count}"
            if key not in self.deleted:
                self.deleted[key] = tombstone
                self._note_place(key, _numbered(self._place_of(trial, tombstone), trial, count))
                self._observe(key, None)

    def _place_of(self, trial: str, record: Record) -> str | None:
        """The configuration that a trial counts as. In format 1, a fork has to be traced."""
        seen = {trial}
        while record.place(trial) is None and record.search_state.replaces not in (None, *seen):
            trial = str(record.search_state.replaces)
            seen.add(trial)
            if trial in self._places:
                return self._places[trial]
            record = TrialDir(self._experiment, trial).quietly_stored()
        return record.place(trial)

    def _note_place(self, trial: str, place: str | None) -> None:
        if (old := self._places.pop(trial, None)) is not None:
            self.configurations[old] -= 1
            if not self.configurations[old]:
                del self.configurations[old]
        if place is not None:
            self._places[trial] = place
            self.configurations[place] += 1

    def saw_id(self, trial: str) -> None:
        """Keep an id from being given to a new trial."""
        # Not a date or the like that the user gave to a trial of their own.
        if trial.isascii() and trial.isdigit() and len(trial) < 8:
            self.highest_id = max(self.highest_id, int(trial))
