"""Background saves of a standalone storage: in order, bounded, and never dropped."""

import errno
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import pytest
import torch

import trialstore
from tests.helpers import processes
from trialstore import FileStateStorage
from trialstore._storage import background


@pytest.fixture
def storage(tmp_path):
    return FileStateStorage(tmp_path)


@pytest.fixture
def disk(monkeypatch):
    """No write becomes durable until this event is set."""
    ready, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (ready.wait(), fsync(fd)))
    yield ready
    ready.set()


def waits_in(thread, function):
    frame = sys._current_frames().get(thread.ident)
    names = []
    while frame is not None:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return names[:1] == ["wait"] and function in names


def when_waiting_in(function, then):
    thread = threading.current_thread()

    def watch():
        processes.wait_until(lambda: waits_in(thread, function), f"a wait in {function}")
        then()

    threading.Thread(target=watch, daemon=True).start()


def test_the_caller_waits_only_for_the_snapshot(storage, disk, tmp_path):
    weights, seen = torch.zeros(2, 3), []
    future = storage.save_async(
        "a", [weights, weights.t()], lambda: seen.extend(os.listdir(tmp_path))
    )
    weights += 1
    held = weakref.ref(weights)
    del weights
    processes.wait_until(lambda: held() is None, "the writing thread to let go of the tensor")
    assert not (future.done() or future.cancel() or seen)
    disk.set()
    assert future.result() is True and seen == ["a.state"]
    assert [tensor.sum() for tensor in storage.load("a")] == [0, 0]


@pytest.mark.parametrize(
    "look",
    [
        lambda folder: FileStateStorage(folder).load("a") == 1,
        lambda folder: trialstore.load(folder / "a.state") == 1,
        lambda folder: FileStateStorage(folder).names() == ["a"],
        lambda folder: FileStateStorage(folder).remove("a"),
    ],
)
def test_later_calls_see_the_save(storage, disk, tmp_path, look):
    storage.save_async("a", 1)
    when_waiting_in("wait_for", disk.set)
    assert look(tmp_path)


def test_saves_commit_in_order_over_storages_and_beside_blocking_ones(storage, tmp_path):
    storage.save_async("a", torch.zeros(1_000_000))
    FileStateStorage(tmp_path).save_async("a", "second")
    assert storage.load("a") == "second"
    storage.save_async("a", torch.zeros(1_000_000))
    storage.save("a", "last")
    assert storage.load("a") == "last"


def test_callbacks_take_turns_and_may_use_the_storage(storage):
    seen, go_on = [], threading.Event()

    def first(name):
        go_on.wait()
        storage.save_async("c", storage.load(name), seen.append).result()
        seen.append(name)

    storage.save_async("a", 1, first)
    second = storage.save_async("b", 2, seen.append)
    assert storage.load("b") == 2
    go_on.set()
    second.result()
    assert seen == ["c", "a", "b"] and storage.load("c") == 1


def test_at_most_two_snapshots_are_in_flight_and_their_buffers_are_reused(
    storage, disk, monkeypatch
):
    from trialstore._format import tensors

    made, new_buffer = [], tensors.new_buffer
    monkeypatch.setattr(tensors, "new_buffer", lambda *args: made.append(1) or new_buffer(*args))
    futures = [storage.save_async(name, torch.full((9,), name)) for name in range(2)]
    when_waiting_in("acquire", disk.set)
    futures += [storage.save_async(name, torch.full((9,), name)) for name in range(2, 6)]
    assert all(future.result() for future in futures) and len(made) == 2
    assert [storage.load(name)[0] for name in range(6)] == [*range(6)]


def test_a_buffer_first_filled_in_inference_mode_serves_later_saves(storage):
    weights = torch.arange(6).view(2, 3).t()
    with torch.inference_mode():
        storage.save_async("a", weights).result()
    storage.save_async("b", weights).result()
    assert torch.equal(storage.load("b"), weights)


def test_a_failure_reaches_the_future_and_the_log(storage, tmp_path, monkeypatch, caplog):
    def full(*args):
        raise OSError(errno.ENOSPC, "full")

    storage.save("a", "old")
    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        errors = [storage.save_async("a", "new", seen.append).exception() for _ in range(3)]
    assert {(e.errno, e.filename) for e in errors} == {(errno.ENOSPC, str(tmp_path / "a.state"))}
    assert not seen and "a.state" in caplog.text
    assert storage.load("a") == "old" and os.listdir(tmp_path) == ["a.state"]
    assert storage.save_async("a", "new").result()


