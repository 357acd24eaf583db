"""What a launcher is asked to do, whichever command line said it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

STDOUT, STDERR = 1, 2
MOST_RANKS_ON_A_HOST = 1024


class Streams(NamedTuple):
    """Where a rank's descriptors 1 and 2 go."""

    shown: Collection[int] = (STDOUT, STDERR)
    files: Mapping[int, Path] = {}


@dataclasses.dataclass(frozen=True)
class Settings:
    program: str
    """The launcher's name, in its messages."""
    job: str
    """The name that all the job's hosts must give."""
    command: Callable[[int], list[str]]
    """The command line of a local rank."""
    streams: Callable[[int], Streams]
    nnodes: int
    node_rank: int | None
    """With None, the host that can listen at `master_addr` is node 0, and numbers the others."""
    nproc_per_node: int
    master_addr: str
    master_port: int
    timeout: float
    variables: Callable[[int], Mapping[str, object]] = lambda rank: {}
    """More of a rank's environment."""
    saving_seconds: float = 30.0
    """The grace when the job is asked to end, as before a preemption: ranks may save state."""
