"""The values that hold no other values: for each exact type, its tag and its JSON both ways.

An encoder raises ValueError for a value that its decoder could not give back.
"""

import datetime as dt
import pathlib
import struct
import zoneinfo
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion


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


def torch_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def torch_constant(kind: type) -> Callable[[str], Any]:
    def look_up(name: str) -> Any:
        # vars, because getattr on torch imports submodules.
        if not isinstance(constant := vars(torch).get(name), kind):
            raise UnknownName(f"torch {torch.__version__} has no {kind.__name__} {name}")
        return constant

    return look_up


_TABLE: list[tuple[type, str, Callable[[Any], Any], Callable[[Any], Any]]] = [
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
    (torch.dtype, "torch.dtype", torch_name, torch_constant(torch.dtype)),
    (torch.layout, "torch.layout", torch_name, torch_constant(torch.layout)),
    (torch.qscheme, "torch.qscheme", torch_name, torch_constant(torch.qscheme)),
    (torch.device, "torch.device", str, torch.device),
    (torch.Size, "torch.Size", list, torch.Size),
    (TorchVersion, "torch.version", str, TorchVersion),
]
ENCODERS = {kind: (tag, encode) for kind, tag, encode, _ in _TABLE}
DECODERS = {tag: decode for _, tag, _, decode in _TABLE}
