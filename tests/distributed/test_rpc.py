"""RPC, and the autograd, optimizer and module on it. Forking keeps these quick."""

import contextlib
import copy
import gc
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow import multiprocessing as mp
from rillflow import nn
from rillflow.distributed import autograd, rpc
from rillflow.distributed.nn import RemoteModule
from rillflow.distributed.optim import DistributedOptimizer
from rillflow.distributed.rpc import _agent, _references
from tests.comm.test_launch import free_port
from tests.distributed.jobs import ROOT, finished, started
from tests.distributed.test_dtensor import differences

pytestmark = pytest.mark.slow
NAMES = "abc"
gate, notes, alive = threading.Event(), [], weakref.WeakSet()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(rank, size, name=None, **options):
    options = {"init_method": f"file://{Path('rpc').resolve()}", "rpc_timeout": 30} | options
    rpc.init_rpc(name or NAMES[rank], None, rank, size, rpc.TensorPipeRpcBackendOptions(**options))


def fork(function, count):
    mp.start_processes(function, nprocs=count, start_method="fork")


def on_first(size, **options):
    """Run the function at once on the first of some workers. The others only serve."""

    def run(function):
        def worker(rank):
            init(rank, size, **options)
            if rank == 0:
                function()
            rpc.shutdown(timeout=60)

        fork(worker, size)

    return run


@pytest.fixture
def alone():
    init(0, 1)
    yield
    rpc.shutdown(timeout=60)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Value:
    def __init__(self, content=None):
        self.content = content
        alive.add(self)

    def get(self):
        return self.content


class Unloadable:
    def __reduce__(self):
        return fail, (LookupError,)


def same(x):
    return x


def fail(cls, *args):
    raise cls(*args)


def fetch(rref):
    return rref.rpc_sync().get()


def relay(to, function, *args):
    return rpc.rpc_sync(to, function, args)


def note(value):
    notes.append(value)


def take_note():
    return fetch(notes.pop())


def after_gate(value=None):
    assert gate.wait(30)
    return value


def open_gate():
    gate.set()


def held():
    """This worker's values, loans and contexts."""
    agent = _agent.current()
    return len(alive), len(agent.references._loans), len(agent.contexts.open)


def holds_nothing(size):
    gc.collect()
    eventually(lambda: all(rpc.rpc_sync(to, held) == (0, 0, 0) for to in range(size)))


def test_a_value_lives_exactly_as_long_as_its_references():
    @on_first(3)
    def _():
        rpc.rpc_sync("c", note, (rpc.remote("b", Value, (1,)),))
        rpc.rpc_sync("c", note, (rpc.RRef(Value(2)),))
        rref = rpc.remote("a", Value, (3,))
        for to in "bcab":
            rref = rpc.rpc_sync(to, relay, ("c", same, rref))
        assert [rpc.rpc_sync("c", take_note), rpc.rpc_sync("c", take_note)] == [2, 1]
        assert fetch(rref) == 3
        del rref
        calls = [rpc.rpc_async("c", fetch, (rpc.remote("b", Value, (i,)),)) for i in range(50)]
        assert flow.futures.wait_all(calls) == list(range(50))
        holds_nothing(3)


def test_calls_that_go_wrong_leak_no_value():
    @on_first(2)
    def _():
        rref = rpc.remote("b", Value)
        with pytest.raises(LookupError):
            rpc.rpc_sync("b", same, ([Unloadable(), rref],))
        for to in "ab":
            with pytest.raises(TypeError, match="pickle"):
                rpc.remote(to, same, ([rref, threading.Lock()],))
        with pytest.raises(dist.DistBackendError, match=r"'b' did not answer .* 0\.01 s"):
            rpc.rpc_sync("b", after_gate, (rref,), timeout=0.01)
        late = rpc.remote("b", after_gate, (rref,), timeout=0.01)
        eventually(late._get_future().done)
        with pytest.raises(RuntimeError, match="timeout"):
            late.to_here()
        assert not late.confirmed_by_owner()
        rpc.rpc_sync("b", open_gate)
        del rref, late
        holds_nothing(2)


def test_a_caught_error_keeps_no_reference_until_the_next_collection(alone):
    def attempt(rref):
        with contextlib.suppress(KeyError):
            rpc.rpc_sync("a", fail, (KeyError,))

    gc.disable()
    try:
        attempt(rpc.remote("a", Value))
        eventually(lambda: rpc.rpc_sync("a", held) == (0, 0, 0))
    finally:
        gc.enable()


