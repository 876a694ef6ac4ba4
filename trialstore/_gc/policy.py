"""Choose what a collection takes. A decision only: nothing is deleted here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from trialstore._gc import scan
from trialstore._gc.scan import Blob, ExperimentScan, Item, ItemKind, Protection, TrialScan
from trialstore._store import ranking
from trialstore._store.record import Status
from trialstore._units import Duration, Size, parse_duration, parse_size


@dataclass(frozen=True)
class Policy:
    """The limits of one collection. Without any, it takes only litter."""

    ttl: float | None = None
    max_bytes: int | None = None
    include_paused: bool = False
    # A search's own budget leaves out what is running, and keeps a trial that it can finish.
    for_search: bool = False
    finalist: str | None = None  # that trial, if the search has chosen it
    prospects: Sequence[str] = ()  # those that wait for its scheduler, likeliest to resume first
    stopping: Collection[str] = ()  # running trials that count, since they are about to stop

    @classmethod
    def parse(cls, ttl: Duration | None, max_bytes: Size | None, include_paused: bool) -> Policy:
        return cls(
            None if ttl is None else parse_duration(ttl),
            None if max_bytes is None else parse_size(max_bytes),
            include_paused,
        )


class Limit(Enum):
    """The limit by which an item goes. The value is what a report says."""

    TTL = "older than the ttl"
    BUDGET = "over the budget"


class _Worth(IntEnum):
    """The classes of what a budget may take, in the order in which it takes them."""

    LITTER = 0
    DAMAGED = 1
    SUPERSEDED = 2
    GIVEN_UP = 3  # what failed and pruned trials have left
    RESULT = 4  # any other trial's newest and best checkpoints
    RESUME_POINT = 5


class Candidate(NamedTuple):
    """An item that collection may take, with the words for what it is `worth`."""

    order: tuple[float, ...]  # the least valuable first
    worth: str
    item: Item
    trial: TrialScan | None

    def reason(self, limit: Limit | None) -> str:
        if limit is None:
            return self.worth
        if limit is Limit.TTL and self.item.protection is not Protection.RESUME_POINT:
            return str(limit.value)
        return f"{limit.value}, and {self.worth}"


class Ledger:
    """The bytes in use as items go. A file is freed with its last name."""

    def __init__(self, items: Iterable[Item], elsewhere: Collection[Blob] = ()) -> None:
        """`elsewhere` are files that stay on the disk even when none of `items` has them."""
        stats = [stat for item in items for stat in item.files]
        self._links = Counter(stat.blob for stat in stats)
        self._elsewhere = elsewhere
        self.total = sum({stat.blob: stat.occupied for stat in stats}.values())

    def drop(self, item: Item) -> int:
        """Take an item out of the count, and return the bytes that this frees."""
        freed = 0
        for stat in item.files:
            self._links[stat.blob] -= 1
            if self._links[stat.blob] == 0:
                self.total -= stat.occupied
                freed += 0 if stat.blob in self._elsewhere else stat.occupied
        return freed

    def take_back(self, item: Item, max_bytes: int) -> bool:
        """Undo a drop, if other items still hold all of its files and its folders fit."""
        own = [stat for stat in item.files if not self._links[stat.blob]]
        total = self.total + sum(stat.occupied for stat in own)
        if total > max_bytes or not all(stat.is_folder for stat in own):
            return False
        self._links.update(stat.blob for stat in item.files)
        self.total = total
        return True


def _candidates(experiment: ExperimentScan, policy: Policy) -> Iterable[Candidate]:
    """Yield each item of an experiment that nothing protects."""
    order_of = ranking.Ranking(experiment.records().values(), experiment.directions)

    def score(trial: TrialScan) -> tuple[ranking.Tier, float]:
        best = own_best[trial]
        if best is not None:
            return order_of.key(trial.record, trial.record.progress.history[best])
        return order_of.key(trial.record, next(iter(trial.record.values), None))

    own_best = {
        trial: next(iter(trial.record.progress.ranked(trial.steps, experiment.sign)), None)
        for trial in experiment.trials
    }
    finalist = _finalist(experiment) if policy.for_search else None
    finalist = finalist and (policy.finalist or finalist)
    # These go before all other resume points, which are of trials that will go on.
    waiting = {trial: -position for position, trial in enumerate(policy.prospects)}
    for item in experiment.items:
        if item.kind is ItemKind.LITTER:
            yield Candidate((_Worth.LITTER,), "litter", item, None)
    for position, trial in enumerate(sorted(experiment.trials, key=score, reverse=True)):
        # Trials rank within their experiment, since different experiments' values don't compare.
        rank = (position + 1) / len(experiment.trials)
        status = trial.record.status
        for item in trial.items:
            if item.protection is Protection.RESUME_POINT:
                if policy.include_paused and trial.dir.id != finalist:
                    order = _Worth.RESUME_POINT, waiting.get(trial.dir.id, rank)
                    yield Candidate(order, "a resume point", item, trial)
            elif item.protection is not None or item.kind is ItemKind.OTHER:
                continue
            elif item.kind is ItemKind.LITTER:
                yield Candidate((_Worth.LITTER,), "litter", item, trial)
            elif item.kind is ItemKind.DAMAGED:
                yield Candidate((_Worth.DAMAGED, rank), "damaged", item, trial)
            elif item.kind is ItemKind.POST_MORTEM:
                yield Candidate((_Worth.GIVEN_UP, rank, 0), "a post-mortem state", item, trial)
            elif item.step not in (trial.steps[-1], own_best[trial]):
                yield Candidate((_Worth.SUPERSEDED, rank, item.step), "superseded", item, trial)
            elif status in (Status.FAILED, Status.PRUNED) and not trial.record.counts_as_complete:
                worth = f"of a {status} trial"
                yield Candidate((_Worth.GIVEN_UP, rank, item.step), worth, item, trial)
            else:
                is_own_best = item.step == own_best[trial]
                worth = "among the least promising"
                yield Candidate((_Worth.RESULT, rank, is_own_best), worth, item, trial)


def _finalist(experiment: ExperimentScan) -> str | None:
    """Return the trial that a search would finish, if it still has to finish one."""
    standings = (
        ranking.Standing(
            trial.dir.id,
            trial.record.status,
            max(trial.steps, default=0),
            trial.record.progress.value,
            trial.record.is_feasible,
        )
        for trial in experiment.trials
    )
    return ranking.finalist(standings, experiment.sign)


def choose(
    experiments: Sequence[ExperimentScan],
    loose: Sequence[Item],
    policy: Policy,
    age: Callable[[Item, TrialScan], float],
) -> list[tuple[Candidate, Limit | None]]:
    """List what to delete, in order, and by which limit. `loose` lies outside the experiments."""
    litter = [item for item in loose if item.kind is ItemKind.LITTER]
    candidates = [Candidate((_Worth.LITTER,), "litter", item, None) for item in litter]
    candidates += [
        candidate for experiment in experiments for candidate in _candidates(experiment, policy)
    ]
    candidates.sort(key=lambda candidate: candidate.order)

    chosen: dict[Item, Limit | None] = {}
    for _, _, item, trial in candidates:
        if item.kind is ItemKind.LITTER:
            chosen[item] = None
        elif policy.ttl is not None and trial is not None and age(item, trial) >= policy.ttl:
            chosen[item] = Limit.TTL
    if policy.max_bytes is not None:
        items = [*loose, *(item for experiment in experiments for item in experiment.all_items())]
        spare = {candidate.item for candidate in candidates}
        staying = scan.blobs(item for item in items if item not in spare)
        staying.update(*(experiment.elsewhere for experiment in experiments))
        left_out = [Protection.RUNNING] if policy.for_search else []
        trials = (trial for experiment in experiments for trial in experiment.trials)
        counted = [item for t in trials if t.dir.id in policy.stopping for item in t.items]
        counted += [i for i in items if i not in chosen and i.protection not in left_out]
        ledger = Ledger(set(counted).difference(chosen))
        rest = (candidate for candidate in candidates if candidate.item not in chosen)
        over = _over_budget(rest, ledger, staying, policy.max_bytes)
        # If nothing makes room for a trial that is stopping, it may itself be the one to go.
        if not policy.stopping or ledger.total <= policy.max_bytes:
            chosen.update(over)
    return [(each, chosen[each.item]) for each in candidates if each.item in chosen]


def _over_budget(
    candidates: Iterable[Candidate], ledger: Ledger, staying: set[Blob], max_bytes: int
) -> dict[Item, Limit]:
    """Drop candidates from `ledger`, in order, until it fits. `staying` files free nothing."""
    chosen = {}
    for _, _, item, _ in candidates:
        if ledger.total <= max_bytes:
            break
        if any(not stat.is_folder and stat.blob not in staying for stat in item.files):
            chosen[item] = Limit.BUDGET
            ledger.drop(item)
    # A checkpoint frees nothing if the fork that shares it turned out to stay.
    for item in reversed(list(chosen)):
        if ledger.take_back(item, max_bytes):
            del chosen[item]
    return chosen
