"""What shared tensors save on a frozen backbone, and what they cost a model that changes wholly.

A checkpoint's time is the whole end of a step. Nobody deletes a file on the clock.
"""

import time
from functools import partial
from statistics import median

import torch
import xxhash
from torch import nn

import trialstore
from benchmarks import harness, states
from benchmarks.harness import MIB, at_least, at_most, ms, timed

TRIALS = 20
STEPS = 2
CHECKPOINT = "a run's checkpoint"
STANDALONE = "a standalone `save`"


def distilbert_sized():
    parts = nn.Embedding(30522, 768), nn.Embedding(512, 768), states.layers(768, 6)
    return nn.ModuleList(parts).requires_grad_(False)


def sizes_by_content(state):
    tensors = states.flat(state).values()
    return {xxhash.xxh3_128_digest(tensor.numpy().reshape(-1)): tensor.nbytes for tensor in tensors}


def time_torch_save(state, path):
    seconds = timed(torch.save, state, path)
    size = path.stat().st_size
    path.unlink()
    harness.sync(path.parent)
    return seconds, size


def frozen_backbone(folder):
    backbone = distilbert_sized()
    ours = []
    theirs = []
    unique = sizes_by_content(backbone.state_dict())
    experiment = trialstore.Store(folder / "store").experiment("text", "heads")
    for number in range(TRIALS):
        head = nn.Sequential(nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 2))
        model = nn.ModuleDict({"backbone": backbone, "head": head})
        optimizer = torch.optim.AdamW(head.parameters())
        harness.settle_heap()
        with experiment.trial(number).run() as run:
            run.track(model=model, optimizer=optimizer)
            steps = iter(run.steps(STEPS))
            next(steps)
            for _ in range(STEPS):
                optimizer.zero_grad()
                head(torch.randn(8, 768)).square().mean().backward()
                optimizer.step()
                unique |= sizes_by_content(states.state_of(head, optimizer))
                theirs.append(time_torch_save(states.state_of(model, optimizer), folder / "a.pt"))
                ours.append(timed(next, steps, None))
    disk = harness.disk_bytes(folder / "store")
    needed = sum(unique.values())
    times = [each[0] for each in theirs]
    total = sum(each[1] for each in theirs)
    later = median(ours[1:]), median(times[1:])
    harness.show(
        f"{TRIALS} trials train a head on a frozen DistilBERT-sized backbone, with {STEPS} "
        f"checkpoints each. Their distinct tensors take {needed / MIB:,.0f} MiB.",
        [
            "",
            "Durable",
            "Disk, MiB",
            "Times the distinct bytes",
            "First save, ms",
            "Later saves, ms",
        ],
        [
            [name, durable, f"{size / MIB:,.0f}", f"{size / needed:.2f}", ms(first), ms(rest)]
            for name, durable, size, first, rest in [
                ("**trialstore**", "yes", disk, ours[0], later[0]),
                ("`torch.save`", "no", total, times[0], later[1]),
            ]
        ],
    )
    return [
        at_most("Frozen backbone: disk", disk / needed, 1.1, "the unique bytes"),
        at_least(
            "Frozen backbone: later saves", later[1] / later[0], 4, "faster than `torch.save`"
        ),
    ]


def wholly_changing(size, folder):
    model, optimizer = states.transformer(size)
    rounds = states.ROUNDS[size]
    experiment = trialstore.Store(folder).experiment("a", "b", keep_last=rounds + 1)
    storage = trialstore.FileStateStorage(folder / "standalone")

    def standalone():
        return timed(lambda: storage.save(time.time_ns(), states.state_of(model, optimizer)))

    def train():
        harness.rest(states.mebibytes(states.state_of(model, optimizer)))
        states.train_a_step(model, optimizer)

    with experiment.trial(0).run() as run:
        run.track(model=model, optimizer=optimizer)
        steps = iter(run.steps(rounds + 1))
        next(steps)
        contenders = {CHECKPOINT: partial(timed, next, steps, None), STANDALONE: standalone}
        return harness.race(contenders, rounds, train)


def main():
    with harness.scratch() as folder:
        targets = frozen_backbone(folder)
    medians = {}
    for size in states.TRANSFORMERS:
        with harness.scratch() as folder:
            medians[size] = wholly_changing(size, folder)
    caption = (
        "Every tensor changes at every step. A checkpoint also holds the RNGs and the history."
    )
    harness.show_times(caption, medians, STANDALONE)
    # The smallest state has no tensor large enough to be considered for sharing.
    for size in states.MEDIUM, states.LARGE:
        ratio = medians[size][CHECKPOINT] / medians[size][STANDALONE]
        targets.append(at_most(f"Wholly changing checkpoint, {size}", ratio, 1.1, STANDALONE))
    return targets


if __name__ == "__main__":
    harness.show_targets(main())
