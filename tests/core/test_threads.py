"""Several Python threads on the same tensors, and a fork among them."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rillflow as flow
from rillflow import _system, nn
from rillflow.nn import functional as F
from tests.settings import configured


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def together(work, count=4):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as executor:
        return list(executor.map(lambda i: (start.wait(), work(i))[1], range(count)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_from_several_threads_loses_no_gradient(create_graph):
    def work(_):
        for _ in range(10):
            (weight * 1).sum().backward(create_graph=create_graph)

    for _ in range(5):
        weight = flow.zeros(256, 256, requires_grad=True)
        together(work)
        assert (weight.grad == 40).all()


def test_threads_agree_on_where_a_leafs_gradient_goes():
    leaves = [flow.ones(1, requires_grad=True) for _ in range(300)]
    found = together(lambda _: [flow.autograd.grad(x * 2, x)[0].item() for x in leaves])
    assert found == [[2] * 300] * 4


@pytest.mark.parametrize(
    "wrap", [lambda function: function, nn.Graph.trace], ids=["eager", "graph"]
)
def test_a_write_survives_another_threads_change_of_layout(wrap, monkeypatch):
    def slow_copy(destination, source):
        destination[...] = source
        copied.set()
        time.sleep(0.2)

    with configured(jit=True, private_layout=True, tune_small=True):
        y, copied = F.conv2d(flow.ones(2, 4, 3, 3), flow.ones(4, 4, 1, 1)), threading.Event()
    (write := wrap(lambda: y.add_(1)))()
    assert y._storage.is_private
    monkeypatch.setattr(y.device._backend, "copy", slow_copy)
    together(lambda i: y.view(-1) if i else (copied.wait(), write()), 3)
    assert (y == 6).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_finds_every_lock_free_in_whatever_order_threads_nest_them():
    locks, stop = [_system.fork_safe_lock() for _ in range(2)], threading.Event()
    weight, graph = flow.ones(2, requires_grad=True), nn.Graph.trace(lambda x: x.exp() + 1)

    def use():
        weight.sum().backward()
        graph(flow.rand(2**14))

    def keep_busy():
        while not stop.wait(1e-3):
            for first, second in locks, locks[::-1]:
                with first:
                    use()
                    with second:
                        time.sleep(1e-3)

    def in_child():
        use()
        os._exit(7 if all(together(lambda i: locks[i].acquire(blocking=False), 2)) else 1)

    use()
    (thread := threading.Thread(target=keep_busy)).start()
    try:
        for _ in range(5):
            (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
            child.join(60)
            child.kill()
            assert child.exitcode == 7
    finally:
        stop.set()
        thread.join()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_wait_for_all_threads_to_be_idle_at_once():
    forked = threading.Event()

    def work(i):
        if not i:
            time.sleep(0.02)
            (child := multiprocessing.get_context("fork").Process()).start()
            forked.set()
            return child.join()
        lock = _system.fork_safe_lock()
        for _ in range(1000):
            with lock:
                if forked.wait(0.005 + 0.001 * i):
                    return True
            time.sleep(1e-4)

    assert all(together(work, 7)[1:])


def test_a_program_ends_cleanly_while_a_daemon_thread_computes():
    program = """if True:
        import threading, rillflow as flow
        def work():
            while True:
                x @ x, started.set()
        x, started = flow.ones(1024, 1024), threading.Event()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_write_survives_another_threads_move_to_shared_memory():
    def work(i):
        return [x.add_(1) for _ in range(20)] if i else x.share_memory_()

    for _ in range(10):
        x = flow.zeros(2**20)
        together(work, 2)
        assert x.is_shared() and (x == 20).all()
