"""Notice when ``torch.load`` is about to read a file that is no longer the one that a trial saved.

Many scripts keep their best weights under one fixed name. While such a trial is paused another
overwrites the file, and the first would then load the other's weights. So each checkpoint has the
checksums of the files that the trial has saved with ``torch.save``.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import xxhash

from trialstore._frames import variables

_BLOCK = 1 << 20
_BEFORE_TORCHS_OWN = -7919  # the priority of the tagger, which no other may have
_COPYING = ("os.rename", "shutil.copyfile", "shutil.move")
_watches: list[SavedFiles] = []


class SavedFiles:
    """The files that one trial has saved with ``torch.save``, from a run's entry until `close`.

    Args:
        refuse: Is told why a file must not be read.
    """

    def __init__(self, refuse: Callable[[str], None]) -> None:
        self._refuse = refuse
        self._checksums: dict[str, int] = {}  # by a checksum of the path, which may be a secret
        self._written: set[str] = set()  # the paths that this run has written
        self._unread: set[str] = set()  # those of them whose checksums are not yet known
        _watch_saves()
        _watches.append(self)

    def close(self) -> None:
        with suppress(ValueError):
            _watches.remove(self)

    def saved(self) -> dict[str, int]:
        """What a checkpoint needs, for `restore`."""
        for path in self._unread:
            with suppress(OSError):  # the code has removed it again
                self._checksums[_key(path)] = _checksum(path)
        self._unread.clear()
        return dict(self._checksums)

    def restore(self, saved: Mapping[str, int]) -> None:
        """What this run has written so far is older than the state that is being restored."""
        self._checksums.update(saved)
        self._written = {path for path in self._written if _key(path) not in saved}
        self._unread &= self._written
        if saved:
            _watch_reads()

    def note_save(self, path: str) -> None:
        self._written.add(path)
        self._unread.add(path)
        _watch_reads()

    def note_copy(self, source: str, target: str) -> None:
        if source in self._written or _key(source) in self._checksums:
            self.note_save(target)

    def check(self, path: str) -> None:
        """Before ``torch.load`` reads the file."""
        if path in self._written:
            return
        expected = self._checksums.get(_key(path))
        name = _key(path).partition("/")[2]
        if not os.path.exists(path) and any(key.endswith(name) for key in self._checksums):
            self._refuse(
                f"{path} is not there, though this trial saved a file of that name before the "
                "resume. Files are not rolled back. Save it in a folder that lasts and that is "
                "named by trial.number, or keep the weights in a variable."
            )
        elif expected is not None and os.path.exists(path):
            self._written.add(path)  # it is read once, and our own reading is no load
            if _checksum(path) != expected:
                self._refuse(
                    f"{path} is not the file that this trial saved. Another trial, a later fold or "
                    "the code before the loop has replaced it, and files are not rolled back. Put "
                    "trial.number and the fold in the file's name, or keep the weights in a "
                    "variable."
                )


def _key(path: str) -> str:
    """A checksum of the folder, and one of the name."""
    return "/".join(xxhash.xxh3_64_hexdigest(os.fsencode(part)) for part in os.path.split(path))


def _checksum(path: str) -> int:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.intdigest()


def _path_of(file: Any) -> str | None:
    name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    return os.path.abspath(os.fsdecode(name))


def _file_argument(function: str) -> str | None:
    """The path that a call of ``torch.save`` or ``torch.load`` was given, if one is under way."""
    for frame in variables.stack(sys._getframe()):
        is_torchs = variables.module_of(frame) == "torch.serialization"
        if is_torchs and frame.f_code.co_name == function:
            return _path_of(variables.read(frame, ["f"]).get("f"))
    return None


@cache
def _watch_saves() -> None:
    """torch writes a file in C++, with no audit event, but it asks each tagger of each tensor."""

    def tag(storage: Any) -> None:
        if _watches and (path := _file_argument("save")) is not None:
            _watches[-1].note_save(path)

    torch.serialization.register_package(_BEFORE_TORCHS_OWN, tag, lambda storage, location: None)


@cache
def _watch_reads() -> None:
    """An audit hook stays for good and slows the process a little, so it waits for a first save."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watches:
            if (path := _file_argument("load")) is not None:
                _watches[-1].check(path)
        elif event in _COPYING and _watches:
            source, target = map(_path_of, arguments[:2])
            if source is not None and target is not None:
                _watches[-1].note_copy(source, target)

    sys.addaudithook(hook)
