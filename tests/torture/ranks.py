"""A fault on one of three ranks, at any point of a restore, a step, a capture or a save.

Every rank must end, by itself and with the first cause, and the trial must then resume to the very
state that it has without the fault.
"""

import errno
import gc
import itertools
import json
import logging
import os
import shutil
import signal
import time
import traceback
from importlib import import_module
from unittest import mock

import torch
import torch.distributed as dist

from tests.helpers import ranks
from tests.helpers.processes import PATIENCE
from tests.helpers.training import assert_same, descend, experiment_at, seed
from tests.torture.harness import ALLOCATING, Row, forked, generator, intercepting, require, scaled
from trialstore._cli.paths import locate
from trialstore._cli.verification import verify
from trialstore._ranks.messages import Ranks

SIZE, STEPS = 3, 3
CAUSE = "the injected fault"
FAULTS = {"error": 30, "ENOSPC": 20, "SIGTERM": 20, "kill -9": 30, "freeze": 4}
SUBJECTS = [("fsdp", False), ("zero", True)]
TIMEOUTS = {"freeze": 4}  # no other fault may take the process group's timeout to be noticed


class Probe:
    """Tracked, to have a point within each capture and restore."""

    def __init__(self, point):
        self._point = [point]

    def state_dict(self):
        self._point[0]("capture")
        return {}

    def load_state_dict(self, state):
        self._point[0]("restore")


def train(trial, kind, last, point=lambda name: None):
    seed(0)
    with trial.run() as run:
        net = ranks.Net()
        net.frozen = torch.nn.Linear(500, 500).requires_grad_(False)  # for shared files
        model, optimizer = ranks.build(kind, net=net)
        run.track(model=model, optimizer=optimizer, probe=Probe(point))
        for _ in run.steps(STEPS):
            point("step")
            descend(optimizer, model(torch.randn(6, 4) + dist.get_rank()).square().mean())
            point("trained")
            if run.step == last:
                run.pause()


def _strike(fault, name):
    if fault == "error":
        is_ours = name in ("capture", "restore", "step", "trained")
        raise KeyError(CAUSE) if is_ours else OSError(errno.EIO, CAUSE)
    if fault == "ENOSPC":
        raise OSError(errno.ENOSPC, CAUSE)
    signum = {"SIGTERM": signal.SIGTERM, "kill -9": signal.SIGKILL, "freeze": signal.SIGSTOP}
    os.kill(os.getpid(), signum[fault])


def _job(folder, kind, background, last, fault=None, victim=None, moment=None):
    """Each rank leaves its points, and how it ended, in `folder`."""
    logging.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    rank, points, post = dist.get_rank(), [], Ranks.post

    def point(name, path=None):
        is_point = name in ALLOCATING if fault == "ENOSPC" else name != "post" or fault != "error"
        if is_point:
            points.append(name)
            is_now = len(points) == moment or (fault == "ENOSPC" and len(points) > (moment or 1e9))
            if rank == victim and is_now:
                (folder / "struck").write_text(name)
                _strike(fault, name)

    def posting(*arguments):
        point("post"), post(*arguments), point("post")

    trial, ending = experiment_at(folder / "root", background=background).trial(0), None
    try:
        with intercepting(folder / "root", point), mock.patch.object(Ranks, "post", posting):
            train(trial, kind, last, point)
    except Exception as error:
        ending = type(error).__name__, str(error), traceback.format_exc()
    (folder / f"rank {rank}").write_text(json.dumps({"points": points, "ending": ending}))


def _launch(folder, *arguments, timeout=None, frozen=None):
    """What each rank left, or else its exit code."""
    for file in [*folder.glob("rank *"), *folder.glob("struck")]:
        file.unlink()
    with ranks.started(
        SIZE, folder, _job, folder, *arguments, timeout=timeout, child=forked
    ) as job:
        deadline = time.monotonic() + PATIENCE / 2
        for rank, process in enumerate(job):
            while process.is_alive() and not (rank == frozen and (folder / "struck").exists()):
                require(time.monotonic() < deadline, "hung", f"rank {rank}")
                process.join(0.05)
    files = [folder / f"rank {rank}" for rank in range(SIZE)]
    left = zip(files, job, strict=True)
    return [json.loads(file.read_text()) if file.exists() else p.exitcode for file, p in left]


