"""The built-in formulas of `kl_divergence`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import rillflow as flow
from rillflow._core.annotations import Tensor
from rillflow.distributions._base import Distribution, ExponentialFamily
from rillflow.distributions._categorical import Categorical, OneHotCategorical
from rillflow.distributions._compound import Independent, TransformedDistribution
from rillflow.distributions._counts import Bernoulli, Binomial, Geometric, Poisson
from rillflow.distributions._gamma import Beta, Dirichlet, Gamma, log_beta
from rillflow.distributions._gaussian import Gaussian
from rillflow.distributions._invertible import Exponential, Pareto, Uniform, Weibull
from rillflow.distributions._location_scale import LOG_TAU, Cauchy, Gumbel, Laplace, Normal
from rillflow.distributions._matrices import Wishart
from rillflow.distributions._parameters import _sum_rightmost, euler_constant, softplus
from rillflow.distributions._tilted import ContinuousBernoulli
from rillflow.distributions.kl import kl_divergence, no_formula, register_kl


def _check_events(p: Distribution, q: Distribution) -> None:
    if p.event_shape != q.event_shape:
        raise ValueError(
            "kl_divergence: p and q must have one event shape, "
            f"got {tuple(p.event_shape)} and {tuple(q.event_shape)}"
        )


def _outcome(p: Tensor, log_p: Tensor, log_q: Tensor, impossible: Tensor) -> Tensor:
    """One outcome's term: 0 if `p` rules it out, and otherwise infinite if `q` does."""
    ratio = flow.where(impossible | (p == 0), 0, log_p - log_q)
    return flow.where(impossible & (p != 0), math.inf, p * ratio)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _categorical(p: Categorical, q: Categorical) -> Tensor:
    return _outcome(p.probs, p.logits, q.logits, _never(q, 0, -math.inf)).sum(-1)


def _never(q: Any, probability: float, logit: float) -> Tensor:
    """Where `q` rules an outcome out, by the parameter it was given: the other may have rounded."""
    return q.logits == logit if q._is_logits else q.probs == probability


@register_kl(Bernoulli, Bernoulli)
def _trial(p: Any, q: Any) -> Tensor:
    wins = _outcome(p.probs, -softplus(-p.logits), -softplus(-q.logits), _never(q, 0, -math.inf))
    losses = _outcome(1 - p.probs, -softplus(p.logits), -softplus(q.logits), _never(q, 1, math.inf))
    return wins + losses


