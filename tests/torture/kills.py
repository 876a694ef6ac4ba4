"""kill -9 at random moments. Each writer starts from what the kill before it left."""

import shutil
import signal
import time

import trialstore
from tests.helpers.processes import wait_until
from tests.torture import subjects
from tests.torture.harness import Row, forked, generator, require, scaled

PLAN = [
    (subjects.Saves(), 200),
    (subjects.BackgroundSaves(), 100),
    (subjects.Checkpoints(), 100),
    (subjects.Checkpoints(background=True), 100),
    (subjects.Checkpoints(locks="soft"), 100),
    (subjects.MetaEdits(), 150),
    (subjects.Search(), 100),
    (subjects.Search(background=True, locks="soft"), 100),
    (subjects.Search(scheduler=trialstore.PBT(1, ["x"]), n_trials=4), 50),
    *((peer, 200) for peer in subjects.PEERS),
]


def _work(subject, folder, acked):
    acked[-1] = -1
    subject.work(folder, acked)


def kill_repeatedly(subject, count, folder, random):
    row = Row("kill -9", subject.name, subject.role)
    folder.mkdir()
    subject.warm_up(folder)
    is_search, is_spent = isinstance(subject, subjects.Search), True
    while row.runs < count:
        if is_spent:
            shutil.rmtree(folder)
            folder.mkdir()
            acked = subjects.new_acks()
        acked[-1] = 0
        before, losses = acked[:-1], row.losses.total()
        # Some kills land in the start-up, and so in the recovery from the one before.
        early = random.random() < 0.25
        with forked(_work, subject, folder, acked) as process:
            wait_until(
                lambda p=process, a=acked, b=before, e=early: (
                    (a[-1] if e else a[:-1] != b) or not p.is_alive()
                )
            )
            time.sleep(random.uniform(0, 0.08 if is_search or early else 0.02))
        with row.judging(f"kill {row.runs}"):
            if process.exitcode == 0:
                subject.check_finished(folder)
                row.runs -= 1
            else:
                require(process.exitcode == -signal.SIGKILL, "could not restart")
                subject.check(folder, acked[:-1])
        is_spent = process.exitcode == 0 or row.losses.total() > losses
    shutil.rmtree(folder)
    return row


def run(folder, scale, seed):
    for subject, count in PLAN:
        random = generator(seed, subject.name)
        yield kill_repeatedly(subject, scaled(count, scale), folder / "root", random)
