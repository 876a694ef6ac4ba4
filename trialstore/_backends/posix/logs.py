"""Append-only files of lines. A line counts once its newline is there; appends hold a lock."""

import json
import os
from contextlib import suppress
from typing import Any

from trialstore._backends.posix import atomic as files
from trialstore._backends.posix import locks
from trialstore._backends.posix import nfs_cache as fresh


def read_from(path: str, offset: int) -> bytes | None:
    """Everything after `offset`, or None if the file has lost bytes that came before it."""
    try:
        fd, status = fresh.open_fd(path)
    except OSError as error:
        if not fresh.is_missing(error):
            raise
        return None if offset else b""
    with files.blaming(path), open(fd, "rb") as file:
        if status.st_size <= offset:
            return b"" if status.st_size == offset else None
        file.seek(offset)
        return file.read()


def whole_lines(data: bytes) -> list[bytes]:
    """Without a torn last one: it lacks its newline, or has zeros where a power cut lost bytes."""
    *lines, rest = data.split(b"\n")
    return lines[:-1] if lines and not rest and b"\0" in lines[-1] else lines


def parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _has_whole_record(path: str, offset: int) -> bool:
    line, newline, _ = (read_from(path, offset) or b"").partition(b"\n")
    return bool(newline) and parse_record(line) is not None


def append(path: str, data: bytes, *, end: int | None, durable: bool) -> None:
    """Add `data`, after cutting off the torn record that follows `end`, if that is given."""
    with files.blaming(path):
        fd, status = fresh.open_fd(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        try:
            size = status.st_size
            if end is not None:  # an append can't go through a fence, so look last thing
                locks.check_holds(path)
            # A whole record there is another's, written just as its lock was taken over.
            if end is not None and size > end and not _has_whole_record(path, end):
                os.ftruncate(fd, size := end)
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
                files.sync(fd)
                if status.st_size == 0:
                    files.sync_folder(os.path.dirname(path))
        finally:
            os.close(fd)
