"""A root's marker: its format version, and the kind of locks that every worker must use."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from trialstore._backends import tokens
from trialstore._backends.base import MARKER, Fence, Folder, Put
from trialstore._backends.posix import liveness, mounts
from trialstore._checks import OURS
from trialstore._errors import CorruptStateError, MisuseError
from trialstore._format import documents
from trialstore._units import Duration, parse_duration

_VERSION = 1
# seconds
_SHORTEST_LEASE = 0.1
_LONGEST_LEASE = 1e9
_LOCK = f"{OURS}-root.lock"


def read(root: Folder) -> dict[str, Any] | None:
    """Return the root's marker, checked, or None if it has none."""
    label = f"{root.label}/{MARKER}"
    try:
        marker = root.read_json(MARKER, _LOCK)
        if marker is not None:
            if marker.get("locks") == "log":
                raise MisuseError(
                    f"{root.label} holds the objects of a store in a bucket. Open it by its s3:// "
                    "address, or bring it to a folder with trialstore copy."
                )
            documents.check_version(marker, label, _VERSION)
            if not _is_sound(marker):
                raise CorruptStateError(f"{label} is damaged: its locks or lease are not valid.")
    except CorruptStateError as error:
        raise CorruptStateError(
            f"{error} Stop all workers and delete it, and it will be made anew."
        ) from None
    return marker


def _is_sound(marker: dict[str, Any]) -> bool:
    lease: Any = marker.get("lease")
    return (
        type(lease) in (int, float)
        and (not lease or _SHORTEST_LEASE <= lease <= _LONGEST_LEASE)
        and marker.get("locks") == ("soft" if lease else "native")
        and isinstance(marker.get("trusted", []), list)
    )


def settle_locks(
    root: Folder,
    locks: str | None,
    lease: Duration | None,
    workers: Callable[[Folder], Iterable[str]],
) -> float:
    """Record the caller's choice, and return the seconds that a lease lasts: 0 for native locks."""
    if locks not in (None, "native", "soft"):
        raise MisuseError(f"locks must be 'native', 'soft' or None, not {locks!r}.")
    seconds = None if lease is None else parse_duration(lease)
    if seconds is not None and (
        not _SHORTEST_LEASE <= seconds <= _LONGEST_LEASE or locks == "native"
    ):
        raise MisuseError(
            "lease is for soft locks only, and must be at least 0.1 seconds and at most 1e9."
        )
    locks = "soft" if seconds else locks

    def record(fence: Fence) -> dict[str, Any]:
        recorded = read(root)
        marker = _wanted(root.label, recorded, locks, seconds)
        if recorded and recorded["locks"] != marker["locks"]:
            for token in workers(root):
                raise MisuseError(
                    f"Cannot change {root.label} from {recorded['locks']} locks while "
                    f"{tokens.holder_of(token)} works in it. Stop all workers first."
                )
        if marker != recorded:
            root.commit([Put(MARKER, documents.to_bytes(marker))], fence)
        return marker

    mounts.forget()
    marker = read(root)
    if marker is None or marker != _wanted(root.label, marker, locks, seconds):
        marker = root.transact(_LOCK, record)
    check_mount(root.label, marker)
    return float(marker["lease"])


def _wanted(
    path: str, recorded: dict[str, Any] | None, locks: str | None, seconds: float | None
) -> dict[str, Any]:
    """Return the marker that the caller's choice calls for."""
    if recorded is not None and locks is None:
        return recorded
    safe = mounts.flock_excludes(path)
    marker: dict[str, Any] = {"format": _VERSION, "locks": "native", "lease": 0}
    if locks == "soft" or (locks is None and not safe):
        seconds = seconds or (recorded or {}).get("lease") or liveness.DEFAULT_LEASE
        return {**marker, "locks": "soft", "lease": seconds}
    # The caller vouches for this kind of mount, so that later opens need not repeat it.
    trusted = (recorded or {}).get("trusted", [])
    kind = mounts.mount_of(path).kind
    if not safe and kind not in trusted:
        trusted = [*trusted, kind]
    return {**marker, "trusted": trusted} if trusted else marker


def check_mount(path: str, marker: dict[str, Any] | None) -> None:
    """Raise MisuseError unless this host's mount can honour the root's locks.

    Each worker checks for itself: the same root may be local to one host and not to another.
    """
    if marker is None:
        raise MisuseError(f"There is no store at {path} on this host. Workers must share the root.")
    if marker["locks"] == "native" and not mounts.flock_excludes(path):
        kind = mounts.mount_of(path).kind
        # Nothing can be written through a read-only mount, so its locks don't matter.
        if kind not in marker.get("trusted", []) and not os.statvfs(path).f_flag & os.ST_RDONLY:
            raise MisuseError(
                f"{path} uses native locks, but this {kind} mount's flock may not keep out other "
                f"hosts. Stop all workers, then switch once with Store({path!r}, locks='soft'). "
                "If you know that flock works here, pass locks='native' instead."
            )
