"""The back ends' contract, and two hosts at work together, on real file servers and buckets."""

import os
import random
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

import trialstore
from tests.backends import test_contract as contract
from tests.backends.test_contract import lease, leases  # noqa: F401
from tests.cluster import servers
from tests.helpers.processes import finish, wait_until
from tests.helpers.stocked import cli
from tests.torture import subjects
from tests.torture.harness import context, forked, move_to_host, prepare

SERVERS = ["nfs"] if servers.IN_NFS_GUEST else ["glusterfs", "sshfs", "seaweedfs"]
KILLS = 8
PATIENCE = 600  # seconds, since the NFS guest is emulated, and slow

globals().update({name: test for name, test in vars(contract).items() if name.startswith("test_")})


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with getattr(servers, request.param)() as views:
        yield request.param, views


@pytest.fixture
def views(server):
    """A new folder, as each of two hosts sees it."""
    name = os.urandom(4).hex()
    return [f"{view}/{name}" for view in server[1]]


@pytest.fixture
def folder(server, views, request):
    if server[0] == "sshfs" and "shares_its_copies" in request.node.name:
        pytest.skip("SFTP does not tell which names share a file")
    if server[0] == "nfs" and "until_it_ends[nfs-revoke" in request.node.name:
        pytest.skip("NFS keeps a revoked lease's folder for as long as the same host has it open")
    return trialstore.Store(views[0])._folder.child("task").child("name").child("work")


def together(function, views, count):
    """Run ``function(view)`` in `count` processes, on the two hosts in turn."""
    start = context.Barrier(count)

    def work(index):
        move_to_host(f"host{index % 2}")
        start.wait()
        function(views[index % 2])

    with ExitStack() as stack:
        processes = [stack.enter_context(forked(work, index)) for index in range(count)]
        for process in processes:
            process.join(PATIENCE)
        assert [finish(process) for process in processes] == [0] * count


def test_edits_in_turn_all_count(views):
    stores = [trialstore.FileMetaStorage(view) for view in views]
    for turn in range(20):
        with stores[turn % 2].edit() as data:
            data["n"] = data.get("n", 0) + 1
        assert data["n"] == turn + 1


def test_edits_at_once_all_count(views):
    def edit(view):
        meta = trialstore.FileMetaStorage(view)
        for _ in range(20):
            with meta.edit() as data:
                data["n"] = data.get("n", 0) + 1
            assert meta.load()["n"] >= data["n"]

    together(edit, views, 4)
    assert [trialstore.FileMetaStorage(view).load() for view in views] == [{"n": 80}] * 2


def test_each_host_sees_the_others_last_change(views):
    writer, reader = map(trialstore.FileStateStorage, views)
    for turn in range(10):
        writer.save("x", {"turn": turn})
        assert reader.load("x") == {"turn": turn}
        if turn % 3 == 0:
            writer.rename("x", "y")
            assert (reader.safe_load("x"), reader.load("y")) == (None, {"turn": turn})
        elif turn % 3 == 1:
            writer.remove("x")
            assert (reader.exists("x"), reader.safe_load("x")) == (False, None)


def test_a_state_that_is_uploaded_in_parts_is_whole(views):
    writer, reader = map(trialstore.FileStateStorage, views)
    writer.save("x", torch.arange(2**20))
    assert torch.equal(reader.load("x"), torch.arange(2**20))


def test_a_replaced_file_is_not_read_again_although_a_host_still_has_it_open(server, views):
    if server[0] == "seaweedfs":
        pytest.skip("an object can't be held open")
    writer, reader = map(trialstore.FileMetaStorage, views)
    writer.save({"turn": 0})
    assert reader.load() == {"turn": 0}
    for turn in range(1, 10):
        old = os.open(f"{views[1]}/meta.json", os.O_RDONLY)
        try:
            writer.save({"turn": turn})
            assert reader.load() == {"turn": turn}
        finally:
            with suppress(OSError):  # GlusterFS reports here that the file has gone
                os.close(old)


def test_a_state_that_is_being_replaced_is_never_missing(views):
    def save_or_load(view):
        storage = trialstore.FileStateStorage(view)
        for turn in range(30):
            storage.save("x", subjects.state_of(turn))
            subjects.version_of(storage.load("x"))

    together(save_or_load, views, 2)


def test_workers_that_create_a_root_together_all_succeed(views):
    def create(view):
        for number in range(8):
            trialstore.Store(f"{view}/{number}").experiment("task", "name")

    together(create, views, 4)


def test_a_search_on_two_hosts_loses_nothing_to_kills(server, views, tmp_path):
    prepare()
    trialstore.Store(views[0], lease=None if server[0] == "nfs" else 3)
    subjects.Search(n_trials=2).warm_up(tmp_path)  # so that no worker has to import anything
    search = subjects.Search(n_trials=12)
    acked = subjects.new_acks()
    chance = random.Random(0)

    def work(host):
        move_to_host(f"host{host}")
        search.work(views[host], acked)

    with ExitStack() as stack:
        workers = [stack.enter_context(forked(work, host)) for host in (0, 1)]
        kills = 0
        while kills < KILLS:
            before = acked[:]
            wait_until(lambda b=before: acked[:] != b or not any(w.is_alive() for w in workers))
            time.sleep(chance.uniform(0, 0.05))
            host = kills % 2
            workers[host].kill()
            code = finish(workers[host])
            assert code in (0, -signal.SIGKILL)
            if code == 0:
                break
            kills += 1
            workers[host] = stack.enter_context(forked(work, host))
        for worker in workers:
            worker.join(PATIENCE)
        assert [finish(worker) for worker in workers] == [0, 0]
    assert kills >= 4
    for view in views:
        search.check_finished(view)
        experiment = search.experiment(view)
        assert all(trial.step >= acked[int(trial.id)] for trial in experiment.trials())
    assert "No damage" in cli("verify", views[1]).out


if servers.IN_NFS_GUEST:

    def test_an_edit_whose_host_was_cut_off_does_not_undo_a_later_one(views):
        def edit():
            with (
                pytest.raises(trialstore.OwnershipLostError),
                trialstore.FileMetaStorage(views[0]).edit() as data,
            ):
                signal.raise_signal(signal.SIGSTOP)
                data["first"] = True

        with forked(edit) as first:
            stat = Path(f"/proc/{first.pid}/stat")
            wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T")
            servers.command("ip", "link", "set", "s1", "down")
            try:
                trialstore.FileMetaStorage(views[1]).save({"second": True})
            finally:
                servers.command("ip", "link", "set", "s1", "up")
            os.kill(first.pid, signal.SIGCONT)
            assert finish(first) == 0
        assert trialstore.FileMetaStorage(views[1]).load() == {"second": True}
