"""Triangular systems of equations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.matrices import (
    broadcast_batches,
    by_columns,
    check_system,
    each_matrix,
    solved,
)
from rillflow._ops.shape.views import detached_view


def _triangular_solve_grad(
    g: Tensor, a: Tensor, out: Tensor, upper: bool, unit: bool, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    grad_b = triangular_solve_p(a.mT, g, upper=not upper, unit=unit)
    if not needs[0]:
        return None, grad_b
    grad_a = -grad_b @ out.mT
    return grad_a.triu(int(unit)) if upper else grad_a.tril(-unit), grad_b


@primitive(grad=_triangular_solve_grad, sbp=each_matrix(), holomorphic=True, batch=folds.leading)
def triangular_solve_p(a: Spec, b: Spec, *, upper: bool, unit: bool) -> Spec:
    """Solve `a x = b`, reading one triangle of `a` and, if `unit`, not its diagonal."""
    return by_columns(b)


@operator(LINALG)
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The `X` for which `input @ X == B` or, unless `left`, `X @ input == B`.

    Only one triangle of the input is read, and with `unitriangular` its diagonal counts as ones.
    A zero on the diagonal gives infinities or NaN.

    >>> A = flow.tensor([[2.0, 0.0], [1.0, 1.0]])
    >>> flow.linalg.solve_triangular(A, flow.tensor([[2.0], [3.0]]), upper=False)
    tensor([[1.],
            [2.]])
    """
    check_system(input, B, left)
    if not left:
        transposed = solve_triangular(input.mT, B.mT, upper=not upper, unitriangular=unitriangular)
        return detached_view(transposed.mT)
    return solved(
        partial(triangular_solve_p, upper=bool(upper), unit=bool(unitriangular)), input, B
    )


class TriangularSolution(NamedTuple):
    """A system's solution, and a copy of its matrix."""

    solution: Tensor
    cloned_coefficient: Tensor


@operator(FLOW | METHOD)
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> TriangularSolution:
    """The older form of `linalg.solve_triangular`, with the right-hand side first."""
    check_system(A, input)
    matrix = A.mT if transpose else A
    solution = solve_triangular(
        matrix, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return TriangularSolution(solution, broadcast_batches(A, input)[0].clone())
