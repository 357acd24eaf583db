"""Arrays in a given order of dimensions, and tables of their elements' offsets."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from rillflow._backends.cpu.runtime import allocator, replay
from rillflow._core.spec import Shape, dense_strides

Run: TypeAlias = tuple[tuple[int, int], ...]
"""The (size, stride) pairs, outermost first, that one flat index steps through in one array."""

TABLE_SLACK = 64
_TABLE_BYTES = 64 * 2**20
_MOST_TABLES = 4096


def empty_in_order(shape: Shape, order: Iterable[int], dtype: np.dtype) -> np.ndarray:
    return replay.empty(
        shape, dtype, tuple(n * dtype.itemsize for n in dense_strides(shape, order))
    )


class _Tables(dict[Run, np.ndarray]):
    """The offset of each value of a flat index. Tables are dropped when they grow too many.

    Each ends in `TABLE_SLACK` repeats of its last entry, so a kernel's last tile can run past
    the end and only do some work twice.
    """

    nbytes = 0

    def __missing__(self, run: Run) -> np.ndarray:
        offsets = np.zeros(1, np.int64)
        for size, stride in run:
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        if self.nbytes > _TABLE_BYTES or len(self) >= _MOST_TABLES:
            self.clear()
            self.nbytes = 0
        table = allocator.empty((len(offsets) + TABLE_SLACK,), offsets.dtype)
        table[: len(offsets)], table[len(offsets) :] = offsets, offsets[-1]
        self[run] = replay.constant(table)
        self.nbytes += table.nbytes
        return table


tables = _Tables()
