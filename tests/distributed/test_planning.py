"""The search for plans, and plans for meshes that the job does not have."""

import itertools

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._core.sbp import Split
from rillflow._distributed.placement import BROADCAST, PARTIAL_SUM, imagined_placement, sharding_of
from rillflow._distributed.planning.assignment import Assignment
from rillflow._distributed.planning.search import Search
from rillflow._distributed.reshard_plan import Exchange
from tests.distributed.models import GPT, Train, perceptron

B, S = flow.sbp.broadcast, flow.sbp.split


def random_problem(seed, count=6, options=3):
    draw, problem = np.random.default_rng(seed), Assignment()
    for _ in range(count):
        i = problem.variable(options)
        problem.costs[i], problem.sizes[i] = draw.random((2, options))
    for a, b in itertools.combinations(range(count), 2):
        if draw.random() < 0.6:
            costs = draw.random((options, options))
            costs[1:, 1:][draw.random((options - 1, options - 1)) < 0.2] = np.inf
            problem.connect(a, b, costs)
    return problem, [[(i,) for i in range(options)]] * count


@pytest.mark.parametrize("budget", [None, 2.5])
@pytest.mark.parametrize("seed", range(6))
def test_the_search_agrees_with_trying_everything(seed, budget):
    problem, labels = random_problem(seed)
    every = map(list, itertools.product(range(3), repeat=len(labels)))
    fitting = [x for x in every if budget is None or problem.size_of(x) <= budget]
    found = Search(problem, labels, 60).cheapest(0.5, budget)
    assert found == (min(fitting, key=lambda x: problem.cost_of(x, 0.5)), True)


@pytest.mark.parametrize("shape", [(7, 5), (2, 12), (0, 3)])
def test_an_exchange_counts_what_its_messages_hold(shape):
    mesh = imagined_placement((2, 3), range(6))
    layouts = itertools.product([Split(0), Split(1), BROADCAST, PARTIAL_SUM], repeat=2)
    for source, target in itertools.product([sharding_of(mesh, x) for x in layouts], repeat=2):
        exchange = Exchange(shape, source, target)
        boxes = [move.box for move in exchange.moves if move.sender != move.receiver]
        assert exchange.elements == sum(len(rows) * len(columns) for rows, columns in boxes)


def planned(mesh, batch, width, hidden, **settings):
    with flow.device("meta"):
        graph = Train(perceptron(width, hidden))
        for name, value in settings.items():
            getattr(graph.config, name)(value)
        return graph.plan(mesh, flow.empty(batch, width), flow.empty(batch, dtype=flow.int64))


def test_a_large_batch_is_split():
    plan = planned(64, 2**20, 64, 256)
    size = 4 * sum(x.numel() for x in perceptron(64, 256).parameters())
    assert set(plan.parameters.values()) == {(B,)} and plan.is_optimal
    assert plan.bytes == pytest.approx(2 * 63 * size, rel=1e-3)  # One all-reduce of the gradients.


def test_wide_layers_are_split_in_pairs():
    plan = planned(8, 16, 1024, 8192)
    weights = [sbp for name, (sbp,) in plan.parameters.items() if name.endswith("weight")]
    assert weights == [S(0), S(1)] * 2
    assert f"moves {plan.bytes:,} bytes a step, and keeps {plan.memory:,}" in str(plan)


def test_a_price_or_a_budget_trades_memory_for_bytes():
    sizes = 4, 2**12, 512, 512
    free, dear = planned(*sizes), planned(*sizes, enable_auto_memory="HeavyMemoryDown")
    within = planned(*sizes, set_auto_parallel_memory_budget=free.memory * 0.9)
    assert dear.memory < free.memory and dear.bytes >= free.bytes
    assert within.memory <= free.memory * 0.9 and within.bytes >= free.bytes


def test_a_mesh_too_large_for_the_solver_is_planned_axis_by_axis(monkeypatch):
    def on_mesh():
        return planned((4, 4), 2048, 1024, 4096)

    best = on_mesh()
    monkeypatch.setattr("rillflow._distributed.planning.assignment._MOST_PAIRS", 2000)
    found = on_mesh()
    assert best.is_optimal and not found.is_optimal
    assert 0 < found.bytes <= 1.1 * best.bytes


def test_planning_changes_nothing():
    model, tokens = GPT(16, 4, 8, 2, 1), flow.randint(16, (4, 4))
    before, state = {k: x.clone() for k, x in model.state_dict().items()}, flow.get_rng_state()
    (graph := Train(model)).plan((2, 2), tokens, tokens)
    flow.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert flow.equal(flow.get_rng_state(), state) and graph.sharding_plan is None
    expected = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    flow.testing.assert_close(graph(tokens, tokens), expected.detach())


@pytest.mark.parametrize("mesh", [0, (), (2, -1), (2, 2, 2, 2), 2**17])
def test_a_bad_mesh_is_refused(mesh):
    with pytest.raises(ValueError, match="plan: mesh"):
        nn.Graph.trace(lambda x: x).plan(mesh, flow.ones(2))


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
@pytest.mark.parametrize(
    "name", ["computation_cost_ratio", "wait_time", "memory_budget", "time_limit"]
)
def test_a_bad_amount_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}: .* must be finite and not negative"):
        getattr(nn.graph.GraphConfig(), f"set_auto_parallel_{name}")(value)


def test_planning_after_an_eager_step_counts_the_state_and_keeps_the_gradients():
    model, x, labels = perceptron(8, 8, 1), flow.randn(4, 8), flow.randint(8, (4,))
    graph = Train(model, optimizer := flow.optim.Adam(model.parameters()))
    before = graph.plan(2, x, labels)
    model(x).sum().backward()
    optimizer.step()
    grad = model[0].weight.grad.clone()
    assert graph.plan(2, x, labels).memory == before.memory
    assert flow.equal(model[0].weight.grad, grad)


def test_a_plain_attribute_may_be_on_meta():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.mask

    with flow.device("meta"):
        model = Masked(4096, 4096)
        model.mask = flow.ones(4096)
        plan = nn.Graph.trace(model).plan(4, flow.empty(2, 4096))
    assert plan.parameters.keys() == {"build.weight", "build.bias"} and model.mask.is_meta
