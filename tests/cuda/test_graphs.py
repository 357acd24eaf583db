"""`nn.Graph` on a GPU: its replays as CUDA graphs must give what eager mode does."""

import copy
import random

import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow._backends.cuda.commands import Launch
from rillflow._backends.cuda.graph import lanes, schedule
from rillflow._backends.cuda.graph.binding import Task
from rillflow._graph.memory import Buffer
from rillflow.nn import functional as F
from tests.compiler.test_graph import Predict, Train
from tests.cuda.test_programs import eager
from tests.table.running import assert_close

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("error:a CUDA graph")]

RUNS = 8
"""Enough to run on the lanes, find the moving arrays, capture, and replay in several orders."""


@pytest.fixture(autouse=True)
def reusing_memory_at_once(monkeypatch):
    """Or these small programs would have no edge for the reuse of a side lane's buffer."""
    monkeypatch.setattr(schedule, "_SLACK_BYTES", 0)


def chain(x, weight):
    """Products keep the pointwise steps apart."""
    for _ in range(3):
        x = (x @ weight).tanh() * 0.5
    return x


def mlp():
    flow.manual_seed(0)
    layers = nn.Linear(6, 9), nn.ReLU(), nn.Dropout(0.3), nn.Linear(9, 9), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(9, 5)).cuda()


@pytest.mark.parametrize(
    "make", [lambda x: optim.SGD(x, 0.1, momentum=0.9), lambda x: optim.AdamW(x, 0.02)]
)
@pytest.mark.usefixtures("thorough")
def test_a_replay_has_new_data_fresh_random_numbers_and_the_current_rates(make, replays):
    batches = [(flow.randn(7, 6).cuda(), flow.randint(5, (7,)).cuda()) for _ in range(RUNS + 2)]

    def trained(stepper):
        step, losses = stepper(model := mlp(), optimizer := make(model.parameters())), []
        for batch in batches:  # Nothing waits, so the host runs ahead.
            losses.append(step(*batch))
            optimizer.param_groups[0]["lr"] *= 0.7
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    assert_close(trained(Train), trained(eager), tolerance=1e-4)
    assert len(replays) >= 4


def test_outputs_are_never_overwritten_and_written_arguments_may_move(replays):
    def function(x, total):
        total.add_(y := chain(x, weight))
        return y, y[1:].t(), x

    weight, graph = flow.randn(5, 5).cuda(), nn.Graph.trace(function)
    given = [(flow.randn(3, 5).cuda(), flow.randn(3, 5).cuda()) for _ in range(RUNS)]
    twins = copy.deepcopy(given)
    assert_close([graph(*x) for x in given], [function(*x) for x in twins])
    assert_close(given, twins)
    assert len(replays) >= 4 and len(set(replays)) == 1


@pytest.mark.usefixtures("thorough")
def test_inputs_that_cannot_be_staged(replays):
    weight, whole = flow.randn(5, 5).cuda(), flow.randn(RUNS, 3, 11).cuda()
    graph = nn.Graph.trace(lambda x: chain(x, weight))
    for i in [*range(RUNS), 1, 1, 1]:
        for x in whole[i, :, 1:6], whole[i].flatten()[1:16].view(3, 5):
            assert_close(graph(x), chain(x, weight))
    assert replays


@pytest.mark.usefixtures("thorough")
def test_a_parameter_may_get_other_memory(replays):
    graph, x = Predict(model := mlp().eval()), flow.randn(4, 6).cuda()
    for _ in range(3):
        for _ in range(4):
            assert_close(graph(x), model(x))
        storage = model[0].weight._storage
        old = storage.array
        storage.hold((model[0].weight.detach() * 2)._array())
        storage.writes += 1
        assert old.address != storage.array.address
    assert graph.traces == 1 and len(set(replays)) >= 2


@pytest.mark.usefixtures("thorough")
def test_nodes_without_commands_split_the_program(replays):
    def function(x, scale):
        y = chain(x * scale.exp(), weight)
        on_host = flow.linalg.inv(y + 3 * flow.eye(5, device="cuda")).cpu() * 2
        return chain(chain(on_host.cuda(), weight), weight), on_host, scale + 1

    weight, graph = flow.randn(5, 5).cuda(), nn.Graph.trace(function)
    given = [(flow.randn(5, 5).cuda(), flow.randn(())) for _ in range(RUNS)]
    assert_close([graph(*x) for x in given], [function(*x) for x in given], tolerance=1e-4)
    assert len(set(replays)) >= 2


def test_each_stream_has_graphs_of_its_own(replays):
    weight, x = flow.randn(5, 5).cuda(), flow.randn(3, 5).cuda()
    graph, expected = nn.Graph.trace(lambda x: chain(x, weight)), chain(x, weight)
    (side := flow.cuda.Stream()).wait_stream(flow.cuda.current_stream())
    for _ in range(4):
        for stream in side, None:
            with flow.cuda.stream(stream):
                assert_close(graph(x), expected)
    assert len(set(replays)) >= 2


