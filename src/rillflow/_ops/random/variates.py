"""Gamma, Dirichlet, Poisson and binomial draws.

Each is the quantile of one uniform draw. Rejection sampling would be quicker, but it uses up an
unknown number of draws, and is not differentiable. Only small draws from a twister take that way,
which gives PyTorch's values.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from rillflow._core.annotations import Shape, Tensor
from rillflow._core.checks import FLOATING, check_kind, check_same_dtype
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import float64
from rillflow._core.duals import is_differentiated
from rillflow._core.modes import modes
from rillflow._core.spec import broadcast_shapes
from rillflow._ops.limits import finfo
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.random.draws import draw_uniform, twisted
from rillflow._ops.random.generator import Generator, twisting
from rillflow._ops.random.sampling import with_zero_gradient

_MOST_BY_REJECTION = 4096
"""Each takes a few microseconds."""

_LARGEST_BY_REJECTION = 1e12
"""Beyond this, a difference of log-factorials has no digits left."""


def _by_rejection(method: str, generator: Generator | None, *parameters: Tensor) -> Tensor | None:
    """PyTorch's values in double precision, or None unless this is a small draw of a twister."""
    shape = broadcast_shapes(*(x._spec.shape for x in parameters))
    source = twisting(generator, parameters[0].device)
    if not source or modes.batches or math.prod(shape) > _MOST_BY_REJECTION:
        return None
    operands = [x.detach().expand(shape) for x in parameters]
    if not all(0 <= n <= _LARGEST_BY_REJECTION for x in operands for n in x.flatten().tolist()):
        return None
    return twisted(source, shape, float64, None, method, *operands)


def _levels(shape: Shape, like: Tensor, generator: Generator | None) -> Tensor:
    """Uniform draws strictly between 0 and 1."""
    return draw_uniform(shape, float64, like.device, generator).clamp_min_(2.0**-54)


def _log_gamma_quantile(m: Any, a: Any, level: Any) -> Any:
    # Near zero the distribution function is x**a / gamma(a + 1), and the quantile may underflow.
    near_zero = (m.log(level) + m.gammaln(a + 1.0)) / a
    return m.where(near_zero < -40.0, near_zero, m.log(m.gammaincinv(a, level)))


def _log_gamma_derivative(m: Any, a: Any, level: Any, *, order: int) -> Any:
    """There is no closed form. Central differences give the first to 8 digits, the second to 5."""
    step = a * sys.float_info.epsilon ** (1 / (order + 2))
    terms = (
        (-1.0) ** k
        * math.comb(order, k)
        * _log_gamma_quantile(m, a + (order / 2 - k) * step, level)
        for k in range(order + 1)
    )
    return sum(terms) / step**order if order else _log_gamma_quantile(m, a, level)


log_gamma_quantile_p: Primitive[Tensor] = pointwise(
    "log_gamma_quantile",
    _log_gamma_derivative,
    (lambda g, a, level, order: g * log_gamma_quantile_p(a, level, order=order + 1), None),
    kinds=FLOATING,
)


def _gamma_levels(a: Tensor, logs: Tensor) -> Tensor:
    near_zero = (a * logs - (a + 1.0).lgamma()).exp()
    return near_zero.where(logs < -40.0, a.igamma(logs.exp())).clamp_(2.0**-1000, 1 - 2.0**-53)


def log_gamma_values(concentration: Tensor, generator: Generator | None = None) -> Tensor:
    """Logarithms of gamma variables of rate 1, in double precision. Gradients flow through them."""
    check_kind("the concentration", concentration.dtype, FLOATING)
    a = concentration.to(float64)
    is_matched = twisting(generator, a.device) and not modes.batches and (a > 0).all()
    if is_matched and (logs := _by_rejection("log_gamma", generator, a)) is not None:
        if not is_differentiated(a):
            return logs
        # The gradient is that of the quantile, at the level where the draw lies.
        quantiles = log_gamma_quantile_p(a, _gamma_levels(a.detach(), logs), order=0)
        return logs + (quantiles - quantiles.detach())
    return log_gamma_quantile_p(a, _levels(a._spec.shape, a, generator), order=0)


