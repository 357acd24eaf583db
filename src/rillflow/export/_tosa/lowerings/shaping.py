"""Filling, copying, views, and writes through views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.array.registry import as_element
from rillflow._core.modes import quietly
from rillflow._core.spec import Shape, Spec
from rillflow._graph.windows import Frame, Step, update_p, window_p
from rillflow._ops.creation.factories import full_p, iota_p
from rillflow._ops.shape.conversion import copy_p
from rillflow._ops.shape.rearranging import flip_p
from rillflow._ops.shape.shaping import cat_p
from rillflow.export._tosa import movement
from rillflow.export._tosa.arithmetic import cast
from rillflow.export._tosa.ir import Inexpressible, Value, constant, filled, sole_element
from rillflow.export._tosa.lowerings.table import lowering
from rillflow.export._tosa.movement import concat, narrow, reshape, take
from rillflow.export._tosa.refusals import REFUSED

_STEPS: dict[str, Callable[[Value, Any], Value]] = {
    "reshape": reshape,
    "permute": movement.transpose,
    "slice": movement.sliced,
    "expand": movement.expand,
}


@lowering(full_p)
def _full(out: Spec, value: Any, **attrs: Any) -> Value:
    element = quietly(as_element, 0 if value is None else value, out.dtype)
    return filled(out.shape, element, out.dtype)


@lowering(iota_p)
def _iota(out: Spec, *, count: int, **attrs: Any) -> Value:
    return constant(np.arange(count))


@lowering(copy_p, widens=False)
def _copy(out: Spec, x: Value, **attrs: Any) -> Value:
    return x


@lowering(flip_p, widens=False)
def _flip(out: Spec, x: Value, *, dims: Shape) -> Value:
    for dim in dims if x.ndim else ():
        x = movement.reverse(x, dim)
    return x


@lowering(cat_p, widens=False)
def _cat(out: Spec, *pieces: Value, dim: int) -> Value:
    """One tensor amid a single repeated element is constant padding."""
    pieces = tuple(x for x in pieces if x.numel)
    elements = list(map(sole_element, pieces))
    bodies = [i for i, x in enumerate(elements) if x is None]
    fills = {x.tobytes(): x for x in elements if x is not None}
    if len(bodies) != 1 or len(fills) != 1:
        return concat(pieces, dim)
    body, before = pieces[bodies[0]], sum(x.shape[dim] for x in pieces[: bodies[0]])
    after = out.shape[dim] - before - body.shape[dim]
    return movement.pad_along(body, dim, before, after, *fills.values())


def _positions(frame: Frame) -> np.ndarray:
    """Where each of the window's elements lies in the flattened base."""
    layout, view = frame.layout, frame.view
    if view.dtype is not layout.dtype:
        raise Inexpressible(REFUSED["view_dtype"])
    in_memory = np.arange(layout.numel, dtype=np.int32).reshape(layout.shape)
    in_memory = in_memory.transpose(np.argsort(layout.strides)[::-1]).ravel()
    strides = [step * in_memory.itemsize for step in view.strides]
    start = frame.offset // view.dtype.itemsize
    return np.lib.stride_tricks.as_strided(in_memory[start:], view.shape, strides)


@lowering(window_p, widens=False)
def _window(out: Spec, x: Value, *, frame: Frame) -> Value:
    if (steps := frame.steps()) is None:
        return take(reshape(x, (-1,)), 0, _positions(frame))
    for kind, argument in steps:
        x = _STEPS[kind](x, argument)
    return x


def _overwritten(x: Value, dim: int, places: np.ndarray, new: Value) -> Value:
    sources = np.arange(size := x.shape[dim])
    sources[places] = size + np.arange(len(places))
    return take(concat([x, new], dim), dim, sources)


def _with_slice(x: Value, spans: Sequence[range], new: Value) -> Value:
    """One dimension at a time: the slab that holds the slice is mended, and then put back."""
    for dim, (span, size) in enumerate(zip(spans, x.shape, strict=True)):
        if len(span) < size:
            slab = movement.sliced(
                x, [span if d == dim else range(n) for d, n in enumerate(x.shape)]
            )
            slab = _with_slice(slab, [*map(range, slab.shape[: dim + 1]), *spans[dim + 1 :]], new)
            if span.step > 1:
                return _overwritten(x, dim, np.array(span), slab)
            tail = narrow(x, dim, span.stop, size - span.stop)
            return concat([narrow(x, dim, 0, span.start), slab, tail], dim)
    return new


def _written(x: Value, steps: Sequence[Step], new: Value) -> Value:
    """Go down the steps to the window, and undo each on the way back."""
    if not steps:
        return new
    kind, argument = steps[0]
    new = _written(_STEPS[kind](x, argument), steps[1:], new)
    if kind == "permute":
        return movement.transpose(new, movement.inverse(argument))
    return _with_slice(x, argument, new) if kind == "slice" else reshape(new, x.shape)


@lowering(update_p, widens=False)
def _update(out: Spec, x: Value, new: Value, *, frame: Frame) -> Value:
    new, steps = movement.expand(cast(new, x.dtype), frame.view.shape), frame.steps()
    if steps is None or any(kind == "expand" for kind, _ in steps):
        return _overwritten(reshape(x, (-1,)), 0, _positions(frame).ravel(), reshape(new, (-1,)))
    return _written(x, steps, new)
