"""One Optuna trial for each of ours: its number, and what it was told, through pauses and kills."""

import itertools
import os
import random
import shutil
import signal
import warnings

import optuna
import pytest
from optuna import pruners

import trialstore
from tests.helpers.processes import call
from tests.helpers.searching import assert_agree, bowl, experiment_at, needs_optuna_5, search
from trialstore import ASHA, PBT

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
nothing_is_ignored = pytest.mark.filterwarnings("error:The (reported|constraint) value is ignored")


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e")


def true_statuses(study):
    return [(row.state.name, row.user_attrs["trialstore_status"]) for row in study.trials]


def until_complete(objective, experiment, **options):
    """Call `optimize` as often as one trial that pauses itself needs."""
    while experiment.trial(0).status != "complete":
        study = search(objective, experiment, n_trials=1, **options)
    return study


@pytest.mark.parametrize("storage", ["embedded", "memory", "sqlite"])
def test_a_trial_keeps_its_number_and_its_row(experiment, tmp_path, storage):
    numbers = {}

    def objective(trial, run):
        numbers.setdefault(run.trial.id, set()).add(trial.number)
        return bowl(trial, run, 4)

    url = f"sqlite:///{tmp_path}/db" if storage == "sqlite" else None
    study = None if storage == "embedded" else optuna.create_study(storage=url)
    study = search(objective, experiment, n_trials=6, scheduler=ASHA(), study=study)
    assert numbers == {experiment.trial(row).id: {row.number} for row in study.trials}
    assert len(study.trials) == 6
    assert_agree(experiment, study)


def test_a_second_row_shows_the_objective_the_first_ones_number(experiment):
    numbers = []

    def objective(trial, run):
        numbers.append(trial.number)
        return bowl(trial, run, len(numbers))

    search(objective, experiment, n_trials=2)
    experiment.trial(1).enqueue()
    study = search(objective, experiment, n_trials=3)
    assert numbers == [0, 1, 1, 3] and len(study.trials) == 4


def test_a_study_that_was_lost_gives_each_trial_its_number_back(experiment):
    numbers = {}

    def objective(trial, run):
        assert numbers.setdefault(run.trial.id, trial.number) == trial.number
        return bowl(trial, run, 4)

    search(objective, experiment, n_trials=4, scheduler=ASHA(), study=optuna.create_study())
    experiment.trial(1).delete()
    study = search(objective, experiment, n_trials=9, scheduler=ASHA(), study=optuna.create_study())
    del numbers["1"]
    assert numbers == {experiment.trial(row).id: row.number for row in study.trials if row.params}


def test_no_two_trials_see_one_number_even_in_different_studies(experiment):
    numbers = []

    def objective(trial):
        numbers.append(trial.number)
        return trial.suggest_float("x", 0, 1)

    for n_trials in (2, 4):
        study = optuna.create_study()
        study.enqueue_trial({"x": 0.5})
        search(objective, experiment, n_trials=n_trials, study=study)
    assert len(set(numbers)) == 4


def test_the_row_of_a_paused_trial_ends_when_the_trial_does(tmp_path):
    def objective(trial, run):
        for step in run.steps(3):
            run.report(trial.number / step)
            run.pause()

    experiment = experiment_at(tmp_path)
    study = search(objective, experiment, n_trials=5)
    assert true_statuses(study) == [("RUNNING", "paused")] * 5
    experiment.trial(1).delete()
    shutil.rmtree(experiment.trial(2).path)
    with experiment.trial(3).run() as run:
        for step in run.steps(3):
            run.report(step)
    experiment.gc(ttl=0, include_paused=True)
    study = trialstore.open_study(experiment)
    assert true_statuses(study) == [
        ("RUNNING", "paused"),
        ("PRUNED", "deleted"),
        ("PRUNED", "deleted"),
        ("COMPLETE", "complete"),
        ("PRUNED", "pruned"),
    ]
    assert study.best_trial.intermediate_values == {1: 3, 2: 2, 3: 3}


