import math
import os
import shutil

import pytest
import torch
from torch.optim import lr_scheduler as lrs

import trialstore
from tests.helpers import processes
from tests.helpers.stocked import Model, train
from tests.helpers.training import (
    Box,
    assert_same,
    count,
    counted,
    descend,
    experiment_at,
    flip_last_byte,
    kept,
)
from trialstore import MisuseError, TrialStoreWarning


@pytest.fixture
def experiment(store):
    return store.experiment("task", "experiment")


def test_a_trial_creates_nothing_until_it_is_written_to(experiment):
    trial = experiment.trial(7)
    assert (trial.id, trial.status, trial.step, trial.value) == ("7", "new", 0, None)
    assert (trial.params, trial.history, trial.metrics, kept(trial)) == ({}, {}, {}, [])
    for load in (trial.load, experiment.best, lambda: trial.fork("b")):
        with pytest.raises(FileNotFoundError):
            load()
    assert experiment.trials() == []
    count(experiment.trial("7"), 1)
    assert (experiment.trials(), trial.status) == ([trial], "complete")


def test_an_experiment_remembers_its_settings(store):
    store.experiment("t", "e", direction="maximize", keep_last=1, keep_best=2)
    trial = store.experiment("t", "e").trial(0)
    count(trial, 5, [1, 9, 8, 2, 3])
    assert kept(trial) == [2, 3, 5]
    with pytest.raises(MisuseError, match="can't change"):
        store.experiment("t", "e", direction="minimize")


def test_the_default_direction_is_fixed_once_it_has_chosen_checkpoints(store):
    count(store.experiment("t", "e").trial(0), 1)
    with pytest.raises(MisuseError, match="can't change"):
        store.experiment("t", "e", direction="maximize")


@pytest.mark.parametrize(
    "settings", [{"direction": "up"}, {"keep_last": 0}, {"keep_best": -1}, {"save_every": -1}]
)
def test_bad_settings_are_refused_and_create_nothing(store, settings):
    with pytest.raises(MisuseError):
        store.experiment("t", "e", **settings)
    assert store.experiments() == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 5, 6]),
        ({"direction": "maximize"}, [3, 5, 6]),
        ({"keep_last": 1, "keep_best": 0}, [6]),
        ({"keep_last": 1, "keep_best": 2}, [2, 5, 6]),
    ],
)
def test_retention_keeps_the_last_and_the_best_across_a_pause(store, settings, expected):
    trial, values = store.experiment("t", "e", **settings).trial(0), [5, 1, 9, math.nan, 1, 4]
    count(trial, 6, values, pause_at=3)
    count(trial, 6, values)
    assert kept(trial) == expected


def test_asking_for_a_removed_step_lists_those_that_exist(experiment):
    count(trial := experiment.trial(0), 5)
    with pytest.raises(FileNotFoundError, match=r"Step 2 .* removed by retention.*\[1, 4, 5\]"):
        trial.load(2)
    with pytest.raises(FileNotFoundError, match="not been reached"):
        trial.fork("b", step=6)


def test_best_is_the_best_kept_checkpoint_of_all_trials(experiment):
    count(experiment.trial("a"), 3, [5, 4, 3])
    count(experiment.trial("b"), 4, [6, 2, 7, 8])
    best, box = experiment.best(), Box()
    best.restore(box=box)
    assert (best.trial.id, best.step, best.value, box.value) == ("b", 2, 2, 2)
    assert best.load()["box"] == {"value": 2}
    assert best.path == (experiment.path and experiment.path / "b" / "step-000002.state")


def test_a_pin_outlasts_retention_until_it_is_taken_off(experiment):
    count(trial := experiment.trial(0), 2)
    checkpoint = trial.checkpoints()[-1]
    checkpoint.pin()
    count(trial, 5)
    assert (kept(trial), checkpoint.pinned) == ([1, 2, 4, 5], True)
    checkpoint.unpin()
    count(trial, 6)
    assert kept(trial) == [1, 5, 6]
    with pytest.raises(FileNotFoundError, match="removed"):
        checkpoint.pin()


