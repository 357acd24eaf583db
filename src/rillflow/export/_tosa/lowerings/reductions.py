"""Reductions, scans and matrix products."""

from __future__ import annotations

import operator

from rillflow._core.dtype import bool_, float32
from rillflow._core.spec import Shape, Spec
from rillflow._ops.linalg.matmul import matmul_p
from rillflow._ops.nn.softmax import softmax_p
from rillflow._ops.reduce.cumulative import (
    cumprod_p,
    cumsum_p,
    linear_scan_p,
    prod_p,
    running_arg_extreme_p,
)
from rillflow._ops.reduce.extremes import arg_extreme_p
from rillflow._ops.reduce.reduction import any_p, extreme_p, sum_p
from rillflow.export._tosa import functions as m
from rillflow.export._tosa.arithmetic import (
    Term,
    cast,
    extreme,
    numeric,
    product,
    reduce,
    scan,
    working_dtype,
)
from rillflow.export._tosa.ir import Value, filled
from rillflow.export._tosa.lowerings.indexing import positions_along
from rillflow.export._tosa.lowerings.table import lowering
from rillflow.export._tosa.movement import concat, narrow, reshape


@lowering(sum_p)
def _sum(out: Spec, x: Value, *, dims: Shape, keepdim: bool) -> Value:
    """A count fits int32."""
    return reduce("sum", x if x.dtype is bool_ else cast(x, working_dtype(out.dtype)), dims)


@lowering(prod_p)
def _prod(out: Spec, x: Value, *, dims: Shape, keepdim: bool) -> Value:
    return product(numeric(cast(x, working_dtype(out.dtype))), dims)


@lowering(any_p)
def _any(out: Spec, x: Value, *, dims: Shape, keepdim: bool) -> Value:
    return reduce("any", cast(x, bool_), dims)


@lowering(extreme_p)
def _extreme(out: Spec, x: Value, *, dims: Shape, keepdim: bool, largest: bool) -> Value:
    return extreme(x, dims, largest)


def _first_extreme(x: Value, dim: int, largest: bool) -> Value:
    """Its position. TOSA's `argmax` takes no int32, and has no opposite."""
    term = Term(x)
    is_best = (term == Term(extreme(x, [dim], largest))) | (term != term)
    return reduce("min", m.where(is_best, positions_along(x, dim), x.shape[dim]).value, [dim])


@lowering(arg_extreme_p)
def _arg_extreme(out: Spec, x: Value, *, dims: Shape, keepdim: bool, largest: bool) -> Value:
    return _first_extreme(numeric(reshape(x, x.shape or (1,))), dims[0], largest)


@lowering(cumsum_p)
def _cumsum(out: Spec, x: Value, *, dim: int) -> Value:
    return scan(operator.add, numeric(cast(x, working_dtype(out.dtype))), dim)


@lowering(cumprod_p)
def _cumprod(out: Spec, x: Value, *, dim: int) -> Value:
    return scan(operator.mul, numeric(cast(x, working_dtype(out.dtype))), dim)


@lowering(linear_scan_p)
def _linear_scan(out: Spec, factors: Value, terms: Value, *, dim: int) -> Value:
    """A scan of steps `y -> factor * y + term`, stacked as pairs. A factor of zero forgets all."""

    def composed(earlier: Term, later: Term) -> Term:
        factor, term = (Term(narrow(later.value, 0, i, 1)) for i in range(2))
        carried = m.where(factor == 0, 0, factor * earlier).value
        return Term(
            concat([narrow(carried, 0, 0, 1), (Term(narrow(carried, 0, 1, 1)) + term).value], 0)
        )

    steps = concat([reshape(x, (1, *out.shape)) for x in (factors, terms)], 0)
    return narrow(scan(composed, steps, dim + 1), 0, 1, 1)


@lowering(running_arg_extreme_p)
def _running_arg_extreme(out: Spec, x: Value, *, dim: int, largest: bool) -> Value:
    term = Term(x := numeric(x))
    leads = (term == Term(scan(m.maximum if largest else m.minimum, x, dim))) | (term != term)
    return scan(m.maximum, m.where(leads, positions_along(x, dim), 0).value, dim)


@lowering(softmax_p)
def _softmax(out: Spec, x: Value, *, dim: int, log: bool) -> Value:
    shifted = Term(x) - Term(reduce("max", x, [dim]))
    powers = m.exp(shifted)
    total = Term(reduce("sum", powers.value, [dim]))
    return (shifted - m.log(total) if log else powers * (1 / total)).value


def _batched_product(a: Value, b: Value) -> Value:
    if a.dtype is not float32:  # TOSA multiplies no integer matrices but quantised ones.
        rows, columns = reshape(a, (*a.shape, 1)), reshape(b, (b.shape[0], 1, *b.shape[1:]))
        return reduce("sum", (Term(rows) * Term(columns)).value, [2])
    zero_points = (filled((1,), 0, float32),) * 2
    return Value("matmul", (*a.shape[:2], b.shape[2]), float32, (a, b), zero_points)


@lowering(matmul_p)
def _matmul(out: Spec, a: Value, b: Value) -> Value:
    return _batched_product(*(reshape(x, (-1, *x.shape[-2:])) for x in (a, b)))
