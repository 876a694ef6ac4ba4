"""Paused at every step, a trial ends as a plain Transformers trainer does, and raises no alarm."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

import trialstore
from tests.helpers import hugging
from tests.helpers.resuming import new_trials
from tests.helpers.sameness import exactly
from trialstore import TrialStoreWarning

BY_EPOCH = {"eval_strategy": "epoch", "num_train_epochs": 3}
# The highest loss is the best, so that it comes early.
BEST = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(random.sample(hugging.rows(26), 26))


class DrawnAsItGoes(IterableDataset):
    def __iter__(self):
        left = hugging.rows(40)
        while left:
            yield left.pop(torch.randint(len(left), ()))


class Schedule(TrainerCallback):
    """Has state, and no way to export it. It also changes the collator."""

    def __init__(self, collator):
        self.epochs, self.change = 0, lambda p: setattr(collator, "mlm_probability", p)

    def on_epoch_begin(self, args, state, control, **others):
        self.epochs += 1
        self.change(0.3 + self.epochs / 10)


class EvaluatesFirst(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_evaluate |= state.global_step == 1


class EvaluatesOnLog(TrainerCallback):
    def on_log(self, args, state, control, logs, **others):
        control.should_evaluate |= state.global_step == 3 and "loss" in logs


class Subclass(Trainer):
    """Has a sampler with its own generator, and attributes that the loss depends on."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.calls, self.losses = 0, []

    def _get_train_sampler(self, *_):
        return WeightedRandomSampler(range(1, 27), 26, generator=torch.Generator().manual_seed(1))

    def training_step(self, *arguments):
        self.calls += 1
        self.losses.append(super().training_step(*arguments).item())
        self.optimizer.param_groups[0]["lr"] = max(self.losses) / self.calls / 100
        return torch.tensor(self.losses[-1])


class Reusing(Trainer):
    """Trains twice on each batch that it has taken, as TRL's GRPOTrainer does."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self._uses = 0
        self._kept = None

    def training_step(self, model, inputs, *others):
        if self._uses % 2 == 0:
            self._kept = dict(inputs)
        self._uses += 1
        return super().training_step(model, dict(self._kept), *others)


class OwnLoader(Trainer):
    """Unlike Accelerate's, this loader draws a seed as soon as it is iterated over."""

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 4, shuffle=True, collate_fn=self.data_collator)


