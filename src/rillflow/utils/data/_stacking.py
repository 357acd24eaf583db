"""Stacking a worker's samples directly in shared memory, which saves a copy of each batch.

`default_collate` stacks straight into a segment. Better still, the transform that makes a picture's
tensor asks `sample_memory` for room, and gets the picture's row of the batch to come.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from rillflow._backends.cpu.runtime import allocator
from rillflow._core.annotations import Shape, Tensor
from rillflow._core.device import CPU
from rillflow._core.dispatch import overrides
from rillflow._core.tensor import adopt
from rillflow._ops.creation.data import elements
from rillflow._ops.shape.shaping import stack
from rillflow._ops.sparse.storage import is_sparse
from rillflow.utils.data._shared_memory import SMALLEST, SegmentCache


class _Batch(threading.local):
    """The batch that this thread of a worker is making."""

    cache: SegmentCache | None = None
    size = 0
    memory: np.ndarray | None = None
    filled = 0


_batch = _Batch()


@contextlib.contextmanager
def making_batch(cache: SegmentCache, rows: int) -> Iterator[None]:
    """Inside the block, stack into `cache`. `sample_memory` hands out at most `rows` rows."""
    _batch.cache, _batch.size = cache, rows
    try:
        yield
    finally:
        vars(_batch).clear()


def _shared(shape: Shape, dtype: np.dtype) -> np.ndarray | None:
    size = math.prod(shape) * dtype.itemsize
    memory = _batch.cache.take(size) if _batch.cache and size >= SMALLEST else None
    return None if memory is None else memory.view(dtype).reshape(shape)


def sample_memory(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialised array for a tensor that is likely to be stacked."""
    if _batch.size and _batch.memory is None:
        _batch.memory = _shared((_batch.size, *shape), dtype)
        _batch.size *= _batch.memory is not None
    rows = _batch.memory
    if rows is None or _batch.filled == len(rows) or (rows.shape[1:], rows.dtype) != (shape, dtype):
        return allocator.empty(shape, dtype)
    _batch.filled += 1
    return rows[_batch.filled - 1]


def _are_rows(arrays: Sequence[np.ndarray], memory: np.ndarray) -> bool:
    return len(arrays) == len(memory) and all(
        array.__array_interface__ == row.__array_interface__
        for array, row in zip(arrays, memory, strict=True)
    )


def stacked(samples: list[Tensor]) -> Tensor:
    """`stack`. In a worker, a large result is placed in shared memory."""
    spec = samples[0]._spec
    if _batch.cache is None or spec.device is not CPU or not spec.shape:
        return stack(samples)
    if overrides.is_overridden(samples):
        return stack(samples)
    facts = spec.shape, spec.dtype, CPU, False, False
    if any(
        (x._spec.shape, x.dtype, x._spec.device, x.requires_grad, is_sparse(x)) != facts
        for x in samples
    ):
        return stack(samples)
    arrays, memory, shape = list(map(elements, samples)), _batch.memory, (len(samples), *spec.shape)
    if memory is None or not _are_rows(arrays, memory):
        if (memory := _shared(shape, arrays[0].dtype)) is None:
            return stack(samples)
        np.stack(arrays, out=memory)
    return adopt(memory, spec.new(shape))
