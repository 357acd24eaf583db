"""Recurrent cells: a product and one pointwise launch for each step, in each direction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.formula_math import MATH
from rillflow._backends.cuda.kernels.products import multiply
from rillflow._backends.cuda.mapping import assign, map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._codegen.language import F32, Value
from rillflow._core.dtype import computing_dtype, float32
from rillflow._core.spec import Spec
from rillflow._ops.nn.gates import MODES
from rillflow._ops.nn.recurrence import recurrent_backward_p, recurrent_p

_MOST_STEPS = 1024  # A longer list takes too long to write.


def _check(x: Buffer) -> None:
    if computing_dtype(x.dtype) is not float32 or x.shape[0] > _MOST_STEPS:
        raise Unsupported


def _step(x: Buffer, t: int) -> Buffer:
    return x.view(x.shape[1:], x.strides[1:], t * x.strides[0])


def _gates(x: Buffer, count: int) -> list[Buffer]:
    size = x.shape[-1] // count
    return [x.narrow(x.ndim - 1, i * size, size) for i in range(count)]


def _advance(*values: Any, mode: str) -> tuple[Value, ...]:
    """From the gates of `x`, of the product and of the bias, and the state: `h` and the next."""
    cell = MODES[mode]
    x, product, bias = (values[i * cell.gates :][: cell.gates] for i in range(3))
    h = [a if b is None else a + b for a, b in zip(product, bias, strict=True)]
    return *h, *cell.advance(MATH[F32], x, h, values[3 * cell.gates :])


@builder(recurrent_p)
def _recurrent(
    commands: CommandList, out: Sequence[Spec], x: Buffer, weight: Buffer, bias: Buffer | None,
    *state: Buffer, mode: str,
) -> list[Buffer]:  # fmt: skip
    _check(x)
    h, *histories = (commands.empty(spec.shape, spec.dtype) for spec in out)
    count = MODES[mode].gates
    biases: Sequence[Any] = [None] * count if bias is None else _gates(bias, count)
    for history, first in zip(histories, state, strict=True):
        assign(commands, _step(history, 0), first)
    for t in range(x.shape[0]):
        before, after = ([_step(y, at) for y in histories] for at in (t, t + 1))
        product = _step(multiply(commands, before[0], weight.permute((1, 0))), 0)
        operands = *_gates(_step(x, t), count), *_gates(product, count), *biases, *before
        results = *_gates(_step(h, t), count), *after
        map_elements(commands, _advance, results, *operands, mode=mode)
    return [h, *histories]


def _retreat(product: Value | None, *values: Value, mode: str) -> tuple[Value, ...]:
    """The gates' gradients, and the earlier state's but for what passes through the weight.

    The operands are the gates of `x` and `h`, the earlier state, the gradient that it has from
    outside, and the later state's, whose first part lacks the `product`.
    """
    cell = MODES[mode]
    x, h = values[: cell.gates], values[cell.gates : 2 * cell.gates]
    rest = values[2 * cell.gates :]
    state, outside, later = (list(rest[i * cell.states :][: cell.states]) for i in range(3))
    later[0] = later[0] if product is None else later[0] + product
    projections, direct = cell.gradients(MATH[F32], x, h, state, later)
    earlier = (g + part for g, part in zip(outside, direct, strict=True))
    return *(gate for gates in projections for gate in gates), *earlier


@builder(recurrent_backward_p)
def _recurrent_backward(
    commands: CommandList, out: Sequence[Spec], x: Buffer, h: Buffer, weight: Buffer,
    *rest: Buffer, mode: str,
) -> list[Buffer]:  # fmt: skip
    _check(x)
    cell, steps = MODES[mode], x.shape[0]
    projections = [commands.empty(x.shape, x.dtype) for _ in out[: -cell.states]]
    later, product = [_step(g, steps) for g in rest[cell.states :]], None
    for t in reversed(range(steps)):
        earlier = [commands.empty(g.shape, float32) for g in later]
        results = [gate for y in projections for gate in _gates(_step(y, t), cell.gates)]
        gates = [gate for y in (x, h) for gate in _gates(_step(y, t), cell.gates)]
        operands = product, *gates, *(_step(y, t) for y in rest), *later
        map_elements(commands, _retreat, [*results, *earlier], *operands, mode=mode)
        later, product = earlier, _step(multiply(commands, _step(projections[-1], t), weight), 0)
    first = commands.empty(later[0].shape, x.dtype)
    map_elements(commands, Value.__add__, [first], later[0], product)
    return [*projections, first, *later[1:]]
