"""A trial's record: its status, the changes that it may go through, and its JSON. No I/O."""

from __future__ import annotations

import enum
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from trialstore._backends import tokens
from trialstore._format import documents
from trialstore._format.fields import check_record
from trialstore._store.history import Progress, number_json

VERSION = 2
TUPLES = "tuples"  # in a distribution's JSON: its lists were tuples
MEMBERS = "members"  # likewise: for each choice of an enum, its module, class and name
_FORMAT_1_ORDER = (
    *("format", "status", "saved", "params", "result", "reason", "traceback", "created", "parent"),
    *("concluded", "owner", "supervisor", "deaths", "died_at", "search", "step", "history"),
)
EVERY_RUNG = 2**53  # what a trial has cleared that is to run to its end


class Status(str, Enum):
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
    # Any trial that has no owner becomes PAUSED when it is enqueued.
    Status.NEW: frozenset({Status.RUNNING, Status.PAUSED, Status.COMPLETE}),
    Status.RUNNING: frozenset(
        {Status.PAUSED, Status.INTERRUPTED, Status.COMPLETE, Status.PRUNED, Status.FAILED}
    ),
    Status.PAUSED: frozenset({Status.RUNNING, Status.PAUSED, Status.PRUNED}),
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


PAUSED_ITSELF = Outcome(Status.PAUSED, Cause.OBJECTIVE, "it paused itself")
OWNER_DIED = Outcome(Status.INTERRUPTED, Cause.DEATH, "its owner died")
REBUILT = Outcome(Status.INTERRUPTED, Cause.REBUILT, "its meta.json was rebuilt")


@dataclass(frozen=True)
class SearchState:
    """What a search keeps in the record of each of its trials."""

    distributions: Mapping[str, str] = field(default_factory=dict)  # as Optuna's JSON
    attempt: int | None = None  # the number of the Optuna trial that last ran it
    ready: bool = False  # it is paused, but is to be taken up
    rungs: tuple[int, ...] = ()  # the steps at which the scheduler has judged it
    cleared: int = 0  # the highest rung that it may pass
    replaces: str | None = None  # for a scheduler's fork, the trial that gave way to it
    since: int = 0  # and the rung at which it was made
    place: str | None = None  # and the configuration whose place it has, toward n_trials
    extended: int = 0  # the step at which it was complete, and then enqueued
    allowed: int = 0  # under a step budget, the step up to which its owner may train
    proposed: Mapping[str, Any] = field(default_factory=dict)  # a scheduler's parameters for it

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "distributions": dict(self.distributions)}
        fields["proposed"] = dict(self.proposed)
        fields["link"] = fields.pop("attempt")
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> SearchState:
        attempt = fields.get("link")
        replaces = fields.get("replaces")
        return cls(
            distributions=dict(fields.get("distributions", {})),
            attempt=None if attempt is None else int(attempt),
            ready=bool(fields.get("ready")),
            rungs=tuple(map(int, fields.get("rungs") or ())),
            cleared=int(fields.get("cleared", 0)),
            replaces=None if replaces is None else str(replaces),
            since=int(fields.get("since", 0)),
            place=fields.get("place"),
            extended=int(fields.get("extended", 0)),
            allowed=int(fields.get("allowed", 0)),
            proposed=dict(fields.get("proposed", {})),
        )


