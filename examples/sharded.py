"""A search in which all ranks train each trial together, with the model sharded by FSDP2.

    torchrun --nproc-per-node 2 examples/sharded.py

It takes a GPU for each rank if there are any, and otherwise the CPU. Kill any rank and start the
job again: it ends as it would have. A second job on the same folder shares the search.
"""

import os
from datetime import timedelta

import optuna
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trialstore

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
training = TensorDataset(images[:1400], labels[:1400])


def objective(trial, run):
    width = trial.suggest_categorical("width", [50, 125])
    hidden = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1))
    model = nn.Sequential(hidden, nn.Linear(width, 10)).to(run.device)
    fully_shard(hidden)
    fully_shard(model)
    optimizer = torch.optim.AdamW(
        model.parameters(), trial.suggest_float("lr", 1e-3, 1e-1, log=True)
    )
    sampler = DistributedSampler(training)

    for epoch in trialstore.loop(range(9)):
        sampler.set_epoch(epoch)
        model.train()
        for x, y in DataLoader(training, 64, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(run.device)), y.to(run.device)).backward()
            optimizer.step()
        with torch.no_grad():
            guesses = model.eval()(images[1400:].to(run.device)).argmax(1).cpu()
        accuracy = (guesses == labels[1400:]).float().mean().item()
        trial.report(accuracy, epoch)
    return accuracy


def main():
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # No rank waits longer than this for another, whatever becomes of it.
    dist.init_process_group("nccl" if gpus else "gloo", timeout=timedelta(minutes=2))
    experiment = trialstore.Store("runs").experiment("digits", "sharded", direction="maximize")
    # A grid's order does not depend on when a job was started, as a random sampler's draws do.
    grid = optuna.samplers.GridSampler({"width": [50, 125], "lr": [1e-3, 1e-2, 1e-1]}, seed=0)
    study = trialstore.optimize(
        objective,
        experiment,
        n_trials=6,
        study=trialstore.open_study(experiment, sampler=grid),
        scheduler=trialstore.ASHA(),
        seed=0,
        devices=gpus or None,
        distributed=True,
    )
    if dist.get_rank() == 0:
        weights = experiment.trial(study.best_trial).load()["model"]  # whole, in one process
        shapes = [tuple(tensor.shape) for tensor in weights.values()]
        print(f"Best accuracy {study.best_value:.4f} with {study.best_params}. Weights: {shapes}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
