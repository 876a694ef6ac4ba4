"""Keep a deletion that the network has delayed from removing a later object of the same key.

Not every server can make a deletion conditional, but each refuses a signature that has expired. So
a deletion is signed to last a few seconds, and its caller outwaits any try that got no answer.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

EXPIRED = "Request has expired"  # the message of a server's refusal
_LIFETIME = 5.0  # seconds


class _Deletion(NamedTuple):
    """One deletion, with all its tries."""

    server_time: Callable[[], float]
    expiries: list[float]  # for each try, by the server's clock


_under_way: ContextVar[_Deletion | None] = ContextVar("deletion", default=None)


def prepare(client: Any) -> None:
    """Let `deletion` decide how boto3's client signs."""
    client.meta.events.register("choose-signer.s3.DeleteObject", _choose_signer)
    client.meta.events.register("before-sign.s3.DeleteObject", _sign_with_expiry)


@contextmanager
def deletion(server_time: Callable[[], float]) -> Iterator[None]:
    """Wrap one deletion and its retries. Once the block has ended, none of them can take effect."""
    expiries: list[float] = []
    token = _under_way.set(_Deletion(server_time, expiries))
    try:
        yield
        del expiries[-1:]  # that try was answered
    finally:
        _under_way.reset(token)
        time.sleep(max(0, max(expiries, default=0) - server_time()))


def _choose_signer(signature_version: Any, **_: Any) -> Any:
    """Turn off the usual signature, which lasts 15 minutes. Only one in the address can expire."""
    from botocore import UNSIGNED

    if _under_way.get() is None or signature_version is UNSIGNED:
        return None
    return "s3v4-query" if signature_version.endswith("-query") else UNSIGNED


def _sign_with_expiry(request: Any, request_signer: Any, signature_version: Any, **_: Any) -> None:
    from botocore import UNSIGNED

    under_way = _under_way.get()
    if under_way is None or signature_version is not UNSIGNED:
        return
    # The signature has this host's time, which the server compares with its own.
    lifetime = max(1, math.ceil(under_way.server_time() + _LIFETIME - time.time()))
    request_signer.sign("DeleteObject", request, signing_type="presign-url", expires_in=lifetime)
    under_way.expiries.append(time.time() + lifetime + 1)  # a server may compare whole seconds
