"""State that can't be kept is an error that names it, and leaves the trial as it was."""

import functools
import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

import trialstore
from tests.helpers.looping import EveryStep, X, by_hand, one_epoch
from trialstore import LostStateError, MisuseError, TrialStoreWarning, loop


@pytest.fixture
def trial():
    return trialstore.Store.in_memory("bytes").experiment("t", "e").trial(0)


def _endless():
    yield from itertools.count()


@pytest.mark.parametrize(
    "make",
    [
        _endless,
        lambda: iter(DataLoader(X, 8)),
        lambda: itertools.cycle([1, 2, 3]),
        lambda: zip(range(9), range(9), strict=True),
        lambda: (letter for letter in "abcdefg"),
    ],
)
@pytest.mark.parametrize("save_every", [0, 3600])
def test_an_iterators_position_is_refused_after_the_first_step(make, save_every):
    def train(pause):
        source = {"batches": make()}
        for _ in loop(range(3)):
            steps.append(next(source["batches"]))

    steps = []
    trial = trialstore.Store.in_memory().experiment("t", "e", save_every=save_every).trial(0)
    with pytest.raises(LostStateError, match=r"ignore=\['source.batches'\].*exact=False"):
        by_hand(train, trial=trial)
    assert (len(steps), trial.status) == (1, "new")


def _with_a_generator(pause, ignore=()):
    counts = _endless()
    for _ in loop(range(3), ignore=ignore):
        pause()
        last = next(counts)
    return last


def test_what_is_ignored_starts_as_it_was_built():
    assert by_hand(functools.partial(_with_a_generator, ignore="counts")) == 0


def test_a_mistyped_name_to_ignore_is_refused():
    with pytest.raises(MisuseError, match="no variable 'count'"):
        by_hand(functools.partial(_with_a_generator, ignore=["count"]))


def test_an_experiment_that_is_not_exact_warns_once_in_a_run():
    with pytest.warns(TrialStoreWarning, match="counts is a generator") as caught:
        assert by_hand(_with_a_generator, pauses=False, exact=False) == 2
    assert len(caught) == 1


def test_catch_does_not_hide_lost_state(tmp_path):
    experiment = trialstore.Store(tmp_path).experiment("t", "e")
    with pytest.raises(LostStateError, match="counts"):
        trialstore.optimize(
            lambda trial: _with_a_generator(lambda: None),
            experiment,
            n_trials=2,
            catch=Exception,
            progress=False,
        )
    assert [trial.status for trial in experiment.trials()] == ["interrupted"]


def _unseeded():
    return np.random.default_rng()


ROWS = list(X)
OTHER_DATA = {
    "floats": lambda: torch.from_numpy(_unseeded().permutation(X.numpy())),
    "indices": lambda: _unseeded().permutation(50).tolist(),
    "names": lambda: [f"{index}.png" for index in _unseeded().permutation(50)],
    "paths": lambda: [Path(f"{index}.png") for index in _unseeded().permutation(50)],
    "shared rows": lambda: [ROWS[index] for index in _unseeded().permutation(50)],
    "pairs": lambda: [(f"{index}.png", 0) for index in _unseeded().permutation(2000)],
    "rows": lambda: [{"text": str(index)} for index in _unseeded().permutation(50)],
    "frame": lambda: pd.DataFrame({"x": range(50)}).sample(frac=0.5, random_state=_unseeded()),
    "subset": lambda: random_split(X, [48, 48], torch.Generator().manual_seed(time.time_ns()))[0],
    "frozen model": lambda: nn.Embedding.from_pretrained(torch.tensor(_unseeded().random((3, 3)))),
}


@pytest.mark.parametrize("name", OTHER_DATA)
def test_other_data_at_a_resume_is_refused(trial, name):
    def train(pause):
        data = OTHER_DATA[name]()
        for _ in loop(range(3)):
            pause()
        return data

    with pytest.raises(LostStateError, match=r"The data in data.*ignore="):
        by_hand(train, trial=trial)
    assert (trial.status, trial.step) == ("paused", 1)


def test_rounding_a_time_and_a_read_only_memory_map_are_no_other_data(tmp_path):
    np.save(tmp_path / "map.npy", np.zeros(100))

    def train(pause):
        entries.append(None)
        data = X * (1 + len(entries) * 1e-7)
        settings = {"began": time.time(), "folder": f"run-{len(entries)}"}
        mapped = np.load(tmp_path / "map.npy", mmap_mode="r")
        np.load(tmp_path / "map.npy", mmap_mode="r+")[0] += 1
        for _ in loop(range(3)):
            pause()
        return data, settings, mapped

    entries = []
    by_hand(train)
    assert len(entries) == 3


