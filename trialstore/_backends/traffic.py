"""Tell the command line of the bytes that move to and from a server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Watcher = Callable[[int, int], None]

_watchers: list[Watcher] = []


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Call ``watcher(sent, received)``, from any thread, as each request of this process ends."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def note(sent: int = 0, received: int = 0) -> None:
    """Tell the watchers of one request's bytes."""
    for watcher in _watchers[:]:
        watcher(sent, received)
