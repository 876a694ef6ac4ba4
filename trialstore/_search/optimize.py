"""``optimize``: check the request, run the workers, and pass on any signal once they are done."""

from __future__ import annotations

import logging
import math
import platform
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import joblib
import optuna

from trialstore._backends.base import Lease
from trialstore._checks import check_count, check_name
from trialstore._errors import MisuseError, OwnershipLostError, warn
from trialstore._format.devices import Device
from trialstore._handles.store import Experiment, directory_of
from trialstore._search.objective import Objective, check_objective, code_of
from trialstore._search.progress import say, showing
from trialstore._search.study import checks, optuna_private
from trialstore._search.study.journal import load_study
from trialstore._search.workers import executors, ranks
from trialstore._search.workers.spec import WorkerSpec
from trialstore._search.workers.worker import Callback, Search
from trialstore._signals import StopSignals
from trialstore._store.record import Record
from trialstore._store.steering import StopRequests
from trialstore._torch import rng
from trialstore._units import Duration, Size, format_size, parse_duration, parse_size
from trialstore.schedulers.base import Scheduler
from trialstore.schedulers.pbt import PBT

_Result = TypeVar("_Result")


class _InProcess:
    """The executor of a call whose only worker is the calling process."""

    def __init__(self, search: Search) -> None:
        self._search = search

    def run(self, caller: Lease, is_on: Callable[[], bool]) -> bool:
        callers_rng = rng.capture()
        try:
            return self._search.work(WorkerSpec(0, caller.token, is_alone=True))
        finally:
            rng.restore(callers_rng)


def optimize(
    objective: Objective,
    experiment: Experiment,
    *,
    n_trials: int | None = None,
    step_budget: int | None = None,
    n_jobs: int = 1,
    scheduler: Scheduler | None = None,
    study: optuna.Study | None = None,
    timeout: Duration | None = None,
    step_timeout: Duration | None = None,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    max_retries: int = 3,
    seed: int | None = None,
    callbacks: Iterable[Callback] | None = None,
    devices: Sequence[Device] | None = None,
    max_bytes: Size | None = None,
    retry_failed: bool | Iterable[str | int] = False,
    progress: bool = True,
    distributed: bool = False,
) -> optuna.Study:
    """Run an Optuna objective until `n_trials` or `step_budget` is used up.

    Both count over all workers, hosts and restarts, so calling this again continues the search.
    It returns when no trial is running anywhere, or at the end of a step after `timeout` or
    `Experiment.stop`.

    Args:
        objective: It gets an Optuna trial, and returns that trial's value. It also gets a `Run` if
            its second positional parameter has no default, or is named ``run``.
        experiment: Where the trials are kept.
        n_trials: The experiment's total of configurations. Resumes and forks don't count.
        step_budget: The experiment's total of steps, without those that a kill lost or a fork
            inherited. The last of them complete the best trial, and the others stay paused.
        n_jobs: Worker processes; -1 is one for each core. With 1, trials run in this process.
        scheduler: Chooses what to pause and resume, in place of the study's pruner.
        study: Your own study. By default, ``open_study(experiment)`` with TPE.
        timeout: After this long, running trials stop at the end of their step, as interrupted.
        step_timeout: A worker whose objective takes longer over one step, one save, or the code
            before or after its loop is killed, which counts as a death. Trials then run in a
            child process even with ``n_jobs=1``.
        catch: Exceptions that fail only their trial. Any other stops every worker and is raised.
        max_retries: A trial that kills its worker more often than this, without progress, fails.
        seed: Seeds the default sampler, and each new trial's RNGs together with the trial's id.
        callbacks: Each is called as ``callback(study, frozen_trial)``, in the worker, whenever a
            trial pauses, ends or is stopped. Until the trial has ended, its state is RUNNING.
        devices: Dealt to the workers in turn, as `Run.device`.
        max_bytes: A disk budget for the experiment. It may prune paused trials.
        retry_failed: Whether to take failed trials up again from their last good step, or the ids
            of those to take up.
        progress: Whether to show a live display on a terminal, and otherwise a line on stderr for
            each trial that stops.
        distributed: Whether every rank of the process group makes this call, to train each trial
            together. `devices` are then dealt to the ranks of each host, and rank 0 alone uses the
            study, the scheduler and the callbacks.

    Returns:
        The study.

    Raises:
        MisuseError: An argument is bad, or the study can't take part.
        Interrupted: A stop signal ended the search, and its handler returned.
    """
    directory = directory_of(experiment)
    check_objective(objective)
    stop_requests = StopRequests(directory)
    retried = _retried(retry_failed, experiment)
    step_seconds = math.inf if step_timeout is None else parse_duration(step_timeout)
    if step_seconds <= 0:
        raise MisuseError(f"step_timeout must be a time above 0, or None, not {step_timeout!r}.")
    deadline = math.inf if timeout is None else time.monotonic() + parse_duration(timeout)
    n_trials = None if n_trials is None else check_count(n_trials, "n_trials", 0)
    step_budget = None if step_budget is None else check_count(step_budget, "step_budget", 0)
    if n_trials is None and isinstance(scheduler, PBT):
        raise MisuseError("PBT needs n_trials, which is the size of its population.")
    if n_trials is None and step_budget is None:
        raise MisuseError("Give n_trials, step_budget or both, to say when the search ends.")
    seed = None if seed is None else check_count(seed, "seed", 0)
    if scheduler is not None and not isinstance(scheduler, Scheduler):
        raise MisuseError(
            f"scheduler must be a trialstore.Scheduler, such as ASHA(), not {scheduler!r}."
        )
    if devices is not None and (not isinstance(devices, list | tuple | range) or not devices):
        raise MisuseError(f"devices must be a list such as ['cuda:0', 'cuda:1'], not {devices!r}.")
    catch = tuple(catch) if isinstance(catch, Iterable) else (catch,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in catch):
        raise MisuseError(f"catch takes exception classes, not {catch!r}.")
    callbacks = tuple(callbacks) if isinstance(callbacks, Iterable) else callbacks or ()
    if not isinstance(callbacks, tuple) or not all(map(callable, callbacks)):
        raise MisuseError(f"callbacks must be a list of functions, not {callbacks!r}.")
    devices = devices or ["cpu"]
    if distributed:
        ranks.check(directory, n_jobs, step_timeout)
        devices = [ranks.own_device(devices)]

    def open_study() -> optuna.Study:
        if study is not None:
            return study
        sampler = optuna.samplers.TPESampler(seed=None if seed is None else seed % 2**32)
        return load_study(directory, sampler)

    team = ranks.Team(distributed)
    with team.calling(f"the search in {directory.folder.label}"):
        if not team.is_leader:
            return team.follow(objective, directory, open_study, devices[0], catch)
        study = open_study()
        checks.check_study(study, directory, has_scheduler=scheduler is not None)
        search = Search(
            objective=objective,
            code=code_of(objective),
            experiment=directory,
            study=study,
            n_trials=n_trials,
            step_budget=step_budget,
            scheduler=scheduler,
            catch=catch,
            callbacks=callbacks,
            max_retries=check_count(max_retries, "max_retries", 0),
            max_bytes=None if max_bytes is None else parse_size(max_bytes),
            seed=directory.settings().uid if seed is None else seed,
            devices=tuple(devices),
            step_timeout=step_seconds if step_seconds < threading.TIMEOUT_MAX else None,
            stop_requests=stop_requests,
            team=team,
        )
        if scheduler is not None:
            checks.warn_if_blind_to_pauses(study.sampler)
        executor = _InProcess(search) if distributed else _executor_for(search, n_jobs)
        _Call(search, executor, deadline).make(experiment if progress else None, retried)
    return study


