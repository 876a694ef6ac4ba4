"""Write snapshots on another thread, in order, from a bounded set of reused buffers."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from trialstore import _signals as signals
from trialstore._backends.base import Folder
from trialstore._format.container import Snapshot

if TYPE_CHECKING:
    import torch

_MOST_IN_FLIGHT = 2  # one being written, one being filled
_THREAD_NAME = "trialstore-save"
_NAP = 0.02  # seconds, and the most by which an idle thread delays the exit
_NAPS = 100  # after which an idle thread ends
_log = logging.getLogger("trialstore")


class Save(Future[bool]):
    """A background save. It can't be cancelled."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.label = label
        self.written = threading.Event()  # before the callback, which may itself save or load
        self.is_over = False  # true before any waiter goes on, which the future's `done` is not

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
_idle: list[SimpleQueue[Callable[[], None]]] = []  # the inboxes of threads that wait for work


def _after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()
    _idle.clear()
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


def catch_up_with(folder: Folder) -> None:
    """Have the next read of `folder` see every save so far: this process's, and all others'."""
    wait_for(folder)
    folder.refresh()


def _wait_for_all() -> None:
    for save in _pending[:]:
        save.written.wait()


def _stop_guarding() -> None:
    """Put the signals' handlers back if no save is pending. Only the main thread can."""
    if not _pending:
        signals.wait_before_dying(None)


def buffered_bytes(folder: Folder) -> int:
    """Return the memory that this process's writers hold for `folder` and what lies within it."""
    with _mutex:
        writers = list(_writers)
    return sum(w.nbytes for w in writers if f"{w.label}/".startswith(f"{folder.label}/"))


class Writer:
    """Saves to one folder in the background, with at most two copies of a state in memory."""

    def __init__(self, label: str) -> None:
        # Now, not at the thread's first lock: by then the process may be forking or exiting.
        import filelock  # noqa: F401

        self.label = label
        self.reset()
        with _mutex:
            _writers.add(self)

    def reset(self) -> None:
        """Start with no buffer and no save under way, as a forked child must."""
        self.nbytes = 0
        self._free: list[torch.Tensor] = []
        self._slots = threading.Semaphore(_MOST_IN_FLIGHT)
        self._last_with_callback: Save | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self.label,)

    def _take_buffer(self, snapshot: Snapshot) -> torch.Tensor:
        """Return a free buffer that fits `snapshot`, or else a new one in its stead."""
        from trialstore._format import tensors

        size = tensors.room_for(snapshot.pieces)
        pinned = tensors.on_cuda(snapshot.pieces)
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
        if folder.in_memory:  # the copy is all the work there is
            write(snapshot)
            save.is_over = True
            save.succeed(callback)
            return save

        def run(earlier: list[Save], called_before: Save | None) -> None:
            failure = None
            try:
                frozen = tensors.held_in(copy, live.pop())
                for other in earlier:
                    other.written.wait()
                write(frozen)
            except BaseException as error:
                failure = error
            self._give_back(buffer)
            save.is_over = True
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
                tensors.copy_into(buffer, snapshot.pieces)
            except BaseException:
                self._give_back(buffer)
                raise
            copy = buffer
            live = [snapshot]  # in a list, so that the thread can let go of it first of all
            with _mutex:
                earlier = [other for other in _pending if other.label == save.label]
                _pending.append(save)
                called_before = None
                # Callbacks take turns, but one that saves may be waiting for that save.
                if callback is not None and threading.current_thread().name != _THREAD_NAME:
                    called_before = self._last_with_callback
                    self._last_with_callback = save
            signals.wait_before_dying(_wait_for_all)
            _start(partial(run, earlier, called_before))
        return save

    def _give_back(self, buffer: torch.Tensor | None) -> None:
        if buffer is not None:
            self._free.append(buffer)
        self._slots.release()


def _start(work: Callable[[], None]) -> None:
    """Run `work` on a thread that the interpreter's exit waits for, or here if it is too late."""
    if threading.main_thread().is_alive():
        with suppress(IndexError):
            _idle.pop().put(work)
            return
        # There is no limit on threads, because a callback may wait for a later save.
        inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        inbox.put(work)
        with suppress(RuntimeError):
            threading.Thread(target=_serve, args=[inbox], name=_THREAD_NAME, daemon=False).start()
            return
    work()


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    """Do the work that comes to `inbox`, until none has come for a while.

    Starting a thread costs as much as a small snapshot, so each stays for more. But not
    for ever, as a ThreadPoolExecutor's do: a script that joins every thread would hang.
    """
    work: Callable[[], None] | None = inbox.get()
    while work is not None:
        work()
        del work  # it holds the snapshot's buffer
        work = _wait_for_work(inbox)


def _wait_for_work(inbox: SimpleQueue[Callable[[], None]]) -> Callable[[], None] | None:
    _idle.append(inbox)
    for _ in range(_NAPS):
        with suppress(Empty):
            return inbox.get(timeout=_NAP)
        if not threading.main_thread().is_alive():
            break
    try:
        _idle.remove(inbox)
    except ValueError:  # it was taken just now, so work is on its way
        return inbox.get()
    return None