@dataclass
class Record:
    """Its status changes only by `begin_run` and `become`."""

    status: Status = Status.NEW
    cause: Cause | None = None
    reason: str | None = None
    traceback: str | None = None
    result: list[float] | None = None  # what the objective returned
    # While a trial has an owner, its newest checkpoint is ahead of these two.
    progress: Progress = field(default_factory=Progress)
    saved: dict[int, float] = field(default_factory=dict)  # when each checkpoint was
    last_step: int | None = None  # the n of run.steps(n)
    params: dict[str, Any] = field(default_factory=dict)
    created: float = 0
    parent: tuple[str, int] | None = None
    concluded: int = 0  # the step at which a run last ended other than by interruption or failure
    owner: str | None = None
    supervisor: str | None = None  # the lease of the process that started the owner
    deaths: int = 0  # owners that died at `died_at`
    died_at: int = 0
    cut_short: int = 0  # other owners that died there, but by preemption or with their caller
    search: SearchState | None = None  # None for a trial that is no part of one

    @property
    def value(self) -> Any:
        if self.result is None:
            return self.progress.value
        return self.result[0] if len(self.result) == 1 else tuple(self.result)

    @property
    def values(self) -> list[float]:
        """As `value`, but always a list."""
        last = self.progress.value
        return self.result or ([] if last is None else [last])

    def place(self, trial: str) -> str | None:
        """The configuration that this trial counts as, toward n_trials. A user's fork is none."""
        return trial if self.parent is None else self.search_state.place

    def typed_params(self) -> dict[str, Any]:
        """With the tuples and enums' members that JSON made lists and names of."""
        spaces = self.search_state.distributions
        return {k: _typed(v, json.loads(spaces.get(k, "{}"))) for k, v in self.params.items()}

    @property
    def search_state(self) -> SearchState:
        """Empty for a trial that is no part of a search."""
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
        if outcome.status not in TRANSITIONS[self.status]:
            raise AssertionError(f"A trial that is {self.status} can't become {outcome.status}.")
        vars(self).update(vars(outcome), owner=None, supervisor=None)

    def learn_params(self, params: Mapping[str, Any], spaces: Mapping[str, str]) -> None:
        """Add those that a search's trial has suggested since its record was written."""
        if self.search is None:
            return
        known = self.search.distributions
        new = {name: space for name, space in spaces.items() if name not in known}
        if new or params.keys() - self.params.keys():
            self.params = {**params, **self.params, **{name: params[name] for name in new}}
            self.search = replace(self.search, distributions={**known, **new})

    def count_death(self, is_to_blame: bool = True) -> None:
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

    def to_json(self) -> dict[str, Any]:
        fields = {"format": VERSION, **vars(self), **self.progress.to_json()}
        del fields["progress"]
        fields["result"] = self.result and [number_json(value) for value in self.result]
        fields["saved"] = {str(step): time for step, time in self.saved.items()}
        fields["search"] = self.search and self.search.to_json()
        return {**fields, "checksum": documents.checksum(fields)}

    @classmethod
    def from_json(cls, fields: dict[str, Any], label: str) -> Record:
        """Raises one of `documents.MALFORMED` for a malformed record."""
        version = documents.check_version(fields, label, VERSION)
        # A wrong digit is still JSON. Whoever edits a record by hand deletes its checksum.
        checksum = fields.get("checksum")
        is_checked = checksum and not (version == 1 and _is_rewritten_format_1(fields))
        if is_checked and checksum != documents.checksum(fields, in_any_order=version > 1):
            raise ValueError("its record does not match its checksum")
        check_record(fields)
        fields = fields if version > 1 else _from_format_1(fields)
        status = Status(fields["status"])
        if (status is Status.RUNNING) != isinstance(fields["owner"], str):
            raise ValueError(f"its status is {status}, and its owner {fields['owner']}")
        # A takeover deletes the folder of that name.
        for token in (fields["owner"], fields["supervisor"]):
            if token is not None and tokens.holder_of(token) is None:
                raise ValueError(f"{token!r} names no lease")
        result = fields["result"]
        parent = fields["parent"]
        search = fields["search"]
        return cls(
            status=status,
            cause=None if fields["cause"] is None else Cause(fields["cause"]),
            reason=fields["reason"],
            traceback=fields["traceback"],
            result=None if result is None else [float(value) for value in result],
            progress=Progress.from_json(fields),
            saved={int(step): float(time) for step, time in fields["saved"].items()},
            last_step=None if fields["last_step"] is None else int(fields["last_step"]),
            params=dict(fields["params"]),
            created=float(fields["created"]),
            parent=parent and (str(parent[0]), int(parent[1])),
            concluded=int(fields["concluded"]),
            owner=fields["owner"],
            supervisor=fields["supervisor"],
            deaths=int(fields["deaths"]),
            died_at=int(fields["died_at"]),
            cut_short=int(fields.get("cut_short", 0)),
            search=None if search is None else SearchState.from_json(search),
        )


def _typed(value: Any, space: dict[str, Any]) -> Any:
    choices = space.get("attributes", {}).get("choices", ())
    for choice, member in zip(choices, space.get(MEMBERS, ()), strict=False):
        if member and choice == value:
            # A stored name must not run code, so nothing is imported.
            found: Any = sys.modules.get(member[0])
            for name in member[1].split("."):
                found = getattr(found, "__dict__", {}).get(name)
            if isinstance(found, enum.EnumMeta):
                return found.__members__.get(member[2], value)
    return _as_tuples(value) if TUPLES in space else value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _is_rewritten_format_1(fields: dict[str, Any]) -> bool:
    """Its checksum went by the order of its keys, which a tool changes and damage does not."""
    order = [key for key in fields if key in _FORMAT_1_ORDER]
    return order != [key for key in _FORMAT_1_ORDER if key in fields]


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It had no causes, so here alone they are read from the sentences that it wrote."""
    causes = {"it paused itself": Cause.OBJECTIVE, "its meta.json was rebuilt": Cause.REBUILT}
    fields = {**fields, "cause": causes.get(fields["reason"]), "last_step": None}
    # A worker of that format blames its own trial when it meets one of our records.
    if str(fields["reason"]).startswith("trialstore._errors.FormatVersionError"):
        fields.update(status=Status.INTERRUPTED, cause=Cause.ERROR, traceback=None)
    return fields
