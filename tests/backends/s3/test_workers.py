"""Several processes on one bucket, what they cost in requests, and outages."""

import os
import random
import signal
import socket
import threading
import time
from contextlib import closing

import optuna
import pytest
import torch

import trialstore
from tests.helpers import buckets, ranks
from tests.helpers import proxy as proxies
from tests.helpers.backbone import FrozenBackbone
from tests.helpers.processes import call, child, finish, wait_until
from tests.helpers.searching import Logged, assert_agree, bowl, search, statuses
from tests.helpers.stocked import FROZEN_BYTES, cli
from tests.helpers.training import Box, assert_same, count, counted, experiment_at, kept
from tests.torture.harness import move_to_host
from trialstore._backends import traffic
from trialstore._backends.base import Append, Put
from trialstore._backends.s3 import client, log


def test_workers_finish_a_search_although_one_is_killed(address, tmp_path):
    objective, experiment = Logged(tmp_path, steps=4, die=[("1", 1)]), experiment_at(address)
    study = search(objective, experiment, n_trials=4, n_jobs=2, scheduler=trialstore.ASHA())
    assert objective.repeated() == {("1", 1): 2} and len(experiment.trials()) == 4
    assert_agree(experiment, study)


def test_a_pruner_and_the_study_see_every_reported_value(address):
    experiment = experiment_at(address)
    pruner, sampler = optuna.pruners.MedianPruner(1), optuna.samplers.RandomSampler(0)
    study = trialstore.open_study(experiment, pruner=pruner, sampler=sampler)
    study.optimize(trialstore.resumable(lambda *a: bowl(*a, 3), experiment, study), n_trials=5)
    assert statuses(experiment).keys() == {"complete", "pruned"}
    buckets.forget()
    for each in trialstore.open_study(experiment).trials:
        trial = experiment.trial(each)
        assert (each.intermediate_values, each.value) == (trial.history, trial.value)


def _hold_in_step_2(address, folder):
    move_to_host("elsewhere")
    with pytest.raises(trialstore.OwnershipLostError), experiment_at(address).trial(0).run() as run:
        run.track(box=(box := Box()))
        for step in run.steps(3):
            box.value += 1 if step == 1 else 100
            if step == 2:
                (folder / "held").touch()
                wait_until((folder / "go").exists)


def test_a_worker_on_another_host_keeps_its_trial_only_while_it_beats(address, tmp_path):
    trial = trialstore.Store(address, lease=2).experiment("task", "experiment").trial(0)
    with child(_hold_in_step_2, address, tmp_path) as process:
        wait_until((tmp_path / "held").exists)
        bucket = trial._dir.folder._bucket
        later = bucket.now() + 3.5
        while bucket.now() < later:
            with pytest.raises(trialstore.TrialBusyError, match="on elsewhere"):
                count(trial, 3)
            time.sleep(0.5)
        os.kill(process.pid, signal.SIGSTOP)
        wait_until(lambda: time.sleep(0.2) or trial.status == "interrupted")
        assert count(trial, 3) == [2, 3]
        (tmp_path / "go").touch(), os.kill(process.pid, signal.SIGCONT)
        assert finish(process) == 0
    assert [counted(trial, c.step) for c in trial.checkpoints()] == [2, 3]
    assert buckets.keys(address, "/alive/") == [] and len(buckets.keys(address, "/blobs/")) == 2


def test_each_call_sees_what_another_process_has_just_done(address, proxy):
    trial = (experiment := experiment_at(address)).trial(0)
    with proxies.bypassed():  # other settings share nothing in this process
        theirs = experiment_at(address).trial(0)
    for change, is_seen in [
        (lambda: count(theirs, 1), lambda: trial.status == "complete"),
        (lambda: count(theirs, 2), lambda: counted(trial) == 2),
        (lambda: count(theirs, 3, [0, 0, -1]), lambda: experiment.best().step == 3),
        (lambda: theirs.fork(1), lambda: len(experiment.trials()) == 2),
        (lambda: theirs.fork(2), lambda: experiment.usage().trials == 3),
        (lambda: theirs.storage.save("a", 1), lambda: trial.storage.load("a") == 1),
        (lambda: theirs.storage.meta.save({"a": 1}), lambda: trial.storage.meta.load() == {"a": 1}),
    ]:
        change()
        assert is_seen()