def test_a_database_is_not_asked_for_the_paused_rows_again_and_again(experiment, tmp_path):
    class Counting(optuna.storages.RDBStorage):
        rows_read = 0

        def _build_frozen_trial_from_trial_model(self, trial):
            self.rows_read += 1
            return super()._build_frozen_trial_from_trial_model(trial)

    storage = Counting(f"sqlite:///{tmp_path}/db")
    counts = []
    options = {"study": optuna.create_study(storage=storage), "scheduler": ASHA(1, 100)}
    callbacks = [lambda *_: counts.append(storage.rows_read)]
    search(lambda *given: bowl(*given, 2), experiment, n_trials=20, callbacks=callbacks, **options)
    assert counts[19] - counts[18] == counts[13] - counts[12] < 13


# What the objective tells Optuna

STEPS = {
    "epochs": [[0], [1], [2], [3]],
    "every other": [[], [10], [], [30]],
    "batches": [[0, 1], [2, 3], [4, 5], [6, 7]],
    "instances": [[4], [0], [5], [2]],
    "folds": [[0], [1], [0], [1]],
}


@pytest.mark.filterwarnings("ignore:The (reported|constraint) value is ignored")
@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
@needs_optuna_5
def test_a_row_holds_what_it_would_under_plain_optuna(experiment, steps):
    def tell(trial, step):
        for own_step in steps[step - 1]:
            trial.report(step, own_step)
        trial.set_user_attr(f"step {step}", step)
        trial.set_constraint("first", -step)

    def objective(trial, run):
        for step in run.steps(4):
            tell(trial, step)
            run.pause()
        return 0

    plain = optuna.create_study()
    asked = plain.ask()
    for step in range(1, 5):
        tell(asked, step)
    (row,) = until_complete(objective, experiment).trials
    assert row.intermediate_values == plain.trials[0].intermediate_values
    assert row.user_attrs.items() >= asked.user_attrs.items()
    assert row.constraints == asked.constraints
    assert experiment.trial(0).history == {n: n for n in range(1, 5) if steps[n - 1]}


@nothing_is_ignored
@needs_optuna_5
def test_code_before_the_loop_tells_the_same_again_without_a_warning(experiment):
    def objective(trial, run):
        trial.report(9, 0)
        trial.set_constraint("size", -1)
        for step in run.steps(3):
            trial.report(step, step)
            run.report(-step)
            run.pause()
        return 0

    (row,) = until_complete(objective, experiment).trials
    assert row.intermediate_values == {0: 9, 1: 1, 2: 2, 3: 3}
    assert experiment.trial(0).history == {1: -1, 2: -2, 3: -3}


@pytest.mark.parametrize("reporter", ["trial", "run"])
@pytest.mark.parametrize("loss", ["unsaved steps", "a damaged checkpoint"])
@nothing_is_ignored
@needs_optuna_5
def test_what_a_lost_step_told_is_overwritten(tmp_path, reporter, loss):
    last_steps = []

    class Watching(pruners.BasePruner):
        def prune(self, study, trial):
            last_steps.append(trial.last_step)
            return False

    def objective(trial, run):
        for step in run.steps(4):
            if (step, version) == (4, 1):
                raise KeyboardInterrupt
            if reporter == "trial":
                trial.report(version, step)
                trial.should_prune()
            else:
                run.report(version)
            trial.set_user_attr(f"step {step}", version)
            trial.set_constraint(f"step {step}", -version)
            if step == 1:
                run.pause()
        return 0

    save_every = 3600 if loss == "unsaved steps" else 0
    experiment = experiment_at(tmp_path, save_every=save_every, keep_last=3)
    study = trialstore.open_study(experiment, pruner=Watching())
    version = 1
    search(objective, experiment, n_trials=1, study=study)
    with pytest.raises(KeyboardInterrupt):
        search(objective, experiment, n_trials=1, study=study)
    for checkpoint in experiment.trial(0).checkpoints()[1:]:
        checkpoint.path.write_bytes(b"damaged")
    version = 2
    last_steps.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", trialstore.TrialStoreWarning)
        (row,) = search(objective, experiment, n_trials=1, study=study).trials
    expected = {1: 1, 2: 2, 3: 2, 4: 2}
    assert row.intermediate_values == experiment.trial(0).history == expected
    assert {step: row.user_attrs[f"step {step}"] for step in expected} == expected
    assert row.constraints == {f"step {step}": -value for step, value in expected.items()}
    assert [step for step in last_steps if step > 1][:2] == [2, 3]


