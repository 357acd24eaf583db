"""`DataParallel`, for programs that wrap their model in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rillflow import cuda
from rillflow._core.checks import as_int, describe
from rillflow._core.device import Device
from rillflow._core.pytree import tree_flatten, tree_leaves, tree_map
from rillflow._core.tensor import Tensor
from rillflow._ops.shape.shaping import cat, stack
from rillflow.nn.modules.module import Module

__all__ = ["DataParallel", "data_parallel"]


def _index(device: int | str | Device) -> int:
    return device if isinstance(device, int) else Device(device).index or 0


def _indices(device_ids: Sequence[Any] | None) -> list[int]:
    if not cuda.is_available():
        return []
    return list(range(cuda.device_count()) if device_ids is None else map(_index, device_ids))


def _device(index: int) -> Device:
    return Device("cuda", index) if index >= 0 else Device("cpu")


def _scattered(values: Any, indices: Sequence[int], dim: int) -> list[Any]:
    """The values for each GPU that gets a part of every tensor."""
    parts = {x: x.chunk(len(indices), dim) for x in tree_leaves(values) if isinstance(x, Tensor)}
    count = min(map(len, parts.values()), default=1)
    if any(len(chunks) != count for chunks in parts.values()):
        sizes = sorted({x.size(dim) for x in parts})
        raise RuntimeError(f"DataParallel: sizes {sizes} in dimension {dim} do not split alike")

    def share(i: int) -> Any:
        gpu = _device(indices[i])
        return tree_map(lambda x: parts[x][i].to(gpu) if isinstance(x, Tensor) else x, values)

    return list(map(share, range(count)))


def _replica(module: Module, gpu: Device, copies: dict[int, Any]) -> Module:
    """A shallow copy whose tensors are differentiable copies. What was shared stays so."""

    def copied(x: Any) -> Any:
        if x is not None and id(x) not in copies:
            copies[id(x)] = _replica(x, gpu, copies) if isinstance(x, Module) else x.to(gpu)
        return copies.get(id(x))

    replica = object.__new__(type(module))
    vars(replica).update(vars(module), _is_replica=True)
    for table in "_parameters", "_buffers", "_modules":
        vars(replica)[table] = {name: copied(x) for name, x in vars(module)[table].items()}
    return replica


def _gathered(outputs: Sequence[Any], device: Device, dim: int) -> Any:
    def joined(*values: Any) -> Any:
        if not isinstance(values[0], Tensor):
            if any(x != values[0] for x in values[1:]):
                raise TypeError(f"DataParallel: only tensors can be joined, got {values}")
            return values[0]
        moved = [x.to(device) for x in values]
        return moved[0] if len(moved) == 1 else cat(moved, dim) if moved[0].ndim else stack(moved)

    leaves, specs = zip(*map(tree_flatten, outputs), strict=True)
    if any(spec != specs[0] for spec in specs):
        raise RuntimeError("DataParallel: the outputs must be nested alike on all GPUs")
    return specs[0]._fill(map(joined, *leaves))


def data_parallel(
    module: Module,
    inputs: Any,
    device_ids: Sequence[int | Device] | None = None,
    output_device: int | Device | None = None,
    dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """What `DataParallel` computes, as a function. `inputs` is a tuple of arguments, or one."""
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    if not (indices := _indices(device_ids)):
        return module(*args, **module_kwargs or {})
    values, first = (args, dict(module_kwargs or {})), _device(indices[0])
    if len(indices) == 1:
        shares = [tree_map(lambda x: x.to(first) if isinstance(x, Tensor) else x, values)]
    else:
        shares = _scattered(values, indices, dim)
    replicas = [module, *(_replica(module, _device(i), {}) for i in indices[1 : len(shares)])]
    outputs = []
    for index, replica, (args, kwargs) in zip(indices, replicas, shares, strict=False):
        with cuda.device(index):
            outputs.append(replica(*args, **kwargs))
    target = first if output_device is None else _device(_index(output_device))
    return _gathered(outputs, target, dim)


class DataParallel(Module):
    """A wrapper that calls its `module`, whose keys in a state dict then start with "module.".

    Where there are GPUs, tensors among the inputs are cut along `dim`, and each of `device_ids`
    computes a part with a copy of the module. The outputs are joined on `output_device`, and
    scalars become a vector. Only the first GPU's changes to the module last, as to its buffers.

    >>> model = nn.DataParallel(nn.Linear(3, 1))
    >>> model(flow.ones(4, 3)).shape, list(model.state_dict())
    (rillflow.Size([4, 1]), ['module.weight', 'module.bias'])
    """

    module: Module
    output_device: int | None = None

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[int | Device] | None = None,
        output_device: int | Device | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"DataParallel: module must be a Module, not {describe(module)}")
        self.module, self.dim, self.device_ids = module, as_int("dim", dim), _indices(device_ids)
        if self.device_ids:
            self.src_device_obj = Device("cuda", self.device_ids[0])
            self.output_device = _index(
                self.device_ids[0] if output_device is None else output_device
            )
            module.to(self.src_device_obj)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return data_parallel(
            self.module, inputs, self.device_ids, self.output_device, self.dim, kwargs
        )
