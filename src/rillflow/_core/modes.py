"""Switches that change how operators run: modes for each thread, settings for the process."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast

import numpy as np

from rillflow._core import dialect
from rillflow._core.dtype import DType, float32

if TYPE_CHECKING:
    from rillflow._core.autograd.engine import BackwardPass
    from rillflow._core.autograd.graph import Node
    from rillflow._core.batching import Batch
    from rillflow._core.device import Device
    from rillflow._core.dispatch.autocast import Precisions
    from rillflow._core.dispatch.tracer import Tracer
    from rillflow._core.duals import Level

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")


_keys: dict[tuple[Any, ...], int] = {(None, False, None, None): 0}
_next_key = itertools.count(2, 2).__next__  # The lowest bit is for `grad`.
_WATCHERS = frozenset(
    (
        "anomaly",
        "capture",
        "function_modes",
        "observed",
        "observers",
        "on_record",
        "saved_hooks",
        "tracer",
    )
)


class _Modes(threading.local):
    key: int | None = 1
    """Stands for the modes that composites read. It is None while a mode must see every call."""
    grad = True
    inference = False
    devices: tuple[Device, ...] = ()
    autocast: Precisions | None = None
    """The low precisions, while autocast is on and no operator is running."""
    anomaly = False
    anomaly_checks_nan = True
    on_record: Callable[[Node], None] | None = None
    """What sees each new node."""
    notes_origins = False
    """Whether `anomaly` or `on_record` was ever set, so that recording tests one flag."""
    saved_hooks: tuple[Callable[[Any], Any], Callable[[Any], Any]] | None = None
    """What packs a tensor that is saved for backward, and what unpacks it."""
    backward: BackwardPass | None = None
    """The innermost pass that is running."""
    batches: tuple[Batch, ...] = ()
    """Those of the running `vmap`s, innermost last."""
    levels: tuple[Level, ...] = ()
    """The forward derivatives that are being taken, innermost last."""
    forward_ad = True
    """Whether results get tangents."""
    tracer: Tracer | None = None
    """What records this thread's primitive calls, while their kernels are not to run."""
    planner: Any = None
    """What chooses the shardings of global tensors, under automatic parallelism."""
    queue: Queue | None = None
    """Where this thread's kernels wait to run together, while `compile` defers them."""
    capture: Any = None
    """What a `CUDAGraph` is recording, while this thread's work on a GPU is captured."""
    on_graph_break: Callable[..., None] | None = None
    """What is told before Python or another rank gets a tensor's values."""
    function_modes: tuple[Any, ...] = ()
    """The active `TorchFunctionMode`s, innermost last."""
    observers: tuple[Callable[[str, Sequence[Any], Any], None], ...] = ()
    """What is told the name, operands and result of each primitive that runs on plain tensors."""
    observed: list[Any] | None = None
    """While a plan is made, the calls that ran and their results' layouts."""

    def __setattr__(self, name: str, value: Any) -> None:
        self._update({name: value})

    def _update(self, changes: dict[str, Any]) -> None:
        state = self.__dict__
        state.update(changes)
        if not _WATCHERS.isdisjoint(state):
            for name in _WATCHERS.intersection(state):
                if state[name] not in (None, False, ()):
                    state["key"] = None
                    return
                del state[name]
        device = (
            (type(state["devices"][-1]), state["devices"][-1]) if state.get("devices") else None
        )
        read = state.get("autocast"), bool(state.get("batches")), device, state.get("queue")
        key = _keys[read] if read in _keys else _keys.setdefault(read, _next_key())
        state["key"] = key | bool(state.get("grad", True))

    def _set_grad(self, grad: bool, inference: bool) -> None:
        state, key = self.__dict__, self.key
        state["grad"], state["inference"] = grad, inference
        state["key"] = key if key is None else key & ~1 | grad


class Queue(Protocol):
    def flush(self, reason: str) -> None:
        """Run the kernels that wait."""


class Profiler(Protocol):
    def timed(
        self, name: str, inputs: Sequence[Any], run: Callable[[], R], allocates: bool = False
    ) -> R:
        """The result of `run`, which becomes an event."""


class Settings:
    """Change these through `configure`, since cached calls and plans depend on them."""

    default_dtype: DType = float32
    jit: bool = os.environ.get("RILLFLOW_JIT") != "0"
    private_layout: bool = os.environ.get("RILLFLOW_PRIVATE_LAYOUT") != "0"
    winograd: bool = os.environ.get("RILLFLOW_WINOGRAD") != "0"
    deterministic: bool = False
    """Whether `use_deterministic_algorithms` is on."""
    matmul_precision: str = "highest"
    """Any other lets a GPU's float32 products use TF32."""
    full_precision_sums: frozenset[DType] = frozenset()
    """The half-precision dtypes whose products on a GPU may not round a partial sum."""
    profiler: Profiler | None = None
    """Sees every primitive and node. Set it with `plans.set_profiler`."""
    plans: bool = os.environ.get("RILLFLOW_PLANS") != "0"
    plan_after: int = 4
    """How many calls with one key run without a plan, at least."""
    tune_small: bool = False
    """Use tuned kernels even where NumPy's are quicker. For tests."""


