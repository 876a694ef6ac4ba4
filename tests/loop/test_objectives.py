"""Loops of the shapes found in public Optuna scripts. Only the line with `trialstore.loop` is new.

Each must give plain Optuna's result when it is paused after every step, with no warning.
"""

import copy
import importlib.util
import itertools
import random
import sys

import numpy as np
import optuna
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import trialstore
from tests.helpers.looping import EPOCHS, INF, X, Y, build, one_epoch, paused, plain, score

SHAPES = []


def shape(objective):
    SHAPES.append(objective)
    return objective


@shape
def last_value(trial):
    model, optimizer = build(trial)
    for epoch in trialstore.loop(range(EPOCHS)):
        loss = one_epoch(model, optimizer)
        trial.report(loss, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


@shape
def warm_up_then_cosine(trial):
    model, optimizer = build(trial)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS - 3)
    ramp = lr_scheduler.LambdaLR(optimizer, lambda k: (k + 1) / 4)
    for epoch in trialstore.loop(range(EPOCHS)):
        trial.report(loss := one_epoch(model, optimizer), epoch)
        (ramp if epoch < 3 else cosine).step()
    return loss


@shape
def best_and_patience_in_a_helper(trial):
    def fit(model, optimizer, plateau):
        best, stale = INF, 0
        for epoch in trialstore.loop(tqdm(range(1, EPOCHS + 1), disable=True)):
            trial.report(loss := one_epoch(model, optimizer), epoch)
            plateau.step(loss)
            best, stale = (loss, 0) if loss < best else (best, stale + 1)
            if stale >= 5:
                break
        return best + epoch

    model, optimizer = build(trial)
    return fit(model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, patience=1))


@shape
def best_weights_loaded_again(trial):
    model, optimizer = build(trial)
    best = INF
    for epoch in trialstore.loop(range(EPOCHS)):
        trial.report(loss := one_epoch(model, optimizer), epoch)
        if loss < best:
            best, weights = loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return score(model)


@shape
def best_model_copied(trial):
    model, optimizer = build(trial)
    best, best_model = INF, None
    for epoch in trialstore.loop(range(EPOCHS)):
        trial.report(loss := one_epoch(model, optimizer), epoch)
        if loss < best:
            best, best_model = loss, copy.deepcopy(model)
    return score(best_model)


class EarlyStopping:
    def __init__(self):
        self.best, self.stale = INF, 0

    def __call__(self, loss):
        self.best, self.stale = min(loss, self.best), 0 if loss < self.best else self.stale + 1
        return self.stale >= 5


@shape
def early_stopping_object(trial):
    model, optimizer = build(trial)
    stop = EarlyStopping()
    for epoch in trialstore.loop(itertools.count()):
        trial.report(loss := one_epoch(model, optimizer), epoch)
        if stop(loss) or epoch > 30:
            break
    return stop.best + epoch


@shape
def sums_and_lists(trial):
    model, optimizer = build(trial)
    total, history = 0, {"loss": []}
    losses = history["loss"]
    for epoch in trialstore.loop(range(EPOCHS)):
        losses.append(one_epoch(model, optimizer))
        total += losses[-1]
        trial.report(losses[-1], epoch)
    return total + np.mean(history["loss"])


class Agent:
    def __init__(self, trial):
        self.model, self.optimizer = build(trial)
        self.memory, self.epsilon = [], 1.0

    def train(self, trial):
        for episode in trialstore.loop(range(EPOCHS)):
            reach = 48 if random.random() < self.epsilon else 8
            self.memory += [random.randrange(reach) for _ in range(8)]
            self.epsilon *= 0.9
            rows = torch.tensor(self.memory[-32:])
            trial.report(one_epoch(self.model, self.optimizer, rows), episode)
        return score(self.model)


@shape
def loop_in_a_method(trial):
    return Agent(trial).train(trial)


@shape
def folds_around_the_loop(trial):
    scores, parts = [], torch.randperm(96).chunk(3)
    for fold, valid in enumerate(parts):
        train = torch.cat([part for part in parts if part is not valid])
        model, optimizer = build(trial)
        for epoch in trialstore.loop(range(4)):
            trial.report(one_epoch(model, optimizer, train, valid), 4 * fold + epoch)
        scores.append(score(model, valid))
    return np.mean(scores)


@shape
def a_fold_is_a_step(trial):
    scores = []
    for fold, valid in trialstore.loop(enumerate(torch.randperm(96).chunk(4))):
        model, optimizer = build(trial)
        for _ in trialstore.loop(range(2)):  # inside a step, it is an ordinary loop
            loss = one_epoch(model, optimizer, valid=valid)
        scores.append(loss)
        trial.report(np.mean(scores), fold)
    return np.mean(scores)


