import gc
import os
import signal
import threading
import tracemalloc
import weakref
from contextlib import suppress

import optuna
import pytest
import torch

import trialstore
from tests.helpers import processes
from tests.helpers.resuming import new_trials
from tests.helpers.training import Box, assert_same, count, descend, experiment_at, mlp, seed

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _train(trial, n, device="cpu", in_step=lambda run: None, built=lambda *objects: None):
    with trial.run() as run:
        optimizer = torch.optim.Adam((model := mlp().to(device)).parameters())
        built(model, optimizer, model[0].weight)
        run.track(model=model, optimizer=optimizer, generator=torch.Generator())
        for _ in run.steps(n):
            descend(optimizer, model(torch.randn(5, 4, device=device)).sum())
            if in_step(run):
                break
    return run


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_loading_onto_a_device_leaves_rngs_and_step_counters_on_the_cpu(store, device):
    _train(trial := store.experiment("t", "e").trial(0), 1)
    state = trial.load(device=device)
    adam = state["optimizer"]["state"][0]
    assert {t.device.type for t in (*state["model"].values(), adam["exp_avg"])} == {device}
    assert adam["step"].is_cpu and state["generator"].is_cpu
    assert state["trialstore"]["rng"]["torch"].is_cpu


def test_a_device_that_is_not_there_is_an_error(store):
    count(trial := store.experiment("t", "e").trial(0), 1)
    with pytest.raises(trialstore.DeviceUnavailableError, match="cuda:99"):
        trial.load(device="cuda:99")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_tensors_are_restored_onto_the_devices_they_are_on_now(store, device):
    for place in ("cpu", device):
        with store.experiment("t", "e").trial(0).run() as run:
            run.track(box=(box := Box([torch.zeros(1, device=place)])))
            run.state["mean"] = torch.zeros(1, device=place)
            list(run.steps(1))
    assert run.resumed and box.value[0].device.type == run.state["mean"].device.type == device


@needs_cuda
@pytest.mark.parametrize("background", [False, True])
def test_a_trial_on_a_gpu_resumes_exactly_and_goes_on_without_one(tmp_path, background):
    trial = experiment_at(tmp_path, background=background).trial
    for name, stops in (("whole", [3]), ("paused", [1, 2, 3])):
        for entry, n in enumerate(stops):
            seed(entry)
            _train(trial(name), n, "cuda")
    assert_same(trial("paused").load(), trial("whole").load())
    assert _train(trial("paused"), 4).step == 4


def _claiming(module, device):
    """A stand-in: it computes on the CPU, but its parameters say that they are on `device`."""
    kind = type("Elsewhere", (torch.nn.Parameter,), {"device": torch.device(device)})
    for name, parameter in list(module.named_parameters()):
        setattr(module, name, kind(parameter.data))
    return module


@pytest.fixture
def pretend(monkeypatch):
    """Stand in for CUDA, each of whose generators is a number. Returns those that get set."""

    def pretend(count, current, is_started=True):
        restored = {}

        def starting(result):
            return lambda: result if is_started else pytest.fail("this starts CUDA")

        for name, function in {
            "is_initialized": lambda: is_started and count > 0,
            "is_available": starting(count > 0),
            "current_device": starting(current),
            "get_rng_state_all": starting(list(range(count))),
            "initial_seed": starting(77),
            "device_count": lambda: count,
            "set_rng_state": lambda state, device: restored.update({device: state}),
            "manual_seed_all": lambda seed: restored.update(seed=seed),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)
        return restored

    return pretend


def _idle(trial, n, model, before_loop=lambda: None):
    with trial.run() as run:
        before_loop()
        run.track(model=model)
        list(run.steps(n))


@pytest.mark.parametrize("chosen_by", ["the current device", "the model"])
@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        ((2, 0), (2, 0), {0: 0, 1: 1}),
        ((2, 1), (2, 0), {0: 1, 1: 0}),
        ((4, 3), (1, 0), {0: 3}),
        ((1, 0), (3, 2), {2: 0}),
        ((3, 1), (3, 2), {0: 0, 1: 2, 2: 1}),
        ((2, 1), (0, 0), {}),
    ],
)
def test_a_gpus_random_stream_follows_the_trial(pretend, chosen_by, then, now, expected):
    trial = new_trials()(0)
    for n, (gpus, own) in enumerate((then, now), 1):
        model, by_model = torch.nn.Linear(1, 1), chosen_by == "the model" and gpus
        restored = pretend(gpus, 0 if by_model else own)
        _idle(trial, n, _claiming(model, f"cuda:{own}") if by_model else model, restored.clear)
    assert restored == expected


