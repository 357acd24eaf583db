"""From LLVM IR to an address that can be called."""

import ctypes
import functools
import itertools
from typing import Any

from rillflow import _system
from rillflow._codegen import cache
from rillflow._codegen.target import Target, host

_SPEED_LEVEL = 1  # Kernels arrive vectorised and unrolled; higher levels only compile slower.

_lock = _system.fork_safe_lock()
_addresses: dict[str, int] = {}
_numbers = itertools.count()


def immortal(value: Any) -> Any:
    """Keep an object past the interpreter's shutdown, when workers may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _llvm() -> Any:
    from llvmlite import (
        binding,  # llvmlite is imported at the first compilation, since that is slow.
    )

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=3, reloc="pic", jit=True)


@functools.cache
def _linker() -> Any:
    return immortal(_llvm().create_lljit_compiler(_machine(host())))


def _optimised(source: str, machine: Any) -> Any:
    llvm = _llvm()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(_SPEED_LEVEL))
    passes.getModulePassManager().run(module, passes)
    return module


def assembly(source: str, target: Target) -> str:
    """The assembly that a module compiles to, on any target."""
    with _lock:
        key = cache.key("assembly", source, repr(target), str(_llvm().llvm_version_info))
        if (code := cache.read(key)) is None:
            machine = _machine(target)
            cache.write(key, code := machine.emit_assembly(_optimised(source, machine)).encode())
        return code.decode()


def link(source: str, symbol: str) -> int:
    """Compile a module for the host, or fetch it from the cache, and link it into the process."""
    with _lock:
        llvm = _llvm()
        key = cache.key(source, repr(host()), str(llvm.llvm_version_info), str(_SPEED_LEVEL))
        code = cache.read(key)
        if code is None:
            machine = _machine(host())
            code = machine.emit_object(_optimised(source, machine))
            cache.write(key, code)
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        return immortal(library.export_symbol(symbol).link(_linker(), str(next(_numbers))))[symbol]


def load(source: str, symbol: str) -> int:
    """`link`, once for each module, since code is never unloaded."""
    key = cache.key(source)
    return _addresses.get(key) or _addresses.setdefault(key, link(source, symbol))
