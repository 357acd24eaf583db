"""One backward pass over several workers, in three steps.

1. The worker with the roots has each one count the edges that the pass will take. So a result that
   was never used holds nothing up, and every node and hook runs once.
2. Gradients go back along the messages of the forward pass. A worker answers when all that its
   nodes sent on has been answered.
3. Each worker runs what waits for the end of backward, such as DDP's last all-reduce.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from heapq import heappush
from typing import Any

from rillflow._comm.futures import Future
from rillflow._core.autograd.engine import BackwardPass
from rillflow._core.autograd.graph import AccumulateGrad, Grads, Node, accumulate
from rillflow._core.modes import switched
from rillflow._core.tensor import Tensor
from rillflow.distributed.rpc import _agent, _contexts
from rillflow.distributed.rpc._contexts import DistAutogradContext, RecvRpcBackward
from rillflow.distributed.rpc.functions import async_execution
from rillflow.futures import collect_all
from rillflow.nn.parallel._reducer import Reducer

PassId = tuple[int, int, int]
"""The context's id, the rank with the roots, and a number."""

_numbers = itertools.count()
_showing: dict[Tensor, _Part] = {}


class _Part(BackwardPass):
    """One worker's part of a pass. It runs on whenever gradients arrive."""

    wanted: set[Node]

    def __init__(self, context: DistAutogradContext, id: PassId, keep_graph: bool) -> None:
        super().__init__([], None, False, keep_graph)
        self.wanted = set()
        self._context, self._id = context, id
        self._lock = threading.Lock()
        self._sent_on: list[Future[None]] = []
        self._hidden: dict[Tensor, Any] = {}
        self._is_over = False

    def reach(self, sends: Sequence[int]) -> list[tuple[int, int]]:
        """Count the edges behind some sends. Gives the other workers' sends that lie behind."""
        stack: list[Node] = [self._context.sends[send] for send in sends]
        self.waiting.update(dict.fromkeys(stack, 0))
        found = []
        while stack:
            self.wanted.add(node := stack.pop())
            if type(node) is RecvRpcBackward:
                if node.context_id != self._context.id:
                    raise RuntimeError(
                        "backward: a tensor came from another worker in another autograd context;"
                        " detach() what is kept from one context to the next"
                    )
                self.arrived[node] = [None] * len(node.specs)  # Its sender must hear in any case.
                found.append((node.sender, node.send))
            for earlier, _ in filter(None, node.edges):
                if earlier not in self.waiting:
                    stack.append(earlier)
                self.waiting[earlier] = self.waiting.get(earlier, 0) + 1
        return found

    def feed(self, send: int, grads: Grads) -> Future[Any]:
        with self._lock, switched(grad=False, autocast=None, backward=self):
            if not self._is_over:
                self.arrived[node := self._context.sends[send]] = grads
                heappush(self.ready, (-node.sequence, node))
                try:
                    self._drain()
                except BaseException:
                    self._is_over = True
                    raise
            sent_on, self._sent_on = self._sent_on, []
        return collect_all(sent_on).then(lambda done: done.value() and None)

    def _careful_step(self, node: Node, grads: Grads) -> None:
        if type(node) is AccumulateGrad and node.variable._leaf_state().after_accumulating:
            self._show(node.variable)
        elif isinstance(node, AccumulateGrad | RecvRpcBackward):
            if node.hooks:
                self._observe(node, node.hooks, grads)
            if isinstance(node, RecvRpcBackward):
                self._sent_on.append(_call(node.sender, _feed, self._id, node.send, grads))
            elif node.variable.requires_grad:
                accumulate(self._context._holder_of(node.variable), grads)
            return
        super()._careful_step(node, grads)

    def _show(self, leaf: Tensor) -> None:
        """Until the pass ends, `grad` is the context's gradient, for hooks such as DDP's."""
        if _showing.setdefault(leaf, self) is not self:
            raise RuntimeError(
                "backward: two passes at once reached a parameter that DistributedDataParallel or a"
                " post-accumulate hook watches"
            )
        if leaf not in self._hidden:
            state = leaf._leaf_state()
            self._hidden[leaf], state.grad = state.grad, self._context._holder_of(leaf).grad

    def finish(self, has_succeeded: bool) -> None:
        with self._lock, switched(grad=False, autocast=None, backward=self):
            self._is_over = True
            try:
                for finish in self.finishers if has_succeeded else ():
                    if isinstance(reducer := getattr(finish, "__self__", None), Reducer):
                        for leaf in (x for bucket in reducer.buckets for x in bucket.parameters):
                            self._show(leaf)  # Another rank may have used it.
                    finish()
            finally:
                for leaf, before in self._hidden.items():
                    state, holder = leaf._leaf_state(), self._context._holder_of(leaf)
                    holder._leaf_state().grad, state.grad = state.grad, before
                    del _showing[leaf]


def _call(rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    with _contexts.inside(None):
        return _agent.current().call(rank, function, args, name="backward", is_own=True)


def _reach(id: PassId, keep_graph: bool, sends: Sequence[int]) -> list[tuple[int, int]]:
    context = _agent.current().contexts[id[0]]
    if id not in context.passes:
        context.passes[id] = _Part(context, id, keep_graph)
    return context.passes[id].reach(sends)


@async_execution
def _feed(id: PassId, send: int, grads: Grads) -> Future[None]:
    return _agent.current().contexts[id[0]].passes[id].feed(send, grads)


def _finish(id: PassId, has_succeeded: bool) -> None:
    if (part := _agent.current().contexts[id[0]].passes.pop(id, None)) is not None:
        part.finish(has_succeeded)


def _on_each(function: Callable[..., Any], arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
    """Run a function on some workers at once, and wait for all even if one fails."""
    own = _agent.current().rank
    others = [_call(rank, function, *args) for rank, args in arguments.items() if rank != own]
    here: Future[Any] = Future()
    here._settle_by(lambda: function(*arguments[own]) if own in arguments else ())
    return [future.value() for future in collect_all([here, *others]).wait()]


def run(context: DistAutogradContext, roots: Sequence[Tensor], keep_graph: bool) -> None:
    agent = _agent.current()
    id, start = (context.id, agent.rank, next(_numbers)), agent.contexts.record(context, roots)
    ranks: set[int] = set()
    frontier = [(agent.rank, start)]
    try:
        while frontier:
            sends = collections.defaultdict(list)
            for rank, send in frontier:
                sends[rank].append(send)
            ranks.update(sends)
            found = _on_each(_reach, {rank: (id, keep_graph, x) for rank, x in sends.items()})
            frontier = list(itertools.chain(*found))
        _feed(id, start, [root.new_ones(root.shape) for root in roots]).wait()
    except BaseException:
        with contextlib.suppress(Exception):
            _on_each(_finish, dict.fromkeys(ranks, (id, False)))
        raise
    finally:
        context.sends.pop(start, None)
    _on_each(_finish, dict.fromkeys(ranks, (id, True)))
