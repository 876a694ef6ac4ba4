"""Lightning's contract with checkpoint hooks, subclasses and callbacks holds over pauses."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch_ema import ExponentialMovingAverage

import trialstore
from tests.helpers import lit
from tests.helpers.lit import Net
from tests.helpers.resuming import new_trials
from tests.helpers.sameness import exactly
from tests.helpers.searching import experiment_at
from tests.helpers.stocked import cli

pytestmark = pytest.mark.filterwarnings("ignore", "error::trialstore.TrialStoreWarning")


def assert_exact(**options):
    """Returns the trainer that was paused at each step, and the plain one."""
    plain, _ = lit.plain(**options)
    trainer = lit.finish(new_trials()("a"), **options)
    assert exactly(lit.outcome(trainer)) == exactly(lit.outcome(plain))
    return trainer, plain


def own_callback(trainer, kind):
    return next(each for each in trainer.callbacks if isinstance(each, kind))


def test_hooks_get_what_lightning_gives_them_in_its_order(tmp_path):
    events = []

    def note(hook, checkpoint=None):
        if checkpoint is not None:
            batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]
            trained = [checkpoint[key] for key in ("state_dict", "optimizer_states")]
            hook = hook, checkpoint["epoch"], batches, exactly(trained), sorted(checkpoint)
        events.append(hook)

    class Module(Net):
        def on_save_checkpoint(self, checkpoint):
            note("module saves", checkpoint)
            checkpoint["callbacks"]["Callback"]["added"] = True

        def on_load_checkpoint(self, checkpoint):
            note("module loads", checkpoint)

        def configure_optimizers(self):
            note("optimizers")
            return super().configure_optimizers()

    class Callback(pl.Callback):
        state_key = "Callback"
        state = None

        def state_dict(self):
            return self.state or {"own": 1}

        def load_state_dict(self, state):
            note(f"callback takes {state}")
            self.state = state

        def on_save_checkpoint(self, trainer, module, checkpoint):
            note("callback saves", checkpoint)

        def on_load_checkpoint(self, trainer, module, checkpoint):
            note("callback loads", checkpoint)

        def on_fit_start(self, trainer, module):
            note("fit starts")

    options = {"module": Module, "callbacks": lambda: [Callback()], "default_root_dir": tmp_path}
    trainer, module, data = lit.build(max_epochs=1, **options)
    trainer.fit(module, **data)
    path = trainer.checkpoint_callback.best_model_path
    trainer, module, data = lit.build(max_epochs=1, **options)
    trainer.fit(module, ckpt_path=path, **data)
    expected = events.copy()
    events.clear()

    trial = new_trials()("a")
    for _ in range(2):
        lit.enter(trial, max_epochs=1, **options)
    assert events == expected


class HeadOnly(Net):
    """Leaves its frozen part out of its checkpoints, as Lightning's manual shows."""

    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(4, 8).requires_grad_(False)
        self.strict_loading = False

    def state_dict(self, *arguments, **options):
        state = super().state_dict(*arguments, **options)
        return {key: value for key, value in state.items() if key.startswith("head.")}


class Halved(Net):
    """Its hooks keep the weights in half precision, and leave the backbone out."""

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {k: v.half() for k, v in weights if k.startswith("head.")}

    def on_load_checkpoint(self, checkpoint):
        head = {key: value.float() for key, value in checkpoint["state_dict"].items()}
        checkpoint["state_dict"] = {**self.state_dict(), **head}


class Remembering(Net):
    """Its hooks keep its last two biases, which decide its learning rate."""

    def __init__(self):
        super().__init__()
        self.recent = []

    def on_train_epoch_end(self):
        self.recent.append(self.head.bias.detach().clone())
        del self.recent[:-2]
        self.optimizers().param_groups[0]["lr"] = sum(self.recent).abs().item() / 10

    def on_save_checkpoint(self, checkpoint):
        checkpoint["recent"] = self.recent

    def on_load_checkpoint(self, checkpoint):
        self.recent += checkpoint["recent"]


@pytest.mark.parametrize("module", [HeadOnly, Halved, Remembering])
def test_a_module_that_shapes_its_checkpoints_resumes_exactly(module):
    assert_exact(module=module, max_epochs=6)


