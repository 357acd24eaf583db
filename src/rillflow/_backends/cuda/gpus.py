"""The GPUs as devices, and which one is current."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from rillflow import _lazy, _system
from rillflow._backends.cuda import runtime
from rillflow._core import dialect
from rillflow._core.autograd import engine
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


class _FirstChoice:
    """The current GPU of a thread that has chosen none."""

    def __get__(self, instance: object, owner: object) -> int:
        return of_this_rank() if dialect.current().gpu_follows_rank else 0


class _Current(threading.local):
    index: Any = _FirstChoice()


local_rank: Callable[[], int] = int
"""This process's number on its host. The layer that knows it puts its function here."""


def of_this_rank() -> int:
    """The number of a rank's GPU. Ranks share GPUs if a host has too few."""
    return local_rank() % (runtime.probe().gpus or 1)


current = _Current()
"""The GPU that "cuda" stands for in this thread."""

used: dict[int, Gpu] = {}

_is_forked = False
_FORKED = (
    "a GPU cannot be used in a process that was forked after CUDA had started; use the 'spawn'"
    " start method, or keep the tensors that it needs in main memory"
)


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
    if _is_forked:
        raise RuntimeError(_FORKED)
    if number >= count:
        reason = obstacle or f"the GPUs are numbered from 0 to {count - 1}"
        raise RuntimeError(f"device '{Device('cuda', index)}' is not available: {reason}")
    return used.get(number) or used.setdefault(number, Gpu(number))


class _NoRuntime:
    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(_FORKED)


def _lose_gpus() -> None:
    """The driver does not survive `fork`. Every use of a GPU asks its back end's runtime."""
    global _is_forked
    _is_forked = bool(runtime.probe.cache_info().currsize and runtime.probe().gpus)
    for gpu in used.values():
        gpu._backend._runtime = _NoRuntime()
    engine.guards.clear()  # Or a backward pass on the CPU would ask for the streams.


register_accelerators("cuda", find)
_system.around_fork(after_in_child=_lose_gpus)
