"""Locks and leases between threads, processes and hosts, and the fences that they give.

A *lease* is a folder that shows that its maker is alive, and through which the maker writes.
Whoever takes over revokes the lease first, after which no write of the old holder's can land.

A *native lock* is filelock's, on a file. A file server frees the lock of a host that is cut off,
and that host is not told. So on a shared mount the holder also makes a folder to write through,
and names it in the lock's file. The next holder revokes that folder.

A *soft lock* is a folder with one subfolder, the baton, named ``free-*`` or by its holder's token.
Renaming the baton takes it, and of several who rename the same name one succeeds, so taking it
from a dead holder is as safe as taking it when free. That needs no disk space either. The holder
writes through the baton. A lock that is a folder is soft for everyone, so two can't disagree.
"""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from trialstore._backends import tokens
from trialstore._backends.base import Lease, Replaced
from trialstore._backends.posix import atomic, liveness, mounts
from trialstore._checks import OURS
from trialstore._errors import LockTimeoutError

TIMEOUT = 60.0
_FREE = re.compile(r"free-[0-9a-f]{12}")
_PROOF = "alive"  # the file in a native lease that its holder flocks
_REVOKED = ".revoked"
_TOKEN_ROOM = 128  # the bytes of a native lock's file


# Leases


class PosixLease(atomic.FolderFence, Lease):
    """A lease that this process holds. With 0 `seconds` it is native, and otherwise soft."""

    def __init__(self, parent: str, seconds: float) -> None:
        self.token = tokens.new_token(seconds)
        self.path = f"{parent}/{self.token}"
        super().__init__(self.path)
        self._pid = os.getpid()
        self._is_gone = False
        self._proof: liveness.Descriptor | None = None
        atomic.make_folder(parent)
        try:
            os.mkdir(self.path)
            if seconds:
                liveness.start_renewing(self.path, seconds)
            else:
                self._proof = liveness.Descriptor(f"{self.path}/{_PROOF}", os.O_RDWR | os.O_CREAT)
                while not self._proof.try_lock():  # a probe holds it for an instant
                    os.sched_yield()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if os.getpid() != self._pid or self._is_gone:
            return
        liveness.stop_renewing(self.path)
        try:
            atomic.discard(self.path)
        finally:
            if self._proof is not None:
                self._proof.close()
            # NFS keeps an open file, and so its folder, until it is closed; and a soft lease that
            # a failed call left would count as held until it ran out.
            atomic.discard(self.path)
        self._is_gone = not os.path.lexists(self.path)


def is_lease_held(path: str) -> bool:
    holder = tokens.holder_of(os.path.basename(path))
    if holder is None:
        return False
    if holder.lease:
        return liveness.is_renewed(path, holder)
    return liveness.is_flocked(f"{path}/{_PROOF}")


def is_lease_abandoned(path: str) -> bool:
    holder = tokens.holder_of(os.path.basename(path).removesuffix(_REVOKED))
    if holder is None:
        return False
    return path.endswith(_REVOKED) or liveness.is_abandoned(path, holder, f"{path}/{_PROOF}")


def revoke_lease(path: str) -> None:
    _revoke(path, path.removesuffix(_REVOKED) + _REVOKED)


def _revoke(fence: str, new_path: str) -> bool:
    """Take a fence's folder away in one step, by renaming it. Say if there was one."""
    was_there = True
    try:
        if fence != new_path:
            mounts.retry(fence, os.rename, fence, new_path)
    except OSError as error:
        if not mounts.is_missing(error):
            raise
        was_there = False
    atomic.discard(new_path)
    return was_there


# Locks of either kind


class HeldLock(atomic.FolderFence):
    """A lock that this thread holds. What enters `after_release` is closed once it is free.

    `is_takeover` says that its last holder never released it, and may yet wake.
    """

    def __init__(self, folder: str | None, release: Callable[[], None]) -> None:
        super().__init__(folder)
        self.is_takeover = False
        self.release = release
        self.after_release = ExitStack()


_held_locks: dict[tuple[int, int, str], HeldLock] = {}  # by process, thread and path


@contextmanager
def locked(path: str, lease: float) -> Iterator[HeldLock]:
    """Hold the lock at `path`. It nests within a thread.

    A thread that has lost one lock gets no other, since it would act on what it saw before.
    """
    pid = os.getpid()
    key = pid, threading.get_ident(), path
    if key in _held_locks:
        check_held_locks(path)
        yield _held_locks[key]
        return
    held = _acquire(path, lease)
    try:
        check_held_locks(path)
        _held_locks[key] = held
        if held.is_takeover:
            _renew_journal(path, held)
        yield held
    finally:
        _held_locks.pop(key, None)
        if os.getpid() == pid:
            held.release()
            held.after_release.close()


