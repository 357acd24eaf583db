"""The order in which a kernel walks its arrays' dimensions, on any device."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rillflow._core.spec import Shape, channels_last_order, stride_order

Axis: TypeAlias = tuple[int, ...]
"""A size, then a stride in elements for each of some arrays."""


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Drop axes of size 1, and join neighbours that every array steps through evenly."""
    result: list[Axis] = []
    for size, *strides in axes:
        if size != 1:
            if result and all(a == size * b for a, b in zip(result[-1][1:], strides, strict=True)):
                size *= result.pop()[0]
            result.append((size, *strides))
    return result


def physical_order(shape: Shape, candidates: Sequence[Shape], fallback: Shape) -> Shape:
    """The order of dimensions to work in, given the operands' broadcast strides.

    The first operand that is not broadcast decides, unless another lies channels-last: keeping
    to that order spares the next convolution a copy.
    """
    moving = [dim for dim, size in enumerate(shape) if size > 1]
    whole = [stride_order(strides) for strides in candidates if all(strides[dim] for dim in moving)]
    if len(shape) > 2:
        preferred = [dim for dim in channels_last_order(len(shape)) if dim in moving]
        whole.sort(key=lambda order: [dim for dim in order if dim in moving] != preferred)
    return whole[0] if whole else fallback
