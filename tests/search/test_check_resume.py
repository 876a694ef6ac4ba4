"""check_resume tells an exact resume from one that is not, and both from training that varies."""

import itertools
import os
import signal
import sys
import tempfile
import threading
import time

import pytest
import torch
from torch import nn

import trialstore
from tests.helpers import processes
from tests.helpers.resuming import descend, small_model
from trialstore._check import processes as checking

CALLS = []


@pytest.fixture
def quickly(monkeypatch):
    """Fork the processes from the tests' server, which spares each the import of torch."""
    monkeypatch.setattr(checking, "get_context", lambda name: processes.context)
    monkeypatch.setattr(checking, "_SLOW_TO_IMPORT", ())


def _objective(body, steps=9):
    """`body(run, model, optimizer)` returns the function that trains a step."""

    def objective(trial, run):
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 0.01, 0.1))
        run.track(model=model, optimizer=optimizer)
        one_step = body(run, model, optimizer)
        for step in run.steps(steps):
            run.report(one_step(step))
        return run.value

    return objective


def _plain(run, model, optimizer):
    return lambda step: descend(model, optimizer)


def _count_call():
    CALLS.append(1)
    return len(CALLS)


def test_fresh_processes_catch_state_in_a_module_and_nothing_is_left(tmp_path, monkeypatch):
    def objective(trial, run):
        for _ in run.steps(9):
            run.report(_count_call())

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(checking, "_SLOW_TO_IMPORT", ())  # which other tests have imported
    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state()
    check = trialstore.check_resume(objective, steps=2)
    assert (check.deterministic, check.exact, check.step) == (True, False, 2)
    assert check.differences == ["run.report/value"]
    assert "run.report/value: 2.0 against 1.0" in str(check)
    assert os.listdir(tmp_path) == CALLS == [] and torch.equal(torch.get_rng_state(), before)


def test_an_exact_objective_passes_with_the_params_given(quickly):
    def body(run, model, optimizer):
        assert optimizer.defaults["lr"] == 0.05
        return _plain(run, model, optimizer)

    with pytest.warns(trialstore.TrialStoreWarning, match="'rate'.* did not suggest"):
        check = trialstore.check_resume(_objective(body, 3), params={"lr": 0.05, "rate": 1})
    assert (check.deterministic, check.exact, check.step, check.differences) == (1, 1, None, [])
    assert check and "exact: 3 steps" in str(check)


@pytest.mark.parametrize("gpus", [0, 1])
def test_an_objective_that_owns_its_loop_is_checked(quickly, monkeypatch, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)  # then no process is forked

    def objective(trial, run):
        verdict, seen = run.start(), 0
        while verdict is trialstore.Verdict.CONTINUE:
            run.begin_step()
            run.state["seen"] = seen = seen + 1
            verdict = run.end_step()

    check = trialstore.check_resume(objective, steps=2)
    assert check.differences == ["run.state/seen"]
    assert "The variable seen is 2, but 1 after a resume" in str(check)


class _Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.randn(4)


def _random_workers(run, model, optimizer):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(_Augmented(), num_workers=1, multiprocessing_context="fork")
    run.track(loader=loader)
    batches = (x for _ in itertools.count() for x in loader)
    return lambda step: descend(model, optimizer, next(batches))


STALE = 0


def _global_counter(run, model, optimizer):
    def one_step(step):
        global STALE
        STALE += 1  # it would stop the training only much later
        return descend(model, optimizer)

    return one_step


def _shared_list(run, model, optimizer):
    return lambda step: descend(model, optimizer) * _count_call()


@pytest.mark.parametrize(
    ("body", "key"),
    [
        (_random_workers, "model/0.weight"),
        (_global_counter, "global/STALE"),
        (_shared_list, "run.report/value"),
    ],
)
def test_each_silent_set_up_is_caught(quickly, body, key):
    check = trialstore.check_resume(_objective(body), steps=2)
    assert (check.deterministic, check.exact, check.step) == (True, False, 2)
    assert key in check.differences and "At step 2" in str(check)


