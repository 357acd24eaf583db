"""New DTensors. Each rank makes only its own shard.

They take a factory's usual arguments, with `device_mesh` and `placements` in place of `device`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow import _operators as flow
from rillflow._core.annotations import Tensor
from rillflow._ops.creation.factories import requested_shape
from rillflow.distributed.device_mesh import DeviceMesh, _chosen
from rillflow.distributed.tensor._api import DTensor, as_dtensor
from rillflow.distributed.tensor._layout import sharding_for
from rillflow.distributed.tensor.placement_types import Placement


def _made(
    factory: Callable[..., Tensor],
    size: tuple[Any, ...],
    *values: Any,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> DTensor:
    shape = requested_shape(size, None)
    sharding = sharding_for(_chosen(device_mesh), placements, len(shape))
    made = factory(shape, *values, placement=sharding.placement, sbp=sharding.sbp, **options)
    return as_dtensor(made)


def empty(*size: Any, **options: Any) -> DTensor:
    """A `DTensor` of unset values, on `device_mesh` with `placements`."""
    return _made(flow.empty, size, **options)


def zeros(*size: Any, **options: Any) -> DTensor:
    """A `DTensor` of zeros, on `device_mesh` with `placements`."""
    return _made(flow.zeros, size, **options)


def ones(*size: Any, **options: Any) -> DTensor:
    """A `DTensor` of ones, on `device_mesh` with `placements`."""
    return _made(flow.ones, size, **options)


def full(size: Sequence[int], fill_value: Any, **options: Any) -> DTensor:
    """A `DTensor` of one value, on `device_mesh` with `placements`."""
    return _made(flow.full, (size,), fill_value, **options)


def rand(*size: Any, **options: Any) -> DTensor:
    """A `DTensor` drawn evenly from [0, 1). Its values do not depend on its placements."""
    return _made(flow.rand, size, **options)


def randn(*size: Any, **options: Any) -> DTensor:
    """A `DTensor` of standard normal draws. Its values do not depend on its placements."""
    return _made(flow.randn, size, **options)