def _retried(given: Any, experiment: Experiment) -> bool | Collection[str]:
    """Check `retry_failed`: it is True, False or the ids of some of the experiment's trials."""
    if not isinstance(given, Iterable):
        return bool(given)
    ids = {
        check_name(each, "trial's id") for each in ([given] if isinstance(given, str) else given)
    }
    if unknown := ids.difference(trial.id for trial in experiment.trials()):
        raise MisuseError(
            f"retry_failed names trial {min(unknown)}, and there is no such trial. "
            "experiment.trials() lists those that exist."
        )
    return ids


def _executor_for(search: Search, n_jobs: Any) -> executors.Executor:
    """Choose how the workers are run, by `n_jobs` and joblib's backend."""
    if isinstance(n_jobs, bool) or not hasattr(n_jobs, "__index__") or n_jobs == 0:
        raise MisuseError(
            f"n_jobs must be a number of workers, or -1 for one per core, not {n_jobs!r}."
        )
    backend = joblib.parallel.get_active_backend()[0]
    is_local = type(backend).__name__ in ("LokyBackend", "MultiprocessingBackend")
    shares_memory = getattr(backend, "supports_sharedmem", False)
    count = joblib.effective_n_jobs(n_jobs) if n_jobs < 0 or is_local or shares_memory else n_jobs
    if search.step_timeout is not None:
        if search.experiment.folder.in_memory or optuna_private.is_in_memory(search.study):
            raise MisuseError(
                "With step_timeout, trials run in a process that can be killed, which an in-memory "
                "store or study can't be shared with. Keep them on disk."
            )
        if is_local or shares_memory:
            return executors.WorkerProcesses(search, count)
    if count == 1 and (is_local or shares_memory):
        return _InProcess(search)
    if not shares_memory and optuna_private.is_in_memory(search.study):
        raise MisuseError(
            "An in-memory study lives in one process: each worker would get a copy, and this one "
            "would see nothing. Leave out study=, give it a storage, or use n_jobs=1."
        )
    if is_local:
        return executors.WorkerProcesses(search, count)
    if type(backend).__name__ == "DaskDistributedBackend":
        return executors.DaskTasks(search, count, backend)
    return executors.JoblibTasks(search, count, shares_memory)


