"""Layers that vision models share, at the path where libraries look for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow import _operators as flow
from rillflow import fx, nn
from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import check_choice, check_probability, per_dimension
from rillflow.nn import functional as F

__all__ = [
    "Conv2dNormActivation", "FrozenBatchNorm2d", "Permute", "SqueezeExcitation", "StochasticDepth",
    "stochastic_depth",
]  # fmt: skip

Layer = Callable[..., nn.Module]


class FrozenBatchNorm2d(nn.Module):
    """Batch normalisation whose statistics, scale and shift are all buffers, so none changes."""

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        identity = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        for name, value in identity.items():
            self.register_buffer(name, flow.full((num_features,), value))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *details: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)  # The layer that was frozen had it.
        super()._load_from_state_dict(state_dict, prefix, *details)

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class Conv2dNormActivation(nn.Sequential):
    """A convolution, padded to keep the size by default; then a norm and an activation, if given.

    The convolution has a bias by default only if there is no norm.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints = 3,
        stride: Ints = 1,
        padding: Ints | str | None = None,
        groups: int = 1,
        norm_layer: Layer | None = nn.BatchNorm2d,
        activation_layer: Layer | None = nn.ReLU,
        dilation: Ints = 1,
        inplace: bool | None = True,
        bias: bool | None = None,
    ) -> None:
        if padding is None:
            sizes = per_dimension("kernel_size", kernel_size, 2)
            gaps = per_dimension("dilation", dilation, 2)
            padding = tuple((size - 1) // 2 * gap for size, gap in zip(sizes, gaps, strict=True))
        bias = norm_layer is None if bias is None else bias
        geometry = kernel_size, stride, padding, dilation
        super().__init__(nn.Conv2d(in_channels, out_channels, *geometry, groups, bias))
        if norm_layer:
            self.append(norm_layer(out_channels))
        if activation_layer:
            self.append(activation_layer(**{} if inplace is None else {"inplace": inplace}))
        self.out_channels = out_channels


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate that is computed from the channels' means (Hu et al., 2018)."""

    def __init__(
        self,
        input_channels: int,
        squeeze_channels: int,
        activation: Layer = nn.ReLU,
        scale_activation: Layer = nn.Sigmoid,
    ) -> None:
        super().__init__()
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(input_channels, squeeze_channels, 1)
        self.fc2 = nn.Conv2d(squeeze_channels, input_channels, 1)
        self.activation, self.scale_activation = activation(), scale_activation()

    def forward(self, input: Tensor) -> Any:
        squeezed = self.activation(self.fc1(self.avgpool(input)))
        return input * self.scale_activation(self.fc2(squeezed))


class Permute(nn.Module):
    """Puts the dimensions in the order `dims`."""

    def __init__(self, dims: list[int]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


@fx.wrap
def stochastic_depth(input: Tensor, p: float, mode: str, training: bool = True) -> Tensor:
    """In training, zero each "row", or the whole "batch", with probability `p`; scale the rest."""
    check_probability("stochastic_depth: p", p, ValueError)
    check_choice("stochastic_depth: mode", mode, ("batch", "row"))
    if not training or p == 0:
        return input
    shape = (len(input) if mode == "row" else 1, *[1] * (input.ndim - 1))
    kept = input.new_empty(shape).bernoulli_(1 - p)
    return input * (kept if p == 1 else kept / (1 - p))


class StochasticDepth(nn.Module):
    """`stochastic_depth` as a layer (Huang et al., 2016)."""

    def __init__(self, p: float, mode: str) -> None:
        super().__init__()
        self.p, self.mode = p, mode

    def forward(self, input: Tensor) -> Tensor:
        return stochastic_depth(input, self.p, self.mode, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}, mode={self.mode}"
