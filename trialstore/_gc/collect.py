"""Collect: delete what `eviction` chose, beside live writers, readers and other collectors.

The choice is made without a lock. Each deletion takes the guard for a moment, and happens only
if its trial is still as it was found.
"""

from __future__ import annotations

import errno
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from trialstore._backends.base import Folder
from trialstore._backends.posix import atomic as files
from trialstore._backends.posix import leases
from trialstore._gc import policy as eviction
from trialstore._gc import scan as inventory
from trialstore._gc.policy import Ledger, Policy
from trialstore._gc.scan import Item, Stock, TrialStock
from trialstore._gc.usage import table, unique_bytes
from trialstore._storage import states
from trialstore._store import trial_dir as slots
from trialstore._store.experiment_dir import Home
from trialstore._store.record import RESUMABLE
from trialstore._units import Duration, Size, format_size, parse_duration, parse_size

Progress = Callable[[int, int], None]  # done, of how many
_SLOW_TO_FREE = 4 * 1024 * 1024


@dataclass(frozen=True)
class Entry:
    path: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class CollectionReport:
    """What went, what stayed, and why. An entry that went counts only the bytes that it freed."""

    freed_bytes: int
    remaining_bytes: int
    paused_bytes: int  # what include_paused could free besides
    max_bytes: int | None
    dry_run: bool
    removed: list[Entry] = field(repr=False)
    kept: list[Entry] = field(repr=False)

    @property
    def budget_met(self) -> bool:
        return self.max_bytes is None or self.remaining_bytes <= self.max_bytes

    def __str__(self) -> str:
        rows = [["", "files", "size"]]
        went = "would go" if self.dry_run else "removed"
        for title, entries in ((went, self.removed), ("kept", self.kept)):
            counts, sizes = Counter(entry.reason for entry in entries), Counter[str]()
            for entry in entries:
                sizes[entry.reason] += entry.bytes
            rows += [[f"{title}: {r}", str(n), format_size(sizes[r])] for r, n in counts.items()]
        freed, left = format_size(self.freed_bytes), format_size(self.remaining_bytes)
        lines = [table(rows)] if len(rows) > 1 else []
        lines.append(f"{'Would free' if self.dry_run else 'Freed'} {freed}, leaving {left}.")
        if self.paused_bytes:
            lines.append(
                f"Paused and interrupted trials hold {format_size(self.paused_bytes)}, which "
                "include_paused would give up."
            )
        if self.max_bytes is not None and not self.budget_met:
            budget = format_size(self.max_bytes)
            lines.append(f"The budget of {budget} cannot be met: the rest has to stay.")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def policy_of(ttl: Duration | None, max_bytes: Size | None, include_paused: bool) -> Policy:
    return Policy(
        None if ttl is None else parse_duration(ttl),
        None if max_bytes is None else parse_size(max_bytes),
        include_paused,
    )


