"""The bases of the distributions that take either probabilities or logits."""

from __future__ import annotations

from typing import Any, ClassVar

import rillflow as flow
from rillflow._core.annotations import Operand, Size, Tensor
from rillflow.distributions import constraints
from rillflow.distributions._base import Parametric, Sizes
from rillflow.distributions._parameters import lazy_property, logits_to_probs, probs_to_logits


class ProbsOrLogits(Parametric):
    """A distribution that is given either `probs` or `logits`, and derives the other lazily."""

    _is_binary: ClassVar[bool]
    _is_logits: bool

    @lazy_property
    def probs(self) -> Tensor:
        """The probabilities."""
        return logits_to_probs(self.logits, self._is_binary)

    @lazy_property
    def logits(self) -> Tensor:
        """The logarithms of the probabilities or, where there are two outcomes, of the odds."""
        return probs_to_logits(self.probs, self._is_binary)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and of `logits`."""
        return self._param.shape

    @property
    def _param(self) -> Tensor:
        return self.logits if self._is_logits else self.probs

    def _chosen(self, probs: Operand | None, logits: Operand | None) -> tuple[str, Any]:
        self._is_logits = probs is None
        return self._only_one(probs=probs, logits=logits)


class BinaryProbsOrLogits(ProbsOrLogits):
    """A distribution that is built on trials with two outcomes."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    _is_binary = True

    def __init__(
        self,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._define(validate_args, **dict([self._chosen(probs, logits)]))


class CategoricalProbsOrLogits(ProbsOrLogits):
    """A distribution that is built on choices among the positions of the last dimension."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _is_binary = False
    _has_vector_events: ClassVar[bool] = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, x = self._chosen(probs, logits)
        self._check_rank(name, x, 1)
        normalized = x - x.logsumexp(-1, True) if self._is_logits else x / x.sum(-1, True)
        vars(self)[name], self._num_events = normalized, x.shape[-1]
        super().__init__(x.shape[:-1], x.shape[-1:] * self._has_vector_events, validate_args)

    def _choices(self, sample_shape: Sizes) -> Tensor:
        sizes = self._sizes("sample_shape", sample_shape)
        if not sizes.numel():
            return self._param.new_empty(sizes + self.batch_shape, dtype=flow.int64)
        rows = self.probs.reshape(self.batch_shape.numel(), self._num_events)
        return rows.multinomial(sizes.numel(), True).T.reshape(sizes + self.batch_shape)

    def _entropy_of_choice(self) -> Tensor:
        finite = self.logits.clamp_min(flow.finfo(self.logits.dtype).min)
        return -(self.probs * finite).sum(-1)
