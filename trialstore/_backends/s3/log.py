"""A numbered log of objects, each created only if it is absent, and never changed or deleted.

Every process adds the entries up to the same state. Two kinds of cache spare it the early ones.
A *snapshot* is the whole state. It is written more rarely as the state grows, so that all the
snapshots together cost each entry about the same. A *summary* is the operations of a stretch of
entries since then, in one object, so that a reader still needs few requests.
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
from trialstore._backends.s3.client import Bucket, Object
from trialstore._backends.s3.state import LogState, Op
from trialstore._errors import BucketError, CorruptStateError
from trialstore._format import documents
from trialstore._signals import Protected

VERSION = 1
LONGEST_LAG = 4.0  # seconds for which a quiet log is not looked at
_SHORTEST_LAG = 0.1
_LONGEST_TRUST = 30.0
_ONE_BY_ONE = 3  # entries, after which a listing and parallel requests are quicker
_BATCH = 256
_ENTRY = re.compile(r".*/([0-9]{12})\.json", re.DOTALL)
_SHORTEST_STRETCH = 32  # entries
_SNAPSHOT_BYTES = 512  # the most, for each entry, before compression
_BAD_CACHE = (CorruptStateError, OSError, EOFError, zlib.error, *documents.MALFORMED)
_LIFECYCLE = "If a lifecycle rule expires objects under this prefix, remove the rule."


class _Stretch(NamedTuple):
    """The operations of the entries that follow the entry with this `number` and `id`."""

    number: int
    id: str
    ops: tuple[Op, ...] = ()


class Head(NamedTuple):
    """The log as far as one entry."""

    number: int
    id: str
    etag: str
    state: LogState
    stretch: _Stretch  # what no summary or snapshot has yet, with this entry

    @classmethod
    def cached(cls, fields: dict[str, Any], before: LogState) -> Head:
        """Return the head that a snapshot's or a summary's `fields` lead to."""
        number = int(fields["number"])
        state = before.after(fields["ops"])
        return cls(number, fields["id"], fields["etag"], state, _Stretch(number, fields["id"]))

    @property
    def is_due_a_snapshot(self) -> bool:
        return self.number % _entries_per_snapshot(self.state) == 0

    @property
    def ends_a_stretch(self) -> bool:
        return self.number % _entries_per_summary(self.state) == 0

    def followed_by(self, id: str, etag: str, ops: list[Op], state: LogState) -> Head:
        """Return the head after the next entry, whose `ops` lead to `state`."""
        stretch = _Stretch(self.number, self.id) if self.ends_a_stretch else self.stretch
        return Head(self.number + 1, id, etag, state, stretch._replace(ops=(*stretch.ops, *ops)))


_EMPTY = Head(0, "", "", LogState(), _Stretch(0, ""))


def _entries_per_snapshot(state: LogState) -> int:
    """This is a power of two that depends on the state alone, so all writers agree on it."""
    return max(_SHORTEST_STRETCH, 1 << (state.size // _SNAPSHOT_BYTES).bit_length())


def _entries_per_summary(state: LogState) -> int:
    """The square root of a snapshot's entries makes a reader's requests fewest."""
    return max(_SHORTEST_STRETCH, 1 << (_entries_per_snapshot(state).bit_length() // 2))


class Log:
    """What this process has read of one log, and its way to add to it.

    Attributes:
        head: The last entry that it has read or written.
        must_look: Whether the next read has to ask the bucket, and check that it is the same log.
        unsure: How many of our entries were sent, with no word of what became of them.
        lag: The seconds after which `recent` looks again.
    """

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._snapshot = f"{prefix}snapshot.json.gz"
        self._summaries = f"{prefix}summaries/"
        self.head = _EMPTY
        self.must_look = True
        self.unsure = 0
        self.lag = 1.0
        self._looked = 0.0
        self._is_whole = False
        self._measured = Object("")  # the last entry that was measured, with the size of them all
        self.mutex = threading.RLock()

    def _key(self, number: int) -> str:
        return f"{self._prefix}entries/{number:012d}.json"

    def _label(self, number: int) -> str:
        return self._bucket.address(self._key(number))

    @property
    def due_in(self) -> float:
        """The seconds until `recent` will look again."""
        return self._looked + self.lag - time.monotonic()

    def likely(self) -> Head:
        """Return a head to try an entry on. It is old only if another has changed the log."""
        return self.newest() if self.must_look or self.due_in < -_LONGEST_TRUST else self.head

    def recent(self) -> Head:
        """Return a head that may lack what others committed in the last `lag` seconds."""
        if self._is_due():
            with Protected(), self.mutex:
                if self._is_due():  # unless another thread has just looked
                    before = self.head
                    # Look about as often as others write.
                    lag = self.lag * (1.5 if self.newest() is before else 0.5)
                    self.lag = min(max(lag, _SHORTEST_LAG), LONGEST_LAG)
        return self.head

    def _is_due(self) -> bool:
        return self.must_look or self.due_in <= 0

    def newest(self) -> Head:
        """Return a head with all that was committed before this call."""
        # Not while another thread looks: it would return before that one has the news.
        with Protected(), self.mutex:
            began = time.monotonic()
            must_look = self.must_look or self.due_in < -_LONGEST_TRUST
            try:
                if must_look or not self._read_a_few():
                    self._catch_up()
            except BaseException:
                self.must_look = True
                raise
            self._looked = began
            self.must_look = False
            return self.head

    def _read_a_few(self) -> bool:
        """Read the next entries one by one. Returns whether that reached the log's end."""
        for _ in range(_ONE_BY_ONE):
            found = self._bucket.get(self._key(self.head.number + 1))
            if found is None:
                return True
            self.head = self._after(self.head, *found)
        return False

    def check(self) -> None:
        """Read every entry, also those that the caches cover."""
        last = self.newest().number
        try:
            self._through(_EMPTY, last)
        except CorruptStateError as error:
            raise CorruptStateError(
                f"{error} The snapshot covers it, so trialstore copy can rescue the experiment."
            ) from None

    def stored_bytes(self) -> int:
        """Measure the entries and the caches. Each entry is listed only once."""
        with Protected(), self.mutex:
            caches = 0
            start = self._measured.key or self._key(0)
            for each in self._bucket.objects(self._prefix, StartAfter=start):
                if _ENTRY.fullmatch(each.key):
                    self._measured = Object(each.key, self._measured.size + each.size)
                else:
                    caches += each.size
            return self._measured.size + caches

    def _catch_up(self) -> None:
        """Read to the log's end by a listing, and from the caches if that is quicker."""
        head = self.head
        listed = self._listed_after(head) if head.number else None
        if listed is None:  # it is new to us, or was deleted or made anew
            self._measured = Object("")
        if listed is None or len(listed) > 4 * _entries_per_summary(head.state):
            head = self._from_caches()
            self._is_whole = False
            listed = self._listed_after(head)
            if listed is None:
                head = _EMPTY
                listed = self._listed_after(_EMPTY) or []
        # A listing that ran beside writers may have skipped an entry, so each number is asked for.
        self.head = self._through(head, max(listed, default=0))

    def _through(self, head: Head, last: int) -> Head:
        """Read the entries after `head`, up to the one numbered `last`."""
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
        """List the numbers of the later entries, or None if `head` is not this log's."""
        after = {"StartAfter": self._key(head.number - 1)} if head.number else {}
        found = self._bucket.objects(f"{self._prefix}entries/", **after)
        etags = {int(m[1]): each.etag for each in found if (m := _ENTRY.fullmatch(each.key))}
        etag = etags.pop(head.number, None)
        if head.number and etag != head.etag:
            # A copy of the objects may have other ETags.
            same = etag and self._bucket.get(self._key(head.number))
            if not same or (documents.parse_line(same[0]) or {}).get("id") != head.id:
                return None
        return list(etags)

    def _after(self, head: Head, data: bytes, etag: str) -> Head:
        """Return the head after the entry that follows `head`, given its bytes and ETag."""
        label = self._label(head.number + 1)
        fields = _parse(data, label)
        try:
            if (fields["number"], fields["previous"]) != (head.number + 1, head.id):
                raise ValueError("it does not follow the entry before it")
            ops = fields["ops"]
            return head.followed_by(str(fields["id"]), etag, ops, head.state.after(ops))
        except documents.MALFORMED as error:
            raise CorruptStateError(f"{label} is damaged: {error}.") from error

    def _from_caches(self) -> Head:
        """Go as far as the snapshot and the summaries lead. A bad one costs only time."""
        head = _EMPTY
        found = self._bucket.get(self._snapshot)
        if found is None:
            return head
        with suppress(*_BAD_CACHE):
            head = Head.cached(self._parse_cache(found[0], self._snapshot), LogState())
            start = self._summary_key(head.number)
            keys = [each.key for each in self._bucket.objects(self._summaries, StartAfter=start)]
            for key, summary in zip(keys, client.for_each(self._bucket.get, keys), strict=True):
                if summary is None:  # a newer snapshot has just replaced it
                    continue
                fields = self._parse_cache(summary[0], key)
                head = self._through(head, int(fields["after"]))  # its writer may have skipped one
                if fields["previous"] == head.id:
                    head = Head.cached(fields, head.state)
        return head

    def _summary_key(self, number: int) -> str:
        return f"{self._summaries}{number:012d}.json.gz"

    def _parse_cache(self, data: bytes, key: str) -> dict[str, Any]:
        return _parse(gzip.decompress(data), self._bucket.address(key))

    def append(self, base: Head, ops: list[Op], state: LogState) -> bool:
        """Make `ops`, which lead to `state`, the entry after `base`. False if another's is there.

        After an error, it may be there or may yet come.
        """
        number = base.number + 1
        id = os.urandom(8).hex()
        data = _line(number=number, id=id, previous=base.id, ops=ops)
        with Protected(), self.mutex:
            if self.head is not base:
                return False
            self._check_whole()
            began = time.monotonic()
            self.must_look = True
            try:
                there, etag = self._create(number, data)
                if there != data:
                    self.head = self._after(base, there, etag)
                    self.must_look = False
                    return False
                self.head = base.followed_by(id, etag, ops, state)
            except BaseException:
                self.unsure += 1
                raise
            self._looked = began
            self.must_look = False
            return True

    def _create(self, number: int, data: bytes) -> tuple[bytes, str]:
        """Try to create an entry, and return what is there afterwards, and its ETag.

        One that was there may be ours, from a try whose reply was lost.
        """
        if (etag := self._bucket.create(self._key(number), data)) is not None:
            return data, etag
        if (found := self._bucket.get(self._key(number))) is None:
            raise BucketError(
                errno.EIO,
                f"{self._label(number)} exists, but can't be read. Check the server and the right "
                "to read, and try again.",
            )
        return found

    def _check_whole(self) -> None:
        """Before our first entry, check the server, and that no entry has expired.

        Where entries expire, a slow writer could create one again and believe it committed.
        """
        if not self._is_whole:
            if self.head.number and self._bucket.head(self._key(1)) is None:
                raise CorruptStateError(
                    f"{self._label(1)} is missing, so its log has a gap and takes no more. "
                    f"{_LIFECYCLE} Then rescue what is left with trialstore copy."
                )
            self._bucket.check_writes(f"{self._prefix}probe")
            self._is_whole = True

    def cache_if_due(self, head: Head) -> list[str]:
        """After our own entry, write any snapshot or summary. Returns the keys that it outdates."""
        if not head.ends_a_stretch:
            return []
        fields = {"number": head.number, "id": head.id, "etag": head.etag}
        stretch = head.stretch
        with suppress(OSError):
            # Readers look for summaries only after a snapshot, so the first cache is one.
            if not head.is_due_a_snapshot and stretch.number:
                data = _line(**fields, after=stretch.number, previous=stretch.id, ops=stretch.ops)
                self._bucket.put(self._summary_key(head.number), gzip.compress(data, 1))
                return []
            data = _line(**fields, ops=head.state.ops())
            self._bucket.put(self._snapshot, gzip.compress(data, 1))
            keys = (each.key for each in self._bucket.objects(self._summaries))
            return [key for key in keys if key <= self._summary_key(head.number)]
        return []


def _line(**fields: Any) -> bytes:
    return documents.format_line({"format": VERSION, **fields})


def _parse(data: bytes, label: str) -> dict[str, Any]:
    if (fields := documents.parse_line(data)) is None:
        raise CorruptStateError(f"{label} is damaged: it does not match its checksum.")
    documents.check_version(fields, label, VERSION)
    return fields
