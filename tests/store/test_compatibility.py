"""A store of each released format, as git keeps it: without hard links or empty folders."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import trialstore
from tests.fixtures import make_store
from tests.helpers.searching import assert_agree
from tests.helpers.stocked import cli_json, contents, kept


@pytest.fixture(params=["store-1"])
def store(request, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / request.param
    return trialstore.Store(shutil.copytree(fixture, tmp_path / "root"))


def check_checkpoint(checkpoint, weight):
    state = checkpoint.load()
    assert state["model"]["weight"] == checkpoint.value == weight
    assert torch.equal(state["model"]["backbone"], torch.arange(2048.0))
    stream = torch.Generator().set_state(state["trialstore"]["entry_rng"]["torch"])
    draws = [torch.rand((), generator=stream).item() for _ in range(checkpoint.step)]
    assert state["trialstore"]["state"] == {"draws": draws}


def test_everything_in_it_reads_as_it_was_written(store):
    before = contents(store.root)
    (experiment,) = store.experiments()
    assert (experiment.direction, store.experiment("task", "search").name) == ("minimize", "search")
    assert [(t.id, t.status, t.step, t.params, t.ancestry) for t in experiment.trials()] == [
        ("0", "paused", 2, {"rate": 2}, []),
        ("1", "complete", 4, {"rate": 5}, []),
        ("2", "paused", 2, {"rate": 1}, []),
        ("3", "interrupted", 1, {"rate": 9}, []),
        ("fork", "failed", 2, {"rate": 2}, [("0", 2)]),
    ]
    for trial in experiment.trials():
        (checkpoint,) = trial.checkpoints()
        check_checkpoint(checkpoint, -trial.params["rate"] * trial.step)
        assert checkpoint.pinned == (trial.id == "0")
    paused, failed = experiment.trial(0), experiment.trial("fork")
    assert (paused.history, paused.metrics[2]) == ({1: -2, 2: -4}, {"size": sum(range(2048))})
    assert paused.storage.load("notes") == {"seen": {1, 2}}
    assert paused.storage.meta.load() == {"by": "me"}
    assert "ZeroDivisionError" in failed.traceback
    assert failed.storage.load("exception")["optimizer"]["param_groups"][0]["lr"] == 3
    study = trialstore.open_study(experiment)
    assert [link.state.name for link in study.trials] == ["PRUNED", "COMPLETE", "PRUNED", "RUNNING"]
    assert (experiment.trial(study.best_trial), study.best_value) == (experiment.best().trial, -20)
    assert cli_json("verify", store.root)["ok"]
    assert contents(store.root) == before


def test_its_search_goes_on_where_it_was_killed(store):
    experiment, trained = store.experiment("task", "search"), []

    def objective(trial, run):
        return make_store.objective(trial, run, lambda step: trained.append((run.trial.id, step)))

    # Two trials that rank last earn trial 0 its promotion.
    for _ in range(2):
        trialstore.open_study(experiment).enqueue_trial({"rate": 1})
    study = make_store.search(objective, experiment, 6)
    assert sorted(trained) == [
        *[("0", 3), ("0", 4), ("3", 2), ("3", 3), ("3", 4)],
        *[("4", 1), ("4", 2), ("5", 1), ("5", 2)],
    ]
    assert_agree(experiment, study)
    check_checkpoint(experiment.trial(0).checkpoints()[-1], -8)
    store.gc(ttl=0, include_paused=True)
    assert {id: steps for id, steps in kept(experiment).items() if steps} == {"0": [2], "3": [4]}
    check_checkpoint(experiment.best(), -36)


def test_its_fork_goes_on_with_a_rate_of_its_own(store):
    trial = store.experiment("task", "search").trial("fork")
    with trial.run() as run:
        make_store.train(run, 3)
    check_checkpoint(trial.checkpoints()[-1], -10)


@pytest.mark.parametrize("rewritten", [False, True], ids=["released", "present"])
def test_a_record_with_its_keys_in_another_order_is_the_same_record(store, rewritten):
    def described():
        return [(t.status, t.step, t.params, t.history, t.value) for t in experiment.trials()]

    (experiment,) = store.experiments()
    for trial in experiment.trials() if rewritten else ():
        with trial.run():
            pass
    before = described()
    for path in store.root.glob("*/*/*/meta.json"):
        text = json.dumps(json.loads(path.read_text()), sort_keys=True, indent=2)
        path.write_text(text, newline="\r\n")
    assert described() == before
