"""Capturing a block of eager code as a CUDA graph, and replaying it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from pathlib import Path
from typing import Any

from rillflow import _lazy
from rillflow._core.checks import check_choice, describe
from rillflow._core.modes import flush, modes, refuse_capture, switched
from rillflow._core.symbolic import SymbolicScalar
from rillflow._core.tensor import Tensor
from rillflow._ops.random.generator import Generator
from rillflow.cuda._streams import Stream, StreamContext, current_stream

_numbers = itertools.count(1)


class _Pools(dict[Any, Any]):
    """A private pool for each stream. The graphs that share them keep them alive."""


_pools: weakref.WeakValueDictionary[tuple[int, int], _Pools] = weakref.WeakValueDictionary()


def graph_pool_handle() -> tuple[int, int]:
    """A token with which graphs share memory. Replay them in the order of their capture."""
    return 0, next(_numbers)


def is_current_stream_capturing() -> bool:
    """Whether this thread's work is being captured by a `CUDAGraph`."""
    return modes.capture is not None


class _Recording:
    """What is in `modes.capture`. Its tracer follows the generators, and nothing else."""

    def __init__(self, work: Any) -> None:
        self.work, self.draws = work, _lazy.module("rillflow._transforms.tracing").GraphTracer()
        self.counts: dict[Tensor, int] = {}

    def count(self, counter: Tensor) -> SymbolicScalar:
        """A counter's next value. Each replay advances it, and the capture does not."""
        steps = self.counts[counter] = self.counts.get(counter, 0) + 1
        return self.draws.tape.apply(_Reader(counter)) + float(steps)


class _Reader:
    def __init__(self, counter: Tensor) -> None:
        self._counter = counter

    def __call__(self) -> float:
        return self._counter._array().item()


class CUDAGraph:
    """The GPU's work in a block of code, which can be run again with no Python. See `graph`.

    A replay uses the same memory, so copy new data into the tensors that the block read. Python
    numbers stay as they were, but each replay draws fresh random numbers, and advances the
    optimizers' counts of steps. `keep_graph` is a hint that does nothing.
    """

    __module__ = "rillflow.cuda"

    def __init__(self, keep_graph: bool = False) -> None:
        self._recording: _Recording | None = None
        self._written: list[Any] | None = None  # Weak references, once the capture has ended.

    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global"
    ) -> None:
        """Capture this thread's work from here on, instead of running it.

        The current stream must not be the default one. Other threads may go on using the GPU,
        whatever `capture_error_mode` says, but must not wait for all of it.
        """
        choices = "global", "thread_local", "relaxed"
        check_choice("capture_begin: capture_error_mode", capture_error_mode, choices)
        if pool is not None and not (
            isinstance(pool, tuple) and list(map(type, pool)) == [int] * 2
        ):
            raise TypeError(
                f"capture_begin: pool must come from graph_pool_handle(), not be {describe(pool)}"
            )
        refuse_capture("another capture")
        if self._recording is not None:
            raise RuntimeError("capture_begin: this graph has a capture already; reset() it first")
        if modes.tracer is not None or modes.queue is not None:
            raise RuntimeError("capture_begin: a graph or a compiled function cannot capture")
        if not (stream := current_stream()).cuda_stream:
            raise RuntimeError("capture_begin: the default stream cannot be captured; use a Stream")
        self._handle = pool or graph_pool_handle()
        pools = _pools.setdefault(self._handle, _Pools())
        work = _lazy.module("rillflow._backends.cuda.capture").Capture(stream._backend, pools)
        self._recording = modes.capture = _Recording(work)

    def capture_end(self) -> None:
        """End the capture, on the stream that began it. If that fails, the graph is reset."""
        recording = self._recording
        if recording is None or modes.capture is not recording:
            raise RuntimeError("capture_end: this thread is not capturing this graph")
        if recording.work.backend.enter() is not recording.work.stream:
            raise RuntimeError("capture_end: the current stream must be the one that began it")
        self._recording = modes.capture = None
        self._written = list(map(weakref.ref, recording.work.end()))
        self._recording = recording

    def _captured(self, caller: str) -> _Recording:
        if self._recording is None or self._written is None:
            raise RuntimeError(f"{caller}: the graph has no finished capture")
        return self._recording

    def replay(self) -> None:
        """Queue the captured work on the current stream."""
        recording = self._captured("replay")
        refuse_capture("a replay")
        flush("a CUDA graph is replayed")
        if (numbers := recording.draws.tape.play()) is None:
            raise RuntimeError(
                "replay: the captured code branched on a count of steps, and would now go the other"
                " way; capture it again"
            )
        recording.work.replay(numbers)
        with switched(grad=False, queue=None):
            for counter, steps in recording.counts.items():
                counter.add_(steps)
        for reference in self._written or ():
            if (storage := reference()) is not None:
                storage.writes += 1

    def reset(self) -> None:
        """Drop the capture, and its hold on its pool, which `empty_cache` can then free."""
        if self._recording is not None and self._written is None:
            raise RuntimeError("reset: the capture must end first")
        self._recording = self._written = None

    def pool(self) -> tuple[int, int]:
        """The token of its memory, for another graph to share."""
        self._captured("pool")
        return self._handle

    def register_generator_state(self, generator: Generator) -> None:
        """Does nothing: every generator that the capture draws from gives fresh numbers."""

    def enable_debug_mode(self) -> None:
        """Does nothing: `debug_dump` always works."""

    def debug_dump(self, debug_path: str) -> None:
        """Write its nodes and edges to a file, in Graphviz's format."""
        Path(debug_path).write_text(self._captured("debug_dump").work.graph.debug_dot_str())


@functools.cache
def _capturing_stream(device: Any) -> Stream:
    return Stream(device)


class graph:
    """A block whose work on the GPU is captured in `cuda_graph`, and does not run.

    Run the code a few times first, so that optimizers have their state. Waiting for the GPU, as
    `item()` does, is an error in the block. Tensors that it makes lie in a private `pool`.
    """

    __module__ = "rillflow.cuda"

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: tuple[int, int] | None = None,
        stream: Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        if not isinstance(cuda_graph, CUDAGraph):
            raise TypeError(f"graph: cuda_graph must be a CUDAGraph, not {describe(cuda_graph)}")
        self.cuda_graph, self._options = cuda_graph, (pool, capture_error_mode)
        self.capture_stream = stream or _capturing_stream(current_stream().device)
        self._block = StreamContext(self.capture_stream)

    def __enter__(self) -> None:
        refuse_capture("another capture")
        self.capture_stream._backend.synchronize()
        self.capture_stream._backend.usage.release_idle()  # A private pool cannot reuse it.
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._block)
            self.cuda_graph.capture_begin(*self._options)
            stack.pop_all()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            with contextlib.suppress(*[RuntimeError] * (kind is not None)):
                self.cuda_graph.capture_end()
            if kind is not None:
                self.cuda_graph.reset()
        finally:
            self._block.__exit__()
