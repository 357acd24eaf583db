"""Elementwise operators and reductions, in the few dtypes that TOSA computes in."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rillflow._core.dtype import DType, bool_, float32, int32, int64, uint8
from rillflow._core.modes import quietly
from rillflow._ops.shape.views import replaced
from rillflow.export._tosa.ir import Value, constant, current_node
from rillflow.export._tosa.movement import concat, narrow

_PIECE = 2**16
_MODERATE = 2.0**43
COMPARISONS = ("equal", "greater", "greater_equal")
REARRANGEMENTS = ("reshape", "transpose", "slice", "tile", "reverse")
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "abs": np.abs, "add": np.add, "equal": np.equal, "exp": np.exp, "floor": np.floor,
    "greater": np.greater, "greater_equal": np.greater_equal, "log": np.log,
    "logical_and": np.logical_and, "logical_not": np.logical_not, "logical_or": np.logical_or,
    "mul": np.multiply, "reciprocal": np.reciprocal, "select": np.where, "sub": np.subtract,
}  # fmt: skip


def working_dtype(dtype: DType) -> DType:
    """Half precision computes in float32, as in eager mode. TOSA adds no narrow integers."""
    if dtype.is_floating_point:
        return float32
    return dtype if dtype in (bool_, int64) else int32


def _converted(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else Value("cast", x.shape, dtype, (x,))


def _as_it_was_in_int32(x: Value) -> Value | None:
    """Positions are widened to int64 only to be narrowed again, and TOSA 1.0 has no int64."""
    if x.op == "cast" and x.operands[0].dtype is int32:
        return x.operands[0]
    if x.op in REARRANGEMENTS and (source := _as_it_was_in_int32(x.operands[0])) is not None:
        return x.but(dtype=int32, operands=(source,))
    return None


def _int64_to_float(x: Term) -> Term:
    """TOSA casts int64 to int32 only, so it crosses in pieces."""
    high, middle = (elementwise("arithmetic_right_shift", x, n, round=False) for n in (32, 16))
    pieces = (Term(_converted(p.value, int32)) for p in (high, middle & _PIECE - 1, x & _PIECE - 1))
    return functools.reduce(lambda total, piece: total * float(_PIECE) + piece, pieces)


def _float_to_int64(x: Term) -> Term:
    total = Term(constant(0, int64))
    for unit in (_PIECE**2, _PIECE, 1):
        piece = (x / float(unit)).truncated()
        x, total = x - piece * float(unit), total * _PIECE + Term(_converted(piece.value, int32))
    return total


def cast(x: Value, dtype: DType) -> Value:
    """As `Tensor.to`. TOSA's own cast rounds to nearest, and takes all integers for signed."""
    if x.dtype is dtype:
        return x
    if x.array is not None:
        return constant(quietly(x.array.astype, dtype._numpy))
    if x.dtype is int64 and (source := _as_it_was_in_int32(x)) is not None:
        return cast(source, dtype)
    term = Term(_converted(x, int32 if x.dtype is bool_ else working_dtype(x.dtype)))
    if x.dtype is uint8:
        term &= 0xFF
    if dtype is bool_:
        return (term != 0).value
    if dtype.is_floating_point and x.dtype is int64:
        term = _int64_to_float(term)
    elif term.is_float and not dtype.is_floating_point:
        term = _float_to_int64(term) if dtype is int64 else term.truncated()
    return _converted(_converted(term.value, working_dtype(dtype)), dtype)


def unified(*operands: Any, least: DType = bool_) -> list[Term]:
    """Terms and Python numbers, as terms of one dtype."""
    ladder = [bool_, int32, int64, float32]
    dtypes = [
        x.value.dtype if isinstance(x, Term) else float32 if isinstance(x, float) else int32
        for x in operands
    ]
    dtype = max(least, *dtypes, key=ladder.index)
    return [Term(cast(x.value if isinstance(x, Term) else constant(x), dtype)) for x in operands]


def _folded(x: Value) -> Term:
    """An operator on constants is a constant, unless broadcasting would make that larger."""
    arrays = [y.array for y in x.operands]
    is_known = x.op in _ON_CONSTANTS and all(array is not None for array in arrays)
    if is_known and any(y.numel == x.numel for y in x.operands):
        return Term(constant(quietly(_ON_CONSTANTS[x.op], *arrays), x.dtype))
    return Term(x)


def elementwise(op: str, *operands: Any, least: DType = int32, **attrs: Any) -> Term:
    values = tuple(x.value for x in unified(*operands, least=least))
    shape = np.broadcast_shapes(*(x.shape for x in values))
    settings = (constant(np.zeros(1, np.int8)),) if op == "mul" else ()  # The product's shift.
    dtype = bool_ if op in COMPARISONS else values[0].dtype
    return _folded(Value(op, shape, dtype, values, settings, attrs))


def select(mask: Term, a: Any, b: Any) -> Term:
    values = (mask.value, *(x.value for x in unified(a, b)))
    shape = np.broadcast_shapes(*(x.shape for x in values))
    return _folded(Value("select", shape, values[1].dtype, values))


def checked(x: Term, holds: Term, requirement: str, error: type[Exception] = RuntimeError) -> Term:
    """`x`, with a requirement for the function from `TosaProgram.compile` to raise about."""
    if holds.value.array is not None and holds.value.array.all():
        return x
    attrs = {"requirement": requirement, "error": error}
    return Term(Value("checked", x.value.shape, x.value.dtype, (x.value, holds.value), attrs=attrs))


def _bitwise(name: str, *operands: Any) -> Term:
    terms = unified(*operands)
    family = "logical" if terms[0].value.dtype is bool_ else "bitwise"
    return elementwise(f"{family}_{name}", *terms, least=bool_)


