"""Signal and wait for child processes, and let a worker's own children have the script's code.

A child may be reaped behind our back: by another thread, or by the kernel when the program ignores
SIGCHLD. Its id is then gone at any moment, and ``is_alive()`` may stay true for ever.
"""

from __future__ import annotations

import os
import pickle
import signal
import time
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any


def send(process: Any, signum: int) -> bool:
    """Send a child a signal. Returns False if it has ended."""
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
    """Wait for a child, kill it after `patience` seconds, and say how it ended."""
    deadline = time.monotonic() + patience
    while send(process, signal.SIGKILL if time.monotonic() > deadline else 0):
        time.sleep(0.01)
    return "an unknown exit code" if process.exitcode is None else f"exit code {process.exitcode}"


def send_the_script_by_value() -> None:
    """Have multiprocessing pickle the script's classes and functions whole, in this process.

    They came to a worker by value, so no name leads to them. Yet a DataLoader that does not fork
    pickles its data set for its own workers, and those pickle each batch.
    """
    ForkingPickler.reducer_override = _reduce_the_script  # type: ignore[method-assign]


def _reduce_the_script(self: object, value: Any, /) -> Any:
    if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
        import cloudpickle

        return _load_from_the_script, (cloudpickle.dumps(value),)
    return NotImplemented


def _load_from_the_script(pickled: bytes) -> Any:
    send_the_script_by_value()
    return pickle.loads(pickled)
