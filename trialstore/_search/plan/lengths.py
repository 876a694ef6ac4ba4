"""How many steps a trial is expected to train."""

from __future__ import annotations

from trialstore._store.record import Record, Status


class Lengths:
    """What the trials of one search have shown of their length.

    A trial is as long as its loop. But once any trial has shown a second loop, no loop's length is
    the whole. Then all go by the longest complete trial, and until there is one, none is known.

    Attributes:
        has_several_loops: Whether any trial has shown a second loop.
        longest_complete: The steps of the longest complete trial, or 0.
        stops_early: Whether a trial has completed before the end of its loop.
    """

    def __init__(self) -> None:
        self.has_several_loops = False
        self.longest_complete = 0
        self.stops_early = False

    def observe(self, record: Record) -> bool:
        """Learn from a record, and say whether `of` may now differ for other trials."""
        before = (self.has_several_loops, self.longest_complete)
        self.has_several_loops |= record.has_several_loops
        if record.status is Status.COMPLETE:
            self.stops_early |= record.progress.step < (record.last_step or 0)
        if record.counts_as_complete:
            self.longest_complete = max(self.longest_complete, record.progress.step)
        return self.has_several_loops and before != (True, self.longest_complete)

    def of(self, record: Record) -> int | None:
        """The step at which a trial is expected to end, or None if that is unknown."""
        if self.has_several_loops:
            return self.longest_complete or None
        return record.last_step
