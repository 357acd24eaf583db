"""Classifiers as the first part of a detector or a segmenter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import _MEMBER, load_weights


class Features(nn.ModuleDict):
    """Runs named layers in turn, and gives the results of those in `outputs` under new names."""

    def __init__(self, layers: Iterable[tuple[str, nn.Module]], outputs: Mapping[str, str]) -> None:
        super().__init__(dict(layers))
        self.outputs = dict(outputs)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        found = {}
        for name, layer in self.items():
            x = layer(x)
            if name in self.outputs:
                found[self.outputs[name]] = x
        return found


def check_unpublished(name: str, weights: Any, pretrained: bool) -> None:
    is_name = isinstance(weights, str) and (_MEMBER.fullmatch(weights) or weights[:5] == "COCO_")
    if pretrained or is_name:
        raise NotImplementedError(
            f"{name}: its published weights need torchvision (`rillflow install torchvision`);"
            " weights= takes a state dict's file"
        )


def with_weights(model: nn.Module, name: str, weights: Any, progress: bool) -> None:
    if weights is not None:
        load_weights(model, name, weights, progress)
