"""RegNetY (Radosavovic et al., 2020)."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import he_normal, initialize, small_normal
from rillflow.vision.models._weights import Weights, WeightsEnum
from rillflow.vision.ops.misc import (
    Conv2dNormActivation,
    Layer,
    SqueezeExcitation,
)

__all__ = [
    "RegNet", "RegNet_Y_1_6GF_Weights", "RegNet_Y_3_2GF_Weights", "RegNet_Y_400MF_Weights",
    "RegNet_Y_800MF_Weights", "regnet_y_1_6gf", "regnet_y_3_2gf", "regnet_y_400mf",
    "regnet_y_800mf",
]  # fmt: skip


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, group_width: int, norm: Layer) -> None:
        super().__init__()
        unit = functools.partial(Conv2dNormActivation, norm_layer=norm)
        is_same = stride == 1 and inputs == width
        self.proj = None if is_same else unit(inputs, width, 1, stride, activation_layer=None)
        parts = OrderedDict[str, nn.Module](
            a=unit(inputs, width, 1),
            b=unit(width, width, 3, stride, groups=width // group_width),
            se=SqueezeExcitation(width, round(inputs / 4)),
            c=unit(width, width, 1, activation_layer=None),
        )
        self.f, self.activation = nn.Sequential(parts), nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Any:
        return self.activation((x if self.proj is None else self.proj(x)) + self.f(x))


class RegNet(nn.Module):
    """Stages of gated residual blocks, whose convolutions have groups of `group_width` channels."""

    def __init__(
        self,
        depths: Sequence[int],
        widths: Sequence[int],
        group_width: int,
        *,
        num_classes: int = 1000,
        stem_width: int = 32,
        norm_layer: Layer | None = None,
    ) -> None:
        super().__init__()
        channels, norm = stem_width, norm_layer or nn.BatchNorm2d
        self.stem = Conv2dNormActivation(3, channels, 3, 2, norm_layer=norm)
        self.trunk_output = nn.Sequential()
        for stage, (depth, width) in enumerate(zip(depths, widths, strict=True), 1):
            self.trunk_output.add_module(f"block{stage}", blocks := nn.Sequential())
            for number in range(depth):
                block = _Block(channels, width, 1 if number else 2, group_width, norm)
                blocks.add_module(f"block{stage}-{number}", block)
                channels = width
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(channels, num_classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):  # The gates keep their random biases.
                he_normal(layer.weight)
        initialize(self, None, small_normal)

    def forward(self, x: Tensor) -> Any:
        return self.fc(self.avgpool(self.trunk_output(self.stem(x))).flatten(1))


class RegNet_Y_400MF_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("regnet_y_400mf-c65dace8", 74.046, 91.716)
    IMAGENET1K_V2 = Weights("regnet_y_400mf-e6988f5f", 75.804, 92.742, resize=232)
    DEFAULT = IMAGENET1K_V2


class RegNet_Y_800MF_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("regnet_y_800mf-1b27b58c", 76.42, 93.136)
    IMAGENET1K_V2 = Weights("regnet_y_800mf-58fc7688", 78.828, 94.502, resize=232)
    DEFAULT = IMAGENET1K_V2


class RegNet_Y_1_6GF_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("regnet_y_1_6gf-b11a554e", 77.95, 93.966)
    IMAGENET1K_V2 = Weights("regnet_y_1_6gf-0d7bc02a", 80.876, 95.444, resize=232)
    DEFAULT = IMAGENET1K_V2


class RegNet_Y_3_2GF_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("regnet_y_3_2gf-b5a9779c", 78.948, 94.576)
    IMAGENET1K_V2 = Weights("regnet_y_3_2gf-9180c971", 81.982, 95.972, resize=232)
    DEFAULT = IMAGENET1K_V2


regnet_y_400mf = builder(
    "regnet_y_400mf", RegNet_Y_400MF_Weights, RegNet, (1, 3, 6, 6), (48, 104, 208, 440), 8
)
regnet_y_800mf = builder(
    "regnet_y_800mf", RegNet_Y_800MF_Weights, RegNet, (1, 3, 8, 2), (64, 144, 320, 784), 16
)
regnet_y_1_6gf = builder(
    "regnet_y_1_6gf", RegNet_Y_1_6GF_Weights, RegNet, (2, 6, 17, 2), (48, 120, 336, 888), 24
)
regnet_y_3_2gf = builder(
    "regnet_y_3_2gf", RegNet_Y_3_2GF_Weights, RegNet, (2, 5, 13, 1), (72, 216, 576, 1512), 24
)
