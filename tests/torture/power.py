"""Power cuts: copy the image under a mounted ext4, which holds only what was synced, and mount it.

This loses the page cache. It does not model a drive that lies about its own cache.
"""

import os
import shutil
import signal
import time

from tests.helpers.processes import wait_until
from tests.torture import mounting, subjects
from tests.torture.harness import Row, forked, generator, require, scaled, wait_for_stop

OURS = [
    subjects.Saves(),
    subjects.BackgroundSaves(),
    subjects.Checkpoints(),
    subjects.Checkpoints(background=True),
    subjects.MetaEdits(),
]
CUTS = 50


def _work(subject, root, acked, syncs):
    if not syncs:
        os.fsync = lambda fd: None
    subject.work(root, acked)


def _steady_copy(image, copy):
    """The kernel may be writing to the image, and a real cut happens at one instant."""
    content = image.read_bytes()
    while content != (content := image.read_bytes()):
        pass
    copy.write_bytes(content)


def cut_once(subject, row, folder, random):
    image, acked = folder / "image", subjects.new_acks()
    shutil.copyfile(folder / "blank", image)
    with mounting.ext4(image, folder / "live") as live:
        (root := live / "root").mkdir()
        if not isinstance(subject, subjects.Search):
            subject.warm_up(root)
        mounting.command("sync", "--file-system", root)
        with forked(_work, subject, root, acked, row.role != "control") as process:
            wait_until(lambda: max(acked) > 1 or not process.is_alive())
            time.sleep(random.uniform(0, 0.05))
            if process.is_alive():
                os.kill(process.pid, signal.SIGSTOP)
                wait_for_stop(process)
            _steady_copy(image, folder / "cut")
    with mounting.ext4(folder / "cut", folder / "after") as after, row.judging(f"cut {row.runs}"):
        require(process.exitcode <= 0, "the writer failed")
        subject.check(after / "root", acked)
        if isinstance(subject, subjects.Search):
            subject.work(after / "root", acked)
            subject.check_finished(after / "root")


def run(folder, scale, seed):
    if not mounting.can_mount("ext4"):
        yield Row("power cut", "all", "peer", note="skipped: needs root and loop devices")
        return
    mounting.make_ext4(folder / "blank", 48)
    each = scaled(CUTS / len(OURS), scale)
    plan = [(subject.name, "ours", [subject] * each) for subject in [*OURS, subjects.Search()]]
    plan += [("the first five, fsyncs taken out", "control", OURS * each)]
    plan += [(peer.name, "peer", [peer] * scaled(CUTS, scale)) for peer in subjects.PEERS]
    for name, role, writers in plan:
        row, random = Row("power cut", name, role), generator(seed, name)
        for subject in writers:
            cut_once(subject, row, folder, random)
        yield row
