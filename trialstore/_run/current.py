"""Know which runs are open in this process, so that ``trialstore.loop`` finds its own."""

from __future__ import annotations

import os
import threading
from typing import Any

from trialstore._errors import warn

_threads: dict[Any, tuple[int, int]] = {}  # each open run's process and thread, oldest first


def _here() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def add(run: Any) -> None:
    _threads[run] = _here()
    if len({thread for thread in _threads.copy().values() if thread[0] == os.getpid()}) > 1:
        warn(
            "Several trials run on threads of this process and share its RNGs, so their "
            "resumes are not exact. Use processes for that."
        )


def remove(run: Any) -> None:
    _threads.pop(run, None)


def innermost() -> Any:
    """The run that this thread entered last and has not left, or None."""
    here = _here()
    return next((run for run, thread in reversed(_threads.copy().items()) if thread == here), None)
