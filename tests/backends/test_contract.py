"""What `Folder` promises, on every back end."""

import os
import threading
from contextlib import closing, suppress
from dataclasses import replace

import pytest
import torch

import trialstore
from tests.helpers.back_ends import BACK_ENDS, in_bucket
from trialstore import OwnershipLostError
from trialstore._backends import shared
from trialstore._backends.addresses import folder_at
from trialstore._backends.base import Append, Delete, Move, NewFolder, Put
from trialstore._format.encode import encode
from trialstore._storage import states

ROOTS = {**BACK_ENDS, "soft locks": lambda folder: trialstore.Store(folder, locks="soft")}
ROOTS["bucket"] = in_bucket


@pytest.fixture(params=ROOTS)
def folder(request, tmp_path):
    return ROOTS[request.param](tmp_path)._folder.child("task").child("name").child("work")


@pytest.fixture
def leases(folder):
    return folder.parent().child("leases")


@pytest.fixture
def lease(leases):
    with closing(leases.lease()) as lease:
        yield lease


def tree(folder):
    return {
        name: tree(folder.child(name)) if folder.stat(name).is_folder else folder.read(name)
        for name in folder.names()
    }


def test_a_folder_that_does_not_exist_reads_as_empty(folder):
    assert (folder.names(), folder.stat(), folder.stat("a")) == ([], None, None)
    assert (folder.read_log("a", 0), folder.read_json("a", "lock")) == (b"", None)
    with pytest.raises(FileNotFoundError):
        folder.read("a")
    assert folder.stat() is None


def test_folders_lead_to_their_children_and_parents(folder):
    child = folder.child("a b")
    assert (child.name, child.label) == ("a b", f"{folder.label}/a b")
    assert child.parent().label == folder.label == folder.resolve().label
    for _ in range(100):
        child = child.parent()
    assert child.parent().label == child.label


def test_a_batch_is_made_in_order_and_creates_its_folders(folder):
    changes = [Put("a/b/c", b"1"), Put("d", b"2"), Put("d", b"33"), Put("e", b""), Delete("e")]
    folder.commit(changes)
    assert tree(folder) == {"a": {"b": {"c": b"1"}}, "d": b"33"}
    assert (folder.stat("d").size, folder.stat("a").is_folder) == (2, True)
    assert not any(map(folder.maintenance.is_litter, folder.names()))


def test_a_file_that_is_open_stays_whole_while_it_is_replaced(folder):
    folder.commit([Put("a", b"old")])
    with folder.open("a") as source:
        folder.commit([Put("a", b"newer")])
        assert source.read_into(memoryview(found := bytearray(source.size)), 0) == 3
    assert (found, folder.read("a")) == (b"old", b"newer")


@pytest.mark.parametrize("size", [0, 5, 2**20 + 1, 17 * 2**20])
@pytest.mark.parametrize("name", ["a", "a.state"])
def test_an_open_file_of_another_folder_is_put_whole(folder, tmp_path, size, name):
    (tmp_path / "file").write_bytes(data := os.urandom(size))
    with folder_at(tmp_path).open("file") as source:
        folder.commit([Put(name, source)])
    with folder.open(name) as source:
        folder_at(tmp_path).commit([Put("back", source)])
    assert (tmp_path / "back").read_bytes() == data
    folder.commit([Append(name, b"more")])
    assert folder.read_log(name, max(0, size - 3)) == data[-3:] + b"more"


def test_what_follows_a_commit_sees_it_and_may_be_a_transaction(folder, leases, lease):
    def then():
        if folder.stat("new.state"):
            leases.transact("a.lock", lambda fence: folder.commit([Delete("old")], fence))

    folder.commit([Put("old", b"")])
    folder.commit_then([Put("new.state", b"1")], lease, then)
    assert tree(folder) == {"new.state": b"1"}


def test_deleting_what_is_missing_fails_only_if_it_had_to_exist(folder):
    folder.commit([Put("a", b""), Delete("b")])
    with pytest.raises(FileNotFoundError):
        folder.commit([Delete("b", must_exist=True)])


@pytest.mark.parametrize("fenced", [False, True])
def test_a_move_replaces_its_target(folder, lease, fenced):
    fences = [lease] * fenced
    folder.commit([Put("t/a", b"1"), Put("t/b", b"2"), Move("t/a", "t/b")], *fences)
    with pytest.raises(FileNotFoundError):
        folder.commit([Move("t/a", "t/b")], *fences)
    assert tree(folder) == {"t": {"b": b"1"}}


def test_a_log_is_read_from_any_offset_and_loses_only_a_torn_line(folder):
    folder.commit([Put("other", b""), Append("log", b"{}\n"), Append("log", b'{"to')])
    folder.commit([Append("log", b'{"a":1}\n', end=3, durable=True)])
    found = [folder.read_log("log", offset) for offset in (0, 3, 11, 12)]
    assert found == [b'{}\n{"a":1}\n', b'{"a":1}\n', b"", None]


def test_a_new_folder_shares_its_copies_and_outlives_their_source(folder, lease):
    folder.commit([Put("a/x.state", b"x"), Put("a/deep/y", b"y")])
    new = NewFolder("b", {"own": b"1"}, {"x.state": "a/x.state", "deep/y": "a/deep/y"})
    folder.commit([new], lease)
    assert folder.child("b").stat("x.state").blob == folder.child("a").stat("x.state").blob
    with pytest.raises(FileExistsError):
        folder.commit([replace(new, files={"own": b"2"})], lease)
    folder.commit([Put("a/x.state", b"changed"), Delete("a/deep/y")])
    assert tree(folder)["b"] == {"own": b"1", "x.state": b"x", "deep": {"y": b"y"}}


