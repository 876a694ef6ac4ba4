"""Many processes on one root: on one mount, and on two that share neither caches nor flocks."""

from collections import Counter
from contextlib import ExitStack

import trialstore
from tests.helpers.processes import finish
from tests.torture import mounting, subjects
from tests.torture.harness import Row, context, forked, move_to_host, require, scaled

EDITORS = 16


def _together(function, folders, count, *args):
    """Run ``function(index, folder, *args)`` in `count` processes, and return their exit codes."""
    start = context.Barrier(count)

    def work(index):
        folder = folders[index % len(folders)]
        move_to_host(folder.name)
        start.wait()
        function(index, folder / "root", *args)

    with ExitStack() as stack:
        processes = [stack.enter_context(forked(work, index)) for index in range(count)]
        for process in processes:
            process.join(600)
        return [finish(process) for process in processes]


def _plain_meta(root):
    return trialstore.FileMetaStorage(root)


def _trials_meta(root):
    return trialstore.Store(root).experiment("task", "crowd").trial(0).storage.meta


def _edit(index, root, open_meta, edits):
    meta = open_meta(root)
    for done in range(1, edits + 1):
        with meta.edit() as data:
            data[str(index)] = data.get(str(index), 0) + 1
            data["total"] = data.get("total", 0) + 1
        seen = meta.load()  # without the lock, beside the others' writes
        assert seen[str(index)] == done and sum(seen.values()) == 2 * seen["total"], seen


def edit_together(where, folders, open_meta, edits):
    what = "a trial's metadata" if open_meta is _trials_meta else "one metadata store"
    row = Row(f"{EDITORS} processes", f"edits of {what}, {where}")
    with row.judging():
        codes = _together(_edit, folders, EDITORS, open_meta, edits)
        require(not any(codes), "an editor failed", codes)
        expected = {"total": EDITORS * edits, **dict.fromkeys(map(str, range(EDITORS)), edits)}
        for folder in folders:
            found = open_meta(folder / "root").load()
            require(found == expected, "lost update", found)
    row.runs = EDITORS * edits
    return row


def search_together(where, folders, log, n_trials):
    row = Row("4 processes", f"trials of one ASHA search, {where}")
    search = subjects.Search(n_trials=n_trials)

    def on_step(trial, step):
        with open(log, "a") as file:
            file.write(f"{trial}:{step}\n")

    with row.judging():
        codes = _together(
            lambda _, root: search.work(root, subjects.new_acks(), on_step), folders, 4
        )
        require(not any(codes), "a worker failed", codes)
        for folder in folders:
            search.check_finished(folder / "root")
        trials = search.experiment(folders[0] / "root").trials()
        once = Counter(f"{t.id}:{step}" for t in trials for step in range(1, t.step + 1))
        require(Counter(log.read_text().split()) == once, "a step ran twice")
    row.runs = n_trials
    return row


def run(folder, scale, seed):
    edits, n_trials = max(3, scaled(40, scale)), max(8, scaled(40, scale))
    yield edit_together("one mount", [folder / "plain"], _plain_meta, edits)
    yield edit_together("one mount", [folder / "trial"], _trials_meta, edits)
    if not mounting.can_mount("bindfs"):
        yield Row("two mounts", "all", "peer", note="skipped: needs bindfs")
        return
    for open_meta in (_plain_meta, _trials_meta):
        with mounting.two_hosts(folder / open_meta.__name__) as hosts:
            yield edit_together("two bindfs mounts", hosts, open_meta, edits)
    with mounting.two_hosts(folder / "search") as hosts:
        yield search_together("two bindfs mounts", hosts, folder / "steps.log", n_trials)
