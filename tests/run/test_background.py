import errno
import json
import os
import threading
from contextlib import nullcontext

import pytest
import torch

from tests.helpers.faults import before_each_background_write
from tests.helpers.training import Box, count, counted, experiment_at, kept


def test_background_saves_give_the_same_checkpoints(store):
    trial = store.experiment("t", "e", background=True).trial(0)
    assert count(trial, 6, [5, 1, 9, 8, 7, 6], pause_at=3) == [1, 2, 3]
    count(trial, 6, [5, 1, 9, 8, 7, 6])
    assert [counted(trial, step) for step in kept(trial)] == kept(trial) == [2, 5, 6]


def test_training_goes_on_during_a_write_and_does_not_reach_it(tmp_path, monkeypatch):
    trial, trained_on, order = (
        experiment_at(tmp_path, background=True).trial(0),
        threading.Event(),
        [],
    )
    before_each_background_write(
        monkeypatch, lambda step: order.append((step, trained_on.wait(60)))
    )
    with trial.run() as run:
        run.track(box=(box := Box(torch.zeros(()))))
        for step in run.steps(3):
            box.value += 1
            if step == 2:
                assert not (trial.path / "step-000001.state").exists()
                trained_on.set()
                assert counted(trial) == 1
    assert order == [(1, True), (2, True), (3, True)]


@pytest.mark.parametrize("ending", ["complete", "paused", "break", "failed"])
def test_every_ending_waits_for_the_write(tmp_path, monkeypatch, ending):
    trial, seen = experiment_at(tmp_path, background=True).trial(0), []

    def note_status(step):
        seen.append(json.loads((trial.path / "meta.json").read_text())["trialstore"]["status"])

    before_each_background_write(monkeypatch, note_status)
    with pytest.raises(KeyError) if ending == "failed" else nullcontext(), trial.run() as run:
        for step in run.steps(2 if ending == "complete" else 3):
            if (step, ending) == (2, "paused"):
                run.pause()
            if (step, ending) == (2, "break"):
                break
            if step == 3:
                raise KeyError
    assert "step-000002.state" in os.listdir(trial.path)
    assert seen == ["running", "running"]


@pytest.mark.parametrize(("bad", "calls"), [(2, ["report"]), (3, [])])
def test_a_failed_write_reaches_the_runs_next_call(tmp_path, monkeypatch, bad, calls):
    def fail(step):
        if step == bad:
            raise OSError(errno.EIO, "the disk is failing")

    trial, raised_in = experiment_at(tmp_path, background=True).trial(0), []
    before_each_background_write(monkeypatch, fail)
    with pytest.raises(OSError, match="failing"), trial.run() as run:
        for _ in run.steps(3):
            trial.checkpoints()  # which waits for the write
            raised_in.append("report")
            run.report(1)
            raised_in.pop()
    assert (raised_in, trial.status, trial.step) == (calls, "interrupted", bad - 1)
