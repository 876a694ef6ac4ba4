"""Load the members' saved states into them, and see that each came back as it was saved."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from trialstore._torch.base import naming, references, sharding, trees
from trialstore._torch.base.attributes import has_state_dict
from trialstore._torch.base.references import Scope
from trialstore._torch.objects import modules, optimizers, stateful
from trialstore._torch.rng import GENERATORS

# A module is checked as it loads, and data take their state only at iter().
_UNCHECKED = (nn.Module, torch.amp.GradScaler, *GENERATORS, DataLoader, Dataset, Sampler)


class Difference(NamedTuple):
    """How a member differs from its saved state after it has loaded that."""

    text: str
    is_rounding: bool  # it has the values, in another dtype


class Loader:
    """Loads the members of one restore, which must come in the order of `stateful.rank_of`.

    Attributes:
        scope: The members by name. Replace it if a member has rebuilt the ones inside it.
        differences: By member, what did not come back as it was saved.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.differences: dict[str, list[Difference]] = {}
        self._recast: set[int] = set()
        found = [obj for obj in scope.objects.values() if isinstance(obj, Optimizer)]
        self._before = {id(obj): optimizers.BeforeRestore(obj) for obj in found}

    def load(self, name: str, obj: Any, state: Any, extra: Mapping[str, Any]) -> None:
        present = partial(stateful.state_if_any, obj)
        if isinstance(obj, nn.Module):
            self._load_module(name, obj, state, extra)
        elif isinstance(obj, DataLoader):
            self._load_data_loader(name, obj, state, extra)
        elif isinstance(obj, Optimizer):
            if not stateful.is_torchs_optimizer(obj):
                state = references.attach(state, {}, present, self.scope, links_only=True)
            before = self._before.get(id(obj)) or optimizers.BeforeRestore(obj)
            optimizers.restore(name, obj, state, extra, self.scope, before, self._recast)
        elif isinstance(obj, torch.amp.GradScaler):
            if state:  # one that was disabled, as on a machine without a GPU, has none
                obj.load_state_dict(state)
        elif has_state_dict(obj):
            obj.load_state_dict(references.attach(state, extra, present, self.scope))
        else:
            stateful.set_random_state(obj, state)

    def _load_module(self, name: str, module: nn.Module, state: Any, extra: Any) -> None:
        cast = modules.restore(module, state, extra, self.scope)
        parameters = self.scope.layout(module).parameters
        self._recast.update(id(parameters[key]) for key in cast.keys() & parameters.keys())
        if cast:
            self.differences[name] = [Difference(f"{k} was {cast[k]}", True) for k in cast]

    def _load_data_loader(self, name: str, loader: Any, state: Any, extra: Any) -> None:
        if stateful.is_stateful_loader(loader):
            earlier = naming.iterator_of(loader)
            earlier = None if earlier is None else weakref.ref(earlier)
            loader.load_state_dict(state)
            if earlier is not None and earlier() is not None:
                text = "an iterator over it was made before the loop, and starts its epoch anew"
                self.differences[name] = [Difference(text, False)]
            # A StatefulDataLoader draws a seed when it next makes an iterator. This has it do so
            # now, before the RNGs are restored, and not where an uninterrupted run draws nothing.
            naming.base_loader(loader).state_dict()
        saved = extra.get("generators", ())
        for generator, own in zip(stateful.loader_generators(loader), saved, strict=False):
            if generator is not None and own is not None:
                generator.set_state(own)

    def check(self, name: str, obj: Any, saved: Any) -> None:
        """Compare keys, shapes and dtypes with the saved ones, which reads no tensor's values."""
        if isinstance(obj, _UNCHECKED) or sharding.is_zero(obj):
            return
        if isinstance(obj, Optimizer) and optimizers.has_form_of(obj, saved):
            return
        state = obj.state_dict()
        now = trees.leaves(state)
        found = []
        if isinstance(saved, dict) and isinstance(state, dict):
            found += [Difference(f"{key} is missing", False) for key in saved if key not in state]
        for path, then in trees.leaves(saved).items():
            is_lazy = nn.parameter.is_lazy(then)
            if is_lazy or not isinstance(then, torch.Tensor | np.ndarray):
                continue
            key = trees.label(*path)
            live = now.get(path)
            if not isinstance(live, torch.Tensor | np.ndarray):
                found.append(Difference(f"{key} is missing", False))
            elif live.shape != then.shape:
                found.append(Difference(f"{key} had the shape {tuple(then.shape)}", False))
            elif live.dtype != then.dtype and not self._recast:
                found.append(Difference(f"{key} was {then.dtype}", True))
        if found:
            self.differences[name] = found
