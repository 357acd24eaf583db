"""The geometry of a window that slides over any number of spatial dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._core.annotations import Ints, Shape, Spec, Tensor
from rillflow._core.checks import (
    check_not_negative,
    check_positive,
    check_rank,
    per_dimension,
)
from rillflow._core.spec import channels_last_order
from rillflow._ops.shape.conversion import copy_p
from rillflow._ops.shape.views import detached_view

PLANES = ("batch", "channel")
"""The labels of images whose planes are worked on whole, and apart from each other."""

_LIMIT = 2**31


class Sliding(NamedTuple):
    """One entry for each spatial dimension. Padding `after` may be negative, and then crops."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @staticmethod
    def checked(rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Sliding:
        """The geometry that an operator's arguments describe."""
        kernel = window_sizes("kernel_size", kernel, rank)
        stride = window_sizes("stride", stride, rank)
        padding = window_sizes("padding", padding, rank, may_be_zero=True)
        return Sliding(kernel, stride, window_sizes("dilation", dilation, rank), padding, padding)

    @property
    def reach(self) -> Shape:
        """How many input positions a window spans."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_size(self, size: Shape) -> Shape:
        """How many windows fit along each dimension of an input."""
        padded = tuple(n + a + b for n, a, b in zip(size, self.before, self.after, strict=True))
        if any(n < r for n, r in zip(padded, self.reach, strict=True)):
            raise RuntimeError(
                f"the kernel spans {self.reach}, more than the padded input's {padded}"
            )
        steps = zip(padded, self.reach, self.stride, strict=True)
        return tuple((n - r) // s + 1 for n, r, s in steps)

    def extent(self, output: Shape) -> Shape:
        """How many padded input positions the windows of an output cover."""
        steps = zip(output, self.stride, self.reach, strict=True)
        return tuple((n - 1) * s + r for n, s, r in steps)

    def input_size(self, output: Shape) -> Shape:
        """The smallest input that gives an output. It is negative if padding covers too much."""
        spans = zip(self.extent(output), self.before, self.after, strict=True)
        return tuple(n - a - b for n, a, b in spans)


def window_sizes(name: str, value: Ints, rank: int, may_be_zero: bool = False) -> Shape:
    """A kernel size, stride, dilation or padding, checked and given for each dimension."""
    sizes = per_dimension(name, value, rank)
    (check_not_negative if may_be_zero else check_positive)(name, sizes)
    if any(size >= _LIMIT for size in sizes):
        raise RuntimeError(f"{name} must be below 2**31, got {sizes}")
    return sizes


def check_one_for_each(name: str, value: Any, rank: int) -> None:
    """For arguments where a number serves every dimension, but a sequence of one does not."""
    if isinstance(value, Sequence) and len(value) != rank:
        raise ValueError(f"{name} must be a number, or one for each of {rank} sizes; got {value}")


def image_spec(shape: Shape, *sources: Spec) -> Spec:
    """A batch of images, reported as channels-last if the user made any source so."""
    channels_last = any(source.is_channels_last for source in sources)
    return sources[0].new(shape, order=channels_last_order(len(shape)) if channels_last else None)


def laid_out_like(result: Tensor, source: Tensor) -> Tensor:
    """A composite's result in the order that `image_spec` would have reported."""
    rank = result.ndim
    order = channels_last_order(rank) if source._spec.is_channels_last else tuple(range(rank))
    if result._spec.follows(order):
        return detached_view(result)
    return copy_p(result, dtype=result.dtype, order=order)


def _unchanged(result: Tensor) -> Tensor:
    return result


def _without_batch(result: Tensor) -> Tensor:
    return detached_view(result.squeeze(0))


def with_batch(input: Tensor, rank: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The input as a batch, and a function that takes the added dimension off a result."""
    if input._spec.ndim == rank + 2:
        return input, _unchanged
    check_rank("input", input, rank + 1, rank + 2)
    return input.unsqueeze(0), _without_batch


def check_planes(x: Tensor) -> None:
    if 0 in x._spec.shape[1:]:
        raise RuntimeError(f"input may be empty only in its batch, got shape {x._spec.shape}")


def check_has_pixels(x: Tensor) -> None:
    if 0 in (size := x._spec.shape[2:]):
        raise RuntimeError(f"input must not be empty in a spatial dimension, got size {size}")
