"""The singular value decomposition.

As for eigenvectors, the gradient of singular vectors is right for the functions that do not depend
on their signs or phases, and is infinite where singular values repeat.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.eigen import over_gaps
from rillflow._ops.linalg.matrices import by_columns, check_matrices, each_matrix, or_zeros
from rillflow._ops.shape.views import detached_view


def _left_vectors_grad(grad_u: Tensor, u: Tensor, s: Tensor, v: Tensor) -> Tensor:
    """The share of the gradient that comes through `u`, where the matrix is `u diag(s) v.mH`."""
    along = u.mH @ grad_u
    turn, by_column = along - along.mH, s.unsqueeze(-2)
    inner = over_gaps(turn, s * s) * by_column
    if u.dtype.is_complex:  # The phases of `u` and `v` move together, and each takes half.
        inner = inner + (turn.diagonal(0, -2, -1) / (4 * s)).diag_embed()
    grad = u @ inner
    if u.shape[-2] > u.shape[-1]:
        grad = grad + (grad_u - u @ along) / by_column
    return grad @ v.mH


def _svd_grad(g: Sequence[Tensor | None], out: Sequence[Tensor]) -> Tensor:
    """The extra vectors of full matrices are arbitrary, and pass on no gradient."""
    (grad_u, grad_s, grad_vh), s = g, out[1]
    k = s.shape[-1]
    u, v = out[0][..., :k], out[2][..., :k, :].mH
    grad = (u * or_zeros(grad_s, s).unsqueeze(-2)) @ v.mH
    if grad_u is not None:
        grad = grad + _left_vectors_grad(grad_u[..., :k], u, s, v)
    if grad_vh is not None:
        grad = grad + _left_vectors_grad(grad_vh[..., :k, :].mH, v, s, u).mH
    return grad


@primitive(grad=(_svd_grad,), sbp=each_matrix(results=3), batch=folds.leading)
def svd_p(a: Spec, *, full: bool) -> tuple[Spec, Spec, Spec]:
    values = singular_values_p.infer(a)
    rows, columns = a.shape[-2:]
    left, right = (rows, columns) if full else (values.shape[-1],) * 2
    return by_columns(a, rows, left), values, by_columns(a, right, columns)


@primitive(decompose=lambda a: svd_p(a, full=False)[1], sbp=each_matrix(), batch=folds.leading)
def singular_values_p(a: Spec) -> Spec:
    """Skips the vectors, unless a gradient will need them."""
    check_matrices("A", a)
    return a.new((*a.shape[:-2], min(a.shape[-2:])), a.dtype.to_real())


def _check_driver(driver: str | None) -> None:
    if driver is not None:
        raise RuntimeError(f"driver names a method for GPUs, and must be None; got {driver!r}")


class SVD(NamedTuple):
    """Left singular vectors as columns, singular values, and right singular vectors as rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


@operator(LINALG)
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """Orthonormal `U` and `Vh` and descending `S`, for which `U @ diag(S) @ Vh == A`.

    With `full_matrices`, further vectors make `U` and `Vh` square.

    >>> [factor.shape for factor in flow.linalg.svd(flow.ones(5, 2), full_matrices=False)]
    [rillflow.Size([5, 2]), rillflow.Size([2]), rillflow.Size([2, 2])]
    """
    _check_driver(driver)
    return SVD(*svd_p(A, full=bool(full_matrices)))


@operator(LINALG)
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, largest first. Their gradient is finite even where they repeat."""
    _check_driver(driver)
    return singular_values_p(A)


class USV(NamedTuple):
    """Singular values, between their left and right singular vectors, both as columns."""

    U: Tensor
    S: Tensor
    V: Tensor


@operator(FLOW | METHOD, name="svd")
def _older_svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> USV:
    """The older form of `linalg.svd`, with `V` for `Vh`. Vectors not asked for are zeros."""
    if compute_uv:
        u, s, vh = svd_p(input, full=not some)
        return USV(u, s, detached_view(vh.mH))
    s = singular_values_p(input)
    u, v = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return USV(u, s, v)
