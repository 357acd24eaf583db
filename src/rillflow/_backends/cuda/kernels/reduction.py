"""Sums, products, extremes and truth over dimensions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.mapping import assign
from rillflow._backends.cuda.registry import builder
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import POSITION, SUM, Array, Monoid, Row, State, elementwise
from rillflow._backends.elements import converted
from rillflow._codegen.language import BOOL, F64, I32, I64, Type, Value, where
from rillflow._core.spec import Shape, Spec, stride_order
from rillflow._ops.reduce.cumulative import prod_p
from rillflow._ops.reduce.extremes import arg_extreme_p
from rillflow._ops.reduce.norms import sum_of_squares_p
from rillflow._ops.reduce.reduction import any_p, extreme_p, mean_p, sum_p

PRODUCT = elementwise(operator.mul, lambda type: 1)


def widest(x: Value) -> Value:
    return x.to(F64 if x.type.is_float else I64)


def _summable(x: Value) -> Value:
    return x if x.type.is_float else x.to(I64)


def _comparable(x: Value) -> Value:
    return x.to(I32) if x.type.bits == 1 else x


def _square(x: Value) -> Value:
    return x * x


def _truth(x: Value) -> Value:
    return converted(x, BOOL).to(I32)


def _least(type: Type) -> float:
    return -math.inf if type.is_float else -(1 << type.bits - 1)


def _greatest(type: Type) -> float:
    return math.inf if type.is_float else (1 << type.bits - 1) - 1


_EXTREMES = {
    True: elementwise(lambda a, b: where((a > b) | (a != a), a, b), _least),
    False: elementwise(lambda a, b: where((a < b) | (a != a), a, b), _greatest),
}
"""By whether it is the largest. NaN wins."""


def _reduce(row: Row, x: Array, result: Array, *, monoid: Monoid, term: Callable[..., Any]) -> None:
    row.store((result, *row.reduce(monoid, lambda x: (term(x),), x)))  # type: ignore[arg-type]


def _mean(row: Row, x: Array, result: Array) -> None:
    (total,) = row.reduce(SUM, lambda x: (x,), x)
    row.store((result, total / row.length.to(x.register)))


def _arg_extreme(row: Row, x: Array, result: Array, *, largest: bool) -> None:
    """Positions are kept as their complements for the largest, so that one identity serves both."""

    def combine(a: State, b: State) -> State:
        leads = operator.gt if largest else operator.lt
        is_nan, other_is_nan = a[0] != a[0], b[0] != b[0]
        ties = (a[0] == b[0]) | is_nan & other_is_nan
        wins = where(ties, leads(a[1], b[1]), leads(a[0], b[0]) | is_nan)
        return where(wins, a[0], b[0]), where(wins, a[1], b[1])

    def flipped(position: Value) -> Value:
        return ~position if largest else position

    monoid = Monoid(combine, _EXTREMES[largest].identity)
    _, position = row.reduce(monoid, lambda x, at: (_comparable(x), flipped(at)), x, POSITION)
    row.store((result, flipped(position)))


def spread(result: Buffer, ndim: int, dims: Shape) -> Buffer:
    """A reduction's result, with its reduced dimensions as ones."""
    if result.ndim == ndim:
        return result
    axes = iter(zip(result.shape, result.strides, strict=True))
    shape, strides = zip(*((1, 0) if d in dims else next(axes) for d in range(ndim)), strict=True)
    return result.view(shape, strides)


def _reduction(
    commands: CommandList,
    out: Spec,
    x: Buffer,
    dims: Shape,
    body: Callable[..., None],
    parts: int = 1,
    **constants: Any,
) -> Buffer:
    result = commands.empty(out.shape, out.dtype, stride_order(out.strides))
    Rows(commands, dims, [x, spread(result, x.ndim, dims)]).reduce(body, parts=parts, **constants)
    return result


def _register(primitive: Any, monoid: Monoid, term: Callable[[Value], Value]) -> None:
    @builder(primitive, takes_empty=True)
    def build(commands: CommandList, out: Spec, x: Buffer, *, dims: Shape, keepdim: bool) -> Buffer:
        if x.numel:
            return _reduction(commands, out, x, dims, _reduce, monoid=monoid, term=term)
        if not out.numel:
            raise Unsupported
        return assign(commands, commands.empty(out.shape, out.dtype), monoid.identity(I64))


_register(sum_p, SUM, _summable)
_register(sum_of_squares_p, SUM, _square)
_register(prod_p, PRODUCT, widest)
_register(any_p, elementwise(operator.or_, lambda type: 0), _truth)


@builder(mean_p)
def _build_mean(commands: CommandList, out: Spec, x: Buffer, *, dims: Shape, keepdim: bool) -> Any:
    return _reduction(commands, out, x, dims, _mean)


@builder(extreme_p)
def _build_extreme(
    commands: CommandList, out: Spec, x: Buffer, *, dims: Shape, keepdim: bool, largest: bool
) -> Buffer:
    return _reduction(commands, out, x, dims, _reduce, monoid=_EXTREMES[largest], term=_comparable)


@builder(arg_extreme_p)
def _build_arg_extreme(
    commands: CommandList, out: Spec, x: Buffer, *, dims: Shape, keepdim: bool, largest: bool
) -> Buffer:
    return _reduction(commands, out, x, dims, _arg_extreme, parts=2, largest=largest)
