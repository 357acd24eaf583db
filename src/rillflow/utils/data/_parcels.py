"""A batch on its way from a worker: its structure pickled, and its large arrays in blocks."""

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
from rillflow.utils.data._blocks import SMALLEST, Block, Stock

_MOST_HELD = 16
"""A user who keeps this many of a worker's blocks gets copies, so that shared memory lasts."""


@dataclass(frozen=True)
class _Place:
    block: int
    start: int
    stop: int


@dataclass
class Parcel:
    pickled: bytes
    arrays: list[_Place | bytearray]
    new_blocks: list[int] = field(default_factory=list)
    dropped_blocks: list[int] = field(default_factory=list)
    shortage: str | None = None

    def blocks(self) -> set[int]:
        return {place.block for place in self.arrays if isinstance(place, _Place)}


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
        if type(x) is not Tensor or x._spec.device is not CPU or x.is_sparse or not x.numel():
            return NotImplemented
        spec = x._spec.preserved()
        flat = np.ascontiguousarray(elements(x).transpose(stride_order(spec.strides))).reshape(-1)
        facts = type(x), spec.dtype, spec.shape, spec.strides, x.requires_grad
        return _tensor_on, (pickle.PickleBuffer(flat.view(np.uint8).data), *facts), vars(x) or None


def _copied(arrays: list[np.ndarray], stock: Stock) -> list[_Place | bytearray]:
    """Copy arrays of bytes into one block or, if there is none, into the message."""
    sizes = (-(-array.size // allocator.ALIGNMENT) * allocator.ALIGNMENT for array in arrays)
    *starts, total = itertools.accumulate(sizes, initial=0)
    if not arrays or (memory := stock.take(total)) is None or not (found := stock.find(memory)):
        return [bytearray(array.data) for array in arrays]
    stock.lent.add(found[0])  # Or a later copy of this batch could take the block.
    places: list[_Place | bytearray] = []
    for start, array in zip(starts, arrays, strict=True):
        memory[start : start + array.size] = array
        places.append(_Place(found[0], start, start + array.size))
    return places


def _pickled(batch: Any, stock: Stock) -> tuple[bytes, list[_Place | np.ndarray]]:
    large: list[_Place | np.ndarray] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (array := np.frombuffer(buffer.raw(), np.uint8)).size < SMALLEST:
            return True
        found = stock.find(array)
        large.append(array if found is None else _Place(*found, found[1] + array.size))
        return False

    _Pickler(file := io.BytesIO(), 5, buffer_callback=stays_inside).dump(batch)
    return file.getvalue(), large


def pack(make: Callable[[], Any], stock: Stock) -> tuple[Parcel, list[int]]:
    """The parcel of the batch that `make` returns, and the descriptors of its new blocks.

    The batch has died by the time that its blocks are lent. An array that has survived belongs to
    the dataset, which might write to it again, so the parent gets a copy of that one.
    """
    pickled, large = _pickled(make(), stock)
    for i, x in enumerate(large):
        if isinstance(x, _Place) and x.block in stock.used_here:
            large[i] = stock.bytes_of(x.block)[x.start : x.stop]
        elif isinstance(x, _Place):
            stock.lent.add(x.block)
    copies = iter(_copied([x for x in large if not isinstance(x, _Place)], stock))
    parcel = Parcel(pickled, [x if isinstance(x, _Place) else next(copies) for x in large])
    new = {n: descriptor for n in parcel.blocks() if (descriptor := stock.lend(n)) is not None}
    parcel.new_blocks, parcel.dropped_blocks = list(new), stock.end_batch()
    if any(isinstance(x, bytearray) for x in parcel.arrays):
        parcel.shortage = stock.shortage
    return parcel, list(new.values())


class Borrower:
    """The parent's side of one worker's blocks."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self._released: collections.deque[int] = collections.deque()
        self._held = 0

    def returns(self) -> list[int]:
        """The blocks whose last array has died since the previous call."""
        numbers = [self._released.popleft() for _ in range(len(self._released))]
        self._held -= len(numbers)
        return numbers

    def unpack(self, parcel: Parcel, next_descriptor: Callable[[], int]) -> Any:
        for number in parcel.new_blocks:
            descriptor = next_descriptor()
            try:
                self.blocks[number] = Block(descriptor)
            finally:
                os.close(descriptor)
        for number in parcel.dropped_blocks:
            self.blocks.pop(number, None)
        hoarding = self._held - len(self._released) >= _MOST_HELD
        leases = {
            number: self.blocks[number].lease(functools.partial(self._released.append, number))
            for number in parcel.blocks()
        }
        self._held += len(leases)
        arrays = (
            leases[x.block][x.start : x.stop] if isinstance(x, _Place) else np.frombuffer(x, "u1")
            for x in parcel.arrays
        )
        return pickle.loads(parcel.pickled, buffers=map(np.copy, arrays) if hoarding else arrays)
