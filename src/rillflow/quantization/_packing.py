"""A matrix of weights as int8 *levels* and float32 *scales*, in the order that kernels read them.

A *group* is a stretch of one output's inputs, a *quad* is four inputs, and a *panel* is 16 outputs.
Levels have the shape (panels, groups, quads, 16, 4) and scales (panels, groups, 16), on every
processor. Zeros fill the last panel and group. So a panel is one run of memory, and one vector of
it meets one quad of the input.

A weight is `centre + spread * scale * level`. Each input has a *centre* and a *spread*, the two
rows of `columns`, which are 0 and 1 unless its weights are nearly the same for all outputs. Such a
column acts as a bias, and trained models feed it huge values: in GPT-2's last layer, 250 times the
usual. With its centre applied in float32, those no longer drown the other inputs of their group.
"""

from __future__ import annotations

from typing import NamedTuple

from rillflow._core.annotations import Shape, Tensor
from rillflow._core.dtype import float32, int8
from rillflow._operators import stack
from rillflow.nn import functional as F

PANEL, QUAD = 16, 4
TOP = 127
"""The level of a group's largest magnitude."""
LONGEST_GROUP = 65536
"""Its sum of products fits 32 bits."""
SMALLEST_SCALE = 2.0**-126
"""Its reciprocal is finite."""
_NEARLY_CONSTANT = 4  # A column's mean, in standard deviations.


class Packed(NamedTuple):
    levels: Tensor
    scales: Tensor
    columns: Tensor


def packed_shape(outputs: int, inputs: int, group_size: int | None) -> Shape:
    """The levels' shape. With no `group_size`, groups are as long as they can be."""
    groups = max(-(-inputs // (group_size or LONGEST_GROUP)), 1)
    length = group_size if group_size and groups > 1 else -(-inputs // groups)
    return -(-outputs // PANEL), groups, max(-(-length // QUAD), 1), PANEL, QUAD


def in_groups(x: Tensor, shape: Shape) -> Tensor:
    """From (..., inputs) to (..., groups, group's length), for levels of this shape."""
    _, groups, quads, *_ = shape
    spare = groups * quads * QUAD - x.shape[-1]
    return (F.pad(x, (0, spare)) if spare else x).unflatten(-1, (groups, quads * QUAD))


def rounded(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's levels, still as floats, and its scale. Kernels take the same steps."""
    scales = (groups.abs().amax(-1, keepdim=True) * (1 / TOP)).clamp(min=SMALLEST_SCALE)
    return (groups * scales.reciprocal()).round(), scales


def pack(levels: Tensor, scales: Tensor, columns: Tensor) -> Packed:
    """From levels (outputs, groups, length), and scales that broadcast to (outputs, groups, 1)."""
    outputs, groups, length = levels.shape
    panels, spare = -(-outputs // PANEL), (0, 0, 0, 0, 0, -outputs % PANEL)
    quads = F.pad(levels.to(int8), spare).reshape(panels, PANEL, groups, length // QUAD, QUAD)
    scales = F.pad(scales.expand(outputs, groups, 1), spare).reshape(panels, PANEL, groups)
    quads, scales = quads.permute(0, 2, 3, 1, 4), scales.permute(0, 2, 1)
    return Packed(quads.contiguous(), scales.contiguous(), columns)


def plain_columns(inputs: int, like: Tensor) -> Tensor:
    """Centres of 0 and spreads of 1."""
    return stack([like.new_zeros(inputs, dtype=float32), like.new_ones(inputs, dtype=float32)])


def _centred(weight: Tensor) -> tuple[Tensor, Tensor]:
    """What is left to round, and `columns`. No column's largest magnitude grows."""
    if not weight.numel():
        return weight, plain_columns(weight.shape[1], weight)
    mean = weight.mean(0)
    is_constant = mean.abs() > _NEARLY_CONSTANT * weight.std(0, correction=0)
    centres = mean.where(is_constant, 0.0)
    rest = weight - centres
    spreads = (rest.abs().amax(0) / weight.abs().amax(0)).where(is_constant, 1.0)
    return rest.div_(spreads.where(spreads > 0, 1.0)), stack([centres, spreads])


def quantized(weight: Tensor, group_size: int | None) -> Packed:
    """A matrix (outputs, inputs), with a scale for each group."""
    shape = packed_shape(weight.shape[0], weight.shape[1], group_size)
    rest, columns = _centred(weight.detach().to(float32))
    return pack(*rounded(in_groups(rest, shape)), columns)


def unpacked(levels: Tensor, outputs: int, inputs: int) -> Tensor:
    """The matrix (outputs, inputs), of anything that has the levels' shape."""
    return levels.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)[:outputs, :inputs]


def scaled(levels: Tensor, scales: Tensor, outputs: int, inputs: int) -> Tensor:
    """The float32 matrix of levels times scales."""
    return unpacked(levels.to(float32) * scales[:, :, None, :, None], outputs, inputs)


def dequantized(packed: Packed, outputs: int, inputs: int) -> Tensor:
    """The float32 weights."""
    levels, scales, columns = packed
    return scaled(levels, scales, outputs, inputs) * columns[1] + columns[0]
