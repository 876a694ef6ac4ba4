"""The trainer's own files: its logs, and the checkpoints that the user asked for.

What is known of them belongs to the trial, not to a step. So it lies in the trial's storage, and a
fork starts its own.
"""

from __future__ import annotations

import csv
import os
import tempfile
from typing import Any

from trialstore import Trial

_NAME = "lightning"


def is_about_outputs(pl: Any, callback: Any) -> bool:
    """Its state is paths or the time, which no two runs share."""
    return isinstance(callback, pl.callbacks.ModelCheckpoint | pl.callbacks.Timer)


class Outputs:
    """Make it before the trainer opens its logs."""

    def __init__(self, pl: Any, trial: Trial, trainer: Any) -> None:
        self._pl = pl
        self._storage = trial.storage
        self._trainer = trainer
        self._saved = self._storage.load(_NAME) if self._storage.exists(_NAME) else {}
        # Only this flag tells the ModelCheckpoint that Lightning added from one of the user's.
        if trainer._callback_connector._pending_litmodels_tip:
            trainer._callback_connector._pending_litmodels_tip = False
            trainer.callbacks.remove(trainer.checkpoint_callback)
        for key, logger in self._loggers().items():
            if (version := self._saved.get("versions", {}).get(key)) is not None:
                logger._version = version
                logger._experiment = None
                if isinstance(logger, pl.loggers.CSVLogger):
                    logger._experiment = self._appending_writer(logger.log_dir)

    def _loggers(self) -> dict[str, Any]:
        """Those that would open a new folder for each run."""
        kinds = self._pl.loggers.CSVLogger, self._pl.loggers.TensorBoardLogger
        found = (each for each in self._trainer.loggers if isinstance(each, kinds))
        return {f"{type(each).__name__} {each.root_dir}": each for each in found}

    def _appending_writer(self, folder: str) -> Any:
        path = os.path.join(folder, "metrics.csv")
        if not os.path.isfile(path):
            return None
        with tempfile.TemporaryDirectory() as empty:  # it deletes the metrics that it finds
            writer = self._pl.loggers.csv_logs.ExperimentWriter(empty)
        with open(path, newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
        writer.log_dir = folder
        writer.metrics_file_path = path
        return writer

    def _callbacks(self) -> dict[str, Any]:
        found = self._trainer.callbacks
        return {each.state_key: each for each in found if is_about_outputs(self._pl, each)}

    def start(self) -> None:
        for key, callback in self._callbacks().items():
            if state := self._saved.get("callbacks", {}).get(key):
                callback.load_state_dict(state)
        if self._versions() != self._saved.get("versions", {}):
            self._write()

    def _versions(self) -> dict[str, Any]:
        return {key: logger.version for key, logger in self._loggers().items()}

    def save(self) -> None:
        if self._callbacks():
            self._write()

    def _write(self) -> None:
        if not self._trainer.is_global_zero:
            return
        states = {key: each.state_dict() for key, each in self._callbacks().items()}
        self._storage.save(_NAME, {"versions": self._versions(), "callbacks": states})
