"""The CPU's back end: the array one, with an allocator, tuned kernels and a graph executor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow import _lazy
from rillflow._backends.array.backend import ArrayBackend
from rillflow._backends.array.half_precision import Upcasting
from rillflow._backends.cpu import movement
from rillflow._backends.cpu.registry import FLOAT32, LARGE, WORTHWHILE
from rillflow._backends.cpu.runtime import allocator
from rillflow._backends.cpu.runtime.replay import Replayed
from rillflow._backends.elements import is_supported
from rillflow._core.backend import ArrayLayout, Backend, GraphPasses
from rillflow._core.device import register_cpu
from rillflow._core.dispatch.call import Call
from rillflow._core.modes import settings


class CpuBackend(ArrayBackend):
    kernel_sets = (
        "cpu.special",  # For the few shapes or attributes where they beat the general ones.
        "cpu",
        "upcast",
        "array",
    )

    empty = staticmethod(allocator.empty)

    def defers(self, call: Call) -> bool:
        return _lazy.module("rillflow._backends.cpu.graph.binding").is_generated(call)

    def graph_passes(self) -> GraphPasses:
        return _lazy.module("rillflow._backends.cpu.graph.passes").graph_passes()

    def executable(self, program: Any, workspace: dict[Backend, Any] | None) -> Any:
        executor = _lazy.module("rillflow._backends.cpu.graph.executor")
        arena = None if workspace is None else workspace.setdefault(self, executor.Arena())
        return executor.CpuExecutable(program, arena)

    def specialize(
        self, call: Call, operands: Sequence[Any], results: Sequence[ArrayLayout], writes: bool
    ) -> Callable[..., Any] | None:
        kernel = call.kernel
        if isinstance(kernel, Upcasting) and all(type(x) is Replayed for x in kernel.kernels):
            kernel = Replayed(kernel)
        if not isinstance(kernel, Replayed):
            exact = _lazy.module("rillflow._backends.cpu.exact.programs")
            return exact.specialize(call, operands, results, writes)
        program = kernel.program([*operands, *results] if writes else operands)
        return program.run if program.result_strides == [x.strides for x in results] else None

    def copy(self, destination: np.ndarray, source: np.ndarray) -> None:
        large = source.size >= (WORTHWHILE if source.dtype == FLOAT32 else LARGE)
        tuned = settings.jit and large and is_supported(source.dtype)
        (movement.copy if tuned else super().copy)(destination, source)


register_cpu(CpuBackend())
