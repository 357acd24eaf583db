"""Between a state's whole tensors and its sharded ones, one tensor at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rillflow._comm import world
from rillflow._comm.process_group import world_communicator
from rillflow._core.annotations import DType, Shape, Tensor
from rillflow._core.device import CPU
from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow._core.modes import no_grad
from rillflow._core.pytree import tree_map
from rillflow._ops.creation.factories import empty
from rillflow.distributed._collectives import broadcast
from rillflow.distributed.tensor import _shards
from rillflow.distributed.tensor._api import as_dtensor, is_on_mesh
from rillflow.distributed.tensor._layout import layout_of


@no_grad()
def gathered(value: Any, is_kept: bool) -> Any:
    """A sharded tensor as a plain one. A rank that does not keep it still takes part."""
    if is_on_mesh(value):
        value = as_dtensor(value.detach()).full_tensor()
    elif isinstance(value, Tensor) and value.is_global:
        value = value._spec.to_plain(value)
    return value if is_kept else None


@dataclass
class _OnFirstRank:
    """Stands for one of rank 0's tensors."""

    number: int
    shape: Shape
    dtype: DType


class Source:
    """A state to load: this rank's own, or rank 0's. `outline` has its containers on every rank."""

    def __init__(self, state: Mapping[str, Any], is_broadcast: bool) -> None:
        self._tensors: list[Tensor] = []
        self.outline = dict(state)
        if is_broadcast and world.size() > 1:
            ranks = world_communicator()
            own = ranks.fail_together(
                "load", lambda: world.rank() or tree_map(self._note, {**state})
            )
            self.outline = ranks.broadcast_object("load", own)

    def _note(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_global or value.is_meta:
            raise ValueError("with broadcast_from_rank0, rank 0's tensors must be whole and plain")
        self._tensors.append(value)
        return _OnFirstRank(len(self._tensors) - 1, value._spec.shape, value.dtype)

    def _fetched(self, value: Any) -> Any:
        if not isinstance(value, _OnFirstRank):
            return value
        if world.rank():
            tensor = empty(value.shape, dtype=value.dtype, device=CPU)
        else:
            tensor = self._tensors[value.number].detach().cpu().contiguous()
        broadcast(tensor, 0)
        return tensor

    def value_for(self, part: Any, target: Any) -> Any:
        """A part of `outline`. Its whole tensors of the target's shape are sharded alike."""

        def laid_out(value: Any) -> Any:
            if not (isinstance(value := self._fetched(value), Tensor) and is_on_mesh(target)):
                return value
            sharding = layout_of(target._spec)
            if not sharding or is_on_mesh(value) or value.shape != target.shape:
                return value
            with DisableTorchFunctionSubclass():
                return as_dtensor(_shards.cut(value, sharding))

        return tree_map(laid_out, part)
