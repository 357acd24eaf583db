"""A fake of NVIDIA's driver with two GPUs: memory, streams, and kernels that `emulator.c` runs.

Work goes to `queues`, or to a `capture`. New memory reads as NaN.
"""

import collections
import ctypes
import functools
import itertools
import mmap
import operator
import re
import subprocess
import tempfile
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import cupy as real
import numpy as np

from rillflow._codegen import compiler
from tests.cuda.fake import capture, queues

GPUS, CAPACITY, MULTIPROCESSORS = 2, 2**30, 2

_ADDRESSES, _PAGE = 2**33, mmap.PAGESIZE
_FAILURES = [None, "a misaligned access", "an access out of bounds", "threads wait for absent ones"]


class _State(threading.local):
    gpu, has_context = 0, False


state = _State()
"""The thread's current GPU."""

sources = set()
"""The IR of each kernel that was loaded."""


def bytes_at(address, count):
    return np.frombuffer((ctypes.c_char * count).from_address(address), np.uint8)


@functools.cache
def _memory():
    """The GPUs' memory, and a byte for each of its bytes, which says whether that is allocated."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    return tuple(np.frombuffer(mmap.mmap(-1, _ADDRESSES, flags), np.uint8) for _ in range(2))


@functools.cache
def _emulator():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("emulator.c"), f"{folder}/emulator.so"
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", built], check=True)
        library = ctypes.PyDLL(built, ctypes.RTLD_GLOBAL)  # Holding the GIL makes launches queue.
    starts = (ctypes.c_void_p(x.ctypes.data) for x in _memory())
    library.emulated_memory(*starts, ctypes.c_size_t(_ADDRESSES))
    library.emulated_launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 5]
    return library


class Allocation:
    """Bytes of a GPU, with a gap on both sides."""

    _end, _freed = _PAGE, collections.defaultdict(list)

    def __init__(self, size):
        memory, allocated = _memory()
        self._span = 2 * max(_PAGE, 1 << size.bit_length())
        if self._freed[self._span]:
            start = self._freed[self._span].pop()
        else:
            start, Allocation._end = Allocation._end, Allocation._end + self._span
        self._part, self.ptr = slice(start, start + size), memory.ctypes.data + start
        memory[self._part], allocated[self._part] = 255, 1 + state.gpu
        self._free = functools.partial(_free, allocated, self._part, self._freed[self._span])
        self._later = queues.when_idle.append if queues.is_lazy else operator.call

    def __del__(self):
        self._later(self._free)


def _free(allocated, part, freed):
    allocated[part] = 0
    freed.append(part.start)


def gpu_of(address):
    """The GPU that has allocated a byte, or None."""
    memory, allocated = _memory()
    is_inside = 0 <= (start := address - memory.ctypes.data) < _ADDRESSES
    return int(allocated[start]) - 1 if is_inside and allocated[start] else None


def array_at(address, shape, strides, dtype):
    """For a library's fake: an array in one allocation. Strides count elements."""
    size = np.dtype(dtype).itemsize
    count = size * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
    memory, allocated = _memory()
    if 0 <= (start := address - memory.ctypes.data) < _ADDRESSES:
        assert allocated[start : start + count].all(), "an access out of bounds"
    return np.ndarray(shape, dtype, bytes_at(address, count), 0, [size * n for n in strides])


def enqueue(stream, work):
    """Every fake queues its work through this, with the driver's handle of the stream."""
    assert state.has_context, "this thread has not chosen a GPU"
    if stream in capture.active:
        capture.active[stream].add(stream, work)
    else:
        queues.put(state.gpu, stream, work)


def _to_bfloat16(instruction):
    """As a GPU rounds. A CPU lacks the instruction, or flushes subnormal numbers in it."""
    name, floats, x = instruction.groups()
    wide, narrow, mask, result = (
        floats.replace("float", y) for y in ("i32", "i16", "i1", "bfloat")
    )
    one, shift, half = (f"splat (i32 {n})" if "<" in floats else n for n in (1, 16, 0x7FFF))
    return f"""{name}.bits = bitcast {floats} {x} to {wide}
        {name}.top = lshr {wide} {name}.bits, {shift}
        {name}.odd = and {wide} {name}.top, {one}
        {name}.bias = add {wide} {name}.odd, {half}
        {name}.sum = add {wide} {name}.bits, {name}.bias
        {name}.even = lshr {wide} {name}.sum, {shift}
        {name}.nan = fcmp uno {floats} {x}, {x}
        {name}.wide = select {mask} {name}.nan, {wide} {half}, {wide} {name}.even
        {name}.narrow = trunc {wide} {name}.wide to {narrow}
        {name} = bitcast {narrow} {name}.narrow to {result}"""


_RSQRT = """define internal float @rough_rsqrt(float %x) {
    %wide = fpext float %x to double
    %root = call double @llvm.sqrt.f64(double %wide)
    %inverse = fdiv double 0x3FF0000020000000, %root
    %result = fptrunc double %inverse to float
    ret float %result
}
"""
"""A GPU's is inexact, so this is one unit in the last place too large."""


