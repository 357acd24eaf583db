"""The gamma distribution, and those of ratios of gamma variables."""

from __future__ import annotations

import math
from typing import Any

import rillflow as flow
from rillflow._core.annotations import Operand, Tensor
from rillflow._ops.random.variates import _sample_dirichlet, clamped_by_rounding, log_gamma_values
from rillflow.distributions import constraints
from rillflow.distributions._base import ExponentialFamily, Parametric, Sizes
from rillflow.distributions._parameters import broadcast_all


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _positive(logarithms: Tensor, like: Tensor) -> Tensor:
    return clamped_by_rounding(logarithms.exp().to(like.dtype), flow.finfo(like.dtype).tiny)


class Gamma(Parametric, ExponentialFamily):
    """The density is in proportion to `x ** (concentration - 1) * exp(-rate * x)`.

    >>> flow.distributions.Gamma(6.0, 2.0).mean
    tensor(3.)
    """

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    concentration: Tensor
    rate: Tensor

    def __init__(
        self, concentration: Operand, rate: Operand, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, concentration=concentration, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return (self.concentration - 1).clamp_min(0) / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        a = self.concentration.expand(self._extended_shape(sample_shape))
        return _positive(self._reporting(log_gamma_values, a) - self.rate.double().log(), a)

    def log_prob(self, value: Tensor) -> Tensor:
        a, rate = self.concentration, self.rate
        x = self._checked(flow.as_tensor(value, dtype=rate.dtype, device=rate.device))
        return a.xlogy(rate) + (a - 1).xlogy(x) - rate * x - a.lgamma()

    def cdf(self, value: Tensor) -> Tensor:
        return self.concentration.igamma(self.rate * self._checked(value))

    def entropy(self) -> Tensor:
        a = self.concentration
        return a + a.lgamma() + (1 - a) * a.digamma() - self.rate.log()


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal variables."""

    arg_constraints = {"df": constraints.positive}
    _also_batched = ("concentration", "rate")

    def __init__(self, df: Operand, validate_args: bool | None = None) -> None:
        (self.df,) = self._reporting(broadcast_all, df)
        super().__init__(self.df / 2, 0.5, validate_args)


class Dirichlet(Parametric, ExponentialFamily):
    """Rows that sum to 1, with a density in proportion to `(x ** (concentration - 1)).prod(-1)`."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        self._check_rank("concentration", concentration, 1)
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, True)

    @property
    def mode(self) -> Tensor:
        # If all concentrations are below 1, every corner is a mode; take the first.
        first = flow.arange(self.event_shape[0], device=self.concentration.device) == 0
        excess = (self.concentration - 1).clamp_min(0)
        excess = excess + ((self.concentration < 1).all(-1, True) & first)
        return excess / excess.sum(-1, True)

    @property
    def variance(self) -> Tensor:
        total = self.concentration.sum(-1, True)
        return self.mean * (total - self.concentration) / (total * (total + 1))

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        rows = self.concentration.expand(self._extended_shape(sample_shape))
        return self._reporting(_sample_dirichlet, rows)

    def _log_area(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_logs(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, True).digamma()

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(self._checked(value)).sum(-1) - self._log_area()

    def entropy(self) -> Tensor:
        return self._log_area() - ((self.concentration - 1) * self._mean_logs()).sum(-1)


class Beta(Parametric, ExponentialFamily):
    """The first element of a `Dirichlet` row of two: `concentration1` draws it towards 1."""

    arg_constraints = dict.fromkeys(["concentration1", "concentration0"], constraints.positive)
    support = constraints.unit_interval
    has_rsample = True
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Operand, concentration0: Operand, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, concentration1=concentration1, concentration0=concentration0)

    @property
    def _dirichlet(self) -> Dirichlet:
        pairs = flow.stack([self.concentration1, self.concentration0], -1)
        return Dirichlet(pairs, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self._dirichlet.rsample(self._sizes("sample_shape", sample_shape))[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, x = self.concentration1, self.concentration0, self._checked(value)
        return (a - 1).xlogy(x) + flow.special.xlog1py(b - 1, -x) - log_beta(a, b)

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class FisherSnedecor(Parametric):
    """The F distribution: the ratio of two `Chi2` variables, each over its degrees of freedom."""

    arg_constraints: dict[str, Any] = {"df1": constraints.positive, "df2": constraints.positive}
    support = constraints.positive
    has_rsample = True
    df1: Tensor
    df2: Tensor

    def __init__(self, df1: Operand, df2: Operand, validate_args: bool | None = None) -> None:
        self._define(validate_args, df1=df1, df2=df2)

    @property
    def mean(self) -> Tensor:
        return self.df2 / (self.df2 - 2).masked_fill(self.df2 <= 2, math.nan)

    @property
    def mode(self) -> Tensor:
        peak = (self.df1 - 2) / self.df1 * self.df2 / (self.df2 + 2)
        return peak.masked_fill(self.df1 <= 2, math.nan)

    @property
    def variance(self) -> Tensor:
        excess = (self.df2 - 4).masked_fill(self.df2 <= 4, math.nan)
        return 2 * self.mean.square() * (self.df1 + self.df2 - 2) / (self.df1 * excess)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        top, bottom = (log_gamma_values(df.expand(shape) / 2) for df in (self.df1, self.df2))
        return _positive(top - bottom + (self.df2 / self.df1).log(), self.df1)

    def log_prob(self, value: Tensor) -> Tensor:
        a, b = self.df1 / 2, self.df2 / 2
        odds = self._checked(value) * a / b
        return (a - 1).xlogy(odds) - (a + b) * odds.log1p() + (a / b).log() - log_beta(a, b)
