"""State that state_dict() leaves out comes back, or is named. Ordinary models raise no alarm."""

import enum
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR, AveragedModel
from torch.utils.data import DataLoader, DistributedSampler

import trialstore
from tests.helpers.resuming import assert_resumes_exactly, descend, new_trials, small_model, train
from tests.helpers.training import Box
from trialstore import LostStateError, TrialStoreWarning, UnsupportedStateError


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


@dataclass
class Config:
    noise: float = 1.0


class Forgetful(nn.Linear):
    """Has state of every kind, and none of it in its state dict."""

    def __init__(self):
        super().__init__(4, 1)
        self.calls, self._private, self.is_ready, self.phase = 0, 0, False, Phase.WARM
        self.recent, self.seen, self.config = deque(maxlen=2), {"sums": []}, Config()
        self.hidden, self.total, self.table = None, torch.zeros(()), np.zeros(3)
        self.noise, self.teachers = np.random.default_rng(0), [nn.Linear(4, 1)]
        self.register_buffer("scratch", torch.zeros(2000), persistent=False)
        self.register_buffer("queue", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        if not self.is_ready:
            self.is_ready, self.first, self.made_late = True, x.mean(), x[0, 0].item()
            self.bias.data.fill_(x.std())
        self.calls += 1
        self._private += 2
        self.phase = Phase.COLD if self.calls == 2 else self.phase
        self.config.noise *= 0.9
        self.recent.append(x.sum().item()), self.seen["sums"].append(x.sum())
        self.total.data += 1
        self.table[self.calls % 3] += 1
        self.scratch += 0.1
        self.queue, self.count = torch.cat([self.queue, x[0]]), self.count + 0.5
        self.teachers[0].weight.data.lerp_(self.weight.data, 0.5)
        shift = self.calls + self._private + self.phase.value + self.config.noise + self.made_late
        shift += sum(self.recent) + self.table[1] + self.noise.normal() + sum(self.seen["sums"])
        shift += self.total + self.scratch[0] + self.queue.sum() + self.first + self.count
        before = 0 if self.hidden is None else self.hidden.detach()
        self.hidden = super().forward(x) + before / 2 + self.teachers[0](x).detach()
        return self.hidden + shift / 100


def _training(build, wrap=lambda model: model):
    def script(run):
        optimizer = torch.optim.Adam((model := wrap(build())).parameters(), 0.01)
        run.track(model=model, optimizer=optimizer)
        return lambda step: descend(model, optimizer, torch.randn(8, 4))

    return script


@pytest.mark.parametrize("wrap", [nn.Sequential, nn.DataParallel])
def test_a_modules_attributes_come_back(wrap):
    assert_resumes_exactly(_training(Forgetful, wrap))


def test_a_checkpoint_restores_attributes_outside_a_run_too():
    trial = train(new_trials()(0), _training(Forgetful))
    trial.checkpoints()[-1].restore(model=(model := Forgetful()))
    assert (model.calls, model.phase, len(model.queue)) == (6, Phase.COLD, 24)


def test_changes_that_the_loop_makes_once_come_back():
    def script(run):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.0), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        run.track(model=model, optimizer=optimizer)

        def one_step(step):
            if step == 2:
                model[0].requires_grad_(False)
                model[1].momentum, model[2].p = 0.5, 0.5
            return descend(model, optimizer)

        return one_step

    assert_resumes_exactly(script)


@pytest.mark.parametrize("inside", [False, True])
def test_metrics_come_back(inside):
    import torchmetrics

    def script(run):
        metrics = torchmetrics.MetricCollection(
            [torchmetrics.MaxMetric(), torchmetrics.CatMetric(), torchmetrics.MeanMetric()]
        )
        run.track(**{"model": nn.ModuleList([metrics])} if inside else dict(metrics.items()))

        def one_step(step):
            for metric in metrics.values():
                metric(torch.tensor(10.0 - step))
            return sum(metric.compute().sum() for metric in metrics.values())

        return one_step

    assert_resumes_exactly(script)


