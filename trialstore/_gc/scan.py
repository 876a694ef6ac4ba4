"""Scan a store: what each file is, and what protects it. It changes nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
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


class Kind(Enum):
    CHECKPOINT = "checkpoint"
    POST_MORTEM = "post-mortem"
    DAMAGED = "damaged"
    LITTER = "litter"
    NAMED = "named state"
    OTHER = "other"


class Protection(Enum):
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

    kind: Kind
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
        """One trial, with the protections that it has within the whole."""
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
        """What belongs to no experiment."""
        return self.items + [item for part in self.parts for item in part.loose()]


def blobs(items: Iterable[Item]) -> set[Blob]:
    return {stat.blob for item in items for stat in item.files}


def _entry(folder: Folder, name: str = "") -> list[Stat]:
    return [] if (stat := folder.stat(name)) is None else [stat]


def _is_folder(found: list[Stat]) -> bool:
    return bool(found) and found[0].is_folder


def walk(folder: Folder, name: str) -> list[Stat]:
    """An entry and everything under it."""
    found = _entry(folder, name)
    if _is_folder(found):
        inner = folder.child(name)
        found += [stat for entry in inner.names() for stat in walk(inner, entry)]
    return found


def _itself(folder: Folder) -> Item:
    return Item(Kind.OTHER, folder, "", _entry(folder))


def _strays(folder: Folder, name: str) -> Iterator[Item]:
    """Anything unknown is never deleted, but for what dead writers left."""
    with unless_unreadable():  # du can't count it either
        if folder.maintenance.is_litter(name):
            yield Item(Kind.LITTER, folder, name, walk(folder, name))
            return
        found = _entry(folder, name)
        yield Item(Kind.OTHER, folder, name, found)
        if _is_folder(found):
            inner = folder.child(name)
            for entry in inner.names():
                yield from _strays(inner, entry)


def scan_tree(folder: Folder, is_root: bool, seen: list[str] | None = None) -> TreeScan:
    """Unlike du it follows a symlink to experiments, unless that is an alias such as "latest"."""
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
    if experiment.direction is None:
        for item in experiment.all_items():
            item.protection = (
                Protection.UNRANKED if item.kind is Kind.CHECKPOINT else item.protection
            )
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
        if item.kind is Kind.LITTER:
            item.kind = Kind.OTHER
    return trial


def _scan_trials(directories: list[TrialDir]) -> list[TrialScan]:
    """Stage by stage, which is a quarter faster than trial by trial: the code stays in cache."""
    found = [(each, stats) for each in directories if (stats := _stats_of_a_trial(each.folder))]
    records = [directory.current(repair=False) for directory, _ in found]
    return [_sort_out(*each, record) for each, record in zip(found, records, strict=True)]


def _stats_of_a_trial(folder: Folder) -> dict[str, Stat] | None:
    stats: dict[str, Stat] = {}
    with unless_unreadable():
        stats = folder.stats()
    return stats if "" in stats and (meta.FILE in stats or trial_dir.is_trial(stats)) else None


def _sort_out(directory: TrialDir, stats: dict[str, Stat], record: Record) -> TrialScan:
    folder = directory.folder
    steps = []
    items = [Item(Kind.OTHER, folder, "", [stats.pop("")])]
    rest = set(stats)
    if meta.FILE in rest and not stats[meta.FILE].is_folder:
        rest.remove(meta.FILE)
        items.append(Item(Kind.OTHER, folder, meta.FILE, [stats[meta.FILE]]))
    files = sorted([(step, name) for name in rest if (step := states.step_of(name)) is not None])
    has_more = len(rest) > len(files)  # most trials have nothing else
    segments = []  # every checkpoint holds them, so they are freed with the last
    if history.FOLDER in rest:
        rest.remove(history.FOLDER)
        # But those that a fork has inherited stay, as its record counts on them.
        own = [last for last in history.segments_of(folder) if last > record.inherited]
        ours = set(map(history.segment_file, own))
        for item in _strays(folder, history.FOLDER):
            if item.name in ours and files:
                segments += item.files
            else:
                items.append(item)
    for step, file in files:
        if _is_folder(found := [stats[file]]):
            continue
        rest.remove(file)
        if has_more and (beside := shared.folder_name(file)) in rest:
            rest.remove(beside)
            found += _shared_files(folder, beside, items)
        found += segments
        is_pinned = has_more and trial_dir.pin_file(step) in rest
        items.append(
            Item(
                Kind.CHECKPOINT, folder, file, found, step, Protection.PINNED if is_pinned else None
            )
        )
        steps.append(step)
    if steps and record.status in RESUMABLE:
        items[-1].protection = items[-1].protection or Protection.RESUME_POINT
    for name in sorted(rest):
        stem = name.removesuffix(shared.FOLDER_SUFFIX)
        if stem != name and (gone := states.step_of(stem + states.SUFFIX)) is not None:
            if found := _shared_files(folder, name, items):
                items.append(Item(Kind.LITTER, folder, name, found, orphans_of=gone))
            continue
        for item in _strays(folder, name):
            if item.folder is folder and item.kind is Kind.OTHER and not _is_folder(item.files):
                _recognise(item)
            items.append(item)
    if record.status is Status.RUNNING:
        for item in items:
            item.kind = Kind.OTHER if item.kind is Kind.LITTER else item.kind
            item.protection = Protection.RUNNING
    return TrialScan(directory, record, steps, items)


def _recognise(item: Item) -> None:
    name = item.name
    if name == trial_dir.POST_MORTEM + states.SUFFIX and trial_dir.has_post_mortem(item.folder):
        item.kind = Kind.POST_MORTEM
    elif name.endswith(states.SUFFIX) and is_name(name.removesuffix(states.SUFFIX)):
        item.kind = Kind.NAMED
        item.protection = Protection.SAVED_BY_NAME
    elif name.endswith(trial_dir.DAMAGED) and states.step_of(name.removesuffix(trial_dir.DAMAGED)):
        item.kind = Kind.DAMAGED


def _shared_files(folder: Folder, name: str, others: list[Item]) -> list[Stat]:
    """What would go with a checkpoint's shared files. What would stay is added to `others`."""
    inner = folder.child(name)
    own = _entry(folder, name)
    names = inner.names() if _is_folder(own) else []
    ours = [entry for entry in shared.names_in(inner) if entry in names]
    found = [stat for entry in ours for stat in _entry(inner, entry)]
    if _is_folder(own) and len(ours) == len(names):
        return found + own
    others.append(Item(Kind.OTHER, folder, name, own))
    others += [item for entry in names if entry not in ours for item in _strays(inner, entry)]
    return found


