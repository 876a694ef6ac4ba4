"""Transformers under trialstore: searches, signals, files, the result, and mistakes."""

import signal
import weakref
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers

import trialstore
from tests.helpers import hugging
from tests.helpers.resuming import new_trials
from tests.helpers.sameness import exactly
from tests.helpers.searching import experiment_at, search
from tests.helpers.stocked import cli
from trialstore import MisuseError, TrialStoreWarning


def objective(folder, trial, run):
    lr = trial.suggest_float("lr", 1e-3, 1e-1, log=True)
    trainer = hugging.build(folder, learning_rate=lr, eval_steps=4)
    rates = trainer.get_learning_rates
    trainer.add_callback(hugging.hook(on_evaluate=lambda: run.report(lr=rates()[0])))
    trialstore.transformers.train(run, trainer, monitor="loss")
    return run.value


def test_pbts_new_rate_holds(tmp_path):
    scheduler, experiment = trialstore.PBT(2, ["lr"]), experiment_at(tmp_path)
    search(partial(objective, tmp_path), experiment, n_trials=4, scheduler=scheduler, seed=0)
    [fork] = [trial for trial in experiment.trials() if trial.ancestry]
    assert fork.metrics[3]["lr"] == pytest.approx(fork.params["lr"] * 2 / 14)
    assert fork.metrics[2]["lr"] != pytest.approx(fork.params["lr"] * 6 / 14)


def test_a_fork_with_another_batch_size_goes_on_from_the_same_epoch(tmp_path):
    options = {"eval_strategy": "epoch", "num_train_epochs": 4}
    hugging.enter(trial := new_trials()("a"), tmp_path, **options)
    fork = trial.fork("b")
    trainer = hugging.enter(fork, tmp_path, False, per_device_train_batch_size=13, **options)
    assert (fork.status, fork.step, trainer.state.global_step) == ("complete", 4, 8)
    assert trainer.lr_scheduler.last_epoch == 8


def test_sigterm_finishes_the_step_and_saves(tmp_path):
    stop = hugging.hook(on_step_begin=lambda: signal.raise_signal(signal.SIGTERM))
    received, trial = [], new_trials()("a")
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(trial.status))
    try:
        with pytest.raises(trialstore.Interrupted):
            hugging.enter(trial, tmp_path, False, parts=lambda: {"callbacks": [stop]})
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (received, trial.step) == (["interrupted"], 1)
    (plain := hugging.build(tmp_path)).train()
    trainer = hugging.enter(trial, tmp_path, False)
    assert exactly(hugging.outcome(trainer)) == exactly(hugging.outcome(plain))


def test_a_pause_ends_cleanly_and_each_epochs_hooks_run_once(tmp_path):
    events, names = [], ("epoch_begin", "epoch_end", "train_end", "save")
    note = hugging.hook(**{f"on_{name}": partial(events.append, name) for name in names})
    hugging.finish(new_trials()("a"), tmp_path, parts=lambda: {"callbacks": [note]})
    begin, end, over, _ = names
    assert events == [begin, over, end, begin, over, end, over]


@pytest.mark.parametrize(
    ("options", "saved"),
    [({}, []), ({"save_strategy": "epoch"}, ["checkpoint-14", "checkpoint-7"])],
)
def test_the_trainer_saves_only_when_asked(options, saved, tmp_path):
    hugging.finish(new_trials()("a"), tmp_path, **options)
    assert sorted(path.name for path in tmp_path.glob("*/*")) == saved


def test_a_checkpoint_restores_and_exports(tmp_path):
    trainer = hugging.enter((experiment := experiment_at(tmp_path)).trial("a"), tmp_path)
    experiment.best().restore(model=(bare := hugging.bert()))
    cli("export", experiment.path, f"{tmp_path}/best/")
    for model in bare, transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "best"):
        assert exactly(dict(model.state_dict())) == exactly(hugging.outcome(trainer)[1])
    assert "lightning.fit" in cli("export", experiment.path, tmp_path / "a.ckpt", code=2).err
    assert (
        "can hold only the model"
        in cli("export", experiment.path, tmp_path, "--key", "x", code=2).err
    )


def test_the_tokenizer_is_stored_once_and_exports(tmp_path):
    experiment = experiment_at(tmp_path / "store")
    parts = {"processing_class": hugging.TOKENIZER}
    for name in "aab":
        hugging.enter(experiment.trial(name), tmp_path, parts=parts.copy)
    files = [path for path in experiment.path.rglob("*") if path.is_file()]
    assert len({path.stat().st_ino for path in files if b'"WordLevel"' in path.read_bytes()}) == 1
    cli("export", experiment.path, tmp_path / "best")
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "best")
    assert loaded.get_vocab() == hugging.WORDS


