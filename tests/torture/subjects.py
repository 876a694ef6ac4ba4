"""The writers that are killed and cut off.

``work(folder, acked)`` goes on from what the folder holds, and notes in the shared array `acked`
each version whose save was acknowledged. ``check(folder, acked)`` raises if one is lost.
"""

import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass

import optuna
import safetensors.torch
import torch
from optuna.trial import TrialState

import trialstore
from tests.torture.harness import context, require

SIZE = 65_536  # floats: just enough for a tensor to be shared


def new_acks():
    return context.RawArray("q", 64)


def state_of(version):
    return {
        "version": torch.tensor([version]),
        "weights": torch.arange(SIZE, dtype=torch.float32) + version,
        "frozen": torch.arange(SIZE, dtype=torch.int32),
    }


def version_of(state):
    """Raises unless `state` is one version, whole."""
    require(state.keys() == state_of(0).keys(), "wrong values", list(state))
    version = int(state["version"])
    for name, tensor in state_of(version).items():
        same = state[name].dtype == tensor.dtype and torch.equal(state[name], tensor)
        require(same, "wrong values", name)
    return version


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, tensor in state_of(0).items():
            self.register_buffer(name, tensor)

    def train_a_step(self):
        self.version += 1
        self.weights += 1


def check_checkpoints(trial):
    """Raises unless each holds its step's state. Returns the last step."""
    for checkpoint in trial.checkpoints():
        version = version_of(checkpoint.load()["model"])
        require(version == checkpoint.step, "wrong values", checkpoint)
    return max((checkpoint.step for checkpoint in trial.checkpoints()), default=0)


class Writer:
    role = "ours"

    def work(self, folder, acked, last=None):
        first = self.read(folder) + 1
        for version in itertools.count(first) if last is None else range(first, last + 1):
            self.write(folder, version)
            acked[0] = version

    def warm_up(self, folder):
        self.work(folder, new_acks(), last=1)

    def check(self, folder, acked):
        found = self.read(folder)
        require(found >= acked[0], "acknowledged and lost", f"{found} < {acked[0]}")


class Saves(Writer):
    name = "save"

    def write(self, folder, version):
        trialstore.FileStateStorage(folder).save("state", state_of(version))

    def read(self, folder):
        state = trialstore.FileStateStorage(folder).safe_load("state")
        return 0 if state is None else version_of(state)


class BackgroundSaves(Saves):
    name = "save_async"

    def work(self, folder, acked, last=None):
        storage, model = trialstore.FileStateStorage(folder), Model()
        model.load_state_dict(state_of(self.read(folder)))
        while (version := int(model.version) + 1) <= (last or version):
            model.train_a_step()
            saving = storage.save_async(
                "state", model.state_dict(), lambda _, v=version: acked.__setitem__(0, v)
            )
        saving.result()


class MetaEdits(Writer):
    name = "meta.edit"

    def write(self, folder, version):
        with trialstore.FileMetaStorage(folder).edit() as data:
            data.update(version=version, copies=[version] * 500)

    def read(self, folder):
        data = trialstore.FileMetaStorage(folder).load()
        require(not data or data["copies"] == [data["version"]] * 500, "wrong values")
        return data.get("version", 0)


@dataclass
class Checkpoints(Writer):
    background: bool = False
    locks: str = "native"

    @property
    def name(self):
        return f"run, shared tensors{', background' * self.background}, {self.locks} locks"

    def trial(self, folder):
        store = trialstore.Store(folder, locks=self.locks)
        return store.experiment("task", "run", background=self.background).trial(0)

    def work(self, folder, acked, last=None):
        trial = self.trial(folder)
        while trial.status != "complete" or last is None:
            with trial.run() as run:
                run.track(model=(model := Model()))
                for step in run.steps(last or 10**9):
                    if not self.background:
                        acked[0] = step - 1
                    model.train_a_step()
                    run.report(step * 7 % 11)
                    if step % 4 == 0:
                        run.pause()
            acked[0] = run.step

    def read(self, folder):
        trial = self.trial(folder)
        step = check_checkpoints(trial)
        require(trial.history == {s: s * 7 % 11 for s in range(1, step + 1)}, "wrong values")
        return step


class TorchSave(Writer):
    name, role = "torch.save", "peer"
    save = staticmethod(torch.save)
    load = staticmethod(lambda path: torch.load(path, weights_only=True))

    def write(self, folder, version):
        self.save(state_of(version), folder / "state")

    def read(self, folder):
        return version_of(self.load(folder / "state")) if (folder / "state").exists() else 0


