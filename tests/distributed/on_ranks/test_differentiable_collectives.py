"""Collectives with gradients, against the same map of all ranks' tensors in one process."""

import pytest

import rillflow as flow
from rillflow.distributed import ReduceOp
from rillflow.distributed import nn as dnn
from tests.distributed.layouts import RANK, WORLD

AT_1 = (flow.arange(WORLD) == 1).view(-1, 1, 1)
# Each has the collective on a rank's matrix, and the map of the stack of all ranks' matrices.
CASES = {
    "broadcast": (lambda x: dnn.broadcast(x, 1), lambda xs: xs[1].expand_as(xs)),
    "reduce": (lambda x: dnn.reduce(x, 1, ReduceOp.AVG), lambda xs: xs.mean(0) * AT_1),
    "all_reduce": (dnn.all_reduce, lambda xs: xs.sum(0).expand_as(xs)),
    "gather": (lambda x: flow.stack(dnn.gather(x[0], 1)), lambda xs: xs[:, 0] * AT_1),
    "all_gather": (lambda x: flow.stack(dnn.all_gather(x[0])), lambda xs: xs[:, 0].expand_as(xs)),
    "scatter": (lambda x: dnn.scatter(x.unbind(), 1), lambda xs: xs[1]),
    "reduce_scatter": (
        lambda x: dnn.reduce_scatter(flow.empty(2), x.unbind(), ReduceOp.AVG),
        lambda xs: xs.mean(0),
    ),
    "all_to_all": (
        lambda x: flow.stack(dnn.all_to_all(flow.empty(WORLD, 2).unbind(), x.unbind())),
        lambda xs: xs.transpose(0, 1),
    ),
    "all_to_all_single": (
        lambda x: dnn.all_to_all_single(flow.empty(WORLD, 2), x),
        lambda xs: xs.transpose(0, 1),
    ),
}


def derivatives(function, x):
    y = function(x := x.clone().requires_grad_())
    (first,) = flow.autograd.grad(y.pow(3).sum(), x, create_graph=True)
    return y, first, *flow.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives(name):
    collective, reference = CASES[name]
    stack = flow.rand(WORLD, WORLD, 2, generator=flow.Generator().manual_seed(0))
    expected = [x[RANK] for x in derivatives(reference, stack)]
    flow.testing.assert_close(list(derivatives(collective, stack[RANK])), expected)


def test_an_extreme_has_no_gradient():
    largest = dnn.all_reduce(flow.tensor(float(RANK), requires_grad=True), ReduceOp.MAX)
    assert largest.item() == WORLD - 1
    with pytest.raises(RuntimeError, match="not one by MAX"):
        largest.backward()
