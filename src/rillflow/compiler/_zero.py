"""ZeRO (Rajbhandari et al., 2020): each rank updates only its share of a broadcast parameter."""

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


def _largest_piece(x: Tensor) -> int:
    """The first rank's size. Each rank's own would make them disagree on what to split."""
    spread = spec_of(x).sharding
    return math.prod(map(len, spread.box(x._spec.shape, spread.placement._members[0]) or ()))


def shards_of(parameters: Iterable[Tensor], smallest: int) -> Shards:
    """Split along the first broadcast axis; if possible, a dimension that it divides evenly."""
    shards = {}
    for x in (parameter for parameter in parameters if parameter.is_global):
        counts = zip(x.sbp, x.placement.ranks.shape, strict=True)
        axes = [(i, n) for i, (sbp, n) in enumerate(counts) if sbp is Unsplit.BROADCAST and n > 1]
        for axis, count in axes[:1]:
            free = [d for d, size in enumerate(x.shape) if size >= count and Split(d) not in x.sbp]
            if free and _largest_piece(x) >= smallest * count:
                dim = min(free, key=lambda d: bool(x.shape[d] % count))
                shards[x] = (*x.sbp[:axis], Split(dim), *x.sbp[axis + 1 :])
    return shards


@no_grad()
def split_for_good(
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
def split_meanwhile(shards: Shards) -> Iterator[None]:
    """The parameters are their shards in this block, and are gathered from those afterwards."""
    wholes = {parameter: parameter.data for parameter in shards}
    try:
        for parameter, sbp in shards.items():
            parameter.data = wholes[parameter].to_global(sbp=sbp)
        yield
        for parameter, whole in wholes.items():
            whole.copy_(parameter.data)
    finally:
        for parameter, whole in wholes.items():
            parameter.data = whole
