"""The kernels of recurrent cells."""

import pytest

from rillflow._backends.cpu import recurrence
from rillflow._ops.nn.gates import MODES
from rillflow._ops.nn.recurrence import recurrent_p
from tests.backends.guarded import awkward, check_kernels, normal, seeds


@seeds(4)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("largest_batch", [3, 65])
def test_awkward_sizes_and_layouts(rng, mode, largest_batch, monkeypatch):
    monkeypatch.setattr(recurrence, "_SHARED_STEP", 0)  # So that only one thread takes one launch.
    cell, size = MODES[mode], awkward(rng)
    steps, batch = awkward(rng, most=5), awkward(rng, most=largest_batch)
    rows, has_bias = cell.gates * size, rng.random() < 0.5

    def run(x, weight, bias, *state):
        return recurrent_p(x, weight, bias if has_bias else None, *state, mode=mode)

    check_kernels(
        run,
        *(normal(rng, steps, batch, rows), normal(rng, rows, size) / size, normal(rng, rows)),
        *(normal(rng, batch, size) for _ in range(cell.states)),
        order=[None, (1, 0), (1, 0, 2), (2, 1, 0)][rng.integers(4)],
    )
