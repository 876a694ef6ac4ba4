"""A loop that changes a model's layers resumes exactly, or is refused."""

import copy

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations, prune

import trialstore
from tests.helpers.looping import X, Y, assert_pauses_change_nothing, by_hand, one_epoch, score
from tests.helpers.sameness import exactly
from tests.helpers.training import seed
from trialstore import LostStateError, loop

CHANGES = []


def change(function):
    """`function(kept)` runs in step 2. It changes the attributes of `kept`."""
    CHANGES.append(function)
    return function


class Scale(nn.Module):
    def __init__(self, factor, function=torch.relu, shifts=(0.0,), mode="plain"):
        super().__init__()
        self.factor = factor
        self.function = function
        self.shifts = list(shifts)
        self.mode = mode

    def forward(self, x):
        return self.function(x * self.factor + sum(self.shifts)) / len(self.mode)


class Kept:
    """All that the loop trains. `others` are scored beside the model."""

    def __init__(self):
        layers = nn.Linear(6, 16), Scale(1.0), nn.Sequential(nn.ReLU())
        head = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 1))
        self.model = nn.Sequential(*layers, head)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.02)
        self.others = []

    def new_head(self):
        self.model[3] = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 1))

    def new_optimizer(self):
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def result(self):
        hidden = self.model[0](X)
        return [score(self.model), *(other(hidden).detach() for other in self.others)]


@change
def a_head_that_the_optimizer_never_gets(kept):
    kept.new_head()


@change
def a_head_and_an_optimizer(kept):
    kept.new_head()
    kept.new_optimizer()


@change
def a_head_in_a_new_group(kept):
    kept.new_head()
    kept.optimizer.add_param_group({"params": kept.model[3].parameters()})


@change
def a_head_whose_predecessor_is_kept(kept):
    kept.others.append(kept.model[3].eval())
    kept.new_head()


@change
def a_parameter_and_an_optimizer(kept):
    kept.model[0].weight = nn.Parameter(kept.model[0].weight.clamp(-0.1, 0.1))
    kept.new_optimizer()


@change
def a_layer_with_another_setting(kept):
    kept.model[1] = Scale(0.5, torch.tanh, [0.1, 0.2], "other mode")


@change
def a_block_with_another_layer_inside(kept):
    kept.model[2] = nn.Sequential(nn.Tanh())


@change
def a_wrapped_layer(kept):
    kept.model[3] = nn.Sequential(nn.Dropout(0.2), kept.model[3])


@change
def an_inserted_layer(kept):
    kept.model.insert(1, nn.Linear(16, 16))
    kept.new_optimizer()


@change
def a_removed_layer(kept):
    del kept.model[2]


def train(make_change, pause):
    kept = Kept()
    for step in loop(range(1, 5)):
        pause()
        one_epoch(kept.model, kept.optimizer)
        if step == 2:
            make_change(kept)
    return kept.result()


@pytest.mark.parametrize("make_change", CHANGES)
def test_new_layers_come_back_by_themselves(make_change):
    assert_pauses_change_nothing(lambda pause: train(make_change, pause))


