"""Trials that hang, or that never get through a step."""

import ctypes
import os
import signal

import pytest

import trialstore
from tests.helpers.processes import call
from tests.helpers.searching import assert_agree, bowl, experiment_at, search


def test_a_worker_that_hangs_in_c_is_ended_and_the_place_recorded(tmp_path, caplog):
    def hang_in_c(trial, run):  # pickled by value, as a script's objective is
        for step in run.steps(3):
            if (run.trial.id, step) == ("0", 2):
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                ctypes.PyDLL(None).sleep(600)  # it keeps the GIL
            run.report(step)
        return run.value

    experiment = experiment_at(tmp_path)
    study = search(hang_in_c, experiment, n_trials=2, step_timeout=2, max_retries=0)
    hung, other = experiment.trials()
    assert (hung.status, hung.step, other.status) == ("failed", 1, "complete")
    for text in (hung.reason, caplog.text):
        assert "hung in step 2, for over step_timeout=2 s" in text and "hang_in_c" in text
    assert __file__ in hung.traceback
    assert_agree(experiment, study)


def test_step_timeout_needs_a_store_on_disk_and_a_time(tmp_path):
    with pytest.raises(trialstore.MisuseError, match=r"step_timeout.*in-memory"):
        search(bowl, trialstore.Store.in_memory().experiment("t", "e"), n_trials=1, step_timeout=1)
    with pytest.raises(trialstore.MisuseError, match="above 0"):
        search(bowl, experiment_at(tmp_path), n_trials=1, step_timeout=0)


def _outlast_the_notice(folder):
    def objective(trial, run):
        for _ in run.steps(9):
            signal.raise_signal(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGKILL)

    search(objective, experiment_at(folder), n_trials=1, max_retries=0)


def test_a_trial_that_outlasts_every_notice_is_not_retried_in_silence(tmp_path, caplog):
    assert [call(_outlast_the_notice, tmp_path) for _ in range(2)] == [-signal.SIGKILL] * 2
    search(bowl, experiment := experiment_at(tmp_path), n_trials=1, max_retries=0)
    assert "preempted or killed 2 times without getting past step 0" in caplog.text
    assert experiment.trial(0).status == "complete"
