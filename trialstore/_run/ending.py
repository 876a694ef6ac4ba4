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
from functools import partial
from typing import TYPE_CHECKING, Any

from trialstore._errors import LockTimeoutError, OwnershipLostError, warn
from trialstore._run.hooks import Referee
from trialstore._signals import Protected, StopSignals
from trialstore._store.claim import Owner
from trialstore._store.trial_dir import POST_MORTEM
from trialstore._torch.distributed import Ranks

if TYPE_CHECKING:
    from trialstore._handles.trial import Trial

Verdict = tuple[str, str | None]  # a status and its reason

_log = logging.getLogger("trialstore")
_threads: dict[Tenure, int] = {}


class Tenure:
    """`owner` is None on every rank but the first."""

    def __init__(self, trial: Trial, referee: Referee, ranks: Ranks) -> None:
        self.owner: Owner | None = None
        self._trial, self._referee, self._ranks = trial, referee, ranks
        self._disk_failed = False
        notice = f"trial {trial.id} will stop at the end of this step"
        self._signals = StopSignals(notice if referee.gives_notice else "", self._note_preemption)

    def _note_preemption(self) -> None:
        if self.owner is not None:
            self.owner.note_preemption()

    def claim(self) -> None:
        self._ranks.lead(self._claim)
        _threads[self] = threading.get_ident()
        if len(set(_threads.values())) > 1:
            warn(
                "Several trials run on threads of this process and share its RNGs, so their "
                "resumes are not exact. Use processes for that."
            )

    def _claim(self) -> None:
        with Protected():
            self.owner = self._trial.storage._fence = self._referee.claim(self._trial._slot)

    def wants_stop(self) -> bool:
        return bool(self._signals.received) or self._referee.wants_stop()

    def record_params(self) -> None:
        if self.owner is not None and self._referee.update(self.owner.record):
            with self.owner.changing() as record:
                self._referee.update(record)

    def notes(self) -> dict[str, Any]:
        """What a checkpoint carries of the record, so that a lost one can be rebuilt."""
        if self.owner is None:
            return {}
        record = self.owner.record
        self._referee.update(record)
        return {"params": record.params, "parent": record.parent, "search": record.search}

    def has_concluded(self, step: int) -> bool:
        """Whether an earlier run came to its end at `step`, or past it."""
        return self._ranks.lead(lambda: self._claimed().record.concluded >= step)

    def _claimed(self) -> Owner:
        assert self.owner is not None
        return self.owner

    @contextmanager
    def writing(self) -> Iterator[None]:
        """An OSError from this block is the store's, not the trial's."""
        try:
            yield
        except OSError:
            self._disk_failed = True
            raise

    def release(self, verdict: Verdict) -> None:
        # Collective, so that no rank goes on, or dies of its signal, before the record is written.
        self._ranks.lead(partial(self._release, *verdict))

    def release_after(
        self, error: BaseException, verdict: Verdict | None, state: Callable[[], Any]
    ) -> None:
        """Nothing that goes wrong in here may hide `error`."""
        if self.owner is None or isinstance(error, OwnershipLostError):
            return
        summary = "".join(traceback.format_exception_only(error)).strip()
        status, reason = verdict or (
            "failed" if self._is_to_blame(error) else "interrupted",
            summary,
        )
        details = None
        if status == "failed":
            details = "".join(traceback.format_exception(error))
            with _logging_failure(f"save the post-mortem state of trial {self._trial.id}"):
                self._trial.storage.save(POST_MORTEM, state())
        with _logging_failure(f"record that trial {self._trial.id} is {status}"):
            self._release(status, reason, details)

    def _is_to_blame(self, error: BaseException) -> bool:
        """The machine's faults are not the trial's: it resumes once they are mended."""
        return isinstance(error, Exception) and not (
            self._signals.received
            or isinstance(error, LockTimeoutError)
            or (isinstance(error, OSError) and self._disk_failed)
            or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        )

    def _release(self, status: str, reason: str | None, details: str | None = None) -> None:
        with self._trial._slot.home.guard():
            with self._claimed().releasing() as record:
                record.status, record.reason, record.traceback = status, reason, details
                if status != "interrupted":
                    record.deaths = 0
                if status not in ("interrupted", "failed"):
                    record.concluded = record.progress.step
                self._referee.update(record)
                self._referee.finish(record)
            self._referee.released(record)

    def close(self, what: str) -> None:
        """Let go, and pass on any signals, as having stopped `what`."""
        try:
            _threads.pop(self, None)
            if self.owner is not None:
                self._trial.storage._fence = None
                self.owner.lease.close()
        finally:
            self._signals.pass_on(what)


@contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("Could not %s: %s", what, error)
