"""One entry into a checked trial, in a process of its own, which returns a digest of each step."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import optuna
import torch

from trialstore._check import digests
from trialstore._errors import RemoteError, TrialStoreWarning
from trialstore._format.devices import check_device
from trialstore._format.header import KEY
from trialstore._frames import variables
from trialstore._handles.store import Store
from trialstore._handles.trial import Run
from trialstore._run.hooks import Hooks
from trialstore._search.objective import Objective, call_objective, offer_value
from trialstore._store.history import Progress
from trialstore._store.record import PAUSED_ITSELF, Outcome, Status
from trialstore._torch.graph.preexisting import Preexisting

GLOBAL = "global/"  # starts the key path of a number in a global or a class variable
_MOST_LOOPS = 10


@dataclass
class Job:
    """What one entry is to train."""

    root: str
    params: dict[str, Any]
    device: Any
    steps: int  # of each loop, if loops are cut short, and otherwise in all
    cuts_loops: bool  # so that the code after them runs too
    pauses: bool  # after its first step


@dataclass
class Step:
    """What a trial was like after one step."""

    values: dict[str, str] = field(default_factory=dict)  # as `digests` gives them
    rngs: str = ""
    counters: dict[str, int] = field(default_factory=dict)  # the objective's whole numbers


@dataclass
class Training:
    """What one entry, or all of a trial's entries together, have shown."""

    steps: dict[int, Step] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    length: int | None = None  # that the objective's loop has when it is not cut short
    returned: dict[str, str] | None = None
    was_cut: bool = False
    is_over: bool = True
    error: RemoteError | None = None
    error_text: str = ""

    def add(self, entry: Training) -> None:
        """Take in what a later entry has shown."""
        self.steps.update(entry.steps)
        self.params.update(entry.params)
        self.warnings += entry.warnings
        self.length = entry.length
        self.returned = entry.returned
        self.was_cut |= entry.was_cut
        self.is_over = entry.is_over
        self.error = entry.error
        self.error_text = entry.error_text


class _CheckHooks(Hooks):
    """Notes the objective's numbers after each step, and ends the entry where the job says."""

    seed = 0
    gives_notice = False

    def __init__(self, job: Job, objective: Objective, training: Training, first: int) -> None:
        self._shared = Preexisting()
        self._shared.add_objective(objective)
        self.device = check_device(job.device)
        self._job = job
        self._training = training
        self._first = first
        self._most_steps = job.steps

    def cuts_loop_after(self, steps: int) -> bool:
        if not self._job.cuts_loops:
            return False
        self._most_steps = self._job.steps * _MOST_LOOPS
        self._training.was_cut |= steps >= self._job.steps and steps != self.last_step
        return steps >= self._job.steps

    def judge(self, progress: Progress, is_last: bool) -> Outcome | None:
        self._training.length = self.last_step
        if progress.step == self._first:
            return None
        if progress.step not in self._training.steps:
            step = Step(_global_numbers(self._shared), counters=_counters_in(sys._getframe()))
            self._training.steps[progress.step] = step
        has_had_enough = progress.step >= self._most_steps
        if is_last or not (has_had_enough or self._job.pauses):
            return None
        self._training.is_over = has_had_enough
        return PAUSED_ITSELF


def _objectives_frames(frame: FrameType) -> Iterator[FrameType]:
    """The objective's frame, and those of the functions of its module that the loop is in."""
    frames: list[FrameType] = []
    for each in variables.stack(frame):
        if each.f_code is call_objective.__code__:
            yield from (own for own in frames if own.f_globals is frames[-1].f_globals)
            return
        frames.append(each)


def _counters_in(frame: FrameType) -> dict[str, int]:
    """The objective's whole numbers, which no run keeps if it is driven by ``run.start``."""
    return {
        name: value
        for each in _objectives_frames(frame)
        for name, value in variables.read(each).items()
        if type(value) is int and not name.startswith("_")
    }


def _global_numbers(shared: Preexisting) -> dict[str, str]:
    """The numbers in the globals and the classes that the objective's code names."""
    named = {name: namespace.get(name) for name, namespace in shared.globals.items()}
    for name, value in list(named.items()):
        if isinstance(value, type):
            named.update({f"{name}.{key}": own for key, own in vars(value).items()})
    numbers = {name: value for name, value in named.items() if type(value) in (int, float)}
    return {GLOBAL + name: repr(value) for name, value in numbers.items()}


def enter(objective: Objective, job: Job) -> Training:
    training = Training()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrialStoreWarning)
        try:
            _train(objective, job, training)
        except Exception as error:
            training.steps.clear()
            training.is_over = True
            training.error = RemoteError(error)
            training.error_text = f"{type(error).__name__}: {error}"
    ours = [each for each in caught if issubclass(each.category, TrialStoreWarning)]
    training.warnings = [str(each.message) for each in ours]
    return training


def _train(objective: Objective, job: Job, training: Training) -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    study.enqueue_trial(job.params)
    asked: Any = study.ask()
    store = Store(job.root, allow_pickle=True)  # it reads only what it has just written
    kept = job.steps * _MOST_LOOPS
    trial = store.experiment("check", "resume", keep_last=kept, save_every=0).trial(0)
    hooks = _CheckHooks(job, objective, training, trial.step)
    if hooks.device.type == "cuda":
        torch.cuda.set_device(hooks.device)
    with suppress(optuna.TrialPruned), Run(trial, hooks) as run:
        asked.report = lambda value, step: offer_value(run, value)
        returned = call_objective(objective, asked, run)
        training.returned = digests.of_value(returned, "return")
    training.params = asked.params
    training.is_over |= trial.status != Status.PAUSED
    history = trial.history
    metrics = trial.metrics
    for number, step in training.steps.items():
        state = trial.load(number)
        reported = {**metrics.get(number, {}), "value": history.get(number)}
        step.values.update(digests.of_checkpoint(state))
        step.values.update(digests.of_value(reported, "run.report"))
        step.rngs = digests.hash_of(state[KEY]["rng"])