def test_each_object_carries_the_checksum_by_which_a_server_refuses_half_of_it(address, proxy):
    unchecked = []

    def rule(request):
        if request.command == "PUT" and "Content-MD5" not in request.headers:
            unchecked.append(request.path)
        proxies.pass_on(request)

    proxy.rule = rule
    count(experiment_at(address).trial(0), 1)
    assert proxy.seen and not unchecked


def _fork_within_a_run(address):
    with experiment_at(address).trial(0).run() as run:
        bucket = run.trial._dir.folder._bucket
        ours = client._connection(bucket.settings, os.getpid())
        for _ in run.steps(2):
            if not (pid := os.fork()):
                try:
                    run.trial.storage.save(f"child {run.step}", torch.ones(3))
                    os._exit(client._connection(bucket.settings, os.getpid()) is ours)
                finally:
                    os._exit(2)
            assert os.waitpid(pid, 0)[1] == 0


def test_a_forked_child_has_a_client_of_its_own_and_leaves_the_lease_alone(address):
    assert call(_fork_within_a_run, address) == 0
    trial = experiment_at(address).trial(0)
    assert trial.status == "complete" and {"child 1", "child 2"} < set(trial.storage.names())


def _save_in_the_background_and_exit(address):
    import atexit

    storage = experiment_at(address).trial(0).storage
    atexit.register(lambda: storage.save("late", torch.ones(2**22)))
    storage.save_async("early", torch.ones(2**22))
    threading._shutdown(), atexit._run_exitfuncs()


def test_a_save_is_finished_while_the_interpreter_exits(address):
    assert call(_save_in_the_background_and_exit, address) == 0
    storage = experiment_at(address).trial(0).storage
    assert storage.load("early").sum() == storage.load("late").sum() == 2**22


@pytest.mark.parametrize("fault", proxies.FAULTS)
def test_a_large_state_survives_a_fault_at_every_request_and_no_rng_moves(address, proxy, fault):
    storage, tried, moved = experiment_at(address).trial(0).storage, set(), []

    def once_each(request):
        kind = request.command, request.path, request.headers["Range"]
        (proxies.pass_on if kind in tried else tried.add(kind) or fault)(request)

    state = {"a": torch.arange(2**21 + 999), "b": torch.ones(5)}
    proxy.rule, before = once_each, random.getstate()
    with traffic.watching(lambda *both: moved.append(both)):
        storage.save("a", state)
        proxy.deliver_delayed()
        assert torch.equal(storage.load("a")["a"], state["a"])
    assert random.getstate() == before
    assert all(1 <= sum(way) / state["a"].nbytes < 1.01 for way in zip(*moved, strict=True))


def test_a_large_body_is_sent_in_pieces_so_that_a_slow_link_does_not_time_out(address, monkeypatch):
    storage, sizes, real = experiment_at(address).trial(0).storage, [], socket.socket.sendall
    monkeypatch.setattr(socket.socket, "sendall", lambda s, b: sizes.append(len(b)) or real(s, b))
    storage.save("whole", torch.ones(2**19)), storage.save("in parts", torch.ones(2**21))
    assert sum(sizes) > 10 << 20 and max(sizes) <= 256 << 10


def test_the_display_says_where_the_bytes_are(address, capfd):
    search(lambda *a: bowl(*a, 1), experiment_at(address), n_trials=1, progress=True)
    assert "KiB in the bucket" in capfd.readouterr().err


