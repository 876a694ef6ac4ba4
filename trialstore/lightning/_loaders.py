"""A trainer's loaders: their state, and building again those that it built along the way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from trialstore import Run
from trialstore._adapters import data
from trialstore._adapters.callbacks import Group
from trialstore._adapters.hooks import Patches, warn


def _trackers(trainer: Any) -> dict[str, Any]:
    loop = trainer.fit_loop.epoch_loop
    return {
        "epochs": trainer.fit_loop.epoch_progress,
        "batches": loop.batch_progress,
        "schedulers": loop.scheduler_progress,
        "automatic": loop.automatic_optimization.optim_progress,
        "manual": loop.manual_optimization.optim_step_progress,
        "validation": loop.val_loop.batch_progress,
    }


def position(trainer: Any) -> dict[str, Any]:
    """Not ``fit_loop.state_dict()``, since loading that turns on Lightning's inexact restart."""
    counts = {name: tracker.state_dict() for name, tracker in _trackers(trainer).items()}
    return {**counts, "logged": trainer.fit_loop.epoch_loop._batches_that_stepped}


def move_to(trainer: Any, place: dict[str, Any]) -> None:
    for name, tracker in _trackers(trainer).items():
        tracker.load_state_dict(place[name])
    trainer.fit_loop.epoch_loop._batches_that_stepped = place["logged"]


class Loaders:
    """Make it as training starts."""

    def __init__(self, run: Run, trainer: Any, patches: Patches) -> None:
        self._run = run
        self._trainer = trainer
        self._loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
        self._builds: list[dict[str, Any]] = []
        self._is_tracked = False
        self._warned: set[str] = set()
        self._differing: list[str] = []
        self._sources = data.Sources(self._data_sets())
        self._sources.warn_of_iterators()
        for name, loop in self._loops.items():
            patches.wrap(loop, "setup_data", partial(self._note_build, name))

    def _all(self) -> dict[str, Any]:
        return {
            f"{name}_dataloader {index}": loader
            for name, loop in self._loops.items()
            if loop._combined_loader is not None
            for index, loader in enumerate(loop._combined_loader.flattened)
        }

    def _data_sets(self) -> dict[str, Any]:
        return {name: getattr(each, "dataset", each) for name, each in self._all().items()}

    def _note_build(self, name: str, setup_data: Callable[[], None]) -> None:
        loop = self._loops[name]
        every = self._trainer.reload_dataloaders_every_n_epochs
        before = loop._combined_loader
        # What is built anew in each epoch need not be built again for a resume.
        rngs = data.global_rngs() if before is None or every > 1 else None
        earlier = self._all()
        setup_data()
        if loop._combined_loader is not before:
            self._is_tracked = False
            if rngs is not None:
                # Only the newest of each kind is trained on, so the others need no RNGs.
                self._builds = [
                    {**each, "rngs": None} if each["loop"] == name else each
                    for each in self._builds
                ]
                own = {key: each for key, each in self._all().items() if key.startswith(name)}
                build = {"loop": name, "at": position(self._trainer), "rngs": rngs}
                self._builds.append({**build, "checksum": data.checksum_of_new(own, earlier)})

    def rebuild(self, saved: dict[str, Any]) -> None:
        """Before the restore."""
        for build in saved["builds"]:
            move_to(self._trainer, build["at"])
            if build["rngs"] is not None:
                data.set_global_rngs(build["rngs"])
            self._trainer.validating = build["loop"] == "val"
            self._loops[build["loop"]].setup_data()
            self._trainer.training = True
        again = {each["loop"]: each["checksum"] for each in self._builds}
        first = {each["loop"]: each["checksum"] for each in saved["builds"]}
        self._differing = [name for name in first if first[name] != again.get(name, first[name])]
        self._builds = saved["builds"]

    def warn_of_differences(self) -> None:
        """As training goes on. A loader that is about to be reloaded does no harm."""
        is_due = {
            "train": self._loops["train"]._should_reload_train_dl,
            "val": self._loops["val"]._should_reload_val_dl,
        }
        for name in self._differing:
            if not is_due[name]:
                warn(
                    f"{name}_dataloader() gave another loader than before the pause, so this "
                    "resume is not exact. It is called before the restore: if it depends on the "
                    "weights or on what training changed, set reload_dataloaders_every_n_epochs=1."
                )

    def track(self) -> None:
        if self._is_tracked:
            return
        self._is_tracked = True
        self._sources.follow(self._data_sets())
        members = {}
        for name, loader in self._all().items():
            # Not its state_dict(): Lightning starts each epoch with a new iterator.
            parts = ("generator", "sampler", "batch_sampler", "collate_fn")
            is_loader = hasattr(loader, "batch_sampler")
            members[name] = [getattr(loader, part, None) for part in parts] if is_loader else loader
            if getattr(loader, "persistent_workers", False) and name not in self._warned:
                self._warned.add(name)
                warn(
                    f"{name} has persistent_workers=True. Its workers' random state can't be "
                    "saved, so a resume is not exact if they draw from it."
                )
        self._run.track(loaders=Group(members))

    def restore(self, saved: dict[str, Any]) -> None:
        self._sources.restore(saved["sources"])

    def state(self) -> dict[str, Any]:
        self.track()
        return {"builds": self._builds, "sources": self._sources.state()}
