"""Find out what runs a trial: the git commit, and the versions of Python and torch.

Nothing here keeps an environment variable or a diff, since either may hold a secret.
"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from functools import lru_cache

from msgspec.structs import replace

from trialstore._format.records import Provenance

# One call gives the commit and the changed files, and takes none of the user's git locks.
_GIT_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno")
_COMMIT_LINE = b"# branch.oid "
_GIT_SECONDS = 10


def look(objective: str | None = None, source_file: str | None = None) -> Provenance:
    """Describe the code that runs now. It starts git, so call it once, and outside the guard.

    Args:
        objective: A checksum of the objective's code.
        source_file: The file that defines the objective. By default, the main script.
    """
    import torch

    commit, has_changes = _ask_git(_project_folder(source_file))
    return Provenance(
        commit=commit,
        has_changes=has_changes,
        objective=objective,
        python=platform.python_version(),
        torch=str(torch.__version__),
    )


@lru_cache(maxsize=1)
def of_this_process() -> Provenance:
    """What runs a trial outside a search. A process keeps the code that it has imported."""
    return look()


def extended(runs: tuple[Provenance, ...], ran: Provenance, step: int) -> tuple[Provenance, ...]:
    """A trial's `runs`, with one that begins after `step` if it differs from the last."""
    if runs and replace(runs[-1], step=ran.step) == ran:
        return runs
    # An earlier run that left no step behind has not shaped the trial.
    earlier = tuple(run for run in runs if run.step < step)
    if len(earlier) < len(runs):
        return extended(earlier, ran, step)
    return (*runs, replace(ran, step=step))


def _project_folder(source_file: str | None) -> str:
    """The folder of the user's own code. A notebook's or a launcher's is the working folder."""
    for file in (source_file, getattr(sys.modules.get("__main__"), "__file__", None)):
        if file and os.path.isfile(file):
            folder = os.path.dirname(os.path.realpath(file))
            installed = (os.path.realpath(top) + os.sep for top in (sys.prefix, sys.base_prefix))
            if "site-packages" not in folder and not folder.startswith(tuple(installed)):
                return folder
    return os.curdir


def _ask_git(folder: str) -> tuple[str | None, bool | None]:
    """The commit, and whether tracked files differ from it. Both are None outside a repository."""
    try:
        status = subprocess.run(
            _GIT_STATUS,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None, None
    lines = status.stdout.splitlines()
    commits = [line.removeprefix(_COMMIT_LINE) for line in lines if line.startswith(_COMMIT_LINE)]
    if not commits or not commits[0].isalnum():  # "(initial)" before the first commit
        return None, None
    return commits[0].decode(), any(not line.startswith(b"#") for line in lines)
