"""Parameters as one flat vector."""

from collections.abc import Iterable

from rillflow._core.tensor import Tensor
from rillflow._ops.shape.shaping import cat

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters' elements, end to end."""
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make each parameter a window on its part of a vector."""
    targets = list(parameters)
    sizes = [parameter.numel() for parameter in targets]
    for parameter, piece in zip(targets, vec[: sum(sizes)].split(sizes), strict=True):
        parameter.data = piece.view_as(parameter)
