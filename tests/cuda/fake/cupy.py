"""A fake of CuPy with two GPUs, whose arrays wrap NumPy's.

It offers only the names, arguments and ufunc types that the real CuPy has. Its arrays neither
convert to NumPy's nor mix with them, and compute only on the current GPU. Its values are NumPy's,
but where CuPy's source is known to give others.
"""

import contextlib
import ctypes
import functools
import inspect
import itertools
import threading
import time
import weakref
from types import SimpleNamespace

import cupy as real
import cupyx.scipy.fft
import cupyx.scipy.special
import numpy as np
import scipy.fft
import scipy.special

from tests.cuda.fake import capture, driver, queues
from tests.cuda.fake.driver import CAPACITY, GPUS, state


class _State(threading.local):
    allocator, streams = None, (0,)


_state = _State()


def _catch_up():
    """The fake's arrays compute at once, so their stream's earlier work must run first."""
    queues.finish(state.gpu, _state.streams[-1])


def _unwrapped(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, np.ndarray):
        raise TypeError("CuPy was given an array in main memory")
    if not isinstance(value, ndarray):
        return value
    assert value._gpu == state.gpu, f"an array of GPU {value._gpu} is used on GPU {state.gpu}"
    _catch_up()
    return value._values


def _wrapped(value, gpu=None):
    if isinstance(value, tuple | list):
        return type(value)(_wrapped(item, gpu) for item in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = object.__new__(ndarray)
    array._values, array._gpu = np.asarray(value), state.gpu if gpu is None else gpu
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


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class ndarray:
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        memory = memptr.mem
        block = (ctypes.c_char * memory.size).from_address(memory.ptr)
        block.owner = memory
        self._values = np.ndarray(shape, dtype, block, memptr.ptr - memory.ptr, strides)
        self._gpu = memory.device_id

    @property
    def data(self):
        start, end = np.lib.array_utils.byte_bounds(self._values)
        memory = UnownedMemory(start, end - start, self, self._gpu)
        if queues.is_lazy and driver.gpu_of(start) is None:  # NumPy's memory is in no pool.
            weakref.finalize(self, queues.when_idle.append, self._values.view)
        return MemoryPointer(memory, self._values.ctypes.data - start)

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


def _floor_divide(a, b):
    return np.floor(a / b) if np.result_type(a, b).kind == "f" else a // b


def _fmod(a, b):
    dtype = np.result_type(a, b)
    return np.fmod(a, b) if dtype.kind == "f" else np.fmod(a, b, dtype="f8").astype(dtype)


def _flushed(x):
    return np.where(abs(x) < 2.0**-126, x * 0, x) if x.dtype == np.float32 else x


def _shift(function):
    """C leaves a count beyond the width undefined."""
    return lambda a, b: function(a, b & 8 * np.result_type(a, b).itemsize - 1)


_UNLIKE_NUMPYS = {
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: a - _floor_divide(a, b) * b,
    "fmod": _fmod,
    "left_shift": _shift(np.left_shift),
    "right_shift": _shift(np.right_shift),
    "nextafter": lambda a, b: _flushed(np.nextafter(a, b)),
}
"""The ufuncs whose source in CuPy gives other values."""

for _name, _ufunc in {
    "floordiv": "floor_divide", "mod": "remainder", "lshift": "left_shift", "rshift": "right_shift"
}.items():  # fmt: skip
    setattr(
        ndarray, f"__{_name}__", lambda *x, f=_UNLIKE_NUMPYS[_ufunc]: _wrapped(f(*_unwrapped(x)))
    )


class MemoryPool:
    _all = weakref.WeakSet()  # noqa: RUF012

    def __init__(self):
        self._used, self._total = [0] * GPUS, [0] * GPUS
        self._all.add(self)

    @classmethod
    def free_bytes(cls):
        return CAPACITY - sum(pool.total_bytes() for pool in cls._all)

    def _count(self, gpu, size):
        self._used[gpu] += size
        self._total[gpu] = max(self._total[gpu], self._used[gpu])

    def malloc(self, size):
        rounded = size + -size % 512
        if rounded > self.free_bytes() + self.total_bytes() - self._used[state.gpu]:
            raise real.cuda.memory.OutOfMemoryError(size, self.total_bytes())
        block = driver.Allocation(size)
        self._count(state.gpu, rounded)
        weakref.finalize(block, self._count, state.gpu, -rounded)
        return MemoryPointer(UnownedMemory(block.ptr, size, block, state.gpu), 0)

    def total_bytes(self):
        return self._total[state.gpu]

    def free_all_blocks(self):
        self._total[state.gpu] = self._used[state.gpu]


class Memory:
    """An allocation of the driver's own."""

    def __init__(self, size):
        self._pool = MemoryPool()
        try:
            self._pointer = self._pool.malloc(size)
        except MemoryError:
            raise real.cuda.runtime.CUDARuntimeError(2) from None
        self.ptr = self._pointer.ptr


def _empty(shape, dtype):
    size = int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
    return (
        ndarray(shape, dtype, _state.allocator(size)) if size else _wrapped(np.empty(shape, dtype))
    )


def _asarray(values, dtype=None, **options):
    _signature(real.asarray).bind(values, dtype, **options)
    if isinstance(values, ndarray):
        return values if dtype in (None, values.dtype) else values.astype(dtype)
    return _wrapped(np.array(values, dtype, order="K"))


@contextlib.contextmanager
def _switched(name, value):
    before = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, before)


