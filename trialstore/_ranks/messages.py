"""Keep the ranks of a torch.distributed job in step. Alone, every call is trivial.

Messages go through the process group's key-value store, not through collectives. So they never pair
with the model's, any thread may send one, and a rank that fails can leave its error for the others
without waiting for them. Every wait ends: at such an error, at a death, or at the group's timeout.
"""

from __future__ import annotations

import itertools
import math
import pickle
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import xxhash

from trialstore._backends import tokens
from trialstore._errors import Interrupted, MisuseError, RankError, RemoteError
from trialstore._ranks.key_store import KeyStore

T = TypeVar("T")

# How long a rank that has failed stays for the others. They may be waiting for it in one of the
# model's collectives, which only its exit ends.
_GRACE = 5.0
_LISTEN_EVERY = 1.0  # well within that
_SHORTEST_NAP = 0.0001
_LONGEST_NAP = 0.02
_LOOK_AROUND_EVERY = 0.01
_LONGEST_VALUE = 4 << 20  # a TCPStore takes 8 MiB
_LOST_CONTACT = re.compile("gloo/transport|NCCL (error|communicator)")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def world_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _timeout() -> float:
    world: Any = dist.group.WORLD
    for device in (torch.device("cpu"), *world._device_types):
        with suppress(RuntimeError, AttributeError):
            return float(world._get_backend(device).options._timeout.total_seconds())
    return dist.constants.default_pg_timeout.total_seconds()


def is_lost_contact(error: BaseException) -> bool:
    """Whether it only says that another rank died or fell silent."""
    if not isinstance(error, RuntimeError) or not dist.is_available():
        return False
    return isinstance(error, RankError | dist.DistError) or bool(_LOST_CONTACT.search(str(error)))


class _TorchJob:
    """What lasts as long as the default process group."""

    def __init__(self) -> None:
        self.world = dist.group.WORLD
        self.runs = itertools.count()
        self.seconds = _timeout()
        self.store = KeyStore(world_store(), self.seconds)
        rank = dist.get_rank()
        began = time.monotonic()
        ranks = range(dist.get_world_size())
        keys = [f"trialstore/rank/{each}" for each in ranks]
        self.store.set(keys[rank], tokens.new_token(0))
        # torchrun's store outlives a restart, so a token may be a dead rank's. Each rank signs the
        # list that it sees, and only the true one can be signed by all.
        while (waited := time.monotonic() - began) < self.seconds:
            if self.store.check(keys):
                found = [self.store.get(key).decode() for key in keys]
                self.name = f"trialstore/{xxhash.xxh3_64_hexdigest(''.join(found).encode())}"
                self.store.set(f"{self.name}/signed/{rank}", "")
                if self.store.check([f"{self.name}/signed/{each}" for each in ranks]):
                    self.holders = [tokens.holder_of(token) for token in found]
                    return
            _nap(waited)
        raise RankError(
            f"Rank {rank} has waited {self.seconds:g} s, the process group's timeout, for the "
            "others to enter a run. To run a trial on one rank, pass distributed=False."
        )


def _nap(waited: float) -> None:
    time.sleep(min(_LONGEST_NAP, max(_SHORTEST_NAP, waited / 20)))


def _always(*_: object) -> bool:
    return True


def _never(*_: object) -> bool:
    return False


_jobs: list[_TorchJob] = []


class Failure(NamedTuple):
    """The error of one rank, as the others hear of it."""

    rank: int
    error: RemoteError
    outcome: Any  # what that rank makes of it


