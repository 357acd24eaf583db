"""The most float32 arithmetic that this machine's cores can do."""

from __future__ import annotations

import time

import numpy as np

from rillflow._backends.cpu.runtime import pool
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Kernel, Task
from rillflow._codegen.language import Variable, loop, target
from rillflow._codegen.target import host

CHAINS = 12  # Independent sums, enough to hide a multiply-add's latency.
ROUNDS = 2_000_000


@Kernel
def multiply_adds(task: Task, data: Floats, rounds: Int) -> None:
    lanes = target().lanes
    factor = data.load(0)
    sums = [Variable(data.load(lanes * (i + 1))) for i in range(CHAINS)]
    for _ in loop(0, rounds):
        for total in sums:
            total.value = total.value * factor + factor
    for i, total in enumerate(sums):
        task.scratch[lanes * i] = total.value


def gflops():
    """The best of five runs on all threads."""
    data, tasks = np.full(host().lanes * (CHAINS + 1), 0.5, np.float32), 4 * pool.thread_count()
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        multiply_adds(tasks, data, ROUNDS)
        seconds.append(time.perf_counter() - start)
    return 2 * host().lanes * CHAINS * ROUNDS * tasks / min(seconds) / 1e9
