"""Whatever takes a store's path takes an address."""

import io
from pathlib import Path

import pytest
import torch

import trialstore
from tests.helpers import buckets
from tests.helpers import proxy as proxies
from tests.helpers.stocked import cli, cli_json, kept, train
from tests.helpers.training import count, counted, experiment_at


def key_of(address):
    return {"Bucket": buckets.BUCKET, "Key": address.split("/", 3)[3]}


def test_every_spelling_of_an_address_is_one_store(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = f"{address}/a b+c%20é#?"
    count(trialstore.Store(root).experiment("ü &<", "x+y").trial("1 %"), 1)
    for given in (f"{root}/", f" {root}//", root.replace("s3", "S3", 1), Path(root)):
        buckets.forget()
        (experiment,) = trialstore.Store(given).experiments()
        assert (experiment.task, experiment.name, experiment.path) == ("ü &<", "x+y", None)
        assert counted(experiment.trial("1 %")) == 1
    assert list(tmp_path.iterdir()) == []


def test_every_command_takes_an_address(address, tmp_path):
    experiment, at = trialstore.Store(address).experiment("task", "exp"), f"{address}/task/exp"
    train(experiment.trial("a"), [3, 1, 2], frozen=True)
    train(experiment.trial("b"), [5, 4], "paused", frozen=True)
    for path in (address, f"{address}/task", at, f"{at}/a/"):
        buckets.forget()
        assert cli("ls", path).out and cli_json("du", path) and cli_json("verify", path)["ok"]
    assert [each["id"] for each in cli_json("ls", at)["trials"]] == ["a", "b"]
    for path in (f"{at}/a", f"{at}/a/step-000002.state"):
        assert "backbone" in cli("show", path).out
    cli("export", at, tmp_path / "best.pt", "--key", "model")
    assert torch.load(tmp_path / "best.pt")["weights"][0] == 2
    assert "on this machine" in cli("export", at, f"{address}/best.pt", code=2).err
    cli("plot", at, "-o", tmp_path / "curves.png")
    cli("pin", f"{at}/a", "--step", 3), cli("enqueue", f"{at}/a")
    cli("stop", address), cli("gc", address, "--max-bytes", "0")
    assert kept(experiment) == {"a": [2, 3], "b": [2]} and experiment.trial("a").status == "paused"
    cli("unpin", f"{at}/a/step-000003.state")
    assert not experiment.trial("a").checkpoints()[-1].pinned
    cli("rm", f"{at}/b")
    assert kept(experiment) == {"a": [2, 3]}
    for absent in (f"{at}/c", f"{address}/task/other", f"{address}/other"):
        assert "does not exist" in cli("ls", absent, code=2).err


def test_a_trials_files_load_by_their_address(address):
    train(experiment_at(address).trial(0), [1], frozen=True)
    at = f"{address}/task/experiment/0"
    assert "backbone" in trialstore.load(f"{at}/step-000001.state")["model"]
    trialstore.save({"a": 1}, f"{at}/own.state"), trialstore.FileMetaStorage(at).save({"b": 2})
    storage = experiment_at(address).trial(0).storage
    assert (storage.load("own"), storage.meta.load()) == ({"a": 1}, {"b": 2})


@pytest.mark.parametrize("in_a_root", [False, True])
def test_outside_an_experiment_a_file_is_an_ordinary_object(address, in_a_root):
    if in_a_root:
        trialstore.Store(address)
    state, at = {"w": torch.arange(50_000.0)}, f"{address}/models/v1/best"
    trialstore.save(state, f"{at}/ours.state")
    torch.save(state, file := io.BytesIO())
    buckets.server().put_object(**key_of(f"{at}/theirs.pt"), Body=file.getvalue())
    assert buckets.server().head_object(**key_of(f"{at}/ours.state"))["ContentLength"] > 200_000
    for name in ("ours.state", "theirs.pt"):
        assert torch.equal(trialstore.load(f"{at}/{name}")["w"], state["w"])
    assert cli_json("verify", f"{at}/ours.state")["ok"]
    with pytest.raises(trialstore.StateNotFoundError):
        trialstore.load(f"{at}/absent.state")


@pytest.mark.parametrize("within_a_root", ["", "/models/v1"])
def test_a_storage_of_its_own_lies_in_a_bucket(address, within_a_root):
    if within_a_root:  # where an experiment could be
        trialstore.Store(address)
        address += within_a_root
    storage = trialstore.FileStateStorage(address)
    storage.save("a", 1), storage.save_async("b", 2).result(), storage.write("raw", b"")
    storage.rename("a", "c"), storage.copyfile("b", "d")
    with storage.meta.edit() as data:
        data["n"] = 1
    assert (storage.remove("b"), storage.remove("b")) == (True, False)
    other = trialstore.FileStateStorage(address)
    assert other.names() == ["c", "d", "raw"] and other.meta.load() == {"n": 1}
    assert (other.load("c"), other.load("d"), other.safe_load("a")) == (1, 2, None)
    assert other.garbage_collect(0) > 0 and other.names() == []


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("fault", [proxies.delay, proxies.lose_reply])
def test_a_save_that_arrives_late_does_not_undo_a_later_one(address, proxy, fault, is_new):
    file = f"{address}/a.state"
    if not is_new:
        trialstore.save(0, file)
    faults = [fault]
    proxy.rule = lambda r: (faults.pop() if faults and r.command == "PUT" else proxies.pass_on)(r)
    trialstore.save(1, file)
    trialstore.save(2, file)
    proxy.deliver_delayed()
    assert not faults and trialstore.load(file) == 2


@pytest.mark.parametrize("take_away", [lambda s: s.remove("a"), lambda s: s.rename("a", "b")])
def test_a_deletion_that_arrives_late_does_not_remove_a_later_save(address, proxy, take_away):
    def rule(request):
        is_its_deletion = request.command == "DELETE" and "/a.state" in request.path
        (faults.pop() if faults and is_its_deletion else proxies.pass_on)(request)

    storage = trialstore.FileStateStorage(address)
    storage.save("a", 1)
    faults = [proxies.delay]
    proxy.rule = rule
    take_away(storage)
    assert not faults and "a" not in storage.names()
    storage.save("a", 2)
    proxy.deliver_delayed()
    assert storage.load("a") == 2


def test_a_large_save_that_has_failed_does_not_undo_a_later_one(address, proxy):
    def rule(request):
        if request.command == "DELETE":  # which would abort the upload
            request.refuse(403, "AccessDenied")
        elif request.command == "POST" and "uploadId" in request.path:
            proxy.delayed.append(request.forward)
            request.refuse(403, "AccessDenied")
        else:
            proxies.pass_on(request)

    file = f"{address}/a.state"
    proxy.rule = rule
    with pytest.raises(PermissionError):
        trialstore.save(torch.zeros(2**21), file)
    proxy.rule = proxies.pass_on
    trialstore.save(torch.ones(2**21), file)
    assert proxy.delayed
    proxy.deliver_delayed()
    assert trialstore.load(file).all()


def test_a_load_of_a_folder_says_what_it_is(address):
    trialstore.save(1, f"{address}/model/a.state")
    with pytest.raises(IsADirectoryError, match=r"such as s3://.*/model/a\.state"):
        trialstore.load(f"{address}/model")
