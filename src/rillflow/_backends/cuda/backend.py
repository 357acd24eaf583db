"""One GPU's back end.

Its arrays are `DeviceArray`s. A call runs as a builder's commands if there is one, and otherwise as
an array kernel, for which the arrays are wrapped as CuPy's.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rillflow import _lazy
from rillflow._backends.array.registry import Array
from rillflow._backends.cuda import kernels  # noqa: F401
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.kernels.foreach import build_rows
from rillflow._backends.cuda.launcher import launcher_for
from rillflow._backends.cuda.mapping import assign
from rillflow._backends.cuda.memory import DeviceArray, Foreign, Usage
from rillflow._backends.cuda.namespace import GpuNamespace, as_cupy
from rillflow._backends.cuda.registry import (
    BUILDERS,
    BuiltKernel,
    Signature,
    aligned_signature,
    builders_of,
    operands_of,
    signature_entry,
)
from rillflow._backends.cuda.runtime import cupy
from rillflow._backends.cuda.streams import InFlight, Stream
from rillflow._core.autograd import engine
from rillflow._core.backend import ArrayLayout, Backend, Costs, GraphPasses, Row
from rillflow._core.device import CPU, Device, usable_device
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.gpu_switches import gpu_switches
from rillflow._core.modes import QUIET, flush, modes, refuse_capture, settings
from rillflow._core.spec import Shape, dense_strides, stride_order
from rillflow._core.storage import is_dense
from rillflow._ops.shape.conversion import transfer_p

_BYTE = np.dtype("u1")
_STREAMS_PER_PRIORITY = 32


class Facts(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int


class _Local(threading.local):
    stream: Stream | None = None


def _dense_like(array: Array, itemsize: int) -> Shape:
    order = stride_order([abs(stride) for stride in array.strides])
    return tuple(itemsize * step for step in dense_strides(array.shape, order))


class CudaBackend(Backend):
    kernel_sets = ("upcast", "array")
    array_type, has_device_memory = DeviceArray, True

    def __init__(self, index: int) -> None:
        self.index, self.namespace, self.in_flight = index, GpuNamespace(index), InFlight()
        self.usage = Usage(index, functools.partial(self.in_flight.release, waits=True))
        self.local, self._runtime = _Local(), cupy().cuda.runtime
        self.default_stream = Stream(cupy().cuda.Stream.null, self.usage)
        self._streams = {self.default_stream.handle: self.default_stream}
        self._rings: dict[tuple[int, int], Stream] = {}
        self._turns: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
        self._used = {self.default_stream}  # Those that a program has made current.
        self._chosen: dict[int, Stream] = {}  # By thread.
        self.after_waiting: list[Callable[[], None]] = [self.in_flight.release]
        """These run whenever the host has waited for this GPU."""

    @functools.cached_property
    def device(self) -> Device:
        return usable_device(Device("cuda", self.index))

    @functools.cached_property
    def facts(self) -> Facts:
        known = self._runtime.getDeviceProperties(self.index)
        return Facts((known["major"], known["minor"]), known["multiProcessorCount"])

    # Streams

    def enter(self) -> Stream:
        """Make this GPU the driver's current one in this thread, and give the thread's stream."""
        stream = self.local.stream
        if stream is None or self._runtime.getDevice() != self.index:
            self._runtime.setDevice(self.index)
            stream = self.local.stream = stream or self.default_stream
            self._chosen[threading.get_ident()] = stream
        return stream

    def _adopt(self, native: Any) -> Stream:
        return self._streams.setdefault(native.ptr, Stream(native, self.usage))

    def side_stream(self, priority: int) -> Stream:
        """The next one of a ring, so that a program which makes many has few pools."""
        key = priority, next(self._turns[priority]) % _STREAMS_PER_PRIORITY
        if key not in self._rings:
            self.enter()
            self._rings[key] = self._adopt(cupy().cuda.Stream(non_blocking=True, priority=priority))
        return self._rings[key]

    def external_stream(self, handle: int) -> Stream:
        self.enter()
        foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        return self._streams.get(handle) or self._adopt(cupy().cuda.Stream.from_external(foreign))

    def use(self, stream: Stream) -> None:
        """Send this thread's work to a stream."""
        self.enter()
        if len(self._used) == 1 and stream not in self._used:
            self.default_stream.native.synchronize()  # For blocking copies: see `from_host`.
            engine.guards.append(self._exclusive)
        self._used.add(stream)
        if modes.capture is not None:
            modes.capture.work.enlist(stream)
        self.local.stream = self._chosen[threading.get_ident()] = stream

    def equip(self, stream: Stream) -> None:
        """Give a stream the libraries' handles that others have, which a capture cannot make."""
        for other in list(self._used):
            stream.take_resources_like(other)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Order a block's work after what the program's other streams have, and before their next.

        A backward pass and a change of a private layout need it, since they use and free memory
        where the program cannot see that.
        """
        stream = self.enter()
        others = [x for x in list(self._used) if x is not stream]
        if others and any(x.handle and x.native.is_capturing() for x in (stream, *others)):
            others = []
        for other in others:
            stream.wait_for(other)
        try:
            yield
        finally:
            self.enter()
            for other in others:
                other.wait_for(stream)

    def waited(self) -> None:
        self.enter()
        for check in self.after_waiting:
            check()

    def synchronize(self) -> None:
        refuse_capture("a wait for the GPU")
        flush("the program waits for the GPU")
        self.enter()
        self._runtime.deviceSynchronize()
        self.waited()

    # Kernels

    def fuses(self, primitive: Primitive[Any]) -> bool:
        return settings.jit and primitive in BUILDERS

    def transfers(self, call: Call) -> dict[int, Device]:
        """The CPU tensors that go along to a GPU: 0-d ones, and `*indices` into its tensor."""
        specs, names = call.operands, call.primitive.operand_names
        gpu = next((x.device for x in specs if x and x.device._backend is self), None)
        if gpu is None:
            return {}
        takes_indices = call.primitive.is_variadic and names[-1] == "indices"
        first_index = len(names) - 1 if takes_indices and specs[0].device is gpu else len(specs)
        return {
            i: gpu
            for i, x in enumerate(specs)
            if x and x.device is CPU and not x.is_number and (not x.ndim or i >= first_index)
        }

    def bind(self, call: Call) -> Kernel:
        if any(x.dtype.is_floating_point and x.dtype.itemsize == 1 for x in call.results):
            raise NotImplementedError(
                f"float8 tensors cannot be on {call.out.device}; convert with .to()"
            )
        if call.primitive is transfer_p:
            source, waits = call.operands[0].device._backend, not call.attrs.get("non_blocking")
            return lambda array: self.from_host(source.to_host(array), waits)
        for binder in call.primitive.binders.get("device", ()):  # A kernel of `DeviceArray`s.
            return binder(call)  # type: ignore[return-value]
        fallback = functools.partial(super().bind, call)
        return BuiltKernel(self, call, fallback) if builders_of(call) else fallback()

    def specialize(
        self, call: Call, operands: Sequence[Any], results: Sequence[ArrayLayout], writes: bool
    ) -> Callable[..., Any]:
        given = [*operands, *results] if writes else operands
        kernel: Any = call.kernel

        def general(*words: Any) -> Any:
            rest = iter(words)
            arrays = [
                self.window(next(rest), x.shape, x.dtype, next(rest), x.strides)
                if type(x) is ArrayLayout
                else next(rest)
                for x in given
            ]
            if writes:
                count = len(operands)
                return QUIET.copy().run(kernel, *arrays[:count], into=arrays[count:])
            made = QUIET.copy().run(kernel, *arrays)
            if call.single:
                return self._conformed(made, results[0])
            return [*map(self._conformed, made, results)]

        commands = type(kernel) is BuiltKernel and kernel.commands_for(aligned_signature(given))
        if not commands:
            return general
        made = [tuple(n * x.dtype.itemsize for n in x.strides) for x in commands.results]
        if not writes and made != [x.strides for x in results]:
            return general
        return launcher_for(commands, call.single, general)

    def specialize_many(
        self, rows: Sequence[Row], operands: Sequence[Any]
    ) -> Callable[..., Any] | None:
        if not settings.jit:
            return None
        self.enter()
        commands = CommandList(self, operands_of(tuple(map(signature_entry, operands))))
        try:
            build_rows(commands, rows)
        except Unsupported:
            return None
        return launcher_for(commands, False, None)

    def _conformed(self, value: Any, layout: ArrayLayout) -> DeviceArray:
        array = self.asarray(value, layout.dtype)
        if array.strides == layout.strides:
            return array
        self.copy(result := self.empty(*layout), array)
        return result

    # CuPy's arrays

    def own(self, x: Any) -> Any:
        """CuPy's array as a `DeviceArray` over the same memory, also in a list. All else stays."""
        if (cls := type(x)) is DeviceArray or not isinstance(x, cupy().ndarray):
            return cls(map(self.own, x)) if cls in (list, tuple) else x
        return DeviceArray(x.data.ptr, x.shape, x.dtype, x.strides, x)

    def run(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a function of CuPy's arrays, on this thread's stream and with its memory."""
        with self.enter().native, cupy().cuda.using_allocator(self._allocate_for_cupy):
            named = {name: as_cupy(x, self.index) for name, x in keywords.items()}
            return self.own(function(*as_cupy(arguments, self.index), **named))

    def running(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            refuse_capture("an operator that has no kernel of its own for these operands")
            return self.run(function, *arguments, **keywords)

        return run

    def _allocate_for_cupy(self, nbytes: int) -> Any:
        cuda, array = cupy().cuda, self.empty((nbytes,), _BYTE)
        return cuda.MemoryPointer(cuda.UnownedMemory(array.address, nbytes, array, self.index), 0)

    # Graphs

    costs = Costs(bandwidth=40, launch=4_000, run=40_000)

    @contextlib.contextmanager
    def acting_for(self, thread: int) -> Iterator[None]:
        own = self.enter()
        self.local.stream = self._chosen.get(thread, self.default_stream)
        try:
            yield
        finally:
            self.local.stream = own

    def defers(self, call: Call) -> bool:
        return _lazy.module("rillflow._backends.cuda.graph.binding").is_generated(call)

    def choices(self) -> Hashable:
        return settings.matmul_precision, settings.full_precision_sums, gpu_switches.convolutions

    def graph_passes(self) -> GraphPasses:
        return _lazy.module("rillflow._backends.cuda.graph.passes").graph_passes()

    def executable(self, program: Any, workspace: dict[Backend, Any] | None) -> Any:
        if not settings.jit:
            return None
        executor = _lazy.module("rillflow._backends.cuda.graph.executor")
        arena = None if workspace is None else workspace.setdefault(self, executor.Arena())
        return executor.GpuExecutable(self, program, arena)

    # Memory

    def empty(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> DeviceArray:
        if strides is None:
            strides = tuple(dtype.itemsize * n for n in dense_strides(shape, range(len(shape))))
        if not (nbytes := math.prod(shape) * dtype.itemsize):
            return DeviceArray(0, shape, dtype, strides)
        return self.enter().pool.array(nbytes, shape, dtype, strides)

    def asarray(self, value: Any, dtype: np.dtype) -> DeviceArray:
        if value.dtype == dtype:
            return self.own(value)
        return self.run(lambda x: x.astype(dtype), value)

    def window(
        self, array: Array, shape: Shape, dtype: np.dtype, offset: int, strides: Shape
    ) -> DeviceArray:
        return DeviceArray(self.own(array).address + offset, shape, dtype, strides, array)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def _copier(self, signature: Signature) -> Callable[..., Any]:
        self.enter()
        commands = CommandList(self, operands := operands_of(signature))
        assign(commands, *operands)
        return launcher_for(commands, True, None)

    def copy(self, destination: Array, source: Array) -> None:
        target, source = self.own(destination), self.own(source)
        if not settings.jit:
            self.run(lambda x, y: x.__setitem__(..., y), target, source)
        elif 0 not in target.shape:
            self._copier((signature_entry(target), signature_entry(source)))(target, 0, source, 0)

    def relocated(self, array: Array, strides: Shape) -> DeviceArray:
        """It comes from the array's own pool, since its users order themselves by that stream."""
        if not array.nbytes:
            return self.empty(array.shape, array.dtype, strides)
        with self._exclusive():
            pools = (x.pool for x in list(self._used) if modes.capture is None)
            pool = next((x for x in pools if x.owns(array)), self.enter().pool)
            self.copy(result := pool.array(array.nbytes, array.shape, array.dtype, strides), array)
        return result

    def clone(self, array: Array) -> DeviceArray:
        result = self.empty(array.shape, array.dtype, _dense_like(array, array.itemsize))
        self.copy(result, array)
        return result

    def address(self, array: DeviceArray) -> int:
        return array.address

    def is_writable(self, array: DeviceArray) -> bool:
        return not (type(array.base) is Foreign and array.base.is_read_only)

    def may_overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        return bool(a.nbytes and b.nbytes) and a.address < b.end and b.address < a.end

    def to_host(self, array: Array) -> np.ndarray:
        refuse_capture("a copy to the host, which waits for the GPU")
        x, stream = self.own(array), self.enter()
        if not is_dense(x.shape, x.strides, x.itemsize):
            x = self.clone(x)
        result = np.ndarray(x.shape, x.dtype, strides=x.strides if x.nbytes else None)
        if x.nbytes:
            down = self._runtime.memcpyDeviceToHost
            self._runtime.memcpyAsync(result.ctypes.data, x.address, x.nbytes, down, stream.handle)
            stream.native.synchronize()
            self.waited()
        return result

    def from_host(self, array: np.ndarray, waits: bool = True) -> DeviceArray:
        """The driver has read pageable memory when its call returns.

        So a copy from there `waits` only if another stream may read its result.
        """
        x, stream = np.asarray(array), self.enter()
        if not is_dense(x.shape, x.strides, x.itemsize):
            x = x.copy("K")
        result = self.empty(x.shape, x.dtype, x.strides)
        if x.nbytes:
            source, up = x.ctypes.data, self._runtime.memcpyHostToDevice
            is_pinned = self._runtime.pointerGetAttributes(source).type
            if waits or not is_pinned:
                refuse_capture("a copy from the host, unless it is pinned and non_blocking")
            self._runtime.memcpyAsync(result.address, source, x.nbytes, up, stream.handle)
            if waits:
                if is_pinned or len(self._used) > 1:
                    stream.native.synchronize()
            elif modes.capture is not None:
                modes.capture.work.kept.append(x)
            elif is_pinned:
                self.in_flight.hold(x, stream)
        return result

    def record_stream(self, storage: Any, stream: Any) -> None:
        if storage.is_private:
            storage.rewrite()
        self.enter()
        self.in_flight.share(storage, stream._queue)

    def pinned(self, shape: Shape, dtype: np.dtype, strides: Shape, nbytes: int) -> np.ndarray:
        pointer = self.run(cupy().cuda.alloc_pinned_memory, max(nbytes, 1))
        pages: Any = _PinnedPages.from_address(pointer.ptr)
        pages.owner = pointer
        return np.ndarray(shape, dtype, pages, 0, strides)


class _PinnedPages(ctypes.Array):
    """A buffer that keeps its `owner` alive. Its declared length covers any block."""

    _type_, _length_ = ctypes.c_char, 2**62
    is_pinned = True
