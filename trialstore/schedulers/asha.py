"""Asynchronous successive halving, by promotion."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from trialstore._checks import check_count
from trialstore._store import ranking
from trialstore.schedulers.base import EVERY_RUNG, Action, Plan, Promote, Rank, Scheduler, TrialView


@dataclass(frozen=True)
class ASHA(Scheduler):
    """Pause trials at `min_steps` times each power of `reduction_factor`, and resume the best.

    A trial goes on from a rung once it is in the top 1 / `reduction_factor` of those that have
    reached it.

    Args:
        min_steps: The step of the first rung.
        reduction_factor: Each rung is this many times as far as the one before, and is passed by
            one trial in this many.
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
        self._views: dict[str, TrialView] = {}

    def rung_after(self, step: int) -> int:
        rung = self._first
        while rung <= step:
            rung *= self._factor
        return rung

    def observe(self, trial: str, view: TrialView | None) -> None:
        for ordered, rank in self._entries.pop(trial, ()):
            del ordered[bisect_left(ordered, rank)]
        if view is None:
            self._views.pop(trial, None)
            return
        ranks = self._ranks[trial] = dict(self.ranks(view))
        entries = [(self._reached[rung], rank) for rung, rank in ranks.items()]
        if (rung := self.waits_at(view)) in ranks:
            entries.append((self._waiting[rung], ranks[rung]))
        for ordered, rank in entries:
            insort(ordered, rank)
        self._entries[trial], self._views[trial] = entries, view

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
        standings = (
            ranking.Standing(v.id, v.status, v.step, v.value) for v in self._views.values()
        )
        trial = ranking.finalist(standings, self._sign)
        if trial is None or self.waits_at(self._views[trial]) is None:
            return None
        return Promote(trial, EVERY_RUNG)
