"""The index from keys to the slots of their rows. It is on disk, since it too can outgrow memory.

It is a hash table of pages, in a file without a name. A page is its count of entries, a spare word,
and then pairs of a key and a slot. When one overflows, the table is copied to one twice as large.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task
from rillflow._codegen.language import I64, Pointer, Value, Variable, constant, loop, repeat, when
from rillflow.one_embedding._files import read_records, write_records
from rillflow.one_embedding._hashing import INT64, SALT, buckets_of

_ENTRIES = 127
_PAGE_WORDS = 2 * (1 + _ENTRIES)
_PAGE_BYTES = 8 * _PAGE_WORDS
_PAGES_AT_ONCE = 1024


def _place(page: Pointer, key: Value) -> Value:
    """The number of a key's entry, from 1. If it has none, the number after the last."""
    at = Variable(constant(1, I64))
    with repeat() as searching:
        searching.stop_if((at.value > page[0]) | (at.value > _ENTRIES))
        searching.stop_if(page[2 * at.value] == key)
        at.value = at.value + 1
    return at.value


@Kernel
def _find(task: Task, pages: Ints, numbers: Ints, keys: Ints, slots: Ints, count: Int) -> None:
    for i in loop(0, count):
        page = pages + numbers[i] * _PAGE_WORDS
        at = _place(page, keys[i])
        with when((at <= page[0]) & (at <= _ENTRIES)):
            slots[i] = page[2 * at + 1]


@Kernel
def _put(task: Task, pages: Ints, numbers: Ints, keys: Ints, slots: Ints, count: Int) -> None:
    """A page that overflows is left with a count that is too large."""
    for i in loop(0, count):
        page = pages + numbers[i] * _PAGE_WORDS
        at = _place(page, keys[i])
        with when(at > page[0]):
            page[0] = at
        with when(at <= _ENTRIES):
            page[2 * at], page[2 * at + 1] = keys[i], slots[i]


class _Pages:
    """A table of a fixed number of pages."""

    def __init__(self, folder: Path, count: int) -> None:
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._folder, self._file, self.count, self.key_count = folder, file.fileno(), count, 0
        os.ftruncate(self._file, count * _PAGE_BYTES)

    def _read(self, offsets: np.ndarray) -> np.ndarray:
        pages = np.empty((len(offsets), _PAGE_WORDS), INT64)
        read_records(self._file, self._folder, pages, offsets)
        return pages

    def _visit(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """For a few pages at a time: their keys' positions, each one's page, and their offsets."""
        homes = buckets_of(keys, self.count, SALT)
        order = np.argsort(homes)
        is_first = np.diff(homes := homes[order], prepend=-1) != 0
        numbers, firsts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
        bounds = np.append(firsts[::_PAGES_AT_ONCE], len(keys))
        for i, start in enumerate(range(0, len(firsts), _PAGES_AT_ONCE)):
            part = slice(bounds[i], bounds[i + 1])
            offsets = homes[firsts[start : start + _PAGES_AT_ONCE]] * _PAGE_BYTES
            yield order[part], numbers[part] - start, offsets

    def find(self, keys: np.ndarray, slots: np.ndarray) -> None:
        for own, numbers, offsets in self._visit(keys):
            _find(1, self._read(offsets), numbers, keys[own], found := slots[own], len(own))
            slots[own] = found

    def put(self, keys: np.ndarray, slots: np.ndarray) -> bool:
        """False if some do not fit."""
        for own, numbers, offsets in self._visit(keys):
            before = (pages := self._read(offsets))[:, 0].sum()
            _put(1, pages, numbers, keys[own], slots[own], len(own))
            if pages[:, 0].max() > _ENTRIES:
                return False
            write_records(self._file, pages, offsets)
            self.key_count += int(pages[:, 0].sum() - before)
        return True

    def entries(self) -> Iterator[np.ndarray]:
        """Pairs of rows: some keys, and their slots."""
        for start in range(0, self.count, _PAGES_AT_ONCE):
            pages = self._read(
                np.arange(start, min(start + _PAGES_AT_ONCE, self.count)) * _PAGE_BYTES
            )
            pairs = pages[:, 2:].reshape(len(pages), _ENTRIES, 2)
            yield pairs[np.arange(_ENTRIES) < pages[:, :1]].T.copy()


class Index:
    """`expected` is about how many keys it will get. It has no file until it gets the first."""

    def __init__(self, folder: Path, expected: int = 0) -> None:
        self._folder, self._expected = folder, expected
        self._pages: _Pages | None = None

    def __len__(self) -> int:
        return self._pages.key_count if self._pages else 0

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's slot, or -1."""
        slots = np.full(len(keys), -1, INT64)
        if self._pages is not None:
            self._pages.find(keys, slots)
        return slots

    def put(self, keys: np.ndarray, slots: np.ndarray) -> None:
        """Add keys, or change their slots. After an error, some may be done."""
        if self._pages is None:
            self._pages = _Pages(self._folder, 1 + 2 * max(self._expected, len(keys)) // _ENTRIES)
        count = self._pages.count
        while not self._pages.put(keys, slots):
            larger = _Pages(self._folder, count := 2 * count)
            if all(larger.put(*pairs) for pairs in self._pages.entries()):
                self._pages = larger
