"""Train a script straight, with pauses, and as a fork.

``script(run, **settings)`` builds and tracks its objects, and returns the function that trains a
step and gives its value. A TrialStoreWarning is an error in the tests, so each also shows that no
alarm is raised.
"""

import torch
from torch import nn

import trialstore
from tests.helpers.sameness import exactly
from tests.helpers.training import seed

STEPS, PAUSE = 6, 3


def new_trials(**options):
    return trialstore.Store.in_memory("bytes", **options).experiment("t", "e").trial


def small_model(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(dtype)


def descend(model, optimizer, x=None):
    x = torch.randn(8, 4).to(next(model.parameters()).dtype) if x is None else x

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        return loss

    if isinstance(optimizer, torch.optim.LBFGS):
        return optimizer.step(closure).item()
    loss = closure()
    optimizer.step()
    return loss.item()


def train(trial, script, pauses=(), steps=STEPS, **settings):
    seed(0)
    with trial.run() as run:
        one_step = script(run, **settings)
        for step in run.steps(steps):
            run.report(one_step(step))
            if step in pauses:
                run.pause()
    return trial


def assert_resumes_exactly(script, pauses=(1, 3, 4), **options):
    trials = new_trials(**options)
    straight = train(trials("straight"), script)
    for _ in range(len(pauses) + 1):
        resumed = train(trials("resumed"), script, pauses)
    assert (resumed.status, resumed.history) == ("complete", straight.history)
    states = [trial.load() for trial in (resumed, straight)]
    for state in states:
        state["trialstore"] = state["trialstore"]["state"]
    assert exactly(states[0]) == exactly(states[1])
    return resumed


def fork_and_fresh(script, old, new):
    """The values after the fork, of a fork built with `new` and of a trial that always was."""
    trials = new_trials()
    fork = train(train(trials("parent"), script, [PAUSE], **old).fork("fork"), script, **new)
    later = range(PAUSE + 1, STEPS + 1)
    return [[t.history[s] for s in later] for t in (fork, train(trials("fresh"), script, **new))]
