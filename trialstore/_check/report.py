"""Compare the runs of a check, and say what differs and why it might."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from trialstore._check.digests import VARIABLE
from trialstore._check.entry import GLOBAL, Step, Training

_SHOWN = 8
_NOT_DETERMINISTIC = (
    "A generator without a seed, such as np.random.default_rng() or random.Random().",
    "The clock, or the order of a set of strings, which each process draws anew.",
    "Kernels that are not deterministic: see torch.use_deterministic_algorithms.",
    "A file that one run writes and the next reads.",
)
_NOT_EXACT = (
    "State in a global or class variable, or in an object that was made outside the objective.",
    "State that ignore names, or that a compiled library keeps to itself.",
    "A loader's workers, carried across the end of a step.",
    "Under run.start(), a variable or an object that is neither tracked nor in run.state.",
)
_KEPT_BY_NAME = (VARIABLE, GLOBAL)


@dataclass(frozen=True, repr=False)
class ResumeCheck:
    """What `check_resume` found. It prints as a diagnosis, and is true if the resume is exact.

    Attributes:
        deterministic: The two straight runs agree.
        exact: They do, and the run that paused after each step agrees with them. It is False if
            the steps changed nothing that could have differed.
        step: The first step that differs: between the straight runs if they differ, and else
            after a resume. None if none does.
        differences: The key paths that differ at that step, such as ``model/0.weight``,
            ``variable/best``, ``run.report/value`` or ``return``.
    """

    deterministic: bool
    exact: bool
    step: int | None
    differences: list[str]
    _diagnosis: str = field(compare=False)

    def __bool__(self) -> bool:
        return self.exact

    def __repr__(self) -> str:
        return self._diagnosis


def _first_difference(
    one: Training, other: Training, ignored: frozenset[str] = frozenset()
) -> tuple[int, list[str]] | None:
    for number in sorted(one.steps.keys() | other.steps.keys()):
        if number not in one.steps or number not in other.steps:
            return number, ["run.step"]
        if keys := _differing(one.steps[number].values, other.steps[number].values, ignored):
            return number, keys
    if one.returned is not None and other.returned is not None:
        keys = _differing(one.returned, other.returned, ignored)
        return (max(one.steps), keys) if keys else None
    return None


def _differing(one: dict[str, str], other: dict[str, str], ignored: frozenset[str]) -> list[str]:
    """A variable that only one run has saved is one that the other rebuilt by ``run.step``."""
    return [
        key
        for key in {**one, **other}
        if one.get(key) != other.get(key) and key not in ignored
        if not key.startswith(_KEPT_BY_NAME) or (key in one and key in other)
    ]


def _varying_variables(first: Training, second: Training) -> frozenset[str]:
    """The variables that differ between straight runs, as a start time does."""
    numbers = first.steps.keys() & second.steps.keys()
    pairs = [(first.steps[number].values, second.steps[number].values) for number in numbers]
    keys = (key for pair in pairs for key in _differing(*pair, frozenset()))
    return frozenset(key for key in keys if key.startswith(_KEPT_BY_NAME))


def _values_at(training: Training, number: int) -> Step:
    step = training.steps.get(number, Step())
    return Step({**step.values, **(training.returned or {})})


def _table(one: Step, other: Step, keys: list[str]) -> Iterator[str]:
    def pair(key: str) -> tuple[str, str]:
        return one.values.get(key, "absent"), other.values.get(key, "absent")

    def is_hashed(key: str) -> bool:
        return any(text.startswith("#") for text in pair(key))

    # Numbers say more than tensors do, but each object gets a line.
    ranked = sorted(keys, key=is_hashed)
    firsts = {key.partition("/")[0]: key for key in reversed(ranked)}
    for key in (shown := [*dict.fromkeys([*reversed(firsts.values()), *ranked])][:_SHOWN]):
        name = key if key.isprintable() else repr(key)
        is_told = key != "run.step" and not is_hashed(key)
        yield f"  {name}: {' against '.join(pair(key))}" if is_told else f"  {name}"
    if len(keys) > len(shown):
        yield f"  and {len(keys) - len(shown)} more"


def _clues(straight: Training, resumed: Training, number: int, keys: list[str]) -> Iterator[str]:
    if number not in straight.steps or number not in resumed.steps:
        yield "One run ended before the other: is an early-stopping counter in a global?"
        return
    a = straight.steps[number]
    b = resumed.steps[number]
    for name in (key.removeprefix(GLOBAL) for key in keys if key.startswith(GLOBAL)):
        yield f"{name} is a global or class variable, which no loop keeps. Make it a local one."
    for name, then in a.counters.items():
        if then != (now := b.counters.get(name, then)):
            yield f"The variable {name} is {then}, but {now} after a resume."
    if a.rngs != b.rngs:
        yield (
            "The step drew other random numbers: a loader's iterator or workers, or something "
            "else that is made at first use, was made anew."
        )


def compare(first: Training, second: Training, resumed: Training) -> ResumeCheck:
    """The verdict on two trainings that went straight, and one that was paused and resumed."""
    said = list(dict.fromkeys([*first.warnings, *resumed.warnings]))
    varying = _varying_variables(first, second)

    def lines(number: int, keys: list[str], other: Training) -> list[str]:
        return list(_table(_values_at(first, number), _values_at(other, number), keys))

    if (found := _first_difference(first, second, varying)) is not None:
        text = [f"Training is not deterministic: two straight runs differ at step {found[0]}, in"]
        text += lines(*found, second)
        if _first_difference(first, resumed, varying.union(found[1])) is None:
            text.append("All else agrees, after a resume too.")
        else:
            text.append("So there is no telling whether a resume is exact.")
        return _check(False, found, text, [*said, *_NOT_DETERMINISTIC])
    found = _first_difference(first, resumed, varying)
    if resumed.error is not None and (found is None or found[0] not in resumed.steps):
        last = max(resumed.steps, default=0)
        text = [f"Training is deterministic, but the resume after step {last} fails with"]
        return _check(True, (last + 1, ["run.step"]), [*text, f"  {resumed.error_text}"], said)
    if found is not None:
        text = [
            f"Training is deterministic, but a resume is not exact. At step {found[0]}, the "
            "straight run and the resumed one differ in"
        ]
        clues = [*said, *_clues(first, resumed, *found)]
        return _check(True, found, text + lines(*found, resumed), [*clues, *_NOT_EXACT])
    is_exact = _has_changed(first, varying)
    text = [*_agreement(first, is_exact), *(f"Warning: {message}" for message in said)]
    if varying:
        names = sorted({key.split("/")[1] for key in varying})
        text.append(f"Not compared, since straight runs differ in them too: {', '.join(names)}.")
    return ResumeCheck(True, is_exact, None, [], "\n".join(text))


def _has_changed(training: Training, varying: frozenset[str]) -> bool:
    """Whether the steps changed anything that a resume could have lost, but for counting."""
    first, *later = (step.values for step in training.steps.values())
    return any(
        not (key.startswith(VARIABLE) and values.get(key, "").isdigit())
        for values in later
        for key in _differing(first, values, varying) + sorted(values.keys() - first.keys())
    )


def _agreement(training: Training, is_exact: bool) -> Iterator[str]:
    count = len(training.steps)
    is_whole = training.returned is not None and not training.was_cut
    if not is_exact:
        yield (
            f"There is no telling whether a resume is exact: the {count} steps that were trained "
            "changed no model and no variable, and reported the same each time."
        )
    else:
        yield f"A resume is exact: {count} steps, with a pause after each, equal a straight run."
        if training.returned is not None:
            yield "So does the value that the objective returns after them."
    if not is_whole:
        of_all = f" of the loop's {training.length}" if training.length else ""
        yield f"Only these {count} steps{of_all} were tried. Raise steps to try the later ones."


def _check(
    deterministic: bool, found: tuple[int, list[str]], text: list[str], causes: list[str]
) -> ResumeCheck:
    text = [*text, *(["Likely causes:"] if causes else []), *(f"  - {cause}" for cause in causes)]
    return ResumeCheck(deterministic, False, *found, "\n".join(text))
