"""Asynchronous successive halving, by promotion."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from trialstore._checks import check_count
from trialstore._search import notes
from trialstore._store.record import Record
from trialstore.schedulers.base import Action, Plan, Promote, Rank, Scheduler


@dataclass(frozen=True)
class ASHA(Scheduler):
    """Pause trials at `min_steps` times each power of `reduction_factor`, and resume the best.

    A trial goes on from a rung once it is in the top 1 / `reduction_factor` of those that have
    reached it.
    """

    min_steps: int = 1
    reduction_factor: int = 3

    def __post_init__(self) -> None:
        check_count(self.min_steps, "min_steps", 1)
        check_count(self.reduction_factor, "reduction_factor", 2)

    def _plan(self, sign: int, seed: object) -> Plan:
        return _Ladder(sign, int(self.min_steps), int(self.reduction_factor))


class _Ladder(Plan):
    def __init__(self, sign: int, first: int, factor: int) -> None:
        super().__init__(sign)
        self._first, self._factor = first, factor
        # Sorted and kept up to date, so that a decision costs the same however large the search.
        self._reached: dict[int, list[Rank]] = defaultdict(list)
        self._waiting: dict[int, list[Rank]] = defaultdict(list)
        self._entries: dict[str, list[tuple[list[Rank], Rank]]] = {}
        self._ranks: dict[str, dict[int, Rank]] = {}
        self._records: dict[str, Record] = {}

    def rung_after(self, step: int) -> int:
        rung = self._first
        while rung <= step:
            rung *= self._factor
        return rung

    def observe(self, trial: str, record: Record | None) -> None:
        for ranking, rank in self._entries.pop(trial, ()):
            del ranking[bisect_left(ranking, rank)]
        if record is None:
            self._records.pop(trial, None)
            return
        ranks = self._ranks[trial] = dict(self.ranks(trial, record))
        entries = [(self._reached[rung], rank) for rung, rank in ranks.items()]
        if (rung := self.waits_at(record)) in ranks:
            entries.append((self._waiting[rung], ranks[rung]))
        for ranking, rank in entries:
            insort(ranking, rank)
        self._entries[trial], self._records[trial] = entries, record

    def passes(self, trial: str, rung: int) -> bool:
        rank, reached = self._ranks[trial][rung], self._reached[rung]
        return not rank[0] and bisect_left(reached, rank) < len(reached) // self._factor

    def next(self, all_started: bool, idle: bool) -> Action | None:
        for rung, waiting in sorted(self._waiting.items(), reverse=True):
            if waiting and self.passes(trial := waiting[0][-1], rung):
                return Promote(trial, rung)
        return self._finalist() if all_started and idle else None

    def _finalist(self) -> Action | None:
        """A search must end with a complete trial, or the study has no best."""
        if any(record.status == "complete" for record in self._records.values()):
            return None
        for _, reached in sorted(self._reached.items(), reverse=True):
            for is_nan, _, _, trial in reached:
                record = self._records[trial]
                if record.status == "paused" and not is_nan and not self._is_nan_later(trial):
                    waits = self.waits_at(record) is not None
                    return Promote(trial, notes.EVERY_RUNG) if waits else None
        return None

    def _is_nan_later(self, trial: str) -> bool:
        return self._ranks[trial][max(self._ranks[trial])][0]
