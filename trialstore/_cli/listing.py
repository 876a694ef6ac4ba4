"""What `ls` reports. Each report is plain data, printed as JSON or by its `say_` function."""

from collections import Counter
from typing import Any

from trialstore._cli import output
from trialstore._gc import scan as inventory
from trialstore._gc.scan import Stock, Survey, TrialStock
from trialstore._gc.usage import unique_bytes
from trialstore._store import trial_dir as slots
from trialstore._store.record import STATUSES
from trialstore._units import format_size

Report = dict[str, Any]


def _about(stock: Stock) -> Report:
    statuses, best = Counter(trial.record.status for trial in stock.trials), stock.best
    path = stock.home.folder.label
    return {
        "path": path,
        "task": path.split("/")[-2],
        "name": stock.home.folder.name,
        "direction": stock.direction,
        "statuses": {status: statuses[status] for status in STATUSES if status in statuses},
        "best": best and {"trial": best[0].id, "step": best[1], "value": best[2]},
        "disk_bytes": unique_bytes(stock.all_items()),
    }


def _statuses(about: Report) -> str:
    return ", ".join(f"{n} {status}" for status, n in about["statuses"].items()) or "no trials"


def _best(about: Report) -> str:
    best = about["best"]
    return f"{best['value']:.6g} (trial {best['trial']}, step {best['step']})" if best else "-"


def experiments(survey: Survey) -> Report:
    return {"path": survey.folder.label, "experiments": list(map(_about, survey.stocks()))}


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


def summary(trial: TrialStock) -> Report:
    record = trial.record
    return {
        "id": trial.slot.id,
        "status": record.status,
        "reason": record.reason,
        "step": record.progress.step,
        "value": record.value,
        "params": record.params,
        "disk_bytes": unique_bytes(trial.items),
    }


def trials(stock: Stock) -> Report:
    found = [{**summary(trial), "kept_steps": trial.steps} for trial in stock.trials]
    return {**_about(stock), "trials": found}


def _kept(steps: list[int]) -> str:
    shown = steps if len(steps) <= 5 else [steps[0], "..", *steps[-2:]]
    return ",".join(map(str, shown)) or "-"


def say_trials(report: Report) -> None:
    rows = [
        [
            trial["id"],
            trial["status"],
            str(trial["step"]),
            output.number(trial["value"]),
            _kept(trial["kept_steps"]),
            format_size(trial["disk_bytes"]),
            " ".join(f"{name}={output.number(value)}" for name, value in trial["params"].items()),
        ]
        for trial in report["trials"]
    ]
    if rows:
        header = ["trial", "status", "step", "value", "kept steps", "disk", "params"]
        output.table(header, rows, left=(0, 1, 4, 6))
    best = f" Best: {_best(report)}." if report["best"] else ""
    size = format_size(report["disk_bytes"])
    output.say(f"{report['task']}/{report['name']}: {_statuses(report)}; {size}.{best}")


def trial_states(stock: Stock, trial: TrialStock) -> Report:
    checkpoints, others = [], []
    names = {item.name for item in trial.items}
    best = stock.best[1] if stock.best and stock.best[0] is trial.slot else None
    for item in trial.items:
        entry = {"file": item.name, "disk_bytes": unique_bytes([item])}
        if item.kind == inventory.CHECKPOINT:
            marks = {"pinned": slots.pin_file(item.step) in names, "best": item.step == best}
            value = trial.record.progress.history.get(item.step)
            checkpoints.append({**entry, "step": item.step, "value": value, **marks})
        elif item.kind not in (inventory.OTHER, inventory.LITTER):
            others.append({**entry, "kind": item.kind})
    about = {"path": trial.slot.folder.label, **summary(trial)}
    return {**about, "checkpoints": checkpoints, "other_states": others}


def say_states(report: Report) -> None:
    rows = [
        [
            entry["file"],
            output.number(entry.get("step")),
            output.number(entry.get("value")),
            format_size(entry["disk_bytes"]),
            entry.get("kind") or ", ".join(mark for mark in ("best", "pinned") if entry[mark]),
        ]
        for entry in report["checkpoints"] + report["other_states"]
    ]
    if rows:
        output.table(["file", "step", "value", "disk", ""], rows, left=(0, 4))
    else:
        output.say("No checkpoints.")
