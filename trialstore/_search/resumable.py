"""Crash and preemption resume inside the user's own ``study.optimize``.

Optuna asks and tells here, outside our guard. So a row is shown to be in use by a lease that lasts
as long as the wrapped objective does, and the rows of trials to resume go back into Optuna's queue.
"""

from __future__ import annotations

import logging
import math
import os
import signal
import weakref
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import optuna

from trialstore._backends import tokens
from trialstore._checks import check_count
from trialstore._errors import Interrupted, LostStateError, MisuseError, OwnershipLostError
from trialstore._format.devices import is_assertion
from trialstore._handles.store import Experiment, directory_of
from trialstore._search.objective import Objective, check_objective, code_of
from trialstore._search.plan.coordinator import Coordinator, Taken
from trialstore._search.study import checks, optuna_private
from trialstore._search.study.row_index import ASKS_UNGUARDED, unguarded_askers
from trialstore._search.workers.attempt import Attempt
from trialstore._signals import StopSignals
from trialstore._store import provenance
from trialstore._store.record import Cause, Outcome, Record, Status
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
    """Wrap an objective for ``study.optimize``, which then first resumes dead trials.

    Args:
        objective: As for `optimize`.
        experiment: Where the trials are kept.
        study: The one whose ``optimize`` will call the result.
        max_retries: A trial that kills its worker more often than this, without progress, fails.
        seed: Seeds each new trial's RNGs, together with the trial's id.

    Returns:
        A plain ``objective(trial)``.

    Raises:
        MisuseError: The study can't take part, as with another direction.
    """
    check_objective(objective)
    max_retries = check_count(max_retries, "max_retries", 0)
    seed = None if seed is None else check_count(seed, "seed", 0)
    checks.check_study(study, directory_of(experiment), has_scheduler=False)
    return _Resumable(objective, experiment, study, max_retries, seed)


