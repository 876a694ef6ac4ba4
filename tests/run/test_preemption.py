import errno
import os
import signal
import traceback
from signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import pytest
from torch.utils.data import DataLoader

import trialstore
from tests.helpers import processes
from tests.helpers.training import Box, count, counted, experiment_at, kept

STOPS = [SIGTERM, SIGINT, SIGUSR1, SIGUSR2]


def _send(*signals):
    for signum in signals:
        signal.raise_signal(signum)


@pytest.fixture
def heard():
    """The stop signals that reach handlers which return."""
    found = []
    before = {s: signal.signal(s, lambda signum, _: found.append(signum)) for s in STOPS}
    yield found
    for signum, handler in before.items():
        signal.signal(signum, handler)


def _train(trial, in_step_2, box=None):
    with trial.run() as run:
        run.track(box=(box := box or Box()))
        for step in run.steps(5):
            if step == 2:
                in_step_2()
            box.value += 1
            run.report(step)


def _wait_in_step_2(root, pipe, background):
    trial = experiment_at(root, save_every=3600, background=background).trial(0)
    try:
        _train(trial, lambda: (pipe.send(None), pipe.recv()))
    except KeyboardInterrupt:
        return 130


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("signum", STOPS)
def test_a_stop_signal_ends_the_step_saves_and_then_takes_its_course(tmp_path, signum, background):
    ours, theirs = processes.context.Pipe()
    with processes.child(_wait_in_step_2, tmp_path, theirs, background) as child:
        processes.wait_until(ours.poll)
        os.kill(child.pid, signum)
        ours.send(None)
        assert processes.finish(child) == (130 if signum == SIGINT else -signum)
    trial = experiment_at(tmp_path).trial(0)
    assert (trial.status, trial.reason) == ("interrupted", "it was asked to stop")
    assert (kept(trial), counted(trial)) == ([2], 2)


def test_each_signal_reaches_its_handler_once_and_then_interrupted_is_raised(store, heard, capfd):
    trial, handler = store.experiment("t", "e").trial(0), signal.getsignal(SIGTERM)

    def in_step_2():
        _send(SIGTERM, SIGTERM, SIGUSR1, SIGINT, SIGUSR1)
        assert (heard, kept(trial)) == ([], [1])

    with pytest.raises(trialstore.Interrupted, match="SIGTERM stopped trial 0 at step 2") as caught:
        _train(trial, in_step_2)
    assert "During handling" not in "".join(traceback.format_exception(caught.value))
    assert (heard, trial.status, trial.step) == ([SIGTERM, SIGUSR1, SIGINT], "interrupted", 2)
    assert capfd.readouterr().err.count("will stop at the end of this step") == 1
    assert signal.getsignal(SIGTERM) is handler


def test_a_second_ctrl_c_stops_at_once(store, heard):
    trial = store.experiment("t", "e").trial(0)
    with pytest.raises(KeyboardInterrupt):
        _train(trial, lambda: _send(SIGINT, SIGINT))
    assert (trial.status, trial.step, trial.storage.exists("exception")) == (
        "interrupted",
        1,
        False,
    )


@pytest.mark.parametrize(
    ("signals", "error"),
    [([SIGINT, SIGINT], KeyboardInterrupt), ([SIGTERM], trialstore.Interrupted)],
)
def test_signals_during_a_save_let_it_finish_and_cost_no_further_step(store, heard, signals, error):
    class Signalling(Box):
        def state_dict(self):
            _send(*signals if self.value == 2 else ())
            return super().state_dict()

    trial = store.experiment("t", "e").trial(0)
    with pytest.raises(error):
        _train(trial, lambda: None, box := Signalling())
    assert (trial.status, counted(trial), box.value) == ("interrupted", 2, 2)


