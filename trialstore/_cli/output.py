"""Print. What comes from a store is text, never markup or terminal codes."""

import csv
import io
import json
import math
import sys
import threading
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from trialstore import _tables
from trialstore._backends import traffic
from trialstore._errors import hide_passwords
from trialstore._errors import plain as plain
from trialstore._units import format_size


def say(text: str = "") -> None:
    """Print lines to stdout, with escapes for what it can't encode or a terminal would obey."""
    text = "\n".join(map(plain, text.split("\n")))
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def note(text: str) -> None:
    """Print a warning or an error to stderr."""
    print(plain(hide_passwords(text)), file=sys.stderr)


def confirm(question: str) -> bool:
    """Ask a question. No answer, as from a script, is a no."""
    print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")


def in_flags(text: str) -> str:
    """Put the library's advice in the words of the command line."""
    text = text.replace("allow_pickle=True", "--allow-pickle")
    return text.replace("which include_paused", "which --include-paused")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int]) -> None:
    say(_tables.table([header, *rows], left))


def number(value: Any) -> str:
    """Format a number, or a list of them, for a table. None is a dash."""
    if isinstance(value, list | tuple):
        return ", ".join(map(number, value))
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def count(n: int, noun: str) -> str:
    return f"{n} {noun}{'' if n == 1 else 's'}"


def _finite(value: Any) -> Any:
    """Return `value` with None for each NaN and infinity in it."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> Any:
    """Return a CSV cell. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if value is None or isinstance(value, int | float):
        return value
    text = json.dumps(value) if isinstance(value, list | tuple | dict) else str(value)
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_formula + plain(text)


def say_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    say(text.getvalue().removesuffix("\n"))


def _as_json(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else vars(value)


def say_json(report: Any) -> None:
    """Print strict JSON, with null for NaN and the infinities. A dataclass becomes an object."""
    text = json.dumps(report, default=_as_json)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(_finite(json.loads(text)))
    print(text, flush=True)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on a terminal. It pulses until told how much is done, of how much.

    Beside it stand the bytes that have gone to a server, and come from it.
    """
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=None)
        moved = [0, 0]
        mutex = threading.Lock()

        def note(sent: int, received: int) -> None:
            with mutex:
                moved[:] = moved[0] + sent, moved[1] + received
                up, down = map(format_size, moved)
                bar.update(task, description=f"{doing}: {up} up, {down} down")

        with traffic.watching(note):
            yield lambda done, total: bar.update(task, completed=done, total=total)
