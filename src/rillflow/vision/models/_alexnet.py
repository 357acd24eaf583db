"""AlexNet, in its form for one device (Krizhevsky, 2014)."""

from __future__ import annotations

from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "AlexNet", "AlexNet_Weights", "alexnet",
]  # fmt: skip


_CONVOLUTIONS = (
    (3, 64, 11, 4, 2), (64, 192, 5, 1, 2), (192, 384, 3, 1, 1), (384, 256, 3, 1, 1),
    (256, 256, 3, 1, 1),
)  # fmt: skip
_POOLED = (0, 1, 4)


class AlexNet(nn.Module):
    """Five convolutions and three linear layers."""

    def __init__(self, num_classes: int = 1000, dropout: float = 0.5) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for number, sizes in enumerate(_CONVOLUTIONS):
            self.features.extend([nn.Conv2d(*sizes), nn.ReLU(inplace=True)])
            self.features.extend([nn.MaxPool2d(3, 2)] if number in _POOLED else [])
        self.avgpool, self.classifier = nn.AdaptiveAvgPool2d((6, 6)), nn.Sequential()
        for inputs in 256 * 36, 4096:
            self.classifier.extend([nn.Dropout(dropout), nn.Linear(inputs, 4096), nn.ReLU(True)])
        self.classifier.append(nn.Linear(4096, num_classes))

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


class AlexNet_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("alexnet-owt-7be5be79", 56.522, 79.066)
    DEFAULT = IMAGENET1K_V1


alexnet = builder("alexnet", AlexNet_Weights, AlexNet)
