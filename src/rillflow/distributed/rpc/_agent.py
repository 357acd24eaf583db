"""One worker: it makes calls, serves those of others, and matches replies with their futures."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._comm.environment import Place
from rillflow._comm.errors import DistBackendError, PeerEndedError
from rillflow._comm.futures import Future
from rillflow._core.checks import as_number, describe
from rillflow._core.modes import default_modes, modes
from rillflow.distributed.rpc import _contexts, _wire
from rillflow.distributed.rpc._contexts import Contexts, DistAutogradContext, RecvRpcBackward
from rillflow.distributed.rpc._links import Kind, Links
from rillflow.distributed.rpc._pool import Pool
from rillflow.distributed.rpc._references import Claim, Key, References
from rillflow.distributed.rpc._wire import Failure, Packet
from rillflow.distributed.rpc._workers import WorkerInfo, Workers
from rillflow.distributed.rpc.constants import UNSET_RPC_TIMEOUT
from rillflow.distributed.rpc.functions import _answers_later
from rillflow.futures import collect_all

_running: Agent | None = None


def is_running() -> bool:
    return _running is not None and _running.process == os.getpid()


def current() -> Agent:
    if (agent := _running) is None or agent.process != os.getpid():
        raise RuntimeError("RPC is not running in this process; call rpc.init_rpc() first")
    return agent


class _Call(NamedTuple):
    """One that waits for its reply."""

    future: Future[Any]
    name: str
    to: int
    seconds: float
    deadline: float
    context: DistAutogradContext | None


class _Message(NamedTuple):
    data: Any
    claims: list[Claim]
    context: DistAutogradContext | None
    node: RecvRpcBackward | None

    def load(self) -> Any:
        return _wire.decode(self.data, self.claims, self.node)


def _settle(future: Future[Any], value: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The end of a worker has come first.
        future.set_result(value)


class Agent:
    """Users' functions run in a pool of limited size. Replies, their callbacks and our own
    functions run in one without a limit, so that they never wait behind what waits for them.
    """

    workers: Workers
    info: WorkerInfo

    def __init__(self, place: Place, threads: int, timeout: float) -> None:
        self.rank, self._size, self.timeout, self.process = *place, timeout, os.getpid()
        self._links = links = Links(self.rank, self._on_message, self._on_end, self._size)
        self.references = References(self.rank, lambda to, x: links.tell(to, Kind.RETURN_LOAN, x))
        self.contexts = Contexts(self.rank, lambda to, x: links.tell(to, Kind.CLOSE_CONTEXT, x))
        self._user_pool = Pool("rillflow-rpc", threads, self._notify)
        self._own_pool = Pool("rillflow-rpc-own", math.inf, self._notify)
        self._lock = threading.RLock()
        self._changed, self._alarm = (threading.Condition(self._lock) for _ in range(2))
        self._alarm_at = math.inf
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count()
        self._activity = 0  # The calls that were made or have arrived.
        self._gathered: list[list[Any]] = [[] for _ in range(self._size)]
        self._ended: set[int] = set()
        self._started = threading.Event()
        self._is_stopped = False
        self._awaits_idleness = False

    def start(self, name: str, connections: dict[int, socket.socket], seconds: float) -> None:
        global _running
        self._links.start(connections)
        try:
            names = self._all_gather(name, time.monotonic() + seconds)
            if None in names:
                raise PeerEndedError(f"rank {names.index(None)} ended before RPC had started")
            self.workers = Workers(names)
        except BaseException:
            self.stop()
            raise
        self.info, _running = self.workers[self.rank], self
        threading.Thread(target=self._expire, name="rillflow-rpc-timer", daemon=True).start()
        self._started.set()

    def seconds(self, timeout: Any) -> float:
        """A call's limit, from its `timeout`."""
        if (timeout := as_number("timeout", timeout)) == UNSET_RPC_TIMEOUT:
            timeout = self.timeout
        if not timeout >= 0:
            raise ValueError(f"timeout must be positive, or 0 for no limit, got {timeout}")
        return timeout or math.inf

    # Making calls.

    def call(
        self,
        to: Any,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        timeout: float = UNSET_RPC_TIMEOUT,
        *,
        name: str | None = None,
        is_own: bool = False,
        makes: Key | None = None,
    ) -> Future[Any]:
        """With `makes`, the result stays with the callee under that key. Errors show `name`."""
        rank, seconds, context = (
            self.workers[to].id,
            self.seconds(timeout),
            _contexts.thread.context,
        )
        packet = self._encode((function, tuple(args), kwargs or {}), context)
        name = name or getattr(function, "__qualname__", None) or type(function).__name__
        call = _Call(Future(), name, rank, seconds, time.monotonic() + seconds, context)
        with self._lock:
            if not (self._is_stopped or rank in self._ended):
                self._calls[number := next(self._numbers)] = call
                self._activity += 1
                if call.deadline < self._alarm_at:
                    self._alarm.notify()
                self._post(rank, Kind.REQUEST, (number, is_own, makes), packet, context)
                return call.future
        call.future.set_exception(self._lost(call))
        return call.future

    def _encode(self, value: Any, context: DistAutogradContext | None) -> Packet:
        return _wire.encode(value, self.references, context is not None and modes.grad)

    def _post(
        self, to: int, kind: Kind, head: Any, packet: Packet, context: DistAutogradContext | None
    ) -> None:
        tickets = [self.references.lend(claim) for claim in packet.claims]
        with self.contexts.lock:
            context_id = send = None
            if context is not None and context.is_open:
                context_id = context.id
                if packet.tensors:
                    send = self.contexts.record(context, packet.tensors)
                if kind is Kind.REQUEST:
                    context.callees.add(to)
            self._links.tell(to, kind, (head, tickets, context_id, send), packet.parts)

    def _lost(self, call: _Call) -> Exception:
        name = self.workers[call.to].name
        if self._is_stopped:
            return DistBackendError(f"{call.name}: RPC was shut down before {name!r} had answered")
        return PeerEndedError(f"{call.name}: the worker {name!r} ended without answering")

    def _fail(self, is_over: Callable[[_Call], bool], error: Callable[[_Call], Exception]) -> None:
        """The lock must be held."""
        for number, call in list(self._calls.items()):
            if is_over(call):
                self._own_pool.submit(functools.partial(call.future.set_exception, error(call)))
                del self._calls[number]

    def _expire(self) -> None:
        def late(call: _Call) -> Exception:
            return DistBackendError(
                f"{call.name}: the worker {self.workers[call.to].name!r} did not answer within the"
                f" timeout of {call.seconds:g} s; `timeout` or `rpc_timeout` sets that limit"
            )

        with self._lock:
            while not self._is_stopped:
                self._fail(lambda call: call.deadline <= time.monotonic(), late)
                # With no calls it still sets the alarm, so that the next ones need not wake it.
                usual = time.monotonic() + min(self.timeout or math.inf, 3600)
                self._alarm_at = min([usual, *(call.deadline for call in self._calls.values())])
                self._alarm.wait(max(self._alarm_at - time.monotonic(), 0.001))

    # Taking messages, in the order in which a worker sent them.

    def _on_message(self, source: int, kind: Kind, header: Any, data: Any) -> None:
        if kind is Kind.GATHER:
            with self._lock:
                self._gathered[source].append(header)
                return self._changed.notify_all()
        self._started.wait()
        if self._is_stopped:
            return
        if kind is Kind.RETURN_LOAN:  # The value's finalizers may do anything.
            return self._own_pool.submit(functools.partial(self.references.take_back, header))
        if kind is Kind.CLOSE_CONTEXT:
            return self.contexts.close(header)
        head, tickets, context_id, send = header
        find = self.contexts.join if kind is Kind.REQUEST else self.contexts.open.get
        context = None if context_id is None else find(context_id)
        node = None if send is None else RecvRpcBackward(context_id, source, send)
        message = _Message(data, list(map(self.references.borrow, tickets)), context, node)
        if kind is Kind.REQUEST:
            return self._on_request(source, message, *head)
        with self._lock:
            if (call := self._calls.pop(head, None)) is not None:
                self._own_pool.submit(functools.partial(self._take_reply, call, message))

    def _take_reply(self, call: _Call, message: _Message) -> None:
        with default_modes(), _contexts.inside(call.context):  # For the future's callbacks.
            try:
                value = message.load()
            except Exception as error:
                return call.future.set_exception(error)
            if type(value) is Failure:
                call.future.set_exception(value.exception())
            else:
                call.future.set_result(value)

    def _on_request(
        self, source: int, message: _Message, number: int, is_own: bool, makes: Key | None
    ) -> None:
        made = None if makes is None else self.references.announce(makes)
        answer = functools.partial(self._answer, source, number, message.context, made)

        def enqueue(_: object = None) -> None:
            pool = self._own_pool if is_own else self._user_pool
            with self._lock:
                self._activity += 1
                pool.submit(functools.partial(self._serve, message, answer))
            if made is not None:
                _settle(made.queued, None)

        # A call must not take the last thread from the one that makes its argument.
        owned = (x.queued for x in message.claims if x.owner == self.rank)
        if awaited := [future for future in owned if not future.done()]:
            collect_all(awaited).add_done_callback(enqueue)
        else:
            enqueue()

    def _serve(self, message: _Message, answer: Callable[[Any], None]) -> None:
        if self._is_stopped:
            return
        with default_modes(), _contexts.inside(message.context):
            try:
                function, args, kwargs = message.load()
                result = function(*args, **kwargs)
                if _answers_later(function):
                    if not isinstance(result, Future):
                        raise RuntimeError(
                            "a function with async_execution must return a Future, not"
                            f" {describe(result)}"
                        )
                    return result.add_done_callback(lambda done: answer(self._outcome(done)))
            except BaseException as error:
                result = Failure.of(error, self.info)
        with default_modes():
            answer(result)

    def _outcome(self, done: Future[Any]) -> Any:
        return done._value if done._error is None else Failure.of(done._error, self.info)

    def _answer(
        self,
        to: int,
        number: int,
        context: DistAutogradContext | None,
        made: Claim | None,
        result: Any,
    ) -> None:
        if made is not None:
            _settle(made.outcome, result)
            result = None
        try:
            packet = self._encode(result, context)
        except Exception as error:
            packet = self._encode(Failure.of(error, self.info), None)
        if to not in self._ended:
            self._post(to, Kind.REPLY, number, packet, context)

    def _on_end(self, rank: int) -> None:
        with self._lock:
            self._ended.add(rank)
            self._fail(lambda call: call.to == rank, self._lost)
            self._changed.notify_all()
        self.contexts.close_those_of(rank)
        for claim in self.references.owned():
            if claim.key[0] == rank and not claim.is_announced:
                self._give_up(claim, f"rank {rank} ended before its call to remote() had arrived")

    def _give_up(self, claim: Claim, reason: str) -> None:
        _settle(claim.outcome, Failure.of(PeerEndedError(reason), self.info))
        _settle(claim.queued, None)

    # Ending.

    def _notify(self) -> None:
        if self._awaits_idleness:
            with self._lock:
                self._changed.notify_all()

    def _wait(self, is_done: Callable[[], bool], deadline: float) -> bool:
        with self._lock:
            while not is_done():
                if self._is_stopped or (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, 1.0))
        return True

    def _all_gather(self, value: Any, deadline: float) -> list[Any]:
        """Every worker's value, or None for one that has ended."""
        for rank in range(self._size):
            self._links.tell(rank, Kind.GATHER, value)

        def missing() -> list[int]:
            return [i for i, x in enumerate(self._gathered) if not x and i not in self._ended]

        with self._lock:
            if not self._wait(lambda: not missing(), deadline):
                raise DistBackendError(f"the ranks {missing()} did not come within the timeout")
            return [values.pop(0) if values else None for values in self._gathered]

    def drain(self, seconds: float) -> None:
        """Serve until every worker has come here, and no call is left anywhere.

        In each round a worker waits until it is idle, and tells all its count of calls. When two
        rounds give the same counts, nothing can have been on its way.
        """
        deadline, pools = time.monotonic() + seconds, (self._user_pool, self._own_pool)
        self._awaits_idleness = True
        counts: list[int | None] = []
        while True:
            with self._lock:
                if not self._wait(
                    lambda: not (self._calls or any(x.unfinished for x in pools)), deadline
                ):
                    raise DistBackendError("calls were still running at the end of the timeout")
                activity = self._activity
            before, counts = counts, self._all_gather(activity, deadline)
            if counts == before:
                break
        if lost := [self.workers[rank].name for rank, x in enumerate(counts) if x is None]:
            raise PeerEndedError(f"the workers {lost} ended without a graceful shutdown")

    def is_serving(self) -> bool:
        """Whether this thread runs a call or a callback."""
        return self._user_pool.has_current_thread() or self._own_pool.has_current_thread()

    def stop(self) -> None:
        global _running
        with self._lock:
            if self._is_stopped:
                return
            self._is_stopped = True
            self._fail(lambda call: True, self._lost)
            self._alarm.notify()
            self._changed.notify_all()
        self._started.set()
        for claim in self.references.owned():
            if not claim.outcome.done():
                self._give_up(claim, "RPC was shut down before the value was made")
        self._links.close()
        _running = None
        self.references.clear()
        self.contexts.open.clear()
        self._user_pool.close()
        self._own_pool.close()