def _add_bookkeeping(experiment: ExperimentScan) -> None:
    directory = experiment.dir
    experiment.items += [
        _itself(directory.bookkeeping),
        _itself(directory.leases),
        _itself(directory.pool),
    ]
    for folder, name, stat in directory.folder.maintenance.stranded():
        experiment.items.append(Item(Kind.LITTER, folder, name, [stat]))
    if backing := directory.folder.maintenance.backing():
        experiment.items.append(Item(Kind.OTHER, directory.bookkeeping, "", backing))
    for name in directory.bookkeeping.names():
        if name not in (directory.leases.name, directory.pool.name):
            experiment.items += _strays(directory.bookkeeping, name)
    for token in directory.leases.names():
        found = walk(directory.leases, token)
        is_litter = _is_folder(found) and directory.leases.is_abandoned(token)
        item = Item(Kind.LITTER if is_litter else Kind.OTHER, directory.leases, token, found)
        item.protection = None if is_litter else Protection.RUNNING
        experiment.items.append(item)
    if entries := directory.pool.names():
        used = blobs(experiment.all_items())
        ours = set(shared.names_in(directory.pool))
        for name in entries:
            if name not in ours:
                experiment.items += _strays(directory.pool, name)
            elif found := _entry(directory.pool, name):
                in_use = found[0].blob in used
                (experiment.pool if in_use else experiment.items).append(
                    Item(Kind.LITTER, directory.pool, name, found)
                )
