import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import trialstore
from tests.helpers.training import assert_same
from trialstore import RestoreError, load_weights


def net(classes=2):
    """With layers whose names look like a wrapper's."""
    layers = {"module": nn.Linear(3, 3), "submodule": nn.BatchNorm1d(3)}
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(3, classes)))


def _compile(model):
    return torch.compile(model, backend="eager")


def _wrap_inside(model):
    return nn.Sequential(
        OrderedDict(
            (name, nn.DataParallel(_compile(part))) for name, part in model.named_children()
        )
    )


WRAPPERS = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": _compile,
    "both": lambda model: _compile(nn.DataParallel(model)),
    "inside": _wrap_inside,
}


@pytest.mark.parametrize("saved", WRAPPERS)
@pytest.mark.parametrize("loaded", WRAPPERS)
def test_a_model_loads_with_or_without_a_wrapper(saved, loaded):
    trial = trialstore.Store.in_memory().experiment("t", "e").trial(0)
    first, resumed, restored, warmed = (net() for _ in range(4))
    first(torch.randn(4, 3))
    for model, wrapper in ((first, saved), (resumed, loaded)):
        with trial.run() as run:
            run.track(model=WRAPPERS[wrapper](model))
            list(run.steps(1))
    trial.checkpoints()[0].restore(model=WRAPPERS[loaded](restored))
    stored = trial.load()["model"]
    load_weights(WRAPPERS[loaded](warmed), stored)
    assert dict(stored._metadata) == dict(first.state_dict()._metadata)
    for state in (stored, resumed.state_dict(), restored.state_dict(), warmed.state_dict()):
        assert_same(state, first.state_dict())


def test_a_loose_load_takes_what_fits_and_reports_the_rest():
    weights, model = net(5).state_dict(), net()
    weights["extra"] = weights.pop("module.bias")
    before = copy.deepcopy(model.state_dict())
    report = load_weights(model, weights, strict=False)
    assert (report.missing, report.unexpected) == (["module.bias"], ["extra"])
    assert report.mismatched == ["head.weight", "head.bias"]
    for key, value in model.state_dict().items():
        assert_same(value, (before if key in report.missing + report.mismatched else weights)[key])


@pytest.mark.parametrize(
    ("weights", "text"),
    [
        (lambda: net(5).state_dict(), r"head.weight is \(5, 3\), not \(2, 3\)"),
        (lambda: nn.ModuleDict({"net": net()}).state_dict(), "Try strip_prefix='net.'"),
        (lambda: net().head.state_dict(), "Try add_prefix="),
        (lambda: {"model": net().state_dict()}, r"Try state_dict\['model'\]"),
    ],
)
def test_a_strict_failure_explains_itself_and_changes_nothing(weights, text):
    before = copy.deepcopy((model := net()).state_dict())
    with pytest.raises(RestoreError, match=text):
        load_weights(model, weights())
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("exclude", ["head.", ["net.head."], iter(["net.head."])])
def test_prefixes_are_swapped_and_excluded_keys_are_left_out(exclude):
    source, target = net(5), net()
    before = copy.deepcopy(target.head.state_dict())
    module, add = (target, None) if exclude == "head." else (nn.ModuleDict({"net": target}), "net.")
    weights = nn.DataParallel(source).state_dict()
    report = load_weights(module, weights, strip_prefix="module.", add_prefix=add, exclude=exclude)
    assert report.missing == report.unexpected == report.mismatched == []
    assert_same(target.module.state_dict(), source.module.state_dict())
    assert_same(target.head.state_dict(), before)


def test_a_key_with_the_prefix_wins_over_one_with_its_new_name():
    source, target = nn.ModuleDict({"head": nn.Linear(3, 2), "body": net()}), net()
    report = load_weights(target, source.state_dict(), strip_prefix="body.", strict=False)
    assert report.unexpected == ["head.weight", "head.bias"]
    assert_same(target.state_dict(), source.body.state_dict())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model_takes_its_own_kind_of_state_dict(wrapper):
    source, target = net(), net()
    load_weights(WRAPPERS[wrapper](target), WRAPPERS[wrapper](source).state_dict())
    assert_same(target.state_dict(), source.state_dict())


def test_a_lazy_layer_takes_the_shape_of_its_weights():
    source, target = nn.Linear(3, 2), nn.LazyLinear(2)
    load_weights(target, source.state_dict())
    assert_same(target.state_dict(), source.state_dict())


def test_swapped_arguments_are_refused():
    with pytest.raises(trialstore.MisuseError, match="Module and then a state dict"):
        load_weights(net().state_dict(), net())