def _renew_journal(lock: str, held: HeldLock) -> None:
    """Replace the journal that a lock guards by a copy, so that a late append goes to the old file.

    An append can't go through a fence. The journal of ``study.lock`` is ``study.journal``.
    """
    journal = lock.removesuffix(".lock") + ".journal"
    with suppress(OSError):  # it guards none, or the disk is full
        data = mounts.read_from(journal, 0) or b""
        with atomic.publishing(journal, held.folder) as fd:
            atomic.sink(fd)(memoryview(data), 0)


def check_held_locks(path: str) -> None:
    """Refuse to change `path` if a lock that this thread took has been taken over."""
    thread = os.getpid(), threading.get_ident()
    for key, held in _held_locks.copy().items():
        if held.folder is not None and key[:2] == thread:
            held.check(path)


def _acquire(path: str, lease: float) -> HeldLock:
    patience = max(TIMEOUT, 2 * lease)
    waited = 0.0
    pause = 0.0005
    last_holder = None
    while True:
        with atomic.errors_naming(path):
            try:
                held = _try_soft(path, lease) if lease else _try_native(path)
            except IsADirectoryError:
                lease = liveness.DEFAULT_LEASE
                continue
        if held is not None:
            return held
        if last_holder is None or waited > patience:
            # A lock that changes hands is only busy, not stuck.
            token = _holders_token(path)
            if token == last_holder:
                raise LockTimeoutError(
                    f"Waited {patience:g} s for the lock {path}, held by "
                    f"{tokens.holder_of(token) or 'an unknown process'}. If that process is "
                    "stopped or stuck, continue it or end it."
                )
            waited = 0.0
            last_holder = token
        # Jitter, or waiters fall into step. Counting naps, not the clock, forgives a suspension.
        nap = pause * (0.5 + os.urandom(1)[0] / 256)
        time.sleep(nap)
        waited += nap
        pause = min(pause * 1.5, 0.05 if lease else 0.01)


def _holders_token(path: str) -> str:
    names = []
    with suppress(OSError):
        names = mounts.listdir(path)
        with open(path, errors="replace") as file:
            names = file.read(_TOKEN_ROOM).split()
    return next(filter(tokens.holder_of, names), "")


# Native locks


def _try_native(path: str) -> HeldLock | None:
    import filelock  # slow to import, and a reader takes no lock

    file = _open_lock_file(path)
    if file is None:
        return None
    try:
        if filelock.lock_descriptor(file.fd, blocking=False):
            # The last holder may have deleted the file between our open and our flock.
            status = mounts.stat(path)
            if status is not None and status.st_ino == os.fstat(file.fd).st_ino:
                return _take_native(path, file, status)
    except BaseException as error:
        _close_lock_file(file)
        if not isinstance(error, OSError) or error.errno != errno.ESTALE:
            raise
    file.close()
    return None


def _open_lock_file(path: str) -> liveness.Descriptor | None:
    """We open the file: FileLock refuses one that another user left, and costs more each turn."""
    try:
        return liveness.Descriptor(path, os.O_RDWR | os.O_CREAT)
    except PermissionError:
        if not os.path.exists(path):
            raise
        return liveness.Descriptor(path, os.O_RDONLY)  # another user's file
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
    folder = os.path.dirname(path)
    if os.path.isdir(folder):
        return None
    atomic.make_folder(folder)
    return _open_lock_file(path)


def _close_lock_file(file: liveness.Descriptor) -> None:
    with suppress(OSError):  # the lock is free even so, and the file holds nothing to lose
        file.close()


def _take_native(path: str, file: liveness.Descriptor, status: os.stat_result) -> HeldLock:
    """With the flock in hand: fence the last holder, and sign the lock's file."""
    folder = os.path.dirname(path)
    # Also on a local disk, since this host may be the file server.
    last_token = os.pread(file.fd, _TOKEN_ROOM, 0).decode(errors="replace").strip()
    last_holder = tokens.holder_of(last_token)
    is_takeover = False
    if last_holder is not None and last_holder.lease:
        last_fence = atomic.staging_path_of(folder, last_token)
        is_takeover = _revoke(last_fence, atomic.staging_path(folder, 0))
    is_remote = mounts.is_remote(path, status)
    held = _fence_native(folder, file) if is_remote else _hold_local(path, file)
    held.is_takeover = is_takeover
    return held


