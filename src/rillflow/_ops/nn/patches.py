"""Cutting images into their sliding windows, and adding windows back together."""

from __future__ import annotations

import math

from rillflow._core import sbp
from rillflow._core.annotations import Ints, Shape, Spec, Tensor
from rillflow._core.checks import INEXACT, check_kind, check_positive, per_dimension
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind
from rillflow._ops.nn.sliding import PLANES, Sliding, check_one_for_each, check_planes, with_batch
from rillflow._ops.shape.views import detached_view

_KINDS = INEXACT | {Kind.BOOL}


def _signatures(x: Spec, **attrs: object) -> list[sbp.Signature]:
    return sbp.signatures([PLANES], PLANES, linear=[(0,)])


@primitive(
    grad=(lambda g, x_spec, sliding: fold_p(g, size=x_spec.shape[2:], sliding=sliding),),
    sbp=_signatures,
)
def patches_p(x: Spec, *, sliding: Sliding) -> Spec:
    """A copy of every window, as (batch, channel, *kernel, *output)."""
    check_kind("input", x.dtype, _KINDS)
    return x.new((*x.shape[:2], *sliding.kernel, *sliding.output_size(x.shape[2:])))


@primitive(grad=(lambda g, sliding: patches_p(g, sliding=sliding),), sbp=_signatures)
def fold_p(patches: Spec, *, size: Shape, sliding: Sliding) -> Spec:
    """The transpose of `patches`: each window is added where it came from."""
    check_kind("input", patches.dtype, _KINDS)
    return patches.new((*patches.shape[:2], *size))


def _sliding(kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Sliding:
    named = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    for name, value in named.items():
        check_one_for_each(name, value, 2)
    return Sliding.checked(2, kernel_size, stride, padding, dilation)


@operator(NN)
def unfold(
    input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """Each window of images as a column: the result is (batch, channels * taps, windows).

    >>> F.unfold(flow.arange(6.0).view(1, 2, 3), (2, 2)).T
    tensor([[0., 1., 3., 4.],
            [1., 2., 4., 5.]])
    """
    x, unbatch = with_batch(input, 2)
    check_planes(x)
    patches = patches_p(x, sliding=_sliding(kernel_size, dilation, padding, stride))
    return unbatch(detached_view(patches.flatten(4).flatten(1, 3)))


@operator(NN)
def fold(
    input: Tensor,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Tensor:
    """Put the columns of `unfold` back into images of `output_size`, adding where they overlap.

    >>> F.fold(flow.ones(4, 2), (2, 3), (2, 2))
    tensor([[[1., 2., 1.],
             [1., 2., 1.]]])
    """
    columns, unbatch = with_batch(input, 1)
    check_planes(columns)
    check_one_for_each("output_size", output_size, 2)
    check_positive("output_size", size := per_dimension("output_size", output_size, 2))
    sliding = _sliding(kernel_size, dilation, padding, stride)
    (batch, rows, count), output = columns.shape, sliding.output_size(size)
    channels, spare = divmod(rows, math.prod(sliding.kernel))
    if spare or count != math.prod(output):
        raise RuntimeError(
            f"input must have a multiple of {math.prod(sliding.kernel)} rows, one for each tap, and"
            f" {math.prod(output)} columns, one for each window; got shape {input._spec.shape}"
        )
    patches = columns.reshape(batch, channels, *sliding.kernel, *output)
    return unbatch(fold_p(patches, size=size, sliding=sliding))
