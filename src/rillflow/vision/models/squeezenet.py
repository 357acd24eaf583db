"""SqueezeNet (Iandola et al., 2016)."""

from __future__ import annotations

from typing import Any

from rillflow import _operators as flow
from rillflow import nn
from rillflow._core.checks import check_choice
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import initialize, small_normal
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "SqueezeNet", "SqueezeNet1_0_Weights", "SqueezeNet1_1_Weights", "squeezenet1_0",
    "squeezenet1_1",
]  # fmt: skip


_VERSIONS = {"1_0": (96, 7, (0, 3, 7)), "1_1": (64, 3, (0, 2, 4))}
"""The first convolution's channels and size, and the modules that a pooling comes before."""


class _Fire(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, outputs // 8, 1)
        self.expand1x1 = nn.Conv2d(outputs // 8, outputs // 2, 1)
        self.expand3x3 = nn.Conv2d(outputs // 8, outputs // 2, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.squeeze(x).relu()
        return flow.cat([self.expand1x1(narrow), self.expand3x3(narrow)], 1).relu()


class SqueezeNet(nn.Module):
    """Eight modules that narrow and widen the channels, and a convolution that classifies."""

    def __init__(self, version: str = "1_0", num_classes: int = 1000, dropout: float = 0.5) -> None:
        super().__init__()
        check_choice("SqueezeNet: version", version, _VERSIONS)
        channels, size, pooled = _VERSIONS[version]
        self.num_classes = num_classes
        self.features = nn.Sequential(nn.Conv2d(3, channels, size, 2), nn.ReLU(inplace=True))
        for number in range(8):
            self.features.extend([nn.MaxPool2d(3, 2, ceil_mode=True)] if number in pooled else [])
            inputs, channels = channels, 128 * (number // 2 + 1)
            self.features.append(_Fire(inputs, channels))
        head, pool = nn.Conv2d(channels, num_classes, 1), nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(nn.Dropout(dropout), head, nn.ReLU(inplace=True), pool)
        initialize(self.features, nn.init.kaiming_uniform_)
        initialize(head, small_normal)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.features(x)).flatten(1)


class SqueezeNet1_0_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("squeezenet1_0-b66bff10", 58.092, 80.42)
    DEFAULT = IMAGENET1K_V1


class SqueezeNet1_1_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("squeezenet1_1-b8a52dc0", 58.178, 80.624)
    DEFAULT = IMAGENET1K_V1


squeezenet1_0 = builder("squeezenet1_0", SqueezeNet1_0_Weights, SqueezeNet, "1_0")
squeezenet1_1 = builder("squeezenet1_1", SqueezeNet1_1_Weights, SqueezeNet, "1_1")
