"""The commands and their options. Only `export`, `plot` and rarely `verify` import much."""

import gc
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import trialstore
from trialstore._backends.addresses import absolute
from trialstore._cli import listing, output
from trialstore._cli.paths import Location, alias_at, locate, worth_keeping
from trialstore._errors import MisuseError, hide_passwords
from trialstore._gc import collect, usage
from trialstore._gc.policy import Policy
from trialstore._gc.scan import ExperimentScan
from trialstore._handles.trial import Checkpoint, Trial
from trialstore._storage import states
from trialstore._store import steering
from trialstore._units import format_size


class _Commands(TyperGroup):
    """The group of all commands. It hides the passwords that a usage error would quote."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # The class of a usage error is Click's or Typer's own, depending on Typer's version.
            message = vars(error).get("message")
            if isinstance(message, str):
                vars(error)["message"] = hide_passwords(message)
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Folder = Annotated[str, typer.Argument(metavar="PATH", help="A root, or any folder in one.")]
FolderOrFile = Annotated[
    str, typer.Argument(metavar="PATH", help="A root, any folder in one, or a .state file.")
]
Step = Annotated[
    int | None,
    typer.Option(metavar="N", help="By default a trial's newest, or an experiment's best."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _report(report: Any, as_json: bool, say: Callable[[Any], None]) -> None:
    if as_json:
        output.say_json(report)
    else:
        say(report)


def _say_version(asked: bool) -> None:
    if asked:
        output.say(f"trialstore {trialstore.__version__}")
        raise typer.Exit


@app.callback()
def _before(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Print the version.")
    ] = False,
) -> None:
    """Look into, check and clean up a store of trials."""
    # A large store's scan is many objects and no cycles, so looking for them is time lost.
    gc.disable()
    context.call_on_close(gc.enable)


@app.command()
def ls(
    path: Folder,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="value (best first), step, a parameter, a metric or any column. -KEY reverses.",
        ),
    ] = None,
    top: Annotated[
        int | None, typer.Option(metavar="K", min=0, help="Only the first K; by default by value.")
    ] = None,
    status: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these, such as paused,failed.")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with every column.")] = False,
    json: Json = False,
) -> None:
    """List the experiments of a root or task, the trials of an experiment, or a trial's states."""
    location = locate(path).whole_folder()
    if csv and json:
        raise MisuseError("Choose one of --csv and --json.")
    is_choosing = csv or status or sort is not None or top is not None
    with output.progress("Reading"):
        found = location.only_experiment() if is_choosing else location.look()
    if not isinstance(found, ExperimentScan):
        report = listing.experiments(found)
        say = listing.say_experiments
    elif location.level == "experiment" or is_choosing:
        chosen = listing.select(found, sort, top, status or [], with_rows=csv)
        if csv:
            output.say_csv(chosen.columns, chosen.rows)
            return
        report = listing.trials(found, chosen)
        say = listing.say_trials
    else:
        report = listing.trial_states(found, found.trials[0])
        say = listing.say_states
    _report(report, json, say)


@app.command()
def du(path: Folder, json: Json = False) -> None:
    """Show what PATH occupies, by part and by status. A shared file counts once."""
    location = locate(path).whole_folder()
    with output.progress("Measuring"):
        used = usage.measure(location.look())
    if location.level in ("trial", "copy"):
        (used,) = used.breakdown.values()
    if json:
        output.say_json(used)
    elif location.level == "experiment":
        output.say(usage.usage_table(used, used.breakdown.items()))
    else:
        output.say(str(used))


@app.command()
def show(path: FolderOrFile, step: Step = None, json: Json = False) -> None:
    """Show a trial, or an experiment's best: params, curve, checkpoints, tensors and traceback."""
    from trialstore._cli import details

    location = locate(path)
    with output.progress("Reading"):
        report = details.describe(location, step)
    _report(report, json, details.say)


