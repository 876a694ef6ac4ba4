"""Read every file under a PATH against its checksums, without torch and beside live writers.

It goes by the folders and not by the records, so that one damaged file hides no other.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from trialstore._backends import addresses, shared
from trialstore._backends.base import MARKER, Folder, Replaced
from trialstore._checks import is_name, natural
from trialstore._cli import output
from trialstore._cli.paths import Location, as_trial
from trialstore._errors import BucketError, CorruptStateError, TrialStoreError
from trialstore._format import blocks
from trialstore._format.foreign import sniff
from trialstore._format.foreign.sniff import FileKind
from trialstore._format.header import damaged, read_header
from trialstore._gc.scan import leads_to_trials
from trialstore._storage import meta, states
from trialstore._store import history, steering
from trialstore._store.experiment_dir import SETTINGS, ExperimentDir, is_experiment
from trialstore._store.logs.journal_file import JOURNAL
from trialstore._store.trial_dir import DAMAGED, symlinks_in, trials_in

SoundFiles = set[tuple[str, Hashable, float]]


@dataclass(frozen=True)
class Finding:
    """A file that is damaged or could not be checked, and why."""

    path: str
    reason: str


@dataclass
class Verification:
    """What `verify` reports."""

    ok: bool = True
    checked_files: int = 0
    damaged: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)


class _FileCheck(NamedTuple):
    """The check of one file."""

    folder: Folder
    name: str
    check: Callable[[], str | None]  # raises for damage, and returns why it couldn't tell


def verify(
    location: Location,
    advance: Callable[[int, int], None] = lambda done, total: None,
    sound: SoundFiles | None = None,
) -> Verification:
    """Check each file. Calls that are given one set as `sound` read each shared file only once."""
    finder = _CheckList(set() if sound is None else sound)
    result = Verification()
    folder = location.folder
    file = location.file
    jobs = list(finder.file(folder, file) if file else finder.folder(folder))
    sizes = [stat.size if (stat := job.folder.stat(job.name)) else 0 for job in jobs]
    done = 0
    total = sum(sizes)
    for job, size in zip(jobs, sizes, strict=True):
        label = f"{job.folder.label}/{job.name}"
        try:
            try:
                why_unchecked = job.check()
            except (CorruptStateError, Replaced):
                # Damage lasts, and a file that was caught in mid-replacement does not.
                why_unchecked = job.check()
        except BucketError:
            raise  # it says nothing of the file
        except (TrialStoreError, OSError) as error:
            if not isinstance(error, FileNotFoundError) or job.folder.stat(job.name) is not None:
                result.damaged.append(Finding(label, str(error)))
                result.checked_files += 1
        else:
            if why_unchecked is not None:
                result.unchecked.append(Finding(label, why_unchecked))
            else:
                result.checked_files += 1
        done += size
        advance(done, total)
    result.ok = not result.damaged
    return result


class _CheckList:
    """The checks of one `verify`. A shared file is read once, however many names it has."""

    def __init__(self, sound: SoundFiles) -> None:
        self._visited: set[str] = set()
        self._sound = sound

    def folder(self, folder: Folder) -> Iterator[_FileCheck]:
        real = folder.resolve().label
        if real in self._visited:
            return
        self._visited.add(real)
        try:
            folder = folder.maintenance.as_addressed()
            names = sorted(folder.names(), key=natural)
        except BucketError:
            raise
        except CorruptStateError:
            yield from _backing(folder)
            return
        except PermissionError:
            yield _FileCheck(folder.parent(), folder.name, lambda: "it can't be read")
            return
        if MARKER in names:
            yield _FileCheck(folder, MARKER, partial(_check_marker, folder))
        if is_experiment(folder):
            yield from _backing(folder)
            yield from self._bookkeeping(ExperimentDir(folder))
        if meta.FILE in names or (states.steps_in(names) and is_experiment(folder.parent())):
            yield _FileCheck(folder, meta.FILE, partial(_check_meta, folder))
        if history.FOLDER in names:
            for last in history.segments_of(folder):
                check = partial(_check_segment, folder, last)
                yield _FileCheck(folder.child(history.FOLDER), history.segment_file(last), check)
        aliases = []
        for name in filter(is_name, names):
            if (found := folder.stat(name)) is not None and found.is_folder:
                if not name.endswith(shared.FOLDER_SUFFIX):
                    yield from self.folder(folder.child(name))
            else:
                yield from self.file(folder, name)
                aliases.append(folder.child(name))
        # Last, so that a file is named by its own place.
        moved = symlinks_in(ExperimentDir(folder)).moved if is_experiment(folder) else set()
        for alias in aliases:
            if alias.name in moved or any(
                leads_to_trials(alias, as_task) for as_task in (False, True)
            ):
                yield from self.folder(alias)

    def file(self, folder: Folder, name: str) -> Iterator[_FileCheck]:
        if name.endswith(states.SUFFIX):
            yield _FileCheck(folder, name, partial(self._check_state, folder, name))
            yield from self._shared_files(folder.child(shared.folder_name(name)))
        elif name.endswith(states.SUFFIX + DAMAGED):
            yield _FileCheck(folder, name, lambda: "it was set aside as damaged")

    def _bookkeeping(self, experiment: ExperimentDir) -> Iterator[_FileCheck]:
        folder = experiment.bookkeeping
        yield _FileCheck(folder, SETTINGS, partial(_check_settings, experiment))
        yield _FileCheck(folder, JOURNAL, partial(_check_journal, folder))
        for trial in steering.deleted_ids(experiment):
            yield _FileCheck(
                folder.child(steering.DELETED), trial, partial(_check_tombstone, experiment, trial)
            )
        yield from self._shared_files(experiment.pool)

    def _shared_files(self, folder: Folder) -> Iterator[_FileCheck]:
        for name in sorted(shared.names_in(folder)):
            yield _FileCheck(
                folder, name, partial(self._check_shared, folder, name.partition(".")[0])
            )

    def _check_shared(self, folder: Folder, checksum: str) -> None:
        stat = folder.stat(shared.file_name(checksum))
        key = stat and (checksum, stat.blob, stat.modified)
        if key not in self._sound:
            with shared.open_file(folder, checksum) as opened:
                blocks.read_data(*opened)
            self._sound.update([key] if key else [])

    def _check_state(self, folder: Folder, file: str) -> str | None:
        step = states.step_of(file)
        is_checkpoint = step is not None and is_experiment(folder.parent())
        with folder.open(file) as source:
            kind = FileKind.STATE if is_checkpoint else sniff.kind_of(source)
            if kind is FileKind.SAFETENSORS:
                sniff.check_safetensors(source)
                return "it is plain safetensors, which has no checksum"
            if kind is FileKind.ZIP:
                has_crcs = sniff.check_crcs(source, sniff.open_zip(source))
                return None if has_crcs else "it is a zip that was written without checksums"
            if kind is not FileKind.STATE and step is None:
                return "it is a raw entry, which has no checksum"
            header = read_header(source)
            blocks.read_data(source, header)
            if is_checkpoint and header.info.get("step") != step:
                raise damaged(source, f"it is not step {step}'s checkpoint")
            states.check_tree(folder, file, source, header)
        for checksum in states.shared_files(folder, file, header):
            with states.as_damage_of_state(folder, file, header, checksum):
                self._check_shared(folder.child(header.shared_folder), checksum)
        if is_checkpoint:
            _check_segment_is_there(folder, history.folded(header.info))
        return None


def _backing(experiment: Folder) -> Iterator[_FileCheck]:
    """Yield a job for an experiment's backing if that is damaged. A sound one counts as no file."""
    try:
        experiment.maintenance.check_backing()
    except CorruptStateError:
        yield _FileCheck(experiment.parent(), experiment.name, experiment.maintenance.check_backing)


