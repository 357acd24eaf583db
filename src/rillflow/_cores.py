"""How many threads this process should use."""

import math
import os

from rillflow import _system

LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE")
"""Where launchers put the number of ranks on this host."""

_siblings = 1


def available() -> int:
    """The cores that affinity and quotas leave this process."""
    return math.ceil(min(_system.usable_cores(), _system.cgroup_quota()))


def share_with(siblings: int) -> None:
    """Note that this process is one of so many that were started to compute side by side."""
    global _siblings
    _siblings *= siblings


def _positive(variable: str) -> int:
    text = os.environ.get(variable, "").split(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def default_thread_count() -> int:
    """`OMP_NUM_THREADS` if it is set, else this rank's share of the available cores."""
    ranks = max(1, *map(_positive, LOCAL_SIZE_VARIABLES)) * _siblings
    return _positive("OMP_NUM_THREADS") or max(1, available() // ranks)
