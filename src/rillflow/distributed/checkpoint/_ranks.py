"""Which ranks save or load together."""

from __future__ import annotations

from rillflow._comm import world
from rillflow._comm.communicator import Communicator
from rillflow._comm.process_group import ProcessGroup, communicator_of, resolved, world_communicator


def taking_part(process_group: ProcessGroup | None, no_dist: bool) -> Communicator:
    if no_dist:
        return communicator_of((world.rank(),))
    if process_group is None:
        return world_communicator()
    (group := resolved(process_group))._check_alive()
    if group.rank() < 0:
        raise ValueError(f"process_group must include this rank, {world.rank()}, got {group}")
    group._drain()
    return group._communicator


def is_whole_job(ranks: Communicator) -> bool:
    return len(ranks.ranks) == world.size()
