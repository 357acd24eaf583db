"""Embeddings and cross entropy over a sharded vocabulary, which leave the large tensor in place.

Each rank handles the indices within its own slice, and gives zeros for the others. The ranks'
results are then the terms of a partial sum.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from rillflow._comm import world
from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_choice
from rillflow._core.dtype import int32, int64
from rillflow._core.pytree import tree_map
from rillflow._core.sbp import Split
from rillflow._distributed.placement import PARTIAL_SUM, Sharding
from rillflow._distributed.shards import spec_of
from rillflow.distributed.tensor import _shards
from rillflow.distributed.tensor._api import RULES, is_on_mesh
from rillflow.distributed.tensor._layout import mesh_of
from rillflow.distributed.tensor.placement_types import Partial
from rillflow.nn import functional as F


class _Settings(threading.local):
    is_loss_parallel = False


settings = _Settings()


def _own_slice(x: Any, dim: int) -> range | None:
    """This rank's part of a dimension, if a mesh of one axis splits it and leaves none empty."""
    if not is_on_mesh(x) or x._spec.kind != "global":
        return None
    sharding, shape = spec_of(x).sharding, x._spec.shape
    own, last = (sharding.box(shape, r) for r in (world.rank(), sharding.placement._members[-1]))
    return own[dim] if own and last and sharding.sbp == (Split(dim),) and last[dim] else None


def _summed(term: Tensor, like: Sharding) -> Tensor:
    return _shards.joined(term, like.with_sbp([0], PARTIAL_SUM))


def _check_range(name: str, index: Tensor, count: int) -> None:
    if (outside := index[(index < 0) | (index >= count)]).numel():
        raise IndexError(f"{name} must be from 0 to {count - 1}, got {outside[0].item()}")


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    rows = _own_slice(weight, 0)
    if rows is None or max_norm is not None or scale_grad_by_freq or sparse or weight.ndim != 2:
        return NotImplemented
    count, sharding = len(weight), spec_of(weight).sharding
    is_beside = isinstance(input, Tensor) and input._spec.device is sharding.placement
    if not (is_beside and input.dtype in (int32, int64) and -count <= (padding_idx or 0) < count):
        return NotImplemented
    _check_range("embedding: an index", index := _shards.whole(input), count)
    is_own = (index >= rows.start) & (index < rows.stop)
    padding = None if padding_idx is None else padding_idx % count
    own_padding = rows.index(padding) if padding is not None and padding in rows else None
    found = F.embedding((index - rows.start) * is_own, _shards.to_local(weight), own_padding)
    return _summed(found.where(is_own.unsqueeze(-1), 0), sharding)


def _replicated_loss(loss: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A loss by the usual rules, whose plain tensors count as replicated."""
    replicated = spec_of(input).sharding.placement._replicated

    def on_mesh(x: Any) -> Any:
        return _shards.joined(x, replicated) if isinstance(x, Tensor) and not is_on_mesh(x) else x

    args, kwargs = tree_map(on_mesh, (args, kwargs))
    return _shards.resharded(loss(input, *args, **kwargs), replicated)


def _nll_loss(input: Any, *args: Any, **kwargs: Any) -> Any:
    if not (settings.is_loss_parallel and is_on_mesh(input)):
        return NotImplemented
    return _replicated_loss(F.nll_loss, input, *args, **kwargs)


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if not (settings.is_loss_parallel and is_on_mesh(input) and isinstance(target, Tensor)):
        return NotImplemented
    sharding = spec_of(input).sharding
    replicated, classes = sharding.placement._replicated, _own_slice(input, 1)
    is_usual = size_average is reduce is None and not label_smoothing and target.dtype is int64
    fits = classes is not None and target.shape == (len(input), *input.shape[2:])
    if classes is None or not (
        is_usual and fits and (weight is None or weight.shape == input.shape[1:2])
    ):
        options = size_average, ignore_index, reduce, reduction, label_smoothing
        return _replicated_loss(F.cross_entropy, input, target, weight, *options)
    check_choice("cross_entropy: reduction", reduction, ("none", "mean", "sum"))
    target, weight = (_shards.whole(x) if is_on_mesh(x) else x for x in (target, weight))
    counts = target != ignore_index
    _check_range("cross_entropy: a target", target := target * counts, input.shape[1])

    logits = _shards.to_local(input)._upcast()
    peak = _shards.from_local(logits.detach().amax(1), mesh_of(sharding), [Partial("max")])
    logits = logits - _shards.to_local(peak).unsqueeze(1)
    is_own = (target >= classes.start) & (target < classes.stop)
    chosen = logits.gather(1, ((target - classes.start) * is_own).unsqueeze(1)).squeeze(1)
    total, chosen = (
        _shards.whole(_summed(x, sharding)) for x in (logits.exp().sum(1), chosen.where(is_own, 0))
    )
    scale = counts.to(logits.dtype) if weight is None else weight[target] * counts
    loss = ((total.log() - chosen) * scale).where(counts, 0)
    if reduction != "none":
        loss = loss.sum() / (scale.sum() if reduction == "mean" else 1)
    return _shards.joined(loss.to(input.dtype), replicated)


RULES.update({F.embedding: _embedding, F.cross_entropy: _cross_entropy, F.nll_loss: _nll_loss})
