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
from tests.helpers.training import Box, assert_same, count, descend, experiment_at, mlp, seed
from trialstore._torch import rng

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


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        ((2, 0), (2, 0), {0: 0, 1: 1}),
        ((4, 3), (1, 0), {0: 3}),
        ((1, 0), (3, 2), {2: 0}),
        ((3, 1), (3, 2), {0: 0, 1: 2, 2: 1}),
        ((2, 1), (0, 0), {}),
    ],
)
def test_a_gpus_random_stream_follows_the_trial_to_another_gpu(monkeypatch, then, now, expected):
    restored = {}

    def pretend(count, current):
        for name, function in {
            "is_available": lambda: count > 0,
            "device_count": lambda: count,
            "current_device": lambda: current,
            "get_rng_state_all": lambda: list(range(count)),
            "set_rng_state": lambda state, device: restored.update({device: state}),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    pretend(*then)
    state = rng.capture()
    pretend(*now)
    rng.restore(state)
    assert restored == expected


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