@shape
def the_head_first_and_then_all(trial):
    model, whole = build(trial)
    head = torch.optim.SGD(model[2].parameters(), 0.01, momentum=0.9)
    for epoch in trialstore.loop(range(3)):
        trial.report(one_epoch(model, head), epoch)
    after_the_head = score(model)
    for epoch in trialstore.loop(range(3, 8)):
        trial.report(one_epoch(model, whole), epoch)
    return after_the_head + score(model)


@shape
def a_librarys_objects(trial):
    from sklearn.preprocessing import StandardScaler

    model, optimizer = build(trial)
    scaler = StandardScaler()
    for epoch in trialstore.loop(range(6)):
        scaler.partial_fit(np.array([[loss := one_epoch(model, optimizer)]]))
        trial.report(loss, epoch)
    return scaler.mean_[0]


@pytest.mark.parametrize("objective", SHAPES, ids=lambda objective: objective.__name__)
def test_a_pause_changes_nothing(objective, tmp_path):
    assert paused(objective, tmp_path) == plain(objective)


def test_the_model_is_in_the_checkpoint_under_its_variables_name(tmp_path):
    (value,) = paused(last_value, tmp_path).values()
    (trial,) = trialstore.Store(tmp_path / "runs").experiment("task", "paused").trials()
    model, _ = build(optuna.trial.FixedTrial(trial.params))
    model.load_state_dict(trial.load()["model"])
    assert score(model) == value


def test_a_model_that_each_step_builds_anew_is_saved_for_export(tmp_path):
    def objective(trial):
        losses = []
        for fold in trialstore.loop(range(3)):
            model, optimizer = build(trial)
            losses.append(one_epoch(model, optimizer))
            trial.report(losses[-1], fold)
        return losses[-1]

    results = paused(objective, tmp_path)
    assert results == plain(objective)
    model, _ = build(optuna.trial.FixedTrial({"lr": 0.05}))
    trial = trialstore.Store(tmp_path / "runs").experiment("task", "paused").trial(0)
    trial.checkpoints()[-1].restore(model=model)
    assert score(model) == results[0.05]


def test_outside_a_run_it_is_an_ordinary_loop():
    assert list(trialstore.loop("abc")) == ["a", "b", "c"]


def test_what_trials_share_is_never_rolled_back(tmp_path):
    class Objective:
        def __init__(self):
            self.epochs = 0

        def __call__(self, trial):
            return self.train(trial, log)

        def train(self, trial, lines):
            model, optimizer = build(trial)
            for epoch in trialstore.loop(range(4)):
                trial.report(loss := one_epoch(model, optimizer), epoch)
                lines.append(epoch)
                self.epochs += 1
                if epoch == 1:
                    taken.append(None)
            return loss

    log, taken, objective = [], [], Objective()

    def with_other_work_between(trial):
        log.append("other")
        objective.epochs += 100
        return objective(trial)

    paused(with_other_work_between, tmp_path, rates=(0.05, 0.01))
    calls = log.count("other")
    assert calls >= 8 and (len(log), objective.epochs) == (calls + 8, 100 * calls + 8)
    assert len(taken) == 2


def test_files_and_progress_bars_are_left_alone(tmp_path):
    def objective(trial):
        model, optimizer = build(trial)
        with open(tmp_path / "log.txt", "a") as log, tqdm(total=4, file=sys.stdout) as bar:
            for epoch in trialstore.loop(range(4)):
                trial.report(loss := one_epoch(model, optimizer), epoch)
                print(epoch, file=log)
                bar.update()
        return loss

    paused(objective, tmp_path)
    assert (tmp_path / "log.txt").read_text().split() == ["0", "1", "2", "3"]


def test_state_that_cannot_be_kept_is_refused_by_name_in_the_first_step(tmp_path):
    begun = []

    def objective(trial):
        model, optimizer = build(trial)
        batches = (batch for _ in itertools.count() for batch in DataLoader(TensorDataset(X, Y), 8))
        for step in trialstore.loop(range(6)):
            begun.append(step)
            x, y = next(batches)
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
            trial.report(score(model), step)
        return score(model)

    with pytest.raises(trialstore.LostStateError, match=r"batches is a generator.*ignore="):
        paused(objective, tmp_path)
    assert begun == [0]


