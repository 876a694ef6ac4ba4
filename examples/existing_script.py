"""An ordinary Optuna script with its own study, made to survive kills and preemption.

The lines that changed are marked. Kill it and run it again: it first resumes the killed trial.
"""

import optuna
import torch
from torch import nn

import trialstore

data = torch.Generator().manual_seed(0)
inputs = torch.randn(512, 8, generator=data)
targets = inputs.sin().sum(1, keepdim=True)


def objective(trial):
    width = trial.suggest_int("width", 8, 64)
    model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-3, 0.1, log=True))

    for epoch in trialstore.loop(range(10)):  # changed: was range(10)
        for batch in torch.randperm(384).split(32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        loss = nn.functional.mse_loss(model(inputs[384:]), targets[384:]).item()
        trial.report(loss, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def main():
    study = optuna.create_study(study_name="sine", storage="sqlite:///sine.db", load_if_exists=True)
    experiment = trialstore.Store("runs").experiment("sine", "own-study")  # added
    study.optimize(trialstore.resumable(objective, experiment, study), n_trials=10)  # changed
    print(f"Best loss {study.best_value:.4f}, in {experiment.trial(study.best_trial).path}")


if __name__ == "__main__":
    main()
