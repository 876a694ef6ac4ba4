"""Enqueue, fork, delete and stop, under each scheduler and beside a running worker."""

import io
import shutil

import optuna
import pytest
import torch

import trialstore
from tests.helpers.processes import child, finish
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search, statuses
from tests.helpers.stocked import cli

SCHEDULERS = {
    "none": None,
    "ASHA": trialstore.ASHA(),
    "PBT": trialstore.PBT(2, ["x"]),
    "FreezeThaw": trialstore.FreezeThaw(),
}


@pytest.fixture(params=SCHEDULERS)
def options(request):
    return {"n_trials": 4, "scheduler": SCHEDULERS[request.param], "seed": 0}


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e")


class Valley:
    """Its value is best at step 4, and worse ever after."""

    def __init__(self, steps=4, failing=()):
        self.steps, self.failing, self.trained = steps, failing, []

    def __call__(self, trial, run):
        x = trial.suggest_float("x", 0.1, 1)
        for step in run.steps(self.steps):
            if run.trial.id in self.failing:
                raise RuntimeError("boom")
            self.trained.append((run.trial.id, step, x))
            run.report(x + abs(step - 4))
        return run.value


def test_one_failure_is_retried_first_and_no_other(experiment, options):
    search(Valley(failing="012"), experiment, catch=RuntimeError, **options)
    experiment.trial(1).enqueue()
    study = search(again := Valley(), experiment, **options)
    assert again.trained[0] == ("1", 1, experiment.trial(1).params["x"])
    assert [experiment.trial(n).status == "failed" for n in range(3)] == [True, False, True]
    assert_agree(experiment, study)


def test_retry_failed_takes_ids(experiment):
    search(Valley(failing="01"), experiment, n_trials=2, catch=RuntimeError)
    with pytest.raises(trialstore.MisuseError, match="trial 81"):
        search(Valley(), experiment, n_trials=2, retry_failed=["81"])
    search(Valley(), experiment, n_trials=2, retry_failed=["1"])
    assert [trial.status for trial in experiment.trials()] == ["failed", "complete"]


def test_the_best_trains_longer_and_the_study_follows_it_downhill(experiment, options):
    before = search(Valley(), experiment, **options)
    best = experiment.trial(before.best_trial)
    best.enqueue()
    after = search(longer := Valley(steps=10), experiment, **options)
    assert [step for trial, step, _ in longer.trained if trial == best.id] == [*range(5, 11)]
    assert (best.status, best.value) == ("complete", best.params["x"] + 6)
    for study in (before, after):
        assert_agree(experiment, study)


def test_a_trial_that_trains_longer_takes_its_new_schedule(experiment):
    def objective(trial, run):
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), lr=1)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        run.track(model=model, optimizer=optimizer, cosine=cosine)
        for _ in run.steps(steps):
            optimizer.step()
            cosine.step()
            run.report(cosine.get_last_lr()[0])
        return run.value

    steps = 2
    search(objective, experiment, n_trials=1)
    experiment.trial(0).enqueue()
    steps = 4
    assert search(objective, experiment, n_trials=1).best_value == pytest.approx(0)


def test_a_fork_is_enrolled_with_new_parameters_beyond_n_trials(experiment, options):
    parent = experiment.trial(search(Valley(), experiment, **options).best_trial)
    for wrong, why in (({"y": 1}, "no parameter 'y', only x"), ({"x": "a"}, "can't be 'a'")):
        with pytest.raises(trialstore.MisuseError, match=why):
            parent.fork("mine", params=wrong)
    fork = parent.fork("mine", params={"x": 0.5})
    parent.delete()
    fork.enqueue()
    study = search(longer := Valley(steps=5), experiment, **options)
    assert longer.trained[0] == ("mine", 5, 0.5) and fork.status == "complete"
    assert_agree(experiment, study)