@app.command("gc")
def collect_garbage(
    path: Folder,
    ttl: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete checkpoints older than, say, 7d.")
    ] = None,
    max_bytes: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Delete the least valuable until PATH fits, say, 20GB."),
    ] = None,
    include_paused: Annotated[
        bool,
        typer.Option("--include-paused", help="Resume points may go too; their trials are pruned."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: Json = False,
) -> None:
    """Delete litter, and checkpoints by age or budget. Running, pinned and best ones stay."""
    policy = Policy.parse(ttl, max_bytes, include_paused)
    location = locate(path).whole_folder().to_change()
    with output.progress("Collecting") as advance:
        found = location.look()
        report = collect.collect(found.experiments(), found.loose(), policy, dry_run, advance)
    if json:
        output.say_json({**vars(report), "budget_met": report.budget_met})
    else:
        output.say(output.in_flags(str(report)))


@app.command()
def verify(path: FolderOrFile, json: Json = False) -> None:
    """Read every file against its checksums. Exit with 1, naming each damaged file."""
    from trialstore._cli import verification

    location = locate(path)
    with output.progress("Verifying") as advance:
        report = verification.verify(location, advance)
    _report(report, json, verification.say)
    raise typer.Exit(1 if report.damaged else 0)


def _checkpoint(path: str, step: int | None) -> tuple[Checkpoint, str]:
    choice = locate(path).to_change().checkpoint(step)
    step = states.step_of(choice.file)
    if choice.trial is None or step is None:
        raise MisuseError(
            f"{choice.label} is not a checkpoint, so it has no pin. Name a checkpoint's file, or "
            "a trial's folder."
        )
    return Checkpoint(Trial(choice.trial), step, None), choice.label


@app.command()
def pin(path: FolderOrFile, step: Step = None) -> None:
    """Keep a checkpoint from retention and collection."""
    checkpoint, label = _checkpoint(path, step)
    checkpoint.pin()
    output.say(f"Pinned {label}.")


@app.command()
def unpin(path: FolderOrFile, step: Step = None) -> None:
    """Let a pinned checkpoint be deleted again."""
    checkpoint, label = _checkpoint(path, step)
    if checkpoint.pinned:
        checkpoint.unpin()
        output.say(f"Unpinned {label}.")
        return
    pinned = [each.step for each in checkpoint.trial.checkpoints() if each.pinned]
    others = f" Use --step for those that are: {output.number(pinned)}." if pinned else ""
    output.say(f"{label} was not pinned.{others}")


Trials = Annotated[list[str], typer.Argument(metavar="TRIAL...", help="Trials' folders.")]


def _trials(paths: list[str]) -> list[Location]:
    """Locate trials. All are checked before any is changed."""
    locations = [locate(path).whole_folder().to_change() for path in paths]
    for location in locations:
        if location.level != "trial":
            raise MisuseError(f"{location.label} is a whole {location.level}. Name trials in it.")
    return list({location.label: location for location in locations}.values())


@app.command()
def enqueue(paths: Trials) -> None:
    """Have the search take these up next: to retry them, train them longer, or enrol forks."""
    for location in _trials(paths):
        if steering.enqueue(location.trial()):
            output.say(f"Enqueued {location.label}.")
        else:
            output.say(f"{location.label} is running already.")


@app.command()
def rm(
    paths: Trials,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Take pinned and best checkpoints unasked.")
    ] = False,
) -> None:
    """Delete trials. They still count toward n_trials."""
    aliases = {path: alias.to_change() for path in paths if (alias := alias_at(path))}
    locations = _trials([path for path in paths if path not in aliases])
    if not force:
        for location, what in worth_keeping(locations):
            if not output.confirm(f"{location.label} holds {what}. Delete it?"):
                raise MisuseError(
                    "Nothing was deleted. To delete without being asked, use --force."
                )
    for location in [*aliases.values(), *locations]:
        steering.delete(location.trial())
        output.say(f"Deleted {location.label}.")
    for location in {each.folder.parent().label: each for each in locations}.values():
        steering.withdraw_deleted(location.trial().experiment)


