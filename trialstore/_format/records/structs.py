"""The structs that a trial's record shares with its checkpoints, and a checkpoint's `info`.

A struct's annotations are the check of what is read. A checksum shows only that a file is as its
writer left it, and a record that was edited by hand has none.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from trialstore._checks import is_name
from trialstore._format import documents
from trialstore._format.records import distributions

MAX_COUNT = 2**53
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
UnixTime = Annotated[float, Meta(ge=0, lt=2**33)]
_Reported = float | Literal["nan", "inf", "-inf"]


class Told(Struct, frozen=True):
    """What a trial's objective had told Optuna when a checkpoint was saved."""

    count: Count = 0
    highest: int = 0
    stride: int = 0
    constraints: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()  # the user attributes that it has set more than once


class SearchState(Struct, frozen=True):
    """What a search keeps in the record of each of its trials."""

    distributions: Mapping[str, str] = field(default_factory=dict)  # as Optuna's JSON
    # The number of the Optuna trial that last ran it.
    attempt: Count | None = field(default=None, name="link")
    number: Count | None = None  # that of its first Optuna trial, which its objective sees
    told: Told | None = None  # as of its newest checkpoint
    ready: bool = False  # it is paused, but is to be taken up
    rungs: tuple[Count, ...] = ()  # the steps at which the scheduler has judged it
    cleared: Count = 0  # the highest rung that it may pass
    replaces: str | None = None  # for a scheduler's fork, the trial that gave way to it
    since: Count = 0  # and the rung at which it was made
    place: str | None = None  # and the configuration that it counts as, toward n_trials
    extended: Count = 0  # the step at which it was complete, and then enqueued
    allowed: Count = 0  # under a step budget, the step up to which its owner may train
    proposed: Mapping[str, Any] = field(default_factory=dict)  # a scheduler's parameters for it

    def to_json(self) -> dict[str, Any]:
        return documents.to_fields(self)


class Provenance(Struct, frozen=True):
    """What ran a trial, from one step on. A field is None where it could not be told."""

    step: Count = 0  # the steps that had been trained before
    commit: str | None = None  # git's
    has_changes: bool | None = None  # whether tracked files differed from that commit
    objective: str | None = None  # a checksum of the objective's code
    python: str | None = None
    torch: str | None = None


class LoopFacts(Struct, kw_only=True):
    """The fields of a record that a run sets in each checkpoint's `info`.

    The record takes them from its newest checkpoint.
    """

    last_step: Annotated[int, Meta(ge=0)] | None = None  # the loop's length, if that is known


class TrialFacts(LoopFacts, kw_only=True):
    """The fields of a record that each checkpoint carries, so that they outlive a lost record."""

    params: dict[str, Any] = field(default_factory=dict)
    parent: tuple[str, Count] | None = None  # the trial and step that it was forked from
    search: SearchState | None = None  # None for a trial that is no part of a search
    constraints: dict[str, float] = field(default_factory=dict)  # each is met if it is 0 or less
    runs: tuple[Provenance, ...] = ()  # a new one for each run that differed from the one before
    loops: Count = 0  # the most loops that one of its runs has begun, if that is 2 or more

    @property
    def has_several_loops(self) -> bool:
        return self.loops > 1

    def for_checkpoint(self) -> dict[str, Any]:
        """The part of a checkpoint's `info` that comes from the record, and not from the loop."""
        names = TrialFacts.__struct_fields__[len(LoopFacts.__struct_fields__) :]
        return documents.to_fields({name: getattr(self, name) for name in names})

    def copy_fields(self, source: LoopFacts, kind: type[LoopFacts]) -> None:
        """Take from `source` the fields that the class `kind` has."""
        for name in kind.__struct_fields__:
            setattr(self, name, getattr(source, name))

    def check(self) -> None:
        """Raise ValueError for what is wrong although every field has the right type."""
        search = self.search or SearchState()
        for trial in (self.parent and self.parent[0], search.replaces, search.place):
            if trial is not None and not is_name(trial):
                raise ValueError(f"{trial!r:.80} is no trial's id")
        if not (documents.is_shallow(self.params) and documents.is_shallow(search.proposed)):
            raise ValueError("its parameters are nested too deeply")
        for name, space in search.distributions.items():
            if name not in self.params or not distributions.can_take(space, self.params[name]):
                raise ValueError(f"its parameter {name!r} does not fit its distribution")


class SavedLoopInfo(Struct, forbid_unknown_fields=True):
    """The loop that a checkpoint was saved in."""

    index: Count
    first: Count  # the steps of the loops before it
    length: Annotated[int, Meta(ge=0)] | None
    left_at: int | None
    was_left_by_error: bool


class CheckpointInfo(TrialFacts, kw_only=True):
    """What a checkpoint's `info` must hold. It is handed on as a dict, with any other keys."""

    trial: str
    params: dict[str, Any]
    step: Count
    history: dict[Count, _Reported]
    metrics: dict[Count, dict[str, _Reported]]
    folded: Count = 0
    ended: Literal["complete", "pruned"] | None
    loop: SavedLoopInfo | None = None  # from format 3 on
    built: dict[str, dict[str, Any]]
    cpu: list[str]

    def check(self) -> None:
        super().check()
        if not is_name(self.trial):
            raise ValueError(f"{self.trial!r:.80} is no trial's id")
        if self.folded > self.step:
            raise ValueError("its history goes past its step")
        if not documents.is_shallow(self.built):
            raise ValueError("its settings are nested too deeply")


def check_info(info: dict[str, Any]) -> None:
    """Raise ValueError unless `info` is a sound checkpoint's."""
    msgspec.convert(info, CheckpointInfo, str_keys=True).check()


def facts_in(fields: dict[str, Any]) -> TrialFacts:
    """What a checkpoint's `info`, or a lease's note, says of its trial. Raises ValueError."""
    return msgspec.convert(fields, TrialFacts)
