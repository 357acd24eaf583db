"""`build` must mean the same with any plan as with none."""

import copy
import pickle

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._distributed.planning.search import Search
from tests.distributed.layouts import RANK, ROW, B, S, check, distribute
from tests.distributed.models import Train, perceptron
from tests.ofrecord.datasets import Pipeline, write_parts
from tests.one_embedding import tables

pytestmark = [pytest.mark.whole_table, pytest.mark.filterwarnings("error")]


@pytest.fixture
def arbitrary_plans(monkeypatch):
    """Plans that split what they can, and otherwise choose at random."""

    def at_random(search, price, budget):
        problem = search._problem
        problem.costs = [
            (draw.random(len(x)) + (np.arange(len(x)) == 0)) * 1e9 for x in problem.costs
        ]
        return cheapest(search, price, budget)

    cheapest, draw = Search.cheapest, np.random.default_rng(0)
    monkeypatch.setattr(Search, "cheapest", at_random)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("total", flow.zeros(8))

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Stepping(nn.Graph):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step = model, step
        self.add_optimizer(flow.optim.SGD(model.parameters(), 0.1, momentum=0.5))

    def build(self, x):
        return self.step(self.model, x)


def descend(y):
    (loss := y.square().mean()).backward()
    return loss


def clipping(model, x):
    descend(model(x))
    return nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def writing_through_to_global(model, x):
    with flow.no_grad():
        model.total.to_global(ROW).add_(1)
        model.total.to_global(sbp=B).mul_(2)
        model.first.weight.to_global(sbp=B).clamp_(-0.1, 0.1)
    hidden = model.first(x) * 2
    hidden.to_global(sbp=hidden.sbp).relu_()
    return descend(model.second(hidden) + model.total)


def reading_sbp(model, x):
    y = model(x)
    own = x.to_global(sbp=y.sbp).to_local() * (1 + RANK)
    factor = 2 if model.first.weight.sbp == (B,) else 3
    return descend(y * factor + own.to_global(ROW, S(0)))


def taking_a_parameters_shard(model, x):
    return descend(model(x) + model.first.bias.to_local().exp().to_global(ROW, B))


def writing_through_views(model, x):
    hidden = model.first(x) * 2
    before = hidden.sum(0) + hidden.mean(1, keepdim=True)
    hidden[1:3].mul_(3)
    hidden.t()[2] = 1
    model.total = model.total + hidden.detach().mean(0)
    return descend(model.second(hidden + before) + hidden.flip(0))


class Cube(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0].square() * grad


def penalizing_a_gradient(model, x):
    hidden = model.first(x)
    y = model.second(Cube.apply(hidden))
    return descend(flow.autograd.grad(y.sum(), hidden, create_graph=True)[0] + y)


def tying(model):
    model.second.weight = model.first.weight
    model.first.bias.requires_grad_(False)


def sharing_memory(model):
    model.second.weight.data = model.first.weight.data
    model.total = model.first.bias.detach()


def plainly(model, x):
    return descend(model(x) + model.total)


def check_same(step, prepare=None, configure=None, rows=(8, 8)):
    start, graphs = Net(), []
    for is_planned in (True, False):
        model = copy.deepcopy(start).to_global(ROW, B)
        (prepare or id)(model)
        graphs.append(graph := Stepping(model, step))
        graph.config.enable_auto_parallel(is_planned)
        (configure or id)(graph)
    for count in rows:
        x = distribute(flow.randn(count, 8), [S(0)], ROW)
        check(graphs[0](x), graphs[1](x).numpy(), 1e-4)
    for actual, wanted in zip(*(x.model.state_dict().values() for x in graphs), strict=True):
        check(actual, wanted.numpy(), 1e-4)
    assert any(x.sbp != (B,) for x in graphs[0].model.parameters())
    return graphs


@pytest.mark.parametrize(
    "step",
    [
        clipping,
        writing_through_to_global,
        reading_sbp,
        pytest.param(taking_a_parameters_shard, marks=pytest.mark.repetition),
        pytest.param(writing_through_views, marks=pytest.mark.repetition),
        pytest.param(penalizing_a_gradient, marks=pytest.mark.repetition),
    ],
)
def test_a_step(step, arbitrary_plans, full):
    check_same(step, rows=(8, 8, 12) if full else (8, 8))


@pytest.mark.parametrize(
    "prepare", [pytest.param(tying, marks=pytest.mark.repetition), sharing_memory]
)
def test_tied_and_frozen_parameters(prepare, arbitrary_plans):
    check_same(plainly, prepare)


@pytest.mark.repetition
def test_a_later_micro_batch_may_make_other_calls(arbitrary_plans):
    def step(model, x):
        y, is_first = model(x), model.first.bias not in seen
        seen.symmetric_difference_update({model.first.bias})
        for takes_shard in [False, True] if is_first else [True]:
            rows = (x * 2).to_global(sbp=S(1))
            y = y + (rows.to_local().cumsum(1).to_global(ROW, S(1)) if takes_shard else rows * 0)
        return descend(y)

    def configure(graph):
        graph.config.set_gradient_accumulation_steps(2)
        graph.config.enable_auto_parallel_ignore_user_sbp_config()

    seen = set()
    check_same(step, configure=configure, rows=[8])