def test_a_paused_or_pruned_trial_goes_on_when_enqueued(experiment):
    study = trialstore.open_study(experiment, pruner=optuna.pruners.ThresholdPruner(upper=0))
    search(bowl, experiment, n_trials=1, study=study)
    search(bowl, experiment, n_trials=4, scheduler=trialstore.ASHA())
    waiting = next(t for t in experiment.trials() if (t.status, t.step) == ("paused", 1))
    waiting.enqueue()
    search(bowl, experiment, n_trials=4, scheduler=trialstore.ASHA())
    experiment.trial(0).enqueue()
    search(bowl, experiment, n_trials=4, study=study)
    assert waiting.step >= 3 and experiment.trial(0).status == "complete"


def test_a_deleted_trial_still_counts_and_is_never_the_best(tmp_path, options):
    study = search(Valley(), experiment := experiment_at(tmp_path), **options)
    (best := experiment.trial(study.best_trial)).checkpoints()[0].pin()
    best.delete()
    assert not best.path.exists() and "No damage" in cli("verify", experiment.path).out
    file = optuna.storages.journal.JournalFileBackend(
        f"{experiment.path}/.trialstore/study.journal"
    )
    plain = optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(file))
    for reader in (study, plain):
        assert_agree(experiment, reader)
    left = experiment.trials()
    assert_agree(experiment, search(Valley(), experiment, **options))
    assert experiment.trials() == left
    with pytest.raises(trialstore.StateNotFoundError):
        best.enqueue()


def test_a_deleted_trials_steps_stay_spent(store):
    search(bowl, experiment := store.experiment("t", "e"), step_budget=18)
    experiment.trial(0).delete()
    search(bowl, experiment, step_budget=18)
    assert [trial.id for trial in experiment.trials()] == ["1"]


def test_the_embedded_study_follows_what_is_done_by_hand(tmp_path):
    experiment = experiment_at(tmp_path)
    study = search(bowl, experiment, n_trials=3, scheduler=trialstore.ASHA(), seed=0)
    paused = next(trial for trial in experiment.trials() if trial.status == "paused")
    with paused.run() as run:
        for _ in run.steps(9):
            run.report(-1)
    assert (experiment.trial(study.best_trial), study.best_value) == (paused, -1)
    shutil.rmtree(paused.path)
    assert_agree(experiment, trialstore.open_study(experiment))
    assert study.best_value > 0


def test_a_users_own_study_gets_one_warning(experiment):
    search(Valley(), experiment, n_trials=2, study=(study := optuna.create_study()))
    experiment.trial(0).delete()
    experiment.trial(1).enqueue()
    with pytest.warns(trialstore.TrialStoreWarning) as said:
        search(Valley(steps=5), experiment, n_trials=2, study=study)
    assert "trial 0 is deleted" in str(said[0].message) and "trial 1 is now" in str(said[1].message)
    search(Valley(steps=5), experiment, n_trials=2, study=study)


def _work(folder, name):
    objective, scheduler = Logged(folder, steps=4, hold=[("2", 1)]), SCHEDULERS[name]
    search(objective, experiment_at(folder), n_trials=4, scheduler=scheduler, seed=0)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_steering_beside_a_running_worker(tmp_path, name):
    experiment, log = experiment_at(tmp_path), Logged(tmp_path, hold=[("2", 1)])
    with child(_work, tmp_path, name) as worker:
        log.wait_until_held()
        assert "being run by process" in cli("rm", "-f", experiment.path / "2", code=2).err
        cli("rm", "--force", experiment.path / "0")
        fork = experiment.trial(1).fork("mine", params={"x": 0.25})
        cli("enqueue", fork.path)
        log.release()
        assert finish(worker) == 0
    assert fork.params == {"x": 0.25} and fork.status in ("complete", "paused", "pruned")
    assert fork.reason != "it is enqueued" and not log.repeated()
    assert [t.id for t in experiment.trials() if not t.ancestry] == ["1", "2", "3"]
    assert_agree(experiment, trialstore.open_study(experiment))


