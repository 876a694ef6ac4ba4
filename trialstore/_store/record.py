"""A trial's record: its status, the changes that it may go through, and its JSON. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from trialstore._backends import tokens
from trialstore._errors import hide_passwords
from trialstore._format import documents
from trialstore._format.records import (
    MAX_COUNT,
    Count,
    TrialFacts,
    UnixTime,
    distributions,
    format_1,
)
from trialstore._format.records import SearchState as SearchState
from trialstore._format.records.distributions import MEMBERS as MEMBERS
from trialstore._format.records.distributions import TUPLES as TUPLES
from trialstore._store.history import Progress, number_json

VERSION = 3
LONGEST_REASON = 2_000  # characters
LONGEST_TRACEBACK = 20_000
_CUT = " [... cut ...] "
_REQUIRED = ("status", "step", "history", "params")  # any other field may be left to its default
_Result = Annotated[list[float], Meta(min_length=1, max_length=10_000)]
EVERY_RUNG = MAX_COUNT  # what a trial has cleared that is to run to its end


class Status(str, Enum):
    """Where a trial stands. `TRANSITIONS` says what may follow each status."""

    NEW = "new"
    RUNNING = "running"
    PAUSED = "paused"
    INTERRUPTED = "interrupted"
    COMPLETE = "complete"
    PRUNED = "pruned"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value


TRANSITIONS: Mapping[Status, frozenset[Status]] = {
    # NEW and INTERRUPTED become COMPLETE when the study remembers what a lost record said.
    # An enqueued trial becomes COMPLETE again if it is collected before it has trained on.
    # Any trial that has no owner becomes PAUSED when it is enqueued.
    Status.NEW: frozenset({Status.RUNNING, Status.PAUSED, Status.COMPLETE}),
    Status.RUNNING: frozenset(
        {Status.PAUSED, Status.INTERRUPTED, Status.COMPLETE, Status.PRUNED, Status.FAILED}
    ),
    Status.PAUSED: frozenset({Status.RUNNING, Status.PAUSED, Status.COMPLETE, Status.PRUNED}),
    Status.INTERRUPTED: frozenset(
        {Status.RUNNING, Status.PAUSED, Status.COMPLETE, Status.PRUNED, Status.FAILED}
    ),
    Status.COMPLETE: frozenset({Status.RUNNING, Status.PAUSED}),
    Status.PRUNED: frozenset({Status.RUNNING, Status.PAUSED}),
    Status.FAILED: frozenset({Status.RUNNING, Status.PAUSED, Status.INTERRUPTED}),
}
RESUMABLE = frozenset({Status.PAUSED, Status.INTERRUPTED})
FINISHED = frozenset({Status.COMPLETE, Status.PRUNED, Status.FAILED})


class Cause(str, Enum):
    """Why a trial has its status, for our logic. Users read the reason."""

    OBJECTIVE = "objective"  # it called run.pause(), or raised TrialPruned
    SCHEDULER = "scheduler"  # or the study's pruner
    BUDGET = "budget"  # the search had no step left for it
    STOP = "stop"  # a signal, a timeout or another worker's error
    ERROR = "error"
    DEATH = "death"
    DEVICE = "device"  # its process can use it no more
    COLLECTION = "collection"
    ENQUEUED = "enqueued"
    REBUILT = "rebuilt"  # its record was lost


@dataclass(frozen=True)
class Outcome:
    """A status that a trial is to get, with all that goes with it."""

    status: Status
    cause: Cause | None = None
    reason: str | None = None
    traceback: str | None = None
    result: list[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", storable(self.reason, LONGEST_REASON))
        object.__setattr__(self, "traceback", storable(self.traceback, LONGEST_TRACEBACK))


def storable(text: str | None, longest: int) -> str | None:
    """Return an error's text without passwords, and without its middle if it is too long."""
    if text is None:
        return None
    text = hide_passwords(text)
    if len(text) <= longest:
        return text
    half = (longest - len(_CUT)) // 2
    return text[:half] + _CUT + text[-half:]


PAUSED_ITSELF = Outcome(Status.PAUSED, Cause.OBJECTIVE, "it paused itself")
OWNER_DIED = Outcome(Status.INTERRUPTED, Cause.DEATH, "its owner died")
REBUILT = Outcome(Status.INTERRUPTED, Cause.REBUILT, "its meta.json was rebuilt")