@pytest.mark.repetition
def test_a_scaler_and_a_loaded_state(arbitrary_plans):
    def configure(graph):
        graph.set_grad_scaler(flow.amp.GradScaler(init_scale=8.0))

    planned, plain = check_same(plainly, configure=configure, rows=[8])
    x = distribute(flow.randn(8, 8), [S(0)], ROW)
    for source, target in [(planned, plain), (plain, planned)]:
        source(x)
        target.load_state_dict(source.state_dict())
    twin = copy.deepcopy(planned)
    for _ in range(2):
        expected = plain(x).numpy()
        check(planned(x), expected, 1e-5)
        check(twin(x), expected, 1e-5)
    assert str(pickle.loads(pickle.dumps(planned.sharding_plan))) == str(planned.sharding_plan)


@pytest.mark.repetition
def test_grad_sbp_is_obeyed(arbitrary_plans):
    def step(model, x):
        return descend(model.second(model.first(x).to_global(grad_sbp=S(1))))

    planned, _ = check_same(step, rows=[8])
    _, choices = planned._planner().place(
        ((x := distribute(flow.ones(8, 8), [S(0)], ROW),), {}), [x], False
    )
    bound = [x.strategy.results[0].sbp for some in choices.calls.values() for x in some if x.binds]
    assert bound == [(S(1),)]


@pytest.mark.repetition
def test_an_unused_parameter_stays():
    model = Net().to_global(ROW, B)
    model.second.to_global(ROW, S(0))
    (
        graph := Stepping(model, lambda model, x: descend(model.first(x)))
    ).config.enable_auto_parallel()
    graph(distribute(flow.ones(8, 8), [B], ROW))
    assert model.second.weight.sbp == (S(0),)


@pytest.mark.repetition
def test_parameters_that_only_the_optimizer_holds(arbitrary_plans):
    model = Net().to_global(ROW, B)
    (graph := nn.Graph.trace(lambda x: descend(model(x)))).config.enable_auto_parallel()
    graph.add_optimizer(flow.optim.SGD(model.parameters(), 0.1))
    graph(distribute(flow.ones(8, 8), [B], ROW))
    assert graph.sharding_plan.parameters["optimizer.0.0"] == model.first.weight.sbp != (B,)


def test_the_survey_leaves_nothing_in_the_graphs_attributes():
    class Keeping(nn.Graph):
        def build(self, x):
            self.kept.append(x * 2)
            return x + 1

    (graph := Keeping()).config.enable_auto_parallel()
    graph.kept = []
    graph(distribute(flow.ones(4), [S(0)], ROW))
    assert [x.tolist() for x in graph.kept] == [[2] * 4]


def test_ranks_that_make_other_calls_all_raise():
    graph = nn.Graph.trace(lambda x: x.exp() if RANK else x.sin())
    graph.config.enable_auto_parallel()
    with pytest.raises(RuntimeError, match="the 1 calls of rank 1 differ from the 1 of rank 0"):
        graph(distribute(flow.ones(4), [S(0)], ROW))


@pytest.mark.repetition
def test_rank_0_may_be_outside_the_placement(arbitrary_plans):
    place = flow.placement("cpu", ROW.ranks[1:].tolist())
    whole = distribute(x := flow.randn(2, 4, 4), [B], place)
    (model := nn.Module()).a, model.b = whole
    graph = nn.Graph.trace(lambda y: model.a @ y + model.b)
    graph.config.enable_auto_parallel()
    check(graph(distribute(x[0], [S(0)], place)), x[0] @ x[0] + x[1], 1e-5)


def test_one_rank_can_plan_alone():
    model = nn.Sequential(perceptron(8, 8, 1), nn.Dropout()).to_global(ROW, B)
    (graph := Train(model)).config.enable_zero(stage=3, shard_min_size=1)
    table = flow.ones(4)
    if RANK == 0:
        assert graph.plan((2, 2), flow.ones(4, 8), flow.zeros(4, dtype=flow.int64)).memory
        assert nn.Graph.trace(lambda x: x + table).plan(2, flow.ones(4)).is_optimal
        with pytest.raises(RuntimeError, match="must not name"):
            nn.Graph.trace(lambda: table.to_global(ROW, B)).plan(2)
    flow.comm.barrier()
    assert {(x.placement, x.sbp) for x in model.parameters()} == {(ROW, (B,))}


def test_one_embedding(shared_path, arbitrary_plans):
    layer = tables.embedding(shared_path)
    models = tables.Model(layer).to_global(ROW, B), tables.Model(tables.Dense(tables.values(layer)))
    graph, expected = (tables.Training(x, flow.optim.SGD(x.parameters(), 2.0)) for x in models)
    graph.config.enable_auto_parallel()
    graph.config.enable_auto_parallel_ignore_user_sbp_config()
    graph.config.set_gradient_accumulation_steps(2)
    for batch in tables.batches(2):
        expected(*batch)
        graph(*(distribute(x, [S(0)], ROW) for x in batch))
    np.testing.assert_allclose(*(tables.values(x.lookup) for x in models), rtol=1e-5, atol=1e-6)


@pytest.mark.repetition
def test_a_reader_skips_no_batch(tmp_path):
    folder = write_parts(tmp_path, parts=12, each=1)
    eager, other = (Pipeline(folder, 4, placement=ROW, sbp=S(0)) for _ in range(2))
    other.unused = nn.Parameter(distribute(flow.ones(1), [B], ROW))
    (graph := nn.Graph.trace(other)).config.enable_auto_parallel()
    for _ in range(2):
        for actual, expected in zip(graph(), eager(), strict=True):
            check(actual, expected.numpy())
    assert graph.sharding_plan is not None
