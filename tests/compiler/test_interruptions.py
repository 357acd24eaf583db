"""`compile` beside other threads, `fork`, Ctrl-C, finalizers and failures."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rillflow as flow
from rillflow import compiler, nn
from rillflow._backends.cpu.graph.executor import CpuExecutable
from rillflow._backends.cpu.runtime import pool
from rillflow._core.modes import switched
from rillflow._transforms.deferral.stretch import Stretch
from rillflow.compiler import _code, _session
from rillflow.nn import functional as F
from tests.compiler.compiling import never_pausing
from tests.core.dispatch.plans import planning_at_once
from tests.interrupts import ctrl_c_enabled
from tests.table.running import assert_close


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as workers:
        return workers.submit(function, *arguments).result()


def test_another_thread_sees_and_changes_tensors_in_order():
    state, weight = flow.ones(3), flow.randn(16, 16, 3, 3)

    def function(x):
        before = state * 2
        in_another_thread(state.zero_)
        state.add_(before)
        seen = in_another_thread(state.tolist)
        return (
            seen,
            in_another_thread(flow.neg, F.conv2d(x, weight)),
            in_another_thread(flow.rand, 1),
        )

    x = flow.randn(2, 16, 12, 12)
    with planning_at_once():
        flow.zeros(2, 16, 10, 10).neg(), flow.neg(flow.zeros(2, 16, 10, 10))  # For another layout.
        seen, negated, _ = flow.compile(function)(x)
    assert seen == [2, 2, 2]
    assert_close(negated, -F.conv2d(x, weight), tolerance=1e-5)


def test_threads_train_one_compiled_model():
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), flow.randn(60, 4, 8)
    model(inputs).sum().backward()
    expected, function = [x.grad for x in model.parameters()], flow.compile(model)
    model.zero_grad()
    with never_pausing(), compiler.watch() as report, ThreadPoolExecutor(4) as workers:
        list(workers.map(lambda x: function(x).sum().backward(), inputs))
    assert_close([x.grad for x in model.parameters()], expected, tolerance=1e-4)
    assert report.graph_count


def test_a_compiled_function_may_wait_for_one_in_another_thread():
    inner = flow.compile(lambda x: x + 1)
    assert flow.compile(lambda x: in_another_thread(inner, x * 2) * 3)(flow.ones(1)).item() == 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_loaders_workers_start_inside_a_compiled_function():
    def total(x):
        data = flow.utils.data.TensorDataset(x * 2)
        return sum(y.sum() for (y,) in flow.utils.data.DataLoader(data, 2, num_workers=1))

    assert flow.compile(total)(flow.ones(4, 3)).item() == 24


@pytest.mark.parametrize(("owner", "name"), [(CpuExecutable, "_run"), (CpuExecutable, "prepare")])
def test_ctrl_c_leaves_every_tensor_with_its_values(owner, name, monkeypatch):
    original, kept, state = getattr(owner, name), [], flow.ones(2)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    compiler.reset()
    monkeypatch.setattr(owner, name, interrupted)
    assert threading.current_thread() is threading.main_thread()
    with ctrl_c_enabled(), pytest.raises(KeyboardInterrupt):
        flow.compile(lambda: kept.append(state.add_(1) * 3))()
    assert (state.tolist(), kept[0].tolist()) == ([2, 2], [6, 6])


def test_a_handler_may_use_tensors_in_the_middle_of_a_call(monkeypatch):
    claim, seen = Stretch._claim, []

    def function(x, y):
        seen.append(x + 1)
        return seen[0] * y

    def handled(stretch, window):
        if seen:
            seen.append((seen[0] * 5).tolist())
        return claim(stretch, window)

    monkeypatch.setattr(Stretch, "_claim", handled)
    result = flow.compile(function)(flow.ones(2), y := flow.full((2,), 3.0))
    assert result.tolist() == [6, 6] and seen[1] == [10, 10] and y.add_(1).tolist() == [4, 4]


def test_a_fault_of_the_compiler_costs_only_speed(monkeypatch):
    compiler.reset()
    monkeypatch.setattr(_code, "optimize", lambda *arguments: 1 / 0)
    function = flow.compile(lambda x: x * 2 + 1)
    with pytest.warns(RuntimeWarning, match="stays uncompiled: ZeroDivisionError") as caught:
        assert [function(flow.ones(2)).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert len(caught) == 1
    compiler.reset()


def test_a_result_that_could_not_be_computed_refuses_to_be_read(monkeypatch):
    def failing(*arguments):
        raise MemoryError

    kept, x = [], flow.ones(2)
    monkeypatch.setattr(CpuExecutable, "_run", failing)
    with pytest.raises(RuntimeError, match="compile: out of memory"):
        flow.compile(lambda: kept.append(x * 2))()
    with pytest.raises(RuntimeError, match="the tensor has no values"):
        kept[0] + 1
    assert x.add_(1).tolist() == [2, 2]


@pytest.mark.parametrize("collects_midway", [False, True])
def test_finalizers_in_cycles_read_deferred_results(collects_midway):
    class Meter:
        def __init__(self, value):
            self.value, self.cycle = value, self

        def __del__(self):
            seen.append(self.value.sum().item())

    def function(x):
        for _ in range(10):
            Meter(x := x * 2)
        if collects_midway:
            gc.collect()
        return x + 1

    seen, thresholds = [], gc.get_threshold()
    compiler.reset()
    gc.collect()
    report = compiler.explain(function)(flow.ones(2))
    gc.collect()
    assert sorted(seen) == [2**i for i in range(2, 12)] and report.result.tolist() == [1025] * 2
    assert report.graph_count and gc.get_threshold() == thresholds


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["prepare", "_run"])
def test_a_signals_handler_sees_all_values_and_may_raise(name, monkeypatch):
    original, kept, seen = getattr(CpuExecutable, name), [], []

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    def handler(number, frame):
        seen.append(kept[0].tolist())
        raise TimeoutError

    compiler.reset()
    monkeypatch.setattr(CpuExecutable, name, interrupted)
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(TimeoutError):
            flow.compile(lambda x: kept.append(x * 3))(flow.ones(2))
    finally:
        assert signal.signal(signal.SIGTERM, before) is handler
    assert seen == [kept[0].tolist()] == [[3, 3]]


@pytest.mark.parametrize("name", ["__exit__", "spin_longer"])
def test_ctrl_c_as_a_call_ends_leaves_compiling_as_it_was(name, monkeypatch):
    def interrupted(argument, *others):
        is_ours = argument == 0 if name == "spin_longer" else "queue" in argument._changes
        if is_ours:
            raise KeyboardInterrupt
        original(argument, *others)

    owner, function = pool if name == "spin_longer" else switched, flow.compile(lambda x: x * 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        original = getattr(owner, name)
        patch.setattr(owner, name, interrupted)
        function(flow.ones(2))
    with compiler.watch() as report:
        function(flow.ones(2)), in_another_thread(function, flow.ones(2))
    assert report.graph_count == 2


def test_ctrl_c_as_a_call_begins_lets_other_threads_compile(monkeypatch):
    class Interrupted:
        release = (lock := _session._Turn.lock).release

        def acquire(self, blocking):
            self.lock.acquire(blocking)
            raise KeyboardInterrupt

    function = flow.compile(lambda x: x * 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_session._Turn, "lock", Interrupted())
        function(flow.ones(2))
    with compiler.watch() as report:
        in_another_thread(function, flow.ones(2))
    assert report.graph_count
