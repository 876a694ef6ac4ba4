"""From what a user typed to a folder of the right back end."""

import os
import re
from collections.abc import Callable, Iterable

from trialstore._backends.base import MARKER, Folder
from trialstore._backends.posix import marker
from trialstore._backends.posix.folder import PosixFolder
from trialstore._errors import MisuseError
from trialstore._units import Duration

Address = str | os.PathLike[str]

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+):/", re.IGNORECASE)  # a Path has dropped one slash


def absolute(path: Address) -> str:
    """Resolved now, so that a later chdir changes nothing."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise MisuseError(f"Expected a path, not {path!r}.")
    if in_bucket(path):
        raise MisuseError("Expected a path on this machine, not an address in a bucket.")
    if scheme := _SCHEME.match(text := os.fspath(path)):
        raise MisuseError(
            f"{text!r} is an address, and {scheme[1]}:// is not supported. Use s3://, or mount it "
            f"and give its path. For a folder of that name, write {'./' + text!r}."
        )
    return os.path.realpath(os.path.expanduser(path))


def in_bucket(address: Address) -> bool:
    """Only then is that back end imported, which would slow every command's start."""
    scheme = isinstance(address, str | os.PathLike) and _SCHEME.match(str(os.fspath(address)))
    return isinstance(scheme, re.Match) and scheme[1].lower() == "s3"


def folder_at(address: Address) -> Folder:
    if in_bucket(address):
        from trialstore._backends.s3 import roots

        return roots.folder_at(os.fspath(address))
    return PosixFolder(absolute(address))


def place_of(file: Address) -> tuple[Folder, str]:
    """A file's folder, and its name there."""
    if not in_bucket(file):
        parent, name = os.path.split(absolute(file))
        return PosixFolder(parent), name
    if not (named := folder_at(file)).name:
        raise MisuseError(f"{named.label} is a bucket. Name a file in it.")
    return named.parent(), named.name


def open_root(
    address: Address,
    locks: str | None,
    lease: Duration | None,
    workers: Callable[[Folder], Iterable[str]],
) -> Folder:
    """Open or create a root. `workers` lists the tokens of those who are at work in one."""
    if in_bucket(address):
        from trialstore._backends.s3 import roots

        return roots.open_root(os.fspath(address), locks, lease)
    path = absolute(address)
    return PosixFolder(path, marker.settle_locks(PosixFolder(path), locks, lease, workers))


def within(root: Folder, folder: Folder) -> Folder:
    """`folder`, set up as its root's marker says. Raises CorruptStateError; creates nothing."""
    if not isinstance(root, PosixFolder):
        return folder
    recorded = marker.read(root)
    return PosixFolder(folder.label, recorded["lease"] if recorded else None)


def root_of(folder: Folder) -> Folder | None:
    while folder.stat(MARKER) is None:
        if (parent := folder.parent()).label == folder.label:
            return None
        folder = parent
    return folder


def find(address: str) -> Folder:
    """As `folder_at`, but a symlink that leads from a root to another disk stays in that root."""
    if in_bucket(address):
        from trialstore._backends.s3 import roots

        return roots.folder_at(address, may_be_new=True)
    real = folder_at(address)
    typed = PosixFolder(os.path.abspath(os.path.expanduser(address)))
    leaves_root = root_of(real) is None and root_of(typed) is not None
    return typed if leaves_root and not os.path.isfile(real.label) else real
