"""Distributions that are made of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rillflow as flow
from rillflow._core.annotations import Tensor
from rillflow._core.checks import as_int, describe
from rillflow.distributions import constraints
from rillflow.distributions._base import Distribution, Parametric, Sizes
from rillflow.distributions._categorical import Categorical
from rillflow.distributions._parameters import _sum_rightmost
from rillflow.distributions._transform import ComposeTransform, Transform, widened


class _Compound(Parametric):
    arg_constraints: dict[str, Any] = {}

    def _check_type(self, name: str, value: object, expected: type = Distribution) -> None:
        if not isinstance(value, expected):
            raise self._refusal(f"{name} must be a {expected.__name__}, not {describe(value)}")


class Independent(_Compound):
    """Takes the last dimensions of a distribution's batch to be part of each event.

    >>> normal = flow.distributions.Normal(flow.zeros(4, 3), 1.0)
    >>> flow.distributions.Independent(normal, 1).log_prob(normal.sample()).shape
    rillflow.Size([4])
    """

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        self._check_type("base_distribution", base_distribution)
        batch, event = base_distribution.batch_shape, base_distribution.event_shape
        count = as_int("Independent: reinterpreted_batch_ndims", reinterpreted_batch_ndims)
        if not 0 <= count <= len(batch):
            raise self._refusal(
                f"reinterpreted_batch_ndims must be from 0 to {len(batch)}, got {count}"
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        kept = len(batch) - count
        super().__init__(batch[:kept], batch[kept:] + event, validate_args)

    has_rsample = property(lambda self: self.base_dist.has_rsample)

    @property
    def has_enumerate_support(self) -> bool:
        return self.base_dist.has_enumerate_support and not self.reinterpreted_batch_ndims

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return widened(self.base_dist.support, self.reinterpreted_batch_ndims)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumerate_support over several dimensions")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"


class MixtureSameFamily(_Compound):
    """A `Categorical` chooses among the components: the last dimension of another's batch."""

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        self._check_type("mixture_distribution", mixture_distribution, Categorical)
        self._check_type("component_distribution", component_distribution)
        weights, components = mixture_distribution.param_shape, component_distribution.batch_shape
        pairs = zip(weights[::-1], components[::-1], strict=False)
        if weights[-1:] != components[-1:] or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise self._refusal(
                f"the weights' shape {tuple(weights)} must broadcast with the components' batch "
                f"shape, and end in the same size; got {tuple(components)}"
            )
        shape = flow.broadcast_shapes(weights, components)
        if components != shape:
            component_distribution = component_distribution.expand(shape)
        self.mixture_distribution = mixture_distribution
        self.component_distribution = component_distribution
        super().__init__(shape[:-1], component_distribution.event_shape, validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

    @property
    def _axis(self) -> int:
        """The axis of the components, in a batch of their values."""
        return -1 - len(self.event_shape)

    def _averaged(self, values: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs[(..., *[None] * len(self.event_shape))]
        return (weights * values).sum(self._axis)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self.component_distribution.mean - self.mean.unsqueeze(self._axis)
        return self._averaged(self.component_distribution.variance + offsets.square())

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        choices = self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)
        candidates = self.component_distribution.sample(sample_shape)
        positions = choices[(..., *[None] * -self._axis)]
        return candidates.take_along_dim(positions, self._axis).squeeze(self._axis)

    def log_prob(self, value: Tensor) -> Tensor:
        parts = self.component_distribution.log_prob(self._checked(value).unsqueeze(self._axis))
        return (parts + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        parts = self.component_distribution.cdf(self._as_tensor(value).unsqueeze(self._axis))
        return (parts * self.mixture_distribution.probs).sum(-1)

    def __repr__(self) -> str:
        parts = f"{self.mixture_distribution},\n  {self.component_distribution}"
        return f"{type(self).__name__}(\n  {parts})"


class TransformedDistribution(_Compound):
    """The distribution of another's values, after they pass through the `transforms` in turn.

    >>> D = flow.distributions
    >>> squashed = D.TransformedDistribution(D.Normal(0.0, 1.0), D.TanhTransform())
    >>> squashed.cdf(flow.tensor(0.0))
    tensor(0.5000)
    """

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self._check_type("base_distribution", base := base_distribution)
        self.transforms: list[Any] = (
            list(transforms) if isinstance(transforms, list | tuple) else [transforms]
        )
        for transform in self.transforms:
            self._check_type("each of transforms", transform, Transform)
        whole = ComposeTransform(self.transforms)
        taken, shape = whole.domain.event_dim, base.batch_shape + base.event_shape
        if len(shape) < taken:
            raise self._refusal(
                f"the transforms take {taken} dimensions, but base_distribution's values have "
                f"shape {tuple(shape)}"
            )
        result = whole.forward_shape(shape)
        needed, spare = whole.inverse_shape(result), len(base.event_shape) - taken
        if tuple(needed) != shape:  # The transforms' parameters have a larger batch.
            base = base.expand(needed[: len(needed) - len(base.event_shape)])
        self.base_dist: Any = Independent(base, -spare) if spare < 0 else base
        cut = len(result) - whole.codomain.event_dim - max(spare, 0)
        super().__init__(result[:cut], result[cut:], validate_args)

    has_rsample = property(lambda self: self.base_dist.has_rsample)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        if not self.transforms:
            return self.base_dist.support
        codomain = self.transforms[-1].codomain
        return widened(codomain, len(self.event_shape) - codomain.event_dim)

    def _forward(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def _flipped(self, levels: Tensor) -> Tensor:
        """Turn a cumulative probability p into 1 - p where the transforms are decreasing."""
        sign = ComposeTransform(self.transforms).sign
        if isinstance(sign, Tensor):
            return flow.where(sign < 0, 1 - levels, levels)
        return 1 - levels if sign < 0 else levels

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        with flow.no_grad():
            return self._forward(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self._forward(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        y, rank = self._checked(value), len(self.event_shape)
        stretches = []
        for transform in reversed(self.transforms):
            x, spare = transform.inv(y), rank - transform.codomain.event_dim
            stretches.append(_sum_rightmost(transform.log_abs_det_jacobian(x, y), spare))
            y, rank = x, spare + transform.domain.event_dim
        base = _sum_rightmost(self.base_dist.log_prob(y), rank - len(self.base_dist.event_shape))
        return base - sum(stretches)

    def cdf(self, value: Tensor) -> Tensor:
        x = ComposeTransform(self.transforms).inv(self._as_tensor(value))
        return self._flipped(self.base_dist.cdf(x))

    def icdf(self, value: Tensor) -> Tensor:
        return self._forward(self.base_dist.icdf(self._flipped(self._as_tensor(value))))
