"""Own a trial: claim it, commit its checkpoints, and let it go.

A commit publishes what a checkpoint needs, then the checkpoint, and only then deletes, so a trial
always has a whole checkpoint to resume from. The owner's lease fences every change.
"""

from __future__ import annotations

import errno
import heapq
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trialstore._backends import shared, tokens
from trialstore._backends.base import Change, Delete, Fence, Lease, Move, Put
from trialstore._errors import (
    CorruptStateError,
    MisuseError,
    OwnershipLostError,
    StateNotFoundError,
    TrialBusyError,
    warn,
)
from trialstore._format import documents
from trialstore._format.container import Snapshot
from trialstore._format.records import Provenance
from trialstore._signals import Protected
from trialstore._storage import states
from trialstore._store import history, provenance, repair
from trialstore._store.history import Progress
from trialstore._store.record import Cause, Outcome, Record, SearchState, Status
from trialstore._store.trial_dir import (
    DAMAGED,
    LEASE_PARAMS,
    LEASE_PREEMPTED,
    LEASE_TRIAL,
    TrialDir,
)


@dataclass(frozen=True)
class Retention:
    """The rule for which of its checkpoints a running trial keeps: its last and its best."""

    last: int
    best: int

    def keep(self, steps: Collection[int], ranked: Sequence[int]) -> set[int]:
        """The steps to keep. `ranked` is those of `steps` that have a value, best first."""
        return {*heapq.nlargest(self.last, steps), *ranked[: self.best]}


