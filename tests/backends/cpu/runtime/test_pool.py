"""The thread pool."""

from __future__ import annotations

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rillflow as flow
from rillflow import _cores, _system
from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task
from rillflow._codegen.language import I64, call, loop
from tests.settings import threads


@Kernel
def count_visits(task: Task, visits: Ints, step: Int) -> None:
    visits[task.index] += step


@Kernel
def note_thread(task: Task, owners: Ints) -> None:
    for _ in loop(0, 200):
        call(I64, "sched_yield")
    owners[task.index] = call(I64, "pthread_self")


def each_task_runs_once(tasks=1000, launches=50):
    visits = np.zeros(tasks + 1, np.int64)
    for _ in range(launches):
        count_visits(tasks, visits, 2)
    return visits.tolist() == [2 * launches] * tasks + [0]


def workers_take_part():
    owners = np.zeros(64, np.int64)
    for _ in range(200):
        note_thread(len(owners), owners)
        if len(set(owners)) > 1:
            return True
    return False


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("tasks", [0, 1, 2, 1000])
def test_each_task_runs_once(count, tasks):
    with threads(count):
        assert each_task_runs_once(tasks)


def test_sleeping_workers_wake():
    with threads(3):
        assert workers_take_part()
        time.sleep(0.05)
        assert workers_take_part()


def test_python_threads_share_the_pool_while_it_is_resized():
    with threads(3), ThreadPoolExecutor(4) as executor:
        results = executor.map(lambda _: each_task_runs_once(), range(12))
        for count in (2, 4, 1, 3):
            flow.set_num_threads(count)
        assert all(results)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers():
    with threads(3):
        assert workers_take_part()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(7 if each_task_runs_once() and workers_take_part() else 1)
        )
        child.start()
        child.join(60)
    assert child.exitcode == 7


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_an_impossible_thread_count_is_refused(count):
    with pytest.raises(RuntimeError, match="set_num_threads"):
        flow.set_num_threads(count)


@pytest.mark.parametrize(("setting", "expected"), [("3", 3), ("5,2", 5), ("0", 2), ("many", 2)])
def test_the_default_follows_omp_num_threads_then_affinity(monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 6}, raising=False)
    monkeypatch.setattr(_system, "cgroup_quota", lambda: 16)
    assert _cores.default_thread_count() == expected


def test_the_tightest_control_group_sets_the_quota(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/a/b\n")
    assert _system.cgroup_quota(tmp_path, tmp_path / "own") == float("inf")
    (tmp_path / "a/b/cpu.max").write_text("max 100000\n")
    (tmp_path / "a/cpu.max").write_text("250000 100000\n")
    (tmp_path / "cpu.max").write_text("800000 100000\n")
    assert _system.cgroup_quota(tmp_path, tmp_path / "own") == 2.5
