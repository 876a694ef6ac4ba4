"""Real servers, each as a context that gives two hosts' views of one shared place."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from tests.helpers import buckets
from tests.helpers.processes import wait_until
from tests.torture.mounting import command

HERE = Path(__file__).parent
IN_NFS_GUEST = bool(os.environ.get("TRIALSTORE_TEST_IN_NFS_GUEST"))


@contextmanager
def scratch():
    """Its path is short, as a socket's has to be."""
    folder = Path(tempfile.mkdtemp(prefix="trialstore-"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def started_by(script):
    with scratch() as folder:
        try:
            subprocess.run([HERE / script, folder], check=True)
            yield folder
        finally:
            subprocess.run([HERE / script, folder, "stop"], check=True)


@contextmanager
def nfs():
    """Only in the guest, which test_nfs.py boots."""
    yield "/mnt/h1", "/mnt/h2"


@contextmanager
def glusterfs():
    with started_by("gluster.sh") as folder:
        yield f"{folder}/h1", f"{folder}/h2"


@contextmanager
def sshfs():
    """Each mount talks to an SFTP server of its own, through a pipe."""
    with scratch() as folder, ExitStack() as stack:
        (folder / "shared").mkdir()
        (folder / "pipe").write_text("#!/bin/sh\nexec /usr/lib/openssh/sftp-server\n")
        (folder / "pipe").chmod(0o755)
        views = f"{folder}/h1", f"{folder}/h2"
        for view in views:
            os.mkdir(view)
            options = f"ssh_command={folder}/pipe,dir_cache=no"
            command("sshfs", "-o", options, f"x:{folder}/shared", view)
            stack.callback(command, "umount", "--lazy", view)
        yield views


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def _s3_server(arguments, port):
    """Start a server, point every client at it, and wait until its bucket takes a write."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    def is_ready():
        assert process.poll() is None, f"{arguments[0]} has ended"
        with suppress(BotoCoreError, ClientError):
            with suppress(client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=buckets.BUCKET)
            return client.put_object(Bucket=buckets.BUCKET, Key="ready", Body=bytes(10_000))

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        mock.patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}"),
        subprocess.Popen(list(map(str, arguments)), **quiet) as process,
    ):
        try:
            client = boto3.Session().client("s3")
            wait_until(is_ready, "the server to start")
            yield (f"s3://{buckets.BUCKET}",) * 2
        finally:
            process.kill()


@contextmanager
def seaweedfs():
    program = os.environ.get("TRIALSTORE_WEED") or shutil.which("weed")
    assert program, "needs SeaweedFS: put conda-forge's weed on PATH, or set TRIALSTORE_WEED"
    parts = ("s3", "master", "volume", "filer")
    flags = [f"-{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = _free_ports(len(flags))
    with scratch() as folder:
        arguments = [program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        arguments += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=40"]
        arguments += ["-s3", "-s3.port.iceberg=0"]
        arguments += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
        with _s3_server(arguments, ports[0]) as views:
            yield views


def moto():
    (port,) = _free_ports(1)
    return _s3_server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port)
