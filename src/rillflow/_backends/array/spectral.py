"""Orthogonal factorizations, eigenvalues and the matrix exponential, from NumPy and SciPy.

The iterative methods may never end on a matrix with infinities or NaN, so they never see one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow import _lazy
from rillflow._backends.array.elimination import Arrays, Specs, doubled, refuse_any
from rillflow._backends.array.registry import Array, Namespace, host_kernel
from rillflow._core.spec import Spec
from rillflow._ops.linalg.eigen import eigen_p, eigenvalues_p
from rillflow._ops.linalg.least_squares import pinv_p
from rillflow._ops.linalg.matrices import LinAlgError
from rillflow._ops.linalg.powers import matrix_exp_p
from rillflow._ops.linalg.qr import geqrf_p, qr_p
from rillflow._ops.linalg.svd import singular_values_p, svd_p


def _where_finite(xp: Namespace, method: Callable[..., Any], a: Array, **options: Any) -> Any:
    """The results of an iterative method, with NaN for the matrices that are not finite."""
    spoiled = ~xp.isfinite(a).all((-2, -1))
    try:
        results = method(xp.where(spoiled[..., None, None], 0, a), **options)
    except np.linalg.LinAlgError:
        raise LinAlgError("the method failed to converge: a matrix is ill-conditioned") from None
    for result in results if isinstance(results, tuple) else [results]:
        result[spoiled] = xp.nan
    return results


def _refuse_nan(xp: Namespace, a: Array) -> None:
    refuse_any(xp.isnan(a).any((-2, -1)), "has non-finite values, so the method failed to converge")


@host_kernel(qr_p)
def _qr(xp: Namespace, out: Specs, a: Array, *, complete: bool) -> Arrays:
    return xp.linalg.qr(a, "complete" if complete else "reduced")


@host_kernel(geqrf_p)
def _geqrf(xp: Namespace, out: Specs, a: Array) -> Arrays:
    transposed, coefficients = xp.linalg.qr(a, "raw")
    return transposed.mT, coefficients


def _eigen_kernel(general: str, hermitian: str) -> Callable[..., Any]:
    def kernel(xp: Namespace, out: Any, a: Array, *, triangle: str | None) -> Any:
        if triangle is None:
            refuse_any(~xp.isfinite(a).all((-2, -1)), "must not contain infs or NaNs")
            return _where_finite(xp, getattr(xp.linalg, general), a)
        a = xp.tril(a) if triangle == "L" else xp.triu(a)
        if a.shape[-1] > 2:  # Smaller matrices need no iteration, and give NaN.
            _refuse_nan(xp, a)
        return _where_finite(xp, getattr(xp.linalg, hermitian), a, UPLO=triangle)

    return kernel


host_kernel(eigen_p)(_eigen_kernel("eig", "eigh"))
host_kernel(eigenvalues_p)(_eigen_kernel("eigvals", "eigvalsh"))


@host_kernel(svd_p)
def _svd(xp: Namespace, out: Any, a: Array, *, full: bool) -> Arrays:
    _refuse_nan(xp, a)
    return _where_finite(xp, xp.linalg.svd, a, full_matrices=full)


@host_kernel(singular_values_p)
def _singular_values(xp: Namespace, out: Spec, a: Array) -> Array:
    _refuse_nan(xp, a)
    return _where_finite(xp, xp.linalg.svdvals, a)


@host_kernel(pinv_p)
def _pinv(
    xp: Namespace, out: Specs, a: Array, atol: Array, rtol: Array, *, hermitian: bool
) -> Arrays:
    if hermitian:
        below = xp.tril(a, -1)
        a = below + below.conj().mT + xp.triu(xp.tril(a.real))
    u, values, vh = _svd(xp, None, doubled(a), full=False)
    kept = values > xp.maximum(atol[..., None], rtol[..., None] * values[..., :1])
    return ((u * xp.where(kept, 1 / values, 0)[..., None, :]) @ vh).conj().mT, kept.sum(-1)


@host_kernel(matrix_exp_p)
def _matrix_exp(xp: Namespace, out: Spec, a: Array) -> Array:
    a, expm = doubled(a), _lazy.module("scipy.linalg").expm
    return xp.exp(a) if a.shape[-1] <= 1 or not a.size else _where_finite(xp, expm, a)