class Claim:
    """One run's ownership of a trial: every write that only the owner may make.

    Making one claims the trial. `release`, `withdraw` or `close` ends that.

    Args:
        supervisor: The token of the lease of whoever started this process.
        search: The search state to record with the claim.
        lease: A new lease to use, from a caller that holds the guard.
        settled: The record that such a caller has just had from `TrialDir.settle`.
        ran: What runs the trial. By default, this process with no objective.

    Attributes:
        before: The record as it was before the claim.
        record: The record as this owner last wrote it.
        was_replaced: Whether a write has shown that another owner took over.

    Raises:
        TrialBusyError: The trial has a live owner.
    """

    def __init__(
        self,
        trial: TrialDir,
        supervisor: str | None = None,
        search: SearchState | None = None,
        lease: Lease | None = None,
        settled: Record | None = None,
        ran: Provenance | None = None,
    ) -> None:
        self.trial = trial
        self._experiment = trial.experiment
        self.was_replaced = False
        self._folded = 0  # the steps whose values are safe in segments
        self._lost_checkpoints = False  # it has come some way, but has none left
        self._settings = self._experiment.fix_direction()
        running = ran or provenance.of_this_process()

        def begin(record: Record) -> None:
            if settled and settled.created and record.search is None:  # no lock keeps a user out
                raise StateNotFoundError(
                    f"Trial {trial.folder.label} has just been deleted. Run it again to start it "
                    "afresh."
                )
            record.begin_run(self.lease.token, supervisor)
            record.search = search or record.search
            record.runs = provenance.extended(record.runs, running, record.progress.step)

        def claim(guard: Fence) -> tuple[Record, Record]:
            before = settled or trial.settle()
            if before.owner is not None:
                raise TrialBusyError(
                    f"Trial {trial.folder.label} is being run by "
                    f"{tokens.holder_of(before.owner)}. It is free once that run ends or its "
                    "process dies."
                )
            # The note lets a rebuilt record find its owner.
            note = self._experiment.lease_note(self.lease.token, LEASE_TRIAL, trial.id)
            return before, trial.update(begin, self.lease, first=[note])

        with Protected():
            self.lease = lease or self._experiment.leases.lease()
            try:
                self.before, self.record = self._experiment.transact(claim)
            except BaseException as error:
                self.lease.close()
                if isinstance(error, OSError) and error.errno == errno.EXDEV:
                    # A lease fences its owner's writes by a rename, which can't leave its disk.
                    raise MisuseError(
                        f"Cannot run trial {trial.folder.label}: it is a symlink to another file "
                        "system. Move its folder back, or move the whole experiment there."
                    ) from None
                raise
            trial.lease = self.lease
        # Only the owner writes checkpoints, so its release need not read their headers.
        self._saved = dict(self.before.saved)
        self._info: dict[str, Any] | None = None

    def note_preemption(self) -> None:
        """Note a stop signal, so that a kill before the step ends is not the trial's fault."""
        with suppress(OSError):
            self.trial.commit([self._experiment.lease_note(self.lease.token, LEASE_PREEMPTED)])

    def note_params(self) -> None:
        """Show readers the parameters in `record`. The next checkpoint makes them durable."""
        search = {"distributions": dict(self.record.search_state.distributions)}
        line = documents.format_line({"params": self.record.params, "search": search})
        note = self._experiment.lease_note(self.lease.token, LEASE_PARAMS, line.decode())
        self.trial.commit([note], self.lease)

    def check(self) -> None:
        """Raise OwnershipLostError if another owner has taken over."""
        self.lease.check(self.trial.folder.label)

    def resume(self, load: Callable[[int], states.Loaded]) -> tuple[states.Loaded | None, Progress]:
        """The newest sound checkpoint, and the history up to it."""
        loaded = self._load_newest(load)
        progress = Progress()
        gaps = list[history.Gap]()
        if loaded is not None:
            progress, gaps = repair.history_of(self.trial.folder, loaded.info, self.before.progress)
            self._folded = history.folded(loaded.info)
        if self.record.inherited > self._folded:  # a fork starts over, and its segments will go
            self.before.inherited = 0
            self.update(lambda record: setattr(record, "inherited", 0))
        # Later segments are of steps that will be trained again, and may then report other values.
        stale = [last for last in history.segments_of(self.trial.folder) if last > self._folded]
        changes: list[Change] = [Delete(self._segment_name(last)) for last in stale]
        changes += [self._segment(progress, *gap) for gap in gaps]
        if changes:
            self.trial.commit(changes, self.lease)
        return loaded, progress

    def _load_newest(self, load: Callable[[int], states.Loaded]) -> states.Loaded | None:
        """Load the newest sound checkpoint, and set aside the damaged ones on the way to it."""
        label = self.trial.folder.label
        steps = self.trial.steps()
        self._lost_checkpoints = not steps and self.before.progress.step > 0
        loaded = None
        for step in reversed(steps):
            file = states.step_file(step)
            try:
                loaded = load(step)
                if loaded.info.get("step") == step:
                    break
                raise CorruptStateError(f"{label}/{file} is not step {step}'s checkpoint.")
            except CorruptStateError as error:
                loaded = None
                earlier = [s for s in steps if s < step]
                then = f"falls back to step {earlier[-1]}" if earlier else "starts over"
                warn(f"{error} It is set aside as {file}{DAMAGED}, and the trial {then}.")
                self._experiment.transact(partial(self._set_aside, self.trial.at(file)))
        if max(steps, default=0) < (reached := self.before.progress.step):
            warn(
                f"Trial {label} had reached step {reached}, but that checkpoint is gone. It goes "
                f"on from step {loaded.info['step'] if loaded else 0}."
            )
        return loaded

    def drop_unfinished(self) -> None:
        """Delete the ranks' parts of checkpoints that were never published."""
        names = self.trial.folder.names()
        for name in names:
            file = name.removesuffix(shared.FOLDER_SUFFIX) + states.SUFFIX
            if file not in names and (step := states.step_of(file)) is not None:
                self.trial.delete_checkpoint(step, self.lease)

    def _set_aside(self, name: str, guard: Fence) -> None:
        self.trial.commit([Move(name, name + DAMAGED), Delete(name)], guard, self.lease)

    def _segment_name(self, last: int) -> str:
        return self.trial.at(history.FOLDER, history.segment_file(last))

    def _segment(self, progress: Progress, after: int, last: int) -> Put:
        return Put(self._segment_name(last), history.pack_segment(progress, after, last))

    def commit(
        self, snapshot: Snapshot, progress: Progress, unchanging: Collection[str] = ()
    ) -> None:
        """Write the checkpoint of the step in `snapshot.info`. `progress` may be further on."""
        trial = self.trial
        step = snapshot.info["step"]
        folded = self._folded
        file = states.step_file(step)
        changes = list[Change]()
        if step - folded > history.LONGEST_TAIL:
            changes.append(self._segment(progress, folded, step - 1))
            folded = step - 1
        if unchanging and not snapshot.parts:
            changes.append(Delete(trial.at(file)))  # the shared files that an earlier try left
        info = {**snapshot.info, **progress.between(folded, step).to_json(), "folded": folded}
        snapshot = replace(snapshot, info=info, shared_folder=shared.folder_name(file))
        self._saved.pop(step, None)
        with Protected():
            changes.append(Put(trial.at(file), snapshot, unchanging))
            try:
                self._experiment.folder.commit_then(
                    changes, self.lease, partial(self._retain, progress)
                )
            except OSError:
                with suppress(OSError):
                    if trial.folder.stat(file) is None:
                        trial.delete_checkpoint(step, self.lease)
                raise
            self._folded = folded
            self._info = info
            if snapshot.saved is not None:
                self._saved[step] = snapshot.saved

    def _retain(self, progress: Progress) -> None:
        """Delete the checkpoints that are neither among the last, nor the best, nor pinned."""

        def delete(step: int, guard: Fence) -> None:
            if not self.trial.is_pinned(step):
                self.trial.delete_checkpoint(step, guard, self.lease)

        steps = self.trial.steps()
        settings = self._settings
        retention = Retention(settings.keep_last, settings.keep_best)
        kept = retention.keep(steps, progress.ranked(steps, settings.sign))
        for step in steps:
            if step not in kept and not self.trial.is_pinned(step):
                self._experiment.transact(partial(delete, step))

    def update(self, change: Callable[[Record], object]) -> Record:
        """Apply `change` to the record, unless another owner has taken over."""

        def as_owner(record: Record) -> None:
            if record.owner != self.lease.token:
                raise OwnershipLostError(
                    f"Trial {self.trial.folder.label} is no longer this process's: it was silent "
                    "for longer than its lease and another took over, or the folder was deleted."
                )
            change(record)

        try:
            self.record = self.trial.update(as_owner, self.lease)
        except OwnershipLostError:
            self.was_replaced = True
            raise
        return self.record

    def release(self, outcome: Outcome, amend: Callable[[Record], object] | None = None) -> Record:
        """Give the record its final status. The trial is free afterwards, even if that fails."""

        def conclude(record: Record) -> None:
            written = repair.Written(self._saved, self._info)
            if repair.catch_up(self.trial.folder, record, written) is None:
                # A collected trial keeps its curve until a new checkpoint replaces it.
                record.progress = self.before.progress if self._lost_checkpoints else Progress()
            record.become(outcome)
            if outcome.cause in (Cause.DEVICE, Cause.DEATH):
                record.count_death()
            if outcome.status is not Status.INTERRUPTED:
                record.deaths = 0
            if outcome.status not in (Status.INTERRUPTED, Status.FAILED):
                record.concluded = record.progress.step
            if amend is not None:
                amend(record)

        try:
            return self.update(conclude)
        finally:
            self.close()

    def withdraw(self) -> None:
        """Let go of a trial that never got going, and undo the claim."""

        def undo(record: Record) -> None:
            created = record.created
            record.copy_fields(self.before, Record)
            record.created = created

        try:
            with suppress(OSError, OwnershipLostError):
                self.update(undo)
        finally:
            self.close()

    def close(self) -> None:
        """Give up the lease. Without a release, this leaves the trial interrupted."""
        if self.trial.lease is self.lease:
            self.trial.lease = None
        self.lease.close()
