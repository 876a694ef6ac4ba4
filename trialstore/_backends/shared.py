"""Shared files: the tensors and the ranks' parts that lie beside a state, named by a hash."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from trialstore._backends.base import Folder
from trialstore._format.header import Header, Source, damaged, read_header

STATE_SUFFIX = ".state"
FOLDER_SUFFIX = ".shared"
POOL = "shared"  # in an experiment's bookkeeping: where a back end may index them for writers
_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


def folder_name(state_file: str) -> str:
    return state_file.removesuffix(STATE_SUFFIX) + FOLDER_SUFFIX


def folder_for(file: Folder) -> Folder:
    """Where a state's shared files lie. A rank's part is in that folder itself, beside its own."""
    home = file.parent()
    return home if _FILE.fullmatch(file.name) else home.child(folder_name(file.name))


def file_name(checksum: str) -> str:
    return f"{checksum}.safetensors"


def name_at(path: str) -> str | None:
    """The last name in `path`, if that is a shared file's place."""
    folder, _, name = path.rpartition("/")
    return name if folder.endswith(FOLDER_SUFFIX) and _FILE.fullmatch(name) else None


def names_in(folder: Folder) -> list[str]:
    return [name for name in folder.names() if _FILE.fullmatch(name)]


@contextmanager
def open_file(folder: Folder, checksum: str) -> Iterator[tuple[Source, Header]]:
    with folder.open(file_name(checksum)) as source:
        header = read_header(source)
        if checksum != (header.part or header.checksum):
            raise damaged(source, "it holds another tensor than its name says")
        yield source, header
