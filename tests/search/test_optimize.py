"""`optimize` in one process."""

import errno
import math
import os
import pty
import random
import re
import shutil
import sys
import threading
from collections import defaultdict

import optuna
import pytest
import torch
from optuna.trial import TrialState

import trialstore
from tests.helpers.processes import child, finish, wait_until
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search, statuses
from trialstore import ASHA, MisuseError, TrialStoreWarning

THREAD_LOCK = threading.Lock()


@pytest.fixture
def experiment(tmp_path):
    return experiment_at(tmp_path)


def states(study):
    return [link.state.name for link in study.trials]


def test_a_search_runs_its_trials_once_and_leads_to_the_best(store, tmp_path):
    experiment, objective = store.experiment("t", "e"), Logged(tmp_path)
    study = search(objective, experiment, n_trials=12, scheduler=ASHA(), seed=1)
    assert len({trial.params["x"] for trial in experiment.trials()}) == 12
    assert not objective.repeated()
    assert_agree(experiment, study)
    best = experiment.trial(study.best_trial)
    assert (best.status, best.step, best.value) == ("complete", 9, study.best_value)
    assert study.best_trial.intermediate_values == best.history
    assert experiment.best().trial == best

    trained = objective.trained()
    search(objective, experiment, n_trials=12, scheduler=ASHA(), seed=1)
    assert objective.trained() == trained
    search(objective, experiment, n_trials=15, scheduler=ASHA(), seed=1)
    assert len({trial.params["x"] for trial in experiment.trials()}) == 15


def test_a_paused_trial_goes_on_in_the_same_optuna_trial(experiment):
    def objective(trial, run):
        if not run.resumed:
            trial.set_user_attr("note", "kept")
        return bowl(trial, run)

    seen = []
    callbacks = [lambda study, row: seen.append(row)]
    study = search(objective, experiment, n_trials=1, scheduler=ASHA(), callbacks=callbacks)
    first, second = seen
    assert states(study) == ["COMPLETE"]
    assert (first.state.name, first.user_attrs["trialstore_status"]) == ("RUNNING", "paused")
    assert (second.number, second.user_attrs["trialstore_status"]) == (0, "complete")
    assert first.intermediate_values == {1: experiment.trial(0).history[1]}
    assert (second.params, second.distributions) == (first.params, first.distributions)
    assert second.user_attrs["note"] == "kept"
    assert first.user_attrs["trialstore_trial"] == second.user_attrs["trialstore_trial"] == "0"


def test_a_seeded_search_is_reproducible_and_leaves_the_callers_rngs_alone():
    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1) + torch.rand(1).item()
        for _ in run.steps(4):
            run.report(x + random.random())
        return run.value

    def histories(seed):
        experiment = trialstore.Store.in_memory().experiment("t", "e")
        search(objective, experiment, n_trials=14, scheduler=ASHA(), seed=seed)
        return [trial.history for trial in experiment.trials()]

    before = torch.get_rng_state(), random.getstate()
    assert histories(3) == histories(3) != histories(4)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_each_trial_gets_its_own_random_stream(experiment):
    search(lambda trial, run: torch.rand(1).item(), experiment, n_trials=4, seed=0)
    assert len({trial.value for trial in experiment.trials()}) == 4


def test_the_returned_value_is_the_trials_but_best_ranks_reported_ones(experiment):
    def objective(trial, run):
        for step in run.steps(5):
            run.report(step)
            if step == 2:
                break
        return torch.tensor(40.0, requires_grad=True)

    study = search(objective, experiment, n_trials=1)
    trial = experiment.trial(0)
    assert (trial.status, trial.step, trial.value, study.best_value) == ("complete", 2, 40, 40)
    assert study.best_trial.intermediate_values == {1: 1, 2: 2}
    assert experiment.best().value == 1


@pytest.mark.parametrize("returned", [math.nan, None, "1", [1, 2]])
def test_returning_no_number_fails_the_trial_and_the_search_goes_on(experiment, returned):
    study = search(lambda trial, run: returned, experiment, n_trials=2)
    assert states(study) == ["FAIL", "FAIL"]
    assert statuses(experiment) == {"failed": 2}
    assert repr(returned) in experiment.trial(0).reason


def test_several_values_for_one_direction_cost_only_one_trials_training(experiment):
    with pytest.raises(trialstore.MisuseError, match=r"2 values.*direction=\["):
        search(lambda trial, run: (bowl(trial, run), 1), experiment, n_trials=3, catch=Exception)
    assert statuses(experiment) == {"failed": 1}


