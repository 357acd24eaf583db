"""Eigenvalues and eigenvectors.

An eigenvector's sign, or phase, is arbitrary, and its gradient is right for the functions that do
not depend on it. That gradient is infinite where eigenvalues repeat.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import check_choice
from rillflow._core.dispatch.operator import LINALG, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import bool_
from rillflow._ops.creation.factories import eye
from rillflow._ops.linalg.matrices import by_columns, check_square, each_matrix, or_zeros
from rillflow._ops.linalg.systems import solve_p


def over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    diagonal = eye(values.shape[-1], dtype=bool_, device=values.device)
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    return x.masked_fill(diagonal, 0) / gaps.masked_fill(diagonal, 1)


def _eigen_grad(
    g: Sequence[Tensor | None], out: Sequence[Tensor], a_spec: Spec, triangle: str | None
) -> Tensor:
    (values, vectors), grad_vectors = out, g[1]
    inner = or_zeros(g[0], values).diag_embed().to(vectors.dtype)  # In the basis of the vectors.
    if grad_vectors is not None:
        turn = vectors.mH @ grad_vectors
        if triangle:  # The vectors stay orthonormal.
            turn = (turn - turn.mH) / 2
        else:  # They keep their length.
            turn = turn - vectors.mH @ (vectors * turn.diagonal(0, -2, -1).real.unsqueeze(-2))
        inner = inner + over_gaps(turn, values.conj())
    if triangle:
        return vectors @ inner @ vectors.mH
    grad = solve_p(vectors.mH, inner @ vectors.mH, check=True)[0]
    return grad if a_spec.dtype.is_complex else grad.real


@primitive(grad=(_eigen_grad,), sbp=each_matrix(results=2), batch=folds.leading)
def eigen_p(a: Spec, *, triangle: str | None) -> tuple[Spec, Spec]:
    """Of the Hermitian matrix with this triangle, "L" or "U", or else of a general one."""
    values = eigenvalues_p.infer(a, triangle=triangle)
    return values, by_columns(a, dtype=a.dtype if triangle else values.dtype)


@primitive(
    decompose=lambda a, triangle: eigen_p(a, triangle=triangle)[0],
    sbp=each_matrix(),
    batch=folds.leading,
)
def eigenvalues_p(a: Spec, *, triangle: str | None) -> Spec:
    """Skips the vectors, unless a gradient will need them."""
    check_square("input", a)
    return a.new(a.shape[:-1], a.dtype.to_real() if triangle else a.dtype.to_complex())


class Eigen(NamedTuple):
    """Eigenvalues, and their eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _triangle(UPLO: str) -> str:
    triangle = UPLO.upper() if isinstance(UPLO, str) else UPLO
    check_choice("UPLO", triangle, ("L", "U"), RuntimeError)
    return triangle


@operator(LINALG)
def eigh(input: Tensor, UPLO: str = "L") -> Eigen:
    """The ascending eigenvalues and orthonormal eigenvectors of symmetric or Hermitian matrices.

    Only the lower ("L") or upper ("U") triangle is read.
    """
    return Eigen(*eigen_p(input, triangle=_triangle(UPLO)))


@operator(LINALG)
def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`. Their gradient is finite even where they repeat.

    >>> flow.linalg.eigvalsh(flow.tensor([[2.0, 1.0], [1.0, 2.0]]))
    tensor([1., 3.])
    """
    return eigenvalues_p(input, triangle=_triangle(UPLO))


@operator(LINALG)
def eig(input: Tensor) -> Eigen:
    """The complex eigenvalues, in no set order, and unit eigenvectors of square matrices."""
    return Eigen(*eigen_p(input, triangle=None))


@operator(LINALG)
def eigvals(input: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""
    return eigenvalues_p(input, triangle=None)
