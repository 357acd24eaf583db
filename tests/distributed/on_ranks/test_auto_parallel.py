"""Automatic plans must train as one process does, and move no more than plans written by hand."""

import copy

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._distributed.planning.search import Search
from rillflow.nn.graph import GraphModule
from tests.distributed.layouts import MESH, ROW, WORLD, B, S, check, distribute
from tests.distributed.models import GPT, Train, perceptron

pytestmark = [pytest.mark.whole_table, pytest.mark.filterwarnings("error")]


def mlp(batch, width, hidden):
    return perceptron(width, hidden), flow.randn(batch, width), flow.randint(width, (batch,))


def gpt(batch, length, width, layers=2):
    return GPT(64, length, width, 4, layers), *flow.randint(64, (2, batch, length))


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Conv2d(8, 6, 1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(54, 5)),
    )
    return model, flow.randn(12, 3, 8, 8), flow.randint(5, (12,))


def everywhere(sbp, placement):
    return [sbp] * placement.ranks.ndim


def automatic(model, placement=ROW):
    graph = Train(model.to_global(placement, everywhere(B, placement)))
    graph.config.enable_auto_parallel()
    return graph


def check_training(graph_of, model, x, labels, sbp=B, placement=ROW):
    twin = copy.deepcopy(model)
    optimizer, graph = flow.optim.SGD(twin.parameters(), 0.1, momentum=0.5), graph_of(model)
    placed = [distribute(each, everywhere(sbp, placement), placement) for each in (x, labels)]
    for _ in range(3):
        state = flow.get_rng_state()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(twin(x).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        flow.set_rng_state(state)
        check(graph(*placed).mean(), loss, 1e-5)
    for actual, wanted in zip(model.state_dict().values(), twin.state_dict().values(), strict=True):
        check(actual, wanted, 1e-4)
    return graph


def bytes_of_a_step(graph, x, labels, sbp):
    x, labels = (distribute(each, [sbp], ROW) for each in (x, labels))
    with flow.distributed.record_redistributions() as moved:
        graph(x, labels)
    return moved.bytes


CASES = {
    "wide_mlp": lambda: mlp(16, 256, 1024),
    "long_mlp": lambda: mlp(4096, 32, 64),
    "wide_gpt": lambda: gpt(4, 8, 128),
    "long_gpt": lambda: gpt(32, 64, 32),
}


def bytes_by_hand(model, x):
    """Data parallelism reduces the gradients and a count; Megatron, activations round each pair."""
    if isinstance(model, GPT):
        activations = 4 * len(model.blocks) * x.numel() * model.words.embedding_dim
    else:
        activations = 3 * x.numel()
    elements = {S(0): sum(p.numel() for p in model.parameters()) + 1, B: activations}
    return {sbp: 2 * (WORLD - 1) * 4 * count for sbp, count in elements.items()}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.repetition] * ("gpt" in x)) for x in CASES]
)
def test_trains_as_one_rank_does_and_moves_no_more_than_a_plan_by_hand(case):
    model, x, labels = CASES[case]()
    sbp, least = min(bytes_by_hand(model, x).items(), key=lambda pair: pair[1])
    graph = automatic(copy.deepcopy(model))
    assert 0 < bytes_of_a_step(graph, x, labels, sbp) == graph.sharding_plan.bytes <= least
    chosen = check_training(automatic, model, x, labels, sbp).sharding_plan.parameters
    assert chosen == {f"model.{name}": p.sbp for name, p in model.named_parameters()}
    assert any(sbp != (B,) for sbp in chosen.values()) == case.startswith("wide")


@pytest.mark.parametrize("make", [convolutional, lambda: gpt(6, 5, 16, 1)], ids=["convnet", "gpt"])
@pytest.mark.repetition
def test_no_plan_changes_the_result(make, full, monkeypatch):
    def at_random(search, price, budget):
        problem = search._problem
        problem.costs = [draw.random(len(costs)) * 1e9 for costs in problem.costs]
        return cheapest(search, price, budget)

    cheapest, draw = Search.cheapest, np.random.default_rng(0)
    monkeypatch.setattr(Search, "cheapest", at_random)
    for _ in range(3 if full else 1):
        check_training(automatic, *make(), sbp=S(0))


@pytest.mark.repetition
def test_a_mesh():
    check_training(lambda model: automatic(model, MESH), *mlp(64, 64, 256), S(0), MESH)


@pytest.mark.repetition
def test_a_memory_budget_splits_the_parameters():
    def graph_of(model):
        (graph := automatic(model)).config.set_auto_parallel_memory_budget(budget)
        return graph

    model, *batch = mlp(512, 32, 64)
    bytes_of_a_step(free := automatic(copy.deepcopy(model)), *batch, S(0))
    budget = free.sharding_plan.memory - 20_000
    plan = check_training(graph_of, model, *batch, sbp=S(0)).sharding_plan
    assert plan.memory <= budget and plan.bytes > free.sharding_plan.bytes
    assert sum(x.to_local().numel() for x in model.parameters()) < sum(
        x.numel() for x in model.parameters()
    )


