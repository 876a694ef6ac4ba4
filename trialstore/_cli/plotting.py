"""Draw each experiment as one row: its learning curves, and its disk use by status."""

import math
from collections import Counter
from itertools import pairwise

from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trialstore._backends.posix import atomic
from trialstore._cli import output
from trialstore._cli.paths import Location
from trialstore._errors import MisuseError
from trialstore._gc import usage
from trialstore._gc.scan import ExperimentScan, TrialScan
from trialstore._store.record import Status
from trialstore._units import format_size

_MOST_ROWS = 12
_LARGEST = 1e100  # values are drawn within it, or an axis's arithmetic would overflow
_GREY = "#6b7280"
_INK = "#111827"
# From Okabe and Ito's palette for colour-blind readers. Later ones are drawn on top.
_COLORS = {
    Status.NEW: "#cccccc",
    Status.PRUNED: "#999999",
    Status.PAUSED: "#56b4e9",
    Status.INTERRUPTED: "#e69f00",
    Status.FAILED: "#d55e00",
    Status.RUNNING: "#cc79a7",
    Status.COMPLETE: "#009e73",
}


def write(location: Location, target: str) -> None:
    experiments = [experiment for experiment in location.experiments() if experiment.trials]
    if not experiments:
        raise MisuseError(
            f"{location.folder.label} holds no trials to plot. Name an experiment in which a "
            "trial has run."
        )
    if len(experiments) > _MOST_ROWS:
        raise MisuseError(
            f"{location.folder.label} holds {len(experiments)} experiments. Name a task, or one "
            "experiment."
        )
    with rc_context({"font.size": 10, "axes.spines.top": False, "axes.spines.right": False}):
        figure = draw(experiments)
        with atomic.replacing(target) as fd, open(fd, "wb", closefd=False) as file:
            figure.savefig(file, format=target.rpartition(".")[2].lower(), dpi=130)


def draw(experiments: list[ExperimentScan]) -> Figure:
    figure = Figure(figsize=(11.5, 4.8 * len(experiments)), layout="constrained")
    rows = figure.subplots(len(experiments), 2, squeeze=False, width_ratios=[2.3, 1])
    for experiment, (curves, disk) in zip(experiments, rows, strict=True):
        _draw_curves(curves, experiment)
        _draw_disk(disk, experiment)
    return figure


def _literal(text: str) -> str:
    return output.plain(text).replace("$", r"\$")  # or it would be read as mathematics


def _forked_at(trial: TrialScan) -> int:
    return trial.record.parent[1] if trial.record.parent else 0


def _drawn(value: float) -> float:
    return max(-_LARGEST, min(value, _LARGEST)) if abs(value) > 1 / _LARGEST else 0


def _curve(trial: TrialScan) -> dict[int, float]:
    """Return the points to draw. A fork's curve starts where it left its parent's."""
    start = _forked_at(trial)
    history = sorted(trial.record.progress.history.items())
    return {
        step: _drawn(value) for step, value in history if step >= start and math.isfinite(value)
    }


def _draw_curves(axes: Axes, experiment: ExperimentScan) -> None:
    curves = {trial: curve for trial in experiment.trials if (curve := _curve(trial))}
    last = max((max(curve) for curve in curves.values()), default=1)
    crowd = Counter(max(curve) for curve in curves.values())
    for trial, curve in curves.items():
        status = trial.record.status
        steps = list(curve)
        values = list(curve.values())
        # The few that went far stand out from the many that stopped early.
        alpha = max(0.3, min(1, 2.5 / math.sqrt(crowd[steps[-1]])))
        axes.plot(
            steps,
            values,
            color=_COLORS[status],
            alpha=alpha,
            linewidth=1.8 if status is Status.COMPLETE else 1.1,
            marker="o",
            markersize=4.5,
            markeredgewidth=0,
            markevery=[-1],
            zorder=2 + list(_COLORS).index(status) / 10,
            label=trial.dir.id,
        )
    statuses = Counter(trial.record.status for trial in experiment.trials)
    legend = [
        Line2D([], [], color=color, marker="o", markersize=4, label=f"{statuses[status]} {status}")
        for status, color in reversed(_COLORS.items())
        if status in statuses
    ]
    if experiment.best and any(trial.dir is experiment.best[0] for trial in experiment.trials):
        best, step, value = experiment.best
        label = _literal(f"best: {value:.4g}, trial {best.id} at step {step}")
        legend += axes.plot(
            step, _drawn(value), "*", color=_INK, markersize=12, zorder=4, label=label
        )
    axes.legend(
        handles=legend, loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False
    )
    _draw_steps(axes, experiment, curves, last)
    _scale_values(axes, [value for curve in curves.values() for value in curve.values()])
    if not curves:
        axes.text(0.5, 0.5, "no values reported", ha="center", transform=axes.transAxes)
    better = {"maximize": " (higher is better)", "minimize": " (lower is better)"}
    axes.set_ylabel("value" + better.get(experiment.direction or "", ""))
    axes.grid(axis="y", color="#e5e7eb", linewidth=0.6)
    name = "/".join(experiment.dir.folder.label.split("/")[-2:])
    title = f"{name}: {output.count(len(experiment.trials), 'trial')}"
    axes.set_title(_literal(title), loc="left", fontweight="bold", pad=20)


