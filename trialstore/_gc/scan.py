"""Take stock of a store: what each file is, and what protects it. It changes nothing."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from trialstore._backends.base import Folder, Stat
from trialstore._backends.posix import atomic as files
from trialstore._backends.posix import leases
from trialstore._checks import OURS, is_name
from trialstore._errors import CorruptStateError, warn
from trialstore._storage import states
from trialstore._store import trial_dir as slots
from trialstore._store.experiment_dir import Home, is_experiment, natural
from trialstore._store.record import RESUMABLE, Record
from trialstore._store.trial_dir import Slot

CHECKPOINT, POST_MORTEM, DAMAGED, LITTER = "checkpoint", "post-mortem", "damaged", "litter"
NAMED, OTHER = "named state", "other"

RUNNING = "its trial is running"
PINNED = "pinned"
BEST = "the experiment's best"
RESUME_POINT = "a resume point"
SAVED_BY_NAME = "saved by name"
UNRANKED = "its experiment's direction is unknown"

Identity = tuple[int, int]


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
    """An experiment, or the one trial of it that `narrow` chose."""

    home: Home
    direction: str | None  # None if the settings are lost
    trials: list[TrialStock] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)  # what belongs to no trial
    pool: list[Item] = field(default_factory=list)  # entries that a checkpoint uses
    best: tuple[Slot, int, float] | None = None
    elsewhere: set[Identity] = field(default_factory=set)  # the files that `narrow` left out

    @property
    def sign(self) -> int:
        return -1 if self.direction == "maximize" else 1

    def all_items(self) -> list[Item]:
        return [*self.items, *(item for trial in self.trials for item in trial.items)]

    def stocks(self) -> list[Stock]:
        return [self]

    def loose(self) -> list[Item]:
        return []

    def narrow(self, trial_id: str) -> Stock:
        """One trial, with the protections that it has within the whole."""
        trials = [trial for trial in self.trials if trial.slot.id == trial_id]
        own = {item for trial in trials for item in trial.items}
        elsewhere = identities(item for item in self.all_items() if item not in own)
        return Stock(self.home, self.direction, trials, [], self.pool, self.best, elsewhere)


@dataclass
class Survey:
    """A root, whose parts are its tasks, or a task, whose parts are its experiments."""

    folder: Folder
    parts: list[Survey | Stock]
    items: list[Item]  # what belongs to no part

    def stocks(self) -> list[Stock]:
        return [stock for part in self.parts for stock in part.stocks()]

    def loose(self) -> list[Item]:
        """What belongs to no experiment."""
        return self.items + [item for part in self.parts for item in part.loose()]


def identities(items: Iterable[Item]) -> set[Identity]:
    return {stat.identity for item in items for stat in item.files}


def _entry(folder: Folder, name: str = "") -> list[Stat]:
    return [] if (stat := folder.stat(name)) is None else [stat]


def _is_folder(found: list[Stat]) -> bool:
    return bool(found) and found[0].is_folder


def _walk(folder: Folder, name: str) -> list[Stat]:
    """An entry and everything under it."""
    found = _entry(folder, name)
    if _is_folder(found):
        inner = folder.child(name)
        found += [stat for entry in inner.names() for stat in _walk(inner, entry)]
    return found


def _itself(folder: Folder) -> Item:
    return Item(OTHER, folder, "", _entry(folder))


def _strays(folder: Folder, name: str) -> Iterator[Item]:
    """Anything unknown is never deleted, but for the staging files of dead writers."""
    try:
        if files.stager_of(name) and folder.path and files.is_stranded(f"{folder.path}/{name}"):
            yield Item(LITTER, folder, name, _walk(folder, name))
            return
        found = _entry(folder, name)
        yield Item(OTHER, folder, name, found)
        if _is_folder(found):
            inner = folder.child(name)
            for entry in inner.names():
                yield from _strays(inner, entry)
    except PermissionError:
        pass  # lost+found, or another user's folder: du can't count it either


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


def survey(folder: Folder, is_root: bool, seen: list[str] | None = None) -> Survey:
    """Unlike du it follows a symlink to experiments, unless that is an alias such as "latest"."""
    found, seen = Survey(folder, [], [_itself(folder)]), seen or [_real(folder)]
    for name in sorted(folder.names(), key=natural):
        child = folder.child(name)
        is_link = child.path is not None and os.path.islink(child.path)
        is_alias = is_link and _real(child).startswith(tuple(seen))
        if not is_name(name) or is_alias or not leads_to_trials(child, is_root):
            found.items += _strays(folder, name)
            continue
        if is_link:
            seen.append(_real(child))
        found.parts.append(survey(child, False, seen) if is_root else take_stock(Home(child)))
    return found


def _real(folder: Folder) -> str:
    return os.path.realpath(folder.label) + "/"


def leads_to_trials(folder: Folder, as_task: bool) -> bool:
    try:
        if as_task:
            return any(leads_to_trials(folder.child(name), False) for name in folder.names())
        return is_experiment(folder)
    except OSError:  # not ours to read, or a symlink that loops
        return False


def take_stock(home: Home) -> Stock:
    stock = Stock(home, None, items=[_itself(home.folder)])
    for name in sorted(home.folder.names(), key=natural):
        if name != OURS:
            if is_name(name) and (trial := trial_stock(Slot(home, name))) is not None:
                stock.trials.append(trial)
            else:
                stock.items += _strays(home.folder, name)
    # Read after the trials: a first run fixes the direction before it saves anything.
    try:
        stock.direction = home.settings().direction or "minimize"
    except CorruptStateError as error:
        if stock.trials:  # otherwise the experiment is only being made
            warn(f"{error} Until then none of its checkpoints is collected.")
    _protect_best(stock)
    _add_bookkeeping(stock)
    return stock


def _protect_best(stock: Stock) -> None:
    if stock.direction is None:
        for item in stock.all_items():
            item.protection = UNRANKED if item.kind == CHECKPOINT else item.protection
        return
    stock.best = best_of(((t.slot, t.record, t.steps) for t in stock.trials), stock.sign)
    for trial in stock.trials:
        if stock.best and trial.slot is stock.best[0]:
            for item in trial.items:
                if item.step == stock.best[1] and item.protection in (None, RESUME_POINT):
                    item.protection = BEST


def trial_stock(slot: Slot) -> TrialStock | None:
    """None if the folder is no trial's."""
    folder, items = slot.folder, [_itself(slot.folder)]
    try:
        names = folder.names() if _is_folder(items[0].files) else []
    except PermissionError:
        return None
    if not slots.is_trial(names):
        return None
    record, steps, rest = slot.current(repair=False), [], set(names)
    for step in slots.steps_in(names):
        file = states.step_file(step)
        if _is_folder(found := _entry(folder, file)):
            continue
        rest.remove(file)
        if (links := states.links_name(file)) in rest:
            rest.remove(links)
            found += _links(folder, links, items)
        is_pinned = slots.pin_file(step) in rest
        items.append(Item(CHECKPOINT, folder, file, found, step, PINNED if is_pinned else None))
        steps.append(step)
    if steps and record.status in RESUMABLE:
        items[-1].protection = items[-1].protection or RESUME_POINT
    for name in sorted(rest):
        stem, _, ending = name.rpartition(".")
        if ending == "shared" and states.step_of(stem + states.SUFFIX) is not None:
            if found := _links(folder, name, items):  # its checkpoint is gone
                items.append(Item(LITTER, folder, name, found))
            continue
        for item in _strays(folder, name):
            if item.folder is folder and item.kind == OTHER and not _is_folder(item.files):
                _recognise(item)
            items.append(item)
    if record.status == "running":
        for item in items:
            item.kind, item.protection = OTHER if item.kind == LITTER else item.kind, RUNNING
    return TrialStock(slot, record, steps, items)