def test_too_small_a_budget_is_refused_and_moves_nothing():
    model, *batch = mlp(16, 32, 64)
    (graph := automatic(model)).config.set_auto_parallel_memory_budget(1000)
    with pytest.raises(RuntimeError, match=r"keeps [\d,]+ bytes on a rank, but the memory budget"):
        bytes_of_a_step(graph, *batch, B)
    assert {x.sbp for x in model.parameters()} == {(B,)}


@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.repetition
def test_micro_batches_zero_and_checkpointing(zero):
    def graph_of(model):
        graph = automatic(model)
        graph.config.set_gradient_accumulation_steps(2)
        graph.config.enable_zero(stage=zero, shard_min_size=8)
        model.blocks[0].to(GraphModule).activation_checkpointing = True
        return graph

    check_training(graph_of, *gpt(24, 8, 32, 1), sbp=S(0))


def test_a_pipeline_keeps_its_placements():
    middle = WORLD // 2
    places = [flow.placement("cpu", list(x)) for x in (range(middle), range(middle, WORLD))]

    class Staged(Train):
        def build(self, x, labels):
            return super().build(x, labels.to_global(places[1], B))

    def graph_of(model):
        for stage, (part, place) in enumerate(zip(model, places, strict=True)):
            part.to_global(place, B).to(GraphModule).set_stage(stage, place)
        graph = Staged(model)
        graph.config.enable_auto_parallel()
        graph.config.set_gradient_accumulation_steps(2)
        return graph

    model, *batch = mlp(16, 128, 512)
    model = nn.Sequential(model[:3], model[3:])
    with flow.distributed.record_redistributions() as moved:
        graph = check_training(graph_of, model, *batch, placement=places[0])
    by_graph = [x for x in moved if x.shape in [(8,), (8, 128)]]
    assert sum(x.bytes for x in by_graph) == 2 * graph.sharding_plan.bytes  # It is traced twice.
    assert [part[0 if i == 0 else -1].weight.placement for i, part in enumerate(model)] == places


@pytest.mark.parametrize("obeys", [True, False])
def test_to_global_binds_unless_it_is_overruled(obeys):
    graph = nn.Graph.trace(lambda x: (x * 2).to_global(sbp=S(1)) + 1)
    graph.config.enable_auto_parallel()
    graph.config.enable_auto_parallel_ignore_user_sbp_config(not obeys)
    check(graph(distribute(x := flow.randn(64, 64), [S(0)], ROW)), x * 2 + 1)
    assert bool(graph.sharding_plan.bytes) == obeys


def test_a_shard_is_taken_only_of_a_fixed_sbp():
    def local(x):
        return (x * 2).to_global(ROW).to_local()

    def fixed(x):
        return (x * 2).to_global(sbp=S(1)).to_local()

    graphs, x = [nn.Graph.trace(local), nn.Graph.trace(fixed)], flow.randn(12, 12)
    for graph in graphs:
        graph.config.enable_auto_parallel()
        graph.config.enable_auto_parallel_ignore_user_sbp_config()
    with pytest.raises(RuntimeError, match="fix it with to_global"):
        graphs[0](distribute(x, [S(0)], ROW))
    expected = distribute(x * 2, [S(1)], ROW).to_local()
    flow.testing.assert_close(graphs[1](distribute(x, [S(0)], ROW)), expected)


@pytest.mark.repetition
def test_another_graph_leaves_trained_parameters_in_place():
    model, x, labels = mlp(16, 256, 1024)
    bytes_of_a_step(training := automatic(model), x, labels, B)
    (evaluation := nn.Graph.trace(model)).config.enable_auto_parallel()
    many = distribute(flow.randn(4096, 256), [S(0)], ROW)
    with flow.no_grad():
        check(evaluation(many), model(many).numpy(), 1e-4)
    assert [x.sbp for x in model.parameters()] == [*training.sharding_plan.parameters.values()]


def test_a_write_to_a_shard_reaches_the_tensor_whose_sbp_was_only_confirmed():
    def build(x):
        y = x * 2
        y[1:].to_global(sbp=B).to_local().add_(1)
        return (y.sin().cos().exp() * y).to_global(sbp=S(1))

    plain, planned = nn.Graph.trace(build), nn.Graph.trace(build)
    planned.config.enable_auto_parallel()
    planned.config.set_auto_parallel_computation_cost_ratio(1e4)
    x = distribute(flow.randn(64, 64), [B], ROW)
    check(planned(x), plain(x).numpy(), 1e-5)
