"""Lightning under trialstore: searches, signals, logs, the result, and mistakes."""

import csv
import signal
import weakref
from functools import partial

import fsspec
import lightning.pytorch as pl
import optuna
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import trialstore
from tests.helpers import lit
from tests.helpers.lit import Net
from tests.helpers.resuming import new_trials
from tests.helpers.sameness import exactly
from tests.helpers.searching import experiment_at, search
from tests.helpers.stocked import cli
from trialstore import MisuseError, TrialStoreWarning

pytestmark = pytest.mark.filterwarnings("ignore", "error::trialstore.TrialStoreWarning")


def objective(trial, run):
    lr = trial.suggest_float("lr", 1e-3, 1e-1, log=True)

    def note(trainer, module):
        run.report(lr=trainer.optimizers[0].param_groups[0]["lr"])

    trainer, module, data = lit.build(
        module=partial(Net, lr, None), callbacks=lambda: [lit.hook(on_validation_end=note)]
    )
    trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)
    return run.value


@pytest.mark.parametrize("scheduler", [trialstore.ASHA(), trialstore.FreezeThaw()], ids=repr)
def test_in_a_search_each_trial_has_a_plain_trainers_curve(scheduler, tmp_path):
    search(
        objective, experiment := experiment_at(tmp_path), n_trials=4, scheduler=scheduler, seed=0
    )
    assert "complete" in {trial.status for trial in experiment.trials()}
    for trial in experiment.trials():
        _, curve = lit.plain(module=partial(Net, trial.params["lr"], None), max_epochs=trial.step)
        assert trial.history == curve


def test_pbts_new_rate_holds(tmp_path):
    scheduler, experiment = trialstore.PBT(2, ["lr"]), experiment_at(tmp_path)
    search(objective, experiment, n_trials=4, scheduler=scheduler, seed=0)
    [fork] = [trial for trial in experiment.trials() if trial.ancestry]
    assert fork.metrics[4]["lr"] == fork.params["lr"] != fork.metrics[2]["lr"]


def test_a_studys_pruner_prunes(tmp_path):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0))
    study.optimize(trialstore.resumable(objective, experiment := experiment_at(tmp_path), study), 1)
    assert [(trial.status, trial.step) for trial in experiment.trials()] == [("pruned", 1)]


def test_sigterm_finishes_the_epoch_and_saves():
    def terminate(trainer, *_):
        if trainer.global_step == 7:
            signal.raise_signal(signal.SIGTERM)

    received, trial = [], new_trials()("a")
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(trial.status))
    try:
        with pytest.raises(trialstore.Interrupted):
            lit.enter(trial, False, callbacks=lambda: [lit.hook(on_train_batch_end=terminate)])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (received, trial.step) == (["interrupted"], 2)
    assert exactly(lit.outcome(lit.enter(trial, False))) == exactly(lit.outcome(lit.plain()[0]))


class Events(pl.Callback):
    def __init__(self, events):
        self.events = events

    def on_train_epoch_start(self, trainer, module):
        self.events.append(trainer.current_epoch)

    def on_train_end(self, trainer, module):
        self.events.append("end")

    def on_exception(self, trainer, module, error):
        self.events.append(error)


def test_a_pause_ends_cleanly_and_a_list_that_outlives_the_run_is_not_rolled_back():
    events = []

    class Logger(pl.loggers.logger.DummyLogger):
        def finalize(self, status):
            events.append(status)

    options = {"callbacks": lambda: [Events(events)], "logger": Logger(), "max_epochs": 3}
    lit.finish(new_trials()("a"), enable_progress_bar=True, **options)
    assert events == [0, "end", "success", 1, "end", "success", 2, "end", "success"]


@pytest.mark.parametrize("protocol", ["", "memory://"], ids=["a folder", "an fsspec address"])
def test_logs_continue_in_one_folder_and_no_checkpoint_is_copied(protocol, tmp_path):
    root = f"{protocol}{tmp_path}"

    def rows(name):
        with fsspec.open_files(f"{root}/{name}/*/*/metrics.csv", "r") as [file]:
            return list(csv.DictReader(file))

    options = {"log_every_n_steps": 2, "callbacks": lambda: [callbacks.LearningRateMonitor()]}
    lit.plain(logger=CSVLogger(f"{root}/plain"), **options)
    trial = new_trials()("a")
    for _ in range(4):
        lit.enter(trial, logger=CSVLogger(f"{root}/trial"), **options)
    assert rows("trial") == rows("plain") != []
    assert list(fsspec.open_files(f"{root}/**/*.ckpt")) == []


