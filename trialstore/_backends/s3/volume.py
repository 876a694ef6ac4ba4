"""Transactions, locks and leases on one log. A process has one volume for each log that it uses.

A transaction gathers its changes into one entry, and runs again if another's entry came first. So
each check that it makes, of a fence too, holds in the very state that its entry follows.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from trialstore._backends import tokens
from trialstore._backends.base import Fence, Lease
from trialstore._backends.s3 import client
from trialstore._backends.s3.client import Bucket
from trialstore._backends.s3.heartbeats import Heartbeats
from trialstore._backends.s3.log import Head, Log
from trialstore._backends.s3.state import File, LogState, Op, text_of
from trialstore._checks import OURS
from trialstore._errors import LockTimeoutError, OwnershipLostError, TrialStoreError
from trialstore._signals import Protected

T = TypeVar("T")

FOLDER = f"{OURS}-log"
TIMEOUT = 60.0
_LONGEST_PAUSE = 0.5
_LONGEST_WAIT = 20.0


class Busy(BaseException):
    """Another holds a lock that the transaction needs. Like a conflict, it is not the body's."""

    def __init__(self, path: str) -> None:
        self.path = path


class _CannotRepeat(BaseException):
    """The body does what can't be gathered into an entry, so it needs a real lock."""


@dataclass
class _Transaction:
    """The operations that a thread has gathered on `base`, and the `state` that they lead to."""

    base: LogState
    state: LogState
    ops: list[Op] = field(default_factory=list)


class _WaitingLine(NamedTuple):
    """An append that waits for this process's next entry, while its `leases` stay open."""

    op: Op
    leases: set[str]
    since: float

    def fits(self, state: LogState) -> bool:
        """Whether it can still be made in `state`."""
        file = state.find(self.op[1])
        is_log = isinstance(file, File) and file.blob is None
        return is_log and self.leases <= {grant.token for grant in state.grants.values()}


class _ThreadsOwn(threading.local):
    """One thread's transaction, and the locks that it holds."""

    def __init__(self) -> None:
        self.transaction: _Transaction | None = None
        self.locks: dict[str, LogLease] = {}


class LogLease(Lease):
    """A lease or a lock: what an entry granted at `path`."""

    def __init__(self, volume: Volume, path: str, token: str) -> None:
        self._volume = volume
        self.path = path
        self.token = token
        self._pid = os.getpid()

    @property
    def volume(self) -> Volume:
        """This process's volume for the lease's log. A forked child has its own."""
        own = self._volume
        return own if self._pid == os.getpid() else volume_at(own.bucket, own.folder)

    def check(self, what: str) -> None:
        if not self.volume.is_open(self.path, self.token):
            raise OwnershipLostError(
                f"Cannot change {what}: this process was silent for longer than its lease, and "
                "another took over."
            )

    def close(self) -> None:
        if self._pid == os.getpid():
            self.volume.close(self)


_volumes: dict[tuple[int, str, str], Volume] = {}
os.register_at_fork(after_in_child=_volumes.clear)


def volume_at(bucket: Bucket, folder: str) -> Volume:
    """Return this process's volume for `folder`, which is a key's prefix with its last slash."""
    key = bucket.settings, bucket.name, folder
    return _volumes.get(key) or _volumes.setdefault(key, Volume(bucket, folder))


def forget_headers() -> None:
    """Drop the remembered headers, so that a check of a bucket reads all of it from there."""
    for volume in list(_volumes.values()):
        volume.starts.clear()


