"""Streams, whose work may overlap, and events, which mark places in them."""

from __future__ import annotations

from typing import Any, Self

from rillflow._backends.cuda import runtime
from rillflow._core.annotations import Device, DeviceLike
from rillflow._core.checks import as_int, describe
from rillflow._core.modes import flush, refuse_capture
from rillflow.cuda._devices import chosen_gpu, device, set_device

_REASON = "streams or events are used"


def _check(caller: str, name: str, value: Any, cls: type) -> None:
    if not isinstance(value, cls):
        raise TypeError(f"{caller}: {name} must be a cuda.{cls.__name__}, got {describe(value)}")


class Stream:
    """A queue of work on one GPU. A lower `priority` goes first. Use it as a `with` block.

    Streams come from a ring of 32 for each priority. A tensor's memory belongs to the stream that
    made it; if another uses it, say so with `Tensor.record_stream`.
    """

    __module__ = "rillflow.cuda"

    def __init__(self, device: DeviceLike | None = None, priority: int = 0) -> None:
        backend = chosen_gpu("Stream", device)._backend
        self._take(backend, backend.side_stream(min(as_int("priority", priority), 0)))

    def _take(self, backend: Any, queue: Any) -> Self:
        self._backend, self._queue, self._blocks = backend, queue, list[StreamContext]()
        return self

    @property
    def device(self) -> Device:
        """Its GPU."""
        return self._backend.device

    @property
    def device_index(self) -> int:
        """Its GPU's number."""
        return self._backend.index

    @property
    def priority(self) -> int:
        """The priority that the driver gave it."""
        return self._native().priority

    @property
    def cuda_stream(self) -> int:
        """The driver's handle, for other libraries."""
        return self._queue.handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._queue is self._queue

    def __hash__(self) -> int:
        return hash(self._queue)

    def __repr__(self) -> str:
        return f"<cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> Self:
        self._blocks.append(StreamContext(self))
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().__exit__()

    def _native(self) -> Any:
        flush(_REASON)
        self._backend.enter()
        return self._queue.native

    def query(self) -> bool:
        """Whether all its work is done."""
        refuse_capture("a query of a stream")
        return self._native().done

    def synchronize(self) -> None:
        """Wait for its work."""
        refuse_capture("a wait for a stream")
        self._native().synchronize()
        self._backend.waited()

    def record_event(self, event: Event | None = None) -> Event:
        """Mark the present end of its work with an event, by default a new one."""
        event = Event() if event is None else event
        _check("record_event", "event", event, Event)
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """Have its later work wait for an event. The program does not wait."""
        _check("wait_event", "event", event, Event)
        if event._native is not None:
            self._native().wait_event(event._native)

    def wait_stream(self, stream: Stream) -> None:
        """Have its later work wait for what another stream has now."""
        _check("wait_stream", "stream", stream, Stream)
        self.wait_event(stream.record_event())


class ExternalStream(Stream):
    """Another library's stream, by the driver's handle. It must outlive its use here."""

    __module__ = "rillflow.cuda"

    def __init__(self, stream_ptr: int, device: DeviceLike | None = None) -> None:
        backend = chosen_gpu("ExternalStream", device)._backend
        self._take(backend, backend.external_stream(as_int("stream_ptr", stream_ptr)))


class Event:
    """A place in a stream, to wait for or to time. With `blocking`, a wait sleeps."""

    __module__ = "rillflow.cuda"

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("Event: events cannot be shared between processes")
        self._is_timed, self._sleeps = bool(enable_timing), bool(blocking)
        self._native: Any = None
        self._backend: Any = None

    @property
    def device(self) -> Device | None:
        """The GPU that it was recorded on."""
        return self._backend and self._backend.device

    @property
    def cuda_event(self) -> int:
        """The driver's handle, or 0 before it is recorded."""
        return 0 if self._native is None else self._native.ptr

    def record(self, stream: Stream | None = None) -> None:
        """Mark the present end of a stream, by default the current one."""
        stream = current_stream() if stream is None else stream
        _check("Event.record", "stream", stream, Stream)
        if self._backend not in (None, stream._backend):
            raise RuntimeError(f"Event.record: it belongs to {self.device}, not {stream.device}")
        native = stream._native()
        if self._native is None:
            self._native = runtime.cupy().cuda.Event(self._sleeps, not self._is_timed)
            self._backend = stream._backend
        native.record(self._native)

    def wait(self, stream: Stream | None = None) -> None:
        """Have a stream's later work wait for it."""
        (current_stream() if stream is None else stream).wait_event(self)

    def query(self) -> bool:
        """Whether the work before it is done."""
        refuse_capture("a query of an event")
        return self._native is None or self._native.done

    def synchronize(self) -> None:
        """Wait for the work before it."""
        refuse_capture("a wait for an event")
        if self._native is not None:
            self._native.synchronize()
            self._backend.waited()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to another."""
        _check("elapsed_time", "end_event", end_event, Event)
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("elapsed_time: both events need enable_timing=True")
        if self._native is None or end_event._native is None:
            raise ValueError("elapsed_time: both events must have been recorded")
        if not (self.query() and end_event.query()):
            raise RuntimeError(
                "elapsed_time: the GPU has not reached both events; synchronize first"
            )
        return runtime.cupy().cuda.get_elapsed_time(self._native, end_event._native)


def current_stream(device: DeviceLike | None = None) -> Stream:
    """The stream that this thread's work on a GPU goes to."""
    backend = chosen_gpu("current_stream", device)._backend
    return object.__new__(Stream)._take(backend, backend.enter())


def default_stream(device: DeviceLike | None = None) -> Stream:
    """The stream that every thread starts with."""
    backend = chosen_gpu("default_stream", device)._backend
    return object.__new__(Stream)._take(backend, backend.default_stream)


def set_stream(stream: Stream | None) -> None:
    """Send this thread's work to a stream, and make its GPU the current one."""
    if stream is not None:
        _check("set_stream", "stream", stream, Stream)
        flush(_REASON)
        stream._backend.use(stream._queue)
        set_device(stream.device)


class StreamContext:
    """A block whose work goes to a stream. None changes nothing."""

    __module__ = "rillflow.cuda"

    def __init__(self, stream: Stream | None) -> None:
        if stream is not None:
            _check("stream", "stream", stream, Stream)
        self.stream, self._outer = stream, list[tuple[Stream, device]]()

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), device(self.stream.device)))
            self._outer[-1][1].__enter__()
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            outer, block = self._outer.pop()
            set_stream(outer)
            block.__exit__()


def stream(stream: Stream | None) -> StreamContext:
    """A block whose work goes to a stream."""
    return StreamContext(stream)
