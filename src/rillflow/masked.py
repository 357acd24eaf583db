"""Reductions and normalisations of the elements that a mask chooses.

A mask broadcasts to the input's shape, and None chooses everything. The other elements count for
nothing and get no gradient, even if they are NaN. A sparse input or mask is made dense first.

>>> x, mask = flow.tensor([1.0, 9.0, 3.0]), flow.tensor([True, False, True])
>>> flow.masked.mean(x, mask=mask)
tensor(2.)
"""

from __future__ import annotations

import math
from collections.abc import Callable

from rillflow import _operators as flow
from rillflow import linalg
from rillflow._core.annotations import DType, Ints, Tensor
from rillflow._core.checks import (
    ANY,
    INEXACT,
    NUMERIC,
    REAL,
    OutOfRange,
    canonical_dim,
    check_kind,
)
from rillflow._core.dispatch.operator import Form, operator
from rillflow._core.dtype import Kind, as_dtype, bool_, float32
from rillflow._ops.limits import iinfo
from rillflow._ops.pointwise.definition import as_real
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.reduce.norms import energy, safe_sqrt_p
from rillflow._ops.reduce.reduction import reduced_dims

__all__ = [
    "amax", "amin", "argmax", "argmin", "cumprod", "cumsum", "log_softmax", "logaddexp",
    "logsumexp", "mean", "median", "norm", "normalize", "prod", "softmax", "softmin", "std", "sum",
    "var",
]  # fmt: skip

_named_in_errors = operator(Form(0))


def _chosen(input: Tensor, mask: Tensor | None) -> Tensor:
    """The mask as booleans of the input's shape."""
    if mask is None:
        return input.to_dense().new_ones((), dtype=bool_).expand(input.shape)
    sizes = zip(reversed(mask.shape), reversed(input.shape), strict=False)
    if mask.ndim > input.ndim or any(size not in (1, goal) for size, goal in sizes):
        raise OutOfRange(
            f"mask must broadcast to the input's shape, {tuple(input.shape)},"
            f" got {tuple(mask.shape)}"
        )
    return mask.to_dense().to(bool_).expand(input.shape)


def _filled(input: Tensor, mask: Tensor | None, neutral: float) -> Tensor:
    """The input with `neutral` where the mask is false. For an infinity, integers get a limit."""
    x = input.to_dense()
    if mask is None:
        return x
    if x.dtype._kind < Kind.FLOAT and math.isinf(neutral):
        check_kind("a masked input", x.dtype, NUMERIC)
        neutral = iinfo(x.dtype).max if neutral > 0 else iinfo(x.dtype).min
    return x.where(_chosen(x, mask), neutral)


def _dtype(dtype: DType | None, input: Tensor) -> DType:
    return input.dtype if dtype is None else as_dtype(dtype)


