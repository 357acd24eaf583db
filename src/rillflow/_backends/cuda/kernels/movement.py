"""Filling, copying and rearranging."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import THREADS, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import grid_loop
from rillflow._backends.cuda.kernels.elementwise import number_as, results_for
from rillflow._backends.cuda.mapping import assign, assign_many
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import Elements
from rillflow._codegen.language import Value
from rillflow._core.spec import Shape, Spec, channels_last_order, stride_order
from rillflow._ops.creation.factories import full_p, iota_p
from rillflow._ops.shape.conversion import assign_p, copy_p
from rillflow._ops.shape.padding import Widths, pad_p
from rillflow._ops.shape.rearranging import flip_p
from rillflow._ops.shape.shaping import cat_p


def _empty(commands: CommandList, out: Spec) -> Buffer:
    return commands.empty(out.shape, out.dtype, stride_order(out.strides))


def _filled(commands: CommandList, target: Buffer, source: Buffer | Number) -> Buffer:
    given = number_as(source, target.dtype) if isinstance(source, Number) else source
    return assign(commands, target, given)


@builder(full_p, takes_empty=True)
def _full(commands: CommandList, out: Spec, value: Number | None, **attrs: Any) -> Buffer:
    result = _empty(commands, out)
    return result if value is None else _filled(commands, result, value)


def _count(result: Elements, count: Value) -> None:
    for index in grid_loop(count):
        result.store(index, index)


@builder(iota_p)
def _iota(commands: CommandList, out: Spec, *, count: int, **attrs: Any) -> Buffer:
    result = _empty(commands, out)
    commands.launch(_count, commands.blocks_for(count), THREADS, result, count)
    return result


@builder(copy_p)
def _copy(
    commands: CommandList, out: Spec, x: Buffer, *, order: Shape | None, **attrs: Any
) -> Buffer:
    """A copy in an order that the user chose is made in that order. Any other stays as it lies."""
    result = results_for(commands, [out], [x])[0] if order is None else _empty(commands, out)
    return assign(commands, result, x)


@builder(assign_p)
def _assign(
    commands: CommandList,
    out: Spec,
    target: Buffer,
    source: Buffer | Number,
    into: Sequence[Buffer] = (),
) -> Buffer:
    return _filled(commands, (into or results_for(commands, [out], [source, target]))[0], source)


@builder(cat_p, takes_empty=True)
def _cat(commands: CommandList, out: Spec, *pieces: Buffer, dim: int) -> Buffer:
    """Between convolutions, following the bulk of the data saves two transpositions."""
    if not out.numel:
        raise Unsupported
    bulk = max(pieces, key=lambda piece: piece.numel)
    is_channels_last = bulk.ndim > 2 and bulk.strides[1] == 1 < min(bulk.strides[-1], bulk.shape[1])
    order = channels_last_order(out.ndim) if is_channels_last else stride_order(out.strides)
    result = commands.empty(out.shape, out.dtype, order)
    starts = itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)
    places = zip(starts, pieces, strict=False)
    assign_many(commands, [(result.narrow(dim, start, x.shape[dim]), x) for start, x in places])
    return result


def _stepping(x: Buffer, dim: int, start: int, length: int, step: int) -> Buffer:
    part = x.narrow(dim, start, length)
    return part.view(part.shape, [n * step if d == dim else n for d, n in enumerate(x.strides)])


@builder(flip_p)
def _flip(commands: CommandList, out: Spec, x: Buffer, *, dims: Shape) -> Buffer:
    (result,) = results_for(commands, [out], [x])
    for dim in dims:
        x = _stepping(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return assign(commands, result, x)


@builder(pad_p)
def _pad(commands: CommandList, out: Spec, x: Buffer, *, widths: Widths, mode: str) -> Buffer:
    """The middle, the edges and the corners are each a copy of a view."""
    result = commands.empty(out.shape, out.dtype, x.order)
    pairs = [(result, x)]
    for dim, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        head, tail, step = {
            "reflect": (before, size - 2, -1),
            "replicate": (0, size - 1, 0),
            "circular": (size - before, 0, 1),
        }[mode]
        parts = (0, head, before, step), (before, 0, size, 1), (before + size, tail, after, step)
        pairs = [
            (target.narrow(dim, place, length), _stepping(source, dim, start, length, stride))
            for target, source in pairs
            for place, start, length, stride in parts
            if length
        ]
    assign_many(commands, pairs)
    return result
