"""What the operators on batches of matrices share: checks, result specs and small algebra."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rillflow._core import sbp
from rillflow._core.annotations import DType, Spec, Tensor
from rillflow._core.checks import Shaped, check_dtype, check_min_rank, check_same_dtype
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, PROPERTY, install, operator
from rillflow._core.dtype import complex64, complex128, float32, float64, int32
from rillflow._core.spec import broadcast_shapes
from rillflow._ops.creation.factories import eye
from rillflow._ops.shape.views import detached_view


class LinAlgError(RuntimeError):
    """A matrix is singular, is not positive definite, or defeats an iterative method."""

    __module__ = "rillflow.linalg"


def check_matrices(name: str, x: Shaped) -> None:
    check_min_rank(name, x, 2)
    check_dtype(name, x, float32, float64, complex64, complex128)


def check_square_shape(name: str, x: Shaped) -> None:
    check_min_rank(name, x, 2)
    if x.shape[-2] != x.shape[-1]:
        raise RuntimeError(f"{name} must hold square matrices, got shape {tuple(x.shape)}")


def check_square(name: str, x: Shaped) -> None:
    check_square_shape(name, x)
    check_matrices(name, x)


def check_system(a: Tensor, b: Tensor, left: bool = True) -> None:
    """Check the operands of `A X = B`, or else of `X A = B`."""
    check_square("A", a)
    check_min_rank("B", b, 2)
    check_same_dtype(A=a, B=b)
    if b.shape[-2 if left else -1] != a.shape[-1]:
        raise RuntimeError(
            f"B must have A's {a.shape[-1]} {'rows' if left else 'columns'},"
            f" got shape {b._spec.shape}"
        )


def by_columns(a: Spec, *sizes: int, dtype: DType | None = None) -> Spec:
    """A matrix for each of `a`'s, by default of its sizes, in LAPACK's column-major order."""
    batch = a.ndim - 2
    shape = (*a.shape[:-2], *sizes) if sizes else a.shape
    return a.new(shape, dtype, (*range(batch), batch + 1, batch))


def status_spec(a: Spec) -> Spec:
    """An error code for each matrix."""
    return a.new(a.shape[:-2], int32)


def each_matrix(results: int = 1) -> Callable[..., list[sbp.Signature]]:
    """The signatures of a primitive whose operands and results all start with one batch shape."""

    def signatures(*operands: Spec, **attrs: Any) -> list[sbp.Signature]:
        batch = range(operands[0].ndim - 2)
        return sbp.signatures([batch] * len(operands), *[batch] * results)

    return signatures


def no_gradient(name: str, instead: str) -> Callable[..., Any]:
    """A rule that refuses, since leaving out a term would make a gradient silently wrong."""

    def rule(g: Any) -> Any:
        raise NotImplementedError(f"{name}: there is no gradient; {instead} has one")

    return rule


def broadcast_batches(*matrices: Tensor) -> list[Tensor]:
    batch = broadcast_shapes(*(x._spec.shape[:-2] for x in matrices))
    return [x if x.shape[:-2] == batch else x.expand(*batch, *x.shape[-2:]) for x in matrices]


def solved(solver: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Apply a solver of `a x = b` that needs equal batches."""
    if a.ndim == 2 < b.ndim:  # One wide system, so that `a` is not repeated for each member.
        rows = b.mT.reshape(math.prod(b.mT.shape[:-1]), b.shape[-2])
        return detached_view(solver(a, rows.mT).mT.view(b.mT.shape).mT)
    return solver(*broadcast_batches(a, b))


def holds_vectors(b: Tensor, a: Tensor) -> bool:
    """Whether the right-hand side of a system is one vector, or a vector for each matrix."""
    return b.ndim == 1 or b.shape == a.shape[:-1]


def identity_like(a: Tensor) -> Tensor:
    """Identity matrices in the shape of `a`, which share their memory."""
    return eye(*a.shape[-2:], dtype=a.dtype, device=a.device).expand(a.shape)


def or_zeros(grad: Tensor | None, result: Tensor) -> Tensor:
    """The gradient of one of several results, which is None if nothing used it."""
    return result.new_zeros(result.shape) if grad is None else grad


def hermitian_from_lower(x: Tensor) -> Tensor:
    """The Hermitian matrices with `x`'s lower triangle, and the real part of its diagonal."""
    half = (x.tril() + x.tril(-1)) / 2
    return half + half.mH


@operator(LINALG)
def diagonal(A: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of each matrix's diagonal."""
    return A.diagonal(offset, dim1, dim2)


@operator(FLOW | METHOD)
def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of the last two dimensions: a view, if the input is real."""
    if not input.ndim:
        return input.conj()
    check_min_rank("input", input, 2)
    return input.mT.conj()


install(PROPERTY, "mH", adjoint)


@operator(PROPERTY, name="H")
def _matrix_adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of one matrix."""
    if input.ndim not in (0, 2):
        raise RuntimeError(f"input must be a matrix, got shape {input._spec.shape}; see mH")
    return adjoint(input)
