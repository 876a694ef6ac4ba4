"""The trainer's own files: its logs, and the checkpoints that the user asked for.

What is known of them belongs to the trial, not to a step. So it lies in the trial's storage, and a
fork starts its own.
"""

from __future__ import annotations

import csv
import os
import tempfile
from typing import Any

from trialstore._adapters.patches import missing
from trialstore._adapters.steps import Stepper
from trialstore._errors import warn
from trialstore._format.encode import is_plain


def is_about_outputs(pl: Any, callback: Any) -> bool:
    """Whether a callback's state is paths or the time, which no two runs share."""
    return isinstance(callback, pl.callbacks.ModelCheckpoint | pl.callbacks.Timer)


def _is_default_checkpoint(pl: Any, callback: Any) -> bool:
    """Whether a callback is like the one that Lightning adds, which copies every epoch."""
    if type(callback) is not pl.callbacks.ModelCheckpoint:
        return False
    # Its file system is no option, and differs from the next one's just after a fork.
    options = {k: v for k, v in vars(pl.callbacks.ModelCheckpoint()).items() if is_plain(v)}
    return all(getattr(callback, name) == default for name, default in options.items())


class Outputs:
    """The files of one call of a trainer. Make it before the trainer opens its logs."""

    def __init__(self, pl: Any, stepper: Stepper, trainer: Any) -> None:
        self._pl = pl
        self._trainer = trainer
        self._storage = stepper.run.trial.storage
        self._name = stepper.name
        self._saved = self._storage.load(self._name) if self._storage.exists(self._name) else {}
        self._has_config = False
        trainer.callbacks = [x for x in trainer.callbacks if not _is_default_checkpoint(pl, x)]
        for callback in trainer.callbacks:
            # LightningCLI refuses to find its config.yaml, which an earlier run has written.
            if hasattr(pl, "cli") and isinstance(callback, pl.cli.SaveConfigCallback):
                callback.overwrite |= bool(self._saved or stepper.saved)
                self._has_config = True
        for key, logger in self._loggers().items():
            if key in self._saved.get("versions", {}):
                self._go_on_with(logger, self._saved["versions"][key])

    def _loggers(self) -> dict[str, Any]:
        """The loggers that would open a new folder for each run."""
        kinds = self._pl.loggers.CSVLogger, self._pl.loggers.TensorBoardLogger
        found = (each for each in self._trainer.loggers if isinstance(each, kinds))
        return {f"{type(each).__name__} {each.root_dir}": each for each in found}

    def _go_on_with(self, logger: Any, version: Any) -> None:
        if missing(logger, "_version", "_experiment", "_fs"):
            warn(
                f"In this release of Lightning, each resume starts a new {type(logger).__name__}. "
                "Install a release that trialstore's manual names."
            )
            return
        logger._version = version
        logger._experiment = None
        if isinstance(logger, self._pl.loggers.CSVLogger):
            logger._experiment = self._appending_writer(logger._fs, logger.log_dir)

    def _appending_writer(self, files: Any, folder: str) -> Any:
        """A CSVLogger's writer, made elsewhere since a new one deletes the metrics it finds."""
        path = os.path.join(folder, "metrics.csv")
        if not files.isfile(path):
            return None
        with tempfile.TemporaryDirectory() as empty:
            writer = self._pl.loggers.csv_logs.ExperimentWriter(empty)
        with files.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
        writer._fs = files
        writer.log_dir = folder
        writer.metrics_file_path = path
        return writer

    def _callbacks(self) -> dict[str, Any]:
        found = self._trainer.callbacks
        return {each.state_key: each for each in found if is_about_outputs(self._pl, each)}

    @property
    def saved_callbacks(self) -> dict[str, Any]:
        """The saved states of the callbacks that are about outputs, by their keys."""
        return dict(self._saved.get("callbacks", {}))

    def _versions(self) -> dict[str, Any]:
        return {key: logger.version for key, logger in self._loggers().items()}

    def save(self) -> None:
        """Write what is known of the outputs, if that may have changed."""
        states = {key: each.state_dict() for key, each in self._callbacks().items()}
        versions = self._versions()
        is_new = versions != self._saved.get("versions", {}) or (
            self._has_config and not self._saved
        )
        if (states or is_new) and self._trainer.is_global_zero:
            self._saved = {"versions": versions, "callbacks": states}
            self._storage.save(self._name, self._saved)