class TorchSaveAndRename(TorchSave):
    name = "torch.save, then rename"

    def write(self, folder, version):
        self.save(state_of(version), folder / "draft")
        os.replace(folder / "draft", folder / "state")


class Safetensors(TorchSave):
    name = "safetensors"
    save = staticmethod(safetensors.torch.save_file)
    load = staticmethod(lambda path: safetensors.torch.load(path.read_bytes()))


PEERS = [TorchSave(), TorchSaveAndRename(), Safetensors()]


@dataclass
class Search:
    background: bool = False
    locks: str | None = None
    scheduler: object = trialstore.ASHA(reduction_factor=2)
    n_trials: int = 6
    role = "ours"
    STEPS = 4

    @property
    def name(self):
        kind = type(self.scheduler).__name__
        return f"{kind} search{', background' * self.background}, {self.locks or 'native'} locks"

    def experiment(self, folder):
        store = trialstore.Store(folder, locks=self.locks)
        return store.experiment("task", "search", background=self.background)

    def work(self, folder, acked, on_step=None, **options):
        def objective(trial, run):
            x = trial.suggest_float("x", 0, 1)
            run.track(model=(model := Model()))
            for step in run.steps(self.STEPS):
                if not self.background:
                    acked[int(run.trial.id)] = step - 1
                if on_step is not None:
                    on_step(run.trial.id, step)
                model.train_a_step()
                run.report(x + 1 / int(model.version))
            return x + 1 / int(model.version)

        def acknowledge(study, link):
            acked[int(experiment.trial(link).id)] = max(link.intermediate_values, default=0)

        experiment = self.experiment(folder)
        trialstore.optimize(
            objective,
            experiment,
            n_trials=self.n_trials,
            study=trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler()),
            scheduler=self.scheduler,
            callbacks=[acknowledge],
            max_retries=10**6,
            progress=False,
            **options,
        )

    def warm_up(self, folder):
        self.work(folder, new_acks())

    def check(self, folder, acked):
        experiment = self.experiment(folder)
        for trial, step in enumerate(acked):
            found = check_checkpoints(experiment.trial(trial)) if step else 0
            require(found >= step, "acknowledged and lost", f"trial {trial}: {found} < {step}")
        # On a copy, so that the next kill still meets what this one left.
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            self.restart_and_check(copy, timeout=0)

    def restart_and_check(self, folder, **options):
        self.work(folder, new_acks(), **options)
        self.check_agreement(folder)

    def check_agreement(self, folder):
        def agree(condition, detail):
            require(condition, "store and study disagree", detail)

        experiment = self.experiment(folder)
        chains = {trial.id: [] for trial in experiment.trials()}
        for link in trialstore.open_study(experiment).trials:
            if link.state == TrialState.RUNNING:
                status = experiment.trial(link).status
                agree(status in ("new", "paused", "interrupted"), link)
                agree(link.user_attrs["trialstore_status"] == status, link)
            if link.params or link.state == TrialState.COMPLETE:
                agree(experiment.trial(link).id in chains, link)
                chains[experiment.trial(link).id].append(link)
        for trial in experiment.trials():
            step, chain = check_checkpoints(trial), chains[trial.id]
            agree(trial.status not in ("running", "failed") and trial.step == step, trial)
            agree(all(link.params == trial.params for link in chain), chain)
            told = [link.value for link in chain if link.state == TrialState.COMPLETE]
            agree(told == ([trial.value] if trial.status == "complete" else []), (trial, chain))
            if trial.status in ("paused", "pruned") and not trial.ancestry:
                state = TrialState.RUNNING if trial.status == "paused" else TrialState.PRUNED
                agree([link.state for link in chain] == [state], (trial, chain))
            if trial.status == "complete":
                require(trial.value == trial.params["x"] + 1 / self.STEPS, "wrong values", trial)

    def check_finished(self, folder):
        self.check_agreement(folder)
        trials = self.experiment(folder).trials()
        statuses = {trial.status for trial in trials}
        done = "complete" in statuses and statuses <= {"complete", "paused", "pruned"}
        count = sum(not trial.ancestry for trial in trials)
        require(done and count == self.n_trials, "wrong number of trials", (count, statuses))
