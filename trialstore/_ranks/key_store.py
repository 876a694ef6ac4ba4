"""The process group's key-value store, with an end to every call.

A TCPStore waits for ever on a server that is frozen, or whose host has vanished. So the calls are
made on a thread, which can be left behind.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from trialstore._errors import RankError

_LINGER = 1.0  # not for ever: a script that joins every thread would hang


class KeyStore:
    """The process group's key-value store. Once one call has failed, all raise RankError."""

    def __init__(self, store: Any, seconds: float) -> None:
        self._store = store
        self._seconds = seconds
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._mutex = threading.Lock()
        self._is_served = False
        self._fault: str | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._store, name))

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self._fault is None:
            future: Future[Any] = Future()
            with self._mutex:
                self._calls.put((partial(method, *arguments), future))
                if not self._is_served:
                    threading.Thread(
                        target=self._serve, name="trialstore-ranks", daemon=True
                    ).start()
                    self._is_served = True
            if not wait([future], self._seconds).done:
                self._fault = f"no answer for {self._seconds:g} s, the process group's timeout"
            elif (error := future.exception()) is not None:
                self._fault = str(error).strip().partition("\n")[0]
            else:
                return future.result()
        raise RankError(
            f"The process group's store is lost ({self._fault}), so rank 0 or the launcher has "
            "ended or hangs. Start the job again to resume."
        )

    def _serve(self) -> None:
        while True:
            try:
                call, future = self._calls.get(timeout=_LINGER)
            except Empty:
                with self._mutex:
                    if self._calls.empty():
                        self._is_served = False
                        return
                continue
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
