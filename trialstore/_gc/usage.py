"""What a store occupies, counted as du counts it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialstore._backends.base import Folder
from trialstore._gc import scan
from trialstore._gc.scan import Blob, ExperimentScan, Item, ItemKind, TreeScan, TrialScan
from trialstore._storage import background
from trialstore._store.record import Status
from trialstore._tables import table
from trialstore._units import format_size


@dataclass(frozen=True)
class Usage:
    """What a folder of a store occupies. It prints as a table.

    Parts that share a file each count it, so they can sum to more than the whole.

    Attributes:
        name: The folder's.
        disk_bytes: As du counts them: each file once, however many names it has.
        logical_bytes: As if nothing were shared.
        memory_bytes: An in-memory store's contents, or this process's buffers for background saves.
        litter_bytes: Left by writers that died.
        reclaimable_bytes: What ``gc(ttl=0)`` would free.
        trials: Their count.
        checkpoints: The count of those that are kept.
        breakdown: The same for each task, experiment or trial within, by name.
        by_status: The same for the trials of each status.
    """

    name: str
    disk_bytes: int
    logical_bytes: int
    memory_bytes: int
    litter_bytes: int
    reclaimable_bytes: int
    trials: int
    checkpoints: int
    breakdown: dict[str, Usage] = field(default_factory=dict, repr=False)
    by_status: dict[str, Usage] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return usage_table(self, _parts(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def _parts(usage: Usage, prefix: str = "") -> Iterator[tuple[str, Usage]]:
    """Yield the tasks and experiments within; trials would be too many."""
    for name, part in usage.breakdown.items():
        if part.by_status or not part.trials:
            yield prefix + name, part
            yield from _parts(part, f"{prefix}{name}/")


def usage_table(total: Usage, parts: Iterable[tuple[str, Usage]]) -> str:
    """Lay out the parts, the statuses and the total. Disk or memory is left out if unused."""
    kinds = ["disk", "memory", "logical", "litter", "reclaimable"]
    kinds = [k for k in kinds if k not in ("disk", "memory") or getattr(total, f"{k}_bytes")]
    fields = [f"{kind}_bytes" for kind in kinds]
    rows = [["", "trials", "checkpoints", *kinds]]
    statuses = [(f"all {status}", part) for status, part in total.by_status.items()]
    for name, part in [*parts, *statuses, ("total", total)]:
        sizes = [format_size(getattr(part, each)) for each in fields]
        rows.append([name, str(part.trials), str(part.checkpoints), *sizes])
    return table(rows)


def unique_bytes(items: Iterable[Item]) -> int:
    """Count the items' bytes, with each file once however many names it has."""
    return sum({stat.blob: stat.occupied for item in items for stat in item.files}.values())


@dataclass(slots=True)
class _Tally:
    """Sizes by file, so that tallies add up without counting a shared file twice."""

    files: dict[Blob, int] = field(default_factory=dict)
    spare: dict[Blob, int] = field(default_factory=dict)
    litter: dict[Blob, int] = field(default_factory=dict)
    logical: int = 0
    trials: int = 0
    checkpoints: int = 0

    def add(self, other: _Tally) -> None:
        self.files.update(other.files)
        self.spare.update(other.spare)
        self.litter.update(other.litter)
        self.logical += other.logical
        self.trials += other.trials
        self.checkpoints += other.checkpoints


_Tallies = defaultdict[Status | None, _Tally]  # by status, and None for what belongs to no trial


class _Meter:
    """Measures the parts of one scan, knowing which files the whole of it needs."""

    def __init__(
        self, experiments: Sequence[ExperimentScan], loose: Sequence[Item], on_disk: bool
    ) -> None:
        self._on_disk = on_disk
        items = [*loose, *(item for experiment in experiments for item in experiment.all_items())]
        elsewhere = set().union(*(experiment.elsewhere for experiment in experiments))
        needed = (item for item in items if item.kind is ItemKind.OTHER or item.protection)
        self._needed = elsewhere | scan.blobs(needed)
        self._in_use = elsewhere | scan.blobs(
            item for item in items if item.kind is not ItemKind.LITTER
        )

    def _tally(self, items: Iterable[Item]) -> _Tally:
        tally = _Tally()
        for item in items:
            for stat in item.files:
                tally.files[stat.blob] = stat.occupied
                tally.logical += stat.occupied
                if stat.blob not in self._needed:
                    tally.spare[stat.blob] = stat.occupied
                    if stat.blob not in self._in_use:
                        tally.litter[stat.blob] = stat.occupied
        return tally

    def _usage(self, name: str, tally: _Tally, buffers: int = 0) -> Usage:
        total = sum(tally.files.values())
        return Usage(
            name=name,
            disk_bytes=total if self._on_disk else 0,
            logical_bytes=tally.logical,
            memory_bytes=buffers if self._on_disk else total,
            litter_bytes=sum(tally.litter.values()),
            reclaimable_bytes=sum(tally.spare.values()),
            trials=tally.trials,
            checkpoints=tally.checkpoints,
        )

    def trial(self, trial: TrialScan) -> tuple[Usage, _Tally]:
        tally = self._tally(trial.items)
        tally.trials = 1
        tally.checkpoints = len(trial.steps)
        return self._usage(trial.dir.id, tally), tally

    def measure(self, found: TreeScan | ExperimentScan) -> tuple[Usage, _Tallies]:
        tallies: _Tallies = defaultdict(_Tally, {None: self._tally(found.items)})
        parts: dict[str, Usage] = {}
        if isinstance(found, ExperimentScan):
            folder: Folder = found.dir.folder
            for trial in found.trials:
                parts[trial.dir.id], tally = self.trial(trial)
                tallies[trial.record.status].add(tally)
        else:
            folder = found.folder
            for part, inner in map(self.measure, found.parts):
                parts[part.name] = part
                for status, tally in inner.items():
                    tallies[status].add(tally)
        total = _Tally()
        for tally in tallies.values():
            total.add(tally)
        usage = self._usage(folder.name, total, background.buffered_bytes(folder))
        usage.breakdown.update(parts)
        for status in (status for status in Status if status in tallies):
            usage.by_status[status.value] = self._usage(status.value, tallies[status])
        return usage, tallies


def measure(found: TreeScan | ExperimentScan) -> Usage:
    """Return the usage of what was scanned, with its breakdown."""
    if isinstance(found, ExperimentScan):
        meter = _Meter([found], [], not found.dir.folder.in_memory)
    else:
        meter = _Meter(found.experiments(), found.loose(), not found.folder.in_memory)
    return meter.measure(found)[0]