def test_a_value_may_be_named_before_the_call_that_makes_it_arrives():
    returned = []
    maker, owner = (_references.References(i, lambda *x: returned.append(x)) for i in range(2))
    ticket = maker.lend(ordered := maker.order(1))
    outcome, key = owner.borrow(ticket).outcome, ordered.key
    assert owner.announce(key).outcome is outcome and returned == [(0, ticket[2])]
    del ordered
    maker.take_back(ticket[2])
    assert returned[1:] == [(1, key)] and owner.owned()
    owner.take_back(key)
    assert not owner.owned()


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def test_exceptions_keep_their_class_and_traceback(alone):
    with pytest.raises(KeyError, match=r"(?s)name=a.*in fail\n.*KeyError: 'row'") as caught:
        rpc.rpc_sync("a", relay, ("a", fail, KeyError, "row"))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), KeyError)
    assert isinstance(caught.value, RuntimeError)
    with pytest.raises(AttributeError, match="missing"):
        rpc.RRef(1).rpc_sync().missing()
    for arguments in (Picky, 1, 2), (SystemExit, 3):
        with pytest.raises(RuntimeError, match=arguments[0].__name__):
            rpc.remote("a", fail, arguments).to_here()
    with pytest.raises(TypeError, match="pickle"):
        rpc.rpc_sync("a", threading.Event)
    with pytest.raises(RuntimeError, match="must return a Future"):
        rpc.rpc_sync("a", forgets_its_future)
    with pytest.raises(RuntimeError, match="cannot wait"):
        rpc.rpc_sync("a", rpc.shutdown)


@rpc.functions.async_execution
def forgets_its_future():
    return 1


def stop_recording():
    flow.set_grad_enabled(False)


def test_arguments_are_copied_at_once_and_modes_do_not_linger(alone):
    future = rpc.rpc_async("a", same, (x := flow.zeros(100_000),))
    x += 1
    assert not future.wait().any()
    rpc.rpc_sync("a", stop_recording)
    assert all(rpc.rpc_sync("a", flow.is_grad_enabled) for _ in range(4))


def test_refusals(alone):
    for call, error in (
        (lambda: init(0, 1), "called before"),
        (lambda: rpc.rpc_sync("z", same), r"no worker 'z'.*\['a'\]"),
        (lambda: rpc.rpc_sync(-1, same), "no worker -1"),
        (lambda: rpc.rpc_sync("a", same, timeout=-2), "timeout must"),
        (lambda: rpc.rpc_sync("a", flow.add, args=(flow.ones(2))), r"args=\(x,\)"),
        (lambda: pickle.dumps(rpc.RRef(1)), "only as a part of an RPC"),
        (lambda: copy.deepcopy(rpc.RRef(1)), "only as a part of an RPC"),
        (lambda: rpc.TensorPipeRpcBackendOptions(device_maps={"b": {0: 1}}), "on the CPU"),
        (lambda: rpc.rpc_sync("a", same, (flow.ones(1).to(flow.placement.all("cpu")),)), "local"),
        (lambda: RemoteModule("a", dict), "must make a Module"),
        (lambda: RemoteModule("a", nn.ReLU).state_dict(), "get_module_rref"),
    ):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=error):
            call()


