"""The GPUs as devices, and which one is current."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from rillflow import _lazy
from rillflow._backends.cuda import runtime
from rillflow._core.device import Device, register_accelerators
from rillflow._core.modes import modes

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend


class Gpu(Device):
    """A GPU that exists. There is one object for each, which its tensors share."""

    __module__, __qualname__ = "rillflow", "device"
    __slots__ = ()
    _backend: CudaBackend
    index: int

    def __init__(self, index: int) -> None:
        super().__init__("cuda", index)
        self._backend = _lazy.module("rillflow._backends.cuda.backend").CudaBackend(index)


class _Current(threading.local):
    index = 0


current = _Current()
"""The GPU that "cuda" stands for in this thread."""

used: dict[int, Gpu] = {}


def _current_index() -> int:
    return current.index


def find(index: int | None) -> Gpu:
    count, obstacle = runtime.probe()
    tracer: Any = modes.tracer
    if index is not None:
        number = index
    elif tracer is not None and tracer.kind == "recorded":
        number = tracer.assume(_current_index)
    else:
        number = current.index
    if number >= count:
        reason = obstacle or f"the GPUs are numbered from 0 to {count - 1}"
        raise RuntimeError(f"device '{Device('cuda', index)}' is not available: {reason}")
    return used.get(number) or used.setdefault(number, Gpu(number))


register_accelerators("cuda", find)
