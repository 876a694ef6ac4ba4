"""Folders and bookkeeping that are deleted or damaged by hand, also in mid-search."""

import shutil

import optuna
import pytest

import trialstore
from tests.helpers.searching import assert_agree, bowl, experiment_at, search, statuses
from tests.helpers.stocked import amend, cli
from trialstore._search.index import Index

PBT = trialstore.PBT(1, ["x"])


@pytest.fixture
def experiment(tmp_path):
    return experiment_at(tmp_path)


def doing(in_step):
    def objective(trial, run):
        x = trial.suggest_float("x", 0.01, 1)
        for step in run.steps(4):
            in_step(run)
            run.report(x + 1 / step)
        return run.value

    return objective


@pytest.mark.parametrize("as_in_format_1", [False, True])
def test_a_finished_population_stays_finished_without_its_pruned_folders(
    experiment, as_in_format_1
):
    search(doing(id), experiment, n_trials=4, scheduler=PBT)
    for trial in experiment.trials():
        if as_in_format_1:
            amend(trial, search={"place": None})
        if trial.status == "pruned":
            shutil.rmtree(trial.path)
    search(doing(pytest.fail), experiment, n_trials=4, scheduler=PBT)
    assert statuses(experiment) == {"complete": 4}


@pytest.mark.parametrize("scheduler", [PBT, trialstore.ASHA(), trialstore.FreezeThaw(), None])
def test_a_trial_deleted_in_mid_search_is_replaced_under_a_new_id(experiment, scheduler):
    def delete(run):
        if (run.trial.id, run.step) == ("2", 1):
            shutil.rmtree(experiment.path / "0")

    study = search(doing(delete), experiment, n_trials=3, scheduler=scheduler, seed=0)
    configurations = [trial.id for trial in experiment.trials() if not trial.ancestry]
    assert len(configurations) == 3 and "0" not in configurations
    assert_agree(experiment, study)


@pytest.mark.parametrize("scheduler", [PBT, trialstore.ASHA()])
def test_a_trial_deleted_just_as_it_is_resumed(experiment, scheduler):
    deleted = []

    class Deleting(optuna.samplers.RandomSampler):
        def before_trial(self, study, trial):
            if not deleted and trial.params:
                deleted.append(experiment.trial(trial).id)
                shutil.rmtree(experiment.path / deleted[0])

    study = trialstore.open_study(experiment, sampler=Deleting(0))
    search(doing(id), experiment, n_trials=4, scheduler=scheduler, study=study, seed=0)
    assert experiment.trial(deleted[0]).status == "new"
    assert len({t.id for t in experiment.trials() if t.params}) >= 4
    assert_agree(experiment, study)


@pytest.mark.parametrize(("scheduler", "leaves_a_state"), [(PBT, False), (PBT, True)])
def test_a_trial_deleted_just_as_its_scheduler_acts_on_it(
    experiment, monkeypatch, scheduler, leaves_a_state
):
    update, deleted = Index.update, []

    def delete_first(index, trial, change):
        if not deleted and trial in index.records:
            deleted.append(trial)
            shutil.rmtree(experiment.path / trial)
            if leaves_a_state:
                experiment.trial(trial).storage.save("notes", {"a": 1})
        return update(index, trial, change)

    monkeypatch.setattr(Index, "update", delete_first)
    search(doing(id), experiment, n_trials=4, scheduler=scheduler, seed=0)
    assert experiment.trial(deleted[0]).status == "new"
    assert len({t.id for t in experiment.trials() if t.params}) >= 4
    assert statuses(experiment).keys() <= {"complete", "paused", "pruned", "new"}


def test_a_trial_whose_folder_is_emptied_is_no_longer_the_best(experiment):
    search(doing(id), experiment, n_trials=2, seed=0)
    for path in experiment.top(1)[0].path.iterdir():
        path.unlink()
    assert_agree(experiment, search(doing(id), experiment, n_trials=1))


def test_the_id_of_a_waiting_fork_is_not_used_again(experiment):
    def stop(run):
        if run.step == 2:
            experiment.stop()

    search(doing(stop), experiment, n_trials=4, scheduler=PBT, seed=0)
    assert experiment.trial(4).ancestry and experiment.trial(4).status == "paused"
    shutil.rmtree(experiment.path / "4")
    search(doing(id), experiment, n_trials=4, scheduler=PBT, seed=0)
    assert experiment.trial(4).status == "new" and experiment.trial(5).ancestry


def test_deleting_the_experiment_starts_afresh(tmp_path, experiment):
    search(bowl, experiment, n_trials=1)
    experiment.trial(0).delete()
    shutil.rmtree(experiment.path)
    assert len(search(bowl, experiment_at(tmp_path), n_trials=1).trials) == 1
    assert experiment.trial(0).status == "complete"


def test_a_journal_that_is_lost_in_a_step_interrupts_the_trial(experiment):
    def lose_it(run):
        if (run.trial.id, run.step) == ("1", 2):
            (experiment.path / ".trialstore/study.journal").unlink()

    with pytest.raises(trialstore.CorruptStateError, match=r"study\.journal"):
        search(doing(lose_it), experiment, n_trials=3, catch=Exception)
    assert experiment.trial(1).status == "interrupted"
    assert_agree(experiment, search(doing(id), experiment, n_trials=3))
    assert statuses(experiment) == {"complete": 3}


def test_a_change_log_that_was_made_anew_hides_no_trial(experiment):
    def let_another_work(study, attempt):
        if attempt.number == 0:
            (experiment.path / ".trialstore/changes.log").unlink()
            search(doing(id), experiment, n_trials=4)

    search(doing(id), experiment, n_trials=4, callbacks=[let_another_work])
    assert statuses(experiment) == {"complete": 4}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("task/search/.trialstore/study.journal", b'"trial_id"', b'"trial_ie"'),
        ("task/search/.trialstore/study.journal", b"_checksum", b"_checksun"),
        ("task/search/.trialstore/deleted/0", b'"step": 9', b'"step": 8'),
        (".trialstore.json", b'"native", "lease": 0', b'"soft", "lease": 1e-9'),
    ],
)
def test_damage_that_is_still_json_is_found_and_named(tmp_path, experiment, name, old, new):
    search(bowl, experiment, n_trials=1)
    experiment.trial(0).delete()
    path = tmp_path / "root" / name
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert str(path) in cli("verify", tmp_path / "root", code=1).out
    with pytest.raises(trialstore.CorruptStateError, match=rf"{name}.* [dD]elete it"):
        search(bowl, experiment_at(tmp_path), n_trials=2)
