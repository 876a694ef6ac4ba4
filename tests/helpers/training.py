"""Small models and loops that the tests of runs share."""

import random

import numpy as np
import torch
from torch import nn

import trialstore


class Box:
    """A tracked object that holds one value."""

    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def experiment_at(root, **settings):
    return trialstore.Store(root).experiment("task", "experiment", **settings)


def count(trial, n, values=None, pause_at=None):
    """Add 1 to a tracked box at each step, and return the steps that ran."""
    ran = []
    with trial.run() as run:
        run.track(box=(box := Box()))
        for step in run.steps(n):
            box.value += 1
            ran.append(step)
            run.report(values[step - 1] if values else step)
            if step == pause_at:
                run.pause()
    return ran


def counted(trial, step=None):
    return trial.load(step)["box"]["value"]


def kept(trial):
    return [checkpoint.step for checkpoint in trial.checkpoints()]


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))


def descend(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_same(a, b, path="state"):
    """Bit for bit, through any nesting."""
    assert type(a) is type(b), path
    if isinstance(a, dict):
        assert list(a) == list(b), path
        for key in a:
            assert_same(a[key], b[key], f"{path}[{key!r}]")
    elif isinstance(a, list | tuple):
        assert len(a) == len(b), path
        for index, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(a, torch.Tensor | np.ndarray):
        assert (a.dtype, a.tolist()) == (b.dtype, b.tolist()), path
    else:
        assert a == b, path


def flip_last_byte(path):
    with open(path, "r+b") as file:
        file.seek(-1, 2)
        byte = file.read(1)[0]
        file.seek(-1, 2)
        file.write(bytes([byte ^ 1]))
