"""Timeouts, and polling until one has passed."""

from __future__ import annotations

import datetime
import time
from collections.abc import Iterator
from typing import Any

_LONGEST_SLEEP = 0.05


def seconds_in(timeout: Any) -> float:
    if not isinstance(timeout, datetime.timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, got {timeout!r}")
    return timeout.total_seconds() or float("inf")


def attempts(seconds: float) -> Iterator[None]:
    """Yield at once, and then after pauses that grow, until the time is up."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(max(waited / 8, 0.001), _LONGEST_SLEEP))
        yield
