"""Read and check one state in a folder, with the shared files that belong to it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from trialstore._backends import shared
from trialstore._backends.base import Folder
from trialstore._errors import CorruptStateError, FormatVersionError
from trialstore._format import blocks
from trialstore._format.container import Piece, Snapshot
from trialstore._format.header import Header, Source, TensorEntry, damaged, is_state, read_header
from trialstore._format.shards import Region
from trialstore._format.tree import is_sure_to_load
from trialstore._storage.unread import Unread, worth_leaving

if TYPE_CHECKING:
    import torch

SUFFIX = shared.STATE_SUFFIX
_STEP_FILE = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})\.state")


def step_file(step: int) -> str:
    return f"step-{step:06d}{SUFFIX}"


def step_of(file: str) -> int | None:
    """Return the step, if `file` is named as a checkpoint is."""
    match = _STEP_FILE.fullmatch(file)
    return int(match[1]) if match else None


def steps_in(names: Iterable[str]) -> list[int]:
    """List the steps of the checkpoints among a folder's entries, in order."""
    return sorted(step for step in map(step_of, names) if step is not None)


class _DamagedState(CorruptStateError):
    """Damage to a shared file, whose message names the state already."""


class Loaded(NamedTuple):
    """A state that was loaded, with its header's `info`, and the names of any ranks' parts."""

    state: Any
    info: dict[str, Any]
    parts: list[str]
    unread: Unread | None = None


def describe(folder: Folder, file: str) -> Header | Snapshot:
    """Return what has the state's `info` and `saved`, without reading its data."""
    snapshot = folder.snapshot(file)
    if snapshot is not None:
        return snapshot
    with folder.open(file) as source:
        return read_header(source)


def is_checkpoint(folder: Folder, file: str) -> bool:
    """Whether a file's content is that of a checkpoint, sound or damaged, whatever its name."""
    snapshot = folder.snapshot(file)
    if snapshot is not None:
        return "step" in snapshot.info
    try:
        with folder.open(file) as source:
            return "step" in read_header(source).info if is_state(source) else not source.size
    except CorruptStateError:
        return True
    except FormatVersionError:  # a newer release's is not ours to judge
        return False


def saved_at(folder: Folder, file: str) -> float | None:
    """Return when it was saved, or None if it is gone. Copies and links keep no true mtime."""
    try:
        saved = describe(folder, file).saved
        if saved is not None:
            return saved
    except (CorruptStateError, FileNotFoundError):
        pass
    status = folder.stat(file)
    return status and status.modified


@contextmanager
def open_shared(
    folder: Folder, file: str, header: Header, checksum: str
) -> Iterator[tuple[Source, Header]]:
    """Open one of the shared files or parts that a state's `header` names."""
    with (
        as_damage_of_state(folder, file, header, checksum),
        shared.open_file(folder.child(header.shared_folder), checksum) as opened,
    ):
        yield opened


@contextmanager
def as_damage_of_state(folder: Folder, file: str, header: Header, checksum: str) -> Iterator[None]:
    """Report a fault in one of a state's shared files as that state's damage."""
    try:
        yield
    except (FileNotFoundError, CorruptStateError) as error:
        if isinstance(error, _DamagedState):
            raise  # it came from a part's own shared file
        is_missing = isinstance(error, FileNotFoundError)
        if is_missing and folder.stat(file) is None:
            raise  # deleted while we read it
        name = f"{folder.label}/{header.shared_folder}/{shared.file_name(checksum)}"
        why = f"{name} is missing." if is_missing else error
        raise _DamagedState(f"{folder.label}/{file} is damaged: its shared file {why}") from error


def only_entry(source: Source, header: Header) -> TensorEntry:
    if len(header.entries) != 1:
        raise damaged(source, "it does not hold one tensor")
    return header.entries[0]


def entries_of(folder: Folder, file: str, header: Header) -> dict[str, TensorEntry]:
    """Describe each of a state's tensors by name, the shared and the sharded ones too."""
    entries = {entry.name: entry for entry in header.entries}
    for name, checksum in header.shared.items():
        with open_shared(folder, file, header, checksum) as opened:
            entries[name] = only_entry(*opened)
    for rank in {rank for each in header.sharded.values() for rank in each.chunks}:
        with open_shared(folder, file, header, header.parts[rank]) as (source, part):
            _check_chunks(source, header, rank, entries_of(folder, file, part), header.sharded)
    for name, each in header.sharded.items():
        entries[name] = TensorEntry(name, each.dtype, each.shape, each.nbytes)
    return entries


def _check_chunks(
    source: Source, header: Header, rank: int, entries: dict[str, Any], names: Collection[str]
) -> None:
    """Check that a part's `entries` hold the chunks that the checkpoint's header says they do."""
    for name in names:
        whole = header.sharded.get(name)
        if whole is not None and rank in whole.chunks:
            own = entries.get(name)
            if not own or (own.dtype, tuple(own.shape)) != (whole.dtype, whole.chunks[rank].shape):
                raise damaged(source, f"it lacks its chunk of {name}")


def check_tree(folder: Folder, file: str, source: Source, header: Header) -> None:
    """Raise what a load would about the tree. Only one with unusual values takes torch."""
    if not is_sure_to_load(header.tree, entries_of(folder, file, header)):
        from trialstore._format import decode

        tree = decode.parse_tree(source.label, header.tree)
        decode.rehearse(source.label, tree, read(folder, file, source, header, None))


