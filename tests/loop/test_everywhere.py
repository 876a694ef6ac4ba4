"""The loop keeps its state wherever a run works, and beside the objects that real scripts have."""

import copy
import functools
import io
import os
import signal
import threading

import numpy as np
import optuna
import pytest
import torch
from torch import nn

import trialstore
from tests.helpers import processes
from tests.helpers.looping import (
    INF,
    EveryStep,
    X,
    Y,
    assert_pauses_change_nothing,
    build,
    by_hand,
    one_epoch,
    paused,
    plain,
    score,
)
from tests.helpers.training import experiment_at, seed
from trialstore import loop


def two_folds(trial, after_epoch=lambda fold, epoch: None):
    seed(0)
    scores = []
    for fold in range(2):
        model, optimizer = build(trial)
        best, stale = INF, 0
        for epoch in loop(range(6)):
            loss = one_epoch(model, optimizer)
            trial.report(loss, 6 * fold + epoch)
            stale += 1
            if loss < best:
                best, best_model, stale = loss, copy.deepcopy(model), 0
            after_epoch(fold, epoch)
            if stale == 2:
                break
        scores.append(score(best_model))
    return sum(scores)


def assert_plain_results(experiment):
    complete = [trial for trial in experiment.trials() if trial.status == "complete"]
    expected = [two_folds(optuna.trial.FixedTrial(trial.params)) for trial in complete]
    assert [trial.value for trial in complete] == expected != []


@pytest.mark.parametrize("scheduler", [trialstore.ASHA(), trialstore.FreezeThaw(), EveryStep()])
def test_under_a_scheduler_and_with_background_saves(tmp_path, scheduler):
    experiment = experiment_at(tmp_path, background=True)
    trialstore.optimize(two_folds, experiment, n_trials=6, scheduler=scheduler, progress=False)
    assert_plain_results(experiment)


def test_in_every_kind_of_store(store):
    experiment = store.experiment("t", "e")
    trialstore.optimize(two_folds, experiment, n_trials=1, scheduler=EveryStep(), progress=False)
    assert_plain_results(experiment)


def test_on_worker_processes(tmp_path):
    experiment = experiment_at(tmp_path)
    options = {"n_trials": 2, "n_jobs": 2, "scheduler": EveryStep(), "progress": False}
    trialstore.optimize(two_folds, experiment, **options)
    assert_plain_results(experiment)


def _search_until_killed(root, at):
    def die(*where):
        if where == at:
            os.kill(os.getpid(), signal.SIGKILL)

    objective = functools.partial(two_folds, after_epoch=die)
    trialstore.optimize(objective, experiment_at(root), n_trials=1, progress=False)


def test_after_kill_9_in_each_fold(tmp_path):
    for at in (0, 2), (1, 0), (1, 2):
        assert processes.call(_search_until_killed, tmp_path, at) == -signal.SIGKILL
    assert processes.call(_search_until_killed, tmp_path, None) == 0
    assert_plain_results(experiment_at(tmp_path))


def test_the_code_between_loops_sees_the_step_and_the_value_that_it_saw():
    trial = trialstore.Store.in_memory().experiment("t", "e").trial(0)
    while trial.status != "complete":
        with trial.run() as run:
            seen = []
            for fold in range(3):
                for step in run.steps(2):
                    run.report(10 * fold + step)
                    run.pause()
                seen.append((run.step, run.value))
    assert seen == [(2, 2), (4, 12), (6, 22)]


def test_only_the_last_loop_goes_on_in_a_fork_or_a_finished_trial():
    def train(pause, limit):
        ran = []
        for phase in "ab":
            for step in loop(range(9)):
                ran.append(f"{phase}{step}")
                if step >= limit:
                    break
        return ran

    trial = trialstore.Store.in_memory().experiment("t", "e", keep_last=9).trial(0)
    by_hand(functools.partial(train, limit=0), trial=trial)
    for each in trial.fork("at the end"), trial.fork("between", step=1), trial:
        assert by_hand(functools.partial(train, limit=1), trial=each) == ["a0", "b0", "b1"]


def test_a_fork_takes_what_training_changed_and_keeps_the_rest():
    def train(pause, weight, steps):
        config, best = {"weight": weight, "updates": 0}, INF
        for step in loop(range(steps)):
            config["updates"] += 1
            best = min(best, abs(step - 1) + config["weight"])
        return config, best

    trial = trialstore.Store.in_memory().experiment("t", "e").trial(0)
    by_hand(functools.partial(train, weight=0.5, steps=2), trial=trial)
    fork = by_hand(functools.partial(train, weight=2.0, steps=3), trial=trial.fork(1))
    assert fork == ({"weight": 2.0, "updates": 3}, 0.5)


