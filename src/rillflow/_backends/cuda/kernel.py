"""A traced function as a GPU kernel, whose threads each take some of a range of indices.

LLVM turns it into PTX, which the driver assembles for the card at hand, and caches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cuda.runtime import cupy
from rillflow._codegen import compiler
from rillflow._codegen.language import (
    ADDRESS,
    F32,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    call,
    emit,
    loop,
    statement,
    tracing,
)
from rillflow._codegen.target import NVIDIA

_THREADS, _MOST_BLOCKS = 256, 4096

_ARGUMENTS: dict[Type, Callable[[Any], np.generic]] = {
    I64: np.int64,
    F32: np.float32,
    ADDRESS: lambda array: np.uint64(array.data.ptr),
}


def load(array: Pointer, offset: Value) -> Value:
    """At the natural alignment: a GPU would otherwise read byte by byte."""
    return emit(array.element, f"load {array.element}, {array + offset}")


def store(array: Pointer, offset: Value, value: Value) -> None:
    statement(f"store {value}, {array + offset}")


def _register(name: str) -> Value:
    return call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x").to(I64)


class GpuKernel:
    """`body(index, *arguments)`. A parameter is an I64, an F32 or the ADDRESS of an array."""

    def __init__(self, body: Callable[..., None], parameters: Sequence[Type]) -> None:
        self._body, self._parameters = body, (I64, *parameters)
        self._loaded: dict[int, Any] = {}  # By GPU.

    def source(self) -> str:
        with tracing(NVIDIA) as function:
            count, *arguments = (Value(type, f"%a{i}") for i, type in enumerate(self._parameters))
            threads = _register("ntid")
            first = _register("ctaid") * threads + _register("tid")
            for index in loop(first, count, _register("nctaid") * threads):
                self._body(index, *arguments)
            return function.gpu_module("kernel", ", ".join(map(str, (count, *arguments))))

    def ptx(self) -> str:
        return compiler.assembly(self.source(), NVIDIA)

    def __call__(self, count: int, *arguments: Any) -> None:
        """Start the body for `count` indices on the current GPU."""
        cuda = cupy().cuda
        if (gpu := cuda.runtime.getDevice()) not in self._loaded:
            (module := cuda.Module()).load(self.ptx().encode())
            self._loaded[gpu] = module.get_function("kernel")
        given = zip(self._parameters, (count, *arguments), strict=True)
        blocks = min(-(-count // _THREADS), _MOST_BLOCKS)
        self._loaded[gpu]((blocks,), (_THREADS,), tuple([_ARGUMENTS[t](x) for t, x in given]))
