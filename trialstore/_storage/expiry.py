"""Expire a storage's old states, and never a file that trialstore did not write.

A state is told by its header. A raw entry holds only the user's bytes, so a *receipt* beside it has
their checksum. Any other file stays, whatever its name.
"""

from __future__ import annotations

from typing import NamedTuple

import xxhash

from trialstore._backends.base import Change, Delete, Fence, Folder, Move, Put, write_content
from trialstore._checks import OURS
from trialstore._errors import FormatVersionError
from trialstore._format.header import Source, is_state
from trialstore._signals import Protected
from trialstore._storage import states

# Expiry checks a state's age and deletes it under this lock, so it can't take a newer save.
LOCK = f"{OURS}-states.lock"


class Expired(NamedTuple):
    """The bytes that an expiry freed, and when the oldest state that can still expire was saved."""

    freed: int
    oldest: float


def _receipt_of(file: str) -> str:
    """By a hash, since the entry's own name may already be as long as a name can be."""
    return f"{OURS}-{xxhash.xxh3_64_hexdigest(file.encode(errors='surrogateescape'))}.raw"


def _checksum(content: bytes | Source) -> bytes:
    digest = xxhash.xxh3_128()
    write_content(content, lambda block, offset: digest.update(block))
    return digest.hexdigest().encode()


def new_receipt(folder: Folder, file: str, data: bytes) -> list[Change]:
    """Return what to commit along with a raw entry. In memory, every file is ours anyway."""
    return [] if folder.in_memory else [Put(_receipt_of(file), _checksum(data))]


def moved_receipt(folder: Folder, file: str, new_file: str) -> list[Change]:
    """Return what to commit along with an entry's renaming."""
    receipt = _receipt_of(file)
    return [Move(receipt, _receipt_of(new_file))] if folder.stat(receipt) else []


def deleted_receipt(folder: Folder, file: str) -> list[Change]:
    """Return what to commit along with an entry's deletion."""
    receipt = _receipt_of(file)
    return [Delete(receipt)] if folder.stat(receipt) else []


def _is_ours(folder: Folder, file: str) -> bool:
    if folder.in_memory:
        return True
    with folder.open(file) as source:
        if is_state(source):
            return True
        receipt = _receipt_of(file)
        return folder.stat(receipt) is not None and folder.read(receipt) == _checksum(source)


def _expiring_since(folder: Folder, file: str) -> float | None:
    """Return when the entry was saved, or None if it is gone or does not expire."""

    def look() -> float | None:
        # The folder may be a trial's, whose checkpoints are left to collection.
        if states.step_of(file) is not None and states.is_checkpoint(folder, file):
            return None
        return states.saved_at(folder, file) if _is_ours(folder, file) else None

    try:
        return folder.read_consistently(LOCK, look)
    except (FileNotFoundError, FormatVersionError):  # a newer release's is not ours to judge
        return None


def expire(
    folder: Folder, files: list[str], fences: tuple[Fence, ...], now: float, age: float
) -> Expired:
    """Delete those of `files` that were saved `age` seconds before `now`, and any litter."""
    freed = 0
    oldest = now
    for file in files:
        saved = _expiring_since(folder, file)
        if saved is None:
            continue
        if saved > now - age:
            oldest = min(oldest, saved)
        else:
            freed += _delete_unless_saved_again(folder, file, saved, fences)
    for name in filter(folder.maintenance.is_litter, folder.names()):
        if status := folder.stat(name):
            folder.commit([Delete(name)])
            freed += status.size
    return Expired(freed, oldest)


def _delete_unless_saved_again(
    folder: Folder, file: str, saved: float, fences: tuple[Fence, ...]
) -> int:
    def delete(lock: Fence) -> int:
        status = folder.stat(file)
        if status is None or states.saved_at(folder, file) != saved:
            return 0
        changes = [Delete(file, must_exist=True), *deleted_receipt(folder, file)]
        try:
            folder.commit(changes, *fences, lock)
        except FileNotFoundError:
            return 0
        return status.size

    with Protected():
        return folder.transact(LOCK, delete)
