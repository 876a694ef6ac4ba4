import dataclasses
import threading

import joblib
import numpy as np
import pytest
import torch

import trialstore
from tests.helpers.searching import assert_agree, bowl, search, statuses
from trialstore import ASHA, Fork, FreezeThaw, MisuseError, Resume, Retire, Scheduler, Start


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e", save_every=3600)


class Own(Scheduler):
    def __init__(self, decide, rungs=(2,)):
        self._decide, self._rungs = decide, rungs

    def rungs(self):
        return self._rungs

    def decide(self, search):
        return self._decide(search)


def test_each_decision_is_carried_out(experiment):
    def decide(search):
        if search.can_start:
            return Start({"x": len(search.trials) / 4})
        match [trial.id for trial in search.waiting.get(2, [])]:
            case ["0", "1", "2"]:
                return Fork("0", replaces="2", params={"x": -0.125})
            case ["0", "1"]:
                return Retire("1", "it is dull")
            case ["0"]:
                return Resume("0")

    study = search(bowl, experiment, n_trials=3, scheduler=Own(decide))
    assert [(t.status, t.step, t.params["x"]) for t in experiment.trials()] == [
        ("complete", 9, 0),
        ("pruned", 2, 0.25),
        ("pruned", 2, 0.5),
        ("complete", 9, -0.125),
    ]
    assert experiment.trial(1).reason == "it is dull"
    assert_agree(experiment, study)


def test_a_trial_that_would_be_resumed_at_once_is_not_paused(experiment):
    def decide(search):
        return next((Resume(trial.id) for trial in search.trials if trial.waits_at), None)

    study = search(bowl, experiment, n_trials=2, scheduler=Own(decide, range(1, 9)))
    assert [attempt.state.name for attempt in study.trials] == ["COMPLETE"] * 2


def test_views_are_frozen_and_stay_as_they_were(experiment):
    seen = []
    search(bowl, experiment, n_trials=2, step_budget=99, scheduler=Own(seen.append))
    first = next(view for view in seen if view.waiting)
    (trial,) = first.trials
    assert (trial.status, trial.waits_at, trial.last_step, first.steps_left) == ("paused", 2, 9, 97)
    assert trial.rung_values == {2: trial.value} and trial.distributions["x"].low == -1
    with pytest.raises(dataclasses.FrozenInstanceError):
        trial.step = 0
    for mapping in (trial.history, trial.params, trial.rung_values, first.waiting, first.reached):
        with pytest.raises(TypeError):
            mapping[1] = 0


def _broken_rungs():
    yield 2
    raise KeyError("no more")


@pytest.mark.parametrize(
    ("decide", "message"),
    [
        (lambda: 1 / 0, "Own.decide failed: it raised ZeroDivisionError"),
        (lambda: "0", "'0' is not a Start, Resume"),
        (lambda: Resume("7"), "'7' is not the id of a trial"),
        (lambda: Retire(["0"]), "is not the id of a trial"),
        (lambda: Start(), "can_start is False"),
        (lambda: Fork("0", "0"), "a fork of itself"),
        (lambda: Fork("0", "1", {"y": 1}), "has no 'y'"),
        (lambda: Fork("0", "1", {"x": 5}), "x=5 is not in"),
        (lambda: Fork("0", "1", {"x": "high"}), "'x' can't be 'high'"),
        (lambda: Fork("0", "1", [1]), "params must be a dict"),
    ],
)
def test_a_bad_decision_is_an_error_that_harms_no_trial(experiment, decide, message):
    scheduler = Own(lambda search: decide() if len(search.waiting.get(2, ())) == 2 else None)
    for _ in ("at a rung", "between trials"):
        with pytest.raises(MisuseError, match=message):
            search(bowl, experiment, n_trials=2, scheduler=scheduler, catch=Exception)
        assert [(t.status, t.step) for t in experiment.trials()] == [("paused", 2)] * 2
    assert_agree(experiment, search(bowl, experiment, n_trials=2, scheduler=ASHA(2, 2)))
    assert statuses(experiment) == {"complete": 1, "paused": 1}