def test_an_export_writes_nothing_outside_its_folder(tmp_path):
    trial = experiment_at(tmp_path / "store").trial("a")
    with trial.run() as run:
        run.track(model=hugging.bert())
        folder = {"files": {"../outside.json": "{}"}, "weights": {}}
        run.state["transformers"] = {"pretrained": folder}
        for _ in run.steps(1):
            run.report(1)
    assert "lie outside" in cli("export", trial.path, tmp_path / "best", code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_model_whose_folder_is_unknown_trains_and_says_so_at_the_export(tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = hugging.bert()
            self.config = self.inner.config

        def forward(self, input_ids, labels, **others):
            return self.inner(input_ids, labels=labels)

        def save_pretrained(self, folder):
            torch.save(self.state_dict(), f"{folder}/weights.pt")

    plain = hugging.build(tmp_path, model=Wrapper, save_strategy="no")
    plain.train()
    trial = experiment_at(tmp_path / "store").trial("a")
    trainer = hugging.finish(trial, tmp_path, model=Wrapper)
    assert exactly(hugging.outcome(trainer)) == exactly(hugging.outcome(plain))
    assert "from its weights alone" in cli("export", trial.path, tmp_path / "best", code=2).err


def test_loras_base_is_stored_once_and_its_adapter_exports(tmp_path):
    experiment, words = experiment_at(tmp_path), 70_000
    best = {"load_best_model_at_end": True, "max_steps": 2, "eval_steps": 1}
    options = {"model": partial(hugging.lora, words), "parts": lambda: {"eval_dataset": rows}}
    rows = hugging.rows(1)
    for name in "aab":
        trainer = hugging.enter(experiment.trial(name), tmp_path, **options, **best)
    size, usage = words * 9 * 4, experiment.usage()
    assert usage.checkpoints >= 2 and size < usage.disk_bytes < 1.3 * size
    cli("export", experiment.trial("b").path, tmp_path / "adapter")
    hugging.seed(0)
    loaded = peft.PeftModel.from_pretrained(hugging.bert(words), tmp_path / "adapter")
    assert exactly(dict(loaded.state_dict())) == exactly(hugging.outcome(trainer)[1])


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"monitor": "accuracy"}, "'accuracy' is not logged.*'eval_loss'"),
        ({"eval_strategy": "no"}, {}, "no evaluation"),
        ({"eval_delay": 99}, {}, "ended before any evaluation"),
        ({}, {"resume_from_checkpoint": True}, "Leave out resume_from_checkpoint"),
        ({}, {"trial": object()}, "Optuna's own pruning"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
    ],
)
def test_a_mistake_is_named(options, arguments, message, tmp_path):
    trainer = hugging.build(tmp_path, **options)
    with pytest.raises(MisuseError, match=message), new_trials()("a").run() as run:
        trialstore.transformers.train(run, trainer, **{"monitor": "loss", **arguments})
    assert "get_batch_samples" not in vars(trainer)


def test_persistent_workers_warn(tmp_path):
    options = {"dataloader_persistent_workers": True, "dataloader_num_workers": 1}
    with pytest.warns(TrialStoreWarning, match="persistent_workers"):
        hugging.enter(new_trials()("a"), tmp_path, max_steps=1, eval_steps=1, **options)


def test_a_new_release_raises_no_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers, "__version__", "60.0.0")
    trial = new_trials()("a")
    hugging.finish(trial, tmp_path, max_steps=10)
    assert trial.step == 2


def test_a_release_without_a_needed_name_is_refused_and_fails_no_trial(tmp_path, monkeypatch):
    trial = new_trials()("a")
    hugging.enter(trial, tmp_path)
    with monkeypatch.context() as release:
        release.delattr(transformers.Trainer, "_load_from_checkpoint")
        with pytest.raises(MisuseError, match="has no _load_from_checkpoint"):
            hugging.enter(trial, tmp_path)
    assert (trial.status, trial.step) == ("paused", 1)


def test_tensorboard_goes_on_in_one_folder(tmp_path):
    hugging.finish(new_trials()("a"), tmp_path, report_to=["tensorboard"])
    files = list(tmp_path.rglob("events.*"))
    assert len(files) == 3
    assert len({file.parent for file in files}) == 1


def test_an_evaluations_numbers_are_the_steps_metrics(tmp_path):
    trial = new_trials()("a")
    parts = {"compute_metrics": lambda prediction: {"f1": np.float32(0.5), "label": "text"}}
    hugging.enter(trial, tmp_path, monitor="f1", parts=parts.copy)
    assert trial.history == {1: 0.5}
    assert trial.metrics[1].keys() == {"eval_loss", "eval_f1", "epoch"}


@pytest.mark.parametrize("scheduler", [None, trialstore.ASHA(1, 2)], ids=["finished", "paused"])
def test_a_trials_model_is_freed_before_the_next_is_built(scheduler, tmp_path):
    models = []
    alive = []

    def objective(trial, run):
        alive.append(sum(model() is not None for model in models))
        trainer = hugging.build(tmp_path, max_steps=2, eval_steps=1)
        models.append(weakref.ref(trainer.model))
        trialstore.transformers.train(run, trainer, monitor="loss")
        return run.value

    search(objective, experiment_at(tmp_path), n_trials=3, scheduler=scheduler)
    assert len(alive) >= 3
    assert not any(alive)


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({}, 3),
        ({"eval_delay": 6}, 2),
        (
            {
                "eval_strategy": "epoch",
                "parts": {"callbacks": [hugging.hook(on_epoch_end=lambda: None)]}.copy,
            },
            2,
        ),
    ],
)
def test_the_run_is_told_its_last_step(options, last, tmp_path, monkeypatch):
    told, start = [], trialstore.Run.start
    monkeypatch.setattr(
        trialstore.Run, "start", lambda run, n, **more: told.append(n) or start(run, n, **more)
    )
    hugging.finish(new_trials()("a"), tmp_path, **options)
    assert told == [last] * last
