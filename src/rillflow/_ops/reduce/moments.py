"""Variances, covariances and correlations. All subtract the mean first, which keeps precision."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.callers import warn
from rillflow._core.checks import (
    INEXACT,
    NUMERIC,
    as_int,
    as_number,
    check_kind,
    check_rank,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import Kind, promote_types
from rillflow._core.promotion import inexact
from rillflow._ops.index.indexing import at_least_1d
from rillflow._ops.pointwise.complex_numbers import complex
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.reduce.norms import energy, safe_sqrt_p
from rillflow._ops.reduce.reduction import reduced_count, reduced_dims
from rillflow._ops.shape.views import detached_view


def _degrees_of_freedom(name: str, count: int, correction: float) -> float:
    if count <= correction:
        warn(f"{name}: the correction leaves no degrees of freedom")
    return max(count - float(correction), 0)


def _publish_variance(name: str, doc: str, *, root: bool, with_mean: bool) -> None:
    def function(
        input: Tensor,
        dim: Ints | None = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        check_kind("input", input.dtype, INEXACT)
        if isinstance(dim, bool):  # var(x, False)
            dim, unbiased = None, dim
        if correction is None:
            correction = unbiased is None or bool(unbiased)
        elif unbiased is not None:
            raise TypeError("unbiased and correction say the same thing; give only one")
        x, dims = input._upcast(), reduced_dims(input, dim)
        freedom = _degrees_of_freedom(
            name, reduced_count(x, dims), as_number("correction", correction)
        )
        centre = x.mean(dims, keepdim=True)
        variance = energy(x - centre, dims, keepdim) / freedom
        result = (safe_sqrt_p(variance) if root else variance).to(input.dtype.to_real())
        if with_mean:
            return result, centre.reshape(result.shape).to(input.dtype, copy=True)
        return result

    function.__doc__ = (
        f"{doc} The sum of squares is divided by the count less `correction`, 1 by default."
    )
    operator(FLOW if with_mean else FLOW | METHOD, name=name)(function)


_publish_variance("var", "The variance.", root=False, with_mean=False)
_publish_variance("std", "The standard deviation.", root=True, with_mean=False)
_publish_variance("var_mean", "The variance and the mean.", root=False, with_mean=True)
_publish_variance("std_mean", "The standard deviation and the mean.", root=True, with_mean=True)


def _observation_weights(name: str, weights: Tensor, count: int, kinds: set[Kind]) -> Tensor:
    check_shape(name, weights := at_least_1d(weights), (count,))
    check_kind(name, weights.dtype, kinds)
    return required(weights, weights >= 0, f"{name} must not be negative, got {{}}")._upcast()


@operator(FLOW | METHOD)
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariance of each pair of rows. A column is one observation of them all.

    `fweights` says how often each observation was made, and `aweights` how much it matters.

    >>> flow.tensor([[0.0, 1.0, 2.0], [4.0, 2.0, 0.0]]).cov()
    tensor([[ 1., -2.],
            [-2.,  4.]])
    """
    check_rank("input", input, 0, 1, 2)
    check_kind("input", input.dtype, NUMERIC)
    dtype, correction = inexact(input.dtype), as_int("correction", correction)
    if aweights is not None:
        dtype = promote_types(dtype, aweights.dtype)
    x = (input if input.ndim == 2 else input.reshape(1, input.numel())).to(dtype)._upcast()
    count = x.shape[1]
    if fweights is None and aweights is None:
        weighted = centred = x - x.mean(1, keepdim=True)
        freedom: Any = _degrees_of_freedom("cov", count, correction)
    else:
        frequency = importance = x.real.new_ones(count)
        if fweights is not None:
            frequency = _observation_weights("fweights", fweights, count, {Kind.INTEGER})
        if aweights is not None:
            importance = _observation_weights("aweights", aweights, count, {Kind.FLOAT})
        weights = frequency * importance.to(x.dtype.to_real())
        total = required(total := weights.sum(), total != 0, "the weights must not add up to {}")
        centred = x - (x * weights).sum(1, keepdim=True) / total
        weighted, lost = centred * weights, (weights * importance).sum() / total
        freedom = (total - float(correction) * lost).clamp_min(0)
    return detached_view((centred @ weighted.t().conj() / freedom).to(dtype).squeeze())


@operator(FLOW | METHOD)
def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation of each pair of rows."""
    covariance = cov(input._upcast())
    if covariance.ndim:
        deviation = covariance.diagonal().real.sqrt()
        ratio = covariance / deviation.unsqueeze(1) / deviation
    else:
        ratio = covariance / covariance
    # Rounding can carry a ratio just past one.
    if ratio.dtype.is_complex:
        return complex(ratio.real.clamp(-1, 1), ratio.imag.clamp(-1, 1))
    return ratio.clamp(-1, 1).to(inexact(input.dtype))
