"""CuPy as the `xp` of array kernels: its own functions, but where they fall short of NumPy's."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from rillflow._backends.array.registry import Array
from rillflow._backends.cuda.memory import DeviceArray
from rillflow._backends.cuda.runtime import cupy
from rillflow._core.spec import Shape


def as_cupy(x: Any, gpu: int) -> Any:
    """A `DeviceArray` as CuPy's array over the same memory, also in a list. All else stays."""
    if type(x) is not DeviceArray:
        return type(x)(as_cupy(item, gpu) for item in x) if type(x) in (list, tuple) else x
    xp = cupy()
    if 0 in x.shape:  # It has a null pointer.
        return xp.empty(x.shape, x.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory = xp.cuda.UnownedMemory(x.address - before, sum(map(abs, reaches)) + x.itemsize, x, gpu)
    return xp.ndarray(x.shape, x.dtype, xp.cuda.MemoryPointer(memory, before), x.strides)


def _sliding_window_view(x: Array, window: Shape, axis: Shape, *, writeable: bool) -> Array:
    """CuPy's refuses `writeable`, and waits for the GPU once for each dimension."""
    shape = list(x.shape)
    for dim, size in zip(axis, window, strict=True):
        shape[dim] -= size - 1
    strides = (*x.strides, *(x.strides[dim] for dim in axis))
    return cupy().lib.stride_tricks.as_strided(x, (*shape, *window), strides)


def _on_host(function: Callable[..., Any], *arguments: Any) -> Any:
    xp = cupy()
    results = function(*(x.get() if isinstance(x, xp.ndarray) else x for x in arguments))
    return tuple(map(xp.asarray, results)) if isinstance(results, tuple) else xp.asarray(results)


class GpuNamespace:
    lib = SimpleNamespace(stride_tricks=SimpleNamespace(sliding_window_view=_sliding_window_view))

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu

    def __getattr__(self, name: str) -> Any:
        return getattr(cupy(), name)

    def asarray(self, x: Any, *arguments: Any, **options: Any) -> Array:
        """It takes the back end's own arrays too, as does `broadcast_to`."""
        return cupy().asarray(as_cupy(x, self._gpu), *arguments, **options)

    def broadcast_to(self, x: Any, shape: Shape) -> Array:
        return cupy().broadcast_to(as_cupy(x, self._gpu), shape)

    def indices(self, shape: Shape, *, sparse: bool) -> tuple[Array, ...]:
        """CuPy has only the dense form."""
        assert sparse
        dims = range(len(shape))
        return tuple(
            cupy().arange(shape[dim]).reshape([shape[d] if d == dim else 1 for d in dims])
            for dim in dims
        )

    def partition(self, x: Array, kth: int) -> Array:
        """Only sorting promises to put NaN last."""
        return cupy().sort(x)

    def fmod(self, a: Array, b: Array) -> Array:
        """CuPy's takes integers through doubles."""
        xp = cupy()
        if a.dtype.kind == "f":
            return xp.fmod(a, b)
        rest = xp.remainder(a, b)
        return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)

    def remainder(self, a: Array, b: Array) -> Array:
        """CuPy's, like its `floor_divide`, floors the rounded quotient of floats."""
        xp = cupy()
        if a.dtype.kind != "f":
            return xp.remainder(a, b)
        rest = xp.fmod(a, b)
        signed = xp.where((rest < 0) != (b < 0), rest + b, rest)
        return xp.where(rest == 0, xp.copysign(rest, b), signed)

    def floor_divide(self, a: Array, b: Array) -> Array:
        xp = cupy()
        if a.dtype.kind != "f":
            return xp.floor_divide(a, b)
        rest, ratio = xp.fmod(a, b), a / b
        whole = (a - rest) / b - ((rest != 0) & ((rest < 0) != (b < 0)))
        return xp.where(b == 0, ratio, xp.copysign(xp.rint(whole), ratio))

    def left_shift(self, a: Array, b: Array) -> Array:
        """CuPy's shifts are C's, and so undefined for a count that is negative or too large."""
        return (a << b) * ((b >= 0) & (b < 8 * a.itemsize))

    def right_shift(self, a: Array, b: Array) -> Array:
        bits = 8 * a.itemsize
        return cupy().where((b >= 0) & (b < bits), a >> b, a >> bits - 1 >> 1)

    def nextafter(self, a: Array, b: Array) -> Array:
        """CuPy's kernels flush subnormal float32 numbers, such as the one after zero."""
        return cupy().nextafter(a, b) if a.itemsize == 8 else _on_host(np.nextafter, a, b)

    def scipy_function(self, module: str, name: str) -> Callable[..., Any]:
        """CuPy's form of one of SciPy's functions, or else SciPy's own on a copy on the host."""
        function = getattr(importlib.import_module(f"cupyx.scipy.{module}"), name, None)
        return function or functools.partial(
            _on_host, getattr(importlib.import_module(f"scipy.{module}"), name)
        )

    def element(self, scalar: np.generic) -> Array:
        """Not all of CuPy's functions take NumPy's scalars."""
        return cupy().asarray(scalar)