def test_stop_reaches_another_process_and_a_later_call_goes_on(tmp_path):
    experiment, log = experiment_at(tmp_path), Logged(tmp_path, steps=4, hold=[("2", 1)])
    with child(_work, tmp_path, "none") as worker:
        log.wait_until_held()
        assert "1 trial running" in cli("stop", tmp_path / "root").out
        log.release()
        assert finish(worker) == 0
    assert statuses(experiment) == {"complete": 2, "interrupted": 1}
    search(log, experiment, n_trials=4)
    assert statuses(experiment) == {"complete": 4} and not log.repeated()


def test_stop_ends_a_users_own_optimize(experiment):
    def objective(trial, run):
        for step in run.steps(3):
            if step == 2:
                experiment.stop()
        return 0

    wrapped = trialstore.resumable(objective, experiment, study := optuna.create_study())
    study.optimize(wrapped, n_trials=5)
    assert [(trial.status, trial.step) for trial in experiment.trials()] == [("interrupted", 2)]
    study.optimize(wrapped, n_trials=1)
    assert statuses(experiment) == {"complete": 1}


def test_rm_asks_before_it_takes_a_pinned_or_best_checkpoint(tmp_path, monkeypatch):
    search(bowl, experiment := experiment_at(tmp_path), n_trials=3)
    best, pinned, plain = experiment.top(3)
    pinned.checkpoints()[0].pin()
    for trial, answer, word in ((best, "", "best"), (pinned, "n\n", "pinned")):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert word in cli("rm", plain.path, trial.path, code=2).err
    assert "whole experiment" in cli("rm", experiment.path, code=2).err
    assert len(experiment.trials()) == 3
    monkeypatch.setattr("sys.stdin", io.StringIO(" Yes\r\n"))
    cli("rm", plain.path, pinned.path)
    assert experiment.trials() == [best]


def test_several_objectives_in_the_embedded_study(tmp_path):
    def objective(trial, run):
        return bowl(trial, run, steps=1), trial.params["x"]

    experiment = experiment_at(tmp_path, direction=["minimize", "maximize"])
    study = search(objective, experiment, n_trials=3)
    assert experiment_at(tmp_path).direction == ["minimize", "maximize"]
    assert [tuple(each.values) for each in study.trials] == [t.value for t in experiment.trials()]
    (doomed := experiment.trial(study.best_trials[0])).delete()
    for each in (study, trialstore.summary_study(experiment)):
        assert doomed not in map(experiment.trial, each.best_trials)
    assert list(experiment.dataframe().values_1) == list(experiment.dataframe().params_x)
    assert '"format": 2' in (experiment.path / ".trialstore/experiment.json").read_text()
    with pytest.raises(trialstore.MisuseError, match="can't change"):
        experiment_at(tmp_path, direction="minimize")


@pytest.mark.parametrize(
    "changed",
    [
        lambda trial: trial.suggest_categorical("c", [1, 2, 3]),
        lambda trial: trial.suggest_categorical("c", [3]),
        lambda trial: trial.suggest_int("c", 1, 2),
    ],
)
def test_a_changed_search_space_is_refused_before_it_fails_a_trial(experiment, changed):
    def original(trial, run):
        return trial.suggest_categorical("c", [1, 2])

    search(original, experiment, n_trials=1)
    with pytest.raises(trialstore.MisuseError, match=r"'c' as Categorical.*new name"):
        search(lambda trial, run: changed(trial), experiment, n_trials=3, catch=ValueError)
    search(original, experiment, n_trials=3)
    assert statuses(experiment) == {"complete": 3}


def test_a_finished_trial_with_no_step_left_returns_its_variable_again(experiment):
    def objective(trial, run):
        for step in run.steps(2):
            run.report(accuracy := step / 4)
        return accuracy

    search(objective, experiment, n_trials=1)
    experiment.trial(0).enqueue()
    search(objective, experiment, n_trials=1)
    assert (experiment.trial(0).status, experiment.trial(0).value) == ("complete", 0.5)
