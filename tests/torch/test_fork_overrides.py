"""A fork trains with the settings that it was built with, and a plain resume says it does not."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs

from tests.helpers.resuming import (
    STEPS,
    assert_resumes_exactly,
    descend,
    fork_and_fresh,
    new_trials,
    small_model,
    train,
)
from tests.helpers.training import Box
from trialstore import TrialStoreWarning


class ToldTheEpoch:
    """Shaped like timm's schedulers: no LRScheduler, with its own list of the starting rates."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.starts = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]

    def step(self, epoch):
        for group, start in zip(self.optimizer.param_groups, self.starts, strict=True):
            group["lr"] = start * 0.8**epoch

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


class Decaying(ToldTheEpoch):
    """Keeps the present rate itself, and saves all of its attributes, the optimizer too."""

    def __init__(self, optimizer):
        self.optimizer, self.rate = optimizer, optimizer.param_groups[0]["lr"]

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = self.rate = self.rate * 0.8

    def state_dict(self):
        return dict(vars(self))


class Learner:
    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def _accelerated(optimizer):
    from accelerate import Accelerator

    inner = lrs.CosineAnnealingLR(optimizer, 9, 1e-4)
    optimizer, scheduler = Accelerator(cpu=True).prepare(optimizer, inner)
    return optimizer, scheduler, lambda step: scheduler.step()


def _nested(optimizer):
    inner = lrs.SequentialLR(optimizer, [lrs.LinearLR(optimizer), lrs.StepLR(optimizer, 2)], [2])
    return optimizer, Learner(inner=inner), lambda step: inner.step()


SCHEDULES = {
    "accelerate": _accelerated,
    "nested": _nested,
    "timm's kind": lambda o: (o, (scheduler := ToldTheEpoch(o)), scheduler.step),
    "handwritten": lambda o: (o, (scheduler := Decaying(o)), scheduler.step),
}


@pytest.mark.parametrize("in_wrapper", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_fork_keeps_its_new_rate(schedule, in_wrapper):
    def script(run, lr=0.1):
        model = small_model()
        optimizer, scheduler, advance = SCHEDULES[schedule](
            torch.optim.Adam(model.parameters(), lr)
        )
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        run.track(**{"learner": Learner(**objects)} if in_wrapper else objects)

        def one_step(step):
            rate = optimizer.param_groups[0]["lr"]
            descend(model, optimizer), advance(step)
            return rate

        return one_step

    fork, fresh = fork_and_fresh(script, {"lr": 0.1}, {"lr": 0.001})
    assert fork == pytest.approx(fresh)
    assert_resumes_exactly(script, [3])


def _linear(optimizer, total, warm_up=2):
    return lrs.LambdaLR(optimizer, lambda n: min(n / warm_up, 1 - n / total))


def _warm_then_cosine(optimizer, total):
    warm_up = total // STEPS
    phases = [
        lrs.LinearLR(optimizer, total_iters=warm_up),
        lrs.CosineAnnealingLR(optimizer, total - warm_up),
    ]
    return lrs.SequentialLR(optimizer, phases, [warm_up])


PER_BATCH = {
    "one cycle": lambda o, total: lrs.OneCycleLR(o, 0.1, total),
    "cosine": lrs.CosineAnnealingLR,
    "lambda": _linear,
    "sequential": _warm_then_cosine,
}


def _by_batch(run, schedule, batches):
    optimizer = torch.optim.SGD((model := small_model()).parameters(), 0.1)
    scheduler = schedule(optimizer, STEPS * batches)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)

    def one_step(step):
        rate = optimizer.param_groups[0]["lr"]
        for _ in range(batches):
            optimizer.step(), scheduler.step()
        return rate

    return one_step


@pytest.mark.parametrize("batches", [2, 8])
@pytest.mark.parametrize("name", PER_BATCH)
def test_a_fork_with_another_batch_size_is_as_far_through_its_schedule(name, batches):
    old, new = ({"schedule": PER_BATCH[name], "batches": n} for n in (4, batches))
    fork, fresh = fork_and_fresh(_by_batch, old, new)
    assert fork == pytest.approx(fresh)


def test_a_fork_is_on_its_own_lambda_from_its_first_batch():
    old, new = (
        {"schedule": lambda o, total, n=n: _linear(o, total, n), "batches": 4} for n in (2, 40)
    )
    fork, fresh = fork_and_fresh(_by_batch, old, new)
    assert fork == pytest.approx(fresh)


