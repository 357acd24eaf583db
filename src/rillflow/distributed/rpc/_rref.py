"""References to values that stay with one worker."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from rillflow import _lazy
from rillflow._comm.errors import DistBackendError
from rillflow._comm.futures import Future
from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow.distributed.rpc import _agent, _contexts
from rillflow.distributed.rpc._references import Claim
from rillflow.distributed.rpc._wire import Failure
from rillflow.distributed.rpc._workers import WorkerInfo
from rillflow.distributed.rpc.constants import UNSET_RPC_TIMEOUT
from rillflow.distributed.rpc.functions import _answers_later, async_execution

T = TypeVar("T")


class RRef(Generic[T]):
    """A reference to a value on one worker, its *owner*, which any worker may hold and pass on.

    The value lives until no worker has a reference left. `RRef(value)` makes this worker the owner,
    and `remote` another. `type_hint` is only a hint.
    """

    _claim: Claim

    def __init__(self, value: T, type_hint: object = None) -> None:
        self._claim = _agent.current().references.own(value)

    @classmethod
    def _of_call(
        cls, to: Any, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Self:
        agent, rref = _agent.current(), object.__new__(cls)
        claim = rref._claim = agent.references.order(agent.workers[to].id)
        try:
            claim.creation = agent.call(to, function, *arguments, makes=claim.key, **options)
        except BaseException:
            agent.references.take_back(claim.key)
            raise
        return rref

    def __repr__(self) -> str:
        return f"RRef(owner={self._claim.owner}, key={self._claim.key})"

    @property
    def _agent(self) -> _agent.Agent:
        if (agent := _agent.current()).references is not self._claim.table:
            raise RuntimeError("an RRef is of no use after shutdown()")
        return agent

    def is_owner(self) -> bool:
        """Whether the value is on this worker."""
        return self._claim.owner == self._claim.table.rank

    def owner(self) -> WorkerInfo:
        """The worker that has the value."""
        return self._agent.workers[self._claim.owner]

    def owner_name(self) -> str:
        """The name of the worker that has the value."""
        return self.owner().name

    def confirmed_by_owner(self) -> bool:
        """False on the caller of `remote`, until the owner has answered."""
        creation = self._claim.creation
        return self.is_owner() or creation is None or (creation.done() and not creation._error)

    def _get_future(self) -> Future[None]:
        """Done once the call to `remote` has ended."""
        return self._claim.creation or _done(None)

    def _check_creation(self) -> None:
        if (creation := self._claim.creation) is not None and creation.done():
            creation.value()

    def local_value(self) -> T:
        """The value itself, once it is made. Only the owner may ask."""
        if not self.is_owner():
            raise RuntimeError(
                f"local_value: the value is on the worker {self.owner_name()!r}; use to_here()"
            )
        self._check_creation()
        if type(outcome := self._claim.outcome.wait()) is Failure:
            raise outcome.exception()
        return outcome

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """A copy of the value, once it is made. On the owner it is the value itself."""
        self._check_creation()
        if not self.is_owner():
            arguments = self._claim.owner, _fetch, (self._claim,), None, timeout
            return self._agent.call(*arguments, name="to_here", is_own=True).wait()
        if not self._claim.outcome.done():
            seconds = min(self._agent.seconds(timeout), threading.TIMEOUT_MAX)
            if not self._claim.outcome._done.wait(seconds):
                raise DistBackendError(f"to_here: no value within the timeout of {seconds:g} s")
        return self.local_value()

    def _call(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._check_creation()
        arguments = self._claim.owner, _call_method, (self, name, args, kwargs), None, timeout
        return self._agent.call(*arguments, name=name)

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods run on the owner's value, and return their results."""
        return _Proxy(lambda *args, **kwargs: self._call(timeout, *args, **kwargs).wait())

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods run on the owner's value, and return futures."""
        return _Proxy(functools.partial(self._call, timeout))

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods run on the owner's value, and return references."""

        def call(name: str, /, *args: Any, **kwargs: Any) -> RRef[Any]:
            self._check_creation()
            arguments = (self, name, args, kwargs), None, timeout
            return RRef._of_call(self.owner(), _call_method, *arguments, name=name)

        return _Proxy(call)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run backward from the value, a scalar. Without a context only the owner may."""
        if not self.is_owner():
            if dist_autograd_ctx_id == -1:
                raise RuntimeError("backward: a worker that is not the owner needs a context's id")
            with _contexts.inside(self._agent.contexts[dist_autograd_ctx_id]):
                arguments = self, dist_autograd_ctx_id, retain_graph
                self._agent.call(self._claim.owner, RRef.backward, arguments).wait()
        elif not isinstance(root := self.local_value(), Tensor):
            raise RuntimeError(f"backward: the value must be a tensor, not {describe(root)}")
        elif dist_autograd_ctx_id == -1:
            root.backward(retain_graph=retain_graph)
        else:
            autograd = _lazy.module("rillflow.distributed.autograd")
            autograd.backward(dist_autograd_ctx_id, [root], retain_graph)


class _Proxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.__call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "_Proxy__call":  # It is being copied.
            raise AttributeError(name)
        return functools.partial(self.__call, name)


@async_execution
def _fetch(claim: Claim) -> Future[Any]:
    return claim.outcome


@async_execution
def _call_method(rref: RRef[Any], name: str, args: Any, kwargs: Any) -> Future[Any]:
    method = getattr(rref.local_value(), name)
    result = method(*args, **kwargs)
    return result if _answers_later(method) else _done(result)


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