def test_what_an_objects_own_state_dict_forgets_comes_back():
    def script(run):
        box = Box()
        box.extra = SimpleNamespace(count=0)
        run.track(box=box)

        def one_step(step):
            box.extra.count += 1
            return box.extra.count

        return one_step

    assert_resumes_exactly(script)


def test_an_average_that_began_as_the_models_own_tensors_is_not_restored_into_them():
    def script(run):
        optimizer = torch.optim.SGD((model := small_model()).parameters(), 0.1)
        run.state["best"], (box := Box()).mean = model.state_dict(), model.state_dict()
        run.track(**{"the.model": model, "the.optimizer": optimizer, "the.box": box})

        def one_step(step):
            for mean in (run.state["best"], box.mean):
                mean.update({key: (mean[key] + 1) / 2 for key in mean})
            return descend(model, optimizer) + box.mean["2.bias"]

        return one_step

    assert_resumes_exactly(script)


def test_a_module_inside_an_object_is_saved_once_it_has_changed():
    def script(run):
        (box := Box()).teacher, box.average = nn.Linear(4, 4), nn.Linear(4, 4)
        run.track(box=box)
        return lambda step: box.average.weight.data.add_(step > 1).sum()

    assert list(assert_resumes_exactly(script).load()["trialstore"]["inner"]) == ["box.average"]


def test_a_samplers_epoch_and_a_data_sets_attributes_come_back():
    class Data(torch.utils.data.Dataset):
        def __init__(self):
            self.noise, self.cache = np.random.default_rng(0), {}

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.cache.setdefault(index, torch.rand(())) + self.noise.normal()

    def script(run):
        sampler = DistributedSampler(data := Data(), 1, 0)
        run.track(loader=(loader := DataLoader(data, 4, sampler=sampler)))
        return lambda step: (sampler.set_epoch(sampler.epoch + 1), next(iter(loader))[0])[1]

    assert_resumes_exactly(script)


class Options(dict):
    __getattr__ = dict.__getitem__  # so asking it for an attribute raises KeyError


@dataclass(slots=True)
class Meter:
    total: int = 0


def test_containers_of_any_class_slots_views_and_deletions_come_back():
    def script(run):
        layer = nn.Linear(2, 2)
        layer.options, layer.sums = Options(calls=0, act=torch.relu), defaultdict(lambda: 1)
        layer.meter, layer.epoch, layer.seen, layer.at = Meter(), Config(), bytearray(1), {0: None}
        layer.is_warming_up, layer.flat = True, None
        run.track(model=layer)

        def one_step(step):
            if step == 2:
                del layer.is_warming_up
                layer.epoch, layer.flat = Config(5.0), layer.weight.detach().view(-1)
            layer.options["calls"] += 1
            layer.sums["loss"] += 1
            layer.meter.total += 1
            layer.epoch.noise += 1
            layer.seen[0] += 1
            layer.at[layer.at.popitem()[0] + 1] = None
            layer.weight.data += 1
            own = layer.options.calls, layer.sums["loss"], layer.meter.total, layer.epoch.noise
            shift = sum(own) + layer.seen[0] + sum(layer.at) + hasattr(layer, "is_warming_up")
            return layer.options.act(shift + (layer.bias if step < 2 else layer.flat).sum())

        return one_step

    assert_resumes_exactly(script)


def test_a_device_that_a_layer_noted_stays_as_it_was_built():
    def script(run):
        (layer := nn.Identity()).device_name = "cpu"
        run.track(model=layer)
        return lambda step: (len(layer.device_name), setattr(layer, "device_name", "cuda:1"))[0]

    assert train(train(new_trials()(0), script, [3]), script).history[4] == len("cpu")


def _leaky():
    return lambda x: x / 2


@pytest.mark.parametrize("rebuilds", [False, True])
def test_a_named_function_that_the_loop_put_in_place_comes_back(rebuilds):
    def script(run):
        (layer := nn.Identity()).act = torch.tanh if rebuilds and run.step >= 2 else torch.relu
        run.track(model=layer)

        def one_step(step):
            layer.act = torch.tanh if step == 2 else layer.act
            return layer.act(torch.ones(()))

        return one_step

    assert_resumes_exactly(script)


