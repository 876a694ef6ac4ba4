"""Carry out a plan. Each trial is staged under a lease, verified there, and published whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import closing

from trialstore._backends import shared
from trialstore._backends.base import Delete, Fence, Folder, Lease, NewFolder, Put
from trialstore._checks import OURS
from trialstore._cli import verification
from trialstore._cli.copying.plan import CopyPlan, ExperimentCopy, TrialCopy, at, fingerprint
from trialstore._cli.paths import Location
from trialstore._errors import CorruptStateError, MisuseError, TrialBusyError
from trialstore._format.header import Source
from trialstore._store.experiment_dir import SETTINGS, ExperimentDir
from trialstore._store.logs import change_log
from trialstore._store.logs.journal_file import JOURNAL

_STAGE = "copying"  # in the lease's folder


class _CountedSource:
    """An open file that tells `count` of the bytes that are read from it."""

    def __init__(self, source: Source, count: Callable[[int], None]) -> None:
        self.label = source.label
        self.size = source.size
        self._source = source
        self._count = count

    def read_into(self, target: memoryview, offset: int) -> int:
        size = self._source.read_into(target, offset)
        self._count(size)
        return size


def _identities(trial: TrialCopy) -> dict[str, Hashable]:
    """Give each path a value. Files with the same one share their bytes, or ought to."""
    return {path: shared.name_at(path) or found.blob for path, found in trial.files.items()}


class Transfer:
    """Carries out a plan, and counts in `nbytes` what it has moved."""

    def __init__(self, plan: CopyPlan, advance: Callable[[int, int], None]) -> None:
        self.nbytes = 0
        self._plan = plan
        self._advance = advance
        self._sound: verification.SoundFiles = set()
        self._total = sum(file.size for file in plan.loose)
        for experiment in plan.experiments:
            new = (trial for trial in experiment.trials if not trial.is_there)
            sizes = {key: t.files[path].size for t in new for path, key in _identities(t).items()}
            self._total += sum(sizes.values())

    def run(self) -> None:
        for experiment in self._plan.experiments:
            self._copy_trials(experiment)
        for source, target, name, _ in self._plan.loose:
            self._send(source, name, target, name)
            if fingerprint(source, name) != fingerprint(target, name):
                target.commit([Delete(name)])
                raise _changed(f"{source.label}/{name}")
        for experiment in self._plan.experiments:
            if experiment.journal is not None:
                _create(experiment.target, JOURNAL, experiment.journal)

    def _count(self, size: int) -> None:
        self.nbytes += size
        self._advance(self.nbytes, self._total)

    def _send(self, source: Folder, path: str, target: Folder, name: str, *fences: Fence) -> None:
        folder, file = at(source, path)
        with folder.open(file) as opened:
            target.commit([Put(name, _CountedSource(opened, self._count))], *fences)

    def _copy_trials(self, copy: ExperimentCopy) -> None:
        experiment = copy.target
        if copy.settings is not None:
            _create(experiment, SETTINGS, copy.settings)
        leases = experiment.leases
        for token in leases.names():  # what a killed copy had staged
            if leases.child(token).stat(_STAGE) is not None and leases.is_abandoned(token):
                leases.revoke(token)
        there = _shared_files(experiment.folder)
        for trial in copy.trials:
            if trial.is_there:
                self._verify(trial, trial.target)
            else:
                try:
                    with closing(leases.lease()) as lease:
                        self._copy_trial(trial, experiment, lease, there)
                except FileNotFoundError as error:
                    files = (at(trial.source, path) for path in trial.files)
                    if all(folder.stat(name) for folder, name in files):
                        raise
                    raise _changed(trial.source.label) from error
            there.update({key: f"{trial.target.name}/{p}" for p, key in _identities(trial).items()})

    def _copy_trial(
        self, trial: TrialCopy, experiment: ExperimentDir, lease: Lease, there: dict[Hashable, str]
    ) -> None:
        """Stage, verify and publish. `there` has the files that the experiment has already."""
        home = experiment.folder
        stage = f"{OURS}/{experiment.leases.name}/{lease.token}/{_STAGE}"
        sent = dict[Hashable, str]()
        copies = {}
        for path, key in _identities(trial).items():
            if key not in there and key not in sent:
                sent[key] = f"{stage}/files/{path}"
                self._send(trial.source, path, home, sent[key], lease)
            copies[path] = there.get(key) or sent[key]
        home.commit([NewFolder(f"{stage}/whole", {}, copies)], lease)
        staged = at(home, f"{stage}/whole/")[0]
        self._verify(trial, staged)
        for path in trial.files:
            if fingerprint(trial.source, path) != fingerprint(staged, path):
                raise _changed(f"{trial.source.label}/{path}")

        def publish(guard: Fence) -> None:
            name = trial.target.name
            home.commit([change_log.announcement(name), NewFolder(name, {}, copies)], guard, lease)

        experiment.transact(publish)

    def _verify(self, trial: TrialCopy, copy: Folder) -> None:
        """Raise for any damage in `copy`, and say whether the source has it too."""
        damage = verification.verify(Location("copy", copy, None), sound=self._sound).damaged
        if not damage:
            return
        for finding in verification.verify(Location("copy", trial.source, None)).damaged:
            raise CorruptStateError(
                f"{finding.reason} The copy stopped at that trial. Restore or delete the file, and "
                "run the copy again."
            )
        reason = damage[0].reason.replace(copy.label, trial.target.label)
        raise CorruptStateError(
            f"The source is sound, but its copy is not: {reason} Check the target's storage, and "
            "run the copy again."
        )


def _shared_files(experiment: Folder) -> dict[Hashable, str]:
    """Return a path for each shared file that the experiment's trials have."""
    return {
        file: f"{trial}/{beside}/{file}"
        for trial in experiment.names()
        for beside in experiment.child(trial).names()
        if beside.endswith(shared.FOLDER_SUFFIX)
        for file in shared.names_in(experiment.child(trial).child(beside))
    }


def _create(experiment: ExperimentDir, name: str, content: bytes) -> None:
    """Write a file of the bookkeeping, unless a worker has made its own since the plan."""
    folder = experiment.bookkeeping

    def write(guard: Fence) -> None:
        if folder.stat(name) is None:
            folder.commit([Put(name, content)], guard)

    experiment.transact(write)
    if folder.read(name) != content:
        raise MisuseError(
            f"{folder.label}/{name} was made by another process during the copy. Stop that "
            "process, or choose another target."
        )


def _changed(label: str) -> TrialBusyError:
    return TrialBusyError(f"{label} changed while it was being copied. Run the copy again.")
