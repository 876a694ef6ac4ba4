"""Print. What comes from a store is text, never markup or terminal codes."""

import json
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from trialstore import _tables


def plain(text: str) -> str:
    """On one line, with escapes for whatever a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str = "") -> None:
    text, encoding = "\n".join(map(plain, text.split("\n"))), sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr)


def in_flags(text: str) -> str:
    """The library's advice, in the words of the command line."""
    text = text.replace("allow_pickle=True", "--allow-pickle")
    return text.replace("which include_paused", "which --include-paused")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int]) -> None:
    say(_tables.table([header, *([plain(cell) for cell in row] for row in rows)], left))


def number(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(number, value))
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def count(n: int, noun: str) -> str:
    return f"{n} {noun}{'' if n == 1 else 's'}"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_json(report: Any) -> None:
    """Strict JSON, with null for NaN and the infinities. A dataclass becomes an object."""
    text = json.dumps(report, default=vars)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(_finite(json.loads(text)))
    print(text, flush=True)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. It pulses until told how much is done, of how much."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
