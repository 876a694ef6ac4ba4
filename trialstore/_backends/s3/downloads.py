"""Read an object by ranges, fetching ahead of each reader in bounded memory."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

from trialstore._backends.s3 import client
from trialstore._backends.s3.client import Bucket, Object
from trialstore._errors import CorruptStateError

START = 128 << 10  # the first request: most headers, and all of a small file
_CHUNK = 4 << 20
_AHEAD = 4
_MOST_CHUNKS = 20


class _Absent(Exception):
    """For the reader's thread to explain, which may take requests of its own."""


class ObjectSource:
    """`start` is its first bytes, if known. `gone` gives the error for an object that is absent."""

    def __init__(
        self,
        bucket: Bucket,
        found: Object,
        label: str,
        gone: Callable[[], Exception],
        start: bytes = b"",
    ) -> None:
        self.label = label
        self.size = found.size
        self.start = start
        self._bucket = bucket
        self._found = found
        self._gone = gone
        self._mutex = threading.Lock()
        self._chunks: dict[int, Future[bytes]] = {}  # the last used comes last
        self._read = Counter[int]()  # of each chunk that was ever asked for

    def _fetch(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        etag = self._found.etag
        same = {"IfMatch": etag} if etag else {}
        got = self._bucket.get(self._found.key, Range=f"bytes={offset}-{offset + size - 1}", **same)
        if got is None:
            raise _Absent
        if len(got[0]) != size:
            raise CorruptStateError(f"{self.label} is damaged: its object is truncated.")
        return got[0]

    def read_into(self, target: memoryview, offset: int) -> int:
        try:
            return self._read_into(target, offset) if offset < self.size else 0
        except _Absent:
            raise self._gone() from None

    def _read_into(self, target: memoryview, offset: int) -> int:
        if not self.start:
            self.start = self._fetch(0, START)
        if offset < len(self.start):
            data = self.start
            within = offset
        else:
            index, within = divmod(offset - len(self.start), _CHUNK)
            data = self._chunk(index, min(len(target), _CHUNK - within)).result()
        part = memoryview(data)[within : within + len(target)]
        target[: len(part)] = part
        return len(part)

    def _chunk(self, index: int, wanted: int) -> Future[bytes]:
        with self._mutex:
            chunk = self._chunks.pop(index, None) or self._request(index)
            self._read[index] += wanted
            if self._read[index] != _CHUNK:  # or else its reader is done with it
                self._chunks[index] = chunk
            is_past_the_header = index > 0 or self._read[0] > _CHUNK // 4
            for later in range(index + 1, index + 1 + _AHEAD * is_past_the_header):
                if later not in self._read and len(self.start) + later * _CHUNK < self.size:
                    self._chunks[later] = self._request(later)
                    self._read[later] = 0
            while len(self._chunks) > _MOST_CHUNKS:
                del self._chunks[next(iter(self._chunks))]
        return chunk

    def _request(self, index: int) -> Future[bytes]:
        return client.start(self._fetch, len(self.start) + index * _CHUNK, _CHUNK)

    def close(self) -> None:
        while self._chunks:
            self._chunks.popitem()[1].cancel()
