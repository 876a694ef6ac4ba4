"""Protected holds real signals, then delivers each as if it had just arrived."""

import asyncio
import faulthandler
import multiprocessing
import os
import signal
import threading
from signal import SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import pytest
import torch

import trialstore
from tests.helpers import processes
from trialstore import Protected

HELD = [SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP, SIGCHLD]
fork = multiprocessing.get_context("fork")


def record(*signals):
    seen = []
    for signum in signals:
        signal.signal(signum, lambda signum, frame: seen.append(signum))
    return seen


def send(*signals):
    for signum in signals:
        signal.raise_signal(signum)


def each_is_delivered_in_order_after_the_outermost_block():
    seen, protected = record(*HELD), Protected()
    before = list(map(signal.getsignal, HELD))
    with protected:
        with protected, Protected():
            send(*HELD[::-1], SIGINT)
        assert seen == []
    assert seen == [*HELD[::-1], SIGINT] and list(map(signal.getsignal, HELD)) == before


def the_set_is_configurable():
    seen = record(SIGALRM, SIGTERM)
    with Protected([SIGALRM]):
        send(SIGALRM, SIGTERM)
        assert seen == [SIGTERM]
    assert seen == [SIGTERM, SIGALRM]


def a_signal_that_lands_on_another_thread_is_held_too():
    seen = record(SIGTERM)
    with Protected():
        (thread := threading.Thread(target=send, args=(SIGTERM,))).start()
        thread.join()
        assert seen == []
    assert seen == [SIGTERM]


def a_handler_that_raises_loses_no_other_signal():
    seen = record(SIGUSR1)
    with pytest.raises(KeyboardInterrupt), Protected():
        send(SIGINT, SIGUSR1)
        seen.append("finished")
    assert seen == ["finished", SIGUSR1]


def an_exception_in_the_block_loses_no_signal():
    seen = record(SIGTERM)
    with pytest.raises(KeyError), Protected():
        send(SIGTERM)
        raise KeyError
    assert seen == [SIGTERM]


def an_ignored_signal_stays_ignored():
    signal.signal(SIGHUP, signal.SIG_IGN)
    with Protected():
        send(SIGHUP)
    assert signal.getsignal(SIGHUP) == signal.SIG_IGN


def a_handler_that_python_cannot_name_is_left_alone():
    seen, real = record(SIGTERM), signal.getsignal
    signal.getsignal = lambda signum: None if signum == SIGTERM else real(signum)
    with Protected():
        pass
    send(SIGTERM)
    assert seen == [SIGTERM]


def a_handler_set_in_the_block_stays_and_an_inner_block_holds_it():
    with Protected():
        seen = record(SIGTERM)
        with Protected():
            send(SIGTERM)
            assert seen == []
    send(SIGTERM)
    assert seen == [SIGTERM, SIGTERM]


def a_handler_set_in_the_block_may_call_the_one_it_found():
    seen = record(SIGTERM)
    with Protected():
        found = signal.signal(SIGTERM, lambda *args: (seen.append("new"), found(*args)))
    send(SIGTERM, SIGTERM)
    signal.signal(SIGTERM, found)
    send(SIGTERM)
    assert seen == ["new", SIGTERM, "new", SIGTERM, SIGTERM]


def a_handler_set_from_c_is_held_and_put_back():
    read, write = os.pipe()
    faulthandler.register(SIGUSR1, write, all_threads=False)
    with Protected():
        send(SIGUSR1)
        os.write(write, b"finished")
    send(SIGUSR1)
    output = os.read(read, 60_000)
    assert output.startswith(b"finished") and output.count(b"Stack") == 2


def an_asyncio_callback_fires_once():
    async def main():
        seen, loop, last = [], asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(SIGTERM, seen.append, SIGTERM)
        loop.add_signal_handler(SIGUSR1, last.set)
        with Protected():
            send(SIGTERM)
        send(SIGUSR1)
        await last.wait()
        return seen

    assert asyncio.run(main()) == [SIGTERM]


def a_child_forked_in_the_block_obeys_terminate():
    with Protected():
        for _ in range(3):
            (child := fork.Process(target=threading.Event().wait)).start()
            child.terminate()
            assert processes.finish(child) == -SIGTERM


def the_death_of_a_dataloaders_worker_is_raised_after_the_block():
    loader = torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context=fork)
    batches, finished = iter(loader), []
    next(batches)
    [worker] = multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="DataLoader worker"), Protected():
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        send(SIGCHLD)  # the real one may still be on its way to another thread
        finished.append(True)
    assert finished


@pytest.mark.parametrize(
    "promise",
    [
        each_is_delivered_in_order_after_the_outermost_block,
        the_set_is_configurable,
        a_signal_that_lands_on_another_thread_is_held_too,
        a_handler_that_raises_loses_no_other_signal,
        an_exception_in_the_block_loses_no_signal,
        an_ignored_signal_stays_ignored,
        a_handler_that_python_cannot_name_is_left_alone,
        a_handler_set_in_the_block_stays_and_an_inner_block_holds_it,
        a_handler_set_in_the_block_may_call_the_one_it_found,
        a_handler_set_from_c_is_held_and_put_back,
        an_asyncio_callback_fires_once,
        a_child_forked_in_the_block_obeys_terminate,
        the_death_of_a_dataloaders_worker_is_raised_after_the_block,
    ],
)
def test_in_a_real_process(promise):
    assert processes.call(promise) == 0


def get_signal_in_block(signum, folder):
    signal.signal(signum, signal.SIG_DFL)
    with Protected():
        (folder / "entered").touch()
        processes.wait_until((folder / "sent").exists)
        (folder / "finished").touch()


@pytest.mark.parametrize("signum", HELD[:-1])
def test_the_default_action_ends_the_process_after_the_block(tmp_path, signum):
    with processes.child(get_signal_in_block, signum, tmp_path) as child:
        processes.wait_until((tmp_path / "entered").exists)
        os.kill(child.pid, signum)
        (tmp_path / "sent").touch()
        assert processes.finish(child) == -signum
    assert (tmp_path / "finished").exists()


SAVES = {
    "save": lambda folder: trialstore.save(1, folder / "a.state"),
    "storage": lambda folder: trialstore.FileStateStorage(folder).save("a", 1),
    "write": lambda folder: trialstore.FileStateStorage(folder).write("a", "1"),
    "safe_write": lambda folder: trialstore.safe_write(folder / "a.state", "1"),
    "meta": lambda folder: trialstore.FileMetaStorage(folder).save({"a": 1}),
}


def get_signal_in_save(name, folder):
    fsync = os.fsync
    os.fsync = lambda fd: (send(SIGTERM), fsync(fd))
    SAVES[name](folder)


@pytest.mark.parametrize("name", SAVES)
def test_every_save_ends_before_a_signal_takes_effect(tmp_path, name):
    assert processes.call(get_signal_in_save, name, tmp_path) == -SIGTERM
    assert (tmp_path / ("meta.json" if name == "meta" else "a.state")).exists()


def test_it_is_harmless_off_the_main_thread():
    seen = []

    def enter():
        with Protected():
            seen.append(signal.getsignal(SIGTERM))

    (thread := threading.Thread(target=enter)).start()
    thread.join()
    assert seen == [signal.getsignal(SIGTERM)]


@pytest.mark.parametrize("signum", [signal.SIGKILL, 0, "SIGINT"])
def test_what_cannot_be_held_is_refused(signum):
    with pytest.raises(trialstore.MisuseError):
        Protected([signum])
