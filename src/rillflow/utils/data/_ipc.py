"""IPC from a worker to its parent: a pickled batch, with its large arrays in shared memory."""

from __future__ import annotations

import collections
import functools
import io
import itertools
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rillflow._backends.cpu.runtime import allocator
from rillflow._core.annotations import DType, Shape, Tensor
from rillflow._core.device import CPU
from rillflow._core.spec import make_spec, stride_order
from rillflow._core.storage import Storage
from rillflow._core.tensor import assemble
from rillflow._ops.creation.data import elements
from rillflow._ops.sparse.storage import is_sparse
from rillflow.utils.data._shared_memory import SMALLEST, Segment, SegmentCache

_MOST_HELD = 16
"""A user who keeps this many of a worker's segments gets copies, so that shared memory lasts."""


@dataclass(frozen=True)
class _Region:
    segment: int
    start: int
    stop: int


@dataclass
class Message:
    pickled: bytes
    arrays: list[_Region | bytearray]
    new_segments: list[int] = field(default_factory=list)
    dropped_segments: list[int] = field(default_factory=list)
    shortage: str | None = None

    def segments(self) -> set[int]:
        return {region.segment for region in self.arrays if isinstance(region, _Region)}


def _tensor_on(
    memory: Any, cls: type[Tensor], dtype: DType, shape: Shape, strides: Shape, requires_grad: bool
) -> Tensor:
    spec = make_spec(shape, dtype, CPU, strides)
    array = np.ndarray(shape, dtype._numpy, memory, strides=spec.byte_strides)
    storage = Storage(array if array.flags.writeable else array.copy("K"), spec, exported=True)
    return assemble(spec, storage, 0, [0], cls).requires_grad_(requires_grad)


class _Pickler(pickle.Pickler):
    """Offers a tensor's memory as a buffer, as NumPy does for an array's."""

    def reducer_override(self, x: Any) -> Any:
        if type(x) is not Tensor or x._spec.device is not CPU or is_sparse(x) or not x.numel():
            return NotImplemented
        spec = x._spec.preserved()
        flat = np.ascontiguousarray(elements(x).transpose(stride_order(spec.strides))).reshape(-1)
        facts = type(x), spec.dtype, spec.shape, spec.strides, x.requires_grad
        return _tensor_on, (pickle.PickleBuffer(flat.view(np.uint8).data), *facts), vars(x) or None


def _copied(arrays: list[np.ndarray], cache: SegmentCache) -> list[_Region | bytearray]:
    """Copy arrays of bytes into one segment or, if there is none, into the message."""
    sizes = (-(-array.size // allocator.ALIGNMENT) * allocator.ALIGNMENT for array in arrays)
    *starts, total = itertools.accumulate(sizes, initial=0)
    if not arrays or (memory := cache.take(total)) is None or not (found := cache.find(memory)):
        return [bytearray(array.data) for array in arrays]
    cache.lent.add(found[0])  # Or a later copy of this batch could take the segment.
    regions: list[_Region | bytearray] = []
    for start, array in zip(starts, arrays, strict=True):
        memory[start : start + array.size] = array
        regions.append(_Region(found[0], start, start + array.size))
    return regions


def _pickled(batch: Any, cache: SegmentCache) -> tuple[bytes, list[_Region | np.ndarray]]:
    large: list[_Region | np.ndarray] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (array := np.frombuffer(buffer.raw(), np.uint8)).size < SMALLEST:
            return True
        found = cache.find(array)
        large.append(array if found is None else _Region(*found, found[1] + array.size))
        return False

    _Pickler(file := io.BytesIO(), 5, buffer_callback=stays_inside).dump(batch)
    return file.getvalue(), large


def pack(make: Callable[[], Any], cache: SegmentCache) -> tuple[Message, list[int]]:
    """The message of the batch that `make` returns, and the descriptors of its new segments.

    The batch has died by the time that its segments are lent. An array that has survived belongs to
    the dataset, which might write to it again, so the parent gets a copy of that one.
    """
    pickled, large = _pickled(make(), cache)
    for i, x in enumerate(large):
        if isinstance(x, _Region) and x.segment in cache.used_here:
            large[i] = cache.bytes_of(x.segment)[x.start : x.stop]
        elif isinstance(x, _Region):
            cache.lent.add(x.segment)
    copies = iter(_copied([x for x in large if not isinstance(x, _Region)], cache))
    message = Message(pickled, [x if isinstance(x, _Region) else next(copies) for x in large])
    new = {n: descriptor for n in message.segments() if (descriptor := cache.lend(n)) is not None}
    message.new_segments, message.dropped_segments = list(new), cache.end_batch()
    if any(isinstance(x, bytearray) for x in message.arrays):
        message.shortage = cache.shortage
    return message, list(new.values())


class Receiver:
    """The parent's side of one worker's segments."""

    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self._released: collections.deque[int] = collections.deque()
        self._held = 0

    def returns(self) -> list[int]:
        """The segments whose last array has died since the previous call."""
        numbers = [self._released.popleft() for _ in range(len(self._released))]
        self._held -= len(numbers)
        return numbers

    def unpack(self, message: Message, next_descriptor: Callable[[], int]) -> Any:
        for number in message.new_segments:
            descriptor = next_descriptor()
            try:
                self.segments[number] = Segment(descriptor)
            finally:
                os.close(descriptor)
        for number in message.dropped_segments:
            self.segments.pop(number, None)
        holds_too_many = self._held - len(self._released) >= _MOST_HELD
        leases = {
            number: self.segments[number].lease(functools.partial(self._released.append, number))
            for number in message.segments()
        }
        self._held += len(leases)
        arrays = (
            leases[x.segment][x.start : x.stop]
            if isinstance(x, _Region)
            else np.frombuffer(x, "u1")
            for x in message.arrays
        )
        return pickle.loads(
            message.pickled, buffers=map(np.copy, arrays) if holds_too_many else arrays
        )
