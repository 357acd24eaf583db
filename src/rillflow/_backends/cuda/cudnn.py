"""cuDNN's graphs as commands, through NVIDIA's front end.

A *definition* is `define(graph, *tensors, **options)`, which adds operations to one of the front
end's graphs and gives their results. A `Plan` is a definition with an engine for some layouts.
Equal calls share one, on any stream of their GPU.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import itertools
import logging
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rillflow import _system
from rillflow._backends.cuda import runtime
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._core.dtype import DType, bfloat16, float16, float32, float64, int32, int64
from rillflow._core.spec import Shape

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend
    from rillflow._backends.cuda.streams import Stream

DATA_TYPES = {
    float16: "HALF", bfloat16: "BFLOAT16", float32: "FLOAT", float64: "DOUBLE",
    int32: "INT32", int64: "INT64",
}  # fmt: skip
HEURISTICS = "A", "FALLBACK"

_OLDEST = 91800
_EXTENSION = "cudnn._compiled_module"
_TIMED_RUNS = 3
_SIGNS_OF_DAMAGE = "PREREQUISITE_MISSING", "No valid execution plans built", "Multiple libcudart"
"""Refusals that come of the installation, such as one without NVRTC, and not of the problem."""
_BYTE = np.dtype("u1")

_loading = _system.fork_safe_lock()
_log = logging.getLogger("rillflow.cudnn")


def _extension() -> Any:
    """The front end's compiled part alone, since its package would import PyTorch."""
    if _EXTENSION in sys.modules:
        return sys.modules[_EXTENSION]
    package = PathFinder.find_spec("cudnn")
    folders = [*((package and package.submodule_search_locations) or ())]
    spec = PathFinder.find_spec(_EXTENSION, [*folders, *(f"{x}/Release" for x in folders)])
    if spec is None or spec.loader is None:
        raise ImportError("nvidia-cudnn-frontend is not installed")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@functools.cache
def _loaded() -> Any:
    try:
        extension, library = _extension(), runtime.library("cudnn")
    except (ImportError, OSError, RuntimeError) as error:
        _log.info("cuDNN cannot be loaded: %s", error)
        return None
    for name in "cudart", "nvrtc", "cublasLt":  # cuDNN opens these by name, wherever they lie.
        with contextlib.suppress(OSError, RuntimeError):
            runtime.library(name)
    extension._set_dlhandle_cudnn(library._handle)
    if extension.backend_version() < _OLDEST:
        _log.info("cuDNN %s is older than %s", extension.backend_version(), _OLDEST)
        return None
    return extension


def front_end() -> Any:
    """The front end, or None if it or cuDNN is missing."""
    with _loading:
        return _loaded()


def call_as_package(method: Callable[..., Any], **arguments: Any) -> Any:
    """Call a method that imports the package `cudnn`, for a class that the compiled part has too.

    That part stands in `sys.modules` meanwhile. Every step is C that keeps the GIL, with no
    bytecode in between, so no other thread sees it there.
    """
    library, modules, names, before = front_end(), sys.modules, ["cudnn"], dict[str, Any]()
    present = zip(filter(modules.__contains__, names), map(modules.get, names), strict=False)
    steps = [
        functools.partial(before.update, present),
        functools.partial(modules.__setitem__, "cudnn", library),
        functools.partial(method, **arguments),
        functools.partial(modules.pop, "cudnn"),
        functools.partial(modules.update, before),
    ]
    try:
        return [*map(operator.call, steps)][2]
    finally:
        if modules.get("cudnn") is library:
            del modules["cudnn"]
            modules.update(before)


_spare_handles: dict[int, list[int]] = collections.defaultdict(list)
"""By GPU: those of dead streams, or else one for a stream whose first call is in a capture.

Making or destroying a handle waits for the GPU, which a capture does not allow.
"""


def _handle(stream: Stream) -> int:
    spare = _spare_handles[stream.gpu]
    try:
        handle = spare.pop()
    except IndexError:
        handle = front_end().create_handle()
    if not spare and not stream.native.is_capturing():
        spare.append(front_end().create_handle())
    front_end().set_stream(handle, stream.handle)
    weakref.finalize(stream, spare.append, handle)
    return handle


