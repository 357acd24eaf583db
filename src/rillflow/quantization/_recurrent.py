"""Recurrent layers and cells that store their weights in qint8 or float16.

Each call converts the weights to float32 and runs the float layer's code, so they are smaller than
those layers, and no faster.
"""

from __future__ import annotations

from typing import Any, Self

from rillflow import nn
from rillflow._core.dtype import float16, float32, int8
from rillflow.quantization._configs import DynamicConfig, default_dynamic_qconfig, halved, symmetric
from rillflow.quantization._dtypes import qint8
from rillflow.quantization._dynamic_layers import config_of
from rillflow.quantization._stored import Quantized, float_weight, frozen

_CELL_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


class _Recurrent(Quantized):
    """`<weight>_levels` and `<weight>_scales`, or `<weight>_values`, stand for each weight."""

    def __init__(self, *args: Any, dtype: Any = qint8, **kwargs: Any) -> None:
        """It takes the float layer's arguments, and starts from such a layer's random weights."""
        layer = self._float_class()(*args, **kwargs)
        layer.qconfig = DynamicConfig(dtype)
        self._take_over(layer)

    @classmethod
    def _float_class(cls) -> Any:
        return next(base for base in cls.__mro__ if not issubclass(base, Quantized))

    @classmethod
    def from_float(cls, mod: nn.Module) -> Self:
        """The quantized form of a float layer, by its `qconfig` if it has one."""
        layer = cls.__new__(cls)
        layer._take_over(mod)
        return layer

    def _take_over(self, layer: nn.Module) -> None:
        config = config_of(layer, default_dynamic_qconfig, qint8, float16)
        nn.Module.__init__(self)
        settings = {k: x for k, x in vars(layer).items() if k not in (*vars(self), "qconfig")}
        vars(self).update(settings, dtype=config.dtype)
        for name in getattr(layer, "_flat_weights_names", _CELL_WEIGHTS):
            if name.startswith("bias"):
                self.register_buffer(name, frozen(getattr(layer, name)))
            elif config.dtype is float16:
                self.register_buffer(f"{name}_values", halved(float_weight(layer, name)))
            else:
                levels, scales = symmetric(float_weight(layer, name), config.per_channel)
                self.register_buffer(f"{name}_levels", levels.to(int8))
                self.register_buffer(f"{name}_scales", scales.contiguous())

    def __getattr__(self, name: str) -> Any:
        buffers = vars(self).get("_buffers", ())
        if f"{name}_levels" in buffers:
            return buffers[f"{name}_levels"] * buffers[f"{name}_scales"]
        if f"{name}_values" in buffers:
            return buffers[f"{name}_values"].to(float32)
        return super().__getattr__(name)

    def _get_name(self) -> str:
        return f"DynamicQuantized{type(self).__name__}"

    def extra_repr(self) -> str:
        return f"input_size={self.input_size}, hidden_size={self.hidden_size}, dtype={self.dtype}"


class LSTM(_Recurrent, nn.LSTM):
    """An `nn.LSTM` with weights in qint8 or float16."""


class GRU(_Recurrent, nn.GRU):
    """An `nn.GRU` with weights in qint8 or float16."""


class RNNCell(_Recurrent, nn.RNNCell):
    """An `nn.RNNCell` with weights in qint8 or float16."""


class LSTMCell(_Recurrent, nn.LSTMCell):
    """An `nn.LSTMCell` with weights in qint8 or float16."""


class GRUCell(_Recurrent, nn.GRUCell):
    """An `nn.GRUCell` with weights in qint8 or float16."""
