"""OneFlow's layers that simulate integer arithmetic during training.

They share three settings. `quantization_bit` is the integers' width. `quantization_scheme` is
"symmetric", for signed levels about zero, or "affine", for unsigned ones and a zero point.
`quantization_formula` is "google", where a scale is the step between levels, or "cambricon", where
it is that step's binary exponent and the levels are always symmetric.
"""

from __future__ import annotations

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import (
    FLOATING,
    as_int,
    check_choice,
    check_kind,
    check_min_rank,
    check_probability,
    describe,
)
from rillflow._core.dtype import int64
from rillflow._ops.creation.factories import zeros
from rillflow._ops.pointwise.quantization import straight_through
from rillflow.nn.modules._layer import Layer
from rillflow.nn.modules.conv import Conv1d, Conv2d, Conv3d, _ConvNd

__all__ = [
    "FakeQuantization", "MinMaxObserver", "MovingAverageMinMaxObserver", "QatConv1d", "QatConv2d",
    "QatConv3d", "Quantization",
]  # fmt: skip


class _Quantizing(Layer):
    def __init__(
        self,
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
    ) -> None:
        super().__init__()
        name = self._get_name()
        check_choice(f"{name}: quantization_formula", quantization_formula, ("google", "cambricon"))
        check_choice(f"{name}: quantization_scheme", quantization_scheme, ("symmetric", "affine"))
        bits = as_int(f"{name}: quantization_bit", quantization_bit)
        if not 2 <= bits <= 24:  # float32 counts no further.
            raise ValueError(f"{name}: quantization_bit must be from 2 to 24, got {bits}")
        self.quantization_formula, self.quantization_bit = quantization_formula, bits
        self.quantization_scheme = quantization_scheme

    @property
    def _is_affine(self) -> bool:
        return (self.quantization_formula, self.quantization_scheme) == ("google", "affine")

    @property
    def _level_range(self) -> tuple[int, int]:
        count = 2**self.quantization_bit
        return (0, count - 1) if self._is_affine else (-count // 2, count // 2 - 1)

    def _wide(self, name: str, x: Tensor) -> Tensor:
        name = f"{self._get_name()}: {name}"
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {describe(x)}")
        check_kind(name, x.dtype, FLOATING)
        return x._upcast()


class _Observer(_Quantizing):
    def _extremes(self, input: Tensor, per_slice: bool = False) -> tuple[Tensor, Tensor]:
        """The ends of the range to cover, in all or for each slice of the first dimension."""
        x, name = self._wide("input", input).detach(), self._get_name()
        check_min_rank(f"{name}: input", x, int(per_slice))
        if not x.numel():
            raise RuntimeError(f"{name}: input must not be empty, got shape {x._spec.shape}")
        rows = x.reshape(len(x) if per_slice else 1, -1)
        if self._is_affine:
            return rows.amin(1), rows.amax(1)
        return (bound := rows.abs().amax(1)), bound

    def _covering(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point for a range. One of no width keeps its only value exactly."""
        bound = high.abs().masked_fill(high == 0, 1)
        zero_point = high.new_zeros(high.shape)
        if self.quantization_formula == "cambricon":
            scale = bound.log2().floor() - (self.quantization_bit - 2)
        elif self._is_affine:
            scale = (high - low).where(high != low, bound) / self._level_range[1]
            zero_point -= (low / scale).round()
        else:
            scale = bound / self._level_range[1]
        return scale, zero_point


class MinMaxObserver(_Observer):
    """Gives the scale and the zero point that cover its input.

    Without `per_layer_quantization` there is one of each for every slice of the first dimension.

    >>> nn.MinMaxObserver("google", 2, "affine")(flow.tensor([-2.0, 0.5, 4.0]))
    (tensor([2.]), tensor([1.]))
    """

    def __init__(
        self,
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
        per_layer_quantization: bool = True,
    ) -> None:
        super().__init__(quantization_formula, quantization_bit, quantization_scheme)
        self.per_layer_quantization = per_layer_quantization

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return self._covering(*self._extremes(input, not self.per_layer_quantization))


class MovingAverageMinMaxObserver(_Observer):
    """Gives the scale and the zero point that cover a moving average of its inputs' ranges.

    The average moves in training, until the step given with the input passes
    `stop_update_after_iters`. An end that is still zero takes the new value outright.
    """

    moving_min: Tensor
    moving_max: Tensor

    def __init__(
        self,
        stop_update_after_iters: int = 1,
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
        momentum: float = 0.95,
    ) -> None:
        super().__init__(quantization_formula, quantization_bit, quantization_scheme)
        name = self._get_name()
        check_probability(f"{name}: momentum", momentum, ValueError)
        last = as_int(f"{name}: stop_update_after_iters", stop_update_after_iters)
        self.stop_update_after_iters, self.momentum = last, momentum
        self.register_buffer("moving_max", zeros(1))
        self.register_buffer("moving_min", zeros(1))

    def reset_running_stats(self) -> None:
        """Forget the inputs seen so far."""
        self.moving_min.zero_()
        self.moving_max.zero_()

    def forward(self, input: Tensor, current_train_step: Tensor | int) -> tuple[Tensor, Tensor]:
        averages = self.moving_min, self.moving_max
        if self.training:
            extremes, step = self._extremes(input), current_train_step
            if not isinstance(step, Tensor):
                step = as_int(f"{self._get_name()}: current_train_step", step)
                step = self.moving_max.new_full((), step, dtype=int64)
            if step.numel() != 1:
                raise RuntimeError(
                    f"{self._get_name()}: current_train_step must have one element, got shape"
                    f" {step._spec.shape}"
                )
            moves = step.reshape(()) <= self.stop_update_after_iters
            for old, new in zip(averages, extremes, strict=True):
                blend = old * self.momentum + new * (1 - self.momentum)
                old.copy_(new.where(old == 0, blend).where(moves, old))
        return self._covering(*(average._upcast() for average in averages))


class _Quantizer(_Quantizing):
    def _per_slice(self, name: str, values: Tensor, x: Tensor) -> Tensor:
        """A scale or a zero point, shaped to broadcast along the input's first dimension."""
        values = self._wide(name, values).detach()
        if values.numel() == 1:
            return values.reshape(())
        if values.shape != x.shape[:1]:
            raise RuntimeError(
                f"{self._get_name()}: {name} must have one element, or one for each slice of an"
                f" input of shape {x._spec.shape}; got shape {values._spec.shape}"
            )
        return values.view(len(x), *[1] * (x.ndim - 1))

    def _quantize(
        self, input: Tensor, scale: Tensor, zero_point: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | int]:
        """The input's levels, the step between levels, and the level of zero."""
        x = self._wide("input", input).detach()
        step = self._per_slice("scale", scale, x)
        shift = self._per_slice("zero_point", zero_point, x)
        step = step.exp2() if self.quantization_formula == "cambricon" else step
        zero = shift.round() if self._is_affine else 0
        return (x / step + zero).round().clamp(*self._level_range), step, zero


class Quantization(_Quantizer):
    """Gives the nearest level to each value, as a float without a gradient.

    The scale and the zero point come from an observer of the same settings. A symmetric scheme
    has its zero at level 0, whatever the zero point.

    >>> nn.Quantization()(flow.tensor([0.3, 99.0]), flow.tensor([0.25]), flow.zeros(1))
    tensor([  1., 127.])
    """

    def forward(self, input: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return self._quantize(input, scale, zero_point)[0].to(input.dtype)


class FakeQuantization(_Quantizer):
    """Rounds each value to what its level in `Quantization` stands for. Gradients pass unchanged.

    >>> nn.FakeQuantization()(flow.tensor([0.3, 99.0]), flow.tensor([0.25]), flow.zeros(1))
    tensor([ 0.2500, 31.7500])
    """

    def forward(self, input: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        levels, step, zero = self._quantize(input, scale, zero_point)
        rounded = ((levels - zero) * step).to(input.dtype)
        return straight_through(input, rounded, input.isfinite())


class _QatConvNd(_ConvNd):
    current_train_step: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
        weight_quant_per_layer: bool = True,
        input_quant_momentum: float = 0.95,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(*sizes, groups, bias, padding_mode)
        shared = quantization_formula, quantization_bit, quantization_scheme
        self.input_min_max_observer = MovingAverageMinMaxObserver(1, *shared, input_quant_momentum)
        self.weight_min_max_observer = MinMaxObserver(*shared, weight_quant_per_layer)
        self.fake_quantizer = FakeQuantization(*shared)
        # Nothing here advances it. Set above 1, it freezes the input's range.
        self.register_buffer("current_train_step", zeros(1, dtype=int64))

    def forward(self, input: Tensor) -> Tensor:
        x = self.fake_quantizer(input, *self.input_min_max_observer(input, self.current_train_step))
        weight = self.fake_quantizer(self.weight, *self.weight_min_max_observer(self.weight))
        return self._conv_forward(x, weight, self.bias)


class QatConv1d(_QatConvNd, Conv1d):
    """`Conv1d` of a fake-quantized input, by its moving range, and weight, by its present one."""


class QatConv2d(_QatConvNd, Conv2d):
    """`Conv2d` of a fake-quantized input, by its moving range, and weight, by its present one."""


class QatConv3d(_QatConvNd, Conv3d):
    """`Conv3d` of a fake-quantized input, by its moving range, and weight, by its present one."""
