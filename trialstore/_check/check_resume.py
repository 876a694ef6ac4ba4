"""``check_resume``: two straight runs and one with pauses, one after another."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from trialstore._check.processes import Processes
from trialstore._check.report import ResumeCheck, compare
from trialstore._check.session import Job, Result
from trialstore._checks import check_count
from trialstore._errors import MisuseError, warn
from trialstore._format.devices import Device
from trialstore._search.objective import Objective, check_objective


def check_resume(
    objective: Objective,
    *,
    params: Mapping[str, Any] | None = None,
    steps: int = 3,
    device: Device = "cpu",
) -> ResumeCheck:
    """Find out whether an objective resumes bit for bit. Print the result for a diagnosis.

    It trains the first steps twice straight, and once with a pause after each, in a temporary
    store. Every entry is a fresh process. It compares the tracked objects, ``run.state`` and the
    reported numbers at each step.

    Args:
        objective: ``objective(trial, run)``, as for `optimize`.
        params: The values that ``trial.suggest_*`` gives. The rest are drawn, the same each time.
        steps: How many steps to train, 2 or more. A fault shows only in the steps that it affects.
        device: What ``run.device`` is.

    Raises:
        MisuseError: The objective can't be pickled, or trains fewer than two steps.
        Exception: Whatever the objective raises when it is trained straight.
    """
    check_objective(objective)
    steps = check_count(steps, "steps", 2)
    if params is not None and not isinstance(params, Mapping):
        raise MisuseError(f"params is a dict such as {{'lr': 0.01}}, not {params!r}.")
    with (
        tempfile.TemporaryDirectory(prefix="trialstore-check-") as folder,
        closing(Processes(objective)) as processes,
    ):

        def train(params: dict[str, Any], stride: int, may_fail: bool = False) -> Result:
            whole = Result(params=params, is_over=False)
            while not whole.is_over and (step := max(whole.steps, default=0)) < steps:
                job = Job(f"{folder}/root", whole.params, device, min(step + stride, steps))
                part = processes.run(job)
                whole.error = part.error
                whole.error_text = part.error_text
                whole.warnings += part.warnings
                if part.error is not None:
                    break
                whole.steps.update(part.steps)
                whole.params = {**whole.params, **part.params}
                whole.is_over = part.is_over
                whole.untracked |= part.untracked
                suggested.update(part.params)
            shutil.rmtree(f"{folder}/root", ignore_errors=True)
            if whole.error is not None and not may_fail:
                whole.error.reraise()
            return whole

        suggested: set[str] = set()
        first = train(dict(params or {}), steps)
        if len(first.steps) < 2:
            raise MisuseError(
                f"The objective trained {len(first.steps)} of run.steps(n), and there is nothing "
                "to resume with fewer than 2."
            )
        if unused := sorted(map(str, first.params.keys() - suggested)):
            warn(f"params has {unused}, which the objective did not suggest in {steps} steps.")
        return compare(first, train(first.params, steps), train(first.params, 1, may_fail=True))
