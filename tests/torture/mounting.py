"""Real mounts, each unmounted on the way out."""

import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from trialstore._backends.posix import mounts

_CACHES = "attr_timeout=3,entry_timeout=3,negative_timeout=3"


def command(*words):
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


@contextmanager
def _mounted(point, mount, unmount=("umount", "--lazy")):
    point.mkdir(exist_ok=True)
    command(*mount, point)
    try:
        mounts.forget()
        yield point
    finally:
        command(*unmount, point)
        mounts.forget()


def tmpfs(point, size):
    return _mounted(point, ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs"])


def bindfs(back, point, *options):
    mount = ["bindfs", "--no-allow-other", *options, "-o", _CACHES, back]
    return _mounted(point, mount, ["fusermount", "-uz"])


@contextmanager
def two_hosts(folder):
    """Two mounts of ``folder/back``, each with its own caches and its own flocks."""
    (folder / "back").mkdir(parents=True)
    with ExitStack() as stack:
        yield [stack.enter_context(bindfs(folder / "back", folder / host)) for host in "AB"]


def make_ext4(image, mebibytes):
    with open(image, "wb") as file:
        file.truncate(mebibytes << 20)
    options = "lazy_itable_init=0,lazy_journal_init=0"
    command("mkfs.ext4", "-q", "-b", 4096, "-N", 1024, "-m", 0, "-E", options, image)


def ext4(image, point):
    # With so rare a commit, only what was synced reaches the image.
    return _mounted(point, ["mount", "-o", "loop,commit=300", image])


@cache
def can_mount(kind):
    """`kind` is "tmpfs" or "ext4", which need root, or "bindfs"."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            if kind == "ext4":
                make_ext4(folder / "image", 16)
            with {
                "tmpfs": tmpfs(folder / "point", "1m"),
                "ext4": ext4(folder / "image", folder / "point"),
                "bindfs": two_hosts(folder),
            }[kind]:
                return True
        except (OSError, subprocess.CalledProcessError):
            return False
