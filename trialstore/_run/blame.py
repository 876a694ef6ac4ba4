"""Decide whose fault an error is, and so what becomes of the trial.

The machine's faults are not the trial's: it is only interrupted, and resumes once they are mended.
"""

from __future__ import annotations

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trialstore._errors import (
    BucketError,
    JournalError,
    LockTimeoutError,
    LostStateError,
    RanksApartError,
    SearchSpaceError,
)
from trialstore._format.devices import fault_of, is_assertion, spoils_the_process
from trialstore._signals import StopSignals
from trialstore._store.record import Cause, Outcome, Status

_NO_TRIALS_FAULT = (
    BucketError,
    JournalError,
    LockTimeoutError,
    LostStateError,
    RanksApartError,
    SearchSpaceError,
)
# The modules that check how a job was launched. Their errors are of plain, built-in types.
_LAUNCH_CHECKERS = (
    "lightning.fabric.plugins.environments.",
    "lightning_fabric.plugins.environments.",
    "torch.distributed.rendezvous",
)


def _is_of_the_launch(error: BaseException) -> bool:
    """Whether the job was launched wrongly, as with ``srun -n2`` for ``--ntasks-per-node=2``."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(str(f.f_globals.get("__name__")).startswith(_LAUNCH_CHECKERS) for f in frames)


def summary_of(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


class Blame:
    """What one run knows that bears on whose fault an error is."""

    def __init__(self, device: Any, signals: StopSignals) -> None:
        self._device = device
        self._signals = signals
        self._has_store_failed = False

    @contextmanager
    def using_store(self) -> Iterator[None]:
        """An OSError from this block is the store's, not the trial's."""
        try:
            yield
        except OSError:
            self._has_store_failed = True
            raise

    def outcome_of(
        self, error: BaseException, where: str = "", tries_device: bool = True
    ) -> Outcome:
        """The trial's status after `error`.

        Args:
            where: Is added to the reason.
            tries_device: Whether to wait for the device, to see if it still works.
        """
        summary = summary_of(error) + where
        if not self._is_trials_fault(error):
            return Outcome(Status.INTERRUPTED, Cause.ERROR, summary)
        is_spoilt = fault_of(self._device, error) if tries_device else spoils_the_process(error)
        # A trial that trips a kernel's assertion would do so on any other worker too.
        if is_spoilt and not is_assertion(error):
            # Another worker can go on with it. As a death, in case the trial is what breaks them.
            return Outcome(Status.INTERRUPTED, Cause.DEVICE, f"its device failed: {summary}")
        details = "".join(traceback.format_exception(error))
        return Outcome(Status.FAILED, Cause.ERROR, summary, details)

    def _is_trials_fault(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or isinstance(error, _NO_TRIALS_FAULT):
            return False
        if self._signals.received or (isinstance(error, OSError) and self._has_store_failed):
            return False
        if _is_of_the_launch(error):
            return False
        return getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
