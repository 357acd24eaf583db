"""Named distributions that are transforms of others."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import rillflow as flow
from rillflow._core.annotations import Operand, Tensor
from rillflow.distributions import constraints, transforms
from rillflow.distributions._base import Sizes
from rillflow.distributions._compound import TransformedDistribution
from rillflow.distributions._gamma import Gamma
from rillflow.distributions._location_scale import Cauchy, Normal
from rillflow.distributions._parameters import open_uniform, softplus
from rillflow.distributions._probs_or_logits import BinaryProbsOrLogits, CategoricalProbsOrLogits


def _of_base(name: str) -> Any:
    return property(lambda self: getattr(self.base_dist, name), doc="That of `base_dist`.")


class _Derived(TransformedDistribution):
    def _derive(
        self, base: Any, transform: transforms.Transform, validate_args: bool | None, *args: Any
    ) -> None:
        """Build the base distribution. It checks the parameters, under this class's name."""
        inner = self._reporting(lambda: base(*args, validate_args=validate_args))
        super().__init__(inner, transform, validate_args=False)
        self._validate_args = inner._validate_args


class LogNormal(_Derived):
    """The distribution of a variable whose logarithm is `Normal(loc, scale)`."""

    arg_constraints = Normal.arg_constraints
    support = constraints.positive
    has_rsample = True
    loc, scale = _of_base("loc"), _of_base("scale")

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self._derive(Normal, transforms.ExpTransform(), validate_args, loc, scale)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class LogisticNormal(_Derived):
    """Rows of `Normal(loc, scale)` variables, broken like a stick into rows one element longer."""

    arg_constraints = Normal.arg_constraints
    support = constraints.simplex
    has_rsample = True
    loc = property(lambda self: self.base_dist.base_dist.loc, doc="The normal's mean.")
    scale = property(lambda self: self.base_dist.base_dist.scale, doc="The normal's deviation.")

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        def rows(validate_args: bool | None) -> Normal:
            normal = Normal(loc, scale, validate_args)
            return normal if normal.batch_shape else normal.expand((1,))

        self._derive(rows, transforms.StickBreakingTransform(), validate_args)


class _Folded(_Derived):
    """The magnitude of a variable that is symmetric about 0."""

    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    scale = _of_base("scale")
    _whole: ClassVar[type]

    def __init__(self, scale: Operand, validate_args: bool | None = None) -> None:
        self._derive(self._whole, transforms.AbsTransform(), validate_args, 0, scale)

    @property
    def mode(self) -> Tensor:
        return flow.zeros_like(self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        x = self._checked(value)
        return flow.where(x < 0, -math.inf, self.base_dist.log_prob(x) + math.log(2))

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The magnitude of a `Normal(0, scale)` variable."""

    _whole = Normal

    @property
    def mean(self) -> Tensor:
        return self.scale * math.sqrt(2 / math.pi)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * (1 - 2 / math.pi)


class HalfCauchy(_Folded):
    """The magnitude of a `Cauchy(0, scale)` variable."""

    _whole = Cauchy

    @property
    def mean(self) -> Tensor:
        return flow.full_like(self.scale, math.inf)

    variance = mean


class InverseGamma(_Derived):
    """The reciprocal of a `Gamma(concentration, rate)` variable."""

    arg_constraints = Gamma.arg_constraints
    support = constraints.positive
    has_rsample = True
    concentration, rate = _of_base("concentration"), _of_base("rate")

    def __init__(
        self, concentration: Operand, rate: Operand, validate_args: bool | None = None
    ) -> None:
        self._derive(Gamma, transforms.PowerTransform(-1.0), validate_args, concentration, rate)

    @property
    def mean(self) -> Tensor:
        return self.rate / (self.concentration - 1).clamp_min(0)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        return self.mean.square() / (self.concentration - 2).clamp_min(0)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - 2 * (self.concentration.digamma() - self.rate.log())


class LogitRelaxedBernoulli(BinaryProbsOrLogits):
    """The logit of a `RelaxedBernoulli` variable, which does not round to the ends of its range."""

    support = constraints.real
    has_rsample = True

    def __init__(
        self,
        temperature: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = _temperature(self, temperature)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        noise = open_uniform(self._extended_shape(sample_shape), self.logits).logit()
        return (self.logits + noise.to(self.logits.dtype)) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self._checked(value) * self.temperature - self.logits
        return self.temperature.log() - softplus(noise) - softplus(-noise)


class ExpRelaxedCategorical(CategoricalProbsOrLogits):
    """The logarithm of a `RelaxedOneHotCategorical` variable, which does not underflow."""

    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        temperature: Operand,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = _temperature(self, temperature)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        noise = -(-open_uniform(self._extended_shape(sample_shape), self.logits).log()).log()
        return ((self.logits + noise.to(self.logits.dtype)) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        shares = (self.logits - self._checked(value) * self.temperature).log_softmax(-1).sum(-1)
        size = self._num_events
        return shares + (size - 1) * self.temperature.log() + math.lgamma(size)


def _temperature(owner: BinaryProbsOrLogits | CategoricalProbsOrLogits, value: Operand) -> Tensor:
    temperature = value if isinstance(value, Tensor) else owner._param.new_tensor(value)
    if owner._validate_args:
        owner._require("temperature", temperature, constraints.positive)
    return temperature


class _Relaxed(_Derived):
    has_rsample = True
    temperature, probs, logits = map(_of_base, ["temperature", "probs", "logits"])
    _inner: ClassVar[type]
    _transform: ClassVar[type[transforms.Transform]]

    def __init__(
        self,
        temperature: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._derive(self._inner, self._transform(), validate_args, temperature, probs, logits)


class RelaxedBernoulli(_Relaxed):
    """A differentiable `Bernoulli`: values lie nearer to 0 and 1 as `temperature` falls."""

    arg_constraints = BinaryProbsOrLogits.arg_constraints
    support = constraints.unit_interval
    _inner, _transform = LogitRelaxedBernoulli, transforms.SigmoidTransform


class RelaxedOneHotCategorical(_Relaxed):
    """A differentiable `OneHotCategorical`, the Gumbel-softmax: sharper as `temperature` falls."""

    arg_constraints = CategoricalProbsOrLogits.arg_constraints
    support = constraints.simplex
    _inner, _transform = ExpRelaxedCategorical, transforms.ExpTransform
