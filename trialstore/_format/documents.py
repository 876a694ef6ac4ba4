"""The versions and checksums of our JSON: records, history segments and the journal's lines."""

import json
import re
from typing import Any

import msgspec
import xxhash

from trialstore._errors import CorruptStateError, FormatVersionError

MAX_DEPTH = 100
# What reading JSON of the wrong shape can raise. msgspec's errors are ValueErrors.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_NESTING = frozenset({list, dict})
_sorted = json.JSONEncoder(sort_keys=True, check_circular=False).encode
_LINE_KEY = "trialstore_checksum"
_has_a_checksum = re.compile(rb'":"[0-9a-f]{16}"}').fullmatch  # even if its key is damaged


def to_bytes(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def to_fields(value: Any) -> dict[str, Any]:
    """A struct as plain data. `json` writes that, since msgspec would write NaN as null."""
    fields: dict[str, Any] = msgspec.to_builtins(value, str_keys=True, enc_hook=_as_json_has_it)
    return fields


def _as_json_has_it(value: Any) -> Any:
    """A value of a subclass, such as NumPy's float64, which `json` takes and msgspec does not."""
    return json.loads(json.dumps(value))


def is_shallow(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether any code can walk a JSON value without running out of stack."""
    if type(value) not in _NESTING:
        return True
    items = value if type(value) is list else value.values()
    if depth <= 0 or _NESTING.isdisjoint(map(type, items)):
        return depth > 0
    return all(is_shallow(item, depth - 1) for item in items)


def too_new(label: str, version: object, newest: int) -> FormatVersionError:
    return FormatVersionError(
        f"{label} has format version {version}, and this trialstore reads up to version "
        f"{newest}. Upgrade trialstore."
    )


def check_version(fields: dict[str, Any], label: str, newest: int) -> int:
    """Return a document's format version, unless it has none or is newer than `newest`."""
    version = fields.get("format")
    if type(version) is not int or version < 1:
        raise CorruptStateError(f"{label} is damaged: it has no format version.")
    if version > newest:
        raise too_new(label, version, newest)
    return version


def checksum(fields: dict[str, Any], in_any_order: bool = True) -> str:
    """The checksum of all fields but the checksum's own. Every key must be a string."""
    fields = dict(fields)
    fields.pop("checksum", None)
    text = _sorted(fields) if in_any_order else json.dumps(fields)
    return xxhash.xxh3_128_hexdigest(text.encode())


def with_checksum(fields: dict[str, Any]) -> dict[str, Any]:
    return {**fields, "checksum": checksum(fields)}


def _ending(start: bytes) -> bytes:
    """The end of a line that begins with `start`: its checksum, and the closing brace."""
    return f',"{_LINE_KEY}":"{xxhash.xxh3_64_hexdigest(start)}"}}'.encode()


def format_line(fields: dict[str, Any]) -> bytes:
    """A line of JSON. One more key holds its checksum, so Optuna's own readers pass over it."""
    start = json.dumps(fields, separators=(",", ":")).encode()[:-1]
    return start + _ending(start) + b"\n"


def parse_line(line: bytes) -> dict[str, Any] | None:
    """A line's fields, or None if it is damaged. One without a checksum is believed."""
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
    """A log's lines, less a torn last one, which lacks its newline or has a power cut's zeros."""
    *lines, rest = data.split(b"\n")
    return lines[:-1] if lines and not rest and b"\0" in lines[-1] else lines
