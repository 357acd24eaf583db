"""MobileNetV3 (Howard et al., 2019)."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from rillflow import nn
from rillflow._core.checks import check_choice
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import he_normal, initialize, rounded_channels, small_normal
from rillflow.vision.models._weights import Weights, WeightsEnum
from rillflow.vision.ops.misc import (
    Conv2dNormActivation,
    Layer,
    SqueezeExcitation,
)

__all__ = [
    "MobileNetV3", "MobileNet_V3_Large_Weights", "MobileNet_V3_Small_Weights", "mobilenet_v3_large",
    "mobilenet_v3_small",
]  # fmt: skip


class _Block(NamedTuple):
    size: int
    wide: int
    outputs: int
    stride: int = 1
    is_gated: bool = True
    activation: Layer = nn.Hardswish


_PLAIN: dict[str, Any] = {"is_gated": False, "activation": nn.ReLU}
_LARGE = (
    _Block(3, 16, 16, **_PLAIN), _Block(3, 64, 24, 2, **_PLAIN), _Block(3, 72, 24, **_PLAIN),
    _Block(5, 72, 40, 2, True, nn.ReLU), *[_Block(5, 120, 40, 1, True, nn.ReLU)] * 2,
    _Block(3, 240, 80, 2, False), _Block(3, 200, 80, 1, False), *[_Block(3, 184, 80, 1, False)] * 2,
    _Block(3, 480, 112), _Block(3, 672, 112), _Block(5, 672, 160, 2), *[_Block(5, 960, 160)] * 2,
)  # fmt: skip
_SMALL = (
    _Block(3, 16, 16, 2, True, nn.ReLU), _Block(3, 72, 24, 2, **_PLAIN),
    _Block(3, 88, 24, **_PLAIN), _Block(5, 96, 40, 2), *[_Block(5, 240, 40)] * 2,
    _Block(5, 120, 48), _Block(5, 144, 48), _Block(5, 288, 96, 2), *[_Block(5, 576, 96)] * 2,
)  # fmt: skip
_VARIANTS = {"large": (_LARGE, 1280), "small": (_SMALL, 1024)}
_LAST_STAGE = 3


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, block: _Block, dilation: int, norm: Layer) -> None:
        super().__init__()
        size, wide, outputs, stride, is_gated, activation = block
        unit = functools.partial(Conv2dNormActivation, norm_layer=norm, activation_layer=activation)
        self.block = nn.Sequential(
            *[] if wide == inputs else [unit(inputs, wide, 1)],
            unit(wide, wide, size, stride if dilation == 1 else 1, groups=wide, dilation=dilation),
        )
        if is_gated:
            squeezed = rounded_channels(wide // 4)
            self.block.append(SqueezeExcitation(wide, squeezed, scale_activation=nn.Hardsigmoid))
        self.block.append(unit(wide, outputs, 1, activation_layer=None))
        self.use_res_connect, self.out_channels = stride == 1 and inputs == outputs, outputs

    def forward(self, x: Tensor) -> Any:
        return x + self.block(x) if self.use_res_connect else self.block(x)


class MobileNetV3(nn.Module):
    """The "large" or "small" `variant`. `dilated` keeps the last stage's resolution."""

    def __init__(
        self,
        variant: str,
        *,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        dilated: bool = False,
        norm_layer: Layer | None = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        check_choice("MobileNetV3: variant", variant, _VARIANTS)
        blocks, hidden = _VARIANTS[variant]
        norm = norm_layer or functools.partial(nn.BatchNorm2d, eps=0.001, momentum=0.01)
        ends: dict[str, Any] = {"norm_layer": norm, "activation_layer": nn.Hardswish}
        channels, hidden = rounded_channels(16 * width_mult), rounded_channels(hidden * width_mult)
        self.features = nn.Sequential(Conv2dNormActivation(3, channels, 3, 2, **ends))
        for number, block in enumerate(blocks):
            wide, outputs = (rounded_channels(count * width_mult) for count in block[1:3])
            dilation = 2 if dilated and number >= len(blocks) - _LAST_STAGE else 1
            scaled = block._replace(wide=wide, outputs=outputs)
            self.features.append(_InvertedResidual(channels, scaled, dilation, norm))
            channels = outputs
        self.features.append(Conv2dNormActivation(channels, 6 * channels, 1, **ends))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(
            nn.Linear(6 * channels, hidden),
            nn.Hardswish(),
            nn.Dropout(dropout),
            nn.Linear(hidden, num_classes),
        )
        initialize(self, he_normal, small_normal)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


class MobileNet_V3_Large_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("mobilenet_v3_large-8738ca79", 74.042, 91.34)
    IMAGENET1K_V2 = Weights("mobilenet_v3_large-5c1a4163", 75.274, 92.566, resize=232)
    DEFAULT = IMAGENET1K_V2


class MobileNet_V3_Small_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("mobilenet_v3_small-047dcff4", 67.668, 87.402)
    DEFAULT = IMAGENET1K_V1


mobilenet_v3_large = builder("mobilenet_v3_large", MobileNet_V3_Large_Weights, MobileNetV3, "large")
mobilenet_v3_small = builder("mobilenet_v3_small", MobileNet_V3_Small_Weights, MobileNetV3, "small")