def _reduction(
    name: str, neutral: float, doc: str, *, accumulates: bool = False
) -> Callable[..., Tensor]:
    """One that `accumulates` works in `dtype`. The others convert their result to it."""

    def function(
        input: Tensor,
        dim: Ints | None = None,
        *,
        keepdim: bool | None = False,
        dtype: DType | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        reduce, x = getattr(flow, name), _filled(input, mask, neutral)
        if accumulates:
            return reduce(x, dim, bool(keepdim), dtype=dtype)
        return reduce(x, dim, bool(keepdim)).to(_dtype(dtype, input))

    function.__doc__ = doc
    return operator(Form(0), name=name)(function)


sum = _reduction("sum", 0, "The sum of the chosen elements.", accumulates=True)
prod = _reduction("prod", 1, "The product of the chosen elements.", accumulates=True)
amax = _reduction("amax", -math.inf, "The largest chosen element, or else the dtype's lowest.")
amin = _reduction("amin", math.inf, "The smallest chosen element, or else the dtype's highest.")
_POSITION = "The position of the {} chosen element, by default in the input's dtype."
argmax = _reduction("argmax", -math.inf, _POSITION.format("largest"))
argmin = _reduction("argmin", math.inf, _POSITION.format("smallest"))
logsumexp = _reduction("logsumexp", -math.inf, "`log(sum(exp(x)))` of the chosen elements.")


def _along(name: str, neutral: float, doc: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor, dim: int, *, dtype: DType | None = None, mask: Tensor | None = None
    ) -> Tensor:
        check_kind("input", input.dtype, REAL if math.isinf(neutral) else ANY)
        check_kind("input" if dtype is None else "dtype", dtype := _dtype(dtype, input), NUMERIC)
        return getattr(flow, name)(_filled(input, mask, neutral), dim, dtype=dtype)

    function.__doc__ = doc
    return operator(Form(0), name=name)(function)


cumsum = _along("cumsum", 0, "The running sum of the chosen elements, by default in their dtype.")
cumprod = _along("cumprod", 1, "The running product of the chosen elements, like `cumsum`.")
softmax = _along("softmax", -math.inf, "`softmax` among the chosen elements. The others get 0.")
log_softmax = _along("log_softmax", -math.inf, "The logarithm of `softmax`, without its underflow.")


@_named_in_errors
def softmin(
    input: Tensor, dim: int, *, dtype: DType | None = None, mask: Tensor | None = None
) -> Tensor:
    """`softmax` of the negated input."""
    return softmax(-input.to_dense(), dim, dtype=dtype, mask=mask)


@_named_in_errors
def logaddexp(
    input: Tensor,
    other: Tensor,
    *,
    dtype: DType | None = None,
    input_mask: Tensor | None = None,
    other_mask: Tensor | None = None,
) -> Tensor:
    """`log(exp(input) + exp(other))`, where each has its own mask."""
    terms = _filled(input, input_mask, -math.inf), _filled(other, other_mask, -math.inf)
    return flow.logaddexp(*terms).to(_dtype(dtype, input))


@_named_in_errors
def mean(
    input: Tensor,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The average of the chosen elements, or NaN if there are none."""
    if (dtype := _dtype(dtype, input))._kind not in INEXACT:
        raise ValueError(f"dtype must be floating-point or complex, got {dtype}")
    total = _filled(input, mask, 0).to(dtype)._upcast().sum(dim, bool(keepdim))
    return (total / _chosen(input, mask).sum(dim, bool(keepdim))).to(dtype)


@_named_in_errors
def median(
    input: Tensor,
    dim: int = -1,
    *,
    keepdim: bool | None = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The middle one of the chosen elements that are not NaN, or the lower of two.

    Where there is none, floats give NaN and integers an error.
    """
    check_kind("input", input.dtype, REAL)
    x = input.to_dense().to(_dtype(dtype, input))
    if x.is_floating_point():
        return _filled(x, mask, math.nan).nanmedian(dim, bool(keepdim)).values
    dim, counts = canonical_dim(dim, x.ndim), _chosen(x, mask).sum(dim, keepdim=True)
    counts = required(counts, counts > 0, "each median of integers needs an element, got {}")
    ordered = _filled(x.long(), mask, math.inf).sort(dim).values
    middle = ordered.gather(dim, (counts - 1) // 2).to(x.dtype)
    return middle if keepdim else middle.squeeze(dim)


@_named_in_errors
def norm(
    input: Tensor,
    ord: float = 2.0,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The norm of order `ord` of the chosen elements."""
    check_kind("input", input.dtype, INEXACT)
    x = _filled(input, mask, math.inf if (order := as_real("ord", ord)) < 0 else 0)
    return linalg.vector_norm(x, order, dim, bool(keepdim), dtype=dtype)


@_named_in_errors
def normalize(
    input: Tensor,
    ord: float,
    dim: int,
    *,
    eps: float = 1e-12,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The chosen elements over their `norm`, or over `eps` if that is larger. The others get 0."""
    length = norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask)
    return _filled(input, mask, 0) / length.maximum(length.new_full((), as_real("eps", eps)))


def _spread(name: str, doc: str, *, root: bool) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        dim: Ints | None = None,
        unbiased: bool | None = None,
        *,
        correction: float | None = None,
        keepdim: bool | None = False,
        dtype: DType | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        elif unbiased is not None:
            raise AssertionError(f"{name}: give unbiased or correction, not both")
        check_kind("input", input.dtype, NUMERIC)
        wanted = _dtype(dtype, input)
        working = wanted if wanted._kind in INEXACT else float32
        x, dims = input.to_dense().to(working)._upcast(), reduced_dims(input, dim)
        deviations = _filled(x - mean(x, dims, keepdim=True, mask=mask), mask, 0)
        squares = energy(deviations, dims, bool(keepdim))
        counts = _chosen(x, mask).sum(dims, bool(keepdim)).to(squares.dtype)
        variance = squares / (counts - float(as_real("correction", correction))).clamp_min(0)
        return (safe_sqrt_p(variance) if root else variance).to(
            working if dtype is None else wanted
        )

    function.__doc__ = f"""{doc} of the chosen elements. That of complex ones keeps their dtype.

    The sum of squares is divided by their count less `correction`, 1 by default.
    """
    return operator(Form(0), name=name)(function)


var = _spread("var", "The variance", root=False)
std = _spread("std", "The standard deviation", root=True)
