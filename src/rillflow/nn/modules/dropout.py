"""Dropout layers. They pass their input through unchanged in evaluation mode."""

from __future__ import annotations

from typing import Any, ClassVar

from rillflow._core.checks import as_number, check_probability
from rillflow._core.tensor import Tensor
from rillflow._ops.nn import dropout
from rillflow._ops.random.generator import Generator
from rillflow.nn.modules._layer import Stateless

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


class _DropoutNd(Stateless):
    _arguments: ClassVar[tuple[str, ...]] = ("p", "training", "inplace")

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        name = f"{type(self).__name__}: p"
        check_probability(name, as_number(name, p), ValueError)
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor, addend: Tensor | None = None) -> Any:
        """As in OneFlow, `addend` is added to the result."""
        dropped = self._apply_function(input)
        return dropped if addend is None else dropped + addend

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


class Dropout(_DropoutNd):
    """Zeroes each element with probability `p`, and scales the rest to keep the expected value."""

    _function = dropout.dropout
    _arguments = (*_DropoutNd._arguments, "generator")
    generator: Generator | None = None  # PyTorch's pickles have none.

    def __init__(
        self, p: float = 0.5, inplace: bool = False, generator: Generator | None = None
    ) -> None:
        super().__init__(p, inplace)
        self.generator = generator


class Dropout1d(_DropoutNd):
    """`Dropout` of whole channels, in (N, C, L) or (C, L)."""

    _function = dropout.dropout1d


class Dropout2d(_DropoutNd):
    """`Dropout` of whole channels, in (N, C, H, W)."""

    _function = dropout.dropout2d


class Dropout3d(_DropoutNd):
    """`Dropout` of whole channels, in (N, C, D, H, W) or (C, D, H, W)."""

    _function = dropout.dropout3d


class AlphaDropout(_DropoutNd):
    """Dropout for SELU networks: it keeps a mean of 0 and a variance of 1."""

    _function = dropout.alpha_dropout


class FeatureAlphaDropout(_DropoutNd):
    """`AlphaDropout` of whole channels, in (N, C, ...)."""

    _function = dropout.feature_alpha_dropout
