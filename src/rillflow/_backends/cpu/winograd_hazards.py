"""Where Winograd's method would do harm. Its transforms find that out from what they load.

The method mixes a whole patch into each of its outputs, and relies on the surplus to cancel. So an
output's rounding error follows the largest value in its patch, not in its window, and a sum that
should be exact is not. That is harmless if the pixels are of like size and the filters are generic.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from rillflow._jit.language import (
    BOOL,
    F32,
    I32,
    Pointer,
    Type,
    Value,
    Variable,
    call,
    constant,
    loop,
    shuffle,
    smaller,
    stack,
    target,
    when,
)

_MOST_RANGE = 32  # From a witness's root mean square to its patch's.
_MOST_CHANNEL_RANGE = 1000  # From a lane's norm to its patch's.
_LEAST_ENERGY, _MOST_ENERGY = 1e-30, 1e30  # In between, squares and products fit in float32.
_MOST_ZEROS = 2  # As many as chance may put among the weights of one transform.
_LOW_BITS = 2**17 - 1  # Clear in small integers and simple fractions, whose sums are exact.
_CHAINS = 4  # Independent sums, whose latencies overlap.


def _filled(number: float, element: Type) -> Value:
    return constant(number, element * target().lanes)


def _any(mask: Value) -> Value:
    return call(BOOL, f"llvm.vector.reduce.or.{mask.type.suffix}", mask)


def _total(vector: Value) -> Value:
    while (lanes := vector.type.lanes) > 2:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        vector = operator.add(*(shuffle(vector, vector, half) for half in halves))
    return vector.lane(0) + vector.lane(1)


def _energy(vectors: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, (x * x for x in vectors))


class PatchHazard:
    """A patch that is not finite, or so uneven that a window may be nearly empty.

    Each window holds one of the `witnesses`. So if they are all strong, no window is weak. That
    says little of channels on a far smaller scale, whose weights may be large to make up for it.
    """

    def __init__(self, pixels: Sequence[Pointer], witnesses: Sequence[Pointer]) -> None:
        self._pixels, self._witnesses = pixels, witnesses
        self._whole, *self._parts = (Variable(_filled(0, F32)) for _ in range(1 + len(witnesses)))

    def see(self, column: Value, vectors: Sequence[Value]) -> None:
        """Take in the pixels' vectors at one column."""
        chains = (_energy(vectors[first::_CHAINS]) for first in range(_CHAINS))
        self._whole.value += functools.reduce(operator.add, chains)
        for part, witness in zip(self._parts, self._witnesses, strict=True):
            part.value += _energy([witness.load(column)])

    def is_present(self, depth: Value) -> Value:
        whole = _total(self._whole.value)
        weakest = functools.reduce(smaller, (_total(part.value) for part in self._parts))
        is_even = (whole <= weakest * (len(self._pixels) * _MOST_RANGE**2)) & (whole < _MOST_ENERGY)
        lanes = self._whole.value
        found = Variable(~is_even | _any((lanes > 0) & (lanes * _MOST_CHANNEL_RANGE**2 < whole)))
        with when(whole < _LEAST_ENERGY):  # Squares cannot tell tiny values from zeros.
            for column in loop(0, depth, target().lanes):
                masks = (pixel.load(column) != 0 for pixel in self._pixels)
                found.value |= _any(functools.reduce(operator.or_, masks))
        return found.value


class FilterHazard:
    """Filters that are masked, not finite, of one sign or of round numbers. A lane is a filter."""

    def __init__(self, width: int) -> None:
        self._columns = range(0, width, target().lanes)
        self._set_in_any, self._set_in_all = stack(I32, width), stack(I32, width)
        for column in self._columns:
            self._set_in_any.store(column, _filled(0, I32))
            self._set_in_all.store(column, _filled(-1, I32))
        self._zeros, self._energy = Variable(_filled(0, I32)), Variable(_filled(0, F32))

    def see(self, column: Value, taps: Sequence[Value]) -> None:
        words = [tap.reinterpret(I32) for tap in taps]
        for bits, merge in (self._set_in_any, operator.or_), (self._set_in_all, operator.and_):
            bits.store(column, functools.reduce(merge, words, bits.load(column)))
        self._zeros.value += functools.reduce(operator.add, ((tap == 0).to(I32) for tap in taps))
        self._energy.value += _energy(taps)

    def is_present(self) -> Value:
        found = ~(self._energy.value < _MOST_ENERGY)
        for column in self._columns:
            in_any, in_all = self._set_in_any.load(column), self._set_in_all.load(column)
            found |= (in_any >= 0) | (in_all < 0) | (in_any & _LOW_BITS == 0)
        return _any(found) | (_total(self._zeros.value) > _MOST_ZEROS)
