"""Converting nested containers to global tensors, and a mode in which factories make them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rillflow._comm import world
from rillflow._comm.process_group import world_communicator
from rillflow._core.device import CPU
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import tree_leaves, tree_map, tree_structure, tree_unflatten
from rillflow._core.sbp import Sbp
from rillflow._core.tensor import Tensor
from rillflow._distributed.conversion import checked_placement
from rillflow._distributed.placement import Placement, SbpLike, Sharding
from rillflow._ops.creation.factories import empty

__all__ = ["current_global_mode", "global_mode", "to_global", "to_local"]


def _outline(input: Any, placement: Placement) -> Any:
    """The first rank's pytree with meta tensors, for ranks outside the placement that pass None."""
    if not any(world_communicator().all_gather_object("to_global", input is None)):
        return input
    outline = tree_map(lambda x: x.detach().to("meta") if isinstance(x, Tensor) else x, input)
    first = world_communicator().broadcast_object("to_global", outline, placement._members[0])
    if input is not None or world.rank() in placement._members:
        return input
    return tree_map(
        lambda x: empty(x.shape, dtype=x.dtype, device=CPU) if isinstance(x, Tensor) else x, first
    )


@reporting
def to_global(
    input: Any,
    placement: Placement | None = None,
    sbp: SbpLike | Callable[[Any, Tensor], SbpLike] | None = None,
    warn_on_non_tensor_leaf: bool = True,
    **options: Any,
) -> Any:
    """`Tensor.to_global` on each tensor in nested dicts, lists and tuples.

    `sbp` may be a function of the whole input and one of its tensors. A rank outside the placement
    may pass None, and gets the first rank's structure.

    >>> from rillflow.utils.global_view import to_global
    >>> to_global({"w": flow.ones(2)}, flow.placement.all("cpu"), flow.sbp.broadcast)["w"].is_global
    True
    """
    if placement is not None:
        input = _outline(input, checked_placement(placement))

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            chosen = sbp(input, leaf) if callable(sbp) and not isinstance(sbp, Sbp) else sbp
            return leaf.to_global(placement, chosen, **options)
        if warn_on_non_tensor_leaf:
            warnings.warn(f"to_global: a {type(leaf).__name__} stays as it is", stacklevel=4)
        return leaf

    return tree_unflatten([convert(leaf) for leaf in tree_leaves(input)], tree_structure(input))


def to_local(input: Any, *, copy: bool = False) -> Any:
    """This rank's shard of each global tensor in nested dicts, lists and tuples."""
    return tree_map(
        lambda x: x.to_local(copy=copy) if isinstance(x, Tensor) and x.is_global else x, input
    )


@contextlib.contextmanager
def global_mode(
    enabled: bool, placement: Placement | None = None, sbp: SbpLike | None = None
) -> Iterator[None]:
    """A block in which factories that are given no device make global tensors, or stop doing so.

    >>> from rillflow.utils.global_view import global_mode
    >>> with global_mode(True, flow.placement.all("cpu"), flow.sbp.split(0)):
    ...     flow.ones(4).sbp
    (rillflow.sbp.split(dim=0),)
    """
    if enabled and (placement is None or sbp is None):
        raise ValueError("global_mode: it needs both placement and sbp to be enabled")
    devices = tuple(
        device for device in modes.devices if not isinstance(device, Placement | Sharding)
    )
    if enabled and sbp is not None:
        devices += (checked_placement(placement)._sharding(sbp),)
    with switched(devices=devices):
        yield


class GlobalMode(NamedTuple):
    """What `global_mode` has set."""

    is_enabled: bool
    placement: Placement | None
    sbp: tuple[Sbp, ...] | None


def current_global_mode() -> GlobalMode:
    """The innermost `global_mode` of this thread."""
    if modes.devices and isinstance(sharding := modes.devices[-1], Sharding):
        return GlobalMode(True, sharding.placement, sharding.sbp)
    return GlobalMode(False, None, None)