def test_what_a_save_hook_changes_is_exported(tmp_path):
    trial = experiment_at(tmp_path).trial("a")
    trainer = lit.enter(trial, module=Halved)
    cli("export", trial.path, tmp_path / "a.ckpt")
    weights = torch.load(tmp_path / "a.ckpt")["state_dict"]
    assert weights.keys() == {"head.weight", "head.bias"}
    assert torch.equal(weights["head.bias"], trainer.lightning_module.head.bias.half())


def test_what_a_load_hook_changes_holds():
    class Resetting(Net):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.bias"].fill_(7)
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.0

    trial = new_trials()("a")
    trainer = lit.finish(trial, module=Resetting, max_epochs=2)
    assert trainer.lightning_module.head.bias.item() == 7


class TakesUpItsState(pl.Callback):
    """Lightning loads a callback before training starts, so this one puts its state aside."""

    def __init__(self, decay=0.9):
        self.decay = decay
        self.loaded = None
        self.mean = None

    def on_train_start(self, trainer, module):
        self.mean = module.head.weight.detach().clone() if self.loaded is None else self.loaded

    def on_train_batch_end(self, trainer, module, *_):
        self.mean = torch.lerp(module.head.weight.detach(), self.mean, self.decay)

    def state_dict(self):
        return {"mean": self.mean, "decay": self.decay}

    def load_state_dict(self, state):
        self.loaded = state["mean"]
        self.decay = state["decay"]


class StartsOver(TakesUpItsState):
    """Lightning's own resume loses this one's state."""

    def on_train_start(self, trainer, module):
        self.mean = module.head.weight.detach().clone()

    def load_state_dict(self, state):
        self.mean = state["mean"]


@pytest.mark.parametrize("kind", [TakesUpItsState, StartsOver])
def test_a_callback_with_a_hook_at_the_start_keeps_its_state(kind):
    trainers = assert_exact(callbacks=lambda: [kind()])
    assert torch.equal(*(own_callback(each, kind).mean for each in trainers))


def test_in_a_fork_such_a_callback_keeps_its_new_setting():
    trial = new_trials()("a")
    lit.enter(trial, callbacks=lambda: [TakesUpItsState()])
    trainer = lit.enter(trial.fork("b"), callbacks=lambda: [TakesUpItsState(0.5)])
    assert own_callback(trainer, TakesUpItsState).decay == 0.5


def test_a_callback_keeps_a_librarys_object():
    class Average(pl.Callback):
        def on_fit_start(self, trainer, module):
            self.shadow = ExponentialMovingAverage(module.parameters(), 0.9)

        def on_train_batch_end(self, *_):
            self.shadow.update()

    trainers = assert_exact(callbacks=lambda: [Average()])
    ours, plain = (own_callback(each, Average).shadow.shadow_params for each in trainers)
    assert exactly(ours) == exactly(plain)


def test_what_cannot_be_saved_is_named_and_may_be_ignored():
    class Reading(Net):
        def on_train_epoch_end(self):
            self.view = memoryview(b"pixels")

    trial = new_trials()("a")
    with pytest.raises(trialstore.LostStateError, match=r"model\.view"):
        lit.finish(trial, module=Reading)
    lit.finish(trial, module=Reading, data=lambda: {**lit.loaders(), "ignore": ["model.view"]})
    assert trial.step == 4


def test_a_subclass_of_model_checkpoint_keeps_its_attributes(tmp_path):
    class Recording(pl.callbacks.ModelCheckpoint):
        def __init__(self):
            super().__init__(tmp_path, monitor="val_loss")
            self._epochs = []

        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            self._epochs.append(trainer.current_epoch)

    trainer = lit.finish(new_trials()("a"), callbacks=lambda: [Recording()])
    assert own_callback(trainer, Recording)._epochs == [0, 1, 2, 3]


def test_a_subclass_of_trainer_keeps_its_private_attributes():
    class Counting(pl.Trainer):
        _epochs = 0

        def count(self, module):
            self._epochs += 1
            self.optimizers[0].param_groups[0]["lr"] = 0.1 / self._epochs

    hook = partial(lit.hook, on_train_epoch_start=Counting.count)
    trainer, _ = assert_exact(kind=Counting, callbacks=lambda: [hook()])
    assert trainer._epochs == 4
