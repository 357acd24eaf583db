"""PyTorch's top-level forms of functions in `nn.functional`, whose arguments differ from those."""

from __future__ import annotations

from rillflow._core.annotations import Tensor
from rillflow._core.checks import as_int, check_choice, check_rank
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._ops.nn import embedding, grid_sampling

_INTERPOLATIONS = dict(enumerate(["bilinear", "nearest", "bicubic"]))
_PADDINGS = dict(enumerate(["zeros", "border", "reflection"]))


@operator(FLOW, name="embedding")
def _embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`nn.functional.embedding`, with the table first. A negative `padding_idx` names no row."""
    row = as_int("padding_idx", padding_idx)
    return embedding.embedding(
        indices, weight, row if row >= 0 else None, None, 2.0, scale_grad_by_freq, sparse
    )


@operator(FLOW)
def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`nn.functional.grid_sample`, with the modes by number, in the order that it lists them."""
    check_choice("interpolation_mode", interpolation_mode, _INTERPOLATIONS, RuntimeError)
    check_choice("padding_mode", padding_mode, _PADDINGS, RuntimeError)
    modes = _INTERPOLATIONS[interpolation_mode], _PADDINGS[padding_mode]
    return grid_sampling.grid_sample(input, grid, *modes, align_corners)


def _publish_grid_sampler(rank: int) -> None:
    def function(
        input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
    ) -> Tensor:
        check_rank("input", input, rank + 2)
        return grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)

    function.__doc__ = f"`grid_sampler`, for {rank}-d images only."
    operator(FLOW, name=f"grid_sampler_{rank}d")(function)


_publish_grid_sampler(2)
_publish_grid_sampler(3)
