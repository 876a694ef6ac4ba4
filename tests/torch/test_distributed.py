import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trialstore
from tests.helpers import processes
from tests.helpers.stocked import cli_json, flip
from tests.helpers.training import assert_same, descend, experiment_at, mlp, seed


def _train(trial, n, pause=False, in_step=lambda step: None):
    """Only rank 1 asks for pauses. Returns this rank's own total of random draws."""
    rank = dist.get_rank()
    with trial.run() as run:
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.AdamW(model.parameters())
        noise = torch.Generator().manual_seed(rank)
        run.track(model=model, optimizer=optimizer, noise=noise)
        run.state["total"] = 0
        for step in run.steps(n):
            x = torch.randn(6, 4) + torch.randn(6, 4, generator=noise)
            descend(optimizer, loss := model(x).square().mean())
            run.state["total"] += x.sum().item()
            run.report(loss)
            if pause and rank == 1:
                run.pause()
            if in_step(step):
                break
    return run.state["total"]


def _resume_at_each_step(root):
    trial, rank = experiment_at(root).trial, dist.get_rank()
    seed(rank)
    whole = _train(trial("whole"), 3)
    for entry in range(3):
        seed(rank + 10 * entry)
        paused = _train(trial("paused"), 3, pause=True)
        assert trial("paused").step == entry + 1
        dist.barrier()
    assert paused == whole
    trial("whole").storage.meta.save({f"total {rank}": whole})


def _assert_resumed_exactly(root):
    whole, paused = map(experiment_at(root).trial, ("whole", "paused"))
    assert_same(paused.load(), whole.load())
    assert list(whole.load()["model"]) == list(mlp().state_dict())
    assert len(set(whole.storage.meta.load().values())) == 2


def _rank(rank, folder, work, *args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    code = work(folder / "root", *args)
    dist.destroy_process_group()
    return code


def _two_ranks(folder, work, *args):
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(processes.child(_rank, r, folder, work, *args)) for r in (0, 1)
        ]
        return [processes.finish(each) for each in ranks]


def test_two_ranks_resume_bit_exactly_each_with_its_own_randomness(tmp_path):
    assert _two_ranks(tmp_path, _resume_at_each_step) == [0, 0]
    _assert_resumed_exactly(tmp_path / "root")
    with (
        pytest.warns(trialstore.TrialStoreWarning, match="saved by 2 ranks and is resumed by 1"),
        (trial := experiment_at(tmp_path / "root").trial("whole")).run() as run,
    ):
        optimizer = torch.optim.AdamW((model := mlp()).parameters())
        run.track(model=model, optimizer=optimizer, noise=torch.Generator())
        list(run.steps(3))
    assert_same(model.state_dict(), trial.load()["model"])


def test_a_damaged_part_is_its_checkpoints_damage(tmp_path):
    assert _two_ranks(tmp_path, _resume_at_each_step) == [0, 0]
    trial = experiment_at(tmp_path / "root").trial("whole")
    flip(next(trial.path.glob("step-000003.shared/*")))
    findings = cli_json("verify", trial.path, code=1)["damaged"]
    assert str(trial.path / "step-000003.state") in [finding["path"] for finding in findings]
    with pytest.raises(trialstore.CorruptStateError, match="its shared file"):
        trial.load()


def test_it_works_under_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with subprocess.Popen(
        [*command, "-m", "tests.torch.test_distributed", tmp_path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    ) as launcher:
        try:
            assert launcher.wait(3 * processes.PATIENCE) == 0
        finally:
            launcher.terminate()
    _assert_resumed_exactly(tmp_path)


def _signal_one_rank(root, rank):
    def in_step(step):
        if (step, dist.get_rank()) == (2, rank):
            signal.raise_signal(signal.SIGTERM)

    try:
        _train(experiment_at(root, save_every=3600).trial(0), 5, in_step=in_step)
    except trialstore.Interrupted as error:
        return 75 if "at step 2" in str(error) else 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(tmp_path, rank):
    codes = _two_ranks(tmp_path, _signal_one_rank, rank)
    assert (codes[rank], codes[1 - rank]) == (-signal.SIGTERM, 75)
    trial = experiment_at(tmp_path / "root").trial(0)
    assert (trial.status, trial.step) == ("interrupted", 2)


def _meet_a_busy_trial_then_break(root):
    trial = experiment_at(root, background=True).trial
    with pytest.raises(trialstore.TrialBusyError):
        _train(trial("busy"), 1)
    with suppress(KeyError):
        _train(trial("failed"), 3, in_step=lambda step: {1: False}[step])
    _train(trial("stopped"), 5, in_step=lambda step: step == 2)
    with trial(f"own {dist.get_rank()}").run(distributed=False) as run:
        list(run.steps(1 + dist.get_rank()))


def test_ranks_share_a_refusal_an_error_and_a_break_or_run_apart(tmp_path):
    experiment = experiment_at(tmp_path / "root")
    with experiment.trial("busy").run():
        assert _two_ranks(tmp_path, _meet_a_busy_trial_then_break) == [0, 0]
    assert {trial.id: (trial.status, trial.step) for trial in experiment.trials()} == {
        "busy": ("complete", 0),
        "failed": ("failed", 1),
        "stopped": ("complete", 2),
        "own 0": ("complete", 1),
        "own 1": ("complete", 2),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    _resume_at_each_step(sys.argv[1])
    dist.destroy_process_group()
