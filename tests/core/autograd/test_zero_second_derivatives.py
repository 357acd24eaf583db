"""Where PyTorch has a second derivative of zeros, so do we. Elsewhere both have none."""

import pytest

from tests.scenarios import agrees, leaf

FUNCTIONS = [
    "F.pad(x, (1, 2, 0, 0), 'reflect')", "F.pad(x, (1, 2, 2, 1), 'reflect')",
    "F.pad(x, (1, 2, 2, 1), 'replicate')", "F.pad(x, (1, 2, 2, 1), 'circular')", "F.pad(x, (1, 2))",
    "F.max_pool2d(x, 2)", "F.avg_pool2d(x, 2)", "F.adaptive_avg_pool2d(x, 3)",
    "F.adaptive_max_pool2d(x, 3)", "F.relu(x)", "x.abs()", "x * 2",
    "F.leaky_relu(x)", "F.relu6(x * 9, inplace=True)", "F.softshrink(x)", "F.threshold(x, 0.1, 2)",
    "F.nll_loss(x[0, 0], fw.arange(4))", "F.nll_loss(x[0], fw.eye(2, 4).long(), reduction='none')",
]  # fmt: skip


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("seed_varies", [False, True])
@agrees
def test_a_gradient_stays_connected(fw, function, seed_varies):
    x = leaf(fw, 1, 2, 4, 4)
    y = eval(function, {"fw": fw, "F": fw.nn.functional, "x": x})
    (slope,) = fw.autograd.grad(
        y, x, fw.ones_like(y).requires_grad_(seed_varies), create_graph=True
    )
    return slope, slope.requires_grad and fw.autograd.grad(slope.sum(), x, allow_unused=True)
