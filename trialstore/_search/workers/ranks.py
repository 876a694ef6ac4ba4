"""``optimize(..., distributed=True)``: rank 0 is a worker like any other, and the rest follow it.

Between trials, each follower waits for rank 0's next word: run this trial, go on waiting, or end.
Rank 0 speaks at each turn of its loop, so a long wait for other jobs is never taken for a hang.
"""

from __future__ import annotations

import enum
import itertools
import os
import pickle
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import optuna
import torch
import torch.distributed as dist
from optuna.distributions import BaseDistribution, CategoricalDistribution

from trialstore._errors import Interrupted, MisuseError
from trialstore._format.devices import Device, check_device
from trialstore._handles.trial import Run, Trial
from trialstore._ranks.messages import Ranks
from trialstore._run.hooks import Hooks
from trialstore._search.objective import Objective, call_objective, offer_value
from trialstore._search.plan.coordinator import Taken
from trialstore._search.study import optuna_private
from trialstore._search.study.params import stand_in
from trialstore._search.study.trial import Listener, ObjectiveTrial
from trialstore._search.workers.attempt import TrialClass
from trialstore._signals import StopSignals
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.trial_dir import TrialDir
from trialstore._torch import rng

_WAIT = "wait"
_END = "end"


class _Turn(NamedTuple):
    """Rank 0's word to run a trial, with what its Optuna trial holds so far."""

    trial: str
    seed: int | None
    number: int
    user_attrs: dict[str, Any]
    params: dict[str, Any]  # those that a resumed trial has before it suggests any
    distributions: dict[str, BaseDistribution]


def _picklable(values: dict[str, Any]) -> dict[str, Any]:
    """The values that can be sent to another rank. A study in memory may hold any object."""
    found = {}
    for name, value in values.items():
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            pickle.dumps(value)
            found[name] = value
    return found


def check(experiment: ExperimentDir, n_jobs: Any, step_timeout: Any) -> None:
    """Raise `MisuseError` unless a distributed search can run with these arguments."""
    if not (dist.is_available() and dist.is_initialized()):
        raise MisuseError(
            "distributed=True needs the ranks' process group. Start the script with torchrun, and "
            "call torch.distributed.init_process_group() before optimize."
        )
    if experiment.folder.in_memory and dist.get_world_size() > 1:
        raise MisuseError("Each rank has its own in-memory store. Use one that they all see.")
    if n_jobs != 1:
        raise MisuseError(
            "With distributed=True the ranks train one trial at a time, so leave out n_jobs. For "
            "more at once, start more torchrun jobs on the same experiment."
        )
    if step_timeout is not None:
        raise MisuseError(
            "With distributed=True trials run in the ranks themselves, so leave out step_timeout. "
            "Give init_process_group a timeout instead."
        )


def own_device(devices: Sequence[Device]) -> Device:
    return devices[int(os.environ.get("LOCAL_RANK", dist.get_rank())) % len(devices)]


class Team:
    """The ranks of one call. In any other search it is a team of one, which has nothing to do."""

    def __init__(self, together: bool = False) -> None:
        self._ranks = Ranks(together)
        self._last: Ranks | None = None  # those of the last run
        self._stop_flag = optuna_private.StopFlag()  # a follower's
        self.is_asked_to_stop = False  # by any follower's ``trial.study.stop()``
        self.is_leader = self._ranks.rank == 0
        self.is_several = self._ranks.size > 1

    @contextmanager
    def calling(self, what: str) -> Iterator[None]:
        """Let the other ranks hear how this one's call ends, before any signal ends its process."""
        if not self.is_several:
            yield
            return
        self._signals = StopSignals()
        try:
            yield
            if self.is_leader:
                self._say(_END)
        except BaseException as error:
            self._ranks.fail(error)
            raise
        finally:
            try:
                self._ranks.leave(stays=self._last is None or self._last.is_whole)
            finally:
                self._signals.pass_on(what)

    def _say(self, word: Any) -> Any:
        """Meet the other ranks, and return rank 0's word. Raises if the last run lost contact."""
        last = self._last
        if self._signals.received:
            name = signal.Signals(self._signals.received[0]).name
            raise Interrupted(f"{name} stopped rank {self._ranks.rank}, and the search with it")
        own = word, last is not None and last.has_lost_contact, self._stop_flag.is_set
        try:
            words, losses, stops = zip(*self._ranks.gather(own), strict=True)
        except Exception as error:
            if last is not None and not last.is_whole:
                last.raise_first_cause(error)
            raise
        if last is not None and last.failure is not None and any(losses):
            last.failure.error.reraise()
        self._last = None
        self.is_asked_to_stop = any(stops)
        return words[0]

    def keep_waiting(self) -> None:
        """On rank 0, at each turn of its loop: tell the followers that it is alive."""
        if self.is_several:
            self._say(_WAIT)

    def begin(self, taken: Taken, seed: int) -> tuple[Ranks | None, TrialClass]:
        """On rank 0: have the followers run a trial. Returns its ranks, and its trial's class."""
        if not self.is_several:
            return None, ObjectiveTrial
        asked, claim = taken
        number = claim.record.search_state.number
        turn = _Turn(
            trial=claim.trial.id,
            seed=seed,
            number=asked.number if number is None else number,
            user_attrs=_picklable(asked.user_attrs),
            params=_picklable(asked.params),
            distributions=_picklable(asked.distributions),
        )
        try:
            self._say(turn)
        except BaseException:
            claim.withdraw()
            raise
        self._last = Ranks(True, self._ranks)
        return self._last, partial(_LeadingTrial, self._last)

    def follow(
        self,
        objective: Objective,
        experiment: ExperimentDir,
        study: Callable[[], optuna.Study],
        device: Device,
        catch: tuple[type[BaseException], ...],
    ) -> optuna.Study:
        """Be a follower: run each trial that rank 0 names, until it ends the call."""
        hooks = Hooks()
        callers_rng = rng.capture()
        hooks.device = device = check_device(device)
        hooks.gives_notice = hooks.spares_idle_trials = False
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                # which rank 0 has made by now
                word = self._say(None)
                opened = study()
                lent, self._stop_flag = optuna_private.borrow(opened)
                while word != _END:
                    if isinstance(word, _Turn):
                        trial = Trial(TrialDir(experiment, word.trial))
                        self._run(objective, trial, hooks, word, lent, catch)
                    word = self._say(None)
        finally:
            rng.restore(callers_rng)
        experiment.folder.refresh()
        return opened

    def _run(
        self,
        objective: Objective,
        trial: Trial,
        hooks: Hooks,
        turn: _Turn,
        study: optuna.Study,
        catch: tuple[type[BaseException], ...],
    ) -> None:
        """On a follower: call the objective for the trial that rank 0 has named."""
        hooks.seed = turn.seed
        hooks.ranks = ranks = self._last = Ranks(True, self._ranks)
        try:
            with Run(trial, hooks) as run:
                call_objective(objective, _FollowingTrial(ranks, turn, study, run), run)
        except optuna.TrialPruned:
            pass
        except Exception as error:
            # Rank 0 says whether the search goes on, unless it is stuck waiting for this rank.
            if not (ranks.is_whole or isinstance(error, catch)):
                raise


