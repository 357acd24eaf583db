"""OneFlow's gathers and scatters, whose positions are rows of coordinates or come in batches."""

from __future__ import annotations

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import check_min_rank, check_shape
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._ops.creation.factories import arange
from rillflow._ops.index.indexing import index_p, index_put_p


@operator(FLOW)
def batch_gather(input: Tensor, indices: Tensor) -> Tensor:
    """Pick slices along the last dimension of `indices`. Those before it are batch dimensions.

    >>> flow.batch_gather(flow.tensor([[1, 2], [3, 4]]), flow.tensor([[1], [0]]))
    tensor([[2],
            [3]])
    """
    check_min_rank("indices", indices, 1)
    check_min_rank("input", input, indices.ndim)
    batch = input.shape[: indices.ndim - 1]
    check_shape("indices", indices, (*batch, indices.shape[-1]))
    grid = [
        arange(size, device=input.device).view(size, *[1] * (len(batch) - dim))
        for dim, size in enumerate(batch)
    ]
    return index_p(input, *grid, indices, dim=0, wrap=False)


def _coordinates(name: str, rows: Tensor, ndim: int) -> tuple[Tensor, ...]:
    check_min_rank(name, rows, 1)
    if not 1 <= rows.shape[-1] <= ndim:
        raise RuntimeError(
            f"{name} must end in rows of 1 to {ndim} coordinates, got shape {rows._spec.shape}"
        )
    return rows.unbind(-1)


@operator(FLOW)
def gather_nd(input: Tensor, index: Tensor) -> Tensor:
    """The element or slice at each row of coordinates in `index`.

    >>> flow.gather_nd(flow.tensor([[1, 2], [3, 4]]), flow.tensor([[1, 0], [0, 1]]))
    tensor([3, 2])
    """
    return index_p(input, *_coordinates("index", index, input.ndim), dim=0, wrap=False)


def _put(x: Tensor, index: Tensor, updates: Tensor, accumulate: bool) -> Tensor:
    coordinates = _coordinates("the index", index, x.ndim)
    check_shape("the update", updates, (*index.shape[:-1], *x.shape[len(coordinates) :]))
    return index_put_p(x, updates, *coordinates, dim=0, wrap=False, accumulate=accumulate)


@operator(FLOW)
def scatter_nd(index: Tensor, update: Tensor, shape: Ints) -> Tensor:
    """Zeros of a shape, with `update` added at the places that `gather_nd` would read.

    >>> flow.scatter_nd(flow.tensor([[2], [0]]), flow.tensor([5, 6]), [4])
    tensor([6, 0, 5, 0])
    """
    return _put(update.new_zeros(shape), index, update, accumulate=True)


@operator(FLOW)
def tensor_scatter_nd_update(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`tensor` with `updates` written at the places that `gather_nd` would read."""
    return _put(tensor, indices, updates, accumulate=False)
