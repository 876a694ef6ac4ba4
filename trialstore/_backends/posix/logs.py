"""Append-only files of lines. A line counts once its newline is there; appends hold a lock."""

import os
from contextlib import suppress

from trialstore._backends.posix import atomic, locks, mounts
from trialstore._format import documents


def read_from(path: str, offset: int) -> bytes | None:
    """Return all that follows `offset`, or None if the file has lost bytes before that."""
    try:
        return mounts.read_from(path, offset)
    except OSError as error:
        if not mounts.is_missing(error):
            raise
        return None if offset else b""


def _has_whole_record(path: str, offset: int) -> bool:
    line, newline, _ = (read_from(path, offset) or b"").partition(b"\n")
    return bool(newline) and documents.parse_line(line) is not None


def append(path: str, data: bytes, *, end: int | None, durable: bool) -> None:
    """Add `data`, after cutting off the torn record that follows `end`, if that is given."""
    with atomic.errors_naming(path):
        fd, status = mounts.open_fd(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        try:
            size = status.st_size
            if end is not None:  # an append can't go through a fence, so look last thing
                locks.check_held_locks(path)
            # A whole record there is another's, written just as its lock was taken over.
            if end is not None and size > end and not _has_whole_record(path, end):
                os.ftruncate(fd, end)
                size = end
            written = 0
            try:
                while written < len(data):
                    written += os.write(fd, data[written:])
            except OSError:
                # Whole lines stay: a reader may have seen them.
                kept = data.rfind(b"\n", 0, written) + 1
                with suppress(OSError):
                    os.ftruncate(fd, size + kept)
                raise
            if durable:
                atomic.sync(fd)
                if status.st_size == 0:
                    atomic.sync_folder(os.path.dirname(path))
        finally:
            os.close(fd)