def _draw_steps(
    axes: Axes, experiment: ExperimentScan, curves: dict[TrialScan, dict[int, float]], last: int
) -> None:
    """Set up the axis of steps, with a line at each rung."""
    judged = Counter(
        rung
        for trial in experiment.trials
        for rung in trial.record.search_state.rungs
        if rung > _forked_at(trial)  # the earlier ones were its parent's
    )
    rungs = sorted(judged)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    # Rungs that grow by a factor would crowd the left edge of a linear axis.
    if len(rungs) > 1 and all(b > 1.5 * a for a, b in pairwise(rungs)):
        axes.set_xscale("log")
        first = min((min(curve) for curve in curves.values()), default=1)
        ticks = sorted({first, *rungs, last})
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_xticks([], minor=True)
        axes.set_xlabel("step (log scale)")
    for rung in rungs:
        axes.axvline(rung, color=_GREY, linestyle=(0, (3, 3)), linewidth=0.7, zorder=1)
        if len(rungs) <= 6:
            axes.text(
                rung,
                1.01,
                f"rung, {output.count(judged[rung], 'trial')}",
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="bottom",
                color=_GREY,
                fontsize=8.5,
            )


def _scale_values(axes: Axes, values: list[float]) -> None:
    """Keep a trial that diverged from flattening all the others."""
    if len(values) < 2:
        return
    values = sorted(values)
    low = values[0]
    middle = values[len(values) // 2]
    high = values[-1]
    lower = values[len(values) // 10]
    upper = values[-1 - len(values) // 10]
    reach = 3 * (upper - lower)
    if low > 0 and high > 10 * middle:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < 1e4 * low else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        if high > 1000 * middle:
            axes.set_ylim(low / 1.3, 1000 * middle)
    elif reach and high - low > 20 * reach:
        axes.set_ylim(max(low, lower - reach) - reach / 30, min(high, upper + reach) + reach / 30)


def _draw_disk(axes: Axes, experiment: ExperimentScan) -> None:
    used = usage.measure(experiment)
    parts = {s: used.by_status[s] for s in reversed(_COLORS) if s in used.by_status}
    for row, (status, part) in enumerate(parts.items()):
        kept = part.disk_bytes - part.reclaimable_bytes
        color = _COLORS[status]
        axes.barh(row, kept, height=0.6, color=color)
        bars = axes.barh(
            row, part.reclaimable_bytes, height=0.6, left=kept, color=color, alpha=0.35
        )
        axes.bar_label(bars, [format_size(part.disk_bytes)], padding=4)
    axes.set_yticks(range(len(parts)), list(map(str, parts)))
    axes.set_ylim(max(len(parts), 4) - 0.5, -0.5)
    axes.set_xlim(0, 1.3 * max(1, *(part.disk_bytes for part in parts.values())))
    axes.set_xticks([])
    axes.tick_params(axis="y", length=0)
    axes.spines[["bottom", "left"]].set_visible(False)
    legend = [
        Patch(color=_GREY, label="protected"),
        Patch(color=_GREY, alpha=0.35, label="reclaimable"),
    ]
    axes.legend(
        handles=legend, loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, frameon=False
    )
    axes.set_title(f"Disk: {format_size(used.disk_bytes)}", loc="left", fontweight="bold", pad=20)
    if sum(part.disk_bytes for part in parts.values()) > used.disk_bytes:
        axes.set_xlabel("a shared file counts in each bar", color=_GREY)
