"""Activation layers."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import Layer, Stateless
from rillflow.nn.modules.multihead import MultiheadAttention as MultiheadAttention

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh",
    "LeakyReLU", "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "QuickGELU", "RReLU", "ReLU", "ReLU6",
    "SiLU", "Sigmoid", "Softmax", "Softmax2d", "Softmin", "Softplus", "Softshrink", "Softsign",
    "SquareReLU", "Tanh", "Tanhshrink", "Threshold",
]  # fmt: skip


class _MaybeInPlace(Stateless):
    _arguments = ("inplace",)

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, inplace=self.inplace)


class _AlongDimension(Stateless):
    _arguments = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class _Exponential(Stateless):
    _arguments = ("alpha", "inplace")

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace


class _WritesBack(Stateless):
    """OneFlow gives these layers an `inplace`, which their functions lack."""

    inplace = False  # PyTorch's pickles have none.

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Any:
        if self.inplace:
            return input.copy_(self._apply_function(input.clone()))
        return self._apply_function(input)


class _Shrink(_WritesBack):
    _arguments = ("lambd",)

    def __init__(self, lambd: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.lambd = lambd


class ReLU(_MaybeInPlace):
    """`max(x, 0)`."""

    _function = F.relu


class SiLU(_MaybeInPlace):
    """`x * sigmoid(x)`."""

    _function = F.silu


class LeakyReLU(Stateless):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    _function, _arguments = F.leaky_relu, ("negative_slope", "inplace")

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace


class PReLU(Layer):
    """`LeakyReLU` with learned slopes: one in all, or one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = self._parameter(num_parameters, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


class RReLU(Stateless):
    """`LeakyReLU` with a random slope for each element while training, and else the mean slope."""

    _function, _arguments = F.rrelu, ("lower", "upper", "training", "inplace")

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__()
        self.lower, self.upper, self.inplace = lower, upper, inplace


class Threshold(Stateless):
    """`x` where it exceeds `threshold`, and `value` elsewhere."""

    _function, _arguments = F.threshold, ("threshold", "value", "inplace")

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__()
        self.threshold, self.value, self.inplace = threshold, value, inplace


class Hardtanh(Stateless):
    """Each element, limited to lie from `min_val` to `max_val`.

    `min_value` and `max_value` are older names for the limits.
    """

    _function, _arguments = F.hardtanh, ("min_val", "max_val", "inplace")

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        super().__init__()
        self.min_val = min_val if min_value is None else min_value
        self.max_val = max_val if max_value is None else max_value
        self.inplace = inplace
        if not self.min_val < self.max_val:
            raise ValueError(
                f"Hardtanh: min_val must be below max_val, got {self.min_val} and {self.max_val}"
            )


class ReLU6(Hardtanh):
    """`min(max(x, 0), 6)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)


class Softplus(Stateless):
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` exceeds `threshold`."""

    _function, _arguments = F.softplus, ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold


class GELU(Stateless):
    """`x` times the normal distribution function at `x`, exact or in its `"tanh"` form."""

    _function, _arguments = F.gelu, ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate


class GLU(Stateless):
    """The first half of a dimension, times the sigmoid of the second half."""

    _function, _arguments = F.glu, ("dim",)

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim


class QuickGELU(Stateless):
    """`x * sigmoid(1.702 * x)`, a rough `GELU`."""

    _function = F.quick_gelu


class SquareReLU(Stateless):
    """`relu(x) ** 2`."""

    _function = F.square_relu


class ELU(_Exponential):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    _function = F.elu


class CELU(_Exponential):
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

    _function = F.celu


class SELU(_MaybeInPlace):
    """`ELU`, scaled so that it keeps a mean of 0 and a variance of 1."""

    _function = F.selu


class Mish(_MaybeInPlace):
    """`x * tanh(softplus(x))`."""

    _function = F.mish


class Hardsigmoid(_MaybeInPlace):
    """`relu6(x + 3) / 6`, a sigmoid made of straight lines."""

    _function = F.hardsigmoid


class Hardswish(_MaybeInPlace):
    """`x * hardsigmoid(x)`."""

    _function = F.hardswish


class Hardshrink(_Shrink):
    """0 within `lambd` of zero, and `x` elsewhere."""

    _function = F.hardshrink


class Softshrink(_Shrink):
    """Each element moved `lambd` towards zero, and no further."""

    _function = F.softshrink


class Tanhshrink(Stateless):
    """`x - tanh(x)`."""

    _function = F.tanhshrink


class Softsign(_WritesBack):
    """`x / (1 + |x|)`."""

    _function = F.softsign


class LogSigmoid(Stateless):
    """`log(sigmoid(x))`, without its underflow."""

    _function = F.logsigmoid


class Sigmoid(Stateless):
    """`1 / (1 + exp(-x))`."""

    _function = F.sigmoid


class Tanh(Stateless):
    """The hyperbolic tangent."""

    _function = F.tanh


class Softmax(_AlongDimension):
    """Exponentials, scaled to sum to one along a dimension."""

    _function = F.softmax


class LogSoftmax(_AlongDimension):
    """The logarithm of `Softmax`, without its underflow."""

    _function = F.log_softmax


class Softmin(_AlongDimension):
    """`Softmax` of the negated input."""

    _function = F.softmin


class Softmax2d(Layer):
    """`Softmax` over the channels at each position of an image, or of a batch of them."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ValueError(
                f"Softmax2d: input must have 3 or 4 dimensions, got shape {tuple(input.shape)}"
            )
        return F.softmax(input, -3)