def test_a_trial_that_pauses_itself_is_taken_up_first_by_the_next_call(experiment):
    order = []

    def objective(trial, run):
        for step in run.steps(3):
            order.append((run.trial.id, step))
            run.report(step)
            if order[-1] == ("1", 2):
                run.pause()
        return run.value

    search(objective, experiment, n_trials=3)
    assert (experiment.trial(1).status, experiment.trial(1).step) == ("paused", 2)
    order.clear()
    study = search(objective, experiment, n_trials=4)
    assert order == [("1", 3), ("3", 1), ("3", 2), ("3", 3)]
    assert_agree(experiment, study)


def test_without_a_scheduler_the_studys_pruner_works(experiment):
    def objective(trial, run):
        for step in run.steps(3):
            try:
                run.report(int(run.trial.id) * step)
            except Exception:
                pytest.fail("report only records")
        return run.value

    study = trialstore.open_study(experiment, pruner=optuna.pruners.ThresholdPruner(upper=2.5))
    search(objective, experiment, n_trials=4, study=study)
    ends = [(trial.status, trial.step) for trial in experiment.trials()]
    assert ends == [("complete", 3), ("complete", 3), ("pruned", 2), ("pruned", 1)]
    assert states(study) == ["COMPLETE", "COMPLETE", "PRUNED", "PRUNED"]


def test_the_embedded_study_prunes_only_if_given_a_pruner(experiment):
    search(bowl, experiment, n_trials=10)
    assert statuses(experiment) == {"complete": 10}


def test_trial_pruned_commits_its_step(experiment):
    def objective(trial, run):
        for step in run.steps(5):
            run.report(step)
            if step == 2:
                raise optuna.TrialPruned

    study = search(objective, experiment, n_trials=1)
    assert (experiment.trial(0).status, experiment.trial(0).step) == ("pruned", 2)
    assert (states(study), study.trials[0].value) == (["PRUNED"], 2)


def test_an_error_stops_the_search_unless_caught_and_can_be_retried(experiment):
    broken, trained = True, []

    def objective(trial, run):
        trial.suggest_float("x", 0, 1)
        for step in run.steps(3):
            if broken and step == 3:
                raise KeyError("no data")
            trained.append(step)
            run.report(step)
        return run.value

    with pytest.raises(KeyError, match="no data"):
        search(objective, experiment, n_trials=3)
    assert statuses(experiment) == {"failed": 1}
    study = search(objective, experiment, n_trials=3, catch=KeyError)
    assert states(study) == ["FAIL"] * 3
    assert "no data" in experiment.trial(2).traceback

    broken, params = False, [trial.params for trial in experiment.trials()]
    trained.clear()
    study = search(objective, experiment, n_trials=3, retry_failed=True)
    assert trained == [3, 3, 3]
    assert [link.params for link in study.trials[3:]] == params
    assert_agree(experiment, study)


def test_a_full_disk_is_not_the_trials_fault_and_is_never_caught(experiment):
    def objective(trial, run):
        for step in run.steps(2):
            if step == 2 and not run.resumed:
                raise OSError(errno.ENOSPC, "No space left on device")
        return 0

    with pytest.raises(OSError, match="No space"):
        search(objective, experiment, n_trials=1, catch=Exception)
    assert statuses(experiment) == {"interrupted": 1}
    assert search(objective, experiment, n_trials=1).best_value == 0


def test_a_timeout_stops_at_the_end_of_a_step_and_the_next_call_goes_on(experiment):
    def objective(trial, run):
        for _ in run.steps(run.step + 1 if run.resumed else 10**9):
            run.report(1)
        return run.value

    search(objective, experiment, n_trials=1, timeout=0)
    assert not experiment.trials()
    while not experiment.trial(0).step:
        study = search(objective, experiment, n_trials=1, timeout=0.3)
    assert statuses(experiment) == {"interrupted": 1}
    assert [row.user_attrs["trialstore_status"] for row in study.trials] == ["interrupted"]
    assert search(objective, experiment, n_trials=1).best_value == 1


def test_a_deleted_study_is_rebuilt_and_no_trial_resumes_anothers_checkpoint(experiment, tmp_path):
    objective = Logged(tmp_path)
    best = search(objective, experiment, n_trials=6, scheduler=ASHA()).best_value
    (experiment.path / ".trialstore" / "study.journal").unlink()
    assert search(objective, experiment, n_trials=6, scheduler=ASHA()).best_value == best
    study = search(objective, experiment, n_trials=12, scheduler=ASHA())
    assert not objective.repeated()
    assert all(objective.trained()[trial.id, 1] == 1 for trial in experiment.trials())
    assert len({trial.params["x"] for trial in experiment.trials()}) == 12
    assert_agree(experiment, study)


def test_another_experiments_study_leads_to_none_of_our_trials(experiment, tmp_path):
    other = experiment_at(tmp_path / "other")
    foreign = search(bowl, other, n_trials=3)
    objective = Logged(tmp_path)
    search(objective, experiment, n_trials=2)
    search(objective, experiment, n_trials=4, study=foreign)
    assert [objective.trained()[str(i), 1] for i in range(4)] == [1] * 4
    assert [experiment.trial(link).id for link in foreign.trials[3:]] == ["0", "1", "2", "3"]
    with pytest.raises(MisuseError, match="was not run in"):
        experiment.trial(foreign.trials[0])


