"""Backward passes that follow tensors through remote calls. `docs/rpc.md` is the guide."""

from __future__ import annotations

from collections.abc import Sequence

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow.distributed.autograd import _backward
from rillflow.distributed.rpc import _agent, _contexts
from rillflow.distributed.rpc._contexts import DistAutogradContext

__all__ = ["DistAutogradContext", "backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    """True, as for RPC."""
    return True


class context:
    """A block whose remote calls are recorded, on every worker that they reach. It gives an id.

    Its end frees what was recorded, and its gradients.
    """

    def __enter__(self) -> int:
        if _contexts.thread.context is not None:
            raise RuntimeError("context: this thread is in an autograd context already")
        self._table = _agent.current().contexts
        self.autograd_context = _contexts.thread.context = self._table.new()
        return self.autograd_context.id

    def __exit__(self, *exception: object) -> None:
        _contexts.thread.context = None
        self._table.close(self.autograd_context.id)


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Add the gradients of some scalars to a context, on every worker. No `grad` changes."""
    if isinstance(roots, Tensor) or not isinstance(roots, Sequence):
        raise TypeError(f"backward: roots must be a list of tensors, not {describe(roots)}")
    context = _agent.current().contexts[context_id]
    if not roots:
        raise RuntimeError("backward: roots must not be empty")
    for root in roots:
        if not isinstance(root, Tensor):
            raise TypeError(f"backward: a root must be a tensor, not {describe(root)}")
        if not root.requires_grad:
            raise RuntimeError("backward: a root must require gradients")
        if root.numel() != 1:
            raise RuntimeError(f"backward: a root must be a scalar, got shape {root._spec.shape}")
    _backward.run(context, roots, retain_graph)


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """The gradient of each of this worker's leaves that a context's backward passes reached."""
    return _agent.current().contexts[context_id]._gradients()
