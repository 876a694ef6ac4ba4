"""What a user may change beside running workers: enqueue a trial, delete one, or stop them all."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from trialstore._backends import tokens
from trialstore._backends.base import Change, Delete, Fence, Folder, Put
from trialstore._checks import OURS, is_name
from trialstore._errors import (
    CorruptStateError,
    JournalError,
    MisuseError,
    StateNotFoundError,
    TrialBusyError,
)
from trialstore._format import documents, records
from trialstore._format.header import KEY
from trialstore._format.records import distributions
from trialstore._storage import meta, states
from trialstore._store import ranking
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.history import Progress
from trialstore._store.logs import change_log
from trialstore._store.logs.journal_file import JournalFile
from trialstore._store.record import EVERY_RUNG, Cause, Outcome, Record, SearchState, Status
from trialstore._store.trial_dir import (
    TrialDir,
    has_trial,
    is_linked_from,
    original_of,
    possible_trials,
    symlinks_in,
)

DELETED = "deleted"  # in the bookkeeping: what a search still counts of each deleted trial
_STOP = "stop"
_ENQUEUED = Outcome(Status.PAUSED, Cause.ENQUEUED, "it is enqueued")
# The trial that beat the one deleted last. It will likely beat the next, which spares a search.
_good_trials: WeakKeyDictionary[ExperimentDir, str] = WeakKeyDictionary()


def _settled(trial: TrialDir, verb: str) -> Record:
    """Under the guard: the record of a trial that exists, with any dead owner fenced."""
    if not has_trial(trial.experiment, trial.id):
        raise StateNotFoundError(f"Cannot {verb} {trial.folder.label}: there is no such trial.")
    return trial.settle()


def _distributions(trial: TrialDir, record: Record) -> Mapping[str, str]:
    """A trial's own distributions, or those of the search's trial that it descends from."""
    seen = {trial.id}
    while record.search is None and record.parent and record.parent[0] not in seen:
        seen.add(record.parent[0])
        record = TrialDir(trial.experiment, record.parent[0]).stored()
    # A fork's first checkpoint is its parent's, who may be gone.
    if record.search is None and (steps := trial.steps()):
        with suppress(CorruptStateError, FileNotFoundError):
            info = states.describe(trial.folder, states.step_file(steps[0])).info
            return (records.facts_in(info).search or SearchState()).distributions
    return record.search_state.distributions


def forks_params(parent: TrialDir, changed: Mapping[str, Any]) -> dict[str, Any]:
    """A fork's parameters: its parent's, and those `changed`. A mistake is refused here, early."""
    if not isinstance(changed, Mapping):
        raise MisuseError(f"params must be a dict of values by their names, not {changed!r}.")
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
    """The search state with which a trial that was no part of the search joins it."""
    known = _distributions(trial, record)
    params = record.params
    spaces = {
        k: v for k, v in known.items() if k in params and distributions.can_take(v, params[k])
    }
    others = {name: value for name, value in params.items() if name not in spaces}
    return SearchState(spaces, proposed=others, since=record.parent[1] if record.parent else 0)


def enqueue(trial: TrialDir) -> bool:
    """Have the search take a trial up next. Returns False if it is running already."""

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
        record = _settled(trial, "enqueue")
        if record.owner is not None:
            return False
        if not trial.can_go_on(record):
            raise _was_collected(trial, record)
        trial.update(change)
        return True

    return trial.experiment.transact(write)


def _was_collected(trial: TrialDir, record: Record) -> StateNotFoundError:
    if steps := trial.steps():
        way_out = f"To go on from step {steps[-1]}, enqueue trial.fork(new_id)."
    else:
        way_out = "To train it again from the start, use study.enqueue_trial(trial.params)."
    return StateNotFoundError(
        f"Cannot enqueue {trial.folder.label}: its checkpoint of step {record.progress.step} was "
        f"collected or removed, so it would lose what it reported. {way_out}"
    )


def delete(trial: TrialDir) -> None:
    """Delete a trial's folder, and keep what its search still counts. Of an alias, the symlink."""
    experiment = trial.experiment

    def write(guard: Fence) -> tuple[Record, Folder | None]:
        if original_of(experiment, trial.id) is not None:
            trial.commit([Delete(trial.id, durable=True)], guard, lease)
            return Record(), None
        record = _settled(trial, "delete")
        if record.owner is not None:
            raise TrialBusyError(
                f"Cannot delete {trial.folder.label}: it is being run by "
                f"{tokens.holder_of(record.owner)}. Stop that first."
            )
        changes: list[Change] = [change_log.announcement(trial.id)]
        if record.search is not None:
            changes.append(_tombstone_write(trial, record))
        found = trial.folder.stat()
        moved_to = trial.folder.resolve() if found and not found.is_folder else None
        if moved_to is not None:
            # A second link straight to the folder would otherwise become the trial.
            for name, original in symlinks_in(experiment).aliases.items():
                if original.label == trial.folder.label:
                    changes.append(Delete(name))
        else:
            # Out of the search first, so that no worker takes up what a crash leaves of it.
            emptied = Record(Status.PRUNED, reason="its deletion was cut short")
            changes.append(Put(trial.at(meta.FILE), documents.to_bytes({KEY: emptied.to_json()})))
            # One by one, since that also frees the tensors that only they shared.
            changes += [Delete(trial.at(states.step_file(step))) for step in trial.steps()]
        trial.commit([*changes, Delete(trial.id, durable=True)], guard, lease)
        return record, moved_to

    with closing(experiment.leases.lease()) as lease:
        deleted, moved_to = experiment.transact(write)
    if moved_to is not None and not is_linked_from(experiment.root, moved_to):
        # A lease fences only what is on its own disk.
        with closing(moved_to.parent().lease()) as lease:
            moved_to.parent().commit([Delete(moved_to.name, durable=True)], lease)
    # A withdrawal rewrites the whole journal. So it waits for our next reader of the study, unless
    # another tool, which reads the file as it is, could take this trial for the best.
    if deleted.search and deleted.counts_as_complete and not _is_beaten(experiment, deleted):
        withdraw_deleted(experiment)


