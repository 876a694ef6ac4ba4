"""The adapters in processes of their own: the examples under kill -9, and check_resume."""

import importlib
import multiprocessing
import os
import signal
import warnings
from functools import partial

import pytest
import torch

import trialstore
from tests.helpers.sameness import exactly
from trialstore._check import processes as checking

EXAMPLES = {
    "lightning_digits": {"rates": (1e-3, 1e-2), "dropouts": (0.3,), "epochs": 2},
    "lora": {"rates": (1e-2,), "per_package": 4, "epochs": 2},
}
forking = multiprocessing.get_context("fork")  # so that each trainer is imported once


def _search(name, folder, dies):
    def end_step(run, **options):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return saving(run, **options)

    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    if dies:
        saving, trialstore.Run.end_step = trialstore.Run.end_step, end_step
    importlib.import_module(f"examples.{name}").main(**EXAMPLES[name])


def _objective(name, folder, trial, run):
    if name == "lora":
        from tests.helpers import hugging

        trialstore.transformers.train(run, hugging.build(folder), monitor="loss")
    else:
        from tests.helpers import lit

        trainer, module, data = lit.build(logger=lit.lightning.pytorch.loggers.CSVLogger(folder))
        trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)
    return run.value


def _programs(name, folder):
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    warnings.simplefilter("error", trialstore.TrialStoreWarning)
    importlib.import_module(f"examples.{name}")
    importlib.import_module("tests.helpers.hugging" if name == "lora" else "tests.helpers.lit")
    for place, dies in ("straight", False), ("killed", True), ("killed", False):
        (process := forking.Process(target=_search, args=(name, folder / place, dies))).start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if dies else 0)
    checking.get_context = lambda name: forking
    check = trialstore.check_resume(partial(_objective, name, folder), steps=2)
    assert check.deterministic and check.exact, str(check)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_killed_example_ends_as_it_would_have_and_check_resume_agrees(name, tmp_path):
    def results(place):
        [path] = (tmp_path / place / "runs").glob("[!.]*/[!.]*")
        experiment = trialstore.Store(tmp_path / place / "runs").experiment(*path.parts[-2:])
        return [(t.status, t.history, exactly(t.load()["model"])) for t in experiment.trials()]

    # Where there is an accelerator, autograd refuses a fork of a process that has trained.
    context = multiprocessing.get_context("spawn") if torch.accelerator.is_available() else forking
    (process := context.Process(target=_programs, args=(name, tmp_path))).start()
    try:
        process.join(300)
    finally:
        process.kill()
    assert process.exitcode == 0
    assert results("killed") == results("straight") != []
