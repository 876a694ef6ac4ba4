"""One contract for every storage, and what only some of them promise."""

import json
import os
import pickle
import re
import stat
import threading
import time
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone
from unittest import mock

import numpy as np
import pytest
import torch

import trialstore
from tests.helpers import processes
from tests.helpers.sameness import exactly
from trialstore import (
    CorruptStateError,
    FileMetaStorage,
    FileStateStorage,
    InMemoryMetaStorage,
    InMemoryStorage,
    MisuseError,
    NoStorage,
    Store,
    UnsupportedStateError,
)

KINDS = {
    "file": lambda path, **options: FileStateStorage(path, **options),
    "dict": lambda path, **options: InMemoryStorage("dict", **options),
    "bytes": lambda path, **options: InMemoryStorage("bytes", **options),
    "trial": lambda path: Store(path).experiment("a", "b").trial(0).storage,
    "memory trial": lambda path: Store.in_memory().experiment("a", "b").trial(0).storage,
}
STANDALONE = ["file", "dict", "bytes"]
MIB = 2**20


@pytest.fixture(params=KINDS)
def storage(request, tmp_path):
    return KINDS[request.param](tmp_path / "states")


def save_earlier(seconds, storage, name, state):
    with mock.patch("time.time", return_value=time.time() - seconds):
        storage.save(name, state)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_saved_state_ignores_later_changes_to_it_or_to_a_loaded_copy(storage, method):
    def build():
        return {"w": torch.zeros(3), "rows": np.zeros(2), "log": [0], "raw": bytearray(300)}

    def change(state):
        for value in state.values():
            value[0] = 1

    result = getattr(storage, method)("a", state := build())
    change(state)
    assert (result if method == "save" else result.result()) is True
    change(storage.load("a"))
    assert exactly(storage.load("a")) == exactly(build())


def test_a_save_replaces_and_a_refused_one_changes_nothing(storage):
    storage.save("a", 1), storage.save("a", 2)
    for save in (storage.save, storage.save_async):
        with pytest.raises(UnsupportedStateError):
            save("a", [object()])
    assert storage.load("a") == 2 and storage.names() == ["a"]


def test_a_missing_state_is_missing_to_every_call(storage):
    assert storage.names() == [] and storage.last_save() is None
    storage.save("b", 1)
    assert storage.safe_load("a") is None and storage.last_save("a") is None
    assert not (storage.exists("a") or storage.exits("a") or storage.remove("a"))
    for call in (storage.load, storage.read, storage.open):
        with pytest.raises(FileNotFoundError, match="no state 'a'"):
            call("a")
    for call in (storage.rename, storage.copyfile):
        with pytest.raises(trialstore.StateNotFoundError, match="no state 'a'"):
            call("a", "b")
    assert storage.load("b") == 1


def test_a_name_never_leads_to_another_entry(storage):
    storage.save("a", 1), storage.meta.save({"b": 1})
    assert storage.safe_load("a.state") is None and storage.safe_load("meta.json") is None


def test_damage_is_never_taken_for_a_missing_state(storage):
    storage.save("a", torch.ones(3))
    storage.write("a", storage.read("a", "rb")[:-1])
    for call in (storage.load, storage.safe_load, lambda name: storage.copyfile(name, "b")):
        with pytest.raises(CorruptStateError, match=r"a\.state"):
            call("a")
    assert storage.names() == ["a"] and storage.remove("a")


def test_rename_copy_and_remove(storage):
    storage.save("a", torch.ones(2)), storage.save("b", "old")
    storage.rename("a", "b"), storage.rename("b", "b")
    storage.copyfile("b", "c"), storage.copyfile("c", "c")
    assert storage.names() == ["b", "c"]
    assert storage.remove("b") is True and storage.names() == ["c"]
    assert storage.exists("c") and storage.exits("c") and storage.load("c").tolist() == [1, 1]


def test_any_name_that_a_file_can_have_works(storage):
    names = ["a", "a.b", "a.state", "lr=1e-3, run 2", "模型", ".hidden", "-", "x" * 249, 7]
    for name in names:
        storage.save(name, name)
    assert storage.names() == sorted(map(str, names))
    assert [storage.load(name) for name in names] == names
    assert storage.load("7") == storage.load(np.int64(7)) == 7


