import itertools
import math
import os
import random
import signal
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
import torch
from tqdm import tqdm

import trialstore
from tests.helpers import processes
from tests.helpers.training import Box, count, counted, experiment_at, kept, seed
from trialstore import MisuseError, TrialStoreWarning
from trialstore._handles.store import directory_of


@pytest.fixture
def experiment(store):
    return store.experiment("task", "experiment", keep_last=99)


@pytest.fixture
def trial(experiment):
    return experiment.trial("a")


def _passing_on(steps):
    yield from steps


LOOPS = {
    "plain": lambda steps: steps,
    "tqdm": lambda steps: tqdm(steps, disable=False, leave=False),
    "generator": _passing_on,
}


def test_step_k_is_the_state_after_k_units_of_training(trial):
    assert count(trial, 3, [0.5, 0.25, 0.75]) == [1, 2, 3]
    assert [counted(trial, step) for step in kept(trial)] == kept(trial) == [1, 2, 3]
    assert trial.history == {1: 0.5, 2: 0.25, 3: 0.75}
    assert (trial.status, trial.step, trial.value) == ("complete", 3, 0.75)


def test_a_run_continues_a_trial_whatever_its_status(trial):
    assert count(trial, 5, pause_at=2) == [1, 2]
    assert (trial.status, trial.reason) == ("paused", "it paused itself")
    assert [count(trial, n) for n in (3, 3, 1, 5)] == [[3], [], [], [4, 5]]
    assert (trial.status, counted(trial)) == ("complete", 5)


def test_a_step_ends_only_when_the_next_is_asked_for(trial):
    with trial.run() as run:
        run.track(box=(box := Box()))
        for _ in run.steps(3):
            run.report(1)
            run.pause()
            assert kept(trial) == []
            box.value = "after the report and the pause"
        pytest.fail("the code after the loop ran at a pause")
    assert (trial.step, counted(trial)) == (1, "after the report and the pause")


def test_the_last_report_of_a_step_wins(trial):
    with trial.run() as run:
        for _ in run.steps(1):
            run.report(1, loss=5, self=1)
            run.report(torch.tensor(2.0, requires_grad=True), loss=np.float32(0.5))
    assert (trial.history, trial.metrics) == ({1: 2.0}, {1: {"loss": 0.5, "self": 1}})


@pytest.mark.parametrize("value", ["1", [1, 2], torch.zeros(2), 1j, object()])
def test_report_takes_only_single_numbers(value):
    with trialstore.Store.in_memory().experiment("t", "e").trial(0).run() as run:
        for _ in run.steps(1):
            with pytest.raises(MisuseError, match="but loss is"):
                run.report(1, loss=value)
    assert run.value is None


@pytest.mark.parametrize("call", ["report", "pause"])
def test_report_and_pause_raise_outside_the_loop(trial, call):
    def refused(text):
        with pytest.raises(MisuseError, match=text):
            getattr(run, call)()

    with trial.run() as run:
        refused("for step in")
        for _ in run.steps(2):
            break
        refused("for step in")
    refused("with trial.run")


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("way", ["break", "return", "prune"])
def test_leaving_early_commits_the_step_as_it_was_then(trial, loop, way):
    def train(steps):
        for step in LOOPS[loop](steps):
            box.value += 1
            run.report(step)
            if step == 2 and way == "break":
                break
            if step == 2 and way == "return":
                return
            if step == 2:
                raise optuna.TrialPruned("too slow")

    with suppress(optuna.TrialPruned), trial.run() as run:
        run.track(box=(box := Box(torch.zeros(()))))
        try:
            train(run.steps(5))
        finally:
            box.value += 100
    assert (trial.step, counted(trial), trial.history) == (2, 2, {1: 1, 2: 2})
    expected = ("pruned", "too slow") if way == "prune" else ("complete", None)
    assert (trial.status, trial.reason) == expected


@pytest.mark.parametrize("loop", LOOPS)
def test_the_code_after_a_break_finds_its_checkpoint(experiment, trial, loop):
    with trial.run() as run:
        for step in LOOPS[loop](run.steps(5)):
            run.report(-step)
            if step == 2:
                break
        assert experiment.best().step == 2


def test_a_break_is_seen_though_a_variable_holds_the_progress_bar(trial):
    with trial.run() as run:
        bar = tqdm(run.steps(5), disable=False, leave=False)
        for _ in bar:
            break
        assert (bar.total, kept(trial)) == (5, [1])


def test_a_loop_cut_short_by_islice_commits_its_last_step(trial):
    with trial.run() as run:
        run.track(box=(box := Box()))
        for _ in itertools.islice(run.steps(5), 2):
            box.value += 1
        box.value = 100
    assert (trial.step, counted(trial)) == (2, 2)


