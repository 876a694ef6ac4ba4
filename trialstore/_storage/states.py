"""Read, check and delete one state in a folder, with the shared files that belong to it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from trialstore._backends.base import Folder
from trialstore._errors import CorruptStateError
from trialstore._format import blocks
from trialstore._format.container import Piece, Snapshot
from trialstore._format.header import Header, Source, damaged, is_state, read_header

if TYPE_CHECKING:
    import torch

SUFFIX = ".state"
_STEP_FILE = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})\.state")
_SHARED_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


def step_file(step: int) -> str:
    return f"step-{step:06d}{SUFFIX}"


def step_of(file: str) -> int | None:
    """The step, if `file` is named as a checkpoint is."""
    match = _STEP_FILE.fullmatch(file)
    return int(match[1]) if match else None


def links_name(file: str) -> str:
    """The folder beside a checkpoint that holds its links to shared files."""
    return file.removesuffix(SUFFIX) + ".shared"


def shared_name(checksum: str) -> str:
    return f"{checksum}.safetensors"


def shared_names(folder: Folder) -> list[str]:
    return [name for name in folder.names() if _SHARED_FILE.fullmatch(name)]


class Loaded(NamedTuple):
    state: Any
    info: dict[str, Any]


def describe(folder: Folder, file: str) -> Header | Snapshot:
    """The state's `info` and `saved`, without reading its data."""
    if (snapshot := folder.snapshot(file)) is not None:
        return snapshot
    with folder.open(file) as source:
        return read_header(source)


def saved_at(folder: Folder, file: str) -> float | None:
    """When it was saved, or None if it is gone. Copies and links don't keep a true mtime."""
    try:
        if (saved := describe(folder, file).saved) is not None:
            return saved
    except (CorruptStateError, FileNotFoundError):
        pass
    status = folder.stat(file)
    return status and status.modified


@contextmanager
def open_shared(links: Folder, checksum: str) -> Iterator[tuple[Source, Header]]:
    with links.open(shared_name(checksum)) as source:
        header = read_header(source)
        if header.checksum != checksum:
            raise damaged(source, "it holds another tensor than its name says")
        yield source, header


def _read(
    folder: Folder, file: str, source: Source, header: Header, wanted: Collection[str] | None
) -> dict[str, torch.Tensor]:
    """Check the state's every byte, and return the tensors in `wanted`; None wants all."""
    tensors: dict[str, torch.Tensor] = {}

    def target(name: str, entry: Any) -> int:
        if wanted is not None and name not in wanted:
            return 0
        from trialstore._format.tensors import allocate

        tensors[name] = allocate(entry)
        return tensors[name].data_ptr()

    blocks.read_data(source, header, [target(entry.name, entry) for entry in header.entries])
    for name, checksum in header.shared.items():
        try:
            with open_shared(folder.child(header.shared_folder), checksum) as (part, about):
                blocks.read_data(part, about, [target(name, about.entries[0])])
        except FileNotFoundError as error:
            if folder.stat(file) is None:
                raise  # deleted while we read it
            raise damaged(source, f"its shared file {error.filename} is missing") from error
        except CorruptStateError as error:
            raise damaged(source, str(error).rstrip(".")) from error
    return tensors


def verify(folder: Folder, file: str) -> None:
    if folder.snapshot(file) is None:
        with folder.open(file) as source:
            _read(folder, file, source, read_header(source), ())


def load(
    folder: Folder,
    file: str,
    *,
    allow_pickle: bool,
    foreign: bool = False,
    only: Collection[str] | None = None,
) -> Loaded:
    """`only` names the top-level keys to build; the rest is still checked."""
    from trialstore._format import decode, tensors

    label = f"{folder.label}/{file}"
    about: Header | Snapshot | None = folder.snapshot(file)
    if isinstance(about, Snapshot):
        tree = decode.parse_tree(label, about.tree, only)
        found = tensors.thaw(about.pieces)
    else:
        with folder.open(file) as source:
            if foreign and not is_state(source):
                from trialstore._format.foreign import load as load_foreign

                return Loaded(load_foreign(source, allow_pickle), {})
            about = read_header(source)
            tree = decode.parse_tree(label, about.tree, only)
            wanted = None if only is None else set(decode.tensor_names(tree))
            found = _read(folder, file, source, about, wanted)
    return Loaded(decode.decode(label, tree, found, allow_pickle), about.info)


def whole_copy(folder: Folder, file: str) -> Snapshot | bytes:
    """The entry as if saved now, checked and needing no shared file. Raw bytes stay raw."""
    if (snapshot := folder.snapshot(file)) is not None:
        return Snapshot(snapshot.tree, snapshot.pieces, snapshot.info)
    with folder.open(file) as source:
        if not is_state(source):
            return folder.read(file)
        from trialstore._format.tensors import piece_of

        header = read_header(source)
        found = _read(folder, file, source, header, None)
    pieces: list[Piece] = [piece_of(name, tensor) for name, tensor in found.items()]
    return Snapshot(header.tree, pieces, header.info)


def remove_links(links: Folder, pool: Folder | None, via: Folder | None = None) -> None:
    """Drop a deleted checkpoint's links, and the pool's entries that they were last to use."""
    for name in shared_names(links):
        links.remove(name, via)
        if pool is not None and (entry := pool.stat(name)) is not None and entry.links == 1:
            pool.remove(name)
    links.remove_if_empty()
