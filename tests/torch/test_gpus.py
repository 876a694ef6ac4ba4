"""Faults that only a GPU shows. Each test runs on a stand-in, and on a GPU if there is one.

`make gpu` runs those that need one.
"""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trialstore
from tests.helpers import processes
from tests.helpers.training import assert_same, descend, experiment_at

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
CUDA = pytest.param("cuda", marks=needs_cuda)


@pytest.fixture(params=["stand-in", CUDA])
def to_device(request, monkeypatch):
    """Puts a tensor on the device. The stand-in stays where it is, but denies being on the CPU."""
    if request.param == "cuda":
        return torch.Tensor.cuda
    elsewhere = {}

    def to_device(tensor):
        elsewhere[tensor.data_ptr()] = tensor
        return tensor

    is_cpu = property(lambda tensor: tensor.data_ptr() not in elsewhere)
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu, raising=False)
    return to_device


def test_a_frozen_backbone_is_stored_once_across_resumes(tmp_path, to_device):
    experiment = experiment_at(tmp_path)
    backbone = nn.Linear(1024, 1024, bias=False).requires_grad_(False)
    backbone.weight.data = to_device(backbone.weight.data)
    for name in 2 * [*"abcdef"]:
        with experiment.trial(name).run() as run:
            model = nn.Sequential(backbone, nn.Linear(1024, 1))
            run.track(model=model, optimizer=torch.optim.SGD(model[1].parameters(), 0.1))
            for step in run.steps(9):
                run.report(1 / step)
                run.pause()
    assert experiment.usage().disk_bytes < 1.5 * backbone.weight.nbytes


def test_an_attribute_that_is_written_through_data_comes_back(tmp_path, to_device):
    for _ in range(3):
        with experiment_at(tmp_path).trial(0).run() as run:
            model = nn.Linear(2, 2)
            model.centre = to_device(torch.zeros(8))
            for _ in run.steps(3):
                model.centre.data.add_(1)
                run.pause()
    assert model.centre[0] == 3


class Stream:
    """Stands in for a GPU's generator. torch's own code puts off the calls to it."""

    seed = drawn = 0

    def manual_seed(self, seed):
        self.seed, self.drawn = seed, 0

    def initial_seed(self):
        return self.seed

    def get_state(self):
        return torch.tensor([self.seed, self.drawn]).view(torch.uint8)

    def set_state(self, state):
        self.seed, self.drawn = state.view(torch.int64).tolist()


def _pretend_to_have_a_gpu():
    """Returns the function that starts CUDA and draws from it."""
    stream = Stream()
    torch.cuda._queued_calls.clear()  # in a CUDA build, they ask about the real device
    torch.cuda._cudart, torch.cuda.default_generators = object(), (stream,)
    torch._C._cuda_init, torch._C._cuda_getDeviceCount = lambda: None, lambda: 1
    for module in torch.cuda, torch.cuda.random:
        module.device_count, module.current_device = lambda: 1, lambda: 0

    def draw():
        torch.cuda.init()
        stream.drawn += 1
        return stream.drawn

    return draw


def _draw_in_a_new_process(root, device):
    draw = _pretend_to_have_a_gpu() if device == "stand-in" else lambda: torch.rand((), device=0)
    torch.manual_seed(7)
    with experiment_at(root).trial(0).run() as run:
        for _ in run.steps(3):
            run.report(draw())
            run.pause()


@pytest.mark.parametrize("device", ["stand-in", CUDA])
def test_the_random_stream_goes_on_when_the_device_first_starts_within_the_loop(tmp_path, device):
    for _ in range(3):
        assert processes.call(_draw_in_a_new_process, tmp_path, device) == 0
    assert len(set(experiment_at(tmp_path).trial(0).history.values())) == 3


@pytest.mark.parametrize("device", ["stand-in", CUDA])
def test_running_out_of_memory_in_a_restore_is_caught_as_that(tmp_path, device):
    class Crowded(torch.optim.Adam):
        def load_state_dict(self, state):
            if device == "cuda":
                torch.empty(1 << 50, dtype=torch.uint8, device=device)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def objective(trial, run):
        optimizer = Crowded(nn.Linear(2, 1).parameters())
        for _ in run.steps(2):
            optimizer.step()
            run.report(1.0)
            run.pause()

    experiment = experiment_at(tmp_path)
    for _ in range(2):
        options = {"n_trials": 1, "catch": torch.OutOfMemoryError, "progress": False}
        trialstore.optimize(objective, experiment, **options)
    assert "OutOfMemoryError" in experiment.trial(0).reason


