"""Population-based training on the digits: weak trials give way to forks of strong ones."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import trialstore

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)


def objective(trial):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(
        model.parameters(),
        lr=trial.suggest_float("lr", 1e-3, 1, log=True),
        momentum=trial.suggest_float("momentum", 0.5, 0.95),
    )

    for epoch in trialstore.loop(range(12)):
        for batch in torch.randperm(1400).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        accuracy = (model(images[1400:]).argmax(1) == labels[1400:]).float().mean().item()
        trial.report(accuracy, epoch)
    return accuracy


def main():
    experiment = trialstore.Store("runs").experiment("digits", "pbt", direction="maximize")
    scheduler = trialstore.PBT(interval=3, mutate=["lr", "momentum"])
    study = trialstore.optimize(objective, experiment, n_trials=8, scheduler=scheduler, seed=0)

    winner = experiment.trial(study.best_trial)
    print(f"Best accuracy {winner.value:.4f}: trial {winner.id}, with {winner.params}")
    for parent, step in winner.ancestry:
        print(f"  forked at step {step} from trial {parent}, {experiment.trial(parent).params}")


if __name__ == "__main__":
    main()
