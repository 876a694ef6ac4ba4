import pytest

from tests.helpers import buckets
from tests.helpers import proxy as proxies


@pytest.fixture
def address():
    return buckets.new_address()


@pytest.fixture(scope="package")
def _proxy():
    with proxies.running() as proxy:
        yield proxy


@pytest.fixture
def proxy(_proxy):
    """Stores that the test opens go through it."""
    _proxy.rule = proxies.pass_on
    _proxy.seen.clear()
    with _proxy.in_use():
        yield _proxy
    _proxy.rule = proxies.pass_on
