"""What a store occupies, counted as du counts it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from trialstore._storage import background
from trialstore._storage.folder import Folder
from trialstore._system.units import format_size
from trialstore._trials import inventory
from trialstore._trials.inventory import Item, Stock, TrialStock
from trialstore._trials.records import STATUSES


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

    def _rows(self, prefix: str = "") -> Iterator[tuple[str, Usage]]:
        """The tasks and experiments within; trials would be too many."""
        for name, part in self.breakdown.items():
            if part.by_status or not part.trials:
                yield prefix + name, part
                yield from part._rows(f"{prefix}{name}/")

    def __str__(self) -> str:
        rows = [["", "trials", "checkpoints", "disk", "logical", "memory", "litter", "reclaimable"]]
        for name, part in [*self._rows(), *self.by_status.items(), ("total", self)]:
            sizes = (part.disk_bytes, part.logical_bytes, part.memory_bytes, part.litter_bytes)
            counts = [str(part.trials), str(part.checkpoints)]
            rows.append([name, *counts, *map(format_size, (*sizes, part.reclaimable_bytes))])
        return table(rows)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def unique_bytes(items: Iterable[Item]) -> int:
    return sum({stat.identity: stat.occupied for item in items for stat in item.files}.values())


def is_collectable(item: Item) -> bool:
    return item.kind != inventory.OTHER and item.protection is None


class Meter:
    def __init__(self, stocks: Sequence[Stock], on_disk: bool) -> None:
        self._on_disk = on_disk
        self._needed: set[tuple[int, int]] = set()
        self._in_use: set[tuple[int, int]] = set()
        for item in (item for stock in stocks for item in stock.all_items()):
            if item.kind != inventory.LITTER:
                self._in_use.update(stat.identity for stat in item.files)
                if not is_collectable(item):
                    self._needed.update(stat.identity for stat in item.files)

    def measure(
        self,
        name: str,
        trials: Sequence[TrialStock],
        loose: Sequence[Item] = (),
        folder: Folder | None = None,
        breakdown: dict[str, Usage] | None = None,
    ) -> Usage:
        """A `folder` that holds trials also gets its buffers, and its usage by status."""
        items = [*loose, *(item for trial in trials for item in trial.items)]
        sizes, spare, logical = {}, {}, 0
        for item in items:
            for stat in item.files:
                sizes[stat.identity] = stat.occupied
                logical += stat.occupied
                if stat.identity not in self._needed and is_collectable(item):
                    spare[stat.identity] = stat.occupied
        grouped = defaultdict(list)
        for trial in trials if folder else ():
            grouped[trial.record.status].append(trial)
        held = sum(sizes.values())
        buffers = background.buffered_bytes(folder) if folder else 0
        return Usage(
            name=name,
            disk_bytes=held if self._on_disk else 0,
            logical_bytes=logical,
            memory_bytes=buffers if self._on_disk else held,
            litter_bytes=sum(size for key, size in spare.items() if key not in self._in_use),
            reclaimable_bytes=sum(spare.values()),
            trials=len(trials),
            checkpoints=sum(len(trial.steps) for trial in trials),
            breakdown=breakdown or {},
            by_status={s: self.measure(s, grouped[s]) for s in STATUSES if s in grouped},
        )

    def experiment(self, stock: Stock) -> Usage:
        parts = {trial.slot.id: self.measure(trial.slot.id, [trial]) for trial in stock.trials}
        folder = stock.home.folder
        return self.measure(folder.name, stock.trials, stock.items, folder, parts)

    def above(
        self, folder: Folder, stocks: Sequence[Stock], loose: Sequence[Item], parts: Iterable[Usage]
    ) -> Usage:
        trials = [trial for stock in stocks for trial in stock.trials]
        items = [*loose, *(item for stock in stocks for item in stock.items)]
        return self.measure(folder.name, trials, items, folder, {part.name: part for part in parts})
