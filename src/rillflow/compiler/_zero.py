"""ZeRO (Rajbhandari et al., 2020): each rank updates only its shard of a broadcast parameter."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from rillflow._core.modes import no_grad
from rillflow._core.sbp import Sbp, Split, Unsplit
from rillflow._core.tensor import Tensor
from rillflow._distributed.shards import spec_of

Shards: TypeAlias = dict[Tensor, tuple[Sbp, ...]]


def _largest_shard(x: Tensor) -> int:
    """The size of the first rank's shard, which all ranks use so that they decide alike."""
    sharding = spec_of(x).sharding
    return math.prod(map(len, sharding.box(x._spec.shape, sharding.placement._members[0]) or ()))


def shards_of(parameters: Iterable[Tensor], smallest: int) -> Shards:
    """Split along the first broadcast axis; if possible, a dimension that it divides evenly."""
    shards = {}
    for x in (parameter for parameter in parameters if parameter.is_global):
        counts = zip(x.sbp, x.placement.ranks.shape, strict=True)
        axes = [(i, n) for i, (sbp, n) in enumerate(counts) if sbp is Unsplit.BROADCAST and n > 1]
        for axis, count in axes[:1]:
            free = [d for d, size in enumerate(x.shape) if size >= count and Split(d) not in x.sbp]
            if free and _largest_shard(x) >= smallest * count:
                dim = min(free, key=lambda d: bool(x.shape[d] % count))
                shards[x] = (*x.sbp[:axis], Split(dim), *x.sbp[axis + 1 :])
    return shards


@no_grad()
def shard_state(
    shards: Shards, states: Iterable[dict[Tensor, Any]], *, parameters_too: bool
) -> None:
    """Split the state that optimizers have already and, at stage 3, the parameters."""
    for parameter, sbp in shards.items():
        kept = [x for state in states for x in state.get(parameter, {}).values()]
        for x in kept + [parameter] * parameters_too:
            is_like = isinstance(x, Tensor) and x.is_global and x.shape == parameter.shape
            if is_like and x.sbp != sbp:
                x.data = x.to_global(sbp=sbp)


@contextlib.contextmanager
def sharded_parameters(shards: Shards) -> Iterator[None]:
    """The parameters are their shards in this block, and are gathered from those afterwards."""
    originals = {parameter: parameter.data for parameter in shards}
    try:
        for parameter, sbp in shards.items():
            parameter.data = originals[parameter].to_global(sbp=sbp)
        yield
        for parameter, original in originals.items():
            original.copy_(parameter.data)
    finally:
        for parameter, original in originals.items():
            parameter.data = original
