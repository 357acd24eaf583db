"""ConvNeXt (Liu et al., 2022)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from rillflow import _operators as flow
from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import initialize
from rillflow.vision.models._weights import Weights, WeightsEnum
from rillflow.vision.ops.misc import (
    Permute,
    StochasticDepth,
)

__all__ = [
    "ConvNeXt", "ConvNeXt_Base_Weights", "ConvNeXt_Large_Weights", "ConvNeXt_Small_Weights",
    "ConvNeXt_Tiny_Weights", "convnext_base", "convnext_large", "convnext_small", "convnext_tiny",
]  # fmt: skip


_EPS = 1e-6


class _ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class _Block(nn.Module):
    def __init__(self, width: int, layer_scale: float, drop: float) -> None:
        super().__init__()
        self.block = nn.Sequential(
            nn.Conv2d(width, width, 7, padding=3, groups=width),
            Permute([0, 2, 3, 1]),
            nn.LayerNorm(width, _EPS),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            Permute([0, 3, 1, 2]),
        )
        self.layer_scale = nn.Parameter(flow.full((width, 1, 1), float(layer_scale)))
        self.stochastic_depth = StochasticDepth(drop, "row")

    def forward(self, x: Tensor) -> Any:
        return x + self.stochastic_depth(self.layer_scale * self.block(x))


class ConvNeXt(nn.Module):
    """Stages of `depths` blocks. The first has `width` channels, and the next twice as many."""

    def __init__(
        self,
        *,
        width: int = 96,
        depths: Sequence[int] = (3, 3, 27, 3),
        stochastic_depth_prob: float = 0.5,
        layer_scale: float = 1e-6,
        num_classes: int = 1000,
    ) -> None:
        super().__init__()
        count = sum(depths)
        drops = (stochastic_depth_prob * number / max(count - 1, 1) for number in range(count))
        self.features = nn.Sequential(
            nn.Sequential(nn.Conv2d(3, width, 4, 4), _ChannelNorm(width, _EPS))
        )
        for stage, depth in enumerate(depths):
            if stage:
                halving = _ChannelNorm(width, _EPS), nn.Conv2d(width, 2 * width, 2, 2)
                self.features.append(nn.Sequential(*halving))
                width *= 2
            blocks = [_Block(width, layer_scale, next(drops)) for _ in range(depth)]
            self.features.append(nn.Sequential(*blocks))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        head = nn.Linear(width, num_classes)
        self.classifier = nn.Sequential(_ChannelNorm(width, _EPS), nn.Flatten(1), head)
        draw = functools.partial(nn.init.trunc_normal_, std=0.02)
        initialize(self, draw, draw)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(x)))


class ConvNeXt_Tiny_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("convnext_tiny-983f1562", 82.52, 96.146, resize=236)
    DEFAULT = IMAGENET1K_V1


class ConvNeXt_Small_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("convnext_small-0c510722", 83.616, 96.65, resize=230)
    DEFAULT = IMAGENET1K_V1


class ConvNeXt_Base_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("convnext_base-6075fbad", 84.062, 96.87, resize=232)
    DEFAULT = IMAGENET1K_V1


class ConvNeXt_Large_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("convnext_large-ea097f82", 84.414, 96.976, resize=232)
    DEFAULT = IMAGENET1K_V1


convnext_tiny = builder(
    "convnext_tiny", ConvNeXt_Tiny_Weights, ConvNeXt, depths=(3, 3, 9, 3), stochastic_depth_prob=0.1
)
convnext_small = builder(
    "convnext_small", ConvNeXt_Small_Weights, ConvNeXt, stochastic_depth_prob=0.4
)
convnext_base = builder("convnext_base", ConvNeXt_Base_Weights, ConvNeXt, width=128)
convnext_large = builder("convnext_large", ConvNeXt_Large_Weights, ConvNeXt, width=192)
