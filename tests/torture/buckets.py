"""A store in a bucket: a fault of the network, a kill or a freeze at each of its requests."""

import os
import random
import signal
import threading
from contextlib import suppress
from unittest import mock

import trialstore
from tests.helpers import buckets
from tests.helpers import proxy as proxies
from tests.torture.harness import Row, forked, generator, require, scaled
from tests.torture.subjects import Model, Search, check_checkpoints, new_acks
from trialstore._backends.s3.client import Bucket

STEPS = 3
STORM = 400  # faults


def experiment_at(address):
    return trialstore.Store(address).experiment("task", "run")


def train(trial, acked, die_in=None):
    with trial.run() as run:
        if not run.resumed:
            random.seed(0)
        run.track(model=(model := Model()))
        for step in run.steps(STEPS):
            acked[0] = max(acked[0], step - 1)
            if step == die_in:
                os.kill(os.getpid(), signal.SIGKILL)
            model.train_a_step()
            run.report(random.random())
    acked[0] = STEPS


def check_exact(trial):
    stream = random.Random(0)
    expected = {step: stream.random() for step in range(1, STEPS + 1)}
    require(check_checkpoints(trial) == STEPS, "acknowledged and lost", trial)
    require(trial.history == expected, "wrong values", trial.history)


def in_child(function, *arguments):
    with forked(function, *arguments) as process:
        process.join()


class Save:
    """`act` meets the fault. `go_on` is what another worker then does."""

    def prepare(self, experiment, acked):
        pass

    def act(self, experiment, acked):
        train(experiment.trial(0), acked)

    def go_on(self, experiment, acked):
        found = check_checkpoints(experiment.trial(0))
        require(found >= acked[0], "acknowledged and lost", f"{found} < {acked[0]}")
        train(experiment.trial(0), acked)

    def check(self, experiment):
        check_exact(experiment.trial(0))
        require(experiment.trial(0).status == "complete", "wrong status")


class Takeover(Save):
    def prepare(self, experiment, acked):
        in_child(train, experiment.trial(0), acked, STEPS)


class Fork(Save):
    def prepare(self, experiment, acked):
        train(experiment.trial(0), acked)

    def act(self, experiment, acked):
        with suppress(trialstore.MisuseError):  # another was first
            experiment.trial(0).fork("fork", 2)
        acked[1] = 1

    def go_on(self, experiment, acked):
        is_made = experiment.trial("fork").status != "new"
        require(is_made or not acked[1], "acknowledged and lost")
        if not is_made:
            self.act(experiment, acked)
        train(experiment.trial("fork"), acked)

    def check(self, experiment):
        super().check(experiment)
        check_exact(experiment.trial("fork"))


class Collection(Save):
    def prepare(self, experiment, acked):
        train(experiment.trial(0), acked)
        experiment.trial(0).checkpoints()[-1].pin()
        in_child(train, experiment.trial(1), new_acks(), STEPS)

    def act(self, experiment, acked):
        experiment.gc(max_bytes=0)

    def go_on(self, experiment, acked):
        require(check_checkpoints(experiment.trial(1)) == STEPS - 1, "acknowledged and lost")
        train(experiment.trial(1), acked)

    def check(self, experiment):
        super().check(experiment)
        require(check_checkpoints(experiment.trial(1)) in (0, STEPS), "wrong values")


def check_tidy(address, experiment):
    """After a collection, the bucket holds each blob that has a name, and no other."""
    experiment.gc()
    blobs = {key.rpartition("/")[2] for key in buckets.objects(address) if "/blobs/" in key}
    named = experiment._dir.folder._volume.log.newest().state.blobs
    require(blobs == named.keys(), "litter", blobs ^ named.keys())


def an_hour_later():
    real = Bucket.now
    return mock.patch.object(Bucket, "now", lambda bucket: real(bucket) + 3600)


