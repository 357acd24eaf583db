"""Seeded programs of views, writes and arithmetic, compiled and eager."""

import contextlib

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow.nn import functional as F
from tests.compiler.compiling import assert_as_in_eager_mode, strict
from tests.core.dispatch.plans import planning_at_once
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
            lambda: x.mul_(other.tanh()),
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


class Stateful(nn.Module):
    """Python's state, values and hooks decide what each call does."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.calls, self.scale, self.kept, self.seen = seed, 0, 1.0, [], []
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.register_buffer("state", flow.randn(2, 3, 4, 5))

    def _branch(self, x, pool, rng):
        return x * self.scale if (x.detach() + 0.123).sum().item() > 0 else x.clone().cos()

    def _remember(self, x, pool, rng):
        self.kept.append(x.detach())
        self.scale *= 0.9
        return x + self.kept[rng.integers(len(self.kept))].mean()

    def _hook(self, x, pool, rng):
        if (y := x * 1).requires_grad:
            y.register_hook(lambda grad: self.seen.append(grad.sum()) or grad * self.scale)
        return y

    def _draw(self, x, pool, rng):
        return x + flow.randn(x.shape) * flow.rand(()).item()

    def _export(self, x, pool, rng):
        x.detach().numpy()[...] *= 0.5
        return x

    def forward(self, x, scratch):
        self.calls += 1
        rng = np.random.default_rng([self.seed, self.calls % 3 == 0])  # Most calls repeat a path.
        pool, plain = [x * 1, self.norm(self.conv(x)) * 1], [self.state, scratch]
        actions = [_write, _compute] * 3 + [self._branch, self._remember, self._hook, self._draw]
        for _ in range(20):
            side = pool if rng.random() < 0.7 else plain
            chosen = side[rng.integers(len(side))]
            operands = side if side is pool else [y.detach() for y in pool + plain]
            if (luck := rng.random()) < 0.3:
                side.append(_view(chosen, rng))
            elif chosen.requires_grad or side is plain:
                action = self._export if luck > 0.97 else rng.choice(actions)
                side.append(action(chosen, operands, rng))
        return pool[-1], sum(y.square().mean() for y in pool) + sum(y.sum() for y in plain)


@strict
@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.repetition) for n in range(8, 60))]
)
def test_compile_gives_eager_values_gradients_and_effects(seed):
    def program(wrap):
        model, found = Stateful(seed), []
        optimizer, forward = flow.optim.SGD(model.parameters(), 1e-3, momentum=0.5), wrap(model)

        def step(x, scratch):
            optimizer.zero_grad()
            last, loss = forward(x, scratch)
            loss.backward()
            optimizer.step()
            return last, loss

        step = wrap(step) if seed % 2 else step
        for _ in range(5):
            x, scratch = flow.randn(2, 3, 4, 5, requires_grad=True), flow.randn(5, 6).t()
            found.append([step(x, scratch), x.grad, scratch, model.state.clone()])
        return found, model.state_dict(), model.kept, model.seen, model.scale, flow.get_rng_state()

    with planning_at_once() if seed % 4 > 1 else contextlib.nullcontext():
        assert_as_in_eager_mode(program, tolerance=1e-3)
