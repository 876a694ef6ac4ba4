"""Collect: delete what `policy` chose, beside live writers, readers and other collectors.

The choice is made without a lock. Each deletion takes the guard for a moment, and happens only
if its trial is still as it was found.
"""

from __future__ import annotations

import errno
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trialstore._backends.base import Delete, Fence
from trialstore._gc import scan
from trialstore._gc.policy import Ledger, Limit, Policy, choose
from trialstore._gc.scan import ExperimentScan, Item, ItemKind, Protection, TrialScan
from trialstore._gc.usage import unique_bytes
from trialstore._storage import states
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import RESUMABLE, Cause, Outcome, Record, Status
from trialstore._store.trial_dir import TrialDir, trial_of_lease
from trialstore._tables import table
from trialstore._units import format_size


@dataclass(frozen=True)
class CollectionEntry:
    """One file of a `CollectionReport`, with its shared files.

    Attributes:
        path: Where it is, or was.
        bytes: What it occupies, or for one that went, the bytes that this freed.
        reason: Why it went or stayed.
    """

    path: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class CollectionReport:
    """What a collection took, what it left, and why. It prints as a table.

    Attributes:
        freed_bytes: The bytes that were freed, or in a dry run would be.
        remaining_bytes: What is left.
        paused_bytes: What `include_paused` could free besides.
        max_bytes: The budget, if there was one.
        dry_run: Whether nothing was really deleted.
        removed: What went.
        kept: The states that stayed.
    """

    freed_bytes: int
    remaining_bytes: int
    paused_bytes: int
    max_bytes: int | None
    dry_run: bool
    removed: list[CollectionEntry] = field(repr=False)
    kept: list[CollectionEntry] = field(repr=False)

    @property
    def budget_met(self) -> bool:
        """Whether what is left fits in `max_bytes`; True without a budget."""
        return self.max_bytes is None or self.remaining_bytes <= self.max_bytes

    def __str__(self) -> str:
        rows = [["", "files", "size"]]
        went = "would go" if self.dry_run else "removed"
        for title, entries in ((went, self.removed), ("kept", self.kept)):
            counts = Counter(entry.reason for entry in entries)
            sizes = Counter[str]()
            for entry in entries:
                sizes[entry.reason] += entry.bytes
            rows += [[f"{title}: {r}", str(n), format_size(sizes[r])] for r, n in counts.items()]
        freed = format_size(self.freed_bytes)
        left = format_size(self.remaining_bytes)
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


def collect(
    experiments: Sequence[ExperimentScan],
    loose: Sequence[Item],
    policy: Policy,
    dry_run: bool = False,
    advance: Callable[[int, int], None] | None = None,
) -> CollectionReport:
    """Delete what `policy` chooses. `advance` is told how many deletions are done, of how many."""
    items = [*loose, *(item for experiment in experiments for item in experiment.all_items())]
    elsewhere = set().union(*(experiment.elsewhere for experiment in experiments))
    ledger = Ledger(items, elsewhere)
    removed = []
    gone = set()
    changed = set()
    by_leases = {experiment.dir.leases.label: experiment.dir for experiment in experiments}
    chosen = choose(experiments, loose, policy, partial(_age, time.time()))
    for done, (candidate, limit) in enumerate(chosen, 1):
        item = candidate.item
        trial = candidate.trial
        # The scan took the record's word for it, but the user may have replaced the file.
        if item.kind is ItemKind.CHECKPOINT and not scan.may_be_checkpoint(item.folder, item.name):
            item.protection = Protection.SAVED_BY_NAME
            continue
        if dry_run:
            taken = True
        elif trial is None:
            taken = _take_litter(item, by_leases.get(item.folder.label))
        else:
            taken = trial.dir.experiment.transact(partial(_take_from_trial, item, trial, limit))
        if taken:
            gone.add(item)
            removed.append(CollectionEntry(item.label, ledger.drop(item), candidate.reason(limit)))
        elif item.folder.stat(item.name) is None:  # another collector was first
            gone.add(item)
            ledger.drop(item)
        else:
            changed.add(item)
        if advance is not None:
            advance(done, len(chosen))
    if gone and not dry_run:
        for experiment in experiments:
            _empty_pool(experiment, gone)

    staying = [item for item in items if item not in gone]
    unpaused = unique_bytes(i for i in staying if i.protection is not Protection.RESUME_POINT)
    is_over = policy.max_bytes is not None and ledger.total > policy.max_bytes
    default = "deleting it would free nothing" if is_over else "within the limits"

    def why_kept(item: Item) -> str:
        if item in changed:
            return "its trial changed meanwhile"
        return item.protection.value if item.protection else default

    return CollectionReport(
        freed_bytes=sum(entry.bytes for entry in removed),
        remaining_bytes=ledger.total,
        paused_bytes=0 if policy.include_paused else ledger.total - unpaused,
        max_bytes=policy.max_bytes,
        dry_run=dry_run,
        removed=removed,
        kept=[
            CollectionEntry(item.label, unique_bytes([item]), why_kept(item))
            for item in staying
            if item.kind not in (ItemKind.OTHER, ItemKind.LITTER)
        ],
    )


