"""Which ranks save or load together."""

from __future__ import annotations

from rillflow._distributed import world
from rillflow._distributed.group import Group, everyone, group_of
from rillflow._distributed.process_group import ProcessGroup, resolved


def taking_part(process_group: ProcessGroup | None, no_dist: bool) -> Group:
    if no_dist:
        return group_of((world.rank(),))
    if process_group is None:
        return everyone()
    (group := resolved(process_group))._check_alive()
    if group.rank() < 0:
        raise ValueError(f"process_group must include this rank, {world.rank()}, got {group}")
    group._drain()
    return group._group


def is_whole_job(ranks: Group) -> bool:
    return len(ranks.ranks) == world.size()
