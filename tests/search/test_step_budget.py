import functools
import math
import os
import signal

import joblib
import optuna
import pytest

import trialstore
from tests.helpers.processes import call
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search, statuses
from trialstore import ASHA, PBT, FreezeThaw, MisuseError, Verdict

SEARCHES = [
    {},
    {"scheduler": ASHA()},
    {"scheduler": FreezeThaw()},
    {"scheduler": PBT(2, ["x"]), "n_trials": 6},
]
each_search = pytest.mark.parametrize("options", SEARCHES, ids=["none", "asha", "thaw", "pbt"])


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e", save_every=3600)


def spent(experiment):
    return sum(t.step - (t.ancestry[0][1] if t.ancestry else 0) for t in experiment.trials())


@pytest.mark.filterwarnings("ignore:Several trials run on threads")
@each_search
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_search_spends_its_budget_and_completes_a_trial(tmp_path, experiment, options, n_jobs):
    objective = Logged(tmp_path)
    for budget in (9, 9, 31):
        with joblib.parallel_config("threading"):
            study = search(objective, experiment, step_budget=budget, n_jobs=n_jobs, **options)
        assert spent(experiment) == objective.trained().total() == budget
        assert statuses(experiment)["complete"] >= 1
        assert statuses(experiment).keys() <= {"complete", "paused", "pruned"}
        assert_agree(experiment, study)


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_too_small_for_one_trial_leaves_it_to_a_larger_one(experiment, budget):
    search(bowl, experiment, step_budget=budget)
    assert [(t.status, t.step) for t in experiment.trials()] == [("paused", 5)][:budget]
    search(bowl, experiment, n_trials=1)
    assert statuses(experiment) == {"complete": 1}


def test_the_last_steps_go_to_a_trial_that_beats_the_complete_one(experiment):
    def objective(trial, run):
        for _ in run.steps(9):
            run.report(-1 if run.trial.id == "3" else int(run.trial.id))
        return run.value

    search(objective, experiment, n_trials=3, scheduler=ASHA())
    study = search(objective, experiment, step_budget=spent(experiment) + 10, scheduler=ASHA())
    assert study.best_value == -1


def test_the_search_ends_at_the_first_of_its_two_limits(experiment):
    search(bowl, experiment, n_trials=2, step_budget=100)
    assert spent(experiment) == 18


@pytest.mark.parametrize("scheduler", [None, ASHA(), FreezeThaw()])
def test_a_trial_of_unknown_length_is_completed_too(experiment, scheduler):
    def objective(trial, run):
        x, verdict = trial.suggest_float("x", 0, 1), run.start()
        while verdict is Verdict.CONTINUE:
            step = run.begin_step()
            run.report(x + 1 / step)
            verdict = run.end_step(last=step == 12)
        run.unwind()
        return run.value

    study = search(objective, experiment, step_budget=26, scheduler=scheduler)
    assert spent(experiment) == 26 and math.isfinite(study.best_value)


@each_search
def test_a_loop_that_stops_long_before_its_n_is_completed_too(experiment, options):
    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1)
        for step in run.steps(1000):
            run.report(x + 1 / step)
            if step == 12:
                break
        return run.value

    study = search(objective, experiment, step_budget=26, **options)
    assert spent(experiment) == 26 and math.isfinite(study.best_value)


def test_several_objectives_are_held_to_the_budget(experiment):
    study = optuna.create_study(directions=["minimize", "maximize"])
    search(lambda *given: (bowl(*given), 1), experiment, step_budget=12, study=study)
    assert [trial.step for trial in experiment.trials()] == [9, 3]


def _search_and_die(folder):
    search(Logged(folder, die=[("0", 4)]), experiment_at(folder, save_every=3600), step_budget=12)


def test_steps_that_a_kill_lost_do_not_count(tmp_path):
    assert call(_search_and_die, tmp_path) == -9
    search(objective := Logged(tmp_path), experiment := experiment_at(tmp_path), step_budget=12)
    assert spent(experiment) == 12 and objective.trained().total() == 16


