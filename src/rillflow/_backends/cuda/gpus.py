"""The GPUs as devices, and copies to and from them."""

from __future__ import annotations

import threading

from rillflow._backends.array.registry import Array
from rillflow._backends.cuda import runtime
from rillflow._backends.cuda.memory import CudaBackend
from rillflow._core.device import Device, register_accelerators
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._ops.shape.conversion import transfer_p


class Gpu(Device):
    """A GPU that exists. There is one object for each, which its tensors share."""

    __module__, __qualname__ = "rillflow", "device"
    __slots__ = ()
    _backend: CudaBackend
    index: int

    def __init__(self, index: int) -> None:
        super().__init__("cuda", index)
        self._backend = CudaBackend(index)


class _Current(threading.local):
    index = 0


current = _Current()
"""The GPU that "cuda" stands for in this thread."""

used: dict[int, Gpu] = {}


def find(index: int | None) -> Gpu:
    count, obstacle = runtime.census()
    number = current.index if index is None else index
    if number >= count:
        reason = obstacle or f"the GPUs are numbered from 0 to {count - 1}"
        raise RuntimeError(f"device '{Device('cuda', index)}' is not available: {reason}")
    return used.get(number) or used.setdefault(number, Gpu(number))


def _bind_transfer(call: Call) -> Kernel:
    source, target = call.operands[0].device._backend, call.out.device._backend

    def transfer(array: Array) -> Array:
        return target.from_host(source.to_host(array))

    return transfer


register_accelerators("cuda", find)
transfer_p.register("cpu", _bind_transfer)
transfer_p.register("cuda", _bind_transfer)
