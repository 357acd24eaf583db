"""Sets of slots, with one bit for each."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_BYTES_AT_ONCE = 8192


def _masks(slots: np.ndarray) -> np.ndarray:
    return (1 << (slots & 7)).astype(np.uint8)


class SlotSet:
    def __init__(self) -> None:
        self._bytes = np.zeros(0, np.uint8)

    def _reach(self, size: int) -> None:
        if size > len(self._bytes):
            self._bytes = np.pad(self._bytes, (0, size + size // 4 - len(self._bytes)))

    def add(self, slots: np.ndarray) -> None:
        self._reach(int(slots.max(initial=0)) // 8 + 1)
        np.bitwise_or.at(self._bytes, slots >> 3, _masks(slots))

    def remove(self, slots: np.ndarray) -> None:
        np.bitwise_and.at(self._bytes, slots >> 3, ~_masks(slots))

    def update(self, other: SlotSet) -> None:
        size = len(np.trim_zeros(other._bytes, "b"))
        self._reach(size)
        self._bytes[:size] |= other._bytes[:size]

    def has(self, slots: np.ndarray) -> np.ndarray:
        self._reach(int(slots.max(initial=0)) // 8 + 1)
        return self._bytes[slots >> 3] & _masks(slots) != 0

    def pieces(self) -> Iterator[np.ndarray]:
        """The members in order, some at a time."""
        for start in range(0, len(self._bytes), _BYTES_AT_ONCE):
            bits = np.unpackbits(self._bytes[start : start + _BYTES_AT_ONCE], bitorder="little")
            if len(members := np.flatnonzero(bits)):
                yield members + 8 * start


def lowest_free(sets: tuple[SlotSet, ...], first: int, count: int) -> np.ndarray:
    """The lowest `count` slots that are in none of the sets. None below `first` is free."""
    found, start = [np.empty(0, np.int64)], first // 8
    while count:
        taken = np.zeros(_BYTES_AT_ONCE, np.uint8)
        for one in sets:
            part = one._bytes[start : start + _BYTES_AT_ONCE]
            taken[: len(part)] |= part
        found.append(np.flatnonzero(np.unpackbits(~taken, bitorder="little"))[:count] + 8 * start)
        count, start = count - len(found[-1]), start + _BYTES_AT_ONCE
    return np.concatenate(found)