class AlsoOnTrainingData(Trainer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        evaluate = lambda: self.evaluate(self.train_dataset[:4], metric_key_prefix="train")  # noqa: E731
        self.add_callback(hugging.hook(on_epoch_begin=evaluate))


class Overflowing(Trainer):
    def training_step(self, *arguments):
        loss = super().training_step(*arguments)
        return loss * torch.inf if self.state.global_step == 5 else loss


class Clip(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        args.max_grad_norm /= 2


def scheduled():
    return {"data_collator": (collator := hugging.collator()), "callbacks": [Schedule(collator)]}


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def own_optimizer():
    optimizer = torch.optim.SGD((model := hugging.bert()).parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    return {"model": model, "optimizers": (optimizer, scheduler)}


def stop_early(patience=2):
    return {"callbacks": [EarlyStoppingCallback(patience, 100)]}


SETUPS = {
    "by steps, masked at random": {},
    "at every update": {"eval_steps": 1, "max_steps": 9},
    "at each epoch's last update": {"eval_steps": 7, "logging_strategy": "epoch"},
    "by epochs, with warm-up": {**BY_EPOCH, "warmup_steps": 9, "lr_scheduler_type": "cosine"},
    "a part of an epoch": {**BY_EPOCH, "num_train_epochs": 1.5},
    "accumulation": {"gradient_accumulation_steps": 2, "eval_steps": 3},
    "a delay": {"eval_steps": 0.25, "eval_delay": 6, "ignore_data_skip": True},
    "a delay in epochs": {**BY_EPOCH, "eval_delay": 2},
    "eval_on_start": {"eval_on_start": True},
    "a plateau": {**BEST, "lr_scheduler_type": "reduce_lr_on_plateau", "eval_steps": 4}
    | {"lr_scheduler_kwargs": {"patience": 0, "mode": "max"}},
    "early stopping": {**BEST, "parts": stop_early, "eval_steps": 2, "save_steps": 2},
    "the best epoch": {**BEST, **BY_EPOCH, "save_strategy": "epoch", "save_total_limit": 1},
    "the best of those saved": {**BEST, "eval_steps": 2, "save_steps": 4},
    "only the best saved": {**BEST, "save_strategy": "best"},
    "LoRA": {**BEST, "model": hugging.lora, "save_steps": 5},
    "bf16 and NEFTune": {"bf16": True, "neftune_noise_alpha": 1.0},
    "model_init": {"model": None, "parts": lambda: {"model_init": lambda: hugging.bert()}},
    "an optimizer of one's own": {"parts": own_optimizer},
    "compute_metrics": {"parts": lambda: {"compute_metrics": accuracy}, "monitor": "accuracy"},
    "two evaluation sets": {
        "parts": lambda: {"eval_dataset": {"a": hugging.rows(4), "b": hugging.rows(5)}},
        "monitor": "a_loss",
    },
    "a seeded collator": {"parts": lambda: {"data_collator": hugging.collator(seed=3)}},
    "grouped by length": (
        {"group_by_length": True}
        if hugging.IS_VERSION_4
        else {"train_sampling_strategy": "group_by_length"}
    ),
    "a loader of torch's own": {"kind": OwnLoader},
    "evaluations on the training data too": {"kind": AlsoOnTrainingData},
    "changes to the arguments": {"parts": lambda: {"callbacks": [Clip()]}},
    "a subclass's private attributes": {"kind": Reusing},
    "a loss that is not finite": {"kind": Overflowing, "logging_steps": 4},
    "workers": {"dataloader_num_workers": 1, "max_steps": 7},
    "a stream": {
        "parts": lambda: {"train_dataset": Stream()},
        "max_steps": 16,
        "accelerator_config": {"dispatch_batches": False},
    },
    "a dispatched stream": {"parts": lambda: {"train_dataset": Stream()}, "max_steps": 16},
    "a callback's attributes": {"parts": scheduled},
    "a callback's evaluations": {"parts": lambda: {"callbacks": [EvaluatesFirst()]}},
    "an evaluation from on_log": {"parts": lambda: {"callbacks": [EvaluatesOnLog()]}},
    "a subclass's sampler and attributes": {"kind": Subclass},
}


@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
def test_paused_at_every_step(options, tmp_path):
    arguments = {key: value for key, value in options.items() if key != "monitor"}
    (plain := hugging.build(tmp_path / "plain", **arguments)).train()
    trainer = hugging.finish(trial := new_trials()("a"), tmp_path, **options)
    name = f"eval_{options.get('monitor', 'loss')}"
    curve = [row[name] for row in plain.state.log_history if name in row and row["step"]]
    assert trial.history == dict(enumerate(curve, 1))
    assert [trial.metrics[step][name] for step in trial.history] == curve
    assert hugging.outcome(trainer)[0] == hugging.outcome(plain)[0]
    assert exactly(hugging.outcome(trainer)[1:]) == exactly(hugging.outcome(plain)[1:])


def test_a_finished_trial_that_runs_again_has_its_best_model(tmp_path):
    options = SETUPS["early stopping"]
    first = hugging.enter(trial := new_trials()("a"), tmp_path / "first", False, **options)
    again = hugging.enter(trial, tmp_path / "again", **options)
    assert (trial.status, trial.step) == ("complete", 3)
    assert exactly(hugging.outcome(again)) == exactly(hugging.outcome(first))


@pytest.mark.parametrize(("steps", "callbacks"), [(5, []), (7, []), (5, [EvaluatesFirst])])
def test_a_finished_trial_trains_longer(steps, callbacks, tmp_path):
    options = {"lr_scheduler_type": "constant", "eval_steps": steps}
    options["parts"] = lambda: {"callbacks": callbacks}
    (plain := hugging.build(tmp_path, **options)).train()
    hugging.enter(trial := new_trials()("a"), tmp_path, False, max_steps=steps, **options)
    trainer = hugging.enter(trial, tmp_path, False, **options)
    assert exactly(hugging.outcome(trainer)[1:]) == exactly(hugging.outcome(plain)[1:])


@pytest.mark.parametrize("forks", [False, True], ids=["itself", "a fork"])
def test_a_trial_that_stopped_early_trains_on_with_more_patience(forks, tmp_path):
    options = SETUPS["early stopping"]
    trial = new_trials()("a")
    hugging.enter(trial, tmp_path, False, **options)
    assert trial.step == 3
    if forks:
        trial = trial.fork("b")
    options = {**options, "parts": lambda: stop_early(5)}
    trainer = hugging.enter(trial, tmp_path, False, **options)
    plain = hugging.build(tmp_path / "plain", **options)
    plain.train()
    assert (trial.status, trial.step) == ("complete", 6)
    assert exactly(hugging.outcome(trainer)) == exactly(hugging.outcome(plain))


def test_each_fold_is_one_call(tmp_path):
    def folds(train):
        results = []
        for fold in range(2):
            trainer = hugging.build(tmp_path, kind=Reusing, learning_rate=0.01 * (fold + 1))
            output = train(trainer)
            results.append((output.training_loss, hugging.outcome(trainer)))
        return results

    def pausing(trainer):
        trainer.add_callback(hugging.hook(on_evaluate=run.pause))
        return trialstore.transformers.train(run, trainer, monitor="loss")

    trial = new_trials()("a")
    for _ in range(6):
        with trial.run() as run:
            results = folds(pausing)
    assert (trial.status, trial.step) == ("complete", 6)
    assert exactly(results) == exactly(folds(Trainer.train))


def test_data_that_does_not_replay_is_named(tmp_path):
    options = {"parts": lambda: {"train_dataset": DrawnAsItGoes()}, "max_steps": 10}
    hugging.enter(trial := new_trials()("a"), tmp_path, **options)
    with pytest.warns(TrialStoreWarning, match="train_dataset gave another batch 5"):
        hugging.enter(trial, tmp_path, **options)
