"""Starting and ending RPC, and making calls."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._comm import environment, job, world
from rillflow._comm.futures import Future
from rillflow._core.checks import as_int, as_number, check_positive, describe
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dispatch.operator import NAMESPACES
from rillflow._core.pytree import tree_map
from rillflow._core.tensor import Tensor
from rillflow.distributed._groups import _checked_url, _stated_place
from rillflow.distributed.rpc import _agent, _contexts, _gathering
from rillflow.distributed.rpc._rref import RRef
from rillflow.distributed.rpc._workers import WorkerInfo
from rillflow.distributed.rpc.constants import DEFAULT_NUM_WORKER_THREADS, UNSET_RPC_TIMEOUT
from rillflow.distributed.rpc.options import BackendType, RpcBackendOptions
from rillflow.nn.parameter import Parameter

__all__ = [
    "PyRRef", "RRef", "get_rpc_timeout", "get_worker_info", "init_rpc", "is_available", "remote",
    "rpc_async", "rpc_sync", "shutdown",
]  # fmt: skip

PyRRef = RRef
_is_current_rpc_agent_set, _all_gather = _agent.is_running, _gathering.all_gather


def _barrier(worker_names: Sequence[str]) -> None:
    _all_gather(None, worker_names)


def _require_initialized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Libraries' decorator for what needs RPC to be running."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _agent.current()
        return function(*args, **kwargs)

    return checked


def is_available() -> bool:
    """True: RPC needs nothing but sockets."""
    return True


def _checked_seconds(name: str, seconds: Any) -> float:
    if not (seconds := as_number(name, seconds)) >= 0:
        raise ValueError(f"{name} must be positive, or 0 for no limit, got {seconds}")
    return float(seconds)


@reporting
def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Meet the other workers, and start to serve their calls under a name.

    By default the launcher gives `rank` and `world_size`. They need not be those of
    `init_process_group`. The meeting may last `RILLFLOW_TIMEOUT`.
    """
    if _agent.is_running():
        raise RuntimeError("it was called before; call shutdown() first")
    options = RpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    for what, value, cls in (
        ("name", name, str),
        ("backend", backend or BackendType.TENSORPIPE, BackendType),
        ("rpc_backend_options", options, RpcBackendOptions),
    ):
        if not isinstance(value, cls):
            raise TypeError(f"{what} must be a {cls.__name__}, not {describe(value)}")
    threads = getattr(options, "num_worker_threads", DEFAULT_NUM_WORKER_THREADS)
    check_positive("num_worker_threads", threads := as_int("num_worker_threads", threads))
    timeout = _checked_seconds("rpc_timeout", options.rpc_timeout)
    url = _checked_url(options.init_method, None)
    is_stated = "world_size=" in url or "WORLD_SIZE" in os.environ
    if world_size is None and not is_stated and environment.place().size == 1:
        raise ValueError("world_size must be given, since workers cannot join a running job")
    place = _stated_place(url, rank, -1 if world_size is None else world_size)
    connections = job.connect("rpc", url, place, seconds := world.default_timeout())
    _agent.Agent(place, threads, timeout).start(name, connections, seconds)


@reporting
def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """End RPC in this process. If `graceful`, first serve until all workers have called this and
    no call is left, for at most `timeout` seconds; 0 is no limit.

    If a worker has ended without that, the others finish their work and then raise.
    """
    agent, seconds = _agent.current(), _checked_seconds("timeout", timeout)
    if graceful and agent.is_serving():
        raise RuntimeError("a call or a callback cannot wait for the end of all calls")
    try:
        if graceful:
            agent.drain(seconds or math.inf)
    finally:
        agent.stop()


@reporting
def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """A worker's name and rank; by default, this one's."""
    agent = _agent.current()
    return agent.info if worker_name is None else agent.workers[worker_name]


def get_rpc_timeout() -> float:
    """The seconds that a call may take by default. 0 is no limit."""
    return _agent.current().timeout


@functools.cache
def _operators() -> frozenset[int]:
    return frozenset(id(x) for names in NAMESPACES.values() for x in names.values())


def _as_operand(value: Any) -> Any:
    """A `Parameter` would arrive as a leaf, but an operator's gradient must come back to it."""
    return value.view_as(value) if isinstance(value, Parameter) else value


def _arguments(func: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
    if not callable(func):
        raise TypeError(f"func must be callable, not {describe(func)}")
    if isinstance(args, Tensor) and args.numel() != 1:  # Its rows would pass for the arguments.
        raise TypeError("args must be a tuple, not a tensor; write args=(x,)")
    args, kwargs = () if args is None else tuple(args), dict(kwargs or {})
    if _contexts.thread.context is not None and id(func) in _operators():
        args, kwargs = tree_map(_as_operand, (args, kwargs))
    return func, args, kwargs


@reporting
def rpc_async(
    to: str | int | WorkerInfo,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Future[Any]:
    """The future of `func(*args, **kwargs)` on a worker. The arguments are copied at once.

    After `timeout` seconds the future fails, though the function goes on; 0 is no limit.
    """
    return _agent.current().call(to, *_arguments(func, args, kwargs), timeout)


def rpc_sync(
    to: str | int | WorkerInfo,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Like `rpc_async`, but wait for the result. The function's exception is raised here."""
    return _agent.current().call(to, *_arguments(func, args, kwargs), timeout).wait()


@reporting
def remote(
    to: str | int | WorkerInfo,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """Like `rpc_async`, but the result stays with that worker. Using it raises any exception."""
    return RRef._of_call(to, *_arguments(func, args, kwargs), timeout)
