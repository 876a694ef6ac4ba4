"""An ASHA search held to a tenth of the disk that it fills without a budget.

The disk is measured in every step, by the worker that trains it.
"""

import optuna
import torch

import trialstore
from benchmarks import harness
from benchmarks.harness import MIB, at_most

TRIALS = 120
STEPS = 9


def search(n_jobs, max_bytes):
    """Peak bytes in all and outside running trials, final bytes, and whether the best loads."""
    with harness.scratch() as folder:
        experiment = trialstore.Store(folder / "root").experiment("a", "b")
        log = folder / "sizes"

        def objective(trial, run):
            x = trial.suggest_float("x", -1, 1)
            for step in run.steps(STEPS):
                run.state["weights"] = torch.full((MIB // 4,), x + step)
                run.report(x * x + 1 / step)
                usage = experiment.usage()
                with log.open("a") as file:
                    print(usage.disk_bytes, usage.by_status["running"].disk_bytes, file=file)
            return run.value

        options = {"scheduler": trialstore.ASHA(), "seed": 0, "progress": False}
        study = trialstore.optimize(
            objective, experiment, n_trials=TRIALS, n_jobs=n_jobs, max_bytes=max_bytes, **options
        )
        sizes = [[*map(int, line.split())] for line in log.read_text().splitlines()]
        best = experiment.best()
        expected = torch.full((MIB // 4,), best.trial.params["x"] + best.step)
        weights = best.load()["trialstore"]["state"]["weights"]
        return (
            max(total for total, _ in sizes),
            max(total - running for total, running in sizes),
            experiment.usage().disk_bytes,
            best.value == study.best_value and torch.equal(weights, expected),
        )


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    results = {(1, None): search(1, None)}
    budget = results[1, None][2] // 10
    results |= {(n_jobs, budget): search(n_jobs, budget) for n_jobs in (1, 2)}
    harness.show(
        f"{TRIALS} trials with 1 MiB checkpoints. Sizes in MiB.",
        ["Workers", "Budget", "Peak", "Peak, less running trials", "At the end", "Best intact"],
        [
            [
                n_jobs,
                *("none" if size is None else f"{size / MIB:.1f}" for size in (limit, *sizes)),
                "yes" if is_intact else "**no**",
            ]
            for (n_jobs, limit), (*sizes, is_intact) in results.items()
        ],
    )
    return [
        at_most(f"Peak less running trials, n_jobs={n_jobs}", result[1] / limit, 1, "the budget")
        for (n_jobs, limit), result in results.items()
        if limit is not None
    ]


if __name__ == "__main__":
    harness.show_targets(main())
