"""Draws on a GPU are generated kernels, with the values that the CPU has from Philox."""

import pytest

import rillflow as flow
from rillflow.nn import functional as F
from tests.table.running import assert_close


def on_both(program):
    return [(flow.manual_seed(3), program(device))[1] for device in ("cuda", "cpu")]


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_dropout(request, launches, dtype, is_contiguous):
    values = flow.randn(5, 300_001 if request.config.option.cuda else 203).to(dtype)

    def program(device):
        x = (values if is_contiguous else values.T).to(device).detach().requires_grad_()
        (y := F.dropout(x, 0.3)).backward(x.detach())
        return y, y.stride(), x.grad

    for _ in range(7):  # Until there are plans.
        launches.clear()
        assert_close(*on_both(program), tolerance=0)
        assert launches == ["dropout", "map"] or not is_contiguous


def test_a_graph_drops_other_elements_in_each_run(gpu):
    graph, x = flow.nn.Graph.trace(lambda x: F.dropout(x) + 1), flow.ones(64, device="cuda")
    assert len({tuple(graph(x).tolist()) for _ in range(5)}) == 5


def test_draws_need_no_cupy(gpu, monkeypatch):
    monkeypatch.setattr(flow.empty(1, device="cuda").device._backend, "run", None)

    def program(device):
        options = {"size": (37,), "device": device}
        x = flow.rand(**options)
        normal = flow.randn(**options), flow.randn(**options, dtype=flow.float64)
        return x, normal, flow.randint(-3, 9, **options), flow.empty(**options).bernoulli_(0.3)

    assert_close(*on_both(program))


@pytest.mark.usefixtures("gpu", "thorough")
def test_dropout_under_transformations():
    values = flow.randn(3, 8)

    def program(device):
        x = values.to(device)
        mapped = flow.vmap(F.dropout, randomness="different")(x)
        second = flow.func.grad(lambda x: flow.func.grad(lambda x: F.dropout(x**3).sum())(x).sum())
        return (
            mapped,
            flow.func.jvp(F.dropout, (x,), (x + 1,)),
            second(x),
            flow.compile(F.dropout)(x),
        )

    assert_close(*on_both(program))
