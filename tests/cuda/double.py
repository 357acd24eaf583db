"""A fake of CuPy with two GPUs, whose arrays wrap NumPy's.

It offers only the names, arguments and ufunc types that the real CuPy has. Its arrays neither
convert to NumPy's nor mix with them, and compute only on the current GPU. It runs a generated
kernel's IR on the host, one thread after another. It cannot show that CuPy's values are NumPy's.
"""

import contextlib
import ctypes
import functools
import inspect
import re
import threading
import weakref
from types import SimpleNamespace

import cupy as real
import cupyx.scipy.fft
import cupyx.scipy.special
import numpy as np
import scipy.fft
import scipy.special

from rillflow._codegen import compiler

GPUS, CAPACITY = 2, 2**30


class _State(threading.local):
    gpu, allocator = 0, None


_state = _State()
launches = []
"""The IR of each kernel that was launched."""


def _unwrapped(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, np.ndarray):
        raise TypeError("CuPy was given an array in main memory")
    if not isinstance(value, ndarray):
        return value
    assert value._gpu == _state.gpu, f"an array of GPU {value._gpu} is used on GPU {_state.gpu}"
    return value._values


def _wrapped(value, gpu=None):
    if isinstance(value, tuple | list):
        return type(value)(_wrapped(item, gpu) for item in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = object.__new__(ndarray)
    array._values, array._gpu = np.asarray(value), _state.gpu if gpu is None else gpu
    return array


@functools.cache
def _signature(function):
    if not (inspect.ismethoddescriptor(function) or inspect.isbuiltin(function)):
        return inspect.signature(function)
    # Cython puts a function's parameters, with their C types, at the head of its docstring.
    listed = function.__doc__.partition("(")[2].partition(")")[0]
    names = (parameter.split()[-1] for parameter in listed.split(","))
    return inspect.signature(eval(f"lambda {', '.join(names)}: None"))


@functools.cache
def _has_loop(ufunc, dtypes):
    loops = (types.partition("->")[0] for types in ufunc.types if "E" not in types)
    return any(all(map(np.can_cast, dtypes, loop)) for loop in loops)


class _Function:
    """NumPy's or SciPy's function, as far as CuPy's form of it goes."""

    def __init__(self, model, function):
        self._model, self._function = model, function

    def __call__(self, *args, **kwargs):
        if isinstance(self._model, real.ufunc):
            dtypes = tuple(getattr(x, "dtype", np.dtype(bool)) for x in args)
            assert _has_loop(self._model, dtypes), f"CuPy's {self._model} does not take {dtypes}"
        else:
            _signature(self._model).bind(*args, **kwargs)
        keywords = {name: _unwrapped(value) for name, value in kwargs.items()}
        return _wrapped(self._function(*_unwrapped(args), **keywords))

    def at(self, array, places, values):
        assert self._function is np.add and array.dtype in (np.float32, np.float64)
        np.add.at(*_unwrapped((array, places, values)))


class _Module:
    def __init__(self, model, source, **own):
        self._model, self._source = model, source
        vars(self).update(_like(model, **own))

    def __getattr__(self, name):
        model, value = getattr(self._model, name), getattr(self._source, name)
        if callable(value) and not isinstance(value, type):
            value = _Function(model, value)
        elif inspect.ismodule(value):
            value = _Module(model, value)
        vars(self)[name] = value
        return value


def _like(model, **members):
    assert [name for name in members if not hasattr(model, name)] == []
    return members


def _object_like(model, **members):
    return SimpleNamespace(**_like(model, **members))


class _Pointer:
    """An address in a block of bytes."""

    def __init__(self, block, offset, gpu):
        self._block, self._offset, self._gpu = block, offset, gpu
        self.ptr = block.ctypes.data + offset

    def __add__(self, offset):
        return _Pointer(self._block, self._offset + offset, self._gpu)


class ndarray:
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        self._values = np.ndarray(shape, dtype, memptr._block, memptr._offset, strides)
        self._gpu = memptr._gpu

    @property
    def data(self):
        owner = self._values
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        block = owner.ravel("K").view(np.uint8)
        return _Pointer(block, self._values.ctypes.data - block.ctypes.data, self._gpu)

    @property
    def flags(self):
        return _object_like(real._core.flags.Flags, c_contiguous=self._values.flags.c_contiguous)

    def get(self):
        return np.array(self._values, order="C")

    def item(self):
        return self._values.item()

    def __dlpack_device__(self):
        return 2, self._gpu

    def __getattr__(self, name):
        if name.startswith("__array"):
            raise AttributeError(name)
        model, value = getattr(real.ndarray, name), getattr(self._values, name)
        if callable(value) and name != "dtype":
            return functools.partial(_Function(model, getattr(np.ndarray, name)), self)
        return _wrapped(value, self._gpu)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("an array on a GPU does not convert to NumPy's implicitly")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        assert method == "__call__"
        return getattr(cupy, ufunc.__name__)(*args, **kwargs)

    def __iter__(self):
        return (self[i] for i in range(len(self)))


def _special(name):
    assert hasattr(real.ndarray, name)
    function = getattr(np.ndarray, name)
    return lambda *args: _wrapped(function(*_unwrapped(args)))


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
_OTHERS = "lt le gt ge eq ne neg abs invert getitem setitem len bool int float format".split()  # noqa: SIM905
for _name in [*_BINARY, *(f"r{x}" for x in _BINARY), *(f"i{x}" for x in _BINARY[:-1]), *_OTHERS]:
    setattr(ndarray, f"__{_name}__", _special(f"__{_name}__"))


class _Pool:
    """It sees only what `empty` makes. New memory reads as NaN."""

    def __init__(self):
        self._used, self._total = [0] * GPUS, [0] * GPUS

    def _count(self, gpu, size):
        self._used[gpu] += size
        self._total[gpu] = max(self._total[gpu], self._used[gpu])

    def malloc(self, size):
        if size > CAPACITY:
            raise real.cuda.memory.OutOfMemoryError(size, self.total_bytes())
        block, rounded = np.full(size, 255, np.uint8), size + -size % 512
        self._count(_state.gpu, rounded)
        weakref.finalize(block, self._count, _state.gpu, -rounded)
        return _Pointer(block, 0, _state.gpu)

    def used_bytes(self):
        return self._used[_state.gpu]

    def total_bytes(self):
        return self._total[_state.gpu]

    def free_all_blocks(self):
        self._total[_state.gpu] = self.used_bytes()


_pool = _Pool()


def _empty(shape, dtype):
    size = int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
    return ndarray(shape, dtype, (_state.allocator or _pool.malloc)(size))


def _asarray(values, **options):
    _signature(real.asarray).bind(values, **options)
    return values if isinstance(values, ndarray) else _wrapped(np.array(values, order="K"))


@contextlib.contextmanager
def _switched(name, value):
    before = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, before)


