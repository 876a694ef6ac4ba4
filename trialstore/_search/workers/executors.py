"""Run a search's workers in other processes, and replace those that die.

Workers import this module before they can handle signals, so it imports nothing slow.
"""

from __future__ import annotations

import io
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import pickle
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol

from trialstore._backends.base import Folder, Lease
from trialstore._errors import DeviceFailedError, MisuseError, RemoteError, TrialStoreError
from trialstore._search.terminal import erasing_the_panel
from trialstore._search.workers import children
from trialstore._search.workers.spec import DeviceGoneError, WorkerSpec
from trialstore._search.workers.watchdog import HangReport
from trialstore._signals import STOP_SIGNALS, StopSignals
from trialstore._store.logs.change_log import ChangeReader

if TYPE_CHECKING:
    from trialstore._search.workers.worker import Search

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MOST_FRUITLESS_DEATHS = 10
_PATIENCE = 60.0


@dataclass
class WorkerResult:
    """How one worker ended."""

    finished: bool = False  # it saw that nothing is left to do
    error: RemoteError | None = None
    lost_its_device: bool = False
    needs_new_process: bool = False  # and the device may well work in one


def _code_in(filename: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


def pack(search: Search) -> bytes:
    """Pickle a search for other processes, or say which of its parts can't be."""
    import cloudpickle

    from trialstore._search.study.optuna_private import unwrapped

    # Optuna's genetic samplers hold a lock. Each worker's copy gets a new one.
    attributes = vars(unwrapped(search.study.sampler)).values()
    locks = {id(each) for each in attributes if isinstance(each, type(threading.Lock()))}

    class SearchPickler(cloudpickle.Pickler):  # type: ignore[misc]
        """cloudpickle's pickler, which also keeps file names and renews those locks."""

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):  # cloudpickle drops the file that tracebacks name
                return _code_in, (value.co_filename, *self.dispatch_table[CodeType](value))
            return (threading.Lock, ()) if id(value) in locks else super().reducer_override(value)

    def dumps(value: object, what: str) -> bytes:
        file = io.BytesIO()
        try:
            SearchPickler(file).dump(value)
        except MisuseError:
            raise
        except Exception as error:
            raise MisuseError(
                f"{what} pickled for the workers, and that failed: {error}. Make what can't be "
                "pickled where it is used, or use n_jobs=1."
            ) from error
        return file.getvalue()

    dumps(search.study, "The study, with its sampler and pruner, is")
    dumps(search.scheduler, "The scheduler is")
    return dumps(search, "The objective and the callbacks are")


def work(search: Search | bytes, spec: WorkerSpec) -> WorkerResult:
    """Be one worker. An error is returned, since a backend would answer it by killing the rest."""
    try:
        if isinstance(search, bytes):
            return WorkerResult(_work_apart(search, replace(spec, is_apart=True)))
        return WorkerResult(search.work(spec))
    except DeviceFailedError as error:
        logging.getLogger("trialstore").warning("%s", error)
        return WorkerResult(
            error=RemoteError(error),
            lost_its_device=True,
            needs_new_process=not isinstance(error, DeviceGoneError),
        )
    except BaseException as error:
        return WorkerResult(error=RemoteError(error))


class _CallersLease(Lease):
    """Another process's lease, which this one can only revoke."""

    def __init__(self, leases: Folder, token: str) -> None:
        self._leases = leases
        self.token = token

    def close(self) -> None:
        self._leases.revoke(self.token)


def _work_apart(packed: bytes, spec: WorkerSpec) -> bool:
    # A backend's workers may be daemons, as Dask's are, and those may start no process: not even
    # a DataLoader's.
    multiprocessing.current_process().daemon = False
    children.send_the_script_by_value()
    search: Search = pickle.loads(packed)
    if search.step_timeout is None or spec.hang_file is not None:
        return search.work(spec)
    # This process is a backend's, and not ours to kill.
    lease = _CallersLease(search.experiment.leases, spec.caller)
    return WorkerProcesses(search, 1, first=spec.index).run(
        lease, lambda: search.is_on(spec.caller)
    )


