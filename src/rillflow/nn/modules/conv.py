"""Convolutional layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from rillflow._core.annotations import DeviceLike, DType, Ints, Shape, Tensor
from rillflow._core.checks import as_int, as_ints, check_choice, check_positive, check_rank
from rillflow._ops.nn.channel_order import default_format, with_batch_first
from rillflow._ops.nn.convolution import padded_sliding
from rillflow._ops.nn.sliding import Sliding, check_one_for_each, window_sizes
from rillflow.nn import functional as F
from rillflow.nn.modules._layer import Layer, Member, reset_by_fan_in

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Layer):
    weight, bias = Member(), Member()
    transposed = False
    channel_pos = "channels_first"
    padding_mode = "zeros"  # Pickles from before PyTorch 1.1 have none.
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    _padding_modes: ClassVar[tuple[str, ...]] = ("zeros", "reflect", "replicate", "circular")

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
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name = self._get_name()
        self.groups = as_int(f"{name}: groups", groups)
        check_positive(f"{name}: groups", groups, ValueError)
        self.in_channels = self._channels("in_channels", in_channels)
        self.out_channels = self._channels("out_channels", out_channels)
        check_one_for_each(f"{name}: kernel_size", kernel_size, self._rank)
        self.kernel_size = self._sizes("kernel_size", kernel_size)
        self.stride = self._sizes("stride", stride)
        self.padding = self._padding(padding)
        self.dilation = self._sizes("dilation", dilation)
        self.output_padding = (0,) * self._rank
        check_choice(f"{name}: padding_mode", padding_mode, self._padding_modes)
        self.padding_mode = padding_mode
        # The widths as `pad` takes them, under the name that libraries read and overwrite.
        sliding = padded_sliding(self.kernel_size, self.stride, self.padding, self.dilation)
        pairs = zip(sliding.before[::-1], sliding.after[::-1], strict=True)
        self._reversed_padding_repeated_twice = tuple(width for pair in pairs for width in pair)

        if self._rank == 2 and not self.transposed and default_format() != self.channel_pos:
            self.channel_pos = default_format()
        self.weight = self._parameter(*self._weight_shape(), device=device, dtype=dtype)
        self._optional_parameter("bias", bias, (out_channels,), device, dtype)
        self.reset_parameters()

    def _weight_shape(self) -> Shape:
        rows, columns = (self.out_channels, self.in_channels)[:: -1 if self.transposed else 1]
        if self.channel_pos == "channels_last":
            return rows, *self.kernel_size, columns // self.groups
        return rows, columns // self.groups, *self.kernel_size

    def _channels(self, name: str, count: int) -> int:
        name = f"{self._get_name()}: {name}"
        if (count := as_int(name, count)) % self.groups:
            raise ValueError(f"{name} must be a multiple of groups, {self.groups}; got {count}")
        return count

    def _sizes(self, name: str, value: Ints, may_be_zero: bool = False) -> Shape:
        return window_sizes(f"{self._get_name()}: {name}", value, self._rank, may_be_zero)

    def _padding(self, padding: Ints | str) -> Shape | str:
        if self.transposed or not isinstance(padding, str):
            return self._sizes("padding", padding, may_be_zero=True)  # type: ignore[arg-type]
        name = self._get_name()
        check_choice(f"{name}: padding", padding, ("valid", "same"))
        if padding == "same" and set(self.stride) != {1}:
            raise ValueError(f"{name}: padding='same' needs a stride of 1, got {self.stride}")
        return padding

    def reset_parameters(self) -> None:
        """Draw new initial values."""
        reset_by_fan_in(self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        restore = None
        if self.channel_pos == "channels_last":
            input, restore = with_batch_first(input, self._rank, self.channel_pos)
            weight = weight.movedim(-1, 1)
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        convolve = type(self)._function
        result = convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)
        return restore(result) if restore else result

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    transposed = True
    padding: Shape
    _padding_modes = ("zeros",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(*sizes, groups, bias, padding_mode, device, dtype)
        self.output_padding = self._sizes("output_padding", output_padding, may_be_zero=True)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        """The output padding that gives a chosen size."""
        name, rank = self._get_name(), self._rank
        check_rank(f"{name}: input", input, rank + 1, rank + 2)
        given = as_ints(f"{name}: output_size", output_size)
        if len(given) not in (rank, input.ndim):
            raise ValueError(
                f"{name}: output_size must have {rank} or {input.ndim} sizes, got {given}"
            )
        sliding = Sliding.checked(rank, self.kernel_size, self.stride, self.padding, self.dilation)
        least = sliding.input_size(input.shape[-rank:])
        extra = tuple(n - low for n, low in zip(given[-rank:], least, strict=True))
        if not all(0 <= e < s for e, s in zip(extra, sliding.stride, strict=True)):
            most = tuple(n + s - 1 for n, s in zip(least, sliding.stride, strict=True))
            raise ValueError(
                f"{name}: output_size must be from {least} to {most}, got {given[-rank:]}"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding
        if output_size is not None:
            extra = self._padding_for(input, output_size)
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return type(self)._function(input, self.weight, self.bias, *geometry)


class Conv1d(_ConvNd):
    """A convolution over sequences; see `functional.conv1d`."""

    _rank, _function = 1, F.conv1d


class Conv2d(_ConvNd):
    """A convolution over images; see `functional.conv2d`.

    `padding_mode` may be "zeros", or "reflect", "replicate" or "circular" as in `functional.pad`.

    >>> nn.Conv2d(3, 8, 3, padding=1)(flow.ones(1, 3, 5, 5)).shape
    rillflow.Size([1, 8, 5, 5])
    """

    _rank, _function = 2, F.conv2d


class Conv3d(_ConvNd):
    """A convolution over volumes; see `functional.conv3d`."""

    _rank, _function = 3, F.conv3d


class ConvTranspose1d(_ConvTransposeNd):
    """A transposed convolution over sequences; see `functional.conv_transpose1d`."""

    _rank, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTransposeNd):
    """A transposed convolution over images; see `functional.conv_transpose2d`."""

    _rank, _function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTransposeNd):
    """A transposed convolution over volumes; see `functional.conv_transpose3d`."""

    _rank, _function = 3, F.conv_transpose3d
