"""Roots, remainders, logarithms and powers that are exact wherever the true result is a float.

TOSA's own may be a few units out in the last place, which `floor`, `==` or a cast turns into a
whole one. Here the rounding errors are computed too. No step needs the bits of a float, and none
is spoilt by a compiler that contracts a product and a sum into one rounding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._core.dtype import float32
from rillflow.export._tosa.arithmetic import (
    Term,
    elementwise,
    halves,
    moderation,
    residual,
    rounded,
    select,
    unified,
)

_exp, _log, _floor, _rsqrt = (
    functools.partial(elementwise, op, least=float32) for op in ("exp", "log", "floor", "rsqrt")
)
_FURTHEST_EXPONENT = 160  # Two to this power is infinite, and its reciprocal is zero.


def series(x: Term, coefficients: Sequence[float]) -> Term:
    """Horner's rule; the constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def sqrt(x: Term) -> Term:
    """One step of Newton's method, on the exact residual. Tuckerman's test finds an overshoot."""
    scale = moderation(x)
    x = x * scale * scale
    inverse = _rsqrt(x)
    left = residual(x, root := 1 / inverse, root)
    root = select(abs(left) > 0, root + left * inverse * 0.5, root)
    previous = root - root * 2.0**-24
    return select((residual(x, root, previous) <= 0) & (x > 0), previous, root) * (1 / scale)


def modulus(size: Term, step: Term) -> Term:
    """What is left of `size` after whole steps, for quotients that are finite. Neither is negative.

    This is long division, with digits of 12 bits, so that each product and difference is exact.
    """
    scale = select(step > 2.0**60, 2.0**-50, select(step < 2.0**-60, 2.0**50, 0.25))
    left, unit = size * scale, step * scale
    for multiple, digits in ((unit * 2.0**24, 9), (unit, 3)):  # Or `halves` would overflow.
        inverse, (high, low) = 1 / multiple, halves(multiple)
        for _ in range(digits):
            digit = _floor(halves(left * inverse)[0])
            left = left - digit * high - digit * low
    left = select(left < 0, left + unit, left)
    return select(size < step, size, left * (1 / scale))


def within_a_turn(angle: Term) -> Term:
    """Subtract a multiple of 2π. IREE's own reduction loses a digit for each of the angle's."""
    turns, rest = halves(_floor(angle * (0.5 / math.pi) + 0.5)), 2 * math.pi
    for bits in (9, 21, 33, 45):
        piece = math.floor(rest * 2**bits) / 2**bits
        angle, rest = angle - turns[0] * piece - turns[1] * piece, rest - piece
    return angle


class _Pair(NamedTuple):
    """A number in twice the precision: a float, and a far smaller one to add to it."""

    high: Term
    low: Term


def _pair(number: float) -> _Pair:
    high = float(np.float32(number))
    return _Pair(*unified(high, number - high))


def _sum(a: Any, b: Term) -> _Pair:
    total = a + b
    taken = total - a
    return _Pair(total, (a - (total - taken)) + (b - taken))


def _product(a: _Pair, b: _Pair) -> _Pair:
    high = rounded(a.high * b.high)
    return _Pair(high, a.high * b.low + a.low * b.high - residual(high, a.high, b.high))


def _shifted(x: Term, count: Term) -> Term:
    """`x` times two to a whole power, which is `exp` with its uncertain bits rounded away."""
    half = _floor(count * 0.5)
    for part in (half, count - half):
        x *= halves(_exp(part * math.log(2)))[0]
    return x


def _log2(x: Term) -> _Pair:
    """For positive, finite x. Near 1, log x = 2 artanh s, where s = (x - 1) / (x + 1)."""
    exponent = _floor(_log(x) * math.log2(math.e) + 0.5)
    near_one = rounded(_shifted(x, -exponent))
    above, below = near_one - 1, _sum(1, near_one)
    inverse = 1 / below.high
    s = rounded(above * inverse)
    error, square = (residual(above, s, below.high) - s * below.low) * inverse, s * s
    tail = s * square * series(square, [2 / k for k in range(3, 15, 2)])
    fraction = _product(_sum(s * 2, tail + error * 2 * (1 + square)), _pair(math.log2(math.e)))
    total = _sum(exponent, fraction.high)
    return _Pair(total.high, total.low + fraction.low)


def logarithm(x: Term, base: float) -> Term:
    high, low = _product(_log2(x), _pair(1 / math.log2(base)))
    return select((x > 0) & (x < math.inf), high + low, _log(x))


def exp2(x: Term) -> Term:
    x = elementwise("minimum", elementwise("maximum", x, -_FURTHEST_EXPONENT), _FURTHEST_EXPONENT)
    whole = _floor(x + 0.5)
    return _shifted(_exp((x - whole) * math.log(2)), whole)


def power(a: Term, b: Term) -> Term:
    """The base must not be negative. A rough logarithm serves for zeros and infinities."""
    exponent = _product(_log2(a), _Pair(*unified(b, 0.0)))
    whole = _floor(exponent.high + 0.5)
    t, error = _product(_sum(exponent.high - whole, exponent.low), _pair(math.log(2)))
    tail = t * t * series(t, [1 / math.factorial(k) for k in range(2, 9)])
    start = _sum(1, t)
    plain = _shifted(start.high + (start.low + error * start.high + tail), whole)
    rough = b * _log(a)
    is_plain = abs(rough) < _FURTHEST_EXPONENT * math.log(2)
    return select((a == 1) | (b == 0), 1, select(is_plain, plain, _exp(rough)))