def test_the_times_of_earlier_folds_are_no_other_data():
    def train(pause):
        rows = []
        for _fold in range(12):
            began = time.time()
            for _ in loop(range(1)):
                pause()
            rows.append({"seconds": time.time() - began})
        return len(rows)

    assert by_hand(train) == 12


def test_a_fork_is_not_compared_and_a_finished_trial_only_warns(trial):
    def train(pause, steps):
        data = OTHER_DATA["indices"]()
        for _ in loop(range(steps)):
            len(data)

    by_hand(functools.partial(train, steps=1), trial=trial)
    by_hand(functools.partial(train, steps=2), trial=(fork := trial.fork("fork")))
    with pytest.warns(TrialStoreWarning, match="The data in data"):
        by_hand(functools.partial(train, steps=2), trial=trial)
    assert (fork.step, trial.step) == (2, 2)


def test_an_iterable_that_gives_other_items_is_refused(trial):
    def train(pause):
        for _ in loop(_unseeded().permutation(1000).reshape(4, -1)):
            pause()

    with pytest.raises(LostStateError, match="another item for step 1"):
        by_hand(train, trial=trial)


def _enumerated(pause):
    for index, letter in enumerate(loop("abc")):
        pause()
        last = index, letter
    return last


def _zipped(pause):
    for rate, _ in zip([0.1, 0.2, 0.3], loop(range(3)), strict=True):
        pause()
        last = rate
    return last


def _held(pause):
    pairs = enumerate(loop("abc"))
    for pair in pairs:
        pause()
        last = pair
    return last


def _listed(pause):
    return [(pause(), step) for step in loop(range(3))]


def _summed(pause):
    return sum(pause() or step for step in loop(range(3)))


def _with_else(pause):
    log = []
    for _ in range(2):
        for step in loop(range(3)):
            if step == 1:
                break
            pause()
        else:
            log.append("ran out")
    return log


def _returning_otherwise(pause):
    def fit():
        for step in loop(range(3)):
            if step == 1:
                return "early"
            pause()
        return "late"

    return fit(), fit()


def _caught(pause):
    for _ in range(2):
        try:
            for step in loop(range(3)):
                if step == 1:
                    raise KeyError
                pause()
        except KeyError:
            pass


def _with_a_graph(pause):
    weight, total = torch.ones(2, requires_grad=True), 0
    for _ in loop(range(2)):
        pause()
        total = total + weight.sum()
    total.backward()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (_enumerated, r"loop\(enumerate\(\.\.\.\)\)"),
        (_zipped, r"loop\(zip\(\.\.\.\)\)"),
        (_held, r"loop\(enumerate\(\.\.\.\)\)"),
        (_listed, "comprehension"),
        (_summed, "comprehension"),
        (_with_else, "`else` clause"),
        (_returning_otherwise, "`return` that differs"),
        (_caught, "left by an error"),
        (_with_a_graph, "total was computed before the resume"),
    ],
)
def test_code_that_would_go_on_otherwise_is_refused_at_a_resume(function, text):
    by_hand(function, pauses=False)
    with pytest.raises(LostStateError, match=text):
        by_hand(function)


def test_a_lambda_that_follows_a_variable_of_the_loop_is_refused():
    def train(pause):
        read = None
        for step in loop(range(3)):
            pause()
            read = read or (lambda: step)  # noqa: B023
        return read()

    with pytest.raises(LostStateError, match=r"read holds the function <lambda>.* step=step"):
        by_hand(train)


def test_an_enumerate_whose_count_is_not_used_is_no_fault():
    def train(pause):
        for _, letter in enumerate(loop("abc")):
            pause()
            last = letter
        return last

    assert by_hand(train) == "c"


def test_a_model_that_trials_share_must_not_be_trained(tmp_path):
    def objective(trial):
        optimizer = torch.optim.SGD(shared.parameters(), 0.1)
        for epoch in loop(range(2)):
            trial.report(one_epoch(shared, optimizer), epoch)

    shared = nn.Linear(6, 1)
    experiment = trialstore.Store(tmp_path).experiment("t", "e")
    with pytest.raises(LostStateError, match=r"shared was trained.*run\.track"):
        trialstore.optimize(objective, experiment, n_trials=1, progress=False)


