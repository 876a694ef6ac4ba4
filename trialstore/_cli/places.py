"""Find out what a PATH is, and which checkpoint it means. Nothing here writes."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trialstore._backends.base import Folder
from trialstore._backends.posix import root
from trialstore._backends.posix.folder import DiskFolder, absolute
from trialstore._cli import output
from trialstore._errors import MisuseError, StateNotFoundError
from trialstore._gc import scan as inventory
from trialstore._gc.scan import Stock, Survey, TrialStock
from trialstore._storage import states
from trialstore._store import trial_dir as slots
from trialstore._store.experiment_dir import Home, is_experiment
from trialstore._store.trial_dir import Slot

# A copy is a folder of states in no experiment, such as a trial's that was copied out.
Kind = Literal["root", "task", "experiment", "trial", "copy"]


class Choice(NamedTuple):
    folder: Folder
    file: str
    slot: Slot | None  # None for a file that is no trial's checkpoint

    @property
    def label(self) -> str:
        return f"{self.folder.label}/{self.file}"


@dataclass(frozen=True)
class Place:
    kind: Kind
    path: str  # of the folder
    root: str | None
    file: str | None = None
    is_exact: bool = True  # False if PATH is some other folder within this one

    @property
    def label(self) -> str:
        return os.path.join(self.path, self.file) if self.file else self.path

    def folder(self, path: str | None = None) -> DiskFolder:
        marker = root.read_marker(DiskFolder(self.root)) if self.root else None
        return DiskFolder(path or self.path, marker["lease"] if marker else None)

    def slot(self) -> Slot:
        parent, name = os.path.split(self.path)
        return Slot(Home(self.folder(parent)), name)

    def whole_folder(self) -> Place:
        if self.file is not None:
            raise MisuseError(f"{self.label} is a file. Name a root or a folder in one.")
        return self

    def to_change(self) -> Place:
        """A command that writes never goes beyond the PATH that it was given."""
        if self.kind == "copy":
            raise MisuseError(f"{self.label} is in no experiment, so nothing collects it.")
        if not self.is_exact:
            raise MisuseError(f"To change the {self.kind} {self.path}, name that folder itself.")
        if self.root is not None:
            root.check_mount(self.root)
        return self

    def look(self) -> Survey | Stock:
        """For a trial, a stock of it alone."""
        if self.kind in ("root", "task"):
            return inventory.survey(self.folder(), is_root=self.kind == "root")
        if self.kind == "experiment":
            return inventory.take_stock(Home(self.folder()))
        slot = self.slot()
        if self.kind == "trial":
            stock = inventory.take_stock(slot.home).narrow(slot.id)
        else:
            trial = inventory.trial_stock(slot)
            stock = Stock(slot.home, None, [trial] if trial else [])
        if not stock.trials:
            raise StateNotFoundError(f"{self.path} holds no trial.")
        return stock

    def stocks(self) -> list[Stock]:
        return self.look().stocks()

    def best(self) -> tuple[Stock, TrialStock, int]:
        """Of the experiment, or of the only one in a root or task."""
        stocks = self.stocks()
        if len(stocks) != 1:
            example = f", such as {stocks[0].home.folder.label}" if stocks else ""
            raise MisuseError(f"{self.path} holds {len(stocks)} experiments. Name one{example}.")
        if (best := stocks[0].best) is None:
            raise StateNotFoundError(
                f"{stocks[0].home.folder.label} has no best: no kept checkpoint has a value. "
                "Name a trial's folder."
            )
        return stocks[0], next(t for t in stocks[0].trials if t.slot is best[0]), best[1]

    def checkpoint(self, step: int | None) -> Choice:
        """Without a step: the file itself, a trial's newest, or an experiment's best."""
        if self.file is not None:
            if step not in (None, states.step_of(self.file)):
                raise MisuseError(f"{self.label} is one file. For --step, name a trial's folder.")
            is_checkpoint = self.kind == "trial" and states.step_of(self.file) is not None
            return Choice(self.folder(), self.file, self.slot() if is_checkpoint else None)
        if self.kind in ("trial", "copy"):
            slot = self.slot()
        else:
            _, trial, best = self.best()
            slot, step = trial.slot, best if step is None else step
        return Choice(slot.folder, states.step_file(kept_step(slot, slot.steps(), step)), slot)


def kept_step(slot: Slot, steps: list[int], step: int | None) -> int:
    if not steps:
        raise StateNotFoundError(f"{slot.folder.label} has no checkpoints.")
    if step is not None and step not in steps:
        raise StateNotFoundError(
            f"{slot.folder.label} has no checkpoint at step {step}, only at {output.number(steps)}."
        )
    return steps[-1] if step is None else step


def _root_of(path: str) -> str | None:
    while not os.path.isfile(os.path.join(path, root.MARKER)):
        if path == (path := os.path.dirname(path)):
            return None
    return path


def _kind_of(path: str, top: str | None) -> Kind | None:
    folder, parent = DiskFolder(path), os.path.dirname(path)
    if path == top:
        return "root"
    if is_experiment(folder):
        return "experiment"
    holds_states = slots.is_trial(folder.names())
    if parent == top and (not holds_states or inventory.leads_to_trials(folder, as_task=True)):
        return "task"
    if holds_states:
        return "trial" if is_experiment(DiskFolder(parent)) else "copy"
    return None


def locate(given: str) -> Place:
    path, as_given = absolute(given), os.path.abspath(os.path.expanduser(given))
    if _root_of(path) is None and _root_of(as_given) is not None and not os.path.isfile(path):
        path = as_given  # part of a root may be a symlink to another disk
    if not os.path.exists(path):
        raise StateNotFoundError(f"{given} does not exist.")
    if not os.path.isdir(path):
        parent, file = os.path.split(path)
        if not file.endswith(states.SUFFIX) or not os.path.isfile(path):
            raise MisuseError(f"{given} is neither a folder of a store nor a {states.SUFFIX} file.")
        top = _root_of(parent)
        return Place("trial" if _kind_of(parent, top) == "trial" else "copy", parent, top, file)
    top, folder = _root_of(path), path
    while (kind := _kind_of(folder, top)) is None:
        if top is None:
            raise MisuseError(f"{given} is not a store's root, nor a folder in one.")
        folder = os.path.dirname(folder)
    return replace(Place(kind, folder, top), is_exact=folder == path)
