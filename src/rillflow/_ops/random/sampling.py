"""Draws from the basic distributions: into existing tensors, or with tensors as parameters."""

from __future__ import annotations

import math
from typing import Any, Unpack

import numpy as np

from rillflow._core import folds, sbp
from rillflow._core.annotations import DType, Ints, Operand, Shape, Spec, Tensor
from rillflow._core.batching import writable_with, writable_with_draws
from rillflow._core.checks import (
    FLOATING,
    INEXACT,
    REAL,
    REAL_NUMERIC,
    as_ints,
    check_fits,
    check_kind,
    check_not_negative,
    check_positive,
    check_probability,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import as_dtype, bool_, computing_dtype, float32, float64, int64
from rillflow._core.spec import broadcast_shapes
from rillflow._ops.creation.factories import Options, Request, empty
from rillflow._ops.pointwise.complex_numbers import view_as_complex_p
from rillflow._ops.pointwise.definition import as_real, pointwise, zero_gradient
from rillflow._ops.random.draws import (
    EXACT_BITS,
    WIDE_RANGE,
    draw_uniform,
    integer_values,
    memory_order,
    normal_values,
    twisted,
    with_parts,
)
from rillflow._ops.random.generator import Generator, twisting


@primitive(
    sbp=lambda x, **attrs: sbp.signatures([dims := sbp.labels(x.ndim)], dims), batch=folds.leading
)
def parameter_p(x: Spec, *, most: float, requirement: str) -> Spec:
    """A distribution's parameter, detached. The kernel refuses values outside [0, `most`]."""
    return x.preserved()


_flat_p: Primitive[Tensor] = pointwise("flat", lambda m, x: m.zeros_like(x), (zero_gradient,))


def with_zero_gradient(values: Tensor, *parameters: Operand) -> Tensor:
    """A sample that requires gradients if its parameters do, and gives them zeros."""
    for parameter in parameters:
        if isinstance(parameter, Tensor) and parameter.requires_grad:
            values = values + _flat_p(parameter).to(values.dtype)
    return values


def _real(name: str, value: Any) -> float:
    return float(as_real(name, value))


def _bounds(given: dict[str, Any], low: Any, high: Any) -> tuple[Any, Any]:
    """Two bounds, which the keywords `from` and `to` replace. No signature can name the first."""
    if unknown := given.keys() - {"from", "to"}:
        raise TypeError(f"there is no argument named {min(unknown)!r}")
    return given.get("from", low), given.get("to", high)


def _just_below(bound: float, dtype: DType) -> float:
    element = dtype._numpy.type
    return float(np.nextafter(element(bound), element(-math.inf)))


def _largest_uniform(low: float, high: float, dtype: DType) -> float:
    """What the largest draw becomes in `dtype`, whether or not its product is rounded."""
    if dtype is not float32:
        return high
    product = (1 - 2.0**-24) * float(np.float32(high - low))
    return float(np.float32(max(product, float(np.float32(product))) + float(np.float32(low))))


@operator(METHOD)
def uniform_(
    input: Tensor,
    a: float = 0,
    b: float = 1,
    *,
    generator: Generator | None = None,
    **bounds: float,
) -> Tensor:
    """Fill with values drawn uniformly from [a, b). The bounds also answer to `from` and `to`."""
    check_kind("input", input.dtype, INEXACT)
    low, high = (_real("a bound", bound) for bound in _bounds(bounds, a, b))
    if not (low <= high and math.isfinite(high - low)):
        raise RuntimeError(f"the bounds must be finite and in order, got {low} and {high}")
    dtype, parts = input.dtype.to_real(), (2,) * input.dtype.is_complex
    for name, value in (
        ("the lower bound", low),
        ("the upper bound", high),
        ("the range", high - low),
    ):
        check_fits(name, value, dtype)
    shape, order = input._spec.shape + parts, memory_order(input)
    if source := twisting(generator, input.device):
        order = with_parts(order) if parts else order
        values = twisted(source, shape, dtype, order, "uniform", low, high)
    else:
        values = draw_uniform(shape, computing_dtype(dtype), input.device, generator)
        if (low, high) != (0, 1):
            values.mul_(high - low).add_(low)
        top = max(_just_below(high, dtype), low)
        if _largest_uniform(low, high, values.dtype) > top:
            values.clamp_max_(top)
    return input.copy_(view_as_complex_p(values) if parts else values)


@operator(METHOD)
def normal_(
    input: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with values drawn from a normal distribution."""
    mean, std = _real("mean", mean), _real("std", std)
    check_not_negative("std", std)
    check_kind("input", input.dtype, INEXACT)
    if source := twisting(generator, input.device):
        shape, dtype, order = input._spec.shape, input.dtype.to_real(), memory_order(input)
        method = "normal" if order is None else "normal_in_pairs"
        if not input.is_complex():
            return input.copy_(twisted(source, shape, dtype, order, method, mean, std))
        spread = std * math.sqrt(0.5)
        pairs = twisted(source, (*shape, 2), dtype, with_parts(order), method, mean, spread)
        return input.copy_(view_as_complex_p(pairs))
    values = normal_values(input._spec.shape, computing_dtype(input.dtype), input.device, generator)
    if (mean, std) != (0, 1):
        values.mul_(std).add_(mean * (1 + 1j) if input.is_complex() else mean)
    return input.copy_(values)


@operator(METHOD)
def log_normal_(
    input: Tensor, mean: float = 1, std: float = 2, *, generator: Generator | None = None
) -> Tensor:
    """Fill with values whose logarithms are normal, with this `mean` and `std`."""
    check_kind("input", input.dtype, FLOATING)
    check_positive("std", _real("std", std))
    if source := twisting(generator, input.device):
        arguments = memory_order(input), "normal_in_pairs", _real("mean", mean), float(std)
        return input.copy_(twisted(source, input._spec.shape, float64, *arguments).exp_())
    logarithms = input.new_empty(input.shape, dtype=computing_dtype(input.dtype))
    return input.copy_(normal_(logarithms, mean, std, generator=generator).exp_())


def _fine_uniform(like: Tensor, generator: Generator | None) -> Tensor:
    """In double precision, since a tail reaches only as far as the draw's resolution."""
    return draw_uniform(like._spec.shape, float64, like.device, generator, memory_order(like))


def _exponential(like: Tensor, generator: Generator | None) -> Tensor:
    return _fine_uniform(like, generator).neg_().log1p_().neg_()


@operator(METHOD)
def exponential_(input: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with values drawn from the exponential distribution of rate `lambd`."""
    check_kind("input", input.dtype, FLOATING)
    check_positive("lambd", rate := _real("lambd", lambd))
    return input.copy_(_exponential(input, generator).div_(rate))


@operator(METHOD)
def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the numbers of trials up to the first success, whose probability is `p`."""
    check_kind("input", input.dtype, REAL_NUMERIC)
    if not 0 < (p := _real("p", p)) < 1:
        raise RuntimeError(f"p must lie strictly between 0 and 1, got {p}")
    if twisting(generator, input.device):
        return input.copy_(_fine_uniform(input, generator).log_().div_(math.log1p(-p)).ceil_())
    return input.copy_(_exponential(input, generator).div_(-math.log1p(-p)).floor_().add_(1))


@operator(METHOD)
def cauchy_(
    input: Tensor, median: float = 0, sigma: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with values drawn from a Cauchy distribution: half lie within `sigma` of `median`."""
    check_kind("input", input.dtype, FLOATING)
    median, sigma = _real("median", median), _real("sigma", sigma)
    check_positive("sigma", sigma)
    angles = _fine_uniform(input, generator).sub_(0.5).mul_(math.pi)
    return input.copy_(angles.tan_().mul_(sigma).add_(median))


@operator(METHOD)
def random_(
    input: Tensor, *limits: int | None, generator: Generator | None = None, **bounds: int | None
) -> Tensor:
    """Fill with integers drawn uniformly: `random_(to)` or `random_(from, to)`, without `to`.

    By default they run from 0 as far as the dtype holds them all.
    """
    if len(limits) > 2:
        raise TypeError(f"expected at most two bounds, got {len(limits)}")
    dtype = input.dtype
    low, high = (*limits, None, None)[:2] if len(limits) == 2 or bounds else (0, *limits, None)[:2]
    low, high = _bounds(bounds, low or 0, high)
    # With no bounds, PyTorch takes one word for each element of up to 32 bits.
    wide_range = WIDE_RANGE if limits or bounds or dtype in (int64, float64) else 2**33
    if high is None and dtype.is_floating_point:
        check_kind("input", dtype, REAL)
        high = 2 ** EXACT_BITS[dtype] + 1
    elif high is None:
        high = 2 if dtype is bool_ else 2 ** min(8 * dtype.itemsize - dtype.is_signed, 63)
    arguments = input.device, generator, memory_order(input), wide_range
    return input.copy_(integer_values(low, high, input._spec.shape, dtype, *arguments))


@operator(FLOW)
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Ints | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Values drawn from normal distributions. `size` is for when both parameters are numbers.

    >>> flow.normal(flow.tensor([5.0, 7.0]), 0.0)
    tensor([5., 7.])
    """
    tensors = [x for x in (mean, std) if isinstance(x, Tensor) and (size is None or x.ndim)]
    if (size is None) != bool(tensors):
        raise TypeError("give size if, and only if, mean and std are both numbers")
    request = Request(options, tensors[0] if tensors else None)
    if size is not None:
        values = empty(as_ints("size", size), dtype=request.dtype, device=request.device)
        values = writable_with_draws(values)
        normal_(values, _real("mean", mean), _real("std", std), generator=generator)
        return request.finish(values)
    spread: Operand
    if isinstance(std, Tensor):
        check_kind("std", std.dtype, REAL)
        spread = parameter_p(std, most=math.inf, requirement="std must not be negative")
    else:
        check_not_negative("std", spread := _real("std", std))
    centre = mean.detach() if isinstance(mean, Tensor) else _real("mean", mean)
    shape = broadcast_shapes(*(x._spec.shape for x in tensors))
    values = normal_values(shape, computing_dtype(request.dtype), request.device, generator)
    values = writable_with(values, spread, centre).mul_(spread).add_(centre).to(request.dtype)
    return request.finish(with_zero_gradient(values, mean, std))


def _coin_flips(
    like: Tensor, p: Operand, generator: Generator | None, order: Shape | None = None
) -> Tensor:
    check_kind("input", like.dtype, REAL)
    shape, device = like._spec.shape, like.device
    if not isinstance(p, Tensor):
        check_probability("p", p := _real("p", p))
        if source := twisting(generator, device):
            return twisted(source, shape, bool_, order, "flips", p)
        return draw_uniform(shape, float32, device, generator) < p
    check_kind("the probabilities", p.dtype, FLOATING)
    p = parameter_p(p, most=1, requirement="probabilities must be from 0 to 1")
    return draw_uniform(shape, computing_dtype(p.dtype), device, generator, order) < p


@operator(FLOW | METHOD)
def bernoulli(
    input: Tensor,
    p: float | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """Ones with probability `p`, or with the input's own elements as probabilities; else zeros.

    >>> flow.tensor([0.0, 1.0]).bernoulli()
    tensor([0., 1.])
    """
    flips = _coin_flips(input, input if p is None else _real("p", p), generator)
    result = with_zero_gradient(flips.to(input.dtype), input)
    return result if dtype is None else result.to(as_dtype(dtype))


@operator(METHOD)
def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones with probability `p`, and zeros otherwise."""
    return input.copy_(_coin_flips(input, p, generator, memory_order(input)))
