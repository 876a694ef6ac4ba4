"""Find where a copy goes, list what it has to write, and refuse it if anything is in the way."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from trialstore._backends import addresses, shared, tokens
from trialstore._backends.base import Folder, Stat, write_content
from trialstore._checks import OURS, check_name, is_name, natural
from trialstore._cli.paths import Location
from trialstore._errors import MisuseError, TrialBusyError
from trialstore._format import documents, header
from trialstore._store import steering, trial_dir
from trialstore._store.experiment_dir import (
    SETTINGS,
    ExperimentDir,
    is_experiment,
    workers_in,
)
from trialstore._store.logs.journal_file import JOURNAL, JournalFile
from trialstore._store.trial_dir import TrialDir


class LooseFile(NamedTuple):
    """A file to copy that lies in no trial's folder."""

    source: Folder
    target: Folder
    name: str
    size: int


class TrialCopy(NamedTuple):
    """A trial to copy. `is_there` says that an earlier run has copied it already."""

    source: Folder
    target: Folder
    files: dict[str, Stat]  # by path
    is_there: bool


@dataclass
class ExperimentCopy:
    """An experiment to copy. Its settings and journal are None if they are not to be written."""

    target: ExperimentDir
    settings: bytes | None
    journal: bytes | None = None
    trials: list[TrialCopy] = field(default_factory=list)


def at(folder: Folder, path: str) -> tuple[Folder, str]:
    """Return the folder and the name of a path below `folder`."""
    *above, name = path.split("/")
    for each in above:
        folder = folder.child(each)
    return folder, name


def fingerprint(folder: Folder, path: str) -> Hashable:
    """Return a value that equal files share.

    For a state it is the header's checksum, so two that have the same must still be verified.
    """
    is_ours = path.endswith(shared.STATE_SUFFIX) or shared.name_at(path)
    is_verified = is_ours and all(map(is_name, path.split("/")))
    folder, name = at(folder, path)
    with folder.open(name) as source:
        if is_verified and header.is_state(source):
            return header.read_header(source).checksum
        digest = xxhash.xxh3_128()
        write_content(source, lambda block, offset: digest.update(block))
        return digest.digest()


def _in_the_way(label: str) -> MisuseError:
    return MisuseError(
        f"{label} exists, and is not a copy of the source as it is now. Nothing was copied. "
        "Choose another target, or delete this one."
    )


class CopyPlan:
    """All that a copy has to write. Making the plan writes nothing."""

    def __init__(self, source: Folder, target: Folder, is_trial: bool) -> None:
        self.experiments: list[ExperimentCopy] = []
        self.loose: list[LooseFile] = []
        self.left_out: list[str] = []  # each with its reason
        self._top = f"{source.resolve().label}/"
        self._followed = {self._top}
        if is_trial:
            self._lone_trial(source, target)
        else:
            self._folder(source, target)

    def trials(self) -> list[TrialCopy]:
        """List the trials, without the user's other folders that are copied in the same way."""
        return [t for each in self.experiments for t in each.trials if trial_dir.is_trial(t.files)]

    def _entries(self, folder: Folder) -> Iterator[tuple[str, Stat]]:
        """Yield the entries. Follow a symlink, unless that leads to what is copied anyway."""
        home = folder.resolve().label
        aliases = (
            trial_dir.symlinks_in(ExperimentDir(folder)).aliases if is_experiment(folder) else {}
        )
        for name in sorted(folder.names(), key=natural):
            if name.startswith(OURS):  # bookkeeping, locks and writes under way
                continue
            real = folder.child(name).resolve()
            found = None if name in aliases else real.parent().stat(real.name)
            if found is not None and found.is_folder and real.label != f"{home}/{name}":
                prefix = f"{real.label}/"
                if any(prefix.startswith(p) or p.startswith(prefix) for p in self._followed):
                    found = None
                else:
                    self._followed.add(prefix)
            if found is None:
                why = "a symlink to nothing or to what is copied anyway"
                if name in aliases:
                    why = f"a symlink that is a second name for {aliases[name].label}"
                self.left_out.append(f"{folder.label}/{name}, {why}")
            else:
                yield name, found

    def _files_in(self, folder: Folder) -> dict[str, Stat]:
        files = {}
        for name, found in self._entries(folder):
            if found.is_folder:
                inner = self._files_in(folder.child(name))
                files.update({f"{name}/{path}": stat for path, stat in inner.items()})
            else:
                files[name] = found
        return files

    def _folder(self, source: Folder, target: Folder, in_experiment: bool = False) -> None:
        experiment = self._experiment(source, target) if is_experiment(source) else None
        source = source.maintenance.as_addressed()
        in_experiment = in_experiment or experiment is not None
        for name, found in self._entries(source):
            if not found.is_folder:
                folder = target if in_experiment else target.maintenance.as_addressed()
                self._loose(source, folder, name, found)
            elif experiment is not None and is_name(name):
                self._trial(experiment, source.child(name), target.child(name))
            elif (there := target.child(name).resolve().stat()) and not there.is_folder:
                raise _in_the_way(f"{target.label}/{name}")
            else:
                self._folder(source.child(name), target.child(name), in_experiment)

    def _loose(self, source: Folder, target: Folder, name: str, found: Stat) -> None:
        if (there := target.stat(name)) is None:
            self.loose.append(LooseFile(source, target, name, found.size))
        elif there.is_folder or fingerprint(source, name) != fingerprint(target, name):
            raise _in_the_way(f"{target.label}/{name}")

    def _experiment(self, source: Folder, target: Folder) -> ExperimentCopy:
        old = ExperimentDir(source)
        new = ExperimentDir(target)
        for token in filter(old.leases.is_held, old.leases.names()):
            raise _busy(source, token)
        if new.read_settings() not in (None, old.settings()):
            raise _in_the_way(target.label)
        copy = self._begin(old, new)
        self.left_out += [
            f"{each}, which another tool put there" for each in source.maintenance.foreign_files()
        ]
        # Read before the trials: a search catches its study up with them, but not the reverse.
        if old.bookkeeping.stat(JOURNAL) is not None:
            JournalFile(old.bookkeeping).read(0)
            if new.bookkeeping.stat(JOURNAL) is None:
                copy.journal = _journal_of(old)
            elif _journal_of(new) != _journal_of(old):
                raise _in_the_way(target.label)
        tombstones = old.bookkeeping.child(steering.DELETED)
        for name in steering.deleted_ids(old):
            if steering.tombstones_of(old, name) and (found := tombstones.stat(name)):
                self._loose(tombstones, new.bookkeeping.child(steering.DELETED), name, found)
        return copy

    def _lone_trial(self, source: Folder, target: Folder) -> None:
        old = ExperimentDir(source.parent())
        new = ExperimentDir(target.parent())
        if (owner := TrialDir(old, source.name).current(repair=False).owner) is not None:
            raise _busy(source, owner)
        ours = old.settings().direction
        theirs = (new.read_settings() or old.settings()).direction
        if None not in (ours, theirs) and ours != theirs:
            raise MisuseError(
                f"Cannot copy {source.label} to {new.folder.label}: the source is set to {ours} "
                f"and the target to {theirs}. Choose another target."
            )
        self._trial(self._begin(old, new), source, target)

    def _begin(self, old: ExperimentDir, new: ExperimentDir) -> ExperimentCopy:
        is_new = new.read_settings() is None
        self.experiments.append(
            ExperimentCopy(new, old.bookkeeping.read(SETTINGS) if is_new else None)
        )
        return self.experiments[-1]

    def _trial(self, experiment: ExperimentCopy, source: Folder, target: Folder) -> None:
        if not (files := self._files_in(source)):
            return
        found = target.parent().stat(target.name)
        is_there = found is not None and (not found.is_folder or bool(target.names()))
        if is_there and not (
            self._files_in(target).keys() == files.keys()
            and all(fingerprint(source, path) == fingerprint(target, path) for path in files)
        ):
            raise _in_the_way(target.label)
        experiment.trials.append(TrialCopy(source, target, files, is_there))