def test_a_fork_goes_on_from_its_step_and_leaves_its_parent_alone(experiment):
    count(parent := experiment.trial("a"), 3)
    child = parent.fork("b", step=2)
    assert (child.status, child.history, child.ancestry) == ("paused", {1: 1, 2: 2}, [("a", 2)])
    assert (count(child, 4), counted(child)) == ([3, 4], 4)
    assert (parent.status, kept(parent)) == ("complete", [1, 2, 3])
    with pytest.raises(MisuseError, match="exists"):
        parent.fork("b")


def test_a_fork_of_a_trial_that_stopped_early_trains_on(experiment):
    with experiment.trial("a").run() as run:
        run.track(box=Box())
        for _ in run.steps(3):
            break
    assert count(run.trial.fork("b"), 3) == [2, 3]


def _warm_up_then_cosine(o, length=3):
    phases = [lrs.LinearLR(o, 0.1, total_iters=length), lrs.CosineAnnealingLR(o, 9, 1e-3)]
    return lrs.SequentialLR(o, phases, [length])


SCHEDULERS = {
    "none": lambda o: None,
    "lambda": lambda o: lrs.LambdaLR(o, lambda step: step / 8),
    "multiplicative": lambda o: lrs.MultiplicativeLR(o, lambda step: 0.9),
    "step": lambda o: lrs.StepLR(o, 2),
    "multistep": lambda o: lrs.MultiStepLR(o, [2, 6]),
    "constant": lambda o: lrs.ConstantLR(o, 0.5, 6),
    "linear": lambda o: lrs.LinearLR(o, 0.1, total_iters=6),
    "exponential": lambda o: lrs.ExponentialLR(o, 0.9),
    "polynomial": lambda o: lrs.PolynomialLR(o, 10, 2),
    "cosine": lambda o: lrs.CosineAnnealingLR(o, 10, 1e-3),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 3, 2),
    "cyclic": lambda o: lrs.CyclicLR(o, o.defaults["lr"], 4 * o.defaults["lr"], 3),
    "one cycle": lambda o: lrs.OneCycleLR(o, o.defaults["lr"], total_steps=10),
    "plateau": lambda o: lrs.ReduceLROnPlateau(o, patience=1),
    "sequential": _warm_up_then_cosine,
    "long warm-up": lambda o: _warm_up_then_cosine(o, 6),
    "chained": lambda o: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.5), lrs.ExponentialLR(o, 0.9)]),
}


def _settings_by_step(trial, n, schedule=lambda o: None, kind=torch.optim.AdamW, **settings):
    seen = []
    with trial.run() as run:
        model = torch.nn.Linear(2, 1)
        optimizer = kind(model.parameters(), **settings)
        run.track(model=model, optimizer=optimizer)
        if scheduler := schedule(optimizer):
            run.track(scheduler=scheduler)
        for _ in run.steps(n):
            seen.append({name: optimizer.param_groups[0][name] for name in ("lr", *settings)})
            descend(optimizer, model(torch.ones(2)).sum())
            if scheduler:
                scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))
    return seen


def _rates(*args, **kwargs):
    return [float(settings["lr"]) for settings in _settings_by_step(*args, **kwargs)]


