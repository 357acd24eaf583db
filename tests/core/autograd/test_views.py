"""Views and in-place writes under autograd, with the private layout on and off."""

import random

import numpy as np
import pytest

import rillflow as flow
from rillflow._core.autograd import graph
from tests.scenarios import agrees, leaf, refusal, values
from tests.settings import configured


@pytest.fixture(autouse=True, params=[True, False], ids=["private", "reported"])
def private_layout(request):
    with configured(private_layout=request.param, tune_small=True):
        yield request.param


def image(fw):
    """A convolution's result, channels-last in memory if that is allowed, and its weight."""
    weight = leaf(fw, 4, 2, 1, 1, dtype="float32")
    return fw.nn.functional.conv2d(values(fw, 2, 2, 3, 2, dtype="float32"), weight), weight


def gradient(fw, output, *inputs):
    weights = values(fw, *output.shape, seed=9).to(output.dtype)
    return fw.autograd.grad((output * weights).sum(), inputs, retain_graph=True)


def test_the_switch_decides_whether_a_convolution_is_private(private_layout):
    y, _ = image(flow)
    assert y._storage.is_private == private_layout
    assert y.is_contiguous() and y.stride() == (24, 6, 2, 1)


@agrees
def test_a_rewrite_serves_every_alias_and_bumps_no_version(fw):
    y, weight = image(fw)
    channel, detached, square = y[:, 1], y.detach(), y * y
    version = y._version
    flat = y.view(2, -1)
    found = gradient(fw, square, weight), y._version - version
    flat[:, 7] = 5
    return found, channel, detached, flat


@agrees
def test_exported_memory_has_the_reported_order_for_good(fw):
    y = image(fw)[0].detach()
    array = y.numpy()
    y.relu_().mul_(2)
    array[0, 1] = 3
    return array.strides, fw.tensor(array), y


def test_a_rewrite_leaves_the_old_buffer_to_its_readers():
    y = image(flow)[0].detach()
    held = y._array()
    before = held.copy()
    y.view(-1).add_(0)
    np.testing.assert_array_equal(held, before)


@agrees
def test_a_write_through_a_view_reaches_the_base_and_its_other_views(fw):
    (y, weight), factor = image(fw), leaf(fw, 2, dtype="float32")
    older = y.transpose(1, 3)[0]
    y[:, 1:3].mul_(factor)
    return y, older, gradient(fw, y, weight, factor), gradient(fw, older, weight, factor)


@agrees
def test_a_write_to_the_base_reaches_its_views(fw):
    y, weight = image(fw)
    view = y.flatten(1)[:, ::5]
    y.tanh_()
    return view, gradient(fw, view, weight)


@agrees
def test_a_constant_base_takes_on_the_history_of_what_is_written(fw):
    base, x = fw.zeros(3, 3, dtype=fw.float64), leaf(fw, 3)
    row = base[1]
    base.diagonal().copy_(x * x)
    return base, row, row.is_leaf, gradient(fw, row, x)


@agrees
def test_second_derivatives_pass_through_writes(fw):
    x = leaf(fw, 2, 3)
    y = x.clone()
    y[0].mul_(x[1]).sin_()
    y.t()[1:] **= 3
    (first,) = fw.autograd.grad((y * y).sum(), x, create_graph=True)
    return first, gradient(fw, first, x)


@agrees
def test_every_view_knows_its_base(fw):
    x = leaf(fw, 2, 3) * 1
    return x[0][1:]._base is x, x.t().unsqueeze(0)._base is x, x._base, x.clone()._base


@agrees
def test_a_view_made_without_gradients_cannot_be_written_with_them(fw):
    x = leaf(fw, 3) * 1
    with fw.no_grad():
        view = x[:2]
    return refusal(view.mul_, 2), refusal(x[1:].detach_)


def test_a_long_chain_of_views_needs_no_recursion():
    x = flow.ones(2, requires_grad=True)
    view = base = x * 1
    for _ in range(1200):
        view = view[:]
    view.mul_(3)
    assert flow.autograd.grad(base.sum(), x)[0].tolist() == [3, 3]


def some_dim(rng, x):
    return rng.randrange(x.ndim)


def a_slice(rng, x):
    dim = some_dim(rng, x)
    start = rng.randrange(x.shape[dim])
    return x[(slice(None),) * dim + (slice(start, None, rng.randint(1, 2)),)]


def an_element(rng, x):
    dim = some_dim(rng, x)
    return x.select(dim, rng.randrange(x.shape[dim])) if x.ndim > 1 else x


def a_split_dimension(rng, x):
    dim = some_dim(rng, x)
    return x.unflatten(dim, (2 - x.shape[dim] % 2, -1))


VIEWS = [
    a_slice,
    an_element,
    a_split_dimension,
    lambda rng, x: x.transpose(some_dim(rng, x), some_dim(rng, x)),
    lambda rng, x: x.unsqueeze(some_dim(rng, x)),
    lambda rng, x: x.flatten(some_dim(rng, x)),  # A view or a copy, by the reported strides.
    lambda rng, x: x.diagonal(0, 0, -1) if x.ndim > 1 else x,
    lambda rng, x: x.unfold(-1, min(2, x.shape[-1]), 2),
    lambda rng, x: x.contiguous(),
    lambda rng, x: x + 1,
]
WRITES = [
    lambda x, other: x.add_(other, alpha=2),
    lambda x, other: x.mul_(0.5),
    lambda x, other: x.neg_(),
    lambda x, other: x.copy_(other.sin()),
    lambda x, other: x.fill_(0.25),
    lambda x, other: x.masked_fill_(other > 0, -1),
    lambda x, other: x.copy_(x.clone() * other),
    lambda x, other: x.__setitem__(0, other[-1]),
    lambda x, other: x.__setitem__([0], other[:1]),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
@agrees
def test_a_random_program_of_views_and_writes(fw, seed):
    rng, (y, weight), scale = random.Random(seed), image(fw), leaf(fw, dtype="float32")
    pool = [y]
    for step in range(16):
        x = rng.choice(pool[-3:] + pool)
        if rng.random() < 0.55:
            pool.append(rng.choice(VIEWS)(rng, x))
        else:
            other = values(fw, *x.shape, seed=step, dtype="float32") * scale
            rng.choice(WRITES)(x, other + rng.choice(pool).mean())
    loss = sum(((i + 1) * x * x).sum() for i, x in enumerate(pool)) + (scale * weight**2).sum()
    first = fw.autograd.grad(loss, (weight, scale), create_graph=True)
    second = fw.autograd.grad(first[0].sum() + first[1] * scale, (weight, scale))
    return pool, [x.is_contiguous() for x in pool], [x.detach() for x in first], second


@pytest.mark.parametrize("start", [0, 5])
@agrees
def test_writes_through_a_long_chain(fw, start):
    x = leaf(fw, 8, 6)
    base = values(fw, 60)[start : start + 48].detach().view(6, 8).t().detach().add_(x)
    y, seen = base, []
    for step in range(14):
        y = y.t().unsqueeze(0).expand(2, -1, -1)[1, int(step % 3 == 0) :]
        y.mul_(1.5).add_(step)
        seen.append(y.sin().clone().sum() if step == 13 else y.sum())
    return base, gradient(fw, base, x), gradient(fw, sum(seen), x)


def test_the_graph_of_writes_through_a_chain_grows_linearly():
    def nodes(writes):
        start, y = graph.now(), flow.ones(4, 4, requires_grad=True) * 1
        for _ in range(writes):
            y = y.view(16).view(4, 4).add_(1)
        return graph.now() - start

    assert nodes(200) < 2.2 * nodes(100)
