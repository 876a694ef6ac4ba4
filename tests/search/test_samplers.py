import copy
import os
import pickle
import threading
from types import SimpleNamespace

import optuna
import pytest
from optuna import samplers
from optuna.trial import TrialState

import trialstore
from tests.helpers.processes import call
from tests.helpers.searching import bowl, experiment_at, search
from trialstore import ASHA, PBT, FreezeThaw, MisuseError, TrialStoreWarning
from trialstore._search.workers.executors import pack

pytestmark = pytest.mark.filterwarnings(
    "ignore::optuna.exceptions.ExperimentalWarning", "ignore::FutureWarning"
)


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e", save_every=3600)


def with_sampler(sampler, objective, experiment, **options):
    study = trialstore.open_study(experiment, sampler=sampler)
    return search(objective, experiment, study=study, **options)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (samplers.GPSampler, "TPESampler"),
        (samplers.NSGAIISampler, "FreezeThaw"),
        (samplers.NSGAIIISampler, "TPESampler"),
        (samplers.CmaEsSampler, "consider_pruned_trials=True"),
        (lambda: samplers.PartialFixedSampler({}, samplers.GPSampler()), "TPESampler"),
    ],
)
def test_a_sampler_that_cannot_learn_from_a_pause_says_so(experiment, make, remedy):
    with pytest.warns(TrialStoreWarning, match=f"only from complete trials.*{remedy}"):
        with_sampler(make(), bowl, experiment, n_trials=0, scheduler=ASHA())
    with_sampler(make(), bowl, experiment, n_trials=0)
    learner = samplers.CmaEsSampler(consider_pruned_trials=True)
    with_sampler(learner, bowl, experiment, n_trials=0, scheduler=ASHA())


def test_tpe_counts_a_resumed_trial_once_while_the_objective_sees_the_whole_study(experiment):
    counted = []

    def objective(trial, run):
        assert len(trial.study.trials) == len(experiment.trials())
        assert not trial.study.get_trials(states=[TrialState.PRUNED])
        return bowl(trial, run)

    sampler = samplers.TPESampler(
        seed=0, n_startup_trials=1, gamma=lambda n: counted.append(n) or 1
    )
    study = with_sampler(sampler, objective, experiment, n_trials=12, scheduler=ASHA())
    assert counted == list(range(1, 12)) and len(study.trials) == 12


def test_a_constraints_func_may_need_what_the_objective_sets_at_its_end(experiment):
    def objective(trial, run):
        value = bowl(trial, run)
        trial.set_user_attr("size", value)
        return value

    sampler = samplers.TPESampler(constraints_func=lambda trial: [trial.user_attrs["size"] - 9])
    study = with_sampler(sampler, objective, experiment, n_trials=4, scheduler=ASHA())
    assert study.best_trial.system_attrs["constraints"] == [study.best_value - 9]


def test_a_genetic_sampler_goes_to_the_workers_and_another_lock_is_blamed_on_its_holder(tmp_path):
    study = trialstore.open_study(experiment_at(tmp_path), sampler=samplers.NSGAIISampler())
    assert pickle.loads(pack(SimpleNamespace(study=study, scheduler=None))).study.ask().number == 0
    study.pruner.lock = threading.Lock()
    with pytest.raises(MisuseError, match="The study, with its sampler and pruner, is pickled"):
        search(bowl, experiment_at(tmp_path), n_trials=1, n_jobs=2, study=study)


def _brute_force(folder, dying=None, scheduler=None):
    def objective(trial, run):
        value = 0
        for name in "ab":
            if (run.trial.id, name) == dying:
                os._exit(9)
            value += trial.suggest_int(name, 0, 1)
        for _ in run.steps(2):
            run.report(value)
        return value

    experiment = experiment_at(folder)
    sampler = samplers.BruteForceSampler()
    with_sampler(sampler, objective, experiment, n_trials=9, scheduler=scheduler)


@pytest.mark.parametrize(("dying", "scheduler"), [(("0", "a"), None), (("2", "b"), ASHA())])
def test_brute_force_outlives_a_kill_amid_suggestions_and_then_stays_ended(
    tmp_path, dying, scheduler
):
    assert call(_brute_force, tmp_path, dying, scheduler) == 9
    for _ in range(2):
        _brute_force(tmp_path, None, scheduler)
        cells = sorted((t.params["a"], t.params["b"]) for t in experiment_at(tmp_path).trials())
        assert cells == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("scheduler", [PBT(3, ["x"]), FreezeThaw()])
def test_every_cell_of_a_grid_is_trained_whatever_a_scheduler_forks_or_proposes(
    experiment, scheduler
):
    cells = [i / 16 for i in range(1, 13)]
    for n_trials in (2, 99):
        sampler = samplers.GridSampler({"x": cells})
        options = {"n_trials": n_trials, "scheduler": scheduler}
        with_sampler(sampler, lambda *given: bowl(*given, 4), experiment, **options)
    assert sorted(t.params["x"] for t in experiment.trials() if not t.ancestry) == cells


def test_a_sampler_that_cannot_learn_from_a_pause_never_sees_a_paused_trial_as_over(experiment):
    seen = []

    class Watching(samplers.RandomSampler):
        def before_trial(self, study, trial):
            storage = study._storage
            running = storage.get_all_trials(0, states=[TrialState.RUNNING])
            assert [row.number for row in running if row.number != trial.number] == []
            seen.extend(row.state.name for row in storage.get_all_trials(0))

    with_sampler(Watching(0), bowl, experiment, n_trials=6, scheduler=ASHA())
    assert set(seen) <= {"RUNNING", "COMPLETE"} and len(seen) > 20


@pytest.mark.parametrize("change", ["delete", "enqueue"])
@pytest.mark.parametrize("earlier_trials", [3, 7])
def test_a_genetic_search_goes_on_after_a_complete_trial_is_changed(
    experiment, change, earlier_trials
):
    def objective(trial, run):
        return bowl(trial, run, steps) + trial.suggest_float("y", -1, 1)

    sampler = samplers.NSGAIISampler(population_size=4, seed=0)
    study = trialstore.open_study(experiment, sampler=sampler)
    steps = 1
    search(objective, experiment, n_trials=earlier_trials, study=study)
    steps = 2
    getattr(experiment.trial(0), change)()
    search(objective, experiment, n_trials=14, study=study)
    assert {trial.status for trial in experiment.trials()} == {"complete"}


def test_tpe_draws_as_if_each_stretch_of_training_had_been_a_pruned_trial(experiment):
    """Plain Optuna gets a trial for each one's last stretch, in the order in which those ran."""
    stretches = {}

    def note_stretch(study, row):
        stretches.pop(row.number, None)
        stretches[row.number] = row

    def objective(trial, run):
        if not run.resumed:
            plain = optuna.create_study(sampler=copy.deepcopy(sampler))
            for row in stretches.values():
                is_complete = row.state == TrialState.COMPLETE
                told = optuna.create_trial(
                    state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
                    value=row.value,
                    params=row.params,
                    distributions=row.distributions,
                    intermediate_values=row.intermediate_values,
                )
                plain.add_trial(told)
            assert trial.suggest_float("x", -1, 1) == plain.ask().suggest_float("x", -1, 1)
        return bowl(trial, run)

    sampler = samplers.TPESampler(
        seed=2, n_startup_trials=3, gamma=lambda n: n // 2, constant_liar=True
    )
    options = {"n_trials": 16, "scheduler": ASHA(), "callbacks": [note_stretch]}
    with_sampler(sampler, objective, experiment, **options)
    assert list(stretches) != sorted(stretches)
