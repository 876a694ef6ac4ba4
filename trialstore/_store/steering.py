"""What a user may change beside running workers: enqueue a trial, delete one, or stop them all."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import replace

from trialstore._backends import tokens
from trialstore._backends.base import Change, Delete, Fence, Put
from trialstore._checks import OURS, is_name
from trialstore._errors import (
    CorruptStateError,
    JournalError,
    MisuseError,
    StateNotFoundError,
    TrialBusyError,
)
from trialstore._format import distributions, documents, records
from trialstore._format.header import KEY
from trialstore._storage import background, meta, states
from trialstore._store import change_log
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.history import Progress
from trialstore._store.journal_file import JournalFile
from trialstore._store.record import EVERY_RUNG, Cause, Outcome, Record, SearchState, Status
from trialstore._store.trial_dir import TrialDir, is_trial

DELETED = "deleted"  # in the bookkeeping: what a search still counts of each deleted trial
_STOP = "stop"
_ENQUEUED = Outcome(Status.PAUSED, Cause.ENQUEUED, "it is enqueued")


def _settled(trial: TrialDir, verb: str) -> Record:
    if not is_trial(trial.folder.names()):
        raise StateNotFoundError(f"Cannot {verb} {trial.folder.label}: there is no such trial.")
    return trial.settle()


def _distributions(trial: TrialDir, record: Record) -> Mapping[str, str]:
    """Its own, or those of the search's trial that it descends from."""
    seen = {trial.id}
    while record.search is None and record.parent and record.parent[0] not in seen:
        seen.add(record.parent[0])
        record = TrialDir(trial.experiment, record.parent[0]).stored()
    # A fork's first checkpoint is its parent's, who may be gone.
    for step in trial.steps()[:1] if record.search is None else ():
        with suppress(CorruptStateError, FileNotFoundError):
            info = states.describe(trial.folder, states.step_file(step)).info
            return (records.facts_in(info).search or SearchState()).distributions
    return record.search_state.distributions


def forks_params(parent: TrialDir, changed: Mapping[str, Any]) -> dict[str, Any]:
    """The parent's, with those that are `changed`. A mistake would otherwise fail a trial later."""
    if not isinstance(changed, Mapping):
        raise MisuseError(f"params is a dict of values by their names, not {changed!r}.")
    record = parent.current()
    changed = meta.plain_json(changed, what="params")
    spaces = _distributions(parent, record) if changed else {}
    for name, value in changed.items():
        if spaces and name not in record.params:
            raise MisuseError(
                f"Trial {parent.id} has no parameter {name!r}, only {', '.join(record.params)}."
            )
        if name in spaces and not distributions.is_of_its_kind(spaces[name], value):
            wanted = (
                distributions.choices_of(spaces[name]) or f"such values as {record.params[name]!r}"
            )
            raise MisuseError(f"A fork's {name!r} can't be {value!r}: it takes {wanted}.")
    return {**record.params, **changed}


def _enrolled(trial: TrialDir, record: Record) -> SearchState:
    known = _distributions(trial, record)
    params = record.params
    spaces = {
        k: v for k, v in known.items() if k in params and distributions.can_take(v, params[k])
    }
    others = {name: value for name, value in params.items() if name not in spaces}
    return SearchState(spaces, proposed=others, since=record.parent[1] if record.parent else 0)


def enqueue(trial: TrialDir) -> bool:
    """False if it is running already."""

    def change(record: Record) -> None:
        search = record.search or _enrolled(trial, record)
        step = record.progress.step
        # What ended a trial would end it again at once, so it is let past everything.
        is_over = record.status in (Status.COMPLETE, Status.PRUNED)
        cleared = EVERY_RUNG if is_over else max(search.cleared, step)
        extended = step if record.status is Status.COMPLETE else search.extended
        record.search = replace(search, ready=True, cleared=cleared, extended=extended)
        record.become(_ENQUEUED)
        record.deaths = 0

    def write(guard: Fence) -> bool:
        if is_free := _settled(trial, "enqueue").owner is None:
            trial.update(change)
        return is_free

    background.wait_for(trial.folder)
    return trial.experiment.transact(write)


def delete(trial: TrialDir) -> None:
    experiment = trial.experiment

    def write(guard: Fence) -> None:
        if (record := _settled(trial, "delete")).owner is not None:
            raise TrialBusyError(
                f"Cannot delete {trial.folder.label}: it is being run by "
                f"{tokens.holder_of(record.owner)}. Stop that first."
            )
        changes: list[Change] = [change_log.announcement(trial.id)]
        if record.search is not None:
            mark = Record(Status.PRUNED, progress=Progress(record.progress.step))
            mark.parent = record.parent
            mark.search = SearchState(place=record.search.place)
            changes.append(Put(f"{OURS}/{DELETED}/{trial.id}", documents.to_bytes(mark.to_json())))
        # Out of the search first, so that no worker takes up what a crash leaves of it.
        emptied = Record(Status.PRUNED, reason="its deletion was cut short")
        changes.append(Put(trial.at(meta.FILE), documents.to_bytes({KEY: emptied.to_json()})))
        # One by one, since that also frees the tensors that only they shared.
        changes += [Delete(trial.at(states.step_file(step))) for step in trial.steps()]
        trial.commit([*changes, Delete(trial.id, durable=True)], guard, lease)

    background.wait_for(trial.folder)
    with closing(experiment.leases.lease()) as lease:
        experiment.transact(write)
    with suppress(JournalError):  # the remedy for that is a new journal, which won't have it
        JournalFile(experiment.bookkeeping).withdraw({trial.id: None})


def deleted_ids(experiment: ExperimentDir) -> list[str]:
    return list(filter(is_name, experiment.bookkeeping.child(DELETED).names()))


def mark_of(experiment: ExperimentDir, trial: str) -> Record | None:
    """What is left of the record of a search's trial that `delete` took."""
    folder = experiment.bookkeeping.child(DELETED)
    label = f"{folder.label}/{trial}"
    try:
        stored = json.loads(folder.read(trial))
        return Record.from_json(stored, label)
    except FileNotFoundError:
        return None
    except (CorruptStateError, *documents.MALFORMED) as error:
        raise CorruptStateError(
            f"{label} is damaged. Delete it; that trial then no longer counts toward n_trials."
        ) from error


def request_stop(experiment: ExperimentDir) -> None:
    experiment.bookkeeping.commit([Put(_STOP, os.urandom(8).hex().encode() + b"\n")])


class StopRequests:
    """Sees the requests to stop that are made after it. So none has to be taken back."""

    def __init__(self, experiment: ExperimentDir) -> None:
        self._folder = experiment.bookkeeping
        self._folder.refresh()
        self._before = self._folder.read_log(_STOP, 0)

    def is_made(self) -> bool:
        return self._folder.read_log(_STOP, 0) not in (b"", self._before)
