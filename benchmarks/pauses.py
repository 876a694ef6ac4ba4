"""One pause and one resume of a 1 MiB trial, through `optimize` with ASHA and the default study.

The clock runs from the end of a step that pauses to the start of the next step trained, where that
belongs to a resumed trial. It covers the checkpoint, both records, Optuna, the load and the
restore. The model is built once, so building it is not counted.
"""

import time
from statistics import median

import optuna
import torch

import trialstore
from benchmarks import harness, states
from benchmarks.harness import ms, timed


def save_and_load(state, path):
    torch.save(state, path)
    return torch.load(path)


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    model, optimizer = states.transformer(states.SMALL)
    ours = []
    theirs = []
    step_ended = None

    def objective(trial, run):
        nonlocal step_ended
        # Each trial is worse than all before it, so it has to wait at every rung.
        loss = int(run.trial.id) + trial.suggest_float("x", 0, 1) * trial.suggest_float("y", 0, 1)
        run.track(model=model, optimizer=optimizer)
        resumed_from = run.step if run.resumed else None
        for step in run.steps(16):
            if step - 1 == resumed_from and step_ended is not None:
                ours.append(time.perf_counter() - step_ended)
                theirs.append(timed(save_and_load, states.state_of(model, optimizer), path))
                path.unlink()
            states.train_a_step(model, optimizer)
            run.report(loss)
            step_ended = time.perf_counter()
        step_ended = None  # a trial that completes is no pause
        return run.value

    with harness.scratch() as folder:
        path = folder / "a.pt"
        experiment = trialstore.Store(folder / "store").experiment("a", "b")
        harness.settle_heap()
        scheduler = trialstore.ASHA(reduction_factor=2)
        trialstore.optimize(
            objective, experiment, n_trials=64, scheduler=scheduler, seed=0, progress=False
        )
    ratio = median(ours) / median(theirs)
    peer = "`torch.save` + `torch.load`"
    harness.show(
        f"A 1 MiB trial; medians of {len(ours)}.",
        ["", "ms", "Ratio"],
        [
            ["**pause and resume through `optimize`**", ms(median(ours)), f"{ratio:.2f}"],
            [peer, ms(median(theirs)), "1.00"],
        ],
    )
    return [harness.at_most("Pause and resume, 1 MiB", ratio, 5, peer)]


if __name__ == "__main__":
    harness.show_targets(main())
