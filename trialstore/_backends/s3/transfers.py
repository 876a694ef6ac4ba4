"""Move large objects in parts, several at a time, in bounded memory."""

from __future__ import annotations

import io
import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

from trialstore._backends.base import Content, write_content
from trialstore._backends.s3 import client
from trialstore._backends.s3.client import Bucket, Object, Refusal
from trialstore._errors import CorruptStateError
from trialstore._format.container import Snapshot

PutWhole = Callable[[str, io.BytesIO], object]

PART = 6 << 20  # S3 wants at least 5 MiB in each but the last
_MOST_PARTS = 9000  # of S3's 10,000, which leaves room for a header
_IN_FLIGHT = 8
_UPLOAD_ID = "trialstore-upload"  # in an object's metadata

START = 128 << 10  # a download's first request: most headers, and all of a small file
_CHUNK = 4 << 20
_AHEAD = 4
_MOST_CHUNKS = 20


# Uploads


@cache
def _slots(pid: int) -> threading.Semaphore:
    """Limit the parts in flight for all of a process's uploads, since several go at once."""
    return threading.Semaphore(_IN_FLIGHT)


def upload(
    bucket: Bucket,
    key: str,
    content: Content,
    put_whole: PutWhole | None = None,
    completing: AbstractContextManager[None] | None = None,
) -> tuple[int, bytes]:
    """Write an object. Returns its size, and its first bytes if it is a state.

    `put_whole` writes one that needs no parts, in place of ``bucket.put``. `completing` wraps the
    last request of one that does.
    """
    if isinstance(content, Snapshot):
        about = content.nbytes
    else:
        about = len(content) if isinstance(content, bytes | bytearray) else content.size
    parts = _Upload(bucket, key, max(PART, about // _MOST_PARTS + 1))
    try:
        write_content(content, parts.put)
        parts.finish(put_whole or bucket.put, completing or nullcontext())
    except BaseException:
        parts.abort()
        raise
    return parts.size, parts.start if isinstance(content, Snapshot) else b""


class _Upload:
    """One object on its way up. Each part is sent once it is full.

    Bytes may come in any order, as a state's header comes last.
    """

    def __init__(self, bucket: Bucket, key: str, part_size: int) -> None:
        self._bucket = bucket
        self._key = key
        self._part_size = part_size
        self.size = 0
        self.start = b""
        self._filling: dict[int, tuple[io.BytesIO, int]] = {}
        self._sending: deque[Future[Any]] = deque()
        self._sent: list[Any] = []
        self._upload: dict[str, str] = {}
        self._id = os.urandom(8).hex()

    def put(self, block: memoryview, offset: int) -> None:
        self.size = max(self.size, offset + len(block))
        if not offset:
            self.start = bytes(block[:START])
        while block:
            index, within = divmod(offset, self._part_size)
            piece = block[: self._part_size - within]
            buffer, filled = self._filling.pop(index, (io.BytesIO(), 0))
            buffer.seek(within)
            buffer.write(piece)
            if filled + len(piece) == self._part_size:
                self._send(index, buffer)
            else:
                self._filling[index] = buffer, filled + len(piece)
            block = block[len(piece) :]
            offset = offset + len(piece)

    def _send(self, index: int, buffer: io.BytesIO) -> None:
        if not self._upload:
            ours = {_UPLOAD_ID: self._id}
            begun = self._bucket.call("create_multipart_upload", Key=self._key, Metadata=ours)
            self._upload = {"Key": self._key, "UploadId": begun["UploadId"]}
        while self._sending and self._sending[0].done():
            self._sent.append(self._sending.popleft().result())
        slots = _slots(os.getpid())
        slots.acquire()
        try:
            part = client.start(self._send_part, index + 1, buffer)
            self._sending.append(part)
        except BaseException:
            slots.release()
            raise
        part.add_done_callback(lambda _: slots.release())

    def _send_part(self, number: int, buffer: io.BytesIO) -> dict[str, Any]:
        reply = self._bucket.call("upload_part", PartNumber=number, Body=buffer, **self._upload)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    def finish(self, put_whole: PutWhole, completing: AbstractContextManager[None]) -> None:
        if not self._upload:
            put_whole(self._key, self._filling[0][0] if self._filling else io.BytesIO())
            return
        for index in list(self._filling):
            self._send(index, self._filling.pop(index)[0])
        parts = [*self._sent, *(part.result() for part in self._sending)]
        parts.sort(key=lambda part: part["PartNumber"])
        try:
            with completing:
                self._bucket.call(
                    "complete_multipart_upload", MultipartUpload={"Parts": parts}, **self._upload
                )
        except Refusal:  # the upload is no more, which is so too if a lost reply said it was done
            found = self._bucket.call("head_object", Key=self._key)
            if found["Metadata"].get(_UPLOAD_ID) != self._id:
                raise

    def abort(self) -> None:
        wait([part for part in self._sending if not part.cancel()])
        if self._upload:
            with suppress(OSError):
                self._bucket.call("abort_multipart_upload", **self._upload)


# Downloads


class _Absent(Exception):
    """The object is not there. The reader's thread finds out why, which may take requests."""


class ObjectSource:
    """An object that is read by ranges, which are fetched ahead of each reader.

    `start` is its first bytes, if known. `gone` gives the error for an object that is absent.
    """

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
        """Return a chunk, of which the reader takes `wanted` bytes, and ask for the next few."""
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
