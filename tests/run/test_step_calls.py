"""The calls that stand in for ``run.steps`` when a trainer owns the loop."""

import signal
from contextlib import suppress

import optuna
import pytest
import torch

import trialstore
from tests.helpers.processes import call
from tests.helpers.searching import assert_agree, search
from tests.helpers.training import Box, counted, experiment_at, kept
from trialstore import MisuseError, Verdict


@pytest.fixture
def trial(store):
    return store.experiment("task", "experiment", keep_last=99).trial("a")


def fit(run, n=None, last=None, in_step=lambda step: None):
    """Returns the verdicts."""
    run.track(box=(box := Box()))
    verdicts = [run.start(n)]
    while verdicts[-1] is Verdict.CONTINUE:
        step = run.begin_step()
        box.value += 1
        run.state["draws"] = [*run.state.get("draws", []), torch.rand(()).item()]
        run.report(-step)
        in_step(step)
        verdicts.append(run.end_step(last=step == last))
    return verdicts


@pytest.mark.parametrize("length", [{"n": 3}, {"last": 3}, {"n": 9, "last": 3}])
def test_paused_at_every_step_it_ends_as_a_straight_run_does(store, trial, length):
    torch.manual_seed(0)
    with store.experiment("task", "experiment").trial("straight").run() as straight:
        assert fit(straight, **length) == [Verdict.CONTINUE] * 3 + [Verdict.DONE]
    torch.manual_seed(0)
    endings = []
    for _ in range(3):
        with trial.run() as run:
            endings.append(fit(run, **length, in_step=lambda step: run.pause())[-1])
            run.unwind()
            endings.append("the code after it")
    assert endings == [Verdict.PAUSE, Verdict.PAUSE, Verdict.DONE, "the code after it"]
    assert (trial.status, counted(trial), run.state) == ("complete", 3, straight.state)


def test_a_pause_stands_without_unwinding(trial):
    with trial.run() as run:
        fit(run, 3, in_step=lambda step: run.pause())
    assert (trial.status, trial.step) == ("paused", 1)


def test_a_finished_trial_is_done_at_once_and_restored(trial):
    for expected in ([Verdict.CONTINUE, Verdict.DONE], [Verdict.DONE]):
        with trial.run() as run:
            assert fit(run, 1) == expected
            assert len(run.state["draws"]) == 1


def test_after_a_failure_past_the_last_step_only_the_code_after_it_runs(trial):
    with suppress(KeyError), trial.run() as run:
        fit(run, last=2)
        raise KeyError
    with trial.run() as run:
        assert fit(run, 9) == [Verdict.DONE]
    assert (trial.status, trial.step) == ("complete", 2)


def test_the_saved_state_can_be_read_before_the_restore_and_is_a_copy(trial):
    with trial.run() as run:
        assert run.saved_state() == {}
        fit(run, 2)
    draws = run.state["draws"]
    with trial.run() as run:
        run.saved_state()["draws"].clear()
        assert (run.saved_state(), run.state) == ({"draws": draws}, {})
        fit(run, 2)
        assert run.saved_state() == {}  # that of a second loop
    assert run.state == {"draws": draws}
    with trial.run() as run:
        run.track(box=Box())
        run.start(3)
        with pytest.raises(MisuseError, match="before the restore"):
            run.saved_state()


def test_calls_out_of_order_are_refused_and_change_nothing(trial):
    def refused(*calls):
        for each in calls:
            with pytest.raises(MisuseError):
                each()

    run = trial.run()
    refused(run.start, run.begin_step, run.end_step, run.unwind, run.saved_state)
    with run:
        refused(run.begin_step, run.end_step, lambda: run.start(-1))
        run.start(1)
        refused(run.start, run.end_step, run.report, run.pause)
        run.begin_step()
        refused(run.begin_step)
        assert run.end_step() is Verdict.DONE
        refused(run.begin_step, run.end_step)
    assert (trial.status, kept(trial)) == ("complete", [1])


def test_a_step_that_a_trainer_abandons_is_not_saved(trial):
    with pytest.raises(MisuseError, match=r"Step 2 .* never ended"), trial.run() as run:
        with suppress(ZeroDivisionError):
            fit(run, 3, in_step=lambda step: 1 / (2 - step))
        assert run.step == 2
    assert (trial.status, kept(trial)) == ("failed", [1])


def test_a_prune_saves_the_step_under_way(trial):
    def prune(step):
        raise optuna.TrialPruned

    with suppress(optuna.TrialPruned), trial.run() as run:
        fit(run, 3, in_step=prune)
    assert (trial.status, counted(trial)) == ("pruned", 1)


def test_a_skipped_step_is_never_saved_with_what_changed_after_its_end(store):
    trial = store.experiment("t", "e", save_every=3600).trial(0)
    with pytest.raises(MisuseError, match="last=True"), trial.run() as run:
        run.track(box=(box := Box()))
        run.start(), run.begin_step(), run.end_step()
        box.value = "after the step"
    assert (trial.status, kept(trial)) == ("failed", [])


def test_a_trial_whose_last_step_was_marked_trains_on_only_if_told_how_far(trial):
    for n, steps in [(None, 2), (None, 2), (3, 3)]:
        with trial.run() as run:
            fit(run, n, last=2)
        assert (trial.status, trial.step) == ("complete", steps)


@pytest.mark.parametrize("unwinds", [False, True])
@pytest.mark.parametrize("error", [trialstore.RestoreError, trialstore.UnsupportedStateError])
def test_an_error_that_a_trainer_swallows_never_completes_the_trial(trial, error, unwinds):
    with trial.run() as run:
        fit(run, 9, in_step=lambda step: run.pause())
    with pytest.raises(error), trial.run() as run:
        run.track(box=torch.nn.Linear(1, 1) if error is trialstore.RestoreError else Box())
        with suppress(error):
            run.start(9), run.begin_step()
            run.state["odd"] = object()
            run.end_step()
        if unwinds:
            run.unwind()
            pytest.fail("the code for a finished trial ran")
    assert (trial.status, trial.step) == ("failed", 1)


def _stop_in_step_2(root):
    with experiment_at(root).trial(0).run() as run:
        verdicts = fit(run, 5, in_step=lambda s: s == 2 and signal.raise_signal(signal.SIGTERM))
        (root / verdicts[-1].name).touch()
        run.unwind()


def test_a_signal_lets_the_trainer_end_before_it_ends_the_process(tmp_path):
    assert call(_stop_in_step_2, tmp_path) == -signal.SIGTERM
    trial = experiment_at(tmp_path).trial(0)
    assert (trial.status, trial.step, (tmp_path / "STOP").exists()) == ("interrupted", 2, True)


@pytest.mark.parametrize(
    ("pruner", "scheduler", "endings"),
    [
        (None, trialstore.ASHA(), {Verdict.PAUSE, Verdict.DONE}),
        (optuna.pruners.ThresholdPruner(lower=-1.5), None, {Verdict.PRUNE}),
    ],
)
def test_a_search_steers_by_verdicts(store, pruner, scheduler, endings):
    def objective(trial, run):
        seen.add(fit(run, 4)[-1])
        run.unwind()
        return run.value

    experiment, seen = store.experiment("t", "e"), set()
    study = trialstore.open_study(experiment, pruner=pruner)
    search(objective, experiment, n_trials=3, study=study, scheduler=scheduler)
    assert seen == endings
    assert_agree(experiment, study)
