"""Gathering and scattering, for subscripts, embeddings and planes alike.

One side of a call is *near*: the result of a gather, or the values of a scatter. Threads walk over
it, and the indices choose each element's place in the *far* side. A bad index is reported, reads as
zero and is never written through.

Sums use atomics. Where there are none for the operation, or the order must be fixed, the entries
are sorted by their places, and one thread combines each run in its original order, as on the CPU.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda import faults
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import atomic
from rillflow._backends.cuda.kernels.searching import first_where
from rillflow._backends.cuda.kernels.sorting import sort_in_place
from rillflow._backends.cuda.mapping import assign, laid_out
from rillflow._backends.cuda.memory import DeviceArray
from rillflow._backends.cuda.positions import Array, lanes_along, load, store, walk
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import REAL_DTYPES, Elements
from rillflow._backends.loop_order import Axis, merged, physical_order
from rillflow._codegen.language import (
    I32,
    I64,
    Value,
    Variable,
    larger,
    smaller,
    unrolled,
    when,
    where,
)
from rillflow._core.checks import OutOfRange
from rillflow._core.dtype import float32, float64, int32, int64
from rillflow._core.modes import settings
from rillflow._core.spec import Shape, Spec, broadcast_shapes, channels_last_order
from rillflow._ops.index.indexing import gather_p, index_p, index_put_p, scatter_p
from rillflow._ops.index.scatter_reductions import scatter_reduce_p
from rillflow._ops.nn.embedding import embedding_p
from rillflow._ops.nn.pooling import pick_p, unpool_p

_HAVE_ATOMICS = float32, float64, int32, int64
_WIDENED_PER_VALUE = 4  # A half target up to so many times the values is summed in a float32 copy.

_COMBINATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": lambda a, b: a | b if a.type.bits == 1 else a + b,
    "prod": operator.mul,
    "amax": lambda a, b: a | b if a.type.bits == 1 else where(b != b, b, larger(a, b)),
    "amin": lambda a, b: a & b if a.type.bits == 1 else where(b != b, b, smaller(a, b)),
}


class _Subscript(NamedTuple):
    """The far side's dimensions from `dim` on are chosen by `indices`, in the near side's shape."""

    indices: Sequence[Buffer]
    dim: int
    follows: Sequence[int | None]
    """For each dimension of the near side, the one of the far side that steps with it."""
    wrap: bool = False

    @property
    def shape(self) -> Shape:
        return self.indices[0].shape

    def axes(self, near: Buffer, far: Buffer, order: Sequence[int]) -> list[Axis]:
        """Each has a size, and the strides of the near side, the far side and the indices."""
        steps = [0 if dim is None else far.strides[dim] for dim in self.follows]
        columns = self.shape, near.expand(self.shape).strides, steps
        rows = [*zip(*columns, *(index.strides for index in self.indices), strict=True)]
        return merged(rows[dim] for dim in order)

    def views(self, near: Buffer, far: Buffer, axes: Sequence[Axis]) -> list[Buffer]:
        """Both sides and the indices over some axes. The far side ends with the chosen ones."""
        shape, near_steps, far_steps, *steps = zip(
            *(axes or [(1,) + (0,) * (2 + len(self.indices))]), strict=True
        )
        chosen = slice(self.dim, self.dim + len(self.indices))
        return [
            near.view(shape, near_steps),
            far.view((*shape, *far.shape[chosen]), (*far_steps, *far.strides[chosen])),
            *(index.view(shape, own) for index, own in zip(self.indices, steps, strict=True)),
        ]


def _consecutive(x: Buffer, indices: Sequence[Buffer], dim: int, wrap: bool) -> _Subscript:
    shared, end = broadcast_shapes(*(index.shape for index in indices)), dim + len(indices)
    shape, trailing = (*x.shape[:dim], *shared, *x.shape[end:]), (1,) * (x.ndim - end)
    spread = [i.view((*i.shape, *trailing), (*i.strides, *trailing)).expand(shape) for i in indices]
    return _Subscript(spread, dim, [*range(dim), *[None] * len(shared), *range(end, x.ndim)], wrap)


def _along(index: Buffer, dim: int) -> _Subscript:
    return _Subscript([index], dim, [None if d == dim else d for d in range(index.ndim)])


def _fault(commands: CommandList, operator: str) -> tuple[int, int]:
    message = "index {} is out of range for dimension {}, of size {}"
    return faults.check(commands, OutOfRange, message, operator)


def _place(
    at: list[Value], far: Array, indices: list[Array], dim: Value, wrap: bool, fault: Any
) -> tuple[list[Value], Value]:
    """A position in the far side, which is always in bounds, and whether it is the right one."""
    chosen, checks = [], []
    for i, (index, size) in enumerate(zip(indices, far.shape[len(at) :], strict=True)):
        given, limit = index.load(at).to(I64), size.to(I64)
        position = where(given < 0, given + limit, given) if wrap else given
        is_valid = faults.require(fault, (position >= 0) & (position < limit), given, dim + i, size)
        chosen.append(where(is_valid, position, 0).to(size.type))
        checks.append(is_valid)
    return [*at, *chosen], functools.reduce(operator.and_, checks)


def _move(target: Elements, source: Elements, lanes: int, is_kept: Value | None = None) -> None:
    """Copy bits, as words where there are enough."""
    here, there, nbytes = target.memory, source.memory, lanes * source.dtype.itemsize
    if nbytes >= 4:
        here, there, lanes = here.cast(I32), there.cast(I32), nbytes // 4
    bits = there.load(0, lanes=lanes)
    here.store(0, bits if is_kept is None else where(is_kept, bits, 0))


def _gather(
    at: list[Value], near: Array, far: Array, indices: list[Array], dim: Value, *,
    wrap: bool, lanes: int, fault: Any,
) -> None:  # fmt: skip
    place, is_valid = _place(at, far, indices, dim, wrap, fault)
    _move(near.at(at), far.at(place), lanes, is_valid)


def _scatter(
    at: list[Value], near: Array, far: Array, indices: list[Array], dim: Value, *,
    wrap: bool, lanes: int, fault: Any, adds: bool,
) -> None:  # fmt: skip
    place, is_valid = _place(at, far, indices, dim, wrap, fault)
    with when(is_valid):
        if adds:
            value = near.load(at)
            atomic("fadd" if value.type.is_float else "add", far.at(place).memory, 0, value)
        else:
            _move(far.at(place), near.at(at), lanes)


def _as_bits(x: Buffer) -> Buffer:
    if x.dtype.itemsize > 8:
        raise Unsupported
    return x.as_bits()


def _lanes(near: Buffer, far: Buffer, indices: Sequence[Buffer]) -> int:
    last = near.ndim - 1
    return 1 if any(index.strides[last] for index in indices) else lanes_along(last, near, far)


def _gathered(
    commands: CommandList, x: Buffer, subscript: _Subscript, operator: str, is_image: bool = False
) -> Buffer:
    rank = len(subscript.shape)
    order = channels_last_order(rank) if is_image else tuple(range(rank))
    result = commands.empty(subscript.shape, x.dtype, order)
    sides = _as_bits(result), _as_bits(x)
    near, far, *indices = subscript.views(*sides, subscript.axes(*sides, order))
    walk(
        commands, _gather, near.shape, near, far, indices, subscript.dim, wrap=subscript.wrap,
        lanes=_lanes(near, far, indices), fault=_fault(commands, operator),
    )  # fmt: skip
    return result


def lies_channels_last(x: Buffer) -> bool:
    """Whether its channels are closer together than its pixels."""
    pixels = [step for n, step in zip(x.shape[2:], x.strides[2:], strict=True) if n > 1 and step]
    return bool(pixels) and x.shape[1] > 1 and 0 < x.strides[1] < min(pixels)


@builder(index_p)
def _index(
    commands: CommandList, out: Spec, x: Buffer, *indices: Buffer, dim: int, wrap: bool
) -> Buffer:
    is_image = out.ndim == x.ndim > 3 and lies_channels_last(x)
    return _gathered(commands, x, _consecutive(x, indices, dim, wrap), "indexing", is_image)


@builder(embedding_p)
def _embedding(
    commands: CommandList, out: Spec, weight: Buffer, index: Buffer, **attrs: Any
) -> Buffer:
    return _gathered(commands, weight, _consecutive(weight, [index], 0, False), "embedding")


@builder(gather_p)
def _gather_along(
    commands: CommandList, out: Spec, x: Buffer, index: Buffer, *, dim: int
) -> Buffer:
    return _gathered(commands, x, _along(index, dim), "gather")


def _destinations(
    at: list[Value], keys: Array, sources: Array, near: Array, far: Array, indices: list[Array],
    dim: Value, *, wrap: bool, fault: Any,
) -> None:  # fmt: skip
    """Each entry's offsets in both sides. One with a bad index gets the key -1."""
    place, is_valid = _place(at, far, indices, dim, wrap, fault)
    keys.store(at, where(is_valid, far.offset(place), -1))
    sources.store(at, near.offset(at))  # type: ignore[arg-type]


