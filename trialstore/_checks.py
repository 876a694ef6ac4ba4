"""Check the names, numbers and data that callers pass."""

import operator
import re
from typing import Any

from trialstore._errors import MisuseError

Bytes = bytes | bytearray | memoryview

OURS = ".trialstore"  # every bookkeeping file and folder starts with this
_LONGEST = 255
_NUMBER = re.compile("([0-9]+)")
_FORBIDDEN = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]")


def is_name(name: str) -> bool:
    """Whether an entry found in a folder could have been named by a user."""
    return (name.isdecimal() and len(name) < 20) or _fault(name, "") is None


def check_name(name: Any, what: str, suffix: str = "") -> str:
    """Return `name` as one path component that, with `suffix`, a file system can hold."""
    if not isinstance(name, str):
        if isinstance(name, bool) or not hasattr(name, "__index__"):
            raise MisuseError(f"A {what} must be a string or an int, not {name!r}.")
        name = operator.index(name)
    name = str.__str__(name) if isinstance(name, str) else str(name)
    if fault := _fault(name, suffix):
        raise MisuseError(f"Cannot use {name!r} as a {what}: {fault}.")
    return str(name)


def _fault(name: str, suffix: str) -> str | None:
    """Why `name` can't be a file's name, or None if it can."""
    if not name.strip():
        return "it is empty"
    if name in (".", ".."):
        return "it would leave its folder"
    if found := _FORBIDDEN.search(name):
        return f"it becomes one file name, which can't contain {found.group()!r}"
    # macOS drops "._" files beside the real ones on shared mounts.
    if name.startswith((OURS, "._")):
        return f"names that start with {OURS!r} or '._' are reserved"
    if (size := len(name.encode())) > _LONGEST - len(suffix):
        return f"it is too long: {size} bytes, where the limit is {_LONGEST - len(suffix)}"
    return None


def check_count(value: Any, what: str, least: int) -> int:
    """Return `value` as an int, unless it is no whole number or is below `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise MisuseError(f"{what} must be a whole number, {least} or more, not {value!r}.")
    return operator.index(value)


def as_bytes(data: str | Bytes) -> bytes:
    if not isinstance(data, str | Bytes):
        raise MisuseError(f"Expected text or bytes to write, not {type(data).__name__}.")
    return data.encode() if isinstance(data, str) else bytes(data)


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts "9" before "10"."""
    if name.isascii() and name.isdecimal():
        return ["", int(name), ""], name
    parts: list[Any] = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name