def test_starting_and_ending(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(RuntimeError, match="init_rpc"):
        rpc.get_worker_info()
    with pytest.raises(ValueError, match="world_size must be given"):
        rpc.init_rpc("a", rank=0)
    with pytest.raises(RuntimeError, match="num_worker_threads"):
        init(0, 1, num_worker_threads=0)
    init(0, 1)
    old = rpc.RRef(1)
    rpc.shutdown()
    init(0, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        rpc.rpc_sync("a", same, (old,))
    rpc.shutdown(graceful=False)
    eventually(lambda: not any("rillflow-rpc" in x.name for x in threading.enumerate()))


def test_names_must_differ():
    def worker(rank):
        with pytest.raises(RuntimeError, match="ranks 0 and 1 are both 'x'"):
            init(rank, 2, "x")

    fork(worker, 2)


promise = flow.futures.Future()


@rpc.functions.async_execution
def when_promised():
    return promise


def keep_promise():
    promise.set_result(7)


def test_one_thread_is_enough_for_futures_and_references():
    @on_first(2, num_worker_threads=1)
    def _():
        waiting = [rpc.rpc_async("b", when_promised), rpc.remote("b", when_promised)]
        chained = waiting[0].then(lambda done: rpc.rpc_sync("b", same, (done.value(),)))
        rpc.rpc_sync("b", keep_promise)
        assert [chained.wait(), waiting[1].to_here()] == [7, 7]
        threads = [rpc.rpc_async("b", threading.get_ident) for _ in range(8)]
        assert len(set(flow.futures.wait_all(threads))) == 1


def hop(count):
    time.sleep(0.005)
    if count:
        rpc.rpc_async((rpc.get_worker_info().id + 1) % 3, hop, (count - 1,))
    else:
        Path("arrived").touch()


def test_shutdown_waits_for_calls_that_nobody_waits_for():
    on_first(3)(lambda: hop(20))
    assert Path("arrived").exists()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_worker_is_an_error_and_the_others_go_on():
    def worker(rank):
        if rank == 2 and (child := os.fork()):
            return os.waitpid(child, 0)
        init(rank, 3, rpc_timeout=0)
        if rank == 0:
            rref, x = rpc.remote("c", Value), flow.ones(2, requires_grad=True)
            with autograd.context() as id:
                loss = rpc.rpc_sync("b", relay, ("c", flow.sum, x))
                waiting = rpc.rpc_async("c", after_gate)
                for call in (
                    lambda: rpc.rpc_sync("c", die),
                    waiting.wait,
                    rref.to_here,
                    lambda: rpc.remote("c", Value).to_here(),
                    lambda: rpc.rpc_sync("b", relay, ("c", same, 1)),
                    lambda: autograd.backward(id, [loss]),
                ):
                    with pytest.raises(dist.DistBackendError, match="'c' ended"):
                        call()
            assert rpc.rpc_sync("b", same, (1,)) == 1
        with pytest.raises(dist.DistBackendError, match=r"\['c'\] ended"):
            rpc.shutdown()

    fork(worker, 3)


def die_in_a_context():
    rpc.rpc_sync("a", flow.sum, (flow.ones(2, requires_grad=True),))
    assert rpc.rpc_sync("a", held)[2] == 1
    Path("opened").touch()
    die()


def test_a_dead_trainers_context_is_freed():
    def worker(rank):
        if rank == 1 and (child := os.fork()):
            return os.waitpid(child, 0)
        init(rank, 2)
        if rank == 1:
            with autograd.context():
                die_in_a_context()
        eventually(lambda: Path("opened").exists() and held()[2] == 0)
        rpc.shutdown(graceful=False)

    fork(worker, 2)


def test_a_paused_worker_holds_up_neither_a_large_call_nor_shutdown():
    def worker(rank):
        init(rank, 2)
        if rank == 1:
            with pytest.raises(dist.DistBackendError, match="did not come within the timeout"):
                after_gate()
                rpc.shutdown(timeout=0.05)
            return Path("gone").touch()
        os.kill(other := rpc.rpc_sync("b", os.getpid), signal.SIGSTOP)
        try:
            with pytest.raises(dist.DistBackendError, match="timeout"):
                rpc.rpc_sync("b", len, (bytes(2**24),), timeout=0.05)
        finally:
            os.kill(other, signal.SIGCONT)
        assert rpc.rpc_sync("b", len, (bytes(2**24),)) == 2**24
        rpc.rpc_async("b", open_gate)
        eventually(Path("gone").exists)
        rpc.shutdown(graceful=False)

    fork(worker, 2)


def gradient_of(id, rref):
    return autograd.get_gradients(id)[rref.local_value()]


def test_backward_runs_each_node_once_and_ignores_unused_results():
    def model(call, x, far):
        call("b", flow.exp, x)
        for _ in range(12):
            x = x + call("b", flow.sin, x) * 0.3
        return (call("b", flow.split, x, 1)[1] * far).sum()

    @on_first(2)
    def _():
        x, far = flow.rand(3, requires_grad=True), flow.rand(1, requires_grad=True)
        wanted = flow.autograd.grad(model(lambda to, f, *args: f(*args), x, far), [x, far])
        rref, seen = rpc.remote("b", same, (far,)), []
        x.register_hook(seen.append)
        with autograd.context() as id:
            autograd.backward(id, [model(relay, x, rref.to_here())])
            got = autograd.get_gradients(id)[x], rpc.rpc_sync("b", gradient_of, (id, rref))
            kept = relay("b", flow.sum, x)
            rpc.rpc_async("b", relay, ("a", flow.sum, x))  # It outlasts the context.
        flow.testing.assert_close(got, wanted)
        assert len(seen) == 1 and x.grad is None
        with pytest.raises(RuntimeError, match=r"use distributed\.autograd\.backward"):
            kept.backward()
        with autograd.context() as id, pytest.raises(RuntimeError, match="another autograd"):
            autograd.backward(id, [kept])
        del rref
        holds_nothing(2)


def test_an_operators_gradient_comes_back_to_a_parameter(alone):
    x = nn.Parameter(flow.ones(2))
    with autograd.context() as id:
        autograd.backward(id, [rpc.rpc_sync("a", flow.cat, ([x, x],)).sum()])
        assert autograd.get_gradients(id)[x].tolist() == [2, 2]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(3, 1) for _ in range(2))

    def forward(self, x, which):
        return self.heads[which](x).square().sum()


@pytest.mark.parametrize("rpc_comes_first", [False, True])
def test_ddp_averages_in_the_context_and_shares_the_port(rpc_comes_first):
    url, inputs, whole = f"tcp://127.0.0.1:{free_port()}", flow.rand(2, 3), Branches()
    model, optimizer = copy.deepcopy(whole), flow.optim.SGD(whole.parameters(), 0.1, 0.9)
    for _ in range(2):
        optimizer.zero_grad()
        (sum(whole(inputs[i].tanh(), i) for i in range(2)) / 2).backward()
        optimizer.step()

    def worker(rank):
        starts = [
            lambda: dist.init_process_group("gloo", url, None, 2, rank),
            lambda: init(rank, 2, init_method=url),
        ]
        for start in starts[::-1] if rpc_comes_first else starts:
            start()
        ddp, far = (
            nn.parallel.DistributedDataParallel(model),
            RemoteModule(NAMES[1 - rank], nn.Tanh),
        )
        optimizer = DistributedOptimizer(flow.optim.SGD, map(rpc.RRef, ddp.parameters()), 0.1, 0.9)
        for _ in range(2):
            with autograd.context() as id:
                autograd.backward(id, [ddp(far(inputs[rank].clone().requires_grad_()), rank)])
                optimizer.step(id)
        flow.testing.assert_close(model.state_dict(), whole.state_dict())
        assert all(x.grad is None for x in model.parameters())
        rpc.shutdown()

    fork(worker, 2)


def test_a_remote_module_inside_a_model(alone):
    model = nn.Sequential(nn.Linear(2, 2), RemoteModule("a/cpu", nn.Dropout, (1.0,)))
    assert len(list(model.parameters())) == 2 and not model(x := flow.ones(2)).any()
    assert flow.equal(model.eval()(x), model[0](x))
    shared = RemoteModule.init_from_module_rref("rank:0", model[1].get_module_rref())
    assert flow.equal(shared(x), x)


@pytest.mark.repetition
def test_workers_see_what_they_see_in_pytorch(tmp_path):
    program, seen = ROOT / "tests/distributed/rpc_program.py", []
    env = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    for name, runner in ("ours", ["-m", "rillflow", "run"]), ("theirs", []):
        (folder := tmp_path / name).mkdir()
        with contextlib.ExitStack() as stack:
            commands = [(sys.executable, *runner, program, folder, rank) for rank in range(3)]
            for job in map(finished, [stack.enter_context(started(*x, env=env)) for x in commands]):
                assert job.returncode == 0, job.stderr
        seen.append(pickle.loads((folder / "seen").read_bytes()))
    assert not (found := differences(*seen)), "\n".join(found)


def test_workers_gather_objects_as_libraries_ask():
    gather = rpc.api._require_initialized(rpc.api._all_gather)
    with pytest.raises(RuntimeError, match="RPC is not running"):
        gather(0)

    def worker(rank):
        init(rank, 2)
        assert [gather(rank + turn) for turn in (0, 2)] == [{"a": 0, "b": 1}, {"a": 2, "b": 3}]
        rpc.api._barrier([NAMES[rank]])
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"\['b'\] did not join"):
                gather(None, timeout=1)
        rpc.shutdown(timeout=60)

    fork(worker, 2)
