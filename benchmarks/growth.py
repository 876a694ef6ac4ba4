"""Costs that could grow faster than a search: a disk budget, PBT, deletions, and a second call.

The trials under a budget that is far off take one step. Those searches share one experiment, in
turns, and are timed from their second trial's end to their last's. PBT's sizes come from a fresh
process for each length. Each tenfold row is the CPU time of one whole job, at two sizes.
"""

import random
import time
import tracemalloc

import optuna
import torch

import trialstore
from benchmarks import harness
from benchmarks.harness import at_most

SIZES = (100, 1000, 4000)
WINDOW = 12
ROUNDS = 3
POPULATION = 8
INTERVAL = 5
GENERATIONS = (10, 100)
TRIALS = (100, 1000)
WEIGHTS = 16 * 1024  # floats in a checkpoint, under a budget that is reached
FREE = "no budget"
HELD = "**`max_bytes` never reached**"


def trains(steps):
    def objective(trial, run):
        trial.suggest_float("x", 0, 1)
        for step in run.steps(steps):  # no two trials tie, so PBT forks in every generation
            run.report(random.Random(f"{run.trial.id} {step}").random())
        return run.value

    return objective


def search(experiment, steps, **options):
    study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler())
    trialstore.optimize(trains(steps), experiment, study=study, progress=False, **options)


def budget(folder):
    experiment = trialstore.Store(folder).experiment("a", "budget")
    medians = {}
    total = 0

    def turn(max_bytes):
        nonlocal total
        total = total + WINDOW
        ends = []
        callbacks = [lambda *_: ends.append(time.process_time())]
        search(experiment, 1, n_trials=total, max_bytes=max_bytes, callbacks=callbacks)
        return (ends[-1] - ends[1]) / (WINDOW - 2)

    for size in SIZES:
        total = size - WINDOW * (ROUNDS + 1)
        search(experiment, 1, n_trials=total)
        contenders = {HELD: lambda: turn("1TB"), FREE: lambda: turn(None)}
        medians[f"{size:,} trials"] = harness.race(contenders, ROUNDS)
    harness.show_times("CPU time for a trial.", medians, FREE)
    return [
        at_most(f"A trial under max_bytes, at {name}", each[HELD] / each[FREE], 1.5, FREE)
        for name, each in medians.items()
    ]


def pbt(folder, generations):
    """The bytes of the bookkeeping and of the records, and the worker's memory at its last stop."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    store = trialstore.Store(folder)
    memory = {}
    options = {"n_trials": POPULATION, "scheduler": trialstore.PBT(INTERVAL, "x"), "seed": 0}
    search(store.experiment("a", "warm"), 2 * INTERVAL, **options)
    experiment = store.experiment("a", f"pbt-{generations}")
    steps = generations * INTERVAL
    search(experiment, steps - 1, **options)
    # Tracing is slow, so it is a second worker's, which reads all and trains one more step.
    experiment.top(1)[0].enqueue()
    tracemalloc.start()
    callbacks = [lambda *_: memory.update(now=tracemalloc.get_traced_memory()[0])]
    search(experiment, steps, callbacks=callbacks, **options)
    bookkeeping = harness.files_in(experiment.path / ".trialstore")
    return {
        "The study and other bookkeeping": sum(path.stat().st_size for path in bookkeeping),
        "The trials' records": sum(p.stat().st_size for p in experiment.path.glob("*/meta.json")),
        "A worker's memory": memory["now"],
    }


def generations(folder):
    short, long = (harness.in_fresh_process(pbt, folder / str(n), n) for n in GENERATIONS)
    growth = {name: long[name] / short[name] for name in short}
    harness.show(
        f"PBT with {POPULATION} trials, and {INTERVAL} steps in a generation. Sizes in KiB.",
        ["", *(f"{n} generations" for n in GENERATIONS), "Growth"],
        [[n, short[n] // 1024, long[n] // 1024, f"{growth[n]:.1f}"] for n in short],
    )
    return [at_most(f"PBT: {n.lower()}", growth[n], 12, "at a tenth the length") for n in growth]


def cpu_of(call, *arguments, **options):
    harness.settle_heap()
    start = time.process_time()
    call(*arguments, **options)
    return time.process_time() - start


def bytes_written():
    with open("/proc/self/io") as file:
        return int(dict(line.split(": ") for line in file)["wchar"])


def at_its_budget(experiment, trials):
    """An ASHA search whose budget has room for about a tenth of its trials."""

    def objective(trial, run):
        run.state["weights"] = torch.zeros(WEIGHTS)
        return trains(3)(trial, run)

    study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler(0))
    options = {"n_trials": trials, "scheduler": trialstore.ASHA(), "max_bytes": trials * 24_000}
    seconds = cpu_of(
        trialstore.optimize, objective, experiment, study=study, progress=False, **options
    )
    return {"A search at its `max_bytes`: CPU ms": 1000 * seconds}


def of_pbt(experiment, trials):
    options = {"n_trials": POPULATION, "scheduler": trialstore.PBT(INTERVAL, "x"), "seed": 0}
    return {"PBT's steps: CPU ms": 1000 * cpu_of(search, experiment, trials // 2, **options)}


def deletions(experiment, trials):
    """Delete every fourth trial, and then open the study, which has to drop them."""

    def delete():
        for trial in experiment.trials()[::4]:
            trial.delete()
        trialstore.open_study(experiment)

    search(experiment, 1, n_trials=trials)
    before = bytes_written()
    seconds = cpu_of(delete)
    return {
        "Deleting a quarter: CPU ms": 1000 * seconds,
        "Deleting a quarter: KiB written": (bytes_written() - before) / 1024,
    }


def tenfold(folder, jobs=(at_its_budget, of_pbt, deletions)):
    store = trialstore.Store(folder)
    small, large = {}, {}
    for job in jobs:
        job(store.experiment(job.__name__, "warm"), 20)
        for costs, trials in zip((small, large), TRIALS, strict=True):
            costs.update(job(store.experiment(job.__name__, str(trials)), trials))
    growth = {name: large[name] / small[name] for name in small}
    harness.show(
        f"{TRIALS[0]} and {TRIALS[1]:,} trials. For PBT, half as many steps.",
        ["", "Small", "Ten times that", "Growth"],
        [[n, f"{small[n]:.0f}", f"{large[n]:.0f}", f"{growth[n]:.1f}"] for n in small],
    )
    return [at_most(name, growth[name], 12, "at a tenth the size") for name in growth]


def again(folder):
    experiment = trialstore.Store(folder).experiment("a", "again")
    options = {"n_trials": 9, "n_jobs": 2, "scheduler": trialstore.ASHA()}
    first, second = (harness.timed(search, experiment, 3, **options) for _ in range(2))
    rows = [["The first call", harness.ms(first)], ["Again, once it is over", harness.ms(second)]]
    harness.show("A search of 9 trials on 2 workers.", ["", "ms"], rows)
    return [at_most("A finished search, run again", second / first, 0.05, "its first call")]


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with harness.scratch() as folder:
        return [
            *again(folder / "a"),
            *generations(folder / "b"),
            *budget(folder / "c"),
            *tenfold(folder / "d"),
        ]


if __name__ == "__main__":
    harness.show_targets(main())
