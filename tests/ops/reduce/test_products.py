"""Derivatives of products at zeros, to higher orders than PyTorch has them."""

import math

import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close

PLACES = [1, 0, 1, 1, 0, 1]
FORMULAS = {
    "prod": (lambda x: x.prod(), math.prod),
    "cumprod": (
        lambda x: x.cumprod(0).sum(),
        lambda x: sum(math.prod(x[: i + 1]) for i in range(len(x))),
    ),
    "scatter_reduce": (
        lambda x: x[:2].scatter_reduce(0, flow.tensor(PLACES), x, "prod").sum(),
        lambda x: x[0] * x[1] * x[4] + x[1] * x[0] * x[2] * x[3] * x[5],
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("zeros", [(2,), (0, 3), (2, 3, 5)])
def test_four_orders_match_plain_multiplication(name, zeros):
    def derivatives(framework, function):
        values = [0.0 if i in zeros else 0.5 + i for i in range(6)]
        x = framework.tensor(values, dtype=framework.float64, requires_grad=True)
        found, total = [], function(x)
        for order in range(4):
            found += framework.autograd.grad(total, x, create_graph=True)
            total = (found[-1] * (framework.arange(6) - order - 0.5)).sum()
        return found

    assert_close(*map(derivatives, (flow, torch), FORMULAS[name]))


def test_an_infinity_spoils_only_its_own_place():
    source = flow.tensor([math.inf, 2.0, 3.0, 4.0], requires_grad=True)
    flow.ones(2).scatter_reduce(0, flow.tensor([0, 0, 1, 1]), source, "prod").sum().backward()
    assert source.grad.tolist() == [2, math.inf, 4, 3]


def test_long_scans_keep_their_precision():
    x = flow.full((2**18,), 0.1)
    assert x.cumsum(0)[-1].item() == pytest.approx(2**18 * 0.1, rel=1e-6)
    assert x.logcumsumexp(0)[-1].item() == pytest.approx(18 * math.log(2) + 0.1, rel=1e-6)