def test_a_new_folder_with_a_missing_source_is_not_made_at_all(folder, lease):
    folder.commit([Put("a", b"")])
    with pytest.raises(FileNotFoundError):
        folder.commit([NewFolder("b", {"own": b""}, {"a": "a", "gone": "gone"})], lease)
    assert folder.names() == ["a"]


def test_states_with_unchanging_tensors_are_copies_and_are_deleted_one_by_one(folder, lease):
    weights = torch.arange(100_000.0)
    for trial in "ab":
        snapshot = encode({"w": weights, "of": trial}, allow_pickle=False)
        folder.commit([Put(f"{trial}/s.state", snapshot, ["w"])], lease)
    weights += 1
    folder.commit([Delete("a/s.state")], lease)
    assert folder.child("a").names() == []
    state = states.load(folder.child("b"), "s.state", allow_pickle=False).state
    assert state["of"] == "b" and torch.equal(state["w"], weights - 1)


def test_a_ranks_part_is_put_under_anothers_lease_beside_its_shared_files(folder, leases, lease):
    weights, fence = torch.arange(100_000.0), leases.fence_of(lease.token)
    parts = [shared.file_name(digit * 32) for digit in "012"]

    def put(rank):
        snapshot = encode({"w": weights + rank}, allow_pickle=False)
        folder.commit([Put(f"a/s.shared/{parts[rank]}", snapshot, ["w"])], fence)

    put(0), put(1)
    lease.close()
    with pytest.raises(OwnershipLostError):
        put(2)
    beside = folder.child("a").child("s.shared")
    assert beside.names() and sorted(beside.names()) == sorted(shared.names_in(beside))
    assert [part in beside.names() for part in parts] == [True, True, False]
    about = states.describe(beside, parts[1])
    assert about.shared_folder == ("s.shared" if about.shared else "")
    assert all(shared.file_name(each) in beside.names() for each in about.shared.values())
    folder.commit([Delete("a/s.state")])
    assert folder.child("a").names() == []


def test_a_states_shared_files_go_even_if_it_is_already_gone(folder):
    folder.commit([Put(f"s.shared/{shared.file_name('0' * 32)}", b""), Delete("s.state")])
    assert folder.names() == []


@pytest.mark.parametrize("end", ["close", "revoke"])
def test_a_lease_and_its_notes_last_until_it_ends(leases, lease, end):
    note = Append(f"{lease.token}/note", b"text")
    leases.commit([note])
    assert leases.is_held(lease.token) and not leases.is_abandoned(lease.token)
    assert (leases.names(), leases.child(lease.token).read("note")) == ([lease.token], b"text")
    lease.check("x")
    lease.close() if end == "close" else leases.revoke(lease.token)
    with pytest.raises(FileNotFoundError):
        leases.commit([note])
    assert (leases.is_held(lease.token), leases.names()) == (False, [])
    with pytest.raises(OwnershipLostError, match="Cannot change x"):
        lease.check("x")


@pytest.mark.parametrize("place", ["alone", "first", "last"])
@pytest.mark.parametrize(
    "change",
    [
        Put("a", b"late"),
        Put("s.state", encode({"w": torch.ones(9)}, allow_pickle=False), ["w"]),
        Append("a", b"late"),
        Delete("a"),
        Move("a", "b"),
        NewFolder("b", {"own": b""}, {"a": "a"}),
    ],
    ids=lambda change: type(change).__name__,
)
def test_nothing_lands_once_any_of_its_fences_is_taken_over(folder, leases, lease, change, place):
    folder.commit([Put("a", b"kept")])
    leases.revoke(lease.token)
    with leases.lock("a.lock") as lock, pytest.raises(OwnershipLostError):
        fences = {"alone": [lease], "first": [lease, lock], "last": [lock, lease]}[place]
        folder.commit([change], *fences)
    assert tree(folder) in ({"a": b"kept"}, {"a": b"kept", ".trialstore": {shared.POOL: {}}})


def test_locks_and_transactions_exclude_each_other_and_nest(folder):
    def add(fence):
        folder.commit([Put("n", b"%d" % (int(folder.read("n")) + 1))], fence)

    def work():
        for _ in range(10):
            folder.transact("n.lock", add)
            with folder.lock("n.lock"), folder.lock("n.lock"):
                folder.transact("n.lock", add)

    folder.commit([Put("n", b"0")])
    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert folder.read("n") == b"80"


def test_a_transaction_gives_its_result_or_its_error_and_frees_its_lock(folder):
    with suppress(ZeroDivisionError):
        folder.transact("a.lock", lambda fence: 1 / 0)
        pytest.fail("the error was lost")
    results = []
    other = threading.Thread(target=lambda: results.append(folder.transact("a.lock", lambda _: 7)))
    other.start(), other.join()
    assert results == [7]


def test_a_commit_does_not_land_while_its_lock_is_held(folder):
    late = threading.Thread(target=lambda: folder.commit([Put("a", b"late")], lock="a.lock"))
    with folder.lock("a.lock") as fence:
        late.start()
        for _ in range(20):
            folder.commit([Put("a", b"mine")], fence)
            assert folder.read("a") == b"mine"
    late.join()
    assert folder.read("a") == b"late"


def test_stats_are_those_of_each_entry(folder):
    assert folder.stats() == {}
    folder.commit([Put("a", b"1"), Put("inner/b", b"22")])
    assert folder.stats() == {name: folder.stat(name) for name in ("", "a", "inner")}
    assert list(folder.child("a").stats()) == [""]
