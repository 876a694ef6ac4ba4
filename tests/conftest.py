import os

import pytest

from tests.helpers import buckets, quick
from tests.helpers.back_ends import BACK_ENDS

collect_ignore = ["cluster"]  # `make cluster` names it

# Tests run side by side, and start many processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
buckets.stay_on_the_loopback()


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip tests that start a process or a server"
    )


def pytest_configure(config):
    if config.getoption("--quick"):
        quick.skip_at_any_process_or_server()


@pytest.fixture(params=BACK_ENDS)
def store(request, tmp_path):
    return BACK_ENDS[request.param](tmp_path)
