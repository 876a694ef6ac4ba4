"""Enqueueing and deleting take away no result, and refund nothing."""

import pytest

import trialstore
from tests.helpers.searching import assert_agree, bowl, experiment_at, search
from tests.helpers.stocked import cli, train


@pytest.fixture
def experiment(tmp_path):
    return experiment_at(tmp_path)


def returning(value, steps):
    def objective(trial, run):
        for step in run.steps(steps):
            run.report(step)
        return value

    return objective


def test_an_enqueued_trial_keeps_its_result_until_it_trains_on(experiment):
    def failing(trial, run):
        for _ in run.steps(5):
            raise MemoryError

    search(returning(0.5, steps=2), experiment, n_trials=1)
    trial = experiment.trial(0)
    trial.enqueue()
    assert (trial.status, trial.value) == ("paused", 0.5)
    search(failing, experiment, n_trials=1, catch=MemoryError)
    assert (trial.status, trial.value) == ("failed", 0.5)
    with trial.run() as run:
        for step in run.steps(4):
            run.report(step)
            run.pause()
    assert (trial.status, trial.value) == ("paused", 3)


@pytest.mark.parametrize(("name", "way_out"), [("best", "fork"), ("other", "enqueue_trial")])
def test_a_collected_trial_is_refused_and_keeps_its_curve(experiment, name, way_out):
    train(experiment.trial("best"), [1, 2])
    train(experiment.trial("other"), [3, 4])
    experiment.gc(ttl=0)
    trial = experiment.trial(name)
    before = trial.history
    with pytest.raises(trialstore.StateNotFoundError, match=f"step 2 was collected.*{way_out}"):
        trial.enqueue()
    assert "was collected" in cli("enqueue", trial.path, code=2).err
    assert (trial.status, trial.history) == ("complete", before)


def test_a_collected_trial_keeps_its_curve_if_a_new_run_fails_at_once(experiment):
    train(experiment.trial("best"), [1])
    trial = train(experiment.trial("other"), [3, 4])
    experiment.gc(ttl=0)
    with (
        pytest.warns(trialstore.TrialStoreWarning, match="that checkpoint is gone"),
        pytest.raises(MemoryError),
        trial.run() as run,
    ):
        for _ in run.steps(3):
            raise MemoryError
    assert trial.history == {1: 3, 2: 4}


@pytest.mark.filterwarnings("ignore:The step budget has too few steps")
@pytest.mark.parametrize("limit", [{"n_trials": 3}, {"step_budget": 27}])
def test_a_deleted_trial_still_counts_when_its_id_is_used_again(experiment, limit):
    search(bowl, experiment, **limit)
    for _ in range(2):
        experiment.trial(1).delete()
        experiment.trial(0).fork(1).enqueue()
        search(bowl, experiment, **limit)
        assert [trial.id for trial in experiment.trials()] == ["0", "1", "2"]


def test_deleting_a_beaten_trial_rewrites_no_journal_until_the_study_is_read(experiment):
    study = search(bowl, experiment, n_trials=4, seed=0)
    journal = experiment.path / ".trialstore" / "study.journal"
    before = journal.read_bytes()
    *_, worse, worst = experiment.top(4)
    worst.delete()
    worse.delete()
    experiment.top(1)[0].fork(worst.id)  # which must not bring the old result back
    assert journal.read_bytes() == before
    assert_agree(experiment, study)
    assert journal.read_bytes().count(b"trialstore_withdrawn") == 2


@pytest.mark.filterwarnings("ignore:The step budget has too few steps")
@pytest.mark.parametrize("was_taken_up", [False, True])
def test_an_enqueued_trial_is_complete_again_if_it_is_collected(experiment, was_taken_up):
    search(returning(0.5, steps=2), experiment, n_trials=2)
    trial = experiment.trial(1)
    trial.enqueue()
    if was_taken_up:
        search(returning(0.1, steps=9), experiment, n_trials=2, step_budget=5)
    experiment.gc(ttl=0, include_paused=True)
    assert (trial.status, trial.value, trial.checkpoints()) == ("complete", 0.5, [])
    assert_agree(experiment, search(returning(0.1, steps=9), experiment, n_trials=2))


def test_an_enqueued_trial_whose_set_up_fails_stays_the_best_of_both_studies(experiment):
    def failing(trial):
        raise FileNotFoundError("the data set")

    search(returning(0.5, steps=2), experiment, n_trials=1)
    experiment.trial(0).enqueue()
    study = search(failing, experiment, n_trials=1, catch=FileNotFoundError)
    assert study.best_value == trialstore.summary_study(experiment).best_value == 0.5
