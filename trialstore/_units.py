"""Sizes and durations, as people type and read them."""

import math
import numbers
import re
from datetime import timedelta
from decimal import Decimal

from trialstore._errors import MisuseError

Size = int | float | str
Duration = int | float | str | timedelta

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_PREFIXES = "kmgtp"
_SIZE_WORDS = {
    **{word: word[0] for word in ("kilo", "mega", "giga", "tera", "peta")},
    **{word: word[0] + "i" for word in ("kibi", "mebi", "gibi", "tebi", "pebi")},
}
_SECONDS = {
    name: seconds
    for seconds, names in [
        (0.001, "ms millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w wk wks week weeks"),
    ]
    for name in names.split()
}


def parse_size(size: Size) -> int:
    """A size in bytes. ``GB`` is decimal; ``GiB`` is binary, as is a bare ``G`` in du and SLURM."""
    if not isinstance(size, str):
        return int(_number(size, "size", "a number of bytes, or text such as '20GB'"))
    hint = "Write it like 500MB, 20G or 1.5 GiB"
    _refuse_comma(size, "size", hint)
    match = re.fullmatch(rf"{_NUMBER}\s*([A-Za-z]*)", size.strip())
    if not match:
        raise MisuseError(f"Cannot read {size!r} as a size. {hint}.")
    amount = Decimal(match[1])
    typed = match[2]
    if re.fullmatch("[KMGTP]i?b", typed):
        raise MisuseError(
            f"The size {size!r} is ambiguous: {typed} can mean bits. For bytes write {typed[:-1]}B."
        )
    unit = re.sub("bytes?$", "b", typed.lower())
    unit = _SIZE_WORDS.get(unit[:4], unit[:4]) + unit[4:]
    if unit in ("", "b"):
        if amount != int(amount):
            raise MisuseError(f"The size {size!r} is ambiguous: it needs a unit. {hint}.")
        return int(amount)
    if unit[0] not in _PREFIXES or unit[1:] not in ("", "b", "i", "ib"):
        raise MisuseError(f"Cannot read {size!r} as a size: {typed!r} is not a unit. {hint}.")
    base = 1000 if unit[1:] == "b" else 1024
    return int(amount * base ** (_PREFIXES.index(unit[0]) + 1))


def parse_duration(duration: Duration) -> float:
    """A duration in seconds. Text needs a unit: whoever types ``7`` seldom means seconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if not isinstance(duration, str):
        return _number(duration, "duration", "seconds, a timedelta, or text such as '7d'")
    hint = "Write it like 30s, 90m, 12h or 7 days"
    _refuse_comma(duration, "duration", hint)
    text = duration.strip()
    part = rf"{_NUMBER}\s*([A-Za-z]*)\s*"
    if not re.fullmatch(rf"(?:{_NUMBER}\s*[A-Za-z]+\s*)*(?:{_NUMBER})?", text) or not text:
        raise MisuseError(f"Cannot read {duration!r} as a duration. {hint}.")
    total = 0.0
    for amount, unit in re.findall(part, text):
        if not unit and float(amount) == 0:
            continue
        if not unit or unit == "M":
            why = "M can mean minutes or months" if unit else f"{amount} has no unit"
            raise MisuseError(f"The duration {duration!r} is ambiguous: {why}. {hint}.")
        if unit.lower() not in _SECONDS:
            raise MisuseError(
                f"Cannot read {duration!r} as a duration: {unit!r} is not a unit of fixed length. "
                f"{hint}."
            )
        total += float(amount) * _SECONDS[unit.lower()]
    return total


def _refuse_comma(text: str, what: str, hint: str) -> None:
    if re.search(r"\d,\d", text):
        raise MisuseError(
            f"The {what} {text!r} is ambiguous: a comma can mark thousands or decimals. {hint}."
        )


def _number(value: object, what: str, forms: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise MisuseError(f"A {what} must be {forms}, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise MisuseError(f"A {what} must be finite and not negative, but got {value!r}.")
    return float(value)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
