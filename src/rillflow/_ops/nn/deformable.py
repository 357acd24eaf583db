"""Deformable convolution (Dai et al., 2017): sample the moved taps, then multiply them."""

from __future__ import annotations

import math

from rillflow._core.annotations import Ints, Shape, Tensor
from rillflow._core.checks import (
    FLOATING,
    check_kind,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import NN, operator
from rillflow._ops.creation.factories import arange
from rillflow._ops.nn.convolution import add_bias, check_operands, conv_p
from rillflow._ops.nn.grid_sampling import linear_taps, sampled
from rillflow._ops.nn.sliding import Sliding, check_planes


def _undeformed(like: Tensor, sliding: Sliding, output: Shape, dim: int) -> Tensor:
    """Where the windows' taps lie along one dimension. It broadcasts as (*kernel, *output)."""
    taps = arange(sliding.kernel[dim], device=like.device) * sliding.dilation[dim]
    corners = arange(output[dim], device=like.device) * sliding.stride[dim] - sliding.before[dim]
    places = taps.view(-1, 1, 1) + corners
    return places if dim else places.unsqueeze(-1)


@operator(NN)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`conv2d` with each tap of each window moved by an offset, and scaled by a mask.

    `offset` is (batch, offset groups * taps * 2, *output size), with pairs of (down, right) in
    pixels. `mask` is (batch, offset groups * taps, *output size). The shapes imply the numbers of
    groups and of offset groups.

    >>> half_right = flow.tensor([0.0, 0.5]).view(1, 2, 1, 1).expand(1, 2, 1, 2)
    >>> F.deform_conv2d(flow.tensor([[[[2.0, 4.0]]]]), half_right, flow.ones(1, 1, 1, 1))
    tensor([[[[3., 2.]]]])
    """
    for name, tensor in {"input": input, "offset": offset, "weight": weight}.items():
        check_rank(name, tensor, 4)
    check_same_dtype(input=input, offset=offset, mask=mask)
    check_kind("input", input.dtype, FLOATING)
    check_planes(input)
    (batch, channels), size = input.shape[:2], input._spec.shape[2:]
    sliding = Sliding.checked(2, weight._spec.shape[2:], stride, padding, dilation)
    output, taps = sliding.output_size(size), math.prod(sliding.kernel)
    if not weight.shape[1] or channels % weight.shape[1]:
        raise RuntimeError(
            f"the weight's channels must divide the input's {channels}, got shape"
            f" {weight._spec.shape}"
        )
    groups = channels // weight.shape[1]
    check_operands(input, weight, bias, groups)
    offset_groups = offset.shape[1] // (2 * taps)
    if not offset_groups or channels % offset_groups:
        raise RuntimeError(
            f"offset must have {2 * taps} channels for each of some equal groups of the input's"
            f" {channels}, got shape {offset._spec.shape}"
        )
    check_shape("offset", offset, (batch, offset_groups * taps * 2, *output))

    # Each offset group is sampled as an image of its own.
    planes = batch * offset_groups
    x = input._upcast().reshape(planes, channels // offset_groups, *size)
    moves = offset._upcast().reshape(planes, 1, *sliding.kernel, 2, *output).unbind(4)
    places = [move + _undeformed(x, sliding, output, dim) for dim, move in enumerate(moves)]
    patches = sampled(x, list(map(linear_taps, places, size)))
    if mask is not None:
        check_shape("mask", mask, (batch, offset_groups * taps, *output))
        patches = patches * mask._upcast().reshape(moves[0].shape)
    columns = patches.reshape(batch, channels * taps, *output)
    filters = weight._upcast().flatten(1)[..., None, None]
    sums = conv_p(columns, filters, sliding=Sliding.checked(2, 1, 1, 0, 1), groups=groups)
    return add_bias(sums, bias, input.dtype)
