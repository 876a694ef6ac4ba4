"""Compare trials. The handles, the commands, collection and searches all rank by these rules.

Feasible trials come first, and then the better value. A trial's constraints count for all of its
checkpoints, since Optuna keeps one value for each.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from trialstore._store.record import RESUMABLE, Record, Status
from trialstore._store.settings import sign_of


def score(value: float | None, sign: int) -> float:
    """A value as a sort key, where lower is better. No value is worst, and so is NaN."""
    return math.inf if value is None or math.isnan(value) else sign * value


def age(trial: str) -> tuple[int, str]:
    """A sort key that puts a search's older trials first: "9" before "10"."""
    return len(trial), trial


class Tier(IntEnum):
    """How a trial stands with its constraints. A lower tier beats any value in a higher one."""

    FEASIBLE = 0
    UNKNOWN = 1  # it has not come to where the objective sets its last constraint
    INFEASIBLE = 2


def _full_sets_of_constraints(records: Iterable[Record]) -> set[frozenset[str]]:
    """The sets of constraints' names that complete trials have, without any that another contains.

    There are several if the parameters decide which constraints the objective sets.
    """
    sets = {frozenset(each.constraints) for each in records if each.counts_as_complete}
    sets.discard(frozenset())
    full_sets: set[frozenset[str]] = set()
    # Sets of one size can't contain each other, so each is compared only with the larger ones.
    for _, of_one_size in groupby(sorted(sets, key=len, reverse=True), key=len):
        full_sets |= {each for each in of_one_size if not any(each < full for full in full_sets)}
    return full_sets


class Ranking:
    """The order of one experiment's trials.

    Args:
        records: All of the experiment's, which show what constraints it has.
        directions: The experiment's. Reported values go by the first.
    """

    def __init__(self, records: Collection[Record], directions: Sequence[str]) -> None:
        self.sign = sign_of(directions[0] if directions else None)
        self._has_feasible = any(each.constraints and each.is_feasible for each in records)
        self._full_sets = _full_sets_of_constraints(records)

    def tier(self, record: Record) -> Tier:
        """A trial's tier. As in Optuna, a complete trial that has set no constraint is feasible."""
        if not record.is_feasible:
            return Tier.INFEASIBLE
        if self._has_feasible and self._may_set_more(record):
            return Tier.UNKNOWN
        return Tier.FEASIBLE

    def _may_set_more(self, record: Record) -> bool:
        """Whether a trial is unfinished, and has yet to set some of its constraints."""
        if record.counts_as_complete:
            return False
        if not self._full_sets:
            return not record.constraints
        names = frozenset(record.constraints)
        if names in self._full_sets:
            return False
        return not any(names > full_set for full_set in self._full_sets)

    def key(self, record: Record, value: float | None) -> tuple[Tier, float]:
        """A sort key for one of a trial's values. Lower is better."""
        return self.tier(record), score(value, self.sign)


class Kept(NamedTuple):
    """One kept checkpoint, and its value."""

    trial: str
    step: int
    value: float


def best_checkpoint(
    records: Mapping[str, Record], steps: Mapping[str, Sequence[int]], directions: Sequence[str]
) -> Kept | None:
    """The best of the trials' kept `steps`. Of equals, the earliest step of the oldest trial.

    If nothing was reported, each complete trial's last checkpoint has the value that it returned.
    """
    ranking = Ranking(records.values(), directions)
    own_bests = [
        Kept(trial, step, record.progress.history[step])
        for trial, record in records.items()
        for step in record.progress.ranked(steps[trial], ranking.sign)[:1]
    ]
    own_bests = own_bests or [
        Kept(trial, record.progress.step, record.values[0])
        for trial, record in records.items()
        if record.counts_as_complete and record.result and record.progress.step in steps[trial]
    ]

    def key(kept: Kept) -> tuple[object, ...]:
        record = records[kept.trial]
        return *ranking.key(record, kept.value), record.created, kept.step

    return min(own_bests, key=key, default=None)


def _scores(record: Record, directions: Sequence[str]) -> tuple[float, ...] | None:
    """A complete trial's score in each objective; None for any other trial."""
    if not record.counts_as_complete or len(record.values) != len(directions):
        return None
    return tuple(map(score, record.values, map(sign_of, directions)))


def _dominates(scores: Sequence[float], others: Sequence[float]) -> bool:
    return scores != others and all(a <= b for a, b in zip(scores, others, strict=True))


def pareto_front(records: Mapping[str, Record], directions: Sequence[str]) -> list[str]:
    """The complete trials that no other beats in every objective, as `study.best_trials` has.

    Infeasible trials count only while none is feasible.
    """
    scored = {
        trial: scores
        for trial, record in records.items()
        if (scores := _scores(record, directions)) is not None
    }
    feasible = [trial for trial in scored if records[trial].is_feasible]
    front: list[str] = []
    # In this order no trial beats an earlier one, so each is compared only with the front.
    for trial in sorted(feasible or scored, key=scored.__getitem__):
        if not any(_dominates(scored[other], scored[trial]) for other in reversed(front)):
            front.append(trial)
    return front


def beats(record: Record, other: Record, directions: Sequence[str]) -> bool:
    """Whether `record` is complete and feasible, and keeps `other` off the Pareto front."""
    scores = _scores(record, directions)
    others = _scores(other, directions)
    if scores is None or others is None or not record.is_feasible:
        return False
    return not other.is_feasible or _dominates(scores, others)


class Standing(NamedTuple):
    """What `finalist` needs to know of a trial."""

    trial: str
    status: Status
    step: int
    value: float | None
    is_feasible: bool = True


def finalist(trials: Iterable[Standing], sign: int) -> str | None:
    """The trial that a search trains to its end, so that it has a best. None if it has one.

    It is the best of those that have come furthest and can go on. An infeasible trial is chosen
    only if no trial is complete and no feasible one can go on.
    """
    hopeful = []
    has_complete = False
    for each in trials:
        if each.status is Status.COMPLETE:
            if each.is_feasible:
                return None
            has_complete = True
        has_diverged = each.value is not None and math.isnan(each.value)
        if each.status in RESUMABLE and each.step and not has_diverged:
            hopeful.append(each)

    def key(each: Standing) -> tuple[object, ...]:
        by_value = score(each.value, sign)
        return not each.is_feasible, each.value is None, -each.step, by_value, age(each.trial)

    best = min(hopeful, key=key, default=None)
    if best is None or (has_complete and not best.is_feasible):
        return None
    return best.trial
