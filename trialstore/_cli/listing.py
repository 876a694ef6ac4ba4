"""What `ls` reports. Each report is plain data, printed as JSON or by its `say_` function."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from trialstore._backends import tokens
from trialstore._cli import output
from trialstore._errors import MisuseError
from trialstore._gc.scan import ExperimentScan, ItemKind, TreeScan, TrialScan
from trialstore._gc.usage import unique_bytes
from trialstore._handles import results
from trialstore._store import trial_dir
from trialstore._store.record import Status
from trialstore._units import format_size

Report = dict[str, Any]


# Which trials are shown, and in what order


class Selection(NamedTuple):
    """The trials that `ls` shows, in order."""

    trials: list[TrialScan]
    rows: list[results.Row]  # one for each of those, if they were sorted or asked for
    columns: list[str]
    sorted_by: str | None


def _wanted_statuses(given: Sequence[str]) -> set[str]:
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
    """Sort values best first, and anything else lowest first. Rows without one always go last."""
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
    """Apply --status, --sort and --top. Without `with_rows`, rows are made only to sort by."""
    wanted = _wanted_statuses(statuses)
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


# The reports


def _about(experiment: ExperimentScan) -> Report:
    statuses = Counter(trial.record.status for trial in experiment.trials)
    best = experiment.best
    path = experiment.dir.folder.label
    is_feasible = best is None or experiment.records()[best[0].id].is_feasible
    return {
        "path": path,
        "task": experiment.dir.folder.parent().name,
        "name": experiment.dir.folder.name,
        "direction": experiment.direction,
        "statuses": {status.value: statuses[status] for status in Status if status in statuses},
        "best": best and {"trial": best[0].id, "step": best[1], "value": best[2]},
        "best_is_feasible": is_feasible,
        "disk_bytes": unique_bytes(experiment.all_items()),
    }


def _statuses(about: Report) -> str:
    return ", ".join(f"{n} {status}" for status, n in about["statuses"].items()) or "no trials"


def _best(about: Report) -> str:
    best = about["best"]
    if best is None:
        return "-"
    note = "" if about["best_is_feasible"] else ", infeasible"
    return f"{best['value']:.6g} (trial {best['trial']}, step {best['step']}{note})"


def experiments(tree: TreeScan) -> Report:
    return {"path": tree.folder.label, "experiments": list(map(_about, tree.experiments()))}


def say_experiments(report: Report) -> None:
    if not report["experiments"]:
        output.say(f"{report['path']} holds no experiments.")
        return
    rows = [
        [
            f"{about['task']}/{about['name']}",
            about["direction"] or "unknown",
            _best(about),
            format_size(about["disk_bytes"]),
            _statuses(about),
        ]
        for about in report["experiments"]
    ]
    output.table(["experiment", "direction", "best", "disk", "trials"], rows, left=(0, 1, 2, 4))


def summary(trial: TrialScan) -> Report:
    """Report what both `ls` and `show` say of a trial."""
    record = trial.record
    holder = tokens.holder_of(record.owner or "")
    return {
        "id": trial.dir.id,
        "status": record.status.value,
        "reason": record.reason,
        "host": holder and holder.host,
        "pid": holder and holder.pid,
        "step": record.progress.step,
        "value": record.value,
        "params": record.params,
        "constraints": record.constraints,
        "feasible": record.is_feasible,
        "disk_bytes": unique_bytes(trial.items),
    }


def trials(experiment: ExperimentScan, chosen: Selection) -> Report:
    found = [{**summary(trial), "kept_steps": trial.steps} for trial in chosen.trials]
    report = {**_about(experiment), "trials": found}
    column = chosen.sorted_by
    if found and column and column not in found[0] and not column.startswith("params_"):
        report["sorted_by"] = column  # it would not be seen otherwise
        for entry, row in zip(found, chosen.rows, strict=True):
            entry[column] = row.get(column)
    return report


def worker_of(trial: Report) -> str:
    return f"process {trial['pid']} on {trial['host']}" if trial.get("pid") else ""


def _status(trial: Report) -> str:
    status = trial["status"] if trial["feasible"] else f"{trial['status']}, infeasible"
    return f"{status} ({worker_of(trial)})" if trial["pid"] else str(status)


def _kept(steps: list[int]) -> str:
    shown = steps if len(steps) <= 5 else [steps[0], "..", *steps[-2:]]
    return ",".join(map(str, shown)) or "-"


def say_trials(report: Report) -> None:
    extra = [report["sorted_by"]] if "sorted_by" in report else []
    rows = [
        [
            trial["id"],
            _status(trial),
            str(trial["step"]),
            output.number(trial["value"]),
            *(output.number(trial[name]) for name in extra),
            _kept(trial["kept_steps"]),
            format_size(trial["disk_bytes"]),
            " ".join(f"{name}={output.number(value)}" for name, value in trial["params"].items()),
        ]
        for trial in report["trials"]
    ]
    if rows:
        header = ["trial", "status", "step", "value", *extra, "kept steps", "disk", "params"]
        output.table(header, rows, left=(0, 1, 4 + len(extra), 6 + len(extra)))
    best = f" Best: {_best(report)}." if report["best"] else ""
    size = format_size(report["disk_bytes"])
    output.say(f"{report['task']}/{report['name']}: {_statuses(report)}; {size}.{best}")


def trial_states(experiment: ExperimentScan, trial: TrialScan) -> Report:
    """Report a trial's checkpoints and its other states."""
    checkpoints = []
    others = []
    names = {item.name for item in trial.items}
    best = experiment.best[1] if experiment.best and experiment.best[0] is trial.dir else None
    for item in trial.items:
        entry = {"file": item.name, "disk_bytes": unique_bytes([item])}
        if item.kind is ItemKind.CHECKPOINT:
            flags = {"pinned": trial_dir.pin_file(item.step) in names, "best": item.step == best}
            value = trial.record.progress.history.get(item.step)
            checkpoints.append({**entry, "step": item.step, "value": value, **flags})
        elif item.kind not in (ItemKind.OTHER, ItemKind.LITTER):
            others.append({**entry, "kind": item.kind.value})
    about = {"path": trial.dir.folder.label, **summary(trial)}
    return {**about, "checkpoints": checkpoints, "other_states": others}


def say_states(report: Report) -> None:
    rows = [
        [
            entry["file"],
            output.number(entry.get("step")),
            output.number(entry.get("value")),
            format_size(entry["disk_bytes"]),
            entry.get("kind") or ", ".join(flag for flag in ("best", "pinned") if entry[flag]),
        ]
        for entry in report["checkpoints"] + report["other_states"]
    ]
    if rows:
        output.table(["file", "step", "value", "disk", ""], rows, left=(0, 4))
    else:
        output.say("No checkpoints.")
