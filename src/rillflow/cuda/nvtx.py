"""Named ranges. They appear in `rillflow.profiler`'s results, and not in NVIDIA's tools.

>>> with flow.profiler.profile() as prof, flow.cuda.nvtx.range("layer {}", 3):
...     pass
>>> [row.key for row in prof.key_averages()]
['layer 3']
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from rillflow import _lazy

__all__ = ["mark", "range", "range_pop", "range_push"]


class _Open(threading.local):
    def __init__(self) -> None:
        self.ranges: list[Any] = []


_open = _Open()


def range_push(msg: str) -> int:
    """Start a range in this thread, and give its depth, from 0."""
    _open.ranges.append(_lazy.module("rillflow.profiler").record_function(msg).__enter__())
    return len(_open.ranges) - 1


def range_pop() -> int:
    """End this thread's innermost range, and give its depth, or -1 if there is none."""
    if not _open.ranges:
        return -1
    _open.ranges.pop().__exit__()
    return len(_open.ranges)


def mark(msg: str) -> None:
    """Note an instant."""
    range_push(msg)
    range_pop()


@contextlib.contextmanager
def range(msg: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    """A range for a block or a function. Further arguments are formatted into its name."""
    range_push(msg.format(*args, **kwargs) if args or kwargs else msg)
    try:
        yield
    finally:
        range_pop()
