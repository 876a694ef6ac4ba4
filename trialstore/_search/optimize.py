"""``optimize``: check the request, run the workers, and pass on any signal once they are done."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import joblib
import optuna

from trialstore._backends.base import Lease
from trialstore._checks import check_count, check_name
from trialstore._errors import MisuseError, warn
from trialstore._format.devices import Device
from trialstore._handles.store import Experiment, directory_of
from trialstore._search.objective import Objective, check_objective
from trialstore._search.progress import showing
from trialstore._search.study import samplers, studies
from trialstore._search.study.journal import load_study
from trialstore._search.workers import executors, ranks
from trialstore._search.workers.worker import Callback, Search
from trialstore._signals import StopSignals
from trialstore._store.steering import StopRequests
from trialstore._torch import rng
from trialstore._units import Duration, Size, format_size, parse_duration, parse_size
from trialstore.schedulers.base import Scheduler
from trialstore.schedulers.pbt import PBT


class _InProcess:
    def __init__(self, search: Search) -> None:
        self._search = search

    def run(self, caller: Lease, is_on: Callable[[], bool]) -> bool:
        callers_rng = rng.capture()
        try:
            return self._search.work(0, caller.token, apart=False, alone=True)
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
    """Run ``objective(trial, run)`` until `n_trials` or `step_budget` is used up.

    Both count over all workers, hosts and restarts, so calling this again continues the search.
    It returns when no trial is running anywhere, or at the end of a step after `timeout` or
    `Experiment.stop`.

    Args:
        objective: It gets an Optuna trial and a `Run`, and returns the trial's value.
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
            trial pauses, ends or is stopped.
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
        raise MisuseError(f"step_timeout is a time above 0, or None, not {step_timeout!r}.")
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
            f"scheduler is a trialstore.Scheduler, such as ASHA(), not {scheduler!r}."
        )
    if devices is not None and (not isinstance(devices, list | tuple | range) or not devices):
        raise MisuseError(f"devices is a list such as ['cuda:0', 'cuda:1'], not {devices!r}.")
    catch = tuple(catch) if isinstance(catch, Iterable) else (catch,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in catch):
        raise MisuseError(f"catch takes exception classes, not {catch!r}.")
    callbacks = tuple(callbacks) if isinstance(callbacks, Iterable) else callbacks or ()
    if not isinstance(callbacks, tuple) or not all(map(callable, callbacks)):
        raise MisuseError(f"callbacks is a list of functions, not {callbacks!r}.")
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
        studies.check_study(study, directory, has_scheduler=scheduler is not None)
        search = Search(
            objective=objective,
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
            samplers.warn_if_blind_to_pauses(study.sampler)
        executor = _InProcess(search) if distributed else _executor_for(search, n_jobs)
        _Call(search, executor, deadline).make(experiment if progress else None, retried)
    return study


def _retried(given: Any, experiment: Experiment) -> bool | Collection[str]:
    if not isinstance(given, Iterable):
        return bool(given)
    ids = {
        check_name(each, "trial's id") for each in ([given] if isinstance(given, str) else given)
    }
    if unknown := ids.difference(trial.id for trial in experiment.trials()):
        raise MisuseError(f"retry_failed names trial {min(unknown)}, and there is no such trial.")
    return ids


def _executor_for(search: Search, n_jobs: Any) -> executors.Executor:
    if isinstance(n_jobs, bool) or not hasattr(n_jobs, "__index__") or n_jobs == 0:
        raise MisuseError(f"n_jobs is a number of workers, or -1 for one per core, not {n_jobs!r}.")
    backend = joblib.parallel.get_active_backend()[0]
    is_local = type(backend).__name__ in ("LokyBackend", "MultiprocessingBackend")
    shares_memory = getattr(backend, "supports_sharedmem", False)
    count = joblib.effective_n_jobs(n_jobs) if n_jobs < 0 or is_local or shares_memory else n_jobs
    if search.step_timeout is not None:
        if search.experiment.folder.in_memory or studies.is_in_memory(search.study):
            raise MisuseError(
                "With step_timeout, trials run in a process that can be killed, which an in-memory "
                "store or study can't be shared with. Keep them on disk."
            )
        if is_local or shares_memory:
            return executors.Processes(search, count)
    if count == 1 and (is_local or shares_memory):
        return _InProcess(search)
    if not shares_memory and studies.is_in_memory(search.study):
        raise MisuseError(
            "An in-memory study lives in one process: each worker would get a copy, and this one "
            "would see nothing. Leave out study=, give it a storage, or use n_jobs=1."
        )
    if is_local:
        return executors.Processes(search, count)
    if type(backend).__name__ == "DaskDistributedBackend":
        return executors.DaskTasks(search, count, backend)
    return executors.JoblibTasks(search, count, shares_memory)


class _Call:
    """Workers go on while this call's lease is held, so closing it stops them all."""

    def __init__(self, search: Search, executor: executors.Executor, deadline: float) -> None:
        self._search = search
        self._executor = executor
        self._deadline = deadline
        self._lease: Lease | None = None

    def _stop(self) -> None:
        if (lease := self._lease) is not None:
            lease.close()

    def make(self, shown: Experiment | None, retry_failed: bool | Collection[str]) -> None:
        search = self._search
        experiment = self._search.experiment
        alone = isinstance(self._executor, _InProcess)  # then the run gives notice itself
        notice = "" if alone else "every worker will stop at the end of its step"
        signals = StopSignals(notice, self._stop)
        try:
            with ExitStack() as stack:
                search.hold_to_budget()
                coordinator = search.coordinator()
                with experiment.lock():
                    coordinator.open(retry_failed)
                if shown is not None:
                    stack.enter_context(showing(shown, search.n_trials, search.step_budget))
                try:
                    while not signals.received and time.monotonic() < self._deadline:
                        if not alone and coordinator.is_finished():  # workers take seconds to start
                            break
                        if search.stop_requests.is_made() or self._one_round(signals):
                            break
                except BaseException:
                    with suppress(Exception), experiment.lock():  # it must not hide the first error
                        coordinator.recovery.sweep()
                    raise
                with experiment.lock():
                    coordinator.recovery.level()
                report = search.hold_to_budget()
        finally:
            signals.pass_on(f"the search in {experiment.folder.label}")
        if report is not None and not report.budget_met:
            warn(
                f"{experiment.folder.label} holds {format_size(report.remaining_bytes)}, over "
                "max_bytes: what is left is its best, pinned, running, or not checkpoints."
            )

    def _one_round(self, signals: StopSignals) -> bool:
        """False if the workers stopped early: for a signal, the time, or a lease that lapsed."""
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
