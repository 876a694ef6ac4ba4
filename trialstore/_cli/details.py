"""What `show` reports: one trial, or one file, from records and headers alone."""

import math

from trialstore._backends.base import Folder
from trialstore._checks import natural
from trialstore._cli import listing, output
from trialstore._cli.listing import Report
from trialstore._cli.paths import Location, kept_step
from trialstore._errors import CorruptStateError, MisuseError, warn
from trialstore._format.header import KEY, is_state, read_header
from trialstore._handles import results
from trialstore._storage import states
from trialstore._store import history
from trialstore._store.history import Progress
from trialstore._units import format_size

_MOST_STEPS = 30
_MOST_TENSORS = 40
_BARS = "▁▂▃▄▅▆▇█"
_WIDEST_CURVE = 60


def describe(location: Location, step: int | None) -> Report:
    """Report on the file, the trial, or the experiment's best trial."""
    if location.file is not None:
        choice = location.checkpoint(step)
        return _describe_file(choice.folder, choice.file)
    if location.level in ("trial", "copy"):
        (experiment,) = location.experiments()
        trial = experiment.trials[0]
        best = None
    else:
        experiment, trial, best = location.best()
    record = trial.record
    report = {
        **listing.trial_states(experiment, trial),
        "parent": record.parent and {"trial": record.parent[0], "step": record.parent[1]},
        "history": record.progress.history,
        "metrics": record.progress.metrics,
        "traceback": record.traceback,
        "runs": [{"after_step": run.step, **results.ran_columns(run)} for run in record.runs],
        "file": None,
        "tensors": [],
    }
    if trial.steps or step is not None:
        file = states.step_file(kept_step(trial.dir, trial.steps, best if step is None else step))
        try:
            report.update(file=file, tensors=_tensors(trial.dir.folder, file))
        except FileNotFoundError:
            if file not in trial.dir.folder.names():  # retention has moved on
                return describe(location, step)
            raise
        except CorruptStateError as error:
            warn(str(error))
    return report


def _describe_file(folder: Folder, file: str) -> Report:
    label = f"{folder.label}/{file}"
    with folder.open(file) as source:
        if not is_state(source) and states.step_of(file) is None:
            raise MisuseError(f"{label} has no trialstore header: it is raw, or another tool's.")
        info = read_header(source).info
    report: Report = {"path": label, "file": file, "tensors": _tensors(folder, file)}
    if "step" in info:
        progress, gaps = history.read(folder, info, Progress())
        if gaps:
            warn(
                f"The curve lacks steps from {gaps[-1].after + 1} to {gaps[0].last}: a checkpoint "
                f"leaves its older values in {history.FOLDER}, in its trial's folder."
            )
        report.update(id=info["trial"], params=info["params"], value=progress.value)
        report.update(step=progress.step, history=progress.history, metrics=progress.metrics)
    return report


def _tensors(folder: Folder, file: str) -> list[Report]:
    with folder.open(file) as source:
        header = read_header(source)
    entries = states.entries_of(folder, file, header)
    return [
        {
            "name": name,
            "dtype": entry.dtype,
            "shape": entry.shape,
            "bytes": entry.nbytes,
            "shared": name in header.shared,
        }
        for name, entry in sorted(entries.items(), key=lambda pair: natural(pair[0]))
        if "step" not in header.info or _is_users(name)
    ]


def _is_users(name: str) -> bool:
    """Whether a checkpoint's tensor is the user's, and not an RNG state or another of ours."""
    return not name.startswith(f"{KEY}.") or name.startswith(f"{KEY}.state.")


def _sparkline(values: list[float]) -> str:
    """Draw a curve as one line of bars. A value that is not finite is a gap."""
    values = values[:: -math.ceil(len(values) / _WIDEST_CURVE)][::-1]
    finite = [value for value in values if math.isfinite(value)]
    low = min(finite, default=0)
    high = max(finite, default=0)
    span = high / 2 - low / 2 or 1  # halved, so that the widest range can't overflow
    return "".join(
        _BARS[round((value / 2 - low / 2) / span * 7)] if math.isfinite(value) else " "
        for value in values
    )


def _say_curve(values: dict[int, float], metrics: dict[int, dict[str, float]]) -> None:
    names = list(dict.fromkeys(name for each in metrics.values() for name in each))
    steps = sorted({*values, *metrics})
    shown = steps[:: -math.ceil(len(steps) / _MOST_STEPS)][::-1]
    cut = f" ({len(shown)} of {len(steps)} steps; --json has all)" if shown != steps else ""
    output.say(f"\nCurve{cut} {_sparkline(list(values.values())) if values else ''}".rstrip())
    rows = [
        [str(s), *map(output.number, [values.get(s), *map(metrics.get(s, {}).get, names)])]
        for s in shown
    ]
    output.table(["step", "value", *map(output.plain, names)], rows, left=())


def _say_tensors(file: str, tensors: list[Report]) -> None:
    size = format_size(sum(tensor["bytes"] for tensor in tensors))
    cut = f" (the first {_MOST_TENSORS}; --json has all)" if len(tensors) > _MOST_TENSORS else ""
    output.say(f"\n{file} holds {output.count(len(tensors), 'tensor')}, {size}{cut}")
    rows = [
        [t["name"], t["dtype"], str(t["shape"]), format_size(t["bytes"]), "shared" * t["shared"]]
        for t in tensors[:_MOST_TENSORS]
    ]
    if rows:
        output.table(["tensor", "dtype", "shape", "size", ""], rows, left=(0, 1, 2, 4))


def _say_constraints(constraints: dict[str, float]) -> None:
    rows = [
        [name, output.number(value), "met" if value <= 0 else "not met"]
        for name, value in constraints.items()
    ]
    output.say()
    output.table(["constraint", "value", ""], rows, left=(0, 2))


def _say_runs(runs: list[Report]) -> None:
    """Say what ran the trial, with a row for each change of that."""
    rows = [
        [
            str(run["after_step"] + 1),
            (run["git_commit"] or "-") + (" (changed)" if run["git_changed"] else ""),
            *(
                run[name] or "-"
                for name in ("objective_checksum", "python_version", "torch_version")
            ),
        ]
        for run in runs
    ]
    output.say()
    output.table(["from step", "commit", "objective", "Python", "torch"], rows, left=(1, 2, 3, 4))


def say(report: Report) -> None:
    facts = [
        [name, output.number(report[name])]
        for name in ("id", "status", "reason", "step", "value")
        if report.get(name) is not None
    ]
    if worker := listing.worker_of(report):
        facts.append(["run by", worker])
    if parent := report.get("parent"):
        facts.append(["forked from", f"trial {parent['trial']}, step {parent['step']}"])
    output.table(["path", output.plain(report["path"])], facts, left=(0, 1))
    if params := report.get("params"):
        output.say()
        output.table(["param", "value"], [[k, str(v)] for k, v in params.items()], left=(0, 1))
    if constraints := report.get("constraints"):
        _say_constraints(constraints)
    if runs := report.get("runs"):
        _say_runs(runs)
    if report.get("history") or report.get("metrics"):
        _say_curve(report["history"], report["metrics"])
    if "checkpoints" in report:
        output.say()
        listing.say_states(report)
    if report["file"] is not None:
        _say_tensors(report["file"], report["tensors"])
    if report.get("traceback"):
        output.say(f"\n{report['traceback'].rstrip().expandtabs()}")