def _combine_runs(
    at: list[Value], keys: Array, entries: Array, sources: Array, near: Array, far: Array,
    *, combination: str, lanes: int,
) -> None:  # fmt: skip
    """A position is an entry's rank, and then a place in its slice."""
    (rank, *inside), key = at, keys.load(at[:1])
    is_first = (rank == 0) | (keys.load([larger(rank - 1, 0)]) != key)
    with when(is_first & (key >= 0)):
        count, target = keys.shape[0], far.at(inside).moved(key)
        stop = Variable(rank + 1)
        with when(keys.load([smaller(rank + 1, count - 1)]) == key):
            stop.value = first_where(lambda i: keys.load([i]) > key, rank, count)

        def source(i: Value) -> Elements:
            return near.at(inside).moved(sources.elements.item(entries.load([i])))

        if combination == "last":
            _move(target, source(stop.value - 1), lanes)
            return
        total, combine = Variable(load(target, lanes)), _COMBINATIONS[combination]
        for i in unrolled(rank, stop.value, 4):
            total.value = combine(total.value, load(source(i), lanes))
        store(target, total.value)


def _scatter_in_order(
    commands: CommandList, target: Buffer, values: Buffer, subscript: _Subscript,
    combination: str, fault: tuple[int, int],
) -> None:  # fmt: skip
    """An entry is a position along the axes where values can meet. The others span its slice."""
    axes = subscript.axes(values, target, range(len(subscript.shape)))
    can_meet = [not step or any(steps) for _, _, step, *steps in axes]
    between = [axis for axis, meets in zip(axes, can_meet, strict=True) if meets]
    within = [axis for axis, meets in zip(axes, can_meet, strict=True) if not meets]
    near, far, *indices = subscript.views(values, target, between)
    keys, sources = (commands.empty(near.shape, int64) for _ in range(2))
    arguments = keys, sources, near, far, indices, subscript.dim
    walk(commands, _destinations, near.shape, *arguments, wrap=subscript.wrap, fault=fault)
    keys, sources = (x.view([x.numel]) for x in (keys, sources))
    entries = sort_in_place(commands, keys)
    within.sort(key=lambda axis: -axis[2])
    shape, near_steps, far_steps = ([axis[i] for axis in within] for i in range(3))
    near, far, *_ = subscript.views(values, target, [*between, *within])
    lanes = lanes_along(near.ndim - 1, near, far, most=8) if within else 1
    slices = values.view(shape, near_steps), target.view(shape, far_steps)
    walk(
        commands, _combine_runs, (keys.numel, *shape), keys, entries, sources, *slices,
        combination=combination, lanes=lanes,
    )  # fmt: skip