class _LeadingTrial(ObjectiveTrial):
    """Rank 0's Optuna trial. It posts each answer, so followers may ask in another order."""

    __slots__ = ("_questions", "_ranks")

    def __init__(self, ranks: Ranks, asked: optuna.Trial, listener: Listener) -> None:
        super().__init__(asked, listener)
        self._ranks = ranks
        self._questions = itertools.count()

    def suggest_float(self, name: str, *args: Any, **kwargs: Any) -> float:
        value = super().suggest_float(name, *args, **kwargs)
        self._ranks.post(f"param {name!a}", (value, self.distributions[name]))
        return value

    def suggest_int(self, name: str, *args: Any, **kwargs: Any) -> int:
        value = super().suggest_int(name, *args, **kwargs)
        self._ranks.post(f"param {name!a}", (value, self.distributions[name]))
        return value

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        offered = list(choices)
        value = super().suggest_categorical(name, offered)
        index = next(index for index, each in enumerate(offered) if each is value)
        self._ranks.post(f"param {name!a}", (index, _outline(value)))
        return value

    def should_prune(self) -> bool:
        answer = super().should_prune()
        self._ranks.post(f"prune {next(self._questions)}", answer)
        return answer


def _outline(choice: Any) -> str:
    """What two processes would agree on, if they have the same choice."""
    if isinstance(choice, list | tuple):
        return str(list(map(_outline, choice)))
    is_plain = type(choice) in (str, int, bool, float) or isinstance(choice, enum.Enum)
    return repr(choice) if is_plain else getattr(choice, "__name__", type(choice).__name__)


class _FollowingTrial(optuna.trial.FixedTrial):
    """A follower's Optuna trial. It gives rank 0's answers, and tells the study nothing."""

    def __init__(self, ranks: Ranks, turn: _Turn, study: optuna.Study, run: Run) -> None:
        self._run = run
        self._given = turn.params
        self._spaces = turn.distributions
        self._choices: dict[str, list[Any]] = {}
        super().__init__(self._given, turn.number)
        self.study = study
        self._ranks = ranks
        self._questions = itertools.count()
        for key, value in turn.user_attrs.items():
            self.set_user_attr(key, value)

    def _answer(self, topic: str, call: str) -> Any:
        ranks = self._ranks
        ranks.wait(topic, [0], unless=lambda: ranks.has_moved_on(0))
        if not ranks.has(topic, 0):
            raise MisuseError(
                f"Rank {ranks.rank} called {call}, and rank 0 did not. Only rank 0 asks the study, "
                "so call it on every rank."
            )
        return ranks.read(topic, 0)

    def _param(self, name: str) -> Any:
        return self._answer(f"param {name!a}", f"trial.suggest_*({name!r})")

    def suggest_float(self, name: str, *args: Any, **kwargs: Any) -> float:
        self._given[name], self._spaces[name] = self._param(name)
        return float(self._given[name])

    def suggest_int(self, name: str, *args: Any, **kwargs: Any) -> int:
        self._given[name], self._spaces[name] = self._param(name)
        return int(self._given[name])

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        (index, outline) = self._param(name)
        offered = list(choices)
        if index >= len(offered) or _outline(offered[index]) != outline:
            raise MisuseError(
                f"Ranks 0 and {self._ranks.rank} offer other choices for {name!r}. Give them in "
                "the same order: the order of a set differs between processes."
            )
        self._given[name] = offered[index]
        self._choices[name] = offered
        return offered[index]

    def report(self, value: float, step: int) -> None:
        offer_value(self._run, value)

    def should_prune(self) -> bool:
        return bool(self._answer(f"prune {next(self._questions)}", "trial.should_prune()"))

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._given)

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return self._spaces | {
            name: CategoricalDistribution([stand_in(each, False) for each in choices])
            for name, choices in self._choices.items()
        }