@pytest.mark.parametrize("rebuilds", [False, True])
def test_a_lambda_that_the_loop_put_in_place_comes_back(rebuilds):
    def script(run):
        (layer := nn.Identity()).act = _leaky() if rebuilds and run.step >= 2 else torch.relu
        run.track(model=layer)

        def one_step(step):
            layer.act = _leaky() if step == 2 else layer.act
            return layer.act(torch.ones(()))

        return one_step

    assert_resumes_exactly(script)


def test_a_function_whose_code_is_not_in_the_program_is_refused_unless_it_is_rebuilt():
    def compiled():
        return eval("lambda x: x / 2")

    def script(run, rebuilds):
        (layer := nn.Identity()).act = compiled() if rebuilds and run.step >= 2 else torch.relu
        run.track(model=layer)
        return lambda step: setattr(layer, "act", compiled()) if step == 2 else None

    assert_resumes_exactly(lambda run: script(run, rebuilds=True))
    with pytest.raises(LostStateError, match=r"model.act holds the function <lambda>.*run.step"):
        assert_resumes_exactly(lambda run: script(run, rebuilds=False), [3])


class SetsItselfUp(nn.Linear):
    def __init__(self, set_up):
        super().__init__(4, 1)
        self.is_ready, self.set_up, self.helper = False, set_up, None

    def forward(self, x):
        if not self.is_ready:
            self.is_ready = self.set_up(self) or True
        return super().forward(x)


@pytest.mark.parametrize("make", [Config, lambda: torch.zeros(2**24 + 1)])
def test_what_a_layer_sets_up_at_its_first_call_comes_back_with_its_flag(make):
    calls = []

    def set_up(layer):
        calls.append(1)
        layer.helper = make()

    script = _training(lambda: SetsItselfUp(set_up))
    trial = train(new_trials()(0), script, [5])
    assert (train(trial, script).status, len(calls)) == ("complete", 1)


def test_a_hook_that_the_loop_added_is_refused_at_the_resume():
    def set_up(layer):
        layer.register_forward_hook(lambda *_: None)

    script = _training(lambda: SetsItselfUp(set_up))
    trial = train(new_trials()(0), script, [3])
    with pytest.raises(LostStateError, match=r"model.hooks was changed in the loop to 1 hooks"):
        train(trial, script)
    assert (trial.status, trial.step) == ("paused", 3)


def test_a_layer_that_the_loop_replaced_is_named():
    def script(run):
        run.track(model=(model := small_model()))
        return lambda step: model.add_module("1", nn.GELU()) if step == 2 else None

    with pytest.raises(LostStateError, match=r"model.1 was changed .* GELU.*run.step"):
        assert_resumes_exactly(script, [3])


