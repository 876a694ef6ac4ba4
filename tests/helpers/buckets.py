"""A real S3 server on the loopback, and settings that keep every client there."""

import atexit
import ctypes
import functools
import multiprocessing.util
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import suppress

import pytest

from tests.helpers.processes import wait_until
from trialstore._backends.s3 import volume

BUCKET = "trials"
KEY, SECRET = "made-up-key", "made-up-secret"
NO_SERVER = (
    "needs MinIO: run `micromamba create -p DIR -c conda-forge minio-server`, then put DIR/bin on "
    "PATH or set TRIALSTORE_MINIO=DIR/bin/minio"
)


def stay_on_the_loopback():
    """Call it before any child starts. They inherit the port that `server` will listen on."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint(),
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    )


@functools.cache
def _reserved():
    """Bound and not listening, so that nothing else is given the port before the server starts."""
    reserved = socket.socket()
    atexit.register(reserved.close)
    reserved.bind(("127.0.0.1", 0))
    return reserved, reserved.getsockname()[1]


def port():
    return _reserved()[1]


def endpoint():
    return f"http://127.0.0.1:{port()}"


def program():
    """One that is named has to be there, so CI can't skip."""
    return os.environ.get("TRIALSTORE_MINIO") or shutil.which("minio")


def _die_with_parent():
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _stop(process, data):
    process.kill(), process.wait()
    shutil.rmtree(data)


def _is_ready():
    with suppress(OSError), urllib.request.urlopen(f"{endpoint()}/minio/health/cluster", timeout=5):
        return True


@functools.cache
def server():
    """Start it at its first use, for the rest of this process. Returns a boto3 client of it."""
    import boto3

    if program() is None:
        pytest.skip(NO_SERVER)
    data = tempfile.mkdtemp(prefix="trialstore-minio-")
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    _reserved()[0].close()
    process = subprocess.Popen(
        [program(), "server", f"{data}/drive", "--address", f"127.0.0.1:{port()}", "--quiet"],
        env={"HOME": data, **{f"MINIO_{name}": value for name, value in settings.items()}},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=_die_with_parent,
    )
    # Unlike atexit, this also runs at the end of a child of multiprocessing.
    multiprocessing.util.Finalize(None, _stop, (process, data), exitpriority=0)
    wait_until(lambda: process.poll() is not None or _is_ready(), "MinIO to start")
    client = boto3.Session().client(
        "s3", endpoint_url=endpoint(), aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    client.create_bucket(Bucket=BUCKET)
    return client


def new_address():
    server()
    return f"s3://{BUCKET}/{os.urandom(4).hex()}"


def objects(address):
    """The size of each object under it, by its whole key."""
    prefix = address.removeprefix(f"s3://{BUCKET}/") + "/"
    pages = server().get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}


def keys(address, part):
    return sorted(key for key in objects(address) if part in key)


def change(key, how=None):
    """Replace an object's bytes by ``how(bytes)``, or delete it."""
    if how is None:
        server().delete_object(Bucket=BUCKET, Key=key)
    else:
        data = server().get_object(Bucket=BUCKET, Key=key)["Body"].read()
        server().put_object(Bucket=BUCKET, Key=key, Body=how(data))


def forget():
    """What is opened next is read from the bucket, as by a new process."""
    volume._volumes.clear()
