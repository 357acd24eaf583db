"""What the convolutional classifiers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow import nn

Init = Callable[[Any], object]


def rounded_channels(count: float, multiple: int = 8) -> int:
    """The nearest multiple, or the next one if that would lose over a tenth."""
    nearest = max(int(count / multiple + 0.5), 1) * multiple
    return nearest + multiple * (nearest < 0.9 * count)


def he_normal(weight: Any) -> None:
    nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu")


def small_normal(weight: Any) -> None:
    nn.init.normal_(weight, std=0.01)


def initialize(model: nn.Module, convolution: Init | None, linear: Init | None = None) -> None:
    """Draw the weights of those kinds of layers anew, and zero their biases."""
    for layer in model.modules():
        is_linear = isinstance(layer, nn.Linear)
        if draw := linear if is_linear else isinstance(layer, nn.Conv2d) and convolution:
            draw(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
