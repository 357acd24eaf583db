"""Layers that resize images."""

from __future__ import annotations

from collections.abc import Sequence

from rillflow._core.annotations import Ints
from rillflow._core.checks import as_ints, check_not_negative
from rillflow._ops.nn.resampling import Factors
from rillflow.nn import functional as F
from rillflow.nn.modules._layer import Stateless

__all__ = ["Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d"]


class Upsample(Stateless):
    """Resizes sequences, images or volumes, up or down; see `functional.interpolate`.

    >>> nn.Upsample(scale_factor=2)(flow.ones(1, 3, 4, 5)).shape
    rillflow.Size([1, 3, 8, 10])
    """

    _function = F.interpolate
    _arguments = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor")

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        if size is not None:
            name = f"{self._get_name()}: size"
            check_not_negative(name, as_ints(name, size))
        if isinstance(scale_factor, Sequence):
            scale_factor = tuple(map(float, scale_factor))
        else:
            scale_factor = float(scale_factor) if scale_factor else None
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor


class UpsamplingNearest2d(Upsample):
    """`Upsample` in the mode "nearest"."""

    def __init__(self, size: Ints | None = None, scale_factor: Factors | None = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` in the mode "bilinear", with corners aligned."""

    def __init__(self, size: Ints | None = None, scale_factor: Factors | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
