"""What the loop's watch over its variables costs: in a small step, and beside much data."""

import marshal
import resource
import time

import numpy as np
import torch
import xxhash
from torch import nn

import trialstore
from benchmarks import harness
from benchmarks.harness import MIB, Target, at_most

STEPS = 200
ROUNDS = 7
CHECKPOINTS = 6


def built():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    return model, torch.optim.Adam(model.parameters())


def descend(model, optimizer):
    optimizer.zero_grad()
    loss = model(torch.randn(32, 16)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def with_variables(run):
    model, optimizer = built()
    best = float("inf")
    for _ in trialstore.loop(range(STEPS)):
        loss = descend(model, optimizer)
        best = min(best, loss)
        run.report(loss)
    return best


def with_tracked_objects(run):
    model, optimizer = built()
    run.track(model=model, optimizer=optimizer)
    verdict = run.start(STEPS)
    while verdict is trialstore.Verdict.CONTINUE:
        run.begin_step()
        run.report(descend(model, optimizer))
        verdict = run.end_step()


def cpu_of_a_step(train):
    with harness.scratch() as folder:
        trial = trialstore.Store(folder).experiment("task", "steps").trial(0)
        start = time.process_time()
        with trial.run() as run:
            train(run)
        return (time.process_time() - start) / STEPS


def gibibyte():
    """Tensors, arrays and lists. A float in a list takes 32 bytes."""
    return (
        torch.rand(112 * MIB),
        np.random.default_rng(0).random(56 * MIB),
        np.random.default_rng(0).random(4 * MIB).tolist(),
    )


def one_pass(tensor, array, numbers):
    start = time.process_time()
    xxhash.xxh3_64_intdigest(tensor.numpy())
    xxhash.xxh3_64_intdigest(array)
    for first in range(0, len(numbers), 1 << 16):
        xxhash.xxh3_64_intdigest(marshal.dumps(numbers[first : first + (1 << 16)], 2))
    return time.process_time() - start


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def beside_data():
    """Passes for each checkpoint after the first, and the bytes added to the disk and to memory."""
    with harness.scratch() as folder:
        experiment = trialstore.Store(folder).experiment("task", "data", keep_last=1)
        with experiment.trial(0).run():
            data = gibibyte()
            passes = [one_pass(*data) for _ in range(3)]
            memory = peak_memory()
            times = []
            for _ in trialstore.loop(range(CHECKPOINTS + 2), ignore=["times", "passes"]):
                len(data)
                times.append(time.process_time())
        seconds = (times[-1] - times[1]) / CHECKPOINTS
        size = experiment.trial(0).checkpoints()[-1].path.stat().st_size
    return seconds / min(passes), size, peak_memory() - memory


def main():
    contenders = {
        "`run.track` and `run.start`": lambda: cpu_of_a_step(with_tracked_objects),
        "`trialstore.loop`": lambda: cpu_of_a_step(with_variables),
    }
    medians = harness.race(contenders, ROUNDS)
    caption = "The CPU time of one small step with its checkpoint."
    harness.show_times(caption, {"A step": medians}, next(iter(contenders)))
    passes, size, memory = harness.in_fresh_process(beside_data)
    harness.show(
        "A loop that only reads 1 GiB of tensors, arrays and lists.",
        ["Checksum passes for each checkpoint", "A checkpoint, KiB", "More memory, MiB"],
        [[f"{passes:.2f}", f"{size / 1024:.0f}", f"{memory / MIB:.0f}"]],
    )
    return [
        at_most("A checkpoint beside 1 GiB of data", passes, 1.5, "a checksum pass"),
        Target("Its size", "under 1 MiB", f"{size / 1024:.0f} KiB", size < MIB),
        at_most("The memory that it adds", memory / (1024 * MIB), 0.1, "the data"),
    ]


if __name__ == "__main__":
    harness.show_targets(main())
