"""Turn records into a scheduler's views.

The rankings are kept sorted as records change, so a decision need not look at every trial.
"""

from __future__ import annotations

import copy
import dataclasses
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from trialstore._search.plan.lengths import Lengths
from trialstore._search.plan.series import SeriesPool
from trialstore._search.study.params import distributions
from trialstore._store.record import EVERY_RUNG, Record, Status
from trialstore.schedulers.views import SearchView, TrialView, age, rank_at


class Rungs:
    """The steps at which a scheduler judges trials.

    `next_rung` gives them one by one, and `EVERY_RUNG` when there is no other.
    """

    def __init__(self, next_rung: Callable[[int], int]) -> None:
        self._next_rung = next_rung
        self._steps = [0]

    def after(self, step: int) -> int:
        """The first rung past `step`."""
        if step >= EVERY_RUNG:
            return EVERY_RUNG
        while self._steps[-1] <= step:
            self._steps.append(self._next_rung(self._steps[-1]))
        return self._steps[bisect_right(self._steps, step)]

    def pending(self, record: Record) -> int | None:
        """The lowest rung that the trial has reached with a value, and has not cleared."""
        rung = self.after(record.search_state.cleared)
        return rung if next(reversed(record.progress.history), 0) >= rung else None

    def values(self, record: Record) -> Iterator[tuple[int, float]]:
        """Each rung that a trial has come to, with its first value at or past that."""
        rung = self.after(0)
        cleared = record.search_state.cleared
        for step, value in record.progress.history.items():
            while step >= rung:
                yield rung, value
                if rung > cleared:
                    return
                rung = self.after(rung)


class _Sorted:
    """Trials that are kept in the order of a key."""

    def __init__(self, key: Callable[[TrialView], Any]) -> None:
        self._key = key
        self._trials = list[TrialView]()
        self._frozen: tuple[TrialView, ...] | None = None

    def add(self, trial: TrialView) -> None:
        insort(self._trials, trial, key=self._key)
        self._frozen = None

    def remove(self, trial: TrialView) -> None:
        del self._trials[bisect_left(self._trials, self._key(trial), key=self._key)]
        self._frozen = None

    def frozen(self) -> tuple[TrialView, ...]:
        if self._frozen is None:
            self._frozen = tuple(self._trials)
        return self._frozen


class Standings:
    """The trials of a search as its scheduler sees them, ranked at each rung."""

    def __init__(self, rungs: Rungs, sign: int, seed: object) -> None:
        self.trials: dict[str, TrialView] = {}
        self._rungs = rungs
        self._sign = sign
        self._seed = str(seed)
        self._all = _Sorted(age)
        self._running = _Sorted(age)
        self._reached: dict[int, _Sorted] = {}
        self._waiting: dict[int, _Sorted] = {}
        self._facts: dict[str, object] = {}
        self._spaces: dict[object, Mapping[str, Any]] = {}  # most trials share one
        self._view: SearchView | None = None
        self._pool = SeriesPool()
        self._lengths = Lengths()

    def observe(self, trial: str, record: Record | None) -> None:
        """Hear that a trial's record may have changed, or with None that the trial is gone."""
        if record is not None and self._lengths.observe(record):
            for other in list(self.trials.values()):
                self._put(other.id, dataclasses.replace(other, last_step=self._lengths.of(record)))
        facts = record and self._facts_of(record)
        if self._facts.get(trial) == facts:
            return
        self._put(trial, None if record is None else self._view_of(trial, record))
        self._facts[trial] = facts

    def _put(self, trial: str, new: TrialView | None) -> None:
        self._view = None
        if (old := self.trials.pop(trial, None)) is not None:
            for group in self._groups(old):
                group.remove(old)
        if new is not None:
            self.trials[trial] = new
            for group in self._groups(new):
                group.add(new)

    def _waits_at(self, record: Record) -> int | None:
        return self._rungs.pending(record) if record.is_held else None

    def _facts_of(self, record: Record) -> object:
        """What tells that a view is out of date."""
        progress = record.progress
        search = record.search_state
        standing = (record.status, record.is_held, search.cleared, record.is_feasible)
        training = (progress.step, record.last_step, repr(progress.value))
        return standing, training, record.created, record.params, len(search.distributions)

    def _view_of(self, trial: str, record: Record) -> TrialView:
        progress = record.progress
        search = record.search_state
        # Until a new trial has suggested its own, others go by what was proposed for it.
        proposed = {} if progress.step else search.proposed
        if (space := tuple(search.distributions.items())) not in self._spaces:
            self._spaces[space] = MappingProxyType(distributions(record))
        return TrialView(
            id=trial,
            status=str(record.status),
            step=progress.step,
            last_step=self._lengths.of(record),
            params=MappingProxyType(copy.deepcopy({**proposed, **record.params})),
            distributions=self._spaces[space],
            history=self._pool.series(progress.history.items()),
            value=progress.value,
            rung_values=self._pool.series(self._rungs.values(record)),
            waits_at=self._waits_at(record),
            passed=search.cleared,
            forked_at=search.since,
            is_feasible=record.is_feasible,
        )

    def _groups(self, trial: TrialView) -> Iterator[_Sorted]:
        def at(groups: dict[int, _Sorted], rung: int) -> _Sorted:
            if rung not in groups:
                groups[rung] = _Sorted(rank_at(rung, self._sign))
            return groups[rung]

        yield self._all
        for rung in trial.rung_values:
            if rung >= trial.forked_at:
                yield at(self._reached, rung)
        if trial.status == Status.RUNNING:
            yield self._running
        if trial.waits_at is not None:
            yield at(self._waiting, trial.waits_at)

    def view(self, can_start: bool, steps_left: int | None) -> SearchView:
        """The whole search. It is the same object for as long as nothing changes."""

        def frozen(groups: dict[int, _Sorted]) -> MappingProxyType[int, tuple[TrialView, ...]]:
            rankings = ((rung, groups[rung].frozen()) for rung in sorted(groups))
            return MappingProxyType({rung: ranking for rung, ranking in rankings if ranking})

        view = self._view
        if view is None or (view.can_start, view.steps_left) != (can_start, steps_left):
            view = self._view = SearchView(
                trials=self._all.frozen(),
                running=self._running.frozen(),
                reached=frozen(self._reached),
                waiting=frozen(self._waiting),
                can_start=can_start,
                steps_left=steps_left,
                sign=self._sign,
                seed=self._seed,
            )
        return view
