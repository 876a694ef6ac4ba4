"""Find out what a PATH is, and which checkpoint it means. Nothing here writes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trialstore._backends import addresses
from trialstore._backends.base import Folder
from trialstore._cli import output
from trialstore._errors import MisuseError, StateNotFoundError
from trialstore._gc import scan
from trialstore._gc.scan import ExperimentScan, TreeScan, TrialScan
from trialstore._storage import states
from trialstore._store.experiment_dir import ExperimentDir, is_experiment
from trialstore._store.trial_dir import TrialDir, is_trial, original_of

# A copy is a folder of states in no experiment, such as a trial's that was copied out.
Level = Literal["root", "task", "experiment", "trial", "copy"]


class ChosenFile(NamedTuple):
    """The one file that a command works on."""

    folder: Folder
    file: str
    trial: TrialDir | None  # None for a file that is no trial's checkpoint

    @property
    def label(self) -> str:
        return f"{self.folder.label}/{self.file}"


def as_trial(folder: Folder) -> TrialDir:
    return TrialDir(ExperimentDir(folder.parent()), folder.name)


@dataclass(frozen=True)
class Location:
    """What a PATH turned out to be: a folder at some `level` of a store, or a `file` in it."""

    level: Level
    folder: Folder
    root: Folder | None
    file: str | None = None
    is_exact: bool = True  # False if PATH is some other folder within this one

    @property
    def label(self) -> str:
        return self.folder.child(self.file).label if self.file else self.folder.label

    def _opened(self) -> Folder:
        """Return the folder, with the locks that its root uses."""
        return self.folder if self.root is None else addresses.within(self.root, self.folder)

    def trial(self) -> TrialDir:
        return as_trial(self._opened())

    def whole_folder(self) -> Location:
        """Return itself, unless it is a file."""
        if self.file is not None:
            raise MisuseError(f"{self.label} is a file. Name a root or a folder in one.")
        return self

    def to_change(self) -> Location:
        """Return itself, if a command may write here. None goes beyond the PATH it was given."""
        if self.level == "copy":
            raise MisuseError(
                f"{self.label} is in no experiment, so nothing collects it. Delete it yourself if "
                "you no longer need it."
            )
        if not self.is_exact:
            raise MisuseError(
                f"To change the {self.level} {self.folder.label}, name that folder itself."
            )
        if self.root is not None:
            self.root.check_root()
        return self

    def look(self) -> TreeScan | ExperimentScan:
        """Scan it. For a trial, the result has that trial alone."""
        if self.level in ("root", "task"):
            return scan.scan_tree(self._opened(), is_root=self.level == "root")
        if self.level == "experiment":
            return scan.scan_experiment(ExperimentDir(self._opened()))
        trial = self.trial()
        if self.level == "trial":
            found = scan.scan_experiment(trial.experiment).narrow(trial.id)
        else:
            alone = scan.scan_trial(trial)
            found = ExperimentScan(trial.experiment, (), [alone] if alone else [])
        if not found.trials:
            raise StateNotFoundError(
                f"{self.folder.label} holds no trial. Name a folder in which a trial has run."
            )
        return found

    def experiments(self) -> list[ExperimentScan]:
        return self.look().experiments()

    def only_experiment(self) -> ExperimentScan:
        """Scan the experiment, or the only one in a root or task."""
        found = self.experiments()
        if len(found) != 1:
            example = f", such as {found[0].dir.folder.label}" if found else ""
            raise MisuseError(
                f"{self.folder.label} holds {len(found)} experiments. Name one{example}."
            )
        return found[0]

    def best(self) -> tuple[ExperimentScan, TrialScan, int]:
        """Return the experiment, and the trial and step of its best checkpoint."""
        found = self.only_experiment()
        best = found.best
        if best is None:
            raise StateNotFoundError(
                f"{found.dir.folder.label} has no best: no kept checkpoint has a value. "
                "Name a trial's folder."
            )
        return found, next(t for t in found.trials if t.dir is best[0]), best[1]

    def checkpoint(self, step: int | None) -> ChosenFile:
        """Choose a file. Without a step, it is PATH, a trial's newest or an experiment's best."""
        if self.file is not None:
            if step not in (None, states.step_of(self.file)):
                raise MisuseError(f"{self.label} is one file. For --step, name a trial's folder.")
            folder = self._opened()
            is_checkpoint = self.level == "trial" and states.step_of(self.file) is not None
            return ChosenFile(folder, self.file, as_trial(folder) if is_checkpoint else None)
        if self.level in ("trial", "copy"):
            trial = self.trial()
        else:
            _, scanned, best = self.best()
            trial = scanned.dir
            step = best if step is None else step
        return ChosenFile(
            trial.folder, states.step_file(kept_step(trial, trial.steps(), step)), trial
        )


def kept_step(trial: TrialDir, steps: list[int], step: int | None) -> int:
    """Return `step`, or else the newest, if the trial has that checkpoint."""
    if not steps:
        raise StateNotFoundError(
            f"{trial.folder.label} has no checkpoints. It has saved none yet, or they were "
            "collected or removed."
        )
    if step is not None and step not in steps:
        label = trial.folder.label
        kept = output.number(steps)
        raise StateNotFoundError(f"{label} has no checkpoint at step {step}, only at {kept}.")
    return steps[-1] if step is None else step


def _level_of(folder: Folder, root: Folder | None) -> Level | None:
    top = root and root.label
    if folder.label == top:
        return "root"
    if is_experiment(folder):
        return "experiment"
    holds_states = is_trial(folder.names())
    if folder.parent().label == top and (not holds_states or scan.leads_to_trials(folder, True)):
        return "task"
    if holds_states:
        return "trial" if is_experiment(folder.parent()) else "copy"
    return None


def alias_at(given: str) -> Location | None:
    """Return the symlink itself, if `given` is one that is only a second name for a trial."""
    if addresses.in_bucket(given):
        return None
    above, name = os.path.split(given.rstrip(os.sep))
    experiment = addresses.find(above or os.curdir)
    if not is_experiment(experiment) or original_of(ExperimentDir(experiment), name) is None:
        return None
    return Location("trial", experiment.child(name), addresses.root_of(experiment))


def locate(given: str) -> Location:
    """Find out what the PATH that a user typed is."""
    named = addresses.find(given)
    # An alias of a moved trial leaves the root too. A bucket has none, and may refuse the look.
    if not addresses.in_bucket(given) and is_experiment(named.parent()):
        named = original_of(ExperimentDir(named.parent()), named.name) or named
    found = named.resolve().stat()
    if found is None:
        raise StateNotFoundError(f"{given} does not exist.")
    if not found.is_folder:
        if not named.name.endswith(states.SUFFIX):
            raise MisuseError(
                f"{given} is neither a folder of a store nor a {states.SUFFIX} file. Name one of "
                "those."
            )
        folder = named.parent()
        root = addresses.root_of(folder)
        in_trial = _level_of(folder, root) == "trial"
        return Location("trial" if in_trial else "copy", folder, root, named.name)
    root = addresses.root_of(named)
    folder = named
    while (level := _level_of(folder, root)) is None:
        if root is None:
            raise MisuseError(
                f"{given} is not a store's root, nor a folder in one. Name the folder that you "
                "gave to Store, or one inside it."
            )
        folder = folder.parent()
    return Location(level, folder, root, is_exact=folder is named)


def worth_keeping(locations: list[Location]) -> Iterator[tuple[Location, str]]:
    """Yield the trials that `rm` asks about, each with the words for what it would lose."""
    scans: dict[str, scan.ExperimentScan] = {}
    fronts: dict[str, set[str]] = {}
    for location in locations:
        trial = location.trial()
        label = trial.experiment.folder.label
        if label not in scans:
            scans[label] = scan.scan_experiment(trial.experiment)
            fronts[label] = {
                each.dir.id
                for each in scans[label].trials
                if any(item.protection is scan.Protection.PARETO for item in each.items)
            }
        reasons = [f"a pinned checkpoint (step {s})" for s in trial.steps() if trial.is_pinned(s)]
        best = scans[label].best
        if best is not None and best[0].id == trial.id:
            reasons.append(f"the experiment's best checkpoint (step {best[1]})")
        elif scans[label].direction is None:
            reasons.append("what may be the best checkpoint")
        elif trial.id in fronts[label]:
            reasons.append("a checkpoint on the Pareto front")
        if reasons:
            yield location, " and ".join(reasons)
