"""`MinMaxObserver`, where OneFlow defines it."""

from rillflow.nn.modules.quantization import MinMaxObserver

__all__ = ["MinMaxObserver"]
