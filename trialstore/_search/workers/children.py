"""Signal and wait for child processes.

A child may be reaped behind our back: by another thread, or by the kernel when the program ignores
SIGCHLD. Its id is then gone at any moment, and ``is_alive()`` may stay true for ever.
"""

from __future__ import annotations

import os
import signal
import time
from typing import Any


def send(process: Any, signum: int) -> bool:
    """False if it has ended."""
    if not process.is_alive():
        return False
    try:
        os.kill(process.pid, signum)
    except ProcessLookupError:
        return False
    return True


def is_running(process: Any) -> bool:
    return send(process, 0)


def end(process: Any, patience: float) -> str:
    """Wait for it, kill it after `patience` seconds, and say how it ended."""
    deadline = time.monotonic() + patience
    while send(process, signal.SIGKILL if time.monotonic() > deadline else 0):
        time.sleep(0.01)
    return "an unknown exit code" if process.exitcode is None else f"exit code {process.exitcode}"
