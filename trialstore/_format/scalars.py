"""The values that hold no other values: for each exact type, its tag and its JSON both ways.

An encoder raises ValueError for a value that its decoder could not give back. The rows of
torch's own types are in `tensors`, so that this needs no torch.
"""

import datetime as dt
import pathlib
import struct
import zoneinfo
from collections.abc import Callable
from typing import Any


class UnknownName(LookupError):
    """This torch or NumPy has no such thing, though another may."""


def _float_bits(value: float) -> str:
    return struct.pack(">d", value).hex()


def _float(bits: str) -> float:
    return float(struct.unpack(">d", bytes.fromhex(bits))[0])


def _zone_json(zone: dt.tzinfo | None) -> Any:
    if zone is None:
        return None
    if type(zone) is dt.timezone:
        return [zone.utcoffset(None) // dt.timedelta(microseconds=1), zone.tzname(None)]
    if type(zone) is zoneinfo.ZoneInfo and zone.key:
        return zone.key
    raise ValueError(f"its time zone is a {type(zone).__name__}, not a timezone or ZoneInfo")


def _zone(node: Any) -> dt.tzinfo | None:
    if node is None or isinstance(node, str):
        return None if node is None else zoneinfo.ZoneInfo(node)
    zone = dt.timezone(dt.timedelta(microseconds=node[0]))
    return zone if zone.tzname(None) == node[1] else dt.timezone(zone.utcoffset(None), node[1])


def _moment_json(moment: dt.datetime | dt.time) -> Any:
    return [moment.replace(tzinfo=None).isoformat(), _zone_json(moment.tzinfo), moment.fold]


def _moment(kind: Any) -> Callable[[Any], Any]:
    return lambda node: kind.fromisoformat(node[0]).replace(tzinfo=_zone(node[1]), fold=node[2])


class ScalarTable:
    """Some scalar types. Each row is a type, its tag, its encoder and its decoder."""

    def __init__(self, *rows: tuple[type, str, Callable[[Any], Any], Callable[[Any], Any]]) -> None:
        self.encoders = {kind: (tag, encode) for kind, tag, encode, _ in rows}
        self.decoders = {tag: decode for _, tag, _, decode in rows}


PLAIN = ScalarTable(
    # The first three only when JSON can't carry them.
    (int, "int", hex, lambda text: int(text, 16)),
    (float, "float", _float_bits, _float),
    (
        str,
        "str",
        lambda text: text.encode(errors="surrogatepass").hex(),
        lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
    ),
    (
        complex,
        "complex",
        lambda z: [_float_bits(z.real), _float_bits(z.imag)],
        lambda parts: complex(*map(_float, parts)),
    ),
    (
        range,
        "range",
        lambda r: [hex(r.start), hex(r.stop), hex(r.step)],
        lambda parts: range(*(int(part, 16) for part in parts)),
    ),
    (pathlib.PosixPath, "Path", str, pathlib.Path),
    (pathlib.PurePosixPath, "PurePosixPath", str, pathlib.PurePosixPath),
    (pathlib.PureWindowsPath, "PureWindowsPath", str, pathlib.PureWindowsPath),
    (dt.datetime, "datetime", _moment_json, _moment(dt.datetime)),
    (dt.time, "time", _moment_json, _moment(dt.time)),
    (dt.date, "date", dt.date.isoformat, dt.date.fromisoformat),
    (
        dt.timedelta,
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: dt.timedelta(*parts),
    ),
)
