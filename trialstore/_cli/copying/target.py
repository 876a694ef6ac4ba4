"""Where a copy goes. It always lands in a root, at the depth that it had in its own."""

from trialstore._backends import addresses
from trialstore._backends.base import Folder
from trialstore._checks import check_name
from trialstore._cli.paths import Location
from trialstore._errors import MisuseError
from trialstore._store.experiment_dir import workers_in

_LEVELS = ("root", "task", "experiment", "trial")


def _climb(folder: Folder, count: int) -> tuple[Folder, list[str]]:
    """The folder that far above, and the names on the way down from it."""
    names: list[str] = []
    for _ in range(count):
        folder, names = folder.parent(), [folder.name, *names]
    return folder, names


def target_for(source: Location, given: str) -> Folder:
    """The copy itself, in a root that this opens or creates.

    `given` is that folder, or a root or folder above it, and then the source's names are kept.
    """
    if source.level == "copy" or not source.is_exact:
        raise MisuseError(f"Cannot copy {source.label}: name a root, task, experiment or trial.")
    own = _climb(source.folder, _LEVELS.index(source.level))[1]
    named = addresses.find(given)
    if (found := named.resolve().stat()) is not None and not found.is_folder:
        raise MisuseError(f"Cannot copy to {named.label}: it is a file.")
    if (root := addresses.root_of(named)) is not None:
        names = named.label.removeprefix(root.label).strip("/").split("/")
        names = [name for name in names if name]
        if len(names) > len(own):
            raise MisuseError(
                f"Cannot copy {source.label} to {named.label}: a {source.level} does not lie that "
                f"deep in the root {root.label}."
            )
    else:
        # With no root to go by, a name in its old place shows that the rest are meant too.
        root, names = _climb(named, len(own))
        if not all(names) or not any(new == old for new, old in zip(names, own, strict=True)):
            root = named
            names = []
    names = [check_name(name, "folder's name") for name in (*names, *own[len(names) :])]
    label = "/".join((root.resolve().label, *names))
    if f"{label}/".startswith(f"{source.folder.resolve().label}/"):
        raise MisuseError(f"Cannot copy {source.label} into itself.")
    target = addresses.open_root(root.label, None, None, workers_in)
    for name in names:
        target = target.child(name)
    return target
