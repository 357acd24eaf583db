"""What all distributions share: shapes, validation and expansion."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, ClassVar, Self, TypeAlias, cast

import rillflow as flow
from rillflow._core.annotations import Operand, Size, Tensor
from rillflow._core.batching import all_examples
from rillflow._core.checks import as_ints, check_not_negative, describe
from rillflow._core.dispatch.errors import named
from rillflow._core.spec import broadcast_shapes
from rillflow.distributions import constraints
from rillflow.distributions._parameters import (
    _is_tensor_like,
    _sum_rightmost,
    broadcast_all,
    lazy_property,
)

Sizes: TypeAlias = Sequence[int]


class Distribution:
    """A batch of probability distributions, of `batch_shape`, over tensors of `event_shape`.

    A subclass sets its parameters as attributes, lists their regions in `arg_constraints`, and
    then calls this constructor. Unless `validate_args` is false, parameters outside their regions
    and values outside `support` raise `ValueError`.
    """

    has_rsample: Any = False
    has_enumerate_support: Any = False
    _validate_args = __debug__

    def __init__(
        self, batch_shape: Sizes = (), event_shape: Sizes = (), validate_args: bool | None = None
    ) -> None:
        is_traced = _is_tensor_like(batch_shape) and not isinstance(batch_shape, Tensor)
        self._batch_shape = cast(Size, batch_shape) if is_traced else Size(batch_shape)
        self._event_shape = Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name, constraint in self._constraints().items():
                if self._is_set(name) and not constraints.is_dependent(constraint):
                    self._require(name, getattr(self, name), constraint)
        super().__init__()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Say whether distributions that were not given `validate_args` validate."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected a bool, got {describe(value)}")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one value of one distribution."""
        return self._event_shape

    @property
    def arg_constraints(self) -> dict[str, Any]:
        """The region of each parameter."""
        raise self._lacks("arg_constraints")

    @property
    def support(self) -> Any:
        """The region of the values."""
        raise self._lacks("support")

    @property
    def mean(self) -> Tensor:
        """The expected value; NaN if there is none."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element of a value."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return self.variance.sqrt()

    def expand(self, batch_shape: Sizes, _instance: Self | None = None) -> Self:
        """The same distributions, repeated to fill a larger batch. Parameters are not copied."""
        raise self._lacks("expand")

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        """Draws of the shape `sample_shape + batch_shape + event_shape`, without gradients."""
        with flow.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        """Like `sample`, but as a differentiable function of the parameters; see `has_rsample`."""
        raise self._lacks("rsample")

    def sample_n(self, n: int) -> Tensor:
        """A deprecated spelling of `sample((n,))`."""
        warnings.warn("sample_n(n) is deprecated; use sample((n,))", FutureWarning, stacklevel=2)
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability, at each value."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw that is at most `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All values, along a new first dimension. With `expand`, repeated over the batch."""
        raise self._lacks("enumerate_support")

    def entropy(self) -> Tensor:
        """The entropy, in nats."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def __repr__(self) -> str:
        given = {name: getattr(self, name) for name in self._constraints() if self._is_set(name)}
        shown = (
            f"{name}: {x.shape if isinstance(x, Tensor) and x.numel() != 1 else x}"
            for name, x in given.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    # Subclasses that were written for PyTorch call the next three.

    def _extended_shape(self, sample_shape: Sizes = ()) -> Size:
        return self._sizes("sample_shape", sample_shape) + self._batch_shape + self._event_shape

    def _get_checked_instance(self, cls: type, _instance: Self | None = None) -> Self:
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise self._lacks(f"expand, and has another constructor than {cls.__name__}")
        return self.__new__(type(self)) if _instance is None else _instance

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise self._refusal(f"a value must be a tensor, not {describe(value)}")
        shape, event = tuple(value.shape), tuple(self._event_shape)
        pairs = zip(shape[::-1], (self._batch_shape + event)[::-1], strict=False)
        broadcasts = all(a == b or 1 in (a, b) for a, b in pairs)
        if not broadcasts or shape[len(shape) - len(event) :] != event:
            raise self._refusal(
                f"a value must broadcast with the batch shape {tuple(self._batch_shape)} and then "
                f"have the event shape {event}, got shape {shape}"
            )
        try:
            support = self.support
        except NotImplementedError:
            return
        self._require("a value", value, support)

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return self._as_tensor(value)

    def _as_tensor(self, value: Operand) -> Tensor:
        """Convert a number to a tensor of the parameters' dtype."""
        if _is_tensor_like(value):
            return cast(Tensor, value)
        if not isinstance(value, Number):
            raise self._refusal(f"a value must be a tensor, not {describe(value)}", TypeError)
        for part in vars(self).values():
            if isinstance(part, Distribution):
                return part._as_tensor(value)
            if isinstance(part, Tensor):
                return broadcast_all(part.new_zeros(()), value)[1]
        return broadcast_all(value)[0]

    def _is_set(self, name: str) -> bool:
        """Whether a parameter can be read without deriving it from another."""
        lazy = isinstance(getattr(type(self), name, None), lazy_property)
        return name in vars(self) or not lazy

    def _constraints(self) -> dict[str, Any]:
        try:
            return self.arg_constraints
        except NotImplementedError:
            return {}

    def _require(self, name: str, value: Any, constraint: constraints.Constraint) -> None:
        value = flow.as_tensor(value).detach()
        with flow.no_grad():
            valid = constraint.check(value)
        if not (valid.is_meta or valid.is_lazy or all_examples(valid).all()):
            if valid._spec.axes:
                raise self._refusal(f"{name} must be in {constraint} for each example of vmap")
            event = value.shape[value.ndim - constraint.event_dim :]
            fits = valid.ndim + len(event) >= value.ndim
            culprit = value.expand(valid.shape + event)[~valid][0] if fits else value
            raise self._refusal(f"{name} must be in {constraint}, got {culprit}")

    def _sizes(self, name: str, sizes: Sizes) -> Size:
        name = f"{type(self).__name__}: {name}"
        if not hasattr(sizes, "__iter__"):
            raise TypeError(f"{name} must be a sequence of integers, not {describe(sizes)}")
        check_not_negative(name, shape := as_ints(name, tuple(sizes)))
        return Size(shape)

    def _refusal(self, reason: str, error: type[Exception] = ValueError) -> Exception:
        return named(error(reason), type(self).__name__)

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {name}")