def _check_marker(root: Folder) -> None:
    addresses.within(root, root)


def _check_settings(experiment: ExperimentDir) -> None:
    # Without trials it may only be in the making.
    if experiment.read_settings() is None and trials_in(experiment):
        experiment.settings()


def _check_tombstone(experiment: ExperimentDir, trial: str) -> None:
    steering.tombstones_of(experiment, trial)


def _check_meta(folder: Folder) -> None:
    trial = as_trial(folder)
    has_checkpoints = bool(trial.steps())  # first, because a record is written before them
    if trial.read()[1] is None and has_checkpoints and is_experiment(folder.parent()):
        raise CorruptStateError(f"{folder.label}/{meta.FILE} is missing, or has lost its record.")


def _check_segment(trial: Folder, last: int) -> None:
    _check_segment_is_there(trial, history.read_segment(trial, last)[0])


def _check_segment_is_there(trial: Folder, last: int) -> None:
    folder = trial.child(history.FOLDER)
    name = history.segment_file(last)
    if last and folder.stat(name) is None:
        raise CorruptStateError(f"{folder.label}/{name} is missing. A resume makes it anew.")


def _check_journal(folder: Folder) -> None:
    with folder.open(JOURNAL):  # raises if there is none
        from trialstore._search.study.replay import CheckedStorage  # which imports Optuna

        CheckedStorage(folder)


def say(result: Verification) -> None:
    for finding in result.unchecked:
        output.say(output.plain(f"Not checked: {finding.path}: {finding.reason}."))
    for finding in result.damaged:
        named = finding.path in finding.reason
        output.say(output.plain(finding.reason if named else f"{finding.path}: {finding.reason}"))
    checked = output.count(result.checked_files, "file")
    if result.damaged:
        output.say(
            "Restore them from a copy. A resume mends a trial's own files, or sets them aside."
        )
        output.say(f"Damaged: {len(result.damaged)} of {checked}.")
    else:
        output.say(f"No damage in {checked}.")
