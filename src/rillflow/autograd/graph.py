"""Looking into the recorded graph, and changing what it keeps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from rillflow._core.checks import check_choice
from rillflow._core.dispatch import mutation
from rillflow._core.hooks import Hooks, RemovableHandle
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor
from rillflow._tensor.gradients import GradientEdge, gradient_edge

__all__ = [
    "GradientEdge", "Node", "get_gradient_edge", "increment_version", "register_multi_grad_hook",
    "save_on_cpu", "saved_tensors_hooks",
]  # fmt: skip


@runtime_checkable
class Node(Protocol):
    """One recorded operation, as a tensor's `grad_fn` gives it."""

    def name(self) -> str:
        """What this node is called in a tensor's repr."""

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """The node and result number behind each input."""

    @property
    def metadata(self) -> dict[str, Any]:
        """A place for notes about this node."""

    def register_prehook(self, fn: Callable[..., Any]) -> RemovableHandle:
        """Call `fn(grad_outputs)` before this node runs. What it returns replaces them."""

    def register_hook(self, fn: Callable[..., Any]) -> RemovableHandle:
        """Call `fn(grad_inputs, grad_outputs)` after this node runs. It may replace the first."""


class saved_tensors_hooks:
    """In this block, backward keeps `pack_hook(tensor)` and gets it back by `unpack_hook`.

    >>> x = flow.tensor(3.0, requires_grad=True)
    >>> with flow.autograd.graph.saved_tensors_hooks(flow.Tensor.item, flow.tensor):
    ...     y = x * x
    >>> flow.autograd.grad(y, x)
    (tensor(6.),)
    """

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook
        self._outer: list[Any] = []

    def __enter__(self) -> None:
        self._outer.append(modes.saved_hooks)
        modes.saved_hooks = self.pack_hook, self.unpack_hook

    def __exit__(self, *exception: object) -> None:
        modes.saved_hooks = self._outer.pop()


class save_on_cpu(saved_tensors_hooks):
    """Keep saved tensors in main memory. `pin_memory` and `device_type` are only hints."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: (x.detach().cpu(), x.device), lambda kept: kept[0].to(kept[1]))


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """Where a tensor's gradient arrives. `grad` and `backward` take it in the tensor's place."""
    if not tensor.requires_grad:
        raise RuntimeError("get_gradient_edge: the tensor does not require gradients")
    return gradient_edge(tensor)


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Tell autograd of a write that it could not see, such as one through NumPy."""
    for written in [tensor] if isinstance(tensor, Tensor) else tensor:
        mutation.mark_written(written)


def register_multi_grad_hook(
    tensors: Sequence[Tensor], fn: Callable[[Any], None], *, mode: str = "all"
) -> RemovableHandle:
    """Call `fn` once in each pass: with all of the tensors' gradients, or with the first.

    Among all of them, a tensor that the pass does not reach has None.
    """
    check_choice("register_multi_grad_hook: mode", mode, ("all", "any"))
    edges = [get_gradient_edge(x) for x in tensors]
    # A node holds its hooks, so these must not hold the node. A leaf's lives only with a graph.
    places = [weakref.ref(x if x.is_leaf else e.node) for x, e in zip(tensors, edges, strict=True)]
    seen: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()

    def is_reached(place: Any) -> bool:
        assert modes.backward is not None
        tracked = isinstance(place, Tensor) and place.requires_grad
        return modes.backward.reaches(gradient_edge(place).node if tracked else place)

    def note(position: int, grad: Tensor) -> None:
        grads = seen.setdefault(modes.backward, {})
        grads[position] = grad
        if mode == "any":
            if len(grads) == 1:
                fn(grad)
        elif len(grads) == sum(is_reached(place()) for place in places):
            fn([grads.get(i) for i in range(len(places))])

    tables: list[Hooks] = [node.hooks_of(output) for node, output in edges]
    handle = RemovableHandle(*tables)
    for position, table in enumerate(tables):
        table[handle.id] = functools.partial(note, position)
    return handle
