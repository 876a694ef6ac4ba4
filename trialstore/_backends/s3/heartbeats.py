"""Show that this process lives while it holds a lease or lock, and tell whether another does.

A heartbeat is an empty object outside the log, aged by the server's clock. A wrong verdict costs a
takeover and never data, since only an entry ends a lease.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import suppress

from trialstore._backends import tokens
from trialstore._backends.s3.client import Bucket
from trialstore._backends.s3.log import LONGEST_LAG, Log
from trialstore._backends.s3.state import Grant, LogState
from trialstore._errors import TrialStoreError
from trialstore._signals import Protected

_BEATS_PER_LEASE = 4
_ROUNDING = 1.0  # the server's times are in whole seconds


def process_of(token: str) -> str:
    """Return the part of a token that all its process's tokens share."""
    return token.rsplit("_", 2)[0]


class Heartbeats:
    """This process's heartbeat in one log, and what it has seen of the others'.

    One thread beats. Another follows the log, and calls `tidy` to close the leases in `unclosed`.
    """

    def __init__(self, bucket: Bucket, prefix: str, log: Log, tidy: Callable[[], object]) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}alive/"
        self._log = log
        self._tidy = tidy
        self.own: dict[str, float] = {}  # each token's lease, in seconds
        self.unclosed: dict[str, str] = {}  # each token's path
        self._changed = threading.Condition()
        self._threads: set[str] = set()
        self._pace = threading.TIMEOUT_MAX
        self._last_beat: str | None = None
        self._beats: dict[str, float] = {}
        self._listed = -math.inf  # by the server's clock
        self._dead: set[str] = set()

    def start(self, token: str, seconds: float) -> None:
        """Keep a lease of `seconds` alive, for as long as its token is in `own`."""
        with self._changed:
            if seconds / _BEATS_PER_LEASE < self._pace:
                self._pace = seconds / _BEATS_PER_LEASE
                self._changed.notify_all()
            self.own[token] = seconds
            for job in (self._beat, self._follow):
                if job.__name__ not in self._threads:
                    thread = threading.Thread(target=self._keep, args=(job,), daemon=True)
                    thread.name = "trialstore-lease"
                    # An exiting interpreter starts no threads. Its last saves are still fenced.
                    with suppress(RuntimeError):
                        thread.start()
                        self._threads.add(job.__name__)

    def _keep(self, job: Callable[[], float]) -> None:
        """Repeat `job` while we hold anything. It returns its next pause, or 0 for a beat's."""
        pause = 0.0
        while True:
            with self._changed:
                if not self.own and not self.unclosed:
                    self._threads.remove(job.__name__)
                    return
                self._changed.wait(min(pause or math.inf, self._pace))
            pause = 0.0
            with suppress(OSError, TrialStoreError):  # the holder learns at its next write
                pause = job()

    def _beat(self) -> float:
        for token in list(self.own)[:1]:
            self._last_beat = key = self._prefix + process_of(token)
            self._bucket.put(key, b"")
            if not self.own:  # the last lease was closed meanwhile
                self._bucket.delete(key)
        return 0

    def _follow(self) -> float:
        """Read a busy log, so that a step's end need not wait for all that others wrote."""
        self._tidy()
        if self.own and self._log.lag < LONGEST_LAG:
            self._log.recent()
        return max(self._log.due_in, 0.01) if self._log.lag < LONGEST_LAG else LONGEST_LAG

    def is_alive(self, grant: Grant) -> bool:
        """Whether a grant's holder lives. After a False, the log has been read to its end."""
        holder = tokens.holder_of(grant.token)
        assert holder is not None, "the log has checked it"
        if holder.is_this_process:
            return grant.token not in self.unclosed
        if holder.is_running is False:
            if grant.token not in self._dead:
                self._log.newest()
                self._dead.add(grant.token)
            return False

        def deadline() -> float:
            beat = self._beats.get(process_of(grant.token), 0)
            return max(grant.since, beat) + holder.lease + _ROUNDING

        if (now := self._bucket.now()) <= deadline():
            return True
        with Protected(), self._log.mutex:  # another thread may be about to have the answer
            if now <= deadline():
                return True
            if self._listed <= deadline() or now - self._listed > self._log.lag:
                found = self._bucket.objects(self._prefix)
                self._beats = {o.key.removeprefix(self._prefix): o.modified for o in found}
                self._listed = min(now, self._bucket.now())
                if self._listed > deadline():
                    self._log.newest()
            return self._listed <= deadline()

    def left_by(self, before: LogState, after: LogState) -> list[str]:
        """List the heartbeats of the other processes that no longer hold anything."""
        tokens_before = (token for token, _ in before.grants.values() if token not in self.unclosed)
        left = set(map(process_of, tokens_before))
        left -= {process_of(token) for token, _ in after.grants.values()}
        return [self._prefix + process for process in left]

    def left_by_us(self) -> list[str]:
        """List our own heartbeat, once, if we no longer hold anything."""
        if self.own or self._last_beat is None:
            return []
        key = self._last_beat
        self._last_beat = None
        return [key]
