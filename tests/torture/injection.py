"""Fail each file-system call of an operation in turn: once with EIO, with a disk that is full from
there on, and with kill -9. Then the store holds the old or the new, and it can all be done again.
"""

import errno
import itertools
import logging
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import trialstore
from tests.fixtures import make_store
from tests.helpers.processes import finish
from tests.helpers.searching import assert_agree
from tests.torture.harness import (
    ALLOCATING,
    CHANGING,
    Row,
    forked,
    generator,
    intercepting,
    require,
    scaled,
)
from tests.torture.subjects import Model, check_checkpoints, state_of, version_of
from trialstore._cli.paths import locate
from trialstore._cli.verification import verify
from trialstore._store.history import LONGEST_TAIL

# A kill or a full disk at a call that changes nothing is the same as one at the next that does.
FAULTS = {"EIO": None, "ENOSPC": ALLOCATING, "kill -9": CHANGING}


def train(trial, last, on_step=None):
    with trial.run() as run:
        run.track(model=(model := Model()))
        for step in run.steps(last):
            if on_step is not None:
                on_step(step)
            model.train_a_step()
            run.report(-step)


def kill_self():
    signal.raise_signal(signal.SIGKILL)


def train_and_die(trial, saved):
    with forked(train, trial, saved + 1, lambda step: step > saved and kill_self()) as process:
        assert finish(process) == -signal.SIGKILL


@dataclass
class Save:
    """``check(root, done)``: `done` says that ``act`` returned."""

    locks: str
    background: bool = False
    name = "save"

    def experiment(self, root):
        store = trialstore.Store(root, locks=self.locks)
        return store.experiment("task", "faults", keep_last=1, background=self.background)

    def storage(self, root):
        return self.experiment(root).trial(0).storage

    def set_up(self, root):
        self.storage(root).save("state", state_of(1))
        self.storage(root).meta.save({"version": 1})

    def act(self, root, experiment):
        storage = experiment.trial(0).storage
        if self.background:
            storage.save_async("state", state_of(2)).result()
        else:
            storage.save("state", state_of(2))
        storage.meta.save({"version": 2})

    def check(self, root, done):
        storage = self.storage(root)
        found = version_of(storage.load("state")), storage.meta.load()["version"]
        require(found == (2, 2) or (not done and found in [(1, 1), (2, 1)]), "wrong values", found)


class Retention(Save):
    name = "shared checkpoint and retention"

    def set_up(self, root):
        train(trial := self.experiment(root).trial(0), 1)
        trial.checkpoints()[0].pin()
        train(trial, 2)

    def act(self, root, experiment):
        train(experiment.trial(0), 3)

    def check(self, root, done):
        trial = self.experiment(root).trial(0)
        require(check_checkpoints(trial) >= 2 + done, "acknowledged and lost")
        require(trial.checkpoints()[0].pinned, "lost a pinned checkpoint")
        statuses = ["complete"] if done else ["complete", "interrupted"]
        require(trial.status in statuses, "wrong status", (trial.status, trial.reason))


class Takeover(Retention):
    name = "takeover"

    def set_up(self, root):
        train_and_die(trial := self.experiment(root).trial(0), 1)
        trial.checkpoints()[0].pin()
        train_and_die(trial, 2)


class Fork(Save):
    name = "fork"

    def set_up(self, root):
        train(self.experiment(root).trial(0), 1)

    def act(self, root, experiment):
        if experiment.trial(1).status == "new":
            experiment.trial(0).fork(1)

    def check(self, root, done):
        parent, child = map(self.experiment(root).trial, [0, 1])
        require(check_checkpoints(parent) == 1, "acknowledged and lost")
        if done or child.path.exists():
            whole = (check_checkpoints(child), child.status, child.ancestry)
            require(whole == (1, "paused", [("0", 1)]), "half a fork", whole)


class Collection(Save):
    name = "collection"

    def set_up(self, root):
        experiment = self.experiment(root)
        train(experiment.trial("best"), 1)
        experiment.best().pin()
        train(experiment.trial("best"), 3)
        train(experiment.trial("spare"), 1)
        train_and_die(experiment.trial("dead"), 1)

    def act(self, root, experiment):
        experiment.gc(ttl=0, include_paused=True)

    def check(self, root, done):
        experiment = self.experiment(root)
        kept = [checkpoint.step for checkpoint in experiment.trial("best").checkpoints()]
        require(kept == [1, 3], "lost the best or a pinned checkpoint", kept)
        best, dead, spare = map(check_checkpoints, experiment.trials())
        require(best == 3 and not (done == "again" and (dead or spare)), "not collected")


class Segment(Retention):
    name = "history segment"

    def set_up(self, root):
        store = trialstore.Store(root, locks=self.locks)
        train(trial := store.experiment("task", "faults", save_every=3600).trial(0), LONGEST_TAIL)
        trial.checkpoints()[0].pin()

    def act(self, root, experiment):
        train(experiment.trial(0), LONGEST_TAIL + 1)

    def check(self, root, done):
        super().check(root, done)
        trial = self.experiment(root).trial(0)
        require(trial.step >= LONGEST_TAIL + done, "acknowledged and lost")
        require(trial.history == {s: -s for s in range(1, trial.step + 1)}, "wrong values")
        require(not verify(locate(str(root)), lambda *_: None).damaged, "damage")


