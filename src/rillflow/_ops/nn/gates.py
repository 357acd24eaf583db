"""One step of each kind of recurrent cell, and its gradient.

`x` is the input's projection and `h` the hidden state's, each as a list of gates. A state is a list
too: the hidden state, and for an LSTM then its cell. `m` has `sigmoid`, `tanh` and `where`, so the
same formulas run on tensors, on arrays and on a kernel's vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Parts: TypeAlias = Sequence[Any]
Gradients: TypeAlias = tuple[Sequence[Parts], Parts]
"""Those for `x` and `h` (a single list if they are equal), and those for the state."""


class Mode(NamedTuple):
    """A kind of cell. `gradients` takes the arguments of `advance`, then its result's gradient."""

    gates: int
    states: int
    advance: Callable[[Any, Parts, Parts, Parts], Parts]
    gradients: Callable[[Any, Parts, Parts, Parts, Parts], Gradients]
    adds_projections: bool = True
    """Whether `x` and `h` matter only through their sum."""


def _tanh(m: Any, x: Parts, h: Parts, state: Parts) -> Parts:
    return [m.tanh(x[0] + h[0])]


def _tanh_gradients(m: Any, x: Parts, h: Parts, state: Parts, g: Parts) -> Gradients:
    (hidden,) = _tanh(m, x, h, state)
    return [[g[0] * (1.0 - hidden * hidden)]], [0.0]


def _relu(m: Any, x: Parts, h: Parts, state: Parts) -> Parts:
    total = x[0] + h[0]
    return [m.where(total <= 0.0, 0.0, total)]


def _relu_gradients(m: Any, x: Parts, h: Parts, state: Parts, g: Parts) -> Gradients:
    return [[m.where(x[0] + h[0] <= 0.0, 0.0, g[0])]], [0.0]


def _lstm_parts(m: Any, x: Parts, h: Parts, state: Parts) -> Parts:
    admit, keep, emit = (m.sigmoid(x[i] + h[i]) for i in (0, 1, 3))
    candidate = m.tanh(x[2] + h[2])
    return admit, keep, candidate, emit, keep * state[1] + admit * candidate


def _lstm(m: Any, x: Parts, h: Parts, state: Parts) -> Parts:
    *_, emit, cell = _lstm_parts(m, x, h, state)
    return [emit * m.tanh(cell), cell]


def _lstm_gradients(m: Any, x: Parts, h: Parts, state: Parts, g: Parts) -> Gradients:
    admit, keep, candidate, emit, cell = _lstm_parts(m, x, h, state)
    squashed = m.tanh(cell)
    g_cell = g[1] + g[0] * emit * (1.0 - squashed * squashed)
    gates = [
        g_cell * candidate * admit * (1.0 - admit),
        g_cell * state[1] * keep * (1.0 - keep),
        g_cell * admit * (1.0 - candidate * candidate),
        g[0] * squashed * emit * (1.0 - emit),
    ]
    return [gates], [0.0, g_cell * keep]


def _gru_parts(m: Any, x: Parts, h: Parts) -> Parts:
    recall, keep = m.sigmoid(x[0] + h[0]), m.sigmoid(x[1] + h[1])
    return recall, keep, m.tanh(x[2] + recall * h[2])


def _gru(m: Any, x: Parts, h: Parts, state: Parts) -> Parts:
    _, keep, candidate = _gru_parts(m, x, h)
    return [candidate + keep * (state[0] - candidate)]


def _gru_gradients(m: Any, x: Parts, h: Parts, state: Parts, g: Parts) -> Gradients:
    recall, keep, candidate = _gru_parts(m, x, h)
    g_candidate = g[0] * (1.0 - keep) * (1.0 - candidate * candidate)
    g_recall = g_candidate * h[2] * recall * (1.0 - recall)
    g_keep = g[0] * (state[0] - candidate) * keep * (1.0 - keep)
    projections = [g_recall, g_keep, g_candidate], [g_recall, g_keep, g_candidate * recall]
    return projections, [g[0] * keep]


MODES = {
    "RNN_TANH": Mode(1, 1, _tanh, _tanh_gradients),
    "RNN_RELU": Mode(1, 1, _relu, _relu_gradients),
    "LSTM": Mode(4, 2, _lstm, _lstm_gradients),
    "GRU": Mode(3, 1, _gru, _gru_gradients, adds_projections=False),
}
