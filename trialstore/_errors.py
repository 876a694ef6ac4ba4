"""The errors and the warning. Each is built from its message alone, so all survive pickling."""

import logging
import os
import pickle
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# In each pattern, the group stays and the rest of the match is the secret. The limits on lengths
# keep the search linear.
_SCHEME = r"(?<=[A-Za-z0-9]):/{1,2}"  # a Path has dropped one of an address's slashes
_SECRETS_BEFORE_A_HOST = [
    # https://TOKEN@host
    re.compile(rf"({_SCHEME})[^\s/:@]{{1,512}}(?=(?::|:x-oauth-basic)?@)"),
    # mysql://user:PASSWORD@host
    re.compile(rf"({_SCHEME}[^\s/:]{{0,256}}:)\S{{1,512}}(?=@)"),
    # mysql://user:PASS WORD@host, but not "http://host:80 is down, so write to me@example.org"
    re.compile(
        rf"({_SCHEME}[^\s/:\[]{{0,256}}:)(?!\d{{1,5}}[\s/,.:;)'\"]|\s)"
        r"(?:(?!:/)[^@\n]){1,128}(?=@)"
    ),
    # Go's user:PASSWORD@tcp(host), and Oracle's jdbc:oracle:thin:user/PASSWORD@host
    re.compile(r"(:)[^\s:]{1,128}(?=@(?:tcp|unix)\()"),
    re.compile(r"(:oracle:\w{1,8}:[^\s/]{1,128}/)\S{1,512}(?=@)"),
]
_SECRET_NAME = (
    r"password|passwd|passphrase|pwd|secret|(?:api|access|secret)[_-]?key|(?:access|auth)[_-]?token"
)
# Outside a query, these are more often harmless, as a tokenizer's pad_token is.
_SECRET_NAME_IN_A_QUERY = rf"{_SECRET_NAME}|pass|token|key|auth|signature|sig"
_QUOTED = r"""'(?:\\.|[^'\\\n]){0,512}'|"(?:\\.|[^"\\\n]){0,512}"|\{[^}\n]{0,512}\}"""
_NAMED_SECRETS = [
    # ODBC's ;PWD=PASS WORD;
    re.compile(rf"(;(?:password|pwd)=)(?:{_QUOTED}|[^;\n]{{1,128}}(?=;))", re.IGNORECASE),
    # ?api_key=KEY&
    re.compile(rf"([?&;][\w-]{{0,40}}(?:{_SECRET_NAME_IN_A_QUERY})=)[^\s&;'\"]+", re.IGNORECASE),
    # libpq's password=PASSWORD and password = 'PASS WORD'. What is hidden above ends at its stars.
    re.compile(
        rf"((?:{_SECRET_NAME}) ?= ?)(?!=|\*\*\*)(?:{_QUOTED}|\S{{0,512}}[^\s'\",)])", re.IGNORECASE
    ),
]


def hide_passwords(text: str) -> str:
    """Return `text` with *** for each secret in an address, a query or a connection string."""
    if "@" in text:
        for pattern in _SECRETS_BEFORE_A_HOST:
            text = pattern.sub(r"\1***", text)
    if "=" in text:
        for pattern in _NAMED_SECRETS:
            text = pattern.sub(r"\1***", text)
    return text


class TrialStoreError(Exception):
    """Base of every error that trialstore defines."""

    def __init__(self, *arguments: object) -> None:
        # A message may quote an argument, and an address given by mistake may hold a password.
        super().__init__(*(hide_passwords(a) if isinstance(a, str) else a for a in arguments))


class MisuseError(TrialStoreError, ValueError):
    """A bad name or argument, or a call at the wrong time."""


class SearchSpaceError(MisuseError):
    """The objective's search space has changed in a way that Optuna refuses: no trial's fault."""


class RanksApartError(MisuseError):
    """A model spans ranks that run different trials: no trial's fault."""

    HINT = "Pass distributed=True, so that the ranks train each trial together."

    @classmethod
    def of_shards(cls, name: str) -> "RanksApartError":
        return cls(
            f"{name} is sharded over several ranks, and this rank runs a trial alone. {cls.HINT}"
        )