def test_a_split_that_differs_at_the_resume_is_refused_by_name(tmp_path):
    """Going on would train on what was validation data. The trial stays as it was."""

    def objective(trial):
        model, optimizer = build(trial)
        train, valid = torch.from_numpy(np.random.default_rng().permutation(96)).chunk(2)
        for epoch in trialstore.loop(range(4)):
            trial.report(loss := one_epoch(model, optimizer, train, valid), epoch)
        return loss

    with pytest.raises(trialstore.TrialStoreError, match=r"train|valid"):
        paused(objective, tmp_path)
    (trial,) = trialstore.Store(tmp_path / "runs").experiment("task", "paused").trials()
    assert (trial.status, trial.step) == ("paused", 1)


def test_another_trials_best_weights_are_never_loaded_in_silence(tmp_path):
    def objective(trial):
        model, optimizer = build(trial)
        for epoch in trialstore.loop(range(4)):
            trial.report(one_epoch(model, optimizer), epoch)
            if epoch == 0:
                torch.save(model.state_dict(), tmp_path / "best.pt")
        model.load_state_dict(torch.load(tmp_path / "best.pt"))
        return score(model)

    def with_another_trial_between(trial):
        if (tmp_path / "best.pt").exists():
            (tmp_path / "best.pt").write_bytes(other)
        return objective(trial)

    assert paused(objective, tmp_path / "alone") == plain(objective)
    torch.save(build(optuna.trial.FixedTrial({"lr": 0.1}))[0].state_dict(), tmp_path / "other.pt")
    other = (tmp_path / "other.pt").read_bytes()
    with pytest.raises(trialstore.LostStateError, match=r"best\.pt .*trial\.number"):
        paused(with_another_trial_between, tmp_path)


def test_a_key_beside_a_counter_and_an_ignored_cache_stay_off_the_disk(tmp_path):
    def objective(trial):
        trial.suggest_float("lr", 1e-3, 0.1)
        config, cache = {"key": "made-up-secret", "updates": 0}, {}
        for step in trialstore.loop(range(4), ignore=["cache"]):
            config["updates"] += 1
            cache[step] = "cached-text"
            trial.report(0.0, step)
        return config["updates"] + len(config["key"])

    assert paused(objective, tmp_path) == {0.05: 18}
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"made-up-secret" not in stored and b"cached-text" not in stored


# The same holds for programs that are written with `run`.


def in_two_runs(tmp_path, script):
    trial = trialstore.Store(tmp_path).experiment("task", "by hand").trial("a")
    for status in "paused", "complete":
        with trial.run() as run:
            result = script(run)
        assert trial.status == status
    return result


def test_run_state_may_be_reached_through_variables(tmp_path):
    def script(run):
        best = run.state.get("best", INF)
        seen = run.state["seen"] = []
        for step in run.steps(4):
            run.state["best"] = best = min(best, step)
            seen.append(step)
            if step == 2:
                run.pause()
        return best, seen, run.state["seen"]

    assert in_two_runs(tmp_path, script) == (1, [1, 2, 3, 4], [1, 2, 3, 4])


def test_track_takes_an_object_without_a_state_dict(tmp_path):
    def script(run):
        run.track(stop=(stop := EarlyStopping()))
        for step in run.steps(4):
            stop(step)
            if step == 2:
                run.pause()
        return stop.best, stop.stale

    assert in_two_runs(tmp_path, script) == (1, 3)


def test_a_retry_after_the_loop_returns_the_same_value(tmp_path):
    failures = [ConnectionError("the upload failed")]

    def objective(trial, run):
        best = INF
        for step in run.steps(3):
            run.report(last := abs(step - 2) + 1)
            best = min(best, last)
        if failures:
            raise failures.pop()
        return 10 * best + last

    experiment = trialstore.Store(tmp_path).experiment("task", "retry")
    for _ in range(2):
        options = {"catch": ConnectionError, "retry_failed": True, "progress": False}
        trialstore.optimize(objective, experiment, n_trials=1, **options)
    assert experiment.trial(0).value == 12


MODELS = """
import torch

class Annealer:
    temperature = 1.0

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.annealer, self.device_phase = Annealer(), "warm-up"
"""


@pytest.mark.parametrize("folder", ["checkout", "site-packages"])
def test_neither_a_files_place_nor_an_attributes_name_matters(tmp_path, monkeypatch, folder):
    (file := tmp_path / folder / "own_models.py").parent.mkdir()
    file.write_text(MODELS)
    spec = importlib.util.spec_from_file_location("own_models", file)
    monkeypatch.setitem(sys.modules, "own_models", models := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(models)

    def script(run):
        run.track(model=(net := models.Net()))
        for step in run.steps(4):
            net.annealer.temperature /= 2
            if step == 2:
                net.device_phase = "main"
                run.pause()
        return net.annealer.temperature, net.device_phase

    assert in_two_runs(tmp_path / "runs", script) == (1 / 16, "main")
