"""Scan a store: what each file is, and what protects it. It changes nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

from trialstore._backends import shared
from trialstore._backends.base import Folder, Stat
from trialstore._checks import OURS, is_name, natural
from trialstore._errors import CorruptStateError, unless_unreadable, warn
from trialstore._storage import meta, states
from trialstore._store import history, ranking, trial_dir
from trialstore._store.experiment_dir import ExperimentDir, is_experiment
from trialstore._store.record import RESUMABLE, Record, Status
from trialstore._store.settings import sign_of
from trialstore._store.trial_dir import TrialDir

Blob = Hashable

_BATCH = 64


class ItemKind(Enum):
    """What an item is."""

    CHECKPOINT = "checkpoint"
    POST_MORTEM = "post-mortem"
    DAMAGED = "damaged"
    LITTER = "litter"
    NAMED = "named state"
    OTHER = "other"


class Protection(Enum):
    """Why collection leaves an item. The value is what a report says."""

    RUNNING = "its trial is running"
    PINNED = "pinned"
    BEST = "the experiment's best"
    PARETO = "on the Pareto front"
    MOVED = "its trial lies outside the store"
    RESUME_POINT = "a resume point"
    SAVED_BY_NAME = "saved by name"
    UNRANKED = "its experiment's direction is unknown"


@dataclass(slots=True, eq=False)
class Item:
    """Something that is kept or deleted as a whole."""

    kind: ItemKind
    folder: Folder
    name: str
    files: list[Stat]
    step: int = 0
    protection: Protection | None = None
    orphans_of: int | None = None  # for shared files whose checkpoint is gone, its step

    @property
    def label(self) -> str:
        return f"{self.folder.label}/{self.name}"


@dataclass(slots=True, eq=False)
class TrialScan:
    """One trial as a scan found it. `steps` are those of its checkpoints."""

    dir: TrialDir
    record: Record
    steps: list[int]
    items: list[Item]


@dataclass
class ExperimentScan:
    """An experiment, or the one trial of it that `narrow` chose."""

    dir: ExperimentDir
    directions: tuple[str, ...]  # none if the settings are lost
    trials: list[TrialScan] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)  # what belongs to no trial
    pool: list[Item] = field(default_factory=list)  # entries that a checkpoint uses
    best: tuple[TrialDir, int, float] | None = None
    elsewhere: set[Blob] = field(default_factory=set)  # the files that `narrow` left out

    @property
    def direction(self) -> str | None:
        """The direction that reported values go by."""
        return self.directions[0] if self.directions else None

    @property
    def sign(self) -> int:
        return sign_of(self.direction)

    def records(self) -> dict[str, Record]:
        return {trial.dir.id: trial.record for trial in self.trials}

    def all_items(self) -> list[Item]:
        return [*self.items, *(item for trial in self.trials for item in trial.items)]

    def experiments(self) -> list[ExperimentScan]:
        return [self]

    def loose(self) -> list[Item]:
        return []

    def narrow(self, trial_id: str) -> ExperimentScan:
        """Return the scan of one trial, with the protections that it has within the whole."""
        trials = [trial for trial in self.trials if trial.dir.id == trial_id]
        own = {item for trial in trials for item in trial.items}
        elsewhere = blobs(item for item in self.all_items() if item not in own)
        return ExperimentScan(
            self.dir, self.directions, trials, [], self.pool, self.best, elsewhere
        )


@dataclass
class TreeScan:
    """A root, whose parts are its tasks, or a task, whose parts are its experiments."""

    folder: Folder
    parts: list[TreeScan | ExperimentScan]
    items: list[Item]  # what belongs to no part

    def experiments(self) -> list[ExperimentScan]:
        return [experiment for part in self.parts for experiment in part.experiments()]

    def loose(self) -> list[Item]:
        """List the items that belong to no experiment."""
        return self.items + [item for part in self.parts for item in part.loose()]


def blobs(items: Iterable[Item]) -> set[Blob]:
    return {stat.blob for item in items for stat in item.files}


def _entry(folder: Folder, name: str = "") -> list[Stat]:
    stat = folder.stat(name)
    return [] if stat is None else [stat]


def _is_folder(found: list[Stat]) -> bool:
    return bool(found) and found[0].is_folder


def walk(folder: Folder, name: str) -> list[Stat]:
    """Describe an entry and everything under it."""
    found = _entry(folder, name)
    if _is_folder(found):
        inner = folder.child(name)
        found += [stat for entry in inner.names() for stat in walk(inner, entry)]
    return found


def _itself(folder: Folder) -> Item:
    return Item(ItemKind.OTHER, folder, "", _entry(folder))


def _strays(folder: Folder, name: str) -> Iterator[Item]:
    """Yield an item for each file of an unknown entry. Only what dead writers left may go."""
    with unless_unreadable():  # du can't count it either
        if folder.maintenance.is_litter(name):
            yield Item(ItemKind.LITTER, folder, name, walk(folder, name))
            return
        found = _entry(folder, name)
        yield Item(ItemKind.OTHER, folder, name, found)
        if _is_folder(found):
            inner = folder.child(name)
            for entry in inner.names():
                yield from _strays(inner, entry)


def scan_tree(folder: Folder, is_root: bool, seen: list[str] | None = None) -> TreeScan:
    """Scan a root or a task.

    Unlike du it follows a symlink to experiments, unless that is an alias such as "latest".
    """
    found = TreeScan(folder, [], [_itself(folder)])
    seen = seen or [_real(folder)]
    for name in sorted(folder.names(), key=natural):
        child = folder.child(name)
        is_link = _real(child) != f"{_real(folder)}{name}/"
        is_alias = is_link and _real(child).startswith(tuple(seen))
        if not is_name(name) or is_alias or not leads_to_trials(child, is_root):
            found.items += _strays(folder, name)
            continue
        if is_link:
            seen.append(_real(child))
        found.parts.append(
            scan_tree(child, False, seen) if is_root else scan_experiment(ExperimentDir(child))
        )
    return found


def _real(folder: Folder) -> str:
    return folder.resolve().label.rstrip("/") + "/"


def leads_to_trials(folder: Folder, as_task: bool) -> bool:
    """Whether `folder` is an experiment, or with `as_task` whether it holds one."""
    with unless_unreadable(OSError):  # or a symlink that loops
        if as_task:
            return any(leads_to_trials(folder.child(name), False) for name in folder.names())
        return is_experiment(folder)
    return False


def scan_experiment(directory: ExperimentDir, only: Iterable[str] | None = None) -> ExperimentScan:
    """Scan an experiment's bookkeeping and all of its entries, or `only` those."""
    directory.folder.refresh()
    experiment = ExperimentScan(directory, (), items=[_itself(directory.folder)])
    names = sorted({*(directory.folder.names() if only is None else only)} - {OURS}, key=natural)
    for start in range(0, len(names), _BATCH):
        batch = names[start : start + _BATCH]
        trials = _scan_trials([TrialDir(directory, name) for name in batch if is_name(name)])
        experiment.trials += trials
    others = sorted(set(names).difference(experiment.records()), key=natural)
    for name in others:
        experiment.items += _strays(directory.folder, name)
    if moved := trial_dir.symlinks_in(directory, others).moved:
        experiment.trials += filter(None, (_scan_moved(TrialDir(directory, n)) for n in moved))
        experiment.trials.sort(key=lambda trial: natural(trial.dir.id))
    # Read after the trials: a first run fixes the direction before it saves anything.
    try:
        experiment.directions = directory.settings().directions
    except CorruptStateError as error:
        if experiment.trials:  # otherwise the experiment is only being made
            warn(f"{error} Until then none of its checkpoints is collected.")
    _protect_best(experiment)
    _add_bookkeeping(experiment)
    return experiment


