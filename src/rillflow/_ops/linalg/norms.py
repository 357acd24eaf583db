"""Norms of vectors and matrices."""

from __future__ import annotations

import math

from rillflow._core.annotations import DType, Ints, Tensor
from rillflow._core.checks import (
    INEXACT,
    as_ints,
    as_number,
    canonical_dims,
    check_choice,
    check_kind,
    check_min_rank,
    check_rank,
)
from rillflow._core.dispatch.operator import LINALG, operator
from rillflow._core.dtype import as_dtype, promote_types
from rillflow._ops.linalg.matrices import check_matrices, check_square
from rillflow._ops.linalg.svd import svdvals
from rillflow._ops.linalg.systems import inv_ex
from rillflow._ops.shape.views import detached_view

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _converted(x: Tensor, dtype: DType | None) -> Tensor:
    check_kind("input", x.dtype, INEXACT)
    if dtype is None:
        return x
    dtype = as_dtype(dtype)
    if dtype._kind is not x.dtype._kind or promote_types(x.dtype, dtype) is not dtype:
        raise RuntimeError(f"dtype must be {x.dtype} or a wider one of its kind, got {dtype}")
    return x.to(dtype)


@operator(LINALG)
def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(abs(input) ** ord) ** (1 / ord)` over some dimensions, or all.

    An `ord` of 0 counts the non-zero elements, and an infinite one takes an extreme.

    >>> flow.linalg.vector_norm(flow.tensor([[3.0, 4.0]]), dim=1)
    tensor([5.])
    """
    order = as_number("ord", ord)
    if isinstance(order, complex):
        raise RuntimeError(f"ord must be real, got {order}")
    if order < 0 and not input.numel():
        dims = () if dim is None else canonical_dims(dim, input.ndim)
        if not dims or any(input.shape[d] == 0 for d in dims):
            raise RuntimeError(f"an empty vector has no norm of order {order}")
    return _converted(input, dtype).norm(order, dim, keepdim)


def _last_two_norm(a: Tensor, order: float | str) -> Tensor:
    if order == "fro":
        return vector_norm(a, 2, (-2, -1))
    if isinstance(order, str):
        return svdvals(a).sum(-1)
    sizes = svdvals(a) if abs(order) == 2 else vector_norm(a, 1, -2 if abs(order) == 1 else -1)
    if order < 0:
        return sizes.amin(-1)
    return sizes.amax(-1) if sizes.shape[-1] else sizes.sum(-1)


@operator(LINALG)
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Ints = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A norm of the matrices in two dimensions.

    "fro" is the root of the sum of squares, and "nuc" the sum of singular values. 1, 2 and `inf`
    give the largest column sum, singular value and row sum, and their negatives the smallest.

    >>> flow.linalg.matrix_norm(flow.tensor([[1.0, -2.0], [3.0, 4.0]]), 1)
    tensor(6.)
    """
    check_min_rank("input", input, 2)
    check_choice("ord", ord, _MATRIX_ORDERS, RuntimeError)
    if len(dims := canonical_dims(dim, input.ndim)) != 2:
        raise RuntimeError(f"dim must name two dimensions, got {dim}")
    norms = _last_two_norm(_converted(input, dtype).movedim(dims, (-2, -1)), ord)
    if not keepdim:
        return norms
    return detached_view(norms.reshape([1 if d in dims else n for d, n in enumerate(input.shape)]))


@operator(LINALG)
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`vector_norm` over one dimension, or `matrix_norm` over two.

    With neither `ord` nor `dim`, it is the 2-norm of all the elements.
    """
    if dim is None and ord is not None:
        check_rank("with ord but no dim, input", input, 1, 2)
    dims = tuple(range(input.ndim)) if dim is None else as_ints("dim", dim)
    if dim is not None and len(dims) not in (1, 2):
        raise RuntimeError(f"dim must name one or two dimensions, got {dim}")
    if ord is None:
        return vector_norm(input, 2, dims, keepdim, dtype=dtype)
    if len(dims) == 2 or isinstance(ord, str):
        return matrix_norm(input, ord, dims, keepdim, dtype=dtype)
    return vector_norm(input, ord, dims, keepdim, dtype=dtype)


@operator(LINALG)
def cond(input: Tensor, p: float | str | None = None) -> Tensor:
    """The condition number: the norm of a matrix times that of its inverse. `p` is 2 by default.

    >>> flow.linalg.cond(flow.tensor([[4.0, 0.0], [0.0, 0.5]]))
    tensor(8.)
    """
    order = 2 if p is None else p
    check_choice("p", order, _MATRIX_ORDERS, RuntimeError)
    (check_square if isinstance(order, str) else check_matrices)("input", input)
    if not input.numel():
        return input.real.new_zeros(input.shape[:-2])
    if order in (2, -2):
        values = svdvals(input)
        return values[..., 0] / values[..., -1] if order == 2 else values[..., -1] / values[..., 0]
    check_square("input", input)
    inverse, status = inv_ex(input)
    singular = (status != 0)[..., None, None]
    product = matrix_norm(input, order) * matrix_norm(inverse.masked_fill(singular, 0), order)
    return product.masked_fill((status != 0) | product.isnan(), math.inf)