def collect(
    stocks: Sequence[Stock],
    loose: Sequence[Item],
    policy: Policy,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> CollectionReport:
    now = time.time()

    def age(item: Item, trial: TrialStock) -> float:
        saved = trial.record.saved.get(item.step) or states.saved_at(item.folder, item.name)
        # A fork's first checkpoint is as young as the fork, and no clock makes an age negative.
        return max(0, now - max(saved or now, trial.record.created if trial.record.parent else 0))

    items = [*loose, *(item for stock in stocks for item in stock.all_items())]
    elsewhere = set().union(*(stock.elsewhere for stock in stocks))
    ledger, removed, gone = Ledger(items, elsewhere), [], set()
    homes = {stock.home.leases.label: stock.home for stock in stocks}
    chosen = eviction.choose(stocks, loose, policy, age)
    for done, ((_, _, item, trial), reason) in enumerate(chosen, 1):
        if trial is not None:
            taken = dry_run or _take_from_trial(item, trial, reason)
        else:
            taken = dry_run or _take_litter(item, homes.get(item.folder.label))
        if taken or item.folder.stat(item.name) is None:  # another collector may have been first
            gone.add(item)
            freed = ledger.drop(item)
            removed += [Entry(item.label, freed, reason)] if taken else []
        if progress is not None:
            progress(done, len(chosen))

    for stock in stocks if gone and not dry_run else ():
        # The pool is only a cache, so a link from outside the store must not keep an entry.
        used = stock.elsewhere | inventory.identities(i for i in stock.all_items() if i not in gone)
        for entry in stock.pool:
            if entry.files[0].identity not in used:
                entry.folder.remove(entry.name)
    staying = [item for item in items if item not in gone]
    unpaused = unique_bytes(i for i in staying if i.protection != inventory.RESUME_POINT)
    changed = {candidate.item: "its trial changed meanwhile" for candidate, _ in chosen}
    is_over = policy.max_bytes is not None and ledger.total > policy.max_bytes
    default = "deleting it would free nothing" if is_over else "within the limits"
    return CollectionReport(
        freed_bytes=sum(entry.bytes for entry in removed),
        remaining_bytes=ledger.total,
        paused_bytes=0 if policy.include_paused else ledger.total - unpaused,
        max_bytes=policy.max_bytes,
        dry_run=dry_run,
        removed=removed,
        kept=[
            Entry(item.label, unique_bytes([item]), changed.get(item, item.protection or default))
            for item in staying
            if item.kind not in (inventory.OTHER, inventory.LITTER)
        ],
    )


@contextmanager
def _despite_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def _take_litter(item: Item, lease_home: Home | None) -> bool:
    if item.folder.stat(item.name) is None:
        return False
    if lease_home is None:
        files.discard(item.label)
        return item.folder.stat(item.name) is None
    with lease_home.guard():
        if not leases.is_abandoned(item.label):
            return False
        # First let the trial count the death, for which this lease is the evidence.
        with _despite_a_full_disk():
            slot = slots.Slot(lease_home, slots.trial_of_lease(lease_home, item.name) or item.name)
            if slot.folder.stat() is not None:
                slot.settle()
        lease_home.leases.revoke(item.name)
    return True


def _take_from_trial(item: Item, trial: TrialStock, reason: str) -> bool:
    slot, folder = trial.slot, item.folder
    with ExitStack() as stack:
        if item.files and item.files[0].size > _SLOW_TO_FREE:
            with suppress(FileNotFoundError):  # freed at its last close, so after the guard
                stack.enter_context(folder.linger(item.name))
        via = stack.enter_context(slot.home.guard())
        record, found = slot.current(repair=False), trial.record
        if (record.status, record.progress.step) != (found.status, found.progress.step):
            return False
        if folder.stat(item.name) is None:
            return False
        if record.status == "interrupted":
            with _despite_a_full_disk():
                slot.settle()  # fences an owner that is only frozen
        if item.kind == inventory.CHECKPOINT:
            if folder.stat(slots.pin_file(item.step)) is not None:
                return False
            if record.status in RESUMABLE and [item.step] == slot.steps()[-1:]:
                return item.protection == inventory.RESUME_POINT and _evict(
                    item, trial, reason, via
                )
            slot.remove_checkpoint(item.step, via)
        elif item.name.endswith(".shared"):
            file = item.name.removesuffix(".shared") + states.SUFFIX
            if folder.stat(file) is not None:
                return False
            slot.remove_links(file, via)
        elif item.kind == inventory.LITTER:
            files.discard(item.label)
        else:
            folder.remove(item.name, via)
    return True


def _evict(item: Item, trial: TrialStock, reason: str, via: Folder | None) -> bool:
    """Take a resume point. The status changes first, unless there is no room to write it."""

    def prune() -> None:
        with trial.slot.changing() as record:
            record.status, record.owner = "pruned", None
            record.reason = f"collection took its resume point: {reason.partition(',')[0]}"
        trial.record.status = "pruned"

    with _despite_a_full_disk():
        prune()
    trial.slot.remove_checkpoint(item.step, via)
    if trial.record.status != "pruned":
        prune()
    return True
