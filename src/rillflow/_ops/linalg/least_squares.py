"""Ranks, pseudo-inverses and least squares: what needs a cutoff for small singular values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import REAL, as_number, check_choice, check_kind, check_same_dtype
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import float64, int64
from rillflow._ops.limits import finfo
from rillflow._ops.linalg.eigen import eigvalsh
from rillflow._ops.linalg.matrices import (
    check_matrices,
    check_square,
    each_matrix,
    holds_vectors,
)
from rillflow._ops.linalg.svd import svdvals
from rillflow._ops.shape.views import detached_view

Tolerance: TypeAlias = float | Tensor | None


def _tolerances(a: Tensor, atol: Tolerance, rtol: Tolerance) -> tuple[Tensor, Tensor]:
    """Both as tensors. Unless one is given, the cutoff is the size of rounding errors."""

    def converted(name: str, value: float | Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            return a.new_full((), as_number(name, value), dtype=float64)
        check_kind(name, value.dtype, REAL)
        return value.detach().to(float64)

    absolute = converted("atol", 0.0 if atol is None else atol)
    if rtol is None:
        rtol = (absolute <= 0) * (finfo(a.dtype).eps * max(a.shape[-2:]))
    return absolute, converted("rtol", rtol)


def _either(name: str, positional: Tolerance, *keywords: Tolerance) -> None:
    if positional is not None and any(value is not None for value in keywords):
        raise TypeError(f"{name} is the older way to give a tolerance; drop it, or atol and rtol")


@operator(LINALG)
def matrix_rank(
    input: Tensor,
    tol: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The number of singular values above both `atol` and `rtol` times the largest.

    `tol` is the older name of `atol`. With `hermitian`, only the lower triangle is read.

    >>> flow.linalg.matrix_rank(flow.ones(3, 3))
    tensor(1)
    """
    _either("tol", tol, atol, rtol)
    check_matrices("input", input)
    absolute, relative = _tolerances(input, *((atol, rtol) if tol is None else (tol, 0.0)))
    if not input.numel():
        return input.new_zeros(input.shape[:-2], dtype=int64)
    values = eigvalsh(input.detach()).abs() if hermitian else svdvals(input.detach())
    cutoff = absolute.maximum(relative * values.amax(-1))
    return (values > cutoff.unsqueeze(-1)).sum(-1)


def _tall_pinv_grad(grad: Tensor, a: Tensor, inverse: Tensor) -> Tensor:
    """Grouped so that no product is larger than `a`. The rank counts as constant."""
    small = grad @ inverse.mH
    off_columns, off_rows = grad.mH @ (inverse @ inverse.mH), inverse.mH @ small.mH
    off_columns = off_columns - a @ (inverse @ off_columns)
    off_rows = off_rows - off_rows @ (inverse @ a)
    return off_columns + off_rows - inverse.mH @ small


def _pinv_grad(g: Sequence[Tensor], a: Tensor, out: Sequence[Tensor]) -> Tensor:
    if a.shape[-2] >= a.shape[-1]:
        return _tall_pinv_grad(g[0], a, out[0])
    return _tall_pinv_grad(g[0].mH, a.mH, out[0].mH).mH


@primitive(grad=(_pinv_grad, None, None), sbp=each_matrix(results=2), batch=folds.leading)
def pinv_p(a: Spec, atol: Spec, rtol: Spec, *, hermitian: bool) -> tuple[Spec, Spec]:
    """The pseudo-inverse and the rank. Through an SVD, repeated values would break its gradient."""
    *batch, rows, columns = a.shape
    return a.new((*batch, columns, rows)), a.new(batch, int64)


def _pinv_and_rank(
    a: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool = False
) -> tuple[Tensor, ...]:
    (check_square if hermitian else check_matrices)("input", a)
    tolerances = (x.expand(a.shape[:-2]) for x in _tolerances(a, atol, rtol))
    return pinv_p(a, *tolerances, hermitian=bool(hermitian))


@operator(LINALG)
def pinv(
    input: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The Moore-Penrose pseudo-inverse, of the singular values that `matrix_rank` counts.

    `rcond` is the older name of `rtol`. With `hermitian`, only the lower triangle is read.

    >>> flow.linalg.pinv(flow.ones(1, 2))
    tensor([[0.5000],
            [0.5000]])
    """
    _either("rcond", rcond, atol, rtol)
    return _pinv_and_rank(input, atol, rtol if rcond is None else rcond, hermitian)[0]


@operator(FLOW | METHOD)
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """The older form of `linalg.pinv`."""
    return pinv(input, rcond)


class LeastSquares(NamedTuple):
    """A solution, and what else its driver reports. The rest is empty."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


@operator(LINALG)
def lstsq(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The shortest `X` among those that minimise the norm of `input @ X - b`.

    Singular values below `rcond` times the largest count as zero, except with the driver "gels".
    Every driver works through an SVD, and they differ in what they report: "gels" the squared
    residuals, "gelsy" (the default) the rank, and "gelsd" and "gelss" those and the singular
    values. There are residuals only for tall matrices of full rank.

    >>> flow.linalg.lstsq(flow.ones(2, 1), flow.tensor([1.0, 2.0])).solution
    tensor([1.5000])
    """
    driver = driver.lower() if isinstance(driver, str) else driver or "gelsy"
    check_choice("driver", driver, ("gels", "gelsy", "gelsd", "gelss"), RuntimeError)
    check_matrices("input", input)
    check_same_dtype(input=input, b=b)
    is_vector, (rows, columns) = holds_vectors(b, input), input.shape[-2:]
    targets = b.unsqueeze(-1) if is_vector else b
    if targets.ndim != input.ndim or targets.shape[-2] != rows:
        raise RuntimeError(
            f"b must hold vectors or matrices of {rows} rows, to go with the input's shape"
            f" {input._spec.shape}; got {b._spec.shape}"
        )
    if rcond is not None and as_number("rcond", rcond) < 0:
        rcond = finfo(input.dtype).eps
    inverse, rank = _pinv_and_rank(input, None, 0.0 if driver == "gels" else rcond)
    solution = inverse @ targets
    residuals, values = (input.real.new_empty(0) for _ in range(2))
    by_svd = driver in ("gelsd", "gelss")
    if rows > columns and (driver == "gels" or (by_svd and bool((rank == columns).all()))):
        misfit = input @ solution - targets
        residuals = (misfit * misfit.conj()).real.sum(-2)
    return LeastSquares(
        detached_view(solution.squeeze(-1)) if is_vector else solution,
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        svdvals(input.detach()) if by_svd else values,
    )