class Volume:
    """The files, locks and leases of one log, as this process reads and changes them."""

    def __init__(self, bucket: Bucket, folder: str) -> None:
        self.bucket = bucket
        self.folder = folder
        prefix = f"{folder}{FOLDER}/"
        self.blobs = f"{prefix}blobs/"
        self.log = Log(bucket, prefix)
        self.heartbeats = Heartbeats(bucket, prefix, self.log, self._tidy)
        self.starts: dict[str, bytes] = {}  # the headers of the blobs that were last used
        self.sound: set[str] = set()  # the shared blobs that this process has written or checked
        self._ended: set[str] = set()
        self._waiting: list[_WaitingLine] = []
        self._deleting: set[Future[None]] = set()
        self._thread = _ThreadsOwn()

    def state(self) -> LogState:
        return (self._thread.transaction or self.log.recent()).state

    def now(self) -> float:
        return round(self.bucket.now(), 3)

    # Transactions

    def add(self, *ops: Op) -> None:
        """Add operations to this thread's transaction."""
        transaction = self._thread.transaction
        assert transaction is not None
        transaction.state = transaction.state.after(ops)
        transaction.ops += ops

    def had_blob(self, blob: str) -> bool:
        """Whether a blob has a name in this thread's transaction, or had one as that began."""
        transaction = self._thread.transaction
        assert transaction is not None
        return blob in transaction.base.blobs or blob in transaction.state.blobs

    def transact(self, body: Callable[[], T], waits: bool = True) -> T:
        """Run `body` until its operations land as one entry.

        If it needs a lock that another holds, wait for that, or without `waits` raise `Busy`.
        """
        if self._thread.transaction is not None:
            return body()
        # The first try goes by what is known: if its entry is taken, that was all there was.
        base = self.log.likely()
        is_newest = False
        conflicts = 0
        while True:
            try:
                outcome, transaction = self._gather(base, body)
            except Busy as busy:
                if not waits:
                    raise
                base = self._wait_for(busy.path)
                is_newest = True
                continue
            if not transaction.ops:
                if is_newest or self.log.newest() is base:
                    return outcome()
                is_newest = True
            elif self._commit(base, transaction.ops, transaction.state):
                return outcome()
            else:
                conflicts += 1
                if conflicts > 1:
                    time.sleep(client.jitter(0, min(0.005 * (conflicts - 2), _LONGEST_PAUSE)))
                    self.log.newest()
            base = self.log.head

    def _gather(self, base: Head, body: Callable[[], T]) -> tuple[Callable[[], T], _Transaction]:
        """Run `body` on `base`. Returns a function that gives its result, and its transaction.

        As on a disk, what a body committed before it raised stays.
        """
        with Protected():  # or a handler's own commit would be taken for a part of this
            self._thread.transaction = transaction = _Transaction(base.state, base.state)
            try:
                result = body()
            except Exception as error:
                return partial(_raise, error), transaction
            finally:
                self._thread.transaction = None
        return lambda: result, transaction

    def _commit(self, base: Head, ops: list[Op], after: LogState) -> bool:
        """Try to write `ops` after `base`, with any waiting lines. False after a conflict."""
        before = base.state
        with Protected():
            with self.log.mutex:
                waiting = self._waiting[:]
                if first := [line.op for line in waiting if line.fits(before)]:
                    ops, after = first + ops, before.after(first + ops)
                if ops and not self.log.append(base, ops, after):
                    return False
                del self._waiting[: len(waiting)]
                head = self.log.head
            gone = self.log.cache_if_due(head) if ops else []
            if after.grants is not before.grants:
                gone += self.heartbeats.left_by(before, after)
            if after.blobs is not before.blobs:
                gone += [self.blobs + blob for blob in before.blobs.keys() - after.blobs.keys()]
            self.discard(gone)
        return True

    def discard(self, keys: list[str]) -> None:
        """Delete objects on other threads. What stays is litter.

        A holder of a lease waits for this only as it closes the lease.
        """

        def delete(key: str) -> None:
            with suppress(OSError):
                self.bucket.delete(key)

        for key in keys:
            deletion = client.start(delete, key)
            self._deleting.add(deletion)
            deletion.add_done_callback(self._deleting.discard)
        if not self.heartbeats.own:
            wait(list(self._deleting))

    def append_later(self, path: str, data: bytes) -> bool:
        """Keep an append for the next entry, so that a reported value costs none of its own."""
        op = ["append", path, self.now(), text_of(data)]
        leases = set(self.heartbeats.own)
        is_taken = bool(leases) and self._thread.transaction is None
        if is_taken:
            self._waiting.append(_WaitingLine(op, leases, time.monotonic()))
        return is_taken

    def _tidy(self) -> None:
        """Close the leases that could not be closed, and write lines that have waited long."""
        if self.heartbeats.unclosed:
            self._close_unclosed()
        if any(time.monotonic() - line.since > _LONGEST_WAIT for line in self._waiting[:1]):
            base = self.log.likely()
            self._commit(base, [], base.state)

    def refuse_a_transaction(self) -> None:
        """Call this before what has to be in the log at once, or is too dear to do twice."""
        if self._thread.transaction is not None:
            raise _CannotRepeat

    # Locks

    def under(self, path: str, seconds: float, body: Callable[[Fence], T]) -> T:
        """Run a transaction whose entry can't land while another holds the lock at `path`."""
        try:
            return self.transact(lambda: body(self.require(path)))
        except _CannotRepeat:
            self.refuse_a_transaction()
        with self.lock(path, seconds) as fence:
            return body(fence)

    def require(self, path: str) -> Fence:
        """In a transaction: see that no other holds the lock, and take it from a dead one."""
        if (own := self._thread.locks.get(path)) is not None:
            own.check(self.bucket.address(self.folder + path))
            return own
        if (grant := self.state().grants.get(path)) is not None:
            if self.heartbeats.is_alive(grant):
                raise Busy(path)
            self.add(["close", path])
        return Fence()

    def held_locks(self) -> list[LogLease]:
        return list(self._thread.locks.values())

    def _wait_for(self, path: str) -> Head:
        """Wait until the lock at `path` is free, or its holder dead."""
        pause = 0.01
        waiting_for = None
        since = 0.0
        while grant := self.log.newest().state.grants.get(path):
            if not self.heartbeats.is_alive(grant):
                break
            if grant != waiting_for:
                waiting_for = grant
                since = time.monotonic()
            patience = max(TIMEOUT, self.bucket.patience)
            if time.monotonic() - since > patience:
                raise LockTimeoutError(
                    f"Waited {patience:g} s for the lock {self.bucket.address(self.folder + path)}"
                    f", held by {tokens.holder_of(grant.token)}. If that process is stuck, end it."
                )
            time.sleep(client.jitter(0.5, 1) * pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return self.log.head

    @contextmanager
    def lock(self, path: str, seconds: float) -> Iterator[Fence]:
        locks = self._thread.locks
        if path in locks:
            yield locks[path]
            return
        lock = LogLease(self, path, tokens.new_token(seconds))
        try:
            self._open(lock, seconds, partial(self.require, path))
            locks[path] = lock
            yield lock
        finally:
            locks.pop(path, None)
            lock.close()

    @contextmanager
    def turn(self, path: str, seconds: float) -> Iterator[None]:
        """Take a lock that only saves work, and do without it if its holder is slow."""
        with ExitStack() as stack:
            with suppress(LockTimeoutError):
                stack.enter_context(self.lock(path, seconds))
            self._thread.locks.pop(path, None)  # it fences nothing
            yield

    # Leases

    def lease(self, folder: str, seconds: float) -> LogLease:
        token = tokens.new_token(seconds)
        lease = LogLease(self, f"{folder}/{token}".lstrip("/"), token)
        try:
            self._open(lease, seconds, partial(self.add, ["folder", lease.path]))
        except BaseException:
            lease.close()
            raise
        return lease

    def _open(self, lease: LogLease, seconds: float, first: Callable[[], object]) -> None:
        def body() -> None:
            first()
            self.add(["open", lease.path, self.now(), lease.token])
            self.heartbeats.start(lease.token, seconds)

        self.refuse_a_transaction()
        self.transact(body)

    def is_open(self, path: str, token: str) -> bool:
        """Whether no entry has ended a lease or lock. We may not yet have read its grant."""

        def is_in(state: LogState) -> bool:
            return path in state.grants and state.grants[path].token == token

        if is_in(self.state()):
            return True
        if token in self._ended or self._thread.transaction is not None:
            return False
        if not is_in(self.log.newest().state):
            self._ended.add(token)
        return token not in self._ended

    def is_held(self, path: str, token: str) -> bool:
        grant = self.state().grants.get(path) if self.is_open(path, token) else None
        return grant is not None and self.heartbeats.is_alive(grant)

    def end(self, path: str, token: str) -> None:
        """In a transaction: end a lease or lock. A lease's notes go with it."""
        if (grant := self.state().grants.get(path)) is not None and grant.token == token:
            self.add(["close", path])
        if path.endswith(token) and self.state().find(path) is not None:
            self.add(["delete", path])

    def close(self, lease: LogLease) -> None:
        """Close our own lease. In an outage it counts as closed here, and runs out elsewhere."""
        if lease.token in self.heartbeats.own:
            self.heartbeats.unclosed[lease.token] = lease.path
            self.heartbeats.own.pop(lease.token, None)
            # A finalizer may call this anywhere. Then `_tidy` sees to it.
            if self._thread.transaction is None and not client.is_started():
                with suppress(OSError, TrialStoreError):
                    self._close_unclosed()
                wait(list(self._deleting))

    def _close_unclosed(self) -> None:
        unclosed = dict(self.heartbeats.unclosed)

        def end_all() -> None:
            for token, path in unclosed.items():
                self.end(path, token)

        self.transact(end_all)
        self._ended.update(unclosed)
        for token in unclosed:
            self.heartbeats.unclosed.pop(token, None)
        self.discard(self.heartbeats.left_by_us())


def _raise(error: Exception) -> T:  # type: ignore[type-var]
    raise error
