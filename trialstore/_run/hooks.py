"""How a search steers a run. A run on its own has this referee, which decides nothing."""

from __future__ import annotations

from typing import Any

from trialstore._store.claim import Owner
from trialstore._store.record import Progress, Record
from trialstore._store.trial_dir import Slot


class Referee:
    device: Any = "cpu"
    seed: int | None = None
    gives_notice = True  # of a stop signal

    def claim(self, slot: Slot) -> Owner:
        return Owner(slot)

    def update(self, record: Record) -> bool:
        """Put the trial's parameters in `record`, and say whether that changed it."""
        return False

    def wants_stop(self) -> bool:
        return False

    def judge(self, progress: Progress, is_last: bool) -> tuple[str, str] | None:
        """At the end of a step and on resuming: the status and reason to stop with, if any."""
        return None

    def finish(self, record: Record) -> None:
        """The last word on the record, before it is written."""

    def released(self, record: Record) -> None:
        """Called under the guard, once the record is written."""
