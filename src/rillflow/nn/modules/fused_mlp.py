"""OneFlow's perceptron in one layer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_probability
from rillflow.nn import functional as F
from rillflow.nn.modules._layer import Layer, reset_by_fan_in

__all__ = ["FusedMLP"]


class FusedMLP(Layer):
    """Linear layers, each followed by `relu` and dropout. Layer `i` has `weight_i` and `bias_i`.

    >>> nn.FusedMLP(4, [8, 8], 2)(flow.ones(3, 4)).shape
    rillflow.Size([3, 2])
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: Sequence[int],
        out_features: int,
        hidden_dropout_rate: Sequence[float] | None = None,
        out_dropout_rate: float = 0.0,
        skip_final_activation: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.hidden_features = in_features, hidden_features
        self.out_features, self.skip_final_activation = out_features, skip_final_activation
        self.hidden_layer_num = len(hidden_features)
        rates = list(hidden_dropout_rate or [0.0] * self.hidden_layer_num)
        if len(rates) != self.hidden_layer_num:
            raise ValueError(
                f"FusedMLP: hidden_dropout_rate must have {self.hidden_layer_num} rates, one for"
                f" each hidden layer; got {len(rates)}"
            )
        self.dropout_rate_list = [*rates, out_dropout_rate]
        for rate in self.dropout_rate_list:
            check_probability("FusedMLP: a dropout rate", rate, ValueError)
        widths = itertools.pairwise([in_features, *hidden_features, out_features])
        for i, (before, after) in enumerate(widths):
            setattr(self, f"weight_{i}", self._parameter(after, before, device=None, dtype=None))
            setattr(self, f"bias_{i}", self._parameter(after, device=None, dtype=None))
        self.reset_parameters()

    def weight(self, i: int) -> Tensor:
        """The weight of one layer."""
        return getattr(self, f"weight_{i}")

    def bias(self, i: int) -> Tensor:
        """The bias of one layer."""
        return getattr(self, f"bias_{i}")

    def weights(self) -> list[Tensor]:
        """The layers' weights, in order."""
        return list(map(self.weight, range(self.hidden_layer_num + 1)))

    def biases(self) -> list[Tensor]:
        """The layers' biases, in order."""
        return list(map(self.bias, range(self.hidden_layer_num + 1)))

    def reset_parameters(self) -> None:
        """Draw new initial values."""
        for weight, bias in zip(self.weights(), self.biases(), strict=True):
            reset_by_fan_in(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        for i, rate in enumerate(self.dropout_rate_list):
            x = F.linear(x, self.weight(i), self.bias(i))
            if i < self.hidden_layer_num or not self.skip_final_activation:
                x = F.relu(x)
            x = F.dropout(x, rate, self.training)
        return x
