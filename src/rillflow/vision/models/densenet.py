"""DenseNet (Huang et al., 2017)."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from rillflow import _operators as flow
from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F
from rillflow.vision.models._builders import builder
from rillflow.vision.models._common import initialize
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "DenseNet", "DenseNet121_Weights", "DenseNet161_Weights", "DenseNet169_Weights",
    "DenseNet201_Weights", "densenet121", "densenet161", "densenet169", "densenet201",
]  # fmt: skip


_PUBLISHED_DOT = re.compile(r"(?<=norm|conv)\.(?=[12]\.)")  # The files have `norm.1` for `norm1`.


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int, middle: int, outputs: int, drop_rate: float) -> None:
        super().__init__()
        self.norm1, self.relu1 = nn.BatchNorm2d(inputs), nn.ReLU(inplace=True)
        self.conv1 = nn.Conv2d(inputs, middle, 1, bias=False)
        self.norm2, self.relu2 = nn.BatchNorm2d(middle), nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(middle, outputs, 3, padding=1, bias=False)
        self.drop_rate = drop_rate

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.conv1(self.relu1(self.norm1(x)))
        return F.dropout(self.conv2(self.relu2(self.norm2(narrow))), self.drop_rate, self.training)


class _DenseBlock(nn.ModuleDict):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self.values():
            x = flow.cat([x, layer(x)], 1)
        return x


class DenseNet(nn.Module):
    """Blocks in which each layer reads all earlier ones, and adds `growth_rate` channels."""

    def __init__(
        self,
        growth_rate: int = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
    ) -> None:
        super().__init__()
        channels = num_init_features
        parts: OrderedDict[str, nn.Module] = OrderedDict(
            conv0=nn.Conv2d(3, channels, 7, 2, 3, bias=False),
            norm0=nn.BatchNorm2d(channels),
            relu0=nn.ReLU(inplace=True),
            pool0=nn.MaxPool2d(3, 2, 1),
        )
        for stage, depth in enumerate(block_config, 1):
            block = parts[f"denseblock{stage}"] = _DenseBlock()
            for number in range(1, depth + 1):
                layer = _DenseLayer(channels, bn_size * growth_rate, growth_rate, drop_rate)
                block[f"denselayer{number}"], channels = layer, channels + growth_rate
            if stage < len(block_config):
                transition = OrderedDict[str, nn.Module](
                    norm=nn.BatchNorm2d(channels),
                    relu=nn.ReLU(inplace=True),
                    conv=nn.Conv2d(channels, channels // 2, 1, bias=False),
                    pool=nn.AvgPool2d(2, 2),
                )
                parts[f"transition{stage}"], channels = nn.Sequential(transition), channels // 2
        parts["norm5"] = nn.BatchNorm2d(channels)
        self.features, self.classifier = nn.Sequential(parts), nn.Linear(channels, num_classes)
        initialize(self, nn.init.kaiming_normal_)
        nn.init.zeros_(self.classifier.bias)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *details: Any) -> None:
        for key in [key for key in state_dict if key.startswith(f"{prefix}features.denseblock")]:
            state_dict[prefix + _PUBLISHED_DOT.sub("", key[len(prefix) :])] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *details)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(F.adaptive_avg_pool2d(self.features(x).relu(), 1).flatten(1))


class DenseNet121_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("densenet121-a639ec97", 74.434, 91.972)
    DEFAULT = IMAGENET1K_V1


class DenseNet161_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("densenet161-8d451a50", 77.138, 93.56)
    DEFAULT = IMAGENET1K_V1


class DenseNet169_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("densenet169-b2777c0a", 75.6, 92.806)
    DEFAULT = IMAGENET1K_V1


class DenseNet201_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("densenet201-c1103571", 76.896, 93.37)
    DEFAULT = IMAGENET1K_V1


densenet121 = builder("densenet121", DenseNet121_Weights, DenseNet, 32, (6, 12, 24, 16), 64)
densenet161 = builder("densenet161", DenseNet161_Weights, DenseNet, 48, (6, 12, 36, 24), 96)
densenet169 = builder("densenet169", DenseNet169_Weights, DenseNet, 32, (6, 12, 32, 32), 64)
densenet201 = builder("densenet201", DenseNet201_Weights, DenseNet, 32, (6, 12, 48, 32), 64)