def _scatter_into(
    commands: CommandList, target: Buffer, values: Buffer, subscript: _Subscript,
    combination: str, operator: str,
) -> Buffer:  # fmt: skip
    fault, adds, result = _fault(commands, operator), combination == "sum", target
    if combination == "last":
        target, values = _as_bits(target), _as_bits(values)
    elif target.dtype not in REAL_DTYPES:
        raise Unsupported
    is_inexact = target.dtype.is_floating_point
    is_small = target.numel <= _WIDENED_PER_VALUE * math.prod(subscript.shape)
    if adds and target.dtype._is_half and is_small and not settings.deterministic:
        target = laid_out(commands, target, target.order, float32)
    if combination == "last":
        is_ordered = settings.deterministic and any(values.expand(subscript.shape).strides)
    else:
        is_ordered = not (adds and target.dtype in _HAVE_ATOMICS)
        is_ordered = is_ordered or (is_inexact and settings.deterministic)
    if is_ordered:
        _scatter_in_order(commands, target, values, subscript, combination, fault)
        return result
    shape = subscript.shape
    layouts = [x.expand(shape).strides for x in (values, *subscript.indices)]
    order = physical_order(shape, layouts, tuple(range(len(shape))))
    near, far, *indices = subscript.views(values, target, subscript.axes(values, target, order))
    walk(
        commands, _scatter, near.shape, near, far, indices, subscript.dim, wrap=subscript.wrap,
        lanes=1 if adds else _lanes(near, far, indices), adds=adds, fault=fault,
    )  # fmt: skip
    return result if target.slot == result.slot else assign(commands, result, target)


