"""Write snapshots on another thread, in order, from a bounded set of reused buffers."""

from __future__ import annotations

import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from trialstore._format.container import Snapshot
from trialstore._storage.folder import Folder
from trialstore._system import signals

if TYPE_CHECKING:
    import torch

_MOST_IN_FLIGHT = 2  # one being written, one being filled
_THREAD_NAME = "trialstore-save"
_log = logging.getLogger("trialstore")


class Save(Future[bool]):
    """A background save. It can't be cancelled."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.label = label
        self.written = threading.Event()  # before the callback, which may itself save or load

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _stop_guarding()
        return error

    def result(self, timeout: float | None = None) -> bool:
        self.exception(timeout)
        return super().result()

    def succeed(self, callback: Callable[[], object] | None) -> None:
        try:
            if callback is not None:
                callback()
        except Exception:
            _log.exception("The callback of a background save to %s failed", self.label)
        finally:
            self.set_result(True)

    def fail(self, error: BaseException) -> None:
        # Logged as well, because nobody may ever look at the future.
        _log.error("A background save to %s failed: %s", self.label, error)
        self.set_exception(error)


_pending: list[Save] = []
_mutex = threading.RLock()
_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@cache
def _threads() -> ThreadPoolExecutor:
    # Starting a thread costs as much as a small snapshot, so idle ones are kept. There is no real
    # limit, because a callback may wait for a later save.
    return ThreadPoolExecutor(sys.maxsize, _THREAD_NAME)


def _after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()
    _threads.cache_clear()
    _pending.clear()
    for writer in _writers:
        writer.reset()


os.register_at_fork(after_in_child=_after_fork)


def wait_for(folder: Folder) -> None:
    """Wait until this process's earlier saves to `folder`, or within it, have ended."""
    for save in _pending[:]:
        if f"{save.label}/".startswith(f"{folder.label}/"):
            save.written.wait()
    _stop_guarding()


def _wait_for_all() -> None:
    for save in _pending[:]:
        save.written.wait()


def _stop_guarding() -> None:
    """Only the main thread can put the handlers back, so it does whenever it comes by."""
    if not _pending:
        signals.wait_before_dying(None)


def buffered_bytes(folder: Folder) -> int:
    """The memory that this process's writers hold for `folder` and what lies within it."""
    with _mutex:
        writers = list(_writers)
    return sum(w.nbytes for w in writers if f"{w.label}/".startswith(f"{folder.label}/"))


class Writer:
    def __init__(self, label: str) -> None:
        self.label = label
        self.reset()
        with _mutex:
            _writers.add(self)

    def reset(self) -> None:
        self.nbytes = 0
        self._free: list[torch.Tensor] = []
        self._slots = threading.Semaphore(_MOST_IN_FLIGHT)
        self._last_with_callback: Save | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self.label,)

    def _take_buffer(self, snapshot: Snapshot) -> torch.Tensor:
        from trialstore._format import tensors

        size, pinned = tensors.room_for(snapshot.pieces), tensors.on_cuda(snapshot.pieces)
        with _mutex:
            if self._free:
                buffer = self._free.pop()
                if buffer.nbytes >= size and (not pinned or buffer.is_pinned()):
                    return buffer
                self.nbytes -= buffer.nbytes
                del buffer
            buffer = tensors.new_buffer(size, pinned)
            self.nbytes += size
            return buffer

    def submit(
        self,
        folder: Folder,
        snapshot: Snapshot,
        write: Callable[[Snapshot], object],
        callback: Callable[[], object] | None = None,
    ) -> Save:
        """Copy `snapshot`, and `write` the copy after this process's earlier saves to `folder`."""
        from trialstore._format import tensors

        save = Save(folder.label)

        def run(earlier: list[Save], called_before: Save | None) -> None:
            failure = None
            try:
                for other in earlier:
                    other.written.wait()
                write(frozen)
            except BaseException as error:
                failure = error
            self._give_back(buffer)
            _pending.remove(save)
            save.written.set()
            if called_before is not None:
                called_before.exception()
            if failure is None:
                save.succeed(callback)
            else:
                save.fail(failure)

        with signals.Protected():
            self._slots.acquire()
            buffer = None
            try:
                buffer = self._take_buffer(snapshot)
                frozen = tensors.freeze(snapshot, buffer)
            except BaseException:
                self._give_back(buffer)
                raise
            with _mutex:
                earlier = [other for other in _pending if other.label == save.label]
                _pending.append(save)
                called_before = None
                # Callbacks take turns, but one that saves may be waiting for that save.
                in_callback = threading.current_thread().name.startswith(_THREAD_NAME)
                if callback is not None and not in_callback:
                    called_before, self._last_with_callback = self._last_with_callback, save
            signals.wait_before_dying(_wait_for_all)
            _start(partial(run, earlier, called_before))
        return save

    def _give_back(self, buffer: torch.Tensor | None) -> None:
        if buffer is not None:
            self._free.append(buffer)
        self._slots.release()


def _start(work: Callable[[], None]) -> None:
    """On a thread that the interpreter's exit waits for, or here if it is too late for that."""
    # Whoever takes it does it: a pool that can't start a thread raises, yet keeps the work queued.
    once = threading.Lock()

    def take() -> None:
        if once.acquire(blocking=False):
            work()

    try:
        _threads().submit(take)
    except RuntimeError:
        take()
