"""Distributions over the real line that are a standard one, stretched and shifted."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import rillflow as flow
from rillflow._core.annotations import Operand, Size, Tensor
from rillflow._ops.random.variates import log_gamma_values
from rillflow.distributions import constraints
from rillflow.distributions._base import ExponentialFamily, Parametric, Sizes
from rillflow.distributions._gamma import log_beta
from rillflow.distributions._parameters import (
    _standard_normal,
    euler_constant,
    follows_pytorch,
    open_uniform,
)

LOG_TAU = math.log(math.tau)


class _LocationScale(Parametric):
    """A subclass describes the standard distribution, whose mode is 0, in its private members."""

    arg_constraints: dict[str, Any] = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    loc: Tensor
    scale: Tensor

    _variance: ClassVar[Any]
    _entropy: ClassVar[Any]

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self._define(validate_args, loc=loc, scale=scale)

    def _log_density(self, z: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def _cdf(self, z: Tensor) -> Tensor:
        raise self._lacks("cdf")

    def _quantile(self, level: Tensor) -> Tensor:
        raise self._lacks("icdf")

    def _noise(self, shape: Size) -> Tensor:
        return self._quantile(open_uniform(shape, self.loc)).to(self.loc.dtype)

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self._variance

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        if not self.loc.is_floating_point():
            reason = f"to sample, loc must be floating-point, got {self.loc.dtype}"
            raise self._refusal(reason, RuntimeError)
        return self.loc + self.scale * self._noise(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density(self._standardized(value)) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._cdf(self._standardized(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._quantile(self._as_tensor(value))

    def entropy(self) -> Tensor:
        return self.scale.log() + self._entropy


class Normal(_LocationScale, ExponentialFamily):
    """The Gaussian distribution with the mean `loc` and the standard deviation `scale`.

    >>> flow.distributions.Normal(0.0, 1.0).cdf(flow.tensor([0.0, 1.96]))
    tensor([0.5000, 0.9750])
    """

    _variance, _entropy = 1.0, (1 + LOG_TAU) / 2

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _log_density(self, z: Tensor) -> Tensor:
        return -0.5 * (z.square() + LOG_TAU)

    def _cdf(self, z: Tensor) -> Tensor:
        return flow.special.ndtr(z)

    def _quantile(self, level: Tensor) -> Tensor:
        return flow.special.ndtri(level)

    def _noise(self, shape: Size) -> Tensor:
        return _standard_normal(shape, self.loc.dtype, self.loc.device)


class Laplace(_LocationScale):
    """The distribution whose density falls by a factor of e for each `scale` away from `loc`."""

    _variance, _entropy = 2.0, 1 + math.log(2)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z.abs() - math.log(2)

    def _cdf(self, z: Tensor) -> Tensor:
        below = z < 0
        tail = flow.where(below, z, -z).exp() / 2
        return flow.where(below, tail, 1 - tail)

    def _quantile(self, level: Tensor) -> Tensor:
        below = level < 0.5
        z = (2 * flow.where(below, level, 1 - level)).log()
        return flow.where(below, z, -z)


class Cauchy(_LocationScale):
    """The distribution of a ratio of normal variables. Half of it is within `scale` of `loc`."""

    _entropy = math.log(4 * math.pi)

    @property
    def mean(self) -> Tensor:
        return flow.full_like(self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        return flow.full_like(self.loc, math.inf)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z.square().log1p() - math.log(math.pi)

    def _cdf(self, z: Tensor) -> Tensor:
        return z.atan() / math.pi + 0.5

    def _quantile(self, level: Tensor) -> Tensor:
        return (math.pi * (level - 0.5)).tan()

    def _noise(self, shape: Size) -> Tensor:
        if follows_pytorch(self.loc):
            return self.loc.new_empty(shape).cauchy_()
        return super()._noise(shape)


class Gumbel(_LocationScale):
    """The limiting distribution of the largest of many draws with exponential tails."""

    _variance, _entropy = math.pi**2 / 6, 1 + euler_constant

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * euler_constant

    def _log_density(self, z: Tensor) -> Tensor:
        return -z - (-z).exp()

    def _cdf(self, z: Tensor) -> Tensor:
        return (-(-z).exp()).exp()

    def _quantile(self, level: Tensor) -> Tensor:
        return -(-level.log()).log()


class StudentT(_LocationScale):
    """Student's t distribution with `df` degrees of freedom."""

    arg_constraints = {"df": constraints.positive, **_LocationScale.arg_constraints}
    df: Tensor

    def __init__(
        self,
        df: Operand,
        loc: Operand = 0.0,
        scale: Operand = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self._define(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        df = self.df.masked_fill(self.df <= 2, 3)
        finite = self.scale.square() * df / (df - 2)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    def _log_area(self) -> Tensor:
        return self.df.log() / 2 + log_beta(self.df / 2, self.df.new_tensor(0.5))

    @property
    def _entropy(self) -> Tensor:
        power = (self.df + 1) / 2
        return power * (power.digamma() - (self.df / 2).digamma()) + self._log_area()

    def _log_density(self, z: Tensor) -> Tensor:
        return -(self.df + 1) / 2 * (z.square() / self.df).log1p() - self._log_area()

    def _noise(self, shape: Size) -> Tensor:
        half = self.df.expand(shape) / 2
        early = _standard_normal(shape, half.dtype, half.device) if follows_pytorch(half) else None
        spread = ((half.log() - log_gamma_values(half)) / 2).exp().to(half.dtype)
        normal = _standard_normal(shape, half.dtype, half.device) if early is None else early
        return normal * spread