def _fail_in_a_batch():
    yield 1
    raise KeyError


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("where", ["statement", "inner loop", "condition"])
def test_an_error_commits_nothing_even_if_it_is_caught(trial, loop, where):
    with trial.run() as run:
        run.track(box=(box := Box()))
        with pytest.raises((KeyError, RuntimeError)):
            for step in LOOPS[loop](run.steps(5)):
                box.value += 1
                run.report(step)
                if step == 2 and where == "statement":
                    raise KeyError
                for _ in _fail_in_a_batch() if (step, where) == (2, "inner loop") else ():
                    pass
                if torch.ones(step):
                    pass
    assert (kept(trial), counted(trial), trial.history) == ([1], 1, {1: 1})


def test_a_break_that_cannot_be_saved_raises(trial):
    with pytest.raises(trialstore.UnsupportedStateError, match="'odd'"), trial.run() as run:
        for _ in run.steps(2):
            run.state["odd"] = object()
            break
    assert (trial.status, kept(trial)) == ("failed", [])


@pytest.mark.parametrize("then", ["returns", "raises", "loops again"])
def test_a_pause_passes_except_exception_and_stands_if_caught(trial, then):
    caught = []
    with suppress(KeyError), trial.run() as run:
        steps = run.steps(3)
        try:
            for _ in steps:
                run.pause()
        except BaseException as error:
            caught.append(isinstance(error, Exception))
        if then == "raises":
            raise KeyError
        for _ in steps if then == "loops again" else ():
            pytest.fail("it trained on")
    assert (caught, trial.status, trial.step) == ([False], "paused", 1)


def test_a_pause_at_the_last_step_is_ignored(trial):
    count(trial, 2, pause_at=2)
    assert trial.status == "complete"


def test_a_pause_followed_by_a_break_pauses(trial):
    with trial.run() as run:
        run.track(box=Box(1))
        for _ in run.steps(3):
            run.pause()
            break
    assert (trial.status, count(trial, 3)) == ("paused", [2, 3])


def test_the_pause_of_an_enclosing_run_does_not_complete_an_inner_one(experiment):
    outer, inner = experiment.trial("outer"), experiment.trial("inner")
    with outer.run() as run, inner.run():
        for _ in run.steps(2):
            run.pause()
    assert (outer.status, inner.status) == ("paused", "interrupted")


def test_the_restore_happens_as_the_loop_starts(trial):
    seen = []
    for n in (2, 3):
        with trial.run() as run:
            seen.append((run.step, run.value, run.resumed, dict(run.state)))
            run.track(box=(box := Box()))
            box.value, run.state["total"] = 10, 0
            state, steps = run.state, run.steps(n)
            seen.append(len(steps))
            for step in steps:
                box.value += 1
                state["total"] += step
                run.report(step / 2)
    assert seen == [(0, None, False, {}), 2, (2, 1.0, True, {}), 1]
    assert (box.value, run.state, run.trial) == (13, {"total": 6}, trial)


def test_the_code_before_the_loop_sees_the_first_entrys_randomness(trial):
    def enter(trial, n):
        seed(n)
        with trial.run() as run:
            split = torch.utils.data.random_split(range(20), [15, 5])[1].indices
            drawn = split, random.gauss(0, 1), np.random.randn()
            for _ in run.steps(n):
                torch.rand(1), random.random(), np.random.rand()
        return drawn

    assert enter(trial, 1) == enter(trial, 2) == enter(trial, 3) == enter(trial.fork("b"), 4)


def test_a_loop_that_was_left_cannot_go_on_and_a_run_is_entered_once(trial):
    with trial.run() as run:
        steps = run.steps(3)
        for _ in steps:
            break
        with pytest.raises(MisuseError, match="left at step 1"):
            next(steps)
    with pytest.raises(MisuseError, match="entered once"), run:
        pass


@pytest.mark.parametrize("n", [-1, 2.0, None, True])
def test_steps_takes_a_whole_number(trial, n):
    with pytest.raises(MisuseError, match="whole number"), trial.run() as run:
        run.steps(n)


def test_track_inside_the_loop_replaces_without_restoring(trial):
    count(trial, 1)
    with trial.run() as run:
        run.track(box=Box())
        for _ in run.steps(2):
            run.track(box=Box("new"))
    assert counted(trial) == "new"


def test_a_run_that_tracks_but_never_loops_warns(trial):
    with pytest.warns(TrialStoreWarning, match="never looped"), trial.run() as run:
        run.track(box=Box())


