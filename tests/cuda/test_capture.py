"""`cuda.graph` and `CUDAGraph`: a replay does what running the block again would."""

import gc

import pytest

import rillflow as flow
from rillflow import cuda, nn, optim
from rillflow._backends.cuda import memory
from rillflow.utils.checkpoint import checkpoint
from tests.compiler.test_graph import Predict
from tests.cuda.test_graphs import mlp
from tests.cuda.test_programs import eager
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")


def test_nothing_runs_until_a_replay_which_reads_the_inputs_anew(tmp_path):
    x, total, graph = flow.ones(4).cuda(), flow.zeros(4).cuda(), cuda.CUDAGraph()
    with cuda.graph(graph):
        assert cuda.is_current_stream_capturing()
        y = flow.compile(lambda x: (x + 1) * 2)(x)
        total += y
    assert not cuda.is_current_stream_capturing() and total.tolist() == [0] * 4
    for value, expected in (1, 4), (2, 10):
        x.fill_(value)
        graph.replay()
        assert (y.tolist(), total.tolist()) == ([2 * value + 2] * 4, [expected] * 4)
    graph.debug_dump(file := tmp_path / "graph.dot")
    assert "->" in file.read_text()


@pytest.mark.parametrize(
    "make",
    [lambda x: optim.SGD(x, 0.1, momentum=0.9), lambda x: optim.AdamW(x, 0.02, capturable=True)],
)
@pytest.mark.usefixtures("thorough")
def test_a_training_step_draws_afresh_and_counts_its_steps(make):
    batches = [(flow.randn(7, 6).cuda(), flow.randint(5, (7,)).cuda()) for _ in range(5)]

    def trained(captures):
        step = eager(model := mlp(), optimizer := make(model.parameters()))
        static, graph, losses = [x.clone() for x in batches[0]], cuda.CUDAGraph(), []
        step(*static)
        if captures:
            with cuda.graph(graph):
                loss = step(*static)
        for batch in batches[1:]:
            for x, new in zip(static, batch, strict=True):
                x.copy_(new)
            if captures:
                graph.replay()
            losses.append((loss if captures else step(*static)).detach().clone())
        state = optimizer.state_dict()["state"]
        return losses, model.state_dict(), state, flow.rand(3, device="cuda")

    assert_close(trained(True), trained(False), tolerance=1e-5)


def test_its_memory_is_private_even_on_a_stream_that_it_forks_into():
    x, graph, side, main = flow.ones(256).cuda(), cuda.CUDAGraph(), cuda.Stream(), cuda.Stream()
    with cuda.graph(graph, stream=main):
        side.wait_stream(main)
        with cuda.stream(side):
            other = (x + 2) * 2
        y = (x + 1) * 3
        main.wait_stream(side)
        y = y + other
    del other
    cuda.empty_cache()
    bystanders = []
    for stream in side, main:
        with cuda.stream(stream):
            bystanders += [flow.zeros(256, device="cuda") for _ in range(4)]
    cuda.synchronize()
    graph.replay()
    assert y.tolist() == [12] * 256 and not any(x.any() for x in bystanders)


def test_graphs_share_a_pool_which_goes_with_the_last():
    x, pool = flow.ones(2**18, device="cuda"), cuda.graph_pool_handle()
    graphs, reserved = [cuda.CUDAGraph(), cuda.CUDAGraph()], []
    gc.collect()
    for graph in graphs:
        with cuda.graph(graph, pool):
            x.add_(x * 2)
        reserved.append(cuda.memory_reserved())
    assert graph.pool() == pool and reserved[0] == reserved[1]
    for graph in graphs:
        graph.replay()
    assert x[-1].item() == 9
    for graph in graphs:
        graph.reset()
    cuda.empty_cache()
    assert cuda.memory_reserved() < reserved[0]


def test_a_result_stays_where_the_graph_writes_it_whatever_views_are_taken():
    x, graph = flow.randn(2, 4, 3, 3).cuda(), cuda.CUDAGraph()
    other = flow.zeros_like(x, memory_format=flow.channels_last)
    assert (x + other)._storage.is_private
    with cuda.graph(graph):
        y = x + other
    flat = y.view(-1)
    graph.replay()
    assert_close(flat, x.flatten())


def test_a_graph_for_inference_sees_the_weights_that_a_replay_wrote():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x * self.weight.exp()

    model, x, graph = Scaled(3, 1).cuda(), flow.ones(3).cuda(), cuda.CUDAGraph()
    with cuda.graph(graph), flow.no_grad():
        model.weight += 1
    predict = Predict(model)
    for _ in range(2):
        assert_close(predict(x), model(x).detach())
        graph.replay()


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x[0].item(),
        lambda x: cuda.synchronize(),
        lambda x: cuda.current_stream().synchronize(),
        lambda x: flow.ones(2).cuda(),
        lambda x: flow.fft.fft(x),
        lambda x: flow.manual_seed(0),
        lambda x: nn.Graph.trace(flow.sin)(x),
        lambda x: cuda.CUDAGraph().capture_begin(),
    ],
)
def test_what_a_graph_cannot_hold_is_a_clear_error_and_the_stream_goes_on(action):
    x, graph = flow.ones(2).cuda(), cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="a CUDA graph is being captured"), cuda.graph(graph):
        action(x + 1)
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()
    with cuda.graph(graph):
        y = x + 1
    graph.replay()
    assert y.tolist() == [2, 2]


def test_misuse():
    graph = cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="the default stream cannot be captured"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="not capturing"):
        graph.capture_end()
    with pytest.raises(TypeError, match="graph_pool_handle"), cuda.graph(graph, pool="mine"):
        pass
    assert cuda.current_stream() == cuda.default_stream()


@pytest.mark.usefixtures("thorough")
def test_a_checkpoint_draws_the_same_numbers_twice_in_each_replay():
    x, graph, masks = flow.ones(64, device="cuda", requires_grad=True), cuda.CUDAGraph(), []
    with cuda.graph(graph):
        y = checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False)
        y.backward(flow.ones_like(y))
    for _ in range(2):
        graph.replay()
        assert_close(x.grad, 2 * y.detach())
        masks.append(y.tolist())
    assert masks[0] != masks[1]


def test_it_keeps_its_memory_when_sizes_vary_and_memory_runs_out(monkeypatch):
    monkeypatch.setattr(memory, "_IDLE_BYTES", 0)
    monkeypatch.setattr(memory, "_IDLE_SHARE", -1)
    x, total, graph = flow.ones(4096).cuda(), flow.zeros(()).cuda(), cuda.CUDAGraph()
    too_much = cuda.mem_get_info()[1]
    with cuda.graph(graph):
        for size in 1000, 4000, 3000:
            total += (x[:size] * 2).sum()
        with pytest.raises(flow.OutOfMemoryError):
            flow.empty(too_much, device="cuda")
    cuda.empty_cache()
    cuda.synchronize()
    graph.replay()
    assert total.item() == 16000
