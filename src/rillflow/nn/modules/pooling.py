"""Pooling layers. They keep their sizes as given, and refuse impossible ones when built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import check_choice
from rillflow._ops.nn.adaptive_pooling import OutputSize, fractional_ratios, wanted_size
from rillflow._ops.nn.channel_order import FORMATS, default_format, with_batch_first
from rillflow._ops.nn.sliding import window_sizes
from rillflow.nn import functional as F
from rillflow.nn.modules._layer import Stateless
from rillflow.nn.modules.normalization import LocalResponseNorm  # Stored pickles name it here.

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d",
    "FractionalMaxPool2d", "FractionalMaxPool3d", "LPPool1d", "LPPool2d", "LPPool3d",
    "LocalResponseNorm", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d",
    "MaxUnpool3d",
]  # fmt: skip


class _PoolNd(Stateless):
    _rank: ClassVar[int]

    def _checked(self, name: str, sizes: Ints) -> Ints:
        window_sizes(f"{self._get_name()}: {name}", sizes, self._rank, name == "padding")
        return sizes

    def _set_windows(self, kernel_size: Ints, stride: Ints | None) -> None:
        self.kernel_size = self._checked("kernel_size", kernel_size)
        self.stride = kernel_size if stride is None else self._checked("stride", stride)


class _PoolInFormat(_PoolNd):
    channel_pos = "channels_first"

    def __init__(self, data_format: str | None = None) -> None:
        super().__init__()
        chosen = data_format or (default_format() if self._rank == 2 else self.channel_pos)
        check_choice(f"{self._get_name()}: data_format", chosen, FORMATS)
        if chosen != self.channel_pos:
            self.channel_pos = chosen

    def forward(self, input: Tensor) -> Any:
        if self.channel_pos == "channels_first":
            return self._apply_function(input)
        x, restore = with_batch_first(input, self._rank, self.channel_pos)
        result = self._apply_function(x)
        return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)


class _MaxPoolNd(_PoolInFormat):
    _arguments = ("kernel_size", "stride", "padding", "dilation", "return_indices", "ceil_mode")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self._set_windows(kernel_size, stride)
        self.padding = self._checked("padding", padding)
        self.dilation = self._checked("dilation", dilation)
        self.return_indices, self.ceil_mode = return_indices, ceil_mode


class _AvgPoolNd(_PoolInFormat):
    _arguments = (
        "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override",
    )  # fmt: skip
    divisor_override: int | None = None  # PyTorch's pickles of `AvgPool1d` have none.

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self._set_windows(kernel_size, stride)
        self.padding, self.ceil_mode = self._checked("padding", padding), ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override


class _LPPoolNd(_PoolNd):
    _arguments = ("norm_type", "kernel_size", "stride", "ceil_mode")

    def __init__(
        self,
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self._set_windows(kernel_size, stride)
        self.norm_type, self.ceil_mode = float(norm_type), ceil_mode


class _MaxUnpoolNd(_PoolNd):
    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        super().__init__()
        self._set_windows(kernel_size, stride)
        self.padding = self._checked("padding", padding)

    def forward(  # type: ignore[override]
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        unpool = type(self)._function
        return unpool(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _AdaptiveAvgPoolNd(_PoolInFormat):
    _arguments = ("output_size",)

    def __init__(self, output_size: OutputSize, data_format: str | None = None) -> None:
        super().__init__(data_format)
        wanted_size(f"{self._get_name()}: output_size", output_size, (1,) * self._rank)
        self.output_size = output_size


class _AdaptiveMaxPoolNd(_PoolInFormat):
    _arguments = ("output_size", "return_indices")

    def __init__(
        self, output_size: OutputSize, return_indices: bool = False, data_format: str | None = None
    ) -> None:
        super().__init__(data_format)
        wanted_size(f"{self._get_name()}: output_size", output_size, (1,) * self._rank)
        self.output_size, self.return_indices = output_size, return_indices


class _FractionalMaxPoolNd(_PoolNd):
    _arguments = ("kernel_size", "output_size", "output_ratio", "return_indices", "_random_samples")

    def __init__(
        self,
        kernel_size: Ints,
        output_size: Ints | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        name = self._get_name()
        if (output_size is None) == (output_ratio is None):
            raise ValueError(f"{name}: exactly one of output_size and output_ratio must be given")
        if output_size is not None:
            self._checked("output_size", output_size)
        if output_ratio is not None:
            fractional_ratios(f"{name}: output_ratio", output_ratio, self._rank)
        self.kernel_size = self._checked("kernel_size", kernel_size)
        self.output_size, self.output_ratio = output_size, output_ratio
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)


class MaxPool1d(_MaxPoolNd):
    """The largest value in each window of sequences; see `functional.max_pool1d`."""

    _rank, _function = 1, F.max_pool1d


class MaxPool2d(_MaxPoolNd):
    """The largest value in each window of images; see `functional.max_pool2d`."""

    _rank, _function = 2, F.max_pool2d


class MaxPool3d(_MaxPoolNd):
    """The largest value in each window of volumes; see `functional.max_pool3d`."""

    _rank, _function = 3, F.max_pool3d


class AvgPool1d(_AvgPoolNd):
    """The average of each window of sequences; see `functional.avg_pool1d`."""

    _rank, _function = 1, F.avg_pool1d


class AvgPool2d(_AvgPoolNd):
    """The average of each window of images; see `functional.avg_pool2d`."""

    _rank, _function = 2, F.avg_pool2d


class AvgPool3d(_AvgPoolNd):
    """The average of each window of volumes; see `functional.avg_pool3d`."""

    _rank, _function = 3, F.avg_pool3d


class LPPool1d(_LPPoolNd):
    """The p-norm of each window of sequences; see `functional.lp_pool1d`."""

    _rank, _function = 1, F.lp_pool1d


class LPPool2d(_LPPoolNd):
    """The p-norm of each window of images; see `functional.lp_pool2d`."""

    _rank, _function = 2, F.lp_pool2d


class LPPool3d(_LPPoolNd):
    """The p-norm of each window of volumes; see `functional.lp_pool3d`."""

    _rank, _function = 3, F.lp_pool3d


class MaxUnpool1d(_MaxUnpoolNd):
    """Puts max-pooled sequences back among zeros; see `functional.max_unpool1d`."""

    _rank, _function = 1, F.max_unpool1d


class MaxUnpool2d(_MaxUnpoolNd):
    """Puts max-pooled images back among zeros; see `functional.max_unpool2d`."""

    _rank, _function = 2, F.max_unpool2d


class MaxUnpool3d(_MaxUnpoolNd):
    """Puts max-pooled volumes back among zeros; see `functional.max_unpool3d`."""

    _rank, _function = 3, F.max_unpool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    """Averages sequences to a chosen size; see `functional.adaptive_avg_pool1d`."""

    _rank, _function = 1, F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    """Averages images to a chosen size; see `functional.adaptive_avg_pool2d`."""

    _rank, _function = 2, F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    """Averages volumes to a chosen size; see `functional.adaptive_avg_pool3d`."""

    _rank, _function = 3, F.adaptive_avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Max-pools sequences to a chosen size; see `functional.adaptive_max_pool1d`."""

    _rank, _function = 1, F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Max-pools images to a chosen size; see `functional.adaptive_max_pool2d`."""

    _rank, _function = 2, F.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    """Max-pools volumes to a chosen size; see `functional.adaptive_max_pool3d`."""

    _rank, _function = 3, F.adaptive_max_pool3d


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    """Max-pools images over randomly spaced windows; see `functional.fractional_max_pool2d`."""

    _rank, _function = 2, F.fractional_max_pool2d


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    """Max-pools volumes over randomly spaced windows; see `functional.fractional_max_pool3d`."""

    _rank, _function = 3, F.fractional_max_pool3d
