"""Requests to a bucket, with our own retries and errors.

boto3's retries are off: they draw from the global `random`, which belongs to the trial.
"""

from __future__ import annotations

import errno
import io
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar

from trialstore._backends import traffic
from trialstore._errors import BucketAccessError, BucketError, MisuseError, plain
from trialstore._signals import protected_once

T = TypeVar("T")

_THREADS = 16
_THREAD_NAME = "trialstore-bucket"
_LEAST_TRIES = 4
_LARGEST_AT_ONCE = 256 << 10
_LONGEST_PAUSE = 2.0
_TRANSIENT = {"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_UNKNOWN_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken"}
_EXPECTED = (404, 412, 416)
_VERBS = {"get": "read", "head": "read", "list": "list", "delete": "delete"}
IGNORES_CONDITIONS = (
    "its server does not honour conditional writes (If-None-Match), so two workers could "
    "overwrite each other. Use one that does, such as Amazon S3 or a recent MinIO"
)

jitter = random.SystemRandom().uniform


class Object(NamedTuple):
    key: str  # a folder's ends in a slash
    size: int = 0
    modified: float = 0
    etag: str = ""


class Refusal(BucketError):
    """An answer that the caller may expect: no such key, a failed condition, or no such range."""

    status = 0


class _Connection:
    """boto3's client, and what is known of its server."""

    def __init__(self) -> None:
        try:
            import boto3
            import botocore.config
            import botocore.credentials
            import botocore.session
            import botocore.utils
        except ImportError as error:
            raise MisuseError(
                f"A bucket needs boto3 ({error}). Install it with: pip install 'trialstore[s3]'"
            ) from None
        # They too draw a pause, when credentials can't be renewed, and no setting stops that.
        for module in (botocore.credentials, botocore.utils):
            vars(module)["random"] = random.SystemRandom()
        retries: Any = {"mode": "standard", "total_max_attempts": 1}
        session = botocore.session.get_session()
        # As the default, so that it also holds for the clients that fetch credentials.
        session.set_default_client_config(botocore.config.Config(retries=retries))
        config = botocore.config.Config(
            connect_timeout=10,
            read_timeout=20,  # so that a heartbeat that hangs is repeated within the lease
            max_pool_connections=2 * _THREADS,
            # A body is signed by its SHA-256, and many servers refuse the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self.client = boto3.Session(botocore_session=session).client("s3", config=config)
        self.has_answered = False
        self.failing_since: float | None = None
        self.clock = time.time() - time.monotonic()  # the server's, less our monotonic one

    def note_answer(self, reply: Any, sent: float) -> None:
        self.has_answered = True
        self.failing_since = None
        stamp = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        date = parsedate_to_datetime(stamp).timestamp() if stamp else time.time()
        # The date is in whole seconds, and of some moment between the request and now.
        self.clock = min(max(self.clock, date - time.monotonic()), date + 1 - sent)


@cache
def _connection(settings: int, pid: int) -> _Connection:
    return _Connection()


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, _THREAD_NAME)


def start(request: Callable[..., T], *arguments: Any) -> Future[T]:
    """On another thread. `request` must not wait for one that is started so."""
    try:
        return _pool(os.getpid()).submit(request, *arguments)
    except RuntimeError:  # the interpreter is exiting, and a background save is not yet done
        done = Future[T]()
        done.set_result(request(*arguments))
        return done


