"""Cutting a batch for gradient accumulation, and joining the results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rillflow._core.pytree import tree_leaves, tree_map, tree_structure, tree_unflatten
from rillflow._core.sbp import Split
from rillflow._core.tensor import Tensor
from rillflow._ops.shape.shaping import cat, stack


def _row_shards(x: Tensor) -> int:
    """The number of shards along dimension 0."""
    if x.is_local:
        return 1
    counts = zip(x.sbp, x.placement.ranks.shape, strict=True)
    return math.prod(n for sbp, n in counts if sbp == Split(0))


class MicroBatches:
    """If rows divide evenly, each micro-batch takes some from every rank, so no data moves."""

    def __init__(self, arguments: Any, count: int) -> None:
        self._arguments, self._count = arguments, count
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.ndim]
        for x in tensors if count > 1 else ():
            if len(x) % count:
                raise RuntimeError(
                    f"nn.Graph: {count} accumulation steps need inputs whose first dimension they"
                    f" divide, got shape {x._spec.shape}"
                )
        parts = {_row_shards(x) for x in tensors}
        is_even = all(len(x) % (count * _row_shards(x)) == 0 for x in tensors)
        self._groups = max(parts) if len(parts - {1}) == 1 and is_even else 1

    def _cut(self, x: Any, index: int) -> Any:
        if not isinstance(x, Tensor) or not x.ndim or self._count == 1:
            return x
        return x.unflatten(0, (self._groups, self._count, -1))[:, index].flatten(0, 1)

    def micro_batch(self, index: int) -> Any:
        return tree_map(lambda x: self._cut(x, index), self._arguments)

    def _join(self, parts: Sequence[Any]) -> Any:
        if not isinstance(first := parts[0], Tensor):
            return first
        if not first.ndim:
            return stack(parts)
        if len(first) % self._groups:
            return cat(parts)
        return stack([x.unflatten(0, (self._groups, -1)) for x in parts], 1).flatten(0, 2)

    def joined(self, results: Sequence[Any]) -> Any:
        if self._count == 1:
            return results[0]
        return tree_unflatten(
            map(self._join, zip(*map(tree_leaves, results), strict=True)),
            tree_structure(results[0]),
        )
