"""One direction of one recurrent layer, over packed sequences.

Those are the rows of the first step, then those of the second, and so on. Steps never grow, because
sequences are sorted from longest to shortest. So they fall into runs of equal size, each of which
is an ordinary batch; sequences of one length make a single run.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from rillflow._core.annotations import Tensor
from rillflow._ops.nn.gates import MODES
from rillflow._ops.nn.linear import linear
from rillflow._ops.nn.recurrence import TENSORS, recurrent_p, scan
from rillflow._ops.shape.shaping import cat

State: TypeAlias = tuple[Tensor, ...]
"""The hidden state, and for an LSTM then its cell."""


Runs: TypeAlias = Sequence[tuple[int, int]]
"""For each run, its number of steps and its batch size."""


def runs_of(sizes: Sequence[int]) -> Runs:
    return [(len(list(run)), size) for size, run in itertools.groupby(sizes)]


class Cell:
    """One layer's weights for one direction. Half precision is widened here, once."""

    def __init__(self, mode: str, **weights: Tensor | None) -> None:
        given = {name: x._upcast() for name, x in weights.items() if x is not None}
        self._mode, self._projection = mode, given.get("weight_hr")
        self._input_weight, self._hidden_weight = given["weight_ih"], given["weight_hh"]
        self._input_bias, self._hidden_bias = given.get("bias_ih"), given.get("bias_hh")
        if MODES[mode].adds_projections and "bias_ih" in given and "bias_hh" in given:
            # Then the gradient is summed once for both.
            self._input_bias, self._hidden_bias = None, given["bias_ih"] + given["bias_hh"]

    def _runs(self, rows: Tensor, shapes: Runs) -> list[Tensor]:
        """The input's projection, which needs no state, as (step, batch, gates) for each run."""
        x = linear(rows, self._input_weight, self._input_bias)
        runs = x.split([steps * size for steps, size in shapes]) if len(shapes) > 1 else [x]
        return [run.unflatten(0, shape) for run, shape in zip(runs, shapes, strict=True)]

    def _advance(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Every step's hidden state, and the last state, as views of what autograd saves."""
        operands = x, self._hidden_weight, self._hidden_bias, *state
        if self._projection is None:
            _, *histories = recurrent_p(*operands, mode=self._mode)
        else:
            _, *histories = scan(TENSORS, *operands, mode=self._mode, projection=self._projection)
        return histories[0][1:], tuple(history[-1] for history in histories)

    def step(self, input: Tensor, state: State) -> State:
        """The next state, of a batch or of a single sample."""
        if input.ndim == 1:
            state = self.step(input.unsqueeze(0), tuple(x.unsqueeze(0) for x in state))
            return tuple(x.squeeze(0) for x in state)
        x = linear(input, self._input_weight, self._input_bias).unsqueeze(0)
        return tuple(part.clone() for part in self._advance(x, state)[1])

    def forwards(self, rows: Tensor, runs: Runs, state: State) -> tuple[Tensor, State]:
        """Every step's hidden state, and each sequence's last state."""
        outputs, finished = [], []
        for run in self._runs(rows, runs):
            if (size := run.shape[1]) < state[0].shape[0]:
                finished.append(tuple(x[size:] for x in state))
                state = tuple(x[:size] for x in state)
            output, state = self._advance(run, state)
            outputs.append(output.flatten(0, 1))
        if finished:
            state = tuple(map(cat, zip(state, *reversed(finished), strict=True)))
        return cat(outputs), state

    def backwards(self, rows: Tensor, runs: Runs, start: State) -> tuple[Tensor, State]:
        """The same from each sequence's end. Sequences join in as the steps reach them."""
        outputs, state = [], tuple(x[: runs[-1][1]] for x in start)
        for run in reversed(self._runs(rows, runs)):
            if (size := run.shape[1]) > state[0].shape[0]:
                joining = [x[state[0].shape[0] : size] for x in start]
                state = tuple(map(cat, zip(state, joining, strict=True)))
            output, state = self._advance(run.flip(0), state)
            outputs.append(output.flip(0).flatten(0, 1))
        return cat(outputs[::-1]), state
