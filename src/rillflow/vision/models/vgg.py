"""VGG (Simonyan and Zisserman, 2014)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import he_normal, initialize, small_normal
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "VGG", "VGG11_BN_Weights", "VGG11_Weights", "VGG13_BN_Weights", "VGG13_Weights",
    "VGG16_BN_Weights", "VGG16_Weights", "VGG19_BN_Weights", "VGG19_Weights", "vgg11", "vgg11_bn",
    "vgg13", "vgg13_bn", "vgg16", "vgg16_bn", "vgg19", "vgg19_bn",
]  # fmt: skip


class VGG(nn.Module):
    """`features` of 512 channels, and three linear layers."""

    def __init__(
        self,
        features: nn.Module,
        num_classes: int = 1000,
        init_weights: bool = True,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.features, self.avgpool = features, nn.AdaptiveAvgPool2d((7, 7))
        self.classifier = nn.Sequential()
        for inputs in 512 * 49, 4096:
            self.classifier.extend([nn.Linear(inputs, 4096), nn.ReLU(True), nn.Dropout(dropout)])
        self.classifier.append(nn.Linear(4096, num_classes))
        if init_weights:
            initialize(self, he_normal, small_normal)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def _vgg(depths: Sequence[int], batch_norm: bool = False, /, **options: Any) -> VGG:
    features, channels = nn.Sequential(), 3
    for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            features.append(nn.Conv2d(channels, width, 3, padding=1))
            features.extend([nn.BatchNorm2d(width)] if batch_norm else [])
            features.append(nn.ReLU(inplace=True))
            channels = width
        features.append(nn.MaxPool2d(2, 2))
    return VGG(features, **options)


_vgg.__name__ = "VGG"  # The builders' docstrings say where their options go.


class VGG11_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg11-8a719046", 69.02, 88.628)
    DEFAULT = IMAGENET1K_V1


class VGG11_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg11_bn-6002323d", 70.37, 89.81)
    DEFAULT = IMAGENET1K_V1


class VGG13_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg13-19584684", 69.928, 89.246)
    DEFAULT = IMAGENET1K_V1


class VGG13_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg13_bn-abd245e5", 71.586, 90.374)
    DEFAULT = IMAGENET1K_V1


class VGG16_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg16-397923af", 71.592, 90.382)
    DEFAULT = IMAGENET1K_V1


class VGG16_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg16_bn-6c64b313", 73.36, 91.516)
    DEFAULT = IMAGENET1K_V1


class VGG19_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg19-dcbb9e9d", 72.376, 90.876)
    DEFAULT = IMAGENET1K_V1


class VGG19_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vgg19_bn-c79401a0", 74.218, 91.842)
    DEFAULT = IMAGENET1K_V1


vgg11 = builder("vgg11", VGG11_Weights, _vgg, (1, 1, 2, 2, 2))
vgg11_bn = builder("vgg11_bn", VGG11_BN_Weights, _vgg, (1, 1, 2, 2, 2), True)
vgg13 = builder("vgg13", VGG13_Weights, _vgg, (2, 2, 2, 2, 2))
vgg13_bn = builder("vgg13_bn", VGG13_BN_Weights, _vgg, (2, 2, 2, 2, 2), True)
vgg16 = builder("vgg16", VGG16_Weights, _vgg, (2, 2, 3, 3, 3))
vgg16_bn = builder("vgg16_bn", VGG16_BN_Weights, _vgg, (2, 2, 3, 3, 3), True)
vgg19 = builder("vgg19", VGG19_Weights, _vgg, (2, 2, 4, 4, 4))
vgg19_bn = builder("vgg19_bn", VGG19_BN_Weights, _vgg, (2, 2, 4, 4, 4), True)
