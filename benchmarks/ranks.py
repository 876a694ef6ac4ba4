"""A sharded state on gloo ranks, beside torch.distributed.checkpoint. Linux only.

The model is under FSDP2, with AdamW, and no number of ranks divides its rows evenly. A time is that
of the slowest rank.
"""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import trialstore
from benchmarks import harness, memory, states
from benchmarks.harness import MIB

RANKS = (2, 3)
WIDTH = 1001
DEPTH = 16
ROUNDS = 7
OURS = "**trialstore**"
THEIRS = "`torch.distributed.checkpoint`"
SAVE = "durable save"
RESTORE = "restore"
STALL = "stall of a background save"
RESUME = "restore into a new optimizer"


def build():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
    for layer in [*model, model]:
        fully_shard(layer)
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer):
    """Changes every value, without the ranks' traffic, which is the same for all contenders."""
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


def largest(number):
    dist.all_reduce(value := torch.tensor(number, dtype=torch.float64), dist.ReduceOp.MAX)
    return value.item()


def timed(call):
    dist.barrier()
    return largest(harness.timed(call))


def rise(call):
    dist.barrier()
    return memory.rise_during(call)


class Ours:
    def __init__(self, folder, background=False):
        store = trialstore.Store(folder)
        options = {"keep_last": 1, "keep_best": 0, "background": background}
        self.trial = store.experiment("task", "ranks", **options).trial(0)

    def saves(self, model, optimizer):
        """Yields the call that saves, once for each step."""
        with self.trial.run() as run:
            run.track(model=model, optimizer=optimizer)
            run.start()
            for _ in range(2 + ROUNDS):
                run.begin_step()
                yield run.end_step
                self.trial.checkpoints()  # waits for this rank's write

    def restore(self, model, optimizer):
        with self.trial.run() as run:
            run.track(model=model, optimizer=optimizer)
            run.start()


class Theirs:
    def __init__(self, folder, background=False):
        self.folder = folder
        self.background = background
        self.step = 0
        self.group = dist.new_group(backend="gloo")  # its thread must not use the model's

    def saves(self, model, optimizer):
        futures = []

        def save():
            options = {"checkpoint_id": self.folder / str(self.step), "process_group": self.group}
            if self.background:
                futures.append(dcp.async_save(states.state_of(model, optimizer), **options))
                return
            dcp.save(states.state_of(model, optimizer), **options)
            self.drop(self.step - 1)  # as our retention does

        for self.step in range(2 + ROUNDS):
            yield save
            while futures:
                futures.pop().result()
                self.drop(self.step - 1)

    def drop(self, step):
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder / str(step), ignore_errors=True)

    def restore(self, model, optimizer):
        if not optimizer.state:  # it loads only into tensors that exist, and this makes them
            get_optimizer_state_dict(model, optimizer)
        state = states.state_of(model, optimizer)
        dcp.load(state, checkpoint_id=self.folder / str(self.step), process_group=self.group)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])


def race_saves(contenders, model, optimizer, mebibytes):
    """The medians, and the memory of the first save, which allocates what later ones reuse."""
    turns = {name: each.saves(model, optimizer) for name, each in contenders.items()}

    def save(name, measure=timed):
        call = next(turns[name])
        train(model, optimizer)
        measured = measure(call)
        harness.rest(mebibytes)
        return measured

    rises = {name: save(name, rise) for name in turns}
    medians = harness.race({name: partial(save, name) for name in turns}, ROUNDS)
    for each in turns.values():
        list(each)
    return medians, rises


def work(folder, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    train(*(pair := build()))
    tensors = states.flat(states.state_of(*pair)).values()
    whole = sum(tensor.nbytes for tensor in tensors) / MIB
    share = sum(t.to_local().nbytes for t in tensors if hasattr(t, "to_local")) / MIB
    plain = {OURS: Ours(folder / "ours"), THEIRS: Theirs(folder / "theirs")}
    later = {OURS: Ours(folder / "ours later", True), THEIRS: Theirs(folder / "theirs later", True)}
    times = {}
    rises = {}
    times[SAVE], rises[SAVE] = race_saves(plain, *pair, whole)
    disk = {name: harness.disk_bytes(folder / name) / MIB for name in ("ours", "theirs")}
    restores = {name: partial(each.restore, *pair) for name, each in plain.items()}
    times[RESTORE] = harness.race({n: partial(timed, call) for n, call in restores.items()}, ROUNDS)
    rises[RESTORE] = {name: rise(call) for name, call in restores.items()}

    def resume(call):
        pair[1].state.clear()
        return timed(call)

    times[RESUME] = harness.race({n: partial(resume, call) for n, call in restores.items()}, ROUNDS)
    times[STALL], rises["background save"] = race_saves(later, *pair, whole)
    shares = {k: {n: largest(v / share) for n, v in row.items()} for k, row in rises.items()}
    dist.destroy_process_group()
    return whole, {OURS: disk["ours"] / whole, THEIRS: disk["theirs"] / whole}, times, shares


def measure(size):
    context = multiprocessing.get_context("spawn")
    with harness.scratch() as folder, ProcessPoolExecutor(size, context) as pool:
        jobs = [pool.submit(work, folder, rank, size) for rank in range(size)]
        results = [job.result() for job in jobs]
    return results[0]


def main():
    targets = []
    for size in RANKS:
        whole, disk, times, shares = measure(size)
        harness.show_times(f"{size} ranks, {whole:.0f} MiB.", times, OURS)
        harness.show(
            "Disk as a multiple of the state. The largest rise in a rank's peak resident memory, "
            "as a multiple of its share.",
            ["", "disk", *shares],
            [[n, f"{disk[n]:.3f}", *(f"{each[n]:.2f}" for each in shares.values())] for n in disk],
        )
        on = f"{size} ranks"
        targets.append(harness.at_most(f"Disk, {on}", disk[OURS], 1.1, "the state"))
        for name, each in shares.items():
            targets.append(
                harness.at_most(f"Memory of a {name}, {on}", each[OURS], 1.1, "its share")
            )
        for name, bound in {SAVE: 1, RESTORE: 1, RESUME: 1, STALL: 2}.items():
            ratio = times[name][THEIRS] / times[name][OURS]
            than = f"as fast as {THEIRS}"
            targets.append(harness.at_least(f"{name.capitalize()}, {on}", ratio, bound, than))
    return targets


if __name__ == "__main__":
    harness.show_targets(main())
