"""The operands of a command list: arrays and numbers that are known only when it runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rillflow._core.dtype import DType, int8, int16, int32, int64
from rillflow._core.spec import Shape, broadcast_strides, dense_strides, stride_order

_BITS = {1: int8, 2: int16, 4: int32, 8: int64, 16: int64}


class Buffer(NamedTuple):
    """An array in one of a command list's slots. Strides count elements, and `offset` bytes."""

    slot: int
    shape: Shape
    strides: Shape
    dtype: DType
    slot_alignment: int
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def alignment(self) -> int:
        """The bytes that its address is a multiple of, up to 16."""
        return math.gcd(self.slot_alignment, self.offset)

    @property
    def order(self) -> Shape:
        """Its dimensions as they lie, the outermost first."""
        return stride_order(self.strides)

    def follows(self, order: Iterable[int] | None = None) -> bool:
        """Whether it lies without gaps in an order of dimensions, by default that of its shape."""
        dense = dense_strides(self.shape, range(self.ndim) if order is None else order)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def view(
        self, shape: Iterable[int], strides: Iterable[int] | None = None, start: int = 0
    ) -> Buffer:
        """Other sizes over its memory, from `start` elements on. By default they leave no gaps."""
        sizes = tuple(shape)
        steps = dense_strides(sizes, range(len(sizes))) if strides is None else tuple(strides)
        offset = self.offset + start * self.dtype.itemsize
        return Buffer(self.slot, sizes, steps, self.dtype, self.slot_alignment, offset)

    def permute(self, order: Iterable[int]) -> Buffer:
        dims = tuple(order)
        return self.view([self.shape[d] for d in dims], [self.strides[d] for d in dims])

    def narrow(self, dim: int, start: int, length: int) -> Buffer:
        shape = [length if d == dim else size for d, size in enumerate(self.shape)]
        return self.view(shape, self.strides, start * self.strides[dim])

    def expand(self, shape: Shape) -> Buffer:
        return self.view(shape, broadcast_strides(self.shape, self.strides, shape))

    def as_bits(self) -> Buffer:
        """As integers of its size, so that moving it changes no bit. 16 bytes become a pair."""
        bits = self._replace(dtype=_BITS[self.dtype.itemsize])
        if self.dtype.itemsize == 16:
            return bits.view((*self.shape, 2), (*(2 * step for step in self.strides), 1))
        return bits


class Number(NamedTuple):
    """A Python number in one of a command list's slots, after some `conversions` on the host."""

    slot: int
    type: type
    conversions: tuple[Callable[[Any], Any], ...] = ()

    def map(self, function: Callable[[Any], Any], type: Any = float) -> Number:
        """A function of it, which gives an `int` or a `float`."""
        return Number(self.slot, type, (*self.conversions, function))


class Varying(int):
    """A constant argument, in whose place a launcher passes what `current()` gives at each run."""

    current: Callable[[], int]

    def __new__(cls, value: int, current: Callable[[], int]) -> Varying:
        made = super().__new__(cls, value)
        made.current = current
        return made


class Table(tuple[Any, ...]):
    """Integers and buffers' addresses among a kernel's parameters, which it indexes as it runs."""
