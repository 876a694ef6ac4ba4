"""Ranks on the loopback, and small trainings that are spread over them in each way."""

import gc
import os
import socket
import warnings
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trialstore
from tests.helpers import processes
from tests.helpers.training import descend, seed
from tests.torture.harness import forked

KINDS = "ddp", "zero", "fsdp"


def _store(meeting, rank):
    """A file outlasts the ranks, as torchrun's store does. One on a socket ends with rank 0."""
    if isinstance(meeting, Path):
        return dist.FileStore(str(meeting))
    host = {"is_master": True, "master_listen_fd": os.dup(meeting.fileno())} if not rank else {}
    address = meeting.getsockname()
    meeting.close()
    use_libuv = torch.__version__ >= "2.8"  # before that, it may refuse a socket that is open
    return dist.TCPStore(*address, wait_for_workers=False, use_libuv=use_libuv, **host)


def _rank(rank, size, meeting, timeout, work, args):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in places.items()}, GROUP_RANK="0")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1")
    warnings.simplefilter("error", trialstore.TrialStoreWarning)
    for name in "record_event", "wait_event":  # torch 2.6 lacks these, for FSDP2 on CPUs
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, lambda *arguments: None)
    store = _store(meeting, rank)
    patience = timedelta(seconds=processes.PATIENCE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
    if timeout:  # not while they start, which a busy machine may be slow at
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
    return work(*args)


@contextmanager
def started(size, folder, work, *args, timeout=None, child=processes.child):
    """Each rank calls ``work(*args)``. They meet in `folder`, or with None at rank 0."""
    with ExitStack() as stack:
        with ExitStack() as listening:
            if folder is None:
                meeting = listening.enter_context(socket.create_server(("127.0.0.1", 0)))
            else:
                meeting = folder / f"meeting-{os.urandom(4).hex()}"
            ranks = [
                stack.enter_context(child(_rank, rank, size, meeting, timeout, work, args))
                for rank in range(size)
            ]
        yield ranks


def launch(size, folder, work, *args, **options):
    """Their exit codes."""
    with started(size, folder, work, *args, **options) as ranks:
        return [processes.finish(each) for each in ranks]


def launcher():
    """A `launch` whose ranks are forks of this process, which makes their slow imports once."""
    for module in "fsdp", "optim", "tensor.parallel":
        import_module(f"torch.distributed.{module}")
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much
    gc.freeze()
    return partial(launch, child=forked)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Net(nn.Module):
    """Its 5 and 7 rows split unevenly, and its last layer leaves shards empty. Two are tied."""

    def __init__(self, width=7):
        super().__init__()
        self.first, self.norm = nn.Linear(4, width), nn.BatchNorm1d(width)
        self.second, self.twin = nn.Linear(width, 5), nn.Linear(width, 5)
        self.twin.weight = self.second.weight
        self.drop, self.last = nn.Dropout(0.2), nn.Linear(5, 1)

    def forward(self, x):
        x = self.drop(self.norm(self.first(x)).relu())
        return self.last(self.second(x).tanh() + self.twin(x * x).tanh())


def build(kind, lr=0.01, net=None):
    model = net or Net()
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.first)
        fully_shard(model)
    elif kind != "plain":
        model = DistributedDataParallel(model, bucket_cap_mb=0.0001)
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=lr)
    return model, torch.optim.AdamW(model.parameters(), lr=lr)


def train(run, kind, n, lr=0.01, in_step=lambda run: None, net=None, batches=2):
    """Each rank has its own batches, noise and buffers. Returns the model and the optimizer."""
    model, optimizer = build(kind, lr, net)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rank = dist.get_rank() if dist.is_initialized() else 0
    noise = torch.Generator().manual_seed(rank)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, noise=noise)
    run.state["total"] = 0.0
    for _ in run.steps(n):
        for _ in range(batches):
            x = torch.randn(6, 4) + torch.randn(6, 4, generator=noise)
            descend(optimizer, loss := (model(x) - x[:, :1]).square().mean())
        scheduler.step()
        run.state["total"] += x.sum().item()
        run.report(loss)
        in_step(run)
    return model, optimizer


def run_trial(trial, kind, n, **options):
    """None if it paused."""
    seed(0)
    with trial.run() as run:
        return train(run, kind, n, **options)


def local(state):
    """What this rank has of each tensor."""
    return {k: v.to_local() if hasattr(v, "to_local") else v for k, v in state.items()}


def whole(state):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
