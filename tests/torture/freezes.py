"""SIGSTOP an owner before each call that changes a file, let another take over, and wake it.

The stop comes after every check that the owner makes, and often while it holds the guard or the
metadata's lock.
"""

import itertools
import logging
import os
import shutil
import signal
from contextlib import ExitStack, contextmanager, suppress

import trialstore
from tests.helpers.processes import finish, wait_until
from tests.torture import mounting, subjects
from tests.torture.harness import (
    CHANGING,
    Row,
    forked,
    freeze_self,
    generator,
    intercepting,
    require,
    scaled,
    wait_for_stop,
)

LEASE = 0.1


def contents(experiment):
    """Every file of its trials."""
    return {
        (path := os.path.join(folder, name)): _read(path)
        for trial in experiment.trials()
        for folder, _, names in os.walk(trial.path)
        for name in names
        if ".lock" not in folder
    }


def _require_unchanged(experiment, before):
    changes = sorted(contents(experiment).items() ^ before.items())
    require(not changes, "a replaced owner changed a file", [(p, c[-500:]) for p, c in changes])


def _read(path):
    with open(path, "rb") as file:
        return file.read()


@contextmanager
def _frozen(work, root, position):
    """Yield a function that wakes it, and waits for its end."""

    def hook(name, path, count=itertools.count()):  # noqa: B008
        if name in CHANGING and next(count) == position:
            freeze_self()

    def wake():
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGCONT)
        require(finish(process) == 0, "the first owner failed in another way")

    trialstore.Store(root, lease=LEASE)
    with forked(work, root, hook) as process:
        wait_for_stop(process)
        yield wake


def _experiment(root, **options):
    return trialstore.Store(root, **options).experiment("task", "frozen", keep_last=1)


def _first_owner(root, hook):
    trial = _experiment(root).trial(0)
    with (
        suppress(trialstore.OwnershipLostError, trialstore.TrialBusyError),
        intercepting(root, hook),
        trial.run() as run,
    ):
        run.track(model=(model := subjects.Model()))
        for step in run.steps(2):
            model.train_a_step()
            run.report(-step)
            trial.storage.save("notes", {"by": "first"})
            trial.storage.meta.save({"by": "first"})
        trial.storage.remove("notes")


def _take_over(stack, trial):
    with suppress(trialstore.TrialBusyError):
        return stack.enter_context(trial.run())


def freeze_a_run(root, other_root, position):
    with _frozen(_first_owner, root, position) as wake, ExitStack() as stack:
        experiment = _experiment(other_root, lease=600)
        trial = experiment.trial(0)
        run = wait_until(lambda: _take_over(stack, trial), "the lease to run out")
        run.track(model=(model := subjects.Model()))
        for step in run.steps(4):
            model.train_a_step()
            run.report(-step)
            if step == 4:
                trial.storage.save("notes", {"by": "second"})
                trial.storage.meta.save({"by": "second"})
                before = contents(experiment)
                wake()
                _require_unchanged(experiment, before)
    require((trial.status, subjects.check_checkpoints(trial)) == ("complete", 4), "wrong status")


SEARCH = subjects.Search(n_trials=2)


def _first_worker(root, hook):
    with ExitStack() as stack:

        def from_its_first_step(trial, step):
            if (trial, step) == ("0", 1):
                stack.enter_context(intercepting(root, hook))

        SEARCH.work(root, subjects.new_acks(), from_its_first_step)


def freeze_a_search(root, other_root, position):
    with _frozen(_first_worker, root, position) as wake:
        trialstore.Store(other_root, lease=600)
        SEARCH.work(other_root, subjects.new_acks())
        experiment = SEARCH.experiment(other_root)
        before = contents(experiment)
        trialstore.open_study(experiment)
        (journal,) = experiment.path.rglob("study.journal")
        lines = _read(journal)
        wake()
    _require_unchanged(experiment, before)
    require(_read(journal) == lines, "it changed the study")
    SEARCH.check_finished(other_root)


def _calls(work, root):
    calls = []
    trialstore.Store(root, locks="soft")
    work(root, lambda name, path: name in CHANGING and calls.append((name, path)))
    return calls


def freeze_at_a_parameter(folder):
    """Freeze a worker at each call that gives the study its second trial's parameter."""
    calls = _calls(_first_worker, folder / "calls")
    end = min(at for at, (_, path) in enumerate(calls) if path.endswith("/params"))
    at_the_journal = [at for at, (_, path) in enumerate(calls[:end]) if "/study." in path]
    for position in at_the_journal[-5:]:
        freeze_a_search(folder / str(position), folder / str(position), position)


def run(folder, scale, seed):
    logging.getLogger("trialstore").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        places = [("one mount", folder, folder, min(scale, 1))]
        if mounting.can_mount("bindfs"):
            hosts = stack.enter_context(mounting.two_hosts(folder / "hosts"))
            places.append(("two bindfs mounts", *hosts, min(scale / 4, 1)))
        for name, work, freeze in [
            ("trial.run", _first_owner, freeze_a_run),
            ("optimize", _first_worker, freeze_a_search),
        ]:
            cases = list(enumerate(_calls(work, folder / name)))
            for where, one, other, share in places:
                row = Row("SIGSTOP and takeover", f"{name}, {where}")
                for position, call in generator(seed).sample(cases, scaled(len(cases), share)):
                    root = f"{name}-{position}"
                    with row.judging(f"call {position} {call}"):
                        freeze(one / root, other / root, position)
                    shutil.rmtree(other / root, ignore_errors=True)
                yield row
