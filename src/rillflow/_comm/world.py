"""This process's rank in its job, and the job's timeout."""

from __future__ import annotations

import functools
import os

from rillflow._comm import environment

DEFAULT_TIMEOUT = 1800.0

_timeout: float | None = None


@functools.cache
def place() -> environment.Place:
    return environment.place()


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
    return environment.local_place(place()).rank


def local_size() -> int:
    """The number of the job's processes on this host."""
    return environment.local_place(place()).size


def check_place() -> None:
    """A program may set `RANK` and `WORLD_SIZE` itself, after they were read."""
    if (now := environment.place()) != place():
        raise RuntimeError(
            f"this process was started as rank {rank()} of {size()}, and cannot become rank"
            f" {now.rank} of {now.size}; {environment.ADVICE}"
        )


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