def _using_allocator(allocator):
    _catch_up()
    return _switched("allocator", allocator)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr, self.time, self.marked, self.gpu = id(self), None, None, state.gpu

    @property
    def done(self):
        if self.marked:
            self.marked[0].fail(907)
        return self.place.query()

    def synchronize(self):
        if self.marked:
            self.marked[0].fail(907)
        self.place.reach()


class Stream:
    _handles, _gpus = itertools.count(16), {}

    def __init__(self, null=False, non_blocking=False, priority=0):
        self.ptr, self.priority = 0 if null else next(self._handles), priority
        if not null:
            self._gpus[self.ptr] = state.gpu

    @property
    def _gpu(self):
        """The default stream is that of the current GPU."""
        return self._gpus.get(self.ptr, state.gpu)

    @property
    def done(self):
        self.synchronize()
        return True

    @classmethod
    def from_external(cls, other):
        (stream := cls()).ptr = other.__cuda_stream__()[1]
        return stream

    def __enter__(self):
        assert self._gpu == state.gpu
        _state.streams += (self.ptr,)
        return self

    def __exit__(self, *exception):
        _state.streams = _state.streams[:-1]

    def synchronize(self):
        capture.refuse(self.ptr)
        queues.finish(self._gpu, self.ptr)

    def is_capturing(self):
        return self.ptr in capture.active

    def begin_capture(self, mode=None):
        capture.begin(self.ptr)

    def end_capture(self):
        return capture.end(self.ptr, driver.enqueue)

    def record(self, event):
        assert event.gpu == self._gpu, "an event is recorded on another GPU than its own"
        event.time, event.marked = time.perf_counter(), capture.mark(self.ptr)
        event.place = queues.Mark(self._gpu, self.ptr)
        return event

    def wait_event(self, event):
        assert event.time is not None
        capture.wait(self.ptr, event.marked)
        if not event.marked:
            queues.put(self._gpu, self.ptr, event.place.reach)


Stream.null = Stream(null=True)


def _set_device(index):
    assert 0 <= index < GPUS
    state.gpu, state.has_context = index, True


def _synchronize():
    capture.refuse()
    queues.finish(state.gpu)


def _memcpy(target, source, size, kind, stream):
    """Pageable memory has been read or written when it returns."""

    def read():
        return driver.array_at(source, [size], [1], "u1")

    def copy():
        driver.array_at(target, [size], [1], "u1")[:] = read() if staged is None else staged

    host = {1: source, 2: target}.get(kind)
    if is_pageable := host is not None and not _attributes(host).type:
        capture.refuse(stream)  # A graph would outlive the pageable memory.
    staged = read().copy() if is_pageable and kind == 1 else None
    driver.enqueue(stream, copy)
    if is_pageable and kind == 2:
        queues.finish(state.gpu, stream)


