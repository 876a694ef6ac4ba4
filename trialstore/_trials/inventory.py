"""Take stock of an experiment: what each file is, and what protects it. It changes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from trialstore._storage import states
from trialstore._storage.folder import Folder, Stat
from trialstore._system import files, leases
from trialstore._system.checks import OURS, is_name
from trialstore._trials import slots
from trialstore._trials.home import Home, natural
from trialstore._trials.records import RESUMABLE, Record
from trialstore._trials.slots import Slot

CHECKPOINT, POST_MORTEM, DAMAGED, LITTER = "checkpoint", "post-mortem", "damaged", "litter"
NAMED, OTHER = "named state", "other"

RUNNING = "its trial is running"
PINNED = "pinned"
BEST = "the experiment's best"
RESUME_POINT = "a resume point"
SAVED_BY_NAME = "saved by name"


@dataclass(slots=True, eq=False)
class Item:
    """Something that is kept or deleted as a whole."""

    kind: str
    folder: Folder
    name: str
    files: list[Stat]
    step: int = 0
    protection: str | None = None

    @property
    def label(self) -> str:
        return f"{self.folder.label}/{self.name}"


@dataclass(slots=True, eq=False)
class TrialStock:
    slot: Slot
    record: Record
    steps: list[int]
    items: list[Item]


@dataclass
class Stock:
    home: Home
    sign: int
    trials: list[TrialStock] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)  # what belongs to no trial
    pool: list[Item] = field(default_factory=list)  # entries that a checkpoint uses

    def all_items(self) -> list[Item]:
        return [*self.items, *(item for trial in self.trials for item in trial.items)]


def walk(folder: Folder, name: str = "") -> list[Stat]:
    """An entry and everything under it."""
    if (stat := folder.stat(name)) is None:
        return []
    if not stat.is_folder:
        return [stat]
    inner = folder.child(name) if name else folder
    return [stat, *(each for entry in inner.names() for each in walk(inner, entry))]


def itself(folder: Folder) -> Item:
    return Item(OTHER, folder, "", [stat] if (stat := folder.stat()) else [])


def stray(folder: Folder, name: str) -> Item:
    """Anything unknown is never deleted, but for the staging files of dead writers."""
    is_litter = folder.path is not None and files.is_stranded(f"{folder.path}/{name}")
    return Item(LITTER if is_litter else OTHER, folder, name, walk(folder, name))


def best_of(
    trials: Iterable[tuple[Slot, Record, list[int]]], sign: int
) -> tuple[Slot, int, float] | None:
    """The best kept checkpoint. Of equals, the earliest step of the oldest trial."""
    best, best_key = None, (math.inf, math.inf, math.inf)
    for slot, record, steps in trials:
        for step in record.progress.ranked(steps, sign)[:1]:
            value = record.progress.history[step]
            if (key := (sign * value, record.created, step)) < best_key:
                best, best_key = (slot, step, value), key
    return best


def take_stock(home: Home) -> Stock:
    stock = Stock(home, home.settings().sign, items=[itself(home.folder)])
    for name in sorted(home.folder.names(), key=natural):
        slot = Slot(home, name)
        own = itself(slot.folder)
        names = slot.folder.names() if own.files and own.files[0].is_folder else []
        if is_name(name) and slots.is_trial(names):
            stock.trials.append(_trial_stock(slot, names, own))
        elif name != OURS:
            stock.items.append(stray(home.folder, name))
    best = best_of(((t.slot, t.record, t.steps) for t in stock.trials), stock.sign)
    for trial in stock.trials:
        for item in trial.items if best and trial.slot is best[0] else ():
            if best and item.step == best[1] and item.protection in (None, RESUME_POINT):
                item.protection = BEST
    _add_bookkeeping(stock)
    return stock


def _trial_stock(slot: Slot, names: list[str], own: Item) -> TrialStock:
    folder, record, steps = slot.folder, slot.current(repair=False), slots.steps_in(names)
    items, rest = [own], set(names)
    for step in steps:
        file = states.step_file(step)
        item = Item(CHECKPOINT, folder, file, walk(folder, file), step)
        if (links := states.links_name(file)) in rest:
            item.files += walk(folder, links)
        if slots.pin_file(step) in rest:
            item.protection = PINNED
        elif step == steps[-1] and record.status in RESUMABLE:
            item.protection = RESUME_POINT
        items.append(item)
        rest -= {file, links}
    for name in sorted(rest):
        stem, _, ending = name.rpartition(".")
        if name == slots.POST_MORTEM + states.SUFFIX:
            items.append(Item(POST_MORTEM, folder, name, walk(folder, name)))
        elif name.endswith(states.SUFFIX) and is_name(stem):
            items.append(Item(NAMED, folder, name, walk(folder, name), protection=SAVED_BY_NAME))
        elif name.endswith(slots.DAMAGED) and states.step_of(stem) is not None:
            items.append(Item(DAMAGED, folder, name, walk(folder, name)))
        elif ending == "shared" and states.step_of(stem + states.SUFFIX) is not None:
            items.append(Item(LITTER, folder, name, walk(folder, name)))  # its checkpoint is gone
        else:
            items.append(stray(folder, name))
    if record.status == "running":
        for item in items:
            item.kind, item.protection = OTHER if item.kind == LITTER else item.kind, RUNNING
    return TrialStock(slot, record, steps, items)


def _add_bookkeeping(stock: Stock) -> None:
    home = stock.home
    stock.items += [itself(home.books), itself(home.leases), itself(home.pool)]
    for name in home.books.names():
        if name not in (home.leases.name, home.pool.name):
            stock.items.append(stray(home.books, name))
    for token in home.leases.names():
        is_litter = home.leases.path is not None and leases.is_abandoned(
            f"{home.leases.path}/{token}"
        )
        item = Item(LITTER if is_litter else OTHER, home.leases, token, walk(home.leases, token))
        item.protection = None if is_litter else RUNNING
        stock.items.append(item)
    if entries := home.pool.names():
        used = {stat.identity for item in stock.all_items() for stat in item.files}
        shared = set(states.shared_names(home.pool))
        for name in entries:
            item = Item(LITTER if name in shared else OTHER, home.pool, name, walk(home.pool, name))
            in_use = name in shared and item.files and item.files[0].identity in used
            (stock.pool if in_use else stock.items).append(item)
