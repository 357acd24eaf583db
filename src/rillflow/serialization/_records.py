"""Writing a storage's bytes to a file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime import allocator
from rillflow._core.device import CPU
from rillflow._core.dtype import DType
from rillflow._core.spec import stride_order
from rillflow._core.storage import Storage
from rillflow.serialization._format import PIECE_SIZE


class Record(NamedTuple):
    """A storage, taken as elements of one dtype."""

    storage: Storage
    dtype: DType

    @property
    def numel(self) -> int:
        return self.storage.nbytes // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def pieces(self) -> Iterator[memoryview]:
        """The bytes in the order that the storage reports. Its own layout stays private."""
        left, spec = self.nbytes, self.storage.spec
        array = spec.device._backend.to_host(self.storage.array)
        for block in _blocks(array.transpose(stride_order(spec.strides))):
            memory = block.reshape(-1).view(np.uint8).data[:left]
            left -= len(memory)
            for start in range(0, len(memory), PIECE_SIZE):
                yield memory[start : start + PIECE_SIZE]


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Contiguous arrays that together hold the elements in row-major order. Copies are small."""
    if array.flags.c_contiguous:
        yield array
        return
    # Halves that share cache lines would each fetch all of them, so such a block may be larger.
    is_interleaved = len(array) * array.strides[0] <= allocator.ALIGNMENT
    if array.nbytes <= PIECE_SIZE * (16 if is_interleaved else 1):
        block = allocator.empty(array.shape, array.dtype)
        CPU._backend.copy(block, array)
        yield block
    else:
        for part in np.array_split(array, 2) if len(array) > 1 else array:
            yield from _blocks(part)