@pytest.fixture
def trials():
    return trialstore.Store.in_memory().experiment("t", "e").trial


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes_exactly_and_a_fork_uses_its_own_rate(trials, name):
    schedule = SCHEDULERS[name]
    whole, other = (_rates(trials(str(lr)), 8, schedule, lr=lr) for lr in (0.1, 0.03))
    first = _rates(trials("a"), 4, schedule, lr=0.1)
    same, changed = trials("a").fork("same"), trials("a").fork("changed")
    assert first + _rates(trials("a"), 8, schedule, lr=0.1) == whole
    assert first + _rates(same, 8, schedule, lr=0.1) == whole
    resumed_twice = _rates(changed, 6, schedule, lr=0.03) + _rates(changed, 8, schedule, lr=0.03)
    assert resumed_twice == pytest.approx(other[4:], rel=1e-12)


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        (lrs.CosineAnnealingLR, {"T_max": 4}, {"T_max": 8}),
        (lrs.MultiStepLR, {"milestones": [2]}, {"milestones": [2, 6]}),
        (lrs.LinearLR, {"start_factor": 0.1}, {"start_factor": 0.5}),
        (lrs.ExponentialLR, {"gamma": 0.9}, {"gamma": 0.5}),
    ],
)
def test_a_fork_follows_the_schedule_it_was_built_with(trials, kind, old, new):
    _rates(trials("a"), 4, lambda o: kind(o, **old))
    expected = _rates(trials("whole"), 8, lambda o: kind(o, **new))[4:]
    assert _rates(trials("a").fork("b"), 8, lambda o: kind(o, **new)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {"weight_decay": 0, "betas": (0.8, 0.9), "eps": 1e-6}),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "foreach": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.RMSprop, {"momentum": 0.9, "centered": True}),
    ],
)
def test_a_fork_uses_the_optimizer_settings_it_was_built_with(trials, kind, settings):
    _settings_by_step(trials("a"), 2, kind=kind, lr=0.1)
    seen = _settings_by_step(trials("a").fork("b"), 3, kind=kind, lr=0.1, **settings)
    assert seen == [{"lr": 0.1, **settings}]


def test_a_rate_that_is_a_tensor_forks_too(trials):
    _rates(trials("a"), 2, SCHEDULERS["step"], lr=torch.tensor(0.5))
    forked = _rates(trials("a").fork("b"), 3, SCHEDULERS["step"], lr=torch.tensor(0.25))
    assert forked == pytest.approx([0.025])


def test_a_resume_that_is_no_fork_keeps_the_saved_rate(trials):
    _rates(trials("a"), 1, lr=0.1)
    with pytest.warns(TrialStoreWarning, match="optimizer's lr is 0.5, not 0.1"):
        assert _rates(trials("a"), 2, lr=0.5) == [0.1]


def test_a_second_owner_is_refused_and_disturbs_nothing(experiment):
    trial = experiment.trial(0)
    with trial.run() as run:
        for _ in run.steps(2):
            with pytest.raises(trialstore.TrialBusyError), trial.run():
                pass
            assert trial.status == "running"
    assert (trial.status, trial.step) == ("complete", 2)


def _hold_at_step_3(root, reached):
    with experiment_at(root).trial(0).run() as run:
        run.track(box=(box := Box()))
        for step in run.steps(5):
            box.value += 1
            if step == 3:
                reached.send(os.fork() or None)  # a child, as a DataLoader would have
                processes.wait_until(lambda: False)


def test_a_killed_owner_frees_its_trial_at_once_though_its_child_lives(tmp_path):
    ours, theirs = processes.context.Pipe()
    trial = experiment_at(tmp_path).trial(0)
    with processes.child(_hold_at_step_3, tmp_path, theirs) as owner:
        processes.wait_until(ours.poll)
        assert (trial.status, trial.step) == ("running", 2)
        with pytest.raises(trialstore.TrialBusyError, match=str(owner.pid)):
            count(trial, 5)
        owner.kill()
        processes.finish(owner)
        assert (trial.status, trial.step) == ("interrupted", 2)
        assert (count(trial, 5), counted(trial)) == ([3, 4, 5], 5)


