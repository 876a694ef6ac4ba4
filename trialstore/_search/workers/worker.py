"""A worker: take up a trial, run it, and again, until nothing is left to run anywhere.

It works for as long as its caller's lease is held. That is how a stop reaches it on any backend,
and how it notices that its caller was killed.
"""

from __future__ import annotations

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import optuna
import torch
from optuna.trial import FrozenTrial, TrialState

from trialstore._errors import (
    DeviceFailedError,
    DeviceUnavailableError,
    Interrupted,
    LostStateError,
    MisuseError,
    OwnershipLostError,
    warn,
)
from trialstore._format.devices import check_device, fault_of
from trialstore._format.records import Provenance
from trialstore._gc.collect import CollectionReport
from trialstore._search.objective import Objective, ObjectiveCode
from trialstore._search.plan.coordinator import Coordinator, Taken
from trialstore._search.plan.disk_budget import DiskBudget
from trialstore._search.plan.recovery import warn_failed
from trialstore._search.plan.schedule import NoSchedule, Schedule, SchedulerFault
from trialstore._search.plan.step_budget import NoStepBudget, StepBudget
from trialstore._search.study import optuna_private
from trialstore._search.workers.attempt import Attempt
from trialstore._search.workers.ranks import Team
from trialstore._search.workers.spec import DeviceGoneError, WorkerSpec
from trialstore._search.workers.watchdog import Watchdog
from trialstore._store import provenance
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import FINISHED, Cause, Outcome, Record, Status
from trialstore._store.steering import StopRequests
from trialstore._torch import rng
from trialstore.schedulers.base import Scheduler

Callback = Callable[[optuna.Study, FrozenTrial], object]

_WIND_DOWN = "wind-down"  # a note in the caller's lease: finish the trials under way, start none
_MOST_STEPLESS = 100
_SHORTEST_NAP = 0.01
_LONGEST_NAP = 0.25
_log = logging.getLogger("trialstore")


@dataclass(frozen=True)
class Search:
    """One call of `optimize`: all that each of its workers needs to know. Most are arguments."""

    objective: Objective
    code: ObjectiveCode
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

    def _new_schedule(self) -> Schedule:
        if self.scheduler is None:
            return NoSchedule()
        return Schedule(self.scheduler, self.experiment.settings().sign, self.seed)

    def _new_step_budget(self) -> StepBudget:
        if self.step_budget is None:
            return NoStepBudget()
        sign = self.experiment.settings().sign
        return StepBudget(self.step_budget, sign, has_scheduler=self.scheduler is not None)

    @property
    def _most_trials(self) -> float:
        return math.inf if self.n_trials is None else self.n_trials

    def new_coordinator(self, ran: Provenance | None = None) -> Coordinator:
        """A coordinator that has yet to read the store. `ran` is what runs its trials."""
        return Coordinator(
            self.experiment,
            self.study,
            self.max_retries,
            self._new_schedule(),
            self._new_step_budget(),
            self._most_trials,
            ran,
        )

    def new_disk_budget(self) -> DiskBudget | None:
        if self.max_bytes is None:
            return None
        return DiskBudget(
            self.experiment,
            self.max_bytes,
            self._new_schedule,
            self._new_step_budget,
            self._most_trials,
        )

    def keep_to_max_bytes(self) -> CollectionReport | None:
        """Collect what exceeds `max_bytes`, if there is such a limit."""
        budget = self.new_disk_budget()
        return None if budget is None else budget.enforce()

    def is_on(self, caller: str) -> bool:
        """Whether the workers of the call with that lease are to go on."""
        return self.experiment.leases.is_held(caller) and not self.stop_requests.is_made()

    def work(self, spec: WorkerSpec) -> bool:
        """Be one worker. Returns True if nothing is left to do, and False if it was stopped.

        Any error but that of its own device stops the other workers too.
        """
        try:
            self.experiment.root.check_root()
            device = self._device_for(spec)
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                return Worker(self, spec, device).work()
        except DeviceFailedError:
            raise
        except BaseException:
            with suppress(OSError):
                self.experiment.leases.revoke(spec.caller)
            raise

    def _device_for(self, spec: WorkerSpec) -> torch.device:
        try:
            return check_device(self.devices[spec.index % len(self.devices)])
        except DeviceUnavailableError as error:
            if spec.follows_a_fault:
                raise DeviceGoneError(f"The device fails in a new process too. {error}") from error
            raise


