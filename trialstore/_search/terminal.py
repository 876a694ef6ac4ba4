"""Keep a panel below a terminal's output, without losing what any process writes there.

The cursor stays where the output ends, above the panel. A display that leaves it below has to
move up to redraw, and so erases what a worker or a signal handler wrote in the meantime.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

ERASE_BELOW = "\x1b[J"
_DOWN = "\x1bD"
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"


def can_redraw(stream: Any) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def below_the_cursor(panel: str) -> str:
    rows = panel.splitlines()
    # Any scrolling comes first, as it would move the saved place.
    room = f"{_DOWN * len(rows)}\x1b[{len(rows)}A"
    return f"{room}{_SAVE_CURSOR}\n{ERASE_BELOW}" + "\n".join(rows) + _RESTORE_CURSOR


class _Erasing:
    """A stream whose lines take the panel away first, or its remains would show beside them."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(text.replace("\n", ERASE_BELOW + "\n"))
        return len(text)


@contextmanager
def erasing_the_panel() -> Iterator[None]:
    with ExitStack() as stack:
        for stream, redirect in (sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr):
            if can_redraw(stream) and can_redraw(sys.stderr):
                stack.enter_context(redirect(_Erasing(stream)))
        yield
