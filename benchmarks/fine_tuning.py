"""A live search that fine-tunes a small pretrained model, under FreezeThaw and under each pruner.

python -m benchmarks.fine_tuning [--seed N]

The task is to tell from a line of documentation which module of Python's library it is from. The
model is downloaded from Hugging Face, so `python -m benchmarks` leaves this one out.
"""

import argparse
import importlib
import pydoc
import random
import time
from typing import NamedTuple

import optuna
import torch
import transformers

import trialstore
from benchmarks import harness
from benchmarks.search import PRUNERS

MODEL = "google/bert_uncased_L-2_H-128_A-2"
MODULES = ["decimal", "logging", "os", "socket", "tarfile", "threading", "typing", "unittest"]
STEPS = 16  # in one training
BUDGET = 15 * STEPS
BATCHES = 6  # in one step
BATCH_SIZE = 16
VALIDATION = 256  # lines


def labelled_lines():
    """Up to 200 lines of each module's documentation, shuffled, and the number of its module."""
    shuffler = random.Random(0)
    pairs = {}
    for label, name in enumerate(MODULES):
        text = pydoc.plain(pydoc.render_doc(importlib.import_module(name)))
        lines = {line.strip(" |") for line in text.splitlines()}
        prose = sorted(line for line in lines if len(line.split()) >= 7)
        shuffler.shuffle(prose)
        pairs.update(dict.fromkeys(prose[:200], label))
    lines = shuffler.sample(list(pairs), len(pairs))
    return lines, [pairs[line] for line in lines]


class Reading(NamedTuple):
    """A step's loss, and the seconds from the start of its search."""

    loss: float
    clock: float
    cpu: float


class Meter:
    """The times of one search."""

    def __init__(self):
        self.set_ups = []  # the CPU seconds of each
        self.steps = []  # the same
        self.readings = []
        self._clock = time.perf_counter()
        self._cpu = time.process_time()

    def read(self, loss):
        clock = time.perf_counter() - self._clock
        self.readings.append(Reading(loss, clock, time.process_time() - self._cpu))

    def best(self):
        return min(reading.loss for reading in self.readings)


def make_objective(meter, seed):
    """One objective for every contender: `trialstore.loop` is a plain loop in plain Optuna."""
    lines, labels = labelled_lines()
    tokenizer = transformers.BertTokenizer.from_pretrained(MODEL)
    data = tokenizer(lines, padding=True, truncation=True, max_length=24, return_tensors="pt")
    data["labels"] = torch.tensor(labels)

    def loss_on(model, rows):
        return model(**{name: column[rows] for name, column in data.items()}).loss

    def objective(trial):
        start = time.process_time()
        torch.manual_seed(1000 * seed + trial.number)
        model = transformers.BertForSequenceClassification.from_pretrained(
            MODEL,
            num_labels=len(MODULES),
            hidden_dropout_prob=trial.suggest_float("dropout", 0, 0.4),
            local_files_only=True,
        )
        optimizer = torch.optim.AdamW(
            model.parameters(),
            lr=trial.suggest_float("lr", 1e-5, 1e-2, log=True),
            weight_decay=trial.suggest_float("decay", 1e-3, 1, log=True),
            fused=True,
        )
        warm_up = trial.suggest_float("warm_up", 0, 0.5) * STEPS * BATCHES
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, STEPS * BATCHES)
        meter.set_ups.append(time.process_time() - start)

        for step in trialstore.loop(range(1, STEPS + 1)):
            start = time.process_time()
            model.train()
            for rows in torch.randint(VALIDATION, len(lines), (BATCHES, BATCH_SIZE)):
                loss_on(model, rows).backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            model.eval()
            with torch.no_grad():
                loss = loss_on(model, slice(VALIDATION)).item()
            meter.steps.append(time.process_time() - start)
            meter.read(loss)
            trial.report(loss, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    return objective


def with_pruner(pruner, seed):
    meter = Meter()
    objective = make_objective(meter, seed)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    while len(meter.steps) < BUDGET:
        study.optimize(objective, n_trials=1)
    del meter.readings[BUDGET:]  # its last trial may have gone past the budget
    return meter


def with_freeze_thaw(seed):
    with harness.scratch() as folder:
        meter = Meter()
        trialstore.optimize(
            make_objective(meter, seed),
            trialstore.Store(folder).experiment("lines", "thaw", save_every="auto"),
            step_budget=BUDGET,
            scheduler=trialstore.FreezeThaw(),
            seed=seed,
            progress=False,
        )
    return meter


def row_of(name, meter, target):
    end = meter.readings[-1]
    reached = [(step, at) for step, at in enumerate(meter.readings, 1) if at.loss <= target]
    arrival = "never"
    if reached:
        step, at = reached[0]
        arrival = f"step {step}, {at.clock:.0f} s ({at.cpu:.0f})"
    return [
        name,
        len(meter.set_ups),
        harness.ms(sum(meter.set_ups) / len(meter.set_ups)),
        harness.ms(sum(meter.steps) / len(meter.steps)),
        f"{end.clock:.0f} ({end.cpu:.0f})",
        f"{meter.best():.3f}",
        arrival,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # So that no contender pays for the download or for the imports.
    model = transformers.BertForSequenceClassification.from_pretrained(MODEL)
    torch.optim.AdamW(model.parameters())
    make_objective(Meter(), seed)

    meters = {name: with_pruner(pruner, seed) for name, pruner in PRUNERS.items()}
    target = min(meter.best() for meter in meters.values())
    meters["FreezeThaw"] = with_freeze_thaw(seed)
    harness.show(
        f"Searches of {BUDGET} steps. Seconds are by the clock, and in brackets of CPU.",
        [
            "",
            "Set-ups",
            "CPU ms of a set-up",
            "CPU ms of a step",
            "Seconds in all",
            "Best loss",
            "Reaches the better pruner's best",
        ],
        [row_of(name, meter, target) for name, meter in meters.items()],
    )


if __name__ == "__main__":
    main()
