"""What an adapter adds to an epoch, checkpoint apart.

The adapter's work does not grow with the model's, so the model is tiny, which keeps the noise below
the difference. The figure is CPU time, as a share of an epoch that takes one second.
"""

import statistics
import time
import warnings
from functools import partial
from itertools import pairwise

from torch.utils.data import DataLoader

import trialstore
from benchmarks import harness
from tests.helpers import hugging, lit

BATCHES, EPOCHS, ROUNDS = 50, 6, 5


def lightning(run, tick):
    trainer, module, data = lit.build(
        data=lambda: {**lit.loaders(), "train_dataloaders": DataLoader(lit.Noisy(BATCHES * 2), 2)},
        callbacks=lambda: [lit.hook(on_train_epoch_start=tick)],
        max_epochs=EPOCHS,
        enable_checkpointing=False,
    )
    if run is None:
        trainer.fit(module, **data)
    else:
        trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)


def transformers(run, tick):
    parts = {
        "train_dataset": hugging.rows(BATCHES),
        "callbacks": [hugging.hook(on_epoch_begin=tick)],
    }
    with harness.scratch() as folder:
        trainer = hugging.build(
            folder,
            parts=parts.copy,
            per_device_train_batch_size=1,
            num_train_epochs=EPOCHS,
            eval_strategy="epoch",
            save_strategy="no",
        )
        if run is None:
            trainer.train()
        else:
            trialstore.transformers.train(run, trainer, monitor="loss")


def epoch(train, adapted):
    ticks = []

    def tick(*_):
        ticks.append(time.process_time())

    if adapted:
        experiment = trialstore.Store.in_memory().experiment("bench", "trainers", save_every="1d")
        with experiment.trial(0).run() as run:
            train(run, tick)
    else:
        train(None, tick)
    return statistics.median(end - start for start, end in pairwise(ticks))


def main():
    warnings.filterwarnings("ignore", module="lightning")
    rows, targets = [], []
    for train in lightning, transformers:
        contenders = {adapted: partial(epoch, train, adapted) for adapted in (False, True)}
        times, name = harness.race(contenders, ROUNDS), train.__name__.title()
        added = times[True] - times[False]
        rows.append([name, harness.ms(times[False]), harness.ms(times[True]), f"{added:+.1%}"])
        targets.append(harness.at_most(f"An epoch of 1 s in {name}", 1 + added, 1.02, "plain"))
    head = ["", "Plain", "With the adapter", "Of an epoch of 1 s"]
    harness.show(f"An epoch of {BATCHES} batches. Median ms of CPU time.", head, rows)
    return targets
