"""Fully connected layers."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import as_int, check_positive
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import Layer, Member, reset_by_fan_in
from rillflow.nn.modules.module import Module

__all__ = ["Bilinear", "Identity", "Linear"]


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Linear(Layer):
    """`x @ weight.T + bias`, over the last dimension.

    >>> nn.Linear(4, 2)(flow.ones(3, 4)).shape
    rillflow.Size([3, 2])
    """

    weight, bias = Member(), Member()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = self._parameter(out_features, in_features, device=device, dtype=dtype)
        self._optional_parameter("bias", bias, (out_features,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new initial values."""
        reset_by_fan_in(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class NonDynamicallyQuantizableLinear(Linear):
    """A `Linear`, under the name that the output projection of attention has in PyTorch."""


class Bilinear(Layer):
    """`x1 @ weight[i] @ x2 + bias[i]` for each output feature `i`, over the last dimensions.

    >>> nn.Bilinear(4, 5, 2)(flow.ones(3, 4), flow.ones(3, 5)).shape
    rillflow.Size([3, 2])
    """

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name = "Bilinear: in1_features"
        check_positive(name, as_int(name, in1_features), ValueError)
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        shape = out_features, in1_features, in2_features
        self.weight = self._parameter(*shape, device=device, dtype=dtype)
        self._optional_parameter("bias", bias, (out_features,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new initial values."""
        bound = self.weight.shape[1] ** -0.5
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)
