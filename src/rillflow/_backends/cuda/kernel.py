"""A Python function as a GPU kernel.

It is traced on its parameters, which all take 8 bytes. LLVM turns it into PTX, which the driver
assembles for the card at hand. Both steps are cached on disk.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from rillflow._backends.cuda import gpus
from rillflow._backends.cuda.runtime import OUT_OF_MEMORY, cupy
from rillflow._backends.elements import Elements
from rillflow._codegen import compiler
from rillflow._codegen.language import ADDRESS, I8, I64, Pointer, Type, Value, tracing
from rillflow._codegen.target import AMPERE, NVIDIA, Target
from rillflow._core.dtype import DType

Parameters: TypeAlias = "tuple[Parameters | Type | DType | int | None, ...]"
"""An array is given by its dtype, a number by its type, and a table by its length. They nest."""


@functools.cache
def _target_of(gpu: int) -> Target:
    return AMPERE if cupy().cuda.runtime.getDeviceProperties(gpu)["major"] >= 8 else NVIDIA


def with_roundings(ptx: str) -> str:
    """The assembler would fuse a product that names no rounding with a sum."""
    return re.sub(r"\bmul\.(b?f\d\d(?:x2)?)\b", r"mul.rn.\1", ptx)


def _load(ptx: str, gpu: int) -> Any:
    """A module needs memory too, and idle blocks may hold all of it."""
    module = cupy().cuda.Module()
    try:
        module.load(ptx.encode())
    except RuntimeError as error:
        if getattr(error, "status", None) != OUT_OF_MEMORY:
            raise
        gpus.used[gpu]._backend.usage.release_idle()
        module.load(ptx.encode())
    return module


class GpuKernel:
    """`body(*arguments, **constants)`, for blocks of `threads`. An array arrives as `Elements`."""

    def __init__(
        self,
        body: Callable[..., None],
        parameters: Parameters,
        constants: Any,
        threads: int,
        indirect: tuple[int, ...] = (),
    ) -> None:
        self._indirect = indirect
        self._body, self._parameters, self._constants = body, parameters, dict(constants)
        self.name, self.threads = "flow_" + re.sub(r"\W", "", body.__name__).strip("_"), threads
        self._loaded: dict[int, Any] = {}  # By GPU.

    def loading(self, words: tuple[int, ...]) -> GpuKernel:
        """A form of it that takes the addresses of some numbers, which a graph cannot freeze."""
        known = self._body, self._parameters, tuple(self._constants.items()), self.threads
        return kernel_for(*known, words) if words else self

    def source(self) -> str:
        words: list[Value | str] = []
        sizes: list[int] = []
        names = (f"%a{i}" for i in itertools.count())

        def argument(kind: Any) -> Any:
            if kind is None or isinstance(kind, tuple):
                return kind if kind is None else [*map(argument, kind)]
            if isinstance(kind, int):
                words.append(f"ptr byval([{kind} x i64]) align 8 {(name := next(names))}")
                sizes.append(kind)
                return Pointer(I64, name)
            sizes.append(1)
            if sum(sizes) - 1 in self._indirect:
                words.append(address := Value(ADDRESS, next(names)))
                return Pointer(kind, address.name)[0]
            words.append(word := Value(kind if isinstance(kind, Type) else ADDRESS, next(names)))
            is_array = isinstance(kind, DType)
            return Elements.at(Pointer(I8, word.name), kind._numpy) if is_array else word

        with tracing(NVIDIA) as function:
            self._body(*argument(self._parameters), **self._constants)
            return function.gpu_module(self.name, ", ".join(map(str, words)), self.threads)

    def ptx(self) -> str:
        """For the current GPU."""
        text = compiler.assembly(self.source(), _target_of(cupy().cuda.runtime.getDevice()))
        return with_roundings(text)

    def function(self, gpu: int) -> int:
        """The driver's handle of it on a GPU, which must be the current one."""
        if gpu not in self._loaded:
            module = _load(self.ptx(), gpu)
            self._loaded.setdefault(gpu, (module.get_function(self.name), module))
        return self._loaded[gpu][0].ptr


kernel_for = functools.cache(GpuKernel)
