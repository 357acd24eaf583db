"""How many threads the kernels use."""

from __future__ import annotations

from rillflow._backends.cpu.runtime import pool
from rillflow._core.checks import as_int
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.modes import caches


@operator(FLOW)
def get_num_threads() -> int:
    """How many threads a kernel runs on."""
    return pool.thread_count()


@operator(FLOW)
def set_num_threads(count: int) -> None:
    """Choose how many threads a kernel runs on. Results do not depend on it."""
    if not 1 <= (count := as_int("count", count)) <= pool.MAX_THREADS:
        raise RuntimeError(f"count must be from 1 to {pool.MAX_THREADS}, got {count}")
    if count != pool.thread_count():
        pool.set_thread_count(count)
        caches.clear()
