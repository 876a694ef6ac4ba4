"""Watch, save and restore pandas' data frames and series, column by column.

There is no such object until the user has imported pandas, so this module never does.
"""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from trialstore._format import encode
from trialstore._torch.graph import checksums


def _pandas() -> Any:
    import pandas

    return pandas


def _is_series(table: Any) -> bool:
    return isinstance(table, sys.modules["pandas"].Series)


def columns(table: Any) -> list[Any]:
    """Its index, and then each column."""
    if _is_series(table):
        return [table.index, table]
    return [table.index, *(column for _, column in table.items())]


def is_numeric(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and not column.dtype.hasobject


def checksum(column: Any) -> tuple[Any, ...]:
    """Of one of `columns`."""
    if isinstance(column, sys.modules["pandas"].RangeIndex):
        return (column.start, column.stop, column.step)
    if is_numeric(column):
        return checksums.of_array(column.to_numpy())
    digest = xxhash.xxh3_64()
    rows = getattr(column, "iloc", column)
    for start in range(0, len(column), checksums.CHUNK):
        values = rows[start : start + checksums.CHUNK].tolist()
        digest.update(repr(values).encode(errors="replace"))
    return digest.intdigest(), str(column.dtype)


def checksums_of(table: Any) -> tuple[Any, ...]:
    """The names of its columns, and then a checksum for each of `columns`."""
    names = [table.name] if _is_series(table) else table.columns.tolist()
    return names, *map(checksum, columns(table))


def texts_of(table: Any, checksums: Sequence[Any]) -> dict[Any, Any]:
    """Its columns that may hold strings, by their checksums. `checksums` is from `checksums_of`."""
    pairs = zip(checksums[1:], columns(table), strict=False)
    return {digest: column for digest, column in pairs if not is_numeric(column)}


def describe(table: Any, old: Container[Any]) -> dict[str, Any] | None:
    """The table as plain data, or None if it has values that can't be stored.

    A column whose checksum is in `old` was there as the loop began, and only that is stored.
    """
    names, *now = checksums_of(table)
    saved = {
        "names": names,
        "is_series": _is_series(table),
        "index_names": list(table.index.names),
        "columns": [
            digest if digest in old else _describe_column(column)
            for column, digest in zip(columns(table), now, strict=True)
        ],
    }
    return saved if encode.is_plain(saved) else None


def _describe_column(column: Any) -> dict[str, Any]:
    pandas = _pandas()
    if is_numeric(column):
        return {"values": column.to_numpy(copy=True), "dtype": None}
    if isinstance(column.dtype, pandas.CategoricalDtype):
        values = column.array
        return {
            "values": np.array(values.codes),
            "categories": _describe_column(values.categories),
            "ordered": bool(values.ordered),
        }
    values = [
        None if value is pandas.NA or value is pandas.NaT else value for value in column.tolist()
    ]
    if isinstance(column.dtype, pandas.DatetimeTZDtype):
        values = [value and str(value) for value in values]
    return {"values": values, "dtype": str(column.dtype)}


def _rebuild_column(saved: dict[str, Any]) -> Any:
    pandas = _pandas()
    if "categories" in saved:
        categories = _rebuild_column(saved["categories"])
        return pandas.Categorical.from_codes(saved["values"], categories, saved["ordered"])
    return pandas.Series(saved["values"], dtype=saved["dtype"])


def rebuild(saved: dict[str, Any], old: Mapping[Any, Any], live: Any = None) -> Any:
    """The table that `describe` described. With `live`, that table becomes it.

    Raises:
        KeyError: A column is not among the `old` ones.
    """
    pandas = _pandas()
    labels, *values = (
        pandas.Series(old[each]).reset_index(drop=True)
        if isinstance(each, tuple)
        else pandas.Series(_rebuild_column(each))
        for each in saved["columns"]
    )
    if saved["is_series"]:
        table = values[0].rename(saved["names"][0])
    else:
        table = pandas.DataFrame(dict(enumerate(values)), index=labels.index)
        table.columns = pandas.Index(saved["names"])
    has_levels = len(saved["index_names"]) > 1
    table.index = pandas.Index(labels.tolist() if has_levels else labels)
    table.index.names = saved["index_names"]
    if live is None:
        return table
    type(live).__init__(live, table)  # pandas has no other public way to replace it in place
    return live
