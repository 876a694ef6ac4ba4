"""A run's hold on its trial and on the stop signals, from the claim to the final status.

The status is written, and the trial is free, before any signal is passed on.
"""

from __future__ import annotations

import errno
import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trialstore._errors import (
    BucketError,
    JournalError,
    LockTimeoutError,
    LostStateError,
    OwnershipLostError,
    RanksApartError,
    SearchSpaceError,
    warn,
)
from trialstore._format.devices import fault_of
from trialstore._ranks.messages import Ranks, is_lost_contact
from trialstore._run.hooks import Hooks
from trialstore._signals import Protected, StopSignals
from trialstore._store.claim import Claim
from trialstore._store.record import FINISHED, Cause, Outcome, Status
from trialstore._store.trial_dir import TrialDir

_log = logging.getLogger("trialstore")
_SETTLED = FINISHED | {Status.PAUSED}
_NO_TRIALS_FAULT = (
    BucketError,
    JournalError,
    LockTimeoutError,
    LostStateError,
    RanksApartError,
    SearchSpaceError,
)
_threads: dict[Owner, int] = {}


class Owner:
    """`claim` is None on every rank but the first."""

    def __init__(self, trial: TrialDir, hooks: Hooks, ranks: Ranks) -> None:
        self.claim: Claim | None = None
        self._trial = trial
        self._hooks = hooks
        self._ranks = ranks
        self._disk_failed = self._signal_followed_death = False
        notice = f"trial {trial.id} will stop at the end of this step"
        self._signals = StopSignals(notice if hooks.gives_notice else "", self._note_preemption)

    def _note_preemption(self) -> None:
        # torchrun answers one rank's death with a SIGTERM to the others. That is no preemption.
        self._signal_followed_death = self._ranks.death() is not None
        if self.claim is not None:
            self.claim.note_preemption()

    def acquire(self) -> TrialDir:
        """Returns rank 0's trial. Another rank may have made up another id, as from its clock."""
        self._ranks.listen()
        if (claimed := self._ranks.lead(self._acquire)) != self._trial.id:
            self._trial = TrialDir(self._trial.experiment, claimed)
        _threads[self] = threading.get_ident()
        if len(set(_threads.values())) > 1:
            warn(
                "Several trials run on threads of this process and share its RNGs, so their "
                "resumes are not exact. Use processes for that."
            )
        return self._trial

    def _acquire(self) -> str:
        with Protected():
            self.claim = self._hooks.claim(self._trial)
        return self._trial.id

    def _claimed(self) -> Claim:
        assert self.claim is not None
        return self.claim

    @property
    def is_signalled(self) -> bool:
        return bool(self._signals.received)

    def wants_stop(self) -> bool:
        return self.is_signalled or self._hooks.wants_stop()

    def record_params(self) -> None:
        if self.claim is not None and self._hooks.add_params(self.claim.record):
            self.claim.note_params()

    def record_info(self) -> dict[str, Any]:
        """What a checkpoint carries of the record, so that a lost one can be rebuilt."""
        if self.claim is None:
            return {}
        self._hooks.add_params(self.claim.record)
        return self.claim.record.for_checkpoint()

    def has_concluded(self, step: int) -> bool:
        """Whether an earlier run came to its end at `step`, or past it."""
        return self._ranks.lead(lambda: self._claimed().record.concluded >= step)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """An OSError from this block is the store's, not the trial's."""
        try:
            yield
        except OSError:
            self._disk_failed = True
            raise

    def release(self, outcome: Outcome) -> None:
        # Collective, so that no rank goes on, or dies of its signal, before the record is written.
        self._ranks.lead(lambda: self._hooks.release(self._claimed(), outcome))

    def leave_as_it_was(self, never_looped: bool, error: BaseException | None) -> bool:
        """After a run that trained nothing, undo the claim if a new status would lose something."""

        def withdraw() -> bool:
            before = self._claimed().before
            is_kept = before.status is Status.COMPLETE or (
                never_looped and (before.status in _SETTLED or (before.progress.step and not error))
            )
            if is_kept:
                self._claimed().withdraw()
            return bool(is_kept)

        if not self._hooks.spares_idle_trials:
            return False
        # After an error, the other ranks may never get here.
        if self._ranks.failure is not None:
            return bool(self.claim and withdraw())
        return self._ranks.lead(withdraw)

    def announce(self, error: BaseException) -> None:
        """Tell the other ranks at once. The first to fail says what becomes of the trial."""
        if self._ranks.size > 1 and self._ranks.failure is None:
            self._ranks.fail(error, self._outcome_of(error))

    def raise_first_cause(self, error: BaseException | None) -> None:
        self._ranks.raise_first_cause(error)

    def release_after(
        self, error: BaseException, outcome: Outcome | None, save_post_mortem: Callable[[], object]
    ) -> None:
        """`outcome` is one that was already decided. Nothing in here may hide `error`."""
        if self.claim is None or isinstance(error, OwnershipLostError):
            return
        if outcome is None:
            first = self._ranks.failure
            outcome = self._outcome_of(error) if first is None else first.outcome
            outcome = outcome or Outcome(Status.INTERRUPTED, Cause.ERROR, _summary(error))
            if outcome.status is Status.FAILED:
                with _logging_failure(f"save the post-mortem state of trial {self._trial.id}"):
                    save_post_mortem()
        with _logging_failure(f"record that trial {self._trial.id} is {outcome.status}"):
            self._hooks.release(self.claim, outcome)

    def _outcome_of(self, error: BaseException) -> Outcome:
        summary = _summary(error)
        if self._ranks.rank:
            summary += f" (on rank {self._ranks.rank})"
        is_preempted = self.is_signalled and not self._signal_followed_death
        if self._ranks.size > 1 and is_lost_contact(error) and not is_preempted:
            reason = str(self._ranks.death() or f"a rank was lost: {summary}")
            return Outcome(Status.INTERRUPTED, Cause.DEATH, reason)
        if not self._is_to_blame(error):
            return Outcome(Status.INTERRUPTED, Cause.ERROR, summary)
        if fault_of(self._hooks.device, error):
            # Another worker can go on with it. As a death, in case the trial is what breaks them.
            return Outcome(Status.INTERRUPTED, Cause.DEVICE, f"its device failed: {summary}")
        details = "".join(traceback.format_exception(error))
        return Outcome(Status.FAILED, Cause.ERROR, summary, details)

    def _is_to_blame(self, error: BaseException) -> bool:
        """The machine's faults are not the trial's: it resumes once they are mended."""
        return isinstance(error, Exception) and not (
            self._signals.received
            or isinstance(error, _NO_TRIALS_FAULT)
            or (self._ranks.size > 1 and isinstance(error, OwnershipLostError))
            or (isinstance(error, OSError) and self._disk_failed)
            or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        )

    def close(self, what: str) -> None:
        """Let go, and pass on any signals, as having stopped `what`."""
        try:
            _threads.pop(self, None)
            if self.claim is not None:
                self.claim.close()
            self._ranks.leave()
        finally:
            self._signals.pass_on(what)


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


@contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("Could not %s: %s", what, error)
