"""What `rm` asks about."""

from collections.abc import Iterator

from trialstore._cli.paths import Location
from trialstore._gc import scan


def treasures(locations: list[Location]) -> Iterator[tuple[Location, str]]:
    """The trials that hold a pinned or best checkpoint, each with the words for that."""
    scans: dict[str, scan.ExperimentScan] = {}
    for location in locations:
        trial = location.trial()
        if (label := trial.experiment.folder.label) not in scans:
            scans[label] = scan.scan_experiment(trial.experiment)
        held = [f"a pinned checkpoint (step {s})" for s in trial.steps() if trial.is_pinned(s)]
        if (best := scans[label].best) is not None and best[0].id == trial.id:
            held.append(f"the experiment's best checkpoint (step {best[1]})")
        elif scans[label].direction is None:
            held.append("what may be the best checkpoint")
        if held:
            yield location, " and ".join(held)
