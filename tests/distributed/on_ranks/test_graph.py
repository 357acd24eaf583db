"""Graphs of global tensors must train as one process does."""

import copy

import pytest

import rillflow as flow
from rillflow import nn
from rillflow._core import dialect
from rillflow._graph.ir import Phase
from rillflow.nn.graph import GraphModule
from tests.distributed.layouts import MESH, RANK, WORLD, B, S, check, distribute

pytestmark = [pytest.mark.whole_table, pytest.mark.filterwarnings("error")]
AXES, ROWS = MESH.ranks.ndim, 48


class Train(nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x, y):
        predicted = self.model(x)
        loss = (predicted - y).square().mean()
        loss.backward()
        return loss, predicted


def layers(*middle):
    return nn.Sequential(
        nn.Linear(6, 13), *middle, nn.Tanh(), nn.Linear(13, 12), nn.Tanh(), nn.Linear(12, 3)
    )


def adam(model):
    return flow.optim.Adam(
        [{"params": model.parameters(), "clip_grad_max_norm": 0.5}], 0.01, eps=1e-3
    )


def check_training(model, graph_of, place_x, place_y):
    """`graph_of` makes the model global, and gives its graph."""
    twin = copy.deepcopy(model)
    optimizer, graph = adam(twin), graph_of(model)
    for _ in range(4):
        x, y, state = flow.randn(ROWS, 6), flow.randn(ROWS, 3), flow.get_rng_state()
        optimizer.zero_grad()
        expected = twin(x)
        (loss := (expected - y).square().mean()).backward()
        optimizer.clip_grad()
        optimizer.step()
        flow.set_rng_state(state)
        losses, predicted = graph(place_x(x), place_y(y))
        check(losses.mean(), loss, 1e-4)
        check(predicted, expected, 1e-4)
    for actual, wanted in zip(model.state_dict().values(), twin.state_dict().values(), strict=True):
        check(actual, wanted, 1e-4)
    return graph


def by_rows(x):
    return distribute(x, [S(0)] * AXES)


def test_data_parallel_with_batch_norm_and_dropout():
    def graph_of(model):
        return Train(model.to_global(MESH, [B] * AXES), adam(model))

    check_training(layers(nn.BatchNorm1d(13), nn.Dropout(0.3)), graph_of, by_rows, by_rows)


def test_tensor_parallel():
    def graph_of(model):
        model.to_global(MESH, [B] * AXES)[0].to_global(sbp=[B] * (AXES - 1) + [S(0)])
        model[2].weight.data = model[2].weight.detach().to_global(sbp=[B] * (AXES - 1) + [S(1)])
        return Train(model, adam(model))

    def place(x):
        return distribute(x, [S(0)] * (AXES - 1) + [B])

    check_training(layers(), graph_of, place, place)


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_zero_and_accumulation(stage, micro_batches):
    def graph_of(model):
        graph = Train(model.to_global(MESH, [B] * AXES), adam(model))
        graph.config.set_gradient_accumulation_steps(micro_batches)
        graph.config.enable_zero(bool(stage), stage=stage or 1, shard_min_size=8)
        return graph

    graph = check_training(model := layers(), graph_of, by_rows, by_rows)
    weight, state = model[2].weight, graph._optimizers[0].state
    assert (state[weight]["exp_avg"].to_local().numel() < weight.numel()) == (stage >= 1)
    assert (weight.to_local().numel() < weight.numel()) == (stage == 3)
    assert state[model[4].bias]["exp_avg"].to_local().numel() == 3
    if not stage:  # Once for each parameter, however many micro-batches there are.
        assert str(graph).count("all_reduce") == len(list(model.parameters()))


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_splits_alike_on_ranks_with_smaller_shards_or_none(stage):
    """On a mesh, the first weight's shards have 42 and 36 elements. In a row, two ranks hold it."""
    place = MESH if AXES == 2 else flow.placement("cpu", [0, 1])

    def graph_of(model):
        model.to_global(place, [B] * AXES)[0].to_global(sbp=[S(0)] * (AXES - 1) + [B])
        graph = Train(model, adam(model))
        graph.config.enable_zero(stage=stage, shard_min_size=20)
        return graph

    def whole(x):
        return distribute(x, [B] * AXES, place)

    graph = check_training(model := layers(), graph_of, whole, whole)
    assert B not in graph._optimizers[0].state[model[0].weight]["exp_avg"].sbp


def test_under_oneflow_zero_leaves_the_parameters_split():
    def graph_of(model):
        graph = Train(model.to_global(MESH, [B] * AXES), adam(model))
        graph.config.enable_zero(stage=1, shard_min_size=8)
        return graph

    with dialect.selected("oneflow"):
        check_training(model := layers(), graph_of, by_rows, by_rows)
    assert model[2].weight.sbp[0] == S(0)


@pytest.mark.parametrize("setting", ["enable_zero", "set_gradient_accumulation_steps"])
def test_a_gradient_that_the_graph_holds_back_cannot_be_clipped_in_build(setting):
    class Clipping(Train):
        def build(self, x, y):
            self.model.zero_grad()
            super().build(x, y)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    model = nn.Linear(64, 64).to_global(MESH, [B] * AXES)
    graph, x = Clipping(model, adam(model)), by_rows(flow.randn(ROWS, 64))
    getattr(graph.config, setting)(2)
    with pytest.raises(RuntimeError, match="give its group a clip_grad_max_norm"):
        graph(x, x)
    assert model.weight.grad is None


def test_zero_with_a_scaler():
    def graph_of(model):
        graph = Train(model.to_global(MESH, [B] * AXES), adam(model))
        graph.config.enable_zero(shard_min_size=1)
        graph.set_grad_scaler(flow.amp.GradScaler())
        return graph

    check_training(layers(), graph_of, by_rows, by_rows)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_pipeline_runs_one_forward_one_backward(checkpointing):
    groups = [[0, 1], [2, 3]] if WORLD == 4 else [[rank] for rank in range(WORLD)]
    places = [flow.placement("cpu", ranks) for ranks in groups]
    parts = layers()
    cuts = [parts[:2], parts[2:4], parts[4:]] if len(places) == 3 else [parts[:2], parts[2:]]

    def graph_of(model):
        for number, (stage, place) in enumerate(zip(model, places, strict=True)):
            stage.to_global(place, B).to(GraphModule).set_stage(number, place)
            stage.to(GraphModule).activation_checkpointing = checkpointing
        graph = Train(model, adam(model))
        graph.config.set_gradient_accumulation_steps(4)
        return graph

    graph = check_training(
        nn.Sequential(*cuts),
        graph_of,
        lambda x: distribute(x, S(0), places[0]),
        lambda y: distribute(y, S(0), places[-1]),
    )
    program = next(iter(graph._steps.values())).recording.program
    assert program.device == flow.device("cpu")  # Not a placement, which has no executor.
    nodes = program.nodes
    turns = dict.fromkeys(x.section for x in nodes if "matmul" in x.primitive.name)
    order = "".join("F" if turn.phase is Phase.FORWARD else "B" for turn in turns)
    ahead = len(places) - next(i for i, ranks in enumerate(groups) if RANK in ranks)
    assert order == "F" * ahead + "BF" * (4 - ahead) + "B" * ahead
