"""Seeded programs of views, writes and arithmetic, compiled and eager."""

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow.nn import functional as F
from tests.table.running import assert_close


def _view(x, rng):
    dim = int(rng.integers(x.ndim))
    start = int(rng.integers(x.shape[dim]))
    return rng.choice(
        [
            lambda: x.transpose(0, dim),
            lambda: x[(slice(None),) * dim + (slice(start, None, int(rng.integers(1, 3))),)],
            lambda: x.select(dim, start) if x.ndim > 1 else x.unsqueeze(0),
            lambda: x.reshape(x.shape[0], -1),
            lambda: x.diagonal() if x.ndim > 1 else x.unsqueeze(1),
            lambda: x.detach(),
        ]
    )()


def _like(x, pool, rng):
    """An operand that broadcasts to `x`, in memory of its own."""
    other = pool[rng.integers(len(pool))]
    return other.clone() if other.shape == x.shape else other.mean()


def _write(x, pool, rng):
    other = _like(x, pool, rng)
    return rng.choice(
        [
            lambda: x.add_(other),
            lambda: x.mul_(0.5),
            lambda: x.copy_(other),
            lambda: x.fill_(2),
            x.neg_,
        ]
    )()


def _compute(x, pool, rng):
    other = _like(x, pool, rng)
    return rng.choice(
        [
            lambda: x.clone().sin() + 1,
            lambda: x.clone() * other,
            lambda: x.sum(0, keepdim=True).expand_as(x) - other,
            lambda: F.dropout(x, 0.3),
            lambda: x.clone().softmax(-1).clone(),
            lambda: flow.cat([x, x.flip(0)])[1 : 1 + len(x)],
        ]
    )()


def run(seed, x, weight, state, scratch):
    """`state` and `scratch` are written, without gradients."""
    rng = np.random.default_rng(seed)
    pool, plain = [x * 1, F.conv2d(x, weight, padding=1)], [state, scratch]
    for _ in range(25):
        side = pool if rng.random() < 0.7 else plain
        chosen = side[rng.integers(len(side))]
        operands = side if side is pool else [y.detach() for y in pool + plain]
        action = rng.choice([_view, _write, _compute])
        if action is _view:
            side.append(_view(chosen, rng))
        elif action is _compute or chosen.requires_grad or side is plain:
            side.append(action(chosen, operands, rng))
    return [y * 1 for y in pool[-3:]] + [sum(y.sum() for y in pool), sum(y.sum() for y in plain)]


def outcomes(wrap, seed, grad):
    flow.manual_seed(seed)
    weight, state = flow.randn(3, 3, 3, 3, requires_grad=grad), flow.randn(2, 3, 4, 5)

    def step(x, scratch):
        results = run(seed, x, weight, state, scratch)
        if not grad:
            return results
        loss = sum(y.square().sum() for y in results if y.requires_grad)
        return results, flow.autograd.grad(loss, [x, weight], allow_unused=True)

    function, found = wrap(step), []
    for _ in range(3):
        x, scratch = flow.randn(2, 3, 4, 5, requires_grad=grad), flow.randn(5, 6).t()
        found.append([function(x, scratch), scratch, state.clone()])
    return found


@pytest.mark.parametrize(
    "seed", [*range(18), *(pytest.param(n, marks=pytest.mark.repetition) for n in range(18, 40))]
)
def test_graphs_give_eager_values_gradients_and_effects(seed):
    expected = outcomes(lambda function: function, seed, grad=seed % 3 > 0)
    assert_close(outcomes(nn.Graph.trace, seed, grad=seed % 3 > 0), expected, tolerance=2e-4)
