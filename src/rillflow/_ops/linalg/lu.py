"""The LU factorization, with partial pivoting.

As in LAPACK, both factors are packed into one matrix, without the ones on the diagonal of `L`, and
`pivots[i]` is the row, counted from 1, that row `i` was exchanged with.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import check_dtype, check_min_rank, check_shape
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import float32, int32
from rillflow._ops.creation.factories import eye
from rillflow._ops.linalg.matrices import (
    broadcast_batches,
    by_columns,
    check_matrices,
    check_system,
    each_matrix,
    identity_like,
    status_spec,
)
from rillflow._ops.linalg.triangular import solve_triangular
from rillflow._ops.shape.shaping import cat
from rillflow._ops.shape.views import detached_view


@primitive(
    grad=(lambda g, pivots, undo: swap_rows_p(g, pivots, undo=not undo), None),
    sbp=each_matrix(),
    batch=folds.leading,
    jvp=lambda t, pivots, undo: swap_rows_p(t[0], pivots, undo=undo),
)
def swap_rows_p(x: Spec, pivots: Spec, *, undo: bool) -> Spec:
    return x.new()


def _triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    inner = min(packed.shape[-2:])
    left = packed[..., :inner]
    return left.tril(-1) + identity_like(left), packed[..., :inner, :].triu()


def _lu_grad(g: Sequence[Tensor], out: Sequence[Tensor]) -> Tensor:
    """The leading square is factorized alone, and the rest is solved for with its factors."""
    grad, (packed, pivots, _) = g[0], out
    k = min(packed.shape[-2:])
    lower, upper = (factor.mT for factor in _triangles(packed[..., :k, :k]))
    grad_right = solve_triangular(lower, grad[..., :k, k:], upper=True)
    grad_below = solve_triangular(upper, grad[..., k:, :k], upper=False, left=False)
    grad_lower = grad[..., :k, :k] - grad_right @ packed[..., :k, k:].mT
    grad_upper = grad[..., :k, :k] - packed[..., k:, :k].mT @ grad_below
    mixed = (lower @ grad_lower).tril(-1) + (grad_upper @ upper).triu()
    half_solved = solve_triangular(lower, mixed, upper=True)
    square = solve_triangular(upper, half_solved, upper=False, left=False)
    whole = cat([square, grad_right], -1) if k < packed.shape[-1] else cat([square, grad_below], -2)
    return swap_rows_p(whole, pivots, undo=True)


@primitive(grad=(_lu_grad,), sbp=each_matrix(results=3), holomorphic=True, batch=folds.leading)
def lu_p(a: Spec, *, check: bool) -> tuple[Spec, Spec, Spec]:
    check_matrices("A", a)
    pivots = a.new((*a.shape[:-2], min(a.shape[-2:])), int32)
    return by_columns(a), pivots, status_spec(a)


class PackedLU(NamedTuple):
    """Both triangular factors in one matrix, and the exchanges of rows."""

    LU: Tensor
    pivots: Tensor


class PackedLUAndStatus(NamedTuple):
    """Both triangular factors in one matrix, the exchanges of rows, and 0 if no pivot is zero."""

    LU: Tensor
    pivots: Tensor
    info: Tensor


class PLU(NamedTuple):
    """A permutation, a lower triangular matrix with a diagonal of ones, and an upper one."""

    P: Tensor
    L: Tensor
    U: Tensor


@operator(LINALG)
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> PackedLUAndStatus:
    """`lu_factor`, with the position of the first zero pivot, from 1, instead of an error."""
    if not pivot:
        raise RuntimeError("pivot must be True: there is no factorization without pivoting")
    return PackedLUAndStatus(*lu_p(A, check=bool(check_errors)))


@operator(LINALG)
def lu_factor(A: Tensor, *, pivot: bool = True) -> PackedLU:
    """The LU factorization in the packed form that `lu_solve` takes."""
    return PackedLU(*lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


@operator(FLOW | METHOD, name="lu")
def _older_lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """The older form of `linalg.lu_factor_ex`."""
    results = lu_factor_ex(A, pivot=pivot)
    return results if get_infos else results[:2]


def _check_pivots(pivots: Tensor, packed: Tensor) -> None:
    check_dtype("pivots", pivots, int32)
    check_shape("pivots", pivots, (*packed.shape[:-2], min(packed.shape[-2:])))


@operator(FLOW)
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> PLU:
    """The matrices of a packed factorization. Those that are not asked for are empty."""
    check_min_rank("LU_data", LU_data, 2)
    permutation, lower, upper = (LU_data.new_empty(0) for _ in range(3))
    if unpack_pivots:
        _check_pivots(LU_pivots, LU_data)
        identity = eye(LU_data.shape[-2], dtype=float32, device=LU_data.device)
        identities = identity.expand(*LU_data.shape[:-2], -1, -1)
        permutation = swap_rows_p(identities, LU_pivots, undo=True).to(LU_data.dtype)
    if unpack_data:
        lower, upper = (factor.contiguous() for factor in _triangles(LU_data))
    return PLU(permutation, lower, upper)


@operator(LINALG)
def lu(A: Tensor, *, pivot: bool = True) -> PLU:
    """A permutation `P` and triangular `L` and `U`, for which `P @ L @ U == A`.

    >>> flow.linalg.lu(flow.tensor([[1.0, 3.0], [2.0, 4.0]])).U
    tensor([[2., 4.],
            [0., 1.]])
    """
    return lu_unpack(*lu_factor_ex(A, pivot=pivot)[:2])


@operator(LINALG)
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """`solve` with the results of `lu_factor`, for their matrix or its adjoint."""
    check_system(LU, B, left)
    _check_pivots(pivots, LU)
    if not left:
        return detached_view(lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH.contiguous())
    x = broadcast_batches(LU, B)[1]
    pivots = pivots.expand(x.shape[:-1])
    if adjoint:
        x = solve_triangular(LU.mH, x, upper=False)
        x = solve_triangular(LU.mH, x, upper=True, unitriangular=True)
        return swap_rows_p(x, pivots, undo=True)
    x = swap_rows_p(x, pivots, undo=False)
    x = solve_triangular(LU, x, upper=False, unitriangular=True)
    return solve_triangular(LU, x, upper=True)


@operator(FLOW | METHOD, name="lu_solve")
def _older_lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """The older form of `linalg.lu_solve`, with the right-hand side first."""
    return lu_solve(LU_data, LU_pivots, input)
