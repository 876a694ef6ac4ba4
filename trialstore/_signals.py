"""Put signals off until a better moment, then deliver them as if they had just arrived.

Handlers are swapped rather than signals masked: a mask covers one thread, and torch has many.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from signal import SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from types import FrameType
from typing import Any

from trialstore._errors import Interrupted, MisuseError, plain

STOP_SIGNALS = (SIGINT, SIGTERM, SIGUSR1, SIGUSR2)
HELD_SIGNALS = (*STOP_SIGNALS, SIGHUP, SIGCHLD)
_FATAL_BY_DEFAULT = (SIGTERM, SIGHUP, SIGUSR1, SIGUSR2)

# signal's own wrappers try each handler as an enum, which costs ten times the call. These give and
# take SIG_DFL and SIG_IGN as plain numbers.
_get_handler = _signal.getsignal
_set_handler = _signal.signal
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_void_p * 32  # room for a struct sigaction, which starts with the handler


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _action_set_from_c(signum: int) -> Any:
    """What stands behind SIG_DFL: Python does not see a handler such as faulthandler's."""
    action = _Action()
    _sigaction(signum, None, action)
    return action if action[0] else None


class Swap:
    """Send `signals` to `receive` until closed. Off the main thread it does nothing."""

    def __init__(self, signals: Iterable[int], receive: Callable[[int], None]) -> None:
        self.signals = signals
        self._receive: Callable[[int], None] | None = receive
        self.previous: dict[int, Any] = {}
        self.from_c: dict[int, Any] = {}
        if not on_main_thread():
            return
        _swaps.append(self)
        try:
            for signum in signals:
                handler = _get_handler(signum)
                if signum not in self.previous and self._takes(signum, handler):
                    if handler == signal.SIG_DFL and (action := _action_set_from_c(signum)):
                        self.from_c[signum] = action
                    self.previous[signum] = handler
                    _set_handler(signum, self)
        except BaseException:
            self.close()
            raise

    def _takes(self, signum: int, handler: Any) -> bool:
        """Whether to stand in for a signal's present handler."""
        # None was set before Python started, and signal.signal could not put it back.
        harmless = handler == signal.SIG_IGN or (signum, handler) == (SIGCHLD, signal.SIG_DFL)
        return handler is not None and not harmless

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if self._receive is not None:
            self._receive(signum)
        elif self._is_in_place(signum):  # someone saved it, and put it back too late
            self._put_back(signum)
            deliver([signum])
        elif callable(previous := self.previous[signum]):  # their handler calls the one it found
            previous(signum, frame)

    def _is_in_place(self, signum: int) -> bool:
        return _get_handler(signum) is self

    def _put_back(self, signum: int) -> None:
        previous = self.previous[signum]
        _set_handler(signum, previous if callable(previous) else int(previous))
        if signum in self.from_c:
            _sigaction(signum, self.from_c[signum], None)

    def close(self) -> None:
        if self not in _swaps or not on_main_thread():
            self._receive = None
            return
        try:
            # A handler that is back in place may raise; the others must still go back.
            with ExitStack() as stack:
                for signum in self.previous:
                    if self._is_in_place(signum):
                        stack.callback(self._put_back, signum)
        finally:
            self._receive = None
            _swaps.remove(self)


class _Deferral(Swap):
    """The swap of a `Protected` block. It leaves alone what an outer block already defers."""

    def _takes(self, signum: int, handler: Any) -> bool:
        is_deferred = isinstance(handler, _Deferral) and handler in _swaps
        return not is_deferred and super()._takes(signum, handler)


_swaps: list[Swap] = []
_last_wait: Callable[[], None] | None = None
_forking = threading.local()


def wait_before_dying(wait: Callable[[], None] | None) -> None:
    """Have the signals that would end the process at once call `wait` first. None undoes it."""
    global _last_wait
    if not on_main_thread() or not (wait or _last_wait):
        return
    _last_wait = wait
    old, new = (signal.SIG_DFL, _die_later) if wait else (_die_later, signal.SIG_DFL)
    for signum in _FATAL_BY_DEFAULT:
        # It goes beneath any swaps, so that it is in place when they close.
        lowest = None
        handler = signal.getsignal(signum)
        while isinstance(handler, Swap):
            lowest = handler
            handler = handler.previous[signum]
        if handler != old:
            continue
        if lowest is None:
            if not wait or not _action_set_from_c(signum):
                signal.signal(signum, new)
        elif signum not in lowest.from_c:
            lowest.previous[signum] = new


