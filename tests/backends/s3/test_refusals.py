"""What is wrong with an address, a bucket or its server is said before any training."""

import json
import os
import pickle
import random
import socket
import sys
import threading
import traceback
from pathlib import Path

import boto3
import pytest

import trialstore
from tests.helpers import buckets
from tests.helpers import proxy as proxies
from tests.helpers.searching import search
from tests.helpers.stocked import cli
from tests.helpers.training import count, counted, experiment_at
from trialstore import MisuseError

USES = [trialstore.Store, trialstore.load, lambda address: trialstore.save(1, address)]


def never(trial, run):
    pytest.fail("it trained")


@pytest.mark.parametrize("use", USES)
def test_a_missing_bucket_is_named(address, use):
    with pytest.raises(OSError, match="there is no bucket 'absent'") as caught:
        use("s3://absent/runs")
    assert not isinstance(caught.value, FileNotFoundError)
    assert "there is no bucket" in cli("ls", "s3://absent/runs", code=2).err


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("s3://", "names no bucket"),
        ("s3:///runs", "names no bucket"),
        ("s3://127.0.0.1:9000/trials", "AWS_ENDPOINT_URL"),
        ("s3://fast--use1-az4--x-s3/runs", "directory bucket"),
        ("s3://trials/a/../b", "without '..'"),
        ("s3://trials/a\nb", "printable"),
        ("s3://trials/" + "x" * 1000, "at most 800 bytes"),
        ("s3://key:hun/ter2@trials/runs", "takes no credentials"),
    ],
)
def test_a_bad_address_is_refused_without_a_request(given, cause):
    with pytest.raises(MisuseError, match=cause) as caught:
        trialstore.Store(given)
    assert "ter2" not in str(caught.value)


@pytest.mark.parametrize("options", [{"locks": "native"}, {"lease": 0.5}])
def test_locks_that_a_bucket_cannot_have_are_refused(options):
    with pytest.raises(MisuseError, match="bucket"):
        trialstore.Store("s3://trials/runs", **options)


def test_without_boto3_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", "so-that-no-client-is-reused")
    with pytest.raises(MisuseError, match=r"pip install 'trialstore\[s3\]'"):
        trialstore.Store("s3://trials/runs")


def test_missing_credentials_are_named(address, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PermissionError, match="found no credentials"):
        trialstore.Store(address)


@pytest.mark.parametrize(
    ("name", "ending", "cause"),
    [("SECRET_ACCESS_KEY", "", "are not accepted"), ("SESSION_TOKEN", "\r", "hold a line break")],
)
def test_wrong_credentials_are_named_and_not_shown(address, monkeypatch, name, ending, cause):
    monkeypatch.setenv(f"AWS_{name}", (secret := "not-the" + "-secret") + ending)
    with pytest.raises(PermissionError, match=f"credentials {cause}") as caught:
        trialstore.Store(address)
    shown = "".join(traceback.format_exception(caught.value))
    assert secret not in shown and buckets.KEY not in shown


