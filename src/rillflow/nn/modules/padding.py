"""Padding layers. `padding` is one width for every side, or (before, after) pairs as in `F.pad`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import as_ints
from rillflow._ops.shape.padding import pad
from rillflow.nn.modules._layer import Layer

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _PadNd(Layer):
    _dimensions: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value: float = 0.0

    def __init__(self, padding: Ints) -> None:
        super().__init__()
        widths = as_ints(f"{type(self).__name__}: padding", padding)
        self.padding = widths if isinstance(padding, Iterable) else widths * 2 * self._dimensions

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Ints, value: float = 0.0) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class _ZeroPadNd(_ConstantPadNd):
    def __init__(self, padding: Ints) -> None:
        super().__init__(padding)

    def extra_repr(self) -> str:
        return str(self.padding)


class _CircularPadNd(_PadNd):
    _mode = "circular"

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim - self._dimensions not in (1, 2):
            raise ValueError(
                f"{type(self).__name__}: input must have {self._dimensions + 1} or"
                f" {self._dimensions + 2} dimensions, got shape {tuple(input.shape)}"
            )
        return super().forward(input)


class ConstantPad1d(_ConstantPadNd):
    """Pads the last dimension with `value`."""

    _dimensions = 1


class ConstantPad2d(_ConstantPadNd):
    """Pads the last two dimensions with `value`."""

    _dimensions = 2


class ConstantPad3d(_ConstantPadNd):
    """Pads the last three dimensions with `value`."""

    _dimensions = 3


class ZeroPad1d(_ZeroPadNd, ConstantPad1d):
    """Pads the last dimension with zeros."""


class ZeroPad2d(_ZeroPadNd, ConstantPad2d):
    """Pads the last two dimensions with zeros."""


class ZeroPad3d(_ZeroPadNd, ConstantPad3d):
    """Pads the last three dimensions with zeros."""


class ReflectionPad1d(_PadNd):
    """Pads the last dimension with the mirror image of what lies inside the edge.

    >>> nn.ReflectionPad1d(2)(flow.tensor([[1, 2, 3]]))
    tensor([[3, 2, 1, 2, 3, 2, 1]])
    """

    _dimensions = 1
    _mode = "reflect"


class ReflectionPad2d(_PadNd):
    """Pads the last two dimensions with the mirror image of what lies inside the edge."""

    _dimensions = 2
    _mode = "reflect"


class ReflectionPad3d(_PadNd):
    """Pads the last three dimensions with the mirror image of what lies inside the edge."""

    _dimensions = 3
    _mode = "reflect"


class ReplicationPad1d(_PadNd):
    """Pads the last dimension with copies of the edge.

    >>> nn.ReplicationPad1d((2, -1))(flow.tensor([[1, 2, 3]]))
    tensor([[1, 1, 1, 2]])
    """

    _dimensions = 1
    _mode = "replicate"


class ReplicationPad2d(_PadNd):
    """Pads the last two dimensions with copies of the edge."""

    _dimensions = 2
    _mode = "replicate"


class ReplicationPad3d(_PadNd):
    """Pads the last three dimensions with copies of the edge."""

    _dimensions = 3
    _mode = "replicate"


class CircularPad1d(_CircularPadNd):
    """Pads the last dimension with what lies at the opposite edge."""

    _dimensions = 1


class CircularPad2d(_CircularPadNd):
    """Pads the last two dimensions with what lies at the opposite edge."""

    _dimensions = 2


class CircularPad3d(_CircularPadNd):
    """Pads the last three dimensions with what lies at the opposite edge."""

    _dimensions = 3