def test_a_failed_capture_leaves_the_lanes_usable(monkeypatch, replays):
    weight, x = flow.randn(5, 5).cuda(), flow.randn(3, 5).cuda()
    graph, expected = nn.Graph.trace(lambda x: chain(x, weight) + x @ weight), chain(x, weight)
    expected, capture = expected + x @ weight, lanes.Lanes.capture

    def waiting(self, steps, *arguments):
        def wait(stream, run):
            stream.native.synchronize()

        return capture(self, [*steps[:-1], wait], *arguments)

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="could not be capt"):
        patch.setattr(lanes.Lanes, "capture", waiting)
        for _ in range(4):
            assert_close(graph(x), expected)
    assert not replays
    for _ in range(40):
        graph(x)
    assert_close(graph(x), expected)
    assert replays


def test_running_out_of_memory_is_an_ordinary_error():
    def function(x):
        return (x.expand(len(x), 2**20) + 1) @ flow.ones(2**20, 1, device="cuda")

    with pytest.raises(flow.cuda.OutOfMemoryError):
        nn.Graph.trace(function)(flow.ones(2**20, 1, device="cuda"))
    assert nn.Graph.trace(lambda x: x + 1)(flow.ones(1, device="cuda")).item() == 2


@pytest.mark.usefixtures("thorough")
def test_updates_are_in_place_and_weights_gradients_run_beside_the_longest_chain():
    graph = Train(model := mlp(), optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for _ in range(2):
        graph(flow.randn(7, 6).cuda(), flow.randint(5, (7,)).cuda())
    (step,) = graph._steps.values()
    (bound,) = step._executable._bound.values()
    assert bound.copied_bytes == 0
    (stretch,) = bound._schedule.stretches
    lanes = [bound._schedule.turns[i].lane for i in stretch]
    assert len(lanes) - lanes.count(0) >= 4


@pytest.mark.usefixtures("thorough")
def test_a_scaler_skips_the_steps_that_overflow_under_autocast():
    flow.manual_seed(0)
    batches = [(flow.randn(7, 6).cuda(), flow.randint(5, (7,)).cuda()) for _ in range(RUNS)]
    models, scalers = [mlp().eval() for _ in range(2)], []
    for model in models:
        scalers.append(scaler := flow.amp.GradScaler("cuda", 2.0**21, growth_interval=100))
        graph = Train(model, optimizer := optim.SGD(model.parameters(), 0.1))
        graph.config.enable_amp(True)
        graph.set_grad_scaler(scaler)
        for x, y in batches:
            if model is models[0]:
                graph(x, y)
                continue
            optimizer.zero_grad()
            with flow.autocast("cuda"):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert 2 ** (21 - RUNS) < scalers[0].get_scale() == scalers[1].get_scale() < 2**21
    assert_close(*(x.state_dict() for x in models), tolerance=2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_the_waits_order_every_two_tasks_that_use_the_same_memory(seed):
    rng, inputs = random.Random(seed), [Buffer(64, 0, 0, slot=i) for i in range(3)]
    buffers, tasks = list(inputs), []
    for _ in range(120):
        reads = set(rng.sample(buffers[-6:] + inputs, 2))
        if rng.random() < 0.2:
            written = rng.choice([*reads])
        else:
            buffers.append(written := Buffer(rng.choice([8, 300, 5000]), 0, 0))
        command = Launch(None, (), [])
        tasks.append(Task(command, reads | {written}, {written}, rng.choice([0, 10**7])))
    plan, earlier, latest = schedule.Schedule(tasks), [], {}
    assert plan.arena_bytes < sum(x.nbytes for x in buffers) / 2

    def overlap(a, b):
        is_shared = a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
        return a is b or (a.is_in_arena and b.is_in_arena and is_shared)

    for i, (lane, waits) in plan.turns.items():
        direct = [*waits, *([latest[lane]] if lane in latest else [])]
        earlier.append({*direct}.union(*(earlier[k] for k in direct)))
        latest[lane] = i
        for k in set(range(i)) - earlier[i]:
            for a, b in (tasks[i], tasks[k]), (tasks[k], tasks[i]):
                assert not any(overlap(x, y) for x in a.writes for y in b.reads)
    assert len(latest) == schedule.LANES


def test_a_replays_bad_index_is_raised_at_the_next_wait_with_its_operator(replays):
    weight, index = flow.randn(5, 5).cuda(), flow.tensor([1, 2, 3]).cuda()
    graph = nn.Graph.trace(lambda i: chain(F.embedding(i, weight), weight))
    for _ in range(RUNS):
        graph(index)
    graph(index.fill_(5))
    with pytest.raises(IndexError, match="embedding"):
        flow.cuda.synchronize()
    assert replays
