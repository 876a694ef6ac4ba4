"""A call that trains nothing, or that is about the user's own states, loses nothing."""

from contextlib import suppress

import optuna
import pytest

from tests.helpers.searching import search
from tests.helpers.stocked import cli
from tests.helpers.training import count, kept
from trialstore import FileStateStorage, MisuseError, Store


@pytest.fixture
def experiment(tmp_path):
    return Store(tmp_path).experiment("t", "e")


def _described(trial):
    return trial.status, trial.reason, trial.traceback, trial.step, trial.value, trial.history


def _ended_as(experiment, status):
    def objective(trial, run):
        for step in run.steps(3):
            run.report(step)
            if step == 2 and status == "paused":
                run.pause()
            elif step == 2 and status != "complete":
                raise optuna.TrialPruned if status == "pruned" else KeyError
        return 0.25

    search(objective, experiment, n_trials=1, catch=KeyError)
    assert experiment.trial(0).status == status
    return experiment.trial(0)


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("status", ["paused", "complete", "pruned", "failed"])
def test_a_run_that_never_loops_changes_nothing(experiment, status, error):
    before = _described(trial := _ended_as(experiment, status))
    with suppress(KeyError, KeyboardInterrupt), trial.run():
        if error:
            raise error
    assert _described(trial) == before


@pytest.mark.parametrize("n", [0, 3])
def test_a_loop_of_no_steps_keeps_a_complete_trials_value(experiment, n):
    before = _described(trial := _ended_as(experiment, "complete"))
    with trial.run() as run:
        assert list(run.steps(n)) == []
    assert _described(trial) == before and trial.value == 0.25


@pytest.mark.parametrize("step", [1, 3], ids=["best", "pinned"])
@pytest.mark.parametrize(
    "call",
    [
        lambda storage, name: storage.remove(name),
        lambda storage, name: storage.rename(name, "other"),
        lambda storage, name: storage.rename("mine", name),
        lambda storage, name: storage.copyfile("mine", name),
        lambda storage, name: storage.save(name, 1),
        lambda storage, name: storage.save_async(name, 1),
        lambda storage, name: storage.write(name, "text"),
    ],
)
def test_a_storage_spares_the_best_and_the_pinned(experiment, step, call):
    count(trial := experiment.trial(0), 3)
    trial.checkpoints()[-1].pin()
    trial.storage.save("mine", 1)
    with pytest.raises(MisuseError, match="checkpoint"):
        call(trial.storage, f"step-{step:06d}")
    assert trial.load(step)["box"] == {"value": step}
    assert trial.storage.remove("step-000002") and kept(trial) == [1, 3]


@pytest.mark.parametrize("kind", ["state", "text", "copy"])
def test_the_users_own_state_named_exception_is_neither_collected_nor_replaced(experiment, kind):
    count(trial := experiment.trial(0), 2)
    {
        "state": lambda: trial.storage.save("exception", {"outliers": [3, 5]}),
        "text": lambda: trial.storage.write("exception", "notes"),
        "copy": lambda: trial.storage.copyfile("step-000001", "exception"),
    }[kind]()
    before = trial.storage.read("exception", "rb")
    with pytest.raises(IndexError):
        count(trial, 3, values=[1])
    experiment.gc(ttl=0)
    assert trial.storage.read("exception", "rb") == before


def test_reading_under_a_mistyped_name_creates_nothing(experiment, tmp_path):
    count(experiment.trial(0), 1)
    before = sorted(tmp_path.rglob("*"))
    trial = experiment.trial("typo")
    assert (trial.status, trial.history, trial.checkpoints()) == ("new", {}, [])
    for storage in (trial.storage, FileStateStorage(tmp_path / "typo", ttl=1)):
        assert (storage.names(), storage.safe_load("a"), storage.meta.load()) == ([], None, {})
    for command in ("ls", "du", "show", "verify", "gc", "pin", "stop", "enqueue"):
        for path in ("typo", "t/typo", "t/e/typo"):
            assert "does not exist" in cli(command, tmp_path / path, code=2).err
    assert sorted(tmp_path.rglob("*")) == before