class _Caches:
    """The caches of what was worked out under the process's settings."""

    def __init__(self) -> None:
        self.era = 0
        self._clearers: list[Callable[[], None]] = []

    def register(self, clear: Callable[[], None]) -> Callable[[], None]:
        self._clearers.append(clear)
        return clear

    def clear(self) -> None:
        self.era += 1
        for clear in self._clearers:
            clear()


modes = _Modes()
settings = Settings()
caches = _Caches()
dialect.on_change.append(caches.clear)


def configure(**changes: Any) -> None:
    """Change `settings`, and forget what was cached under the old ones."""
    flush("a setting changes")
    vars(settings).update(changes)
    caches.clear()


def flush(reason: str) -> None:
    """Run the kernels that this thread has deferred. Reading their results would do that too."""
    if modes.queue is not None:
        modes.queue.flush(reason)


def refuse_capture(what: str) -> None:
    if modes.capture is not None:
        raise RuntimeError(f"a CUDA graph is being captured, and cannot hold {what}")


QUIET = contextvars.Context()
"""Kernels run in a copy of this context. That silences NumPy more cheaply than `np.errstate`."""
QUIET.run(np.seterr, all="ignore")


def quietly(function: Callable[..., R], *arguments: Any) -> R:
    return QUIET.copy().run(function, *arguments)


class switched:
    """Set some of this thread's modes for the length of a block."""

    __slots__ = ("_before", "_changes")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        before: dict[str, Any] = {}
        self._before = before
        for name in self._changes:
            before[name] = getattr(modes, name)
        modes._update(self._changes)

    def __exit__(self, *exception: object) -> None:
        modes._update(self._before)


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Run a block as a new thread would, unseen by any of this one's modes."""
    state = vars(modes)
    before = state.copy()
    try:
        state.clear()
        yield
    finally:
        state.clear()
        state.update(before)


def within(context: Callable[[], Any], function: F) -> F:
    """The function, with each call or each step of its generator in a new context."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        resume, message = inner.send, None
        while True:
            try:
                with context():
                    item = resume(message)
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = inner.send, (yield item)
            except BaseException as error:
                resume, message = inner.throw, error

    wrapper = generate if inspect.isgeneratorfunction(function) else call
    return cast(F, functools.wraps(function)(wrapper))


class _GradMode:
    """A context manager that also decorates functions and generators."""

    _grad: bool
    _inference: bool | None = None
    _outer: list[tuple[bool, bool]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if args and callable(args[0]):  # Used as a decorator without parentheses.
            return cls()(args[0])
        self = object.__new__(cls)
        self._outer = []
        return self

    def __enter__(self) -> None:
        self._outer.append((modes.grad, modes.inference))
        modes._set_grad(self._grad, modes.inference if self._inference is None else self._inference)

    def __exit__(self, *exception: object) -> None:
        modes._set_grad(*self._outer.pop())

    def _fresh(self) -> _GradMode:
        """A copy for one call, as calls may overlap across threads."""
        copy = _GradMode()
        copy._grad, copy._inference = self._grad, self._inference
        return copy

    def __call__(self, function: F) -> F:
        return within(self._fresh, function)


class no_grad(_GradMode):
    """Record no gradients in this thread.

    >>> x = flow.ones(2, requires_grad=True)
    >>> with flow.no_grad():
    ...     (x * 2).requires_grad
    False
    """

    _grad = False


class enable_grad(_GradMode):
    """Record gradients in this thread, even inside `no_grad`."""

    _grad = True


class set_grad_enabled(_GradMode):
    """Turn gradient recording on or off: at once when called, and for a block under `with`."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"set_grad_enabled: mode must be True or False, not {mode!r}")
        self._grad = mode
        self._before_call: bool | None = modes.grad
        modes._set_grad(mode, modes.inference)

    def _undo_call(self) -> None:
        if self._before_call is not None:
            modes._set_grad(self._before_call, modes.inference)
            self._before_call = None

    def __enter__(self) -> None:
        self._undo_call()
        super().__enter__()

    def __call__(self, function: F) -> F:
        self._undo_call()
        return super().__call__(function)


class inference_mode(_GradMode):
    """Like `no_grad`. Its tensors are ordinary ones, which later code may use freely."""

    def __init__(self, mode: bool = True) -> None:
        self._grad, self._inference = not mode, bool(mode)


def is_grad_enabled() -> bool:
    """Whether this thread records gradients."""
    return modes.grad


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return modes.inference