@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: os.truncate(path, 0)])
def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(tmp_path, damage):
    count(trial := experiment_at(tmp_path).trial(0), 3)
    damage(trial.checkpoints()[-1].path)
    with pytest.raises(trialstore.CorruptStateError):
        trial.load()
    with pytest.warns(TrialStoreWarning, match="set aside .* falls back to step 2"):
        assert count(trial, 4, [1, 2, 30, 40]) == [3, 4]
    assert (counted(trial), trial.history[3]) == (4, 30)
    assert (trial.path / "step-000003.state.damaged").exists()


@pytest.mark.parametrize("content", ["", "{", "[]", '{"trialstore": {}}', None])
def test_a_damaged_meta_json_costs_no_step_history_or_pin(tmp_path, content):
    experiment = experiment_at(tmp_path)
    count(trial := experiment.trial("a"), 2)
    count(experiment.trial("b"), 1)
    trial.checkpoints()[-1].pin()
    meta = trial.path / "meta.json"
    meta.unlink() if content is None else meta.write_text(content)
    with pytest.warns(TrialStoreWarning, match="rebuilt.*Lost"):
        assert [each.step for each in experiment.trials()] == [2, 1]
    assert count(trial, 5) == [3, 4, 5]
    assert (kept(trial), list(trial.history)) == ([1, 2, 4, 5], [1, 2, 3, 4, 5])


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "/x", "a\0", "é" * 200, 1.5, None])
def test_a_name_that_a_root_cannot_hold_is_refused(store, experiment, name):
    count(trial := experiment.trial(0), 1)
    for use in (experiment.trial, trial.fork, lambda name: store.experiment(name, "e")):
        with pytest.raises(MisuseError):
            use(name)
    with pytest.raises(MisuseError):
        store.experiment("t", name)


@pytest.mark.parametrize("name", ["lr=0.1 wd=1e-3", "試行", ".hidden", "a.state", "x" * 255])
def test_spaces_dots_and_any_script_work_in_names(store, name):
    count(store.experiment(name, name).trial(name), 1)
    assert store.experiment(name, name).best().trial.id == name


def test_a_moved_root_and_a_copied_trial_folder_work(tmp_path):
    count(experiment_at(tmp_path / "old").trial("a"), 2)
    os.rename(tmp_path / "old", tmp_path / "new")
    trial = experiment_at(tmp_path / "new").trial("a")
    assert count(trial, 3) == [3]
    copy = experiment_at(tmp_path / "other").trial("copy")
    shutil.copytree(trial.path, copy.path)
    expected = trial.load()
    shutil.rmtree(tmp_path / "new")
    assert_same(trialstore.load(copy.path / "step-000003.state"), expected)
    assert (count(copy, 4), counted(copy)) == ([4], 4)


def test_a_trials_storage_holds_the_users_states_beside_its_checkpoints(experiment):
    trial = experiment.trial(0)
    with trial.run() as run:
        for _ in run.steps(1):
            trial.storage.save("notes", [1])
            trial.storage.meta.save({"mine": 1})
    assert (trial.storage.load("notes"), trial.storage.meta.load()) == ([1], {"mine": 1})
    with pytest.raises(MisuseError, match="only a run"):
        trial.storage.save("step-000001", {})
    with pytest.raises(MisuseError, match="reserved"):
        trial.storage.meta.save({"trialstore": 1})
    assert (trial.status, kept(trial)) == ("complete", [1])


def test_collection_spares_a_users_state_named_exception(store):
    experiment = store.experiment("t", "e")
    trial = train(experiment.trial("a"), [2, 1])
    trial.storage.save("exception", trial.load())
    experiment.gc(ttl=0)
    assert "exception" in trial.storage.names()


def test_a_failure_does_not_replace_a_users_state_named_exception(store):
    trial = train(store.experiment("t", "e").trial("a"), [2, 1])
    trial.storage.save("exception", {"last_good": trial.load()})
    with pytest.raises(ZeroDivisionError), trial.run() as run:
        run.track(model=Model())
        for _ in run.steps(3):
            raise ZeroDivisionError
    assert "last_good" in trial.storage.load("exception")