def test_variables_and_the_returned_value_are_compared(quickly):
    def with_a_variable(trial):
        total = 0.0
        for _ in trialstore.loop(range(50)):
            total += _count_call()
        return total

    def with_the_result_alone(trial):
        for epoch in trialstore.loop(range(50)):
            _count_call()
            trial.report(epoch, epoch)
        return _count_call()

    check = trialstore.check_resume(with_a_variable, steps=2)
    assert (check.exact, check.differences) == (False, ["variable/total"])
    check = trialstore.check_resume(with_the_result_alone, steps=2)
    assert (check.exact, check.differences) == (False, ["return"])
    assert "return: 3 against 1" in str(check)


def test_each_fold_is_tried_and_a_time_in_a_variable_is_no_fault(quickly):
    def objective(trial):
        scores, began = [], time.time()
        for _ in range(2):
            model = small_model()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for epoch in trialstore.loop(range(50)):
                trial.report(loss := descend(model, optimizer), epoch)
                began = max(began, time.time())
            scores.append(loss)
        return sum(scores)

    check = trialstore.check_resume(objective, steps=2)
    assert check.exact and "4 steps" in str(check) and "returns" in str(check)
    assert "Only these 4 steps" in str(check) and "too: began." in str(check)


def test_steps_that_change_nothing_show_nothing(quickly):
    def objective(trial):
        for epoch in trialstore.loop(range(50)):
            if epoch > 10:
                late = _count_call()
        return late

    check = trialstore.check_resume(objective, steps=2)
    assert (check.deterministic, check.exact, check.step) == (True, False, None)
    assert "no telling" in str(check) and "2 steps of the loop's 50" in str(check)


def test_training_that_varies_is_told_apart(quickly):
    def body(run, model, optimizer):
        return lambda step: run.report(clock=time.time()) or descend(model, optimizer)

    check = trialstore.check_resume(_objective(body), steps=2)
    assert (check.deterministic, check.exact, check.step) == (False, False, 1)
    assert check.differences == ["run.report/clock"] and "All else agrees" in str(check)


def test_a_resume_that_fails_is_a_finding(quickly):
    def body(run, model, optimizer):
        return lambda step: model.add_module(f"head{step}", nn.Linear(1, 1))

    check = trialstore.check_resume(_objective(body), steps=2)
    assert (check.deterministic, check.exact, check.step) == (True, False, 2)
    assert "LostStateError" in str(check) and "run.step" in str(check)


@pytest.mark.parametrize(
    ("objective", "kind", "text"),
    [
        (lambda trial, run: 1 / 0, ZeroDivisionError, "by zero"),
        (lambda trial, run: 1.0, trialstore.MisuseError, "trained 0"),
        (lambda trial, run: os._exit(3), trialstore.TrialStoreError, "exit code 3"),
        (lambda trial, run, lock=threading.Lock(): 1, trialstore.MisuseError, "pickled"),  # noqa: B008
    ],
)
def test_an_objective_that_cannot_be_checked_raises(quickly, objective, kind, text):
    with pytest.raises(kind, match=text):
        trialstore.check_resume(objective)


def _check_ignoring_sigchld(devices, how):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    torch.cuda.device_count, torch.xpu.device_count = lambda: devices, lambda: 0
    with pytest.raises(trialstore.TrialStoreError, match=how):
        trialstore.check_resume(lambda trial, run: os._exit(3))


@pytest.mark.parametrize("devices", [0, 1])
def test_a_check_ends_though_the_kernel_reaps_its_processes(devices):
    # Only a server that forks is left to tell how the objective's process ended.
    how = "exit code 3" if sys.platform == "linux" and not devices else "an unknown exit code"
    assert processes.call(_check_ignoring_sigchld, devices, how) == 0
