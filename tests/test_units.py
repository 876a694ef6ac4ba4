from datetime import timedelta

import pytest

from trialstore import MisuseError
from trialstore._units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        *(("20GB", 20 * 10**9), ("20 gb", 20 * 10**9), ("2 gigabytes", 2 * 10**9)),
        *(("20G", 20 * 2**30), ("1.5 GiB", 3 * 2**29), ("2Gi", 2**31), ("2 gibibytes", 2**31)),
        *(
            (".5k", 512),
            ("1.1kB", 1100),
            (" 300 ", 300),
            ("7 bytes", 7),
            ("0", 0),
            (2e9, 2 * 10**9),
        ),
    ],
)
def test_sizes_parse_as_people_type_them(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    ("duration", "expected"),
    [
        *(("90m", 5400), ("7 days", 604800), ("7D", 604800), ("1h30m", 5400), ("1.5 Hours", 5400)),
        *(("2w", 1209600), ("250ms", 0.25), ("0", 0), (30, 30), (timedelta(minutes=2), 120)),
    ],
)
def test_durations_parse_as_people_type_them(duration, expected):
    assert parse_duration(duration) == expected


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_size, text) for text in ("20Gb", "1,5G", "1,000 MB", "1.5")]
    + [(parse_duration, text) for text in ("7", "6M", "1h30", "1,5h")],
)
def test_ambiguous_text_is_refused(parse, text):
    with pytest.raises(MisuseError, match="ambiguous"):
        parse(text)


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_nonsense_is_refused(parse):
    for value in ("", "much", "-1m", "1 year", "1.2.3m", -1, float("nan"), float("inf"), True, [1]):
        with pytest.raises(MisuseError):
            parse(value)


def test_a_printed_size_can_be_typed_back():
    for size in (0, 1023, 1536, 5 * 2**20, 3 * 2**40):
        assert parse_size(format_size(size)) == size
