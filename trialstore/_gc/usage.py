"""What a store occupies, counted as du counts it."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialstore._backends.base import Folder
from trialstore._gc import scan as inventory
from trialstore._gc.scan import Identity, Item, Stock, Survey, TrialStock
from trialstore._storage import background
from trialstore._store.record import STATUSES
from trialstore._units import format_size


@dataclass(frozen=True)
class Usage:
    """One folder's bytes. Parts that share a file each count it, so they can sum to more."""

    name: str
    disk_bytes: int  # each file once, however many links it has
    logical_bytes: int  # as if nothing were shared
    memory_bytes: int  # an in-memory store's contents, and this process's background buffers
    litter_bytes: int  # left by writers that died
    reclaimable_bytes: int  # what gc(ttl=0) would free
    trials: int
    checkpoints: int
    breakdown: dict[str, Usage] = field(default_factory=dict, repr=False)
    by_status: dict[str, Usage] = field(default_factory=dict, repr=False)

    def _parts(self, prefix: str = "") -> Iterator[tuple[str, Usage]]:
        """The tasks and experiments within; trials would be too many."""
        for name, part in self.breakdown.items():
            if part.by_status or not part.trials:
                yield prefix + name, part
                yield from part._parts(f"{prefix}{name}/")

    def __str__(self) -> str:
        return usage_table(self, self._parts())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def usage_table(total: Usage, parts: Iterable[tuple[str, Usage]]) -> str:
    """The parts, the statuses and the total. A kind of bytes that there are none of is left out."""
    kinds = ["disk", "memory", "logical", "litter", "reclaimable"]
    kinds = [k for k in kinds if k not in ("disk", "memory") or getattr(total, f"{k}_bytes")]
    fields = [f"{kind}_bytes" for kind in kinds]
    rows = [["", "trials", "checkpoints", *kinds]]
    statuses = [(f"all {status}", part) for status, part in total.by_status.items()]
    for name, part in [*parts, *statuses, ("total", total)]:
        sizes = [format_size(getattr(part, each)) for each in fields]
        rows.append([name, str(part.trials), str(part.checkpoints), *sizes])
    return table(rows)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)


def table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> str:
    """Columns are set to the right, but for those in `left`."""
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        widths = list(map(_width, cells))
        widest, pad = max(widths), str.ljust if index in left else str.rjust
        columns.append([pad(c, widest + len(c) - w) for c, w in zip(cells, widths, strict=True)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def unique_bytes(items: Iterable[Item]) -> int:
    return sum({stat.identity: stat.occupied for item in items for stat in item.files}.values())


@dataclass(slots=True)
class _Tally:
    """Sizes by file, so that tallies add up without counting a shared file twice."""

    held: dict[Identity, int] = field(default_factory=dict)
    spare: dict[Identity, int] = field(default_factory=dict)
    litter: dict[Identity, int] = field(default_factory=dict)
    logical: int = 0
    trials: int = 0
    checkpoints: int = 0

    def add(self, other: _Tally) -> None:
        self.held.update(other.held)
        self.spare.update(other.spare)
        self.litter.update(other.litter)
        self.logical += other.logical
        self.trials += other.trials
        self.checkpoints += other.checkpoints


_Tallies = defaultdict[str | None, _Tally]  # by status, and None for what belongs to no trial


class _Meter:
    def __init__(self, stocks: Sequence[Stock], loose: Sequence[Item], on_disk: bool) -> None:
        self._on_disk = on_disk
        items = [*loose, *(item for stock in stocks for item in stock.all_items())]
        elsewhere = set().union(*(stock.elsewhere for stock in stocks))
        needed = (item for item in items if item.kind == inventory.OTHER or item.protection)
        self._needed = elsewhere | inventory.identities(needed)
        self._in_use = elsewhere | inventory.identities(
            item for item in items if item.kind != inventory.LITTER
        )

    def _tally(self, items: Iterable[Item]) -> _Tally:
        tally = _Tally()
        for item in items:
            for stat in item.files:
                tally.held[stat.identity] = stat.occupied
                tally.logical += stat.occupied
                if stat.identity not in self._needed:
                    tally.spare[stat.identity] = stat.occupied
                    if stat.identity not in self._in_use:
                        tally.litter[stat.identity] = stat.occupied
        return tally

    def _usage(self, name: str, tally: _Tally, buffers: int = 0) -> Usage:
        held = sum(tally.held.values())
        return Usage(
            name=name,
            disk_bytes=held if self._on_disk else 0,
            logical_bytes=tally.logical,
            memory_bytes=buffers if self._on_disk else held,
            litter_bytes=sum(tally.litter.values()),
            reclaimable_bytes=sum(tally.spare.values()),
            trials=tally.trials,
            checkpoints=tally.checkpoints,
        )

    def trial(self, trial: TrialStock) -> tuple[Usage, _Tally]:
        tally = self._tally(trial.items)
        tally.trials, tally.checkpoints = 1, len(trial.steps)
        return self._usage(trial.slot.id, tally), tally

    def measure(self, found: Survey | Stock) -> tuple[Usage, _Tallies]:
        tallies: _Tallies = defaultdict(_Tally, {None: self._tally(found.items)})
        parts: dict[str, Usage] = {}
        if isinstance(found, Stock):
            folder: Folder = found.home.folder
            for trial in found.trials:
                parts[trial.slot.id], tally = self.trial(trial)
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
        usage.by_status.update({s: self._usage(s, tallies[s]) for s in STATUSES if s in tallies})
        return usage, tallies


def measure(found: Survey | Stock) -> Usage:
    if isinstance(found, Stock):
        meter = _Meter([found], [], found.home.folder.path is not None)
    else:
        meter = _Meter(found.stocks(), found.loose(), found.folder.path is not None)
    return meter.measure(found)[0]