def test_a_deleted_trials_id_is_not_used_again(experiment):
    search(bowl, experiment, n_trials=2)
    shutil.rmtree(experiment.trial(1).path)
    search(bowl, experiment, n_trials=2)
    assert [trial.id for trial in experiment.trials()] == ["0", "2"]


def test_trials_run_by_hand_are_no_part_of_the_search(experiment):
    for name in (0, "baseline"):
        with experiment.trial(name).run() as run:
            for _ in run.steps(5):
                run.pause()
    search(bowl, experiment, n_trials=2)
    steps = {trial.id: trial.step for trial in experiment.trials()}
    assert steps == {"0": 1, "1": 9, "2": 9, "baseline": 1}


@pytest.mark.parametrize("checkpoints", ["kept", "lost"])
def test_damaged_records_cost_a_search_no_trial(experiment, tmp_path, checkpoints):
    objective = Logged(tmp_path)
    search(objective, experiment, n_trials=6, scheduler=ASHA(), seed=0)
    before = [(trial.status, trial.params, trial.value) for trial in experiment.trials()]
    for trial in experiment.trials():
        for checkpoint in trial.checkpoints() if checkpoints == "lost" else ():
            checkpoint.path.unlink()
        (trial.path / "meta.json").write_text("{")
    with pytest.warns(TrialStoreWarning, match="rebuilt"):
        study = search(objective, experiment, n_trials=6, scheduler=ASHA(), seed=0)
    assert [trial.params for trial in experiment.trials()] == [params for _, params, _ in before]
    assert_agree(experiment, study)
    if checkpoints == "kept":
        assert [(t.status, t.params, t.value) for t in experiment.trials()] == before
        assert not objective.repeated()


def test_a_moved_root_goes_on(tmp_path):
    objective = Logged(tmp_path)
    search(objective, experiment_at(tmp_path / "a"), n_trials=4, scheduler=ASHA())
    (tmp_path / "a").rename(tmp_path / "b")
    experiment = experiment_at(tmp_path / "b")
    assert_agree(experiment, search(objective, experiment, n_trials=9, scheduler=ASHA()))
    assert len(experiment.trials()) == 9 and not objective.repeated()
    assert not (tmp_path / "a").exists()


