"""ShuffleNet V2 (Ma et al., 2018)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow import _operators as flow
from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._weights import Weights, WeightsEnum
from rillflow.vision.ops.misc import (
    Conv2dNormActivation,
)

__all__ = [
    "ShuffleNetV2", "ShuffleNet_V2_X0_5_Weights", "ShuffleNet_V2_X1_0_Weights",
    "ShuffleNet_V2_X1_5_Weights", "ShuffleNet_V2_X2_0_Weights", "shufflenet_v2_x0_5",
    "shufflenet_v2_x1_0", "shufflenet_v2_x1_5", "shufflenet_v2_x2_0",
]  # fmt: skip


def _depthwise(channels: int, stride: int) -> nn.Sequential:
    return Conv2dNormActivation(
        channels, channels, 3, stride, groups=channels, activation_layer=None
    )


class _Unit(nn.Module):
    """Two branches, whose channels are interleaved. With a stride of 1, one passes half through."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, half = stride, outputs // 2
        self.branch1 = nn.Sequential()
        if stride > 1:
            self.branch1.extend(
                [*_depthwise(inputs, stride), *Conv2dNormActivation(inputs, half, 1)]
            )
        self.branch2 = nn.Sequential(
            *Conv2dNormActivation(inputs if stride > 1 else half, half, 1),
            *_depthwise(half, stride),
            *Conv2dNormActivation(half, half, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        first, second = (x, x) if self.stride > 1 else x.chunk(2, 1)
        return flow.stack([self.branch1(first), self.branch2(second)], 2).flatten(1, 2)


class ShuffleNetV2(nn.Module):
    """Three stages. The five numbers of channels are the stem's, theirs and the last layer's."""

    def __init__(
        self,
        stages_repeats: Sequence[int],
        stages_out_channels: Sequence[int],
        num_classes: int = 1000,
    ) -> None:
        super().__init__()
        if (len(stages_repeats), len(stages_out_channels)) != (3, 5):
            raise ValueError(
                "ShuffleNetV2: expected 3 repeats and 5 numbers of channels,"
                f" got {stages_repeats} and {stages_out_channels}"
            )
        channels, *widths, last = stages_out_channels
        self.conv1, self.maxpool = Conv2dNormActivation(3, channels, 3, 2), nn.MaxPool2d(3, 2, 1)
        for stage, (depth, width) in enumerate(zip(stages_repeats, widths, strict=True), 2):
            units = [_Unit(channels, width, 2), *(_Unit(width, width, 1) for _ in range(depth - 1))]
            self.add_module(f"stage{stage}", nn.Sequential(*units))
            channels = width
        self.conv5, self.fc = Conv2dNormActivation(channels, last, 1), nn.Linear(last, num_classes)

    def forward(self, x: Tensor) -> Any:
        x = self.stage4(self.stage3(self.stage2(self.maxpool(self.conv1(x)))))
        return self.fc(self.conv5(x).mean((2, 3)))


class ShuffleNet_V2_X0_5_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("shufflenetv2_x0.5-f707e7126e", 60.552, 81.746)
    DEFAULT = IMAGENET1K_V1


class ShuffleNet_V2_X1_0_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("shufflenetv2_x1-5666bf0f80", 69.362, 88.316)
    DEFAULT = IMAGENET1K_V1


class ShuffleNet_V2_X1_5_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("shufflenetv2_x1_5-3c479a10", 72.996, 91.086, resize=232)
    DEFAULT = IMAGENET1K_V1


class ShuffleNet_V2_X2_0_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("shufflenetv2_x2_0-8be3c8ee", 76.23, 93.006, resize=232)
    DEFAULT = IMAGENET1K_V1


shufflenet_v2_x0_5 = builder(
    "shufflenet_v2_x0_5",
    ShuffleNet_V2_X0_5_Weights,
    ShuffleNetV2,
    (4, 8, 4),
    (24, 48, 96, 192, 1024),
)
shufflenet_v2_x1_0 = builder(
    "shufflenet_v2_x1_0",
    ShuffleNet_V2_X1_0_Weights,
    ShuffleNetV2,
    (4, 8, 4),
    (24, 116, 232, 464, 1024),
)
shufflenet_v2_x1_5 = builder(
    "shufflenet_v2_x1_5",
    ShuffleNet_V2_X1_5_Weights,
    ShuffleNetV2,
    (4, 8, 4),
    (24, 176, 352, 704, 1024),
)
shufflenet_v2_x2_0 = builder(
    "shufflenet_v2_x2_0",
    ShuffleNet_V2_X2_0_Weights,
    ShuffleNetV2,
    (4, 8, 4),
    (24, 244, 488, 976, 2048),
)
