"""The Cholesky factorization of positive definite matrices, and what it solves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.matrices import (
    by_columns,
    check_square,
    check_system,
    each_matrix,
    identity_like,
    solved,
    status_spec,
)
from rillflow._ops.linalg.triangular import solve_triangular


def _cholesky_grad(g: Sequence[Tensor], out: Sequence[Tensor], upper: bool) -> Tensor:
    factor, grad = (out[0].mH, g[0].mH) if upper else (out[0], g[0])
    inner = factor.mH @ grad
    half_solved = solve_triangular(factor.mH, (inner.tril() + inner.tril(-1).mH) / 2, upper=True)
    return solve_triangular(factor, half_solved, upper=False, left=False)


@primitive(grad=(_cholesky_grad,), sbp=each_matrix(results=2), batch=folds.leading)
def cholesky_p(a: Spec, *, upper: bool, check: bool) -> tuple[Spec, Spec]:
    """The factor, and the order of the first leading minor that is not positive, or else 0."""
    check_square("input", a)
    return by_columns(a), status_spec(a)


class CholeskyAndStatus(NamedTuple):
    """A Cholesky factor, and 0 for each matrix that has one."""

    L: Tensor
    info: Tensor


@operator(LINALG)
def cholesky_ex(
    input: Tensor, *, upper: bool = False, check_errors: bool = False
) -> CholeskyAndStatus:
    """`cholesky`, with the order of the first leading minor that is not positive, for an error.

    >>> flow.linalg.cholesky_ex(flow.ones(2, 2)).info
    tensor(2, dtype=rillflow.int32)
    """
    return CholeskyAndStatus(*cholesky_p(input, upper=bool(upper), check=bool(check_errors)))


@operator(LINALG | FLOW | METHOD)
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ L.mH == input`, or with `upper` its adjoint.

    Only that triangle of the input is read. Raises `LinAlgError` unless it is positive definite.

    >>> flow.linalg.cholesky(flow.tensor([[4.0, 2.0], [2.0, 10.0]]))
    tensor([[2., 0.],
            [1., 3.]])
    """
    return cholesky_p(input, upper=bool(upper), check=True)[0]


def _cholesky_solve_grad(
    g: Tensor, lower: Tensor, out: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    """Differentiate through `lower @ lower.mH` as PyTorch does, so both triangles get gradients."""
    grad_b = cholesky_solve_p(lower, g, check=False)
    if not needs[0]:
        return None, grad_b
    return -(grad_b @ (out.mH @ lower) + out @ (grad_b.mH @ lower)), grad_b


@primitive(grad=_cholesky_solve_grad, sbp=each_matrix(), batch=folds.leading)
def cholesky_solve_p(lower: Spec, b: Spec, *, check: bool) -> Spec:
    """Solve `lower @ lower.mH @ x = b`."""
    return by_columns(b)


@operator(FLOW | METHOD)
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The `X` for which `A @ X == input`, where `input2` is the Cholesky factor of `A`."""
    check_system(input2, input)
    return solved(partial(cholesky_solve_p, check=False), input2.mH if upper else input2, input)


@operator(FLOW | METHOD)
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is the input."""
    check_square("input", input)
    return cholesky_solve_p(input.mH if upper else input, identity_like(input), check=True)