def _process_main(search: bytes, spec: WorkerSpec, pipe: Any, start_method: str | None) -> None:
    signals = StopSignals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # Or a DataLoader would start its workers the way that this one was started.
    multiprocessing.set_start_method(start_method, force=True)
    with erasing_the_panel():
        result = work(search, replace(spec, signals=signals))
    signals.insisted = True  # it is ending anyway
    with suppress(OSError):  # the caller may be dead
        pipe.send(result)


class Executor(Protocol):
    """What runs the workers of one call."""

    def run(self, caller: Lease, is_on: Callable[[], bool]) -> bool:
        """Return when every worker has ended: True if one of them saw the search finished."""


def _conclude(results: list[WorkerResult]) -> bool:
    """Raise the first error, or say whether the search is finished.

    A lost device is an error only if it left no worker to go on.
    """
    others = [result for result in results if not result.lost_its_device]
    for result in others or results:
        if result.error is not None:
            result.error.reraise()
    return any(result.finished for result in results)


class _Replacing(ABC):
    """Workers that can die, and are then replaced one by one."""

    _makes_new_processes = False

    def __init__(self, search: Search, count: int, first: int = 0) -> None:
        self._indices = range(first, first + count)
        self._experiment = search.experiment
        self._search = pack(search)
        self._count = count
        self._workers: dict[int, Any] = {}
        self._changes = ChangeReader(search.experiment.bookkeeping)
        self._fruitless_deaths = 0

    @abstractmethod
    def _start(self, spec: WorkerSpec) -> None: ...

    @abstractmethod
    def _reap(self) -> list[tuple[int, WorkerResult | str]]:
        """Wait a moment, and return the workers that have ended: with a result, or how."""

    @abstractmethod
    def _dismiss(self, at_once: bool) -> None:
        """See off the workers that are left, which have been told to stop."""

    def run(self, caller: Lease, is_on: Callable[[], bool]) -> bool:
        results: list[WorkerResult] = []
        try:
            for index in self._indices:
                self._start(WorkerSpec(index, caller.token))
            while self._workers:
                for index, result in self._reap():
                    if isinstance(result, str):
                        self._note_death(result)
                        result = WorkerResult()
                    if result.needs_new_process and self._makes_new_processes:
                        if is_on():
                            self._start(WorkerSpec(index, caller.token, follows_a_fault=True))
                        continue
                    results.append(result)
                    if result.error is not None and not result.lost_its_device:
                        caller.close()
                    elif result.error is None and not result.finished and is_on():
                        self._start(WorkerSpec(index, caller.token))
        except BaseException as error:
            caller.close()
            self._dismiss(at_once=isinstance(error, KeyboardInterrupt))
            raise
        self._dismiss(at_once=False)
        return _conclude(results)

    def _note_death(self, how: str) -> None:
        """Tell workers that die of a trial from workers that can't start at all."""
        changed, _ = self._changes.read()
        self._fruitless_deaths = 0 if changed else self._fruitless_deaths + 1
        if self._fruitless_deaths >= _MOST_FRUITLESS_DEATHS:
            raise TrialStoreError(
                f"{self._fruitless_deaths} workers in a row died before they took up a trial. How "
                f"the last one ended: {how}. Look at the workers' output, or use n_jobs=1 to see "
                "the error."
            )


