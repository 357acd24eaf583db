"""Calling a `Function`'s own `jvp` and `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rillflow._core import duals
from rillflow._core.batching import Batch, batch_of, into_batch, out_of_batch
from rillflow._core.checks import INEXACT, canonical_dim, describe
from rillflow._core.modes import switched
from rillflow._core.pytree import (
    broadcast_prefix,
    tree_leaves,
    tree_map,
    tree_structure,
    tree_unflatten,
)
from rillflow._core.tensor import Tensor
from rillflow._operators import zeros_like
from rillflow._ops.shape.views import alias
from rillflow._ops.sparse.storage import dual_parts, is_sparse, stored_values


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


def _has_axis(x: Any, batch: Batch) -> bool:
    parts = duals.with_all_tangents(x) if isinstance(x, Tensor) else ()
    return any(batch.axis in part._spec.axes for part in parts)


def batch_among(args: Sequence[Any]) -> Batch | None:
    """One of those that the arguments are mapped over."""
    axes = (x._spec.axes for x in tree_leaves(args) if isinstance(x, Tensor))
    return next((batch_of(some[-1]) for some in axes if some), None)


def by_own_vmap(function: Any, batch: Batch, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = f"{function.__name__}.vmap"
    in_dims = tree_map(lambda x: 0 if _has_axis(x, batch) else None, args)
    whole = tree_map(lambda x: out_of_batch(x, batch) if _has_axis(x, batch) else x, args)
    with switched(batches=()):  # The rule sees to its own randomness.
        returned = function.vmap(VmapInfo(batch.size, batch.randomness), in_dims, *whole, **kwargs)
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise RuntimeError(f"{name}: must return (results, out_dims), not {describe(returned)}")

    def mapped(x: Any, dim: int | None) -> Any:
        if dim is None or not isinstance(x, Tensor):
            return x
        x = x.movedim(canonical_dim(dim, x.ndim, f"{name}: out_dims"), 0)
        if x.shape[:1] != (batch.size,):
            raise RuntimeError(f"{name}: a result must have {batch.size} examples along out_dims")
        return into_batch(x, batch)

    results, dims = returned[0], broadcast_prefix(f"{name}: out_dims", returned[1], returned[0])
    return tree_unflatten(list(map(mapped, tree_leaves(results), dims)), tree_structure(results))


def _checked_tangents(name: str, returned: Any, outputs: Sequence[Any]) -> Sequence[Any]:
    tangents = returned if isinstance(returned, tuple) else (returned,)
    if len(tangents) != len(outputs):
        raise RuntimeError(
            f"{name}: must return {len(outputs)} tangents, one for each result, not {len(tangents)}"
        )
    for tangent, y in zip(tangents, outputs, strict=True):
        if not isinstance(tangent, Tensor | None):
            raise RuntimeError(f"{name}: must return tensors or None, not {describe(tangent)}")
        if tangent is not None and isinstance(y, Tensor) and tangent.shape != y.shape:
            raise RuntimeError(
                f"{name}: a tangent must have its result's shape, {y._spec.shape}, got"
                f" {tangent._spec.shape}"
            )
    return tangents


def _give_tangent(name: str, y: Tensor, tangent: Tensor, level: duals.Level, dirty: bool) -> None:
    if is_sparse(y):
        raise NotImplementedError(f"{name}: a sparse result cannot have a tangent")
    tangent = duals.parts(tangent.to_dense(), level)[0]  # The context's attributes may be duals.
    if dirty and (own := duals.parts(y, level)[1]) is not None:
        if own is not tangent:
            own.copy_(tangent)
    elif dirty and (y._view is not None or duals.depth_of(y) > level.depth):
        raise NotImplementedError(f"{name}: a view that is marked dirty must have a tangent before")
    else:
        own = tangent.to(y.dtype)._copy_strided(y._spec.strides)
        duals.become(y, duals.paired(y._alias(), own, level))


def by_own_jvp(function: Any, ctx: Any, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """The outputs, with a tangent for each level among the arguments."""
    name = f"{function.__name__}.jvp"
    found = {level for x in args for level in duals.levels_of(stored_values(x))}
    levels = sorted(found, key=lambda level: level.depth)
    given, dirty = set(map(id, args)), set(map(id, ctx._marked_dirty))
    constant = {id(x._storage) for x in ctx._marked_constant}

    def apart(y: Any) -> Any:
        if not (levels and isinstance(y, Tensor)) or id(y) not in given - dirty:
            return y
        with switched(grad=False, forward_ad=False):
            return alias(y)

    outputs = list(map(apart, outputs))
    for level in levels:

        def split(x: Any, level: duals.Level = level) -> tuple[Any, Tensor | None]:
            return dual_parts(x, level) if isinstance(x, Tensor) else (x, None)

        tangents = [
            zeros_like(x) if t is None and ctx._materialize_grads and _is_inexact(x) else t
            for x, t in map(split, args)
        ]
        ctx._in_jvp = tuple(split(x)[0] for x in ctx._for_forward)
        try:
            returned = function.jvp(ctx, *tangents)
        finally:
            ctx._in_jvp = None
        for y, tangent in zip(outputs, _checked_tangents(name, returned, outputs), strict=True):
            is_varied = _is_inexact(y) and id(y._storage) not in constant
            if is_varied and tangent is not None:
                _give_tangent(name, y, tangent, level, id(y) in dirty)
    return outputs


def _is_inexact(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype._kind in INEXACT
