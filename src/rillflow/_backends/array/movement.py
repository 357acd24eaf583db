"""Filling, copying and rearranging."""

import itertools
from collections.abc import Sequence
from typing import Any

from rillflow._backends.array.registry import (
    Array,
    Namespace,
    array_kernel,
    as_element,
    host_kernel,
)
from rillflow._core.dtype import DType, Kind
from rillflow._core.spec import Shape, Spec, channels_last_order
from rillflow._core.storage import empty_array
from rillflow._ops.creation.factories import full_p, iota_p
from rillflow._ops.creation.grids import combinations_p
from rillflow._ops.shape.conversion import assign_p, copy_p
from rillflow._ops.shape.rearranging import flip_p
from rillflow._ops.shape.shaping import cat_p


def _castable(x: Array, dtype: DType) -> Array:
    """`x` in a form whose cast to `dtype` is defined, and silent."""
    if x.dtype == dtype._numpy:
        return x
    if x.dtype.kind == "c" and Kind.BOOL < dtype._kind < Kind.COMPLEX:
        x = x.real
    if x.dtype.kind not in "biuc" and x.itemsize < 4:
        x = x.astype("float32")
    narrow_integer = dtype._kind is Kind.INTEGER and dtype.itemsize < 4
    return x.astype("int64") if narrow_integer and x.dtype.kind == "f" else x


@array_kernel(full_p)
def _full(xp: Namespace, out: Spec, value: Any, **attrs: Any) -> Array:
    array = xp.asarray(empty_array(out))
    if value is not None:
        array.fill(as_element(value, out.dtype))
    return array


@array_kernel(iota_p)
def _iota(xp: Namespace, out: Spec, *, count: int, **attrs: Any) -> Array:
    return xp.arange(count, dtype="int64")


@host_kernel(combinations_p)
def _combinations(
    xp: Namespace, out: Spec, *, count: int, r: int, repeating: bool, **attrs: Any
) -> Array:
    choose = itertools.combinations_with_replacement if repeating else itertools.combinations
    positions = itertools.chain.from_iterable(choose(range(count), r) if out.numel else ())
    return xp.fromiter(positions, "int64", out.numel).reshape(out.shape)


@array_kernel(copy_p)
def _copy(xp: Namespace, out: Spec, x: Array, **attrs: Any) -> Array:
    array = xp.asarray(empty_array(out))
    array[...] = _castable(x, out.dtype)
    return array


@array_kernel(assign_p)
def _assign(
    xp: Namespace, out: Spec, target: Array, source: Any, into: Sequence[Array] = ()
) -> Array:
    array = into[0] if into else xp.asarray(empty_array(out))
    convert = _castable if isinstance(source, xp.ndarray) else as_element
    array[...] = convert(source, out.dtype)
    return array


@array_kernel(cat_p)
def _cat(xp: Namespace, out: Spec, *pieces: Array, dim: int) -> Array:
    # Between convolutions, following the bulk of the data saves two transpositions.
    bulk = max(pieces, key=lambda piece: piece.size)
    channels_last = bulk.ndim > 2 and bulk.strides[1] == bulk.itemsize < bulk.strides[-1]
    layout = out.new(order=channels_last_order(out.ndim)) if channels_last else out
    return xp.concatenate(pieces, dim, out=xp.asarray(empty_array(layout)))


@array_kernel(flip_p)
def _flip(xp: Namespace, out: Spec, x: Array, *, dims: Shape) -> Array:
    return xp.flip(x, dims).copy("K")
