import gc
from unittest import mock

import pytest

_OFFLINE = "huggingface_hub.constants.HF_HUB_OFFLINE"

# peft imports it, and as it is imported it would fetch a kernel from the Hub.
with mock.patch(_OFFLINE, True):
    import bitsandbytes  # noqa: F401


@pytest.fixture(autouse=True)
def _short_collections():
    """Transformers collects garbage as each training starts, which would take most of the time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def offline(monkeypatch):
    """The extensions would send telemetry to the Hub, and look their base model up there."""
    monkeypatch.setattr(_OFFLINE, True)