_pinned_pages = weakref.WeakValueDictionary()


def _attributes(address):
    is_pinned = any(0 <= address - start < x.size for start, x in list(_pinned_pages.items()))
    if (gpu := driver.gpu_of(address)) is not None:
        return SimpleNamespace(type=2, device=gpu)
    return SimpleNamespace(type=int(is_pinned))


_events = {}


def _new_event(flags):
    event = Event()
    _events[id(event)] = event
    return id(event)


def _stream_at(handle):
    return Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def _pinned(size):
    """Freed pages are overwritten, as by their next user."""
    pages = (memory := np.empty(size, np.uint8)).view()
    _pinned_pages[pages.ctypes.data] = pages
    weakref.finalize(pages, memory.fill, 255).atexit = False
    return SimpleNamespace(ptr=pages.ctypes.data, mem=pages)


_like(real.cuda.Graph, launch=None, debug_dot_str=None)
_like(real.cuda.Event, done=None, synchronize=None)
_like(real.cuda.Stream, **{x: None for x in vars(Stream) if not x.startswith("_")})
_like(real.cuda.Module, load=None, get_function=None)
_like(real.cuda.MemoryPool, malloc=None, total_bytes=None, free_all_blocks=None)
_FACTS = {
    "name": b"Fake", "major": 9, "minor": 0, "multiProcessorCount": driver.MULTIPROCESSORS,
    "warpSize": 32, "maxThreadsPerMultiProcessor": 2048, "regsPerMultiprocessor": 65536,
    "sharedMemPerBlock": 49152, "l2CacheSize": 2**20, "integrated": 0,
}  # fmt: skip

cupy = _Module(
    real,
    np,
    **{name: _Function(getattr(real, name), x) for name, x in _UNLIKE_NUMPYS.items()},
    ndarray=ndarray,
    empty=_empty,
    asarray=_asarray,
    lib=_object_like(
        real.lib,
        stride_tricks=_object_like(
            real.lib.stride_tricks,
            as_strided=_Function(
                real.lib.stride_tricks.as_strided, np.lib.stride_tricks.as_strided
            ),
        ),
    ),
    cuda=_object_like(
        real.cuda,
        Memory=Memory,
        MemoryPointer=MemoryPointer,
        MemoryPool=MemoryPool,
        Module=driver.Module,
        Stream=Stream,
        Event=Event,
        get_elapsed_time=lambda start, end: 1000 * (end.time - start.time),
        UnownedMemory=UnownedMemory,
        driver=_object_like(real.cuda.driver, check_status=driver.check_status),
        using_allocator=_using_allocator,
        alloc_pinned_memory=_pinned,
        runtime=_object_like(
            real.cuda.runtime,
            CUDARuntimeError=real.cuda.runtime.CUDARuntimeError,
            getDevice=lambda: state.gpu,
            getDeviceCount=lambda: GPUS,
            getDeviceProperties=lambda index: {**_FACTS, "totalGlobalMem": CAPACITY},
            memGetInfo=lambda: (MemoryPool.free_bytes(), CAPACITY),
            pointerGetAttributes=_attributes,
            deviceGetPCIBusId=lambda index: f"0000:0{index}:00.0",
            eventDisableTiming=real.cuda.runtime.eventDisableTiming,
            eventCreateWithFlags=_new_event,
            eventRecord=lambda event, stream: _stream_at(stream).record(_events[event]),
            streamWaitEvent=lambda stream, event: _stream_at(stream).wait_event(_events[event]),
            eventDestroy=_events.pop,
            setDevice=_set_device,
            deviceSynchronize=_synchronize,
            memcpyAsync=_memcpy,
            memcpyDeviceToHost=real.cuda.runtime.memcpyDeviceToHost,
            memcpyHostToDevice=real.cuda.runtime.memcpyHostToDevice,
        ),
    ),
)

MODULES = {
    "cupy": cupy,
    "cupyx.scipy.fft": _Module(cupyx.scipy.fft, scipy.fft),
    "cupyx.scipy.special": _Module(cupyx.scipy.special, scipy.special),
}
