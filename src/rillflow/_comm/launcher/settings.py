"""What a launcher is asked to do, whichever command line said it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from rillflow import _cores
from rillflow._backends.cuda import runtime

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

    def environment(self, node: int, local_rank: int) -> dict[str, str]:
        """The variables that tell a rank its place."""
        rank = node * self.nproc_per_node + local_rank
        variables = {
            "MASTER_ADDR": self.master_addr, "MASTER_PORT": self.master_port,
            "WORLD_SIZE": self.nnodes * self.nproc_per_node, "RANK": rank,
            "LOCAL_WORLD_SIZE": self.nproc_per_node, "LOCAL_RANK": local_rank,
            "GROUP_WORLD_SIZE": self.nnodes, "GROUP_RANK": node,
            "RILLFLOW_TIMEOUT": self.timeout, **self.variables(rank),
        }  # fmt: skip
        return {name: str(value) for name, value in variables.items()}


def ranks_for(word: object) -> int | None:
    """The number of ranks that "cpu", "gpu" or "auto" stands for."""
    gpus = runtime.probe().gpus if word in ("auto", "gpu") else 0
    if word == "gpu" and not gpus:
        raise ValueError(f"--nproc-per-node is gpu, but {runtime.probe().obstacle}")
    return gpus or (_cores.available() if word in ("auto", "cpu") else None)
