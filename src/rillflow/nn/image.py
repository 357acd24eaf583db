"""OneFlow's layers for batches of pictures of different sizes, each (height, width, channels)."""

from rillflow import _lazy

__all__ = ["Resize", "batch_align", "decode", "flip", "normalize"]  # noqa: F822
__getattr__ = _lazy.names(__name__, **dict.fromkeys(__all__, "rillflow.ofrecord._images"))
