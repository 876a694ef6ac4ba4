import math
import random
from dataclasses import replace
from itertools import count, pairwise, takewhile

import numpy as np
import optuna
import pytest
import torch
from optuna.distributions import FloatDistribution, distribution_to_json

import trialstore
from tests.helpers.processes import call
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search, statuses
from trialstore import FreezeThaw, MisuseError, Resume, SearchView, Start, TrialView
from trialstore._search.plan.schedule import Schedule
from trialstore._store.history import Progress
from trialstore._store.record import Record, SearchState, Status
from trialstore.schedulers import _curve_model

UNIT = FloatDistribution(0, 1)


def in_memory(direction="minimize"):
    return trialstore.Store.in_memory().experiment("t", "e", direction=direction, save_every=3600)


def thaw(objective, experiment, **options):
    return search(objective, experiment, scheduler=FreezeThaw(), seed=0, **options)


def trial_at(x, values, status="paused", last_step=50):
    """The view of a trial that has passed every rung before its last value."""
    history = dict(enumerate(values, 1))
    rungs = takewhile(lambda rung: rung in history, FreezeThaw().rungs())
    rung_values = {rung: history[rung] for rung in rungs}
    step = len(values)
    return TrialView(
        id="",
        status=status,
        step=step,
        last_step=last_step,
        params={"x": x},
        distributions={"x": UNIT},
        history=history,
        value=history.get(step),
        rung_values=rung_values,
        waits_at=step if status == "paused" and step in rung_values else None,
        passed=max(0, step - 1),
        forked_at=0,
    )


def view_of(trials):
    """A search of those trials, whose ids are their positions."""
    trials = [replace(trial, id=str(number)) for number, trial in enumerate(trials)]
    reached = {}
    waiting = {}
    for rung in sorted({rung for trial in trials for rung in trial.rung_values}):
        there = [trial for trial in trials if rung in trial.rung_values]
        reached[rung] = sorted(there, key=lambda trial: trial.rung_values[rung])
        if ranking := [trial for trial in reached[rung] if trial.waits_at == rung]:
            waiting[rung] = ranking
    running = [trial for trial in trials if trial.status == "running"]
    return SearchView(
        trials, running, reached, waiting, can_start=True, steps_left=None, sign=1, seed="0"
    )


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize(("direction", "scale"), [("minimize", 1e300), ("maximize", -1e-9)])
def test_it_finds_the_best_of_every_kind_of_parameter(direction, scale):
    def objective(trial, run):
        rate = trial.suggest_float("rate", 1e-6, 1, log=True)
        width = trial.suggest_int("width", 16, 256, step=16)
        shape = trial.suggest_categorical("shape", [(1, 2), (3,), None])
        assert trial.suggest_float("drop", 0, 0.3, step=0.1) <= 0.3
        assert trial.suggest_int("depth", 1, 8, log=True) + trial.suggest_int("fixed", 3, 3) > 3
        loss = abs(math.log10(rate) + 4) + abs(width - 64) / 100 + (shape != (3,))
        for step in run.steps(7):
            run.report(scale * (loss + 1 / step + random.gauss(0, 0.01)))
        return scale * loss

    study = thaw(objective, experiment := in_memory(direction), step_budget=90)
    assert study.best_value / scale < 0.5
    assert all(type(trial.params["width"]) is int for trial in experiment.trials())


def test_it_thaws_a_slow_starter_like_those_that_did_well():
    def curve(x, steps):  # the lower x, the worse the start and the better the end
        return [1 - x / 4 + (x - 1) * math.log(step) / 3 for step in range(1, steps + 1)]

    trials = [trial_at(x, curve(x, 12)) for x in (0.3, 0.5, 0.6, 0.8, 1)]
    trials += [trial_at(x, curve(x, 1)) for x in (0.9, 0.15, 0.7)]
    prospects = FreezeThaw().prospects(view_of(trials))
    assert [trial for trial in prospects if trial in "567"] == ["6", "7", "5"]


def test_nan_failures_and_queued_trials():
    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1)
        for step in run.steps(7):
            if x < 0.2:
                raise ArithmeticError
            run.report(math.nan if x > 0.7 else math.inf if x > 0.6 else (x - 0.4) ** 2 + 1 / step)
        return run.value

    study = trialstore.open_study(
        experiment := in_memory(), sampler=optuna.samplers.TPESampler(seed=0)
    )
    for x in (0.1, 0.9):
        study.enqueue_trial({"x": x})
    thaw(objective, experiment, step_budget=80, study=study, catch=ArithmeticError)
    trials = experiment.trials()
    assert [(t.status, t.step) for t in trials[:2]] == [("failed", 0), ("paused", 1)]
    assert study.best_params["x"] == pytest.approx(0.4, abs=0.05)
    assert all(trial.step == 1 for trial in trials if trial.params["x"] > 0.7)
    assert np.mean([0.2 < trial.params["x"] < 0.6 for trial in trials[20:]]) > 0.6


