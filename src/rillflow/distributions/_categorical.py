"""Categorical distributions, over the positions of the last dimension."""

from __future__ import annotations

import math

import rillflow as flow
from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_not_negative, describe
from rillflow.distributions import constraints
from rillflow.distributions._base import Sizes
from rillflow.distributions._counts import Binomial
from rillflow.distributions._parameters import weighted
from rillflow.distributions._probs_or_logits import CategoricalProbsOrLogits


def _picked(rows: Tensor, positions: Tensor) -> Tensor:
    """One element of each row, with the two batches broadcast."""
    shape = flow.broadcast_shapes(rows.shape[:-1], positions.shape)
    return rows.expand(*shape, -1).gather(-1, positions.expand(shape).unsqueeze(-1)).squeeze(-1)


class Categorical(CategoricalProbsOrLogits):
    """One position, drawn by `probs` or `logits`, which need not be normalised.

    >>> policy = flow.distributions.Categorical(flow.tensor([1.0, 3.0]))
    >>> policy.log_prob(flow.tensor([0, 1])).exp()
    tensor([0.2500, 0.7500])
    """

    has_enumerate_support = True
    _has_vector_events = False

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self.batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        return self._choices(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _picked(self.logits, self._checked(value).long())

    def entropy(self) -> Tensor:
        return self._entropy_of_choice()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(flow.arange(self._num_events, device=self._param.device), expand)


class OneHotCategorical(CategoricalProbsOrLogits):
    """Like `Categorical`, but a value is a row of zeros with a one at the chosen position."""

    support = constraints.one_hot
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._rows(self.probs.argmax(-1))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _rows(self, positions: Tensor) -> Tensor:
        return flow.nn.functional.one_hot(positions, self._num_events).to(self._param.dtype)

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        return self._rows(self._choices(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return _picked(self.logits, self._checked(value).max(-1)[1])

    def entropy(self) -> Tensor:
        return self._entropy_of_choice()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        positions = flow.arange(self._num_events, device=self._param.device)
        return self._enumerated(self._rows(positions), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """A `OneHotCategorical` whose `rsample` passes its gradient to `probs`, unchanged."""

    has_rsample = True

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(CategoricalProbsOrLogits):
    """How often each position comes up in `total_count` choices.

    `log_prob` takes the number of choices from each value, which may be less than `total_count`.
    """

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            reason = f"total_count must be one integer, not {describe(total_count)}"
            raise self._refusal(reason, NotImplementedError)
        check_not_negative("Multinomial: total_count", total_count, ValueError)
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        choices = self._choices((self.total_count, *sample_shape)).movedim(0, -1)
        counts = choices.new_zeros(shape).scatter_add(-1, choices, flow.ones_like(choices))
        return counts.to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._checked(value).to(flow.result_type(value, self.logits))
        orderings = (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
        return orderings + weighted(counts, self.logits).sum(-1)

    def entropy(self) -> Tensor:
        marginals = Binomial(self.total_count, self.probs, validate_args=False)
        counts = marginals.enumerate_support(expand=False)
        log_factorials = (marginals.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        orderings = math.lgamma(self.total_count + 1) - log_factorials
        return self.total_count * self._entropy_of_choice() - orderings
