"""The rows of one rank that are in memory. Those that were used least recently go to disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import allocator
from rillflow.one_embedding._disk import Disk
from rillflow.one_embedding._hashing import INT64, HashTable

_LINE = np.dtype(
    [
        ("key", INT64),
        ("slot", INT64),  # Or -1, if the row has never been written.
        ("used", INT64),  # The number of the last fetch that had it, or 0 if the line is free.
        ("is_dirty", np.bool_),
        ("has_moved", np.bool_),  # Whether the index has yet to learn its slot.
    ],
    align=True,
)
LINE_OVERHEAD = _LINE.itemsize + HashTable.BYTES_PER_KEY + 24
"""The bytes that a line takes beside its row. The last term is for choosing what to evict."""

_FIRST_ROOM = 4096
_EVICTED_SHARE = 8
"""The hash table is rebuilt after each eviction, so one takes at least this part of the lines."""
_BYTES_AT_ONCE = 4 * 2**20
_LINES_AT_ONCE = 65536

Fill = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]
"""Makes new rows: it takes the matrix, their lines in it, their keys and their tables."""


class Cache:
    """At most `limit` lines. With none it grows as needed, and `expected` is a hint."""

    def __init__(self, disk: Disk, fill: Fill, limit: int | None, expected: int = 0) -> None:
        self._disk, self._fill, self._limit = disk, fill, limit
        self._stride = disk.folder.sizes.row // FLOAT32.itemsize
        self._at_once = max(1, min(_LINES_AT_ONCE, _BYTES_AT_ONCE // disk.folder.sizes.row))
        self._end = self._clock = 0
        self.rows, self._lines = np.empty((0, self._stride), FLOAT32), np.empty(0, _LINE)
        try:
            self._reserve(limit or expected)  # Pages that are never touched cost nothing.
        except (MemoryError, ValueError):
            self._reserve(min(limit or _FIRST_ROOM, _FIRST_ROOM))
        self.clear()

    def clear(self) -> None:
        self._end = 0
        """The lines from here on have never been used."""
        self._free = np.empty(0, INT64)
        self._table = HashTable(min(self._limit or _FIRST_ROOM, _FIRST_ROOM))

    def _reserve(self, count: int) -> None:
        rows = allocator.aligned(count * self._stride, FLOAT32).reshape(count, self._stride)
        lines = np.empty(count, _LINE)
        rows[: self._end], lines[: self._end] = self.rows[: self._end], self._lines[: self._end]
        self.rows, self._lines = rows, lines

    def _in_use(self) -> Iterator[np.ndarray]:
        for start in range(0, self._end, _LINES_AT_ONCE):
            stop = min(start + _LINES_AT_ONCE, self._end)
            yield np.flatnonzero(self._lines["used"][start:stop]) + start

    def _rehash(self, room: int) -> None:
        if room == self._table.room:
            self._table.clear()
        else:
            self._table = HashTable(room)
        for lines in self._in_use():
            self._table.insert(self._lines["key"][lines], lines)

    def parts(self, count: int) -> list[slice]:
        """How to cut some distinct keys, so that each part fits."""
        size = max(1, self._limit // 2 if self._limit else count)
        return [slice(start, start + size) for start in range(0, max(1, count), size)]

    def fetch(self, keys: np.ndarray, tables: np.ndarray, *, to_change: bool) -> np.ndarray:
        """Where one part's keys are in `rows`, until the next fetch. Unseen ones get new rows."""
        self._clock += 1
        lines = self._table.find(keys)
        if len(missing := np.flatnonzero(lines < 0)):
            self._lines["used"][lines[lines >= 0]] = self._clock
            lines[missing] = self._admit(keys[missing], tables[missing])
        elif self._limit:
            self._lines["used"][lines] = self._clock
        if to_change:
            self._lines["is_dirty"][lines] = True
        return lines

    def _admit(self, keys: np.ndarray, tables: np.ndarray) -> np.ndarray:
        self._make_room(len(keys))
        slots, lines = self._disk.index.find(keys), self._free[: len(keys)]
        is_new = slots < 0
        self._fill(self.rows, lines[is_new], keys[is_new], tables[is_new])
        stored = np.flatnonzero(~is_new)
        for some in self._by_slot(stored, slots[stored]):
            self.rows[lines[some]] = self._disk.folder.read_rows(slots[some])
        facts = np.zeros(len(keys), _LINE)
        facts["key"], facts["slot"] = keys, slots
        facts["used"], facts["is_dirty"] = self._clock, is_new
        self._lines[lines], self._free = facts, self._free[len(keys) :]
        self._table.insert(keys, lines)
        return lines

    def _by_slot(self, items: np.ndarray, slots: np.ndarray) -> Iterator[np.ndarray]:
        ordered = items[np.argsort(slots, kind="stable")]
        for start in range(0, len(ordered), self._at_once):
            yield ordered[start : start + self._at_once]

    def _make_room(self, count: int) -> None:
        """Have at least `count` free lines."""
        if count <= len(self._free):
            return
        end = self._end + count - len(self._free)
        end = min(end, self._limit or end)
        if end > len(self.rows):
            self._reserve(min(2 * end, self._limit or 2 * end))
        if end > self._table.room:
            self._rehash(min(2 * end, self._limit or 2 * end))
        self._lines[self._end : end] = 0
        self._free, self._end = np.append(self._free, np.arange(self._end, end)), end
        if count > len(self._free):
            self._evict(max(count, end // _EVICTED_SHARE))

    def _evict(self, count: int) -> None:
        """Free the `count` oldest lines, among which are those that are free already."""
        oldest = np.sort(np.argpartition(self._lines["used"], count - 1)[:count])
        oldest = oldest[self._lines["used"][oldest] < self._clock]
        self._write_back(oldest)
        if len(moved := oldest[self._lines["has_moved"][oldest]]):
            self._disk.index.put(self._lines["key"][moved], self._lines["slot"][moved])
        self._lines[oldest], self._free = 0, oldest
        self._rehash(self._table.room)

    def _write_back(self, lines: np.ndarray) -> None:
        dirty = lines[self._lines["is_dirty"][lines]]
        for some in self._by_slot(dirty, self._lines["slot"][dirty]):
            keys, old = self._lines["key"][some], self._lines["slot"][some]
            slots = self._lines["slot"][some] = self._disk.write(keys, self.rows[some], old)
            self._lines["has_moved"][some] |= slots != old
            self._lines["is_dirty"][some] = False

    def flush(self) -> None:
        """Bring the disk up to date. The rows stay in memory."""
        for lines in self._in_use():
            self._write_back(lines)
