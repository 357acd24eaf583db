"""A recurrent cell's run over a whole sequence, as one primitive in each direction.

Step by step, dispatch would cost more than a small cell's arithmetic, and the weight would be
repacked and its gradient summed at every step.

`x` is the input's projection, (step, batch, gates * size), and `h` the hidden state's. A history is
one part of the state before the first step and after each, (step + 1, batch, size).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._core import sbp
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import FLOATING, INEXACT, check_kind, check_same_dtype, check_shape
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.matmul import matmul_p
from rillflow._ops.nn.gates import MODES, Parts
from rillflow._ops.pointwise.selection import where
from rillflow._ops.shape.padding import pad
from rillflow._ops.shape.shaping import cat, stack


class Math(NamedTuple):
    """What the loops below need of tensors, or of arrays."""

    sigmoid: Callable[..., Any]
    tanh: Callable[..., Any]
    where: Callable[..., Any]
    split: Callable[..., Any]
    concatenate: Callable[..., Any]
    stack: Callable[..., Any]


TENSORS = Math(Tensor.sigmoid, Tensor.tanh, where, Tensor.chunk, cat, stack)


def scan(
    m: Math, x: Any, weight: Any, bias: Any, *state: Any, mode: str, projection: Any = None
) -> tuple[Any, ...]:
    """Every step's `h`, then the histories. A `projection` narrows each new hidden state."""
    cell, steps, states = MODES[mode], [], [state]
    for inputs in x:
        h = state[0] @ weight.T if bias is None else state[0] @ weight.T + bias
        x_gates, h_gates = (m.split(y, cell.gates, 1) for y in (inputs, h))
        hidden, *rest = cell.advance(m, x_gates, h_gates, state)
        state = hidden if projection is None else hidden @ projection.T, *rest
        steps.append(h)
        states.append(state)
    return m.stack(steps), *map(m.stack, zip(*states, strict=True))


def scan_backward(m: Math, x: Any, h: Any, weight: Any, *rest: Any, mode: str) -> tuple[Any, ...]:
    """See `recurrent_backward_p`."""
    cell, steps = MODES[mode], list[Parts]()
    histories, grads = rest[: cell.states], rest[cell.states :]
    totals = [g[-1] for g in grads]
    for t in reversed(range(len(x))):
        x_gates, h_gates = (m.split(y[t], cell.gates, 1) for y in (x, h))
        projections, direct = cell.gradients(m, x_gates, h_gates, [y[t] for y in histories], totals)
        steps.append([m.concatenate(parts, 1) for parts in projections])
        totals = [g[t] + part for g, part in zip(grads, direct, strict=True)]
        totals[0] = totals[0] + steps[-1][-1] @ weight
    return *map(m.stack, zip(*reversed(steps), strict=True)), *totals


_SEQUENCE, _STATE = (None, "batch"), ("batch",)


def _backward_signatures(
    x: Spec, h: Spec, weight: Spec, *rest: Spec, mode: str
) -> list[sbp.Signature]:
    cell = MODES[mode]
    results = *[_SEQUENCE] * (2 - cell.adds_projections), *[_STATE] * cell.states
    return sbp.signatures([_SEQUENCE, _SEQUENCE, (), *[_SEQUENCE] * len(rest)], *results)


@primitive(decompose=functools.partial(scan_backward, TENSORS), sbp=_backward_signatures)
def recurrent_backward_p(
    x: Spec, h: Spec, weight: Spec, *rest: Spec, mode: str
) -> tuple[Spec, ...]:
    """The gradients for `x`, for `h` unless it is the same, and for the first state.

    `rest` is the histories, and then their gradients.
    """
    cell = MODES[mode]
    return *[x.new()] * (2 - cell.adds_projections), *[x.new(rest[0].shape[1:])] * cell.states


def _grad(
    given: Sequence[Tensor | None],
    x: Tensor,
    weight: Tensor,
    out: Sequence[Tensor],
    needs: Sequence[bool],
    mode: str,
) -> tuple[Tensor | None, ...]:
    (h, *histories), (g_h, *reached) = out, given
    grads = [
        y.new_zeros(y.shape) if g is None else g for y, g in zip(histories, reached, strict=True)
    ]
    if g_h is not None:  # Only a higher derivative reaches `h`, through the primitive above.
        grads[0] = grads[0] + pad(g_h @ weight, (0, 0, 0, 0, 0, 1))
    results = recurrent_backward_p(x, h, weight, *histories, *grads, mode=mode)
    projections, state_grads = results[: -len(grads)], results[-len(grads) :]
    rows = (projections[-1] if g_h is None else projections[-1] + g_h).flatten(0, 1)
    weight_grad = matmul_p(rows.T, histories[0][:-1].flatten(0, 1)) if needs[1] else None
    return projections[0], weight_grad, rows.sum(0) if needs[2] else None, *state_grads


@primitive(
    grad=_grad,
    decompose=functools.partial(scan, TENSORS),
    sbp=lambda x, weight, bias, *state, mode: sbp.signatures(
        [_SEQUENCE, (), (), *[_STATE] * len(state)], *[_SEQUENCE] * (1 + len(state))
    ),
    holomorphic=True,
)
def recurrent_p(
    x: Spec, weight: Spec, bias: Spec | None, *state: Spec, mode: str
) -> tuple[Spec, ...]:
    """Every step's `h`, then the histories. There must be a step.

    A layer's parameters can be replaced by any tensors, so they are checked here.
    """
    (steps, batch, _), size = x.shape, state[0].shape[1]
    rows = MODES[mode].gates * size
    check_kind("input", x.dtype, FLOATING if mode == "RNN_RELU" else INEXACT)
    check_same_dtype(input=x, weight_hh=weight, bias_hh=bias)
    check_shape("the input's projection by weight_ih", x, (steps, batch, rows))
    check_shape("weight_hh", weight, (rows, size))
    if bias is not None:
        check_shape("bias_hh", bias, (rows,))
    return x.new(), *[x.new((steps + 1, batch, size))] * len(state)
