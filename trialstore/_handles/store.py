"""The store and its experiments."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialstore._backends.addresses import open_root
from trialstore._backends.memory import MemoryFolder
from trialstore._checks import check_count, check_name
from trialstore._errors import MisuseError, StateNotFoundError
from trialstore._gc import scan
from trialstore._gc.collect import CollectionReport, collect
from trialstore._gc.policy import Policy
from trialstore._gc.usage import Usage, measure
from trialstore._handles import results
from trialstore._handles.trial import Checkpoint, Trial
from trialstore._storage import background
from trialstore._store import steering
from trialstore._store.experiment_dir import ExperimentDir, experiment_folders, workers_in
from trialstore._store.logs import journal_file
from trialstore._store.record import Record
from trialstore._store.trial_dir import TrialDir, best_of, current_records, original_of, trials_in
from trialstore._units import Duration, Size

if TYPE_CHECKING:
    import pandas

# The user attributes that tie an Optuna trial to its folder.
TRIAL_ATTR = "trialstore_trial"
ATTEMPT_ATTR = journal_file.ATTEMPT_ATTR


def trial_id_of(optuna_trial: Any, uid: str) -> str | None:
    """The id that the Optuna trial is linked to, if it is of the experiment with this `uid`."""
    link = optuna_trial.user_attrs.get(ATTEMPT_ATTR)
    return link["trial"] if isinstance(link, dict) and link.get("experiment") == uid else None


def directory_of(experiment: Experiment) -> ExperimentDir:
    """The folder behind a handle, for the rest of the package. Raises MisuseError for others."""
    if not isinstance(experiment, Experiment):
        raise MisuseError(
            f"Expected an experiment, from Store(root).experiment(task, name), not {experiment!r}."
        )
    return experiment._dir  # noqa: SLF001


class Experiment:
    """The trials of one search, or any that compare by value. Open one with `Store.experiment`.

    Attributes:
        task: The name of the folder above its own.
        name: Its folder's name.
    """

    def __init__(self, directory: ExperimentDir) -> None:
        self._dir = directory
        self.task = directory.folder.parent().name
        self.name = directory.folder.name

    def __repr__(self) -> str:
        return f"<Experiment {self._dir.folder.label}>"

    def _fresh(self) -> ExperimentDir:
        """Its folder, in which a read sees every save so far."""
        background.catch_up_with(self._dir.folder)
        return self._dir

    @property
    def path(self) -> Path | None:
        """The experiment's folder; None in memory or in a bucket."""
        return self._dir.folder.path

    @property
    def direction(self) -> str | list[str]:
        """Either "minimize" or "maximize", or a list of those for several objectives."""
        directions = self._dir.settings().directions
        return directions[0] if len(directions) == 1 else list(directions)

    def trial(self, id: Any) -> Trial:
        """A handle on one trial, which need not exist yet.

        Args:
            id: Its folder's name, as a string or an int, or one of its Optuna trials. An Optuna
                trial's number is not an id. A symlink to a trial gives that trial, but deleting
                it takes only the symlink.

        Raises:
            MisuseError: No folder can have that name, or the Optuna trial was not run here.
        """
        if hasattr(id, "user_attrs"):
            optuna_trial = id
            id = trial_id_of(id, self._dir.settings().uid)
            if id is None:
                raise MisuseError(
                    f"Optuna trial {optuna_trial.number} was not run in {self._dir.folder.label} "
                    "by optimize or resumable, so it has no folder there."
                )
        named = TrialDir(self._dir, check_name(id, "trial's id"))
        original = original_of(self._dir, named.id)
        if original is None:
            return Trial(named)
        if original.parent().label == self._dir.folder.label:
            return Trial(TrialDir(self._dir, original.name), alias=named)
        other = ExperimentDir(original.parent(), self._dir.allow_pickle)
        return Trial(TrialDir(other, original.name), alias=named)

    def trials(self) -> list[Trial]:
        """All of its trials, ordered by id, with 9 before 10."""
        return [Trial(trial) for trial in trials_in(self._fresh())]

    def best(self) -> Checkpoint:
        """The kept checkpoint with the best reported value, and of a feasible trial if any is.

        If no trial reports, each complete trial's last checkpoint has the value that it returned.

        Raises:
            StateNotFoundError: No kept checkpoint has a value.
        """
        best = best_of(trials_in(self._fresh()), self._dir.settings().directions)
        if best is None:
            raise StateNotFoundError(
                f"{self._dir.folder.label} has no best yet: no kept checkpoint has a value from "
                "trial.report or run.report, and no complete trial has kept its last one. Report "
                "a value in the loop, or let a trial finish."
            )
        return Checkpoint(Trial(TrialDir(self._dir, best.trial)), best.step, best.value)

    def stop(self) -> None:
        """Ask every worker, on any host, to end its step and save. It does not wait for them.

        Their calls of `optimize` then return, and a later call goes on.
        """
        steering.request_stop(self._dir)

    def _rows(self, records: dict[str, Record]) -> list[results.Row]:
        sign = self._dir.settings().sign
        return [results.row(trial, record, sign) for trial, record in records.items()]

    def top(self, k: int) -> list[Trial]:
        """The best `k` trials by `Trial.value`, best first, however far each has come.

        Feasible trials come first. Those without a value, or with NaN, are left out.

        Raises:
            MisuseError: There are several objectives, and so no one order.
        """
        k = check_count(k, "k", 0)
        settings = self._dir.settings()
        records = current_records(self._dir)
        rows = self._rows(records)
        if len(settings.directions) > 1 or any("values_0" in row for row in rows):
            raise MisuseError(
                f"{self._dir.folder.label} has several objectives. Use study.best_trials, or sort "
                "dataframe() by one of them."
            )
        best = results.best_first(rows, records, "value", settings.directions)[:k]
        ids = [row["id"] for row in best if not results.is_missing(row["value"])]
        return [Trial(TrialDir(self._dir, each)) for each in ids]

    def dataframe(self) -> pandas.DataFrame:
        """A row for each trial. It needs pandas.

        Returns:
            The columns ``id``, ``status``, ``step``, ``value``, ``best_step``, ``best_value``,
            ``parent``, ``created`` and ``reason``; ``values_<n>`` for several objectives;
            ``params_<name>``; ``metrics_<name>``, each as it was last reported;
            ``constraints_<name>`` and ``feasible``, if there are constraints; and what last ran the
            trial: ``git_commit``, ``git_changed``, ``objective_checksum``, ``python_version`` and
            ``torch_version``.
        """
        try:
            import pandas
        except ImportError as error:
            raise ImportError(f"{error}. Install it with: pip install pandas") from None
        rows = self._rows(current_records(self._dir))
        frame = pandas.DataFrame(rows, columns=results.columns(rows))
        numbers: Any = {
            "step": "int",
            "value": "float",
            "best_step": "Int64",
            "best_value": "float",
        }
        return frame.astype(numbers)

    def usage(self) -> Usage:
        """Measure what it occupies. The `breakdown` is by trial."""
        return measure(scan.scan_experiment(self._dir))

    def gc(
        self,
        *,
        ttl: Duration | None = None,
        max_bytes: Size | None = None,
        include_paused: bool = False,
        dry_run: bool = False,
    ) -> CollectionReport:
        """Collect this experiment alone, as `Store.gc` does a whole store."""
        policy = Policy.parse(ttl, max_bytes, include_paused)
        return collect([scan.scan_experiment(self._dir)], [], policy, dry_run)


