"""Distributions on part of the real line whose quantiles have a closed form."""

from __future__ import annotations

import math
from typing import Any

import rillflow as flow
from rillflow._core.annotations import Operand, Tensor
from rillflow.distributions import constraints
from rillflow.distributions._base import ExponentialFamily, Parametric, Sizes
from rillflow.distributions._gamma import log_beta
from rillflow.distributions._parameters import euler_constant, follows_pytorch, open_uniform


class _Invertible(Parametric):
    has_rsample = True

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        like = getattr(self, next(iter(self.arg_constraints)))
        shape = self._extended_shape(sample_shape)
        draw = self._as_pytorch if follows_pytorch(like) else self._by_inversion
        return draw(shape, like).to(flow.result_type(like, 1.0))

    def _by_inversion(self, shape: Sizes, like: Tensor) -> Tensor:
        return self.icdf(open_uniform(shape, like))

    def _as_pytorch(self, shape: Sizes, like: Tensor) -> Tensor:
        """Sample as PyTorch does, whose exponential draws start from float64 uniforms."""
        return self.icdf(open_uniform(shape, like.double()))

    def _log_rest(self, level: Tensor) -> Tensor:
        return (-self._as_tensor(level)).log1p()


class Uniform(_Invertible):
    """All values from `low` up to, but without, `high` are equally likely.

    >>> flow.distributions.Uniform(1.0, 5.0).icdf(flow.tensor([0.25, 0.5]))
    tensor([2., 3.])
    """

    low: Tensor
    high: Tensor
    _as_pytorch = _Invertible._by_inversion

    def __init__(self, low: Operand, high: Operand, validate_args: bool | None = None) -> None:
        self._define(validate_args, low=low, high=high)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return flow.full_like(self.mean, math.nan)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        values = super().rsample(sample_shape)
        plain, low, high = values.detach(), self.low.detach(), self.high.detach()
        # Rounding can reach `high`, where the density is 0.
        last = high.to(values.dtype).nextafter(low.to(values.dtype))
        return values + flow.where(plain == high, last - plain, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        inside = (self._checked(value) >= self.low) & (value < self.high)
        return flow.where(inside, -self.entropy(), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Exponential(_Invertible, ExponentialFamily):
    """The wait for the first of independent arrivals, which come at the given `rate`."""

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    rate: Tensor

    def __init__(self, rate: Operand, validate_args: bool | None = None) -> None:
        self._define(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    stddev = mean

    @property
    def mode(self) -> Tensor:
        return flow.zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.mean.square()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -self._log_rest(value) / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Weibull(_Invertible):
    """The distribution of x, if `(x / scale) ** concentration` is exponential of rate 1."""

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive
    scale: Tensor
    concentration: Tensor

    def __init__(
        self, scale: Operand, concentration: Operand, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, scale=scale, concentration=concentration)

    def _moment(self, power: int) -> Tensor:
        return self.scale**power * (1 + power / self.concentration).lgamma().exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - 1 / self.concentration) ** (1 / self.concentration)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self._moment(1).square()

    def log_prob(self, value: Tensor) -> Tensor:
        z, k = self._checked(value) / self.scale, self.concentration
        return (k / self.scale).log() + (k - 1).xlogy(z) - z**k

    def cdf(self, value: Tensor) -> Tensor:
        return -(-((self._checked(value) / self.scale) ** self.concentration)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (-self._log_rest(value)) ** (1 / self.concentration)

    def entropy(self) -> Tensor:
        k = self.concentration
        return euler_constant * (1 - 1 / k) + (self.scale / k).log() + 1


class Pareto(_Invertible):
    """The power law: a draw exceeds x with the probability `(scale / x) ** alpha`."""

    arg_constraints = {"alpha": constraints.positive, "scale": constraints.positive}
    scale: Tensor
    alpha: Tensor

    def __init__(self, scale: Operand, alpha: Operand, validate_args: bool | None = None) -> None:
        self._define(validate_args, scale=scale, alpha=alpha)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        return self.scale * self.alpha / (self.alpha - 1).clamp_min(0)

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.mean.square() / (self.alpha * (self.alpha - 2).clamp_min(0))

    def _log_survival(self, value: Tensor) -> Tensor:
        return self.alpha * (self.scale / self._checked(value)).log()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_survival(value) + (self.alpha / value).log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self._log_survival(value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (-self._log_rest(value) / self.alpha).exp()

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 / self.alpha + 1


class Kumaraswamy(_Invertible):
    """Much like `Beta`: `1 - cdf(x)` is `(1 - x ** concentration1) ** concentration0`."""

    arg_constraints = dict.fromkeys(["concentration1", "concentration0"], constraints.positive)
    support = constraints.unit_interval
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Operand, concentration0: Operand, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, concentration1=concentration1, concentration0=concentration0)

    def _moment(self, power: int) -> Tensor:
        b = self.concentration0
        return b * log_beta(1 + power / self.concentration1, b).exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return (((a - 1) / (a * b - 1)) ** (1 / a)).masked_fill((a < 1) | (b < 1), math.nan)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self._moment(1).square()

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, x = self.concentration1, self.concentration0, self._checked(value)
        return (a * b).log() + (a - 1).xlogy(x) + flow.special.xlog1py(b - 1, -(x**a))

    def cdf(self, value: Tensor) -> Tensor:
        rest = (-(self._checked(value) ** self.concentration1)).log1p()
        return -(self.concentration0 * rest).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return (-(self._log_rest(value) / self.concentration0).expm1()) ** (1 / self.concentration1)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        harmonic = (b + 1).digamma() + euler_constant
        return 1 - 1 / b + (1 - 1 / a) * harmonic - (a * b).log()

    def _as_pytorch(self, shape: Sizes, like: Tensor) -> Tensor:
        return self.icdf(1 - open_uniform(shape, like))
