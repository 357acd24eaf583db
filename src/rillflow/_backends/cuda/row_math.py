"""What the kernels over rows compute with: quick exponentials and roots, and stable moments."""

from __future__ import annotations

import math
import sys

from rillflow._backends.cuda.formula_math import MATH
from rillflow._backends.cuda.rows import SUM, Array, Row, elementwise, joined, lanes_of
from rillflow._codegen import vector_math
from rillflow._codegen.language import F32, F64, Type, Value, Variable, call, larger, unify, where

_LARGEST_FLOAT32 = float.fromhex("0x1.fffffep127")
_SAMPLED_SHARES = 0.21, 0.53, 0.83  # No round ones, which would fall on the corners of images.


def _intrinsic(name: str, *operands: Value | float) -> Value:
    values = unify(*operands)
    return call(values[0].type, f"llvm.{name}.{values[0].type.suffix}", *values)


def greater(a: Value, b: Value | float) -> Value:
    """The greater of two floats, in one instruction. It passes over NaN."""
    return _intrinsic("maxnum", a, b)


def lowest(type: Type) -> float:
    return -_LARGEST_FLOAT32 if type.bits == 32 else -sys.float_info.max


PEAK = elementwise(greater, lowest)
"""It is finite in a row of -inf, so subtracting it makes no NaN."""


def exp(x: Value) -> Value:
    """In float32 it is the GPU's own instruction, with a relative error of (2 + |x|) / 2^23."""
    if x.type.bits == 32:
        return _intrinsic("exp2", x * math.log2(math.e))
    return MATH[F64].exp(x)


def log(x: Value) -> Value:
    return MATH[x.type * 1].log(x)


def rsqrt(x: Value) -> Value:
    """In float32 it is the GPU's own instruction, within 2 units in the last place."""
    if x.type.bits != 32:
        return 1.0 / vector_math.sqrt(x)

    def scalar(value: Value) -> Value:
        return call(F32, "llvm.nvvm.rsqrt.approx.f", value)

    return joined([*map(scalar, lanes_of(x))])


def pivot(row: Row, x: Array) -> Value:
    """A finite value near the row's mean. Sums of squares around it lose nothing by cancelling.

    It is the median of three elements, which one outlier cannot move.
    """
    a, b, c = (row.sample(x, share) for share in _SAMPLED_SHARES)
    median = greater(_intrinsic("minnum", a, b), _intrinsic("minnum", greater(a, b), c))
    return where(vector_math.isfinite(median), median, 0.0)


def share_of_row(row: Row, type: Type) -> Value:
    return 1.0 / row.length.to(type)


def centred_moments(total: Value, squares: Value, share: Value) -> tuple[Value, Value]:
    """The mean less the pivot, and the biased variance, from the sums around a pivot."""
    shift = total * share
    return shift, larger(squares * share - shift * shift, 0.0)


def moments(row: Row, x: Array) -> tuple[Value, Value]:
    """The row's mean and biased variance, in one pass."""
    centre = pivot(row, x)
    total, squares = row.reduce(SUM, lambda x: (d := x - centre, d * d), x)
    shift, variance = centred_moments(total, squares, share_of_row(row, x.register))
    return centre + shift, variance


def peak_and_total(row: Row, x: Array) -> tuple[Value, Value]:
    """The row's largest element, and the sum of `exp(x - peak)`, in one pass."""
    if row.tiling.is_held:
        (peak,) = row.reduce(PEAK, lambda x: (x,), x)
        return peak, row.reduce(SUM, lambda x: (exp(x - peak),), x)[0]
    most, total = (Variable(*row.identity(monoid, [x.register])) for monoid in (PEAK, SUM))
    for turn in row.turns(x):
        peak = greater(most.value, *row.fold(PEAK, [(piece, (v,)) for piece, (v,) in turn]))
        (added,) = row.fold(SUM, [(piece, (exp(v - peak),)) for piece, (v,) in turn])
        most.value, total.value = peak, total.value * exp(most.value - peak) + added
    (peak,) = row.over_threads(PEAK, (most.value,))
    return peak, row.over_threads(SUM, (total.value * exp(most.value - peak),))[0]