def test_an_objects_own_attributes_are_kept_though_the_object_is_shared(tmp_path):
    class Objective:
        def __init__(self):
            self.stale, self.calls = 0, 0

        def __call__(self, trial):
            self.calls += 1
            self.model, self.optimizer = build(trial)
            self.best, self.stale = INF, 0
            for epoch in loop(range(6)):
                trial.report(loss := one_epoch(self.model, self.optimizer), epoch)
                self.stale += 1
                if loss < self.best:
                    self.best, self.stale, self.best_epoch = loss, 0, epoch
            return self.best + self.stale + self.best_epoch

    objective = Objective()
    assert paused(objective, tmp_path, (0.05, 0.3)) == plain(Objective(), (0.05, 0.3))
    assert objective.calls == 12


def test_a_checkpoint_has_a_module_under_each_variables_name_and_no_spent_gradient():
    def train(pause):
        model, optimizer = build(optuna.trial.FixedTrial({"lr": 0.1}))
        teacher = nn.Linear(6, 1)
        for _ in loop(range(2)):
            one_epoch(model, optimizer)
            teacher(X).sum().backward()
            best_model = copy.deepcopy(model)
        return best_model

    trial = trialstore.Store.in_memory().experiment("t", "e").trial(0)
    best_model = by_hand(train, trial=trial)
    state = trial.load()
    assert sorted(state) == ["best_model", "model", "optimizer", "trialstore"]
    assert "gradients" not in state["trialstore"]["variables"]
    for name in "model", "best_model":
        other, _ = build(optuna.trial.FixedTrial({"lr": 0.1}))
        trial.checkpoints()[-1].restore(**{name: other})
        assert score(other) == score(best_model)


TOP_LEVEL = """
entries.append(None)
with trial.run() as run:
    total, history = 0, []

    def note():
        history.append(total)

    for step in trialstore.loop(range(3)):
        total += step + 1
        if step == 0:
            first = total
        note()
        shared.append(step)
        run.pause()
    result = total
"""


@pytest.mark.parametrize("is_script", [False, True])
def test_at_the_top_level_of_a_script_or_a_cell(is_script):
    trial = trialstore.Store.in_memory().experiment("t", "e").trial(0)
    given = {"trial": trial, "trialstore": trialstore, "entries": [], "shared": []}
    given["__file__"] = "script.py" if is_script else None
    while trial.status != "complete":
        exec(compile(TOP_LEVEL, "script.py", "exec"), namespace := dict(given))
    assert (namespace["result"], namespace["history"]) == (6, [1, 3, 6])
    assert (len(given["entries"]), given["shared"]) == (3, [0, 1, 2])
    assert namespace.get("first") == (None if is_script else 1)  # a later cell may read it


def test_trackers_and_progress_bars_go_on_working(tmp_path, monkeypatch):
    import mlflow
    import rich.console
    import rich.progress
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter
    from tqdm import tqdm

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    uri = (tmp_path / "mlruns").as_uri()
    first = mlflow.MlflowClient(uri)
    run_id = first.create_run(first.create_experiment("loop")).info.run_id

    class Meter:
        def __init__(self):
            self.lock, self.log, self.best = threading.Lock(), io.StringIO(), INF

    def train(pause):
        client, meter = mlflow.MlflowClient(uri), Meter()
        console = rich.console.Console(file=io.StringIO())
        with SummaryWriter(tmp_path / "board") as writer, tqdm(file=io.StringIO()) as bar:
            for step in rich.progress.track(loop(range(3)), console=console):
                pause()
                meter.best = min(meter.best, step)
                print(step, file=meter.log)
                writer.add_scalar("loss", step, step)
                client.log_metric(run_id, "loss", step, step=step)
                bar.update()
        return meter.best

    assert by_hand(train) == 0
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("loss")
    assert sorted(event.step for event in events) == [0, 1, 2]
    assert [each.step for each in first.get_metric_history(run_id, "loss")] == [0, 1, 2]


def test_a_tokenizer_and_a_hugging_face_data_set():
    import datasets
    import tokenizers
    import transformers

    def train(pause):
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="?")
        rows = datasets.Dataset.from_dict({"text": ["a b", "b", "a a b"] * 4})
        loader = torch.utils.data.DataLoader(rows.train_test_split(0.5, seed=0)["train"], 3, True)
        sums = []
        for _ in loop(range(3)):
            pause()
            for batch in loader:
                tokens = tokenizer(batch["text"], padding=True, return_tensors="pt")
                sums.append(tokens["input_ids"].sum().item())
        return sums, tokens["input_ids"]

    assert_pauses_change_nothing(train)


def test_stable_baselines():
    import stable_baselines3

    def train(pause):
        sizes = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
        agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0, **sizes)
        for _ in loop(range(4)):
            pause()
            agent.learn(32, reset_num_timesteps=False)
        return agent.num_timesteps, agent.policy.state_dict()

    assert_pauses_change_nothing(train)


def test_skorch():
    import skorch

    def train(pause):
        module = nn.Sequential(nn.Linear(6, 4), nn.Dropout(), nn.Linear(4, 1))
        net = skorch.NeuralNetRegressor(module, max_epochs=1, train_split=None, verbose=0)
        net.initialize()
        for _ in loop(range(3)):
            pause()
            net.partial_fit(X.numpy(), Y.numpy())
        return net.predict(X.numpy()), np.array(net.history[:, "train_loss"])

    assert_pauses_change_nothing(train)
