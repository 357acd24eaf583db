"""Where Winograd's method would do harm. Its transforms find that out from what they load.

The method mixes a whole patch into each of its outputs, and relies on the surplus to cancel. So an
output's rounding error follows the largest value in its patch, not in its window, and a sum that
should be exact is not. That is harmless if the pixels are of like size and the filters are generic.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from rillflow._codegen.language import (
    BOOL,
    F32,
    I32,
    Pointer,
    Type,
    Value,
    Variable,
    call,
    constant,
    larger,
    smaller,
    stack,
    target,
)

_MOST_RANGE = 128  # From a witness's largest magnitude to its patch's.
_MOST_CHANNEL_RANGE = 1000  # From a lane's to its patch's.
_LARGEST = 1e15  # Up to here, products fit in float32.
_MOST_ZEROS = 2  # As many as chance may put among the weights of one transform.
_LOW_BITS = 2**17 - 1  # Clear in small integers and simple fractions, whose sums are exact.


def _filled(number: float, element: Type) -> Value:
    return constant(number, element * target().lanes)


def _any(mask: Value) -> Value:
    return call(BOOL, f"llvm.vector.reduce.or.{mask.type.suffix}", mask)


def _across_lanes(operation: str, words: Value) -> Value:
    return call(I32, f"llvm.vector.reduce.{operation}.{words.type.suffix}", words)


class _Peak:
    """The largest magnitude in each lane. As integers, floats keep their order and NaN is last."""

    def __init__(self) -> None:
        self._bits = Variable(_filled(0, I32))

    def see(self, vectors: Sequence[Value]) -> None:
        words = [x.reinterpret(I32) & 2**31 - 1 for x in vectors]
        chains = (functools.reduce(larger, words[first::3]) for first in range(min(3, len(words))))
        self._bits.value = functools.reduce(larger, chains, self._bits.value)

    @property
    def lanes(self) -> Value:
        return self._bits.value.reinterpret(F32)

    @property
    def overall(self) -> Value:
        return _across_lanes("smax", self._bits.value).reinterpret(F32)


class PatchHazard:
    """A patch that is not finite, or so uneven that a window may be nearly empty.

    Each window holds one of the `witnesses`. So if they are all strong, no window is weak. That
    says little of channels on a far smaller scale, whose weights may be large to make up for it.
    """

    def __init__(self, witnesses: Sequence[Pointer]) -> None:
        self._whole, self._witnesses = _Peak(), [(pixel, _Peak()) for pixel in witnesses]

    def see(self, column: Value, vectors: Sequence[Value]) -> None:
        """Take in the pixels' vectors at one column."""
        self._whole.see(vectors)
        for pixel, peak in self._witnesses:
            peak.see([pixel.load(column)])

    def is_present(self) -> Value:
        most, lanes = self._whole.overall, self._whole.lanes
        weakest = functools.reduce(smaller, (peak.overall for _, peak in self._witnesses))
        is_even = (most <= weakest * _MOST_RANGE) & (most < _LARGEST)
        return ~is_even | _any((lanes > 0) & (lanes * _MOST_CHANNEL_RANGE < most))


class FilterHazard:
    """Filters that are masked, not finite, of one sign or of round numbers. A lane is a filter."""

    def __init__(self, width: int) -> None:
        self._columns = range(0, width, target().lanes)
        self._set_in_any, self._set_in_all = stack(I32, width), stack(I32, width)
        for column in self._columns:
            self._set_in_any.store(column, _filled(0, I32))
            self._set_in_all.store(column, _filled(-1, I32))
        self._zeros, self._squares = Variable(_filled(0, I32)), Variable(_filled(0, F32))

    def see(self, column: Value, taps: Sequence[Value]) -> None:
        words = [tap.reinterpret(I32) for tap in taps]
        for bits, merge in (self._set_in_any, operator.or_), (self._set_in_all, operator.and_):
            bits.store(column, functools.reduce(merge, words, bits.load(column)))
        self._zeros.value += functools.reduce(operator.add, ((tap == 0).to(I32) for tap in taps))
        self._squares.value += functools.reduce(operator.add, (tap * tap for tap in taps))

    def is_present(self) -> Value:
        found = ~(self._squares.value < _LARGEST**2)
        for column in self._columns:
            in_any, in_all = self._set_in_any.load(column), self._set_in_all.load(column)
            found |= (in_any >= 0) | (in_all < 0) | (in_any & _LOW_BITS == 0)
        return _any(found) | (_across_lanes("add", self._zeros.value) > _MOST_ZEROS)