def _recognise(item: Item) -> None:
    name = item.name
    if name == slots.POST_MORTEM + states.SUFFIX:
        item.kind = POST_MORTEM
    elif name.endswith(states.SUFFIX) and is_name(name.removesuffix(states.SUFFIX)):
        item.kind, item.protection = NAMED, SAVED_BY_NAME
    elif name.endswith(slots.DAMAGED) and states.step_of(name.removesuffix(slots.DAMAGED)):
        item.kind = DAMAGED


def _links(folder: Folder, name: str, others: list[Item]) -> list[Stat]:
    """What would go with a folder of links. What would stay is added to `others`."""
    links, own = folder.child(name), _entry(folder, name)
    names = links.names() if _is_folder(own) else []
    shared = [entry for entry in states.shared_names(links) if entry in names]
    found = [stat for entry in shared for stat in _entry(links, entry)]
    if _is_folder(own) and len(shared) == len(names):
        return found + own
    others.append(Item(OTHER, folder, name, own))
    others += [item for entry in names if entry not in shared for item in _strays(links, entry)]
    return found


def _add_bookkeeping(stock: Stock) -> None:
    home = stock.home
    stock.items += [_itself(home.books), _itself(home.leases), _itself(home.pool)]
    for name in home.books.names():
        if name not in (home.leases.name, home.pool.name):
            stock.items += _strays(home.books, name)
    for token in home.leases.names():
        found = _walk(home.leases, token)
        is_litter = (
            home.leases.path is not None
            and _is_folder(found)
            and leases.is_abandoned(f"{home.leases.path}/{token}")
        )
        item = Item(LITTER if is_litter else OTHER, home.leases, token, found)
        item.protection = None if is_litter else RUNNING
        stock.items.append(item)
    if entries := home.pool.names():
        used, shared = identities(stock.all_items()), set(states.shared_names(home.pool))
        for name in entries:
            if name not in shared:
                stock.items += _strays(home.pool, name)
            elif found := _entry(home.pool, name):
                in_use = found[0].identity in used
                (stock.pool if in_use else stock.items).append(Item(LITTER, home.pool, name, found))