def test_a_budget_that_can_never_be_spent_is_an_error(experiment):
    with pytest.raises(MisuseError, match="before their first step"):
        search(lambda trial: 1.0, experiment, step_budget=10, study=optuna.create_study())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "n_trials, step_budget or both"),
        ({"step_budget": -1}, "step_budget must be"),
        ({"step_budget": 1.5}, "step_budget must be"),
        ({"step_budget": 9, "scheduler": PBT(1, "x")}, "size of its population"),
    ],
)
def test_bad_limits_are_refused(experiment, options, message):
    with pytest.raises(MisuseError, match=message):
        search(bowl, experiment, **options)


def test_progress_shows_the_steps(experiment, capsys):
    search(bowl, experiment, step_budget=12, progress=True)
    assert "trials 2 (1 paused, 1 complete); steps 12/12;" in capsys.readouterr().err


def _end_badly(folder, how, steps=None):
    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1)
        for step in run.steps(steps or 9):
            run.report(x + 1 / step)
            if (step, how) == (9, "stop"):
                experiment.stop()
            if (step, how) == (5, "pause"):
                run.pause()
            if step == 9 and steps:
                break
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return run.value

    experiment = experiment_at(folder)
    search(objective, experiment, step_budget=18 if steps else 15, scheduler=ASHA(), seed=0)


@pytest.mark.parametrize(
    ("how", "steps"), [("stop", None), ("kill", None), ("kill", 1000), ("pause", None)]
)
def test_a_finalist_that_is_cut_short_is_completed_by_the_next_call(tmp_path, how, steps):
    assert call(_end_badly, tmp_path, how, steps) == (-9 if how == "kill" else 0)
    experiment = experiment_at(tmp_path)
    finalist = max(experiment.trials(), key=lambda trial: trial.step)
    assert (finalist.status, finalist.step) == (
        ("paused", 5) if how == "pause" else ("interrupted", 9)
    )
    _end_badly(tmp_path, None, steps)
    assert experiment.trial(trialstore.open_study(experiment).best_trial) == finalist
    assert spent(experiment) == (18 if steps else 15)


@pytest.mark.parametrize("spare", [0, 2])
def test_an_enqueued_winner_keeps_its_result_until_the_budget_can_complete_it(experiment, spare):
    study = search(bowl, experiment, step_budget=20, scheduler=ASHA(), seed=0)
    best_value = study.best_value
    winner = experiment.trial(study.best_trial)
    winner.enqueue()

    def search_longer(budget):
        objective = functools.partial(bowl, steps=12)
        return search(objective, experiment, step_budget=budget, scheduler=ASHA(), seed=0)

    with pytest.warns(trialstore.TrialStoreWarning, match=f"budget.*trial {winner.id}"):
        study = search_longer(20 + spare)
    assert (study.best_value, winner.step) == (best_value, 9)
    assert search_longer(23 + spare).best_value < best_value
    assert (winner.status, winner.step) == ("complete", 12)


def two_phases(trial):
    x = trial.suggest_float("x", 0, 1)
    for step in trialstore.loop(range(1, 3)):
        trial.report(x + 1 / step, step)
    for step in trialstore.loop(range(3, 10)):
        trial.report(x + 1 / step, step)
    return x


def without_a_length(trial):
    x = trial.suggest_float("x", 0, 1)
    for step in trialstore.loop(step for step in range(1, 10)):
        trial.report(x + 1 / step, step)
    return x


@each_search
@pytest.mark.parametrize("objective", [two_phases, without_a_length])
def test_a_trial_is_completed_though_no_loop_tells_its_length(experiment, objective, options):
    for budget in (30, 45):
        study = search(objective, experiment, step_budget=budget, seed=0, **options)
        assert spent(experiment) == budget
        assert experiment.trial(study.best_trial).step == 9


