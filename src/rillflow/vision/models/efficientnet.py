"""EfficientNet (Tan and Le, 2019)."""

from __future__ import annotations

import functools
import math
from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import he_normal, initialize, rounded_channels
from rillflow.vision.models._weights import Weights, WeightsEnum
from rillflow.vision.ops.misc import (
    Conv2dNormActivation,
    Layer,
    SqueezeExcitation,
    StochasticDepth,
)

__all__ = [
    "EfficientNet", "EfficientNet_B0_Weights", "EfficientNet_B1_Weights", "EfficientNet_B2_Weights",
    "EfficientNet_B3_Weights", "EfficientNet_B4_Weights", "efficientnet_b0", "efficientnet_b1",
    "efficientnet_b2", "efficientnet_b3", "efficientnet_b4",
]  # fmt: skip


_STAGES = (
    (1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 5, 2, 40, 2), (6, 3, 2, 80, 3), (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4), (6, 3, 1, 320, 1),
)  # fmt: skip
"""Each stage's expansion, kernel size, stride, channels and number of blocks, in B0."""


class _MBConv(nn.Module):
    """An inverted residual block with a gate on its channels."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        expansion: int,
        size: int,
        stride: int,
        drop: float,
        unit: Layer,
    ) -> None:
        super().__init__()
        wide = rounded_channels(inputs * expansion)
        self.block = nn.Sequential(
            *[] if wide == inputs else [unit(inputs, wide, 1)],
            unit(wide, wide, size, stride, groups=wide),
            SqueezeExcitation(wide, max(inputs // 4, 1), nn.SiLU),
            unit(wide, outputs, 1, activation_layer=None),
        )
        self.stochastic_depth = StochasticDepth(drop, "row")
        self.use_res_connect, self.out_channels = stride == 1 and inputs == outputs, outputs

    def forward(self, x: Tensor) -> Any:
        return x + self.stochastic_depth(self.block(x)) if self.use_res_connect else self.block(x)


def _uniform_by_outputs(weight: Tensor) -> None:
    nn.init.uniform_(weight, -(len(weight) ** -0.5), len(weight) ** -0.5)


class EfficientNet(nn.Module):
    """B0, with its channels scaled by `width_mult` and its numbers of blocks by `depth_mult`."""

    def __init__(
        self,
        *,
        width_mult: float = 1.0,
        depth_mult: float = 1.0,
        dropout: float = 0.2,
        stochastic_depth_prob: float = 0.2,
        num_classes: int = 1000,
        norm_layer: Layer | None = None,
    ) -> None:
        super().__init__()
        norm = norm_layer or nn.BatchNorm2d
        unit = functools.partial(Conv2dNormActivation, norm_layer=norm, activation_layer=nn.SiLU)
        depths = [math.ceil(stage[-1] * depth_mult) for stage in _STAGES]
        drops = (stochastic_depth_prob * number / sum(depths) for number in range(sum(depths)))
        channels = rounded_channels(32 * width_mult)
        self.features = nn.Sequential(unit(3, channels, 3, 2))
        for (expansion, size, first_stride, width, _), depth in zip(_STAGES, depths, strict=True):
            self.features.append(stage := nn.Sequential())
            for stride in [first_stride] + [1] * (depth - 1):
                inputs, channels = channels, rounded_channels(width * width_mult)
                stage.append(_MBConv(inputs, channels, expansion, size, stride, next(drops), unit))
        self.features.append(unit(channels, 4 * channels, 1))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(4 * channels, num_classes))
        initialize(self, he_normal, _uniform_by_outputs)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


class EfficientNet_B0_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("efficientnet_b0_rwightman-7f5810bc", 77.692, 93.532, bicubic=True)
    DEFAULT = IMAGENET1K_V1


class EfficientNet_B1_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(
        "efficientnet_b1_rwightman-bac287d4", 78.642, 94.186, crop=240, bicubic=True
    )
    IMAGENET1K_V2 = Weights("efficientnet_b1-c27df63c", 79.838, 94.934, resize=255, crop=240)
    DEFAULT = IMAGENET1K_V2


class EfficientNet_B2_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(
        "efficientnet_b2_rwightman-c35c1473", 80.608, 95.31, resize=288, crop=288, bicubic=True
    )
    DEFAULT = IMAGENET1K_V1


class EfficientNet_B3_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(
        "efficientnet_b3_rwightman-b3899882", 82.008, 96.054, resize=320, crop=300, bicubic=True
    )
    DEFAULT = IMAGENET1K_V1


class EfficientNet_B4_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(
        "efficientnet_b4_rwightman-23ab8bcd", 83.384, 96.594, resize=384, crop=380, bicubic=True
    )
    DEFAULT = IMAGENET1K_V1


efficientnet_b0 = builder("efficientnet_b0", EfficientNet_B0_Weights, EfficientNet)
efficientnet_b1 = builder("efficientnet_b1", EfficientNet_B1_Weights, EfficientNet, depth_mult=1.1)
efficientnet_b2 = builder(
    "efficientnet_b2",
    EfficientNet_B2_Weights,
    EfficientNet,
    width_mult=1.1,
    depth_mult=1.2,
    dropout=0.3,
)
efficientnet_b3 = builder(
    "efficientnet_b3",
    EfficientNet_B3_Weights,
    EfficientNet,
    width_mult=1.2,
    depth_mult=1.4,
    dropout=0.3,
)
efficientnet_b4 = builder(
    "efficientnet_b4",
    EfficientNet_B4_Weights,
    EfficientNet,
    width_mult=1.4,
    depth_mult=1.8,
    dropout=0.4,
)
