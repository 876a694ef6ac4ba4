"""Crash and preemption resume inside the user's own ``study.optimize``.

Optuna asks and tells here, outside our guard. So an attempt is kept alive by a lease that
lasts as long as the objective does, and trials to resume are queued ahead of the next ask.
"""

from __future__ import annotations

import logging
import math
import os
import signal
import weakref
from contextlib import ExitStack, suppress
from typing import Any

import optuna

from trialstore._backends import tokens
from trialstore._checks import check_count
from trialstore._errors import Interrupted, MisuseError
from trialstore._handles.store import Experiment, directory_of
from trialstore._search.objective import Objective, check_objective
from trialstore._search.plan.coordinator import Coordinator
from trialstore._search.study import studies
from trialstore._search.study.study_sync import ASKS_UNGUARDED, unguarded_askers
from trialstore._search.workers.attempt import Attempt
from trialstore._signals import StopSignals
from trialstore._store.claim import Claim
from trialstore._store.record import Status
from trialstore._store.steering import StopRequests
from trialstore._torch import rng

_log = logging.getLogger("trialstore")


def resumable(
    objective: Objective,
    experiment: Experiment,
    study: optuna.Study,
    *,
    max_retries: int = 3,
    seed: int | None = None,
) -> optuna.study.study.ObjectiveFuncType:
    """Wrap ``objective(trial, run)`` for ``study.optimize``, which then first resumes dead trials.

    Args:
        objective: It gets an Optuna trial and a `Run`.
        experiment: Where the trials are kept.
        study: The one whose ``optimize`` will call the result.
        max_retries: A trial that kills its worker more often than this, without progress, fails.
        seed: Seeds each new trial's RNGs, together with the trial's id.

    Returns:
        A plain ``objective(trial)``.

    Raises:
        MisuseError: The study can't take part, as with another direction or a HyperbandPruner.
    """
    check_objective(objective)
    max_retries = check_count(max_retries, "max_retries", 0)
    seed = None if seed is None else check_count(seed, "seed", 0)
    studies.check_study(study, directory_of(experiment), has_scheduler=False)
    return _Resumable(objective, experiment, study, max_retries, seed)


class _StoppableAttempt(Attempt):
    def __init__(
        self, coordinator: Coordinator, asked: optuna.Trial, claim: Claim, requests: StopRequests
    ) -> None:
        super().__init__(coordinator, asked, claim)
        self._requests = requests

    def wants_stop(self) -> bool:
        return self._requests.is_made()


class _Resumable:
    def __init__(
        self,
        objective: Objective,
        experiment: Experiment,
        study: optuna.Study,
        max_retries: int,
        seed: int | None,
    ) -> None:
        self._arguments = objective, experiment, study, max_retries, seed
        self._objective = objective
        self._experiment = directory_of(experiment)
        self._seed = seed
        self._study = study
        self._stop_requests = StopRequests(self._experiment)
        if studies.is_sqlite(study):
            vars(study).setdefault("ask", studies.OneAskAtATime(study))
        self._coordinator = Coordinator(self._experiment, study, max_retries)
        with self._experiment.lock():
            self._refuse_to_share_sqlite()
            self._coordinator.open()
            self._coordinator.enqueue_ready()
            self._coordinator.recovery.forget_dead_askers()
            self._take_lease()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resumable, self._arguments

    def _take_lease(self) -> None:
        self._pid, self._lease = os.getpid(), self._experiment.leases.lease()
        weakref.finalize(self, self._lease.close)
        note = self._experiment.lease_note(self._lease.token, ASKS_UNGUARDED)
        self._experiment.folder.commit([note])

    def _refuse_to_share_sqlite(self) -> None:
        for token in unguarded_askers(self._experiment) if studies.is_sqlite(self._study) else ():
            holder = tokens.holder_of(token)
            if holder and not holder.is_this_process and self._experiment.leases.is_held(token):
                raise MisuseError(
                    f"{self._experiment.folder.label} is already being searched by {holder}, and "
                    "on SQLite study.optimize can hand one trial to two processes. Use "
                    "trialstore.optimize(..., study=study), or a journal or PostgreSQL."
                )

    def __call__(self, asked: optuna.Trial) -> Any:
        signals = StopSignals()
        attempt = None
        try:
            try:
                if (attempt := self._take_up(asked)) is not None:
                    if signals.received:
                        attempt.claimed.withdraw()
                    else:
                        attempt.run(self._objective)
            finally:
                self._pass_on(signals, asked, attempt)
        except BaseException as error:
            if not isinstance(error, Exception | KeyboardInterrupt):
                self._close(asked, attempt)  # Optuna would leave it RUNNING
            elif isinstance(error, Interrupted) or (attempt and attempt.lost_its_device):
                with suppress(RuntimeError):
                    asked.study.stop()  # in case its caller catches every exception
            raise
        if self._stop_requests.is_made():
            with suppress(RuntimeError):  # outside study.optimize
                asked.study.stop()
            self._stop_requests = StopRequests(self._experiment)  # a later call goes on
            with self._experiment.lock():
                self._coordinator.index.refresh()
                self._coordinator.enqueue_ready(ending=asked.number)
        if attempt is not None and attempt.record and attempt.record.search_state.extended:
            self._coordinator.recovery.follower.follow([attempt.claimed.trial.id], warns=True)
        if attempt is None or attempt.record is None:
            _log.warning(
                "Optuna trial %d is skipped: its trial is not waiting to run.", asked.number
            )
            return math.nan  # ends it as FAIL without raising
        if attempt.record.status in (Status.PAUSED, Status.PRUNED):
            raise optuna.TrialPruned(f"Trial {attempt.claimed.trial.id}: {attempt.record.reason}.")
        return attempt.record.value if attempt.record.result else math.nan

    def _take_up(self, asked: optuna.Trial) -> Attempt | None:
        with ExitStack() as undo:
            with self._experiment.lock():
                leases = self._experiment.leases
                if self._pid != os.getpid() or not leases.is_held(self._lease.token):
                    self._take_lease()  # after a fork, or a freeze that outlasted the old one
                self._coordinator.index.refresh()
                if (claim := self._coordinator.claim(asked, None, self._lease.token)) is not None:
                    undo.callback(claim.withdraw)
                self._coordinator.recovery.sweep()
                self._coordinator.enqueue_ready()
            undo.pop_all()
        if claim is None:
            return None
        attempt = _StoppableAttempt(self._coordinator, asked, claim, self._stop_requests)
        attempt.seed = None if self._seed is None else rng.derive_seed(self._seed, claim.trial.id)
        return attempt

    def _pass_on(self, signals: StopSignals, asked: optuna.Trial, attempt: Attempt | None) -> None:
        signals.close()
        if any(signal.getsignal(signum) == signal.SIG_DFL for signum in signals.received):
            self._close(asked, attempt)  # the process is about to end
        signals.pass_on(f"the search in {self._experiment.folder.label}")

    def _close(self, asked: optuna.Trial, attempt: Attempt | None) -> None:
        with suppress(OSError), self._experiment.lock():
            self._coordinator.sync.close(asked.number, attempt.record if attempt else None)
