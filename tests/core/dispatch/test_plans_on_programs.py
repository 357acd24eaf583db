"""Seeded random programs give the same bits with plans and without.

Their tensors have few shapes, so that one key meets leaves, views, aliases and other layouts.
"""

import contextlib
import random
import threading

import pytest

import rillflow as flow
from rillflow.nn import functional as F
from tests.core.dispatch.plans import assert_same_with_plans, facts

SHAPE = 2, 4, 4, 4
NUMBERS = 0, 1, 2, True, 1.0, 0.0, -0.0, 0.5, -3.0


def privately_laid_out(x):
    """The same tensor, with its memory in channels-last order, as a tuned kernel may leave it."""
    made = x.clone()
    if made.ndim == 4:
        array = made._storage.array
        made._storage.hold(array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2))
    return made


def assign(x, index, value):
    x[index] = value
    return x


def rebound(x, y):
    x.data = y.detach().clone()
    return x


def exported(x):
    x.detach().numpy()
    return x


# Each takes two tensors, a number and a small integer.
STEPS = [
    lambda x, y, n, i: x + y,
    lambda x, y, n, i: x * y - x,
    lambda x, y, n, i: x * n,
    lambda x, y, n, i: n / (x.abs() + 1),
    lambda x, y, n, i: flow.add(x, y, alpha=n),
    lambda x, y, n, i: x**2,
    lambda x, y, n, i: x.tanh(),
    lambda x, y, n, i: F.gelu(x),
    lambda x, y, n, i: F.leaky_relu(x, inplace=bool(i)),
    lambda x, y, n, i: x.softmax(i - 1),
    lambda x, y, n, i: x.mean(i - 1, keepdim=True),
    lambda x, y, n, i: x.max(-1, keepdim=True).values,
    lambda x, y, n, i: x @ y,
    lambda x, y, n, i: F.linear(x, y.reshape(-1, 4)[:4], y.reshape(-1)[:4]),
    lambda x, y, n, i: F.layer_norm(x, (4,)),
    lambda x, y, n, i: flow.where(x > y, x, n),
    lambda x, y, n, i: flow.cat([x, y], -1)[..., 2:6],
    lambda x, y, n, i: x.to([flow.float64, flow.float32][i]),
    lambda x, y, n, i: F.dropout(x, 0.25),
    lambda x, y, n, i: x + flow.randn_like(x),
    lambda x, y, n, i: flow.full(SHAPE, n, dtype=flow.float32, requires_grad=bool(i)),
    lambda x, y, n, i: x.gather(-1, y.argsort(-1, descending=bool(i))),
    lambda x, y, n, i: x.scatter_add_(-1, y.argmax(-1, keepdim=True) + i, y),
    lambda x, y, n, i: x * ((y > 0).sum(-1, keepdim=True) + n),
    lambda x, y, n, i: x[i],
    lambda x, y, n, i: x[:, i : i + 1],
    lambda x, y, n, i: x.transpose(-1, -2),
    lambda x, y, n, i: x.view(x.shape),
    lambda x, y, n, i: x.reshape(-1, 4)[:4],
    lambda x, y, n, i: x.expand(SHAPE),
    lambda x, y, n, i: x.chunk(2)[i],
    lambda x, y, n, i: x.contiguous(),
    lambda x, y, n, i: x.contiguous(memory_format=flow.channels_last),
    lambda x, y, n, i: x.detach(),
    lambda x, y, n, i: x.data,
    lambda x, y, n, i: x.clone(),
    lambda x, y, n, i: x.detach().requires_grad_(),
    lambda x, y, n, i: x.add_(y),
    lambda x, y, n, i: x.add_(y, alpha=n),
    lambda x, y, n, i: x.mul_(y),
    lambda x, y, n, i: x.mul_(n),
    lambda x, y, n, i: x.relu_(),
    lambda x, y, n, i: x.cumsum_(-1),
    lambda x, y, n, i: x.copy_(y),
    lambda x, y, n, i: x.fill_(n),
    lambda x, y, n, i: x.transpose_(-1, -2),
    lambda x, y, n, i: flow.mul(y, y, out=x),
    lambda x, y, n, i: assign(x, i, y[0]),
    lambda x, y, n, i: assign(x, (..., i), n),
    lambda x, y, n, i: assign(x, y > 0, n),
    lambda x, y, n, i: rebound(x, y),
    lambda x, y, n, i: exported(x),
    lambda x, y, n, i: privately_laid_out(x),
    lambda x, y, n, i: privately_laid_out(y),
    lambda x, y, n, i: flow.autograd.grad(x.sum(), y, create_graph=True)[0],
    lambda x, y, n, i: (x.sum().backward(retain_graph=bool(i)), y.grad if y.is_leaf else y)[1],
]
MODES = [
    *[contextlib.nullcontext] * 6,
    flow.no_grad,
    flow.no_grad,
    flow.inference_mode,
    lambda: flow.autocast("cpu"),
    lambda: flow.autograd.graph.saved_tensors_hooks(flow.clone, flow.clone),
]


def run_program(seed, steps=STEPS, length=150):
    choices, generator = random.Random(seed), flow.Generator().manual_seed(seed)
    tensors = [flow.randn(SHAPE, generator=generator).requires_grad_(i < 2) for i in range(4)]
    steps, seen = choices.sample(steps, 12), []
    for _ in range(length):
        step, mode = choices.choice(steps), choices.choice(MODES)
        operands = choices.choice(tensors), choices.choice(tensors)
        try:
            with mode():
                result = step(*operands, choices.choice(NUMBERS), choices.randrange(2))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            seen.append(str(error))
            continue
        if result is not None:
            tensors.insert(4, result)
            del tensors[8:]
        seen.append(facts(tensors))
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    def run():
        flow.manual_seed(seed)
        return run_program(seed)

    assert_same_with_plans(run)


def test_programs_in_threads_that_share_plans():
    draws = {"dropout", "randn_like"}
    steps = [step for step in STEPS if draws.isdisjoint(step.__code__.co_names)]

    def run():
        seen = [None] * 4

        def work(i):
            seen[i] = run_program(i // 2, steps)

        threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert None not in seen
        return seen

    assert_same_with_plans(run)
