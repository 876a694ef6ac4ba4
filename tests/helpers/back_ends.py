"""Every back end, as a function from a temporary folder to a store."""

import copy
import os
import threading
from contextlib import contextmanager, suppress

import trialstore
from tests.helpers import buckets
from trialstore._backends.memory import MemoryFolder

_inside = threading.local()


def _copy_of(entries):
    if isinstance(entries, dict):
        return {name: _copy_of(entry) for name, entry in entries.items()}
    file = copy.copy(entries)
    file.content = file.content.copy() if isinstance(file.content, bytearray) else file.content
    return file


class Conflicting(MemoryFolder):
    """Drops all that a transaction's first try commits, as an object store does on a conflict."""

    @contextmanager
    def lock(self, name):
        with super().lock(name) as fence:
            _inside.depth = getattr(_inside, "depth", 0) + 1
            try:
                yield fence
            finally:
                _inside.depth -= 1

    def transact(self, name, body):
        is_nested = getattr(_inside, "depth", 0)
        with self.lock(name) as fence:
            if not is_nested:
                with self._memory.mutex:
                    before = _copy_of(self._memory.root)
                    with suppress(Exception):
                        body(fence)
                    self._memory.root = before
            return body(fence)


def _conflicting(folder):
    store = trialstore.Store.in_memory()
    store._folder = Conflicting.new("dict")
    return store


def in_bucket(folder):
    return trialstore.Store(buckets.new_address())


BACK_ENDS = {
    "disk": lambda folder: trialstore.Store(folder / "root"),
    "dict": lambda folder: trialstore.Store.in_memory("dict"),
    "bytes": lambda folder: trialstore.Store.in_memory("bytes"),
    "conflicting": _conflicting,
}
# A bucket is too slow for every test of a store. `make torture` asks for it.
if os.environ.get("TRIALSTORE_TEST_ON_BUCKET"):
    BACK_ENDS = {"bucket": in_bucket}