def _protect_best(experiment: ExperimentScan) -> None:
    """Find the best checkpoint and the Pareto front. Without a direction, protect them all."""
    if experiment.direction is None:
        for item in experiment.all_items():
            if item.kind is ItemKind.CHECKPOINT:
                item.protection = Protection.UNRANKED
        return
    trials = {trial.dir.id: trial for trial in experiment.trials}
    steps = {trial.dir.id: trial.steps for trial in experiment.trials}
    best = ranking.best_checkpoint(experiment.records(), steps, experiment.directions)
    if best is not None:
        experiment.best = (trials[best.trial].dir, best.step, best.value)
        _protect(trials[best.trial], [best.step], Protection.BEST)
    if len(experiment.directions) > 1:
        for name in ranking.pareto_front(experiment.records(), experiment.directions):
            # What a trial returned may be of its last step, or of its best.
            own_best = trials[name].record.progress.ranked(steps[name], experiment.sign)[:1]
            _protect(trials[name], [*steps[name][-1:], *own_best], Protection.PARETO)


def _protect(trial: TrialScan, steps: list[int], protection: Protection) -> None:
    """Give these checkpoints that protection, unless they have a stronger one."""
    for item in trial.items:
        if item.step in steps and item.protection in (None, Protection.RESUME_POINT):
            item.protection = protection


