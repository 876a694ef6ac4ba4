"""Compare the runs of a check, and say what differs and why it might."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from trialstore._check.session import Result, Step

_SHOWN = 8
_NOT_DETERMINISTIC = (
    "A generator without a seed, such as np.random.default_rng() or random.Random().",
    "The clock, or the order of a set of strings, which each process draws anew.",
    "Kernels that are not deterministic: see torch.use_deterministic_algorithms.",
    "A file that one run writes and the next reads.",
)
_NOT_EXACT = (
    "State in a local, global or class variable: keep it in run.state, or derive it from the step.",
    "An object that is not tracked, such as a scheduler, a generator or a loader's iterator.",
    "A change made once, `if step == 2`, to something that is not tracked: write `>=`.",
    "Gradients, or a loader's workers, carried across the end of a step.",
)


@dataclass(frozen=True, repr=False)
class ResumeCheck:
    """What `check_resume` found. It prints as a diagnosis, and is true if the resume is exact.

    Attributes:
        deterministic: The two straight runs agree.
        exact: They do, and the run that paused after each step agrees with them.
        step: The first step that differs: between the straight runs if they differ, and else
            after a resume. None if none does.
        differences: The key paths that differ at that step, such as ``model/0.weight``,
            ``run.state/seen`` or ``run.report/value``.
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
    one: Result, other: Result, ignored: frozenset[str] = frozenset()
) -> tuple[int, list[str]] | None:
    for number in sorted(one.steps.keys() | other.steps.keys()):
        if number not in one.steps or number not in other.steps:
            return number, ["run.step"]
        a = one.steps[number].values
        b = other.steps[number].values
        if keys := [key for key in {**a, **b} if a.get(key) != b.get(key) and key not in ignored]:
            return number, keys
    return None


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


def _clues(straight: Result, resumed: Result, number: int, keys: list[str]) -> Iterator[str]:
    for name in sorted(straight.untracked):
        yield f"{name} is not tracked. Pass it to run.track, unless a tracked object holds it."
    if number not in straight.steps or number not in resumed.steps:
        yield "One run ended before the other: is an early-stopping counter outside run.state?"
        return
    a = straight.steps[number]
    b = resumed.steps[number]
    for name in a.variables:
        if (then := a.variables[name]) != (now := b.variables.get(name, then)):
            yield f"The variable {name} is {then}, but {now} after a resume. Keep it in run.state."
    if any(key.endswith("/lr") for key in keys) and not straight.untracked:
        yield "The learning rate differs: its schedule has state that is not tracked."
    if a.rngs != b.rngs:
        yield (
            "The step drew other random numbers: a loader's iterator or workers, or something "
            "else that is made at first use, was made anew."
        )


def compare(first: Result, second: Result, resumed: Result) -> ResumeCheck:
    """`first` and `second` trained straight."""
    said = list(dict.fromkeys([*first.warnings, *resumed.warnings]))

    def lines(number: int, keys: list[str], other: Result) -> list[str]:
        steps = (result.steps.get(number, Step()) for result in (first, other))
        return list(_table(*steps, keys))  # type: ignore[call-arg, arg-type]

    if (found := _first_difference(first, second)) is not None:
        text = [f"Training is not deterministic: two straight runs differ at step {found[0]}, in"]
        text += lines(*found, second)
        if _first_difference(first, resumed, frozenset(found[1])) is None:
            text.append("All else agrees, after a resume too.")
        else:
            text.append("So there is no telling whether a resume is exact.")
        return _check(False, found, text, [*said, *_NOT_DETERMINISTIC])
    found = _first_difference(first, resumed)
    if resumed.error is not None and (found is None or found[0] not in resumed.steps):
        number = max(resumed.steps, default=0) + 1
        text = [f"Training is deterministic, but the resume for step {number} fails with"]
        return _check(True, (number, ["run.step"]), [*text, f"  {resumed.error_text}"], said)
    if found is not None:
        text = [
            f"Training is deterministic, but a resume is not exact. At step {found[0]}, the "
            "straight run and the resumed one differ in"
        ]
        clues = [*said, *_clues(first, resumed, *found)]
        return _check(True, found, text + lines(*found, resumed), [*clues, *_NOT_EXACT])
    count = len(first.steps)
    text = [f"A resume is exact: {count} steps, with a pause after each, equal a straight run."]
    text += [f"Warning: {message}" for message in said]
    return ResumeCheck(True, True, None, [], "\n".join(text))


def _check(
    deterministic: bool, found: tuple[int, list[str]], text: list[str], causes: list[str]
) -> ResumeCheck:
    text = [*text, *(["Likely causes:"] if causes else []), *(f"  - {cause}" for cause in causes)]
    return ResumeCheck(deterministic, False, *found, "\n".join(text))
