"""Views under autograd. A view is a base and a chain of view primitives that can be replayed.

A write through a view gives the base a new history. Every view of that base notices at its next
use, and rebuilds its own history by replaying its chain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rillflow._codegen.methods import allocator
from rillflow._core.autograd.graph import Edge, Grads, Node, attach, edge_of
from rillflow._core.modes import enable_grad, switched
from rillflow._core.spec import Spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor

ViewSteps: TypeAlias = tuple[tuple[Callable[..., Tensor], dict[str, Any]], ...]
"""View primitives with their attributes, in the order in which they apply."""

Chain: TypeAlias = tuple[Any, ViewSteps]
"""An earlier chain or None, and more steps. So a view of a view costs the same at any depth."""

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
    for _, run in reversed(steps):
        for primitive, attrs in run:
            tensor = primitive(tensor, **attrs)
    return tensor


class ViewLink:
    """What ties a view to its base. One made under `no_grad` is not `tracked`."""

    __slots__ = ("base", "base_spec", "base_storage", "chain", "seen", "tracked")
    base: Tensor
    base_spec: Spec
    base_storage: Storage
    chain: Chain
    seen: int
    """Changes with the base's history."""
    tracked: bool

    def refresh(self, view: Tensor) -> None:
        """Bring a view's history up to date with its base's."""
        base = self.base
        if base._storage is not self.base_storage:
            if base._storage.memory is not self.base_storage.memory:  # It was given other data.
                view._view = None
                return
            self.take_again(view)
        if base._spec is not self.base_spec:  # The base was reshaped in place, as by `squeeze_`.
            self._shorten(view)
        # A base that was frozen or detached since leaves its views the history that they have.
        if not (base._requires_grad and self.tracked):
            return
        if self.seen != (state := base._node.sequence if base._node else -1):
            if _is_long(self.chain) and _is_one_step(base._spec, view._spec):
                self._shorten(view)  # Or each write through a chain would replay all before it.
            with enable_grad():
                attach(view, edge_of(replay(self.chain, base)))
            self.seen = state

    def take_again(self, view: Tensor) -> None:
        """Follow a base that has gained or lost a tangent."""
        base, before = self.base, self.base_spec
        if (base._spec.shape, base._spec.strides) != (before.shape, before.strides):
            self._shorten(view)
        self.base_spec, self.base_storage = base._spec, base._storage
        with switched(grad=True, forward_ad=True):
            view._take_payload(replay(self.chain, base._alias()))

    def _shorten(self, view: Tensor) -> None:
        plain: Tensor = self.base._alias()
        link = plain.as_strided(view.shape, view.stride(), view.storage_offset())._view
        assert link is not None
        self.base_spec, self.chain = self.base._spec, link.chain


_new_link = allocator(ViewLink)


def link_to(parent: Tensor, steps: ViewSteps, tracked: bool) -> ViewLink:
    """The link of a view that `steps` make of a tensor, which must have been refreshed."""
    link = _new_link()
    if (above := parent._view) is None:
        base, link.base_spec, link.chain, link.tracked = (
            parent,
            parent._spec,
            (None, steps),
            tracked,
        )
    else:
        base, link.base_spec, link.chain = above.base, above.base_spec, (above.chain, steps)
        link.tracked = tracked and above.tracked
    link.base, link.base_storage = base, base._storage
    link.seen = base._node.sequence if base._node else -base._requires_grad
    return link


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
