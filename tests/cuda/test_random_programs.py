"""Seeded programs of views, writes and arithmetic, replayed on a GPU and run eagerly there."""

import pytest

import rillflow as flow
from rillflow import nn
from tests.compiler.test_random_programs import run
from tests.cuda.test_compile import never_pausing  # noqa: F401
from tests.cuda.test_graphs import reusing_memory_at_once  # noqa: F401
from tests.table.running import assert_close

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def outcomes(wrap, seed):
    flow.manual_seed(seed)
    weight = flow.randn(3, 3, 3, 3, device="cuda", requires_grad=True)
    state = flow.randn(2, 3, 4, 5).cuda()

    def step(x, scratch):
        results = run(seed, x, weight, state, scratch)
        loss = sum(y.square().sum() for y in results if y.requires_grad)
        return results, flow.autograd.grad(loss, [x, weight], allow_unused=True)

    function, found = wrap(step), []
    for _ in range(7):
        x, scratch = flow.randn(2, 3, 4, 5).cuda().requires_grad_(), flow.randn(5, 6).cuda().t()
        found.append([function(x, scratch), scratch, state.clone()])
    return found


@pytest.mark.usefixtures("thorough")
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.repetition) for n in range(2, 16))]
)
def test_replays_give_eager_values_gradients_and_effects(seed, replays):
    expected = outcomes(lambda function: function, seed)
    for wrap in nn.Graph.trace, flow.compile:
        assert_close(outcomes(wrap, seed), expected, tolerance=1e-3)
    assert replays