def read(
    folder: Folder,
    file: str,
    source: Source,
    header: Header,
    wanted: Collection[str] | None,
    unread: Unread | None = None,
) -> dict[str, torch.Tensor]:
    """Read and check the tensors in `wanted`. None wants all, and checks the ranks' parts too."""
    from trialstore._format.tensors import allocate

    def read_file(source: Source, header: Header, names: list[str]) -> dict[str, torch.Tensor]:
        tensors = {
            name: allocate(entry)
            for name, entry in zip(names, header.entries, strict=True)
            if wanted is None or name in wanted
        }
        targets = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        if unread is not None:
            left = {name: tensors[name] for name in tensors.keys() & unread.names}
            unread.note(source, header, list(map(left.get, names)))
            targets.update(dict.fromkeys(left, blocks.CHECK_ONLY))
        blocks.read_data(source, header, [targets.get(name, 0) for name in names])
        return tensors

    def read_shared(name: str) -> dict[str, torch.Tensor]:
        with open_shared(folder, file, header, header.shared[name]) as opened:
            only_entry(*opened)
            return read_file(*opened, [name])

    tensors = read_file(source, header, [entry.name for entry in header.entries])
    names = [name for name in header.shared if wanted is None or name in wanted]
    # Their sizes are not known yet, but none is small.
    for found in blocks.in_parallel(read_shared, names, len(names) * blocks.BLOCK // 2):
        tensors.update(found)
    if header.parts:
        tensors.update(_read_sharded(folder, file, header, wanted))
    return tensors


def _read_sharded(
    folder: Folder, file: str, header: Header, wanted: Collection[str] | None
) -> dict[str, torch.Tensor]:
    """Put the sharded tensors together whole, from the ranks' parts."""
    from trialstore._format.tensors import assemble

    unchecked = set(range(len(header.parts)) if wanted is None else ())

    def read_chunks(rank: int, names: Collection[str]) -> dict[str, torch.Tensor]:
        unchecked.discard(rank)
        return read_part(folder, file, header, rank, None if wanted is None else names)

    entries = [each for each in header.sharded.values() if wanted is None or each.name in wanted]
    if entries:
        entries_of(folder, file, header)  # before any memory is taken on the header's word
    tensors = assemble([(each, Region.whole(each.shape)) for each in entries], read_chunks)
    for rank in unchecked:
        check_shared(folder, file, header, files_of_part(folder, file, header, rank))
    return {each.name: tensor for each, tensor in zip(entries, tensors, strict=True)}


def read_part(
    folder: Folder, file: str, header: Header, rank: int, wanted: Collection[str] | None
) -> dict[str, torch.Tensor]:
    """As `read`, for a rank's part. A sharded tensor's name gives that rank's chunk."""
    with open_shared(folder, file, header, header.parts[rank]) as (source, part):
        names = header.sharded if wanted is None else wanted
        _check_chunks(source, header, rank, entries_of(folder, file, part), names)
        return read(folder, file, source, part, wanted)


def files_of_part(folder: Folder, file: str, header: Header, rank: int) -> list[str]:
    """Name a rank's part, and the shared files of that part."""
    with open_shared(folder, file, header, header.parts[rank]) as (_, part):
        return [header.parts[rank], *part.shared.values()]


def shared_files(folder: Folder, file: str, header: Header) -> list[str]:
    """Name all the files that a state needs beside it, each once."""
    of_parts = map(partial(files_of_part, folder, file, header), range(len(header.parts)))
    names = [*header.shared.values(), *(name for each in of_parts for name in each)]
    return list(dict.fromkeys(names))


def check_shared(folder: Folder, file: str, header: Header, checksums: Collection[str]) -> None:
    for checksum in checksums:
        with open_shared(folder, file, header, checksum) as opened:
            blocks.read_data(*opened)


def verify(folder: Folder, file: str) -> None:
    """Read a state and its shared files against their checksums."""
    if folder.snapshot(file) is None:
        with folder.open(file) as source:
            header = read_header(source)
            blocks.read_data(source, header)
        check_shared(folder, file, header, shared_files(folder, file, header))


def load(
    folder: Folder,
    file: str,
    *,
    allow_pickle: bool,
    foreign: bool = False,
    only: Collection[str] | None = None,
    to_restore: bool = False,
) -> Loaded:
    """Load a state. With `foreign`, it may be a file that another tool wrote.

    `only` names the top-level keys to load. What else has a checksum of its own is not read.
    With `to_restore`, the state is not whole until the caller has read any `Loaded.unread`.
    """
    from trialstore._format import decode, tensors

    label = f"{folder.label}/{file}"
    unread = None
    about: Header | Snapshot | None = folder.snapshot(file)
    if isinstance(about, Snapshot):
        tree = decode.parse_tree(label, about.tree, only)
        found = tensors.thaw(about.pieces)
    else:
        with folder.open(file) as source:
            if foreign and not is_state(source):
                from trialstore._format.foreign.load import load as load_foreign

                return Loaded(load_foreign(source, allow_pickle), {}, [])
            about = read_header(source)
            tree = decode.parse_tree(label, about.tree, only)
            wanted = None if only is None else set(decode.tensor_names(tree))
            if to_restore and not about.parts and (names := worth_leaving(source, about, tree)):
                unread = Unread(names)
            found = read(folder, file, source, about, wanted, unread)
    return Loaded(decode.decode(label, tree, found, allow_pickle), about.info, about.parts, unread)


def whole_copy(folder: Folder, file: str) -> Snapshot | bytes:
    """Return the entry as if saved now, checked and needing no shared file. Raw bytes stay raw."""
    snapshot = folder.snapshot(file)
    if snapshot is not None:
        return Snapshot(snapshot.tree, snapshot.pieces, snapshot.info)
    with folder.open(file) as source:
        if not is_state(source):
            return folder.read(file)
        from trialstore._format.tensors import piece_of

        header = read_header(source)
        found = read(folder, file, source, header, None)
    pieces: list[Piece] = [piece_of(name, tensor) for name, tensor in found.items()]
    return Snapshot(header.tree, pieces, header.info)
