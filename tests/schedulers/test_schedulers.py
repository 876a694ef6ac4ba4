import math
import os
import random

import optuna
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from torch.optim import lr_scheduler

import trialstore
from tests.helpers.faults import before_each_record
from tests.helpers.processes import call
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search, statuses
from trialstore import ASHA, PBT, MisuseError, TrialStoreWarning
from trialstore.schedulers.pbt import perturb


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e")


def scripted(values, steps=9, valued=lambda step: True):
    """Trial i reports values[i] at the steps that `valued` picks."""

    def objective(trial, run):
        for step in run.steps(steps):
            run.report(values[int(run.trial.id)] if valued(step) else None)
        return run.value

    return objective


def steps_of(experiment):
    return [trial.step for trial in experiment.trials()]


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_asha_takes_the_top_third_on_from_each_rung(direction, sign):
    experiment = trialstore.Store.in_memory().experiment("t", "e", direction=direction)
    search(scripted([sign * i for i in range(9)], 27), experiment, n_trials=9, scheduler=ASHA())
    assert steps_of(experiment) == [27, 3, 3, 1, 1, 1, 1, 1, 1]
    assert statuses(experiment) == {"complete": 1, "paused": 8}


def test_a_trial_that_earns_its_rung_goes_on_without_a_pause(experiment):
    stops = []
    callbacks = [lambda study, row: stops.append(row.user_attrs["trialstore_status"])]
    search(scripted([3, 2, 1], 3), experiment, n_trials=3, scheduler=ASHA(), callbacks=callbacks)
    assert stops == ["paused", "paused", "complete"]


@pytest.mark.parametrize(
    ("values", "steps"),
    [([5] * 6, [3, 1, 1, 1, 1, 1]), ([5, 5, 1, 5, 5, 5], [1, 1, 3, 1, 1, 1])],
    ids=["only the finalist", "only the better one"],
)
def test_asha_promotes_no_trial_that_only_ties_for_the_worst(experiment, values, steps):
    search(scripted(values, 3), experiment, n_trials=6, scheduler=ASHA())
    assert steps_of(experiment) == steps


def test_pbt_keeps_a_parameter_within_a_range_that_depends_on_another(experiment):
    seen = []

    def objective(trial, run):
        peak = trial.suggest_float("peak", 1e-3, 1e-1, log=True)
        floor = trial.suggest_float("floor", 1e-5, peak, log=True)
        seen.append((floor, peak))
        for step in run.steps(12):
            run.report(peak + 1 / step)
        return run.value

    study = trialstore.open_study(experiment)
    for peak in 0.01, 0.02, 0.03, 0.04:
        study.enqueue_trial({"peak": peak, "floor": 0.95 * peak})
    search(objective, experiment, n_trials=4, study=study, scheduler=PBT(2, ["peak"]), seed=0)
    assert all(floor <= peak for floor, peak in seen)
    assert any(floor == peak for floor, peak in seen)
    assert {(t.params["floor"], t.params["peak"]) for t in experiment.trials()} == set(seen)
    assert_agree(experiment, study)


def test_a_fork_drops_the_parameters_that_it_no_longer_suggests(experiment):
    def objective(trial, run):
        kind = trial.suggest_categorical("kind", ["a", "b"])
        value = trial.suggest_float(kind, 0, 1)
        for _ in run.steps(4):
            run.report(value)
        return run.value

    study = search(objective, experiment, n_trials=2, scheduler=PBT(1, ["kind"]), seed=0)
    assert len(experiment.trials()) > 2
    for trial in *experiment.trials(), *study.trials:
        assert trial.params.keys() == {"kind", trial.params["kind"]}


def test_asha_follows_min_steps_and_the_reduction_factor(experiment):
    search(scripted([0, 1, 2, 3], 8), experiment, n_trials=4, scheduler=ASHA(2, 2))
    assert steps_of(experiment) == [8, 4, 2, 2]


def test_a_rung_is_judged_at_the_first_valued_step_and_several_in_turn(experiment):
    objective = scripted(range(6), 12, valued=lambda step: step % 4 == 0)
    search(objective, experiment, n_trials=6, scheduler=ASHA())
    # Trial 1 clears the rung of step 1, but not that of step 3, with its value at step 4.
    assert steps_of(experiment) == [12, 4, 4, 4, 4, 4]


def test_no_rung_is_judged_at_the_last_step(experiment):
    search(scripted(range(4), 1), experiment, n_trials=4, scheduler=ASHA())
    assert statuses(experiment) == {"complete": 4}


def test_nan_is_never_promoted(experiment):
    search(scripted([math.nan] * 5 + [7]), experiment, n_trials=6, scheduler=ASHA())
    assert steps_of(experiment) == [1, 1, 1, 1, 1, 9]


def test_a_search_of_only_nan_ends(experiment):
    search(scripted([math.nan] * 4), experiment, n_trials=4, scheduler=ASHA())
    assert statuses(experiment) == {"paused": 4}