class Store:
    """A root folder of experiments, which any number of processes and hosts may share.

    Args:
        root: The folder, or ``s3://bucket/prefix``. It is made if need be, but a bucket is not.
        allow_pickle: Whether to save and load values that are not plain data. Loading one can run
            any code.
        locks: "native" or "soft". None keeps the root's choice, and for a new root goes by the
            mount.
        lease: Under soft locks or in a bucket, how long a silent worker on another host keeps its
            trial.

    Raises:
        MisuseError: This mount can't honour the root's locks, or they can't change while in use.
        OSError: The bucket is missing, refuses this process, or can't be reached.
        FormatVersionError: The root is from a newer trialstore.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        locks: str | None = None,
        lease: Duration | None = None,
    ) -> None:
        self._folder = open_root(root, locks, lease, workers_in)
        self._allow_pickle = allow_pickle

    @classmethod
    def in_memory(cls, format: str = "dict", *, allow_pickle: bool = False) -> Store:
        """A store in this process's memory.

        Args:
            format: "dict" to hold copies of the tensors, or "bytes" to hold files.
            allow_pickle: As for `Store`.
        """
        store = cls.__new__(cls)
        store._folder = MemoryFolder.new(format)  # noqa: SLF001
        store._allow_pickle = allow_pickle  # noqa: SLF001
        return store

    def __repr__(self) -> str:
        return f"<Store {self._folder.label}>"

    @property
    def root(self) -> Path | None:
        """Its folder; None in memory or in a bucket."""
        return self._folder.path

    def experiment(
        self,
        task: str,
        name: str,
        *,
        direction: str | Sequence[str] | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        background: bool = False,
        exact: bool = True,
        save_every: Duration = 0,
    ) -> Experiment:
        """Open or create the experiment in the folder ``task/name``.

        Args:
            task: A folder's name, for experiments that belong together.
            name: The experiment's own folder's name.
            direction: "minimize" or "maximize", or a list of those for several objectives. None
                is the recorded one, or else the study's, or else "minimize".
            keep_last: How many of each trial's newest checkpoints to keep. None is as recorded,
                or else 2.
            keep_best: How many of its best to keep besides. None is as recorded, or else 1.
            background: Whether a step waits only for a copy in memory. This is not recorded.
            exact: Whether state that a loop can't keep is an error. With False it is a warning.
                This is not recorded.
            save_every: The least time between checkpoints, or "auto" to keep them under about 3%
                of the time. A pause, a signal and the last step always save. This is not recorded.

        Raises:
            MisuseError: A name or setting is bad, or another direction is recorded.
        """
        task = check_name(task, "task's name")
        name = check_name(name, "experiment's name")
        folder = self._folder.child(task).child(name)
        directory = ExperimentDir(folder, self._allow_pickle, background, save_every, exact)
        directory.configure(direction=direction, keep_last=keep_last, keep_best=keep_best)
        return Experiment(directory)

    def experiments(self) -> list[Experiment]:
        """All of its experiments, with the default `background` and `save_every`."""
        folders = experiment_folders(self._folder)
        return [Experiment(ExperimentDir(folder, self._allow_pickle)) for folder in folders]

    def usage(self) -> Usage:
        """Measure what it occupies. The `breakdown` is by task, experiment and then trial."""
        return measure(scan.scan_tree(self._folder, is_root=True))

    def gc(
        self,
        *,
        ttl: Duration | None = None,
        max_bytes: Size | None = None,
        include_paused: bool = False,
        dry_run: bool = False,
    ) -> CollectionReport:
        """Delete litter, and checkpoints by age or by budget. It is safe beside running workers.

        A running trial's files, a pinned checkpoint, an experiment's best and its Pareto front
        always stay.

        Args:
            ttl: Checkpoints older than this go.
            max_bytes: The least valuable go until the store fits in this.
            include_paused: Whether the checkpoint that a paused or interrupted trial would resume
                from may go too. That trial is then pruned.
            dry_run: Only report what would go.
        """
        policy = Policy.parse(ttl, max_bytes, include_paused)
        found = scan.scan_tree(self._folder, is_root=True)
        return collect(found.experiments(), found.loose(), policy, dry_run)
