"""What a log adds up to: files, folders and leases. No I/O.

A state never changes once it is made, so a reader needs no lock, and a transaction that meets a
conflict is simply dropped. docs/format.md describes the operations.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trialstore._backends import shared, tokens

Op = list[Any]
Tree = dict[str, Any]  # of Files and Trees

_CHUNK = 64 << 10  # an append copies no more than this
_OP_BYTES = 64  # roughly what an operation takes, besides its path and its text
_is_blob = re.compile(r"[\w.-]+\.[0-9a-f]{16}", re.ASCII).fullmatch


class File(NamedTuple):
    """One file of an experiment: its bytes, or the blob that has them."""

    size: int
    modified: float
    chunks: tuple[bytes, ...] = ()
    blob: str | None = None  # the object that holds its bytes, unless they are in `chunks`

    def after(self, offset: int) -> bytes:
        """Return the bytes from `offset` on, of a file that is no blob."""
        start = self.size
        first = len(self.chunks)
        while start > offset:
            first -= 1
            start -= len(self.chunks[first])
        return b"".join(self.chunks[first:])[offset - start :]

    def op(self, path: str) -> Op:
        """Return the operation that puts this file at `path`."""
        if self.blob is None:
            return ["put", path, self.modified, text_of(self.after(0))]
        return ["blob", path, self.modified, self.blob, self.size]


class Grant(NamedTuple):
    """An open lease, whose path ends in its token, or an open lock."""

    token: str
    since: float


def text_of(data: bytes | bytearray) -> str:
    return data.decode("latin-1")


def files_in(entry: Tree | File | None, path: str) -> Iterator[tuple[str, File]]:
    if isinstance(entry, File):
        yield path, entry
    elif entry is not None:
        for name, inner in entry.items():
            yield from files_in(inner, f"{path}/{name}")


class LogState:
    """The files, folders, leases and locks after some entry of a log."""

    def __init__(self) -> None:
        self.tree: Tree = {}
        self.grants: dict[str, Grant] = {}
        self.blobs: dict[str, int] = {}  # how many names each has
        self.pool: dict[str, File] = {}  # the shared files, by the names that are their checksums
        self.inline_bytes = 0  # of the files that are no blobs
        self._path_bytes = 0
        self._own: dict[int, Any] = {}  # while it is being made: the dicts that no other state has

    @property
    def size(self) -> int:
        """Roughly the bytes that `ops` take."""
        return self.inline_bytes + self._path_bytes

    def find(self, path: str) -> Tree | File | None:
        entry: Any = self.tree
        for name in path.split("/") if path else ():
            entry = entry.get(name) if isinstance(entry, dict) else None
        return entry  # type: ignore[no-any-return]

    def after(self, ops: Iterable[Op]) -> LogState:
        """Return the state that `ops` lead to.

        Raises one of `documents.MALFORMED` for an operation that makes no sense.
        """
        new = LogState()
        vars(new).update(vars(self), _own={})
        for op in ops:
            new._apply(op)
        new._own = {}
        return new

    def ops(self) -> list[Op]:
        """Return the operations that make this state from nothing."""

        def walk(tree: Tree, prefix: str) -> Iterator[Op]:
            for name, entry in tree.items():
                if isinstance(entry, File):
                    yield entry.op(prefix + name)
                elif entry:
                    yield from walk(entry, f"{prefix}{name}/")
                else:
                    yield ["folder", prefix + name]

        grants = (["open", path, grant.since, grant.token] for path, grant in self.grants.items())
        return [*grants, *walk(self.tree, "")]

    def _to_change(self, found: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `found` that no other state has, made at most once."""
        if id(found) not in self._own:
            found = dict(found)
            self._own[id(found)] = found
        return found

    def _apply(self, op: Op) -> None:
        match op:
            case ["put", str(path), float(time), str(text)]:
                self._set(path, File(len(text), time, (text.encode("latin-1"),)))
            case ["blob", str(path), float(time), str(key), int(size)] if (
                _is_blob(key) and size >= 0
            ):
                self._set(path, File(size, time, blob=key))
            case ["append", str(path), float(time), str(text)]:
                self._append(path, time, text.encode("latin-1"))
            case ["folder", str(path)]:
                self._set(path, {})
            case ["delete", str(path)]:
                self._set(path, None)
            case ["open", str(path), float(time), str(token)] if tokens.holder_of(token):
                self.grants = self._to_change(self.grants)
                self.grants[path] = Grant(token, time)
            case ["close", str(path)]:
                self.grants = self._to_change(self.grants)
                del self.grants[path]
            case _:
                raise ValueError(f"it holds an operation that is not valid, {op!r:.100}")

    def _append(self, path: str, time: float, data: bytes) -> None:
        file = self.find(path) or File(0, time)
        if not isinstance(file, File) or file.blob is not None:
            raise ValueError(f"it appends to {path!r}, which is no log")
        *chunks, last = file.chunks or [b""]
        chunks += [last + data] if len(last) < _CHUNK else [last, data]
        self._set(path, File(file.size + len(data), time, tuple(chunks)))

    def _set(self, path: str, entry: Tree | File | None) -> None:
        *folders, name = names = path.split("/")
        if not {"", ".", ".."}.isdisjoint(names):
            raise ValueError(f"it names {path!r}, which is outside its folder")
        tree = self.tree = self._to_change(self.tree)
        for folder in folders:
            if isinstance(inner := tree.get(folder, {}), File):
                raise ValueError(f"it names {path!r}, which is inside a file")
            tree[folder] = self._to_change(inner)
            tree = tree[folder]
        self._count(entry, path, 1)
        self._count(tree.pop(name, None), path, -1)
        if entry is not None:
            tree[name] = entry

    def _count(self, entry: Tree | File | None, path: str, change: int) -> None:
        """Add the files of `entry` to the totals, or with a `change` of -1 take them out."""
        for where, file in files_in(entry, path):
            self._path_bytes += change * (_OP_BYTES + len(where))
            if file.blob is None:
                self.inline_bytes += change * file.size
                continue
            self.blobs = self._to_change(self.blobs)
            if count := self.blobs.pop(file.blob, 0) + change:
                self.blobs[file.blob] = count
            if name := shared.name_at(where):
                self.pool = self._to_change(self.pool)
                if change > 0:
                    self.pool[name] = file
                elif not count and self.pool.get(name, file).blob == file.blob:
                    self.pool.pop(name, None)
