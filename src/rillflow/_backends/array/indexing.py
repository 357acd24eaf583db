"""Gathering and scattering. Positions are checked before anything is written."""

from collections.abc import Sequence
from typing import Any

from rillflow._backends.array.registry import (
    Array,
    Namespace,
    array_kernel,
    has_empty_tensor,
    host_kernel,
    wide,
)
from rillflow._core.checks import OutOfRange
from rillflow._core.dispatch.call import Call
from rillflow._core.spec import Spec
from rillflow._ops.index.counting import repeat_indices_p
from rillflow._ops.index.indexing import gather_p, index_p, index_put_p, nonzero_p, scatter_p
from rillflow._ops.index.scatter_reductions import scatter_reduce_p
from rillflow._ops.nn.embedding import embedding_p
from rillflow._ops.pointwise.requirements import required_p


def check_positions(index: Array, dim: int, size: int, wrap: bool = False) -> None:
    if index.size:
        low, high = int(index.min()), int(index.max())
        if high >= size or low < -size * wrap:
            wrong = high if high >= size else low
            raise OutOfRange(f"index {wrong} is out of range for dimension {dim}, of size {size}")


def lacks_atomic_add(call: Call) -> bool:
    """CuPy's `add.at` serves only some of the integer types, and no complex one."""
    accumulates = call.attrs.get("accumulate", True)
    return has_empty_tensor(call) or (accumulates and not call.out.dtype.is_floating_point)


def _subscript(x: Array, indices: Sequence[Array], dim: int, wrap: bool) -> tuple[Any, ...]:
    for axis, index in enumerate(indices, dim):
        check_positions(index, axis, x.shape[axis], wrap)
    return (*[slice(None)] * dim, *indices)


def _along(xp: Namespace, x: Array, index: Array, dim: int) -> tuple[Any, ...]:
    check_positions(index, dim, x.shape[dim])
    grid = xp.indices(index.shape, sparse=True)
    return (*grid[:dim], index, *grid[dim + 1 :])


def _put(
    xp: Namespace,
    x: Array,
    places: tuple[Any, ...],
    values: Array,
    combine: Any,
    into: Sequence[Array] = (),
) -> Array:
    """Write values over a copy of `x`, or merge them into it with the ufunc `combine`."""
    array = into[0] if into else xp.empty_like(x)
    if not xp.may_share_memory(array, x):
        array[...] = x
    if combine is None:
        array[places] = values
        return array
    totals = wide(array)
    by_element = len(places) == x.ndim and not isinstance(places[0], slice)
    if by_element and totals.flags.c_contiguous and x.size:
        flat = xp.ravel_multi_index(places, x.shape, "wrap")
        terms = xp.broadcast_to(wide(values), flat.shape)
        combine.at(totals.ravel(), flat.ravel(), terms.ravel())  # Only vectors have a fast loop.
    else:
        combine.at(totals, places, wide(values))
    if totals is not array:
        array[...] = totals
    return array


@array_kernel(index_p)
def _index(xp: Namespace, out: Spec, x: Array, *indices: Array, dim: int, wrap: bool) -> Array:
    picked = x[_subscript(x, indices, dim, wrap)]
    return picked if any(index.ndim for index in indices) else picked.copy()


@array_kernel(index_put_p, on_host=lacks_atomic_add)
def _index_put(
    xp: Namespace,
    out: Spec,
    x: Array,
    values: Array,
    *indices: Array,
    dim: int,
    wrap: bool,
    accumulate: bool,
    into: Sequence[Array] = (),
) -> Array:
    places = _subscript(x, indices, dim, wrap)
    return _put(xp, x, places, values, xp.add if accumulate else None, into)


@array_kernel(gather_p)
def _gather(xp: Namespace, out: Spec, x: Array, index: Array, *, dim: int) -> Array:
    return x[_along(xp, x, index, dim)]


@array_kernel(scatter_p, on_host=lacks_atomic_add)
def _scatter(
    xp: Namespace,
    out: Spec,
    x: Array,
    index: Array,
    source: Array,
    *,
    dim: int,
    accumulate: bool,
    into: Sequence[Array] = (),
) -> Array:
    return _put(xp, x, _along(xp, x, index, dim), source, xp.add if accumulate else None, into)


@host_kernel(scatter_reduce_p)
def _scatter_reduce(
    xp: Namespace, out: Spec, x: Array, index: Array, source: Array, *, dim: int, reduce: str
) -> Array:
    combine = {"prod": xp.multiply, "amax": xp.maximum, "amin": xp.minimum}[reduce]
    return _put(xp, x, _along(xp, x, index, dim), source, combine)


@array_kernel(nonzero_p)
def _nonzero(xp: Namespace, out: Spec, x: Array, *, count: int) -> Array:
    if len(positions := xp.argwhere(x)) != count:
        raise RuntimeError(
            f"the mask has {len(positions)} true elements, but there are values for {count}"
        )
    return positions


@array_kernel(embedding_p)
def _embedding(xp: Namespace, out: Spec, weight: Array, index: Array, **attrs: Any) -> Array:
    check_positions(index, 0, len(weight))
    return weight[index.ravel()].reshape(out.shape)


@host_kernel(repeat_indices_p)
def _repeat_indices(xp: Namespace, out: Spec, repeats: Array, *, total: int) -> Array:
    if (least := repeats.min(initial=0)) < 0:
        raise RuntimeError(f"repeats must not be negative, got {least}")
    if (needed := repeats.sum(dtype="float64")) != total:  # Integers could wrap around.
        raise RuntimeError(f"the repeats add up to {int(needed)}, but the output's size is {total}")
    return xp.repeat(xp.arange(len(repeats)), repeats)


@array_kernel(required_p)
def _required(xp: Namespace, out: Spec, x: Array, holds: Array, *, message: str) -> Array:
    if not holds.all():
        raise RuntimeError(message.format(x[~holds][0]))
    return x.copy()