def is_started() -> bool:
    """Whether this is one of the threads of `start`."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


def for_each(request: Callable[[Any], T], items: list[Any]) -> list[T]:
    if len(items) == 1:
        return [request(items[0])]
    return [future.result() for future in [start(request, item) for item in items]]


class Bucket:
    """A request is tried for `patience` seconds. A pickle holds only that and the name."""

    def __init__(self, name: str, patience: float) -> None:
        self.name = name
        self.patience = patience
        # Other settings may mean another server, of which nothing is known yet.
        self.settings = hash(frozenset(i for i in os.environ.items() if i[0].startswith("AWS_")))

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name, self.patience)

    def address(self, key: str) -> str:
        return f"s3://{self.name}/{key}".rstrip("/")

    def now(self) -> float:
        """By the server's clock, the one that all hosts share. It may be a second behind."""
        return time.monotonic() + _connection(self.settings, os.getpid()).clock

    def call(self, operation: str, **arguments: Any) -> Any:
        """One request that is safe to repeat. Its `Body` is a BytesIO, and a reply's is read."""
        address = self.address(arguments.get("Key", arguments.get("Prefix", "")))
        what = f"Cannot {_VERBS.get(operation.partition('_')[0], 'write')} {address}"
        try:
            with protected_once():  # a signal's handler may make requests too
                connection = _connection(self.settings, os.getpid())
        except MisuseError:
            raise
        except Exception as error:
            raise MisuseError(f"{what}: boto3's configuration is wrong: {error}") from None
        began = time.monotonic()
        tries = 0
        while True:
            try:
                with protected_once():
                    return self._try(connection, operation, arguments)
            except Exception as error:
                fault = _transient_fault(error, what, self.name)
            # An outage counts from its start, or each step of a clean-up would wait as long again.
            connection.failing_since = since = connection.failing_since or time.monotonic()
            waited = time.monotonic() - min(began, since)
            tries = tries + 1
            if tries >= _LEAST_TRIES and (waited > self.patience or not connection.has_answered):
                server = connection.client.meta.endpoint_url.rpartition("@")[2]
                raise BucketError(errno.EIO, f"{what}: {server} failed {tries} times ({fault}).")
            time.sleep(jitter(0.5, 1) * min(0.02 * 2 ** min(tries, 10), _LONGEST_PAUSE))

    def _try(self, connection: _Connection, operation: str, arguments: dict[str, Any]) -> Any:
        sent = time.monotonic()
        size = 0
        if (body := arguments.get("Body")) is not None:
            size = body.seek(0, io.SEEK_END)
            body.seek(0)
            # Before it sends a file, boto3 asks for leave, which takes a round trip. But a
            # bytearray must go out whole within the timeout, which a slow link would never meet.
            if size <= _LARGEST_AT_ONCE:
                arguments = {**arguments, "Body": bytearray(body.read())}
        try:
            reply = getattr(connection.client, operation)(Bucket=self.name, **arguments)
        except connection.client.exceptions.ClientError as error:
            connection.has_answered = True
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in _EXPECTED:
                connection.note_answer(error.response, sent)
            raise
        if "Body" in reply:
            reply["Body"] = reply["Body"].read()
        connection.note_answer(reply, sent)
        traffic.note(size, len(reply.get("Body", b"")))
        return reply

    def get(self, key: str, **conditions: str) -> tuple[bytes, str] | None:
        """Its bytes and its ETag, or None if it is absent."""
        try:
            reply = self.call("get_object", Key=key, **conditions)
        except Refusal as refusal:
            return (b"", "") if refusal.status == 416 else None
        return reply["Body"], reply["ETag"]

    def head(self, key: str) -> Object | None:
        try:
            reply = self.call("head_object", Key=key)
        except Refusal:
            return None
        return Object(key, reply["ContentLength"], reply["LastModified"].timestamp(), reply["ETag"])

    def put(self, key: str, data: bytes | io.BytesIO, **conditions: str) -> str:
        body = io.BytesIO(data) if isinstance(data, bytes) else data
        return str(self.call("put_object", Key=key, Body=body, **conditions)["ETag"])

    def create(self, key: str, data: bytes) -> str | None:
        """Its ETag, or None if it exists: perhaps from a try of ours whose reply was lost."""
        try:
            return self.put(key, data, IfNoneMatch="*")
        except Refusal as refusal:
            if refusal.status != 412:
                raise
            return None

    def delete(self, key: str) -> None:
        self.call("delete_object", Key=key)

    def objects(self, prefix: str, **options: Any) -> Iterator[Object]:
        """A page is fetched only when it is reached."""
        while True:
            page = self.call("list_objects_v2", Prefix=prefix, **options)
            for each in page.get("Contents", ()):
                modified = each["LastModified"].timestamp()
                yield Object(each["Key"], each["Size"], modified, each["ETag"])
            yield from (Object(each["Prefix"]) for each in page.get("CommonPrefixes", ()))
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def check_writes(self, key: str) -> None:
        """Refuse a server that lets `key` be created twice, and a user who could free nothing."""
        if self.create(key, b"") is not None and self.create(key, b"") is not None:
            self.delete(key)
            raise MisuseError(f"Cannot keep a store in s3://{self.name}: {IGNORES_CONDITIONS}.")
        self.delete(f"{key}-absent")


