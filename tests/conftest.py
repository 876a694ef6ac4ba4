import os

import pytest

from tests.helpers import buckets
from tests.helpers.back_ends import BACK_ENDS

collect_ignore = ["cluster"]  # `make cluster` names it

# Tests run side by side, and start many processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
buckets.stay_on_the_loopback()


@pytest.fixture(params=BACK_ENDS)
def store(request, tmp_path):
    return BACK_ENDS[request.param](tmp_path)