def _check_endings(results, fault, victim, place, trial):
    endings = [each["ending"] if isinstance(each, dict) else each for each in results]
    for rank, ending in enumerate(endings):
        if isinstance(ending, int):
            require(rank == victim and fault not in ("error", "ENOSPC"), "crashed", endings)
        elif ending is None:  # the fault came too late to matter, or was in a call that may fail
            require(trial.step == STEPS, "carried on in silence", (rank, endings))
        elif fault in ("error", "ENOSPC"):
            require(CAUSE in ending[1], "lost the first cause", (rank, place, ending))
        elif fault == "SIGTERM":
            require(ending[0] == "Interrupted", "lost the first cause", (rank, ending))
        else:
            is_named = ending[0] == "RankError" or "gloo" in ending[1]
            require(is_named, "lost the first cause", (rank, ending))
    is_its_own = fault == "error" and place in ("capture", "restore", "step", "trained")
    is_its_own &= any(endings)  # an object may have no state before the loop, so that is let pass
    allowed = ("failed",) if is_its_own else ("paused", "interrupted", "complete")
    require(trial.status in allowed, "wrong status", (place, trial.status, trial.reason))


def _strike_repeatedly(folder, kind, background, fault, count, random):
    name = f"{kind} on three ranks" + ", in the background" * background
    row, root, start = Row(f"{fault} on a rank", name), folder / "root", folder / f"start {kind}"
    trial = experiment_at(root).trial(0)

    def reset():
        shutil.rmtree(root)
        shutil.copytree(start, root)

    if not start.exists():
        shutil.rmtree(root, ignore_errors=True)
        _launch(folder, kind, background, 1)
        shutil.copytree(root, start)
    reset()
    points = [each["points"] for each in _launch(folder, kind, background, STEPS, fault)]
    expected = trial.load(STEPS)
    for victim in itertools.islice(itertools.cycle(random.sample(range(SIZE), SIZE)), count):
        reset()
        # Each kind of point as often as any other: most are looks at a folder.
        names = points[victim]
        place = random.choice(sorted(set(names)))
        moment = 1 + random.choice([index for index, each in enumerate(names) if each == place])
        with row.judging(f"rank {victim}, point {moment}"):
            options = {
                "timeout": TIMEOUTS.get(fault),
                "frozen": victim if fault == "freeze" else None,
            }
            results = _launch(folder, kind, background, STEPS, fault, victim, moment, **options)
            place = file.read_text() if (file := folder / "struck").exists() else None
            _check_endings(results, fault, victim, place, trial)
            require(verify(locate(str(root)), lambda *_: None).ok, "damaged")
            require(trial.step >= 1, "acknowledged and lost")
            again = _launch(folder, kind, background, STEPS)
            require(all(each["ending"] is None for each in again), "could not restart", again)
            try:
                assert_same(trial.load(STEPS), expected)
            except AssertionError as error:
                require(False, "wrong values", error)
            litter = [each.name for each in trial.path.glob("*.shared")]
            require(len(litter) == len(trial.checkpoints()), "left parts behind", litter)
    return row


def run(folder, scale, seed):
    for module in "torch.distributed.fsdp", "torch.distributed.optim", "trialstore._run.steps":
        import_module(module)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much
    gc.freeze()
    for (kind, background), (fault, count) in itertools.product(SUBJECTS, FAULTS.items()):
        if round(count * scale):
            random = generator(seed, kind, fault)
            yield _strike_repeatedly(folder, kind, background, fault, scaled(count, scale), random)
