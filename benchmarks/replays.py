"""Search a table with Optuna's pruners or with `optimize`. Each returns the loss of every step.

With several workers every step takes the same time, so the workers end their steps in turn.
"""

import threading
from collections import deque
from contextlib import suppress

import joblib
import optuna

import trialstore
from benchmarks.curves import Replay


def with_pruner(pruner, table, seed, workers, steps):
    replay = Replay(table, steps)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(sampler=sampler, pruner=pruner)

    def worker():
        while True:
            trial = study.ask()
            curve = replay.curve(trial)
            for step, loss in enumerate(curve, 1):
                yield
                replay.train(loss)
                trial.report(loss, step)
                if step == len(curve):
                    study.tell(trial, loss)
                elif trial.should_prune():
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    break

    crew = [worker() for _ in range(workers)]
    while not replay.is_over():
        for each in crew:
            next(each)
    return replay.result()


class _Spent(Exception):
    pass


class _Turns:
    """A step ends once every worker is in one, the oldest first."""

    def __init__(self, workers):
        self._workers = workers
        self._queue = deque()
        self._changed = threading.Condition()

    def wait(self):
        me = threading.get_ident()
        with self._changed:
            self._queue.append(me)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: len(self._queue) >= self._workers and self._queue[0] == me
            )
            self._queue.popleft()
            self._changed.notify_all()

    def end(self):
        with self._changed:
            self._workers = 0
            self._changed.notify_all()


def with_scheduler(scheduler, table, seed, workers, steps):
    replay = Replay(table, steps)
    turns = _Turns(workers)

    def objective(trial):
        curve = replay.curve(trial)
        # A short training stops early, so the scheduler does not know its length beforehand.
        for step in trialstore.loop(range(table.curves.shape[1])):
            turns.wait()
            if replay.is_over():
                turns.end()
                raise _Spent
            replay.train(curve[step])
            trial.report(curve[step], step)
            if step + 1 == len(curve):
                break
        return curve[-1]

    experiment = trialstore.Store.in_memory().experiment("curves", "replay", save_every=3600)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    # Cut off well short of its budget, so that every step so far is as in a longer search.
    budget = steps + 10 * table.curves.shape[1]
    options = {"step_budget": budget, "n_jobs": workers, "seed": seed, "progress": False}
    with suppress(_Spent), joblib.parallel_config("threading"):
        trialstore.optimize(objective, experiment, scheduler=scheduler, study=study, **options)
    return replay.result()
