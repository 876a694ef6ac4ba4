"""Choose what a collection takes. A decision only: nothing is deleted here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trialstore._gc import scan as inventory
from trialstore._gc.scan import Identity, Item, Stock, TrialStock


@dataclass(frozen=True)
class Policy:
    ttl: float | None = None
    max_bytes: int | None = None
    include_paused: bool = False
    # A search's own budget leaves out what is running, and keeps a trial that it can finish.
    for_search: bool = False


class Candidate(NamedTuple):
    order: tuple[float, ...]  # the least valuable first
    worth: str
    item: Item
    trial: TrialStock | None


class Ledger:
    """The bytes in use as items go. A file is freed with its last link."""

    def __init__(self, items: Iterable[Item], elsewhere: Collection[Identity] = ()) -> None:
        """`elsewhere` are files that stay on the disk even when none of `items` has them."""
        stats = [stat for item in items for stat in item.files]
        self._links, self._elsewhere = Counter(stat.identity for stat in stats), elsewhere
        self.total = sum({stat.identity: stat.occupied for stat in stats}.values())

    def drop(self, item: Item) -> int:
        """Return the bytes freed."""
        freed = 0
        for stat in item.files:
            self._links[stat.identity] -= 1
            if self._links[stat.identity] == 0:
                self.total -= stat.occupied
                freed += 0 if stat.identity in self._elsewhere else stat.occupied
        return freed

    def take_back(self, item: Item, max_bytes: int) -> bool:
        """Undo a drop, if other items still hold all of its files and its folders fit."""
        own = [stat for stat in item.files if not self._links[stat.identity]]
        total = self.total + sum(stat.occupied for stat in own)
        if total > max_bytes or not all(stat.is_folder for stat in own):
            return False
        self._links.update(stat.identity for stat in item.files)
        self.total = total
        return True


def _score(value: float | None, sign: int) -> float:
    return math.inf if value is None or math.isnan(value) else sign * value


def _candidates(stock: Stock, policy: Policy) -> Iterable[Candidate]:
    def score(trial: TrialStock) -> float:
        history, best = trial.record.progress.history, own_best[trial]
        return _score(trial.record.progress.value if best is None else history[best], stock.sign)

    own_best = {
        trial: next(iter(trial.record.progress.ranked(trial.steps, stock.sign)), None)
        for trial in stock.trials
    }
    finalist = _finalist(stock) if policy.for_search else None
    for item in stock.items:
        if item.kind == inventory.LITTER:
            yield Candidate((0,), "litter", item, None)
    for place, trial in enumerate(sorted(stock.trials, key=score, reverse=True)):
        # A place within its experiment, since different experiments' values don't compare.
        rank = (place + 1) / len(stock.trials)
        for item in trial.items:
            if item.protection == inventory.RESUME_POINT:
                if policy.include_paused and trial is not finalist:
                    yield Candidate((5, rank), "a resume point", item, trial)
            elif item.protection is not None or item.kind == inventory.OTHER:
                continue
            elif item.kind == inventory.LITTER:
                yield Candidate((0,), "litter", item, trial)
            elif item.kind == inventory.DAMAGED:
                yield Candidate((1, rank), "damaged", item, trial)
            elif item.step and item.step not in (trial.steps[-1], own_best[trial]):
                yield Candidate((2, rank, item.step), "superseded", item, trial)
            elif item.kind == inventory.POST_MORTEM or trial.record.status in ("failed", "pruned"):
                worth = f"of a {trial.record.status} trial" if item.step else "a post-mortem state"
                yield Candidate((3, rank, item.step), worth, item, trial)
            else:
                order = 4, rank, item.step == own_best[trial]
                yield Candidate(order, "among the least promising", item, trial)


def _finalist(stock: Stock) -> TrialStock | None:
    if any(trial.record.status == "complete" for trial in stock.trials):
        return None
    return min(
        (t for t in stock.trials if t.steps and t.record.status in ("paused", "interrupted")),
        key=lambda t: (-t.steps[-1], _score(t.record.progress.value, stock.sign)),
        default=None,
    )


def choose(
    stocks: Sequence[Stock],
    loose: Sequence[Item],
    policy: Policy,
    age: Callable[[Item, TrialStock], float],
) -> list[tuple[Candidate, str]]:
    """What to delete, in order, and why. `loose` is what lies outside the experiments."""
    candidates = [Candidate((0,), "litter", i, None) for i in loose if i.kind == inventory.LITTER]
    candidates += [candidate for stock in stocks for candidate in _candidates(stock, policy)]
    candidates.sort(key=lambda candidate: candidate.order)

    chosen: dict[Item, str] = {}
    for _, worth, item, trial in candidates:
        if item.kind == inventory.LITTER:
            chosen[item] = worth
        elif policy.ttl is not None and trial is not None and age(item, trial) >= policy.ttl:
            is_pruning = item.protection == inventory.RESUME_POINT
            chosen[item] = "older than the ttl" + (f", and {worth}" if is_pruning else "")
    if policy.max_bytes is not None:
        items = [*loose, *(item for stock in stocks for item in stock.all_items())]
        spare = {candidate.item for candidate in candidates}
        staying = inventory.identities(item for item in items if item not in spare)
        staying.update(*(stock.elsewhere for stock in stocks))
        left_out = inventory.RUNNING if policy.for_search else ""
        ledger = Ledger(i for i in items if i not in chosen and i.protection != left_out)
        rest = (candidate for candidate in candidates if candidate.item not in chosen)
        chosen.update(_over_budget(rest, ledger, staying, policy.max_bytes))
    return [(each, chosen[each.item]) for each in candidates if each.item in chosen]


def _over_budget(
    candidates: Iterable[Candidate], ledger: Ledger, staying: set[Identity], max_bytes: int
) -> dict[Item, str]:
    chosen = {}
    for _, worth, item, _ in candidates:
        if ledger.total <= max_bytes:
            break
        if any(not stat.is_folder and stat.identity not in staying for stat in item.files):
            chosen[item] = f"over the budget, and {worth}"
            ledger.drop(item)
    # A checkpoint frees nothing if the fork that shares it turned out to stay.
    for item in reversed(list(chosen)):
        if ledger.take_back(item, max_bytes):
            del chosen[item]
    return chosen