def _die_later(signum: int, frame: FrameType | None) -> None:
    if signal.getsignal(signum) is _die_later:  # else a newer handler is calling the one it found
        if _last_wait is not None:
            _last_wait()
        signal.signal(signum, signal.SIG_DFL)
        deliver([signum])


def _before_fork() -> None:
    # Python drops a signal that reaches a child before our hook has run there.
    ours = {signum for swap in _swaps for signum in swap.previous}
    ours.update(_FATAL_BY_DEFAULT if _last_wait else ())
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ours)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    for swap in _swaps[::-1]:
        swap.close()
    wait_before_dying(None)
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)


def deliver(signals: Iterable[int]) -> None:
    """Hand each signal to its present handler, in order, even if an earlier handler raises."""
    # Not an ExitStack, whose frames would fill the traceback of every Ctrl-C.
    rest = iter(list(signals))
    try:
        for signum in rest:
            _deliver_one(signum)
    except BaseException:
        deliver(rest)
        raise


def _deliver_one(signum: int) -> None:
    handler = signal.getsignal(signum)
    if callable(handler):
        # Not raised again: asyncio has already been woken for it once.
        handler(signum, sys._getframe())
        return
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    signal.raise_signal(signum)


class Protected:
    """Hold signals for the length of a ``with`` block, then deliver each one.

    It nests. Off the main thread, where Python runs no handlers, it does nothing.

    Args:
        signals: By default SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP and SIGCHLD.
    """

    def __init__(self, signals: Iterable[int] = HELD_SIGNALS) -> None:
        self._signals = tuple(signals)
        if signals is not HELD_SIGNALS:
            for signum in self._signals:
                if signum not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                    raise MisuseError(
                        f"{signum!r} is not a signal that a process can hold. Leave it out."
                    )
        self._entries: list[tuple[Swap, list[int], int]] = []

    def __enter__(self) -> "Protected":
        if on_main_thread():
            pending: list[int] = []
            self._entries.append((_Deferral(self._signals, pending.append), pending, os.getpid()))
        return self

    def __exit__(self, *exc_info: object) -> None:
        if on_main_thread() and self._entries:
            swap, pending, pid = self._entries.pop()
            try:
                swap.close()
            finally:
                if pending and pid == os.getpid():
                    deliver(pending)


class StopSignals:
    """Turn stop signals into a request that the caller honours when it can.

    A second Ctrl-C raises KeyboardInterrupt at once.
    """

    def __init__(self, notice: str = "", on_first: Callable[[], None] | None = None) -> None:
        self.received: list[int] = []
        self.insisted = False
        self._notice = notice
        self._on_first = on_first
        self._swap = Swap(STOP_SIGNALS, self._receive)

    def _receive(self, signum: int) -> None:
        if signum not in self.received:
            self.received.append(signum)
            if len(self.received) == 1:
                self._announce(signum)
        elif signum == SIGINT and not self.insisted:
            self.insisted = True
            raise KeyboardInterrupt

    def _announce(self, signum: int) -> None:
        if self._on_first is not None:
            self._on_first()
        if self._notice:
            hint = " Press Ctrl-C again to stop now." if signum == SIGINT else ""
            line = f"trialstore: got {signal.Signals(signum).name}; {plain(self._notice)}.{hint}\n"
            # Not print: the handler may have interrupted one.
            with suppress(OSError):
                erase = "\x1b[J" if os.isatty(2) else ""  # a progress panel below the cursor
                os.write(2, f"{erase}{line}".encode())

    def close(self) -> None:
        self._swap.close()

    def pass_on(self, what: str) -> None:
        """Close, and give any signals to their former handlers. Raises if there were any."""
        self.close()
        if self.insisted:
            raise KeyboardInterrupt
        if self.received:
            deliver(self.received)
            if any(map(_is_submitits, self.received)):
                _wait_for_the_scheduler()
            raise Interrupted(f"{signal.Signals(self.received[0]).name} stopped {what}")


def _is_submitits(signum: int) -> bool:
    """Whether submitit handles the signal."""
    module = getattr(signal.getsignal(signum), "__module__", None) or ""
    return module.partition(".")[0] == "submitit"


def _wait_for_the_scheduler() -> None:
    """Idle until the job is requeued or killed.

    submitit's handlers return so that the job lasts until then. It takes any exception for the
    job's failure, and a job that has failed is not requeued.
    """
    print("trialstore: all is saved; waiting for the job to be requeued.", file=sys.stderr)
    sys.stdout.flush()
    while True:
        signal.pause()