def test_tensorboard_goes_on_in_one_folder(tmp_path):
    trial = new_trials()("a")
    for _ in range(2):
        lit.enter(trial, logger=TensorBoardLogger(tmp_path))
    assert [path.parent.name for path in tmp_path.rglob("events.*")] == ["version_0"] * 2


def test_a_users_model_checkpoint_keeps_its_best_over_pauses(tmp_path):
    def options(name):
        best = partial(callbacks.ModelCheckpoint, tmp_path / name, monitor="val_loss", mode="max")
        return {"callbacks": lambda: [best(save_top_k=2)]}

    trainer, module, data = lit.build(**options("plain"))
    trainer.fit(module, **data)
    lit.finish(new_trials()("a"), **options("trial"))
    plain, own = ({f.name for f in (tmp_path / name).iterdir()} for name in ("plain", "trial"))
    assert own == plain and len(own) == 2


@pytest.mark.parametrize("averages", [False, pytest.param(True, marks=lit.needs_2_6)])
def test_a_checkpoint_restores_and_exports(averages, tmp_path):
    class Marked(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mark"] = self.global_step

        def on_load_checkpoint(self, checkpoint):
            self.mark = checkpoint["mark"]

    trial = (experiment := experiment_at(tmp_path)).trial("a")
    extra = [callbacks.EMAWeightAveraging(decay=0.5)] if averages else []
    trainer = lit.enter(trial, module=partial(Marked, width=3), callbacks=lambda: extra)
    experiment.best().restore(**{"averaged_model" if averages else "model": (bare := Net(width=3))})
    cli("export", experiment.path, tmp_path / "best.ckpt")
    loaded = Marked.load_from_checkpoint(tmp_path / "best.ckpt")
    assert (loaded.hparams.width, loaded.mark) == (3, 5)
    for module in bare, loaded:
        assert exactly(dict(module.state_dict())) == exactly(lit.outcome(trainer)[0])
    assert "transformers.train" in cli("export", experiment.path, tmp_path / "best", code=2).err


class PyTorchLightningPruningCallback(pl.Callback):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_los"}, r"'val_los' is not logged.*'mae', 'train_loss'.*'val_loss'"),
        ({"limit_val_batches": 0}, "runs no validation.*'train_loss'"),
        ({"check_val_every_n_epoch": 9}, "ended before any validation"),
        ({"data": lambda: {**lit.loaders(), "ckpt_path": "last"}}, "Leave out ckpt_path"),
        ({"callbacks": lambda: [PyTorchLightningPruningCallback()]}, "Take PyTorchLightningPr"),
        ({"strategy": "ddp_spawn", "devices": 2}, "can't start the ranks itself"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(MisuseError, match=message):
        lit.enter(new_trials()("a"), False, **options)


def test_wrong_arguments_are_named():
    trainer, module, data = lit.build(max_epochs=1, enable_checkpointing=False)
    fit = partial(trialstore.lightning.fit, monitor="val_loss")
    trainer.fit(module, **data)
    with new_trials()("a").run() as run:
        with pytest.raises(MisuseError, match="first argument must be the run"):
            fit(run.trial, trainer, module)
        with pytest.raises(MisuseError, match="Trainer after the run, not Net"):
            fit(run, module, trainer)
        with pytest.raises(MisuseError, match="fitted before"):
            fit(run, trainer, module)


def _replace_scheduler(trainer, module):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizers[0], 0.5)
    trainer.lr_scheduler_configs[0].scheduler = scheduler


def _replace_optimizer(trainer, module):
    trainer.optimizers = [torch.optim.SGD(module.parameters(), 0.01)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": lambda: lit.loaders(num_workers=1, persistent_workers=True)}, "persistent_w"),
        pytest.param(
            {"val_check_interval": "00:00:00:00", "max_epochs": 1},
            "val_check_interval is a time",
            marks=lit.needs_2_6,
        ),
        ({"callbacks": lambda: [callbacks.ModelPruning("l1_unstructured")]}, "ModelPruning"),
        ({"callbacks": lambda: [lit.hook(on_train_epoch_end=_replace_optimizer)]}, "replaced"),
        ({"callbacks": lambda: [lit.hook(on_train_epoch_end=_replace_scheduler)]}, "replaced"),
        (
            {
                "data": lambda: {
                    **lit.loaders(),
                    "train_dataloaders": iter(lit.loaders().popitem()[1]),
                }
            },
            "keeps an iterator",
        ),
    ],
)
def test_a_set_up_that_is_not_exact_warns(options, message):
    with pytest.warns(TrialStoreWarning, match=message):
        lit.enter(new_trials()("a"), **options)


