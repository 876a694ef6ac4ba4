"""A worker: take up a trial, run it, and again, until nothing is left to run anywhere.

It works for as long as its caller's lease is held. That is how a stop reaches it on any backend,
and how it notices that its caller was killed.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import optuna
import torch

from trialstore._errors import DeviceFailedError, Interrupted, MisuseError, OwnershipLostError
from trialstore._format.devices import check_device, fault_of
from trialstore._gc.collect import CollectionReport
from trialstore._search.objective import Objective
from trialstore._search.plan.coordinator import Coordinator
from trialstore._search.plan.disk_budget import DiskBudget
from trialstore._search.plan.schedule import Schedule, SchedulerFault
from trialstore._search.study import studies
from trialstore._search.study.recovery import warn_failed
from trialstore._search.workers.attempt import Attempt
from trialstore._search.workers.ranks import Team
from trialstore._search.workers.watchdog import Watchdog
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import FINISHED, Cause, Outcome, Record, Status
from trialstore._store.steering import StopRequests
from trialstore._torch import rng
from trialstore.schedulers.base import Scheduler

Callback = Callable[[optuna.Study, optuna.trial.FrozenTrial], object]

_WIND_DOWN = "wind-down"  # a note in the caller's lease: finish the trials under way, start none
_MOST_STEPLESS = 100
_log = logging.getLogger("trialstore")


@dataclass(frozen=True)
class Search:
    """All that a worker needs to know."""

    objective: Objective
    experiment: ExperimentDir
    study: optuna.Study
    n_trials: int | None
    step_budget: int | None
    scheduler: Scheduler | None
    catch: tuple[type[BaseException], ...]
    callbacks: Sequence[Callback]
    max_retries: int
    max_bytes: int | None
    seed: object
    devices: Sequence[Any]
    step_timeout: float | None
    stop_requests: StopRequests
    team: Team

    def _schedule(self) -> Schedule | None:
        sign = self.experiment.settings().sign
        return None if self.scheduler is None else Schedule(self.scheduler, sign, self.seed)

    def coordinator(self) -> Coordinator:
        limits = math.inf if self.n_trials is None else self.n_trials, self.step_budget
        return Coordinator(self.experiment, self.study, self.max_retries, self._schedule(), *limits)

    def is_on(self, caller: str) -> bool:
        """Whether the workers of the call with that lease are to go on."""
        return self.experiment.leases.is_held(caller) and not self.stop_requests.is_made()

    def disk_budget(self) -> DiskBudget | None:
        if self.max_bytes is None:
            return None
        limits = self.n_trials, self.step_budget
        return DiskBudget(self.experiment, self.max_bytes, self._schedule, *limits)

    def hold_to_budget(self) -> CollectionReport | None:
        return None if (budget := self.disk_budget()) is None else budget.hold()

    def work(
        self,
        index: int,
        caller: str,
        apart: bool,
        is_signalled: Callable[[], bool] = bool,
        watchdog: Watchdog | None = None,
        alone: bool = False,
    ) -> bool:
        """True if nothing is left to do, False if stopped. An error stops the other workers too.

        `caller` is the caller's lease, and `apart` says that it is another process's. `alone` says
        that the call has no other worker.
        """
        try:
            self.experiment.root.check_root()
            device = check_device(self.devices[index % len(self.devices)])
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                return _Worker(self, device, caller, apart, is_signalled, watchdog, alone).work()
        except DeviceFailedError:
            raise  # the others go on, with its trial too
        except BaseException:
            with suppress(OSError):
                self.experiment.leases.revoke(caller)
            raise


class _Worker:
    def __init__(
        self,
        search: Search,
        device: torch.device,
        caller: str,
        apart: bool,
        is_signalled: Callable[[], bool],
        watchdog: Watchdog | None,
        alone: bool,
    ) -> None:
        self.watchdog = watchdog
        self.disk_budget = search.disk_budget()
        self._alone = alone
        self.search = search
        self.device = device
        self.coordinator = search.coordinator()
        self._experiment = search.experiment
        self._caller = caller
        self._is_signalled = is_signalled
        self.supervisor = caller if apart else None
        self._study, self._stop_request = studies.borrow(search.study)
        self._stepless = 0  # attempts in a row that ended their trial without a step

    def must_stop(self) -> bool:
        return self._is_signalled() or not self.search.is_on(self._caller)

    def has_company(self, claim: Claim) -> bool:
        """By the leases, since another call may have begun while this trial ran."""
        own = {self._caller, claim.lease.token}
        with suppress(OSError):
            return not (self._alone and own.issuperset(self._experiment.leases.names()))
        return False

    def work(self) -> bool:
        nap = 0.01
        is_idle = False
        team = self.search.team
        while not self.must_stop():
            team.keep_waiting()
            if team.is_asked_to_stop or self._experiment.has_note(self._caller, _WIND_DOWN):
                return True
            try:
                if is_idle:
                    time.sleep(nap)
                    nap = min(nap * 1.5, 0.25)
                    is_idle = not self.coordinator.has_news()
                elif (attempt := self._take_up()) is not None:
                    self._run(attempt)
                    nap = 0.01
                elif self.coordinator.chooser.decide():
                    continue
                elif self.coordinator.index.running:
                    is_idle = True  # it may die, or give the scheduler reason to resume another
                else:
                    return True
            except OwnershipLostError as error:
                _log.warning("%s", error)
                # The old one may believe what it failed to write.
                self.coordinator = self.search.coordinator()
            except Interrupted:
                break
        return False

    def _take_up(self) -> _GuardedAttempt | None:
        attempt = None
        with ExitStack() as undo:  # leaving the guard delivers signals, whose handlers may raise
            with self._experiment.lock():
                if (taken := self.coordinator.take_up(self.supervisor)) is not None:
                    undo.callback(taken[1].withdraw)
                    attempt = _GuardedAttempt(self, *taken)
            undo.pop_all()
        return attempt

    def _run(self, attempt: _GuardedAttempt) -> None:
        search = self.search
        trial = attempt.claimed.trial.id
        search.team.begin(attempt)
        try:
            attempt.run(search.objective)
        except Exception as error:
            if attempt.claimed.was_replaced and not isinstance(error, Interrupted):
                lost = f"Trial {trial} was taken over while this worker was silent."
                raise OwnershipLostError(lost) from error
            if attempt.lost_its_device:
                raise self._device_failed(f"It hands trial {trial} back after: {error}") from error
            # `catch` is for the objective's faults, not the disk's.
            status = attempt.record and attempt.record.status
            is_trials_fault = (
                status not in (None, Status.INTERRUPTED) and attempt.closed is not None
            )
            if isinstance(error, Interrupted | SchedulerFault) or not is_trials_fault:
                raise
            if not isinstance(error, search.catch):
                raise
        if attempt.record is not None and attempt.record.status is Status.FAILED:
            warn_failed(trial, attempt.record)
        if self.disk_budget is not None:
            self.disk_budget.after_stop()
        for callback in search.callbacks if attempt.closed is not None else ():
            callback(self._study, attempt.closed)  # type: ignore[arg-type]
        if self._stop_request.made and not self.must_stop():
            self._experiment.folder.commit([self._experiment.lease_note(self._caller, _WIND_DOWN)])
        if fault := fault_of(self.device):  # the objective may have caught the error itself
            raise self._device_failed(f"After trial {trial}, the device fails: {fault}")
        if search.n_trials is None and attempt.record is not None:
            self._check_spending(attempt.record)
        if attempt.has_other_objectives and attempt.record and attempt.record.progress.step:
            self._refuse_to_train_in_vain(trial, len(attempt.returned))

    def _refuse_to_train_in_vain(self, trial: str, count: int) -> None:
        if not self.coordinator.sync.all(optuna.trial.TrialState.COMPLETE):
            raise MisuseError(
                f"Trial {trial} returned {count} values where the study takes "
                f"{len(self._study.directions)}, so every trial would train to its "
                f"end and fail. Open a new experiment with direction=[...], a list of {count}."
            )

    def _device_failed(self, what: str) -> DeviceFailedError:
        cause = what.splitlines()[0].rstrip(".")
        return DeviceFailedError(
            f"The worker on {self.device} stops. {cause}. Only a new process can use the device "
            "again, and the search continues when it is run in one."
        )

    def _check_spending(self, record: Record) -> None:
        self._stepless = 0 if record.progress.step else self._stepless + (record.status in FINISHED)
        if self._stepless >= _MOST_STEPLESS:
            raise MisuseError(
                f"{_MOST_STEPLESS} trials in a row ended before their first step, so step_budget "
                "would never be spent. Loop over run.steps(n) in the objective, or give n_trials."
            )


class _GuardedAttempt(Attempt):
    """Optuna is told under the guard that releases the trial, so the two are never seen apart."""

    def __init__(self, worker: _Worker, asked: optuna.Trial, claim: Claim) -> None:
        super().__init__(worker.coordinator, asked, claim)
        self.device = worker.device
        self.seed = rng.derive_seed(worker.search.seed, claim.trial.id)
        self.closed: optuna.trial.FrozenTrial | None = None
        self._worker = worker
        self.gives_notice = worker.supervisor is None  # or each would repeat its caller's

    def wants_stop(self) -> bool:
        return self._worker.must_stop()

    def begin(self, place: str | None) -> None:
        if self._worker.watchdog is not None:
            self._worker.watchdog.watch(self.claimed.trial.id, place)

    def release(self, claim: Claim, outcome: Outcome) -> None:
        self.begin(None)
        budget = self._worker.disk_budget
        # A preemption leaves no time for it.
        if budget and outcome.cause is not Cause.STOP and self._worker.has_company(claim):
            budget.before_stop(claim)
        with self.coordinator.experiment.lock():
            super().release(claim, outcome)
            self.closed = self.coordinator.sync.close(self.asked.number, self.record)
