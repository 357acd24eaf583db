"""The QR factorization, and products of Householder reflections."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import check_choice, check_same_dtype, check_shape
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, install, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.matrices import (
    by_columns,
    check_matrices,
    each_matrix,
    hermitian_from_lower,
    identity_like,
    no_gradient,
    or_zeros,
)
from rillflow._ops.linalg.triangular import solve_triangular
from rillflow._ops.shape.shaping import cat


def _tall_grad(grad_q: Tensor, grad_r: Tensor, q: Tensor, r: Tensor) -> Tensor:
    mixed = hermitian_from_lower(r @ grad_r.mH - grad_q.mH @ q)
    return solve_triangular(r.mH, grad_q + q @ mixed, upper=False, left=False)


def _qr_grad(g: Sequence[Tensor | None], out: Sequence[Tensor]) -> Tensor:
    (q, r), (grad_q, grad_r) = out, map(or_zeros, g, out)
    rows, columns = r.shape[-2:]
    if rows > columns:
        raise RuntimeError("qr: the complete Q of a tall matrix is not unique, so has no gradient")
    if rows == columns:
        return _tall_grad(grad_q, grad_r, q, r)
    # The square part of a wide matrix decides Q, and the rest of R is Q.mH times the rest.
    (square, rest), (grad_square, grad_rest) = (
        x.split([rows, columns - rows], -1) for x in (r, grad_r)
    )
    grad_q = grad_q + q @ (rest @ grad_rest.mH)
    return cat([_tall_grad(grad_q, grad_square, q, square), q @ grad_rest], -1)


@primitive(grad=(_qr_grad,), sbp=each_matrix(results=2), batch=folds.leading)
def qr_p(a: Spec, *, complete: bool) -> tuple[Spec, Spec]:
    check_matrices("A", a)
    rows, columns = a.shape[-2:]
    inner = rows if complete else min(rows, columns)
    return by_columns(a, rows, inner), by_columns(a, inner, columns)


class QR(NamedTuple):
    """A matrix with orthonormal columns, and an upper triangular one."""

    Q: Tensor
    R: Tensor


@operator(LINALG)
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """`Q` with orthonormal columns and upper triangular `R`, for which `Q @ R == A`.

    The mode "complete" makes `Q` square, and "r" leaves it empty.

    >>> [factor.shape for factor in flow.linalg.qr(flow.ones(5, 2))]
    [rillflow.Size([5, 2]), rillflow.Size([2, 2])]
    """
    check_choice("mode", mode, ("reduced", "complete", "r"), RuntimeError)
    q, r = qr_p(A, complete=mode == "complete")
    return QR(A.new_empty(0) if mode == "r" else q, r)


@operator(FLOW | METHOD, name="qr")
def _older_qr(input: Tensor, some: bool = True) -> QR:
    """The older form of `linalg.qr`: reduced if `some`, else complete."""
    return QR(*qr_p(input, complete=not some))


@primitive(grad=no_gradient("geqrf", "linalg.qr"), sbp=each_matrix(results=2), batch=folds.leading)
def geqrf_p(a: Spec) -> tuple[Spec, Spec]:
    check_matrices("input", a)
    return by_columns(a), a.new((*a.shape[:-2], min(a.shape[-2:])))


class Reflectors(NamedTuple):
    """`R` with Householder vectors below its diagonal, and the vectors' coefficients."""

    a: Tensor
    tau: Tensor


@operator(FLOW | METHOD)
def geqrf(input: Tensor) -> Reflectors:
    """The QR factorization with `Q` left as reflections, for `ormqr`. It has no gradient."""
    return Reflectors(*geqrf_p(input))


def _reflected(a: Tensor, tau: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    """`Q @ x`, with all the reflections at once: `Q = I - V T V.mH` for a triangular `T`."""
    count, most = tau.shape[-1] if tau.ndim else 0, min(a.shape[-2:])
    check_shape("tau", tau, (*a.shape[:-2], count))
    if count > most:
        raise RuntimeError(f"tau must have at most {most} coefficients, got {count}")
    vectors = a[..., :count].tril(-1) + identity_like(a[..., :count])
    overlaps = tau.unsqueeze(-1) * (vectors.mH @ vectors)
    weights = solve_triangular(overlaps, tau.diag_embed(), upper=True, unitriangular=True)
    return x - vectors @ ((weights.mH if adjoint else weights) @ (vectors.mH @ x))


@operator(LINALG)
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections `I - tau[i] * outer(v, v.conj())`.

    Each `v` is a column of the input, with 1 on the diagonal and 0 above it.
    """
    check_matrices("input", input)
    check_same_dtype(input=input, tau=tau)
    if input.shape[-2] < input.shape[-1]:
        raise RuntimeError(f"input must not have more columns than rows, got {input._spec.shape}")
    return _reflected(input, tau, identity_like(input))


install(FLOW | METHOD, "orgqr", householder_product)


@operator(FLOW | METHOD)
def ormqr(
    input: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """`Q @ other` or, unless `left`, `other @ Q`, for the `Q` of `geqrf` or its adjoint."""
    check_matrices("input", input)
    check_matrices("other", other)
    check_same_dtype(input=input, tau=tau, other=other)
    check_shape("tau", tau, (*input.shape[:-2], min(input.shape[-2:])))
    rows, columns = other.shape[-2:]
    sizes = (input.shape[-2], columns) if left else (rows, input.shape[-2])
    check_shape("other", other, (*input.shape[:-2], *sizes))
    if left:
        return _reflected(input, tau, other, transpose)
    return _reflected(input, tau, other.mH, not transpose).mH.contiguous()
