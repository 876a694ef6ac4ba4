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


def _renaming(layer):
    def rename(module, state, prefix, *_):
        if f"{prefix}kernel" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")

    layer.register_load_state_dict_pre_hook(rename)
    return layer


def _without(state, key):
    return {name: value for name, value in state.items() if name != key}


def _observer():
    (observer := torch.ao.quantization.PerChannelMinMaxObserver())(torch.randn(3, 2))
    return observer


TORCH_TAKES = {
    "a hook": (lambda: _renaming(nn.Linear(2, 2, bias=False)), lambda: {"kernel": torch.eye(2)}),
    "an old batch norm": (
        lambda: nn.BatchNorm1d(2),
        lambda: _without(nn.BatchNorm1d(2).state_dict(), "num_batches_tracked"),
    ),
    "an old weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)).state_dict(),
    ),
    "a buffer that resizes": (
        torch.ao.quantization.PerChannelMinMaxObserver,
        lambda: _observer().state_dict(),
    ),
    "a scalar as a vector": (
        lambda: nn.ParameterList([torch.zeros(())]),
        lambda: {"0": torch.ones(1)},
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TORCH_TAKES)
def test_what_torchs_own_load_takes_is_taken(name):
    build, weights = TORCH_TAKES[name]
    ours, torchs, weights = build(), build(), weights()
    torchs.load_state_dict(weights)
    report = load_weights(ours, weights)
    assert report.missing == report.unexpected == report.mismatched == []
    assert_same(ours.state_dict(), torchs.state_dict())


def test_a_strict_failure_behind_a_hook_changes_nothing_either():
    model = nn.Sequential(_renaming(nn.Linear(2, 2)), nn.LazyLinear(1, bias=False))
    before = copy.deepcopy(model[0].state_dict())
    weights = {"0.kernel": torch.eye(3), "0.bias": torch.ones(2), "1.weight": torch.ones(1, 2)}
    with pytest.raises(RestoreError, match=r"unchanged\. Mismatched: 0\.weight"):
        load_weights(model, weights)
    assert_same(model[0].state_dict(), before)
    assert model[1].has_uninitialized_params()
    assert load_weights(model, weights, strict=False).mismatched == ["0.weight"]
    assert model[0].bias.tolist() == [1, 1]


@pytest.mark.parametrize("key", ["embed.weight", "head.weight"])
def test_a_tied_weight_is_needed_once(key):
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model.head.weight = model.embed.weight
    assert load_weights(model, {key: torch.ones(5, 3)}).missing == []
    assert torch.equal(model.head.weight, torch.ones(5, 3))
    assert load_weights(model, {}, strict=False).missing == ["embed.weight", "head.weight"]
