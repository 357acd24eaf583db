"""Layer and RMS norm. A row that fits in registers is read once in each direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import results_for
from rillflow._backends.cuda.registry import builder
from rillflow._backends.cuda.row_math import centred_moments, pivot, rsqrt, share_of_row
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import SUM, Array, Cursor, Row
from rillflow._backends.elements import Elements
from rillflow._codegen.language import I64, Value, Variable, constant, when, where
from rillflow._core.spec import Spec
from rillflow._ops.nn.row_norms import row_norm_as, row_norm_backward_p, row_norm_p

_RESIDENT_THREADS = 512  # Of a multiprocessor, if each may take 128 registers.


def scaled(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * weight


class _Statistics:
    """A row's centre and its factor. With `g`, also the line through its weighted gradients."""

    def __init__(
        self, row: Row, x: Array, eps: Value, centred: bool, g: Any = None, weight: Any = None
    ) -> None:
        zero = constant(0, x.register * row.tiling.row_lanes)
        self.pivot = pivot(row, x) if centred else zero

        def terms(x: Value, g: Any, weight: Any) -> tuple[Value, ...]:
            d = x - self.pivot
            pairs = [d] if g is None else [d, scaled(g, weight)]
            return (*(y * d for y in pairs), *(pairs if centred else ()))

        sums, share = row.reduce(SUM, terms, x, g, weight), share_of_row(row, x.register)
        count = 1 if g is None else 2
        products, totals = sums[:count], sums[count:] or (zero, zero)
        self.shift, variance = centred_moments(totals[0], products[0], share)
        self.factor = rsqrt(variance + eps.to(x.register))
        if g is not None:
            self.level = totals[1] * share
            self.slope = (products[1] * share - self.shift * self.level) * self.factor

    def standard(self, x: Value) -> Value:
        return (x - self.pivot - self.shift) * self.factor

    def input_grad(self, x: Value, g: Value, weight: Any) -> Value:
        return (scaled(g, weight) - self.level - self.standard(x) * self.slope) * self.factor


def row_norm(
    row: Row, x: Array, weight: Any, bias: Any, result: Array, eps: Value, *, centred: bool
) -> None:
    statistics = _Statistics(row, x, eps, centred)

    def normalized(x: Value, weight: Any, bias: Any) -> Value:
        y = scaled(statistics.standard(x), weight)
        return y if bias is None else y + bias

    row.fill(result, normalized, x, weight, bias)


@builder(row_norm_p, row_norm_as.primitive)
def _build(
    commands: CommandList, out: Spec, x: Buffer, *affine: Any, eps: float, centred: bool, **_: Any
) -> Buffer:
    (result,) = results_for(commands, [out], [x])
    rows = Rows(commands, [x.ndim - 1], [x, *affine, result], most_elements=16)
    rows.launch(row_norm, eps, centred=centred)
    return result


def row_norm_backward(
    row: Row,
    x: Array,
    g: Array,
    weight: Any,
    x_grad: Array,
    partials: Sequence[Elements],
    eps: Value,
    *,
    centred: bool,
) -> None:
    """A team takes many rows, and adds up its terms of the weight's and the bias's gradients."""
    (pieces,), lanes = row.held, row.tiling.lanes
    sums = [[Variable(constant(0, x.register * lanes)) for _ in partials] for _ in pieces]
    for _ in row.with_later_rows():
        statistics = _Statistics(row, x, eps, centred, g, weight)
        row.fill(x_grad, statistics.input_grad, x, g, weight)
        for piece, totals in zip(row.held[0], sums, strict=True):
            terms = piece.load(g) * statistics.standard(piece.load(x)), piece.load(g)
            for total, term in zip(totals, terms, strict=True):
                total.value = where(row.is_real, total.value + term, total.value)
    for piece, totals in zip(pieces, sums, strict=True):
        offset = row.team * row.length.to(I64) + piece.position.to(I64)
        with when(piece.is_real):
            for memory, total in zip(partials, totals, strict=True):
                Cursor.dense(memory.moved(offset), lanes).store(total.value)


def _row_norm_input_grad(
    row: Row, x: Array, g: Array, weight: Any, x_grad: Array, *rest: Any, centred: bool
) -> None:
    *kept, eps = rest
    statistics = _Statistics(row, x, eps, centred, g, weight)
    row.fill(x_grad, statistics.input_grad, x, g, weight)
    row.store(*zip(kept, (statistics.pivot, statistics.shift, statistics.factor), strict=True))


def _row_norm_affine_grads(row: Row, x: Array, g: Array, *rest: Array) -> None:
    def terms(x: Value, g: Value, pivot: Value, shift: Value, factor: Value) -> tuple[Value, ...]:
        return g * ((x - pivot - shift) * factor), g

    row.store(*zip(rest[3:], row.reduce(SUM, terms, x, g, *rest[:3]), strict=True))


def sum_pair(row: Row, a: Array, b: Array, *results: Array) -> None:
    row.store(*zip(results, row.reduce(SUM, lambda a, b: (a, b), a, b), strict=True))


def slices(x: Buffer) -> list[Buffer]:
    return [x.view(x.shape[1:], x.strides[1:], i * x.strides[0]) for i in range(x.shape[0])]


def holds_rows(rows: Rows) -> bool:
    return rows.tiling.is_held and not rows.tiling.spans_rows and not rows.tiling.is_ragged


def launch_backward(
    commands: CommandList,
    rows: Rows,
    launch: Callable[..., None],
    grads: Sequence[Buffer],
    *,
    eps: float,
    centred: bool,
    resident_threads: int = _RESIDENT_THREADS,
) -> None:
    """`launch` a form of `row_norm_backward`, and add its partial sums up into `grads`."""
    tiling = rows.tiling
    teams = tiling.threads // tiling.width
    resident = commands.backend.facts.multiprocessors * max(resident_threads // tiling.threads, 1)
    blocks = min(-(-rows.count // teams), resident)
    partials = slices(commands.empty((2, blocks * teams, rows.length), grads[0].dtype))
    launch(partials, eps, blocks=blocks, centred=centred)
    Rows(commands, [0], [*partials, *grads]).reduce(sum_pair, parts=2)


@builder(row_norm_backward_p)
def _build_backward(
    commands: CommandList,
    out: Sequence[Spec],
    g: Buffer,
    x: Buffer,
    weight: Buffer | None,
    *,
    eps: float,
    centred: bool,
) -> Sequence[Buffer]:
    (x_grad,), last, dtype = results_for(commands, out[:1], [x]), x.ndim - 1, out[1].dtype
    grads = [commands.empty(spec.shape, dtype) for spec in out[1:]]
    rows = Rows(commands, [last], arrays := [x, g, weight, x_grad], most_elements=16)
    if holds_rows(rows):
        launch = functools.partial(rows.launch, row_norm_backward)
        launch_backward(commands, rows, launch, grads, eps=eps, centred=centred)
    else:
        statistics = slices(commands.empty((3, *x.shape[:last], 1), dtype))
        rows = Rows(commands, [last], [*arrays, *statistics], most_elements=16)
        rows.launch(_row_norm_input_grad, eps, centred=centred)
        columns = Rows(commands, range(last), [x, g, *statistics, *grads], most_elements=16)
        columns.reduce(_row_norm_affine_grads, parts=2)
    return x_grad, *grads
