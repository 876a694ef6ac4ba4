"""Which of an experiment's trials `ls` shows, and in what order."""

from collections.abc import Sequence
from typing import NamedTuple

from trialstore._backends import tokens
from trialstore._errors import MisuseError
from trialstore._gc.scan import ExperimentScan, TrialScan
from trialstore._handles import results
from trialstore._store.record import Status


class Selection(NamedTuple):
    trials: list[TrialScan]
    rows: list[results.Row]  # one for each of those, if they were sorted or asked for
    columns: list[str]
    sorted_by: str | None


def _statuses(given: Sequence[str]) -> set[str]:
    known = [status.value for status in Status]
    names = {name for each in given for name in each.lower().replace(",", " ").split()}
    if unknown := sorted(names.difference(known)):
        raise MisuseError(f"There is no status {unknown[0]!r}. Use any of {', '.join(known)}.")
    return names or set(known)


def _row(trial: TrialScan, sign: int) -> results.Row:
    holder = tokens.holder_of(trial.record.owner or "")
    worker = {"host": holder and holder.host, "pid": holder and holder.pid}
    return {**results.row(trial.dir.id, trial.record, sign), **worker}


def _sorted(
    experiment: ExperimentScan, rows: list[results.Row], column: str, is_reversed: bool
) -> list[results.Row]:
    """Values go best first, and anything else lowest first. Rows without one are always last."""
    if column not in ("value", "best_value") and not column.startswith("values_"):
        return results.ordered(rows, column, is_reversed)
    rows = results.best_first(rows, experiment.records(), column, experiment.directions)
    if not is_reversed:
        return rows
    rows.reverse()
    return sorted(rows, key=lambda row: results.is_missing(row.get(column)))


def select(
    experiment: ExperimentScan,
    sort: str | None,
    top: int | None,
    statuses: Sequence[str],
    with_rows: bool = True,
) -> Selection:
    wanted = _statuses(statuses)
    trials = {trial.dir.id: trial for trial in experiment.trials}
    if not with_rows and sort is None and top is None:
        return Selection([t for t in experiment.trials if t.record.status in wanted], [], [], None)
    rows = [_row(trial, experiment.sign) for trial in experiment.trials]
    column = None
    columns = [*results.columns(rows), "host", "pid"]
    if rows and (sort is not None or top is not None):
        key = "value" if sort is None else sort
        column = results.column_named(key.removeprefix("-"), columns)
        rows = _sorted(experiment, rows, column, is_reversed=key.startswith("-"))
    rows = [row for row in rows if row["status"] in wanted][:top]
    return Selection([trials[row["id"]] for row in rows], rows, columns, column)
