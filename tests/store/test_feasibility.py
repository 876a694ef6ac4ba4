"""Constraints and several objectives, in all that ranks trials or deletes by rank."""

import io

import optuna
import pytest

import trialstore
from tests.helpers.searching import experiment_at, needs_optuna_5, search
from tests.helpers.stocked import Model, amend, cli, cli_json, kept, train


@pytest.fixture
def experiment(tmp_path):
    """The lower a trial's value, the worse it stands with its constraint."""
    experiment = experiment_at(tmp_path)
    amend(train(experiment.trial("large"), [1]), constraints={"size": 0.4})
    train(experiment.trial("unknown"), [2], "paused")
    amend(train(experiment.trial("fits"), [3]), constraints={"size": 0})
    amend(train(experiment.trial("small"), [4]), constraints={"size": -1})
    return experiment


def test_feasible_trials_come_first_in_the_library_and_the_commands(experiment):
    order = ["fits", "small", "unknown", "large"]
    assert [trial.id for trial in experiment.top(9)] == order
    listed = cli_json("ls", experiment.path, "--sort", "value")
    assert [trial["id"] for trial in listed["trials"]] == order
    shown = cli_json("show", experiment.path)
    assert experiment.best().trial.id == listed["best"]["trial"] == shown["id"] == "fits"


def test_tables_say_which_trials_are_infeasible(experiment):
    frame = experiment.dataframe().set_index("id")
    assert list(frame.index[~frame["feasible"]]) == ["large"]
    assert frame.loc["large", "constraints_size"] == 0.4
    assert "complete, infeasible" in cli("ls", experiment.path).out
    assert "not met" in cli("show", experiment.path / "large").out


def test_a_best_that_is_infeasible_is_called_so(experiment):
    for name in ("unknown", "fits", "small"):
        experiment.trial(name).delete()
    assert "Best: 1 (trial large, step 1, infeasible)" in cli("ls", experiment.path).out


def test_collection_takes_infeasible_trials_first_and_spares_the_feasible_best(experiment):
    report = experiment.gc(max_bytes=0)
    assert [entry.path.split("/")[-2] for entry in report.removed] == ["large", "small"]
    assert kept(experiment)["fits"] == [1]


def test_constraints_outlive_a_lost_record_and_pass_to_a_fork(experiment):
    trial = train(experiment.trial("large"), [1, 0.5])
    trial.fork("fork")
    (trial.path / "meta.json").unlink()
    with pytest.warns(trialstore.TrialStoreWarning, match="rebuilt"):
        assert [trial.id for trial in experiment.top(9)][-2:] == ["fork", "large"]


def returning(results):
    """An objective that saves two checkpoints, and reports nothing."""

    def objective(trial, run):
        run.track(model=Model())
        for _ in run.steps(2):
            pass
        return results[int(run.trial.id)]

    return objective


def test_collection_spares_the_whole_pareto_front(tmp_path, monkeypatch):
    experiment = experiment_at(tmp_path, direction=["minimize", "maximize"])
    results = [(1, 1), (2, 5), (3, 4), (4, 9), (2, 5), (0, 99)]
    search(returning(results), experiment, n_trials=6)
    amend(experiment.trial(5), constraints={"size": 1})
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert "Pareto front" in cli("rm", experiment.path / "3", code=2).err
    experiment.gc(ttl=0)
    assert kept(experiment) == {"0": [2], "1": [2], "2": [], "3": [2], "4": [2], "5": []}


def test_without_reports_the_best_goes_by_what_was_returned(tmp_path):
    experiment = experiment_at(tmp_path)
    study = search(returning([3, 1, 2]), experiment, n_trials=3)
    experiment.gc(ttl=0)
    best = experiment.best()
    assert (best.trial, best.step, best.value) == (experiment.trial(study.best_trial), 2, 1)


def early_and_late(trial):
    width = trial.suggest_int("width", 1, 100)
    trial.set_constraint("early", -1)
    for step in trialstore.loop(range(3)):
        trial.report(-width, step)
        if width > 80:
            raise optuna.TrialPruned
    trial.set_constraint("late", width - 50)
    return -width


@needs_optuna_5
def test_a_trial_that_lacks_a_late_constraint_does_not_beat_a_feasible_one(tmp_path):
    experiment = experiment_at(tmp_path)
    study = trialstore.open_study(experiment)
    for width in (40, 90, 60):
        study.enqueue_trial({"width": width})
    search(early_and_late, experiment, n_trials=3, study=study)
    assert [trial.params["width"] for trial in experiment.top(3)] == [40, 90, 60]
    assert trialstore.summary_study(experiment).best_params == {"width": 40}
    experiment.gc(ttl=0)
    assert experiment.best().trial.params == {"width": 40}


@pytest.mark.parametrize(
    ("names", "is_known"),
    [
        (["size"], False),
        (["size", "heads"], False),
        (["size", "heads", "latency"], True),
        (["size", "kernel", "latency"], True),
        (["size", "kernel", "latency", "new"], True),
    ],
)
def test_an_unfinished_trial_needs_only_the_constraints_of_its_own_branch(
    tmp_path, names, is_known
):
    experiment = experiment_at(tmp_path)
    for branch in ("heads", "kernel"):
        constraints = {"size": 0, branch: 0, "latency": 0}
        amend(train(experiment.trial(branch), [2]), constraints=constraints)
    amend(train(experiment.trial("returned-early"), [3]), constraints={"size": 0})
    amend(train(experiment.trial("paused"), [1], "paused"), constraints=dict.fromkeys(names, 0))
    assert (experiment.best().trial.id == "paused") == is_known
