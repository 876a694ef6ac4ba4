"""What `make torture` leaves out: damage, deaths that repeat, silence, and the example."""

import ctypes
import gc
import os
import signal
import time
from contextlib import ExitStack
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trialstore
from tests.helpers import processes, ranks
from tests.helpers.ranks import run_trial
from tests.helpers.stocked import flip
from tests.helpers.training import assert_same, experiment_at, kept
from tests.torture.harness import forked
from trialstore._backends import tokens
from trialstore._ranks import messages
from trialstore._storage import states


def _fall_back(root):
    # What an earlier attempt of torchrun's would have left.
    messages.world_store().set(f"trialstore/rank/{1 - dist.get_rank()}", tokens.new_token(0))
    dist.barrier()
    experiment, rank = experiment_at(root, keep_last=2), dist.get_rank()
    run_trial(experiment.trial("whole"), "zero", 3)
    run_trial(trial := experiment.trial("damaged"), "zero", 3)
    if rank == 0:
        part = states.describe(trial._dir.folder, "step-000003.state").parts[1]
        flip(trial.path / "step-000003.shared" / f"{part}.safetensors")
    dist.barrier()
    ran = []
    with mock.patch("warnings.warn") as warn:
        run_trial(trial, "zero", 3, in_step=lambda run: ran.append(run.step))
    assert ran == [3] and (rank or "falls back to step 2" in warn.call_args.args[0])
    assert_same(trial.load(), experiment.trial("whole").load())

    # Ranks that each make up an id all run rank 0's trial.
    for last in (2, 3):
        run_trial(experiment.trial(f"of rank {rank}"), "zero", last)
    assert_same(experiment.trial("of rank 0").load(), experiment.trial("whole").load())
    assert not experiment.trial("of rank 1").path.exists()

    # A script that catches one rank's error goes on with the next trial.
    for who in (0, 1):
        with pytest.raises(KeyError, match="before the loop"), experiment.trial(who).run() as run:
            if rank == who:
                raise KeyError("before the loop")
            list(run.steps(2))
    with (trial := trialstore.Store.in_memory().experiment("a", "b").trial(0)).run() as run:
        ranks.train(run, "ddp", 2)
    assert rank or kept(trial)[-1] == 2


def test_damage_that_one_rank_finds_sends_all_back_a_step(tmp_path):
    assert ranks.launch(2, tmp_path, _fall_back, tmp_path) == [0, 0]


def _fail_while_rank_0_is_stuck(root):
    with experiment_at(root).trial(0).run() as run:
        for _ in run.steps(2):
            if dist.get_rank():
                raise torch.OutOfMemoryError("CUDA out of memory")
            # As in a wait for a GPU behind NCCL: no error comes, and no Python handler runs.
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)


def test_a_ranks_error_is_recorded_though_rank_0_waits_in_a_collective_until_killed(tmp_path):
    with ranks.started(2, tmp_path, _fail_while_rank_0_is_stuck, tmp_path) as started:
        assert processes.finish(started[1]) == 1
    trial = experiment_at(tmp_path).trial(0)
    assert (trial.status, "out of memory (on rank 1)" in trial.reason) == ("failed", True)
    assert "_fail_while_rank_0_is_stuck" in trial.traceback
    with trial.run() as run:
        assert list(run.steps(1)) == [1]


def _lose_a_rank(root, how):
    def objective(trial, run):
        for step in run.steps(3):
            if (step, dist.get_rank()) == (2, 1):
                how()
            elif step == 2 and how is _die:  # as torchrun does
                processes.wait_until(run._active._peers._ranks.death)
                signal.raise_signal(signal.SIGTERM)
        return 0

    signal.signal(signal.SIGTERM, lambda *_: None)
    options = {"n_trials": 1, "max_retries": 1, "catch": Exception, "progress": False}
    try:
        trialstore.optimize(objective, experiment_at(root), distributed=True, **options)
    except (trialstore.RankError, trialstore.Interrupted) as error:
        (root / "error").write_text(str(error))
        return 75


def _die():
    signal.raise_signal(signal.SIGKILL)


def _hang():
    time.sleep(3600)