def test_only_the_gpus_in_use_are_waited_for(tmp_path, monkeypatch):
    waited = []
    with pytest.raises(KeyError), experiment_at(tmp_path).trial(0).run():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: not waited)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda gpu: gpu == 1)
        monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
        raise KeyError
    assert waited == [1]


def _use_only_the_second_gpu(root):
    def objective(trial):
        return torch.ones(1 << 28, device="cuda:1").sum().item()

    trialstore.optimize(objective, experiment_at(root), n_trials=2, progress=False)
    assert not torch._C._cuda_hasPrimaryContext(0)


@needs_two
def test_a_worker_opens_no_context_on_another_gpu(tmp_path):
    assert processes.call(_use_only_the_second_gpu, tmp_path) == 0


@needs_cuda
def test_a_worker_gives_its_gpus_memory_back_between_trials(tmp_path):
    def objective(trial, run):
        reserved.append(torch.cuda.memory_reserved())
        return torch.ones(1 << 28, device=run.device).sum().item()

    reserved = []
    options = {"n_trials": 2, "devices": ["cuda:0"], "progress": False}
    trialstore.optimize(objective, experiment_at(tmp_path), **options)
    assert reserved[1] - reserved[0] < 1 << 28


def _diverges_once(trial, run):
    probability = torch.tensor([2.0 if trial.number == 0 else 0.5], device=run.device)
    return nn.functional.binary_cross_entropy(probability, torch.ones_like(probability)).item()


@needs_cuda
def test_a_real_assert_on_a_gpu_fails_only_its_trial(tmp_path):
    experiment = experiment_at(tmp_path)
    options = {"n_jobs": 2, "devices": ["cuda:0"], "catch": RuntimeError, "progress": False}
    trialstore.optimize(_diverges_once, experiment, n_trials=6, **options)
    assert [trial.status for trial in experiment.trials()] == ["failed"] + 5 * ["complete"]


def _fail_under_nccl(root, rank):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank)
    meeting = {"init_method": f"file://{root}/meeting", "timeout": timedelta(minutes=5)}
    dist.init_process_group("nccl", rank=rank, world_size=2, **meeting)
    with experiment_at(root).trial(0).run() as run:
        for step in run.steps(2):
            if (rank, step) == (1, 2):
                raise KeyError("on purpose")
            dist.all_reduce(total := torch.ones(1, device="cuda"))
            run.report(total.item())


@needs_two
def test_a_ranks_error_is_recorded_under_nccl_on_two_gpus(tmp_path):
    with processes.child(_fail_under_nccl, tmp_path, 0):
        assert processes.call(_fail_under_nccl, tmp_path, 1) != 0
    trial = experiment_at(tmp_path).trial(0)
    assert (trial.status, "on purpose" in trial.reason) == ("failed", True)


def _search_a_transformer(root, device, dies_at=None):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    width = 16 if device == "cpu" else 256

    def objective(trial, run):
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        model = nn.TransformerEncoder(layer, 2).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters(), trial.suggest_float("lr", 1e-4, 1e-2))
        for step in trialstore.loop(range(5)):
            x = torch.randn(8, 16, width, device=run.device)
            descend(optimizer, loss := (model(x) - x.roll(1, 1)).square().mean())
            trial.report(loss.item(), step)
            if (trial.number, step) == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
        return loss.item()

    experiment = experiment_at(root, background=True)
    study = trialstore.open_study(experiment)
    for lr in 1e-3, 3e-3:
        study.enqueue_trial({"lr": lr}, skip_if_exists=True)
    options = {"n_trials": 2, "seed": 0, "devices": [device], "progress": False}
    trialstore.optimize(objective, experiment, study=study, **options)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_search_that_is_killed_and_continued_ends_as_it_would_have(tmp_path, device):
    assert processes.call(_search_a_transformer, tmp_path / "whole", device) == 0
    assert processes.call(_search_a_transformer, tmp_path / "killed", device, (1, 3)) < 0
    assert processes.call(_search_a_transformer, tmp_path / "killed", device) == 0
    whole, killed = (experiment_at(tmp_path / name).trial(1) for name in ("whole", "killed"))
    assert killed.history == whole.history
    assert_same(killed.load()["model"], whole.load()["model"])
