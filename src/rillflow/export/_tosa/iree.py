"""Compiling a TOSA function for this machine with IREE, and calling it on arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rillflow import _extras
from rillflow.export._tosa.ir import Value
from rillflow.export._tosa.text import ELEMENT_TYPES

_HAL_TYPES = {
    "i1": "BOOL_8", "i8": "INT_8", "i16": "INT_16", "i32": "INT_32", "i64": "INT_64",
    "f16": "FLOAT_16", "bf16": "BFLOAT_16", "f32": "FLOAT_32",
}  # fmt: skip
_FEWER_BUFFERS = "--iree-stream-resource-alias-mutable-bindings"


def compiled(
    text: str, arguments: Sequence[Value], results: Sequence[Value], flags: Sequence[str]
) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Arrays cross as bytes, since IREE's NumPy bridge lacks bfloat16."""
    try:
        from iree import compiler, runtime
    except ImportError as error:
        raise ImportError(f"compile: IREE is missing; {_extras.advice('tosa')}") from error
    if not any(flag.startswith("--iree-llvmcpu-target-cpu=") for flag in flags):
        flags = ["--iree-llvmcpu-target-cpu=host", *flags]
    try:
        binary = compiler.compile_str(
            text, input_type="tosa", target_backends=["llvm-cpu"], extra_args=list(flags)
        )
    except compiler.CompilerToolError as error:
        raise RuntimeError(f"compile: IREE failed: {str(error)[:2000]}") from None
    config = runtime.Config("local-task")
    device, instance = config.device, config.vm_instance
    module = runtime.VmModule.copy_buffer(instance, binary)
    try:
        context = runtime.VmContext(instance, [*config.default_vm_modules, module])
    except IndexError:  # A chain of scalars became one kernel, with more buffers than it may have.
        if _FEWER_BUFFERS in flags:
            raise
        return compiled(text, arguments, results, [*flags, _FEWER_BUFFERS])
    main = module.lookup_function("main")

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        given, returned = runtime.VmVariantList(len(arrays)), runtime.VmVariantList(len(results))
        for x, array in zip(arguments, arrays, strict=True):
            view = device.allocator.allocate_buffer_copy(
                memory_type=runtime.MemoryType.DEVICE_LOCAL,
                allowed_usage=runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING,
                device=device,
                buffer=np.asarray(array, x.dtype._numpy, "C").view(f"u{x.dtype.itemsize}"),
                element_type=getattr(runtime.HalElementType, _HAL_TYPES[ELEMENT_TYPES[x.dtype]]),
            )
            given.push_ref(view)
        context.invoke(main, given, returned)
        outputs = []
        for i, x in enumerate(results):
            memory = returned.get_as_object(i, runtime.HalBufferView).map()
            raw = memory.asarray([x.numel * x.dtype.itemsize], np.dtype(np.uint8))
            outputs.append(raw.view(x.dtype._numpy).reshape(x.shape).copy())
        return outputs

    return run
