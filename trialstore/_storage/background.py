"""Write snapshots on another thread, in order, from a bounded set of reused buffers."""

from __future__ import annotations

import logging
import os
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import TYPE_CHECKING, Any

from trialstore._errors import MisuseError
from trialstore._format.container import Snapshot
from trialstore._storage.folder import Folder
from trialstore._system import signals

if TYPE_CHECKING:
    import torch

_MOST_IN_FLIGHT = 2  # one being written, one being filled
_FATAL_BY_DEFAULT = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_log = logging.getLogger("trialstore")


class Save(Future[bool]):
    """A background save. It can't be cancelled, and a failure that nobody collects is logged."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.label = label
        self.written = threading.Event()  # before the callback, which may itself save or load
        self._collected = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._collected = True
        _stop_guarding()
        return error

    def result(self, timeout: float | None = None) -> bool:
        self.exception(timeout)
        return super().result()

    def __del__(self) -> None:
        if not self._collected and self.done() and (error := super().exception()):
            _log.error("A background save to %s failed: %s", self.label, error)


_pending: list[Save] = []
_mutex = threading.RLock()
_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


def _after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()
    _pending.clear()
    for writer in _writers:
        writer.reset()
    _stop_guarding()


os.register_at_fork(after_in_child=_after_fork)


def wait_for(folder: Folder) -> None:
    """Wait until this process's earlier saves to `folder`, or within it, have ended."""
    for save in _pending[:]:
        if f"{save.label}/".startswith(f"{folder.label}/"):
            save.written.wait()


def _finish_then_die(signum: int, frame: FrameType | None) -> None:
    for save in _pending[:]:
        save.written.wait()
    signal.signal(signum, signal.SIG_DFL)
    signals.deliver([signum])


def _guard() -> None:
    """Make the signals that would end the process at once wait for the writes."""
    if signals.on_main_thread():
        for signum in _FATAL_BY_DEFAULT:
            if signal.getsignal(signum) == signal.SIG_DFL:
                signal.signal(signum, _finish_then_die)


def _stop_guarding() -> None:
    if signals.on_main_thread() and not _pending:
        for signum in _FATAL_BY_DEFAULT:
            if signal.getsignal(signum) is _finish_then_die:
                signal.signal(signum, signal.SIG_DFL)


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
        _guard()
        self._slots.acquire()
        buffer = None
        try:
            buffer = self._take_buffer(snapshot)
            frozen = tensors.freeze(snapshot, buffer)
        except BaseException:
            self._give_back(buffer)
            raise

        def run(earlier: list[Save]) -> None:
            failure = None
            try:
                for other in earlier:
                    other.written.wait()
                earlier.clear()
                write(frozen)
            except BaseException as error:
                failure = error
            self._give_back(buffer)
            _pending.remove(save)
            save.written.set()
            _settle(save, failure, callback)

        with signals.Protected(), _mutex:
            earlier = [other for other in _pending if other.label == save.label]
            _pending.append(save)
            try:
                # Not a daemon, so the interpreter's exit waits for it.
                threading.Thread(target=run, args=(earlier,), daemon=False).start()
            except RuntimeError as error:
                _pending.remove(save)
                self._give_back(buffer)
                raise MisuseError(f"Cannot save in the background now: {error}.") from error
        return save

    def _give_back(self, buffer: torch.Tensor | None) -> None:
        if buffer is not None:
            self._free.append(buffer)
        self._slots.release()


def _settle(
    save: Save, failure: BaseException | None, callback: Callable[[], object] | None
) -> None:
    if failure is not None:
        save.set_exception(failure)
        return
    try:
        if callback is not None:
            callback()
    except Exception:
        _log.exception("The callback of a background save to %s failed", save.label)
    finally:
        save.set_result(True)