class Record(TrialFacts):
    """All that the store knows of one trial: the key `trialstore` in its meta.json.

    A new field needs only a line here, or in `TrialFacts` if it is to outlive a damaged record.
    The status changes only by `begin_run` and `become`.
    """

    status: Status = Status.NEW
    cause: Cause | None = None
    reason: str | None = None
    traceback: str | None = None
    result: _Result | None = None  # what the objective returned
    # While a trial has an owner, its newest checkpoint is ahead of these two.
    progress: Progress = field(default_factory=Progress)
    saved: dict[Count, UnixTime] = field(default_factory=dict)  # when each checkpoint was
    inherited: Count = 0  # a fork's values up to this step are stored only in its segments
    created: UnixTime = 0
    concluded: Count = 0  # the step at which a run last ended other than by interruption or failure
    owner: str | None = None  # the token of its owner's lease
    supervisor: str | None = None  # that of the process that started the owner
    deaths: Count = 0  # owners that died at `died_at`
    died_at: Count = 0
    cut_short: Count = 0  # other owners that died there, but by preemption or with their caller

    @property
    def value(self) -> Any:
        """What the objective returned, or else the last value reported. Several are a tuple."""
        values = self.values
        if len(values) > 1:
            return tuple(values)
        return values[0] if values else None

    @property
    def values(self) -> list[float]:
        """As `value`, but always a list."""
        if self.result and self.counts_as_complete:
            return self.result
        last = self.progress.value
        return [] if last is None else [last]

    @property
    def counts_as_complete(self) -> bool:
        """Whether it is complete, or was when it was enqueued and has not trained on since."""
        return self.status is Status.COMPLETE or self._is_as_it_completed

    @property
    def _is_as_it_completed(self) -> bool:
        if self.search is None or self.search.extended != self.progress.step:
            return False
        return self.progress.step > 0 or self.result is not None  # 0 is also the default

    @property
    def is_feasible(self) -> bool:
        """Whether it meets every constraint that it has set so far."""
        return all(value <= 0 for value in self.constraints.values())

    def place(self, trial: str) -> str | None:
        """The configuration that this trial counts as, toward n_trials. A user's fork is none."""
        return trial if self.parent is None else self.search_state.place

    def typed_params(self) -> dict[str, Any]:
        """The parameters, with the tuples and enums' members that JSON made lists and names of."""
        spaces = self.search_state.distributions
        return {k: distributions.typed(spaces.get(k, ""), v) for k, v in self.params.items()}

    @property
    def search_state(self) -> SearchState:
        """Its search state, which is empty for a trial that is no part of a search."""
        return self.search or SearchState()

    @property
    def is_ready(self) -> bool:
        """Whether a search's worker should take it up."""
        if self.status is Status.PAUSED:
            return self.search_state.ready
        return self.status in (Status.NEW, Status.INTERRUPTED)

    @property
    def is_held(self) -> bool:
        """Whether it is paused until a scheduler says otherwise."""
        return self.status is Status.PAUSED and not (self.paused_itself or self.is_ready)

    @property
    def paused_itself(self) -> bool:
        return self.status is Status.PAUSED and self.cause is Cause.OBJECTIVE

    def become(self, outcome: Outcome) -> None:
        """Take a new status, and lose the owner. An enqueued trial's result may stay."""
        if outcome.status not in TRANSITIONS[self.status]:
            raise AssertionError(f"A trial that is {self.status} can't become {outcome.status}.")
        if outcome.result is not None or not self._is_as_it_completed:
            self.result = outcome.result
        self.status = outcome.status
        self.cause = outcome.cause
        self.reason = outcome.reason
        self.traceback = outcome.traceback
        self.owner = None
        self.supervisor = None

    def learn_params(self, params: Mapping[str, Any], spaces: Mapping[str, str]) -> None:
        """Add the parameters that a search's trial has suggested since its record was written."""
        if self.search is None:
            return
        known = self.search.distributions
        new = {name: space for name, space in spaces.items() if name not in known}
        if new or params.keys() - self.params.keys():
            self.params = {**params, **self.params, **{name: params[name] for name in new}}
            self.search = replace(self.search, distributions={**known, **new})

    def count_death(self, is_to_blame: bool = True) -> None:
        """Count an owner that died. The counts start again once the trial has trained on."""
        if self.died_at != self.progress.step:
            self.deaths = 0
            self.cut_short = 0
            self.died_at = self.progress.step
        self.deaths += is_to_blame
        self.cut_short += not is_to_blame

    def begin_run(self, owner: str, supervisor: str | None = None) -> None:
        self.become(Outcome(Status.RUNNING))
        self.owner = owner
        self.supervisor = supervisor

    def check(self) -> None:
        super().check()
        if (self.status is Status.RUNNING) != (self.owner is not None):
            raise ValueError(f"its status is {self.status}, and its owner {self.owner}")
        if self.inherited and self.parent is None:
            raise ValueError("it has inherited steps, and no parent")
        for token in (self.owner, self.supervisor):  # a takeover deletes the folder of that name
            if token is not None and tokens.holder_of(token) is None:
                raise ValueError(f"{token!r} names no lease")

    def to_json(self) -> dict[str, Any]:
        """The stored form, in which the progress's fields lie beside the others."""
        fields = documents.to_fields(replace(self, progress=Progress()))
        del fields["progress"]
        fields["result"] = self.result and [number_json(value) for value in self.result]
        own = self.progress
        if self.inherited:
            own = own.between(self.inherited, own.step)
        return documents.with_checksum({"format": VERSION, **fields, **own.to_json()})

    @classmethod
    def from_json(cls, fields: dict[str, Any], label: str) -> Record:
        """Read a stored record of any format, without the values that a fork has `inherited`.

        Raises one of `documents.MALFORMED` for damage.
        """
        version = documents.check_version(fields, label, VERSION)
        # A wrong digit is still JSON. Whoever edits a record by hand deletes its checksum.
        if fields.get("checksum") and not _matches_checksum(fields, version):
            raise ValueError("its record does not match its checksum")
        for name in _REQUIRED:
            if name not in fields:
                raise ValueError(f"its record has no {name!r}")
        if version == 1:
            fields = format_1.upgraded_record(fields)
        # Not strict, so that "inf" is read as a float.
        record = msgspec.convert(fields, cls, strict=False, str_keys=True)
        record.progress = Progress.from_json(fields)
        record.check()
        return record


def _matches_checksum(fields: dict[str, Any], version: int) -> bool:
    if version == 1:
        return format_1.matches_checksum(fields)
    return bool(fields["checksum"] == documents.checksum(fields))
