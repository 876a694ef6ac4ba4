"""`step_timeout`: end a worker that hangs, and record where.

faulthandler's timer is a thread in C that needs neither the GIL nor a signal. It writes the stacks
to a file that the worker's parent holds, and ends the process.
"""

from __future__ import annotations

import faulthandler
import json
import logging
import os
import re
import tempfile
import time
from contextlib import suppress

from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import LONGEST_TRACEBACK, Cause, Record, Status, storable
from trialstore._store.trial_dir import TrialDir

_GRACE = 5.0  # for the timer, before the parent takes it that the whole process is frozen


class Watchdog:
    """The timer in a worker, which ends its process if the objective takes too long."""

    def __init__(self, path: str, seconds: float) -> None:
        import torch

        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._seconds = seconds
        os.unlink(path)
        # A process's first optimizer imports for seconds. That is start-up, not the objective.
        torch.optim.SGD([torch.zeros(1)], lr=0).step()

    def watch(self, trial: str, doing: str | None) -> None:
        """Start the time anew for what a trial is `doing`, or with None stop it."""
        faulthandler.cancel_dump_traceback_later()
        os.ftruncate(self._fd, 0)
        if doing is not None:
            os.write(self._fd, json.dumps([trial, doing]).encode() + b"\n")
            faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._fd)


class HangReport:
    """What a worker's parent learns from its watchdog: whether it hung, and where."""

    def __init__(self, seconds: float) -> None:
        self._fd, self.path = tempfile.mkstemp(prefix="trialstore-hang-")
        self._seconds = seconds
        self._was_frozen = False

    def is_overdue(self) -> bool:
        """Whether the worker is so frozen that not even its timer has ended it."""
        status = os.fstat(self._fd)
        self._was_frozen |= bool(
            status.st_size and time.time() > status.st_mtime + self._seconds + _GRACE
        )
        return self._was_frozen

    def close(self, experiment: ExperimentDir) -> None:
        """Clear up after the worker's end. If it hung, log that, and put it in the record."""
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        with open(self._fd, errors="replace") as file:
            first = file.readline()
            stacks = file.read()
        if not (first and (stacks or self._was_frozen)):
            return
        trial, doing = json.loads(first)
        reason = f"it hung {doing}, for over step_timeout={self._seconds:g} s"
        # The main thread comes last, and its innermost frame first.
        if frame := re.search('File (".*)', stacks.rpartition("\nThread ")[2]):
            reason += f", at {frame[1]}"
        logging.getLogger("trialstore").warning("Trial %s's worker was killed: %s", trial, reason)

        def explain(record: Record) -> None:
            is_failed = record.status is Status.FAILED  # another worker was quicker to see it
            record.reason = f"{record.reason}; {reason}" if is_failed else reason
            record.traceback = storable(stacks, LONGEST_TRACEBACK)

        def write(guard: object) -> None:
            if directory.settle().cause is Cause.DEATH:
                directory.update(explain)

        directory = TrialDir(experiment, trial)
        experiment.transact(write)
