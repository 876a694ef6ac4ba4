"""A trainer's loaders: their state, and building again those that it built along the way."""

from __future__ import annotations

from functools import partial
from typing import Any

from trialstore import Run
from trialstore._adapters import data
from trialstore._adapters.patches import Method, Patches, missing
from trialstore._adapters.tracking import Group
from trialstore._errors import warn
from trialstore.lightning._position import move_to, position

# What it takes to end a step before the loaders are reloaded, and to reload them for a resume.
_FOR_RELOADS = (
    "on_advance_start",
    "setup_data",
    "_combined_loader",
    "_should_reload_train_dl",
    "epoch_loop.val_loop.setup_data",
    "epoch_loop.val_loop._combined_loader",
    "epoch_loop.val_loop._should_reload_val_dl",
)


def _parts_of(loader: Any) -> list[Any]:
    """What to track of a loader. Not its state_dict(): each epoch starts with a new iterator."""
    if not hasattr(loader, "batch_sampler"):
        return [loader]
    names = "generator", "sampler", "batch_sampler", "collate_fn"
    return [getattr(loader, name, None) for name in names]


class Loaders:
    """The loaders that a trainer trains and validates on. Make it as training starts."""

    def __init__(self, pl: Any, run: Run, trainer: Any, patches: Patches) -> None:
        self._pl = pl
        self._run = run
        self._trainer = trainer
        self._loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
        self._builds: list[dict[str, Any]] = []
        self._tracked: list[int] | None = None  # the ids of the parts
        self._warned: set[str] = set()
        self._differing: list[str] = []
        self._first_parts = [part for each in self._all().values() for part in _parts_of(each)]
        self._sources = data.Sources(self._data_sets())
        self._sources.warn_of_iterators()
        absent = missing(trainer.fit_loop, *_FOR_RELOADS)
        self._follows_builds = not absent
        if self._follows_builds:
            for name, loop in self._loops.items():
                patches.wrap(loop, "setup_data", partial(self._note_build, name))
        elif trainer.reload_dataloaders_every_n_epochs:
            warn(
                f"The fit loop of Lightning {pl.__version__} has no {absent[0]}, so a resume with "
                "reload_dataloaders_every_n_epochs is not exact. Install a release that "
                "trialstore's manual names."
            )

    def _all(self) -> dict[str, Any]:
        given = {"train": self._trainer.train_dataloader, "val": self._trainer.val_dataloaders}
        return {
            f"{name}_dataloader {index}": loader
            for name, loaders in given.items()
            if loaders is not None
            for index, loader in enumerate(self._pl.utilities.CombinedLoader(loaders).flattened)
        }

    def _data_sets(self) -> dict[str, Any]:
        return {name: getattr(each, "dataset", each) for name, each in self._all().items()}

    def _note_build(self, name: str, setup_data: Method) -> None:
        """Wraps a loop's ``setup_data``, and notes what it takes to build the same loader again."""
        loop = self._loops[name]
        before = loop._combined_loader
        # What is built anew in each epoch need not be built again for a resume.
        lasts = before is None or self._trainer.reload_dataloaders_every_n_epochs > 1
        rngs = data.global_rngs() if lasts else None
        earlier = self._all()
        setup_data()
        if loop._combined_loader is before:
            return
        if not lasts:
            return
        # Only the newest of each kind is trained on, so the others need no RNGs.
        self._builds = [
            {**each, "rngs": None} if each["loop"] == name else each for each in self._builds
        ]
        own = {key: each for key, each in self._all().items() if key.startswith(name)}
        build = {"loop": name, "at": position(self._trainer), "rngs": rngs}
        self._builds.append({**build, "checksum": data.checksum_of_new(own, earlier)})

    def rebuild(self, saved: dict[str, Any]) -> None:
        """Before the restore, build the loaders that were built before the pause, in that order."""
        if not self._follows_builds:
            return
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

    def _is_due(self, name: str) -> bool:
        return self._follows_builds and getattr(self._loops[name], f"_should_reload_{name}_dl")

    def unwatched(self) -> list[Any]:
        """What the run is to ignore: caches, and loaders that a resume builds again.

        `warn_of_differences` speaks of those that it has built otherwise.
        """
        ignored = self._sources.caches()
        if self._trainer.reload_dataloaders_every_n_epochs:
            loaders = set(map(id, self._all().values()))
            owners = {
                "model": self._trainer.lightning_module,
                "datamodule": self._trainer.datamodule,
            }
            for name, owner in owners.items():
                attributes = getattr(owner, "__dict__", {}).items()
                ignored += [f"{name}.{key}" for key, value in attributes if id(value) in loaders]
        differing = [v for k, v in self._all().items() if k.startswith(tuple(self._differing))]
        parts = [part for loader in differing for part in _parts_of(loader)]
        return ignored + [part for part in parts if not self._is_first(part)]

    def _is_first(self, part: Any) -> bool:
        return any(part is each for each in self._first_parts)

    def warn_of_differences(self) -> None:
        """Warn of a loader that was built otherwise, unless it is about to be reloaded."""
        for name in self._differing:
            if not self._is_due(name):
                warn(
                    f"{name}_dataloader() gave another loader than before the pause, so this "
                    "resume is not exact. It is called before the restore: if it depends on the "
                    "weights or on what training changed, set reload_dataloaders_every_n_epochs=1."
                )

    def track(self) -> None:
        """Track the loaders' generators, samplers and collators, if those have changed."""
        members = {}
        tracked: list[int] = []
        for name, loader in self._all().items():
            parts = _parts_of(loader)
            # A resume needs nothing of a loader that is about to go, but what the next will reuse.
            if self._is_due(name.partition("_")[0]):
                parts = [part if self._is_first(part) else None for part in parts]
            members[name] = parts if len(parts) > 1 else parts[0]
            tracked += map(id, parts)
            if getattr(loader, "persistent_workers", False) and name not in self._warned:
                self._warned.add(name)
                warn(
                    f"{name} has persistent_workers=True. Its workers' random state can't be "
                    "saved, so a resume is not exact if they draw from it. Set "
                    "persistent_workers=False."
                )
        self._sources.follow(self._data_sets())
        if tracked != self._tracked:
            self._tracked = tracked
            self._run.track(loaders=Group(members))

    def restore(self, saved: dict[str, Any]) -> None:
        self._sources.restore(saved["sources"])

    def state(self) -> dict[str, Any]:
        self.track()
        return {"builds": self._builds, "sources": self._sources.state()}
