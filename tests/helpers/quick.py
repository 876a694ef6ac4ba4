"""The option --quick, which skips a test at the moment when it would start a process or a server.

So no test needs a mark, and a new test is in the right tier from the start.
"""

import multiprocessing.process
import os
import socket
import subprocess
import sys

import pytest


def _skip(*arguments, **options):
    pytest.skip("It starts a process or a server.")


def _is_called_by_a_test():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"] == "subprocess":
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("tests.")


def skip_at_any_process_or_server():
    start_program = subprocess.Popen.__init__

    def start_unless_for_a_test(*arguments, **options):
        # trialstore asks git for the commit, and libraries ask small programs about the machine.
        if _is_called_by_a_test():
            _skip()
        start_program(*arguments, **options)

    subprocess.Popen.__init__ = start_unless_for_a_test
    multiprocessing.process.BaseProcess.start = _skip
    os.fork = _skip
    socket.socket.listen = _skip