class Layout(NamedTuple):
    """A tensor at a multiple of 16 bytes."""

    shape: Shape
    strides: Shape
    dtype: DType

    @classmethod
    def of(cls, x: Buffer) -> Layout:
        return cls(x.shape, x.strides, x.dtype)

    @property
    def nbytes(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


class Problem(NamedTuple):
    define: Callable[..., Sequence[Any]]
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]
    options: tuple[tuple[str, Any], ...]
    barred: tuple[str, ...] = ()
    """The numerical notes that its engine must not have."""
    most_workspace: int = 2**62
    timed_engines: int | None = None

    def graph(self, library: Any, heuristic: str, **settings: Any) -> Any:
        """The graph with its eligible engines. Tensors are numbered from 1, the outputs last."""
        types = {dtype: getattr(library.data_type, name) for dtype, name in DATA_TYPES.items()}
        dtype, numbers = self.outputs[0].dtype, itertools.count(1)
        wide = types[float64 if dtype is float64 else float32]
        graph = library.pygraph(
            io_data_type=types[dtype], intermediate_data_type=wide, compute_data_type=wide,
            **settings,
        )  # fmt: skip
        inputs = [
            x and graph._make_tensor([*x.shape], [*x.strides], types[x.dtype], uid=next(numbers))
            for x in self.inputs
        ]
        outputs = self.define(graph, *inputs, **dict(self.options))
        for tensor, x in zip(outputs, self.outputs, strict=True):
            tensor.set_output(True).set_dim([*x.shape]).set_stride([*x.strides])
            tensor._set_data_type(types[x.dtype]).set_uid(next(numbers))
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([getattr(library.heur_mode, heuristic)])
        graph.deselect_numeric_notes([getattr(library.numerical_note, x) for x in self.barred])
        graph.deselect_workspace_greater_than(self.most_workspace)
        graph.check_support()
        return graph


class Plan:
    """A problem on one GPU. The front end keeps the GIL, so threads may share a stream's handle."""

    def __init__(self, backend: CudaBackend, problem: Problem, heuristic: str) -> None:
        stream = backend.enter()
        graph = problem.graph(front_end(), heuristic, handle=stream.resource(_handle))
        graph.build_plans()
        self._graph, self._execute = graph, graph._execute
        if problem.timed_engines is not None and not stream.native.is_capturing():
            self._take_fastest(stream, problem)
        self._workspace_bytes = graph.get_workspace_size()

    def _engines(self) -> Iterator[int]:
        """Makes each engine that can be built the graph's current one in turn."""
        for index in range(self._graph.get_execution_plan_count()):
            try:
                self._graph.build_plan_at_index(index)
            except front_end().cudnnGraphNotSupportedError:
                continue
            yield index

    def _time(self, stream: Stream, sizes: Sequence[int]) -> float:
        """The current engine's time, on memory of its own."""
        cuda = runtime.cupy().cuda
        try:
            arrays = [stream.pool.array(n, (n,), _BYTE, (1,)) for n in sizes]
            self.run(stream, *(addresses := [x.address for x in arrays]))
        except RuntimeError:
            return math.inf
        start = stream.native.record(cuda.Event())
        for _ in range(_TIMED_RUNS):
            self.run(stream, *addresses)
        (end := stream.native.record(cuda.Event())).synchronize()
        return cuda.get_elapsed_time(start, end)

    def _take_fastest(self, stream: Stream, problem: Problem) -> None:
        sizes = [x.nbytes for x in (*problem.inputs, *problem.outputs) if x]
        times = {
            index: self._time(stream, [self._graph.get_workspace_size() or 1, *sizes])
            for index in itertools.islice(self._engines(), problem.timed_engines or None)
        }
        self._graph.build_plan_at_index(min(times, key=times.__getitem__))

    def run(self, stream: Stream, workspace: int, *addresses: int) -> None:
        self._execute(dict(enumerate(addresses, 1)), workspace, stream.resource(_handle))

    def add_to(self, commands: CommandList, *buffers: Buffer | None) -> None:
        """Run it on the problem's inputs and outputs."""
        workspace = commands.workspace(self._workspace_bytes) if self._workspace_bytes else 0
        commands.call(self.run, workspace, *filter(None, buffers))


@functools.lru_cache(maxsize=2048)
def plan_for(backend: CudaBackend, problem: Problem) -> Plan | None:
    """None if cuDNN is missing or has no engine. The logger "rillflow.cudnn" is told why."""
    if (library := front_end()) is None:
        return None
    for heuristic in HEURISTICS:
        try:
            return Plan(backend, problem, heuristic)
        except (library.cudnnGraphNotSupportedError, RuntimeError) as error:
            if "ALLOCATION_FAILED" in str(error):
                raise runtime.OutOfMemoryError(
                    f"cuda:{backend.index} is out of memory for cuDNN; try cuda.empty_cache()"
                ) from error
            is_broken = any(sign in str(error) for sign in _SIGNS_OF_DAMAGE)
            level = logging.WARNING if is_broken else logging.INFO
            _log.log(level, "cuDNN's heuristic %s refuses %s: %s", heuristic, problem, error)
    return None
