"""Layer, group, RMS and local response normalisation."""

from __future__ import annotations

from rillflow._core.annotations import DeviceLike, DType, Ints, Shape, Tensor
from rillflow._core.checks import as_int, as_ints, check_positive
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import Layer, Member, Stateless

__all__ = ["GroupNorm", "LayerNorm", "LocalResponseNorm", "RMSLayerNorm", "RMSNorm"]


class _Affine(Layer):
    """A normalisation whose weight and bias, if it has them, start as the identity."""

    weight = Member()

    def _add_parameters(
        self, shape: Shape, device: DeviceLike | None, dtype: DType | None, **wanted: bool
    ) -> None:
        for name, is_wanted in wanted.items():
            self._optional_parameter(name, is_wanted, shape, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Go back to the identity."""
        if self.weight is not None:
            init.ones_(self.weight)
        if getattr(self, "bias", None) is not None:
            init.zeros_(self.bias)


class LayerNorm(_Affine):
    """Standardises the last dimensions, then scales and shifts; see `functional.layer_norm`.

    >>> nn.LayerNorm(2, eps=0, elementwise_affine=False)(flow.tensor([10.0, 50.0]))
    tensor([-1.,  1.])
    """

    bias = Member()

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = shape = as_ints("LayerNorm: normalized_shape", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._add_parameters(
            shape, device, dtype, weight=elementwise_affine, bias=elementwise_affine and bias
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    """Divides by the root mean square of the last dimensions; see `functional.rms_norm`."""

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = shape = as_ints("RMSNorm: normalized_shape", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._add_parameters(shape, device, dtype, weight=elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class RMSLayerNorm(_Affine):
    """OneFlow's name for `RMSNorm` over the last dimension, with the `eps` that T5 uses."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.hidden_size, self.eps = hidden_size, eps
        self._add_parameters((hidden_size,), None, None, weight=True)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return F.rms_norm(hidden_states, (self.hidden_size,), self.weight, self.eps)


class GroupNorm(_Affine):
    """Standardises groups of channels, then scales and shifts; see `functional.group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        name = "GroupNorm: num_groups"
        check_positive(name, as_int(name, num_groups), ValueError)
        if as_int("GroupNorm: num_channels", num_channels) % num_groups:
            raise ValueError(f"{name} must divide num_channels, {num_channels}, got {num_groups}")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._add_parameters((num_channels,), device, dtype, weight=affine, bias=affine and bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(Stateless):
    """Divides by a power of nearby channels' mean square; see `functional.local_response_norm`."""

    _function, _arguments = F.local_response_norm, ("size", "alpha", "beta", "k")

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        name = f"{self._get_name()}: size"
        check_positive(name, as_int(name, size))
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k
