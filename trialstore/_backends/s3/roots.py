"""From an ``s3://`` address to a folder, by way of the marker of the root that it lies in."""

from __future__ import annotations

import errno
import json
import re
from contextlib import suppress

from trialstore._backends.base import MARKER, Folder
from trialstore._backends.s3.client import Bucket
from trialstore._backends.s3.folders import Parts, Site
from trialstore._backends.s3.volume import FOLDER, forget_headers
from trialstore._errors import BucketAccessError, CorruptStateError, MisuseError
from trialstore._format import documents
from trialstore._units import Duration, parse_duration

_VERSION = 2
_LOCKS = "log"
# seconds
_LEASE = 30.0
_SHORTEST_LEASE = 1.0
_LONGEST_LEASE = 1e9
_LONGEST_PREFIX = 800  # of a key's 1,024 bytes; a log's own names take the rest


def _parse(text: str) -> tuple[str, Parts]:
    rest = text.partition(":/")[2].removeprefix("/")  # a Path has dropped one slash
    bucket, *parts = rest.split("/")
    if "@" in bucket or (":" in bucket and "@" in rest):  # not quoted, as it may hold a secret
        raise MisuseError("An address takes no credentials. Give them as boto3 takes them.")
    if not re.fullmatch(r"[A-Za-z0-9._-]{3,255}", bucket):
        raise MisuseError(
            f"{text!r} names no bucket. Write s3://bucket/prefix, and put a server in "
            "AWS_ENDPOINT_URL."
        )
    if bucket.endswith("--x-s3"):
        raise MisuseError(f"{bucket} is a directory bucket, which can't list a log in order.")
    if ".." in parts or not rest.isprintable() or len(rest.encode()) > _LONGEST_PREFIX:
        raise MisuseError(
            f"Cannot use {text!r:.200}: a prefix is printable text of at most {_LONGEST_PREFIX} "
            "bytes, without '..'."
        )
    return bucket, tuple(part for part in parts if part not in ("", "."))


def _site(bucket: str, root: Parts | None, lease: float = _LEASE) -> Site:
    return Site(Bucket(bucket, patience=2 * lease), root, lease)


def _key(root: Parts) -> str:
    return "/".join((*root, MARKER))


def _lease_of(bucket: Bucket, root: Parts) -> float | None:
    """None if that is no root."""
    if (found := bucket.get(_key(root))) is None:
        return None
    label = bucket.address(_key(root))
    locks = lease = None
    with suppress(RecursionError, *documents.MALFORMED):
        documents.check_version(marker := json.loads(found[0]), label, _VERSION)
        locks = marker["locks"]
        lease = float(marker["lease"])
    if locks in ("native", "soft"):
        raise MisuseError(
            f"{bucket.address('/'.join(root))} is a folder's root that was uploaded file by "
            "file. Download it, and bring it to another prefix with trialstore copy."
        )
    if locks != _LOCKS or lease is None or not _SHORTEST_LEASE <= lease <= _LONGEST_LEASE:
        raise CorruptStateError(f"{label} is damaged. Delete it; it is made anew.")
    return lease


def folder_at(address: str, may_be_new: bool = False) -> Folder:
    """Where an experiment could be and is not, it is a folder of ordinary objects.

    With `may_be_new`, that holds only if there is such an object, or folder, at `address`.
    """
    name, parts = _parse(address)
    site = _site(name, None)
    for depth in range(len(parts), -1, -1):
        try:
            if (lease := _lease_of(site.bucket, parts[:depth])) is not None:
                site = _site(name, parts[:depth], lease)
                break
        except BucketAccessError as error:
            # A permission may be for one prefix alone. If not for this, its first use says so.
            if error.errno != errno.EACCES:
                raise
    forget_headers()
    (folder := site.folder(parts)).refresh()
    found = folder.for_files()
    return folder if may_be_new and found is not folder and found.stat() is None else found


def open_root(address: str, locks: str | None, lease: Duration | None) -> Folder:
    if locks not in (None, "soft"):
        raise MisuseError(f"A bucket's locks are always soft, so leave out locks={locks!r}.")
    seconds = None if lease is None else parse_duration(lease)
    if seconds is not None and not _SHORTEST_LEASE <= seconds <= _LONGEST_LEASE:
        raise MisuseError("In a bucket, lease is at least 1 second, and at most 1e9.")
    name, root = _parse(address)
    bucket = _site(name, root).bucket
    recorded = _lease_of(bucket, root)
    marker = documents.to_bytes({"format": _VERSION, "locks": _LOCKS, "lease": seconds or _LEASE})
    if recorded is None:
        bucket.check_writes("/".join((*root, f"{FOLDER}-probe")))
        recorded = seconds or _LEASE
        if bucket.create(_key(root), marker) is None:
            recorded = _lease_of(bucket, root) or recorded
    if seconds not in (None, recorded):
        bucket.put(_key(root), marker)  # each token says its own lease, so workers may differ
    return _site(name, root, seconds or recorded).folder(root)