def _operator(op: str, reflected: bool = False) -> Any:
    return lambda a, b: elementwise(op, b, a) if reflected else elementwise(op, a, b)


class Term:
    """A value of a working dtype, with Python's operators. Formulas run on these."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def is_float(self) -> bool:
        return self.value.dtype is float32

    def truncated(self) -> Term:
        return select(self < 0, elementwise("ceil", self), elementwise("floor", self))

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __gt__, __lt__ = _operator("greater"), _operator("greater", reflected=True)
    __ge__, __le__ = _operator("greater_equal"), _operator("greater_equal", reflected=True)
    __eq__ = _operator("equal")

    def __ne__(self, other: Any) -> Any:
        return Term(constant(True)) if other is None else ~elementwise("equal", self, other)

    def __neg__(self) -> Term:
        return self * -1

    def __abs__(self) -> Term:
        return elementwise("abs", self)

    def __truediv__(self, other: Any) -> Term:
        return _quotient(*unified(self, other, least=float32))

    def __rtruediv__(self, other: Any) -> Term:
        return _quotient(*unified(other, self, least=float32))

    def __invert__(self) -> Term:
        return _bitwise("not", self)

    def __and__(self, other: Any) -> Term:
        return _bitwise("and", self, other)

    def __or__(self, other: Any) -> Term:
        return _bitwise("or", self, other)

    def __xor__(self, other: Any) -> Term:
        return _bitwise("xor", self, other)


def is_power_of_two(x: Value) -> bool:
    """Whether it is a constant that floats are multiplied and divided by without rounding."""
    if x.array is None:
        return False
    fractions, exponents = quietly(np.frexp, x.array)
    return bool(((abs(fractions) == 0.5) & (abs(exponents) < 126)).all())


def rounded(x: Term) -> Term:
    """The same number, in a form that a compiler cannot contract with a sum that follows."""
    return select(x == x, x, math.nan)


def halves(x: Term, bits: int = 12) -> tuple[Term, Term]:
    """Veltkamp's split: `x` rounded to some bits, and the rest. It overflows for the largest `x`.

    By default each has 12 bits at most, so that their products are exact.
    """
    spread = x * 2.0 ** (24 - bits) + x
    high = spread - (spread - x)
    return high, x - high


def residual(target: Term, a: Term, b: Term) -> Term:
    """`target - a * b` without rounding, where the two nearly cancel (Dekker's product)."""
    first, second = halves(a), halves(b)
    return functools.reduce(operator.sub, (x * y for x in first for y in second), target)


def moderation(x: Term) -> Term:
    """A power of two, whose square takes `x` far from overflow and underflow."""
    size = abs(x)
    return select(size > _MODERATE, 1 / _MODERATE, select(size < 1 / _MODERATE, _MODERATE, 1.0))


def _is_logistic(x: Value) -> bool:
    """Whether it is the divisor inside an activation such as SiLU, where nothing is exact."""
    return x.op == "add" and any(y.op == "exp" and y.node is current_node() for y in x.operands)


def _quotient(a: Term, b: Term) -> Term:
    """TOSA has only the reciprocal. A product with that is corrected by its exact residual."""
    if a.value.array is not None and a.value.numel == 1 and a.value.array == 1:
        return elementwise("reciprocal", b)
    if is_power_of_two(b.value) or _is_logistic(b.value):
        return a * (1 / b)
    above, below = moderation(a), moderation(b)
    a, b, back = a * above * above, b * below * below, below * (1 / above)
    inverse = 1 / b
    guess = rounded(a * inverse)
    left = residual(a, guess, b)  # NaN, if either is infinite or `b` is zero.
    return select(abs(left) > 0, guess + left * inverse, guess) * back * back


def numeric(x: Value) -> Value:
    """Booleans as the integers 0 and 1."""
    return cast(x, int32) if x.dtype is bool_ else x


def reduce(kind: str, x: Value, dims: Iterable[int]) -> Value:
    """TOSA's `reduce_<kind>`, which takes one dimension at a time and keeps it."""
    x = x if kind == "any" else numeric(x)

    def along(x: Value, dim: int) -> Value:
        if x.shape[dim] == 1:
            return x
        shape = replaced(x.shape, dim, 1)
        return Value(f"reduce_{kind}", shape, x.dtype, (x,), attrs={"axis": dim})

    return functools.reduce(along, dims if x.ndim else (), x)


def extreme(x: Value, dims: Sequence[int], largest: bool) -> Value:
    """IREE starts from the furthest finite number, so infinities alone must be looked for."""
    best = reduce("max" if largest else "min", x, dims)
    if x.dtype is not float32:
        return best
    worst = -math.inf if largest else math.inf
    return select(Term(reduce("any", (Term(x) != worst).value, dims)), Term(best), worst).value


def scan(combine: Callable[[Term, Term], Term], x: Value, dim: int) -> Value:
    """Each round doubles how far back an element has seen."""
    size = x.shape[dim] if x.ndim else 1
    for reach in (1 << bit for bit in range((size - 1).bit_length())):
        earlier, later = (Term(narrow(x, dim, start, size - reach)) for start in (0, reach))
        x = concat([narrow(x, dim, 0, reach), combine(earlier, later).value], dim)
    return x


def product(x: Value, dims: Iterable[int]) -> Value:
    if x.dtype is float32:
        return reduce("product", x, dims)
    for dim in dims if x.ndim else ():  # TOSA reduces no integers by multiplying.
        x = narrow(scan(operator.mul, x, dim), dim, x.shape[dim] - 1, 1)
    return x
