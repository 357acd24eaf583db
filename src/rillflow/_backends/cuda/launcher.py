"""A command list as one Python function, which allocates its results and launches its kernels.

It takes an array and a byte offset for each buffer among the operands, and each number. For
`x * 2` it comes to this, where every value is a constant:

    def run(a0, o0, a1):
        p0 = a0.address + o0
        stream = c0()
        a2 = stream.pool.array(c1, c2, c3, c4); p2 = a2.address
        if status := c5(c6(stream.handle, c7, ..., p0, a1, p2)): fail(status)
        return a2
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._backends.cuda import runtime
from rillflow._backends.cuda.buffers import Buffer, Number, Varying
from rillflow._backends.cuda.commands import ALIGNMENT, Allocation, CommandList, Launch
from rillflow._codegen import compiler
from rillflow._codegen.language import (
    ADDRESS,
    I32,
    I64,
    Pointer,
    constant,
    emit,
    stack,
    statement,
    tracing,
)
from rillflow._codegen.target import host

# The markers in `cuLaunchKernel`'s list of extra options.
CU_LAUNCH_PARAM_END, CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE = 0, 1, 2

_HEADER = "QQQQQQQQ"
"""The stream, `cuLaunchKernel`, the function, the grid, the threads, and the parameters' bytes."""
_BYTE = np.dtype("u1")


@functools.cache
def native_launch() -> Callable[[Any], int]:
    """`cuLaunchKernel` on a header and the parameters. Through ctypes, each argument would cost."""
    with tracing(host()) as function:
        words, extra = Pointer(I64, "%words"), stack(I64, 5)
        size, parameters = words + (len(_HEADER) - 1), words + len(_HEADER)
        extra[0] = constant(CU_LAUNCH_PARAM_BUFFER_POINTER, I64)
        extra[1] = emit(I64, f"ptrtoint {parameters} to i64")
        extra[2] = constant(CU_LAUNCH_PARAM_BUFFER_SIZE, I64)
        extra[3] = emit(I64, f"ptrtoint {size} to i64")
        extra[4] = constant(CU_LAUNCH_PARAM_END, I64)
        stream, launch, kernel = (words.cast(ADDRESS)[i] for i in range(3))
        sizes = ", ".join(str(words[i].to(I32)) for i in range(3, 7))
        arguments = f"{kernel}, {sizes}, i32 1, i32 1, i32 0, {stream}, ptr null, {extra}"
        status = emit(I32, f"call i32 {launch.name}({arguments})").to(I64)
        statement(f"ret {emit(ADDRESS, f'inttoptr {status} to ptr')}\nunreached:")
        address = compiler.load(function.module("launch", "ptr %words"), "launch")
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address)


def header(command: Launch, gpu: int) -> tuple[Any, ...]:
    """The words between the stream and the parameters."""
    kernel, grid, arguments = command
    driver = ctypes.cast(runtime.library("cuda").cuLaunchKernel, ctypes.c_void_p).value
    return driver, kernel.function(gpu), *grid, kernel.threads, 8 * len(arguments)


def fail(status: int) -> None:
    runtime.cupy().cuda.driver.check_status(status)


def as_word(number: int) -> int:
    if not -(2**63) <= number < 2**64:
        raise RuntimeError(f"the number {number} does not fit in a 64-bit integer")
    return number - 2**64 if number >= 2**63 else number


@functools.lru_cache(maxsize=2048)
def _compiled(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<rillflow launches>", "exec"), {"fail": fail}, namespace)
    return namespace["make"]


@functools.cache
def _packer(formats: str) -> Callable[..., bytes]:
    return struct.Struct(_HEADER + formats).pack


class _Writer:
    def __init__(self, commands: CommandList) -> None:
        self.list, self.constants, self.lines = commands, list[Any](), list[str]()

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def argument(self, x: Any) -> str:
        if type(x) is Buffer:
            return f"p{x.slot} + {self.constant(x.offset)}" if x.offset else f"p{x.slot}"
        if type(x) is Varying:
            return f"{self.constant(x.current)}()"
        if type(x) is not Number:
            return self.constant(x)
        steps = x.conversions if x.type is float else (*x.conversions, as_word)
        return functools.reduce(lambda text, f: f"{self.constant(f)}({text})", steps, f"a{x.slot}")

    def allocation(self, slot: int, nbytes: int) -> None:
        layout: Any = (nbytes,), _BYTE, (1,)
        for x in self.list.results:
            if x.slot == slot:
                layout = x.shape, x.dtype._numpy, tuple(n * x.dtype.itemsize for n in x.strides)
        words = ", ".join(map(self.constant, (nbytes, *layout)))
        self.lines += [f"a{slot} = stream.pool.array({words})", f"p{slot} = a{slot}.address"]

    def launch(self, command: Launch) -> None:
        arguments = command.arguments
        types = (x.type if type(x) is Number else type(x) for x in arguments)
        formats = "".join("d" if issubclass(kind, float) else "q" for kind in types)
        gpu = self.list.backend.index
        words = ", ".join(map(self.argument, (*header(command, gpu), *arguments)))
        launch, pack = self.constant(native_launch()), self.constant(_packer(formats))
        self.lines.append(f"if status := {launch}({pack}(stream.handle, {words})): fail(status)")

    def commands(self) -> None:
        commands, kept = self.list.commands, {x.slot for x in self.list.results}
        last_use = {
            x.slot: command
            for command in commands
            for x in (() if type(command) is Allocation else command.arguments)  # type: ignore[union-attr]
            if type(x) is Buffer and x.slot >= len(self.list.operands) and x.slot not in kept
        }
        for command in commands:
            if isinstance(command, Allocation):
                self.allocation(*command)
            elif isinstance(command, Launch):
                self.launch(command)
            else:
                words = ", ".join(["stream", *map(self.argument, command.arguments)])
                self.lines.append(f"{self.constant(command.function)}({words})")
            if command is not commands[-1]:
                self.lines += [f"del a{slot}" for slot, last in last_use.items() if last is command]


def launcher_for(
    commands: CommandList, single: bool, misaligned: Callable[..., Any] | None
) -> Callable[..., Any]:
    """With `misaligned`, it passes that the calls whose addresses are not as the list assumes."""
    writer, buffers = _Writer(commands), [x for x in commands.operands if type(x) is Buffer]
    names = ", ".join(
        f"a{i}, o{i}" if type(x) is Buffer else f"a{i}" for i, x in enumerate(commands.operands)
    )
    writer.lines += [f"p{x.slot} = a{x.slot}.address + o{x.slot}" for x in buffers]
    aligned = " | ".join(f"p{x.slot}" for x in buffers if x.dtype.itemsize < x.slot_alignment)
    if misaligned is not None and aligned:
        other = writer.constant(misaligned)
        writer.lines.append(f"if ({aligned}) & {ALIGNMENT - 1}: return {other}({names})")
    writer.lines.append(f"stream = {writer.constant(commands.backend.enter)}()")
    writer.commands()
    results = "".join(f"a{x.slot}{'' if single else ', '}" for x in commands.results)
    body = "".join(f"        {line}\n" for line in [*writer.lines, f"return {results}"])
    constants = ", ".join(f"c{i}" for i in range(len(writer.constants)))
    source = f"def make({constants}):\n    def run({names}):\n{body}    return run"
    return _compiled(source)(*writer.constants)