class Upgrade(Save):
    """The released store's search goes on, with the trial that was killed in it."""

    name = "upgrade from format 1"

    def experiment(self, root):
        return trialstore.Store(root, locks=self.locks).experiment("task", "search")

    def set_up(self, root):
        shutil.copytree(Path(__file__).parents[1] / "fixtures" / "store-1", root)
        # Its maker is on another host, so only the time shows that it is dead.
        for lease in root.glob("*/*/.trialstore/leases/*"):
            os.utime(lease, (0, 0))

    def act(self, root, experiment):
        make_store.search(make_store.objective, experiment, 4, max_retries=99)

    def check(self, root, done):
        experiment = self.experiment(root)
        for id, rate, least in [(0, 2, 2), (1, 5, 4), (2, 1, 2), (3, 9, 4 if done else 1)]:
            trial = experiment.trial(id)
            require(trial.step >= least and trial.params == {"rate": rate}, "lost", trial)
            curve = {step: -rate * step for step in range(1, trial.step + 1)}
            require(trial.history == curve, "wrong values", trial)
            require(trial.load()["model"]["weight"] == curve[trial.step], "wrong values", trial)
        require(experiment.trial(0).storage.meta.load() == {"by": "me"}, "lost metadata")
        require(not verify(locate(str(root)), lambda *_: None).damaged, "damage")
        if done:
            assert_agree(experiment, trialstore.open_study(experiment))


def operations(locks):
    kinds = [Takeover, Fork, Collection, Segment]
    return [kind(locks, background) for kind in (Save, Retention) for background in (0, 1)] + [
        kind(locks) for kind in kinds
    ]


def _copy(source, target):
    """With its hard links."""
    copies = {}

    def copy(old, new):
        if (first := copies.setdefault(os.stat(old).st_ino, new)) == new:
            shutil.copy(old, new)
        else:
            os.link(first, new)

    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, copy_function=copy)


def _hook(fault, position):
    counter = itertools.count()

    def hook(name, path):
        index = next(counter)
        if fault == "kill -9" and index == position:
            kill_self()
        if fault == "EIO" and index == position:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        needs_room = name in ALLOCATING and (name != "create" or not os.path.lexists(path))
        if fault == "ENOSPC" and index >= position and needs_room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return hook


def _act(operation, root, hook):
    experiment = operation.experiment(root)
    with intercepting(root, hook):
        operation.act(root, experiment)


def _litter(root):
    leases = [*root.glob("*/*/.trialstore/leases/*")]
    orphans = [each for each in root.rglob("*.shared") if not each.with_suffix(".state").exists()]
    return [*root.rglob("*.tmp"), *leases, *orphans]


def _inject(operation, root, fault, position):
    done = False
    if fault == "kill -9":
        with forked(_act, operation, root, _hook(fault, position)) as process:
            process.join()
        require(process.exitcode in (0, -signal.SIGKILL), "another error")
    else:
        try:
            _act(operation, root, _hook(fault, position))
            done = True
        except OSError as error:
            require(error.errno == getattr(errno, fault), "another error", repr(error))
            if fault == "ENOSPC":
                require(str(root) in str(error), "the error has no path", repr(error))
                require(not [*root.rglob("*.tmp")], "litter")
    operation.check(root, done)
    operation.act(root, operation.experiment(root))
    operation.check(root, "again" if isinstance(operation, Collection) else True)
    if fault == "kill -9":  # after an error, what this process left looks alive until it ends
        trialstore.Store(root).gc()
        require(not _litter(root), "litter after collection", _litter(root))
        operation.check(root, True)


def _sweep(operation, row, folder, scale, random, faults=FAULTS):
    template, root, calls = folder / "template", folder / "root", []
    shutil.rmtree(template, ignore_errors=True)
    operation.set_up(template)
    _copy(template, root)
    _act(operation, root, lambda name, path: calls.append((name, path)))
    cases = [
        (fault, position)
        for fault, names in faults.items()
        for position, (name, _) in enumerate(calls)
        if names is None or name in names
    ]
    for fault, position in random.sample(cases, scaled(len(cases), min(scale, 1))):
        _copy(template, root)
        with row.judging(f"{operation.locks} locks, {fault} at call {position} {calls[position]}"):
            _inject(operation, root, fault, position)


def run(folder, scale, seed):
    logging.getLogger("trialstore").setLevel(logging.CRITICAL)
    # In memory where that can be: waiting for real fsyncs shows nothing here.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else folder) as at:
        for pair in zip(operations("native"), operations("soft"), strict=True):
            name = pair[0].name + ", background" * pair[0].background
            row = Row("a fault at each call", name)
            for operation in pair:
                _sweep(operation, row, Path(at).resolve(), scale, generator(seed, name))
            yield row
        row, kills = Row("kill -9 at each call", Upgrade.name), {"kill -9": CHANGING}
        _sweep(Upgrade("native"), row, Path(at).resolve(), scale, generator(seed, "upgrade"), kills)
        yield row
