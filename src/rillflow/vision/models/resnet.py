"""Residual networks (He et al., 2016), with the stride in each bottleneck's 3×3 convolution."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import Builder, builder
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "ResNeXt50_32X4D_Weights",
    "ResNet",
    "ResNet18_Weights",
    "ResNet34_Weights",
    "ResNet50_Weights",
    "ResNet101_Weights",
    "ResNet152_Weights",
    "Wide_ResNet50_2_Weights",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnext50_32x4d",
    "wide_resnet50_2",
]  # fmt: skip

Norm = Callable[[int], nn.Module]


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Conv2d:
    padding = size // 2 * dilation
    return nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False)


class _Block(nn.Module):
    """Convolutions, each with its norm, whose result is added to the block's input."""

    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        convolutions = self._convolutions(inplanes, planes, stride, groups, base_width, dilation)
        for number, convolution in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", (norm_layer or nn.BatchNorm2d)(convolution.out_channels))
        self.relu, self.downsample, self.stride = nn.ReLU(inplace=True), downsample, stride

    def _convolutions(
        self, inputs: int, planes: int, stride: int, groups: int, base_width: int, dilation: int
    ) -> list[nn.Conv2d]:
        raise NotImplementedError

    def _branch(self, x: Tensor) -> Any:
        return self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))

    def forward(self, x: Tensor) -> Any:
        out = self._branch(x)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class BasicBlock(_Block):
    """Two 3×3 convolutions."""

    expansion = 1

    def _convolutions(
        self, inputs: int, planes: int, stride: int, groups: int, base_width: int, dilation: int
    ) -> list[nn.Conv2d]:
        if (groups, base_width, dilation) != (1, 64, 1):
            raise ValueError("BasicBlock: groups, base_width and dilation are for Bottleneck only")
        return [_conv(inputs, planes, 3, stride), _conv(planes, planes, 3)]


class Bottleneck(_Block):
    """A 3×3 convolution between a narrowing and a widening 1×1."""

    expansion = 4

    def _convolutions(
        self, inputs: int, planes: int, stride: int, groups: int, base_width: int, dilation: int
    ) -> list[nn.Conv2d]:
        width = planes * base_width // 64 * groups
        return [
            _conv(inputs, width, 1),
            _conv(width, width, 3, stride, groups, dilation),
            _conv(width, planes * self.expansion, 1),
        ]

    def _branch(self, x: Tensor) -> Any:
        return self.bn3(self.conv3(self.relu(super()._branch(x))))


class ResNet(nn.Module):
    """A stem, four stages of `layers` blocks each, and a linear classifier."""

    def __init__(
        self,
        block: type[_Block],
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        norm, dilated = norm_layer or nn.BatchNorm2d, replace_stride_with_dilation or [False] * 3
        if (len(layers), len(dilated)) != (4, 3):
            raise ValueError("ResNet: layers needs 4 entries, and replace_stride_with_dilation 3")
        self.conv1, self.bn1, self.relu = _conv(3, 64, 7, stride=2), norm(64), nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        make = functools.partial(block, groups=groups, base_width=width_per_group, norm_layer=norm)
        channels, dilation = 64, 1
        for number, depth in enumerate(layers):
            planes, dilates = 64 << number, number > 0 and dilated[number - 1]
            stride, outputs = 2 if number and not dilates else 1, planes * block.expansion
            shortcut = None
            if stride > 1 or channels != outputs:
                shortcut = nn.Sequential(_conv(channels, outputs, 1, stride), norm(outputs))
            first = make(channels, planes, stride, shortcut, dilation=dilation)
            channels, dilation = outputs, dilation * (2 if dilates else 1)
            rest = [make(channels, planes, dilation=dilation) for _ in range(depth - 1)]
            self.add_module(f"layer{number + 1}", nn.Sequential(first, *rest))
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d((1, 1)), nn.Linear(channels, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif zero_init_residual and isinstance(module, _Block):
                nn.init.zeros_(getattr(module, "bn3", module.bn2).weight)

    def forward(self, x: Tensor) -> Any:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


class ResNet18_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("resnet18-f37072fd", 69.758, 89.078, copy="timm/resnet18.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class ResNet34_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("resnet34-b627a593", 73.314, 91.420, copy="timm/resnet34.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class ResNet50_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("resnet50-0676ba61", 76.130, 92.862, copy="timm/resnet50.tv_in1k")
    IMAGENET1K_V2 = Weights(
        "resnet50-11ad3fa6", 80.858, 95.434, resize=232, copy="timm/resnet50.tv2_in1k"
    )
    DEFAULT = IMAGENET1K_V2


class ResNet101_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("resnet101-63fe2227", 77.374, 93.546, copy="timm/resnet101.tv_in1k")
    IMAGENET1K_V2 = Weights(
        "resnet101-cd907fc2", 81.886, 95.780, resize=232, copy="timm/resnet101.tv2_in1k"
    )
    DEFAULT = IMAGENET1K_V2


class ResNet152_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("resnet152-394f9c45", 78.312, 94.046, copy="timm/resnet152.tv_in1k")
    IMAGENET1K_V2 = Weights(
        "resnet152-f82ba261", 82.284, 96.002, resize=232, copy="timm/resnet152.tv2_in1k"
    )
    DEFAULT = IMAGENET1K_V2


class ResNeXt50_32X4D_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(
        "resnext50_32x4d-7cdf4587", 77.618, 93.698, copy="timm/resnext50_32x4d.tv_in1k"
    )
    IMAGENET1K_V2 = Weights(
        "resnext50_32x4d-1a0047aa", 81.198, 95.340, resize=232, copy="timm/resnext50_32x4d.tv2_in1k"
    )
    DEFAULT = IMAGENET1K_V2


class Wide_ResNet50_2_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(
        "wide_resnet50_2-95faca4d", 78.468, 94.086, copy="timm/wide_resnet50_2.tv_in1k"
    )
    IMAGENET1K_V2 = Weights(
        "wide_resnet50_2-9ba9bcbe", 81.602, 95.758, resize=232, copy="timm/wide_resnet50_2.tv2_in1k"
    )
    DEFAULT = IMAGENET1K_V2


def _builder(weights: type[WeightsEnum], tag: str, *args: Any, **defaults: Any) -> Builder[ResNet]:
    name = weights.__name__.removesuffix("_Weights").lower()
    timm = f"timm/{name}.{tag}"
    return builder(name, weights, ResNet, *args, timm=timm, in_flowvision=True, **defaults)


resnet18 = _builder(ResNet18_Weights, "a1_in1k", BasicBlock, (2, 2, 2, 2))
resnet34 = _builder(ResNet34_Weights, "a1_in1k", BasicBlock, (3, 4, 6, 3))
resnet50 = _builder(ResNet50_Weights, "a1_in1k", Bottleneck, (3, 4, 6, 3))
resnet101 = _builder(ResNet101_Weights, "a1_in1k", Bottleneck, (3, 4, 23, 3))
resnet152 = _builder(ResNet152_Weights, "a1_in1k", Bottleneck, (3, 8, 36, 3))
resnext50_32x4d = _builder(
    ResNeXt50_32X4D_Weights, "a1_in1k", Bottleneck, (3, 4, 6, 3), groups=32, width_per_group=4
)
wide_resnet50_2 = _builder(
    Wide_ResNet50_2_Weights, "racm_in1k", Bottleneck, (3, 4, 6, 3), width_per_group=128
)