@pytest.mark.parametrize(
    ("load", "text", "is_told"),
    [
        (
            lambda value: value.float(),
            "was torch.float64",
            partial(pytest.warns, TrialStoreWarning),
        ),
        (lambda value: None, "is missing", partial(pytest.raises, LostStateError)),
    ],
)
def test_an_object_that_does_not_load_what_it_saved_is_named(load, text, is_told):
    class Careless(Box):
        def load_state_dict(self, state):
            self.value = load(state["value"])

    def script(run):
        run.track(box=Careless(torch.zeros(1, dtype=torch.float64)))
        return float

    with is_told(match=f"box did not come back .*value {text}"):
        train(train(new_trials()(0), script, [3]), script)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Transformer(nn.Module):
    def __init__(self, family):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(family, **sizes, intermediate_size=8)
        config.update({"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1})
        self.inner = transformers.AutoModel.from_config(config)

    def forward(self, x):
        # This has it install hooks, and note that it has.
        return self.inner(x.gt(0).long(), output_hidden_states=True).hidden_states[1].mean(2)


ORDINARY = {
    "lstm": lambda: Recurrent(4, 1, num_layers=2, dropout=0.2),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(8), nn.Linear(4, 1)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "compiled": lambda: torch.compile(small_model(), backend="eager"),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
    "traced": lambda: torch.fx.symbolic_trace(small_model()),
    "bert": lambda: Transformer("bert"),
    "llama": lambda: Transformer("llama"),
}


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:input's size"
)
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_resume_exactly_with_nothing_more_saved(name):
    trial = assert_resumes_exactly(_training(ORDINARY[name]), [3])
    assert list(trial.load()["trialstore"]["extras"]["model"]) == ["eval"]


def test_weight_averaging_resumes_exactly():
    def script(run):
        optimizer = torch.optim.SGD((model := small_model()).parameters(), 0.1)
        average, scheduler = AveragedModel(model), SWALR(optimizer, 0.01, 4)
        run.track(model=model, optimizer=optimizer, average=average, scheduler=scheduler)

        def one_step(step):
            descend(model, optimizer), average.update_parameters(model), scheduler.step()
            return average(torch.ones(4))

        return one_step

    assert_resumes_exactly(script, allow_pickle=torch.__version__ < "2.10")


@pytest.mark.parametrize("first_use", [2, 4, 9])
def test_a_lazy_layer_may_first_run_before_a_pause_after_it_or_never(first_use):
    def script(run):
        model = nn.Sequential(nn.Linear(4, 2), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        run.track(model=model, optimizer=optimizer)
        return lambda step: descend(model if step >= first_use else model[0], optimizer)

    assert_resumes_exactly(script)


def test_a_lazy_layers_state_dict_can_be_saved_alone(tmp_path):
    trialstore.save(nn.LazyBatchNorm1d().state_dict(), tmp_path / "lazy.state")
    (layer := nn.LazyBatchNorm1d()).load_state_dict(trialstore.load(tmp_path / "lazy.state"))
    assert layer(torch.randn(3, 2)).shape == (3, 2)


class RampThen(lrs.LRScheduler):
    """Its state dict holds another scheduler, and through that the optimizer."""

    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]

    def step(self):
        return super().step() if self.last_epoch < 1 else self.then.step()


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_state_that_refers_to_a_tracked_object_gets_the_live_one_back(allow_pickle):
    def script(run):
        optimizer = torch.optim.SGD((model := small_model()).parameters(), 0.1)
        scheduler = RampThen(optimizer, lrs.CosineAnnealingLR(optimizer, 9))
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, box=(box := Box()))

        def one_step(step):
            if step == 1:
                box.value, run.state["best"] = [optimizer], model
            descend(run.state["best"], box.value[0]), scheduler.step()
            return optimizer.param_groups[0]["lr"]

        return one_step

    assert_resumes_exactly(script, allow_pickle=allow_pickle)


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize(
    "around", [lambda m: SimpleNamespace(net=m), lambda m: torch.optim.SGD(m.parameters())]
)
def test_a_pickle_of_a_tracked_object_is_refused_and_never_recommended(allow_pickle, around):
    def script(run):
        run.track(model=(model := small_model()))
        return lambda step: run.state.update(helper=around(model))

    with pytest.raises(UnsupportedStateError, match=r"\['helper'\].* refers to model") as caught:
        train(new_trials(allow_pickle=allow_pickle)(0), script)
    assert "allow_pickle" not in str(caught.value)


def _prepared(run, **settings):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings))
    optimizer = torch.optim.Adam((model := small_model()).parameters(), 0.05)
    shuffler = None if settings else torch.Generator().manual_seed(1)
    loader = DataLoader(torch.randn(12, 4), 4, shuffle=True, generator=shuffler)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, lrs.ExponentialLR(optimizer, 0.9), loader
    )
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    return lambda step: sum((descend(model, optimizer, x), scheduler.step())[0] for x in loader)


@pytest.mark.filterwarnings("ignore:.*set_vital.*")
@pytest.mark.parametrize("option", [None, "use_seedable_sampler", "use_stateful_dataloader"])
def test_all_that_accelerate_prepares_can_be_tracked(option):
    assert_resumes_exactly(lambda run: _prepared(run, **{option: True} if option else {}))
