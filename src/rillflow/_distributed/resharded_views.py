"""Views that a tensor's shards cannot express, such as one row of a matrix that is split by rows.

Such a view is taken of a *resharded view*: a copy of the tensor under a sharding that allows it.
The copy is refreshed after a write to the tensor, and written back after a write to the view. So
views of global tensors alias just as local ones do, at the price of a reshard.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor, assemble
from rillflow._distributed.placement import Sharding
from rillflow._distributed.reshard import reshard
from rillflow._distributed.shards import GlobalSpec, dense_shard, spec_of, stored_shard, wrap_shard
from rillflow._ops.shape.conversion import assign_p


@dataclass
class _Link:
    original: Tensor
    spec: GlobalSpec
    """The copy's."""
    seen: int
    """The original's write stamp when the two were last equal."""


_links: weakref.WeakKeyDictionary[Storage, _Link] = weakref.WeakKeyDictionary()


def shard_of(tensor: Tensor, sharding: Sharding | None = None) -> Tensor:
    """This rank's up-to-date shard, under the tensor's own sharding or another."""
    if _links and (link := _links.get(tensor._storage)) is not None:
        shard_of(link.original)  # It may be a resharded view itself.
        if link.seen != link.original._storage.writes:
            link.seen = link.original._storage.writes
            _assign(_copy_in(link, tensor._storage), shard_of(link.original, link.spec.sharding))
    spec = spec_of(tensor)
    return reshard(stored_shard(tensor), spec, spec.sharding, sharding or spec.sharding)


def _copy_in(link: _Link, storage: Storage) -> Tensor:
    return assemble(link.spec, storage, 0, [0])


def _assign(target: Tensor, shard: Tensor) -> None:
    own = stored_shard(target)
    assign_p(own, shard, out=own)


def overwrite(target: Tensor, shard: Tensor) -> None:
    shard_of(target)
    _assign(target, shard)
    write_back(target)


def write_back(written: Tensor) -> None:
    """After a write to a tensor: if it lies in a resharded view, update the original."""
    if _links and (link := _links.get(written._storage)) is not None:
        copy, original = _copy_in(link, written._storage), link.original
        shard = reshard(
            stored_shard(copy), link.spec, link.spec.sharding, spec_of(original).sharding
        )
        overwrite(original, shard)
        link.seen = original._storage.writes


def resharded_copy(tensor: Tensor, sharding: Sharding, versions: list[int] | None = None) -> Tensor:
    """The tensor under a sharding, in dense memory of its own."""
    spec = tensor._spec
    dense, shard = spec.new() if spec.is_expanded else spec.preserved(), shard_of(tensor, sharding)
    wanted = dense_shard(dense, sharding)
    if shard._storage is tensor._storage or shard._spec is not wanted or shard._offset:
        shard = shard._copy_strided(wanted.strides)
    return wrap_shard(shard, dense, sharding, versions)


def resharded_view(tensor: Tensor, sharding: Sharding) -> Tensor:
    copy = resharded_copy(tensor, sharding, tensor._versions)
    _links[copy._storage] = _Link(tensor._alias(), spec_of(copy), tensor._storage.writes)
    return copy