@pytest.mark.parametrize("where", ["suggest", "save"])
@pytest.mark.parametrize("lasts", [False, True])
def test_an_outage_longer_than_the_retries_interrupts_the_trial(address, proxy, where, lasts):
    experiment = trialstore.Store(address, lease=1).experiment("task", "experiment")
    experiment._dir.folder._bucket.patience = 0
    fell = []

    def fall(at):
        if at == where and not fell:
            fell.append(at)
            proxy.rule = proxies.answer_503

    def objective(trial, run):
        try:
            for step in run.steps(3):
                if step == 2:
                    fall("suggest"), trial.suggest_float("x", 0, 1), fall("save")
                run.report(step)
        finally:
            proxy.rule = proxy.rule if lasts else proxies.pass_on
        return run.value

    with pytest.raises(OSError, match=r"Cannot (read|write) s3://.*SlowDown"):
        search(objective, experiment, n_trials=1, catch=Exception)
    proxy.rule = proxies.pass_on
    assert (experiment.trial(0).status, experiment.trial(0).step) == ("interrupted", 1)
    assert_agree(experiment, search(objective, experiment, n_trials=1))
    assert experiment.trial(0).history == {1: 1, 2: 2, 3: 3}


def test_an_upload_that_fails_under_a_200_is_completed_again(address, proxy):
    storage, failures = experiment_at(address).trial(0).storage, [200]

    def rule(request):
        is_completion = request.command == "POST" and "uploadId" in request.path
        if is_completion and failures:
            request.refuse(failures.pop(), "InternalError")
        else:
            proxies.pass_on(request)

    proxy.rule = rule
    storage.save("a", torch.ones(2**21 + 1))
    assert not failures and storage.load("a").sum() == 2**21 + 1


def test_a_save_does_not_wait_for_the_guard_but_its_retention_does(address):
    trial = (experiment := experiment_at(address, keep_last=1, keep_best=0)).trial(0)
    held, seen = threading.Event(), []

    def hold():
        with experiment._dir.lock():
            held.set()
            seen.extend(wait_until(lambda: (steps := kept(trial))[-1] == 2 and steps))

    with trial.run() as run:
        for step in run.steps(2):
            if step == 2:
                (holder := threading.Thread(target=hold)).start()
                held.wait()
    holder.join()
    assert (seen, kept(trial)) == ([1, 2], [2])


def test_a_line_that_waits_goes_first_in_the_next_entry_unless_a_lease_is_lost(address, proxy):
    folder = experiment_at(address)._dir.folder
    with proxies.bypassed():
        theirs = experiment_at(address)._dir.folder
    folder.commit([Put("log", b"")])
    assert not folder.append_later("log", b"0")
    with closing(folder.lease()) as lease:
        assert folder.append_later("log", b"1")
        folder.commit([Append("log", b"2")])
        assert folder.append_later("log", b"3")
        theirs.revoke(lease.token)
        folder.commit([Append("log", b"4")])
    assert folder.read("log") == b"124"


def _resume_sharded(address):
    plain, paused = (
        experiment_at(address).trial(0),
        experiment_at(address, background=True).trial(1),
    )
    model, _ = ranks.run_trial(plain, "fsdp", 2)
    for _ in range(2):
        ended = ranks.run_trial(paused, "fsdp", 2, in_step=lambda run: run.pause())
    assert_same(ranks.local(ended[0].state_dict()), ranks.local(model.state_dict()))


def test_ranks_write_their_own_shards_and_resume_exactly(address, tmp_path):
    assert ranks.launch(2, tmp_path, _resume_sharded, address) == [0, 0]
    experiment = experiment_at(address)
    assert_same(experiment.trial(0).load()["model"], experiment.trial(1).load()["model"])
    assert cli("verify", address).out and experiment.usage().litter_bytes == 0


def test_a_step_is_one_entry_and_three_requests(address, proxy, monkeypatch):
    monkeypatch.setattr(log.Log, "due_in", 1.0)  # those that go by the clock are not the step's
    marks = []

    def objective(trial, run):
        for step in run.steps(15):
            marks.append(len(proxy.seen))
            run.report(-step)
        return run.value

    search(objective, trialstore.Store(address, lease=1000).experiment("t", "e"), n_trials=1)
    seen = proxy.seen[marks[4] : marks[14]]
    assert sum("/entries/" in path for _, path, _ in seen) == 10 and len(seen) <= 32