def test_a_profile_that_does_not_exist_is_named(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(MisuseError, match=r"profile \(absent\) could not be found"):
        trialstore.Store("s3://trials/runs")


def test_a_server_that_never_answered_is_given_up_after_a_few_tries(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", url := f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(OSError, match=f"{url} failed 4 times"):
            trialstore.Store("s3://trials/runs")


def test_a_fault_of_tls_is_named(address, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", buckets.endpoint().replace("http", "https"))
    with pytest.raises(OSError, match=r"\[SSL"):
        trialstore.Store(address)


def test_a_busy_server_is_waited_for_from_the_first_request(address, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", "a-client-that-has-had-no-answer")
    proxy.rule = lambda r: (proxies.answer_503 if r.number < 5 else proxies.pass_on)(r)
    assert trialstore.Store(address).experiments() == []


def act_as(monkeypatch, address, without=(), lists_only_its_own=False):
    """A user with the manual's policy, which the server itself enforces."""
    manual = (Path(__file__).parents[3] / "docs/buckets.md").read_text()
    text = manual.partition("```json")[2].partition("```")[0]
    text = text.replace("my-bucket/runs", address.removeprefix("s3://"))
    listing, rest = (policy := json.loads(text.replace("my-bucket", buckets.BUCKET)))["Statement"]
    rest["Action"] = [action for action in rest["Action"] if not action.endswith(without)]
    if lists_only_its_own:
        listing["Condition"] = {"StringLike": {"s3:prefix": f"{address.rpartition('/')[2]}/*"}}
    sts = boto3.client("sts", aws_access_key_id=buckets.KEY, aws_secret_access_key=buckets.SECRET)
    role = {"RoleArn": "arn:minio:does:not:read:this", "RoleSessionName": "user"}
    keys = sts.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])


@pytest.mark.parametrize("lists_only_its_own", [False, True])
def test_the_manuals_permissions_are_enough(address, monkeypatch, tmp_path, lists_only_its_own):
    count(experiment_at(tmp_path / "in").trial("a"), 3)
    act_as(monkeypatch, address, lists_only_its_own=lists_only_its_own)
    cli("copy", tmp_path / "in", address)
    count(experiment_at(address).trial("a"), 4)
    for command in ("ls", "du", "verify", "gc", "stop"):
        assert cli(command, address).out
    act_as(monkeypatch, address, ("PutObject", "DeleteObject", "Upload"), lists_only_its_own)
    assert "complete" in cli("ls", address).out
    cli("copy", address, tmp_path / "out")
    assert counted(experiment_at(tmp_path / "out").trial("a")) == 4


@pytest.mark.parametrize(
    ("action", "verb"), [("GetObject", "read"), ("PutObject", "write"), ("DeleteObject", "delete")]
)
def test_the_manuals_permissions_are_needed(address, monkeypatch, action, verb):
    experiment_at(address)
    act_as(monkeypatch, address, without=action)
    with pytest.raises(PermissionError, match=f"^Cannot {verb} s3://.*s3:{action}"):
        search(never, experiment_at(address), n_trials=1)
    assert f"Cannot {verb}" in cli("stop", address, code=2).err


def test_a_request_that_fails_is_never_taken_for_absence_or_damage(address, proxy):
    status, code = 403, "AccessDenied"
    count(experiment_at(address).trial("a"), 1)
    for part, commands in (("/entries/", ("ls", "du", "gc", "stop")), ("/blobs/", ("verify",))):
        proxy.rule = lambda r, part=part: (
            r.refuse(status, code) if part in r.path else proxies.pass_on(r)
        )
        for command in commands:
            buckets.forget()
            assert code in cli(command, address, code=2).err
    proxy.rule = lambda r: r.refuse(status, code) if "/entries/" in r.path else proxies.pass_on(r)
    buckets.forget()
    with pytest.raises(OSError, match=code):
        trialstore.Store(address).experiments()


def test_without_the_right_to_write_a_store_is_read_but_not_searched(address, proxy):
    count(experiment_at(address).trial("a"), 2)
    buckets.forget()
    proxy.rule = lambda r: (
        proxies.pass_on(r) if r.command in ("GET", "HEAD") else r.refuse(403, "AccessDenied")
    )
    experiment = experiment_at(address)
    assert counted(experiment.trial("a")) == 2 and "complete" in cli("ls", address).out
    for write in (
        lambda: search(never, experiment, n_trials=1),
        lambda: experiment_at(address + "2"),
    ):
        with pytest.raises(PermissionError, match=r"Cannot write s3://.*s3:PutObject"):
            write()


@pytest.mark.parametrize("status", [200, 501])
def test_a_server_without_conditional_writes_is_refused(address, proxy, status):
    count((old := experiment_at(address)).trial("a"), 1)
    buckets.forget()

    def ignore(request):
        if "If-None-Match" not in request.headers:
            proxies.pass_on(request)
        elif status == 501:
            request.refuse(501, "NotImplemented")
        else:
            request.answer(200, [("ETag", '"0"'), ("Content-Length", 0)], b"")

    proxy.rule = ignore
    for write in (lambda: trialstore.Store(address + "2"), lambda: search(never, old, n_trials=1)):
        with pytest.raises(MisuseError, match="does not honour conditional writes"):
            write()
    assert buckets.objects(address + "2") == {}


def test_a_server_whose_conditional_writes_are_not_atomic_is_refused(address, proxy):
    both_have_looked = threading.Barrier(2, timeout=60)

    def look_and_then_write(request):
        if "If-None-Match" in request.headers and "-probe-" in request.path:
            both_have_looked.wait()
            proxies.pass_on_without(request, ["if-none-match"])
        else:
            proxies.pass_on(request)

    proxy.rule = look_and_then_write
    with pytest.raises(MisuseError, match="are not atomic"):
        trialstore.Store(address)
    assert buckets.keys(address, ".trialstore.json") == []


def test_a_root_that_another_tool_moved_is_not_taken_for_an_empty_one(address, tmp_path):
    marker = trialstore.Store(tmp_path).root / ".trialstore.json"
    on_disk = marker.read_bytes()
    trialstore.Store(address)
    (key,) = buckets.keys(address, marker.name)
    buckets.change(key, lambda data: marker.write_bytes(data) and on_disk)
    for root in (address, tmp_path):
        with pytest.raises(MisuseError, match="trialstore copy"):
            trialstore.Store(root)
    buckets.change(key, lambda _: json.dumps({"format": 3}))
    with pytest.raises(trialstore.FormatVersionError):
        trialstore.Store(address)
    buckets.change(key, lambda _: b"[")
    with pytest.raises(trialstore.CorruptStateError, match="Delete it"):
        trialstore.Store(address)


def test_a_worker_whose_settings_lead_to_no_such_store_says_so(address):
    experiment = experiment_at(address)
    buckets.change(*buckets.keys(address, ".trialstore.json"))
    with pytest.raises(MisuseError, match="no store at s3://"):
        search(never, experiment, n_trials=1)


def test_only_the_retries_that_are_off_can_reach_the_global_rng(address):
    trialstore.Store(address)
    loaded = [m for name, m in sys.modules.items() if name.startswith(("boto", "urllib3.conn"))]
    users = {module.__name__ for module in loaded if vars(module).get("random") is random}
    assert users <= {"botocore.retryhandler", "botocore.retries.standard"}


def test_no_secret_is_pickled_or_stored(address):
    count((experiment := experiment_at(address)).trial(0), 1)
    found = [pickle.dumps((experiment, trialstore.open_study(experiment)))]
    for key in buckets.objects(address):
        found.append(buckets.server().get_object(Bucket=buckets.BUCKET, Key=key)["Body"].read())
    for secret in (buckets.KEY, buckets.SECRET, os.environ["AWS_ENDPOINT_URL"]):
        assert not any(secret.encode() in each for each in found)
