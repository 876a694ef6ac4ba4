"""A numbered log of objects, each created only if it is absent, and never changed or deleted.

Every process adds the entries up to the same state. A snapshot only spares it the early ones.
"""

from __future__ import annotations

import errno
import gzip
import os
import re
import threading
import time
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from trialstore._backends.s3 import client
from trialstore._backends.s3.client import Bucket
from trialstore._backends.s3.state import Op, State
from trialstore._errors import BucketError, CorruptStateError
from trialstore._format import documents
from trialstore._signals import protected_once

VERSION = 1
LONGEST_LAG = 4.0  # seconds for which a quiet log is not looked at
_SHORTEST_LAG = 0.1
_LONGEST_TRUST = 30.0
_ONE_BY_ONE = 3  # entries, after which a listing and parallel requests are quicker
_BATCH = 256
_ENTRY = re.compile(r".*/([0-9]{12})\.json", re.DOTALL)
_LIFECYCLE = "If a lifecycle rule expires objects under this prefix, remove the rule."


class Head(NamedTuple):
    """The log as far as one entry."""

    number: int
    id: str
    etag: str
    state: State


_EMPTY = Head(0, "", "", State())


class Log:
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._snapshot = f"{prefix}snapshot.json.gz"
        self.head = _EMPTY
        self.is_doubted = True  # then the next read looks, and checks that it is the same log
        self.unsure = 0  # how many of our entries were sent, with no word of what became of them
        self.lag = 1.0
        self._looked = 0.0
        self._is_whole = False
        self._snapshot_every = 32
        self.mutex = threading.RLock()

    def _key(self, number: int) -> str:
        return f"{self._prefix}entries/{number:012d}.json"

    def _label(self, number: int) -> str:
        return self._bucket.address(self._key(number))

    @property
    def due_in(self) -> float:
        return self._looked + self.lag - time.monotonic()

    def likely(self) -> Head:
        """To try an entry on. It is old only if another has written, or deleted the whole log."""
        return self.newest() if self.is_doubted or self.due_in < -_LONGEST_TRUST else self.head

    def recent(self) -> Head:
        """It may lack what others committed in the last `lag` seconds."""
        if self._is_due():
            with protected_once(), self.mutex:
                if self._is_due():  # unless another thread has just looked
                    before = self.head
                    # Look about as often as others write.
                    lag = self.lag * (1.5 if self.newest() is before else 0.5)
                    self.lag = min(max(lag, _SHORTEST_LAG), LONGEST_LAG)
        return self.head

    def _is_due(self) -> bool:
        return self.is_doubted or self.due_in <= 0

    def newest(self) -> Head:
        """With all that was committed before this call."""
        # Not while another thread looks: it would return before that one has the news.
        with protected_once(), self.mutex:
            began = time.monotonic()
            is_doubted = self.is_doubted or self.due_in < -_LONGEST_TRUST
            try:
                for _ in range(0 if is_doubted else _ONE_BY_ONE):
                    if (found := self._bucket.get(self._key(self.head.number + 1))) is None:
                        break
                    self.head = self._after(self.head, *found)
                else:
                    self._catch_up()
            except BaseException:
                self.is_doubted = True
                raise
            self._looked = began
            self.is_doubted = False
            return self.head

    def check(self) -> None:
        """Read every entry, also those that the snapshot covers."""
        last = self.newest().number
        try:
            self._through(_EMPTY, last)
        except CorruptStateError as error:
            raise CorruptStateError(
                f"{error} The snapshot covers it, so trialstore copy can rescue the experiment."
            ) from None

    def _catch_up(self) -> None:
        listed = self._listed_after(self.head) if self.head.number else None
        # Unless it was deleted or made anew, or a snapshot is quicker.
        if listed is not None and len(listed) <= 4 * self._snapshot_every:
            head = self.head
        else:
            head = self._from_snapshot()
            self._is_whole = False
            if (listed := self._listed_after(head)) is None:
                head = _EMPTY
                listed = self._listed_after(_EMPTY) or []
        # A listing that ran beside writers may have skipped an entry, so each number is asked for.
        self.head = self._through(head, max(listed, default=0))

    def _through(self, head: Head, last: int) -> Head:
        numbers = range(head.number + 1, last + 1)
        for first in range(0, len(numbers), _BATCH):
            keys = list(map(self._key, numbers[first : first + _BATCH]))
            for found in client.for_each(self._bucket.get, keys):
                if found is None:
                    raise CorruptStateError(
                        f"{self._label(head.number + 1)} is missing, so its log has a gap. "
                        + _LIFECYCLE
                    )
                head = self._after(head, *found)
        return head

    def _listed_after(self, head: Head) -> list[int] | None:
        """The numbers of the later entries, or None if `head` is not this log's."""
        after = {"StartAfter": self._key(head.number - 1)} if head.number else {}
        found = self._bucket.objects(f"{self._prefix}entries/", **after)
        etags = {int(m[1]): each.etag for each in found if (m := _ENTRY.fullmatch(each.key))}
        if head.number and (etag := etags.pop(head.number, None)) != head.etag:
            # A copy of the objects may have other ETags.
            same = etag and self._bucket.get(self._key(head.number))
            if not same or (documents.parse_line(same[0]) or {}).get("id") != head.id:
                return None
        return list(etags)

    def _after(self, head: Head, data: bytes, etag: str) -> Head:
        fields = _parse(data, label := self._label(head.number + 1))
        try:
            if (fields["number"], fields["previous"]) != (head.number + 1, head.id):
                raise ValueError("it does not follow the entry before it")
            return Head(head.number + 1, str(fields["id"]), etag, head.state.after(fields["ops"]))
        except documents.MALFORMED as error:
            raise CorruptStateError(f"{label} is damaged: {error}.") from error

    def _from_snapshot(self) -> Head:
        """One that is damaged costs only time."""
        if (found := self._bucket.get(self._snapshot)) is not None:
            with suppress(CorruptStateError, OSError, EOFError, zlib.error, *documents.MALFORMED):
                data = gzip.decompress(found[0])
                fields = _parse(data, self._bucket.address(self._snapshot))
                self._snapshot_every = _snapshot_every(len(data))
                state = State().after(fields["ops"])
                return Head(int(fields["number"]), fields["id"], fields["etag"], state)
        return _EMPTY

    def append(self, base: Head, ops: list[Op], state: State) -> bool:
        """Make `ops`, which lead to `state`, the entry after `base`. False if another's is there.

        After an error, it may be there or may yet come.
        """
        number = base.number + 1
        id = os.urandom(8).hex()
        data = _line(number=number, id=id, previous=base.id, ops=ops)
        with protected_once(), self.mutex:
            if self.head is not base:
                return False
            self._check_whole()
            began = time.monotonic()
            self.is_doubted = True
            try:
                there, etag = self._create(number, data)
                if there != data:
                    self.head = self._after(base, there, etag)
                    self.is_doubted = False
                    return False
                self.head = Head(number, id, etag, state)
            except BaseException:
                self.unsure += 1
                raise
            self._looked = began
            self.is_doubted = False
            return True

    def _create(self, number: int, data: bytes) -> tuple[bytes, str]:
        """What is there afterwards, and its ETag. One that was there may be ours, from a try whose
        reply was lost.
        """
        if (etag := self._bucket.create(self._key(number), data)) is not None:
            return data, etag
        if (found := self._bucket.get(self._key(number))) is None:
            raise BucketError(errno.EIO, f"{self._label(number)} exists, but can't be read.")
        return found

    def _check_whole(self) -> None:
        """Where entries expire, a slow writer could create one again and believe it committed."""
        if not self._is_whole:
            if self.head.number and self._bucket.head(self._key(1)) is None:
                raise CorruptStateError(
                    f"{self._label(1)} is missing, so its log has a gap and takes no more. "
                    f"{_LIFECYCLE} Then rescue what is left with trialstore copy."
                )
            self._bucket.check_writes(f"{self._prefix}probe")
            self._is_whole = True

    def snapshot_if_due(self, head: Head) -> None:
        if head.number % self._snapshot_every == 0:
            data = _line(number=head.number, id=head.id, etag=head.etag, ops=head.state.ops())
            self._snapshot_every = _snapshot_every(len(data))
            with suppress(OSError):
                self._bucket.put(self._snapshot, gzip.compress(data, 1))


def _snapshot_every(size: int) -> int:
    """Rarer for a large state, so that snapshots cost an entry at most 256 KiB of work."""
    return 32 if size < 1 << 20 else max(128, 1 << (size >> 18).bit_length())


def _line(**fields: Any) -> bytes:
    return documents.format_line({"format": VERSION, **fields})


def _parse(data: bytes, label: str) -> dict[str, Any]:
    if (fields := documents.parse_line(data)) is None:
        raise CorruptStateError(f"{label} is damaged: it does not match its checksum.")
    documents.check_version(fields, label, VERSION)
    return fields
