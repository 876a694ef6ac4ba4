"""Leases: folders that show their maker is alive, and through which it writes.

Whoever takes over from a holder revokes its lease first, after which no write of the old
holder's can land.
"""

import os

from trialstore._backends import tokens
from trialstore._backends.base import Lease
from trialstore._backends.posix import atomic, liveness, nfs_cache

_PROOF = "alive"
_REVOKED = ".revoked"


class PosixLease(atomic.FolderFence, Lease):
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


def is_held(path: str) -> bool:
    holder = tokens.holder_of(os.path.basename(path))
    if holder is None:
        return False
    if holder.lease:
        return liveness.is_renewed(path, holder)
    return liveness.is_flocked(f"{path}/{_PROOF}")


def is_abandoned(path: str) -> bool:
    holder = tokens.holder_of(os.path.basename(path).removesuffix(_REVOKED))
    if holder is None:
        return False
    return path.endswith(_REVOKED) or liveness.is_abandoned(path, holder, f"{path}/{_PROOF}")


def revoke(path: str) -> None:
    if not path.endswith(_REVOKED):
        try:
            nfs_cache.retry(path, lambda: os.rename(path, path + _REVOKED))
        except OSError as error:
            if not nfs_cache.is_missing(error):
                raise
        path += _REVOKED
    atomic.discard(path)
