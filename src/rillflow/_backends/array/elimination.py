"""Factorizations by elimination, and what they solve: systems and determinants.

Each matrix needs a status of its own, and NumPy's batched functions fail as a whole. So LAPACK is
called for each matrix or, for many small ones, each step of the elimination runs on all at once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow import _lazy
from rillflow._backends.array.registry import Array, Namespace, host_kernel
from rillflow._core.spec import Spec
from rillflow._ops.linalg.cholesky import cholesky_p, cholesky_solve_p
from rillflow._ops.linalg.determinant import cofactors_p, det_p, slogdet_p
from rillflow._ops.linalg.ldl import ldl_p, ldl_solve_p
from rillflow._ops.linalg.lu import lu_p, swap_rows_p
from rillflow._ops.linalg.matrices import LinAlgError
from rillflow._ops.linalg.systems import solve_p
from rillflow._ops.linalg.triangular import triangular_solve_p

Specs: TypeAlias = tuple[Spec, ...]
Arrays: TypeAlias = tuple[Array, ...]

_SINGULAR = "is singular: pivot {} of its LU factorization is zero"
_NEGLIGIBLE = 1e-10
"""Derivatives of the determinant avoid dividing by singular values below this, relatively."""


@functools.cache
def _routine(name: str, dtype: np.dtype) -> Callable[..., Any]:
    linalg = _lazy.module("scipy.linalg")
    typed = {"f": "s", "d": "d", "F": "c", "D": "z"}[dtype.char] + name
    return getattr(linalg.lapack, typed, None) or getattr(linalg.blas, typed)


def refuse_any(status: Array, problem: str) -> None:
    """Raise for the first matrix whose status is not zero. `{}` in `problem` stands for that."""
    if status.any():
        first = tuple(map(int, np.argwhere(status)[0]))
        which = f"matrix {list(first)} of the batch" if first else "the matrix"
        raise LinAlgError(f"{which} {problem.format(status[first])}")


def doubled(a: Array) -> Array:
    """The array in double precision."""
    return a.astype(np.promote_types(a.dtype, "float64"), copy=False)


def _first_true(flags: Array) -> Array:
    """The position of the first true element in each row, counted from 1, or else 0."""
    return (flags.argmax(-1) + 1) * flags.any(-1) if flags.size else flags.sum(-1)


def _is_many_and_small(a: Array) -> bool:
    """Whether a step for each row, over the whole batch, beats a LAPACK call for each matrix."""
    size = max(a.shape[-2:])
    return size <= 8 and math.prod(a.shape[:-2]) > 8 * size


@host_kernel(triangular_solve_p)
def _triangular_solve(
    xp: Namespace, out: Any, a: Array, b: Array, *, upper: bool, unit: bool
) -> Array:
    x, size = xp.empty(b.shape, b.dtype), a.shape[-1]
    if _is_many_and_small(a):
        for i in reversed(range(size)) if upper else range(size):
            known = slice(i + 1, None) if upper else slice(i)
            row = b[..., i, :] - xp.einsum("...k,...kj->...j", a[..., i, known], x[..., known, :])
            x[..., i, :] = row if unit else row / a[..., i, i, None]
    elif x.size:
        trsm = _routine("trsm", a.dtype)
        for at in np.ndindex(a.shape[:-2]):  # Transposed, since BLAS reads by columns.
            x[at] = trsm(1, a[at].T, b[at].T, side=1, lower=upper, diag=unit).T
    return x


@host_kernel(cholesky_p)
def _cholesky(xp: Namespace, out: Specs, a: Array, *, upper: bool, check: bool) -> Arrays:
    status = xp.zeros(a.shape[:-2], "int32")
    try:
        factor = xp.linalg.cholesky(a, upper=upper)
    except np.linalg.LinAlgError:
        factor, potrf = xp.empty(a.shape, a.dtype), _routine("potrf", a.dtype)
        for at in np.ndindex(status.shape):
            factor[at], status[at] = potrf(a[at], lower=not upper)
    # OpenBLAS lets a pivot of NaN pass for positive.
    status = xp.where(status, status, _first_true(xp.isnan(factor.diagonal(0, -2, -1))))
    if check:
        refuse_any(status, "is not positive-definite: its leading minor of order {} is not")
    return factor, status


@host_kernel(cholesky_solve_p)
def _cholesky_solve(xp: Namespace, out: Spec, lower: Array, b: Array, *, check: bool) -> Array:
    if check:
        zeros = _first_true(lower.diagonal(0, -2, -1) == 0)
        refuse_any(zeros, "is singular: element {} of its diagonal is zero")
    x = _triangular_solve(xp, None, lower, b, upper=False, unit=False)
    return _triangular_solve(xp, None, lower.conj().mT, x, upper=True, unit=False)


def _exchange(xp: Namespace, x: Array, row: int, others: Array) -> None:
    """In place, exchange one row of each matrix with a row of its own choice."""
    chosen = (*xp.indices(others.shape, sparse=True), others)
    x[..., row, :], x[chosen] = x[chosen], x[..., row, :].copy()


def _exchanged(xp: Namespace, x: Array, pivots: Array, undo: bool = False) -> Array:
    x, count = x.copy(), pivots.shape[-1]
    if x.size and _is_many_and_small(x):
        for row in reversed(range(count)) if undo else range(count):
            _exchange(xp, x, row, pivots[..., row] - 1)
    elif x.size and count:
        laswp = _routine("laswp", x.dtype)
        for at in np.ndindex(x.shape[:-2]):
            x[at] = laswp(x[at], pivots[at] - 1, inc=-1 if undo else 1)
    return x


@host_kernel(swap_rows_p)
def _swap_rows(xp: Namespace, out: Spec, x: Array, pivots: Array, *, undo: bool) -> Array:
    if (wrong := pivots[(pivots < 1) | (pivots > x.shape[-2])]).size:
        raise RuntimeError(f"pivots must be from 1 to {x.shape[-2]}, got {wrong[0]}")
    return _exchanged(xp, x, pivots, undo)


@host_kernel(lu_p)
def _lu(xp: Namespace, out: Any, a: Array, *, check: bool) -> Arrays:
    packed, pivots = a.copy(), xp.empty((*a.shape[:-2], min(a.shape[-2:])), "int32")
    if _is_many_and_small(a):
        for i in range(pivots.shape[-1]):
            column = packed[..., i:, i]
            pivots[..., i] = i + (abs(column.real) + abs(column.imag)).argmax(-1)
            _exchange(xp, packed, i, pivots[..., i])
            pivot, rest = packed[..., i, i, None], slice(i + 1, None)
            packed[..., rest, i] /= xp.where(pivot == 0, 1, pivot)
            packed[..., rest, rest] -= packed[..., rest, i, None] * packed[..., None, i, rest]
    elif a.size:
        getrf = _routine("getrf", a.dtype)
        for at in np.ndindex(a.shape[:-2]):
            packed[at], pivots[at], _ = getrf(a[at])
    status = _first_true(packed.diagonal(0, -2, -1) == 0)
    if check:
        refuse_any(status, _SINGULAR)
    return packed, pivots + 1, status


@host_kernel(solve_p)
def _solve(xp: Namespace, out: Any, a: Array, b: Array, *, check: bool) -> Arrays:
    packed, pivots, status = _lu(xp, None, a, check=check)
    x = _triangular_solve(xp, None, packed, _exchanged(xp, b, pivots), upper=False, unit=True)
    return _triangular_solve(xp, None, packed, x, upper=True, unit=False), status


def _symmetric_routine(stem: str, a: Array, hermitian: bool) -> Callable[..., Any]:
    return _routine(("he" if hermitian and a.dtype.kind == "c" else "sy") + stem, a.dtype)


@host_kernel(ldl_p)
def _ldl(xp: Namespace, out: Specs, a: Array, *, hermitian: bool, check: bool) -> Arrays:
    packed, pivots, status = (xp.zeros(spec.shape, spec.dtype._numpy) for spec in out)
    factorize = _symmetric_routine("trf", a, hermitian)
    for at in np.ndindex(status.shape) if a.size else ():
        packed[at], pivots[at], status[at] = factorize(xp.tril(a[at]), lower=True)
    if check:
        refuse_any(status, "is singular: pivot {} of its LDL factorization is zero")
    return packed, pivots, status


@host_kernel(ldl_solve_p)
def _ldl_solve(
    xp: Namespace, out: Spec, packed: Array, pivots: Array, b: Array, *, hermitian: bool
) -> Array:
    x, size, solve = b.copy(), b.shape[-2], _symmetric_routine("trs", b, hermitian)
    # LAPACK trusts the pivots, and would leave the matrix for a wrong one or half a block.
    blocks = pivots < 0
    open_block = blocks.cumsum(-1) % 2 == 1
    wrong = (pivots == 0) | (pivots < -size) | (pivots > size) | (open_block & ~blocks)
    if wrong.any() or open_block[..., -1:].any():
        raise RuntimeError(f"pivots must be from 1 to {size}, or pairs of their negatives")
    for at in np.ndindex(b.shape[:-2]) if b.size else ():
        x[at] = solve(packed[at], pivots[at], b[at], lower=True)[0]
    return x


def _determinant_factors(xp: Namespace, a: Array) -> Array:
    """The pivots, negated for each exchange of rows."""
    packed, pivots, _ = _lu(xp, None, a, check=False)
    diagonal = doubled(packed.diagonal(0, -2, -1))
    return xp.where(pivots == xp.arange(1, a.shape[-1] + 1), diagonal, -diagonal)


@host_kernel(det_p)
def _det(xp: Namespace, out: Any, a: Array) -> Array:
    return _determinant_factors(xp, a).prod(-1)


@host_kernel(slogdet_p)
def _slogdet(xp: Namespace, out: Specs, a: Array) -> Arrays:
    factors = _determinant_factors(xp, a)
    signs = xp.sign(factors) if a.dtype.kind == "c" else xp.nan_to_num(xp.sign(factors))
    return signs.prod(-1), xp.log(abs(factors)).sum(-1)


def _regular_cofactors(xp: Namespace, a: Array, directions: Sequence[Array]) -> Array:
    """Differentiate `a @ adjugate = det * I` along ever more directions, and solve for the last."""
    identity = xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype), a.shape)
    inverse = _solve(xp, None, a, identity, check=False)[0]

    @functools.cache
    def adjugate(along: frozenset[int]) -> Array:
        if not along:
            return _det(xp, None, a)[..., None, None] * inverse
        terms = [directions[i] @ adjugate(along - {i}) for i in along]
        return inverse @ (terms[0].trace(0, -2, -1)[..., None, None] * identity - sum(terms))

    return adjugate(frozenset(range(len(directions)))).mT


def _singular_cofactors(xp: Namespace, a: Array, directions: Sequence[Array]) -> Array:
    """For one matrix, as the mean over a circle of regular matrices around it.

    Moving `r` singular values by `t` makes the cofactors a polynomial of degree `r` in `t`, and
    the value of that at 0 is its mean over more than `r` evenly spaced points of any circle.
    """
    u, values, vh = xp.linalg.svd(a)
    weak = values <= _NEGLIGIBLE * values[0]
    radius = 1 if weak.all() else values[~weak][-1]
    shift, count = radius * u[:, weak] @ vh[weak], int(weak.sum()) + 1 | 1  # Odd, to miss -1.
    circle = xp.exp(2j * math.pi * xp.arange(count) / count)
    mean = sum(_regular_cofactors(xp, a + t * shift, directions) for t in circle) / count
    return mean if a.dtype.kind == "c" else mean.real


@host_kernel(cofactors_p)
def _cofactors(xp: Namespace, out: Spec, a: Array, *directions: Array) -> Array:
    a, *directions = map(doubled, (a, *directions))  # type: ignore[assignment]
    cofactors = _regular_cofactors(xp, a, directions)
    finite = xp.isfinite(a).all((-2, -1))
    if directions and a.size:  # Their terms cancel, so a nearly singular matrix is as bad.
        values = xp.linalg.svdvals(xp.where(finite[..., None, None], a, 0))
        singular = values[..., -1] <= _NEGLIGIBLE * values[..., 0]
    else:
        singular = ~xp.isfinite(cofactors).all((-2, -1))
    for at in map(tuple, xp.argwhere(singular & finite)):
        cofactors[at] = _singular_cofactors(xp, a[at], [x[at] for x in directions])
    return cofactors
