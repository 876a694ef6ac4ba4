"""Read the records and checkpoints of format 1, by turning their fields into today's."""

from typing import Any

from trialstore._format import documents

_ORDER = (
    *("format", "status", "saved", "params", "result", "reason", "traceback", "created", "parent"),
    *("concluded", "owner", "supervisor", "deaths", "died_at", "search", "step", "history"),
)
# It had no causes, so here alone they are read from the sentences that it wrote.
_CAUSES = {"it paused itself": "objective", "its meta.json was rebuilt": "rebuilt"}


def matches_checksum(record: dict[str, Any]) -> bool:
    """Whether a record is as it was written.

    Its checksum went by the order of its keys. A tool may change that order and damage does not,
    so a record in another order is believed.
    """
    is_reordered = [k for k in record if k in _ORDER] != [k for k in _ORDER if k in record]
    return is_reordered or record["checksum"] == documents.checksum(record, in_any_order=False)


def upgraded_info(info: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `info`, without the nulls that stood for defaults in its search state."""
    search = info.get("search")
    if search is None:
        return info
    return {**info, "search": {key: value for key, value in search.items() if value is not None}}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    return {**upgraded_info(record), "cause": _CAUSES.get(record["reason"])}
