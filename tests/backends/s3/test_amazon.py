"""What Amazon S3 does and MinIO does not: throttling, expiring tokens and demands for headers."""

import json
import sys

import pytest
import torch

import trialstore
from tests.helpers import buckets
from tests.helpers import proxy as proxies
from tests.helpers.training import count, counted, experiment_at
from trialstore import MisuseError


def train(address, in_step_two):
    trial = experiment_at(address).trial(0)
    with trial.run() as run:
        run.track(model=torch.nn.Linear(2, 1))
        for step in run.steps(3):
            if step == 2:
                in_step_two()
    return trial


def refusing(proxy, refusal_of):
    """Have the proxy answer with ``refusal_of(request)``, a status and a code, if there is one."""

    def rule(request):
        refusal = refusal_of(request)
        request.refuse(*refusal) if refusal else proxies.pass_on(request)

    proxy.rule = rule


@pytest.mark.parametrize(
    "fault",
    [
        (503, "SlowDown"),
        (400, "RequestTimeout"),
        (400, "ThrottlingException"),
        (403, "RequestLimitExceeded"),
    ],
)
def test_a_throttled_write_is_tried_again_whatever_its_status(address, proxy, fault):
    faults = []
    refusing(proxy, lambda request: request.command == "PUT" and faults and faults.pop())
    assert train(address, lambda: faults.extend([fault] * 2)).status == "complete"
    assert not faults


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def renew(tmp_path, monkeypatch, no_keys, proxy):
    """Keys are in a file. The server says that they have expired, until boto3 reads that again."""
    import boto3

    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    sts = boto3.client(
        "sts",
        endpoint_url=buckets.endpoint(),
        aws_access_key_id=buckets.KEY,
        aws_secret_access_key=buckets.SECRET,
    )
    role = {"RoleArn": "arn:minio:does:not:read:this", "RoleSessionName": "user"}
    keys = sts.assume_role(**role)["Credentials"]
    file.write_text(
        f"[default]\naws_access_key_id={keys['AccessKeyId']}\n"
        f"aws_secret_access_key={keys['SecretAccessKey']}\n"
        f"aws_session_token={keys['SessionToken']}\n"
    )

    def renew(has_new_keys=True):
        if has_new_keys:
            file.write_text(
                f"[default]\naws_access_key_id={buckets.KEY}\n"
                f"aws_secret_access_key={buckets.SECRET}\n"
            )
        old = keys["AccessKeyId"]
        refusing(proxy, lambda r: old in r.headers["Authorization"] and (400, "ExpiredToken"))

    return renew


def test_a_trial_outlives_its_token_if_a_new_one_is_there(address, renew):
    assert train(address, renew).status == "complete"


def test_a_head_request_outlives_its_token_although_its_answer_has_no_code(address, renew):
    storage = trialstore.FileStateStorage(address)
    storage.write("a", "text")
    renew()
    assert storage.read("a") == "text"


def test_an_expired_token_without_a_new_one_is_named(address, renew):
    trialstore.Store(address)
    renew(has_new_keys=False)
    with pytest.raises(PermissionError, match=r"not accepted \(ExpiredToken\)"):
        trialstore.Store(address)


def test_a_source_of_credentials_that_fails_once_is_asked_again(
    address, tmp_path, monkeypatch, no_keys
):
    keys = {"Version": 1, "AccessKeyId": buckets.KEY, "SecretAccessKey": buckets.SECRET}
    (tmp_path / "keys.py").write_text(
        "import os, sys\n"
        f"if not os.path.exists({str(tmp_path / 'asked')!r}):\n"
        f"    os.mkdir({str(tmp_path / 'asked')!r})\n"
        "    sys.exit(1)\n"
        f"print({json.dumps(keys)!r})\n"
    )
    config = tmp_path / "config"
    config.write_text(f"[default]\ncredential_process = {sys.executable} {tmp_path}/keys.py\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    assert trialstore.Store(address).experiments() == []
    assert (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({"ENCRYPTION": " aes256 "}, {"x-amz-server-side-encryption": "AES256"}),
        (
            {"KMS_KEY": "alias/runs", "REQUESTER_PAYS": "True"},
            {
                "x-amz-server-side-encryption": "aws:kms",
                "x-amz-server-side-encryption-aws-kms-key-id": "alias/runs",
                "x-amz-request-payer": "requester",
            },
        ),
    ],
)
def test_a_bucket_that_demands_headers_gets_them_where_they_belong(
    address, proxy, monkeypatch, settings, headers
):
    def rule(request):
        begins_an_object = request.path.endswith("?uploads") or (
            request.command == "PUT" and "uploadId" not in request.path
        )
        wanted = {k: v for k, v in headers.items() if begins_an_object or "payer" in k}
        if {k: request.headers[k] for k in headers if k in request.headers} != wanted:
            request.refuse(403, "AccessDenied")
        else:
            proxies.pass_on_without(request, headers)  # MinIO has no keys to encrypt with

    proxy.rule = rule
    with pytest.raises(PermissionError, match="TRIALSTORE_S3_ENCRYPTION"):
        trialstore.Store(address)
    for name, value in settings.items():
        monkeypatch.setenv(f"TRIALSTORE_S3_{name}", value)
    trial = experiment_at(address).trial(0)
    count(trial, 2)
    trial.storage.save("in parts", torch.ones(2**21))
    assert counted(trial) == 2 and trial.storage.load("in parts").all()


@pytest.mark.parametrize(
    "settings",
    [{"ENCRYPTION": "yes"}, {"ENCRYPTION": "AES256", "KMS_KEY": "a"}, {"REQUESTER_PAYS": "me"}],
)
def test_a_bad_setting_is_named(monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"TRIALSTORE_S3_{name}", value)
    with pytest.raises(MisuseError, match=f"TRIALSTORE_S3_{next(iter(settings))}"):
        trialstore.Store("s3://trials/runs")


def test_boto3s_setting_for_checksums_is_honoured(address, proxy, monkeypatch):
    """A bucket with Object Lock demands one."""
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    refusing(
        proxy,
        lambda r: (
            r.command == "PUT"
            and "x-amz-checksum-crc32" not in r.headers
            and (400, "InvalidRequest")
        ),
    )
    trial = experiment_at(address).trial(0)
    count(trial, 1)
    assert counted(trial) == 1
