"""Stores with known contents, for the tests of usage, collection and the command line."""

import io
import json
import os
import signal
import subprocess
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import NamedTuple

import pytest
import torch

import trialstore
from tests.helpers import processes
from trialstore._backends.posix import atomic
from trialstore._cli import main

FROZEN_BYTES = 256 * 1024


class Model:
    """Its weights equal the step, so any checkpoint can be checked on its own."""

    def __init__(self, frozen=False):
        self.tensors = {"weights": torch.zeros(4096)}
        if frozen:
            self.tensors["backbone"] = torch.arange(FROZEN_BYTES // 4, dtype=torch.float32)

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = dict(tensors)

    def advance(self, step):
        assert self.tensors["weights"].eq(step - 1).all()
        self.tensors["weights"] += 1


def train(trial, values, end="complete", frozen=False):
    """Go on to step len(values), and end with that status."""
    import optuna

    model = Model(frozen)
    ending = {"failed": RuntimeError("boom"), "pruned": optuna.TrialPruned()}.get(end)
    with suppress(type(ending) if ending else ()), trial.run() as run:
        run.track(model=model)
        for step in run.steps(len(values) + (end == "paused")):
            model.advance(step)
            run.report(values[step - 1])
            if end == "paused" and step == len(values):
                run.pause()
        if ending:
            raise ending
    assert trial.status == end
    return trial


def amend(trial, **fields):
    """Edit its record by hand, as the format allows. A dict is merged into the one there."""
    path = trial.path / "meta.json"
    stored = json.loads(path.read_text())
    record = stored["trialstore"]
    record.pop("checksum", None)
    for name, value in fields.items():
        record[name] = {**(record[name] or {}), **value} if isinstance(value, dict) else value
    path.write_text(json.dumps(stored))


def kept(experiment):
    return {t.id: [c.step for c in t.checkpoints()] for t in experiment.trials()}


def du(path):
    return int(subprocess.check_output(["du", "-s", "--block-size=1", path]).split()[0])


def contents(path):
    """Everything that a change under `path` would alter."""
    found = [path, *path.rglob("*")]
    return {str(p): (s.st_ino, s.st_size, s.st_mtime_ns) for p in found for s in [p.lstat()]}


def flip(path, offset=-1):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def _die_writing(paths):
    if not paths:
        os.kill(os.getpid(), signal.SIGKILL)
    with atomic.publishing(str(paths[0])) as fd:
        os.write(fd, bytes(50_000))
        _die_writing(paths[1:])


def strand(*folders):
    """Leave the staging file of a killed writer in each folder."""
    assert processes.call(_die_writing, [f / "unborn.state" for f in folders]) == -signal.SIGKILL
    return [each for folder in folders for each in folder.glob("*.tmp")]


def _die_in_step_3(root, trial_id):
    model = Model(frozen=True)
    with trialstore.Store(root).experiment("task", "exp").trial(trial_id).run() as run:
        run.track(model=model)
        for step in run.steps(3):
            model.advance(step)
            run.report(100 - step)
            if step == 3:
                os.kill(os.getpid(), signal.SIGKILL)


def interrupt(root, trial_id):
    """Leave task/exp a trial whose owner was killed after step 2."""
    assert processes.call(_die_in_step_3, root, trial_id) == -signal.SIGKILL


class Result(NamedTuple):
    out: str
    err: str


def cli(*arguments, code=0):
    """Run a command in this process, and check its exit code."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    out.seek(0), err.seek(0)
    result = Result(out.read(), err.read())
    assert ended.value.code == code, result
    return result


def cli_json(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code).out, parse_constant=pytest.fail)
