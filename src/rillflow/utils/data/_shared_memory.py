"""Segments of shared memory, which a worker fills, lends to its parent, and gets back to reuse.

A segment is a file without a name, so the system frees it with the last process that maps it,
however that process ends.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillflow import _system

FOLDER = "/dev/shm"
SMALLEST = 32 * 1024
"""The bytes below which an array travels faster inside its message."""

_MOST_SEGMENTS = 128
_IDLE_BATCHES = 16
_SIZES_PER_DOUBLING = 8


@functools.cache
def _libc() -> Any:
    libc, address, size = _system.c_library(), ctypes.c_void_p, ctypes.c_size_t
    assert libc is not None, "there are no workers without it"
    libc.mmap.argtypes = address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_ssize_t, (address, size)
    return libc


class _Lease(ctypes.Array):
    """The base of all arrays on a segment. Its destructor is native, so it cannot drop a Ctrl-C."""

    _type_, _length_ = ctypes.c_char, 2**62
    __slots__ = ("__del__", "segment")


class Segment:
    """A mapped file. An `mmap.mmap` would use up a descriptor for each batch that is kept."""

    def __init__(self, descriptor: int, *, to_fill: bool = False) -> None:
        self.size = os.fstat(descriptor).st_size
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED
        if to_fill:  # One call is cheaper than a fault for each page.
            kind |= getattr(mmap, "MAP_POPULATE", 0)
        self.address = _libc().mmap(None, self.size, access, kind, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        unmap: Any = weakref.finalize(self, _libc().munmap, self.address, self.size)
        unmap.atexit = False  # Other exit handlers may still read a batch.

    def lease(self, release: Callable[[], object]) -> np.ndarray:
        """The segment's bytes. `release` is called when they, and all views of them, have died."""
        lease: Any = _Lease.from_address(self.address)
        lease.segment, lease.__del__ = self, release
        return np.ndarray(self.size, np.uint8, lease)


def _new_file(size: int) -> int:
    with tempfile.TemporaryFile(dir=FOLDER if os.path.isdir(FOLDER) else None) as file:
        if hasattr(os, "posix_fallocate"):  # Otherwise a full folder is a bus error, much later.
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return os.dup(file.fileno())


@dataclass
class _Entry:
    segment: Segment
    last_batch: int
    descriptor: int | None
    """Open until the parent has been given it."""


class SegmentCache:
    """A worker's segments, by number. A segment is free when neither process has an array on it."""

    def __init__(self) -> None:
        self.used_here: set[int] = set()
        self.lent: set[int] = set()
        self.shortage: str | None = None
        self._entries: dict[int, _Entry] = {}
        self._numbers, self._batch = itertools.count(), 0

    def _free(self) -> list[int]:
        return [n for n in self._entries if n not in self.used_here and n not in self.lent]

    def take(self, size: int) -> np.ndarray | None:
        """The first `size` bytes of a free segment, or None if shared memory has run out."""
        fitting = (n for n in self._free() if size <= self._entries[n].segment.size <= 2 * size)
        if (number := next(fitting, None)) is None and (number := self._grow(size)) is None:
            return None
        self._entries[number].last_batch = self._batch
        self.used_here.add(number)
        return self.bytes_of(number, functools.partial(self.used_here.discard, number))[:size]

    def _grow(self, size: int) -> int | None:
        if len(self._entries) >= _MOST_SEGMENTS:
            return None
        step, descriptor = (1 << size.bit_length()) // (2 * _SIZES_PER_DOUBLING), None
        try:
            descriptor = _new_file(-(-size // step) * step)
            entry = _Entry(Segment(descriptor, to_fill=True), self._batch, descriptor)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            self.shortage = f"{FOLDER} cannot give {size / 2**20:.1f} MiB more ({error.strerror})"
            return None
        self._entries[number := next(self._numbers)] = entry
        return number

    def bytes_of(self, number: int, release: Callable[[], object] = tuple) -> np.ndarray:
        return self._entries[number].segment.lease(release)

    def find(self, array: np.ndarray) -> tuple[int, int] | None:
        """The segment that an array lies in, and its offset there."""
        address = array.ctypes.data
        for number, entry in self._entries.items():
            if 0 <= (offset := address - entry.segment.address) < entry.segment.size:
                return number, offset
        return None

    def lend(self, number: int) -> int | None:
        """Mark a segment as the parent's. The first time, return a descriptor to send."""
        self.lent.add(number)
        entry = self._entries[number]
        descriptor, entry.descriptor = entry.descriptor, None
        return descriptor

    def end_batch(self) -> list[int]:
        """Drop the segments that no recent batch has used, and return their numbers."""
        self._batch += 1
        oldest = self._batch - _IDLE_BATCHES
        idle = [number for number in self._free() if self._entries[number].last_batch < oldest]
        for number in idle:
            if (descriptor := self._entries.pop(number).descriptor) is not None:
                os.close(descriptor)
        return idle
