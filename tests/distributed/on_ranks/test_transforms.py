"""Forward mode and `vmap` on global tensors, against the same on local ones."""

import itertools

import pytest

import rillflow as flow
from rillflow.testing import assert_close
from tests.distributed.layouts import ROW, WORLD, B
from tests.scenarios import values
from tests.transforms.test_batching import TRANSFORMS

S = flow.sbp.split


def spread(x, sbp, placement=ROW):
    return x.to_global(placement, B).to_global(sbp=sbp).detach()


def derivative(names, x, weight, between=lambda y: y):
    weight.requires_grad_()

    def function(x):
        y = between((x @ weight).tanh()).clone()
        y[0] += x[1, :2]
        return y.softmax(0)[1:] * x.sum()

    for name in names:
        function = TRANSFORMS[name](flow, function)
    result = function(x)
    return [y.numpy() for y in (result, *flow.autograd.grad(result.square().sum(), weight))]


@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=2)), ids="-".join)
def test_nested_transformations(names, full):
    x, weight = values(flow, 3, 4), values(flow, 4, 2)
    expected = derivative(names, x, weight.clone())
    for first, second in [(S(0), B), (S(1), S(0)), (B, S(1))][: None if full else 2]:
        assert_close(derivative(names, spread(x, first), spread(weight, second)), expected)


CONVERSIONS = {
    "sbp": lambda y: y.to_global(sbp=S(1)),
    "placement": lambda y: y.to_global(flow.placement("cpu", [WORLD - 1]), B).to_global(ROW, S(0)),
    "local": lambda y: y.to_global(sbp=S(0)).to_local().to_global(ROW, S(0)),
    "outside": lambda y: (
        y.to_global(one := flow.placement("cpu", [0]), B).to_local().to_global(one, B)
    ).to_global(ROW, B),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_conversions_inside(name, conversion):
    x, weight = values(flow, 3, 4), values(flow, 4, 2)
    found = derivative([name], spread(x, S(0)), spread(weight, B), CONVERSIONS[conversion])
    assert_close(found, derivative([name], x, weight))


def test_each_rank_takes_the_gradients_of_its_own_examples():
    x, weight = values(flow, 2 * WORLD + 1, 4), values(flow, 3, 4)
    seen = []

    def loss(weight, x):
        seen.append(x.is_global and (x.placement, x.sbp))
        return flow.nn.functional.linear(x, weight).tanh().sum()

    each = flow.vmap(flow.func.grad(loss), (None, 0))
    result = each(spread(weight, B), spread(x, S(0)))
    assert result.sbp == (S(0),) and seen == [(ROW, (B,))]
    assert_close(result.numpy(), each(weight, x).numpy())
