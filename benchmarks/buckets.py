"""A store in a bucket: requests, waits and transfers. It needs MinIO, as the tests do."""

import os
import threading
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from functools import partial

import optuna
import torch

import trialstore
from benchmarks.harness import (
    MIB,
    Target,
    at_most,
    in_fresh_process,
    race,
    scratch,
    show,
    show_times,
    timed,
)
from benchmarks.memory import rise_during
from benchmarks.states import LARGE, build
from tests.helpers import buckets
from tests.helpers import proxy as proxies
from trialstore._cli import main as command

IDLE_SECONDS = 30
PEER = "torch and boto3"


def small(trial, run, steps, on_step=lambda: None):
    x = trial.suggest_float("x", 0, 1)
    run.track(model=torch.nn.Linear(8, 8))
    for step in run.steps(steps):
        on_step()
        run.report(x + 1 / step)
    return run.value


def search(objective, address, n_trials, **options):
    experiment = trialstore.Store(address).experiment("task", "name")
    study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler(0))
    trialstore.optimize(objective, experiment, n_trials=n_trials, study=study, **options)
    return experiment


def requests_per_step(proxy):
    marks = []
    steps = 100
    objective = partial(small, steps=steps + 1, on_step=lambda: marks.append(len(proxy.seen)))
    search(objective, buckets.new_address(), 1, progress=False)
    return (marks[-1] - marks[0]) / steps


def _hold(address, seconds):
    with trialstore.Store(address).experiment("task", "name").trial(0).run():
        time.sleep(seconds)


def idle_requests(proxy):
    """Its one trial is run by another process, whose own requests don't pass the proxy."""
    address = buckets.new_address()
    trial = search(partial(small, steps=1), address, 1, progress=False).trial(0)
    if not (pid := os.fork()):
        os.environ["AWS_ENDPOINT_URL"] = buckets.endpoint()
        os.uname = partial(os.uname_result, ("Linux", "elsewhere", "", "", ""))
        _hold(address, IDLE_SECONDS + 12)
        os._exit(0)
    while trial.status != "running":
        time.sleep(0.1)
    marks = []
    for delay in (10, 10 + IDLE_SECONDS):
        threading.Timer(delay, lambda: marks.append(len(proxy.seen))).start()
    search(partial(small, steps=1), address, 1, progress=False)
    os.waitpid(pid, 0)
    return (marks[1] - marks[0]) * 60 / IDLE_SECONDS


def requests_to_list(proxy, address):
    buckets.forget(), proxy.seen.clear()
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), suppress(SystemExit):
        command(["ls", f"{address}/task/name"])
    return len(proxy.seen)


def listing(proxy):
    """Of a search of 27 trials, and of that with forks of them up to 1,000."""
    proxy.seen.clear()
    objective = partial(small, steps=27)
    address = buckets.new_address()
    search(objective, address, 27, scheduler=trialstore.ASHA(), progress=False)
    methods = Counter(method for method, *_ in proxy.seen)
    with proxies.bypassed():
        experiment = trialstore.Store(address).experiment("task", "name")
        steps = sum(trial.step for trial in experiment.trials())
    show(
        f"An ASHA search of 27 trials and {steps} steps, with one worker.",
        [*methods, "all"],
        [[*methods.values(), methods.total()]],
    )
    few = requests_to_list(proxy, address)
    with proxies.bypassed():
        for number in range(27, 1000):
            experiment.trial(number % 27).fork(number)
    return few, requests_to_list(proxy, address)


def cache_bytes(proxy, n_trials):
    """The bytes of snapshots and summaries that a search of one-step trials uploads."""
    proxy.seen.clear()
    search(partial(small, steps=1), buckets.new_address(), n_trials, progress=False)
    return sum(size for _, path, size in proxy.seen if path.endswith(".json.gz"))


def cache_growth(proxy):
    few, many = cache_bytes(proxy, 30), cache_bytes(proxy, 300)
    show("KiB of snapshots and summaries.", ["30 trials", "300"], [[few // 1024, many // 1024]])
    return at_most("Bucket: bytes of snapshots at ten times the trials", many / few, 15, "as many")


def backbone_uploads(proxy):
    def objective(trial, run):
        torch.manual_seed(0)
        run.track(backbone=torch.nn.Linear(1024, 1024).requires_grad_(False))
        return small(trial, run, 2)

    proxy.seen.clear()
    search(objective, buckets.new_address(), 20, n_jobs=2, progress=False)
    return sum(size >= 4 * MIB for *_, size in proxy.seen)


def _extra_memory(address, loads):
    """MiB at the peak, beyond the state's own."""
    storage = trialstore.Store(address).experiment("task", "name").trial(0).storage
    storage.save("small", torch.ones(9)), storage.load("small")
    if loads:
        return rise_during(storage.load, "flat") - 289
    return rise_during(storage.save, "flat", {str(i): torch.ones(MIB // 4) for i in range(289)})


def transfers():
    state = build(LARGE)
    address = buckets.new_address()
    client = buckets.server()
    storage = trialstore.Store(address).experiment("task", "name").trial(0).storage
    with scratch() as folder:
        file = str(folder / "state.pt")

        def upload():
            torch.save(state, file)
            client.upload_file(file, buckets.BUCKET, "state.pt")

        def download():
            client.download_file(buckets.BUCKET, "state.pt", file)
            return torch.load(file, weights_only=True)

        ways = {
            "save": (partial(storage.save, "state", state), upload),
            "load": (partial(storage.load, "state"), download),
        }
        medians = {
            name: race({"trialstore": partial(timed, ours), PEER: partial(timed, theirs)}, 3)
            for name, (ours, theirs) in ways.items()
        }
    show_times(f"{LARGE}, with MinIO on the same machine.", medians, PEER)
    for loads, (name, times) in enumerate(medians.items()):
        yield at_most(f"Bucket: {name} {LARGE}", times["trialstore"] / times[PEER], 1, PEER)
        extra = in_fresh_process(_extra_memory, address, loads)
        yield Target(
            f"Bucket: memory to {name} it", "under 128 MiB", f"{extra:.0f} MiB", extra < 128
        )


def _count(measure, count, most):
    return Target(f"Bucket: {measure}", f"at most {most}", f"{round(count, 1):g}", count <= most)


def main():
    if buckets.program() is None:
        print(f"Skipped, as it {buckets.NO_SERVER}.")
        return []
    buckets.stay_on_the_loopback()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with proxies.running() as proxy, proxy.in_use():
        targets = [
            _count("requests for a step", requests_per_step(proxy), 5),
            _count("requests a minute by an idle worker", idle_requests(proxy), 30),
            *map(_count, ("ls of 27 trials", "ls of 1,000"), listing(proxy), (60, 200)),
            _count("uploads of 20 trials' backbone", backbone_uploads(proxy), 1),
            cache_growth(proxy),
        ]
    return [*targets, *transfers()]
