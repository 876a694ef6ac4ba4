"""An object that is older than the trial is its own if the objective starts it afresh."""

import argparse
import random
from types import ModuleType, SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import trialstore
from tests.helpers.looping import INF, X, build, one_epoch, paused, plain

MAKERS = []


def maker(make_objective):
    MAKERS.append(make_objective)
    return make_objective


def losses_of(trial, on_loss):
    model, optimizer = build(trial)
    for epoch in trialstore.loop(range(4)):
        loss = one_epoch(model, optimizer)
        trial.report(loss, epoch)
        on_loss(loss)


@maker
def attributes_set_by_a_method():
    class Objective:
        def reset(self):
            self.best = INF
            self.epochs = 0

        def __call__(self, trial):
            self.reset()
            model, optimizer = build(trial)
            for epoch in trialstore.loop(range(4)):
                self.epochs += 1
                self.best = min(self.best, one_epoch(model, optimizer))
                trial.report(self.best, epoch)
            return self.best + self.epochs

    return Objective()


@maker
def class_variables_that_are_set_afresh():
    class Config:
        @classmethod
        def reset(cls):
            cls.epochs = 0

    def objective(trial):
        Config.reset()
        Config.best = INF
        model, optimizer = build(trial)
        for epoch in trialstore.loop(range(4)):
            Config.epochs += 1
            Config.best = min(Config.best, one_epoch(model, optimizer))
            trial.report(Config.best, epoch)
        return Config.best + Config.epochs

    return objective


@maker
def class_variables_that_are_set_afresh_in_other_ways():
    class Config:
        history: ClassVar = []

        @staticmethod
        def reset():
            Config.epochs = 0

    class Counter:
        def __init__(self):
            Counter.calls = 0

    class Settings:
        pass

    def objective(trial):
        build(trial)
        Config.reset()
        Config.history.clear()
        Config.scale = lambda rate: rate
        Counter()
        for name, value in trial.params.items():
            setattr(Settings, name, value)
        for epoch in trialstore.loop(range(4)):
            Config.epochs += 1
            Counter.calls += 1
            Settings.lr /= 2
            Config.history.append(Config.scale(Settings.lr))
            Config.scale = lambda rate: 3 * rate
            trial.report(Settings.lr, epoch)
        return sum(Config.history) + Config.epochs + Counter.calls

    return objective


@maker
def a_modules_attribute_that_is_set_afresh():
    config = ModuleType("config")

    def objective(trial):
        build(trial)
        config.rate = trial.params["lr"]
        for epoch in trialstore.loop(range(4)):
            config.rate /= 2
            trial.report(config.rate, epoch)
        return config.rate

    return objective


@maker
def a_class_that_the_objective_defines():
    def objective(trial):
        class Totals:
            count = 0

            def add(self, loss):
                Totals.count += 1
                Totals.last = loss

        losses_of(trial, Totals().add)
        return Totals.count + Totals.last

    return objective


@maker
def a_cleared_list():
    history = []

    def objective(trial):
        history.clear()
        losses_of(trial, history.append)
        return sum(history)

    return objective


@maker
def a_zeroed_array():
    totals = np.zeros(1)

    def objective(trial):
        totals.fill(0)
        losses_of(trial, lambda loss: np.add(totals, loss, out=totals))
        return totals.item()

    return objective


@maker
def generators_seeded_again():
    noise = random.Random()
    order = torch.Generator()
    loader = DataLoader(X, 32, shuffle=True, generator=order)

    def objective(trial):
        build(trial)
        noise.seed(1)
        order.manual_seed(0)
        total = 0.0
        for epoch in trialstore.loop(range(4)):
            total += noise.random() + next(iter(loader)).sum().item()
            trial.report(total, epoch)
        return total

    return objective


@maker
def arguments_updated_with_the_parameters():
    args = argparse.Namespace(lr=0)

    def objective(trial):
        build(trial)
        vars(args).update(trial.params)
        for epoch in trialstore.loop(range(4)):
            args.lr /= 2
            trial.report(args.lr, epoch)
        return args.lr

    return objective


@maker
def a_search_wide_best_beside_the_trials_own():
    class Objective:
        def __init__(self):
            self.best = INF
            self.seen = []

        def __call__(self, trial):
            model, optimizer = build(trial)
            own = SimpleNamespace()
            own.best = INF
            for epoch in trialstore.loop(range(4)):
                loss = one_epoch(model, optimizer)
                trial.report(loss, epoch)
                own.best = min(own.best, loss)
                self.seen.append(loss)
                if loss < self.best:
                    self.best = loss
            return own.best + (self.best - min(self.seen))

    return Objective()


@maker
def a_user_attribute_set_before_the_loop_and_in_it():
    def objective(trial):
        model, optimizer = build(trial)
        trial.set_user_attr("second loss", INF)
        for epoch in trialstore.loop(range(4)):
            loss = one_epoch(model, optimizer)
            trial.report(loss, epoch)
            if epoch == 1:
                trial.set_user_attr("second loss", loss)
        return trial.user_attrs["second loss"]

    return objective


@pytest.mark.parametrize("make_objective", MAKERS, ids=lambda make: make.__name__)
def test_a_pause_changes_nothing(make_objective, tmp_path):
    rates = (0.05, 0.01)
    assert paused(make_objective(), tmp_path, rates) == plain(make_objective(), rates)


def test_a_class_variable_that_counts_over_all_trials_is_not_rolled_back(tmp_path):
    class Totals:
        epochs = 0

    def objective(trial):
        build(trial)
        for epoch in trialstore.loop(range(4)):
            Totals.epochs += 1
            trial.report(0, epoch)
        return 0

    paused(objective, tmp_path, rates=(0.05, 0.01))
    assert Totals.epochs == 8


@pytest.mark.parametrize("make_record", [SimpleNamespace, lambda: type("Record", (), {})])
def test_a_record_of_all_trials_keeps_the_trial_that_set_it(make_record):
    def train(trial, losses):
        with trial.run() as run:
            for loss in trialstore.loop(losses):
                if loss < record.loss:
                    record.loss = loss
                    record.trial = trial.id
                run.pause()

    record = make_record()
    record.loss = INF
    experiment = trialstore.Store.in_memory().experiment("t", "e")
    train(experiment.trial("first"), [2, 3])
    train(experiment.trial("second"), [1, 3])
    train(experiment.trial("first"), [2, 3])
    assert (record.loss, record.trial) == (1, "second")