class _Resumable:
    """The objective that `resumable` returns. Each call is one attempt at the row that it gets."""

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
        self._study = study
        self._max_retries = max_retries
        self._seed = seed
        self._stop_requests = StopRequests(self._experiment)
        self._ran = provenance.look(*code_of(objective))
        if optuna_private.is_sqlite(study):
            vars(study).setdefault("ask", optuna_private.OneAskAtATime(study))
        self._open()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resumable, self._arguments

    def _open(self) -> None:
        """Queue what is to be resumed. It starts over if it was frozen, and lost the guard."""
        while True:
            self._coordinator = Coordinator(
                self._experiment, self._study, self._max_retries, ran=self._ran
            )
            try:
                with self._experiment.lock():
                    self._refuse_to_share_sqlite()
                    self._coordinator.open()
                    self._coordinator.enqueue_ready()
                    self._forget_dead_askers()
                    self._take_lease()
                return
            except OwnershipLostError as error:
                _log.warning("%s", error)

    def _forget_dead_askers(self) -> None:
        for token in unguarded_askers(self._experiment):
            if not self._experiment.leases.is_held(token):
                self._experiment.leases.revoke(token)

    def _take_lease(self) -> None:
        self._pid = os.getpid()
        self._lease = self._experiment.leases.lease()
        weakref.finalize(self, self._lease.close)
        note = self._experiment.lease_note(self._lease.token, ASKS_UNGUARDED)
        self._experiment.folder.commit([note])

    def _refuse_to_share_sqlite(self) -> None:
        if not optuna_private.is_sqlite(self._study):
            return
        for token in unguarded_askers(self._experiment):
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
                attempt = self._take_up(asked)
                if attempt is not None and signals.received:
                    attempt.claimed.withdraw()
                elif attempt is not None:
                    attempt.run(self._objective)
            finally:
                self._pass_on(signals, attempt)
        except BaseException as error:
            self._after_error(asked, attempt, error)
            raise
        if attempt is not None:
            self._show_status(attempt)
        if self._stop_requests.is_made():
            _stop_optimizing(asked.study)
            self._stop_requests = StopRequests(self._experiment)  # a later call goes on
            with self._experiment.lock():
                self._coordinator.enqueue_ready(ending=asked.number)
        if attempt is None or attempt.record is None:
            _log.warning(
                "Optuna trial %d is skipped: its trial is not waiting to run.", asked.number
            )
            return math.nan  # ends it as FAIL without raising
        return self._answer(attempt.trial_id, attempt.record)

    def _answer(self, trial: str, record: Record) -> Any:
        """Return or raise what makes Optuna finish the row as the record says."""
        if record.search_state.extended:
            with self._experiment.lock():
                self._coordinator.follow(trial)
        if record.status in (Status.PAUSED, Status.PRUNED):
            raise optuna.TrialPruned(f"Trial {trial}: {record.reason}.")
        return record.value if record.status is Status.COMPLETE else math.nan

    def _take_up(self, asked: optuna.Trial) -> Attempt | None:
        """The attempt at a row's trial, or None if that trial is not waiting to run."""
        with ExitStack() as undo:  # leaving the guard delivers signals, whose handlers may raise
            with self._experiment.lock():
                leases = self._experiment.leases
                if self._pid != os.getpid() or not leases.is_held(self._lease.token):
                    self._take_lease()  # after a fork, or a freeze that outlasted the old one
                claim = self._coordinator.claim_asked(asked, self._lease.token)
                if claim is not None:
                    undo.callback(self._settle_row, asked)
                    undo.callback(claim.withdraw)
                self._coordinator.enqueue_ready()
            undo.pop_all()
        if claim is None:
            return None
        seed = None if self._seed is None else rng.derive_seed(self._seed, claim.trial.id)
        return Attempt(self, self._coordinator, Taken(asked, claim), seed=seed)

    def _pass_on(self, signals: StopSignals, attempt: Attempt | None) -> None:
        signals.close()
        is_fatal = any(signal.getsignal(signum) == signal.SIG_DFL for signum in signals.received)
        if is_fatal and attempt is not None:
            self._settle_row(attempt.asked)
        signals.pass_on(f"the search in {self._experiment.folder.label}")

    def _after_error(
        self, asked: optuna.Trial, attempt: Attempt | None, error: BaseException
    ) -> None:
        """See to the row, and to ``study.optimize``, before an error reaches Optuna."""
        record = attempt.record if attempt is not None else None
        lost_its_device = record is not None and (
            record.cause is Cause.DEVICE or is_assertion(error)
        )
        if lost_its_device or isinstance(error, Interrupted | LostStateError):
            _stop_optimizing(asked.study)  # in case its caller catches every exception
        if attempt is None:
            return
        if attempt.claimed.was_replaced or isinstance(error, OwnershipLostError):
            if isinstance(error, Exception | KeyboardInterrupt):
                self._coordinator.give_up_row(asked)
        elif isinstance(error, Exception | KeyboardInterrupt):
            with suppress(Exception):  # it must not hide the first error
                self._show_status(attempt)
        else:  # Optuna lets such an error pass, and does not finish the row
            self._settle_row(asked)

    def _show_status(self, attempt: Attempt) -> None:
        if attempt.record is not None:
            with self._experiment.lock():
                self._coordinator.show_status(attempt.asked, attempt.record)

    def _settle_row(self, asked: optuna.Trial) -> None:
        with suppress(OSError), self._experiment.lock():
            self._coordinator.settle_row(asked)

    # What an attempt asks of its runner

    def must_stop(self) -> bool:
        return self._stop_requests.is_made()

    def watch(self, trial: str, doing: str | None) -> None:
        pass

    def releasing(self, attempt: Attempt, outcome: Outcome) -> AbstractContextManager[None]:
        return nullcontext()


def _stop_optimizing(study: optuna.Study) -> None:
    with suppress(RuntimeError):  # the objective was called outside study.optimize
        study.stop()