def test_parameters_that_only_some_trials_have_are_the_samplers():
    def objective(trial, run):
        if trial.suggest_categorical("kind", ["a", "b"]) == "b":
            trial.suggest_float("own", 0, 1)
        trial.suggest_float("below", 0, 1 + trial.suggest_float("top", 0, 1))
        return bowl(trial, run, 4)

    study = thaw(objective, in_memory(), n_trials=23)
    proposed = {frozenset(t.system_attrs.get("fixed_params", ())) for t in study.trials}
    assert proposed == {frozenset(), frozenset({"kind", "top", "x"})}


@pytest.mark.filterwarnings("ignore:PartialFixedSampler is experimental")
def test_a_parameter_that_the_sampler_fixes_stays_fixed():
    def objective(trial, run):
        return trial.suggest_float("y", 0, 1) + bowl(trial, run, 3)

    sampler = optuna.samplers.PartialFixedSampler({"y": 0.25}, optuna.samplers.RandomSampler(0))
    study = trialstore.open_study(experiment := in_memory(), sampler=sampler)
    thaw(objective, experiment, n_trials=13, study=study)
    assert {trial.params["y"] for trial in experiment.trials()} == {0.25}
    assert any("x" in attempt.system_attrs.get("fixed_params", ()) for attempt in study.trials)


def test_a_proposal_outside_a_range_that_has_changed_is_left_to_the_sampler():
    def objective(trial, run):
        low = 0 if int(run.trial.id) < 10 else 2
        x, n = trial.suggest_float("x", low, low + 1), trial.suggest_int("n", low, low + 1)
        assert low <= x <= low + 1 and low <= n <= low + 1
        for step in run.steps(3):
            run.report(x + 1 / step)
        return run.value

    study = thaw(objective, in_memory(), n_trials=11)
    assert any("x" in attempt.system_attrs.get("fixed_params", ()) for attempt in study.trials)


@pytest.mark.parametrize("choices", [0, 12])
def test_with_n_trials_it_repeats_no_configuration_and_completes_the_best(choices):
    def objective(trial, run):
        value = trial.suggest_int("n", 0, choices) if choices else random.random()
        for step in run.steps(7):
            run.report(value + 1 / step)
        return run.value

    study = thaw(objective, experiment := in_memory(), n_trials=13)
    trials = experiment.trials()
    assert len(trials) == 13 and statuses(experiment)["paused"] > 6
    assert study.best_value == min(trial.value for trial in trials)
    if choices:
        values = [trial.params["n"] for trial in trials]
        assert all(values[i] not in values[:i] for i in range(10, 13))


def test_it_never_pauses_a_trial_to_resume_it_next_nor_draws_a_trials_random_numbers():
    draws = {}

    def objective(trial, run):
        x = trial.suggest_float("x", -1, 1)
        for step in run.steps(12):
            draw = random.random(), np.random.rand(), torch.rand(1).item()
            assert draws.setdefault((run.trial.id, step), draw) == draw
            run.report(x * x + 1 / step)
        return run.value

    search(objective, in_memory(), n_trials=12, seed=0)
    order = []
    thaw(
        objective, in_memory(), step_budget=80, callbacks=[lambda _, row: order.append(row.number)]
    )
    assert len(order) > len(set(order)) and all(a != b for a, b in pairwise(order))


def test_a_decision_follows_from_the_records_alone():
    points = list(enumerate(np.linspace(0, 1, 25).tolist()))

    def decide_after_reading(points):
        standings = Schedule(FreezeThaw(), 1, 0).standings
        for number, x in points:
            progress = Progress(1, {1: (x - 0.3) ** 2})
            state = SearchState({"x": distribution_to_json(UNIT)})
            record = Record(
                Status.PAUSED, progress=progress, last_step=50, params={"x": x}, search=state
            )
            standings.observe(str(number), record)
        return FreezeThaw().decide(standings.view(True, None))

    first = decide_after_reading(points)
    _curve_model._fit.cache_clear()
    assert decide_after_reading(reversed(points)) == first is not None


def test_it_keeps_away_from_what_running_trials_are_about_to_show():
    trials = [trial_at(x, [1] * 50, "complete") for x in [0, 0.02, 0.5, 0.52, 0.98, 1] * 4]
    trials.append(trial_at(0.5, [1] * 50, "complete"))  # every fourth proposal is random
    first = FreezeThaw().decide(view_of(trials)).params["x"]
    second = FreezeThaw().decide(view_of([*trials, trial_at(first, [], "running")]))
    assert abs(second.params["x"] - first) > 0.2