def scan_trial(directory: TrialDir) -> TrialScan | None:
    """Scan one trial. None if the folder is no trial's."""
    return next(iter(_scan_trials([directory])), None)


def _scan_moved(directory: TrialDir) -> TrialScan | None:
    """Scan a trial behind a symlink. It takes no room in the store, so none of it is collected."""
    stats = _stats_of_a_trial(directory.folder.resolve())
    if stats is None:
        return None
    trial = _sort_out(directory, stats, directory.current(repair=False))
    for item in trial.items:
        item.files = [stat._replace(occupied=0, blob=None) for stat in item.files]
        item.protection = Protection.MOVED
        if item.kind is ItemKind.LITTER:
            item.kind = ItemKind.OTHER
    return trial


def _scan_trials(directories: list[TrialDir]) -> list[TrialScan]:
    """Scan trials stage by stage. That keeps the code in cache, and is a quarter faster."""
    found = [(each, stats) for each in directories if (stats := _stats_of_a_trial(each.folder))]
    records = [directory.current(repair=False) for directory, _ in found]
    return [_sort_out(*each, record) for each, record in zip(found, records, strict=True)]


def _stats_of_a_trial(folder: Folder) -> dict[str, Stat] | None:
    stats: dict[str, Stat] = {}
    with unless_unreadable():
        stats = folder.stats()
    return stats if "" in stats and (meta.FILE in stats or trial_dir.is_trial(stats)) else None


def _sort_out(directory: TrialDir, rest: dict[str, Stat], record: Record) -> TrialScan:
    """Group a trial's entries into items. An entry leaves `rest` once it is in one."""
    folder = directory.folder
    items = [Item(ItemKind.OTHER, folder, "", [rest.pop("")])]
    if meta.FILE in rest and not rest[meta.FILE].is_folder:
        items.append(Item(ItemKind.OTHER, folder, meta.FILE, [rest.pop(meta.FILE)]))
    checkpoints = _take_checkpoints(folder, rest, record, items)
    items += checkpoints
    for name in sorted(rest):
        items += _other_items(folder, name)
    if record.status is Status.RUNNING:
        for item in items:
            item.kind = ItemKind.OTHER if item.kind is ItemKind.LITTER else item.kind
            item.protection = Protection.RUNNING
    return TrialScan(directory, record, [item.step for item in checkpoints], items)


def _take_checkpoints(
    folder: Folder, rest: dict[str, Stat], record: Record, others: list[Item]
) -> list[Item]:
    """Take the checkpoints from `rest`, oldest first, each with the files that go with it.

    What lies among those files, but would stay, is added to `others`.
    """
    checkpoints = []
    for file, stat in list(rest.items()):
        step = states.step_of(file)
        if step is None or stat.is_folder:
            continue
        # The record vouches for most, which spares reading them.
        if step in record.saved or may_be_checkpoint(folder, file):
            checkpoints.append(Item(ItemKind.CHECKPOINT, folder, file, [rest.pop(file)], step))
    checkpoints.sort(key=lambda item: item.step)
    if rest:  # most trials have nothing else
        segments = _take_segments(folder, rest, record, others) if checkpoints else []
        for item in checkpoints:
            beside = shared.folder_name(item.name)
            if rest.pop(beside, None):
                item.files += _shared_files(folder, beside, others)
            item.files += segments  # every checkpoint holds them, so they are freed with the last
            if trial_dir.pin_file(item.step) in rest:
                item.protection = Protection.PINNED
    if checkpoints and record.status in RESUMABLE:
        checkpoints[-1].protection = checkpoints[-1].protection or Protection.RESUME_POINT
    return checkpoints


def may_be_checkpoint(folder: Folder, file: str) -> bool:
    """False if the content shows that it is the user's own file, under a checkpoint's name."""
    with suppress(FileNotFoundError), unless_unreadable():
        return states.is_checkpoint(folder, file)
    return True


