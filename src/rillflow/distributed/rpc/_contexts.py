"""What a worker records for distributed autograd: where tensors left it, and where they came in."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillflow._core.autograd.engine import current_edge
from rillflow._core.autograd.graph import Grads, Node, attach
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor

_RANK_SHIFT = 48


class SendRpcBackward(Node):
    """The tensors of a message that went out. Their gradients will come back in another."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__([current_edge(x) for x in tensors], [x._spec for x in tensors])

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return grads


class RecvRpcBackward(Node):
    """The tensors of a message that came in. `send` is its number in the sender's context."""

    specs: list[Spec]

    def __init__(self, context_id: int, sender: int, send: int) -> None:
        super().__init__((), [])
        self.context_id, self.sender, self.send = context_id, sender, send

    def adopt(self, tensor: Tensor) -> Tensor:
        self.specs.append(tensor._spec)
        return attach(tensor, (self, len(self.specs) - 1))

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        raise RuntimeError(
            "backward: a tensor came from another worker inside distributed.autograd.context(); use"
            " distributed.autograd.backward, or detach() it"
        )


class DistAutogradContext:
    """One worker's part of a forward and backward pass across workers."""

    def __init__(self, id: int) -> None:
        self.id = id
        self.is_open = True
        self.callees: set[int] = set()
        self.sends: dict[int, SendRpcBackward] = {}
        self.holders: dict[Tensor, Tensor] = {}
        """For each leaf, an alias whose `grad` is the leaf's gradient in this context."""
        self.passes: dict[Any, Any] = {}

    def _context_id(self) -> int:
        return self.id

    def _holder_of(self, leaf: Tensor) -> Tensor:
        return self.holders.setdefault(leaf, leaf._alias())

    def _gradients(self) -> dict[Tensor, Tensor]:
        holders = list(self.holders.items())
        return {leaf: holder.grad for leaf, holder in holders if holder.grad is not None}


class _Thread(threading.local):
    context: DistAutogradContext | None = None


thread = _Thread()


@contextlib.contextmanager
def inside(context: DistAutogradContext | None) -> Iterator[None]:
    before, thread.context = thread.context, context
    try:
        yield
    finally:
        thread.context = before


class Contexts:
    """A call opens its context on the callee. The caller closes that when its own closes.

    Both messages are posted under `lock`, so the second cannot overtake the first.
    """

    def __init__(self, rank: int, close_on: Callable[[int, int], None]) -> None:
        self.lock = threading.RLock()
        self.open: dict[int, DistAutogradContext] = {}
        self._ids = itertools.count(rank << _RANK_SHIFT)
        self._sends = itertools.count()
        self._close_on = close_on

    def __getitem__(self, id: int) -> DistAutogradContext:
        if (context := self.open.get(id)) is None:
            raise RuntimeError(f"this worker has no open autograd context with the id {id!r}")
        return context

    def new(self) -> DistAutogradContext:
        return self.join(next(self._ids))

    def join(self, id: int) -> DistAutogradContext:
        with self.lock:
            return self.open.get(id) or self.open.setdefault(id, DistAutogradContext(id))

    def record(self, context: DistAutogradContext, tensors: Sequence[Tensor]) -> int:
        """The number by which the gradients of some tensors that go out will name them."""
        context.sends[send := next(self._sends)] = SendRpcBackward(tensors)
        return send

    def close(self, id: int) -> None:
        with self.lock:
            if (context := self.open.pop(id, None)) is None:
                return
            context.is_open = False
            for rank in context.callees:
                self._close_on(rank, id)
        context.sends, context.holders = {}, {}

    def close_those_of(self, rank: int) -> None:
        """For a worker that has ended, and so will not close the contexts that it opened."""
        for id in list(self.open):
            if id >> _RANK_SHIFT == rank:
                self.close(id)
