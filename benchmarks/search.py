"""A whole search on the digits, four ways, each with TPE and the same seeds and search space.

The restarting search runs our ASHA but saves no model, so a promoted trial trains again from its
first step. The two plain Optuna searches keep their study in memory and save nothing.
"""

import time
from statistics import mean, median, stdev

import optuna
import torch
from torch import nn

import trialstore
from benchmarks import harness
from examples import digits

SEEDS, TRIALS, EPOCHS, BATCH = range(5), 40, digits.EPOCHS, 64


class Tally:
    def __init__(self):
        self.steps = self.peak_disk = self.seconds_measuring = 0

    def measure(self, folder):
        start = time.perf_counter()
        self.peak_disk = max(self.peak_disk, harness.disk_bytes(folder))
        self.seconds_measuring += time.perf_counter() - start


class Learner:
    def __init__(self, trial, tally):
        width = trial.suggest_int("width", 32, 256, log=True)
        self.model = digits.build(width, trial.suggest_float("dropout", 0, 0.5))
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            lr=trial.suggest_float("lr", 1e-4, 1e-1, log=True),
            weight_decay=trial.suggest_float("weight_decay", 1e-6, 1e-1, log=True),
        )
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, EPOCHS)
        self.tally = tally

    def epoch(self):
        self.tally.steps += 1
        self.model.train()
        for batch in digits.train[torch.randperm(len(digits.train))].split(BATCH):
            self.optimizer.zero_grad()
            logits = self.model(digits.images[batch])
            nn.functional.cross_entropy(logits, digits.labels[batch]).backward()
            self.optimizer.step()
        self.schedule.step()
        return digits.accuracy(self.model, digits.validation)


def with_asha(seed, tally, folder, restart):
    def objective(trial, run):
        learner = Learner(trial, tally)
        if restart:
            for _ in range(run.step):
                learner.epoch()
        else:
            run.track(model=learner.model, optimizer=learner.optimizer, schedule=learner.schedule)
        for _ in run.steps(EPOCHS):
            run.report(learner.epoch())
        return run.value

    return trialstore.optimize(
        objective,
        trialstore.Store(folder).experiment("digits", "mlp", direction="maximize"),
        n_trials=TRIALS,
        scheduler=trialstore.ASHA(),
        seed=seed,
        callbacks=[lambda *_: tally.measure(folder)],
        progress=False,
    )


def with_pruner(seed, tally, pruner):
    def objective(trial):
        learner = Learner(trial, tally)
        for step in range(1, EPOCHS + 1):
            trial.report(value := learner.epoch(), step)
            if step < EPOCHS and trial.should_prune():
                raise optuna.TrialPruned
        return value

    torch.manual_seed(seed)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=TRIALS)
    return study


CONTENDERS = {
    "**trialstore's ASHA**": lambda *arguments: with_asha(*arguments, restart=False),
    "the same, restarting at each promotion": lambda *arguments: with_asha(
        *arguments, restart=True
    ),
    "Optuna's SuccessiveHalvingPruner": lambda seed, tally, _: with_pruner(
        seed, tally, optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    ),
    "no early stopping": lambda seed, tally, _: with_pruner(
        seed, tally, optuna.pruners.NopPruner()
    ),
}


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.set_num_threads(1)  # the model is too small to gain from more
    Learner(optuna.create_study().ask(), Tally()).epoch()  # torch imports much at first use
    harness.settle_heap()
    names, results = list(CONTENDERS), {name: [] for name in CONTENDERS}
    for seed in SEEDS:
        first = seed % len(names)
        for name in names[first:] + names[:first]:
            with harness.scratch() as folder:
                tally, start = Tally(), time.perf_counter()
                best = CONTENDERS[name](seed, tally, folder).best_value
                seconds = time.perf_counter() - start - tally.seconds_measuring
            results[name].append((tally.steps, seconds, best, tally.peak_disk / harness.MIB))
    rows = []
    for name, runs in results.items():
        steps, seconds, best, disk = zip(*runs, strict=True)
        accuracy = f"{mean(best):.4f} ± {stdev(best):.4f}"
        rows.append(
            [name, median(steps), f"{median(seconds):.1f}", accuracy, f"{median(disk):.1f}"]
        )
    harness.show(
        f"{TRIALS} trials of up to {EPOCHS} epochs, one worker, medians of {len(SEEDS)} seeds. "
        "Accuracy is the best completed trial's on the validation rows, as mean ± deviation. "
        "Disk is sampled whenever a trial pauses or ends.",
        ["", "Steps trained", "Wall time, s", "Best accuracy", "Peak disk, MiB"],
        rows,
    )


if __name__ == "__main__":
    main()