def stall_the_disk():
    ready, fsync = threading.Event(), os.fsync
    os.fsync = lambda fd: (ready.wait(), fsync(fd))
    return ready


def get_signal_during_write(folder, signum, protected):
    when_waiting_in("_die_later", stall_the_disk().set)
    with trialstore.Protected([signum] * protected):
        FileStateStorage(folder).save_async("a", 1)
        signal.raise_signal(signum)


@pytest.mark.parametrize(
    ("signum", "protected"),
    [(SIGTERM, False), (SIGTERM, True), (SIGHUP, False), (SIGUSR1, False), (SIGUSR2, False)],
)
def test_a_fatal_signal_waits_for_the_write_and_still_ends_the_process(tmp_path, signum, protected):
    assert processes.call(get_signal_during_write, tmp_path, signum, protected) == -signum
    assert trialstore.load(tmp_path / "a.state") == 1


def leave_handlers_as_they_were(folder):
    def own(*args):
        seen.append(args[0])
        if callable(found):
            found(*args)

    seen, disk = [], stall_the_disk()
    with open(os.devnull, "w") as sink:
        faulthandler.register(SIGUSR1, sink)
        future = FileStateStorage(folder).save_async("a", 1)
        found = signal.signal(SIGTERM, own)
        signal.raise_signal(SIGTERM), signal.raise_signal(SIGUSR1)
    disk.set(), future.result()
    assert seen == [SIGTERM] and signal.getsignal(SIGTERM) is own
    assert signal.getsignal(SIGUSR2) == signal.SIG_DFL


def test_the_users_own_handlers_are_respected_and_the_defaults_come_back(tmp_path):
    assert processes.call(leave_handlers_as_they_were, tmp_path) == 0


def fork_during_write(folder):
    fork, fsync, disk = multiprocessing.get_context("fork"), os.fsync, stall_the_disk()
    storage = FileStateStorage(folder)
    storage.save_async("a", 1), storage.save_async("b", 2)

    def save():
        os.fsync = fsync
        storage.save_async("c", 3)

    (saver := fork.Process(target=save)).start()
    (idler := fork.Process(target=threading.Event().wait)).start()
    idler.terminate()
    assert (processes.finish(saver), processes.finish(idler)) == (0, -SIGTERM)
    disk.set()


def test_a_forked_child_does_not_wait_for_its_parents_writes(storage, tmp_path):
    assert processes.call(fork_during_write, tmp_path) == 0
    assert [storage.load(name) for name in "abc"] == [1, 2, 3]


def fork_in_a_callback(folder):
    def fork():
        saver.start()
        codes.append(processes.finish(saver))

    storage, codes = FileStateStorage(folder), []
    saver = multiprocessing.get_context("fork").Process(target=storage.save_async, args=("b", 2))
    storage.save_async("a", 1, fork).result()
    assert codes == [0]


def test_a_callback_may_start_a_process_that_saves(storage, tmp_path):
    assert processes.call(fork_in_a_callback, tmp_path) == 0
    assert storage.load("b") == 2


def join_every_thread(folder):
    background._NAP, background._NAPS = 0.0001, 2  # so that threads also end as work arrives
    storage = FileStateStorage(folder)
    for number in range(50):
        assert storage.save_async("a", number).result()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()


def test_idle_threads_end_and_drop_no_save(storage, tmp_path):
    assert processes.call(join_every_thread, tmp_path) == 0
    assert storage.load("a") == 49


def test_the_package_can_be_first_imported_as_the_interpreter_exits():
    script = "import atexit; atexit.register(__import__, 'trialstore')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


EXITING = """
import atexit, contextlib, os, signal, sys, trialstore
from concurrent.futures import ThreadPoolExecutor
storage, fsync = trialstore.FileStateStorage(sys.argv[1]), os.fsync

def after_the_script(fd):
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor(1) as pool:
        while True:  # a pool refuses work once the interpreter is exiting
            pool.submit(int).result()
    fsync(fd)

os.fsync = after_the_script
atexit.register(storage.save_async, "at exit", 3)
storage.save_async("a", 1, lambda: storage.save_async("from callback", 2))
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.raise_signal(signal.SIGINT)
"""


def test_the_interpreters_exit_waits_for_every_write_even_after_ctrl_c(storage, tmp_path):
    result = subprocess.run([sys.executable, "-c", EXITING, tmp_path], capture_output=True)
    assert result.returncode == -SIGINT, result.stderr
    assert {name: storage.load(name) for name in storage.names()} == {
        "a": 1,
        "from callback": 2,
        "at exit": 3,
    }