def _copy_unless_same(
    backend: Any, layouts: Sequence[Any], stream: Any, target: int, source: int
) -> None:
    if target == source and layouts[0] == layouts[1]:
        return
    current, backend.local.stream = backend.enter(), stream  # A graph has streams of its own.
    try:
        backend.copy(DeviceArray(target, *layouts[0]), DeviceArray(source, *layouts[1]))
    finally:
        backend.local.stream = current


def _target(
    commands: CommandList, x: Buffer, others: Sequence[Buffer], into: Sequence[Buffer]
) -> list[Buffer]:
    """Memory with the values of `x`, and the other operands, safe from the writes to it.

    A target is nearly always `x` itself, and may be any operand that lies as it does. But only a
    run sees addresses.
    """
    if not into:
        return [assign(commands, commands.empty(x.shape, x.dtype, x.order), x), *others]
    (target,) = into

    def apart(other: Buffer) -> Buffer:
        if (other.shape, other.strides, other.dtype) != (target.shape, target.strides, x.dtype):
            return other
        return assign(commands, commands.empty(other.shape, other.dtype, other.order), other)

    safe = [*map(apart, others)]
    if target != x:
        size, dtype = x.dtype.itemsize, x.dtype._numpy
        layouts = [(x.shape, dtype, tuple(size * n for n in y.strides)) for y in (target, x)]
        commands.call(functools.partial(_copy_unless_same, commands.backend, layouts), target, x)
    return [target, *safe]


@builder(index_put_p)
def _index_put(
    commands: CommandList, out: Spec, x: Buffer, values: Buffer, *indices: Buffer,
    dim: int, wrap: bool, accumulate: bool, into: Sequence[Buffer] = (),
) -> Buffer:  # fmt: skip
    target, values, *safe = _target(commands, x, [values, *indices], into)
    subscript, combination = _consecutive(x, safe, dim, wrap), "sum" if accumulate else "last"
    return _scatter_into(commands, target, values, subscript, combination, "index_put")


@builder(scatter_p, scatter_reduce_p)
def _scatter_along(
    commands: CommandList, out: Spec, x: Buffer, index: Buffer, source: Buffer, *,
    dim: int, accumulate: bool = False, reduce: str = "last", into: Sequence[Buffer] = (),
) -> Buffer:  # fmt: skip
    target, index, source = _target(commands, x, [index, source], into)
    combination = "sum" if accumulate else reduce
    return _scatter_into(commands, target, source, _along(index, dim), combination, "scatter")


def _planes(x: Buffer) -> Buffer | None:
    """Images as (batch, channel, flat position), if their strides allow it."""
    axes = merged(zip(x.shape[2:], x.strides[2:], strict=True)) or [(1, 0)]
    return (
        x.view((*x.shape[:2], axes[0][0]), (*x.strides[:2], axes[0][1])) if not axes[1:] else None
    )


def _in_planes(positions: Buffer, shape: Shape) -> _Subscript:
    return _Subscript([positions.expand(shape)], 2, [0, 1, *[None] * (len(shape) - 2)])


@builder(pick_p)
def _pick(commands: CommandList, out: Spec, x: Buffer, positions: Buffer) -> Buffer:
    planes: Any = _planes(x) or _planes(laid_out(commands, x))
    subscript = _in_planes(positions, out.shape)
    return _gathered(commands, planes, subscript, "sampling", lies_channels_last(planes))


@builder(unpool_p)
def _unpool(
    commands: CommandList, out: Spec, values: Buffer, positions: Buffer, **attrs: Any
) -> Buffer:
    order = channels_last_order(out.ndim) if lies_channels_last(values) else None
    result = assign(commands, commands.empty(out.shape, out.dtype, order), 0)
    planes: Any = _planes(result)
    _scatter_into(commands, planes, values, _in_planes(positions, values.shape), "sum", "sampling")
    return result