@pytest.mark.parametrize("kind", [*STANDALONE, "trial", "none"])
def test_a_name_that_no_file_can_have_is_refused_by_every_call(kind, tmp_path):
    storage = KINDS.get(kind, lambda path: NoStorage())(tmp_path / "states")
    before = set(tmp_path.rglob("*"))
    calls = [storage.load, storage.safe_load, storage.exists, storage.remove, storage.read]
    for call in (storage.save, storage.save_async, storage.write, storage.rename, storage.copyfile):
        calls.append(lambda name, call=call: call(name, "b"))
    calls += [lambda name: storage.rename("b", name), lambda name: storage.open(name, "w")]
    for name in ("", " ", "..", "../a", "/a", "a\0", "é" * 125, ".trialstore", None, 1.5, True):
        for call in calls:
            with pytest.raises(MisuseError):
                call(name)
    assert set(tmp_path.rglob("*")) == before


def test_raw_text_and_bytes_come_back_unchanged(storage):
    storage.write("text", "é\r\n"), storage.write("raw", data := bytearray(b"\xff"))
    data[0] = 0
    assert (storage.read("text"), storage.read("raw", "rb")) == ("é\r\n", b"\xff")
    assert storage.names() == ["raw", "text"]
    for misuse in (lambda: storage.read("raw"), lambda: storage.write("a", 5)):
        with pytest.raises(MisuseError):
            misuse()


def test_an_opened_entry_appears_whole_or_not_at_all(storage):
    with storage.open("log", "w") as file:
        file.write("a")
        assert not storage.exists("log")
    with storage.open("log", "ab") as file:
        file.write(b"b")
    with pytest.raises(KeyError), storage.open("log", "w") as file:
        file.write("half")
        raise KeyError
    with storage.open("log") as file:
        assert file.read() == "ab"


def test_an_entrys_bytes_are_a_state_file_and_back(storage, tmp_path):
    state = {"w": torch.arange(3), 1: (2.5,)}
    storage.save("a", state)
    (tmp_path / "copy").write_bytes(storage.read("a", "rb"))
    storage.write("b", (tmp_path / "copy").read_bytes())
    assert (
        exactly(trialstore.load(tmp_path / "copy")) == exactly(storage.load("b")) == exactly(state)
    )


def test_last_save_is_the_time_of_the_newest_state(storage):
    start = datetime.now(timezone.utc)
    storage.save("new", 1)
    save_earlier(100, storage, "old", 1)
    storage.rename("old", "moved")
    assert storage.last_save("moved") < start <= storage.last_save("new") == storage.last_save()
    storage.copyfile("moved", "copy")
    assert storage.last_save("copy") >= storage.last_save("new")