def test_a_trial_that_keeps_killing_a_rank_fails(tmp_path):
    trial = experiment_at(tmp_path).trial(0)
    for status, reason in ("interrupted", "Rank 1, process"), ("failed", "died 2 times"):
        assert ranks.launch(2, tmp_path, _lose_a_rank, tmp_path, _die) == [75, -signal.SIGKILL]
        assert (trial.status, trial.step) == (status, 1) and reason in trial.reason


def test_a_silent_rank_is_given_up_after_the_users_timeout(tmp_path):
    with ranks.started(2, tmp_path, _lose_a_rank, tmp_path, _hang, timeout=4) as job:
        assert processes.finish(job[0]) == 75
    assert "not heard from rank 1 for 4 s" in (tmp_path / "error").read_text()
    assert experiment_at(tmp_path).trial(0).status == "interrupted"


def _freeze_the_stores_host(root):
    with (
        pytest.raises(trialstore.RankError, match="no answer for 4 s"),
        experiment_at(root).trial(0).run() as run,
    ):
        for step in run.steps(3):
            if (step, dist.get_rank()) == (2, 0):
                signal.raise_signal(signal.SIGSTOP)


def test_a_store_that_stops_answering_is_given_up_too(tmp_path):
    with ranks.started(2, None, _freeze_the_stores_host, tmp_path, timeout=4) as job:
        assert processes.finish(job[1]) == 0


def _fail_before_a_collective(root, who, catch):
    def objective(trial, run):
        for step in run.steps(3):
            if (step, dist.get_rank()) == (2, who):
                raise KeyError("the first cause")
            dist.barrier()

    options = {"n_trials": 2, "catch": catch, "progress": False, "distributed": True}
    with pytest.raises(KeyError, match="the first cause"):
        trialstore.optimize(objective, experiment_at(root), **options)


def test_an_error_that_leaves_the_others_in_a_collective_ends_the_job(tmp_path):
    """One that is not caught does so at once, and one that is at the timeout.

    The store of the first job ends with its rank 0.
    """
    cases = [(who, catch) for who in (0, 1) for catch in ((), KeyError)]
    with ExitStack() as stack:
        jobs = []
        for index, (who, catch) in enumerate(cases):
            arguments = _fail_before_a_collective, tmp_path / str(index), who, catch
            meeting = tmp_path if index else None
            job = ranks.started(2, meeting, *arguments, timeout=8 if catch else 3600)
            jobs += stack.enter_context(job)
        assert [processes.finish(rank) for rank in jobs] == [0] * 8
    for index in range(len(cases)):
        (trial,) = experiment_at(tmp_path / str(index)).trials()
        assert (trial.status, trial.step) == ("failed", 1) and "the first cause" in trial.reason


def _example(folder, dies_at):
    example = import_module("examples.sharded")
    train = example.objective

    def report(value, epoch):
        if epoch + 1 == dies_at:
            _die()

    def objective(trial, run):
        if dist.get_rank() == 1:
            trial.report = report
        return train(trial, run)

    os.chdir(folder)
    example.training = torch.utils.data.Subset(example.training, range(256))
    with (
        mock.patch.object(dist, "init_process_group"),
        mock.patch.object(example, "objective", objective),
    ):
        example.main()


def _examples(folder):
    import_module("examples.sharded")
    gc.freeze()
    jobs = ("whole", None, [0, 0]), ("killed", 5, [1, -signal.SIGKILL]), ("killed", None, [0, 0])
    for name, dies_at, codes in jobs:
        (folder / name).mkdir(exist_ok=True)
        assert ranks.launch(2, folder, _example, folder / name, dies_at, child=forked) == codes


def test_the_example_ends_as_it_would_have_after_a_rank_is_killed(tmp_path):
    assert processes.call(_examples, tmp_path) == 0
    stores = (trialstore.Store(tmp_path / name / "runs") for name in ("whole", "killed"))
    whole, killed = (store.experiment("digits", "sharded").trials() for store in stores)
    assert len(whole) == 6 and "complete" in [trial.status for trial in whole]
    for one, other in zip(whole, killed, strict=True):
        assert (one.status, one.params, one.history) == (other.status, other.params, other.history)
        assert_same(one.load(), other.load())