def test_if_the_finalist_fails_the_next_best_runs_to_its_end(experiment):
    def objective(trial, run):
        value = scripted([0, 1])(trial, run)
        return value or math.nan

    assert search(objective, experiment, n_trials=2, scheduler=ASHA()).best_value == 1


def test_a_finalist_that_pauses_itself_waits_for_the_next_call(experiment):
    def objective(trial, run):
        for step in run.steps(9):
            run.report(int(run.trial.id))
            if step == 5:
                run.pause()
        return run.value

    search(objective, experiment, n_trials=2, scheduler=ASHA())
    assert steps_of(experiment) == [5, 1]
    search(objective, experiment, n_trials=2, scheduler=ASHA())
    assert steps_of(experiment) == [9, 1]


def test_a_rung_is_checkpointed_whatever_save_every_says(tmp_path):
    experiment, objective = experiment_at(tmp_path, save_every=3600), Logged(tmp_path)
    search(objective, experiment, n_trials=9, scheduler=ASHA())
    assert not objective.repeated()
    assert sum(steps_of(experiment)) == len(objective.trained())


def _die_before_the_pause_is_recorded(folder):
    def die(trial, record):
        if (trial, record["status"]) == ("2", "paused"):
            os._exit(9)

    before_each_record(die)
    search(scripted([0, 1, 2]), experiment_at(folder), n_trials=3, scheduler=ASHA())


def test_a_kill_at_a_rung_earns_no_promotion(tmp_path):
    assert call(_die_before_the_pause_is_recorded, tmp_path) == 9
    experiment = experiment_at(tmp_path)
    assert (experiment.trial(2).status, experiment.trial(2).step) == ("interrupted", 1)
    study = search(scripted([0, 1, 2]), experiment, n_trials=3, scheduler=ASHA())
    assert steps_of(experiment) == [9, 1, 1]
    assert_agree(experiment, study)


@pytest.mark.parametrize(
    "make", [lambda: ASHA(0), lambda: ASHA(1, 1), lambda: ASHA(1.5), lambda: PBT(3, {"lr": 1})]
)
def test_bad_settings_are_refused(make):
    with pytest.raises(MisuseError):
        make()


def descent(used):
    """SGD on a parabola, which notes the settings of each optimizer step."""

    def objective(trial, run):
        model = torch.nn.ParameterList([torch.ones(1)])
        optimizer = torch.optim.SGD(
            model.parameters(),
            lr=trial.suggest_float("rate", 1e-3, 0.1, log=True),
            momentum=trial.suggest_float("inertia", 0.1, 0.5),
        )
        trial.suggest_categorical("other", ["a", "b", "c"])
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch)
        run.track(model=model, optimizer=optimizer, schedule=schedule)
        for step in run.steps(9):
            group = optimizer.param_groups[0]
            used[run.trial.id, step] = group["lr"], group["momentum"]
            optimizer.zero_grad()
            model[0].square().sum().backward()
            optimizer.step()
            run.report(model[0].square().item())
            schedule.step()
        return run.value

    return objective


