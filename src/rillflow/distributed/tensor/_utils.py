"""Where a rank's shard lies in its tensor, under the path by which libraries know it."""

from __future__ import annotations

from collections.abc import Sequence

from rillflow._comm import world
from rillflow._core.annotations import Shape
from rillflow.distributed.device_mesh import DeviceMesh
from rillflow.distributed.tensor._layout import sharding_for
from rillflow.distributed.tensor.placement_types import Placement


def compute_local_shape_and_global_offset(
    global_shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]
) -> tuple[Shape, Shape]:
    """The shape of this rank's shard, and the index of its first element."""
    shape = tuple(global_shape)
    if (box := sharding_for(mesh, placements, len(shape)).box(shape, world.rank())) is None:
        return (0,), ()
    starts = (span.start if span else size for span, size in zip(box, shape, strict=True))
    return tuple(map(len, box)), tuple(starts)