def test_the_model_stays_small_in_a_large_search(monkeypatch):
    sizes, cholesky = [], np.linalg.cholesky
    monkeypatch.setattr(np.linalg, "cholesky", lambda m: sizes.append(len(m)) or cholesky(m))
    points = np.random.default_rng(0).random(1500).tolist()
    trials = [trial_at(x, [x + 0.2, x + 0.1]) for x in points]
    trials[700] = trial_at(0.5, [0, -1])
    assert isinstance(FreezeThaw().decide(view_of(trials)), Start | Resume)
    assert FreezeThaw().prospects(view_of(trials))[0] == "700" and max(sizes) <= 500


def _search_and_die(folder):
    thaw(Logged(folder, 4, die=[("11", 1)]), experiment_at(folder), n_trials=12)


def test_a_kill_loses_neither_a_step_nor_a_proposal(tmp_path):
    assert call(_search_and_die, tmp_path) == -9
    params = (experiment := experiment_at(tmp_path)).trial(11).params
    study = thaw(objective := Logged(tmp_path, 4), experiment, n_trials=12)
    assert objective.repeated() == {("11", 1): 2} and experiment.trial(11).params == params
    assert_agree(experiment, study)


def paused_at(objective, **options):
    """The steps at which a search's trials were paused by the scheduler, and its experiment."""
    experiment = in_memory()
    steps = set()

    def note(study, row):
        trial = experiment.trial(row)
        if trial.status == "paused" and "rung" in trial.reason:
            steps.add(trial.step)

    thaw(objective, experiment, callbacks=[note], **options)
    return steps, experiment


def noisy_bowl(steps, ends_after=None):
    """An objective that loops over `steps()`, and stops early if it is told when."""

    def objective(trial):
        x = trial.suggest_float("x", -1, 1)
        for step in trialstore.loop(steps()):
            loss = x * x + 1 / (step + 1) + random.gauss(0, 0.01)
            trial.report(loss, step)
            if step + 1 == ends_after:
                break
        return loss

    return objective


def test_the_rungs_double_and_share_the_steps_but_none_is_just_before_the_end():
    steps, experiment = paused_at(noisy_bowl(lambda: range(10)), n_trials=30)
    assert steps == {1, 2, 4}

    trained = np.array([trial.step for trial in experiment.trials()])
    for below, rung in pairwise([0, 1, 2, 4, 10]):
        assert 10 <= (trained.clip(below, rung) - below).sum() <= 60


@pytest.mark.parametrize(
    "objective",
    [noisy_bowl(lambda: range(10**6), ends_after=7), noisy_bowl(count, ends_after=7)],
    ids=["stops early", "no length"],
)
def test_trials_of_an_unknown_length_are_weeded_out_and_the_best_completed(objective):
    study = thaw(objective, experiment := in_memory(), n_trials=24)
    assert abs(study.best_params["x"]) < 0.2
    assert 1 <= statuses(experiment)["complete"] <= 10


@pytest.mark.parametrize("last_step", [8, 10**6, None])
def test_a_complete_trial_has_shown_its_end_however_early_that_came(last_step):
    def curve(x):  # low x ends at once with a fair value, and high x goes on to a better one
        return [0.5] if x < 0.5 else [0.6 / step for step in range(1, 9)]

    trials = [trial_at(x, curve(x), "complete", last_step) for x in np.linspace(0, 1, 20)]
    trials += [trial_at(0.2, [0.5], last_step=last_step), trial_at(0.8, [0.6], last_step=last_step)]
    assert FreezeThaw().prospects(view_of(trials)) == ["21", "20"]


def test_steps_go_to_the_rung_that_has_had_the_fewest():
    points = np.linspace(0, 1, 21).tolist()
    only_begun = [trial_at(x, [1]) for x in points]
    assert isinstance(FreezeThaw().decide(view_of(only_begun)), Resume)

    far_on = [trial_at(x, [1] * 32) for x in points]
    far_on += [trial_at(x, [1] * 50, "complete") for x in points]
    assert isinstance(FreezeThaw().decide(view_of(far_on)), Start)


def test_a_value_that_stands_for_several_rungs_is_judged_once():
    def objective(trial):
        x = trial.suggest_float("x", -1, 1)
        for step in trialstore.loop(range(1, 16)):
            if step % 5 == 0:
                trial.report(x * x + 1 / step, step)
        return x * x

    _, experiment = paused_at(objective, n_trials=12)
    assert {trial.reason for trial in experiment.trials() if trial.step == 5} == {
        "it waits at the rung of step 4"
    }


def test_min_steps_moves_the_first_rung():
    search(bowl, experiment := in_memory(), n_trials=11, scheduler=FreezeThaw(3))
    assert min(trial.step for trial in experiment.trials()) == 3
    with pytest.raises(MisuseError, match="min_steps"):
        FreezeThaw(0)
