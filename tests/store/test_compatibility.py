"""A store of each released format, as git keeps it: without hard links or empty folders."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import trialstore
from tests.fixtures import make_ranks, make_store
from tests.helpers import buckets, ranks
from tests.helpers.searching import assert_agree
from tests.helpers.stocked import cli_json, contents, kept

FIXTURES = Path(make_store.__file__).parent


@pytest.fixture(params=["store-1", "store-2", "store-2-bucket", "store-3", "store-3-bucket"])
def root(request, tmp_path):
    if request.param.endswith("bucket"):
        return make_store.upload(FIXTURES / request.param)
    return shutil.copytree(FIXTURES / request.param, tmp_path / "root")


@pytest.fixture
def store(root):
    return trialstore.Store(root)


def all_of(root):
    return contents(root) if isinstance(root, Path) else buckets.objects(root)


def check_checkpoint(checkpoint, weight):
    state = checkpoint.load()
    assert state["model"]["weight"] == checkpoint.value == weight
    assert torch.equal(state["model"]["backbone"], torch.arange(2048.0))
    stream = torch.Generator().set_state(state["trialstore"]["entry_rng"]["torch"])
    draws = [torch.rand((), generator=stream).item() for _ in range(checkpoint.step)]
    assert state["trialstore"]["state"] == {"draws": draws}


def test_everything_in_it_reads_as_it_was_written(root, store, request):
    before = all_of(root)
    (experiment,) = [each for each in store.experiments() if each.task == "task"]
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
    paused_as = "RUNNING" if "store-3" in request.node.name else "PRUNED"
    assert [row.state.name for row in study.trials] == [paused_as, "COMPLETE", paused_as, "RUNNING"]
    assert (experiment.trial(study.best_trial), study.best_value) == (experiment.best().trial, -20)
    assert cli_json("verify", root)["ok"]
    assert all_of(root) == before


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


@pytest.mark.parametrize("root", ["store-1", "store-2", "store-3"], indirect=True)
@pytest.mark.parametrize("rewritten", [False, True], ids=["released", "present"])
def test_a_record_with_its_keys_in_another_order_is_the_same_record(store, rewritten):
    def described():
        return [(t.status, t.step, t.params, t.history, t.value) for t in experiment.trials()]

    experiment = store.experiment("task", "search")
    for trial in experiment.trials() if rewritten else ():
        with trial.run():
            pass
    before = described()
    for path in store.root.glob("*/*/*/meta.json"):
        text = json.dumps(json.loads(path.read_text()), sort_keys=True, indent=2)
        path.write_text(text, newline="\r\n")
    assert described() == before


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize(
    "root", ["store-2", "store-2-bucket", "store-3", "store-3-bucket"], indirect=True
)
def test_segments_deletions_tuples_and_several_objectives_go_on(store):
    (orphan,), steps = store.experiment("more", "long").trials(), range(1, make_store.LONG + 2)
    assert make_store.count_on(orphan, steps[-1]) == sum(steps)
    assert orphan.history == {step: -step for step in steps}
    assert orphan.ancestry == [("parent", make_store.LONG)]
    two = store.experiment("more", "two")
    assert two.direction == ["minimize", "maximize"]
    assert [(trial.id, trial.params) for trial in two.trials()] == [("1", {"sizes": (3, 4)})]
    study = trialstore.optimize(make_store.two_objectives, two, n_trials=3, progress=False)
    assert [row.state.name for row in study.trials] == ["PRUNED", "COMPLETE", "COMPLETE"]
    assert study.trials[1].values == [3, 4]
    assert [trial.status for trial in two.trials()] == ["complete", "complete"]


@pytest.mark.parametrize("root", ["store-3", "store-3-bucket"], indirect=True)
def test_a_loops_variables_go_on_in_its_second_fold(store):
    experiment = store.experiment("more", "folds")
    assert (experiment.trial(0).status, experiment.trial(0).step) == ("paused", 5)
    torch.manual_seed(0)
    expected = make_store.two_folds(experiment.trial("straight"))
    assert make_store.two_folds(experiment.trial(0)) == expected


@pytest.mark.parametrize("root", ["store-3", "store-3-bucket"], indirect=True)
def test_constraints_and_the_objectives_own_steps_are_kept(store):
    experiment = store.experiment("more", "constrained")
    assert experiment.best().trial.params == {"size": 4}
    curves = [row.intermediate_values for row in trialstore.open_study(experiment).trials]
    assert curves == [{0: -9, 10: -9}, {0: -4, 10: -4}]


def _go_on_with_two_ranks(roots):
    steps = make_ranks.STEPS + 2
    for root in roots:
        assert make_ranks.train(root, steps)["total"] == make_ranks.total(dist.get_rank(), steps)
    for root, kind in itertools.product(roots[1:], make_ranks.KINDS):
        make_ranks.train_sharded(root, kind, 3)


def test_runs_of_two_ranks_load_whole_and_go_on_with_each_ranks_own_state(tmp_path):
    def check_sharded(steps, kinds=make_ranks.KINDS):
        for root, kind in itertools.product(roots[1:], kinds):
            state = trialstore.Store(root).experiment("task", "sharded").trial(kind).load()
            assert torch.equal(state["model"]["weight"], make_ranks.weight(steps))
            moments = [
                each["momentum_buffer"].tolist() for each in state["optimizer"]["state"].values()
            ]
            assert moments == [[[steps] * 2] * 3, [steps] * 3]

    names = "store-1-ranks", "store-2-ranks", "store-3-ranks"  # format 1 had no sharded models
    roots = [shutil.copytree(FIXTURES / name, tmp_path / name) for name in names]
    check_sharded(2)
    assert ranks.launch(2, tmp_path, _go_on_with_two_ranks, roots) == [0, 0]
    # On CPUs, the FSDP2 of torch 2.6 sums the ranks' gradients, where later releases average them.
    check_sharded(3, make_ranks.KINDS if torch.__version__ >= "2.7" else ["zero"])
    for root in roots:
        assert cli_json("verify", root)["ok"]
        trial = trialstore.Store(root).experiment("task", "ranks").trial(0)
        (trial.path / "meta.json").unlink()
        with pytest.warns(trialstore.TrialStoreWarning, match="rebuilt"):
            assert trial.history == {step: -step for step in range(1, make_ranks.STEPS + 3)}