def test_an_idle_worker_writes_nothing(address, proxy, monkeypatch):
    from trialstore._search.plan.coordinator import Coordinator

    experiment, looks, real = experiment_at(address), [], Coordinator.has_news
    monkeypatch.setattr(Coordinator, "has_news", lambda c: looks.append(len(proxy.seen)) or real(c))
    search(lambda *a: bowl(*a, 1), experiment, n_trials=1)
    with experiment.trial(0).run():
        worker = threading.Thread(target=lambda: search(bowl, experiment, n_trials=1))
        worker.start()
        wait_until(lambda: len(looks) > 7)
        seen = proxy.seen[looks[1] : looks[7]]
    worker.join()
    assert [path for method, path, _ in seen if method != "GET" and "/alive/" not in path] == []


def test_threads_that_look_at_once_share_a_request(address, proxy):
    volume = experiment_at(address)._dir.folder._volume
    others = [threading.Thread(target=volume.state) for _ in range(3)]

    def rule(request):
        proxy.rule = proxies.pass_on
        for thread in others:
            thread.start()
        proxies.pass_on(request)

    volume.log.lag, volume.log.must_look, proxy.rule = log.LONGEST_LAG, True, rule
    proxy.seen.clear(), volume.state()
    for thread in others:
        thread.join()
    assert len(proxy.seen) == 1


def test_listing_costs_few_requests_and_a_backbone_is_uploaded_once(address, proxy):
    experiment = experiment_at(address, background=True)
    search(FrozenBackbone(), experiment, n_trials=6)
    assert sum(size > FROZEN_BYTES for *_, size in proxy.seen) == 1
    buckets.forget(), proxy.seen.clear()
    assert "6 complete" in cli("ls", f"{address}/task/experiment").out
    assert len(proxy.seen) <= 45
    for trial in experiment.trials():
        trial.delete()
    assert buckets.keys(address, "/blobs/") == []


def _edit_through(endpoint, folder):
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    with pytest.raises(trialstore.OwnershipLostError):
        trialstore.FileMetaStorage(folder).save({"frozen": True})


@pytest.mark.parametrize("frozen_at", ["HEAD", "PUT"])
def test_a_frozen_editor_outside_an_experiment_undoes_no_later_edit(address, proxy, frozen_at):
    def rule(request):
        is_about_the_file = request.path.endswith("/meta.json")
        if is_about_the_file and request.command == frozen_at and has_read.is_set():
            proxy.rule = proxies.pass_on
            os.kill(editor.pid, signal.SIGSTOP)
            is_frozen.set()
            may_wake.wait()
        if is_about_the_file and request.command == "GET":
            has_read.set()
        proxies.pass_on(request)

    has_read, is_frozen, may_wake = (threading.Event() for _ in range(3))
    trialstore.Store(address, lease=1)
    meta = trialstore.FileMetaStorage(f"{address}/notes")
    meta.save({"first": True})
    proxy.rule = rule
    with child(_edit_through, proxy.endpoint, f"{address}/notes") as editor:
        wait_until(is_frozen.is_set)
        meta.save({"later": True})
        os.kill(editor.pid, signal.SIGCONT)
        may_wake.set()
        assert finish(editor) == 0
    assert meta.load() == {"first": True, "later": True}


def _rename_through(endpoint, folder):
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    with pytest.raises(trialstore.OwnershipLostError):
        trialstore.FileStateStorage(folder).rename("a", "b")


def test_a_frozen_renaming_outside_an_experiment_deletes_no_later_save(address, proxy):
    def rule(request):
        if request.command == "PUT" and request.path.endswith("/b.state"):
            os.kill(renamer.pid, signal.SIGSTOP)
            is_frozen.set()
        proxies.pass_on(request)

    is_frozen = threading.Event()
    trialstore.Store(address, lease=1)
    storage = trialstore.FileStateStorage(f"{address}/models")
    storage.save("a", 1)
    proxy.rule = rule
    with child(_rename_through, proxy.endpoint, f"{address}/models") as renamer:
        wait_until(is_frozen.is_set)
        storage.save("a", 2)
        os.kill(renamer.pid, signal.SIGCONT)
        assert finish(renamer) == 0
    assert (storage.load("a"), storage.load("b")) == (2, 1)