@pytest.mark.parametrize(("when", "status", "step"), [(0, "interrupted", 0), (1, "complete", 2)])
def test_a_signal_outside_the_loop_is_delivered_too(store, heard, when, status, step):
    trial = store.experiment("t", "e").trial(0)
    with pytest.raises(trialstore.Interrupted), trial.run() as run:
        _send(*[SIGTERM] * (when == 0))
        list(run.steps(2))
        _send(SIGTERM)
    assert (heard, trial.status, trial.step) == ([SIGTERM], status, step)


def test_a_handler_that_raises_does_not_swallow_the_next_signal(store, heard):
    signal.signal(SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        _train(store.experiment("t", "e").trial(0), lambda: _send(SIGINT, SIGTERM))
    assert heard == [SIGTERM]


def test_a_sigchld_handler_that_raises_does_not_break_off_a_save(store, heard):
    class LosingAWorker(Box):
        def state_dict(self):
            _send(*[SIGTERM, signal.SIGCHLD] * (self.value == 2))
            return super().state_dict()

    trial = store.experiment("t", "e").trial(0)
    before = signal.signal(signal.SIGCHLD, lambda *_: _raise(RuntimeError("a worker died")))
    try:
        with pytest.raises(trialstore.Interrupted):
            _train(trial, lambda: None, LosingAWorker())
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert (trial.status, counted(trial)) == ("interrupted", 2)


def _wait_for_workers(root, pipe):
    loader = DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork")

    def in_step_2():
        for index, _ in enumerate(loader):
            if index == 0:
                pipe.send(None)

    _train(experiment_at(root).trial(0), in_step_2)


def test_a_signal_that_kills_the_loaders_workers_too_interrupts_and_does_not_fail(tmp_path):
    ours, theirs = processes.context.Pipe()
    with processes.child(_wait_for_workers, tmp_path, theirs) as child:
        processes.wait_until(ours.poll)
        os.killpg(child.pid, SIGTERM)
        assert processes.finish(child) == -SIGTERM
    trial = experiment_at(tmp_path).trial(0)
    assert (trial.status, trial.step, trial.traceback) == ("interrupted", 1, None)
    assert count(trial, 3) == [2, 3]


def _terminate_a_forked_child(root):
    with experiment_at(root).trial(0).run():
        if not (pid := os.fork()):
            processes.wait_until(lambda: False)
        os.kill(pid, SIGTERM)
        return -os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_child_forked_in_a_run_can_be_terminated(tmp_path):
    assert processes.call(_terminate_a_forked_child, tmp_path) == SIGTERM


def _raise(error):
    raise error


def test_an_exception_leaves_a_post_mortem_that_is_never_resumed_from(store):
    trial, box = store.experiment("t", "e").trial(0), Box()

    def in_step_2():
        box.value = "mid-step"
        raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        _train(trial, in_step_2, box)
    assert (trial.status, trial.reason, kept(trial)) == ("failed", "KeyError: 'boom'", [1])
    assert "in_step_2" in trial.traceback
    assert trial.storage.load("exception")["box"] == {"value": "mid-step"}
    assert (count(trial, 3), counted(trial), trial.traceback) == ([2, 3], 3, None)


def test_a_failed_rescue_does_not_hide_the_first_exception(store, caplog):
    trial, box = store.experiment("t", "e").trial(0), Box()

    def in_step_2():
        box.value = object()
        raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        _train(trial, in_step_2, box)
    assert (trial.status, trial.storage.exists("exception")) == ("failed", False)
    assert "Could not save the post-mortem" in caplog.text


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (SystemExit(), "interrupted"),
        (OSError(errno.ENOSPC, "full"), "interrupted"),
        (FileNotFoundError(errno.ENOENT, "no data"), "failed"),
    ],
)
def test_only_a_trials_own_errors_fail_it(store, error, status):
    with pytest.raises(type(error)):
        _train(trial := store.experiment("t", "e").trial(0), lambda: _raise(error))
    assert (trial.status, trial.step) == (status, 1)
