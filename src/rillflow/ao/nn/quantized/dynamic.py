"""The linear and recurrent layers that `quantize_dynamic` makes."""

from rillflow.quantization._dynamic_layers import Linear
from rillflow.quantization._recurrent import GRU, LSTM, GRUCell, LSTMCell, RNNCell

__all__ = ["GRU", "LSTM", "GRUCell", "LSTMCell", "Linear", "RNNCell"]