@app.command()
def stop(path: Folder) -> None:
    """Ask the workers of every search in PATH to end their step, save and return."""
    location = locate(path).whole_folder().to_change()
    if location.level == "trial":
        raise MisuseError(f"stop ends a whole search. Name {location.folder.parent().label}.")
    for experiment in location.experiments():
        steering.request_stop(experiment.dir)
        running = sum(trial.record.owner is not None for trial in experiment.trials)
        label = experiment.dir.folder.label
        output.say(f"Asked {label} to stop, with {output.count(running, 'trial')} running.")


_TARGET_HELP = "The copy, or a root or folder above it. A folder's path, or s3://bucket/prefix."


@app.command()
def copy(
    source: Annotated[str, typer.Argument(help="A root, task, experiment or trial.")],
    target: Annotated[str, typer.Argument(help=_TARGET_HELP)],
) -> None:
    """Copy between folders and buckets, verified. It overwrites nothing, and can be run again."""
    from trialstore._cli.copying.plan import CopyPlan, target_for
    from trialstore._cli.copying.transfer import Transfer

    location = locate(source).whole_folder()
    with output.progress("Copying") as advance:
        destination = target_for(location, target)
        plan = CopyPlan(location.folder, destination, is_trial=location.level == "trial")
        transfer = Transfer(plan, advance)
        transfer.run()
    for what in plan.left_out:
        output.note(f"Left out {what}.")
    trials = plan.trials()
    there = sum(trial.is_there for trial in trials)
    copied = f"{output.count(len(trials) - there, 'trial')} ({format_size(transfer.nbytes)})"
    rest = f" {there} {'was' if there == 1 else 'were'} there already." if there else ""
    output.say(f"Copied {copied} to {destination.label}.{rest}")


def _target(out: str, *endings: str) -> str:
    """Check the name of a file that a command is to write."""
    if not out.lower().endswith(endings):
        raise MisuseError(f"Cannot write {out}: its name must end in {' or '.join(endings)}.")
    folder = os.path.dirname(absolute(out))
    if not os.path.isdir(folder):
        raise MisuseError(f"Cannot write {out}: there is no folder {folder}.")
    return os.path.expanduser(out)


_OUT_HELP = "A .pt or .safetensors file, a .ckpt for Lightning, or a folder for from_pretrained."


@app.command()
def export(
    path: FolderOrFile,
    out: Annotated[str, typer.Argument(metavar="OUT", help=_OUT_HELP)],
    step: Step = None,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="One tracked object alone, such as model.")
    ] = None,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Load pickled values, which can run any code.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace files that exist.")] = False,
) -> None:
    """Write a checkpoint so that torch, safetensors, Lightning or Transformers loads it."""
    is_folder = os.path.isdir(absolute(out)) or not os.path.splitext(out)[1]
    endings = ("",) if is_folder else (".pt", ".pth", ".safetensors", ".ckpt")
    location = locate(path)
    target = _target(out.rstrip(os.sep) or out, *endings)
    is_for_trainer = is_folder or out.lower().endswith(".ckpt")
    if is_for_trainer and key not in (None, "model"):
        raise MisuseError(f"{out} can hold only the model. Export {key} to a .pt file.")
    with output.progress("Exporting"):
        choice = location.checkpoint(step)
        from trialstore._cli import exporting

        key = None if is_for_trainer else key
        choice, state = exporting.load(location, choice, step, key, allow_pickle)
        if is_folder:
            with exporting.filling(target, force) as staging:
                changes = exporting.write_pretrained(state, choice.label, staging)
        else:
            if is_for_trainer:
                state = exporting.for_lightning(state, choice.label)
            if not force:
                exporting.refuse_to_replace([target])
            changes = exporting.write(state, target)
    for change in changes:
        output.say(change)
    output.say(f"Exported {choice.label} to {out}.")


@app.command()
def plot(
    path: Folder,
    out: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A .png, .svg or .pdf file.")
    ],
) -> None:
    """Draw each trial's learning curve, with the rungs, beside disk use by status."""
    location = locate(path).whole_folder()
    target = _target(out, ".png", ".svg", ".pdf")
    with output.progress("Drawing"):
        try:
            from trialstore._cli import plotting
        except ImportError as error:
            raise MisuseError(f"{error}. Install it with: pip install matplotlib") from None
        plotting.write(location, target)
    output.say(f"Wrote {out}.")