@pytest.mark.parametrize("objects", [{"x": 1}, {"x": Box}, {"trialstore": Box()}])
def test_track_refuses_what_it_could_not_restore(trial, objects):
    with pytest.raises(trialstore.TrialStoreError, match=next(iter(objects))), trial.run() as run:
        run.track(**objects)


def test_a_step_without_a_value_is_never_best_and_nor_is_nan(experiment, trial):
    count(trial, 4, [math.nan, 7, None, None])
    assert (list(trial.history), trial.value, experiment.best().step) == ([1, 2], 7, 2)


def _end_badly_after_the_loop(root, stop_at, how):
    with experiment_at(root).trial("a").run() as run:
        run.track(box=(box := Box()))
        for step in run.steps(3):
            box.value += 1
            run.report(step)
            if step == stop_at:
                break
        if how == "failed":
            raise KeyError
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("stop_at", "last"), [(None, 3), (2, 2)])
@pytest.mark.parametrize("how", ["interrupted", "failed"])
def test_after_a_death_past_the_loop_only_the_code_after_it_runs(tmp_path, stop_at, last, how):
    assert processes.call(_end_badly_after_the_loop, tmp_path, stop_at, how) != 0
    trial = experiment_at(tmp_path).trial("a")
    assert (trial.status, trial.step) == (how, last)
    with trial.run() as run:
        run.track(box=(box := Box()))
        assert list(run.steps(3)) == []
        assert (box.value, run.value) == (last, last)
    assert trial.status == "complete"
    assert count(trial, last + 1) == [last + 1]


def test_save_every_skips_checkpoints_but_never_a_pause_or_the_end(store):
    trial = store.experiment("t", "e", save_every=3600, keep_last=9).trial(0)
    count(trial, 6, pause_at=3)
    count(trial, 6)
    assert (kept(trial), list(trial.history)) == ([3, 6], [1, 2, 3, 4, 5, 6])


class Clock:
    """Time that passes only as a step or a save is said to take it."""

    def __init__(self, save_takes):
        self.now, self.save_takes = 0.0, save_takes

    def monotonic(self):
        return self.now

    def state_dict(self):
        self.now += self.save_takes
        return {}

    def load_state_dict(self, state):
        pass


def train_by_the_clock(trial, clock, steps, pause_at=None):
    with trial.run() as run:
        run.track(clock=clock)
        for step in run.steps(steps):
            clock.now += 1
            if step == pause_at:
                run.pause()


@pytest.mark.parametrize(
    ("save_takes", "saved"), [(0.01, [*range(1, 26)]), (0.28, [1, 11, 21, 25]), (5, [1, 25])]
)
@pytest.mark.parametrize("auto", ["auto", " Auto"])
def test_auto_saves_as_often_as_3_percent_of_the_time_allows(
    tmp_path, monkeypatch, auto, save_takes, saved
):
    clock = Clock(save_takes)
    monkeypatch.setattr("time.monotonic", clock.monotonic)
    trial = experiment_at(tmp_path, save_every=auto, keep_last=99).trial(0)
    train_by_the_clock(trial, clock, 25)
    assert kept(trial) == saved


def test_auto_saves_at_a_pause_and_remembers_the_cost_for_the_next_run(tmp_path, monkeypatch):
    clock = Clock(save_takes=5)
    monkeypatch.setattr("time.monotonic", clock.monotonic)
    experiment = experiment_at(tmp_path, save_every="auto", keep_last=99)
    train_by_the_clock(experiment.trial(0), clock, 9, pause_at=4)
    train_by_the_clock(experiment.trial(0), clock, 9)
    train_by_the_clock(experiment.trial(1), clock, 9)
    assert (kept(experiment.trial(0)), kept(experiment.trial(1))) == ([1, 4, 9], [9])


def test_auto_counts_the_cpu_time_of_a_background_write(tmp_path, monkeypatch):
    clock = SimpleNamespace(thread_time=itertools.count(step=100).__next__)
    monkeypatch.setattr("trialstore._run.checkpoints.checkpointer.time", clock)
    experiment = experiment_at(tmp_path, save_every="auto", background=True)
    count(experiment.trial(0), 1)
    assert 100 / 0.03 < directory_of(experiment).save_interval.seconds < 200 / 0.03


def test_a_bad_save_every_names_auto(tmp_path):
    with pytest.raises(MisuseError, match="may also be 'auto'"):
        experiment_at(tmp_path, save_every="automatic")


def test_a_run_works_off_the_main_thread_and_warns_of_shared_rngs(experiment):
    thread = threading.Thread(target=count, args=(experiment.trial("b"), 2))
    with pytest.warns(TrialStoreWarning, match="share its RNGs"), experiment.trial("a").run():
        thread.start()
        thread.join()
    assert experiment.trial("b").status == "complete"