def _transient_fault(error: Exception, what: str, bucket: str) -> str:
    """What to call a fault that may pass. Any other is raised, without the request's details."""
    from botocore import exceptions
    from botocore.parsers import ResponseParserError

    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        about = error.response
        code, message = (str(about.get("Error", {}).get(key, "")) for key in ("Code", "Message"))
        said = plain(f"{code}: {message:.200}".rstrip(". :"))
        if status == 501:
            raise MisuseError(f"{what}: {IGNORES_CONDITIONS} ({said}).") from None
        # A 409 is for two conditional writes at once, and S3 asks for another try.
        if status >= 500 or status in (408, 409, 429) or code in _TRANSIENT:
            return said
        raise _refusal(status, code, f"{what}: ", said, bucket) from None
    if isinstance(error, exceptions.HTTPClientError) and "Invalid header value" in str(error):
        raise _bad_credentials(f"{what}: the credentials hold a line break.") from None
    if isinstance(error, exceptions.SSLError):
        return plain(str(error.kwargs["error"]))
    broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    if isinstance(error, (*broken, exceptions.CredentialRetrievalError, ResponseParserError)):
        return type(error).__name__
    if isinstance(error, exceptions.NoCredentialsError):
        raise _bad_credentials(
            f"{what}: boto3 found no credentials. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give this machine a role."
        ) from None
    if isinstance(error, exceptions.ParamValidationError):
        raise MisuseError(f"{what}: {bucket!r} is not a bucket's name.") from None
    if isinstance(error, UnicodeEncodeError):
        raise MisuseError(f"{plain(what)}: a name in a bucket must be UTF-8.") from None
    if isinstance(error, exceptions.BotoCoreError):
        raise BucketError(errno.EIO, f"{what}: {error}") from None
    if type(error).__module__.startswith("urllib3"):  # boto3 passes some on, as a body is read
        return type(error).__name__
    raise error


def _bad_credentials(message: str) -> BucketAccessError:
    _connection.cache_clear()  # so that a notebook sees them once they are mended
    return BucketAccessError(errno.EPERM, message)


def _refusal(status: int, code: str, what: str, said: str, bucket: str) -> Exception:
    if code == "NoSuchBucket":
        way_out = "Create it, or check its name and AWS_ENDPOINT_URL"
        return BucketError(errno.ENXIO, f"{what}there is no bucket {bucket!r}. {way_out}.")
    if code in _UNKNOWN_KEYS:
        return _bad_credentials(f"{what}the credentials are not accepted ({code}).")
    if status in (401, 403):
        needs = "s3:ListBucket and s3:GetObject, and to write s3:PutObject and s3:DeleteObject"
        return BucketAccessError(errno.EACCES, f"{what}it is refused ({said}). It takes {needs}.")
    if status not in _EXPECTED:
        return BucketError(errno.EIO, f"{what}{said}.")
    refusal = Refusal(errno.EIO, f"{what}{said}.")
    refusal.status = status
    return refusal
