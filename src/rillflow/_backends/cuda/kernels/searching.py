"""Bisection, and the positions that it finds in running totals."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rillflow._backends.cuda import faults
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.mapping import laid_out, map_elements
from rillflow._backends.cuda.positions import Array, walk
from rillflow._backends.cuda.registry import builder, inline
from rillflow._backends.elements import REAL_DTYPES
from rillflow._codegen.language import I64, Value, Variable, constant, repeat, smaller, when, where
from rillflow._core.dtype import int64
from rillflow._core.spec import Spec
from rillflow._ops.index.counting import repeat_indices_p
from rillflow._ops.index.indexing import nonzero_p
from rillflow._ops.index.searching import searchsorted_p
from rillflow._ops.reduce.cumulative import cumsum_p


def first_where(holds: Callable[[Value], Value], start: Value | int, stop: Value) -> Value:
    """The first position from which on a condition holds, or else `stop`."""
    low = Variable(start if isinstance(start, Value) else constant(start, stop.type))
    high = Variable(stop)
    with repeat() as repetition:
        repetition.stop_if(low.value >= high.value)
        middle = (low.value + high.value) >> 1
        found = holds(middle)
        low.value, high.value = (
            where(found, low.value, middle + 1),
            where(found, middle, high.value),
        )
    return low.value


def _search(at: list[Value], result: Array, sequence: Array, values: Array, *, right: bool) -> None:
    value, row = values.load(at), at[: len(sequence.shape) - 1]

    def is_past(i: Value) -> Value:
        probe = sequence.load([*row, i])
        if right:
            return (probe > value) | ((probe != probe) & (value == value))
        return (probe >= value) | (probe != probe)

    result.store(at, first_where(is_past, 0, sequence.shape[-1]))


@builder(searchsorted_p)
def _searchsorted(
    commands: CommandList, out: Spec, sequence: Buffer, values: Buffer, *, right: bool
) -> Buffer:
    if values.dtype not in REAL_DTYPES:
        raise Unsupported
    result = commands.empty(out.shape, int64)
    walk(commands, _search, out.shape, result, sequence, values, right=right)
    return result


def _running_totals(commands: CommandList, counts: Buffer) -> Buffer:
    flat = laid_out(commands, counts, dtype=int64).view([counts.numel])
    return inline(commands, cumsum_p, flat, dim=0)


def _owners(
    at: list[Value], result: Array, totals: Array, shape: list[Value], *, fault: Sequence[Value]
) -> None:
    """The coordinates of the count that a row falls in. Wrong totals give ones out of range."""
    size, count = totals.shape[0], result.shape[0].to(I64)
    total = totals.load([size - 1])
    with when(at[0] == 0):
        faults.require(fault, total == count, total, count)
    flat = smaller(first_where(lambda i: totals.load([i]) > at[0].to(I64), 0, size), size - 1)
    for dim, length in reversed(list(enumerate(shape))):
        result.store([at[0], dim], where(total == count, flat % length, length))
        flat = flat // length


@builder(nonzero_p)
def _nonzero(commands: CommandList, out: Spec, x: Buffer, *, count: int) -> Buffer:
    result = commands.empty(out.shape, int64, (1, 0))
    message = "the mask has {} true elements, but there are values for {}"
    fault = faults.check(commands, RuntimeError, message, "nonzero")
    walk(commands, _owners, [count], result, _running_totals(commands, x), x.shape, fault=fault)
    return result


def _checked_counts(count: Value, total: Value, *fault: Value) -> Value:
    """Counts are capped, so that their sum cannot wrap around to the total."""
    count = count.to(I64)
    faults.require(fault, count >= 0, count)
    return where((count < 0) | (count > total), total + 1, count)


@builder(repeat_indices_p)
def _repeat_indices(commands: CommandList, out: Spec, repeats: Buffer, *, total: int) -> Buffer:
    counts, name = commands.empty(repeats.shape, int64), "repeat_interleave"
    fault = faults.check(commands, RuntimeError, "repeats must not be negative, got {}", name)
    map_elements(commands, _checked_counts, [counts], repeats, total, *fault)
    message = "the repeats do not add up to the output's size, {1}"
    fault = faults.check(commands, RuntimeError, message, name)
    result, totals = commands.empty(out.shape, out.dtype), _running_totals(commands, counts)
    walk(commands, _owners, [total], result.view([total, 1]), totals, repeats.shape, fault=fault)
    return result