class Ranks:
    """The messages of one run or search. A run's also heed the failure of its `search`."""

    def __init__(self, together: bool, search: Ranks | None = None) -> None:
        self.rank = 0
        self.size = 1
        self.failure: Failure | None = None  # the first, once this rank has failed too
        self.is_whole = True  # False if a rank was not heard from after a failure
        self.has_lost_contact = False  # that was this rank's failure
        self._told: BaseException | None = None
        if not (together and is_distributed()):
            return
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        if not _jobs or _jobs[0].world is not dist.group.WORLD:
            _jobs[:] = [_TorchJob()]
        self._job = _jobs[0]
        self._store = _jobs[0].store
        self._runs = itertools.count()
        self._name: str = (
            f"{search._name}/{next(search._runs)}"
            if search
            else f"{self._job.name}/{next(self._job.runs)}"
        )
        self._failures = [f"{each._name}/failure" for each in (self, search) if each]
        self._round = 0
        self._lengths: dict[tuple[str, int], int] = {}  # of the messages to delete
        self._heard: Failure | None = None
        self._has_left = threading.Event()

    def listen(self) -> None:
        """Until `leave`, look out for a failure even while this rank is in a model's collective.

        Rank 0's exit is what ends that wait, and it may take the store and its error with it.
        """

        def listen() -> None:
            with suppress(RankError):
                while not self._has_left.wait(_LISTEN_EVERY) and self._first_failure() is None:
                    pass

        if self.rank:
            threading.Thread(target=listen, name="trialstore-ranks", daemon=True).start()

    def _key(self, topic: str, rank: int, piece: int = 0) -> str:
        return f"{self._name}/{rank}/{piece}/{topic}"

    def post(self, topic: str, value: Any) -> None:
        """Leave `value` for any rank to read, and go on."""
        data = pickle.dumps(value)
        count = self._lengths[topic, self.rank] = math.ceil(len(data) / _LONGEST_VALUE)
        for piece in reversed(range(count)):
            chunk = data[piece * _LONGEST_VALUE : (piece + 1) * _LONGEST_VALUE]
            self._store.set(self._key(topic, self.rank, piece), count.to_bytes(2, "little") + chunk)

    def has(self, topic: str, *ranks: int) -> bool:
        return bool(self._store.check([self._key(topic, rank) for rank in ranks]))

    def read(self, topic: str, rank: int, last: bool = False) -> Any:
        """A message that is there. With `last`, no other rank will read it."""
        pieces = [self._store.get(self._key(topic, rank))]
        count = int.from_bytes(pieces[0][:2], "little")
        pieces += [self._store.get(self._key(topic, rank, piece)) for piece in range(1, count)]
        if last:
            self._delete(topic, rank, count)
        return pickle.loads(b"".join(piece[2:] for piece in pieces))

    def _delete(self, topic: str, rank: int, count: int) -> None:
        for piece in range(count):
            self._store.delete_key(self._key(topic, rank, piece))

    def _first_failure(self) -> Failure | None:
        for key in self._failures:
            if self._heard is None and self._store.check([key]):
                self._heard = pickle.loads(self._store.get(key))
        return self._heard

    def check(self) -> None:
        """Raise the first failure, if any rank has failed."""
        if (failure := self._first_failure()) is not None:
            failure.error.reraise()

    def death(self) -> RankError | None:
        """Of any rank, as far as this host can see."""
        return self._dead(range(self.size)) if self.size > 1 else None

    def _dead(self, ranks: Iterable[int]) -> RankError | None:
        for rank in ranks:
            if (holder := self._job.holders[rank]) is not None and holder.is_running is False:
                return RankError(
                    f"Rank {rank}, {holder}, has died. Its output may say why. Start the job "
                    "again to resume."
                )
        return None

    def wait(
        self,
        topic: str,
        ranks: Iterable[int],
        heed: Callable[[list[int]], bool] = _always,
        seconds: float = math.inf,
        unless: Callable[[], bool] = _never,
    ) -> None:
        """Until they have all posted it, or `unless` holds.

        `heed` gets those that are missing, and says whether a failure is to end the wait.
        """
        ranks = list(ranks)
        seconds = min(seconds, self._job.seconds)
        began = looked = time.monotonic()
        while not self.has(topic, *ranks):
            if (now := time.monotonic()) - looked > _LOOK_AROUND_EVERY:
                # In this order, since a rank may post, fail and end between two looks.
                looked = now
                missing = [rank for rank in ranks if not self.has(topic, rank)]
                death = self._dead(missing)
                is_heeded = heed(missing)
                failure = self._first_failure() if is_heeded else None
                if unless():
                    return
                if not missing or any(self.has(topic, rank) for rank in missing):
                    continue
                if failure is not None:
                    failure.error.reraise()
                if death is not None:
                    raise death
                if now - began > seconds:
                    raise RankError(
                        f"Rank {self.rank} has not heard from rank {missing[0]} for {seconds:g} s, "
                        "the process group's timeout. It has died or hangs, or the ranks are not "
                        "making the same calls."
                    )
            _nap(now - began)

    def has_moved_on(self, rank: int) -> bool:
        """Whether that rank is waiting for this one in `gather`."""
        return self.has(str(self._round + 1), rank)

    def gather(self, value: T, about: str = "") -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        if self.failure is not None:
            self.failure.error.reraise()
        self._round += 1
        topic = str(self._round)
        before = str(self._round - 1)
        others = [rank for rank in range(self.size) if rank != self.rank]
        self.post(topic, (about, value))
        self.wait(topic, others)
        said = {self.rank: (about, value)} | {rank: self.read(topic, rank) for rank in others}
        if (before, self.rank) in self._lengths:  # whoever has posted this one has read that
            self._delete(before, self.rank, self._lengths.pop((before, self.rank)))
        if any(each[0] != about for each in said.values()):
            raise MisuseError("The ranks are out of step: they must all make the same calls.")
        return [said[rank][1] for rank in range(self.size)]

    def lead(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result."""
        result: Any = None if self.rank else action()
        return self.gather(result, "lead")[0]  # type: ignore[no-any-return]

    def fail(self, error: BaseException, outcome: Any = None) -> Failure:
        """Tell the others, unless one of them has failed first. Returns the first failure."""
        if self.failure is None:
            self.has_lost_contact = is_lost_contact(error)
            if not isinstance(error, Exception):
                error = Interrupted(f"{type(error).__name__} stopped rank {self.rank}")
            elif (
                self.has_lost_contact
                and not isinstance(error, RankError)
                and (death := self.death())
            ):
                death.__cause__ = error
                error = death
            self.failure = Failure(self.rank, RemoteError(error, f"On rank {self.rank}:"), outcome)
            self._told = error
            with suppress(RankError):
                if self._first_failure() is None:
                    self._store.compare_set(self._failures[0], "", pickle.dumps(self.failure))
                self.failure = self._first_failure() or self.failure
                if not self.rank:
                    self.post("failing", None)
        return self.failure

    def raise_first_cause(self, error: BaseException | None) -> None:
        """In place of an error that only says that contact was lost."""
        told = self._told
        self._told = None
        is_result = self.failure is not None and error is not None and is_lost_contact(error)
        if is_result and self.failure and (self.failure.rank != self.rank or error is not told):
            self.failure.error.reraise()

    def has_given_up(self, ranks: Iterable[int]) -> bool:
        """Whether one of those other than the first has failed, and will write no more."""
        return any(self.has("failing", rank) for rank in ranks)

    def leave(self, stays: bool = True) -> None:
        """The last call. No rank goes on before rank 0 is done, and that may host the store."""
        if self.size == 1:
            return
        self._has_left.set()
        others = range(1, self.size)
        grace = _GRACE * stays
        try:
            if self.rank == 0:
                self.post("done", None)
                if self.failure is not None:
                    self.wait("failing", others, _never, grace, lambda: self.has("gone", *others))
                self.wait("gone", others, _never, grace)
                self._tidy()
                return
            if self.failure is not None:
                self.post("failing", None)
                self.wait("failing", [0], _never, grace, lambda: self.has("done", 0))
                self.wait("done", [0], _never)
        except RankError:
            self.is_whole = False
        finally:
            with suppress(RankError):
                if self.rank:
                    self.post("gone", None)

    def _tidy(self) -> None:
        for rank in range(1, self.size):
            for topic in ("gone", "failing", str(self._round)):
                self._delete(topic, rank, 1)
        for (topic, rank), count in self._lengths.items():
            self._delete(topic, rank, count)
