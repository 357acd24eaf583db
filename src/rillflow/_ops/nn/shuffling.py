"""Moving elements between channels and pixels, and among channels."""

from __future__ import annotations

from rillflow._core.annotations import Shape, Tensor
from rillflow._core.checks import as_int, check_min_rank, check_positive
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.spec import MemoryFormat
from rillflow._ops.nn.sliding import laid_out_like


def positive_int(name: str, value: int) -> int:
    check_positive(name, value := as_int(name, value))
    return value


def _rearranged(x: Tensor, digits: Shape, order: Shape, shape: Shape) -> Tensor:
    """A copy with the last dimensions split into `digits`, put in `order` and joined as `shape`."""
    lead = x._spec.shape[: x.ndim - len(shape)]
    moved = x.view(*lead, *digits).permute(*range(len(lead)), *(len(lead) + d for d in order))
    copy = moved.clone(memory_format=MemoryFormat.contiguous_format)
    return laid_out_like(copy.view(*lead, *shape), x)


def channels_to_pixels(input: Tensor, rows: int, columns: int) -> Tensor:
    """Each run of channels becomes a block of `rows` by `columns` pixels."""
    check_min_rank("input", input, 3)
    channels, height, width = input._spec.shape[-3:]
    left, spare = divmod(channels, rows * columns)
    if spare:
        raise RuntimeError(
            f"input must have a multiple of {rows * columns} channels, got {channels}"
        )
    digits, shape = (left, rows, columns, height, width), (left, height * rows, width * columns)
    return _rearranged(input, digits, (0, 3, 1, 4, 2), shape)


@operator(FLOW | NN)
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Trade channels for pixels: (..., C r², H, W) becomes (..., C, H r, W r).

    >>> F.pixel_shuffle(flow.arange(4).view(4, 1, 1), 2)
    tensor([[[0, 1],
             [2, 3]]])
    """
    factor = positive_int("upscale_factor", upscale_factor)
    return channels_to_pixels(input, factor, factor)


@operator(FLOW | NN)
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`: (..., C, H r, W r) becomes (..., C r², H, W)."""
    factor = positive_int("downscale_factor", downscale_factor)
    check_min_rank("input", input, 3)
    channels, height, width = input._spec.shape[-3:]
    if height % factor or width % factor:
        raise RuntimeError(f"height and width must be multiples of {factor}, got {height, width}")
    rows, columns = height // factor, width // factor
    digits = channels, rows, factor, columns, factor
    return _rearranged(input, digits, (0, 2, 4, 1, 3), (channels * factor**2, rows, columns))


@operator(FLOW | NN, aliases=["native_channel_shuffle"])
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the groups of channels in (batch, channels, *size).

    >>> F.channel_shuffle(flow.arange(6).view(1, 6, 1), 2).flatten()
    tensor([0, 3, 1, 4, 2, 5])
    """
    groups = positive_int("groups", groups)
    check_min_rank("input", input, 3)
    channels, *size = shape = input._spec.shape[1:]
    if channels % groups:
        raise RuntimeError(f"input must have a multiple of {groups} channels, got {channels}")
    digits = groups, channels // groups, *size
    return _rearranged(input, digits, (1, 0, *range(2, len(digits))), shape)