def test_a_new_release_raises_no_warning(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "2.60.0")
    trial = new_trials()("a")
    lit.finish(trial, max_epochs=2)
    assert trial.step == 2


@pytest.fixture
def release_without_on_advance_start(monkeypatch):
    """Imitate a release whose fit loop has renamed that method."""
    loop = type(pl.Trainer(logger=False).fit_loop)
    names = [name.replace("on_advance_start", "renamed") for name in loop.run.__code__.co_names]
    monkeypatch.setattr(loop.run, "__code__", loop.run.__code__.replace(co_names=tuple(names)))
    monkeypatch.setattr(loop, "renamed", loop.on_advance_start, raising=False)
    monkeypatch.delattr(loop, "on_advance_start")


@pytest.mark.usefixtures("release_without_on_advance_start")
def test_a_missing_private_name_costs_only_the_set_up_that_needs_it():
    trainer = lit.finish(new_trials()("a"))
    assert exactly(lit.outcome(trainer)) == exactly(lit.outcome(lit.plain()[0]))
    with pytest.warns(TrialStoreWarning, match="no on_advance_start.*reload_dataloaders_every_n"):
        lit.enter(new_trials()("a"), reload_dataloaders_every_n_epochs=1)


def test_an_epochs_numbers_are_the_steps_metrics():
    trial = new_trials()("a")
    lit.finish(trial, max_epochs=2, check_val_every_n_epoch=2)
    training = {"train_loss", "train_loss_step", "train_loss_epoch"}
    assert trial.metrics[1].keys() == training
    assert trial.metrics[2].keys() == {"val_loss", "mae", *training}


@pytest.mark.parametrize("scheduler", [None, trialstore.ASHA(1, 2)], ids=["finished", "paused"])
def test_a_trials_module_is_freed_before_the_next_is_built(scheduler, tmp_path):
    modules = []
    alive = []

    def objective(trial, run):
        alive.append(sum(module() is not None for module in modules))
        trainer, module, data = lit.build(max_epochs=2)
        modules.append(weakref.ref(module))
        trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)
        return run.value

    search(objective, experiment_at(tmp_path), n_trials=3, scheduler=scheduler)
    assert len(alive) >= 3
    assert not any(alive)


def test_in_a_slurm_job_a_stray_checkpoint_is_not_loaded(tmp_path, monkeypatch):
    plain, _ = lit.plain()
    earlier, _ = lit.plain(max_epochs=2, module=partial(Net, lr=0.5))
    earlier.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")  # as Lightning does at a requeue
    job = {"NTASKS": "1", "JOB_NAME": "search", "JOB_ID": "1", "PROCID": "0", "LOCALID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    trainer = lit.finish(new_trials()("a"), default_root_dir=tmp_path)
    assert exactly(lit.outcome(trainer)) == exactly(lit.outcome(plain))


@pytest.mark.parametrize(
    ("options", "last"), [({}, 4), ({"max_steps": 11}, 3), ({"max_steps": 6, "max_epochs": -1}, 2)]
)
def test_the_run_is_told_its_last_epoch(options, last, monkeypatch):
    told, start = [], trialstore.Run.start
    monkeypatch.setattr(
        trialstore.Run, "start", lambda run, n, **more: told.append(n) or start(run, n, **more)
    )
    lit.finish(new_trials()("a"), **options)
    assert told == [last] * last