class WorkerProcesses(_Replacing):
    """joblib's loky processes, but not its pool, which kills them all when one dies."""

    _makes_new_processes = True

    def __init__(self, search: Search, count: int, first: int = 0) -> None:
        super().__init__(search, count, first)
        self._leaving: list[Any] = []
        self._step_timeout = search.step_timeout
        self._hangs = dict[int, HangReport]()

    def _start(self, spec: WorkerSpec) -> None:
        import joblib
        from joblib.externals.loky.backend import get_context

        threads = str(max(1, joblib.cpu_count() // self._count))
        is_limited = set(_THREAD_LIMITS) & set(os.environ)
        env = {} if is_limited else dict.fromkeys(_THREAD_LIMITS, threads)
        context = get_context("loky")
        reader, writer = context.Pipe(duplex=False)
        if self._step_timeout is not None:
            self._hangs[spec.index] = HangReport(self._step_timeout)
            spec = replace(spec, hang_file=self._hangs[spec.index].path)
        method = multiprocessing.get_start_method(allow_none=True)
        arguments = (self._search, spec, writer, None if method == "loky" else method)
        process = context.Process(target=_process_main, args=arguments, env=env)
        # The mask is inherited, so a signal waits until the worker can handle it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            # loky would start the tracker, which before Python 3.12 unblocks signals as it starts.
            multiprocessing.resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            process.start()
            self._workers[spec.index] = process, reader
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            writer.close()

    def _reap(self) -> list[tuple[int, WorkerResult | str]]:
        # Not for ever: a dead worker's own children may keep its pipe open.
        multiprocessing.connection.wait([pipe for _, pipe in self._workers.values()], 0.1)
        ended = []
        for index, (process, pipe) in list(self._workers.items()):
            if children.is_running(process) and not pipe.poll():
                if index in self._hangs and self._hangs[index].is_overdue():
                    children.send(process, signal.SIGKILL)
                continue
            result = None
            with suppress(EOFError, OSError):
                result = pipe.recv() if pipe.poll() else None
            self._leaving.append(process)
            del self._workers[index]
            pipe.close()
            ended.append((index, result or children.end(process, _PATIENCE)))
            if index in self._hangs:
                self._hangs.pop(index).close(self._experiment)
        # By the search's end, the id of one that is gone may be another program's.
        self._leaving = [process for process in self._leaving if children.is_running(process)]
        return ended

    def _dismiss(self, at_once: bool) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._workers:
            if at_once:
                # Its second SIGINT ends a worker's step, but never a save.
                signum = signal.SIGKILL if time.monotonic() > deadline else signal.SIGINT
                for process, _ in self._workers.values():
                    children.send(process, signum)
            self._reap()
        while self._leaving:  # a thread of the objective's can't keep one
            children.end(self._leaving.pop(), _PATIENCE)


class DaskTasks(_Replacing):
    """Workers as tasks of Dask's client, since joblib waits for ever on one that Dask gave up."""

    def __init__(self, search: Search, count: int, backend: Any) -> None:
        super().__init__(search, count)
        self._client = backend.client
        self._options = backend.submit_kwargs

    def _start(self, spec: WorkerSpec) -> None:
        options = {**self._options, "pure": False}
        self._workers[spec.index] = self._client.submit(work, self._search, spec, **options)

    def _reap(self) -> list[tuple[int, WorkerResult | str]]:
        from distributed import KilledWorker

        time.sleep(0.05)
        ended: list[tuple[int, WorkerResult | str]] = []
        for index in [index for index, task in self._workers.items() if task.done()]:
            try:
                ended.append((index, self._workers.pop(index).result()))
            except KilledWorker as error:
                ended.append((index, str(error)))
        return ended

    def _dismiss(self, at_once: bool) -> None:
        self._workers.clear()  # nothing can end a Dask task's step; it stops after that


class JoblibTasks:
    """Workers on any other backend of joblib's: threads, or one that a third party registered."""

    def __init__(self, search: Search, count: int, shares_memory: bool) -> None:
        self._search = search if shares_memory else pack(search)
        self._count = count

    def run(self, caller: Lease, is_on: Callable[[], bool]) -> bool:
        import joblib

        specs = [WorkerSpec(index, caller.token) for index in range(self._count)]
        tasks = [joblib.delayed(work)(self._search, spec) for spec in specs]
        return _conclude(joblib.Parallel(self._count, batch_size=1, pre_dispatch="all")(tasks))
