"""This process's rank in its job, and the job's timeout."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable

from rillflow._backends.cuda import gpus
from rillflow._comm import environment

DEFAULT_TIMEOUT = 1800.0

allows_nccl = True
"""False if `init_process_group` named another back end for GPUs."""
_timeout: float | None = None
_joined: environment.Place | None = None
_joined_locally: environment.Place | None = None
on_move: list[Callable[[], object]] = []
"""Called when this process gets another rank, or its job another size."""
on_leave: list[Callable[[], object]] = []
"""Called when the communicators that exist become useless."""


@functools.cache
def place() -> environment.Place:
    """What `init_process_group` said, or else what the environment says."""
    return _joined or environment.place()


def settle(joined: environment.Place | None, local: environment.Place | None) -> None:
    """Take a place in the job and on this host. With None, read the environment again."""
    global _joined, _joined_locally
    before = place() if place.cache_info().currsize else None
    _joined, _joined_locally = joined, local
    for cached in place, rank, size:
        cached.cache_clear()
    with contextlib.suppress(RuntimeError, ValueError):  # The environment may give no place.
        if before is None or before == place():
            return
    for listener in on_move:
        listener()


@functools.cache
def rank() -> int:
    """This process's number in its job."""
    return place().rank


@functools.cache
def size() -> int:
    """The number of processes in the job."""
    return place().size


def local_rank() -> int:
    """This process's number among those on its host."""
    return environment.local_place(place(), _joined_locally).rank


gpus.local_rank = local_rank


def local_size() -> int:
    """The number of the job's processes on this host."""
    return environment.local_place(place(), _joined_locally).size


def default_timeout() -> float:
    text = os.environ.get("RILLFLOW_TIMEOUT", DEFAULT_TIMEOUT)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"RILLFLOW_TIMEOUT must be a number of seconds, got {text!r}") from None


def timeout() -> float:
    """The seconds that a rank waits for others, in a group with no limit of its own."""
    return _timeout or default_timeout()


def set_timeout(seconds: float | None) -> None:
    global _timeout
    _timeout = seconds
