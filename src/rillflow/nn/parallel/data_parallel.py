"""`DataParallel`, for programs that wrap their model in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rillflow import cuda
from rillflow._core.checks import as_int, describe
from rillflow._core.device import Device
from rillflow._core.pytree import tree_map
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module

__all__ = ["DataParallel", "data_parallel"]


def _index(device: int | str | Device) -> int:
    return device if isinstance(device, int) else Device(device).index or 0


def _indices(device_ids: Sequence[Any] | None) -> list[int]:
    if not cuda.is_available():
        return []
    return list(range(cuda.device_count()) if device_ids is None else map(_index, device_ids))


def _moved(values: Any, index: int) -> Any:
    device = Device("cuda", index) if index >= 0 else Device("cpu")
    return tree_map(lambda x: x.to(device) if isinstance(x, Tensor) else x, values)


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
    args, kwargs = _moved((args, dict(module_kwargs or {})), indices[0])
    output = module(*args, **kwargs)
    return output if output_device is None else _moved(output, _index(output_device))


class DataParallel(Module):
    """A wrapper that calls its `module`, whose keys in a state dict then start with "module.".

    Where there is a GPU, the inputs are moved to the first of `device_ids`, which computes the
    whole batch. So the other ids and `dim` are speed hints that do nothing.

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
