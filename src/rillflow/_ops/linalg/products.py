"""Kronecker, cross, chained and bilinear products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    INEXACT,
    NUMERIC,
    canonical_dim,
    check_kind,
    check_min_rank,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, NN, operator
from rillflow._core.sizes import hint
from rillflow._ops.linalg.einsum import einsum
from rillflow._ops.linalg.matmul import dot, matmul_p
from rillflow._ops.shape.shaping import check_tensors
from rillflow._ops.shape.views import detached_view


@operator(FLOW | METHOD)
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block of `other` for each element of the input, scaled by it.

    >>> flow.kron(flow.tensor([1, 10]), flow.tensor([1, 2, 3]))
    tensor([ 1,  2,  3, 10, 20, 30])
    """
    ndim = max(input.ndim, other.ndim)
    blocks, within = ((1,) * (ndim - x.ndim) + x._spec.shape for x in (input, other))
    a = input.reshape([size for n in blocks for size in (n, 1)])
    b = other.reshape([size for n in within for size in (1, n)])
    shape = [m * n for m, n in zip(blocks, within, strict=True)]
    return detached_view((a * b).contiguous().view(shape))


@operator(LINALG)
def cross(input: Tensor, other: Tensor, dim: int = -1) -> Tensor:
    """The cross products of the 3-vectors along a dimension. The other dimensions broadcast.

    >>> flow.linalg.cross(flow.tensor([1, 0, 0]), flow.tensor([0, 1, 0]))
    tensor([0, 0, 1])
    """
    check_same_dtype(input=input, other=other)
    check_kind("input", input.dtype, NUMERIC)
    check_min_rank("input", input, 1)
    check_rank("other", other, input.ndim)
    dim = canonical_dim(dim, input.ndim)
    if not input.shape[dim] == other.shape[dim] == 3:
        raise RuntimeError(
            f"dimension {dim} must have size 3, got shapes {input._spec.shape} and"
            f" {other._spec.shape}"
        )
    a, b = input._upcast(), other._upcast()
    return (a * b.roll(-1, dim) - a.roll(-1, dim) * b).roll(-1, dim).to(input.dtype)


@operator(FLOW | METHOD, name="cross")
def _older_cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """`linalg.cross`, by default along the input's first dimension of size 3."""
    if dim is None and 3 not in input.shape:
        raise RuntimeError(f"input must have a dimension of size 3, got shape {input._spec.shape}")
    return cross(input, other, dim=input.shape.index(3) if dim is None else dim)


@operator(LINALG)
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The inner products of the vectors along a dimension, with `x` conjugated."""
    check_same_dtype(x=x, y=y)
    check_kind("x", x.dtype, INEXACT)
    if x.ndim == y.ndim == 1:
        canonical_dim(dim, 1)
        return dot(x.conj(), y)
    return (x._upcast().conj() * y._upcast()).sum(dim).to(x.dtype)


def _best_splits(sizes: Sequence[int]) -> dict[tuple[int, int], int]:
    """Where to divide each run of matrices, from size `i` to size `j`, to multiply least."""
    sizes = list(map(hint, sizes))
    costs, splits = {(i, i + 1): 0 for i in range(len(sizes) - 1)}, {}
    for length in range(2, len(sizes)):
        for i, j in enumerate(range(length, len(sizes))):
            costs[i, j], splits[i, j] = min(
                (costs[i, k] + costs[k, j] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )
    return splits


def _chain(matrices: Sequence[Tensor]) -> Tensor:
    for position, (a, b) in enumerate(itertools.pairwise(matrices)):
        if a.shape[1] != b.shape[0]:
            raise RuntimeError(
                f"tensors {position} and {position + 1} cannot be multiplied, with shapes"
                f" {a._spec.shape} and {b._spec.shape}"
            )
    splits = _best_splits([matrices[0].shape[0], *(x.shape[1] for x in matrices)])

    def product(i: int, j: int) -> Tensor:
        if j == i + 1:
            return matrices[i]
        return matmul_p(product(i, splits[i, j]), product(splits[i, j], j))

    return product(0, len(matrices))


@operator(LINALG)
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of several matrices, in the cheapest order. The first and last may be vectors."""
    if isinstance(tensors, list | tuple) and len(tensors) < 2:
        raise RuntimeError(f"tensors must hold at least 2 matrices, got {len(tensors)}")
    check_tensors(tensors)
    first, *middle, last = tensors
    for position, x in enumerate(tensors):
        check_rank(f"tensor {position}", x, *((2,) if 0 < position <= len(middle) else (1, 2)))
    row = first.unsqueeze(0) if first.ndim == 1 else first
    column = last.unsqueeze(1) if last.ndim == 1 else last
    return detached_view(_chain([row, *middle, column]).view((*first.shape[:-1], *last.shape[1:])))


@operator(FLOW)
def chain_matmul(*matrices: Tensor) -> Tensor:
    """The older form of `linalg.multi_dot`, for one or more matrices."""
    if not matrices:
        raise RuntimeError("there must be at least one matrix")
    check_tensors(matrices)
    for position, x in enumerate(matrices):
        check_rank(f"tensor {position}", x, 2)
    return _chain(matrices) if len(matrices) > 1 else matrices[0].clone()


@operator(NN | FLOW)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[i] @ input2 + bias[i]` for each output feature, over the last dimensions.

    >>> F.bilinear(flow.ones(2), flow.ones(3), flow.ones(1, 2, 3))
    tensor([6.])
    """
    check_rank("weight", weight, 3)
    check_same_dtype(input1=input1, input2=input2, weight=weight, bias=bias)
    batch, (features, *widths) = input1.shape[:-1], weight.shape
    check_shape("input1", input1, (*batch, widths[0]))
    check_shape("input2", input2, (*batch, widths[1]))
    if bias is not None:
        check_shape("bias", bias, (features,))
    left, right = (x._upcast().reshape(math.prod(batch), x.shape[-1]) for x in (input1, input2))
    rows = einsum("bi,oij->boj", left, weight._upcast())
    result = einsum("boj,bj->bo", rows, right).contiguous()
    result = result if bias is None else result + bias
    return detached_view(result.to(input1.dtype).view(*batch, features))
