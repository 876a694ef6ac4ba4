"""The CPU time of a one-step trial through `optimize`, against plain Optuna and one `torch.save`.

Both suggest two parameters, report one value, and save a small model with its optimizer. The
sampler is random, because TPE's own work would hide the difference. Optuna is on its journal file.
"""

import itertools
import time

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import trialstore
from benchmarks import harness

TRIALS = 60
ROUNDS = 7
OURS = "**`optimize`**"
PLAIN = "plain Optuna + one `torch.save`"


def build(trial):
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 0.01, 1))
    return model, optimizer, trial.suggest_float("x", 0, 1)


def objective(trial, run):
    model, optimizer, loss = build(trial)
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(1):
        run.report(loss)
    return loss


def ours(folder, trials):
    experiment = trialstore.Store(folder).experiment("a", "b")
    study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler(0))
    trialstore.optimize(objective, experiment, n_trials=trials, study=study, progress=False)


def plain(folder, trials):
    def objective(trial):
        model, optimizer, loss = build(trial)
        trial.report(loss, 1)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, folder / f"{trial.number}.pt")
        return loss

    folder.mkdir()
    storage = JournalStorage(JournalFileBackend(str(folder / "journal")))
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, n_trials=trials)


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    numbers = itertools.count()
    with harness.scratch() as folder:

        def cpu_of(search):
            def contender():
                start = time.process_time()
                search(folder / str(next(numbers)), TRIALS)
                return (time.process_time() - start) / TRIALS

            return contender

        medians = harness.race({OURS: cpu_of(ours), PLAIN: cpu_of(plain)}, ROUNDS)
    harness.show_times(f"CPU time, in searches of {TRIALS}.", {"A trial": medians}, PLAIN)
    ratio = medians[OURS] / medians[PLAIN]
    return [harness.at_most("CPU for a one-step trial", ratio, 4, PLAIN)]


if __name__ == "__main__":
    harness.show_targets(main())