def test_a_search_stays_within_its_budget_and_keeps_its_best(experiment):
    size, budget, peaks = 2**20, 8 * 2**20, []

    def objective(trial, run):
        x = trial.suggest_float("x", -1, 1)
        for step in run.steps(9):
            run.state["weights"] = torch.full((size // 4,), x + step)
            run.report(x * x + 1 / step)
            usage = experiment.usage()
            peaks.append(usage.disk_bytes - usage.by_status["running"].disk_bytes)
        return run.value

    study = search(objective, experiment, n_trials=60, scheduler=ASHA(), max_bytes="8MiB", seed=0)
    assert sum(min(trial.step, 2) for trial in experiment.trials()) * size > 9 * budget
    assert max(peaks) <= budget and experiment.usage().disk_bytes <= budget
    best = experiment.best()
    assert best.value == study.best_value
    weights = best.load()["trialstore"]["state"]["weights"]
    assert weights[0] == pytest.approx(best.trial.params["x"] + best.step)
    evicted = [trial for trial in experiment.trials() if trial.status == "pruned"]
    assert evicted and all("resume point" in trial.reason and trial.history for trial in evicted)
    assert all(trial.checkpoints() for trial in experiment.trials() if trial.status == "paused")


def test_a_budget_that_cannot_be_met_says_so_and_the_search_still_has_a_best(experiment):
    with pytest.warns(TrialStoreWarning, match="over max_bytes"):
        study = search(bowl, experiment, n_trials=5, scheduler=ASHA(), max_bytes=1)
    assert experiment.best().value == study.best_value


def test_a_bad_device_claims_nothing(experiment):
    with pytest.raises(trialstore.DeviceUnavailableError, match="cuda:99"):
        search(bowl, experiment, n_trials=1, devices=["cuda:99"])
    assert not experiment.trials() and not trialstore.open_study(experiment).trials


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_trials": -1}, "n_trials"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"n_jobs": None}, "-1 for one per core, not None"),
        ({"callbacks": print}, "list of functions"),
        ({"callbacks": [1]}, "list of functions"),
        ({"study": optuna.create_study(pruner=ASHA())}, "as scheduler="),
        ({"study": optuna.create_study(sampler="tpe")}, "not an Optuna sampler"),
        ({"scheduler": ASHA}, "scheduler must be"),
        ({"devices": "cuda"}, "devices must be a list"),
        ({"catch": "KeyError"}, "exception classes"),
        ({"max_bytes": "lots"}, "size"),
        ({"study": "sqlite:///x"}, "optuna.Study"),
        ({"objective": lambda trial, run, data: 0}, r"objective\(trial, run\)"),
        ({"objective": lambda trial, run, lock=THREAD_LOCK: 0, "n_jobs": 2}, "pickled"),
        ({"experiment": trialstore.Store.in_memory()}, "Expected an experiment"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(experiment, options, message):
    with pytest.raises(MisuseError, match=message):
        search(**{"objective": bowl, "experiment": experiment, "n_trials": 1, **options})
    assert not experiment.trials()


def test_an_in_memory_store_is_refused_with_several_processes():
    with pytest.raises(MisuseError, match="in-memory store"):
        search(bowl, trialstore.Store.in_memory().experiment("t", "e"), n_trials=2, n_jobs=2)


def test_off_a_terminal_progress_is_plain_lines(experiment, capsys):
    search(bowl, experiment, n_trials=3, scheduler=ASHA(), progress=True)
    text = capsys.readouterr().err
    best = experiment.best()
    assert f"trial {best.trial.id} complete at step 9" in text
    assert "trials 3/3 (2 paused, 1 complete); rungs 3 at step 1, 1 at step 3;" in text
    assert f"best {best.value:.6g} (trial {best.trial.id}, step {best.step})" in text
    assert "on disk" in text and "\x1b" not in text


def _search_on_a_terminal(folder, terminal):
    os.environ.update(TERM="xterm", COLUMNS="80")
    sys.stdout = sys.stderr = open(terminal, "w")  # noqa: SIM115

    def objective(trial, run):
        if run.trial.id == "1" and not run.resumed:
            wait_until((folder / "drawn").exists)
            os.write(sys.stderr.fileno(), b"from elsewhere\n")
            print("one\ntwo", flush=True)
        return bowl(trial, run)

    search(objective, experiment_at(folder), n_trials=3, scheduler=ASHA(), progress=True)
    print("the end", flush=True)


def _screen_after(output):
    rows, y, x, saved = defaultdict(str), 0, 0, None
    for code in re.findall(r"\x1b\[[\d;?]*\w|\x1b.|.|\n", output):
        if code in ("\n", "\x1bD"):
            y += 1
        elif code == "\r":
            x = 0
        elif code == "\x1b7":
            saved = y, x
        elif code == "\x1b8":
            y, x = saved
        elif code == "\x1b[J":
            rows = defaultdict(str, {i: rows[i] for i in range(y)} | {y: rows[y][:x]})
        elif len(code) == 1:
            rows[y], x = rows[y][:x].ljust(x) + code + rows[y][x + 1 :], x + 1
        elif code.endswith("A"):
            y -= int(code[2:-1])
    return [" ".join(rows[i].split()) for i in range(y)]


def test_on_a_terminal_progress_is_a_live_display_that_erases_no_output(tmp_path):
    screen, terminal = pty.openpty()
    with child(_search_on_a_terminal, tmp_path, os.ttyname(terminal)) as process:
        shown = b""
        while b"the end" not in shown or not shown.endswith(b"\n"):
            shown += os.read(screen, 65536)
            if b"on disk" in shown:
                (tmp_path / "drawn").touch()
        assert finish(process) == 0
    os.close(screen)
    os.close(terminal)
    *printed, title, trials, rungs, best, size, _ = _screen_after(shown.decode())
    assert printed[-3:] == ["from elsewhere", "one", "two"] and "trialstore:" not in str(printed)
    assert title.startswith("task/search") and trials == "trials 3/3 (2 paused, 1 complete)"
    assert "3 at step 1" in rungs and best.startswith("best") and size.endswith("on disk")


def test_a_link_that_is_not_ours_is_left_running(experiment):
    study = trialstore.open_study(experiment)
    theirs = study.ask()
    search(bowl, experiment, n_trials=1, study=study)
    assert study.trials[theirs.number].state == TrialState.RUNNING


def test_a_configuration_that_is_turned_down_before_the_loop_is_no_cause_to_warn(experiment):
    def objective(trial, run):
        return 99 if run.trial.id == "1" else bowl(trial, run, 2)

    search(objective, experiment, n_trials=2, scheduler=trialstore.ASHA())
    assert (experiment.trial(1).status, experiment.trial(1).step) == ("complete", 0)


def test_a_scheduler_with_nothing_to_judge_warns_once(tmp_path):
    with pytest.warns(trialstore.TrialStoreWarning, match="Trial 0 .* nothing to judge") as caught:
        search(
            lambda trial, run: 1, experiment_at(tmp_path), n_trials=3, scheduler=trialstore.ASHA()
        )
    assert len(caught) == 1
