"""Drawing positions, with probabilities in proportion to weights."""

from __future__ import annotations

from typing import Any

from rillflow._core import folds, sbp
from rillflow._core.annotations import DType, MemoryFormat, Spec, Tensor
from rillflow._core.checks import FLOATING, as_int, check_kind, check_positive, check_rank
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import computing_dtype, float64
from rillflow._ops.index.searching import searchsorted
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.random.draws import EXACT_BITS, draw_uniform, memory_order
from rillflow._ops.random.generator import Generator, twisting

_FEW_WEIGHTS = 1024  # Up to here, the number of calls matters more than their work.


def _by_rows(weights: Spec, **attrs: Any) -> list[sbp.Signature]:
    dims = sbp.labels(weights.ndim, without=[weights.ndim - 1])
    return sbp.signatures([dims], dims)


@primitive(sbp=_by_rows, batch=folds.leading)
def relative_weights_p(weights: Spec) -> Spec:
    """Weights as fractions of their row's largest. The kernel refuses invalid ones."""
    return weights.new(dtype=float64)


@primitive(sbp=_by_rows, batch=folds.leading)
def cumulative_shares_p(weights: Spec, *, summed_in: DType) -> Spec:
    """Each row's distribution function. The kernel refuses invalid weights.

    Where sums in `summed_in` would overflow, it sums the relative weights.
    """
    return weights.new(dtype=float64)


promptness_p: Primitive[Tensor] = pointwise(
    "promptness", lambda m, weight, draw: weight / (2.0**-53 - m.log1p(-draw)), kinds=FLOATING
)
"""The reciprocal of an exponential wait, whose rate is the weight, from a uniform draw."""


@operator(FLOW | METHOD)
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """For each row of weights, positions drawn with probabilities in proportion to them.

    >>> flow.tensor([0.0, 3.0, 0.0]).multinomial(2, replacement=True)
    tensor([1, 1])
    """
    check_rank("input", input, 1, 2)
    check_kind("input", input.dtype, FLOATING)
    check_positive("num_samples", count := as_int("num_samples", num_samples))
    check_positive("the number of weights in a row", choices := input.shape[-1])
    if count > choices and not replacement:
        raise RuntimeError(
            f"without replacement, num_samples must be at most {choices}, got {count}"
        )
    shape, device, source = input._spec.shape, input.device, twisting(generator, input.device)
    if (count > 1 and not replacement) or (count == 1 and source):
        # Each position arrives after an exponential wait at its own rate, and the earliest win.
        weights = relative_weights_p(input)
        draws = draw_uniform(shape, float64, device, generator, memory_order(input))
        promptness = promptness_p(weights, draws)
        if count == 1:
            return promptness.argmax(-1, keepdim=True)
        if input.numel() > _FEW_WEIGHTS:
            return promptness.topk(count).indices
        order = promptness.neg().argsort(dim=-1, stable=True)
        return order[..., :count].clone(memory_format=MemoryFormat.contiguous_format)
    if not source and input.numel() > _FEW_WEIGHTS:
        totals = relative_weights_p(input).cumsum(-1)
        draws = draw_uniform((*shape[:-1], count), float64, device, generator)
        return searchsorted(totals, draws * totals[..., -1:], right=True)
    own = computing_dtype(input.dtype)  # PyTorch's sums, if they can tell the positions apart.
    summed_in = own if source and choices <= 2 ** EXACT_BITS[own] else float64
    shares = cumulative_shares_p(input, summed_in=summed_in)
    draws = draw_uniform((*shape[:-1], count), float64, device, generator)
    return searchsorted(shares, draws, right=True)
