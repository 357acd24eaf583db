"""Semantic segmentation by Lite R-ASPP (Howard et al., 2019)."""

from __future__ import annotations

from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F
from rillflow.vision.models._backbones import Features, check_unpublished, with_weights
from rillflow.vision.models._builders import Source
from rillflow.vision.models.mobilenetv3 import MobileNet_V3_Large_Weights, mobilenet_v3_large
from rillflow.vision.ops.misc import Conv2dNormActivation

__all__ = ["LRASPP", "lraspp_mobilenet_v3_large"]


class _Head(nn.Module):
    def __init__(self, low: int, high: int, classes: int, width: int) -> None:
        super().__init__()
        self.cbr = Conv2dNormActivation(high, width, 1)
        gate = nn.Conv2d(high, width, 1, bias=False)
        self.scale = nn.Sequential(nn.AdaptiveAvgPool2d(1), gate, nn.Sigmoid())
        self.low_classifier = nn.Conv2d(low, classes, 1)
        self.high_classifier = nn.Conv2d(width, classes, 1)

    def forward(self, features: dict[str, Tensor]) -> Any:
        low, high = features["low"], features["high"]
        gated = F.interpolate(self.cbr(high) * self.scale(high), low.shape[-2:], mode="bilinear")
        return self.low_classifier(low) + self.high_classifier(gated)


class LRASPP(nn.Module):
    """Gives each pixel's logits as "out", from a backbone's "low" and "high" features."""

    def __init__(
        self,
        backbone: nn.Module,
        low_channels: int,
        high_channels: int,
        num_classes: int,
        inter_channels: int = 128,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.classifier = _Head(low_channels, high_channels, num_classes, inter_channels)

    def forward(self, input: Tensor) -> dict[str, Tensor]:
        logits = self.classifier(self.backbone(input))
        return {"out": F.interpolate(logits, input.shape[-2:], mode="bilinear")}


def lraspp_mobilenet_v3_large(
    *,
    weights: Source | None = None,
    progress: bool = True,
    num_classes: int | None = None,
    weights_backbone: Source | None = MobileNet_V3_Large_Weights.IMAGENET1K_V1,
    pretrained: bool = False,
) -> LRASPP:
    """`LRASPP` on a dilated MobileNetV3, for 21 classes by default. `weights` is a file."""
    check_unpublished(name := "lraspp_mobilenet_v3_large", weights, pretrained)
    initial = weights_backbone if weights is None else None
    layers = mobilenet_v3_large(weights=initial, progress=progress, dilated=True).features
    backbone = Features(layers.named_children(), {"4": "low", "16": "high"})
    model = LRASPP(backbone, 40, 960, 21 if num_classes is None else num_classes)
    with_weights(model, name, weights, progress)
    return model
