"""Gathering and scattering. Positions are checked, and clamped, since TOSA itself cannot raise.

TOSA's `scatter` forbids repeated positions. Here every target looks for its sources instead, which
takes work in proportion to the targets times the sources.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._backends.array.indexing import check_positions
from rillflow._core.checks import OutOfRange
from rillflow._core.dtype import int32
from rillflow._core.spec import Shape, Spec
from rillflow._ops.index.indexing import gather_p, index_p, index_put_p, scatter_p
from rillflow._ops.index.scatter_reductions import scatter_reduce_p
from rillflow._ops.nn.embedding import embedding_p
from rillflow._ops.nn.pooling import pick_p, unpool_p
from rillflow._ops.shape.views import replaced
from rillflow.export._tosa import functions as m
from rillflow.export._tosa.arithmetic import (
    Term,
    cast,
    extreme,
    numeric,
    product,
    reduce,
    working_dtype,
)
from rillflow.export._tosa.ir import Value, constant, filled
from rillflow.export._tosa.lowerings.table import lowering
from rillflow.export._tosa.movement import concat, crop, expand, gather, move, narrow, reshape, take


def positions_along(x: Value, dim: int) -> Term:
    positions = constant(np.arange(x.shape[dim]), int32)
    return Term(reshape(positions, replaced((1,) * x.ndim, dim, -1)))


def _in_range(index: Value, dim: int, size: int, wrap: bool = False) -> Value:
    if index.array is not None:
        check_positions(index.array, dim, size, wrap)
        return constant(index.array % size, int32)
    given = Term(cast(index, working_dtype(index.dtype)))
    is_inside = (given >= -size * wrap) & (given < size)
    requirement = f"an index is out of range for dimension {dim}, of size {size}"
    term = m.checked(Term(cast(index, int32)), is_inside, requirement, OutOfRange)
    return m.clip(m.where(term < 0, term + size, term) if wrap else term, 0, size - 1).value


def _merged(x: Value, indices: Sequence[Value], dim: int, wrap: bool) -> tuple[Value, Value]:
    """`x` as (before, indexed, after), and the positions along the middle."""
    stop, flat = dim + len(indices), None
    for axis, index in enumerate(indices, dim):
        term = Term(_in_range(index, axis, x.shape[axis], wrap))
        flat = term if flat is None else flat * x.shape[axis] + term
    assert flat is not None
    return reshape(x, (math.prod(x.shape[:dim]), math.prod(x.shape[dim:stop]), -1)), flat.value


def _rows(x: Value, dim: int) -> Value:
    """As (batch, position along `dim`, 1)."""
    return reshape(move(x, dim, -1), (-1, x.shape[dim], 1))


def _from_rows(rows: Value, shape: Shape, dim: int) -> Value:
    return move(reshape(rows, (*shape[:dim], *shape[dim + 1 :], shape[dim])), -1, dim)


def _facing(x: Value, index: Value, dim: int) -> Value:
    """The part of `x` that an index reaches, which may be smaller in the other dimensions."""
    return crop(x, (0,) * x.ndim, replaced(index.shape, dim, x.shape[dim]))


@lowering(embedding_p, widens=False)
def _embedding(out: Spec, weight: Value, index: Value, **attrs: Any) -> Value:
    return take(weight, 0, _in_range(index, 0, weight.shape[0]))


@lowering(index_p, widens=False)
def _index(out: Spec, x: Value, *indices: Value, dim: int, wrap: bool) -> Value:
    table, positions = _merged(x, indices, dim, wrap)
    return take(table, 1, positions)


@lowering(gather_p, widens=False)
def _gather(out: Spec, x: Value, index: Value, *, dim: int) -> Value:
    positions = _rows(_in_range(index, dim, x.shape[dim]), dim)
    picked = gather(_rows(_facing(x, index, dim), dim), reshape(positions, positions.shape[:2]))
    return _from_rows(picked, out.shape, dim)


def _planes(x: Value) -> Value:
    return reshape(x, (*x.shape[:2], -1))


@lowering(pick_p, widens=False)
def _pick(out: Spec, x: Value, positions: Value) -> Value:
    positions = _planes(expand(positions, out.shape))
    return _gather(out.new(positions.shape), _planes(x), positions, dim=2)


def _scattered(table: Value, positions: Value, sources: Value, kind: str | None) -> Value:
    """Sources (batch, source, feature) go to rows of a table: over them, or merged by `kind`."""
    batch, rows, features = table.shape
    positions = reshape(positions, (batch, 1, -1, 1))
    targets = Term(constant(np.arange(rows).reshape(-1, 1, 1), int32))
    hits = Term(positions) == targets
    if kind is None:  # The last source wins, and any source beats the row itself.
        chosen = reduce(
            "max", m.where(hits, positions_along(positions, 2) + rows, targets).value, [2]
        )
        return gather(concat([table, sources], 1), reshape(chosen, (batch, rows)))
    table, sources = numeric(table), numeric(sources)
    old = reshape(table, (batch, rows, 1, features))
    neutral = {"sum": 0, "prod": 1}.get(kind, Term(old))
    terms = m.where(hits, Term(reshape(sources, (batch, 1, -1, features))), neutral).value
    terms = concat([old, terms], 2)
    if kind in ("amax", "amin"):
        return extreme(terms, [2], largest=kind == "amax")
    return product(terms, [2]) if kind == "prod" else reduce(kind, terms, [2])


@lowering(index_put_p)
def _index_put(
    out: Spec, x: Value, values: Value, *indices: Value, dim: int, wrap: bool, accumulate: bool
) -> Value:
    table, positions = _merged(x, indices, dim, wrap)
    before, rows, after = table.shape
    values = expand(values, (*x.shape[:dim], *positions.shape, *x.shape[dim + len(indices) :]))
    values = move(reshape(cast(values, x.dtype), (before, -1, after)), 1, 0)
    table, values = (reshape(a, (1, -1, before * after)) for a in (move(table, 1, 0), values))
    result = _scattered(table, positions, values, "sum" if accumulate else None)
    return move(reshape(result, (rows, before, after)), 0, 1)


@lowering(scatter_p, scatter_reduce_p)
def _scatter(
    out: Spec,
    x: Value,
    index: Value,
    source: Value,
    *,
    dim: int,
    accumulate: bool = False,
    reduce: str | None = None,
) -> Value:
    part = _facing(x, index, dim)
    operands = part, _in_range(index, dim, x.shape[dim]), expand(source, index.shape)
    table, positions, sources = (_rows(a, dim) for a in operands)
    result = _scattered(table, positions, sources, "sum" if accumulate else reduce)
    result = cast(_from_rows(result, part.shape, dim), x.dtype)
    for axis, (reached, size) in enumerate(zip(part.shape, x.shape, strict=True)):
        rest = crop(x, (0,) * x.ndim, replaced(result.shape, axis, size))
        result = concat([result, narrow(rest, axis, reached, size - reached)], axis)
    return result


@lowering(unpool_p)
def _unpool(out: Spec, values: Value, positions: Value, *, size: Shape, **hints: object) -> Value:
    zeros = filled((*out.shape[:2], math.prod(size)), 0, values.dtype)
    positions = _planes(expand(positions, values.shape))
    return _scatter(out, zeros, positions, _planes(values), dim=2, accumulate=True)
