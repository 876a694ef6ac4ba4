"""Stream a file to an object. A large one goes in parts, several at a time, in bounded memory."""

from __future__ import annotations

import io
import os
import threading
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from typing import Any

from trialstore._backends.base import Content, write_content
from trialstore._backends.s3 import client
from trialstore._backends.s3.client import Bucket, Refusal
from trialstore._backends.s3.downloads import START
from trialstore._format.container import Snapshot

PART = 6 << 20  # S3 wants at least 5 MiB in each but the last
_MOST_PARTS = 9000  # of S3's 10,000, which leaves room for a header
_IN_FLIGHT = 8
_MARK = "trialstore-upload"


@cache
def _slots(pid: int) -> threading.Semaphore:
    """For all of a process's uploads, since shared tensors go up side by side."""
    return threading.Semaphore(_IN_FLIGHT)


def upload(bucket: Bucket, key: str, content: Content) -> tuple[int, bytes]:
    """Returns its size, and its first bytes if it is a state."""
    if isinstance(content, Snapshot):
        about = content.nbytes
    else:
        about = len(content) if isinstance(content, bytes | bytearray) else content.size
    parts = _Parts(bucket, key, max(PART, about // _MOST_PARTS + 1))
    try:
        write_content(content, parts.put)
        parts.finish()
    except BaseException:
        parts.abort()
        raise
    return parts.size, parts.start if isinstance(content, Snapshot) else b""


class _Parts:
    """Bytes may come in any order, as a state's header comes last. A part goes once it is full."""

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
        self._mark = os.urandom(8).hex()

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
            mark = {_MARK: self._mark}
            begun = self._bucket.call("create_multipart_upload", Key=self._key, Metadata=mark)
            self._upload = {"Key": self._key, "UploadId": begun["UploadId"]}
        while self._sending and self._sending[0].done():
            self._sent.append(self._sending.popleft().result())
        (slots := _slots(os.getpid())).acquire()
        try:
            self._sending.append(part := client.start(self._send_part, index + 1, buffer))
        except BaseException:
            slots.release()
            raise
        part.add_done_callback(lambda _: slots.release())

    def _send_part(self, number: int, buffer: io.BytesIO) -> dict[str, Any]:
        reply = self._bucket.call("upload_part", PartNumber=number, Body=buffer, **self._upload)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    def finish(self) -> None:
        if not self._upload:
            self._bucket.put(self._key, self._filling[0][0] if self._filling else b"")
            return
        for index in list(self._filling):
            self._send(index, self._filling.pop(index)[0])
        parts = [*self._sent, *(part.result() for part in self._sending)]
        parts.sort(key=lambda part: part["PartNumber"])
        try:
            self._bucket.call(
                "complete_multipart_upload", MultipartUpload={"Parts": parts}, **self._upload
            )
        except Refusal:  # the upload is no more, which is so too if a lost reply said it was done
            found = self._bucket.call("head_object", Key=self._key)
            if found["Metadata"].get(_MARK) != self._mark:
                raise

    def abort(self) -> None:
        wait([part for part in self._sending if not part.cancel()])
        if self._upload:
            with suppress(OSError):
                self._bucket.call("abort_multipart_upload", **self._upload)
