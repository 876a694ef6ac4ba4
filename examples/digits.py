"""A search on scikit-learn's handwritten digits. Kill it at any moment and run it again.

Its argument is the store's root: a folder, by default "runs", or s3://bucket/prefix.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import trialstore

EPOCHS = 27

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
train, validation, held_out = order.split([1077, 360, 360])


def build(width, dropout):
    return nn.Sequential(
        nn.Linear(64, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    )


@torch.no_grad()
def accuracy(model, rows):
    model.eval()
    return (model(images[rows]).argmax(1) == labels[rows]).float().mean().item()


def objective(trial):
    model = build(
        trial.suggest_int("width", 32, 256, log=True), trial.suggest_float("dropout", 0, 0.5)
    )
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=trial.suggest_float("lr", 1e-4, 1e-1, log=True),
        weight_decay=trial.suggest_float("weight_decay", 1e-6, 1e-1, log=True),
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    for epoch in trialstore.loop(range(EPOCHS)):
        model.train()
        for batch in train[torch.randperm(len(train))].split(16):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
        score = accuracy(model, validation)
        trial.report(score, epoch)
    return score


def main(root="runs", n_trials=81):
    # A trial needs only its newest checkpoint: to resume from, or as its result.
    experiment = trialstore.Store(root).experiment(
        "digits", "mlp", direction="maximize", keep_last=1, keep_best=0
    )
    before = sum(trial.step for trial in experiment.trials())
    trialstore.optimize(
        objective,
        experiment,
        n_trials=n_trials,
        n_jobs=2,
        scheduler=trialstore.FreezeThaw(),
        seed=0,
    )

    best = experiment.best()
    params = best.trial.params
    model = build(params["width"], params["dropout"])
    best.restore(model=model)
    steps = sum(trial.step for trial in experiment.trials())
    print(f"Best trial: {best.trial.id} at step {best.step}, with {params}")
    print(f"Validation accuracy: {best.value:.4f}")
    print(f"Held-out accuracy, from the reloaded checkpoint: {accuracy(model, held_out):.4f}")
    print(f"Steps trained: {steps} of a possible {n_trials * EPOCHS}, {steps - before} of them now")
    print(f"Space used: {experiment.usage().disk_bytes / 2**20:.1f} MiB in {root}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except KeyboardInterrupt:
        sys.exit("Stopped. Run it again to continue.")