class Case:
    """One scene, with something done to the request of one number."""

    def __init__(self, proxy, scene):
        self.proxy, self.scene, self.acked = proxy, scene, new_acks()
        self.address = buckets.new_address()
        self.experiment = experiment_at(self.address)
        scene.prepare(self.experiment, self.acked)

    def at(self, number, fault):
        self.proxy.seen.clear()
        self.proxy.rule = lambda r: (fault if r.number == number else proxies.pass_on)(r)

    def act(self):
        with self.proxy.in_use():
            self.scene.act(experiment_at(self.address), self.acked)

    def conclude(self):
        self.proxy.deliver_delayed()
        self.scene.check(self.experiment)
        check_tidy(self.address, self.experiment)

    def survive(self, number, fault):
        self.at(number, fault)
        self.act()
        self.scene.go_on(self.experiment, self.acked)
        self.conclude()

    def stop_at(self, number, signum, then):
        """`then` is given the request, which the proxy has not yet passed on."""
        reached, go, held = threading.Event(), threading.Event(), []

        def hold(request):
            held.append(request)
            reached.set()
            go.wait()
            proxies.pass_on(request)

        def act():
            with suppress(trialstore.OwnershipLostError, trialstore.TrialBusyError):
                self.act()

        self.at(number, hold)
        with forked(act) as process:
            try:
                while process.is_alive() and not reached.wait(0.01):
                    pass
                if held:
                    os.kill(process.pid, signum)
                    then(process, held[0])
            finally:
                go.set()
            process.join()
            require(process.exitcode in (0, -signal.SIGKILL), "a bare error", process.exitcode)

    def kill(self, number, lands):
        def then(process, request):
            process.join()
            forward, request.forward = request.forward, lambda: (500, [], b"")
            if lands == "at once":
                forward()
            self.scene.go_on(self.experiment, self.acked)
            if lands == "late":
                forward()

        self.stop_at(number, signal.SIGKILL, then)
        self.conclude()

    def freeze(self, number, _):
        def then(process, request):
            with an_hour_later():
                self.scene.go_on(self.experiment, self.acked)
                self.experiment.gc()
            os.kill(process.pid, signal.SIGCONT)

        self.stop_at(number, signal.SIGSTOP, then)
        self.conclude()


def _requests_of(proxy, scene):
    (case := Case(proxy, scene)).at(None, None)
    case.act()
    return len(proxy.seen)


def _storm(proxy, count, stream):
    """Searches of two workers each, until `count` faults have fallen on them."""
    row, faults = Row("network, at random", "ASHA and PBT searches, 2 processes"), []
    pbt = trialstore.PBT(2, ["x"])

    def rule(request):
        with proxy.mutex:
            fault = stream.choice(proxies.FAULTS) if stream.random() < 0.1 else proxies.pass_on
            faults.extend([fault] * (fault is not proxies.pass_on))
        fault(request)

    def work(search, address):
        with proxy.in_use():
            search.work(address, new_acks())

    proxy.rule = rule
    while len(faults) < count:
        search = Search(n_trials=4, scheduler=pbt) if row.runs % 2 else Search(n_trials=3)
        with row.judging(address := buckets.new_address()):
            with forked(work, search, address) as one, forked(work, search, address) as other:
                one.join(), other.join()
                require((one.exitcode, other.exitcode) == (0, 0), "a bare error")
            proxy.deliver_delayed()
            search.check_finished(address)
            check_tidy(address, search.experiment(address))
    row.note, row.runs = f"in {row.runs} searches", len(faults)
    return row


def run(folder, scale, seed):
    if buckets.program() is None:
        print(f"buckets: skipped, as it {buckets.NO_SERVER}")
        return
    ways = {
        "network, each request": (Case.survive, proxies.FAULTS),
        "kill -9, each request": (Case.kill, ["at once", "late"]),
        "freeze, each request": (Case.freeze, [None]),
    }
    with proxies.running() as proxy:
        for scene in (Save(), Takeover(), Fork(), Collection()):
            name, count = type(scene).__name__.lower(), _requests_of(proxy, scene)
            for fault, (play, kinds) in ways.items():
                row = Row(fault, f"{name} in a bucket")
                cases = [(number, kind) for number in range(count) for kind in kinds]
                for case in generator(seed, fault, name).sample(cases, scaled(len(cases), scale)):
                    with row.judging(case):
                        play(Case(proxy, scene), *case)
                yield row
        yield _storm(proxy, scaled(STORM, scale), generator(seed, "storm"))
