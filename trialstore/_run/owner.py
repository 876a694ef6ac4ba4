"""A run's ownership of its trial, from the claim to the final status."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from trialstore._errors import LostStateError, OwnershipLostError
from trialstore._run.hooks import Hooks
from trialstore._signals import Protected
from trialstore._store.claim import Claim
from trialstore._store.record import FINISHED, Outcome, Record, Status
from trialstore._store.trial_dir import TrialDir

_log = logging.getLogger("trialstore")
_SETTLED = FINISHED | {Status.PAUSED}


class Past(NamedTuple):
    """What a run needs to know of the trial's earlier runs."""

    concluded: int  # the step at which one last came to its end, by a pause or otherwise
    loops: int  # the most loops that one has begun
    is_fork: bool
    extended: int  # the step at which it was complete, and then enqueued
    was_finished: bool


class Owner:
    """The part of a run that holds no claim, and so writes nothing, as on every rank but the first.

    `Claimant` is the owner that does.
    """

    def note_preemption(self) -> None:
        """A stop signal has come. If the kill follows before the step ends, that is no fault."""

    def record_loop(self, index: int) -> None:
        """A loop starts. Show readers the trial's parameters, and count the loop."""

    def record_info(self) -> dict[str, Any]:
        """What a checkpoint carries of the record, so that a lost one can be rebuilt."""
        return {}

    def release(self, outcome: Outcome) -> None:
        """Give the trial its final status."""

    def release_after(
        self, error: BaseException, outcome: Outcome, save_post_mortem: Callable[[], object]
    ) -> None:
        """As `release`, after an error, which nothing in here may hide."""

    def withdraw_if_idle(self, never_looped: bool, error: BaseException | None) -> bool:
        """After a run that trained nothing, undo the claim if a new status would lose something."""
        return False

    def withdraw(self) -> None:
        """Undo the claim."""

    def close(self) -> None:
        """Let go. Without a release, this leaves the trial interrupted."""


class Claimant(Owner):
    """The owner that holds the claim on the trial.

    Raises:
        TrialBusyError: The trial has another live owner.
    """

    def __init__(self, trial: TrialDir, hooks: Hooks) -> None:
        self._hooks = hooks
        self._has_saved = False
        self.claim: Claim = hooks.claim(trial)

    def past(self) -> Past:
        record = self.claim.record
        return Past(
            concluded=record.concluded,
            loops=record.loops,
            is_fork=record.parent is not None,
            extended=record.search_state.extended,
            was_finished=self.claim.before.status in (Status.COMPLETE, Status.PRUNED),
        )

    def note_preemption(self) -> None:
        self.claim.note_preemption()

    def record_loop(self, index: int) -> None:
        def count(record: Record) -> None:
            record.loops = index + 1
            record.last_step = None

        if index and index >= self.claim.record.loops:
            with Protected():
                self.claim.update(count)
        if self._hooks.add_params(self.claim.record):
            self.claim.note_params()

    def record_info(self) -> dict[str, Any]:
        self._has_saved = True
        self._hooks.add_params(self.claim.record)
        return self.claim.record.for_checkpoint()

    def release(self, outcome: Outcome) -> None:
        self._hooks.release(self.claim, outcome)

    def release_after(
        self, error: BaseException, outcome: Outcome, save_post_mortem: Callable[[], object]
    ) -> None:
        if isinstance(error, OwnershipLostError):
            return
        trial = f"trial {self.claim.trial.id}"
        before = self.claim.before
        if isinstance(error, LostStateError) and not self._has_saved:
            if self._hooks.spares_idle_trials:
                self.withdraw()
                return
            if before.status is Status.PAUSED:
                outcome = Outcome(before.status, before.cause, before.reason)
        if outcome.status is Status.FAILED:
            with _logging_failure(f"save the post-mortem state of {trial}"):
                save_post_mortem()
        with _logging_failure(f"record that {trial} is {outcome.status}"):
            self.release(outcome)

    def withdraw_if_idle(self, never_looped: bool, error: BaseException | None) -> bool:
        before = self.claim.before
        has_more_to_lose = before.status in _SETTLED or (before.progress.step > 0 and not error)
        is_withdrawn = before.status is Status.COMPLETE or (never_looped and has_more_to_lose)
        if is_withdrawn:
            self.withdraw()
        return is_withdrawn

    def withdraw(self) -> None:
        self.claim.withdraw()

    def close(self) -> None:
        self.claim.close()


@contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("Could not %s: %s", what, error)
