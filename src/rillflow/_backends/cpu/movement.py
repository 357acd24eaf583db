"""Copies, casts, fills, joins, flips and borders, in any real dtype, on the pointwise kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._backends.array.padding import fill_with_borders
from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import copy, evaluate, identity, with_numbers_as
from rillflow._backends.cpu.registry import (
    always,
    largest_tensor,
    outweighs_numpy,
    suits,
)
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.elements import is_supported
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import bool_, float32
from rillflow._core.spec import Shape, Spec, channels_last_order, stride_order
from rillflow._ops.creation.factories import full_p
from rillflow._ops.shape.conversion import assign_p, copy_p
from rillflow._ops.shape.padding import Widths, pad_p
from rillflow._ops.shape.rearranging import flip_p
from rillflow._ops.shape.shaping import cat_p


def empty_for(spec: Spec) -> np.ndarray:
    return replay.empty(spec.shape, spec.dtype._numpy, spec.byte_strides)


def _is_copyable(call: Call) -> bool:
    source, out = call.operands[-1], call.out
    dtypes = {out.dtype} if source.is_number else {out.dtype, source.dtype}
    is_slow_in_numpy = any(dtype._is_half for dtype in dtypes)
    is_common = out.dtype is float32 and dtypes <= {float32, bool_}
    work = always(call) if is_slow_in_numpy and not source.is_number else largest_tensor(call)
    return (
        (suits if is_common or is_slow_in_numpy else outweighs_numpy)(call, work)
        and not source.dtype.is_complex
        and all(is_supported(dtype._numpy) for dtype in dtypes)
    )


def _bind_copy(call: Call) -> Kernel | None:
    """A copy in an order that the user chose is made in that order. Any other stays as it lies."""
    out, count, is_ordered = call.out, len(call.operands), call.attrs.get("order") is not None

    def kernel(*arrays: Any) -> Any:
        source, *into = arrays[count - 1 :]
        if not (into or is_ordered):
            order = stride_order(out.strides)
            return evaluate(identity, [source], out.shape, order, dtypes=(out.dtype._numpy,))
        destination = into[0] if into else empty_for(out)
        copy(destination, source)
        return destination

    return with_numbers_as(out.dtype, call, replay.Replayed(kernel)) if _is_copyable(call) else None


def _full(out: Spec, value: Any, **attrs: Any) -> np.ndarray:
    result = empty_for(out)
    copy(result, value)
    return result


def concatenate(out: Spec, *pieces: np.ndarray, dim: int) -> np.ndarray:
    """Between convolutions, following the bulk of the data saves two transpositions."""
    bulk = max(pieces, key=np.size)
    is_channels_last = bulk.ndim > 2 and bulk.strides[1] == bulk.itemsize < bulk.strides[-1]
    result = empty_for(out.new(order=channels_last_order(out.ndim)) if is_channels_last else out)
    ends = list(itertools.accumulate(piece.shape[dim] for piece in pieces))
    for part, piece in zip(np.split(result, ends[:-1], dim), pieces, strict=True):
        copy(part, piece)
    return result


def flip(out: Spec, x: np.ndarray, *, dims: Shape) -> np.ndarray:
    result = empty_in_order(x.shape, stride_order(x.strides), x.dtype)
    copy(result, np.flip(x, dims))
    return result


def pad(out: Spec, x: np.ndarray, *, widths: Widths, mode: str) -> np.ndarray:
    result = empty_in_order(out.shape, stride_order(x.strides), x.dtype)
    return fill_with_borders(result, x, widths, mode, copy)


def _bind(kernel: Callable[..., np.ndarray], call: Call) -> Kernel | None:
    """Each operand costs a launch, so it is their mean size that counts."""
    dtype, operands = call.out.dtype, call.operands
    if not call.out.ndim or any(x is None or x.dtype.is_complex for x in operands):
        return None
    if not (is_supported(dtype._numpy) and outweighs_numpy(call, call.out.numel / len(operands))):
        return None
    function = functools.partial(kernel, call.out, **call.attrs)
    return with_numbers_as(dtype, call, replay.Replayed(function))


copy_p.register("cpu", _bind_copy)
assign_p.register("cpu", _bind_copy)
for _primitive, _kernel in (full_p, _full), (cat_p, concatenate), (flip_p, flip), (pad_p, pad):
    _primitive.register("cpu", functools.partial(_bind, _kernel))
