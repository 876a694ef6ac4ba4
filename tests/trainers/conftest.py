import gc

import pytest


@pytest.fixture(autouse=True)
def _short_collections():
    """Transformers collects garbage as each training starts, which would take most of the time."""
    gc.freeze()
    yield
    gc.unfreeze()
