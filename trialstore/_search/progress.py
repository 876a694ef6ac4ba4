"""Show a search as it goes: a live display on a terminal, plain lines anywhere else.

It reads the store, without locks, so it shows every host's trials.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from trialstore._checks import natural
from trialstore._errors import TrialStoreError, plain
from trialstore._handles.store import Experiment, directory_of
from trialstore._search import terminal
from trialstore._search.index import Index
from trialstore._search.plan.step_budget import steps_trained
from trialstore._store.record import Record, Status
from trialstore._store.trial_dir import TrialDir, best_of, trials_in
from trialstore._units import format_size

_INTERVAL = 0.25
_MOST_RUNGS = 8


def say(line: str) -> None:
    """Tell the user one thing about the search, on stderr."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):  # it may be closed
            print(f"trialstore: {plain(line)}", file=sys.stderr, flush=True)


class _Watcher:
    """What the display knows of a search, and the text that it makes of that."""

    def __init__(
        self, experiment: Experiment, n_trials: int | None, step_budget: int | None
    ) -> None:
        self._experiment = experiment
        self._n_trials = n_trials
        self._step_budget = step_budget
        self._index = Index(
            directory_of(experiment), partial(TrialDir.current, repair=False), self._observe
        )
        self._seen: dict[str, tuple[Status, int]] = {}
        self._news: dict[str, str] = {}
        self._best = ""
        self._size = ""
        self._measure_at = 0.0
        self._measured: dict[str, tuple[Status, int]] | None = None
        self._index.refresh()
        self._news.clear()

    def _observe(self, trial: str, record: Record | None) -> None:
        if record is None:
            return
        progress = record.progress
        now = record.status, progress.step
        if self._seen.get(trial) != now and record.status not in (Status.NEW, Status.RUNNING):
            value = f", value {record.value:.6g}" if isinstance(record.value, float) else ""
            self._news[trial] = f"trial {trial} {record.status} at step {progress.step}{value}"
        self._seen[trial] = now

    def look(self, measure: bool) -> None:
        """Read what has changed. With `measure`, also find the size and the best checkpoint."""
        self._index.refresh(again=True)
        if measure:
            start = time.monotonic()
            usage = self._experiment.usage()
            size = format_size(usage.disk_bytes or usage.memory_bytes)
            self._size = f"{size} {directory_of(self._experiment).folder.medium}"
            self._best = self._describe_best()
            self._measured = dict(self._seen)
            self._measure_at = start + max(1, 50 * (time.monotonic() - start))

    def _describe_best(self) -> str:
        """The checkpoint that `Experiment.best` gives, in words."""
        directory = directory_of(self._experiment)
        # Not through the handle, which would wait for the saves that run in the background.
        best = best_of(trials_in(directory), directory.settings().directions)
        if best is None:
            return ""
        record = self._index.records.get(best.trial)
        notes = [f"trial {best.trial}", f"step {best.step}"]
        if record is not None and not record.is_feasible:
            notes.append("infeasible")
        if record is not None and len(record.values) > 1:
            notes.append("by the first objective")
        return f"{best.value:.6g} ({', '.join(notes)})"

    def is_measure_due(self) -> bool:
        """Whether to measure again. That walks every folder, so it gets a fiftieth of the time."""
        return time.monotonic() >= self._measure_at and self._seen != self._measured

    def _steps(self) -> int:
        records = *self._index.records.values(), *self._index.deleted.values()
        return sum(map(steps_trained, records))

    def _facts(self) -> dict[str, str]:
        """What the display says of the search, by heading."""
        records = self._index.records.values()
        statuses = Counter(record.status for record in records)
        counts = ", ".join(f"{statuses[s]} {s}" for s in Status if statuses[s])
        rungs = Counter(rung for record in records for rung in record.search_state.rungs)
        shown = sorted(rungs.items())[-_MOST_RUNGS:]
        started = str(len(self._index.configurations))
        started += "" if self._n_trials is None else f"/{self._n_trials}"
        facts = {
            "trials": f"{started} ({counts})" if counts else started,
            "steps": "" if self._step_budget is None else f"{self._steps()}/{self._step_budget}",
            "rungs": ", ".join(f"{count} at step {rung}" for rung, count in shown),
            "best": self._best,
            "size": self._size,
        }
        return {name: text for name, text in facts.items() if text}

    def lines(self, last: bool) -> list[str]:
        """A line for each trial that has stopped since the last call, and at `last` a summary."""
        lines = [self._news.pop(trial) for trial in sorted(self._news, key=natural)]
        if last:
            lines.append("; ".join(f"{name} {text}" for name, text in self._facts().items()))
        return lines

    def panel(self, stream: Any) -> str:
        """The live display, drawn for that terminal."""
        from rich.console import Console
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold")
        limits = (
            (len(self._index.configurations), self._n_trials),
            (self._steps(), self._step_budget),
        )
        share = max(used / max(total, 1) for used, total in limits if total is not None)
        bar = ProgressBar(1, share, width=40)
        grid.add_row(Text(plain(f"{self._experiment.task}/{self._experiment.name}")), bar)
        for name, text in self._facts().items():
            grid.add_row(name, Text(plain(text)))
        console = Console(file=stream)
        with console.capture() as captured:
            console.print(grid)
        return captured.get()


@contextmanager
def showing(
    experiment: Experiment, n_trials: int | None, step_budget: int | None
) -> Iterator[None]:
    """Show the experiment's search on stderr for the length of the block."""
    watcher = _Watcher(experiment, n_trials, step_budget)
    done = threading.Event()
    stream = sys.stderr
    is_live = terminal.can_redraw(sys.stderr)

    def show(last: bool = False) -> None:
        # The workers report a fault in the store; the display must not add to it.
        with suppress(OSError, ValueError, TrialStoreError):
            watcher.look(measure=last or (is_live and watcher.is_measure_due()))
            text = "".join(f"trialstore: {plain(line)}\n" for line in watcher.lines(last))
            if is_live:
                panel = watcher.panel(stream)
                text = terminal.ERASE_BELOW + panel if last else terminal.below_the_cursor(panel)
            if text and stream is not None:
                stream.write(text)
                stream.flush()

    def follow() -> None:
        while not done.wait(_INTERVAL):
            show()

    with terminal.erasing_the_panel():
        thread = threading.Thread(target=follow, name="trialstore-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            show(last=True)
