"""Constraints, from `trial.set_constraint` and from a sampler's `constraints_func`."""

import optuna
import pytest

import trialstore
from tests.helpers.searching import assert_agree, needs_optuna_5, search
from trialstore import ASHA, PBT, FreezeThaw

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "error:The constraint value is ignored", "error:Overwrite an old"
)
SEARCHES = {
    "none": {},
    "ASHA": {"scheduler": ASHA()},
    "PBT": {"scheduler": PBT(2, ["y"])},
    "FreezeThaw": {"scheduler": FreezeThaw()},
    "steps": {"scheduler": ASHA(2), "step_budget": 11},
}


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e")


def too_small(trial):
    return [0.5 - trial.params["x"]]


def constrained_search(experiment, source, **options):
    """The lower x, the better the value, but x has to be at least 0.5."""

    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1)
        trial.suggest_float("y", 1, 2)
        if source == "before the loop":
            trial.set_constraint("size", *too_small(trial))
        for _ in run.steps(5):
            run.report(x)
        if source == "after the loop":
            trial.set_constraint("size", *too_small(trial))
        return x

    function = too_small if source == "constraints_func" else None
    sampler = optuna.samplers.TPESampler(seed=0, constraints_func=function)
    study = trialstore.open_study(experiment, sampler=sampler)
    for x in 0.1, 0.2, 0.6, 0.9:
        study.enqueue_trial({"x": x})
    return search(objective, experiment, n_trials=4, study=study, **options)


@pytest.mark.parametrize("options", SEARCHES.values(), ids=SEARCHES)
@pytest.mark.parametrize(
    "source", [pytest.param("before the loop", marks=needs_optuna_5), "constraints_func"]
)
def test_every_best_is_the_best_feasible_trial(experiment, source, options):
    study = constrained_search(experiment, source, **options)
    bests = [
        study.best_trial,
        experiment.best().trial,
        *experiment.top(1),
        trialstore.summary_study(experiment).best_trial,
    ]
    assert [best.params["x"] for best in bests] == [0.6] * 4
    assert_agree(experiment, study)


@needs_optuna_5
def test_asha_trains_no_infeasible_trial_in_place_of_a_feasible_one(experiment):
    constrained_search(experiment, "before the loop", scheduler=ASHA())
    assert [trial.step for trial in experiment.trials()] == [1, 1, 5, 1]


@pytest.mark.parametrize("scheduler", [ASHA(), FreezeThaw()])
@needs_optuna_5
def test_trials_are_completed_until_one_turns_out_feasible(experiment, scheduler):
    study = constrained_search(experiment, "after the loop", scheduler=scheduler)
    assert study.best_params["x"] == experiment.best().trial.params["x"] == 0.6


@needs_optuna_5
def test_a_trial_that_has_yet_to_set_its_constraint_beats_no_feasible_one(experiment):
    def objective(trial, run):
        for _ in run.steps(2):
            run.report(-trial.number)
            if trial.number:
                run.pause()
        trial.set_constraint("size", 0)
        return run.value

    search(objective, experiment, n_trials=2)
    summary = trialstore.summary_study(experiment)
    assert experiment.trial(summary.best_trial) == experiment.top(1)[0] == experiment.trial(0)


@needs_optuna_5
def test_the_summary_line_names_the_checkpoint_that_best_gives(experiment, capsys):
    constrained_search(experiment, "before the loop", progress=True)
    assert "best 0.6 (trial 2, step 1)" in capsys.readouterr().err


@needs_optuna_5
def test_a_trial_that_is_trained_longer_has_its_new_constraint(experiment):
    def objective(trial, run):
        for step in run.steps(length):
            run.report(1 / step)
        trial.set_constraint("too_bad", run.value - 0.3)
        return run.value

    length = 2
    search(objective, experiment, n_trials=1)
    length = 5
    experiment.trial(0).enqueue()
    study = search(objective, experiment, n_trials=1)
    assert study.best_trial.constraints == {"too_bad": pytest.approx(-0.1)}
    assert list(experiment.dataframe().feasible) == [True]


@needs_optuna_5
def test_a_study_that_was_lost_gets_the_constraints_back(experiment):
    constrained_search(experiment, "before the loop")
    study = search(lambda trial: 0, experiment, n_trials=4, study=optuna.create_study())
    assert study.best_params["x"] == 0.6


@pytest.mark.parametrize(("value", "error"), [(float("nan"), ValueError), ("big", TypeError)])
@needs_optuna_5
def test_a_bad_constraint_gets_optunas_error(experiment, value, error):
    with pytest.raises(error):
        search(lambda trial: trial.set_constraint("size", value), experiment, n_trials=1)
