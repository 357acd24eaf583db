"""Views under autograd. A view is a base and a chain of view primitives that can be replayed.

A write through a view gives the base a new history. Every view of that base notices at its next
use, and rebuilds its own history by replaying its chain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rillflow._core.autograd.graph import Edge, Grads, Node, attach, edge_of
from rillflow._core.modes import enable_grad, modes
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor

# A linked list, so that a view of a view costs the same at any depth: (earlier, primitive, attrs).
Chain: TypeAlias = tuple[Any, Callable[..., Tensor], dict[str, Any]]


_MOST_STEPS = 8


def _is_long(chain: Chain | None) -> bool:
    for _ in range(_MOST_STEPS):
        chain = chain and chain[0]
    return chain is not None


def replay(chain: Chain | None, tensor: Tensor) -> Tensor:
    steps = []
    while chain is not None:
        steps.append(chain)
        chain = chain[0]
    for _, primitive, attrs in reversed(steps):
        tensor = primitive(tensor, **attrs)
    return tensor


class ViewLink:
    """What ties a view to its base. One made under `no_grad` is not `tracked`."""

    __slots__ = ("base", "base_spec", "base_storage", "chain", "seen", "tracked")
    base: Tensor
    base_spec: Spec
    chain: Chain

    def __init__(
        self, parent: Tensor, primitive: Callable[..., Tensor], attrs: dict[str, Any]
    ) -> None:
        link = parent._view
        if link is None:
            self.base, self.base_spec, self.chain = parent, parent._spec, (None, primitive, attrs)
        else:
            self.base, self.base_spec = link.base, link.base_spec
            self.chain = link.chain, primitive, attrs
        self.base_storage = self.base._storage
        self.tracked: bool = modes.grad and (link is None or link.tracked)
        node = self.base._node
        self.seen = node.sequence if node else -self.base._requires_grad  # Changes with history.

    def refresh(self, view: Tensor) -> None:
        """Bring a view's history up to date with its base's."""
        base = self.base
        if base._storage is not self.base_storage:  # The base was given other data.
            view._view = None
            return
        if base._spec is not self.base_spec:  # The base was reshaped in place, as by `squeeze_`.
            self._shorten(view)
        # A base that was frozen or detached since leaves its views the history that they have.
        state = base._node.sequence if base._node else -1
        if base._requires_grad and self.tracked and self.seen != state:
            if _is_long(self.chain) and _is_one_step(base._spec, view._spec):
                self._shorten(view)  # Or each write through a chain would replay all before it.
            with enable_grad():
                attach(view, edge_of(replay(self.chain, base)))
            self.seen = state

    def _shorten(self, view: Tensor) -> None:
        plain: Tensor = self.base._alias()
        link = plain.as_strided(view.shape, view.stride(), view.storage_offset())._view
        assert link is not None
        self.base_spec, self.chain = self.base._spec, link.chain


def _is_one_step(base: Spec, view: Spec) -> bool:
    """Whether `as_strided` gives the same view of a base, and the same gradient."""
    return base.dtype is view.dtype and base.is_dense and base.kind is None


class ViewWrite(Node):
    """A base after a write through one of its views. Its inputs: the old base, the new values."""

    __slots__ = ("_chain",)

    def __init__(self, link: ViewLink, values: Edge | None) -> None:
        super().__init__((edge_of(link.base), values), (link.base._spec,))
        self._chain = link.chain

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        (grad,) = grads
        assert grad is not None
        outside = grad._copy_strided(self.specs[0].strides)  # The chain assumes the base's strides.
        region = replay(self._chain, outside)
        inside = region.clone() if needs[1] else None
        region.zero_()
        return outside, inside
