"""Read every file under a PATH against its checksums, without torch and beside live writers.

It goes by the folders and not by the records, so that one damaged file hides no other.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from trialstore._backends.posix import logs, root
from trialstore._backends.posix.folder import DiskFolder
from trialstore._checks import OURS, is_name
from trialstore._cli import output
from trialstore._cli.places import Place
from trialstore._errors import CorruptStateError, FormatVersionError
from trialstore._format import blocks
from trialstore._format.header import MAX_HEADER, Source, damaged, is_state, read_bytes, read_header
from trialstore._gc import scan as inventory
from trialstore._storage import meta, states
from trialstore._store import experiment_dir as home
from trialstore._store import trial_dir as slots
from trialstore._store.experiment_dir import Home
from trialstore._store.trial_dir import Slot


@dataclass(frozen=True)
class Finding:
    path: str
    reason: str


@dataclass
class Verdict:
    ok: bool = True
    checked_files: int = 0
    damaged: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)


class _Job(NamedTuple):
    folder: DiskFolder
    name: str
    check: Callable[[], str | None]  # raises for damage, and returns why it couldn't tell


def verify(place: Place, advance: Callable[[int, int], None]) -> Verdict:
    finder, verdict = _Finder(), Verdict()
    jobs = list(
        finder.file(DiskFolder(place.path), place.file) if place.file else finder.folder(place.path)
    )
    sizes = [stat.size if (stat := job.folder.stat(job.name)) else 0 for job in jobs]
    done, total = 0, sum(sizes)
    for job, size in zip(jobs, sizes, strict=True):
        label = f"{job.folder.label}/{job.name}"
        try:
            try:
                doubt = job.check()
            except CorruptStateError:
                doubt = job.check()  # damage lasts; a file caught in mid-replacement does not
        except (CorruptStateError, FormatVersionError, OSError) as error:
            if not isinstance(error, FileNotFoundError) or job.folder.stat(job.name) is not None:
                verdict.damaged.append(Finding(label, str(error)))
                verdict.checked_files += 1
        else:
            if doubt is not None:
                verdict.unchecked.append(Finding(label, doubt))
            else:
                verdict.checked_files += 1
        advance(done := done + size, total)
    verdict.ok = not verdict.damaged
    return verdict


class _Finder:
    """Lists the checks. A file with many links is read once."""

    def __init__(self) -> None:
        self._visited: set[str] = set()
        self._sound: set[tuple[str, inventory.Identity, float]] = set()

    def folder(self, path: str) -> Iterator[_Job]:
        if (real := os.path.realpath(path)) in self._visited:
            return
        self._visited.add(real)
        folder = DiskFolder(path)
        try:
            names = sorted(folder.names(), key=home.natural)
        except PermissionError:
            parent, name = os.path.split(path)
            yield _Job(DiskFolder(parent), name, lambda: "it can't be read")
            return
        if root.MARKER in names:
            yield _Job(folder, root.MARKER, partial(_check_marker, folder))
        if home.is_experiment(folder):
            yield from self._bookkeeping(folder)
        if meta.FILE in names or (slots.steps_in(names) and _in_experiment(folder)):
            yield _Job(folder, meta.FILE, partial(_check_meta, folder))
        # Symlinks last, so that a file is named by its own place.
        for name in sorted(filter(is_name, names), key=lambda n: os.path.islink(f"{path}/{n}")):
            child = folder.child(name)
            if not os.path.isdir(child.path):
                yield from self.file(folder, name)
            elif not os.path.islink(child.path) or any(
                inventory.leads_to_trials(child, as_task) for as_task in (False, True)
            ):
                is_links = states.links_name(name.rpartition(".")[0]) == name
                yield from () if is_links else self.folder(child.path)

    def file(self, folder: DiskFolder, name: str) -> Iterator[_Job]:
        if name.endswith(states.SUFFIX):
            yield _Job(folder, name, partial(self._check_state, folder, name))
            yield from self._shared_files(folder.child(states.links_name(name)))
        elif name.endswith(states.SUFFIX + slots.DAMAGED):
            yield _Job(folder, name, lambda: "it was set aside as damaged")

    def _bookkeeping(self, experiment: DiskFolder) -> Iterator[_Job]:
        books = experiment.child(OURS)
        yield _Job(books, home.SETTINGS, partial(_check_settings, Home(experiment)))
        yield _Job(books, home.JOURNAL, partial(_check_journal, books))
        yield from self._shared_files(books.child(Home(experiment).pool.name))

    def _shared_files(self, links: DiskFolder) -> Iterator[_Job]:
        for name in sorted(states.shared_names(links)):
            yield _Job(links, name, partial(self._check_shared, links, name.partition(".")[0]))

    def _check_shared(self, links: DiskFolder, checksum: str) -> None:
        stat = links.stat(states.shared_name(checksum))
        key = stat and (checksum, stat.identity, stat.modified)
        if key not in self._sound:
            with states.open_shared(links, checksum) as opened:
                blocks.read_data(*opened)
            self._sound.update([key] if key else [])

    def _check_state(self, folder: DiskFolder, file: str) -> str | None:
        step = states.step_of(file)
        is_checkpoint = step is not None and _in_experiment(folder)
        with folder.open(file) as source:
            if not is_checkpoint and not is_state(source):
                if (check := _foreign_check(source)) is not None:
                    return check(source)
                if step is None:
                    return "it is a raw entry, which has no checksum"
            header = read_header(source)
            blocks.read_data(source, header)
            if is_checkpoint and header.info.get("step") != step:
                raise damaged(source, f"it is not step {step}'s checkpoint")
        for checksum in header.shared.values():
            try:
                self._check_shared(folder.child(header.shared_folder), checksum)
            except FileNotFoundError as error:
                if folder.stat(file) is None:
                    raise
                raise damaged(source, f"its shared file {error.filename} is missing") from error
            except CorruptStateError as error:
                shared = f"{header.shared_folder}/{states.shared_name(checksum)}"
                raise damaged(source, f"its shared file {shared} is damaged") from error
        return None


def _in_experiment(folder: DiskFolder) -> bool:
    return home.is_experiment(DiskFolder(os.path.dirname(folder.path)))


def _check_marker(folder: DiskFolder) -> None:
    root.read_marker(folder)


def _check_settings(experiment: Home) -> None:
    # Without trials it may only be in the making.
    if experiment.read_settings() is None and slots.slots_of(experiment):
        experiment.settings()


def _check_meta(folder: DiskFolder) -> None:
    slot = Slot(Home(DiskFolder(os.path.dirname(folder.path))), folder.name)
    has_checkpoints = bool(slot.steps())  # first, because a record is written before them
    if slot.read()[1] is None and has_checkpoints and _in_experiment(folder):
        raise CorruptStateError(f"{folder.label}/{meta.FILE} is missing, or has lost its record.")


def _check_journal(books: DiskFolder) -> None:
    with books.open(home.JOURNAL) as source:
        for number, line in enumerate(logs.whole_lines(books.read_log(home.JOURNAL, 0) or b""), 1):
            if logs.parse_record(line) is None:
                raise damaged(source, f"line {number} is not a record")


def _foreign_check(source: Source) -> Callable[[Source], str | None] | None:
    start = bytes(read_bytes(source, 0, 10))
    if start[8:] == b'{"' and int.from_bytes(start[:8], "little") <= MAX_HEADER:
        return _check_safetensors
    return _check_zip if start.startswith(b"PK\x03\x04") else None


def _check_safetensors(source: Source) -> str:
    length = int.from_bytes(read_bytes(source, 0, 8), "little")
    try:
        fields = json.loads(read_bytes(source, 8, length))
        metadata = fields.pop("__metadata__", None) or {}
        end = 8 + length + max((each["data_offsets"][1] for each in fields.values()), default=0)
    except (ValueError, TypeError, KeyError, IndexError, RecursionError) as error:
        raise damaged(source, "its header is truncated or malformed") from error
    if any(key.startswith("trialstore.") for key in metadata):
        raise damaged(source, "another tool has rewritten it, so its checksums no longer hold")
    if end != source.size:
        raise damaged(source, f"it has {source.size} bytes, where it should have {end}")
    return "it is plain safetensors, which has no checksum"


def _check_zip(source: Source) -> str | None:
    try:
        with zipfile.ZipFile(source.label) as archive:
            if not any(record.CRC for record in archive.infolist()):
                return "it is a zip that was written without checksums"
            bad = archive.testzip()
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise damaged(source, f"it is a truncated or broken zip ({error})") from error
    if bad is not None:
        raise damaged(source, f"its record {bad} does not match its CRC")
    return None


def say(verdict: Verdict) -> None:
    for finding in verdict.unchecked:
        output.say(output.plain(f"Not checked: {finding.path}: {finding.reason}."))
    for finding in verdict.damaged:
        named = finding.path in finding.reason
        output.say(output.plain(finding.reason if named else f"{finding.path}: {finding.reason}"))
    checked = output.count(verdict.checked_files, "file")
    if verdict.damaged:
        output.say(f"Damaged: {len(verdict.damaged)} of {checked}.")
    else:
        output.say(f"No damage in {checked}.")