class _Call:
    """One call of `optimize`, in the calling process: it opens the search, and runs the workers.

    They go on while this call's lease is held, so closing that stops them all.
    """

    def __init__(self, search: Search, executor: executors.Executor, deadline: float) -> None:
        self._search = search
        self._executor = executor
        self._deadline = deadline
        self._is_in_process = isinstance(executor, _InProcess)
        self._coordinator = search.new_coordinator()
        self._lease: Lease | None = None

    def _stop(self) -> None:
        if (lease := self._lease) is not None:
            lease.close()

    def make(self, shown: Experiment | None, retry_failed: bool | Collection[str]) -> None:
        """Run the search, and show the progress of `shown`. Then pass on any stop signal."""
        search = self._search
        label = search.experiment.folder.label
        # In this process, the run gives notice itself.
        notice = "" if self._is_in_process else "every worker will stop at the end of its step"
        signals = StopSignals(notice, self._stop)
        try:
            with ExitStack() as stack:
                search.keep_to_max_bytes()
                self._under_the_guard(lambda: self._coordinator.open(retry_failed))
                before = self._coordinator.records()
                self._say_if_the_objective_changed(before)
                if shown is not None:
                    stack.enter_context(showing(shown, search.n_trials, search.step_budget))
                try:
                    is_finished = self._run_workers(signals)
                except BaseException:
                    with suppress(Exception):  # it must not hide the first error
                        self._under_the_guard(lambda: self._coordinator.sweep())
                    raise
                self._under_the_guard(lambda: self._coordinator.level())
                report = search.keep_to_max_bytes()
        finally:
            signals.pass_on(f"the search in {label}")
        if is_finished:
            self._say_what_was_not_trained(before)
        if report is not None and not report.budget_met:
            warn(
                f"{label} holds {format_size(report.remaining_bytes)}, over max_bytes: what is "
                "left is its best checkpoint, pinned or running ones, and files that are not "
                "checkpoints. Raise max_bytes, or unpin or delete some of those."
            )

    def _under_the_guard(self, action: Callable[[], object]) -> None:
        def guarded() -> None:
            with self._search.experiment.lock():
                action()

        self._outlasting_takeovers(guarded)

    def _outlasting_takeovers(self, action: Callable[[], _Result]) -> _Result:
        """Do something again if this process was frozen meanwhile, and another took the guard."""
        while True:
            try:
                return action()
            except OwnershipLostError as error:
                logging.getLogger("trialstore").warning("%s", error)
                # The old one may believe what it failed to write.
                self._coordinator = self._search.new_coordinator()

    def _run_workers(self, signals: StopSignals) -> bool:
        """Returns True if the search is finished, and False if it was stopped."""
        while not signals.received and time.monotonic() < self._deadline:
            # Other processes take seconds to start, so first see whether any is needed.
            if not self._is_in_process and self._is_finished():
                return True
            if self._search.stop_requests.is_made():
                return False
            if self._one_round(signals):
                return True
        return False

    def _is_finished(self) -> bool:
        return self._outlasting_takeovers(lambda: self._coordinator.is_finished())

    def _say_if_the_objective_changed(self, records: Mapping[str, Record]) -> None:
        # Another version of Python compiles the same source to other bytecode.
        python = ".".join(platform.python_version_tuple()[:2]) + "."
        checksum = self._search.code.checksum
        last_runs = [record.runs[-1] for record in records.values() if record.runs]
        comparable = [run for run in last_runs if (run.python or "").startswith(python)]
        count = sum(run.objective not in (None, checksum) for run in comparable)
        if count and checksum is not None:
            say(
                f"the objective has changed since {count} of this experiment's trials ran. They "
                "still count, and compete with new ones. To start afresh, use a new experiment."
            )

    def _say_what_was_not_trained(self, before: Mapping[str, Record]) -> None:
        halfway = self._coordinator.left_halfway()
        if halfway:
            warn(
                f"The step budget ran out before trial {', '.join(halfway)} was complete again. "
                "It has trained on since it was enqueued, so it has no result until it ends. Raise "
                "step_budget, and call optimize again."
            )
        waiting = self._coordinator.left_waiting()
        if waiting:
            warn(
                f"The step budget has too few steps left for trial {', '.join(waiting)}, which "
                "stays enqueued. Raise step_budget, and call optimize again."
            )
        elif (
            before and not halfway and _standings(before) == _standings(self._coordinator.records())
        ):
            say(
                "this search was already finished, so nothing was trained. To go on, raise "
                "n_trials or step_budget. To start afresh, use a new experiment."
            )

    def _one_round(self, signals: StopSignals) -> bool:
        """Run the workers once. False if they stopped early: for a signal, the time or a lease."""
        lease = self._lease = self._search.experiment.leases.lease()
        left = min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX)
        timer = threading.Timer(left, self._stop)
        try:
            if self._deadline < math.inf:
                timer.start()
            if signals.received:
                return False
            return self._executor.run(lease, lambda: self._search.is_on(lease.token))
        finally:
            timer.cancel()
            self._stop()


def _standings(records: Mapping[str, Record]) -> dict[str, object]:
    """What any attempt would change: each trial's status, its step and its row."""
    return {
        trial: (record.status, record.progress.step, record.search_state.attempt)
        for trial, record in records.items()
    }
