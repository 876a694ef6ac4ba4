"""The wait in a 10 s step, with 4 and with 64 workers on one bucket at 30 ms a request.

Two cores can't carry boto3 and MinIO for so many. So the workers are real processes that call
`optimize`, and boto3's client is replaced by a folder in memory that answers after a pause.
"""

import io
import multiprocessing
import os
import statistics
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import optuna
import torch
from botocore.exceptions import ClientError

import trialstore
from benchmarks.harness import at_most, ms, settle_heap, show
from tests.helpers import buckets

STEP = 10
STEPS = 3
LATENCY = 0.03
context = multiprocessing.get_context("fork")


def _refuse(status):
    about = {"HTTPStatusCode": status, "HTTPHeaders": {}}
    raise ClientError({"ResponseMetadata": about}, "")


def _request(serve):
    def call(self, Bucket, **arguments):
        time.sleep(self.latency.value / 2)
        try:
            return {"ResponseMetadata": {"HTTPHeaders": {}}, "ETag": "", **serve(self, **arguments)}
        except FileNotFoundError:
            _refuse(404)
        except FileExistsError:
            _refuse(412)
        finally:
            time.sleep(self.latency.value / 2)

    return call


class FolderAsClient:
    exceptions = SimpleNamespace(ClientError=ClientError)

    def __init__(self, folder):
        self.folder = Path(folder)
        self.latency = context.RawValue("d", 0)

    def _about(self, key):
        status = (self.folder / key).stat()
        modified = datetime.fromtimestamp(status.st_mtime, timezone.utc)
        sizes = dict.fromkeys(("Size", "ContentLength"), status.st_size)
        return {"Key": key, "LastModified": modified, "ETag": "", **sizes}

    @_request
    def head_object(self, Key):
        return self._about(Key)

    @_request
    def get_object(self, Key, Range="bytes=0-99999999"):
        first, last = map(int, Range.removeprefix("bytes=").split("-"))
        return {"Body": io.BytesIO((self.folder / Key).read_bytes()[first : last + 1])}

    @_request
    def put_object(self, Key, Body, ContentMD5, IfNoneMatch=None):
        (self.folder / Key).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.folder / os.urandom(8).hex()).write_bytes(Body)
        (os.link if IfNoneMatch else os.replace)(draft, self.folder / Key)
        return {}

    @_request
    def delete_object(self, Key):
        (self.folder / Key).unlink(missing_ok=True)
        return {}

    @_request
    def list_objects_v2(self, Prefix, StartAfter=""):
        keys = sorted(Prefix + path.name for path in (self.folder / Prefix).glob("*"))
        return {"Contents": [self._about(k) for k in keys if k > StartAfter], "IsTruncated": False}


def _work(count, client, started, waits):
    def objective(trial, run):
        run.track(model=torch.nn.Linear(8, 8))
        index = int(run.trial.id)
        ended = None
        for step in run.steps(STEPS + 3):
            if step > 3:
                waits[index * STEPS + step - 4] = time.monotonic() - ended
            if step == 2:  # the timed steps end at random moments, as after a while they do
                started.wait()
                client.latency.value = LATENCY
                time.sleep(STEP * int.from_bytes(os.urandom(2), "little") / 2**16)
            elif 2 < step < STEPS + 3:
                time.sleep(STEP)
            elif step > 2:
                started.wait()
                os._exit(0)
            run.report(-step)
            ended = time.monotonic()

    experiment = trialstore.Store("s3://trials/crowd").experiment("task", "name")
    study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler())
    trialstore.optimize(objective, experiment, n_trials=count, study=study, progress=False)


def waits_with(count):
    started = context.Barrier(count)
    waits = context.RawArray("d", count * STEPS)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        client = FolderAsClient(folder)
        with mock.patch(
            "boto3.Session", lambda **_: SimpleNamespace(client=lambda *a, **k: client)
        ):
            arguments = count, client, started, waits
            workers = [context.Process(target=_work, args=arguments) for _ in range(count)]
            for action in (context.Process.start, context.Process.join):
                list(map(action, workers))
    assert all(waits), "a worker failed"
    return sorted(waits)


def main():
    buckets.stay_on_the_loopback()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    settle_heap()
    waits = {count: waits_with(count) for count in (4, 64)}
    means = {count: statistics.mean(each) for count, each in waits.items()}
    rows = [[n, ms(means[n]), ms(statistics.median(w)), ms(w[-1])] for n, w in waits.items()]
    show("The wait in a 10 s step, in ms.", ["Workers", "Mean", "Median", "Longest"], rows)
    return [at_most("Bucket: mean wait with 64 workers", means[64] / means[4], 2, "that with 4")]