def test_a_trial_on_the_cpu_never_starts_cuda(pretend):
    pretend(2, 0, is_started=False)
    count(trial := new_trials()(0), 1)
    assert count(trial, 2) == [2]
    assert "cuda" not in trial.load()["trialstore"]["rng"]


def test_code_before_the_loop_that_started_cuda_gets_the_same_seed_again(pretend):
    pretend(1, 0, is_started=False)
    _idle(trial := new_trials()(0), 1, mlp(), lambda: pretend(1, 0))
    restored = pretend(1, 0, is_started=False)
    with trial.run() as run:
        assert restored == {"seed": 77}
        run.track(model=mlp())
        list(run.steps(1))


@pytest.mark.parametrize(
    ("model", "device", "text"),
    [
        (torch.nn.Linear(1, 1), "mps", "mps, whose random generator is not saved"),
        (torch.nn.Linear(1, 1), "xpu:0", "xpu, whose random generator is not saved"),
        (torch.nn.LSTM(1, 1, 2, dropout=0.1), "cuda:0", "LSTM with dropout"),
    ],
)
def test_generators_that_are_not_saved_are_named(model, device, text):
    with pytest.warns(trialstore.TrialStoreWarning, match=text):
        _idle(new_trials()(0), 1, _claiming(model, device))


class WithExtraState(torch.nn.Linear):
    def __init__(self, device):
        super().__init__(1, 1, device=device)
        self.scale = torch.ones(2, device=device)

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_tensor_rate_and_extra_state_stay_live_on_their_device(device):
    trial = new_trials()(0)
    for place in ("cpu", device):
        with trial.run() as run:
            model, rate = WithExtraState(place), torch.tensor(0.1, device=place)
            scale, optimizer = model.scale, torch.optim.SGD(model.parameters())
            optimizer.param_groups[0]["lr"] = rate
            run.track(model=model, optimizer=optimizer)
            list(run.steps(1))
    assert run.resumed and model.scale is scale and optimizer.param_groups[0]["lr"] is rate


def _save_a_sharded_tensor(folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
    tensor = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    for allow_pickle, state in ((False, tensor), (True, tensor), (True, Box(tensor))):
        with pytest.raises(trialstore.UnsupportedStateError, match="DTensor is spread") as caught:
            trialstore.save([state], folder / "sharded.state", allow_pickle=allow_pickle)
        assert "allow_pickle" not in str(caught.value)


def test_a_sharded_tensor_is_refused_even_with_pickle(tmp_path):
    assert processes.call(_save_a_sharded_tensor, tmp_path) == 0


def _raise(error):
    raise error


ENDINGS = {
    "complete": lambda run: None,
    "break": lambda run: True,
    "pause": lambda run: run.pause(),
    "prune": lambda run: _raise(optuna.TrialPruned()),
    "error": lambda run: _raise(KeyError()),
    "signal": lambda run: signal.raise_signal(signal.SIGINT),
}


@pytest.mark.parametrize("background", [False, True])
def test_a_run_that_has_ended_holds_none_of_the_users_objects(tmp_path, background):
    experiment, references, runs = experiment_at(tmp_path, background=background), {}, []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, ending in ENDINGS.items():
        _train(experiment.trial(name), 1)
        with suppress(optuna.TrialPruned, KeyError, KeyboardInterrupt):
            _train(
                experiment.trial(name),
                3,
                in_step=lambda run: runs.append(run) or ending(run),  # noqa: B023
                built=lambda *objects: references.update({name: [*map(weakref.ref, objects)]}),  # noqa: B023
            )
    signal.signal(signal.SIGINT, before)
    gc.collect()
    alive = {name: [ref for ref in refs if ref() is not None] for name, refs in references.items()}
    assert alive == {name: [] for name in ENDINGS}


def test_memory_files_and_threads_are_flat_over_200_trials(tmp_path):
    experiment = experiment_at(tmp_path, background=True)

    def after(ids):
        for id in ids:
            with experiment.trial(id).run() as run:
                run.track(box=Box(torch.zeros(1000)))
                list(run.steps(1))
        gc.collect()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return tracemalloc.get_traced_memory()[0], tensors, len(os.listdir("/proc/self/fd"))

    threads = threading.active_count()
    after(range(100))
    tracemalloc.start()
    try:
        first, second = after(range(100, 110)), after(range(110, 200))
    finally:
        tracemalloc.stop()
    assert second[1:] == first[1:]
    assert threading.active_count() - threads < 10  # idle writers are reused
    assert second[0] - first[0] < 90 * 500
