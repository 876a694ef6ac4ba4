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

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+._-]+):/", re.IGNORECASE)  # a Path has dropped one slash


def absolute(path: Address) -> str:
    """Return a local path, resolved now so that a later chdir changes nothing."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise MisuseError(f"Expected a path, not {path!r}.")
    if in_bucket(path):
        raise MisuseError(
            "Expected a path on this machine, not an address in a bucket. Use a local file, and "
            "copy it to or from the bucket yourself."
        )
    text = os.fspath(path)
    if scheme := _SCHEME.match(text):
        raise MisuseError(
            f"{text!r} is an address, and {scheme[1]}:// is not supported. Use s3://, or mount it "
            f"and give its path. For a folder of that name, write {'./' + text!r}."
        )
    return os.path.realpath(os.path.expanduser(path))


def in_bucket(address: Address) -> bool:
    """Whether it is an s3:// address. Only then is that back end imported, which takes a while."""
    if not isinstance(address, str | os.PathLike):
        return False
    scheme = _SCHEME.match(str(os.fspath(address)))
    return scheme is not None and scheme[1].lower() == "s3"


def folder_at(address: Address) -> Folder:
    if in_bucket(address):
        from trialstore._backends.s3 import folders

        return folders.folder_at(os.fspath(address))
    return PosixFolder(absolute(address))


def folder_and_name(file: Address) -> tuple[Folder, str]:
    """Return a file's folder, and its name there."""
    if not in_bucket(file):
        parent, name = os.path.split(absolute(file))
        return PosixFolder(parent), name
    named = folder_at(file)
    if not named.name:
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
        from trialstore._backends.s3 import folders

        return folders.open_root(os.fspath(address), locks, lease)
    path = absolute(address)
    return PosixFolder(path, marker.settle_locks(PosixFolder(path), locks, lease, workers))


def within(root: Folder, folder: Folder) -> Folder:
    """Return `folder` with the locks that its root's marker names. This creates nothing."""
    if not isinstance(root, PosixFolder):
        return folder
    recorded = marker.read(root)
    return PosixFolder(folder.label, recorded["lease"] if recorded else None)


def root_of(folder: Folder) -> Folder | None:
    """Return the root that `folder` is or lies in, if there is one."""
    while folder.stat(MARKER) is None:
        parent = folder.parent()
        if parent.label == folder.label:
            return None
        folder = parent
    return folder


def find(address: str) -> Folder:
    """As `folder_at`, but a symlink that leads from a root to another disk stays in that root."""
    if in_bucket(address):
        from trialstore._backends.s3 import folders

        return folders.folder_at(address, may_be_new=True)
    real = folder_at(address)
    typed = PosixFolder(os.path.abspath(os.path.expanduser(address)))
    leaves_root = root_of(real) is None and root_of(typed) is not None
    return typed if leaves_root and not os.path.isfile(real.label) else real
