"""The uniform distributions on a circle and on the unit interval, tilted by an exponential."""

from __future__ import annotations

import math
from collections.abc import Callable

import rillflow as flow
from rillflow._core.annotations import Operand, Tensor
from rillflow.distributions import constraints
from rillflow.distributions._base import ExponentialFamily, Parametric, Sizes
from rillflow.distributions._parameters import open_uniform
from rillflow.distributions._probs_or_logits import BinaryProbsOrLogits

_PROPOSALS = 32  # Each is accepted with a probability above 0.65.


class VonMises(Parametric):
    """Angles, with a density in proportion to `exp(concentration * cos(x - loc))`.

    Samples lie from -π to π, and `variance` is the circular one.
    """

    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    loc: Tensor
    concentration: Tensor

    def __init__(
        self, loc: Operand, concentration: Operand, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, loc=loc, concentration=concentration)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return 1 - flow.special.i1e(self.concentration) / flow.special.i0e(self.concentration)

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        """By Best and Fisher's rejection, in a fixed number of rounds so that no value is read."""
        shape, k = self._extended_shape(sample_shape), self.concentration.detach().double()
        r = (1 + (1 + 4 * k.square()).sqrt()) / (2 * k)
        angles = k.new_zeros(shape)
        for _ in range(_PROPOSALS):
            turn = math.pi * (2 * open_uniform(shape, k) - 1)
            cosine = (1 + r * (z := turn.cos())) / (r + z)
            accepted = open_uniform(shape, k) <= (c := k * (r - cosine)) * (1 - c).exp()
            angles = flow.where(accepted, cosine.clamp(-1, 1).acos().copysign(turn), angles)
        return ((angles + self.loc.detach() + math.pi) % math.tau - math.pi).to(self.loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        k = self.concentration
        tilt = -2 * k * ((self._checked(value) - self.loc) / 2).sin().square()
        return tilt - (math.tau * flow.special.i0e(k)).log()


class ContinuousBernoulli(BinaryProbsOrLogits, ExponentialFamily):
    """Numbers from 0 to 1, with a density in proportion to `exp(logits * x)`.

    Where `probs` is between the `lims`, the formulas approach 0/0, so their series are used.
    """

    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        probs: Operand | None = None,
        logits: Operand | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._lims = lims
        super().__init__(probs, logits, validate_args)

    def _piecewise(
        self, formula: Callable[[Tensor], Tensor], series: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """A formula or its series, of the logits. Formulas cancel past `lims`, so in float64."""
        t, near = self.logits.double(), (self.probs > self._lims[0]) & (self.probs <= self._lims[1])
        values = flow.where(near, series(t * near), formula(t.masked_fill(near, 1)))
        return values.to(self.logits.dtype)

    def _log_area(self) -> Tensor:
        return self._piecewise(
            lambda t: t.relu() + (-(-t.abs()).expm1() / t.abs()).log(),
            lambda t: t / 2 + t**2 / 24 - t**4 / 2880,
        )

    @property
    def mean(self) -> Tensor:
        return self._piecewise(
            lambda t: 0.5 + 0.5 / (t / 2).tanh() - 1 / t, lambda t: 0.5 + t / 12 - t**3 / 720
        )

    @property
    def variance(self) -> Tensor:
        return self._piecewise(
            lambda t: t**-2 - (2 * (t / 2).sinh()) ** -2, lambda t: 1 / 12 - t**2 / 240
        )

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self._param))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits * self._checked(value) - self._log_area()

    def cdf(self, value: Tensor) -> Tensor:
        x = self._checked(value).clamp(0, 1)
        return self._piecewise(
            lambda t: (t.relu() * (x - 1)).exp() * (-t.abs() * x).expm1() / (-t.abs()).expm1(),
            lambda t: x + t * x * (x - 1) * (6 + t * (2 * x - 1)) / 12,
        )

    def icdf(self, value: Tensor) -> Tensor:
        u = self._as_tensor(value).double()

        def formula(t: Tensor) -> Tensor:  # Mirrored where the exponential could overflow.
            x = (flow.where(t > 0, 1 - u, u) * (-t.abs()).expm1()).log1p() / -t.abs()
            return flow.where(t > 0, 1 - x, x)

        return self._piecewise(formula, lambda t: u + t * u * (1 - u) * (3 + t * (1 - 2 * u)) / 6)

    def entropy(self) -> Tensor:
        return self._log_area() - self.logits * self.mean
