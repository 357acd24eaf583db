"""MobileNetV2 (Sandler et al., 2018)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import rounded_channels
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "MobileNetV2", "MobileNet_V2_Weights", "mobilenet_v2",
]  # fmt: skip

Norm = Callable[[int], nn.Module] | None

_STAGES = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
    (6, 320, 1, 1),
)  # fmt: skip
"""Each stage's expansion, channels, number of blocks and stride."""


def _unit(
    inputs: int, outputs: int, size: int, norm: Norm, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, (norm or nn.BatchNorm2d)(outputs), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    """Widens, filters each channel on its own, and narrows. Adds its input if the shapes agree."""

    def __init__(
        self, inp: int, oup: int, stride: int, expand_ratio: float, norm_layer: Norm = None
    ) -> None:
        super().__init__()
        wide = round(inp * expand_ratio)
        layers = [] if expand_ratio == 1 else [_unit(inp, wide, 1, norm_layer)]
        layers.append(_unit(wide, wide, 3, norm_layer, stride, groups=wide))
        convolution, norm, _ = _unit(wide, oup, 1, norm_layer)
        self.conv = nn.Sequential(*layers, convolution, norm)
        self.stride, self.out_channels = stride, oup
        self.use_res_connect = stride == 1 and inp == oup

    def forward(self, x: Tensor) -> Any:
        return x + self.conv(x) if self.use_res_connect else self.conv(x)


class MobileNetV2(nn.Module):
    """Inverted residual blocks, whose channels are scaled by `width_mult`, and a classifier."""

    def __init__(
        self,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        inverted_residual_setting: Sequence[Sequence[int]] | None = None,
        round_nearest: int = 8,
        block: Callable[..., nn.Module] | None = None,
        norm_layer: Norm = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        stages = _STAGES if inverted_residual_setting is None else inverted_residual_setting
        if not stages or any(len(stage) != 4 for stage in stages):
            raise ValueError(
                "MobileNetV2: inverted_residual_setting needs (expansion, channels, blocks, stride)"
                f" for each stage, got {stages}"
            )

        def rounded(count: float) -> int:
            return rounded_channels(count, round_nearest)

        channels, make = rounded(32 * width_mult), block or InvertedResidual
        self.features = nn.Sequential(_unit(3, channels, 3, norm_layer, stride=2))
        for expansion, width, count, first_stride in stages:
            for stride in [first_stride] + [1] * (count - 1):
                inputs, channels = channels, rounded(width * width_mult)
                self.features.append(
                    make(inputs, channels, stride, expand_ratio=expansion, norm_layer=norm_layer)
                )
        self.last_channel = rounded(1280 * max(width_mult, 1))
        self.features.append(_unit(channels, self.last_channel, 1, norm_layer))
        head = nn.Linear(self.last_channel, num_classes)
        self.classifier = nn.Sequential(nn.Dropout(dropout), head)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.normal_(head.weight, std=0.01)
        nn.init.zeros_(head.bias)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(nn.functional.adaptive_avg_pool2d(self.features(x), 1).flatten(1))


class MobileNet_V2_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("mobilenet_v2-b0353104", 71.878, 90.286)
    IMAGENET1K_V2 = Weights("mobilenet_v2-7ebf99e0", 72.154, 90.822, resize=232)
    DEFAULT = IMAGENET1K_V2


mobilenet_v2 = builder("mobilenet_v2", MobileNet_V2_Weights, MobileNetV2, in_flowvision=True)
