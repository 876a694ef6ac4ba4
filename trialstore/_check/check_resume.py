"""``check_resume``: two straight runs and one with pauses, one after another."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from trialstore._check.entry import Job, Training
from trialstore._check.processes import Processes
from trialstore._check.report import ResumeCheck, compare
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

    It trains the first steps of each loop twice straight, and once with a pause after each step, in
    a temporary store. Every entry is a fresh process. It compares the models, the variables and the
    reported numbers at each step, and the value that the objective then returns.

    Args:
        objective: As for `optimize`.
        params: The values that ``trial.suggest_*`` gives. The rest are drawn, the same each time.
        steps: How many steps of each loop to train, 2 or more. A fault shows only in the steps
            that it affects.
        device: What ``run.device`` is.

    Raises:
        MisuseError: The objective can't be pickled, or trains fewer than two steps.
        Exception: Whatever the objective raises when it is trained straight.
    """
    check_objective(objective)
    steps = check_count(steps, "steps", 2)
    if params is not None and not isinstance(params, Mapping):
        raise MisuseError(f"params must be a dict such as {{'lr': 0.01}}, not {params!r}.")
    with (
        tempfile.TemporaryDirectory(prefix="trialstore-check-") as folder,
        closing(Processes(objective)) as processes,
    ):

        def train(params: Mapping[str, Any], cuts_loops: bool, pauses: bool = False) -> Training:
            root = f"{folder}/root"
            whole = Training(is_over=False)
            while not whole.is_over:
                known = {**params, **whole.params}
                whole.add(processes.run(Job(root, known, device, steps, cuts_loops, pauses)))
            shutil.rmtree(root, ignore_errors=True)
            return whole

        given = dict(params or {})
        first = train(given, cuts_loops=True)
        # The code after a loop may need what only its later steps make.
        cuts_loops = first.error is None or not first.was_cut
        if not cuts_loops:
            first = train(given, cuts_loops)
        _check_trained(first)
        if unused := sorted(map(str, given.keys() - first.params.keys())):
            warn(
                f"params has {unused}, which the objective did not suggest in {steps} steps. "
                "Check the names, or raise steps."
            )
        second = train(first.params, cuts_loops)
        _check_trained(second)
        return compare(first, second, train(first.params, cuts_loops, pauses=True))


def _check_trained(straight: Training) -> None:
    if straight.error is not None:
        straight.error.reraise()
    if len(straight.steps) < 2:
        raise MisuseError(
            f"The objective trained {len(straight.steps)} steps of trialstore.loop or run.steps, "
            "and a check needs 2 or more. Put its training in such a loop."
        )
