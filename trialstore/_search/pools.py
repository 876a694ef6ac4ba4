"""Run a search's workers in other processes, and replace those that die.

Workers import this module before they can handle signals, so it imports nothing slow.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trialstore._errors import MisuseError, TrialStoreError
from trialstore._system.signals import STOP_SIGNALS, StopSignals

if TYPE_CHECKING:
    from trialstore._search.worker import Search

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MOST_FRUITLESS_DEATHS = 10
_PATIENCE = 60.0


class _WorkerTraceback(Exception):
    """The cause given to an error from another process, to show where it was raised."""


@dataclass
class Outcome:
    finished: bool = False
    error: bytes | None = None
    details: str = ""

    def check(self) -> None:
        if self.error is not None:
            raise pickle.loads(self.error) from _WorkerTraceback(f"\n{self.details}")


def pack(search: Search) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(search))
    except MisuseError:
        raise
    except Exception as error:
        raise MisuseError(
            "The objective, the study and the callbacks are pickled for the workers, but: "
            f"{error}. Open such things inside the objective, or use n_jobs=1."
        ) from error


def work(
    search: Search | bytes, index: int, caller: str, is_signalled: Callable[[], bool] = bool
) -> Outcome:
    """Errors are returned, because a backend would answer one by killing the other workers."""
    try:
        if isinstance(search, bytes):
            return Outcome(pickle.loads(search).work(index, caller, True, is_signalled))
        return Outcome(search.work(index, caller, False))
    except BaseException as error:
        import cloudpickle

        try:
            pickle.loads(packed := cloudpickle.dumps(error))
        except Exception:
            packed = pickle.dumps(TrialStoreError(f"{type(error).__name__}: {error}"))
        return Outcome(error=packed, details=traceback.format_exc())


def _process_main(search: bytes, index: int, caller: str, pipe: Any, start_method: Any) -> None:
    signals = StopSignals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # Or a DataLoader would start its workers the way that this one was started.
    multiprocessing.set_start_method(start_method, force=True)
    outcome = work(search, index, caller, lambda: bool(signals.received))
    signals.insisted = True  # it is ending anyway
    with suppress(OSError):  # the caller may be dead
        pipe.send(outcome)


class DeathWatch:
    """Tells workers that die of a trial from workers that can't start at all."""

    def __init__(self, search: Search) -> None:
        self._home, self._offset, self._fruitless = search.home, 0, 0

    def note(self, how: str) -> None:
        changed, self._offset = self._home.changes_since(self._offset)
        self._fruitless = 0 if changed else self._fruitless + 1
        if self._fruitless >= _MOST_FRUITLESS_DEATHS:
            raise TrialStoreError(
                f"{self._fruitless} workers in a row died before they took up a trial ({how})."
            )


class Processes:
    """joblib's loky processes, but not its pool, which kills them all when one dies."""

    def __init__(self, search: Search, count: int) -> None:
        self._search, self._count, self._watch = pack(search), count, DeathWatch(search)
        self._workers: dict[int, tuple[Any, Any]] = {}  # each one's process and pipe
        self._leaving: list[Any] = []

    def _start(self, index: int, caller: str) -> None:
        import joblib
        from joblib.externals.loky.backend import get_context

        threads = str(max(1, joblib.cpu_count() // self._count))
        env = (
            {} if set(_THREAD_LIMITS) & set(os.environ) else dict.fromkeys(_THREAD_LIMITS, threads)
        )
        context = get_context("loky")
        reader, writer = context.Pipe(duplex=False)
        method = multiprocessing.get_start_method(allow_none=True)
        arguments = self._search, index, caller, writer, None if method == "loky" else method
        process = context.Process(target=_process_main, args=arguments, env=env)
        # The mask is inherited, so a signal waits until the worker can handle it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process.start()
            self._workers[index] = process, reader
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            writer.close()

    def _reap(self) -> list[tuple[int, Outcome | None, int]]:
        """Wait a moment, and return the workers that have ended."""
        # Not for ever: a dead worker's own children may keep its pipe open.
        multiprocessing.connection.wait([pipe for _, pipe in self._workers.values()], 0.1)
        ended = []
        for index, (process, pipe) in list(self._workers.items()):
            if process.is_alive() and not pipe.poll():
                continue
            outcome = None
            with suppress(EOFError, OSError):
                outcome = pipe.recv() if pipe.poll() else None
            del self._workers[index]
            pipe.close()
            self._leaving.append(process)
            if outcome is None:
                _end(process)
            ended.append((index, outcome, process.exitcode))
        return ended

    def run(self, caller: str, is_on: Callable[[], bool], stop: Callable[[], None]) -> bool:
        """Return when every worker has ended: True if one of them saw the search finished."""
        outcomes: list[Outcome] = []
        try:
            for index in range(self._count):
                self._start(index, caller)
            while self._workers:
                for index, outcome, code in self._reap():
                    if outcome is None:
                        self._watch.note(f"the last with exit code {code}")
                    else:
                        outcomes.append(outcome)
                    if outcome is not None and outcome.error is not None:
                        stop()
                    elif is_on() and not (outcome and outcome.finished):
                        self._start(index, caller)
        except BaseException as error:
            stop()
            self._wait_out(at_once=isinstance(error, KeyboardInterrupt))
            raise
        finally:
            while self._leaving:
                _end(self._leaving.pop())
        for outcome in outcomes:
            outcome.check()
        return any(outcome.finished for outcome in outcomes)

    def _wait_out(self, at_once: bool) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._workers:
            for process, _ in self._workers.values() if at_once else ():
                # Its second SIGINT ends a worker's step, but never a save.
                with suppress(ProcessLookupError):
                    late = time.monotonic() > deadline
                    os.kill(process.pid, signal.SIGKILL if late else signal.SIGINT)
            self._reap()


def _end(process: Any) -> None:
    """Wait for a worker that has nothing more to do. A thread of the objective's can't keep it."""
    deadline = time.monotonic() + _PATIENCE
    while process.is_alive():
        if time.monotonic() > deadline:
            os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.01)


class Tasks:
    """Tasks on any other joblib backend, such as Dask's, which restarts a dead worker's itself."""

    def __init__(self, search: Search, count: int, shares_memory: bool) -> None:
        self._search, self._count, self._watch = search, count, DeathWatch(search)
        self._argument = search if shares_memory else pack(search)

    def run(self, caller: str, is_on: Callable[[], bool], stop: Callable[[], None]) -> bool:
        import joblib

        tasks = [joblib.delayed(work)(self._argument, i, caller) for i in range(self._count)]
        try:
            outcomes = joblib.Parallel(self._count, batch_size=1, pre_dispatch="all")(tasks)
        except Exception as error:
            if type(error).__name__ != "KilledWorker":  # Dask has given up on restarting a task
                raise
            self._watch.note(str(error))
            with self._search.home.guard():
                self._search.desk().sweep()  # while our lease shows that it was not we who died
            return False
        for outcome in outcomes:
            outcome.check()
        return any(outcome.finished for outcome in outcomes)