@register_kl(Binomial, Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise no_formula(type(p), type(q), " where q has the larger total_count")
    return flow.where(p.total_count > q.total_count, math.inf, p.total_count * _trial(p, q))


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return _trial(p, q) / p.probs


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return p.rate.xlogy(p.rate) - p.rate.xlogy(q.rate) + q.rate - p.rate


@register_kl(Bernoulli, Poisson)
def _bernoulli_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - p.probs.xlogy(q.rate) - p.entropy()


@register_kl(Poisson, Bernoulli)
@register_kl(Poisson, Binomial)
def _infinite(p: Distribution, q: Distribution) -> Tensor:
    return p.mean.new_full(flow.broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return (ratio.square() + gap.square() - 1) / 2 - ratio.log()


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc).abs()
    return ratio * (-gap / p.scale).exp() + gap / q.scale - ratio.log() - 1


@register_kl(Normal, Laplace)
def _normal_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / (p.scale * math.sqrt(2))
    mean_gap = p.scale * math.sqrt(2) * ((-z.square()).exp() / math.sqrt(math.pi) + z * z.erf())
    return mean_gap / q.scale + (2 * q.scale).log() - p.entropy()


@register_kl(Cauchy, Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    gap = (p.scale - q.scale).square() + (p.loc - q.loc).square()
    return (gap / (4 * p.scale * q.scale)).log1p()


@register_kl(Weibull, Weibull)
def _weibull(p: Weibull, q: Weibull) -> Tensor:
    k, log_ratio = q.concentration, (p.scale / q.scale).log()
    mean_power = (k * log_ratio + (1 + k / p.concentration).lgamma()).exp()
    mean_log = log_ratio - euler_constant / p.concentration
    return mean_power - (k - 1) * mean_log - (k / q.scale).log() - p.entropy()


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    _check_events(p, q)
    gap = p.concentration - q.concentration
    return q._log_area() - p._log_area() + (gap * p._mean_logs()).sum(-1)


@register_kl(Gaussian, Gaussian)
def _gaussian(p: Gaussian, q: Gaussian) -> Tensor:
    _check_events(p, q)
    trace = q._squared_lengths(p._factor).sum(-1)
    if p._diagonal is not None:
        trace = trace + (q._precision_diagonal() * p._diagonal).sum(-1)
    spread = trace + q._squared_distance(p.loc) - p.event_shape[0]
    return spread / 2 + q._half_log_det() - p._half_log_det()


@register_kl(Wishart, Wishart)
def _wishart(p: Wishart, q: Wishart) -> Tensor:
    _check_events(p, q)
    trace = q._normal._squared_lengths(p._normal._factor).sum(-1)
    means = (p.df - q.df) * p._mean_log_det() + p.df * (trace - p._size)
    return means / 2 + q._log_area() - p._log_area()


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise no_formula(type(p), type(q), " over different numbers of dimensions")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise no_formula(type(p), type(q), " with different transforms or event shapes")
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(ExponentialFamily, ExponentialFamily)
def _bregman(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise no_formula(type(p), type(q))
    return q._log_normalizer(*q._natural_params) - p._tangent(q._natural_params)


# Between the other distributions over numbers, the divergence is a cross-entropy less an entropy.
# The cross-entropy needs the means, under p, of the few terms in q's log-density.


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    return (high.xlogy(high) - low.xlogy(low)) / (high - low) - 1


def _uniform_cumulant(p: Uniform, t: Tensor) -> Tensor:
    width = t * (p.high - p.low)
    return t * p.low + (width.expm1() / width).log()


# The mean of log(x).
_MEAN_LOG: dict[type, Callable[[Any], Tensor]] = {
    Beta: lambda p: p._dirichlet._mean_logs()[..., 0],
    Exponential: lambda p: -p.rate.log() - euler_constant,
    Gamma: lambda p: p.concentration.digamma() - p.rate.log(),
    Pareto: lambda p: p.scale.log() + 1 / p.alpha,
    Uniform: lambda p: _mean_log_between(p.low, p.high),
}
# The mean of log(1 - x).
_MEAN_LOG_REST: dict[type, Callable[[Any], Tensor]] = {
    Beta: lambda p: p._dirichlet._mean_logs()[..., 1],
    Uniform: lambda p: _mean_log_between(1 - p.high, 1 - p.low),
}
# The logarithm of the mean of exp(t * x), for negative t.
_CUMULANT: dict[type, Callable[[Any, Tensor], Tensor]] = {
    Exponential: lambda p, t: -(-t / p.rate).log1p(),
    Gamma: lambda p, t: -p.concentration * (-t / p.rate).log1p(),
    Gumbel: lambda p, t: t * p.loc + (1 - t * p.scale).lgamma(),
    Normal: lambda p, t: t * p.loc + (t * p.scale).square() / 2,
    Uniform: _uniform_cumulant,
}


def _mean(table: dict[type, Any], p: Distribution, q: Distribution, *args: Tensor) -> Tensor:
    for cls in type(p).__mro__:
        if cls in table:
            return table[cls](p, *args)
    raise no_formula(type(p), type(q))


def _under_normal(p: Distribution, q: Normal) -> Tensor:
    return ((p.variance + (p.mean - q.loc).square()) / q.variance + LOG_TAU) / 2 + q.scale.log()


def _under_gamma(p: Distribution, q: Gamma) -> Tensor:
    a = q.concentration
    return q.rate * p.mean - (a - 1) * _mean(_MEAN_LOG, p, q) + a.lgamma() - a * q.rate.log()


def _under_beta(p: Distribution, q: Beta) -> Tensor:
    a, b = q.concentration1, q.concentration0
    return log_beta(a, b) - (a - 1) * _mean(_MEAN_LOG, p, q) - (b - 1) * _mean(_MEAN_LOG_REST, p, q)


def _under_gumbel(p: Distribution, q: Gumbel) -> Tensor:
    tail = (q.loc / q.scale + _mean(_CUMULANT, p, q, -1 / q.scale)).exp()
    return (p.mean - q.loc) / q.scale + tail + q.scale.log()


def _under_pareto(p: Distribution, q: Pareto) -> Tensor:
    return (q.alpha + 1) * _mean(_MEAN_LOG, p, q) - q.alpha.log() - q.alpha * q.scale.log()


_ON_UNIT_INTERVAL = (Beta, ContinuousBernoulli, Uniform)
_ON_HALF_LINE = (*_ON_UNIT_INTERVAL, Exponential, Gamma, Pareto)
_ON_LINE = (*_ON_HALF_LINE, Gumbel, Laplace, Normal)

# For each class of q: the cross-entropy, and the classes of p whose support can lie within q's.
_CROSS_ENTROPIES: dict[type, tuple[Callable[[Any, Any], Tensor], tuple[type, ...]]] = {
    Normal: (_under_normal, _ON_LINE),
    Gumbel: (_under_gumbel, _ON_LINE),
    Exponential: (lambda p, q: q.rate * p.mean - q.rate.log(), _ON_HALF_LINE),
    Gamma: (_under_gamma, _ON_HALF_LINE),
    Pareto: (_under_pareto, (Pareto, Uniform)),
    Beta: (_under_beta, _ON_UNIT_INTERVAL),
    ContinuousBernoulli: (lambda p, q: q._log_area() - q.logits * p.mean, _ON_UNIT_INTERVAL),
    Uniform: (lambda p, q: q.entropy(), _ON_UNIT_INTERVAL),
}


def _by_cross_entropy(cross_entropy: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    def divergence(p: Distribution, q: Distribution) -> Tensor:
        (low, high), (floor, ceiling) = (
            (getattr(x, "lower_bound", -math.inf), getattr(x, "upper_bound", math.inf))
            for x in (p.support, q.support)
        )
        result, outside = cross_entropy(p, q) - p.entropy(), (low < floor) | (high > ceiling)
        return flow.where(outside, math.inf, result) if isinstance(outside, Tensor) else result

    return divergence


for _p, (_q, (_cross_entropy, _within)) in itertools.product(_ON_LINE, _CROSS_ENTROPIES.items()):
    if (_p, _q) != (Normal, Normal):
        register_kl(_p, _q)(_by_cross_entropy(_cross_entropy) if _p in _within else _infinite)
