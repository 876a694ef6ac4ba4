"""One entry into a trial, in a process of its own, which returns a digest of each step."""

from __future__ import annotations

import argparse
import numbers
import pickle
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import optuna
import torch
import xxhash

from trialstore._errors import RemoteError, TrialStoreWarning
from trialstore._format import container, encode
from trialstore._format.devices import check_device
from trialstore._format.header import KEY
from trialstore._handles.store import Store
from trialstore._handles.trial import Run, Trial
from trialstore._run.hooks import Hooks
from trialstore._search.objective import Objective, takes_run
from trialstore._store.history import Progress
from trialstore._store.record import PAUSED_ITSELF, Outcome, Status
from trialstore._torch.rng import GENERATORS

_STATEFUL = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, *GENERATORS)


@dataclass
class Job:
    root: str
    params: dict[str, Any]
    device: Any
    until: int  # the step to pause at


@dataclass
class Step:
    values: dict[str, str] = field(default_factory=dict)  # by key path: a number, or a hash
    rngs: str = ""
    variables: dict[str, int] = field(default_factory=dict)  # the objective's whole numbers


@dataclass
class Result:
    steps: dict[int, Step] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    untracked: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    is_over: bool = True
    error: RemoteError | None = None
    error_text: str = ""


class _Run(Run):
    def __init__(self, trial: Trial, hooks: _Hooks) -> None:
        super().__init__(trial, hooks)
        self._tracked = hooks.tracked

    def track(self, /, **objects_: Any) -> None:
        super().track(**objects_)
        self._tracked.update(map(id, objects_.values()))


class _Hooks(Hooks):
    seed = 0
    gives_notice = False

    def __init__(self, job: Job, result: Result, first: int) -> None:
        self.device = check_device(job.device)
        self.tracked: set[int] = set()
        self._until = job.until
        self._result = result
        self._first = first

    def judge(self, progress: Progress, is_last: bool) -> Outcome | None:
        if progress.step > self._first:
            step = self._result.steps.setdefault(progress.step, Step())
            for name, value in _variables(sys._getframe()):
                if isinstance(value, int):
                    step.variables[name] = int(value)
                elif isinstance(value, _STATEFUL) and id(value) not in self.tracked:
                    self._result.untracked.add(f"{name} ({type(value).__name__})")
        return PAUSED_ITSELF if progress.step >= self._until and not is_last else None


def _variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """Those of the objective, and of the functions of its module that the loop is in."""
    frames = []
    while frame is not None and frame.f_code is not _train.__code__:
        frames.append(frame)
        frame = frame.f_back
    for each in frames:
        if each.f_globals is frames[-1].f_globals:
            found = {**each.f_globals, **each.f_locals}.items()
            yield from ((name, value) for name, value in found if not name.startswith("_"))


def enter(objective: Objective, job: Job) -> Result:
    result = Result()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrialStoreWarning)
        try:
            _train(objective, job, result)
        except Exception as error:
            result.error = RemoteError(error)
            result.error_text = f"{type(error).__name__}: {error}"
    result.warnings = [str(w.message) for w in caught if issubclass(w.category, TrialStoreWarning)]
    return result


def _train(objective: Objective, job: Job, result: Result) -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    study.enqueue_trial(job.params)
    asked = study.ask()
    returned = None
    store = Store(job.root, allow_pickle=True)  # it reads only what it has just written
    trial = store.experiment("check", "resume", keep_last=job.until, save_every=0).trial(0)
    hooks = _Hooks(job, result, trial.step)
    if hooks.device.type == "cuda":
        torch.cuda.set_device(hooks.device)
    with suppress(optuna.TrialPruned), _Run(trial, hooks) as run:
        returned = objective(asked, run) if takes_run(objective) else objective(asked)
    result.params = asked.params
    result.is_over = trial.status != Status.PAUSED
    history = trial.history
    metrics = trial.metrics
    for number, step in result.steps.items():
        state = trial.load(number)
        ours = state.pop(KEY)
        state["run.state"] = ours["state"]
        state["run.report"] = {**metrics.get(number, {})}
        state["run.report"]["value"] = history.get(number)
        if number == trial.step and result.is_over:
            state["return"] = returned
        step.values = dict(_digests(state, "", ()))
        step.rngs = _hash(ours["rng"])


def _digests(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if id(value) in parents:
        return
    is_object = isinstance(value, argparse.Namespace) or (
        hasattr(value, "__dict__") and not isinstance(value, Mapping | torch.Tensor | type)
    )
    items: Any = vars(value) if is_object and not callable(value) else value
    if isinstance(items, list | tuple | deque):
        items = dict(enumerate(items))
    if isinstance(items, Mapping):
        for key, item in items.items():
            yield from _digests(item, f"{path}/{key}" if path else str(key), (*parents, id(value)))
    elif isinstance(value, torch.nn.Module):
        yield from _digests(value.state_dict(), path, parents)
    elif isinstance(value, set | frozenset):
        yield path, _hash(sorted(map(repr, value)))
    else:
        yield (
            path,
            repr(value) if value is None or isinstance(value, numbers.Number) else _hash(value),
        )


def _hash(value: Any) -> str:
    if not encode.is_plain(value):
        try:
            return "#" + xxhash.xxh3_64_hexdigest(pickle.dumps(value))
        except Exception:
            return f"#{type(value).__name__}"
    snapshot = encode.encode(value, allow_pickle=False)
    digest = xxhash.xxh3_64(snapshot.tree.encode())
    for piece in snapshot.pieces:
        digest.update(
            f"{piece.dtype}{tuple(piece.shape)}{container.checksum_alone(piece)}".encode()
        )
    return f"#{digest.hexdigest()}"
