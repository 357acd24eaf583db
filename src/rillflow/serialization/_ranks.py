"""Checkpoints of global tensors that one rank writes or reads for all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._comm import world
from rillflow._comm.process_group import world_communicator
from rillflow._core.annotations import Tensor
from rillflow._core.checks import as_int
from rillflow._core.pytree import tree_map
from rillflow._distributed.conversion import from_shards, own_shard
from rillflow._distributed.placement import Placement, Sharding
from rillflow._ops.creation.factories import empty


def _one_rank(name: str, rank: Any) -> Sharding:
    if not 0 <= as_int(name, rank) < world.size():
        raise ValueError(f"{name} must be from 0 to {world.size() - 1}, got {rank}")
    return Placement("cpu", [rank])._replicated


def _each_tensor(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Map a function over the tensors, keeping their classes and shared identities."""
    done: dict[Tensor, Tensor] = {}

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf not in done:
            done[leaf] = (
                function(leaf.detach())._alias(type(leaf)).requires_grad_(leaf.requires_grad)
            )
        return done[leaf] if isinstance(leaf, Tensor) else leaf

    return tree_map(convert, tree)


def save_on(rank: Any, obj: Any, write: Callable[[Any], None]) -> None:
    writer = _one_rank("save: global_dst_rank", rank)

    def gathered(x: Tensor) -> Tensor:
        return x.to_global(writer.placement, writer.sbp).to_local() if x.is_global else x

    local = _each_tensor(gathered, obj)
    world_communicator().fail_together(
        "save", lambda: write(local) if world.rank() == rank else None
    )


def load_on(rank: Any, read: Callable[[], Any], placement: Placement | None) -> Any:
    reader = _one_rank("load: global_src_rank", rank)
    local = world_communicator().fail_together(
        "load", lambda: read() if world.rank() == rank else None
    )
    outline = world_communicator().broadcast_object(
        "load", _each_tensor(lambda x: x.to("meta"), local), rank
    )

    def as_global(x: Tensor) -> Tensor:
        spec = empty(x.shape, dtype=x.dtype, device="meta")._spec
        result = from_shards(x, own_shard(x, spec, reader), spec, reader, grad=False)
        return result if placement is None else result.to(placement)

    return _each_tensor(as_global, local if world.rank() == rank else outline)
