"""The private protocol between schedulers and workers. Schedulers decide, and do no I/O.

Every decision follows from the trials' records alone, so any worker can make the next one, and
a crash between two of them loses nothing.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trialstore._run.run import PAUSED_ITSELF
from trialstore._search import notes
from trialstore._store.record import Record


@dataclass(frozen=True)
class Promote:
    trial: str
    past: int


@dataclass(frozen=True)
class Fork:
    parent: str
    replaces: str
    rung: int
    params: dict[str, Any]


@dataclass(frozen=True)
class Retire:
    trial: str
    reason: str


Action = Promote | Fork | Retire
Rank = tuple[bool, float, int, str]


class Plan(ABC):
    """One worker's view of the search, as one scheduler sees it."""

    def __init__(self, sign: int) -> None:
        self._sign = sign

    @abstractmethod
    def rung_after(self, step: int) -> int: ...

    @abstractmethod
    def observe(self, trial: str, record: Record | None) -> None:
        """A trial has changed, or with None is gone."""

    @abstractmethod
    def passes(self, trial: str, rung: int) -> bool:
        """Whether a running trial that has just reached `rung` goes on without a pause."""

    @abstractmethod
    def next(self, all_started: bool, idle: bool) -> Action | None:
        """What to do before starting a new trial. `idle` says that none is running."""

    def pending(self, record: Record) -> int | None:
        """The lowest rung that the trial has reached with a value, and has not cleared."""
        rung = self.rung_after(notes.get(record, "cleared", 0))
        return rung if next(reversed(record.progress.history), 0) >= rung else None

    def waits_at(self, record: Record) -> int | None:
        held = record.status == "paused" and record.reason != PAUSED_ITSELF
        return self.pending(record) if held and not notes.is_ready(record) else None

    def ranks(self, trial: str, record: Record) -> Iterator[tuple[int, Rank]]:
        """Its place at each rung it has come to, by the first value at or past it. NaN is last."""
        rung, cleared = self.rung_after(0), notes.get(record, "cleared", 0)
        for step, value in record.progress.history.items():
            while step >= rung:
                is_nan = math.isnan(value)
                yield rung, (is_nan, 0 if is_nan else self._sign * value, len(trial), trial)
                if rung > cleared:
                    return
                rung = self.rung_after(rung)


class Scheduler(ABC):
    @abstractmethod
    def _plan(self, sign: int, seed: object) -> Plan: ...