def _journal_of(experiment: ExperimentDir) -> bytes:
    lines = documents.whole_lines(experiment.bookkeeping.read(JOURNAL))
    return b"".join(line + b"\n" for line in lines)


def _busy(source: Folder, token: str) -> TrialBusyError:
    return TrialBusyError(
        f"Cannot copy {source.label} while {tokens.holder_of(token)} works in it. Stop that first, "
        "as `trialstore stop` does."
    )


# Where a copy goes: always into a root, at the depth that it had in its own

_LEVELS = ("root", "task", "experiment", "trial")


def _climb(folder: Folder, count: int) -> tuple[Folder, list[str]]:
    """Return the folder that far above, and the names on the way down from it."""
    names: list[str] = []
    for _ in range(count):
        folder, names = folder.parent(), [folder.name, *names]
    return folder, names


def target_for(source: Location, given: str) -> Folder:
    """Return the copy's own folder, in a root that this opens or creates.

    `given` is that folder, or a root or folder above it, and then the source's names are kept.
    """
    if source.level == "copy" or not source.is_exact:
        raise MisuseError(f"Cannot copy {source.label}: name a root, task, experiment or trial.")
    own = _climb(source.folder, _LEVELS.index(source.level))[1]
    named = addresses.find(given)
    if (found := named.resolve().stat()) is not None and not found.is_folder:
        raise MisuseError(f"Cannot copy to {named.label}: it is a file. Name a folder.")
    if (root := addresses.root_of(named)) is not None:
        names = named.label.removeprefix(root.label).strip("/").split("/")
        names = [name for name in names if name]
        if len(names) > len(own):
            raise MisuseError(
                f"Cannot copy {source.label} to {named.label}: a {source.level} does not lie that "
                f"deep in the root {root.label}. Name a folder higher up."
            )
    else:
        # With no root to go by, a name in its old place shows that the rest are meant too.
        root, names = _climb(named, len(own))
        if not all(names) or not any(new == old for new, old in zip(names, own, strict=True)):
            root = named
            names = []
    names = [check_name(name, "folder's name") for name in (*names, *own[len(names) :])]
    label = "/".join((root.resolve().label, *names))
    if f"{label}/".startswith(f"{source.folder.resolve().label}/"):
        raise MisuseError(f"Cannot copy {source.label} into itself. Choose a target outside it.")
    target = addresses.open_root(root.label, None, None, workers_in)
    for name in names:
        target = target.child(name)
    return target
