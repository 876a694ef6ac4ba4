"""Two collectors in a loop beside four workers that save, load and fork, each a process."""

import random
import warnings
from collections import Counter
from contextlib import ExitStack

import torch

import trialstore
from tests.helpers import processes
from tests.helpers.stocked import FROZEN_BYTES, Model
from trialstore._cli.paths import locate
from trialstore._cli.verification import verify

WORKERS = 4


def _open(root):
    return trialstore.Store(root).experiment("task", "exp")


def _is_right(state, step):
    model, backbone = state["model"], torch.arange(FROZEN_BYTES // 4, dtype=torch.float32)
    return bool(model["weights"].eq(step).all()) and torch.equal(model["backbone"], backbone)


def _go_on(trial, steps, pause, chance):
    """Train some more steps from exactly where the trial was, and return their values."""
    start, model, values = trial.step, Model(frozen=True), []
    with trial.run() as run:
        assert run.step == start
        run.track(model=model)
        for step in run.steps(start + steps + pause):
            model.advance(step)
            values.append(chance.random())
            run.report(values[-1])
            if pause and step == start + steps:
                run.pause()
    return values


def _work(root, number, rounds, started, results):
    warnings.simplefilter("error", trialstore.TrialStoreWarning)
    experiment, chance, counts, values = _open(root), random.Random(number), Counter(), []
    started.wait(processes.PATIENCE)
    for turn in range(rounds):
        trial = experiment.trial(f"{number}-{turn}")
        values += _go_on(trial, 3, True, chance)
        assert _is_right(trial.load(), 3)
        values += _go_on(trial.fork(f"{trial.id}-own"), 2, turn % 2 == 0, chance)
        counts.update(loads=1, forks=1)
        # The others' newest trials, which are the ones being collected.
        for other in range(WORKERS):
            neighbour = experiment.trial(f"{other}-{turn}{chance.choice(['', '-own'])}")
            for checkpoint in neighbour.checkpoints()[:2]:
                try:
                    state = checkpoint.load()
                    fork = None
                    if other == (number + 1) % WORKERS:
                        fork = neighbour.fork(f"{trial.id}-at-{checkpoint.step}", checkpoint.step)
                except trialstore.StateNotFoundError:
                    counts["found gone"] += 1
                    continue
                states = [state] if fork is None else [state, fork.load()]
                assert all(_is_right(each, checkpoint.step) for each in states)
                counts.update(loads=len(states), forks=int(fork is not None))
        values += _go_on(trial, 2, False, chance)
    results.put((counts + Counter(saves=len(values)), min(values)))


def _collect(root, limit, started, done, results):
    warnings.simplefilter("error", trialstore.TrialStoreWarning)
    store, counts = trialstore.Store(root), Counter()
    started.wait(processes.PATIENCE)
    while True:
        is_last = done.is_set()
        counts.update(collections=1, deleted=len(store.gc(**limit).removed))
        assert not verify(locate(str(root)), lambda done, total: None).damaged
        if is_last:
            return results.put((counts, 1))


def collect_beside_workers(root, rounds):
    """Raises at any error, wrong read or trial that can't resume. Returns what was done."""
    experiment, context = _open(root), processes.context
    started, done, results = context.Barrier(WORKERS + 2), context.Event(), context.SimpleQueue()
    with ExitStack() as stack:

        def start(function, *arguments):
            return stack.enter_context(processes.child(function, root, *arguments, results))

        workers = [start(_work, number, rounds, started) for number in range(WORKERS)]
        collectors = [start(_collect, {limit: 0}, started, done) for limit in ("ttl", "max_bytes")]
        for worker in workers:
            worker.join()
        done.set()
        assert [processes.finish(each) for each in workers + collectors] == [0] * (WORKERS + 2)
        counts, lowest = zip(*(results.get() for _ in range(WORKERS + 2)), strict=True)
    total, best = sum(counts, Counter()), experiment.best()
    assert best.value == min(lowest) and _is_right(best.load(), best.step)
    for trial in experiment.trials():
        assert trial.status in ("paused", "complete")
        if trial.status == "paused":
            total["resumed afterwards"] += len(_go_on(trial, 1, False, random.Random(0)))
    return total
