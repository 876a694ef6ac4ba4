"""The private protocol between schedulers and workers. Schedulers decide, and do no I/O.

Every decision follows from the trials' records alone, so any worker can make the next one, and
a crash between two of them loses nothing.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from trialstore._store.record import Record, SearchState, Status


@dataclass(frozen=True)
class TrialView:
    """What a scheduler may know of a trial."""

    id: str
    status: Status
    step: int
    value: float | None  # the last that it reported
    history: Mapping[int, float]
    last_reported: int  # the step of `value`, or 0
    params: Mapping[str, Any]
    is_held: bool  # it is paused until a scheduler says otherwise
    search: SearchState

    @classmethod
    def of(cls, trial: str, record: Record) -> TrialView:
        progress = record.progress
        return cls(
            id=trial,
            status=record.status,
            step=progress.step,
            value=progress.value,
            history=MappingProxyType(progress.history),
            last_reported=next(reversed(progress.history), 0),
            params=MappingProxyType(record.params),
            is_held=record.status is Status.PAUSED
            and not (record.paused_itself or record.is_ready),
            search=record.search_state,
        )


EVERY_RUNG = 2**53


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
    def observe(self, trial: str, view: TrialView | None) -> None:
        """A trial has changed, or with None is gone."""

    @abstractmethod
    def passes(self, trial: str, rung: int) -> bool:
        """Whether a running trial that has just reached `rung` goes on without a pause."""

    @abstractmethod
    def next(self, all_started: bool, idle: bool) -> Action | None:
        """What to do before starting a new trial. `idle` says that none is running."""

    def pending(self, view: TrialView) -> int | None:
        """The lowest rung that the trial has reached with a value, and has not cleared."""
        rung = self.rung_after(view.search.cleared)
        return rung if view.last_reported >= rung else None

    def waits_at(self, view: TrialView) -> int | None:
        return self.pending(view) if view.is_held else None

    def ranks(self, view: TrialView) -> Iterator[tuple[int, Rank]]:
        """Its place at each rung it has come to, by the first value at or past it. NaN is last."""
        rung, cleared, trial = self.rung_after(0), view.search.cleared, view.id
        for step, value in view.history.items():
            while step >= rung:
                is_nan = math.isnan(value)
                yield rung, (is_nan, 0 if is_nan else self._sign * value, len(trial), trial)
                if rung > cleared:
                    return
                rung = self.rung_after(rung)


class Scheduler(ABC):
    @abstractmethod
    def _plan(self, sign: int, seed: object) -> Plan: ...


def new_plan(scheduler: Scheduler, sign: int, seed: object) -> Plan:
    return scheduler._plan(sign, seed)  # noqa: SLF001