class Worker:
    """One process's loop over trials: it runs each attempt, and deals with how that ended."""

    def __init__(self, search: Search, spec: WorkerSpec, device: torch.device) -> None:
        self._search = search
        self._spec = spec
        self._device = device
        self._experiment = search.experiment
        self._watchdog = None
        if spec.hang_file is not None and search.step_timeout is not None:
            self._watchdog = Watchdog(spec.hang_file, search.step_timeout)
        self._ran = provenance.look(*search.code)
        self._coordinator = search.new_coordinator(self._ran)
        self._disk_budget = search.new_disk_budget()
        self._callbacks_study, self._stop_flag = optuna_private.borrow(search.study)
        self._is_row_released = False  # that of the attempt under way
        self._released_row: FrozenTrial | None = None  # for the callbacks
        self._stepless = 0  # attempts in a row that ended their trial without a step
        self._has_warned_of_silence = False

    def work(self) -> bool:
        """Returns True if nothing is left to do, and False if it was stopped."""
        team = self._search.team
        nap = _SHORTEST_NAP
        is_idle = False
        while not self.must_stop():
            team.keep_waiting()
            if team.is_asked_to_stop or self._experiment.has_note(self._spec.caller, _WIND_DOWN):
                return True
            try:
                if is_idle:
                    time.sleep(nap)
                    nap = min(nap * 1.5, _LONGEST_NAP)
                    is_idle = not self._coordinator.has_news()
                elif (taken := self._take_up()) is not None:
                    self._run(taken)
                    nap = _SHORTEST_NAP
                elif self._coordinator.decide():
                    continue
                elif self._coordinator.has_running_trials:
                    is_idle = True  # one may die, or give the scheduler reason to resume another
                else:
                    return True
            except OwnershipLostError as error:
                _log.warning("%s", error)
                # The old one may believe what it failed to write.
                self._coordinator = self._search.new_coordinator(self._ran)
            except Interrupted:
                break
        return False

    def _take_up(self) -> Taken | None:
        supervisor = self._spec.caller if self._spec.is_apart else None
        with ExitStack() as undo:  # leaving the guard delivers signals, whose handlers may raise
            with self._experiment.lock():
                taken = self._coordinator.take_up(supervisor)
                if taken is not None:
                    undo.callback(taken.claim.withdraw)
            undo.pop_all()
        return taken

    def _run(self, taken: Taken) -> None:
        """Run one attempt. Raises if this worker, or the whole search, can't go on."""
        seed = rng.derive_seed(self._search.seed, taken.claim.trial.id)
        ranks, trial_class = self._search.team.begin(taken, seed)
        attempt = Attempt(
            self,
            self._coordinator,
            taken,
            device=self._device,
            seed=seed,
            gives_notice=not self._spec.is_apart,  # or each worker would repeat its caller's
            ranks=ranks,
            trial_class=trial_class,
        )
        self._is_row_released = False
        self._released_row = None
        fault = None
        try:
            attempt.run(self._search.objective)
        except Exception as error:
            self._raise_unless_caught(attempt, error)
            fault = fault_of(self._device, error)
        self._after(attempt)
        self._give_memory_back()
        fault = fault or fault_of(self._device)  # the objective may have caught the error itself
        if fault:
            raise self._device_failed(f"After trial {attempt.trial_id}, the device fails: {fault}")
        self._check_that_it_can_end(attempt)

    def _raise_unless_caught(self, attempt: Attempt, error: Exception) -> None:
        """Return only if the error is the trial's own, and `catch` names it."""
        trial = attempt.trial_id
        if attempt.claimed.was_replaced and not isinstance(error, Interrupted):
            lost = (
                f"Trial {trial} was taken over while this worker was silent. Another worker goes "
                "on with it. If this happens often under soft locks, give Store a longer lease."
            )
            raise OwnershipLostError(lost) from error
        record = attempt.record
        if record is not None and record.cause is Cause.DEVICE:
            raise self._device_failed(f"It hands trial {trial} back after: {error}") from error
        # `catch` is for the objective's faults, not the disk's or the study's.
        is_interrupted = record is None or record.status is Status.INTERRUPTED
        is_never_caught = isinstance(error, Interrupted | SchedulerFault | LostStateError)
        if is_interrupted or is_never_caught or not self._is_row_released:
            raise error
        if not isinstance(error, self._search.catch):
            raise error

    def _after(self, attempt: Attempt) -> None:
        """Tell the user and the callbacks of an attempt's end, and keep to `max_bytes`."""
        record = attempt.record
        if record is not None and record.status is Status.FAILED:
            warn_failed(attempt.trial_id, record)
        elif record is not None:
            self._warn_if_silent(attempt.trial_id, record)
        if self._disk_budget is not None:
            self._disk_budget.after_stop()
        if self._released_row is not None:
            for callback in self._search.callbacks:
                callback(self._callbacks_study, self._released_row)
        if self._stop_flag.is_set and not self.must_stop():
            note = self._experiment.lease_note(self._spec.caller, _WIND_DOWN)
            self._experiment.folder.commit([note])

    def _give_memory_back(self) -> None:
        """Free what the last trial left on the GPU, which other workers may share."""
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            gc.collect()  # a model is often part of a cycle
            with suppress(RuntimeError):  # the caller checks the device next
                torch.cuda.empty_cache()

    def _warn_if_silent(self, trial: str, record: Record) -> None:
        """Warn once of an objective that gives its scheduler no value."""
        has_run = record.status is Status.COMPLETE or record.cause is Cause.SCHEDULER
        is_silent = has_run and not record.progress.history
        if not (is_silent and self._coordinator.has_scheduler) or self._has_warned_of_silence:
            return
        others = self._coordinator.records().values()
        if not record.progress.step and any(each.progress.history for each in others):
            return  # the objective turned this configuration down before its loop
        self._has_warned_of_silence = True
        warn(
            f"Trial {trial} never reported a value, so the scheduler has nothing to judge. Call "
            "trial.report or run.report within trialstore.loop(...) or run.steps(n), or train "
            "with trialstore.lightning.fit or trialstore.transformers.train."
        )

    def _check_that_it_can_end(self, attempt: Attempt) -> None:
        """Raise if the search would go on for ever, or train every trial in vain."""
        record = attempt.record
        if record is None:
            return
        if record.progress.step:
            self._stepless = 0
        elif record.status in FINISHED:
            self._stepless += 1
        if self._search.n_trials is None and self._stepless >= _MOST_STEPLESS:
            raise MisuseError(
                f"{_MOST_STEPLESS} trials in a row ended before their first step, so step_budget "
                "would never be spent. Loop over trialstore.loop(...) or run.steps(n) in the "
                "objective, or give n_trials."
            )
        study = self._search.study
        was_in_vain = attempt.has_other_objectives and record.progress.step
        if was_in_vain and not study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            count = len(attempt.returned)
            raise MisuseError(
                f"Trial {attempt.trial_id} returned {count} values where the study takes "
                f"{len(study.directions)}, so every trial would train to its end and fail. Open a "
                f"new experiment with direction=[...], a list of {count}."
            )

    def _device_failed(self, what: str) -> DeviceFailedError:
        cause = what.splitlines()[0].rstrip(".")
        return DeviceFailedError(
            f"The worker on {self._device} stops. {cause}. Only a new process can use the device "
            "again, and the search continues when it is run in one."
        )

    # What an attempt asks of its runner

    def must_stop(self) -> bool:
        signals = self._spec.signals
        is_signalled = signals is not None and bool(signals.received)
        return is_signalled or not self._search.is_on(self._spec.caller)

    def watch(self, trial: str, doing: str | None) -> None:
        if self._watchdog is not None:
            self._watchdog.watch(trial, doing)

    @contextmanager
    def releasing(self, attempt: Attempt, outcome: Outcome) -> Iterator[None]:
        """Tell Optuna under the guard that releases the trial, so that none sees the two apart."""
        has_time = outcome.cause is not Cause.STOP  # a preemption leaves none
        if self._disk_budget is not None and has_time and self._has_company(attempt.claimed):
            self._disk_budget.before_stop(attempt.claimed)
        with self._experiment.lock():
            yield
            assert attempt.record is not None
            self._coordinator.release_row(attempt.asked, attempt.record)
            if self._search.callbacks:
                self._released_row = self._coordinator.read_row(attempt.asked)
            self._is_row_released = True

    def _has_company(self, claim: Claim) -> bool:
        """Whether others work beside it. Another call may have begun while this trial ran."""
        own = {self._spec.caller, claim.lease.token}
        with suppress(OSError):
            return not (self._spec.is_alone and own.issuperset(self._experiment.leases.names()))
        return False
