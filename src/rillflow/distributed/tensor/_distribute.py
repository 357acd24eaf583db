"""Spreading plain tensors and modules over a mesh."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rillflow._comm import world
from rillflow._comm.process_group import communicator_of
from rillflow._core.annotations import Tensor
from rillflow._core.checks import as_int, describe
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow._distributed.placement import Sharding, on_device
from rillflow.distributed.device_mesh import DeviceMesh, _chosen
from rillflow.distributed.tensor import _shards
from rillflow.distributed.tensor._api import DTensor, as_dtensor
from rillflow.distributed.tensor._layout import placements_of, sharding_for
from rillflow.distributed.tensor.placement_types import Placement
from rillflow.nn import Module, Parameter

M = TypeVar("M", bound=Module)


def scattered(full: Tensor, sharding: Sharding, source: int) -> Tensor:
    """A new tensor with one rank's values. The others' `full` gives only its shape and dtype."""
    members = tuple(sorted(sharding.placement._members))
    if world.rank() in members:
        communicator_of(members).barrier("distribute_tensor", f"{full.dtype} {tuple(full.shape)}")
    holder = on_device(sharding._local, [source])._replicated
    return _shards.resharded(_shards.joined(full.detach(), holder), sharding)


@reporting
def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """A leaf `DTensor` with a tensor's values. By default it is replicated.

    The values are those of the rank at position `src_data_rank` along each dimension of the mesh.
    With None, each rank cuts its shard from its own tensor, and nothing is sent.

    >>> from rillflow.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    >>> x = distribute_tensor(flow.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    >>> (x + x).placements, x.sum().full_tensor()
    ((Shard(dim=0),), tensor(4.))
    >>> flow.distributed.destroy_process_group()
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, not {describe(tensor)}")
    mesh = _chosen(device_mesh)
    sharding = sharding_for(mesh, placements, tensor.ndim)
    if isinstance(tensor, DTensor):
        if (tensor.device_mesh, tensor.placements) != (mesh, placements_of(sharding)):
            raise ValueError(
                f"the tensor is a DTensor already, as {tensor.placements} on {tensor.device_mesh};"
                " use its redistribute()"
            )
        return tensor
    if not tensor.is_leaf:
        raise RuntimeError("the tensor must be a leaf; DTensor.from_local is differentiable")
    if src_data_rank is not None and not 0 <= as_int("src_data_rank", src_data_rank) < min(
        mesh.shape
    ):
        raise ValueError(
            f"src_data_rank must be from 0 to {min(mesh.shape) - 1}, got {src_data_rank}"
        )
    with DisableTorchFunctionSubclass():
        if src_data_rank is None or tensor.is_meta:
            result = _shards.cut(tensor, sharding)
        else:
            result = scattered(tensor, sharding, int(mesh._ranks[(src_data_rank,) * mesh.ndim]))
        return as_dtensor(result.requires_grad_(tensor.requires_grad))


def distribute_parameter(
    module: Module,
    name: str,
    mesh: DeviceMesh,
    placements: Sequence[Placement] | None,
    source: int | None = 0,
) -> None:
    """Replace one of a module's own parameters by a `DTensor`."""
    if (old := module._parameters[name]) is not None:
        new = distribute_tensor(old, mesh, placements, src_data_rank=source)
        if not isinstance(old, DTensor):
            module.register_parameter(name, Parameter(new, old.requires_grad))


def _with_mesh(function: Callable[..., Any], name: str, mesh: DeviceMesh) -> Callable[..., Any]:
    """A function of a module and a value. An older form of these takes no module."""
    parameters = inspect.signature(function).parameters.values()
    match sum(x.default is x.empty or x.kind is not x.KEYWORD_ONLY for x in parameters):
        case 2:
            return lambda module, value: function(value, mesh)
        case 3:
            return lambda module, value: function(module, value, mesh)
    raise ValueError(f"{name} must take a module, a value and a mesh, got {function!r}")


@reporting
def distribute_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, Module, DeviceMesh], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> M:
    """Make a module's parameters and buffers DTensors, in place.

    `partition_fn(name, submodule, mesh)` shards those that it wants to, and the rest are
    replicated. `input_fn(module, inputs, mesh)` and `output_fn(module, output, mesh)` convert
    what goes in and comes out.
    """
    mesh = _chosen(device_mesh)
    before = input_fn and _with_mesh(input_fn, "input_fn", mesh)
    after = output_fn and _with_mesh(output_fn, "output_fn", mesh)
    replicas: dict[Tensor, Any] = {}  # Tied parameters stay tied.
    for path, part in module.named_modules():
        if partition_fn is not None:
            partition_fn(path, part, mesh)
        for table in part._parameters, part._buffers:
            for name, old in table.items():
                if old is None or isinstance(old, DTensor):
                    continue
                if old not in replicas:
                    new = distribute_tensor(old, mesh)
                    replicas[old] = (
                        new if table is part._buffers else Parameter(new, old.requires_grad)
                    )
                table[name] = replicas[old]
    if before:
        module.register_forward_pre_hook(before)
    if after:
        module.register_forward_hook(lambda part, inputs, output: after(part, output))
    return module