def test_pbt_replaces_weak_trials_by_perturbed_forks_of_strong_ones(store):
    experiment, used = store.experiment("t", "e"), {}
    scheduler = PBT(interval=3, mutate=["rate", "inertia"])
    study = search(descent(used), experiment, n_trials=8, scheduler=scheduler, seed=0)
    assert statuses(experiment) == {"complete": 8, "pruned": 4}
    assert len(used) == 8 * 9
    assert_agree(experiment, study)

    originals = sorted(experiment.trials()[:8], key=lambda trial: trial.history[3])
    assert [trial.step == 3 for trial in originals] == [False] * 6 + [True] * 2
    assert "gave way" in originals[-1].reason
    for fork in experiment.trials()[8:]:
        parent_id, step = fork.ancestry[0]
        parent = experiment.trial(parent_id)
        assert step == 6 or parent in originals[:2]
        assert fork.history[step] == parent.history[step]
        assert fork.params["other"] == parent.params["other"]
        assert fork.params["rate"] != parent.params["rate"] and fork.params["rate"] <= 0.1
    for (trial, step), (lr, momentum) in used.items():
        params = experiment.trial(trial).params
        assert lr == pytest.approx(params["rate"] * 0.9 ** (step - 1), rel=1e-12)
        assert momentum == params["inertia"]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o, x: lr_scheduler.CyclicLR(o, 0.01, x, 4),
        lambda o, x: lr_scheduler.CyclicLR(o, x / 10, 1, 4, scale_fn=lambda cycle: 0.5),
        lambda o, x: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9, pct_start=x),
        lambda o, x: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9, base_momentum=x),
        lambda o, x: lr_scheduler.CosineAnnealingWarmRestarts(o, 5, eta_min=x / 10),
    ],
)
def test_a_fork_is_on_its_mutated_schedule_from_its_first_step(experiment, schedule):
    model = torch.nn.Linear(1, 1)

    def build(x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return optimizer, schedule(optimizer, x)

    def step(optimizer, scheduler):
        used = [optimizer.param_groups[0][name] for name in ("lr", "momentum")]
        optimizer.step()
        scheduler.step()
        return used

    def objective(trial, run):
        x = trial.suggest_float("x", 0.3, 0.7)
        (optimizer, scheduler), unforked = build(x), build(x)
        expected = [step(*unforked) for _ in range(6)]
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for number in run.steps(6):
            assert step(optimizer, scheduler) == pytest.approx(expected[number - 1])
            run.report(x)
        return x

    search(objective, experiment, n_trials=2, scheduler=PBT(3, ["x"]))
    assert steps_of(experiment)[2:] == [6]


@pytest.mark.parametrize(("scheduler", "complete"), [(ASHA(2, 4), 1), (PBT(2, ["x"]), 4)])
def test_another_scheduler_takes_over_trials_paused_short_of_its_rungs(
    experiment, scheduler, complete
):
    search(bowl, experiment, n_trials=2, scheduler=ASHA(), callbacks=[lambda s, _: s.stop()])
    assert steps_of(experiment) == [1]
    study = search(bowl, experiment, n_trials=complete, scheduler=scheduler)
    assert statuses(experiment)["complete"] == complete and min(steps_of(experiment)) >= 2
    assert_agree(experiment, study)


def test_a_young_forks_damaged_record_gets_back_its_own_parameters(tmp_path):
    experiment, options = experiment_at(tmp_path), {"n_trials": 2, "scheduler": PBT(1, ["x"])}

    def objective(trial, run):
        if run.trial.id == "2":
            raise KeyboardInterrupt
        return bowl(trial, run)

    with pytest.raises(KeyboardInterrupt):
        search(objective, experiment, **options)
    fork = experiment.trial(2)
    params = fork.params
    (fork.path / "meta.json").write_text("{")
    with pytest.warns(TrialStoreWarning, match="rebuilt"):
        search(bowl, experiment, **options, timeout=0)
    assert fork.params == params != experiment.trial(fork.ancestry[0][0]).params


def test_pbt_names_a_parameter_that_no_trial_has(experiment):
    with pytest.raises(MisuseError, match=r"\['lr'\].*'rate'"):
        search(descent({}), experiment, n_trials=2, scheduler=PBT(3, ["lr"]))
    search(descent({}), experiment, n_trials=2, scheduler=PBT(3, ["rate"]))
    assert statuses(experiment)["complete"] == 2


def test_pbt_replaces_every_nan_and_no_equal(experiment):
    def objective(trial, run):
        trial.suggest_float("x", 0, 1)
        for _ in run.steps(4):
            run.report(math.nan if run.trial.id in ("0", "1") else 1)
        return run.value

    search(objective, experiment, n_trials=4, scheduler=PBT(1, "x"))
    assert steps_of(experiment) == [1, 1, 4, 4, 4, 4]


def test_pbt_selects_among_members_that_join_later_too(experiment):
    def objective(trial, run):
        trial.suggest_float("x", 0, 1)
        return scripted(range(9), 2)(trial, run)

    for n_trials in (2, 4):
        search(objective, experiment, n_trials=n_trials, scheduler=PBT(1, "x"))
    assert steps_of(experiment) == [2, 1, 2, 2, 1, 2]
    assert experiment.trial(5).ancestry == [("3", 1)]


def _pbt_dying_at(folder, change):
    count = iter(range(10**6))

    def die(trial, record):
        if next(count) == change:
            os._exit(9)

    before_each_record(die)
    _pbt(folder)


def _pbt(folder):
    experiment = experiment_at(folder)
    study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler())
    options = {"n_trials": 2, "scheduler": PBT(1, ["x"]), "study": study}
    return experiment, search(Logged(folder, steps=2), experiment, **options)


def test_pbt_survives_a_kill_before_each_change_to_a_record(tmp_path):
    change = 0
    while call(_pbt_dying_at, folder := tmp_path / str(change), change) == 9:
        experiment, study = _pbt(folder)
        assert statuses(experiment) == {"complete": 2, "pruned": 1}, change
        assert not Logged(folder).repeated()
        assert_agree(experiment, study)
        change += 1
    assert change > 9


@pytest.mark.parametrize(
    "space",
    [
        FloatDistribution(1e-4, 1e-1, log=True),
        FloatDistribution(-1, 1),
        FloatDistribution(0, 1, step=0.1),
        IntDistribution(0, 3),
        IntDistribution(16, 256, step=16),
        IntDistribution(1, 100, log=True),
        CategoricalDistribution(["a", None, 3]),
    ],
)
def test_a_perturbed_value_is_new_and_within_its_range(space):
    chance = random.Random(0)
    value = space.choices[0] if isinstance(space, CategoricalDistribution) else space.low
    for _ in range(200):
        value, before = perturb(value, space, chance), value
        assert value != before
        optuna.trial.create_trial(value=0, params={"p": value}, distributions={"p": space})