def _age(now: float, item: Item, trial: TrialScan) -> float:
    """Return the seconds since an item was saved. No clock makes that negative."""
    record = trial.record
    saved = record.saved.get(item.step) or states.saved_at(item.folder, item.name) or now
    if record.parent:  # a fork's first checkpoint is as young as the fork
        saved = max(saved, record.created)
    return max(0, now - saved)


def _empty_pool(experiment: ExperimentScan, gone: set[Item]) -> None:
    """Delete the pool's entries that only the items now `gone` used.

    The pool is only a cache, so a name outside the store must not keep an entry.
    """
    staying = (item for item in experiment.all_items() if item not in gone)
    used = experiment.elsewhere | scan.blobs(staying)
    for entry in experiment.pool:
        if entry.files[0].blob not in used:
            entry.folder.commit([Delete(entry.name)])


@contextmanager
def _despite_a_full_disk() -> Iterator[None]:
    """Pass over a write that finds no room, since the deletion after it will make some."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def _take_litter(item: Item, lease_of: ExperimentDir | None) -> bool:
    """Delete litter that is no trial's. `lease_of` is its experiment, if it is a dead lease."""
    if item.folder.stat(item.name) is None:
        return False
    if lease_of is None:
        item.folder.commit([Delete(item.name)])
        return item.folder.stat(item.name) is None

    def revoke(guard: Fence) -> bool:
        if not lease_of.leases.is_abandoned(item.name):
            return False
        # First let the trial count the death, for which this lease is the evidence.
        with _despite_a_full_disk():
            trial = TrialDir(lease_of, trial_of_lease(lease_of, item.name) or item.name)
            if trial.folder.stat() is not None:
                trial.settle()
        lease_of.leases.revoke(item.name)
        return True

    return lease_of.transact(revoke)


def _take_from_trial(item: Item, scanned: TrialScan, limit: Limit | None, guard: Fence) -> bool:
    """Under the guard: delete an item, unless its trial has changed since the scan."""
    trial = scanned.dir
    found = scanned.record
    record = trial.current(repair=False)
    if (record.status, record.progress.step) != (found.status, found.progress.step):
        return False
    if item.folder.stat(item.name) is None:
        return False
    if record.status is Status.INTERRUPTED:
        with _despite_a_full_disk():
            trial.settle()  # fences an owner that is only frozen
    if item.kind is ItemKind.CHECKPOINT:
        if trial.is_pinned(item.step):
            return False
        if record.status not in RESUMABLE or [item.step] != trial.steps()[-1:]:
            trial.delete_checkpoint(item.step, guard)
        elif item.protection is Protection.RESUME_POINT and limit is not None:
            _evict(trial, item.step, limit, guard)
        else:
            return False
        trial.delete_unused_segments(guard)
    elif item.orphans_of is not None:
        if item.orphans_of in trial.steps():
            return False
        trial.delete_checkpoint(item.orphans_of, guard)
    else:
        item.folder.commit([Delete(item.name)], guard)
    return True


def _evict(trial: TrialDir, step: int, limit: Limit, guard: Fence) -> None:
    """Take a resume point. The status changes first, unless there is no room to write it."""
    reason = f"collection took its resume point: {limit.value}"

    def conclude(record: Record) -> None:
        if record.counts_as_complete:  # it is enqueued, which takes away no result
            record.become(Outcome(Status.COMPLETE))
        else:
            record.become(Outcome(Status.PRUNED, Cause.COLLECTION, reason))

    record = None
    with _despite_a_full_disk():
        record = trial.update(conclude)
    trial.delete_checkpoint(step, guard)
    if record is None and trial.stored().status in RESUMABLE:
        trial.update(conclude)