def _for_host(source, name):
    """A kernel's IR as a function of its packed parameters, with a check before each access."""
    head = re.search(rf"define ptx_kernel void @{name}\((.*)\) .*\n", source)
    loads, words = "", 0
    for kind, table, x in re.findall(
        r"(\w+) (?:byval\(\[(\d+) x i64\]\) align 8 )?(%\w+)", head[1]
    ):
        loads += f"{x if table else f'{x}.at'} = getelementptr i64, ptr %words, i64 {words}\n"
        loads += "" if table else f"{x} = load {kind}, ptr {x}.at\n"
        words += int(table or 1)
    text = re.sub(r"declare .*@llvm.nvvm.*\n", "", source[: head.start()])
    body = source[head.end() :]
    slots = set(re.findall(r"(%v\d+) = getelementptr .*, ptr %s\d+,", body))

    def checked(access):
        check = f"call void @emulated_access(ptr {access[1]}, i64 {access[2]})\n"
        return access[0] if access[1] in slots else check + access[0]

    body = re.sub(r"(?m)^.*\b(?:load|store) .*ptr (%\w+), align (\d+)$", checked, body)
    body = re.sub(r"(?m)^.*atomicrmw \w+ ptr (%\w+),", lambda x: checked([x[0], x[1], 4]), body)
    special = r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).(\w)\(\)"
    for register in {"_".join(x) for x in re.findall(special, body)}:
        text += f"@emulated_{register} = external global i32\n"
    body = re.sub(special, r"load i32, ptr @emulated_\1_\2", body)
    body = re.sub(r"(%\w+) = fptrunc (.*float>?) (\S+) to .*bfloat>?", _to_bfloat16, body)
    body = re.sub(r"\bbfloat\b", "i16", body)
    body = body.replace("@llvm.nvvm.barrier0", "@emulated_barrier")
    body = body.replace("@llvm.nvvm.shfl.sync.bfly.i32", "@emulated_shuffle")
    body = re.sub(r"call void @llvm.nvvm.membar.\w+\(\)", "fence seq_cst", body)
    text += "declare void @emulated_access(ptr, i64)\ndeclare void @emulated_barrier()\n"
    text += "declare i32 @emulated_shuffle(i32, i32, i32, i32)\n"
    if "@llvm.nvvm.rsqrt.approx.f" in body:
        body, text = body.replace("@llvm.nvvm.rsqrt.approx.f", "@rough_rsqrt"), text + _RSQRT
    text += f"define void @entry(ptr %words) {{\n{loads}{body}"
    text = re.sub(r"addrspacecast ptr addrspace\(3\) (\S+) to ptr", r"bitcast ptr \1 to ptr", text)
    return text.replace("internal addrspace(3) global", "global"), words


_functions, _handles = {}, itertools.count(1)


class Module:
    """It is given the IR that the PTX would be made of."""

    def load(self, code):
        assert state.has_context
        self._source, self._gpu = code.decode(), state.gpu
        sources.add(self._source)

    def get_function(self, name):
        _emulator()
        text, words = _for_host(self._source, name)
        threads = int(re.search(r'"nvvm.maxntid"="(\d+)"', self._source)[1])
        cooperates = "barrier0" in self._source or "shfl" in self._source
        _functions[handle := next(_handles)] = SimpleNamespace(
            name=name, gpu=self._gpu, words=words, threads=threads, cooperates=cooperates,
            entry=compiler.load(text, "entry"),
        )  # fmt: skip
        return SimpleNamespace(ptr=handle)


def _launch(handle, x, y, z, threads, rows, layers, shared, stream, pointers, extra):
    function = _functions[handle]
    assert function.gpu == state.gpu, f"a kernel of GPU {function.gpu} starts on GPU {state.gpu}"
    assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16
    assert 0 < threads <= min(function.threads, 1024) and (rows, layers, shared) == (1, 1, 0)
    assert pointers is None and (extra[0], extra[2], extra[4]) == (1, 2, 0)
    assert ctypes.c_size_t.from_address(extra[3]).value == 8 * function.words
    words = ctypes.string_at(extra[1], 8 * function.words)

    def run():
        launch = _emulator().emulated_launch
        failure = _FAILURES[launch(function.entry, words, x, y, z, threads, function.cooperates)]
        assert failure is None, f"{function.name}: {failure}"

    enqueue(stream or 0, run)


errors = []
"""What the fakes of C functions have raised. The caller sees only a status."""


def c_function(function, *types):
    def guarded(*arguments):
        try:
            function(*arguments)
        except BaseException as error:
            traceback.print_exception(error)
            errors.append(error)
            return 1
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(guarded)


cuLaunchKernel = c_function(
    _launch, ctypes.c_void_p, *[ctypes.c_uint] * 7, ctypes.c_void_p, ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_uint64),
)  # fmt: skip


def check_status(status):
    if status:
        raise errors.pop() if errors else real.cuda.driver.CUDADriverError(status)


LIBRARY = SimpleNamespace(cuLaunchKernel=cuLaunchKernel)