def test_a_model_under_a_new_name_does_not_start_over_in_silence(trial):
    def before(pause):
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in loop(range(1)):
            one_epoch(model, optimizer)

    def after(pause):
        net = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in loop(range(2)):
            one_epoch(net, optimizer)

    by_hand(before, trial=trial)
    with pytest.raises(LostStateError, match="model is in step 1"):
        by_hand(after, trial=trial)


def test_a_later_folds_file_is_not_loaded_for_an_earlier_fold(tmp_path):
    def train(pause, name):
        scores = []
        for fold in range(2):
            path = tmp_path / name.format(fold)
            for step in loop(range(2)):
                pause()
                torch.save(torch.tensor(10 * fold + step), tmp_path / "new.pt")
                (tmp_path / "new.pt").replace(path)
            scores.append(torch.load(path).item())
        return scores

    assert by_hand(functools.partial(train, name="{}.pt")) == [1, 11]
    with pytest.raises(LostStateError, match=r"best\.pt is not the file that this trial saved"):
        by_hand(functools.partial(train, name="best.pt"))


def test_no_copy_of_an_unchanged_string_reaches_the_disk(tmp_path):
    def objective(trial):
        config = {"key": "-".join(["made", "up", "secret"]), "lr": 1.0}
        texts, best = [f"private text {index}" for index in range(20)], None
        for step in loop(range(3)):
            config["lr"] /= 2
            best = dict(config), texts[0]
            np.random.shuffle(texts)
            trial.report(step, step)
        return float(best[0]["key"] == config["key"] and best[1] in texts)

    experiment = trialstore.Store(tmp_path).experiment("t", "e")
    trialstore.optimize(objective, experiment, n_trials=1, scheduler=EveryStep(), progress=False)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert experiment.trial(0).value == 1
    assert b"made-up-secret" not in stored and b"private text" not in stored


class Settings:
    token = "-".join(["made", "up", "token"])


def test_no_secret_of_the_environment_or_a_class_reaches_the_disk(tmp_path, monkeypatch):
    def train(pause):
        settings = Settings()
        by_address = {"postgres://user:made-up-password@db": torch.ones(3)}
        rows = []
        for _ in loop(range(2)):
            pause()
            rows.append([os.environ["API_KEY"], settings.token, len(by_address)])
        return rows

    monkeypatch.setenv("API_KEY", "made-up-key")
    rows = by_hand(train, trial=trialstore.Store(tmp_path).experiment("t", "e").trial(0))
    assert rows == [["made-up-key", "made-up-token", 1]] * 2
    assert not any(b"made-up" in path.read_bytes() for path in tmp_path.rglob("*.state"))


SPY = """
calls = []

class Spy:
    def __new__(cls):
        calls.append("new")
        return super().__new__(cls)

    def __setattr__(self, name, value):
        calls.append("set")
        vars(self)[name] = value
"""


def test_a_restore_imports_nothing_and_runs_no_code_of_a_class(trial, tmp_path, monkeypatch):
    def train(pause):
        made = None
        for step in loop(range(3)):
            pause()
            if step == 0:
                import spying

                made = spying.Spy()
                made.count = 1
        return made.count

    (tmp_path / "spying.py").write_text(SPY)
    monkeypatch.syspath_prepend(tmp_path)
    with trial.run() as run:
        train(run.pause)
    spying = sys.modules.pop("spying")
    assert trial.load()["trialstore"] and "spying" not in sys.modules
    with pytest.raises(LostStateError, match=r"made needs the class spying\.Spy"):
        by_hand(train, trial=trial)
    monkeypatch.setitem(sys.modules, "spying", spying)
    assert (by_hand(train, trial=trial), spying.calls) == (1, ["new", "set"])


def test_much_state_is_named_once():
    def train(pause):
        memory = np.zeros(257 << 20, np.uint8)
        for step in loop(range(2)):
            memory[step] = 1

    experiment = trialstore.Store.in_memory().experiment("t", "e", keep_last=1, keep_best=0)
    with pytest.warns(TrialStoreWarning, match="257 MiB .* memory is the largest") as caught:
        by_hand(train, trial=experiment.trial(0))
    assert len(caught) == 1


def test_run_report_shows_the_right_call_to_one_who_gives_it_a_step(trial):
    with trial.run() as run:
        for epoch in run.steps(1):
            with pytest.raises(MisuseError, match=r"run\.report\(loss\).*trial\.report\(loss, ep"):
                run.report(0.5, epoch)


@pytest.mark.parametrize("call", [lambda: loop(5), lambda: loop([], ignore=[optuna])])
def test_bad_arguments_are_refused(call):
    with pytest.raises(MisuseError, match="not a value of the type"):
        call()
