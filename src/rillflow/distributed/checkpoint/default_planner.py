"""The settings that PyTorch's programs pass as a `planner`. There are no other planners."""

from __future__ import annotations

from dataclasses import dataclass

from rillflow._core.checks import describe

__all__ = ["DefaultLoadPlanner", "DefaultSavePlanner"]


@dataclass
class DefaultSavePlanner:
    """Only hints: `save` always takes nested states, and stores what ranks share once."""

    flatten_state_dict: bool = True
    flatten_sharded_tensors: bool = True
    dedup_replicated_tensors: bool | None = None
    dedup_save_to_lowest_rank: bool = False
    enable_plan_caching: bool = False


@dataclass
class DefaultLoadPlanner:
    """With `allow_partial_load`, what was not stored keeps its value. The others are only hints."""

    flatten_state_dict: bool = True
    flatten_sharded_tensors: bool = True
    allow_partial_load: bool = False


def check_planner(planner: object, kind: type) -> None:
    if planner is not None and type(planner) is not kind:
        raise NotImplementedError(f"planner must be a {kind.__name__}, not {describe(planner)}")
