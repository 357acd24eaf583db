"""A GPU's passes: fused programs must have few nodes, and eager mode's values."""

import pytest

import rillflow as flow
from rillflow import nn
from rillflow.nn import functional as F
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")


def names(graph):
    """Those of its latest program's nodes that do work."""
    program = list(graph._steps.values())[-1].recording.program
    return [x.primitive.name for x in program.nodes if x.primitive.name != "window"]


CHAINS = {
    "half": lambda x, n: F.gelu(x.bfloat16() * 0.1 + 0.1) + x,
    "rounding": lambda x, n: ((x.half() + 1000) - 1000 > 0.1) * x.double() * 0.1,
    "integers": lambda x, n: ((n * 100).to(flow.int8) + 100).to(flow.int32) * 3 + (x > 0),
    "two results": lambda x, n: (y := (x * n).bfloat16(), y.float().exp()),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_a_chain_is_one_kernel_with_eager_modes_bits(chain, request):
    shape = (1031, 264) if request.config.option.cuda else (5, 8)
    x, n = flow.randn(shape).cuda(), flow.randint(-9, 9, shape).cuda()
    graph = nn.Graph.trace(chain)
    assert_close(graph(x, n), chain(x, n), tolerance=0)
    assert names(graph) == ["fused"]


def test_a_linear_layer_keeps_its_bias_and_its_precision():
    layer, x = nn.Linear(8, 16).cuda().bfloat16(), flow.randn(2, 3, 8).cuda().bfloat16()
    graph = nn.Graph.trace(layer)
    assert_close(graph(x), layer(x).detach(), tolerance=0)
    assert names(graph) == ["linear"]
