"""The Bunch-Kaufman factorization of symmetric matrices that need not be definite.

As in LAPACK, `L` and the block-diagonal `D` are packed into one lower triangle, and a pair of
negative pivots marks a block of two rows.
"""

from __future__ import annotations

from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import check_kind, check_shape
from rillflow._core.dispatch.operator import LINALG, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind, int32
from rillflow._ops.linalg.matrices import (
    broadcast_batches,
    by_columns,
    check_square,
    check_system,
    each_matrix,
    no_gradient,
    status_spec,
)


@primitive(
    grad=no_gradient("ldl_factor", "linalg.lu_factor"),
    sbp=each_matrix(results=3),
    batch=folds.leading,
)
def ldl_p(a: Spec, *, hermitian: bool, check: bool) -> tuple[Spec, Spec, Spec]:
    check_square("input", a)
    return by_columns(a), a.new(a.shape[:-1], int32), status_spec(a)


@primitive(grad=no_gradient("ldl_solve", "linalg.solve"), sbp=each_matrix(), batch=folds.leading)
def ldl_solve_p(packed: Spec, pivots: Spec, b: Spec, *, hermitian: bool) -> Spec:
    return by_columns(b)


class PackedLD(NamedTuple):
    """Both factors in one matrix, and the exchanges of rows."""

    LD: Tensor
    pivots: Tensor


class PackedLDAndStatus(NamedTuple):
    """Both factors in one matrix, the exchanges of rows, and 0 if the matrix is not singular."""

    LD: Tensor
    pivots: Tensor
    info: Tensor


@operator(LINALG)
def ldl_factor_ex(
    input: Tensor, *, hermitian: bool = False, check_errors: bool = False
) -> PackedLDAndStatus:
    """`ldl_factor`, with the position of the first zero pivot, from 1, instead of an error."""
    return PackedLDAndStatus(*ldl_p(input, hermitian=bool(hermitian), check=bool(check_errors)))


@operator(LINALG)
def ldl_factor(input: Tensor, *, hermitian: bool = False) -> PackedLD:
    """`L @ D @ L.mT` or, if `hermitian`, `L @ D @ L.mH`, in the form that `ldl_solve` takes.

    Only the lower triangle is read. There is no gradient.
    """
    return PackedLD(*ldl_factor_ex(input, hermitian=hermitian, check_errors=True)[:2])


@operator(LINALG)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """`solve` with the results of `ldl_factor`. There is no gradient.

    >>> factors = flow.linalg.ldl_factor(flow.tensor([[0.0, 2.0], [2.0, 0.0]]))
    >>> flow.linalg.ldl_solve(*factors, flow.tensor([[2.0], [6.0]]))
    tensor([[3.],
            [1.]])
    """
    check_system(LD, B)
    check_kind("pivots", pivots.dtype, {Kind.INTEGER})
    check_shape("pivots", pivots, LD.shape[:-1])
    packed, b = broadcast_batches(LD, B)
    return ldl_solve_p(packed, pivots.expand(b.shape[:-1]), b, hermitian=bool(hermitian))