def _take_segments(
    folder: Folder, rest: dict[str, Stat], record: Record, others: list[Item]
) -> list[Stat]:
    """Take the history's folder from `rest`, and return the segments that collection can free."""
    if not rest.pop(history.FOLDER, None):
        return []
    # Those that a fork has inherited stay, as its record counts on them.
    lasts = [last for last in history.segments_of(folder) if last > record.inherited]
    names = set(map(history.segment_file, lasts))
    segments = []
    for item in _strays(folder, history.FOLDER):
        if item.name in names:
            segments += item.files
        else:
            others.append(item)
    return segments


def _other_items(folder: Folder, name: str) -> list[Item]:
    """Return the items of a trial's entry that belongs to none of its checkpoints."""
    items: list[Item] = []
    step = states.step_of(name.removesuffix(shared.FOLDER_SUFFIX) + states.SUFFIX)
    if step is not None and name.endswith(shared.FOLDER_SUFFIX):
        if found := _shared_files(folder, name, items):
            items.append(Item(ItemKind.LITTER, folder, name, found, orphans_of=step))
        return items
    for item in _strays(folder, name):
        if item.folder is folder and item.kind is ItemKind.OTHER and not _is_folder(item.files):
            _recognise(item)
        items.append(item)
    return items


def _recognise(item: Item) -> None:
    """Give a kind to a file in a trial's folder, if it is a state."""
    name = item.name
    if name == trial_dir.POST_MORTEM + states.SUFFIX and trial_dir.has_post_mortem(item.folder):
        item.kind = ItemKind.POST_MORTEM
    elif name.endswith(states.SUFFIX) and is_name(name.removesuffix(states.SUFFIX)):
        item.kind = ItemKind.NAMED
        item.protection = Protection.SAVED_BY_NAME
    elif name.endswith(trial_dir.DAMAGED) and states.step_of(name.removesuffix(trial_dir.DAMAGED)):
        item.kind = ItemKind.DAMAGED if may_be_checkpoint(item.folder, name) else ItemKind.OTHER


def _shared_files(folder: Folder, name: str, others: list[Item]) -> list[Stat]:
    """List what would go with a checkpoint's shared files, and add what would stay to `others`."""
    inner = folder.child(name)
    own = _entry(folder, name)
    names = inner.names() if _is_folder(own) else []
    ours = [entry for entry in shared.names_in(inner) if entry in names]
    found = [stat for entry in ours for stat in _entry(inner, entry)]
    if _is_folder(own) and len(ours) == len(names):
        return found + own
    others.append(Item(ItemKind.OTHER, folder, name, own))
    others += [item for entry in names if entry not in ours for item in _strays(inner, entry)]
    return found


def _add_bookkeeping(experiment: ExperimentScan) -> None:
    """Add the items that belong to no trial: the bookkeeping, the leases and the pool."""
    directory = experiment.dir
    experiment.items += [
        _itself(directory.bookkeeping),
        _itself(directory.leases),
        _itself(directory.pool),
    ]
    for folder, name, stat in directory.folder.maintenance.stranded():
        experiment.items.append(Item(ItemKind.LITTER, folder, name, [stat]))
    if backing := directory.folder.maintenance.backing():
        experiment.items.append(Item(ItemKind.OTHER, directory.bookkeeping, "", backing))
    for name in directory.bookkeeping.names():
        if name not in (directory.leases.name, directory.pool.name):
            experiment.items += _strays(directory.bookkeeping, name)
    for token in directory.leases.names():
        found = walk(directory.leases, token)
        is_litter = _is_folder(found) and directory.leases.is_abandoned(token)
        item = Item(
            ItemKind.LITTER if is_litter else ItemKind.OTHER, directory.leases, token, found
        )
        item.protection = None if is_litter else Protection.RUNNING
        experiment.items.append(item)
    if entries := directory.pool.names():
        used = blobs(experiment.all_items())
        ours = set(shared.names_in(directory.pool))
        for name in entries:
            if name not in ours:
                experiment.items += _strays(directory.pool, name)
            elif found := _entry(directory.pool, name):
                item = Item(ItemKind.LITTER, directory.pool, name, found)
                if found[0].blob in used:
                    experiment.pool.append(item)
                else:
                    experiment.items.append(item)
