"""Meshes and their placements, in the terms of global tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._core.annotations import Device, Shape, Spec
from rillflow._core.checks import canonical_dim, describe
from rillflow._core.device import META
from rillflow._core.sbp import Sbp, Split
from rillflow._distributed import placement as ranks
from rillflow._distributed.placement import BROADCAST, PARTIAL_SUM, Box, Sharding, sharding_of
from rillflow.distributed.device_mesh import DeviceMesh
from rillflow.distributed.tensor.placement_types import (
    Partial,
    Placement,
    Replicate,
    Shard,
    _StridedShard,
)


class MeshRanks(ranks.Placement):
    """A mesh as the placement of global tensors.

    Its shards are cut as by `chunk`. Only its own ranks take part in its tensors' operations, so
    the sub-meshes of a job work side by side. If it `is_reversed`, its last axis cuts first.
    """

    __slots__ = ("is_reversed", "mesh")
    is_reversed: bool
    mesh: DeviceMesh

    @property
    def _callers(self) -> ranks.Placement:
        return self

    def _on(self, device: Device) -> ranks.Placement:
        is_own = device.type == self.mesh.device_type
        return ranks_of(self.mesh, self.is_reversed, None if is_own else device)

    def _box(self, shape: Shape, sbps: Sequence[Sbp], coordinates: Shape) -> Box:
        box = [range(size) for size in shape]
        cuts = list(zip(sbps, self._shape, coordinates, strict=True))
        for sbp, count, index in reversed(cuts) if self.is_reversed else cuts:
            if isinstance(sbp, Split):
                length, start = Shard.local_shard_size_and_offset(len(box[sbp.dim]), count, index)
                box[sbp.dim] = box[sbp.dim][start : start + length]
        return tuple(box)


_interned: dict[Any, MeshRanks] = {}


def ranks_of(
    mesh: DeviceMesh, is_reversed: bool = False, device: Device | None = None
) -> MeshRanks:
    """Equal meshes have one placement, which keeps the latest of them that has its groups.

    The shards are on the mesh's own device, unless they were moved to another `device`.
    """
    local = device or mesh._device
    if (found := _interned.get(key := (mesh._key, mesh._device, is_reversed, local))) is None:
        found = _interned[key] = object.__new__(MeshRanks)
        found.type, found.index, found._local = local.type, None, local
        found.is_reversed, found.mesh = is_reversed, mesh
        found._shape, found._members, _ = mesh._key
        found._coordinates = dict(zip(found._members, np.ndindex(mesh.shape), strict=True))
    if mesh._groups:
        found.mesh = mesh
    return found


def mesh_of(sharding: Sharding) -> DeviceMesh:
    assert isinstance(sharding.placement, MeshRanks)
    return sharding.placement.mesh


def _sbp(placement: Placement, ndim: int) -> Sbp:
    if isinstance(placement, Shard | _StridedShard):
        if not -ndim <= placement.dim < ndim:
            raise ValueError(f"a tensor of {ndim} dimensions has no dimension for {placement!r}")
        return Split(canonical_dim(placement.dim, ndim, "dim"))
    if not isinstance(placement, Replicate | Partial):
        raise TypeError(
            f"a placement must be Shard, Replicate or Partial, not {describe(placement)}"
        )
    if placement.is_partial() and not placement.is_partial("sum"):
        raise NotImplementedError(f"only from_local takes {placement!r}; use Partial('sum')")
    return BROADCAST if placement.is_replicate() else PARTIAL_SUM


def sharding_for(mesh: DeviceMesh, placements: Sequence[Placement] | None, ndim: int) -> Sharding:
    """The layout of a tensor with `ndim` dimensions. With no placements it is replicated."""
    given = [Replicate()] * mesh.ndim if placements is None else placements
    if not isinstance(given, Sequence) or len(given) != mesh.ndim:
        raise ValueError(
            f"placements must list one for each of the mesh's {mesh.ndim} dimensions, got {given}"
        )
    strided = {i: one for i, one in enumerate(given) if isinstance(one, _StridedShard)}
    sharding = sharding_of(ranks_of(mesh, bool(strided)), tuple(_sbp(x, ndim) for x in given))
    for axis, sbp in enumerate(sharding.sbp) if strided else ():
        factor = strided[axis].split_factor if axis in strided else 1
        if isinstance(sbp, Split) and factor != _later_cuts(sharding, axis):
            raise NotImplementedError(
                "a strided shard's split_factor must be the number of slices that the later mesh"
                f" dimensions make, got {tuple(given)} on {mesh}"
            )
    return sharding


def _later_cuts(sharding: Sharding, axis: int) -> int:
    later = zip(sharding.sbp[axis + 1 :], sharding.placement._shape[axis + 1 :], strict=True)
    return math.prod(count for sbp, count in later if sbp == sharding.sbp[axis])


def placements_of(sharding: Sharding) -> tuple[Placement, ...]:
    def placement(axis: int, sbp: Sbp) -> Placement:
        if not isinstance(sbp, Split):
            return Replicate() if sbp is BROADCAST else Partial()
        is_reversed = getattr(sharding.placement, "is_reversed", False)
        factor = _later_cuts(sharding, axis) if is_reversed else 1
        return _StridedShard(sbp.dim, split_factor=factor) if factor > 1 else Shard(sbp.dim)

    return tuple(placement(*pair) for pair in enumerate(sharding.sbp))


class MetaSpec(Spec):
    """That of a `DTensor` on the meta device, with the layout that its values will have."""

    __slots__ = ("sharding",)

    def __init__(self, spec: Spec, sharding: Sharding) -> None:
        super().__init__(spec.shape, spec.dtype, META, spec.strides)
        self.sharding = sharding


def layout_of(spec: Spec) -> Sharding | None:
    """The sharding of a tensor on a mesh, or None for any other."""
    sharding = getattr(spec.physical, "sharding", None)
    return sharding if sharding and isinstance(sharding.placement, MeshRanks) else None