@pytest.mark.parametrize("rungs", [[0], [2, 2], [1.5], 3, _broken_rungs()])
def test_bad_rungs_are_an_error_that_harms_no_trial(experiment, rungs):
    scheduler = Own(lambda search: Resume("0") if search.waiting else None, rungs)
    with pytest.raises(MisuseError, match=r"Own\.rungs failed"):
        search(bowl, experiment, n_trials=1, scheduler=scheduler)
    assert_agree(experiment, search(bowl, experiment, n_trials=1, scheduler=ASHA()))
    assert statuses(experiment) == {"complete": 1}


@pytest.mark.parametrize("answer", [Retire("0"), "no", np.ones(2)])
def test_a_bad_answer_of_goes_on_is_an_error_that_harms_no_trial(experiment, answer):
    class Muddled(trialstore.ASHA):
        def goes_on(self, trial, search):
            return answer

        def decide(self, search):
            return None

    with pytest.raises(MisuseError, match="is not True, False or None"):
        search(bowl, experiment, n_trials=2, scheduler=Muddled(), catch=Exception)
    assert [(trial.status, trial.step) for trial in experiment.trials()] == [("paused", 1)]


@pytest.mark.parametrize("value", ["a", float("nan")])
def test_a_bad_value_for_the_very_first_trial_harms_none_either(experiment, value):
    class Muddled(trialstore.ASHA):
        def decide(self, search):
            return Start({"x": value})

    with pytest.raises(MisuseError, match="started trial 0 with x="):
        search(bowl, experiment, n_trials=2, scheduler=Muddled(), catch=Exception)
    search(bowl, experiment, n_trials=1, scheduler=trialstore.ASHA())
    assert [trial.status for trial in experiment.trials()] == ["complete"]


@pytest.mark.filterwarnings("ignore:Several trials run on threads")
def test_a_slow_decision_holds_up_no_other_worker_and_is_dropped_if_overtaken(experiment):
    first, done = threading.Lock(), threading.Event()

    def decide(search):
        if first.acquire(blocking=False):
            assert done.wait(60)
        return Start({"x": len(search.trials) / 4}) if search.can_start else None

    def callback(study, attempt):
        if attempt.number == 1:
            done.set()

    with joblib.parallel_config("threading"):
        search(bowl, experiment, n_trials=4, n_jobs=2, scheduler=Own(decide), callbacks=[callback])
    assert [trial.params["x"] for trial in experiment.trials()] == [0, 0.25, 0.5, 0.75]


def _heavy(values):
    def objective(trial, run):
        run.state["weights"] = torch.rand(2**16)
        for _ in run.steps(9):
            run.report(values[int(run.trial.id)])
        return run.value

    return objective


def test_a_disk_budget_evicts_what_the_scheduler_is_least_likely_to_resume():
    class Contrary(Own):
        def prospects(self, search):
            return super().prospects(search)[::-1]

    kept = {}
    for kind in (Own, Contrary):
        experiment = trialstore.Store.in_memory().experiment("t", "e", keep_last=1)
        scheduler = kind(lambda search: None, [1])
        search(
            _heavy([0, 3, 1, 4, 2]), experiment, n_trials=5, scheduler=scheduler, max_bytes="900kB"
        )
        kept[kind] = [trial.id for trial in experiment.trials() if trial.status == "paused"]
    assert kept == {Own: ["0", "2", "4"], Contrary: ["0", "1", "3"]}


@pytest.mark.parametrize("scheduler", [ASHA(), FreezeThaw()])
def test_both_budgets_together_leave_a_complete_best_trial(scheduler):
    experiment = trialstore.Store.in_memory().experiment("t", "e", keep_last=1)
    objective = _heavy([5, 3, 1, 4, 2, *range(6, 30)])
    study = search(objective, experiment, step_budget=22, scheduler=scheduler, max_bytes="900kB")
    assert study.best_value == 1 and statuses(experiment)["pruned"]