class ExponentialFamily(Distribution):
    """Distributions whose log-density is `<t(x), θ> - F(θ) + k(x)`.

    A subclass that gives θ as `_natural_params`, F as `_log_normalizer` and the mean of k as
    `_mean_carrier_measure` gets its entropy and its divergences from the gradient of F.
    """

    @property
    def _natural_params(self) -> Sequence[Tensor]:
        raise self._lacks("_natural_params, from which an entropy would follow")

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        raise self._lacks("_log_normalizer")

    @property
    def _mean_carrier_measure(self) -> Operand:
        raise self._lacks("_mean_carrier_measure")

    def _tangent(self, others: Sequence[Operand]) -> Tensor:
        """The tangent plane of F at this distribution's θ, evaluated at another θ."""
        recording = flow.is_grad_enabled()
        with flow.enable_grad():
            own = [
                x.clone() if x.requires_grad else x.clone().requires_grad_()
                for x in self._natural_params
            ]
            total = self._log_normalizer(*own)
            slopes = flow.autograd.grad(total.sum(), own, create_graph=recording)
        for slope, start, end in zip(slopes, own, others, strict=True):
            total = total + _sum_rightmost(slope * (end - start), len(self.event_shape))
        return total

    def entropy(self) -> Tensor:
        return self._tangent([0.0] * len(self._natural_params)) - self._mean_carrier_measure


class Parametric(Distribution):
    """A distribution that its parameters and inner distributions define, so that it can expand."""

    _also_batched: ClassVar[tuple[str, ...]] = ()
    """Attributes of the batch's shape that `arg_constraints` does not list."""

    def _define(self, validate_args: bool | None, **parameters: Operand) -> None:
        """Initialise a distribution over scalars from its parameters, which are broadcast."""
        tensors = self._reporting(broadcast_all, *parameters.values())
        vars(self).update(zip(parameters, tensors, strict=True))
        super().__init__(tensors[0].shape, (), validate_args)

    def _reporting(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except (RuntimeError, ValueError) as error:
            raise named(error, type(self).__name__) from None

    def _check_rank(self, name: str, x: object, rank: int) -> None:
        if not isinstance(x, Tensor):
            raise self._refusal(f"{name} must be a tensor, not {describe(x)}", TypeError)
        if x.ndim < rank:
            raise self._refusal(
                f"{name} must have {rank} or more dimensions, got shape {tuple(x.shape)}"
            )

    def _only_one(self, **options: Any) -> tuple[str, Any]:
        given = [(name, x) for name, x in options.items() if x is not None]
        if len(given) != 1:
            raise self._refusal(f"give exactly one of {', '.join(options)}; got {len(given)}")
        return given[0]

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        """A list of events, with the batch's dimensions after the first."""
        values = values.reshape(len(values), *[1] * len(self.batch_shape), *self.event_shape)
        return values.expand(self._extended_shape(values.shape[:1])) if expand else values

    def expand(self, batch_shape: Sizes, _instance: Self | None = None) -> Self:
        shape, rank = self._sizes("batch_shape", batch_shape), len(self._batch_shape)
        if self._reporting(broadcast_shapes, self._batch_shape, shape) != shape:
            reason = f"the batch shape {tuple(self._batch_shape)} cannot expand to {tuple(shape)}"
            raise self._refusal(reason, RuntimeError)
        state = vars(self) | {"_batch_shape": shape}
        for name, part in vars(self).items():
            if isinstance(part, Distribution):
                state[name] = part.expand(shape + part.batch_shape[rank:])
            elif name in (*self._constraints(), *self._also_batched) and isinstance(part, Tensor):
                state[name] = part.expand(shape + part.shape[rank:])
        expanded = self._get_checked_instance(type(self), _instance)
        vars(expanded).update(state | vars(expanded))
        return expanded
