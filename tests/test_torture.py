"""A short, seeded cut of each trial of ``make torture``."""

import pytest

from tests.helpers import buckets
from tests.helpers.processes import call, child
from tests.torture import freezes, harness, mounting
from tests.torture.__main__ import TRIALS, main

SCALES = {
    "kills": 0.04,
    "injection": 0.08,
    "freezes": 0.05,
    "flips": 0.2,
    "fuzz": 0.03,
    "ranks": 0.03,
    "buckets": 0.02,
}


@pytest.mark.parametrize("trial", TRIALS)
def test_nothing_is_lost_under_fire(trial):
    if trial == "power" and not mounting.can_mount("ext4"):
        pytest.skip("needs root and loop devices")
    if trial == "buckets" and buckets.program() is None:
        pytest.skip(buckets.NO_SERVER)
    with child(main, [trial, f"--scale={SCALES.get(trial, 0.05)}", "--seed=1"]) as process:
        process.join()
        assert process.exitcode == 0


def _freeze_at_a_parameter(folder):
    harness.prepare()
    freezes.freeze_at_a_parameter(folder)


def test_a_worker_that_wakes_late_does_not_change_a_paused_trials_parameter(tmp_path):
    assert call(_freeze_at_a_parameter, tmp_path) == 0
