"""Follow what an experiment occupies, at a cost that does not grow with its trials.

A reading only says when to collect, and a collection scans afresh every trial that it could take
from. Changes that nobody announces, as by hand, are found by going round the folders.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from itertools import islice
from typing import NamedTuple

from trialstore._backends.base import Stat
from trialstore._checks import OURS
from trialstore._errors import unless_unreadable
from trialstore._gc.scan import ExperimentScan, Item, ItemKind, TrialScan, scan_experiment, walk
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.logs.change_log import ChangeReader
from trialstore._store.record import FINISHED, Status

_REVISITS = 2  # entries that each reading counts again
_NAMES_A_READING = 64  # a longer listing is made only at every so many readings


class _CountedFile(NamedTuple):
    """A file in the count. It has its time, since a new file may get an old one's blob."""

    blob: Hashable
    modified: float
    occupied: int


class _ByteCount:
    """The bytes of some files, of which each counts once however many names it has."""

    def __init__(self) -> None:
        self.total = 0
        self.links: Counter[_CountedFile] = Counter()

    def add(self, files: Iterable[_CountedFile]) -> None:
        for file in files:
            if not self.links[file]:
                self.total += file.occupied
            self.links[file] += 1

    def remove(self, files: Iterable[_CountedFile]) -> None:
        for file in files:
            self.links[file] -= 1
            if not self.links[file]:
                del self.links[file]
                self.total -= file.occupied


class Gauge:
    """One worker's running count of its experiment's bytes, by entry.

    A trial is *spent* once it is finished and has nothing left to collect. Most trials of a search
    at its budget are, so `scan` leaves them out until they change.
    """

    def __init__(self, experiment: ExperimentDir) -> None:
        self._experiment = experiment
        self._changes = ChangeReader(experiment.bookkeeping)
        self._files: dict[str, list[_CountedFile]] = {}  # by entry, the longest uncounted first
        self._all = _ByteCount()
        self._of_spent = _ByteCount()
        self._unspent: set[str] = set()  # the other entries that have files
        self._examples: dict[object, str] = {}  # of each kind of spent trial, the one to scan
        self._until_listing = 0
        self._again: set[str] = set()
        self.bookkeeping_bytes = 0

    def read(self, without: Collection[str] = (), anew: Collection[str] = ()) -> int:
        """Count the bytes, less the leases and the trials `without`. `anew` may have changed."""
        changed, is_all = self._changes.read()
        self._until_listing -= _NAMES_A_READING
        if not is_all or self._until_listing <= 0:
            names = {*self._experiment.folder.names(), OURS}
            changed |= names ^ self._files.keys() if is_all else names | self._files.keys()
            self._until_listing = len(names)
        oldest = islice(self._files, _REVISITS)
        # Once more, since a change is announced before it is made, and a callback may add to it.
        due = {*changed, *anew, *self._again, *oldest}
        self._again = {*without, *(changed if is_all else ())}
        for name in due - {*without, OURS}:
            self._count(name, self._walk(name))
        for name in without:
            self._count(name, [])
        self._count_bookkeeping(deeply=OURS in due)
        return self._all.total + self.bookkeeping_bytes

    def scan(self) -> ExperimentScan:
        """Right after a reading, scan the experiment. One item stands for its spent trials."""
        names = self._unspent | {name for name in self._again if not self.is_spent(name)}
        scanned = scan_experiment(self._experiment, only=names)
        size = self._of_spent.total
        spent = Stat(is_folder=False, size=size, occupied=size, blob=self._of_spent, modified=0)
        scanned.items.append(Item(ItemKind.OTHER, self._experiment.folder, "", [spent]))
        for trial in filter(self._can_be_left_out, scanned.trials):
            self._count(trial.dir.id, [stat for item in trial.items for stat in item.files])
            self._unspent.remove(trial.dir.id)
            self._of_spent.add(self._files[trial.dir.id])
        return scanned

    def is_spent(self, name: str) -> bool:
        return name in self._files and name not in self._unspent

    def _can_be_left_out(self, trial: TrialScan) -> bool:
        """Whether it is spent. One of each kind stays in, as the ranking asks if there is any."""
        record = trial.record
        if record.status not in FINISHED:
            return False
        if any(item.kind not in (ItemKind.OTHER, ItemKind.NAMED) for item in trial.items):
            return False
        # The ranking learns from the complete trials which constraints the objective sets.
        names = frozenset(record.constraints) if record.counts_as_complete else None
        is_complete = record.status is Status.COMPLETE
        kind = (is_complete, record.is_feasible, bool(record.constraints), names)
        return self._examples.setdefault(kind, trial.dir.id) != trial.dir.id

    def doubt(self, names: Iterable[str]) -> None:
        """Have the next reading count these entries again."""
        self._again.update(names)

    def bytes_of(self, trial: str) -> int:
        """Return the bytes that a trial alone had at the last reading."""
        return sum(
            file.occupied for file in self._files.get(trial, ()) if self._all.links[file] == 1
        )

    def _walk(self, name: str) -> list[Stat]:
        with unless_unreadable():
            return walk(self._experiment.folder, name)
        return []

    def _count_bookkeeping(self, deeply: bool) -> None:
        """Count the bookkeeping. Its folders change little, and are counted only `deeply`."""
        folder = self._experiment.bookkeeping
        own = {}
        for name in ["", *folder.names()]:
            if (stat := folder.stat(name)) is not None:
                own[name] = stat
        if deeply:
            inner = (folder.child(n) for n, stat in own.items() if n and stat.is_folder)
            kept = (each for each in inner if each.name != self._experiment.leases.name)
            self._count(OURS, [s for each in kept for n in each.names() for s in walk(each, n)])
        top = self._experiment.folder
        stats = [*own.values(), *filter(None, [top.stat()]), *top.maintenance.backing()]
        self.bookkeeping_bytes = sum(stat.occupied for stat in stats)

    def _count(self, name: str, stats: list[Stat]) -> None:
        """Note an entry's files. A spent trial whose files have changed is spent no more."""
        files = [_CountedFile(stat.blob, stat.modified, stat.occupied) for stat in stats]
        was_spent = self.is_spent(name)
        before = self._files.pop(name, [])
        self._all.remove(before)
        self._all.add(files)
        if files or name == OURS:
            self._files[name] = files
        if was_spent and set(files) == set(before):
            return
        if was_spent:
            self._of_spent.remove(before)
        if name in self._files:
            self._unspent.add(name)
        else:
            self._unspent.discard(name)