def test_after_a_second_loop_a_scheduler_goes_by_a_complete_trials_total(experiment):
    lengths = []

    class Watching(trialstore.Scheduler):
        def rungs(self):
            return [1, 4]

        def goes_on(self, trial, search):
            lengths.append([each.last_step for each in search.trials])
            return True

        def decide(self, search):
            return None

    search(two_phases, experiment, n_trials=2, scheduler=Watching())
    assert lengths == [[2], [None], [9, 9], [9, 9]]


def with_last_loop(make_items, has_warm_up=False):
    def objective(trial):
        if has_warm_up:
            for _ in trialstore.loop(range(1)):
                pass
        for step in trialstore.loop(make_items()):
            value = 1 / (step + 1) - trial.number
            trial.report(value, step)
        return value

    return objective


@pytest.mark.parametrize(("n_trials", "has_warm_up"), [(3, True), (1, True), (1, False)])
def test_an_enqueued_winner_waits_until_the_budget_reaches_its_last_loops_end(
    experiment, n_trials, has_warm_up
):
    def search_to(length, **options):
        objective = with_last_loop(lambda: range(length), has_warm_up)
        return search(objective, experiment, n_trials=n_trials, **options)

    best = search_to(3).best_trial
    winner = experiment.trial(best)
    before = spent(experiment)
    winner.enqueue()
    for spare in (6, 16):
        with pytest.warns(trialstore.TrialStoreWarning, match="too few steps left"):
            study = search_to(20, step_budget=before + spare)
        assert (study.best_value, spent(experiment)) == (best.value, before)
    assert search_to(20, step_budget=before + 17).best_value < best.value
    assert winner.status == "complete"


def test_an_enqueued_trial_that_stops_early_needs_no_budget_for_its_whole_loop(experiment):
    def stopping_at(last):
        def objective(trial):
            for step in trialstore.loop(range(1, 1000)):
                trial.report(1 / step, step)
                if step >= last:
                    break
            return 1 / step

        return objective

    search(stopping_at(3), experiment, n_trials=2, step_budget=30)
    experiment.trial(0).enqueue()
    search(stopping_at(8), experiment, n_trials=2, step_budget=30)
    assert (experiment.trial(0).status, experiment.trial(0).step) == ("complete", 8)


def test_a_trial_that_is_enqueued_again_is_measured_again(experiment):
    search(bowl, experiment, n_trials=1)
    experiment.trial(0).enqueue()
    with pytest.warns(trialstore.TrialStoreWarning, match="too few steps left"):
        search(functools.partial(bowl, steps=100), experiment, n_trials=1, step_budget=12)
    experiment.trial(0).enqueue()
    search(functools.partial(bowl, steps=12), experiment, n_trials=1, step_budget=12)
    assert statuses(experiment) == {"complete": 1}


def test_of_two_enqueued_trials_neither_is_trained_part_of_the_way(experiment):
    search(with_last_loop(lambda: range(3)), experiment, n_trials=2)
    for trial in experiment.trials():
        trial.enqueue()
    for spare in (2, 12):
        with pytest.warns(trialstore.TrialStoreWarning, match="too few steps left"):
            search(with_last_loop(lambda: range(10)), experiment, n_trials=2, step_budget=6 + spare)
    assert [trial.step for trial in experiment.trials()] == [3, 10]


def test_optimize_says_when_the_budget_stops_an_enqueued_trial_of_unknown_length(experiment):
    def search_to(length, **options):
        objective = with_last_loop(lambda: (step for step in range(length)))
        return search(objective, experiment, n_trials=2, **options)

    winner = experiment.trial(search_to(3).best_trial)
    winner.enqueue()
    with pytest.warns(trialstore.TrialStoreWarning, match="before trial 1 was complete again"):
        search_to(20, step_budget=12)
    search_to(20, step_budget=30)
    assert (winner.status, winner.step) == ("complete", 20)
