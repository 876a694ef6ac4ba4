"""``optimize(..., distributed=True)``. Each launch makes several searches."""

import enum
import signal
import time
from contextlib import ExitStack, nullcontext
from functools import partial

import optuna
import pytest
import torch.distributed as dist

import trialstore
from tests.helpers import processes, ranks
from tests.helpers.ranks import everyones
from tests.helpers.searching import assert_agree
from tests.helpers.training import assert_same, experiment_at
from trialstore import MisuseError

STEPS = 4
Size = enum.IntEnum("Size", "SMALL LARGE")
SCHEDULERS = {
    "asha": lambda: trialstore.ASHA(1, 2),
    "pbt": lambda: trialstore.PBT(2, ["lr"]),
    "freeze-thaw": trialstore.FreezeThaw,
}


def _objective(trial, run, kind="ddp", in_step=lambda run: None):
    suggestions = [
        partial(trial.suggest_float, "lr", 1e-3, 1e-1, log=True),
        partial(trial.suggest_int, "unused", 1, 1000),
        partial(trial.suggest_categorical, "size", list(Size)),
    ]
    before = trial.params  # a resumed trial has them
    for suggest in suggestions[:: -1 if dist.get_rank() else 1]:
        suggest()
    spaces = trial.distributions
    known = everyones((before, trial.params, spaces, trial.number, run.trial.id, str(run.device)))
    assert known[1:] == known[:-1] and isinstance(trial.params["size"], Size)
    ranks.train(run, kind, STEPS, trial.params["lr"], in_step)
    return run.value


def _search(experiment, objective=_objective, n_trials=2, **options):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    options = {"seed": 0, "progress": False, "distributed": True, **options}
    return trialstore.optimize(objective, experiment, n_trials=n_trials, **options)


def _statuses(experiment):
    return [(trial.status, trial.step) for trial in experiment.trials()]


def _on(rank, step, action):
    """An objective in which that rank acts at the end of that step of the first trial."""

    def in_step(run):
        if (dist.get_rank(), run.step, run.trial.id) == (rank, step, "0"):
            action(run)

    return partial(_objective, in_step=in_step)


def _raise(error, run):
    raise error


