"""Keep a request that the network has delayed from undoing a later write of the same key.

Not every server can make a deletion, or the end of an upload in parts, conditional. But each
refuses a signature that has expired. So such a request is signed to last a few seconds, and its
caller outwaits any try that got no answer.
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
_OPERATIONS = ("DeleteObject", "CompleteMultipartUpload")


class _Tries(NamedTuple):
    """The tries of one request."""

    server_time: Callable[[], float]
    check: Callable[[], None]
    expiries: list[float]  # by the server's clock


_under_way: ContextVar[_Tries | None] = ContextVar("tries", default=None)


def prepare(client: Any) -> None:
    """Let `request` decide how boto3's client signs."""
    for operation in _OPERATIONS:
        client.meta.events.register(f"choose-signer.s3.{operation}", _choose_signer)
        client.meta.events.register(f"before-sign.s3.{operation}", _sign_with_expiry)


@contextmanager
def request(server_time: Callable[[], float], check: Callable[[], None]) -> Iterator[None]:
    """Wrap one request and its retries. Once the block has ended, none of them can take effect.

    `check` is called once each try is signed, and may raise. So a process that freezes after a
    check can only send a request that has expired.
    """
    expiries: list[float] = []
    token = _under_way.set(_Tries(server_time, check, expiries))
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


def _sign_with_expiry(
    request: Any, request_signer: Any, signature_version: Any, operation_name: str, **_: Any
) -> None:
    from botocore import UNSIGNED

    tries = _under_way.get()
    if tries is None or signature_version is not UNSIGNED:
        return
    # The signature has this host's time, which the server compares with its own.
    lifetime = max(1, math.ceil(tries.server_time() + _LIFETIME - time.time()))
    body = request.data
    request.data = b""  # S3 leaves it unsigned, and boto3 would move it into the address
    request_signer.sign(operation_name, request, signing_type="presign-url", expires_in=lifetime)
    request.data = body
    expiry = time.time() + lifetime + 1  # a server may compare whole seconds
    tries.check()
    tries.expiries.append(expiry)
