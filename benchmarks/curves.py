"""Tables of learning curves, and searches that replay them in place of training."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy

WORST = 8.0  # stands for NaN, and for any higher loss


@dataclass
class Table:
    """The learning curves of many configurations on one task."""

    name: str
    points: np.ndarray  # a row for each configuration, in the unit cube
    curves: np.ndarray  # its validation loss after each step, with the last repeated after its end
    lengths: np.ndarray  # its steps

    def regret(self, losses):
        """After each of `losses`: 0 at the table's best, 1 at its median configuration's best."""
        bests = self.curves.min(axis=1)
        return (np.minimum.accumulate(losses) - bests.min()) / (np.median(bests) - bests.min())


def load(path):
    """The tables of one .npz file.

    It has `points`, and a `curves/NAME` for each table. If a table's trainings differ in length,
    it has `lengths/NAME` too.
    """
    tables = []
    with np.load(path) as file:
        names = [key.removeprefix("curves/") for key in file if key.startswith("curves/")]
        for name in names:
            curves = file[f"curves/{name}"].astype(float)
            lengths = file.get(f"lengths/{name}", np.full(len(curves), curves.shape[1]))
            tables.append(Table(name, file["points"], curves, lengths))
    return tables


def slow_starters(count=1000, steps=50, width=24):
    """Train small networks on the digits, side by side. Many warm up, or have a small rate."""
    from examples.digits import images, labels, train, validation

    generator = torch.Generator().manual_seed(0)
    points = torch.rand(count, 5, generator=generator)
    unit = points.T[:, :, None, None]
    rate = 10 ** (3 * unit[0] - 3.5)
    decay = 10 ** (4 * unit[1] - 4)
    warm_up = 0.5 * steps * unit[2]
    scale = 10 ** (2 * unit[3] - 1.7)
    noise = 0.5 * unit[4]
    weights = [
        (scale * torch.randn(count, *shape, generator=generator) / shape[0] ** 0.5).requires_grad_()
        for shape in [(64, width), (width, 10)]
    ]
    means, squares = ([torch.zeros_like(each) for each in weights] for _ in range(2))

    def losses(rows, inputs):
        logits = (inputs @ weights[0]).relu() @ weights[1]
        targets = labels[rows].expand(count, -1)
        return cross_entropy(logits.transpose(1, 2), targets, reduction="none").mean(1)

    curves = []
    updates = 6
    for update in range(1, steps * updates + 1):
        rows = train[torch.randint(len(train), (48,), generator=generator)]
        inputs = images[rows] + noise * torch.randn(48, 64, generator=generator)
        gradients = torch.autograd.grad(losses(rows, inputs).sum(), weights)
        time = update / updates
        now = rate * (time / warm_up).clamp(max=1) * (1 + math.cos(math.pi * time / steps)) / 2
        with torch.no_grad():  # AdamW, with each network's own settings
            for weight, gradient, mean, square in zip(
                weights, gradients, means, squares, strict=True
            ):
                mean.lerp_(gradient, 0.1)
                square.lerp_(gradient.square(), 0.01)
                size = (square / (1 - 0.99**update)).sqrt_().add_(1e-8)
                weight.mul_(1 - now * decay).sub_(now / (1 - 0.9**update) * mean / size)
            if update % updates == 0:
                curves.append(losses(validation, images[validation].expand(count, -1, -1)))
    table = torch.stack(curves, 1).nan_to_num(WORST).clamp(max=WORST)
    lengths = np.full(count, steps)
    return Table("digits", points.double().numpy(), table.double().numpy(), lengths)


class Replay:
    """One search's use of a table: a trial gets the nearest row that no other trial has."""

    def __init__(self, table, steps):
        self.table = table
        self.losses = []
        self._rows = {}
        self._steps = steps
        self._best = table.curves.min()
        self._has_best = False

    def train(self, loss):
        self.losses.append(loss)
        self._has_best |= loss == self._best

    def is_over(self):
        """Once the table's best is found, the regret stays 0 whatever follows."""
        return self._has_best or len(self.losses) >= self._steps

    def result(self):
        return (self.losses + [WORST] * self._steps)[: self._steps]

    def curve(self, trial):
        """Have a trial suggest its point, and return the losses of its row."""
        point = [trial.suggest_float(f"x{i}", 0, 1) for i in range(self.table.points.shape[1])]
        if trial.number not in self._rows:
            distances = np.square(self.table.points - point).sum(axis=1)
            distances[list(self._rows.values())] = np.inf
            self._rows[trial.number] = distances.argmin()
        row = self._rows[trial.number]
        return self.table.curves[row, : self.table.lengths[row]].tolist()
