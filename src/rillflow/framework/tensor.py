"""`Tensor`, where OneFlow defines it."""

from rillflow._core.tensor import Tensor

__all__ = ["Tensor", "TensorTuple"]


class TensorTuple(list[Tensor]):
    """A list of tensors."""
