"""Layers that cut images into windows, and put them back together."""

from __future__ import annotations

from rillflow._core.annotations import Ints
from rillflow._ops.nn.sliding import window_sizes
from rillflow.nn import functional as F
from rillflow.nn.modules._layer import Stateless

__all__ = ["Fold", "Unfold"]


def _check_sizes(layer: Stateless) -> None:
    for name in layer._arguments:
        window_sizes(f"{layer._get_name()}: {name}", getattr(layer, name), 2, name == "padding")


class Unfold(Stateless):
    """Makes a column of each window of images; see `functional.unfold`."""

    _function, _arguments = F.unfold, ("kernel_size", "dilation", "padding", "stride")

    def __init__(
        self, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride
        _check_sizes(self)


class Fold(Stateless):
    """Adds columns back together into images; see `functional.fold`."""

    _function, _arguments = F.fold, ("output_size", *Unfold._arguments)

    def __init__(
        self,
        output_size: Ints,
        kernel_size: Ints,
        dilation: Ints = 1,
        padding: Ints = 0,
        stride: Ints = 1,
    ) -> None:
        super().__init__()
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride
        _check_sizes(self)
