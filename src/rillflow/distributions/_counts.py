"""Distributions of counts: of successes, of failures and of arrivals."""

from __future__ import annotations

import math

import rillflow as flow
from rillflow._core.annotations import Operand, Tensor
from rillflow._ops.random.variates import log_gamma_values
from rillflow.distributions import constraints
from rillflow.distributions._base import ExponentialFamily, Parametric, Sizes
from rillflow.distributions._parameters import open_uniform, softplus, weighted
from rillflow.distributions._probs_or_logits import BinaryProbsOrLogits


def _log_likelihood(logits: Tensor, successes: Tensor, failures: Tensor) -> Tensor:
    """The log-likelihood of one sequence of trials."""
    return -weighted(successes, softplus(-logits)) - weighted(failures, softplus(logits))


def _as_floats(counts: Tensor, like: Tensor) -> Tensor:
    is_integral = isinstance(counts, Tensor) and not counts.is_floating_point()  # Not fx's proxy.
    return counts.to(like.dtype) if is_integral else counts


class Bernoulli(BinaryProbsOrLogits, ExponentialFamily):
    """One with the probability `probs`, and otherwise zero.

    >>> flow.distributions.Bernoulli(flow.tensor([0.0, 1.0])).sample()
    tensor([0., 1.])
    """

    support = constraints.boolean
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        value = _as_floats(self._checked(value), self._param)
        return _log_likelihood(self.logits, value, 1 - value)

    def entropy(self) -> Tensor:
        return -_log_likelihood(self.logits, self.probs, 1 - self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._param.new_tensor([0, 1]), expand)


class Geometric(BinaryProbsOrLogits):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    def __init__(
        self,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._require("probs", self.probs, constraints.positive)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return flow.zeros_like(self._param)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        probs = self.probs.detach()
        levels = open_uniform(self._extended_shape(sample_shape), probs)
        return (levels.log() / (-probs).log1p()).floor().abs().to(probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        certain = (self._checked(value) == 0) & (self.probs == 1)
        return value * flow.where(certain, 0, -self.probs).log1p() + self.probs.log()

    def entropy(self) -> Tensor:
        return -_log_likelihood(self.logits, self.probs, 1 - self.probs) / self.probs


class _Trials(BinaryProbsOrLogits):
    total_count: Tensor

    def __init__(
        self,
        total_count: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._define(validate_args, **dict([self._chosen(probs, logits)]), total_count=total_count)
        self.total_count = self.total_count.to(self._param.dtype)


class Binomial(_Trials):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **_Trials.arg_constraints}
    has_enumerate_support = True

    def __init__(
        self,
        total_count: Operand = 1,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(total_count, probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return (self.mean + self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        counts = self.total_count.detach().expand(self._extended_shape(sample_shape))
        return flow.binomial(counts, self.probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        wins = _as_floats(self._checked(value), self._param)
        losses = self.total_count - wins
        orderings = (self.total_count + 1).lgamma() - (wins + 1).lgamma() - (losses + 1).lgamma()
        return orderings + _log_likelihood(self.logits, wins, losses)

    def entropy(self) -> Tensor:
        log_probs = self.log_prob(self.enumerate_support(expand=False))
        return -weighted(log_probs.exp(), log_probs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        low, high = map(int, self.total_count.detach().aminmax())
        if low != high:
            reason = f"to list the values, total_count must not vary, got {low} and {high}"
            raise self._refusal(reason, NotImplementedError)
        values = flow.arange(high + 1, dtype=self._param.dtype, device=self._param.device)
        return self._enumerated(values, expand)


class NegativeBinomial(_Trials):
    """The number of successes before `total_count` failures, which need not be a whole number."""

    arg_constraints = {
        "total_count": constraints.greater_than_eq(0),
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        counts = self.total_count.detach().expand(self._extended_shape(sample_shape))
        rates = (log_gamma_values(counts) + self.logits.detach()).exp()
        return flow.poisson(rates).to(counts.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        wins, losses = _as_floats(self._checked(value), self._param), self.total_count
        # The last trial is a failure, so it has no place to choose. There may be no trial at all.
        free = flow.where(wins + losses == 0, 1, losses)
        orderings = (wins + free).lgamma() - (wins + 1).lgamma() - free.lgamma()
        return orderings + _log_likelihood(self.logits, wins, losses)


class Poisson(Parametric, ExponentialFamily):
    """The number of independent arrivals in a time in which `rate` of them are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Tensor

    def __init__(self, rate: Operand, validate_args: bool | None = None) -> None:
        self._define(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.rate

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        return flow.poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        counts = _as_floats(self._checked(value), self.rate)
        return counts.xlogy(self.rate) - self.rate - (counts + 1).lgamma()
