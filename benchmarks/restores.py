"""Restores into a model that exists, and into a new optimizer, from a warm cache."""

from functools import partial

import torch
from safetensors.torch import load_file, save_file

import trialstore
from benchmarks import harness, peers, states
from benchmarks.harness import at_most, timed

RESTORE = "**`checkpoint.restore(model=m)`**"
RESTORE_PART = "**the same, from a checkpoint that holds the optimizer too**"
RESTORE_BOTH = "**`checkpoint.restore(model=m, optimizer=o)`**"
RESUME = "**a whole resume**: claim the trial, restore both and the RNGs, release it"
SAFETENSORS = "safetensors copied in"


def run_one_step(trial, **objects):
    """The first call saves step 1. A later one restores it, and has nothing left to do."""
    with trial.run() as run:
        run.track(**objects)
        for _ in run.steps(1):
            pass


def contenders(size, folder):
    model, optimizer = states.transformer(size)
    state = states.state_of(model, optimizer)
    experiment = trialstore.Store(folder).experiment("a", "b")
    run_one_step(alone := experiment.trial("model"), model=model)
    run_one_step(both := experiment.trial("both"), model=model, optimizer=optimizer)
    torch.save(state["model"], folder / "model.pt")
    torch.save(state, folder / "both.pt")
    save_file(state["model"], folder / "model.safetensors")
    save_file(states.flat(state["optimizer"]["state"]), folder / "optimizer.safetensors")
    harness.sync(*harness.files_in(folder))

    def model_by_safetensors():
        model.load_state_dict(load_file(folder / "model.safetensors"))

    def both_by_safetensors(optimizer):
        model_by_safetensors()
        moments = {}
        # An optimizer keeps the tensors it is given, so they can't stay mapped.
        for name, tensor in peers.load_safetensors(folder / "optimizer.safetensors").items():
            index, key = name.split(".")
            moments.setdefault(int(index), {})[key] = tensor
        optimizer.load_state_dict({**state["optimizer"], "state": moments})

    def both_by_torch(optimizer):
        loaded = torch.load(folder / "both.pt")
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])

    def with_new_optimizer(restore):
        return lambda: timed(restore, optimizer=torch.optim.AdamW(model.parameters()))

    of_model = alone.checkpoints()[0]
    of_both = both.checkpoints()[0]
    return {
        RESTORE: partial(timed, of_model.restore, model=model),
        RESTORE_PART: partial(timed, of_both.restore, model=model),
        SAFETENSORS: partial(timed, model_by_safetensors),
        "`torch.load` copied in": partial(
            timed, lambda: model.load_state_dict(torch.load(folder / "model.pt"))
        ),
    }, {
        RESTORE_BOTH: with_new_optimizer(partial(of_both.restore, model=model)),
        RESUME: with_new_optimizer(partial(run_one_step, both, model=model)),
        SAFETENSORS: with_new_optimizer(both_by_safetensors),
        "`torch.load` copied in": with_new_optimizer(both_by_torch),
    }


def main():
    models = {}
    wholes = {}
    for size in states.TRANSFORMERS:
        with harness.scratch() as folder:
            of_model, of_both = contenders(size, folder)
            models[size] = harness.race(of_model, states.ROUNDS[size])
            wholes[size] = harness.race(of_both, states.ROUNDS[size])
    note = "Only trialstore verifies."
    harness.show_times(f"The model alone: a third of the state. {note}", models, SAFETENSORS)
    harness.show_times(f"The model and a new AdamW. {note}", wholes, SAFETENSORS)
    goals = [
        ("Verified restore of the model alone", RESTORE_PART, models, states.LARGE, 1.75),
        ("Whole resume", RESUME, wholes, states.MEDIUM, 1.3),
        ("Whole resume", RESUME, wholes, states.LARGE, 1.3),
    ]
    return [
        at_most(f"{what}, {size}", t[size][name] / t[size][SAFETENSORS], most, SAFETENSORS)
        for what, name, t, size, most in goals
    ]


if __name__ == "__main__":
    harness.show_targets(main())
