"""The ``trialstore`` command. It exits with 1 if `verify` found damage, and with 2 on an error."""

import sys
import warnings
from collections.abc import Sequence

from trialstore._cli import output
from trialstore._cli.commands import app
from trialstore._errors import TrialStoreError, TrialStoreWarning


def main(arguments: Sequence[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("default", TrialStoreWarning)
        warnings.showwarning = lambda message, *_, **__: output.note(f"warning: {message}")
        try:
            app(arguments, prog_name="trialstore")
        except (TrialStoreError, OSError) as error:
            output.note(f"error: {output.in_flags(str(error))}")
            sys.exit(2)
