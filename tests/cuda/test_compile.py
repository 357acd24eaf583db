"""`compile` on a GPU defers, fuses and replays, and gives what eager mode does."""

import threading

import pytest

import rillflow as flow
from rillflow import compiler, optim
from rillflow.compiler import _budget
from tests.cuda.test_graphs import RUNS, chain, mlp
from tests.cuda.test_programs import eager
from tests.table.running import assert_close

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture(autouse=True)
def never_pausing(monkeypatch):
    monkeypatch.setattr(_budget.Budget, "is_paused", lambda self, arguments: False)
    compiler.reset()
    yield
    compiler.reset()


def test_a_stretch_is_fused_and_replayed_with_new_numbers(replays):
    def function(x, scale):
        return chain(x * scale + 1, weight).half() * 2

    weight, compiled = flow.randn(5, 5).cuda(), flow.compile(function)
    given = [(flow.randn(3, 5).cuda(), 0.5 * i) for i in range(RUNS)]
    with compiler.watch() as report:
        results = [compiled(*x) for x in given]
    assert_close(results, [function(*x) for x in given], tolerance=0)
    assert report.graph_count == RUNS and len(replays) >= 3


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.usefixtures("thorough")
def test_training(whole, replays):
    batches = [(flow.randn(7, 6).cuda(), flow.randint(5, (7,)).cuda()) for _ in range(RUNS + 2)]

    def trained(wrap):
        optimizer = optim.AdamW((model := mlp()).parameters(), 0.02)
        step = wrap(eager(model, optimizer)) if whole else eager(wrap(model), optimizer)
        return [step(*batch).detach() for batch in batches], model.state_dict()

    assert_close(trained(flow.compile), trained(lambda x: x), tolerance=1e-4)
    assert replays


@pytest.mark.usefixtures("thorough")
def test_integers_keep_their_dtype_and_a_bad_call_fails_at_its_line():
    def function(n):
        doubled = (n + n) * 3 + 2**40
        with pytest.raises(RuntimeError, match="divided by zero"):
            doubled // 0
        return doubled, flow.full_like(n, 2**60 + 1) - n

    n = flow.arange(6).cuda()
    assert_close(flow.compile(function)(n), function(n), tolerance=0)


def test_a_change_of_precision_compiles_anew(monkeypatch):
    x = flow.randn(64, 64).cuda()
    compiled = flow.compile(lambda x: x @ x)
    for allowed in False, True, False:
        monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", allowed)
        assert_close(compiled(x), x @ x, tolerance=0)


def test_another_threads_flush_uses_the_deferring_threads_stream():
    side, x, seen = flow.cuda.Stream(), flow.ones(2**10).cuda(), []
    side.wait_stream(flow.cuda.current_stream())

    def function():
        y = x * 2
        (reader := threading.Thread(target=lambda: seen.append(y._storage.array.block))).start()
        reader.join()
        return y

    with flow.cuda.stream(side):
        assert flow.compile(function)().sum().item() == 2**11
    assert seen[0] in side._queue.pool._blocks
