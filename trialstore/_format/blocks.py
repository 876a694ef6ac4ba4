"""Move a file's data through a small buffer, one checksummed block at a time.

What is hashed is the very copy that is written or handed out, so a tensor that another thread
changes during a save can't make a file that fails its own checksum. The buffer stays in the CPU's
cache, which makes the extra copy cheap, and blocks can be checked on several cores.
"""

import ctypes
import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import TypeVar

import xxhash

from trialstore._format.header import Header, Source, damaged, fill

T = TypeVar("T")
R = TypeVar("R")
Span = tuple[int, int]  # an address in host memory, and a length
Sink = Callable[[memoryview, int], None]  # takes bytes, and their offset in the file

BLOCK = 1 << 20  # part of the format: the data's checksum is made of one digest per block
SHORT = BLOCK // 4
CHECK_ONLY = -1  # in place of an address
_PARALLEL_FROM = 8 * BLOCK
_MOST_THREADS = 4

# It keeps the GIL: winning that back from a busy thread takes longer than a short copy.
copy_short = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
_scratch = threading.local()


def copy(target: int, source: int, size: int) -> None:
    (copy_short if size < SHORT else ctypes.memmove)(target, source, size)


def address_of(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def view_of(address: int, size: int) -> memoryview:
    """Raw memory as a view. The caller keeps that memory alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class _Buffer:
    """This thread's block of scratch memory; a signal handler that saves gets another."""

    def __enter__(self) -> tuple[memoryview, int]:
        self._view = _scratch.__dict__.pop("view", None) or memoryview(bytearray(BLOCK))
        return self._view, address_of(self._view)

    def __exit__(self, *exc_info: object) -> None:
        _scratch.view = self._view


def _combine(digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def checksum_in_place(data: memoryview) -> str:
    """What `write_data` would return for these bytes, without copying them."""
    return _combine(xxhash.xxh3_128_digest(data[i : i + BLOCK]) for i in range(0, len(data), BLOCK))


def write_data(spans: Iterator[Span], put: Sink, offset: int) -> str:
    """Call ``put(block, offset)`` with the bytes of `spans`, and return their checksum."""
    digests = []
    with _Buffer() as (buffer, base):
        used = 0
        for address, size in spans:
            while size:
                part = min(size, BLOCK - used)
                copy(base + used, address, part)
                address += part
                size -= part
                used += part
                if used == BLOCK:
                    digests.append(xxhash.xxh3_128_digest(buffer))
                    put(buffer, offset)
                    used = 0
                    offset += BLOCK
        if used:
            digests.append(xxhash.xxh3_128_digest(buffer[:used]))
            put(buffer[:used], offset)
    return _combine(digests)


def read_data(source: Source, header: Header, targets: Sequence[int] | None = None) -> None:
    """Check all the data, or else copy each entry to its address in `targets`, unless that is 0.

    With `targets`, a section that holds none of them is not read, unless for CHECK_ONLY.
    """
    ends = list(accumulate(entry.nbytes for entry in header.entries))
    sections = header.sections
    if targets is not None:
        sections = [
            section
            for section in sections
            if any(targets[bisect_right(ends, section.start) : bisect_left(ends, section.stop) + 1])
        ]

    def read_block(span: tuple[int, int]) -> bytes:
        start, stop = span
        index = bisect_right(ends, start)
        if targets is not None and targets[index] > 0 and stop <= ends[index]:  # for one tensor
            block = view_of(
                targets[index] + start - (ends[index - 1] if index else 0), stop - start
            )
            fill(source, block, header.data_start + start)
            return xxhash.xxh3_128_digest(block)
        with _Buffer() as (buffer, base):
            block = buffer[: stop - start]
            fill(source, block, header.data_start + start)
            digest = xxhash.xxh3_128_digest(block)
            position = start
            while targets is not None and position < stop:
                end = min(ends[index], stop)
                if (target := targets[index]) > 0:
                    within = position - (ends[index - 1] if index else 0)
                    copy(target + within, base + position - start, end - position)
                index += 1
                position = end
        return digest

    starts = [range(section.start, section.stop, BLOCK) for section in sections]
    spans = [(start, min(start + BLOCK, each.stop)) for each in starts for start in each]
    digests = iter(in_parallel(read_block, spans, sum(stop - start for start, stop in spans)))
    for section, each in zip(sections, starts, strict=True):
        if _combine(islice(digests, len(each))) != section.checksum:
            raise damaged(source, "its data does not match its checksum")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[T], R], items: Sequence[T], nbytes: int) -> list[R]:
    """``map``, on several cores if `nbytes` of work repays starting threads."""
    count = min(_MOST_THREADS, _cores(), len(items)) if nbytes >= _PARALLEL_FROM else 1
    if count < 2:
        return [work(item) for item in items]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    # Runs of neighbours, so that each thread reads on through the file and fills its own pages.
    stride = max(1, len(items) // (8 * count))
    starts = iter(range(0, len(items), stride))

    def drain() -> None:
        try:
            for start in starts:
                for index in range(start, min(start + stride, len(items))):
                    if not errors:
                        results[index] = work(items[index])
        except BaseException as error:
            errors.append(error)

    threads = []
    try:
        for _ in range(count - 1):
            thread = threading.Thread(target=drain, name="trialstore-io")
            thread.start()
            threads.append(thread)
    except RuntimeError:
        pass  # the interpreter is exiting, so this thread does it all
    except BaseException as error:
        errors.append(error)
    drain()
    # The threads use raw addresses, so not even Ctrl-C may free the memory under them.
    while threads:
        try:
            threads[-1].join()
            threads.pop()
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
