import json
from datetime import timedelta

import pytest

from tests.helpers.stocked import train
from trialstore import CollectionReport, MisuseError, Store


def parse_size(size):
    return Store.in_memory().gc(max_bytes=size).max_bytes


def parse_duration(duration):
    Store.in_memory().gc(ttl=duration)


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
        *(("2w", 1209600), ("250ms", 0.25), (30, 30), (timedelta(minutes=2), 120)),
    ],
)
def test_durations_parse_as_people_type_them(tmp_path, duration, expected):
    Store(tmp_path, locks="soft", lease=duration)
    assert json.loads((tmp_path / ".trialstore.json").read_text())["lease"] == expected


def test_a_duration_of_zero_needs_no_unit():
    experiment = Store.in_memory().experiment("t", "e")
    train(experiment.trial(0), [1, 2])
    assert len(experiment.gc(ttl="0").removed) == 1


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
        report = CollectionReport(size, 0, 0, None, False, [], [])
        assert parse_size(str(report).removeprefix("Freed ").partition(",")[0]) == size
