"""Real child processes for tests, started in milliseconds from a server that has torch loaded."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress

PATIENCE = 120  # only against a hang, and some children run a whole cluster

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "torch._dynamo", "optuna", "trialstore", "pytest"])


def _lead_group(function, args, kwargs):
    os.setsid()
    # The tests may have been started with these ignored: in the background, or under nohup.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    result = function(*args, **kwargs)
    sys.exit(result if isinstance(result, int | str) else 0)


@contextmanager
def child(function, *args, **kwargs):
    """Run a module-level function in a process group of its own, which is killed on the way out."""
    process = context.Process(target=_lead_group, args=(function, args, kwargs))
    process.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def finish(process):
    """Its exit code: negative for a signal."""
    wait_until(lambda: not process.is_alive(), "the child to end")
    return process.exitcode


def call(function, *args, **kwargs):
    with child(function, *args, **kwargs) as process:
        return finish(process)


def wait_until(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return result
