"""Distances and similarities between vectors."""

from __future__ import annotations

import math
from typing import Any

from rillflow._core import sbp
from rillflow._core.annotations import Ints, Spec, Tensor
from rillflow._core.checks import (
    FLOATING,
    INEXACT,
    check_choice,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_rank,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.promotion import inexact
from rillflow._core.spec import broadcast_shapes
from rillflow._ops.pointwise.arithmetic import result_type
from rillflow._ops.pointwise.definition import as_real
from rillflow._ops.pointwise.fused import TENSOR_MATH
from rillflow._ops.pointwise.selection import at_least_p, where_p
from rillflow._ops.shape.diagonals import triu_indices
from rillflow._ops.shape.shaping import broadcast_tensors
from rillflow._ops.shape.views import detached_view


@operator(NN)
def normalize(input: Tensor, p: float = 2.0, dim: Ints = 1, eps: float = 1e-12) -> Tensor:
    """Vectors along `dim`, each divided by its p-norm, or by `eps` if that is greater.

    >>> F.normalize(flow.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """
    x = input._upcast()
    return (x / x.norm(p, dim, keepdim=True).clamp_min(eps)).to(input.dtype)


@operator(FLOW | NN)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. Lengths count as at least `eps`."""
    check_kind("the inputs", dtype := result_type(x1, x2), FLOATING)
    check_not_negative("eps", eps := as_real("eps", eps))
    vectors = broadcast_tensors(x1.to(dtype)._upcast(), x2.to(dtype)._upcast())
    a, b = (x / at_least_p(x.norm(2, dim, keepdim=True), eps) for x in vectors)
    return (a * b).sum(dim).to(dtype)


@operator(FLOW | NN)
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last dimension."""
    difference = x1._upcast() - x2._upcast() + float(as_real("eps", eps))
    distances = difference.norm(as_real("p", p), -1, keepdim)
    return distances.to(inexact(result_type(x1, x2)).to_real())


@operator(FLOW | METHOD)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The p-norm of `input - other`, over all elements."""
    check_kind("input", dtype := result_type(input, other), INEXACT)
    return (input._upcast() - other._upcast()).norm(as_real("p", p)).to(dtype.to_real())


def norm_slopes(m: Any, vectors: Any, norms: Any, p: float) -> Any:
    """The derivatives of p-norms for their vectors' elements; 0 at a kink. Arrays or tensors."""
    if p == 2:
        return vectors / m.where(norms == 0, math.inf, norms)
    if p in (0, 1, math.inf):
        return m.sign(vectors) * (m.abs(vectors) == norms if p == math.inf else p)
    flat = vectors == 0
    ratios = m.where(flat, 1.0, m.abs(vectors)) / m.where(flat, 1.0, norms)
    return m.sign(vectors) * ratios ** (p - 1)


def _decomposed_backward(g: Tensor, a: Tensor, b: Tensor, distances: Tensor, *, p: float) -> Tensor:
    slopes = norm_slopes(TENSOR_MATH, a[:, :, None] - b[:, None], distances[..., None], p)
    return (g[..., None] * slopes).sum(2)


_ROWS, _COLUMNS, _TABLE = ("batch", "i", None), ("batch", "j", None), ("batch", "i", "j")


@primitive(
    decompose=_decomposed_backward,
    sbp=lambda *operands, p: sbp.signatures([_TABLE, _ROWS, _COLUMNS, _TABLE], _ROWS),
)
def distances_backward_p(g: Spec, a: Spec, b: Spec, distances: Spec, *, p: float) -> Spec:
    """The gradient for `a`."""
    return a.new()


@primitive(
    grad=(
        lambda g, a, b, out, p: distances_backward_p(g, a, b, out, p=p),
        lambda g, a, b, out, p: distances_backward_p(g.mT, b, a, out.mT, p=p),
    ),
    sbp=lambda a, b, p: sbp.signatures([_ROWS, _COLUMNS], _TABLE),
)
def distances_p(a: Spec, b: Spec, *, p: float) -> Spec:
    """Between all rows of two batches of matrices, without holding all their differences."""
    return a.new((*a.shape[:2], b.shape[1]))


def _euclidean_by_products(a: Tensor, b: Tensor) -> Tensor:
    lengths = a.square().sum(2, keepdim=True) + b.square().sum(2).unsqueeze(1)
    squares = lengths.baddbmm(a, b.mT, alpha=-2)
    touching = squares <= 0
    return where_p(touching, False, where_p(touching, True, squares).sqrt())


# For each mode, the number of rows from which it uses a matrix product.
_PRODUCT_FROM = {
    "use_mm_for_euclid_dist_if_necessary": 26,
    "use_mm_for_euclid_dist": 0,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@operator(FLOW)
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The p-norm distance from each row of `x1` to each row of `x2`. Batches broadcast.

    By default, Euclidean distances among more than 25 rows come from a matrix product, which is
    fast but loses digits for points that are close. `compute_mode` can force or forbid that.

    >>> flow.cdist(flow.zeros(1, 2), flow.tensor([[3.0, 4.0], [0.0, 1.0]]))
    tensor([[5., 1.]])
    """
    check_choice("compute_mode", compute_mode, _PRODUCT_FROM)
    check_min_rank("x1", x1, 2)
    check_min_rank("x2", x2, 2)
    check_kind("x1", x1.dtype, FLOATING)
    check_same_dtype(x1=x1, x2=x2)
    check_not_negative("p", p := as_real("p", p))
    if x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(f"rows must be equally long, got {x1.shape[-1]} and {x2.shape[-1]}")
    batch = broadcast_shapes(x1._spec.shape[:-2], x2._spec.shape[:-2])
    a, b = (
        x._upcast().expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:])
        for x in (x1, x2)
    )
    by_products = p == 2 and max(a.shape[1], b.shape[1]) >= _PRODUCT_FROM[compute_mode]
    table = _euclidean_by_products(a, b) if by_products else distances_p(a, b, p=p)
    return detached_view(table.view(*batch, *table.shape[1:])).to(x1.dtype)


@operator(FLOW | NN)
def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The p-norm distances between a matrix's rows: from row 0 to the later ones, then row 1..."""
    check_rank("input", input, 2)
    check_kind("input", input.dtype, FLOATING)
    check_not_negative("p", p := as_real("p", p))
    x = input._upcast().unsqueeze(0)
    rows, columns = triu_indices(len(input), len(input), 1, device=input.device)
    return distances_p(x, x, p=p)[0, rows, columns].to(input.dtype)
