"""What `rm` asks about."""

from collections.abc import Iterator

from trialstore._cli.paths import Location
from trialstore._gc import scan


def worth_keeping(locations: list[Location]) -> Iterator[tuple[Location, str]]:
    """The trials that hold a pinned or best checkpoint, each with the words for that."""
    scans: dict[str, scan.ExperimentScan] = {}
    fronts: dict[str, set[str]] = {}
    for location in locations:
        trial = location.trial()
        if (label := trial.experiment.folder.label) not in scans:
            scans[label] = scan.scan_experiment(trial.experiment)
            fronts[label] = {
                each.dir.id
                for each in scans[label].trials
                if any(item.protection is scan.Protection.PARETO for item in each.items)
            }
        reasons = [f"a pinned checkpoint (step {s})" for s in trial.steps() if trial.is_pinned(s)]
        if (best := scans[label].best) is not None and best[0].id == trial.id:
            reasons.append(f"the experiment's best checkpoint (step {best[1]})")
        elif scans[label].direction is None:
            reasons.append("what may be the best checkpoint")
        elif trial.id in fronts[label]:
            reasons.append("a checkpoint on the Pareto front")
        if reasons:
            yield location, " and ".join(reasons)