def test_a_schedule_whose_place_cannot_be_told_is_named():
    def stairs(optimizer, total):
        return lrs.StepLR(optimizer, total // 3)

    old, new = ({"schedule": stairs, "batches": n} for n in (4, 8))
    with pytest.warns(TrialStoreWarning, match="scheduler .* 4 times a step.* 8"):
        fork_and_fresh(_by_batch, old, new)


def test_a_fork_keeps_the_settings_of_other_objects_and_scales_an_annealed_attribute():
    def script(run, decay, temperature):
        (model := nn.Identity()).temperature = temperature
        run.track(model=model, average=(average := Box(decay)))

        def one_step(step):
            model.temperature /= 2
            return average.value + model.temperature

        return one_step

    old, new = {"decay": 0.9, "temperature": 1.0}, {"decay": 0.5, "temperature": 3.0}
    fork, fresh = fork_and_fresh(script, old, new)
    assert fork == fresh


def test_a_setting_that_training_has_changed_is_named():
    def script(run, epsilon):
        run.track(exploration=(box := Box(epsilon)))
        return lambda step: setattr(box, "value", box.value - 0.1) or box.value

    with pytest.warns(TrialStoreWarning, match="exploration was built with value=0.5"):
        fork_and_fresh(script, {"epsilon": 1.0}, {"epsilon": 0.5})


def test_a_plain_resume_with_other_settings_warns_each_time_and_its_fork_takes_them():
    def script(run, total):
        return _by_batch(run, lambda optimizer, _: lrs.CosineAnnealingLR(optimizer, total), 1)

    trials = new_trials()
    trial = train(trials(0), script, [2], total=6)
    for _ in range(2):
        with pytest.warns(TrialStoreWarning, match="scheduler's T_max is 9, not 6.*fork"):
            train(trial, script, [3, 4], total=9)
    assert trial.history[4] == train(trials(1), script, total=6).history[4]
    fork, fresh = (train(each, script, total=9) for each in (trial.fork(2), trials(3)))
    assert fork.history[5] == pytest.approx(fresh.history[5])


def test_a_plain_resume_with_another_schedule_function_warns():
    def script(run, total):
        function = partial(lambda n, total: 1 - n / total, total=total)
        return _by_batch(run, lambda optimizer, _: lrs.LambdaLR(optimizer, function), 1)

    with pytest.warns(TrialStoreWarning, match="scheduler's function has total=9, and had 6"):
        train(train(new_trials()(0), script, [2], total=6), script, total=9)


def test_a_later_phase_that_is_rebuilt_by_the_step_is_no_other_setting():
    def script(run):
        optimizer = torch.optim.SGD((model := small_model()).parameters(), 0.1)
        phase = {}

        def begin(scheduler):
            phase["scheduler"] = scheduler
            run.track(model=model, optimizer=optimizer, scheduler=scheduler)

        begin(lrs.ExponentialLR(optimizer, 0.5 if run.step >= 3 else 0.9))

        def one_step(step):
            if step == 3:
                begin(lrs.ExponentialLR(optimizer, 0.5))
            return (descend(model, optimizer), phase["scheduler"].step())[0]

        return one_step

    assert_resumes_exactly(script)


class Polynomial(lrs.LRScheduler):
    def __init__(self, optimizer, total):
        self.total = total
        super().__init__(optimizer)

    def get_lr(self):
        return [1e-3 + rate * (1 - self.last_epoch / self.total) for rate in self.base_lrs]


class Counting(Box):
    """Saves its count, and not its settings."""

    def __init__(self, optimizer, total):
        super().__init__(0)
        self.optimizer, self.total, self.peak = optimizer, total, optimizer.param_groups[0]["lr"]

    def step(self):
        self.value += 1
        self.optimizer.param_groups[0]["lr"] = 1e-3 + self.peak * (1 - self.value / self.total)


class Told(Counting):
    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 1e-3 + self.peak * (1 - epoch / self.total)


class Recursive(Counting):
    def step(self):
        self.optimizer.param_groups[0]["lr"] *= 1 - 1 / self.total


def _handwritten(run, kind, lr=0.1, total=10):
    optimizer = torch.optim.SGD((model := small_model()).parameters(), lr)
    run.track(model=model, optimizer=optimizer, scheduler=(scheduler := kind(optimizer, total)))

    def one_step(step):
        rate = optimizer.param_groups[0]["lr"]
        optimizer.step(), scheduler.step(*[step - 1] if kind is Told else [])
        return rate

    return one_step


@pytest.mark.parametrize("new", [{"lr": 0.01}, {"total": 20}])
@pytest.mark.parametrize("kind", [Polynomial, Counting, Told])
def test_a_fork_is_on_a_handwritten_curve_from_its_first_step(kind, new):
    fork, fresh = fork_and_fresh(partial(_handwritten, kind=kind), {}, new)
    assert fork == pytest.approx(fresh)


def test_a_handwritten_schedule_without_a_formula_takes_a_rate_and_names_another_setting():
    script = partial(_handwritten, kind=Recursive)
    fork, fresh = fork_and_fresh(script, {}, {"lr": 0.01})
    assert fork == pytest.approx(fresh)
    with pytest.warns(TrialStoreWarning, match="scheduler was built with total=20, not 10"):
        fork_and_fresh(script, {}, {"total": 20})


def _layer(run, setting, build, advance):
    layer = nn.Identity()
    layer.own, layer.cache = build(setting), None
    run.track(model=layer)
    return lambda step: advance(layer)


def _count_beside(layer):
    layer.own["calls"] += 1
    return layer.own["loss"]["weight"] + len(layer.own["folder"]) + layer.own["calls"]


def _config(weight):
    return {"calls": 0, "loss": {"weight": weight}, "folder": str(weight), "act": torch.relu}


def _halve(layer):
    layer.own *= 0.5
    return layer.own


def _approach_one(layer):
    layer.own = 1 - (1 - layer.own) / 2
    return layer.own


KEPT = {
    "beside a counter": (_config, _count_beside),
    "annealed tensor": (torch.tensor, _halve),
    "annealed NumPy number": (np.float64, _halve),
    "decay that stays below 1": (float, _approach_one),
    "weight of a loss": (
        lambda weight: nn.BCEWithLogitsLoss(pos_weight=torch.full((3,), weight)),
        lambda layer: layer.own.pos_weight.sum(),
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_fork_keeps_a_layers_setting(name):
    script = partial(_layer, build=KEPT[name][0], advance=KEPT[name][1])
    fork, fresh = fork_and_fresh(script, {"setting": 0.9}, {"setting": 0.99})
    assert fork == pytest.approx(fresh)


def _count_down(layer):
    layer.own -= 1
    return layer.own


def _fill_cache(layer):
    layer.cache = torch.ones(2) * layer.own if layer.cache is None else layer.cache
    return layer.cache.sum()


@pytest.mark.parametrize(
    ("build", "advance", "text"),
    [
        (int, _count_down, "model.own was built as 20, .* from its parent's 10 to 7"),
        (float, _fill_cache, "own=20.0, but has the cache that its parent made with 10.0"),
        (lambda x: nn.Buffer(torch.tensor(float(x))), id, "own=20, but that is a buffer"),
    ],
)
def test_a_layers_setting_that_a_fork_cannot_keep_is_named(build, advance, text):
    script = partial(_layer, build=build, advance=advance)
    with pytest.warns(TrialStoreWarning, match=text):
        fork_and_fresh(script, {"setting": 10}, {"setting": 20})


def test_an_activation_beside_a_forks_new_setting_raises_no_alarm():
    def keep_activation(layer):
        layer.cache = torch.ones(2) * layer.own
        return layer.cache.sum()

    script = partial(_layer, build=float, advance=keep_activation)
    fork, fresh = fork_and_fresh(script, {"setting": 10}, {"setting": 20})
    assert fork == fresh


def test_a_fork_keeps_a_rate_and_a_weight_that_are_in_run_state():
    def script(run, lr, weight):
        optimizer = torch.optim.SGD((model := small_model()).parameters(), lr)
        run.track(model=model, optimizer=optimizer)
        run.state.update(lr=lr, weight=weight, total=0.0)

        def one_step(step):
            run.state["total"] += 1
            run.state["lr"] *= 0.9
            return sum(run.state.values())

        return one_step

    fork, fresh = fork_and_fresh(script, {"lr": 0.1, "weight": 1.0}, {"lr": 0.2, "weight": 5.0})
    assert fork == pytest.approx(fresh)