def test_a_large_model_on_a_disk_is_not_read_into_the_layer_that_has_left_it(tmp_path):
    def train_wide(pause):
        model = nn.Sequential(nn.Linear(6, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        old = model[1]
        for step in loop(range(3)):
            pause()
            one_epoch(model, optimizer)
            if step == 0:
                model[1] = nn.Linear(1100, 1100)
        return score(model), old.weight.sum().item()

    trial = trialstore.Store(tmp_path).experiment("t", "e").trial(0)
    assert by_hand(train_wide, trial=trial) == by_hand(train_wide, pauses=False)


def test_layers_that_are_added_at_each_step_come_back():
    def train_ensemble(pause):
        kept = Kept()
        snapshots = nn.ModuleList()
        tracker = torchmetrics.MetricTracker(torchmetrics.MeanSquaredError(), maximize=False)
        for _ in loop(range(3)):
            pause()
            one_epoch(kept.model, kept.optimizer)
            snapshots.append(copy.deepcopy(kept.model).eval())
            tracker.increment()
            tracker.update(kept.model(X).detach(), Y)
        return [score(each) for each in snapshots], tracker.compute_all()

    assert_pauses_change_nothing(train_ensemble)


def test_the_order_of_a_modules_children_comes_back():
    def rotate(pause):
        layers = nn.ModuleDict({name: nn.Linear(6, 6) for name in "abc"})
        for _ in loop(range(4)):
            pause()
            first = next(iter(layers))
            layers[first] = layers.pop(first)
        return list(layers)

    assert_pauses_change_nothing(rotate)


def test_a_restore_outside_a_run_names_a_layer_that_the_callers_model_lacks():
    def train_model(pause):
        model = nn.Sequential(nn.Linear(6, 1), nn.ReLU())
        for _ in loop(range(1)):
            model[1] = nn.Tanh()
        return model

    trial = trialstore.Store.in_memory("bytes").experiment("t", "e").trial(0)
    by_hand(train_model, trial=trial)
    with pytest.raises(trialstore.RestoreError, match=r"model\.1: training changed it to Tanh"):
        trial.checkpoints()[-1].restore(model=nn.Sequential(nn.Linear(6, 1), nn.ReLU()))


def test_a_restore_outside_a_run_fills_the_callers_own_layers():
    def train_model(pause):
        model = Kept().model
        for _ in loop(range(2)):
            model[3][1] = nn.Linear(16, 1)
        return model[3][1].weight

    trial = trialstore.Store.in_memory("bytes").experiment("t", "e").trial(0)
    expected = by_hand(train_model, trial=trial)
    model = Kept().model
    head = model[3][1]
    trial.checkpoints()[-1].restore(model=model)
    assert model[3][1] is head and torch.equal(head.weight, expected)


def built_by_step(make_change, pauses, repeats_it, is_tracked=True):
    """With `repeats_it`, the code before the loop makes the change too, once it is due."""
    trial = trialstore.Store.in_memory("bytes").experiment("t", "e").trial(0)
    seed(0)
    while True:
        with trial.run() as run:
            kept = Kept()
            if repeats_it and run.step >= 2:
                make_change(kept)
            if is_tracked:
                run.track(model=kept.model)
            for step in run.steps(4):
                if pauses:
                    run.pause()
                one_epoch(kept.model, kept.optimizer)
                if step == 2:
                    make_change(kept)
            return exactly(kept.result())


def pruning(kept):
    prune.l1_unstructured(kept.model[0], "weight", 0.5)


def weight_norm(kept):
    parametrizations.weight_norm(kept.model[0])
    kept.new_optimizer()


REPEATABLE = [each for each in CHANGES if each is not a_head_whose_predecessor_is_kept]
REPEATABLE += [pruning, weight_norm]
# These leave the model with layers of the classes that it was built with.
ALIKE = [
    a_head_that_the_optimizer_never_gets,
    a_head_and_an_optimizer,
    a_parameter_and_an_optimizer,
    a_layer_with_another_setting,
]


@pytest.mark.parametrize("make_change", REPEATABLE)
@pytest.mark.parametrize("is_tracked", [False, True])
def test_the_code_before_the_loop_may_make_the_change_too(make_change, is_tracked):
    expected = built_by_step(make_change, False, True, is_tracked)
    assert built_by_step(make_change, True, True, is_tracked) == expected


@pytest.mark.parametrize("make_change", ALIKE)
def test_a_tracked_models_own_layers_stand_in_for_their_like(make_change):
    assert built_by_step(make_change, True, False) == built_by_step(make_change, False, False)


@pytest.mark.parametrize("make_change", [each for each in REPEATABLE if each not in ALIKE])
def test_a_tracked_model_that_is_not_built_as_it_was_saved_is_refused(make_change):
    with pytest.raises(LostStateError, match="before the loop too"):
        built_by_step(make_change, True, False)


def test_a_layer_that_is_kept_outside_its_tracked_model_is_refused():
    with pytest.raises(LostStateError, match=r"model\.3 was replaced in the loop"):
        built_by_step(a_head_whose_predecessor_is_kept, True, True)


def test_a_new_parameter_with_a_hook_is_refused():
    def add_hooked_layer(kept):
        kept.model.append(nn.Linear(1, 1))
        kept.model[-1].weight.register_hook(torch.zeros_like)

    with pytest.raises(LostStateError, match=r"kept\.model\.4 was changed in the loop"):
        by_hand(lambda pause: train(add_hooked_layer, pause))


@pytest.mark.parametrize("make_change", [pruning, weight_norm])
def test_a_parameter_that_has_become_computed_is_refused(make_change):
    with pytest.raises(LostStateError, match=r"kept\.model\.0\.weight.* before the loop too"):
        by_hand(lambda pause: train(make_change, pause))
