"""A feature pyramid network (Lin et al., 2017), and pooling from its levels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillflow import _operators as flow
from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F
from rillflow.vision.models._common import initialize
from rillflow.vision.ops import box_area, roi_align
from rillflow.vision.ops._regions import as_rois

WIDTH, BINS = 256, 7


class _Pyramid(nn.Module):
    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.inner_blocks, self.layer_blocks = nn.ModuleList(), nn.ModuleList()
        for inputs in channels:
            self.inner_blocks.append(nn.Sequential(nn.Conv2d(inputs, WIDTH, 1)))
            self.layer_blocks.append(nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1)))
        initialize(self, lambda weight: nn.init.kaiming_uniform_(weight, a=1))

    def forward(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        levels, coarser = {}, None
        for number, (name, x) in reversed(list(enumerate(features.items()))):
            x = self.inner_blocks[number](x)
            coarser = x if coarser is None else x + F.interpolate(coarser, x.shape[-2:])
            levels[name] = self.layer_blocks[number](coarser)
        last = next(iter(levels.values()))
        return {name: levels[name] for name in features} | {"pool": last[..., ::2, ::2]}


class PyramidBackbone(nn.Module):
    """Gives a level for each of the body's results, finest first, and a coarser one, "pool"."""

    def __init__(self, body: nn.Module, channels: Sequence[int]) -> None:
        super().__init__()
        self.body, self.fpn, self.out_channels = body, _Pyramid(channels), WIDTH

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        levels: dict[str, Tensor] = self.fpn(self.body(x))
        return levels


def pool_regions(levels: Sequence[Tensor], boxes: list[Tensor], height: int) -> Tensor:
    """`roi_align` from the level that suits each box: one of 224 pixels gets a stride of 16."""
    rois, strides = as_rois(boxes), [-round(math.log2(x.shape[-2] / height)) for x in levels]
    wanted = (4 + (box_area(rois[:, 1:]).sqrt() / 224).log2() + 1e-6).floor()
    numbers = wanted.clamp(strides[0], strides[-1]).long() - strides[0]
    pooled = [
        roi_align(level, rois[numbers == number].to(level.dtype), BINS, 2.0**-stride, 2)
        for number, (level, stride) in enumerate(zip(levels, strides, strict=True))
    ]
    return flow.cat(pooled)[numbers.argsort(stable=True).argsort()]