def test_usage_follows_saves_and_removals(storage):
    def usage():
        found = storage.show_memory_usage()
        assert list(found) in (["on_disk", "on_disk_file_count"], ["in_memory", "count"])
        return list(found.values())

    assert usage() == [0, 0]
    for name in "aba":
        storage.save(name, torch.zeros(MIB // 8))
    assert usage() == [pytest.approx(1, abs=0.01), 2]
    storage.remove("a")
    assert usage() == [pytest.approx(0.5, abs=0.01), 1]


def test_garbage_collect_takes_old_states_and_returns_their_bytes(storage):
    storage.save("new", 1), storage.meta.save({"a": 1})
    save_earlier(1000, storage, "old", torch.zeros(1000))
    assert storage.garbage_collect(timedelta(hours=1)) == 0
    before = next(iter(storage.show_memory_usage().values()))
    freed = storage.garbage_collect(500)
    assert freed == (before - next(iter(storage.show_memory_usage().values()))) * MIB > 4000
    assert storage.names() == ["new"] and storage.meta.load() == {"a": 1}
    with pytest.raises(MisuseError):
        storage.garbage_collect(-1)


def test_garbage_collect_leaves_a_trials_checkpoints(tmp_path):
    trial = Store(tmp_path).experiment("a", "b").trial(0)
    with trial.run() as run:
        list(run.steps(1))
    for storage in (trial.storage, FileStateStorage(trial.path)):
        storage.save("extra", 1)
        assert storage.garbage_collect(0) > 0 and storage.names() == ["step-000001"]
    with pytest.raises(MisuseError, match="only a run"):
        trial.storage.save("step-000002", 1)


@pytest.mark.parametrize("kind", STANDALONE)
def test_states_expire_as_a_storage_with_a_ttl_is_used(kind, tmp_path, monkeypatch):
    storage = KINDS[kind](tmp_path, ttl="1h")
    storage.save("old", 1)
    save_earlier(-3000, storage, "new", 1)
    assert storage.names() == ["new", "old"]
    later = time.time() + 4000
    monkeypatch.setattr(time, "time", lambda: later)
    assert storage.safe_load("old") is None and storage.names() == ["new"]


def test_a_ttl_takes_what_an_earlier_process_left_but_no_stray_file(tmp_path):
    save_earlier(1000, FileStateStorage(tmp_path), "old", 1)
    strays = {"notes.txt", "._a.state", ".DS_Store"}
    for name in strays:
        (tmp_path / name).touch(), os.utime(tmp_path / name, (0, 0))
    (tmp_path / "folder.state").mkdir()
    assert FileStateStorage(tmp_path, ttl=500).names() == []
    assert set(os.listdir(tmp_path)) == {*strays, "folder.state"}


def test_expiry_tells_our_files_by_their_content(tmp_path):
    storage = FileStateStorage(tmp_path)
    (tmp_path / "game.state").write_text("another program's")
    torch.save({"a": 1}, tmp_path / "theirs.state")
    for name in ("raw", "renamed", "removed", "replaced"):
        storage.write(name, "ours")
    (tmp_path / "replaced.state").write_text("mine")
    storage.rename("renamed", "new name")
    storage.remove("removed")
    storage.save("state", 1)
    assert storage.garbage_collect(0) > 0
    assert storage.names() == ["game", "replaced", "theirs"]
    storage.remove("replaced")
    assert sorted(os.listdir(tmp_path)) == ["game.state", "theirs.state"]


@pytest.mark.parametrize("kind", STANDALONE)
def test_set_base_moves_on_and_leaves_what_was_saved(kind, tmp_path):
    storage = KINDS[kind](tmp_path)
    storage.set_base(tmp_path / "one")
    storage.save_async("a", 1), storage.meta.save({"in": "one"})
    storage.set_base(tmp_path / "two")
    assert (storage.names(), storage.meta.load()) == ([], {})
    storage.set_base(f"{tmp_path}/one/")
    assert (storage.load("a"), storage.meta.load()) == (1, {"in": "one"})


@pytest.mark.parametrize("kind", [*KINDS, "none"])
def test_a_callback_gets_the_name_if_it_takes_it_and_cannot_fail_the_save(kind, tmp_path, caplog):
    storage, seen = KINDS.get(kind, lambda path: NoStorage())(tmp_path), []
    plain = seen.append, lambda *args: seen.append(args), lambda: seen.append(None)
    for callback in (*plain, lambda epoch=3: seen.append(epoch), lambda: 1 / 0):
        assert storage.save_async("a", 1, callback).result() is True
    assert seen == ["a", ("a",), None, 3] and "ZeroDivisionError" in caplog.text


def test_readers_beside_a_writer_see_whole_states(storage):
    def write():
        for number in range(1, 15):
            storage.save("a", torch.full((1000,), number))

    storage.save("a", torch.zeros(1000))
    (writer := threading.Thread(target=write)).start()
    while writer.is_alive():
        assert len(storage.load("a").unique()) == 1
    assert storage.load("a")[0] == 14


def test_no_storage_accepts_everything_and_keeps_nothing():
    storage = NoStorage()
    assert storage.save("a", 1) is True
    storage.write("a", "x"), storage.rename("a", "b"), storage.copyfile("a", "b")
    storage.meta.save({"a": 1}), storage.set_base("anywhere")
    assert (storage.names(), storage.meta.load(), storage.garbage_collect(0)) == ([], {}, 0)
    assert storage.safe_load("a") is None and storage.last_save() is None
    assert not storage.exists("a") and not any(storage.show_memory_usage().values())
    with pytest.raises(FileNotFoundError):
        storage.load("a")


def test_a_file_storage_makes_only_its_files_and_stays_put_after_a_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage = FileStateStorage("a/b")
    assert storage.names() == [] and storage.meta.load() == {} and not os.listdir()
    monkeypatch.chdir(tmp_path.parent)
    storage.save("c", 1)
    assert os.listdir(tmp_path / "a/b") == ["c.state"]


def save_one(storage):
    storage.save_async("theirs", torch.zeros(MIB // 4))


def test_a_file_storage_works_from_another_process_and_a_memory_one_refuses_to(tmp_path):
    storage = FileStateStorage(tmp_path)
    storage.save_async("ours", 1).result()
    assert processes.call(save_one, storage) == 0
    usage = storage.show_memory_usage()
    assert usage == {"on_disk": pytest.approx(1, abs=0.01), "on_disk_file_count": 2}
    with pytest.raises(MisuseError, match="one process"):
        pickle.dumps(InMemoryStorage())


@pytest.fixture(params=["file", "memory", "trial"])
def meta(request, tmp_path):
    if request.param == "trial":
        return KINDS["trial"](tmp_path).meta
    return FileMetaStorage(tmp_path) if request.param == "file" else InMemoryMetaStorage()


def test_metadata_merges_and_is_the_callers_own_copy(meta):
    assert meta.load() == {}
    meta.save({"a": [1], "b": 1}), meta.save({"b": (np.float32(0.5), torch.tensor(2)), "é": None})
    meta.load()["a"].append(2)
    with meta.edit() as data:
        del data["é"]
    assert meta.load() == {"a": [1], "b": [0.5, 2]}


def test_a_failed_metadata_edit_changes_nothing(meta):
    meta.save({"a": 1})
    with pytest.raises(KeyError), meta.edit() as data:
        data["a"] = 2
        raise KeyError
    with pytest.raises(MisuseError, match="being edited"), meta.edit():
        meta.save({"a": 3})
    for value in (object(), {1: 2}, torch.ones(2)):
        with pytest.raises(UnsupportedStateError, match=re.escape("meta['b'][0]")):
            meta.save({"a": 4, "b": [value]})
    assert meta.load() == {"a": 1}


def count_up(meta):
    for _ in range(10):
        with meta.edit() as data:
            data["count"] = data.get("count", 0) + 1


def test_threads_lose_no_metadata_edit(meta):
    threads = [threading.Thread(target=count_up, args=(meta,)) for _ in range(4)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert meta.load() == {"count": 40}


def test_processes_lose_no_metadata_edit(tmp_path):
    with ExitStack() as stack:
        meta = FileMetaStorage(tmp_path)
        children = [stack.enter_context(processes.child(count_up, meta)) for _ in range(3)]
        assert [processes.finish(child) for child in children] == [0, 0, 0]
    assert json.loads((tmp_path / "meta.json").read_text()) == {"count": 30}


@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\xff"])
def test_damaged_metadata_is_reported_and_not_overwritten(tmp_path, content):
    (tmp_path / "meta.json").write_bytes(content)
    for call in (FileMetaStorage(tmp_path).load, lambda: FileMetaStorage(tmp_path).save({})):
        with pytest.raises(CorruptStateError, match=r"meta\.json"):
            call()
    assert (tmp_path / "meta.json").read_bytes() == content


each_path_writer = pytest.mark.parametrize(
    "write",
    [trialstore.safe_write, lambda path, data: trialstore.save(data, path)],
    ids=["safe_write", "save"],
)


@each_path_writer
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path, write):
    path, umask = tmp_path / "new" / "a", os.umask(0o002)
    try:
        write(path, "one")
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664
    path.chmod(0o600), write(path, "two")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and os.listdir(path.parent) == ["a"]


@each_path_writer
def test_a_write_goes_through_a_symlink_and_replaces_the_file_whole(tmp_path, write):
    link, target = tmp_path / "link", tmp_path / "target"
    link.symlink_to("target")
    write(link, "one")
    with target.open("rb") as reader:
        write(link, "two")
        assert b"one" in reader.read()
    assert link.is_symlink() and b"two" in target.read_bytes()


@each_path_writer
def test_only_a_regular_file_is_replaced(tmp_path, write):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(MisuseError, match="not a regular file"):
        write(tmp_path / "pipe", "a")
    with pytest.raises(IsADirectoryError):
        write(tmp_path, "a")


def test_what_leaves_a_checkpoint_with_shared_tensors_is_a_whole_file(tmp_path):
    trial, model = Store(tmp_path).experiment("a", "b").trial(0), torch.nn.Linear(512, 512)
    with trial.run() as run:
        run.track(model=model)
        list(run.steps(2))
    storage = FileStateStorage(trial.path)
    assert storage.show_memory_usage()["on_disk"] == pytest.approx(1, abs=0.1)
    storage.write("read", storage.read("step-000001", "rb"))
    storage.copyfile("step-000001", "copied"), storage.rename("step-000001", "renamed")
    storage.remove("step-000002")
    assert not list(trial.path.glob("step-*"))
    for name in ("read", "copied", "renamed"):
        assert torch.equal(storage.load(name)["model"]["weight"], model.weight)