def _hold_local(path: str, file: liveness.Descriptor) -> HeldLock:
    """Keep a native lock on a local disk, where it can't be lost and so needs no fence."""
    name = os.path.basename(path)
    with suppress(OSError):  # only for the timeout's message, so a full disk is no failure
        _sign(file, tokens.new_token(0))

    def release() -> None:
        if name.startswith(OURS):  # among the user's files, it exists only while it is held
            with suppress(OSError):
                os.unlink(path)
        _close_lock_file(file)

    return HeldLock(None, release)


def _fence_native(folder: str, file: liveness.Descriptor) -> HeldLock:
    """Give a native lock on a shared mount its fence.

    The lock's file is never deleted here: a holder that has lost the lock would delete the next's.
    """
    token = tokens.new_token(liveness.DEFAULT_LEASE)
    fence = atomic.staging_path_of(folder, token)

    def drop_fence() -> None:
        liveness.stop_renewing(fence)
        atomic.discard(fence)

    def release() -> None:
        drop_fence()
        _close_lock_file(file)

    try:
        os.mkdir(fence)
        liveness.start_renewing(fence, liveness.DEFAULT_LEASE)  # or collection would take it
        _sign(file, token)
        # The server refuses this if the lock is lost already. If not, the next holder reads it.
        os.fsync(file.fd)
    except BaseException as error:
        drop_fence()
        if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return HeldLock(None, release)  # or nothing could be deleted from a full disk
    return HeldLock(fence, release)


def _sign(file: liveness.Descriptor, token: str) -> None:
    os.pwrite(file.fd, token.ljust(_TOKEN_ROOM).encode(), 0)


# Soft locks


def _try_soft(path: str, lease: float) -> HeldLock | None:
    names = mounts.listdir(path) or _create_soft(path, lease)
    holders = {name: holder for name in names if (holder := tokens.holder_of(name))}
    batons = sorted(name for name in names if name in holders or _FREE.fullmatch(name))
    if not batons:
        return None
    if any(liveness.is_renewed(f"{path}/{name}", holder) for name, holder in holders.items()):
        return None
    # A root that was copied over an older copy of itself has a baton from each.
    baton, *spares = batons
    mine = f"{path}/{tokens.new_token(lease)}"
    if not _take_baton(f"{path}/{baton}", mine):
        return None
    try:
        liveness.start_renewing(mine, lease)
        if all(_take_baton(f"{path}/{spare}", f"{mine}/{spare}") for spare in spares):
            if holders or spares:
                for left in mounts.listdir(mine):
                    atomic.discard(f"{mine}/{left}")
            held = HeldLock(mine, partial(_release_soft, mine))
            held.is_takeover = bool(holders)
            return held
    except BaseException:
        _release_soft(mine)
        raise
    _release_soft(mine)
    return None


def _take_baton(baton: str, mine: str) -> bool:
    is_touched = False
    try:
        # GlusterFS can lose track of a renamed folder that it lists, until it is renamed again.
        with suppress(Replaced):
            mounts.retry(baton, os.utime, baton)
            is_touched = True
        os.rename(baton, mine)
        if not is_touched:
            os.utime(mine)
    except OSError as error:
        if not mounts.may_be_gone(error):
            raise
        return mounts.is_listed(mine)  # NFS reports a rename that it had to send twice as failed
    return True


def _free_baton(lock: str) -> str:
    # A new name each time, so that no host has cached its absence.
    return f"{lock}/free-{os.urandom(6).hex()}"


def _release_soft(baton: str) -> None:
    liveness.stop_renewing(baton)
    try:
        os.rename(baton, _free_baton(os.path.dirname(baton)))
    except OSError:
        with suppress(OSError):
            os.utime(baton, (0, 0))  # let it expire now


def _create_soft(path: str, lease: float) -> list[str]:
    """Make a soft lock's folder, unless another does so first, and list it."""
    parent = os.path.dirname(path)
    atomic.make_folder(parent)
    if os.path.isfile(path) and not _remove_native(path):
        return []
    staging = atomic.staging_path(parent, lease)
    try:
        os.makedirs(_free_baton(staging))
        os.rename(staging, path)  # fails if a baton exists
    except OSError as error:
        atomic.discard(staging)
        # SFTP has one code for most failures, which sshfs reports as EPERM.
        if error.errno == errno.EPERM and mounts.stat(path) is not None:
            return []
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
    return mounts.listdir(path)


def _remove_native(path: str) -> bool:
    """Delete a native lock from before the switch to soft ones. False if it is held."""
    with suppress(FileNotFoundError, IsADirectoryError):
        file = liveness.Descriptor(path, os.O_RDONLY)
        try:
            with suppress(OSError):
                if not file.try_lock():
                    return False
            os.unlink(path)
        finally:
            file.close()
    return True
