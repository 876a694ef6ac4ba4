"""Crash and preemption resume inside the user's own ``study.optimize``.

Optuna asks and tells here, outside our guard. So a link is kept alive by a lease that lasts as
long as the objective does, and trials to resume are queued ahead of the next ask.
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

from trialstore._backends.posix import liveness
from trialstore._checks import check_count
from trialstore._errors import Interrupted, MisuseError
from trialstore._handles.store import Experiment
from trialstore._search import studies
from trialstore._search.attempt import Attempt, Objective, check_objective
from trialstore._search.coordinator import Desk
from trialstore._search.journal import home_of
from trialstore._search.study_sync import ASKS_UNGUARDED, unguarded_askers
from trialstore._signals import StopSignals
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

    With `seed`, each new trial's RNGs are seeded from it and the trial's id.
    """
    check_objective(objective)
    max_retries = check_count(max_retries, "max_retries", 0)
    seed = None if seed is None else check_count(seed, "seed", 0)
    studies.check_study(study, home_of(experiment), has_scheduler=False)
    return _Resumable(objective, experiment, study, max_retries, seed)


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
        self._objective, self._home, self._seed = objective, experiment._home, seed
        self._study = study
        if studies.is_sqlite(study):
            vars(study).setdefault("ask", studies.OneAskAtATime(study))
        self._desk = Desk(self._home, study, max_retries)
        with self._home.guard():
            self._refuse_to_share_sqlite()
            self._desk.open()
            self._desk.enqueue_ready()
            self._desk.forget_dead_askers()
            self._take_lease()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resumable, self._arguments

    def _take_lease(self) -> None:
        self._pid, self._lease = os.getpid(), self._home.leases.lease()
        weakref.finalize(self, self._lease.close)
        self._lease.folder.append_log(ASKS_UNGUARDED, b"", end=None, durable=False)

    def _refuse_to_share_sqlite(self) -> None:
        for token in unguarded_askers(self._home) if studies.is_sqlite(self._study) else ():
            holder = liveness.holder_of(token)
            if holder and not holder.is_this_process and self._home.leases.is_held(token):
                raise MisuseError(
                    f"{self._home.folder.label} is already being searched by {holder}, and on "
                    "SQLite study.optimize can hand one trial to two processes. Use "
                    "trialstore.optimize(..., study=study), or a journal or PostgreSQL."
                )

    def __call__(self, link: optuna.Trial) -> Any:
        signals = StopSignals()
        attempt = None
        try:
            try:
                if (attempt := self._take_up(link)) is not None:
                    if signals.received:
                        attempt.owner.withdraw()
                    else:
                        attempt.run(self._objective)
            finally:
                self._pass_on(signals, link, attempt)
        except BaseException as error:
            if not isinstance(error, Exception | KeyboardInterrupt):
                self._close(link, attempt)  # Optuna would leave it RUNNING
            elif isinstance(error, Interrupted):
                with suppress(RuntimeError):
                    link.study.stop()  # in case its caller catches every exception
            raise
        if attempt is None or attempt.record is None:
            _log.warning(
                "Optuna trial %d is skipped: its trial is not waiting to run.", link.number
            )
            return math.nan  # ends it as FAIL without raising
        if attempt.record.status in ("paused", "pruned"):
            raise optuna.TrialPruned(f"Trial {attempt.owner.slot.id}: {attempt.record.reason}.")
        return attempt.record.value if attempt.record.result else math.nan

    def _take_up(self, link: optuna.Trial) -> Attempt | None:
        with ExitStack() as undo:
            with self._home.guard():
                if self._pid != os.getpid() or not self._home.leases.is_held(self._lease.token):
                    self._take_lease()  # after a fork, or a freeze that outlasted the old one
                self._desk.roster.refresh()
                if (owner := self._desk.claim(link, None, self._lease.token)) is not None:
                    undo.callback(owner.withdraw)
                self._desk.sweep()
                self._desk.enqueue_ready()
            undo.pop_all()
        if owner is None:
            return None
        attempt = Attempt(self._desk, link, owner)
        attempt.seed = None if self._seed is None else rng.derive_seed(self._seed, owner.slot.id)
        return attempt

    def _pass_on(self, signals: StopSignals, link: optuna.Trial, attempt: Attempt | None) -> None:
        signals.close()
        if any(signal.getsignal(signum) == signal.SIG_DFL for signum in signals.received):
            self._close(link, attempt)  # the process is about to end
        signals.pass_on(f"the search in {self._home.folder.label}")

    def _close(self, link: optuna.Trial, attempt: Attempt | None) -> None:
        with suppress(OSError), self._home.guard():
            self._desk.links.close(link.number, attempt.record if attempt else None)
