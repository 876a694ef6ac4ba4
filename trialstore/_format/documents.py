"""The versions and checksums of our JSON: records, history segments and the journal's lines."""

import json
import re
from typing import Any

import xxhash

from trialstore._errors import CorruptStateError
from trialstore._format.header import too_new

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_sorted = json.JSONEncoder(sort_keys=True, check_circular=False).encode
_LINE_KEY = "trialstore_checksum"
_has_a_checksum = re.compile(rb'":"[0-9a-f]{16}"}').fullmatch  # even if its key is damaged


def to_bytes(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def check_version(fields: dict[str, Any], label: str, newest: int) -> int:
    version = fields.get("format")
    if type(version) is not int or version < 1:
        raise CorruptStateError(f"{label} is damaged: it has no format version.")
    if version > newest:
        raise too_new(label, version, newest)
    return version


def checksum(fields: dict[str, Any], in_any_order: bool = True) -> str:
    """Of all fields but the checksum's own. Every key must be a string."""
    (fields := dict(fields)).pop("checksum", None)
    text = _sorted(fields) if in_any_order else json.dumps(fields)
    return xxhash.xxh3_128_hexdigest(text.encode())


def _ending(start: bytes) -> bytes:
    return f',"{_LINE_KEY}":"{xxhash.xxh3_64_hexdigest(start)}"}}'.encode()


def format_line(fields: dict[str, Any]) -> bytes:
    """One more key holds the checksum, so Optuna's own readers pass over it."""
    start = json.dumps(fields, separators=(",", ":")).encode()[:-1]
    return start + _ending(start) + b"\n"


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None if it is damaged. A line without a checksum is Optuna's own, or of format 1."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    line = line.rstrip()
    if _LINE_KEY in fields or _has_a_checksum(line[-21:]):
        fields.pop(_LINE_KEY, None)
        if not line.endswith(_ending(line[: -len(_ending(b""))])):
            return None
    return fields


def whole_lines(data: bytes) -> list[bytes]:
    """Without a torn last one: it lacks its newline, or has zeros where a power cut lost bytes."""
    *lines, rest = data.split(b"\n")
    return lines[:-1] if lines and not rest and b"\0" in lines[-1] else lines
