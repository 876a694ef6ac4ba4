import os

import pytest

import trialstore

# Tests run side by side, and start many processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(params=["disk", "dict", "bytes"])
def store(request, tmp_path):
    if request.param == "disk":
        return trialstore.Store(tmp_path / "root")
    return trialstore.Store.in_memory(request.param)
