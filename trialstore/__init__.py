"""Keep the state of hyperparameter-search trials: pause them, resume them, survive any crash."""

import importlib
from typing import TYPE_CHECKING, Any

from trialstore._backends.posix.atomic import safe_write
from trialstore._errors import (
    CorruptStateError,
    DeviceUnavailableError,
    FormatVersionError,
    Interrupted,
    LockTimeoutError,
    LostStateError,
    MisuseError,
    OwnershipLostError,
    RankError,
    RestoreError,
    StateNotFoundError,
    TrialBusyError,
    TrialStoreError,
    TrialStoreWarning,
    UnsupportedStateError,
)
from trialstore._gc.collect import CollectionEntry, CollectionReport
from trialstore._gc.usage import Usage
from trialstore._handles.store import Experiment, Store
from trialstore._handles.trial import Checkpoint, Run, Trial
from trialstore._run.hooks import Verdict
from trialstore._run.steps import Steps, loop
from trialstore._signals import Protected
from trialstore._storage.base import BaseStorage, NoStorage
from trialstore._storage.meta import BaseMetaStorage, FileMetaStorage, InMemoryMetaStorage
from trialstore._storage.storages import FileStateStorage, InMemoryStorage, load, save

if TYPE_CHECKING:
    from trialstore._check.check_resume import check_resume
    from trialstore._check.report import ResumeCheck
    from trialstore._search.optimize import optimize
    from trialstore._search.resumable import resumable
    from trialstore._search.study.journal import open_study
    from trialstore._search.summary import summary_study
    from trialstore._torch.weights import LoadReport, load_weights
    from trialstore.schedulers.asha import ASHA
    from trialstore.schedulers.base import Fork, Resume, Retire, Scheduler, Start
    from trialstore.schedulers.freeze_thaw import FreezeThaw
    from trialstore.schedulers.pbt import PBT
    from trialstore.schedulers.views import SearchView, TrialView

__version__ = "0.3.0"

StateStorage = FileStateStorage

# Imported on first use, because they bring in torch or Optuna.
_LAZY = {
    "ASHA": "schedulers.asha",
    "PBT": "schedulers.pbt",
    "Fork": "schedulers.base",
    "FreezeThaw": "schedulers.freeze_thaw",
    "Resume": "schedulers.base",
    "Retire": "schedulers.base",
    "Scheduler": "schedulers.base",
    "SearchView": "schedulers.views",
    "Start": "schedulers.base",
    "TrialView": "schedulers.views",
    "LoadReport": "_torch.weights",
    "ResumeCheck": "_check.report",
    "check_resume": "_check.check_resume",
    "load_weights": "_torch.weights",
    "open_study": "_search.study.journal",
    "optimize": "_search.optimize",
    "resumable": "_search.resumable",
    "summary_study": "_search.summary",
}

__all__ = [
    "ASHA",
    "PBT",
    "BaseMetaStorage",
    "BaseStorage",
    "Checkpoint",
    "CollectionEntry",
    "CollectionReport",
    "CorruptStateError",
    "DeviceUnavailableError",
    "Experiment",
    "FileMetaStorage",
    "FileStateStorage",
    "Fork",
    "FormatVersionError",
    "FreezeThaw",
    "InMemoryMetaStorage",
    "InMemoryStorage",
    "Interrupted",
    "LoadReport",
    "LockTimeoutError",
    "LostStateError",
    "MisuseError",
    "NoStorage",
    "OwnershipLostError",
    "Protected",
    "RankError",
    "RestoreError",
    "Resume",
    "ResumeCheck",
    "Retire",
    "Run",
    "Scheduler",
    "SearchView",
    "Start",
    "StateNotFoundError",
    "StateStorage",
    "Steps",
    "Store",
    "Trial",
    "TrialBusyError",
    "TrialStoreError",
    "TrialStoreWarning",
    "TrialView",
    "UnsupportedStateError",
    "Usage",
    "Verdict",
    "check_resume",
    "load",
    "load_weights",
    "loop",
    "open_study",
    "optimize",
    "resumable",
    "safe_write",
    "save",
    "summary_study",
]

if not TYPE_CHECKING:  # so that type checkers still flag a misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("lightning", "transformers"):  # extras, which `import *` must not need
            return importlib.import_module(f"trialstore.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'trialstore' has no attribute {name!r}")
        return getattr(importlib.import_module(f"trialstore.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
