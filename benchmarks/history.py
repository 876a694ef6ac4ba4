"""A step's time and a checkpoint's size, early and late in a run that trains nothing.

The two runs take turns, a stretch of steps each, so that both meet the same disk.
"""

import time
from functools import partial

import torch

import trialstore
from benchmarks import harness

EARLY = 100
LATE = 10_000
STRETCH = 50
ROUNDS = 9


def _report(run):
    run.report(1 / run.step, accuracy=1 - 1 / run.step)


def _stretch(folder, names, start):
    """Mean seconds for a step, over one that folds a segment and those up to the next."""
    trial = trialstore.Store(folder).experiment("a", "b").trial(start).fork(next(names))
    with trial.run() as run:
        run.track(model=torch.nn.Linear(8, 8))
        for step in run.steps(start + STRETCH + 2):
            if step == start + 2:
                began = time.perf_counter()
            ended = time.perf_counter()
            _report(run)
    return (ended - began) / STRETCH


def main():
    with harness.scratch() as folder:
        experiment = trialstore.Store(folder).experiment("a", "b")
        sizes = {}
        for n in (EARLY, LATE):
            with experiment.trial(n).run() as run:
                run.track(model=torch.nn.Linear(8, 8))
                for _ in run.steps(n):
                    _report(run)
            sizes[n] = run.trial.checkpoints()[-1].path.stat().st_size
        names = (f"fork-{number}" for number in range(2 * (ROUNDS + 1)))
        times = harness.race({n: partial(_stretch, folder, names, n) for n in sizes}, ROUNDS)
    harness.show(
        "A step that reports two numbers and saves a tiny model.",
        ["At step", "Median ms", "Checkpoint, bytes"],
        [[f"{n:,}", harness.ms(times[n]), f"{sizes[n]:,}"] for n in sizes],
    )
    than = f"that at step {EARLY}"
    return [
        harness.at_most(f"A step's time at step {LATE:,}", times[LATE] / times[EARLY], 1.3, than),
        harness.at_most(f"A checkpoint at step {LATE:,}", sizes[LATE] / sizes[EARLY], 1.3, than),
    ]


if __name__ == "__main__":
    harness.show_targets(main())
