"""What the trials share: their figures, cheap child processes, and a hook on file-system calls."""

import builtins
import fcntl
import multiprocessing
import os
import random
import signal
import threading
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import optuna
import torch

import trialstore
from trialstore._backends import tokens

# Children are forked from the trial's own process, which has already done their imports.
context = multiprocessing.get_context("fork")


class Loss(Exception):
    """A broken promise. The first argument is its kind, by which losses are counted."""


def require(condition, kind, detail=""):
    if not condition:
        raise Loss(kind, detail)


@dataclass
class Row:
    """`role` is "ours", which must lose nothing, "control", which must lose, or "peer"."""

    fault: str
    subject: str
    role: str = "ours"
    runs: int = 0
    losses: Counter = field(default_factory=Counter)
    details: list = field(default_factory=list)
    note: str = ""

    @contextmanager
    def judging(self, case=""):
        """Count one run. Any error in the block is a loss."""
        self.runs += 1
        try:
            yield
        except Exception as error:
            self.losses[error.args[0] if isinstance(error, Loss) else "unloadable"] += 1
            self.details.append(f"{case}: {error!r}")

    @property
    def passed(self):
        if self.role == "peer":
            return True
        return self.runs > 0 and bool(self.losses) == (self.role == "control")


def scaled(count, scale):
    return max(1, round(count * scale))


def generator(seed, *labels):
    """A stream of its own for each row, so that one can be repeated alone."""
    return random.Random(repr((seed, *labels)))


def prepare():
    torch.set_num_threads(1)  # a forked child would hang on its parent's thread pool
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("error", trialstore.TrialStoreWarning)


@contextmanager
def forked(function, *args):
    process = context.Process(target=function, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_for_stop(process):
    """Until each of its threads is stopped. False if it ended instead."""
    events = os.WSTOPPED | os.WEXITED | os.WNOWAIT
    return os.waitid(os.P_PID, process.pid, events).si_code == os.CLD_STOPPED


def freeze_self():
    signal.raise_signal(signal.SIGSTOP)


def move_to_host(name):
    """From now on, only its leases tell other processes whether this one lives."""
    system, _, *rest = os.uname()
    os.uname = lambda: os.uname_result((system, name, *rest))
    tokens._identity.cache_clear()


ALLOCATING = {"create", "mkdir", "link", "write", "pwrite", "fsync"}
CHANGING = ALLOCATING | {"rename", "replace", "unlink", "rmdir", "ftruncate"}
_OTHERS = {"open", "close", "stat", "lstat", "fstat", "listdir", "scandir", "preadv", "utime"}


@contextmanager
def intercepting(folder, hook):
    """Call ``hook(name, path)`` before each file-system call within `folder`, on any thread."""

    def wrap(name, real):
        def call(target, *args, **kwargs):
            where = kwargs.get("dir_fd") or target
            path = os.readlink(f"/proc/self/fd/{where}") if isinstance(where, int) else str(where)
            # Renewals come at no fixed place in the order of calls.
            if path.startswith(str(folder)) and "lease" not in threading.current_thread().name:
                how = args[0] if name == "open" and args else 0
                creates = "x" in how if isinstance(how, str) else how & os.O_CREAT
                try:
                    hook("create" if creates else name, path)
                except OSError as error:
                    if not isinstance(target, int):
                        error.filename = target
                    if name == "close":  # it frees the descriptor even when it fails
                        real(target)
                    raise
            return real(target, *args, **kwargs)

        return call

    calls = [(os, name) for name in (CHANGING | _OTHERS) - {"create"}]
    with ExitStack() as stack:
        for module, name in [*calls, (fcntl, "flock"), (builtins, "open")]:
            stack.enter_context(mock.patch.object(module, name, wrap(name, getattr(module, name))))
        yield