def _is_beaten(experiment: ExperimentDir, deleted: Record) -> bool:
    """Whether the search still has a complete trial that is better than the deleted one."""
    try:
        directions = experiment.settings().directions
    except CorruptStateError:
        return False

    def candidates() -> Iterator[str]:
        yield from filter(None, [_good_trials.get(experiment)])
        yield from possible_trials(experiment)

    for name in candidates():
        record = TrialDir(experiment, name).quietly_stored()
        if record.search and record.result and ranking.beats(record, deleted, directions):
            _good_trials[experiment] = name
            return True
    return False


def withdraw_deleted(experiment: ExperimentDir, among: Iterable[str] | None = None) -> None:
    """Have the embedded study drop the results of the deleted trials, or of those `among` some."""
    tombstones = experiment.bookkeeping.child(DELETED)
    names = deleted_ids(experiment) if among is None else filter(tombstones.stat, among)
    gone = [name for name in names if TrialDir(experiment, name).quietly_stored().search is None]
    with suppress(JournalError):  # the remedy for that is a new journal, which won't have them
        JournalFile(experiment.bookkeeping).withdraw(dict.fromkeys(gone))


def _tombstone_write(trial: TrialDir, record: Record) -> Put:
    """The change that keeps what a search counts of a trial: its steps and its configuration."""
    tombstone = Record(Status.PRUNED, progress=Progress(record.progress.step))
    tombstone.created = record.created
    tombstone.parent = record.parent
    tombstone.search = SearchState(place=record.search_state.place)
    earlier = [each.to_json() for each in tombstones_of(trial.experiment, trial.id, record)]
    fields = documents.with_checksum({**tombstone.to_json(), "earlier": earlier})
    return Put(f"{OURS}/{DELETED}/{trial.id}", documents.to_bytes(fields))


def deleted_ids(experiment: ExperimentDir) -> list[str]:
    """The ids that have tombstones."""
    return list(filter(is_name, experiment.bookkeeping.child(DELETED).names()))


def tombstones_of(
    experiment: ExperimentDir, trial: str, living: Record | None = None
) -> list[Record]:
    """What is left of each of a search's trials that was deleted under that id, oldest first.

    `living` is the record of the trial that has the id now. A tombstone of its own is left out:
    that deletion was cut short before it began.
    """
    folder = experiment.bookkeeping.child(DELETED)
    label = f"{folder.label}/{trial}"
    try:
        stored = json.loads(folder.read(trial))
        found = [Record.from_json(each, label) for each in (*stored.get("earlier", ()), stored)]
    except FileNotFoundError:
        return []
    except (CorruptStateError, *documents.MALFORMED) as error:
        raise CorruptStateError(
            f"{label} is damaged. Delete it. That trial then no longer counts toward n_trials."
        ) from error
    return [each for each in found if living is None or each.created != living.created]


def request_stop(experiment: ExperimentDir) -> None:
    """Ask the workers of every call that is under way to stop."""
    experiment.bookkeeping.commit([Put(_STOP, os.urandom(8).hex().encode() + b"\n")])


class StopRequests:
    """Watches for the requests to stop that are made from now on. So none has to be taken back."""

    def __init__(self, experiment: ExperimentDir) -> None:
        self._folder = experiment.bookkeeping
        self._folder.refresh()
        self._before = self._folder.read_log(_STOP, 0)

    def is_made(self) -> bool:
        return self._folder.read_log(_STOP, 0) not in (b"", self._before)
