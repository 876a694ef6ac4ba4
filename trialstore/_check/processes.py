"""A fresh process for each entry of a check.

Importing torch takes longer than a small model's steps. So two servers import the frameworks, and
nothing of the user's, and take turns to fork. Two, so that entries differ in their hash seeds.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any

import cloudpickle
import torch
from joblib.externals.loky.backend import get_context

from trialstore._check import entry
from trialstore._check.entry import Job, Training
from trialstore._errors import MisuseError, TrialStoreError
from trialstore._search.objective import Objective
from trialstore._search.workers import children

_SLOW_TO_IMPORT = ("lightning", "pytorch_lightning", "transformers.modeling_utils", "accelerate")
_PATIENCE = 5.0


class Processes:
    """Runs each entry of one check in a fresh process."""

    def __init__(self, objective: Objective) -> None:
        self._objective = _pickled(objective)
        # An import may touch a device's driver, which then fails in a forked process.
        devices = torch.cuda.device_count() + torch.xpu.device_count()
        self._forks = sys.platform == "linux" and not devices
        self._servers: list[tuple[Any, Any]] = []

    def _start(self) -> None:
        context = get_context("loky")
        ours, theirs = context.Pipe()
        method = multiprocessing.get_start_method(allow_none=True)
        # An optimizer imports the first as it is built.
        imports = ["torch._dynamo", *(name for name in _SLOW_TO_IMPORT if name in sys.modules)]
        arguments = theirs, self._objective, None if method == "loky" else method
        process = context.Process(target=_serve, args=(*arguments, imports, self._forks))
        with theirs:
            process.start()
        self._servers.append((process, ours))

    def run(self, job: Job) -> Training:
        while len(self._servers) < 2:
            self._start()
        process, pipe = self._servers[0]
        message = _pickled(job)
        answer = None
        with suppress(EOFError, OSError):
            pipe.send_bytes(message)
            # Not for ever: a dead process's own children may keep its pipe open.
            while not pipe.poll(0.1) and children.is_running(process):
                pass
            answer = pickle.loads(pipe.recv_bytes()) if pipe.poll() else None
        if not isinstance(answer, Training):
            how = children.end(process, _PATIENCE) if answer is None else f"exit code {answer}"
            raise TrialStoreError(
                f"The objective's process ended with {how}. Run the objective by itself to find "
                "out why."
            )
        self._servers.reverse()
        if not self._forks:
            process.join(_PATIENCE)  # so that its memory, on a device too, is free for the next
            _end(*self._servers.pop())
        return answer

    def close(self) -> None:
        while self._servers:
            _end(*self._servers.pop())


def _end(process: Any, pipe: Any) -> None:
    pipe.close()
    children.send(process, signal.SIGTERM)
    children.end(process, _PATIENCE)


def _pickled(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise MisuseError(
            "The objective and params must be pickled for fresh processes, and that failed: "
            f"{error}. Make what can't be pickled inside the objective."
        ) from error


def _serve(pipe: Any, objective: bytes, start_method: Any, imports: list[str], forks: bool) -> None:
    def stop(*_: object) -> None:
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller gets it too, and ends us
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, we'd see no exit
    # Or a DataLoader would start its workers the way that this process was started.
    multiprocessing.set_start_method(start_method, force=True)
    for name in imports:
        importlib.import_module(name)
    with suppress(EOFError, OSError):  # the caller has gone
        while forks:
            ours, theirs = multiprocessing.Pipe(duplex=False)
            arguments = theirs, objective, pipe.recv_bytes()
            child = multiprocessing.get_context("fork").Process(target=_answer, args=arguments)
            with ours, theirs:
                child.start()
                while not ours.poll(0.05) and child.is_alive():
                    pass
                answer = ours.recv_bytes() if ours.poll() else None
            child.join(_PATIENCE)
            child.kill()  # a thread of the objective's can't keep it
            pipe.send_bytes(answer or pickle.dumps(child.exitcode))
        _answer(pipe, objective, pipe.recv_bytes())


def _answer(pipe: Any, objective: bytes, job: bytes) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    pipe.send_bytes(cloudpickle.dumps(entry.enter(pickle.loads(objective), pickle.loads(job))))
