"""The store and its experiments."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from trialstore._backends.base import Folder
from trialstore._backends.memory import MemoryFolder
from trialstore._backends.posix.folder import absolute
from trialstore._backends.posix.root import open_root
from trialstore._checks import check_name
from trialstore._errors import MisuseError, StateNotFoundError
from trialstore._gc import collect as collection
from trialstore._gc import scan as inventory
from trialstore._gc.collect import CollectionReport
from trialstore._gc.usage import Usage, measure
from trialstore._handles.trial import Checkpoint, Trial
from trialstore._storage import background
from trialstore._store.experiment_dir import Home, experiment_folders
from trialstore._store.trial_dir import Slot, slots_of
from trialstore._units import Duration, Size, parse_duration

# The user attributes that tie an Optuna trial to its folder.
TRIAL_ATTR = "trialstore_trial"
LINK_ATTR = "trialstore_link"


def trial_id_of(optuna_trial: Any, uid: str) -> str | None:
    """The id that the Optuna trial is marked with, if it is of the experiment with this `uid`."""
    attrs = optuna_trial.user_attrs
    link = attrs.get(LINK_ATTR)
    return link["trial"] if isinstance(link, dict) and link.get("experiment") == uid else None


class Experiment:
    """The trials of one search, or any that compare by value. Open one with `Store.experiment`."""

    def __init__(self, task: str, home: Home) -> None:
        self.task, self.name, self._home = task, home.folder.name, home

    def __repr__(self) -> str:
        return f"<Experiment {self._home.folder.label}>"

    @property
    def path(self) -> Path | None:
        """The experiment's folder; None in memory."""
        return None if self._home.folder.path is None else Path(self._home.folder.path)

    @property
    def direction(self) -> str:
        return self._home.settings().direction or "minimize"

    def trial(self, id: Any) -> Trial:
        """By its folder's name, a string or an int, or by one of its Optuna trials."""
        if hasattr(id, "user_attrs"):
            optuna_trial, id = id, trial_id_of(id, self._home.settings().uid)
            if id is None:
                raise MisuseError(
                    f"Optuna trial {optuna_trial.number} was not run in {self._home.folder.label} "
                    "by optimize or resumable, so it has no folder there."
                )
        return Trial(Slot(self._home, check_name(id, "trial's id")))

    def trials(self) -> list[Trial]:
        """Ordered by id, with 9 before 10."""
        return [Trial(slot) for slot in slots_of(self._home)]

    def best(self) -> Checkpoint:
        """The kept checkpoint with the best reported value."""
        background.wait_for(self._home.folder)
        # The steps are listed first, so that the record covers them all.
        listed = ((slot, slot.steps()) for slot in slots_of(self._home))
        trials = ((slot, slot.current(), steps) for slot, steps in listed)
        if (best := inventory.best_of(trials, self._home.settings().sign)) is None:
            raise StateNotFoundError(
                f"{self._home.folder.label} has no best yet: no kept checkpoint has a value from "
                "run.report."
            )
        slot, step, value = best
        return Checkpoint(Trial(slot), step, value)

    def usage(self) -> Usage:
        """Its `breakdown` is by trial."""
        return measure(inventory.take_stock(self._home))

    def gc(
        self,
        *,
        ttl: Duration | None = None,
        max_bytes: Size | None = None,
        include_paused: bool = False,
        dry_run: bool = False,
    ) -> CollectionReport:
        """As `Store.gc`, for this experiment alone."""
        policy = collection.policy_of(ttl, max_bytes, include_paused)
        return collection.collect([inventory.take_stock(self._home)], [], policy, dry_run)


class Store:
    """A root folder of experiments, which any number of processes and hosts may share.

    `locks` is "native" or "soft"; None keeps the root's choice, and for a new root goes by the
    mount. `lease` is how long a silent worker on another host keeps its trial under soft locks.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        locks: str | None = None,
        lease: Duration | None = None,
    ) -> None:
        self._folder: Folder = open_root(absolute(root), locks, lease)
        self._allow_pickle = allow_pickle

    @classmethod
    def in_memory(cls, format: str = "dict", *, allow_pickle: bool = False) -> Store:
        """A store in this process's memory, in the format "dict" or "bytes"."""
        store = cls.__new__(cls)
        store._folder, store._allow_pickle = MemoryFolder.new(format), allow_pickle
        return store

    def __repr__(self) -> str:
        return f"<Store {self._folder.label}>"

    @property
    def root(self) -> Path | None:
        """None in memory."""
        return None if self._folder.path is None else Path(self._folder.path)

    def experiment(
        self,
        task: str,
        name: str,
        *,
        direction: str | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        background: bool = False,
        save_every: Duration = 0,
    ) -> Experiment:
        """Open or create. None keeps what is recorded; the last two settings are this handle's."""
        task, name = check_name(task, "task's name"), check_name(name, "experiment's name")
        folder = self._folder.child(task).child(name)
        home = Home(folder, self._allow_pickle, background, parse_duration(save_every))
        # Optuna's StudyDirection has the same names, in capitals.
        direction = getattr(direction, "name", "").lower() or direction
        home.configure(direction=direction, keep_last=keep_last, keep_best=keep_best)
        return Experiment(task, home)

    def experiments(self) -> list[Experiment]:
        return [
            Experiment(folder.label.split("/")[-2], Home(folder, self._allow_pickle))
            for folder in experiment_folders(self._folder)
        ]

    def usage(self) -> Usage:
        """Its `breakdown` is by task, then by experiment, then by trial."""
        return measure(inventory.survey(self._folder, is_root=True))

    def gc(
        self,
        *,
        ttl: Duration | None = None,
        max_bytes: Size | None = None,
        include_paused: bool = False,
        dry_run: bool = False,
    ) -> CollectionReport:
        """Delete litter, checkpoints older than `ttl`, and the least valuable over `max_bytes`.

        Never a running trial's files, a pinned checkpoint or an experiment's best, and only with
        `include_paused` the checkpoint that a paused or interrupted trial would resume from.
        """
        policy = collection.policy_of(ttl, max_bytes, include_paused)
        found = inventory.survey(self._folder, is_root=True)
        return collection.collect(found.stocks(), found.loose(), policy, dry_run)
