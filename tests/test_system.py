import os
import signal
import socket
import subprocess
import sys

import pytest

from rillflow import _system


def test_fallbacks_where_the_system_offers_less(monkeypatch, tmp_path):
    for name in "sched_getaffinity", "sched_yield", "register_at_fork", "geteuid":
        monkeypatch.delattr(os, name, raising=False)
    _system.yield_core()
    _system.around_fork(before=print)
    assert _system.usable_cores() == os.cpu_count()
    assert _system.is_private(tmp_path)
    assert _system.mapped_files(-1, ".*") == []


def test_descriptors_need_a_socket_that_carries_them(monkeypatch):
    monkeypatch.delattr(socket, "send_fds", raising=False)
    assert not _system.can_send_descriptors()


def test_stop_signals_are_caught_for_a_while(monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP", raising=False)
    caught, before = [], signal.getsignal(signal.SIGTERM)
    with _system.catching_stop_signals(caught.append):
        signal.raise_signal(signal.SIGTERM)
    assert caught == [signal.SIGTERM] and signal.getsignal(signal.SIGTERM) == before


WITHOUT_POSIX = """
import asyncio, ctypes, os, signal, socket, sys, time

class NamedLibrary(ctypes.CDLL):
    def __init__(self, name, *args, **options):
        super().__init__(os.fspath(name), *args, **options)

ctypes.CDLL = NamedLibrary
del os.fork, os.killpg, os.register_at_fork, os.sched_getaffinity, os.sched_yield, os.geteuid
del signal.SIGHUP, signal.SIGKILL, socket.send_fds, time.CLOCK_MONOTONIC
del asyncio.SelectorEventLoop.add_signal_handler
"""
TRAINING = """
import rillflow as flow
from rillflow._codegen import compiler

def link(source, symbol, link=compiler.link):
    assert not any(name in source for name in ("pthread", "sched_yield", "clock_gettime"))
    print("compiled")
    return link(source, symbol)

compiler.link = link
flow.set_num_threads(4)
x = flow.ones(256, 256)
step = lambda x: (x @ x + 1).sum()
print(flow.get_num_threads(), step(x).item(), flow.nn.Graph.trace(step)(x).item())
"""
LAUNCHING = """
from rillflow.distributed.launch import main

sys.exit(main(["--nproc_per_node", "2", "--no_python", sys.executable, "-c", sys.argv[1]]))
"""
RANK = """
import time, rillflow as flow

flow.comm.all_reduce(x := flow.ones(1))
time.sleep(600) if flow.env.get_rank() == 0 else exit(int(x) + 1)
"""


def without_posix(program, *arguments):
    command = [sys.executable, "-c", WITHOUT_POSIX + program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_kernels_run_on_the_calling_thread_without_posix():
    job = without_posix(TRAINING)
    total = 257.0 * 256**2
    assert job.stdout.endswith(f"compiled\n1 {total} {total}\n"), job.stderr


@pytest.mark.slow
def test_a_failed_job_ends_without_process_groups():
    job = without_posix(LAUNCHING, RANK)
    assert job.returncode == 1 and "rank 1 exited with status 3" in job.stderr
