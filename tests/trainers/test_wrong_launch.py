"""A job that was launched wrongly fails no trial, so the mended job runs them all."""

import os
from unittest import mock

import pytest
import torch

from tests.helpers.searching import bowl, experiment_at, search, statuses


def build_a_trainer():
    import lightning

    lightning.Trainer(logger=False)


@pytest.mark.parametrize(
    ("variables", "set_up", "message"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "search"}, build_a_trainer, "ntasks-per-node"),
        ({}, lambda: torch.distributed.init_process_group("gloo"), "RANK"),
    ],
    ids=["srun -n2", "no torchrun"],
)
def test_the_error_is_raised_whatever_catch_says(tmp_path, variables, set_up, message):
    def objective(trial, run):
        set_up()
        return bowl(trial, run, steps=1)

    experiment = experiment_at(tmp_path)
    with mock.patch.dict(os.environ, variables), pytest.raises(Exception, match=message):
        search(objective, experiment, n_trials=2, catch=Exception)
    assert "failed" not in statuses(experiment)
    search(bowl, experiment, n_trials=2)
    assert statuses(experiment) == {"complete": 2}