def test_own_steps_come_back_in_a_study_that_was_lost(experiment):
    def objective(trial, run):
        for step in run.steps(4):
            trial.report(step, 10 * (step - 1))
            run.pause()
        return 0

    for _ in range(4):
        study = search(objective, experiment, n_trials=1, study=optuna.create_study())
    assert study.best_trial.intermediate_values == {0: 1, 10: 2, 20: 3, 30: 4}


@nothing_is_ignored
def test_a_complete_fork_has_its_whole_curve_under_the_objectives_own_steps(experiment):
    def objective(trial, run):
        x = trial.suggest_float("x", 0.1, 1)
        for step in run.steps(6):
            trial.report(x, step - 1)
        return x

    study = search(objective, experiment, n_trials=2, scheduler=PBT(2, ["x"]), seed=0)
    experiment.top(1)[0].fork("mine", params={"x": 0.5}).enqueue()
    study = search(objective, experiment, n_trials=2)
    complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert len(complete) == 3
    for row in complete:
        history = experiment.trial(row).history
        assert row.intermediate_values == {step - 1: value for step, value in history.items()}


@pytest.mark.parametrize(
    ("raises", "scheduler", "end"),
    [(True, None, ("pruned", 2)), (False, None, ("complete", 3)), (True, ASHA(), ("complete", 3))],
)
def test_a_trial_that_reports_to_optuna_is_pruned_only_if_it_raises(
    experiment, raises, scheduler, end
):
    def objective(trial, run):
        for step in run.steps(3):
            trial.report(step, step - 1)
            if trial.should_prune() and raises:
                raise optuna.TrialPruned
        return 0

    study = trialstore.open_study(experiment, pruner=pruners.ThresholdPruner(upper=1.5))
    search(objective, experiment, n_trials=1, study=study, scheduler=scheduler)
    assert (experiment.trial(0).status, experiment.trial(0).step) == end
    assert study.trials[0].intermediate_values == {n: n + 1 for n in range(end[1])}


# A whole search, killed again and again

PRUNERS = {
    "median": lambda: pruners.MedianPruner(n_startup_trials=2),
    "hyperband": lambda: pruners.HyperbandPruner(1, 6, 2),
}


def _train(trial, steps, state, before_the_report=lambda step: None):
    x = trial.suggest_float("x", -1, 1)
    for step in steps:
        state["noise"] = state.get("noise", 0) + random.Random(f"{trial.number} {step}").random()
        before_the_report(step)
        trial.report(x * x + state["noise"] / step / 10, step - 1)
        trial.set_user_attr("steps", step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x * x


def _search_until_killed(folder, pruner, wrapped):
    steps_begun = itertools.count(1)

    def die(step):
        if next(steps_begun) == 9:
            os.kill(os.getpid(), signal.SIGKILL)

    def objective(trial, run):
        return _train(trial, run.steps(6), run.state, die)

    experiment = experiment_at(folder)
    sampler = optuna.samplers.TPESampler(seed=0)
    study = trialstore.open_study(experiment, sampler=sampler, pruner=PRUNERS[pruner]())
    if wrapped:
        left = 10 - sum(row.state.is_finished() for row in study.trials)
        study.optimize(trialstore.resumable(objective, experiment, study), n_trials=left)
    else:
        search(objective, experiment, n_trials=10, study=study, seed=0)


@pytest.mark.parametrize(("pruner", "wrapped"), [("hyperband", False), ("median", True)])
def test_a_search_that_is_killed_again_and_again_leaves_plain_optunas_study(
    tmp_path, pruner, wrapped
):
    kills = 0
    while (code := call(_search_until_killed, tmp_path, pruner, wrapped)) == -signal.SIGKILL:
        kills += 1
    assert code == 0 and kills >= 2
    experiment = experiment_at(tmp_path)
    study = trialstore.open_study(experiment)
    assert [experiment.trial(row) for row in study.trials] == experiment.trials()

    plain = optuna.create_study(study_name=study.study_name, pruner=PRUNERS[pruner]())
    for row in study.trials:
        plain.enqueue_trial(row.params)
    plain.optimize(lambda trial: _train(trial, range(1, 7), {}), n_trials=10)

    def facts(row):
        return row.state, row.value, row.intermediate_values, row.user_attrs["steps"]

    assert list(map(facts, study.trials)) == list(map(facts, plain.trials))