class _Device:
    def __init__(self, index):
        self._block = _switched("gpu", index)

    def __enter__(self):
        self._block.__enter__()

    def __exit__(self, *exception):
        self._block.__exit__(None, None, None)

    def synchronize(self):
        pass


def _pinned(size):
    pages = np.empty(size, np.uint8)
    return SimpleNamespace(ptr=pages.ctypes.data, mem=pages)


_GRID = """
define void @grid(i32 %blocks, i32 %threads, {parameters}) {{
start:
  %all = mul i32 %blocks, %threads
  br label %next
next:
  %left = phi i32 [%all, %start], [%thread, %next]
  %thread = sub i32 %left, 1
  %ctaid = udiv i32 %thread, %threads
  %tid = urem i32 %thread, %threads
  call void @kernel(i32 %blocks, i32 %threads, i32 %ctaid, i32 %tid, {parameters})
  %more = icmp ne i32 %thread, 0
  br i1 %more, label %next, label %end
end:
  ret void
}}"""
_PARAMETERS = {
    "i64": (np.int64, ctypes.c_int64),
    "float": (np.float32, ctypes.c_float),
    "ptr": (np.uint64, ctypes.c_uint64),
}


class _KernelModule:
    """It is given the IR that the PTX would be made of."""

    def load(self, code):
        self._source, self._gpu = code.decode(), _state.gpu

    def get_function(self, name):
        head = f"define ptx_kernel void @{name}("
        parameters = self._source.partition(head)[2].partition(")")[0]
        text = re.sub(r"declare i32 @llvm.nvvm.*", "", self._source)
        text = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"add i32 %\1, 0", text)
        registers = "i32 %nctaid, i32 %ntid, i32 %ctaid, i32 %tid"
        text = text.replace(head, f"define internal void @kernel({registers}, ")
        scalars, c_types = zip(
            *(_PARAMETERS[x.split()[0]] for x in parameters.split(",")), strict=True
        )
        address = compiler.load(text + _GRID.format(parameters=parameters), "grid")
        function = ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.c_int32, *c_types)(address)

        def launch(grid, block, arguments):
            assert tuple(map(type, arguments)) == scalars and _state.gpu == self._gpu
            assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024
            launches.append(self._source)
            function(*grid, *block, *(x.item() for x in arguments))

        return launch


_like(real.cuda.Module, load=None, get_function=None)
_like(real.cuda.MemoryPool, malloc=None, used_bytes=None, total_bytes=None, free_all_blocks=None)
_FACTS = {"name": b"Double", "major": 9, "minor": 0, "multiProcessorCount": 1}

cupy = _Module(
    real,
    np,
    ndarray=ndarray,
    empty=_empty,
    asarray=_asarray,
    get_default_memory_pool=lambda: _pool,
    lib=_object_like(
        real.lib,
        stride_tricks=_object_like(
            real.lib.stride_tricks,
            as_strided=lambda x, shape, strides: ndarray(shape, x.dtype, x.data, strides),
        ),
    ),
    cuda=_object_like(
        real.cuda,
        Device=_Device,
        Module=_KernelModule,
        using_allocator=functools.partial(_switched, "allocator"),
        alloc_pinned_memory=_pinned,
        runtime=_object_like(
            real.cuda.runtime,
            CUDARuntimeError=real.cuda.runtime.CUDARuntimeError,
            getDevice=lambda: _state.gpu,
            getDeviceCount=lambda: GPUS,
            getDeviceProperties=lambda index: {**_FACTS, "totalGlobalMem": CAPACITY},
            memGetInfo=lambda: (CAPACITY - _pool.total_bytes(), CAPACITY),
        ),
    ),
)

MODULES = {
    "cupy": cupy,
    "cupyx.scipy.fft": _Module(cupyx.scipy.fft, scipy.fft),
    "cupyx.scipy.special": _Module(cupyx.scipy.special, scipy.special),
}
