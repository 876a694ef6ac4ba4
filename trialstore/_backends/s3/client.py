"""Requests to a bucket, with our own retries and errors.

boto3's retries are off: they draw from the global `random`, which belongs to the trial.
"""

from __future__ import annotations

import base64
import errno
import hashlib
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
from trialstore._backends.s3 import short_lived
from trialstore._errors import BucketAccessError, BucketError, MisuseError, plain
from trialstore._signals import Protected

T = TypeVar("T")

_THREADS = 16
_THREAD_NAME = "trialstore-bucket"
_LEAST_TRIES = 4
_LARGEST_AT_ONCE = 256 << 10
_LONGEST_PAUSE = 2.0
_RACES = 4
# Codes that may pass, whatever their status. Credentials come from services that throttle with 400.
_TRANSIENT = frozenset(
    {"BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "IDPCommunicationError"}
    | {"RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "SlowDown"}
    | {"BandwidthLimitExceeded", "LimitExceededException", "RequestLimitExceeded"}
    | {"ProvisionedThroughputExceededException", "TooManyRequestsException"}
    | {"EC2ThrottledException", "RequestThrottled", "RequestThrottledException"}
    | {"ThrottledException", "Throttling", "ThrottlingException", "KMS.ThrottlingException"}
    | {"TransactionInProgressException"}
)
_UNKNOWN_KEYS = frozenset(
    {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
    | {"InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}
)
_SETTINGS = ("AWS_", "TRIALSTORE_S3_")  # how the names of the environment's settings start
_CIPHERS = ("AES256", "aws:kms", "aws:kms:dsse")
_EXPECTED = (404, 412, 416)
_VERBS = {"get": "read", "head": "read", "list": "list", "delete": "delete"}
IGNORES_CONDITIONS = (
    "its server does not honour conditional writes (If-None-Match), so two workers could "
    "overwrite each other. Use one that does, such as Amazon S3 or a recent MinIO"
)
_NOT_ATOMIC = (
    "conditional writes (If-None-Match) are not atomic, so two workers could overwrite each "
    "other. Use another server, such as Amazon S3, MinIO or SeaweedFS"
)

jitter = random.SystemRandom().uniform


class Object(NamedTuple):
    """What a listing says of one object."""

    key: str  # a folder's ends in a slash
    size: int = 0
    modified: float = 0
    etag: str = ""


class Refusal(BucketError):
    """An answer that the caller may expect: no such key, a failed condition, or no such range."""

    status = 0


class _Fault(NamedTuple):
    """A request's failure that another try may get past."""

    description: str
    # For a fault of the credentials: what to raise if looking for them again does not help.
    final: BucketError | None = None
    may_pass_by_itself: bool = True


def _new_client() -> Any:
    """Make boto3's client, which looks for credentials afresh."""
    try:
        import boto3
        import botocore.config
        import botocore.credentials
        import botocore.exceptions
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
    # A body is signed by its SHA-256, and many servers refuse the newer checksums.
    checksums: Any = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION") or "when_required"
    config = botocore.config.Config(
        connect_timeout=10,
        read_timeout=20,  # so that a heartbeat that hangs is repeated within the lease
        max_pool_connections=2 * _THREADS,
        request_checksum_calculation=checksums,
        response_checksum_validation="when_required",
    )
    try:
        session = botocore.session.get_session()
        # As the default, so that it also holds for the clients that fetch credentials.
        session.set_default_client_config(botocore.config.Config(retries=retries))
        client = boto3.Session(botocore_session=session).client("s3", config=config)
    except botocore.exceptions.CredentialRetrievalError:
        raise
    except Exception as error:
        raise MisuseError(f"Cannot use a bucket: boto3's configuration is wrong: {error}") from None
    short_lived.prepare(client)
    return client


def _encryption() -> dict[str, str]:
    """Return the arguments that the environment asks for with each new object."""
    given = os.environ.get("TRIALSTORE_S3_ENCRYPTION", "").strip()
    key = os.environ.get("TRIALSTORE_S3_KMS_KEY", "").strip()
    if not given and not key:
        return {}
    cipher = {name.lower(): name for name in _CIPHERS}.get(given.lower() or "aws:kms")
    if cipher is None:
        raise MisuseError(
            f"TRIALSTORE_S3_ENCRYPTION must be one of {', '.join(_CIPHERS)}, not {given!r:.100}."
        )
    if not key:
        return {"ServerSideEncryption": cipher}
    if cipher == "AES256":
        raise MisuseError(
            "TRIALSTORE_S3_KMS_KEY needs TRIALSTORE_S3_ENCRYPTION to be aws:kms, and not AES256."
        )
    return {"ServerSideEncryption": cipher, "SSEKMSKeyId": key}


def _payer() -> dict[str, str]:
    """Return the arguments that the environment asks for with each request."""
    given = os.environ.get("TRIALSTORE_S3_REQUESTER_PAYS", "").strip()
    if given.lower() in ("1", "true", "yes"):
        return {"RequestPayer": "requester"}
    if given.lower() in ("", "0", "false", "no"):
        return {}
    raise MisuseError(f"TRIALSTORE_S3_REQUESTER_PAYS must be 1 or 0, not {given!r:.100}.")


class _Connection:
    """This process's link to one server: boto3's client, and what is known of the server."""

    def __init__(self) -> None:
        self.encryption = _encryption()
        self.payer = _payer()
        self.has_answered = False
        self.is_moto = False
        self.failing_since: float | None = None
        self.clock = time.time() - time.monotonic()  # the server's, less our monotonic one
        self._client: Any = None
        self._mutex = threading.RLock()

    @property
    def client(self) -> Any:
        with self._mutex:
            client = self._client = self._client or _new_client()
        return client

    @property
    def endpoint(self) -> str:
        """The server's address, for messages. Without a client, it was never reached."""
        client = self._client
        return client.meta.endpoint_url.rpartition("@")[2] if client else "finding credentials"

    def drop_client(self) -> None:
        """Have the next request look for credentials again. A tool may have renewed them."""
        self._client = None

    def note_answer(self, reply: Any, sent: float) -> None:
        """Learn from a reply to a request that was `sent` at that monotonic time."""
        self.has_answered = True
        self.failing_since = None
        headers = reply["ResponseMetadata"]["HTTPHeaders"]
        self.is_moto = headers.get("server", "").startswith("Werkzeug/") and (
            "x-amzn-requestid" in headers
        )
        stamp = headers.get("date")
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
    """Run `request` on another thread. It must not wait for one that is started so."""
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
    """Make a request for each item, side by side, and return the results in order."""
    if len(items) == 1:
        return [request(items[0])]
    return [future.result() for future in [start(request, item) for item in items]]


class Bucket:
    """A bucket to send requests to. Each is tried for `patience` seconds.

    A pickle holds only that and the name.
    """

    def __init__(self, name: str, patience: float) -> None:
        self.name = name
        self.patience = patience
        # Other settings may mean another server, of which nothing is known yet.
        given = (item for item in os.environ.items() if item[0].startswith(_SETTINGS))
        self.settings = hash(frozenset(given))

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name, self.patience)

    @property
    def _connection(self) -> _Connection:
        return _connection(self.settings, os.getpid())

    def address(self, key: str) -> str:
        return f"s3://{self.name}/{key}".rstrip("/")

    def now(self) -> float:
        """Return the time by the server's clock, which all hosts share. It may lag a second."""
        return time.monotonic() + self._connection.clock

    def call(self, operation: str, **arguments: Any) -> Any:
        """Make one request that is safe to repeat. Its `Body` is a BytesIO, and a reply's bytes."""
        address = self.address(arguments.get("Key", arguments.get("Prefix", "")))
        what = f"Cannot {_VERBS.get(operation.partition('_')[0], 'write')} {address}"
        connection = self._connection
        arguments.update(connection.payer)
        if operation in ("put_object", "create_multipart_upload"):
            arguments.update(connection.encryption)
        began = time.monotonic()
        tries = 0
        has_looked_again = False
        while True:
            try:
                with Protected():  # a signal's handler may make requests too
                    return self._try(connection, operation, arguments)
            except Exception as error:
                fault = _fault_of(error, what, self.name)
            if fault.final is not None:
                connection.drop_client()
                if has_looked_again and not fault.may_pass_by_itself:
                    raise fault.final
                has_looked_again = True
                if not fault.may_pass_by_itself:
                    continue
            tries += 1
            # An outage counts from its start, or each step of a clean-up would wait as long again.
            since = connection.failing_since = connection.failing_since or time.monotonic()
            waited = time.monotonic() - min(began, since)
            if tries >= _LEAST_TRIES and (waited > self.patience or not connection.has_answered):
                why = f"{connection.endpoint} failed {tries} times ({fault.description})"
                raise fault.final or BucketError(
                    errno.EIO, f"{what}: {why}. Check the network and the endpoint, and try again."
                )
            time.sleep(jitter(0.5, 1) * min(0.02 * 2 ** min(tries, 10), _LONGEST_PAUSE))

    def _try(self, connection: _Connection, operation: str, arguments: dict[str, Any]) -> Any:
        sent = time.monotonic()
        size = 0
        body = arguments.get("Body")
        if body is not None:
            size = body.seek(0, io.SEEK_END)
            body.seek(0)
            # Before it sends a file, boto3 asks for leave, which takes a round trip. But a
            # bytearray must go out whole within the timeout, which a slow link would never meet.
            if size <= _LARGEST_AT_ONCE:
                arguments = {**arguments, "Body": bytearray(body.read())}
        client = connection.client
        try:
            reply = getattr(client, operation)(Bucket=self.name, **arguments)
        except client.exceptions.ClientError as error:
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
        """Return an object's bytes and its ETag, or None if it is absent."""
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
        """Write an object in one request, and return its ETag."""
        body = io.BytesIO(data) if isinstance(data, bytes) else data
        # Without this, SeaweedFS stores an empty object if we are killed just after the headers.
        digest = hashlib.md5(body.getbuffer(), usedforsecurity=False).digest()
        md5 = base64.b64encode(digest).decode()
        reply = self.call("put_object", Key=key, Body=body, ContentMD5=md5, **conditions)
        return str(reply["ETag"])

    def create(self, key: str, data: bytes) -> str | None:
        """Write an object only if it is absent, and return its ETag.

        Returns None if it exists, perhaps from a try of ours whose reply was lost.
        """
        try:
            return self.put(key, data, IfNoneMatch="*")
        except Refusal as refusal:
            if refusal.status != 412:
                raise
            return None

    def delete(self, key: str) -> None:
        """Delete an object. A delayed try may still take effect after this has returned."""
        self.call("delete_object", Key=key)

    def objects(self, prefix: str, **options: Any) -> Iterator[Object]:
        """List the objects under `prefix`. A page is fetched only when it is reached."""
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
            raise self._unfit(IGNORES_CONDITIONS)
        # moto loses a race too rarely for `race_writes` to be sure of showing it.
        if self._connection.is_moto:
            self.delete(key)
            raise self._unfit(f"its server is moto, where {_NOT_ATOMIC}")
        self.delete(f"{key}-absent")

    def race_writes(self, prefix: str) -> None:
        """Refuse a server on which two requests at once can both create the same key."""
        for _ in range(_RACES):
            key = f"{prefix}-{os.urandom(8).hex()}"
            etags = for_each(lambda each: self.create(each, b""), [key, key])
            self.delete(key)
            if None not in etags:
                raise self._unfit(f"on its server {_NOT_ATOMIC}")

    def _unfit(self, why: str) -> MisuseError:
        return MisuseError(f"Cannot keep a store in s3://{self.name}: {why}.")


def _fault_of(error: Exception, what: str, bucket: str) -> _Fault:
    """Describe a fault that may pass. Any other is raised, without the request's details."""
    if isinstance(error, MisuseError):
        raise error
    from botocore import exceptions
    from botocore.parsers import ResponseParserError

    if isinstance(error, exceptions.ClientError):
        return _fault_of_answer(error.response, what, bucket)
    # http.client raises a plain ValueError for this, and its text holds the secret.
    if isinstance(error, exceptions.HTTPClientError) and type(error.kwargs["error"]) is ValueError:
        return _bad_credentials(
            f"{what}: the credentials hold a line break. Remove it from the key or the token."
        )
    if isinstance(error, exceptions.SSLError):
        return _Fault(plain(str(error.kwargs["error"])))
    if isinstance(error, exceptions.CredentialRetrievalError):
        return _Fault(f"CredentialRetrievalError, from {error.kwargs['provider']}")
    broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    if isinstance(error, (*broken, ResponseParserError)):
        return _Fault(type(error).__name__)
    if isinstance(error, exceptions.NoCredentialsError):
        missing = _bad_credentials(
            f"{what}: boto3 found no credentials. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give this machine a role."
        )
        return missing._replace(may_pass_by_itself=True)  # a role's service may have been busy
    if isinstance(error, exceptions.ParamValidationError):
        raise MisuseError(
            f"{what}: {bucket!r} is not a bucket's name. Write s3://bucket/prefix."
        ) from None
    if isinstance(error, UnicodeEncodeError):
        raise MisuseError(f"{plain(what)}: a name in a bucket must be UTF-8.") from None
    if isinstance(error, exceptions.BotoCoreError):
        raise BucketError(errno.EIO, f"{what}: {error}") from None
    if type(error).__module__.startswith("urllib3"):  # boto3 passes some on, as a body is read
        return _Fault(type(error).__name__)
    raise error


def _fault_of_answer(response: Any, what: str, bucket: str) -> _Fault:
    """As `_fault_of`, for an error that a server answered with."""
    status = response["ResponseMetadata"]["HTTPStatusCode"]
    code = str(response.get("Error", {}).get("Code", ""))
    message = str(response.get("Error", {}).get("Message", ""))
    said = plain(f"{code}: {message:.200}".rstrip(". :"))
    if status == 501:
        raise MisuseError(f"{what}: {IGNORES_CONDITIONS} ({said}).") from None
    # A 409 is for two conditional writes at once, and S3 asks for another try.
    if status >= 500 or status in (408, 409, 429) or code in _TRANSIENT:
        return _Fault(said)
    if message == short_lived.EXPIRED:
        return _Fault(said)
    if code in _UNKNOWN_KEYS:
        return _bad_credentials(
            f"{what}: the credentials are not accepted ({code}). Check the keys, and renew them "
            "if they have expired."
        )
    if code == "400":  # the answer to a HEAD has no body, in which to say that a token has expired
        return _Fault(said, BucketError(errno.EIO, f"{what}: {said}."), may_pass_by_itself=False)
    raise _refusal(status, code, f"{what}: ", said, bucket) from None


def _bad_credentials(message: str) -> _Fault:
    return _Fault(message, BucketAccessError(errno.EPERM, message), may_pass_by_itself=False)


def _refusal(status: int, code: str, what: str, said: str, bucket: str) -> Exception:
    """Return the error for an answer that another try would not change."""
    if code == "NoSuchBucket":
        way_out = "Create it, or check its name and AWS_ENDPOINT_URL"
        return BucketError(errno.ENXIO, f"{what}there is no bucket {bucket!r}. {way_out}.")
    if status in (401, 403):
        return BucketAccessError(
            errno.EACCES,
            f"{what}it is refused ({said}). Reading takes s3:ListBucket and s3:GetObject. Writing "
            "also takes s3:PutObject and s3:DeleteObject. A bucket may also demand "
            "TRIALSTORE_S3_ENCRYPTION, TRIALSTORE_S3_KMS_KEY and the right to use that key, or "
            "TRIALSTORE_S3_REQUESTER_PAYS.",
        )
    if status not in _EXPECTED:
        return BucketError(errno.EIO, f"{what}{said}.")
    refusal = Refusal(errno.EIO, f"{what}{said}.")
    refusal.status = status
    return refusal
