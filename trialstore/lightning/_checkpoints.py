"""Keep Lightning's contract with checkpoint hooks, and with callbacks that load their own state.

A run restores its objects as training starts. Lightning does so earlier, before ``on_fit_start``.
So whatever can tell the difference is given Lightning's own checkpoint at that earlier time.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trialstore._adapters import data
from trialstore._adapters.patches import Patches
from trialstore._adapters.tracking import overrides
from trialstore._format.encode import is_plain
from trialstore.lightning._outputs import is_about_outputs

_HOOKS = "on_save_checkpoint", "on_load_checkpoint"
_HOOKS_OF_THE_START = "on_load_checkpoint", "on_fit_start", "on_train_start"
_TRACKED_PARTS = "state_dict", "optimizer_states", "lr_schedulers"
# The parts in which a value is left out if it is not plain data.
_LENIENT_PARTS = "hyper_parameters", "datamodule_hyper_parameters", "callbacks", "loops"


def _leaves(state: Any, path: tuple[Any, ...] = ()) -> dict[Any, Any]:
    if not isinstance(state, Mapping | list | tuple):
        return {path: state}
    found: dict[Any, Any] = {}
    for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
        found |= _leaves(item, (*path, key))
    return found


def _is_same(first: Any, second: Any) -> bool:
    """Whether two states have the same values, on whatever devices."""

    def is_equal(one: Any, other: Any) -> bool:
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
            return torch.equal(one, other.to(one.device))
        if isinstance(one, np.ndarray):
            return np.array_equal(one, other)
        return type(one) is type(other) and bool(one == other)

    ones = _leaves(first)
    others = _leaves(second)
    if ones.keys() != others.keys():
        return False
    return all(one is others[path] or is_equal(one, others[path]) for path, one in ones.items())


def _contents(value: Any) -> list[int]:
    """Something that differs once a value has been replaced, or a list has been refilled."""
    return [id(value), *map(id, value)] if isinstance(value, list | deque) else [id(value)]


class LightningCheckpoints:
    """Lightning's own checkpoint of each step, for the user's hooks and for `trialstore export`.

    It costs no disk: a tensor that is also in a tracked object is stored once.
    """

    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl = pl
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._has_hooks = any(overrides(x, *_HOOKS) for x in (self._module, *trainer.callbacks))
        self._early = {x.state_key: x for x in trainer.callbacks if self._loads_early(x)}
        self._built = {key: self._numbers(each) for key, each in self._early.items()}
        self._loaded: dict[str, Any] = {}  # as the hooks left it
        self._unhooked: dict[str, Any] = {}
        self._set_by_hooks: list[tuple[Any, str, Any]] = []

    def _loads_early(self, callback: Any) -> bool:
        # With a state, SWA drops the trainer's schedulers at the start, and those are tracked.
        if isinstance(callback, self._pl.callbacks.StochasticWeightAveraging):
            return False
        return overrides(callback, *_HOOKS_OF_THE_START)

    @staticmethod
    def _numbers(callback: Any) -> dict[str, Any]:
        try:
            state = callback.state_dict()
        except (AttributeError, TypeError):  # it has none until training starts
            return {}
        return {name: value for name, value in state.items() if type(value) in (int, float)}

    # Saving

    def before_hooks(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """The first ``on_save_checkpoint``. It notes what the others find, to see their changes."""
        self._unhooked = {part: _leaves(checkpoint[part]) for part in _TRACKED_PARTS}

    def gather(self) -> dict[str, Any]:
        """What goes in ``run.state`` at a step's end."""
        checkpoint = self._dump()
        rewritten = [
            part
            for part, leaves in self._unhooked.items()
            if not _is_same(leaves, _leaves(checkpoint.get(part)))
        ]
        self._unhooked = {}
        if not self._has_hooks:
            del checkpoint["state_dict"], checkpoint["loops"]
            checkpoint["callbacks"] = {key: each.state_dict() for key, each in self._early.items()}
        for callback in self._trainer.callbacks:
            if is_about_outputs(self._pl, callback):
                checkpoint.get("callbacks", {}).pop(callback.state_key, None)
        for part in checkpoint.keys() & _LENIENT_PARTS:
            checkpoint[part] = {k: v for k, v in checkpoint[part].items() if is_plain(v)}
        checkpoint.pop("hparams_type", None)  # OmegaConf's class, and the above made a dict
        return {"checkpoint": checkpoint, "rewritten": rewritten, "built": self._built}

    def _dump(self) -> dict[str, Any]:
        """The checkpoint that a ModelCheckpoint would write at this epoch's end."""
        trainer = self._trainer
        written: list[dict[str, Any]] = []

        def take(checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
            written.append(checkpoint)

        epochs = trainer.fit_loop.epoch_progress
        with Patches() as patches, data.keeping_global_rngs(), torch.no_grad():
            for counts in epochs.current, epochs.total:
                patches.set(counts, "completed", counts.completed - 1)
            patches.set(trainer.strategy, "save_checkpoint", take)
            self._pl.Trainer.save_checkpoint(trainer, "", weights_only=not self._has_hooks)
        return written[0]

    # Loading

    def load_early(self, saved: dict[str, Any], outputs: dict[str, Any]) -> None:
        """Call the load hooks, and load callbacks. `outputs` has the states of some more."""
        trainer = self._trainer
        # A hook may be newer than the checkpoint.
        checkpoint = {"state_dict": self._module.state_dict(), "loops": {}}
        checkpoint |= {"optimizer_states": [], "lr_schedulers": [], **saved.get("checkpoint", {})}
        checkpoint["callbacks"] = {**checkpoint.get("callbacks", {}), **outputs}
        owners = self._module, *self._early.values()
        before = [{k: _contents(v) for k, v in vars(each).items()} for each in owners]
        if saved:
            self._module.on_load_checkpoint(checkpoint)
            for callback in trainer.callbacks:
                if overrides(callback, "on_load_checkpoint"):
                    callback.on_load_checkpoint(trainer, self._module, checkpoint)
        for callback in trainer.callbacks:
            key = callback.state_key
            state = checkpoint["callbacks"].get(key)
            if state and (self._early.get(key) is callback or key in outputs):
                # A fork keeps the settings that it was built with.
                for name, then in saved.get("built", {}).get(key, {}).items():
                    if _is_same(state.get(name), then):
                        state[name] = self._built.get(key, {}).get(name, then)
                callback.load_state_dict(copy.deepcopy(state))
        self._loaded = checkpoint
        self._set_by_hooks = [
            (owner, name, value)
            for owner, then in zip(owners, before, strict=True)
            for name, value in vars(owner).items()
            if _contents(value) != then.get(name) and not isinstance(value, int | float | str)
        ]

    def left_to_hooks(self) -> list[Any]:
        """The objects that the early load has set or filled, and that are still in use.

        A run saves changes to what the start has built, which must be the same at each resume.
        """
        return [obj for owner, name, obj in self._set_by_hooks if vars(owner).get(name) is obj]

    def load_callback(self, callback: Any, state: Any) -> None:
        """Load a callback in the restore, unless it still has what it was given early."""
        is_early = self._early.get(callback.state_key) is callback
        early = self._loaded["callbacks"].get(callback.state_key) if is_early else None
        if not early:
            callback.load_state_dict(state)
        elif not _is_same(callback.state_dict(), early):
            callback.load_state_dict(early)

    def apply_changes(self, saved: dict[str, Any]) -> None:
        """After the restore, load what the load hooks changed. `saved` is as they found it.

        Where the save hooks had rewritten a part, the load hooks only undo that, and the restore
        has the exact original.
        """
        trainer = self._trainer
        found = saved["checkpoint"]
        loaded = self._loaded
        self._loaded = {}
        parts = set(_TRACKED_PARTS).intersection(found, loaded) - set(saved.get("rewritten", ()))
        changed = {part for part in parts if not _is_same(found[part], loaded[part])}
        if "state_dict" in changed:
            self._module.load_state_dict(loaded["state_dict"], strict=False)
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        for part, objects in (
            ("optimizer_states", trainer.optimizers),
            ("lr_schedulers", schedulers),
        ):
            if part in changed:
                for obj, state in zip(objects, loaded[part], strict=False):
                    obj.load_state_dict(state)
