"""What tells one worker of a call from another. It imports nothing slow."""

from __future__ import annotations

from dataclasses import dataclass

from trialstore._errors import DeviceFailedError
from trialstore._signals import StopSignals


class DeviceGoneError(DeviceFailedError):
    """A device has failed, and a new process can't use it either."""


@dataclass(frozen=True)
class WorkerSpec:
    """Who one worker is, and how it is run.

    Attributes:
        index: Its position among the call's workers, which picks its device.
        caller: The token of its caller's lease. It works for as long as that is held.
        is_apart: Whether it is in another process than its caller.
        is_alone: Whether the call has no other worker.
        follows_a_fault: Whether it replaces a process that could use its device no more.
        hang_file: Under `step_timeout`, where its watchdog writes.
        signals: Its process's stop signals, if the process is its own.
    """

    index: int
    caller: str
    is_apart: bool = False
    is_alone: bool = False
    follows_a_fault: bool = False
    hang_file: str | None = None
    signals: StopSignals | None = None
