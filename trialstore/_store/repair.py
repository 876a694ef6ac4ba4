"""Complete a record from its trial's other files, or make a lost one anew from them.

A step writes only its checkpoint. So while a trial has an owner, and after that owner's death, the
newest checkpoint is ahead of the record. Nothing here writes.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from trialstore._backends.base import Folder
from trialstore._errors import CorruptStateError, warn
from trialstore._format import documents, records
from trialstore._format.header import KEY
from trialstore._storage import meta, states
from trialstore._store import history
from trialstore._store.history import Progress
from trialstore._store.record import REBUILT, Record

Info = dict[str, Any]

# What the forks that were read last have inherited. That never changes, and a search reads the
# record of a living fork many times in each generation.
_inherited: dict[tuple[str, float, int], Progress] = {}
_MOST_FORKS = 32


class Written(NamedTuple):
    """What an owner knows of its checkpoints, which spares it from reading their headers."""

    saved: Mapping[int, float] = {}  # when each step was
    last_info: Info | None = None  # of the last one that it wrote


_NOTHING_KNOWN = Written()


def _survey(trial: Folder, written: Written) -> tuple[dict[int, float], Info | None]:
    """When each sound checkpoint was saved, and the newest one's `info`."""
    saved: dict[int, float] = {}
    newest = None
    for step in reversed(states.steps_in(trial.names())):
        if step in written.saved:
            if newest is None and written.last_info and written.last_info["step"] == step:
                newest = written.last_info
            if newest is not None:
                saved[step] = written.saved[step]
                continue
        try:
            header = states.describe(trial, states.step_file(step))
        except FileNotFoundError:
            if newest is None and trial.stat(states.step_file(step)) is None:
                return _survey(trial, _NOTHING_KNOWN)  # retention has moved on to a newer one
            continue
        except CorruptStateError:
            continue
        if header.info.get("step") == step and header.saved is not None:
            saved[step] = header.saved
            newest = newest or header.info
    return saved, newest


def catch_up(trial: Folder, record: Record, written: Written = _NOTHING_KNOWN) -> Info | None:
    """Bring `record` level with the checkpoints, and return the newest sound one's `info`."""
    saved_before = record.saved
    record.saved, info = _survey(trial, written)
    facts = records.facts_in(info or {})
    if record.search is not None:
        record.search = replace(record.search, told=facts.search.told if facts.search else None)
    if info is None:
        return None
    record.progress, _ = history_of(trial, info, record.progress)
    record.copy_fields(facts, records.LoopFacts)
    if record.has_several_loops:  # the checkpoint may be of the first, and have that one's length
        record.last_step = None
    if info["trial"] == trial.name:  # and not that of the trial that it was forked from
        # Constraints may have been set since a checkpoint that the record already knew.
        if saved_before.get(info["step"]) != record.saved[info["step"]]:
            record.constraints = facts.constraints or record.constraints
        if record.owner is not None and facts.search is not None:
            record.learn_params(facts.params, facts.search.distributions)
    return info


def history_of(trial: Folder, info: Info, known: Progress) -> tuple[Progress, list[history.Gap]]:
    """The history up to the checkpoint with that `info`. The record's, `known`, fills any gap."""
    progress, gaps = history.read(trial, info, known)
    for after, last in gaps:
        if last > known.step:
            warn(
                f"{trial.label}/{history.FOLDER}/{history.segment_file(last)} is missing or "
                f"damaged, so what steps {max(after, known.step) + 1} to {last} reported is lost. "
                "The trial can still resume."
            )
    return progress, gaps


def add_inherited(trial: Folder, record: Record) -> None:
    """Give a fork's record the values that it stores only by reference, in its segments."""
    key = (trial.label, record.created, record.inherited)
    older = _inherited.pop(key, None) or _read_inherited(trial, record)
    _inherited[key] = older
    for stale in list(_inherited)[:-_MOST_FORKS]:
        _inherited.pop(stale, None)
    record.progress = history.joined([older, record.progress])


def _read_inherited(trial: Folder, fork: Record) -> Progress:
    older, gaps = history.read_segments(trial, fork.inherited, Progress())
    if gaps:
        remembered = _as_ancestors_have_it(trial, fork)
        older, _ = history.read_segments(trial, fork.inherited, remembered)
        if remembered.step < gaps[0].last:
            warn(
                f"{trial.label}/{history.FOLDER}/{history.segment_file(gaps[0].last)} is missing "
                "or damaged, and so is the trial that it was forked from. Some of the values that "
                "it inherited are lost. The trial can still resume."
            )
    return older


def _as_ancestors_have_it(trial: Folder, fork: Record) -> Progress:
    """A fork's history as its ancestors' records hold it. Its step is 0 if one of them is gone."""
    parts: list[Progress] = []
    record = fork
    last = fork.inherited
    while last and record.parent is not None:
        folder = trial.parent().child(record.parent[0])
        try:
            ancestor = Record.from_json(meta.read(folder)[KEY], folder.label)
        except (CorruptStateError, *documents.MALFORMED):
            break
        if ancestor.created >= record.created:  # its id has been used again
            break
        if ancestor.inherited < last:
            parts.append(ancestor.progress.between(ancestor.inherited, last))
            last = ancestor.inherited
        record = ancestor
    return history.joined([*parts[::-1], Progress(0 if last else fork.inherited)])


def rebuild(trial: Folder) -> Record:
    """A record in place of a lost one, from what the newest checkpoint carries."""
    record = Record(REBUILT.status, REBUILT.cause, REBUILT.reason)
    info = catch_up(trial, record)
    if info is None:
        return record
    facts = records.facts_in(info)
    record.copy_fields(facts, records.TrialFacts)
    if info["trial"] != trial.name:  # it is still the checkpoint that it was forked from
        record.parent = (info["trial"], record.progress.step)
        record.search = None
    return record


def add_noted_params(record: Record, note: bytes) -> None:
    """Add the parameters that the owner has noted in its lease.

    A damaged note is passed over, since the checkpoints and the study have them too.
    """
    fields = documents.parse_line(note)
    if fields is not None:
        with suppress(ValueError):
            facts = records.facts_in(fields)
            facts.check()
            record.learn_params(facts.params, facts.search.distributions if facts.search else {})
