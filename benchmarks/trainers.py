"""What an adapter adds to an epoch, checkpoint apart.

Two whole epochs differ by more than that from noise alone. So the clock runs inside the adapter's
wrappers, and stops while they call the trainer. Their work does not grow with the model's, so the
model is tiny.
"""

import statistics
import warnings
from itertools import pairwise
from unittest.mock import patch

from torch.utils.data import DataLoader

import trialstore
from benchmarks import harness
from benchmarks.overhead import Ledger
from tests.helpers import hugging, lit
from trialstore._adapters.patches import Patches
from trialstore.transformers._batches import Batches

BATCHES = 50
EPOCHS = 12
ADAPTER = "adapter"
TRAINER = "trainer"


def lightning(run, tick):
    trainer, module, data = lit.build(
        data=lambda: {**lit.loaders(), "train_dataloaders": DataLoader(lit.Noisy(BATCHES * 2), 2)},
        callbacks=lambda: [lit.hook(on_train_epoch_start=tick)],
        max_epochs=EPOCHS,
        enable_checkpointing=False,
    )
    trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)


def transformers(run, tick):
    parts = {
        "train_dataset": hugging.rows(BATCHES),
        # The worst case: on_step_end may ask for an evaluation, so each fetch notes the RNGs.
        "callbacks": [hugging.hook(on_epoch_begin=tick, on_step_end=lambda: None)],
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
        trialstore.transformers.train(run, trainer, monitor="loss")


def epochs(train):
    """The median seconds of an epoch: in all, and in the adapter."""
    ledger = Ledger()
    ticks = []
    wrap = Patches.wrap
    ledger.switch(TRAINER)

    def tick(*_):
        ledger.switch(ledger.switch(TRAINER))
        ticks.append((sum(ledger.seconds.values()), ledger.seconds[ADAPTER]))

    def charged_wrap(patches, obj, name, wrapper):
        def charged(method, *arguments, **options):
            return wrapper(ledger.charging(TRAINER, method), *arguments, **options)

        wrap(patches, obj, name, ledger.charging(ADAPTER, charged))

    experiment = trialstore.Store.in_memory().experiment("bench", "trainers", save_every="1d")
    with (
        patch.object(Patches, "wrap", charged_wrap),
        patch.object(Batches, "_now", ledger.charging(ADAPTER, Batches._now)),  # at each fetch
        experiment.trial(0).run() as run,
    ):
        train(run, tick)
    return [statistics.median(b[i] - a[i] for a, b in pairwise(ticks)) for i in (0, 1)]


def main():
    warnings.filterwarnings("ignore", module="lightning")
    rows = []
    targets = []
    for train in lightning, transformers:
        (whole, own) = epochs(train)
        name = train.__name__.title()
        rows.append([name, harness.ms(whole), harness.ms(own), f"{own:.2%}"])
        targets.append(harness.at_most(f"An epoch of 1 s in {name}", 1 + own, 1.02, "plain"))
    head = ["", "The epoch", "The adapter's part", "Of an epoch of 1 s"]
    harness.show(f"An epoch of {BATCHES} batches. Median ms.", head, rows)
    return targets
