"""Square systems of equations, and inverses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Ints, Spec, Tensor
from rillflow._core.checks import as_int, canonical_dims, check_positive
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.lu import lu_p
from rillflow._ops.linalg.matrices import (
    broadcast_batches,
    by_columns,
    check_square,
    check_system,
    each_matrix,
    holds_vectors,
    identity_like,
    solved,
    status_spec,
)
from rillflow._ops.shape.views import detached_view


def _solve_grad(
    g: Sequence[Tensor], a: Tensor, out: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    grad_b = solve_p(a.mT, g[0], check=False)[0]
    return -grad_b @ out[0].mT if needs[0] else None, grad_b


@primitive(grad=_solve_grad, sbp=each_matrix(results=2), holomorphic=True, batch=folds.leading)
def solve_p(a: Spec, b: Spec, *, check: bool) -> tuple[Spec, Spec]:
    """The solution, and the position of the first pivot that is zero, from 1, or else 0."""
    return by_columns(b), status_spec(a)


class SolutionAndStatus(NamedTuple):
    """A solution, and 0 for each matrix that is not singular."""

    result: Tensor
    info: Tensor


@operator(LINALG)
def solve_ex(
    A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False
) -> SolutionAndStatus:
    """`solve`, with the position of the first zero pivot, counted from 1, instead of an error."""
    check_square("A", A)
    if holds_vectors(B, A):
        if not left:
            raise RuntimeError(f"with left=False, B must hold matrices, got shape {B._spec.shape}")
        columns, status = solve_ex(A, B.unsqueeze(-1), check_errors=check_errors)
        return SolutionAndStatus(detached_view(columns.squeeze(-1)), status)
    check_system(A, B, left)
    if not left:
        transposed, status = solve_ex(A.mT, B.mT, check_errors=check_errors)
        return SolutionAndStatus(detached_view(transposed.mT), status)
    a, b = broadcast_batches(A, B)
    solution, status = solve_p(a, b, check=bool(check_errors))
    return SolutionAndStatus(solution, status if a is A else lu_p(A.detach(), check=False)[2])


@operator(LINALG)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` for which `A @ X == B` or, unless `left`, `X @ A == B`.

    `B` may be one vector, or a vector for each matrix. Raises `LinAlgError` if `A` is singular.

    >>> flow.linalg.solve(flow.tensor([[1.0, 1.0], [1.0, -1.0]]), flow.tensor([3.0, 1.0]))
    tensor([2., 1.])
    """
    if not left or holds_vectors(B, A):
        return solve_ex(A, B, left=left, check_errors=True).result
    check_system(A, B)
    return solved(lambda a, b: solve_p(a, b, check=True)[0], A, B)


class InverseAndStatus(NamedTuple):
    """An inverse, and 0 for each matrix that has one."""

    inverse: Tensor
    info: Tensor


@operator(LINALG)
def inv_ex(A: Tensor, *, check_errors: bool = False) -> InverseAndStatus:
    """`inv`, with the position of the first zero pivot, counted from 1, instead of an error."""
    check_square("A", A)
    return InverseAndStatus(*solve_p(A, identity_like(A), check=bool(check_errors)))


@operator(LINALG)
def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix. Raises `LinAlgError` if one is singular.

    >>> flow.linalg.inv(flow.tensor([[2.0, 1.0], [1.0, 1.0]]))
    tensor([[ 1., -1.],
            [-1.,  2.]])
    """
    return inv_ex(A, check_errors=True).inverse


@operator(FLOW | METHOD)
def inverse(input: Tensor) -> Tensor:
    """The older name of `linalg.inv`."""
    return inv(input)


def _as_square(x: Tensor, leading: int) -> Tensor:
    """A matrix whose rows are the leading dimensions."""
    rows, columns = math.prod(x.shape[:leading]), math.prod(x.shape[leading:])
    if rows != columns:
        raise RuntimeError(
            f"the first {leading} dimensions must hold as many elements as the others,"
            f" got shape {x._spec.shape}"
        )
    return x.reshape(rows, columns)


@operator(LINALG)
def tensorinv(input: Tensor, ind: int = 2) -> Tensor:
    """The inverse with respect to `tensordot` over `ind` dimensions."""
    check_positive("ind", ind := as_int("ind", ind))
    if ind > input.ndim:
        raise RuntimeError(f"ind must be at most the input's rank, {input.ndim}, got {ind}")
    return detached_view(inv(_as_square(input, ind)).reshape(input.shape[ind:] + input.shape[:ind]))


@operator(LINALG)
def tensorsolve(input: Tensor, other: Tensor, dims: Ints | None = None) -> Tensor:
    """The `X` for which `tensordot(input, X, X.ndim) == other`, with `dims` first moved last."""
    if dims is not None:
        moved = canonical_dims(dims, input.ndim, "dims")
        input = input.movedim(moved, tuple(range(-len(moved), 0)))
    if other.ndim > input.ndim:
        raise RuntimeError(f"other must have at most {input.ndim} dimensions, got {other.ndim}")
    solution = solve(_as_square(input, other.ndim), other.flatten())
    return detached_view(solution.reshape(input.shape[other.ndim :]))
