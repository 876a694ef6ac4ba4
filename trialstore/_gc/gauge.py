"""Follow what an experiment occupies, at a cost that does not grow with its trials.

It only says when to scan, so a reading that is out of date delays a collection and never changes
what that takes. Changes that nobody announces, as by hand, are found by going round the folders.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from itertools import islice

from trialstore._backends.base import Stat
from trialstore._checks import OURS
from trialstore._errors import unless_unreadable
from trialstore._gc.scan import walk
from trialstore._store.change_log import ChangeReader
from trialstore._store.experiment_dir import ExperimentDir

_REVISITS = 2  # entries that each reading counts again
_NAMES_A_READING = 64  # a longer listing is made only at every so many readings

_File = tuple[Hashable, float, int]  # with its time, since a new file may get an old one's blob


class Gauge:
    def __init__(self, experiment: ExperimentDir) -> None:
        self._experiment = experiment
        self._changes = ChangeReader(experiment.bookkeeping)
        self._files: dict[str, list[_File]] = {}  # by entry, the longest uncounted first
        self._links: dict[_File, int] = {}
        self._total = self._until_listing = 0
        self._again: set[str] = set()
        self.bookkeeping_bytes = 0

    def read(self, without: Collection[str] = (), anew: Collection[str] = ()) -> int:
        """The bytes in use, less the leases and the trials `without`. `anew` may have changed."""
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
        return self._total

    def doubt(self, names: Iterable[str]) -> None:
        """Have the next reading count these entries again."""
        self._again.update(names)

    def bytes_of(self, trial: str) -> int:
        """What it alone held at the last reading."""
        return sum(file[2] for file in self._files.get(trial, ()) if self._links[file] == 1)

    def _walk(self, name: str) -> list[Stat]:
        with unless_unreadable():
            return walk(self._experiment.folder, name)
        return []

    def _count_bookkeeping(self, deeply: bool) -> None:
        """Its folders may have an entry for each trial, and change little."""
        folder = self._experiment.bookkeeping
        own = {}
        for name in ["", *folder.names()]:
            if (stat := folder.stat(name)) is not None:
                own[name] = stat
        if deeply:
            inner = (folder.child(n) for n, stat in own.items() if n and stat.is_folder)
            kept = (each for each in inner if each.name != self._experiment.leases.name)
            self._count(OURS, [s for each in kept for n in each.names() for s in walk(each, n)])
        stats = [*own.values(), *filter(None, [self._experiment.folder.stat()])]
        before = self.bookkeeping_bytes
        self.bookkeeping_bytes = sum(s.occupied for s in stats)
        self._total += self.bookkeeping_bytes - before

    def _count(self, name: str, stats: list[Stat]) -> None:
        for file in self._files.pop(name, ()):
            self._links[file] -= 1
            if not self._links[file]:
                del self._links[file]
                self._total -= file[2]
        files = [(stat.blob, stat.modified, stat.occupied) for stat in stats]
        for file in files:
            self._total += 0 if file in self._links else file[2]
            self._links[file] = self._links.get(file, 0) + 1
        if files or name == OURS:
            self._files[name] = files