def _together(root):
    rank, at = dist.get_rank(), lambda name: experiment_at(root / name)
    study = _search(straight := at("straight"), callbacks=[lambda *_: 1 / (rank == 0)])
    assert len(set(everyones(study.best_value))) == 1
    for who in (0, 1):
        _search(pruned := at(f"pruned {who}"), _on(who, 2, partial(_raise, optuna.TrialPruned())))
        assert _statuses(pruned) == [("pruned", 2), ("complete", STEPS)]
        failing = _on(who, 2, partial(_raise, KeyError("the first cause")))
        with pytest.raises(KeyError, match="the first cause"):
            _search(failed := at(f"failed {who}"), failing)
        assert _statuses(failed) == [("failed", 1)] and "_raise" in failed.trial(0).traceback
        _search(failed, retry_failed=True)
        assert_same(failed.trial(0).load(), straight.trial(0).load())
        _search(caught := at(f"caught {who}"), failing, catch=KeyError)
        assert _statuses(caught) == [("failed", 1), ("complete", STEPS)]

        def stops(trial, run, who=who):
            return (rank == who and trial.study.stop()) or 0

        _search(wound_down := at(f"wound down {who}"), stops)
        assert _statuses(wound_down) == [("complete", 0)]
    _search(stopped := at("stopped"), _on(1, 2, lambda run: stopped.stop()))
    assert _statuses(stopped) == [("interrupted", 2)]
    _search(budget := at("budget"), n_trials=None, step_budget=6)
    assert sum(step for _, step in _statuses(budget)) == 6

    def asks(trial, run):
        for step in run.steps(3):
            trial.report(trial.number, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return trial.number

    own = optuna.create_study(pruner=optuna.pruners.MedianPruner(1))
    assert _search(at("own study"), asks, study=own) is own
    assert _statuses(at("own study")) == [("complete", 3), ("pruned", 1)]


def _mistakes(root):
    rank, at = dist.get_rank(), lambda name: experiment_at(root / name)

    def breaks(trial, run):
        for _ in run.steps(3):
            if rank:
                break

    cases = {
        "must happen on every rank": {"objective": breaks},
        "rank 0 did not": {"objective": lambda trial, run: rank and trial.suggest_int("n", 0, 9)},
        "other choices": {"objective": lambda t, r: t.suggest_categorical("c", [rank, 1 - rank])},
        "choices for 'd'": {
            "objective": lambda t, r: t.suggest_categorical("d", [(rank,), (1 - rank,)])
        },
        "leave out n_jobs": {"n_jobs": 2},
        "leave out step_timeout": {"step_timeout": 60},
        "set to maximize": {
            "study": optuna.create_study(direction="maximize")
        },  # only rank 0 looks
    }
    for index, (message, options) in enumerate(cases.items()):
        experiment = experiment_at(root / str(index), direction="minimize")
        with pytest.raises(MisuseError, match=message):
            _search(experiment, **options)
    with pytest.raises(MisuseError, match="its own in-memory store"):
        _search(trialstore.Store.in_memory().experiment("task", "experiment"))
    with pytest.raises(MisuseError, match="same experiment"):
        _search(at(f"of rank {rank}"))


def _apart(root):
    def alone(trial, run, kind):
        dist.barrier()  # so that each rank has one of the two trials
        ranks.train(run, kind, 2)
        return run.value

    for kind in ranks.KINDS:
        experiment = experiment_at(root / kind)
        with pytest.raises(MisuseError, match="Pass distributed=True"):
            _search(experiment, partial(alone, kind=kind), distributed=False, catch=Exception)
        dist.barrier()
        assert _statuses(experiment) == [("interrupted", 0)] * 2
    _search(experiment, partial(alone, kind="plain"), distributed=False)
    assert _statuses(experiment) == [("complete", 2)] * 2
    dist.barrier()

    # One rank may keep the checkpoints of a model that all train, as long as no other has a trial.
    with nullcontext() if dist.get_rank() else experiment.trial("x").run(distributed=False) as run:
        model, _ = ranks.build("ddp")
        if run is not None:
            run.track(model=model)
            list(run.steps(1))


def _one_job(root):
    _together(root / "together")
    _mistakes(root / "mistakes")
    _apart(root / "apart")


def test_two_ranks_suggest_prune_fail_and_stop_together(tmp_path):
    assert ranks.launch(2, None, _one_job, tmp_path) == [0, 0]


def test_it_needs_a_process_group(tmp_path):
    with pytest.raises(MisuseError, match="init_process_group"):
        _search(experiment_at(tmp_path))


def _share_searches(root, job):
    def in_step(name, run):
        (root / f"{name} {job}").touch()
        processes.wait_until((root / f"{name} {1 - job}").exists, "the other job")

    for name, kind in zip(SCHEDULERS, ("zero", "fsdp", "ddp"), strict=True):
        objective = partial(_objective, kind=kind, in_step=partial(in_step, name))
        _search(experiment_at(root / name), objective, 4, scheduler=SCHEDULERS[name]())


def test_two_jobs_share_a_search_under_every_scheduler(tmp_path):
    with ranks.started(2, tmp_path, _share_searches, tmp_path, 0) as first:
        assert ranks.launch(2, None, _share_searches, tmp_path, 1) == [0, 0]
        assert [processes.finish(each) for each in first] == [0, 0]
    for name in SCHEDULERS:
        experiment = experiment_at(tmp_path / name)
        assert_agree(experiment, trialstore.open_study(experiment))
        assert ("complete", STEPS) in _statuses(experiment)
        assert not {"failed", "running", "interrupted"} & {s for s, _ in _statuses(experiment)}
        assert (name == "pbt") == any(trial.ancestry for trial in experiment.trials())


def _signalled(root, who):
    try:
        _search(experiment_at(root), _on(who, 2, lambda run: signal.raise_signal(signal.SIGTERM)))
    except trialstore.Interrupted as error:
        return 75 if "SIGTERM" in str(error) else str(error)


@pytest.mark.parametrize("who", [0, 2])
def test_a_signal_to_one_rank_ends_the_search_on_all(tmp_path, who):
    codes = ranks.launch(3, None, _signalled, tmp_path, who)
    assert codes == [-signal.SIGTERM if rank == who else 75 for rank in range(3)]
    assert _statuses(experiment_at(tmp_path)) == [("interrupted", 2)]


def _wait_for_another_job(root):
    (root / f"waiting {dist.get_rank()}").touch()
    _search(experiment_at(root), n_trials=1)


def test_a_job_idles_for_longer_than_its_timeout(tmp_path):
    def hold(trial, run):
        job = stack.enter_context(
            ranks.started(2, None, _wait_for_another_job, tmp_path, timeout=4)
        )
        processes.wait_until((tmp_path / "waiting 0").exists)
        time.sleep(5)
        jobs.append(job)
        return 0

    jobs = []
    with ExitStack() as stack:
        _search(experiment_at(tmp_path), hold, 1, distributed=False)
        assert [processes.finish(each) for each in jobs[0]] == [0, 0]
