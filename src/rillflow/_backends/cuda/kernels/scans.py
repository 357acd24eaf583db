"""Running sums and products, in the widest dtype of their kind, as on the CPU.

At most a warp walks along a row. Where rows are split, a first launch reduces each split.
"""

from __future__ import annotations

import functools
import itertools

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.intrinsics import block_index
from rillflow._backends.cuda.kernels.elementwise import results_for
from rillflow._backends.cuda.kernels.reduction import PRODUCT, widest
from rillflow._backends.cuda.registry import builder
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import (
    SUM,
    Array,
    Monoid,
    Row,
    Stage,
    distances,
    joined,
    lanes_of,
    shuffled,
)
from rillflow._codegen.language import F64, I64, Value, Variable, where
from rillflow._core.spec import Spec
from rillflow._ops.reduce.cumulative import cumprod_p, cumsum_p


def _scan(row: Row, x: Array, result: Array, *, monoid: Monoid) -> None:
    """Only a row's last pieces can be masked, and no result depends on those."""

    def combine(a: Value, b: Value) -> Value:
        return monoid.combine((a,), (b,))[0]

    tiling, types = row.tiling, [F64 if x.register.is_float else I64]
    if tiling.stage is Stage.PARTIAL:
        row.reduce(monoid, lambda x: (widest(x),), x)
    (identity,) = start = row.identity(monoid, types)
    if tiling.stage is Stage.FINAL:
        start = row.partial_results(monoid, types, block_index(1))
    carry = Variable(*start)
    for turn in row.turns(x):
        for piece, (value,) in turn:
            terms = [widest(value)] if tiling.spans_rows else lanes_of(widest(value))
            running = list(itertools.accumulate(terms, combine))
            before, total = identity, running[-1]
            for distance in distances(1, tiling.width):
                other = shuffled(total, distance * tiling.across)
                before = where(row.rank & distance != 0, combine(other, before), before)
                total = combine(other, total)
            before = combine(carry.value, before)
            piece.store(result, joined([combine(before, own) for own in running]))
            carry.value = combine(carry.value, total)


def _build(monoid: Monoid, commands: CommandList, out: Spec, x: Buffer, *, dim: int) -> Buffer:
    (result,) = results_for(commands, [out], [x])
    rows = Rows(commands, [dim], [x, result], most_elements=16, in_order=True)
    rows.reduce(_scan, parts=1, monoid=monoid)
    return result


builder(cumsum_p)(functools.partial(_build, SUM))
builder(cumprod_p)(functools.partial(_build, PRODUCT))