class StateNotFoundError(TrialStoreError, FileNotFoundError):
    """No state or checkpoint of that name or step exists."""


class NotAFileError(TrialStoreError, IsADirectoryError):
    """A folder was given where one state's file was expected."""


class CorruptStateError(TrialStoreError):
    """A file is damaged, or is not what its name says."""


class JournalError(CorruptStateError):
    """The embedded study's file is damaged or gone, which is no trial's fault."""


class UnsupportedStateError(TrialStoreError, TypeError):
    """A value is not plain data, so it can't be saved or loaded without ``allow_pickle``."""


class FormatVersionError(TrialStoreError):
    """A file or root was written by a newer trialstore."""


class DeviceUnavailableError(TrialStoreError, RuntimeError):
    """This machine has no such device."""


class DeviceFailedError(DeviceUnavailableError):
    """A worker's device has gone bad. That worker stops, and the others go on."""


class RestoreError(TrialStoreError, RuntimeError):
    """A saved state does not fit the object that it is loaded into."""


class LostStateError(RestoreError):
    """State that training changed can't be saved or put back. The trial stays as it was."""


class TrialBusyError(TrialStoreError):
    """The trial has a live owner."""


class OwnershipLostError(TrialStoreError):
    """This process's lease ran out and another took over, so it may no longer write."""


class RankError(TrialStoreError, RuntimeError):
    """Another rank has died, or was silent for longer than the process group's timeout."""


class LockTimeoutError(TrialStoreError, TimeoutError):
    """A lock stayed with a live holder for too long."""


class BucketError(TrialStoreError, OSError):
    """A bucket can't be reached, or refuses a request, which is no trial's fault."""

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class BucketAccessError(BucketError, PermissionError):
    """There are no credentials, or they lack a permission."""


class Interrupted(TrialStoreError):
    """A stop signal ended the run or search, and the signal's handler returned."""


class TrialStoreWarning(UserWarning):
    """Damage that was worked around, or a set-up that may not resume exactly."""


class _RemoteTraceback(Exception):
    """The cause given to an error from another process, to show where it was raised."""


class RemoteError:
    """An error on its way to another process: from a worker, or between ranks."""

    def __init__(self, error: BaseException, where: str = "") -> None:
        import cloudpickle

        self._traceback = (where and f"{where}\n") + "".join(traceback.format_exception(error))
        try:
            self._pickled = cloudpickle.dumps(error)
            pickle.loads(self._pickled)
        except Exception:
            self._pickled = pickle.dumps(TrialStoreError(f"{type(error).__name__}: {error}"))

    def error(self) -> BaseException:
        """A copy of the error, or a TrialStoreError in its stead if it did not pickle."""
        return pickle.loads(self._pickled)  # type: ignore[no-any-return]

    def reraise(self) -> NoReturn:
        """Raise the error here, with the other process's traceback as its cause."""
        raise self.error() from _RemoteTraceback(f"\n{self._traceback}")


@contextmanager
def unless_unreadable(kind: type[OSError] = PermissionError) -> Iterator[None]:
    """Pass over an entry such as lost+found. A bucket's error is not about one entry."""
    try:
        yield
    except kind as error:
        if isinstance(error, BucketError):
            raise


def plain(text: str) -> str:
    """Put text on one line, with escapes for whatever a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _keep_as_text(record: logging.LogRecord) -> bool:
    """Messages quote users' names and errors, which must not forge a line or steer a terminal."""
    record.msg = plain(hide_passwords(record.getMessage()))
    record.args = ()
    if record.exc_info:
        details = hide_passwords("".join(traceback.format_exception(*record.exc_info)))
        lines = details.rstrip().split("\n")
        record.exc_text = "\n".join(map(plain, lines))
    return True


logging.getLogger("trialstore").addFilter(_keep_as_text)
_PACKAGE = os.path.dirname(__file__) + os.sep


def warn(message: str) -> None:
    """Warn at the line of the caller's code that led here."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level = level + 1
    warnings.warn(plain(hide_passwords(message)), TrialStoreWarning, stacklevel=level)
