"""Invertible functions between regions, for changes of variable.

>>> sigmoid = flow.distributions.SigmoidTransform()
>>> sigmoid.inv(flow.tensor([0.5]))
tensor([0.])
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar  # noqa: F401 - For `get_type_hints(Transform)`.

import rillflow as flow
from rillflow._core.annotations import Operand, Size, Tensor
from rillflow.distributions import constraints
from rillflow.distributions._base import Distribution
from rillflow.distributions._parameters import (
    _sum_rightmost,
    softplus,
    triangle_side,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)
from rillflow.distributions._transform import (
    CatTransform,
    ComposeTransform,
    IndependentTransform,
    StackTransform,
    Transform,
    _InverseTransform,  # noqa: F401 - Libraries import it from here.
    widened,
)

__all__ = [
    "AbsTransform", "AffineTransform", "CatTransform", "ComposeTransform", "CorrCholeskyTransform",
    "CumulativeDistributionTransform", "ExpTransform", "IndependentTransform",
    "LowerCholeskyTransform", "PositiveDefiniteTransform", "PowerTransform", "ReshapeTransform",
    "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "StackTransform",
    "StickBreakingTransform", "TanhTransform", "Transform", "identity_transform",
]  # fmt: skip

identity_transform = ComposeTransform([])


def _inside_unit(y: Tensor) -> Tensor:
    limits = flow.finfo(y.dtype)
    return y.clamp(limits.tiny, 1 - limits.eps)


def _sign(x: Operand) -> Any:
    return x.sign() if isinstance(x, Tensor) else (x.real > 0) - (x.real < 0)


def _last(transform: Transform, shape: Sequence[int], count: int) -> tuple[Size, Size]:
    """Split a shape into its leading dimensions and its last ones."""
    if len(shape) < count:
        raise ValueError(f"{transform} needs {count} or more dimensions, got shape {tuple(shape)}")
    return Size(shape[: len(shape) - count]), Size(shape[len(shape) - count :])


class _Increasing(Transform):
    domain = constraints.real
    bijective, sign, _settings = True, 1, ()


class ExpTransform(_Increasing):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Increasing):
    """`sigmoid(x)`, kept from rounding to 0 or 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside_unit(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _inside_unit(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(x) - softplus(-x)


class SoftplusTransform(_Increasing):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(-x)


def _log_tanh_slope(x: Tensor) -> Tensor:
    return math.log(4) - softplus(2 * x) - softplus(-2 * x)


class TanhTransform(_Increasing):
    """`tanh(x)`. It rounds to ±1 early, so give it `cache_size=1` to score its own results."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _log_tanh_slope(x)


class AbsTransform(Transform):
    """`abs(x)`. Its `inv` gives the positive one of the two answers."""

    domain, codomain, _settings = constraints.real, constraints.positive, ()

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _Broadcasting(Transform):
    bijective = True

    def forward_shape(self, shape: Sequence[int]) -> Size:
        settings = (getattr(self, name) for name in self._settings or ())
        return flow.broadcast_shapes(shape, *(x.shape for x in settings if isinstance(x, Tensor)))

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """`x ** exponent`, for positive x."""

    domain = codomain = constraints.positive
    _settings = ("exponent",)

    def __init__(self, exponent: Operand, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = exponent

    sign = property(lambda self: _sign(self.exponent))

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (y / x * self.exponent).abs().log()


class AffineTransform(_Broadcasting):
    """`loc + scale * x`, element by element, on events of `event_dim` dimensions."""

    _settings = ("loc", "scale", "event_dim")

    def __init__(
        self, loc: Operand, scale: Operand, event_dim: int = 0, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = widened(constraints.real, event_dim)

    sign = property(lambda self: _sign(self.scale))

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else x.new_tensor(self.scale)
        return _sum_rightmost(scale.abs().log().expand(self.forward_shape(x.shape)), self.event_dim)


class CumulativeDistributionTransform(Transform):
    """A distribution's `cdf`, as for copulas."""

    codomain = constraints.unit_interval
    bijective, sign, _settings = True, 1, ("distribution",)

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)


class ReshapeTransform(Transform):
    """Gives events of `in_shape` the shape `out_shape`."""

    bijective, _settings = True, ("in_shape", "out_shape")

    def __init__(
        self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ValueError(
                f"ReshapeTransform: the shapes must have equally many elements, "
                f"got {tuple(in_shape)} and {tuple(out_shape)}"
            )
        self.domain = constraints.independent(constraints.real, len(in_shape))
        self.codomain = constraints.independent(constraints.real, len(out_shape))

    def _batch(self, shape: Sequence[int], expected: Size) -> Size:
        batch, event = _last(self, shape, len(expected))
        if event != expected:
            raise ValueError(f"{self} needs events of {tuple(expected)}, got shape {tuple(shape)}")
        return batch

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self._batch(shape, self.in_shape) + self.out_shape

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self._batch(shape, self.out_shape) + self.in_shape

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._batch(x.shape, self.in_shape))


class SoftmaxTransform(Transform):
    """`softmax(x, -1)`. It forgets a common shift of each row, so it is not bijective."""

    domain, codomain, _settings = constraints.real_vector, constraints.simplex, ()

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


def _before(terms: Tensor, start: float) -> Tensor:
    """Prepend an element to each row."""
    return flow.nn.functional.pad(terms, (1, 0), value=start)


class StickBreakingTransform(Transform):
    """From rows of any numbers to rows, one element longer, that sum to 1.

    Each element takes its share of what the earlier ones left. Zeros give equal parts.
    """

    domain, codomain = constraints.real_vector, constraints.simplex
    bijective, _settings = True, ()

    @staticmethod
    def _even_odds(like: Tensor) -> Tensor:
        return -flow.arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()

    def _call(self, x: Tensor) -> Tensor:
        shares = _inside_unit((x + self._even_odds(x)).sigmoid())
        return flow.nn.functional.pad(shares, (0, 1), value=1) * _before(
            (1 - shares).cumprod(-1), 1
        )

    def _inverse(self, y: Tensor) -> Tensor:
        parts = y[..., :-1]
        rest = (1 - parts.cumsum(-1)).clamp_min(flow.finfo(y.dtype).tiny)
        return parts.log() - rest.log() - self._even_odds(parts)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (y[..., :-1].log() - softplus(x + self._even_odds(x))).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        batch, (size,) = _last(self, shape, 1)
        return Size((*batch, size + 1))

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        batch, (size,) = _last(self, shape, 1)
        return Size((*batch, size - 1))


class CorrCholeskyTransform(Transform):
    """From n(n - 1)/2 numbers to the Cholesky factor of an n × n matrix of correlations.

    Along a row, each element takes the fraction `tanh(x)` of the length that is still free.
    """

    domain, codomain = constraints.real_vector, constraints.corr_cholesky
    bijective, _settings = True, ()

    @staticmethod
    def _free_lengths(factor: Tensor) -> Tensor:
        """At each element below the diagonal, the length of its row from there on."""
        return tril_matrix_to_vec(factor.square().flip(-1).cumsum(-1).flip(-1), -1).sqrt()

    def _call(self, x: Tensor) -> Tensor:
        limit = 1 - flow.finfo(x.dtype).eps
        shares = vec_to_tril_matrix(x.tanh().clamp(-limit, limit), -1)
        free = _before((1 - shares.square()).sqrt().cumprod(-1)[..., :-1], 1)
        return (shares + x.new_ones(shares.shape[-1]).diag()) * free

    def _inverse(self, y: Tensor) -> Tensor:
        return (tril_matrix_to_vec(y, -1) / self._free_lengths(y)).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._free_lengths(y).log() + _log_tanh_slope(x)).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        batch, (count,) = _last(self, shape, 1)
        return batch + (triangle_side(count, -1),) * 2

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        batch, (rows, columns) = _last(self, shape, 2)
        if rows != columns:
            raise ValueError(f"{self} needs square matrices, got shape {tuple(shape)}")
        return Size((*batch, rows * (rows - 1) // 2))


class LowerCholeskyTransform(Transform):
    """Keeps a matrix's lower triangle, and takes the exponential of its diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky
    _settings = ()

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(Transform):
    """The matrix whose Cholesky factor `LowerCholeskyTransform` gives."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.positive_definite
    _settings = ()

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(flow.linalg.cholesky(y))