def clamped_by_rounding(x: Tensor, low: float, high: float | None = None) -> Tensor:
    """Move values that were rounded onto an edge of their range back in. Gradients ignore it."""
    plain = x.detach()
    return x + (plain.clamp(low, high) - plain).nan_to_num(0.0)


@operator(FLOW)
def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from gamma distributions of rate 1, differentiable in their concentrations."""
    values = log_gamma_values(input, generator).exp().to(input.dtype)
    return clamped_by_rounding(values, finfo(input.dtype).tiny)


@operator(FLOW)
def _sample_dirichlet(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from Dirichlet distributions, differentiable in the rows of concentrations."""
    values = log_gamma_values(input, generator).softmax(-1).to(input.dtype)
    limits = finfo(input.dtype)
    return clamped_by_rounding(values, limits.tiny, 1 - limits.eps / 2)


def _count_quantile(
    m: Any, level: Any, mean: Any, variance: Any, skew: Any, above: Callable[[Any], Any]
) -> Any:
    """The least count whose distribution function, `1 - above(count)`, reaches `level`.

    `skew` is the third cumulant over the second. At any level that 53 bits can express, the
    Cornish-Fisher estimate is within 15 of the answer, so five bisections finish the search.
    """
    z = m.ndtri(level)
    short = m.floor(mean + m.sqrt(variance) * z + skew * (z * z - 1.0) / 6.0) - 16.0
    for step in 16.0, 8.0, 4.0, 2.0, 1.0:
        count = short + step
        short = m.where((count < 0.0) | (1.0 - above(count) < level), count, short)
    return short + 1.0


def _poisson_quantile(m: Any, rate: Any, level: Any) -> Any:
    return _count_quantile(m, level, rate, rate, 1.0, lambda k: m.gammainc(k + 1.0, rate))


def _binomial_quantile(m: Any, n: Any, p: Any, level: Any) -> Any:
    def above(k: Any) -> Any:
        return m.where(k < n, m.betainc(k + 1.0, n - k, p), 0.0)

    return _count_quantile(m, level, n * p, n * p * (1.0 - p), 1.0 - 2.0 * p, above)


poisson_quantile_p = pointwise("poisson_quantile", _poisson_quantile, kinds=FLOATING)
binomial_quantile_p = pointwise("binomial_quantile", _binomial_quantile, kinds=FLOATING)


@operator(FLOW)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Counts drawn from Poisson distributions, whose rates are the input's elements.

    >>> flow.poisson(flow.zeros(2))
    tensor([0., 0.])
    """
    check_kind("input", input.dtype, FLOATING)
    rate = required(input.detach(), input >= 0, "a rate must not be negative, got {}")
    if (counts := _by_rejection("poisson", generator, rate)) is None:
        counts = poisson_quantile_p(rate.to(float64), _levels(rate._spec.shape, rate, generator))
    return with_zero_gradient(counts.to(input.dtype), input)


@operator(FLOW)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The numbers of successes in `count` trials, each of which succeeds with probability `prob`.

    A count below 0, or a probability outside 0 to 1, stands for the nearest valid one.

    >>> flow.binomial(flow.tensor([5.0, 5.0]), flow.tensor([0.0, 1.0]))
    tensor([0., 5.])
    """
    check_kind("count", count.dtype, FLOATING)
    check_same_dtype(count=count, prob=prob)
    shape = broadcast_shapes(count._spec.shape, prob._spec.shape)
    n, p = count.detach().to(float64).floor().clamp_min(0), prob.detach().to(float64).clamp(0, 1)
    if (counts := _by_rejection("binomial", generator, n, p)) is None:
        counts = binomial_quantile_p(n, p, _levels(shape, count, generator))
    return with_zero_gradient(counts.to(count.dtype), count, prob)
