"""The graph that autograd records: nodes, the edges between them, and saved tensors.

References point only from results towards inputs, so a graph dies with its last result and
never waits for the cycle collector.
"""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rillflow import _system
from rillflow._codegen.methods import allocator
from rillflow._core.checks import describe
from rillflow._core.dtype import float32
from rillflow._core.hooks import Hooks, RemovableHandle, add_hook
from rillflow._core.modes import modes, switched
from rillflow._core.spec import Layout, Spec, make_spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor, assemble, shape_only

Edge: TypeAlias = tuple["Node", int]
Grads: TypeAlias = list[Tensor | None]

now = itertools.count(1).__next__
"""A number above the `sequence` of every node so far, and below that of every later one."""

_accumulating = _system.fork_safe_lock()


class NodeHooks:
    """A node's hooks. Most nodes have none, and so skip every test for them."""

    __slots__ = ("after", "before", "metadata", "retained", "tensor_hooks")

    def __init__(self) -> None:
        self.tensor_hooks: dict[int, Hooks] = {}  # These two are by result number.
        self.retained: dict[int, weakref.ref[Tensor]] = {}
        self.before: Hooks = OrderedDict()
        self.after: Hooks = OrderedDict()
        self.metadata: dict[str, Any] = {}


class Node:
    """One recorded operation: turns its results' gradients into its inputs'.

    `edges` has, for each input, the node and result number that its gradient goes to, or None.
    A node's `sequence` is greater than that of every node behind it.
    """

    __slots__ = ("__weakref__", "edges", "hooks", "sequence", "specs")

    def __init__(self, edges: Sequence[Edge | None], specs: Sequence[Spec]) -> None:
        self.edges, self.specs = edges, specs
        self.sequence = now()
        self.hooks: NodeHooks | None = None
        if modes.notes_origins:
            self.note_origin()

    def note_origin(self) -> None:
        if modes.anomaly:
            self.metadata["traceback_"] = traceback.format_stack()[:-2]
        if modes.on_record:
            modes.on_record(self)

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        """The inputs' gradients. The engine undoes their broadcasting and promotion."""
        raise NotImplementedError

    def run(self, grads: Grads, keep_graph: bool) -> Sequence[Tensor | None]:
        """`backward` for every input that has an edge, and then `release`."""
        results = self.backward(grads, [edge is not None for edge in self.edges])
        if not keep_graph:
            self.release()
        return results

    def release(self) -> None:
        """Drop what was saved for `backward`."""

    def name(self) -> str:
        """What this node is called in a tensor's repr."""
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """The node and result number behind each input."""
        return tuple(edge or (None, 0) for edge in self.edges)

    @property
    def metadata(self) -> dict[str, Any]:
        """A place for notes about this node."""
        return self._hook_tables().metadata

    def register_prehook(self, fn: Callable[..., Any]) -> RemovableHandle:
        """Call `fn(grad_outputs)` before this node runs. What it returns replaces them."""
        return add_hook(self._hook_tables().before, fn)

    def register_hook(self, fn: Callable[..., Any]) -> RemovableHandle:
        """Call `fn(grad_inputs, grad_outputs)` after this node runs. It may replace the first."""
        return add_hook(self._hook_tables().after, fn)

    def _hook_tables(self) -> NodeHooks:
        if self.hooks is None:
            self.hooks = NodeHooks()
        return self.hooks

    def hooks_of(self, output: int) -> Hooks:
        """The hooks on the tensor that is one of this node's results."""
        return self._hook_tables().tensor_hooks.setdefault(output, OrderedDict())


class AccumulateGrad(Node):
    """Where a leaf's gradient ends up. `edge_of` makes one when a graph first needs it."""

    __slots__ = ("variable",)
    variable: Tensor

    def hooks_of(self, output: int) -> Hooks:
        """A leaf keeps its hooks itself, since it outlives this node."""
        return self._hook_tables().tensor_hooks.setdefault(0, self.variable._leaf_state().hooks)

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return self.run(grads, keep_graph=True)

    def run(self, grads: Grads, keep_graph: bool) -> Sequence[Tensor | None]:
        leaf = self.variable
        if leaf._requires_grad:
            accumulate(leaf, grads)
            hooks = (leaf._leaf or leaf._leaf_state()).after_accumulating
            for hook in list(hooks.values()) if hooks else ():
                if (returned := hook(leaf)) is not None and returned is not leaf:
                    raise RuntimeError(
                        "backward: a post-accumulate hook must return None, not"
                        f" {describe(returned)}"
                    )
        return ()


_new_accumulator = allocator(AccumulateGrad)


def accumulate(tensor: Tensor, box: Grads) -> None:
    """Add the one gradient in `box` to `tensor.grad`, emptying the box."""
    state = tensor._leaf or tensor._leaf_state()
    if state.collector is not None:
        state.collector(box.pop())
        return
    with _accumulating:  # Other threads may run backward into the same tensor.
        if state.grad is None:
            state.grad = _owned(box, tensor._spec)
        elif modes.grad or state.grad._spec.layout is not Layout.strided:  # The sum may be dense.
            state.grad = state.grad + box.pop()
        else:
            state.grad.add_(box.pop())


def _holders(box: list[Any]) -> int:
    return sys.getrefcount(box[0]) + sys.getrefcount(box[0]._storage)


_NO_OTHER_HOLDER = _holders([shape_only(make_spec((), float32))])


def _owned(box: list[Any], like: Spec) -> Tensor:
    """A gradient that shares memory with nothing, and has the strides of its tensor.

    It is copied only if need be. A view has other holders, so we let go of it, and see whether its
    storage has any left.
    """
    if box[0]._spec is like is box[0]._storage.spec and _holders(box) == _NO_OTHER_HOLDER:
        x = box[0]
        is_plain = type(x) is Tensor and not (x._requires_grad or x._storage.exported or like.kind)
        if is_plain and modes.tracer is None:
            x._versions = [0]
            return box.pop()
        del x
    grad: Tensor = box.pop()
    if like.kind or grad._spec.axes:
        return like.leaf_grad(grad)
    spec, wanted = grad._spec, like if like.is_contiguous else like.preserved()
    same_order = spec.strides == wanted.strides or (spec.is_contiguous and wanted.is_contiguous)
    stored = grad._storage.spec
    whole = (stored is spec or grad._storage.nbytes == grad.nbytes) and not grad._storage.exported
    if same_order and whole and not grad._requires_grad and modes.tracer is None:
        box.append(assemble(spec, grad._storage, grad._offset, [0]))
        del grad
        if _holders(box) == _NO_OTHER_HOLDER:
            if spec.strides != wanted.strides:
                box[0]._spec = make_spec(spec.shape, spec.dtype, spec.device, wanted.strides)
            return box.pop()
        grad = box.pop()
    return grad._copy_strided(wanted.strides)


def edge_of(tensor: Tensor) -> Edge | None:
    """Where a tensor's gradient must be sent. A view must have been refreshed."""
    if tensor._node is not None:
        return tensor._node, tensor._output
    if not tensor._requires_grad:
        return None
    state = tensor._leaf or tensor._leaf_state()
    known = state.accumulator
    node = known() if known else None
    if node is None or node.specs[0] is not tensor._spec:
        node = _new_accumulator()
        node.edges, node.specs = (), (tensor._spec,)
        node.sequence, node.hooks, node.variable = now(), None, tensor
        if state.hooks:
            node.hooks_of(0)
        reference = weakref.ref(node)
        # Another thread may have come first. None runs between this test and the assignment.
        if state.accumulator is not known:
            return edge_of(tensor)
        state.accumulator = reference
    return node, 0


def attach(tensor: Tensor, edge: Edge | None) -> Tensor:
    """Give a tensor a new history. A request to retain its gradient moves along."""
    old = tensor._node
    retained = old and old.hooks and old.hooks.retained.pop(tensor._output, None)
    tensor._node, tensor._output = edge or (None, 0)
    tensor._requires_grad = edge is not None
    if retained:
        retain(tensor)
    return tensor


def retain(tensor: Tensor) -> None:
    """Have the engine fill in a computed tensor's `grad`."""
    if (node := tensor._node) is not None:
        tensor._leaf_state()
        node._hook_tables().retained[tensor._output] = weakref.ref(tensor)


class Saved:
    """A tensor kept for backward, without its history: the node knows that already."""

    __slots__ = ("parts", "version")
    parts: tuple[Spec, Storage, int, list[int]]
    version: int

    @property
    def tensor(self) -> Tensor:
        return assemble(*self.parts)

    def unpack(self, owner: object) -> Tensor:
        """A new tensor of the elements, if they are as they were. `owner` is named in the error."""
        tensor: Tensor = assemble(*self.parts)
        if tensor._versions[0] != self.version:
            raise overwritten(owner, tensor._spec, self.version, tensor._version)
        return tensor


class Packed(Saved):
    """What a pack hook made of a saved tensor. Its version is the hooks' business."""

    __slots__ = ("packed", "unpack_hook")

    def __init__(self, tensor: Tensor) -> None:
        assert modes.saved_hooks is not None
        pack_hook, self.unpack_hook = modes.saved_hooks
        version = tensor._version
        with switched(grad=False, saved_hooks=None):
            packed = pack_hook(tensor)
        if tensor._version != version:
            raise RuntimeError("a pack hook must not modify its tensor in place")
        self.packed = tensor._alias() if packed is tensor else packed  # A result would be a cycle.

    def unpack(self, owner: object) -> Tensor:
        tensor = self.unpack_hook(self.packed)
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"backward: an unpack hook must return a tensor, not {describe(tensor)}"
            )
        return tensor._alias()


def kept(tensor: Tensor) -> Saved:
    """Keep a tensor for backward as it is."""
    saved = Saved()
    saved.parts = tensor._spec, tensor._storage, tensor._offset, tensor._versions
    saved.version = tensor._versions[0]
    return saved


def is_packable(tensor: Tensor) -> bool:
    """Hooks get no dual tensor, since what they restore would have lost its tangent."""
    return tensor._spec.kind != "dual"


def save(tensor: Tensor) -> Saved:
    """Keep a tensor for backward, through this thread's pack hook if there is one."""
    return Packed(tensor) if modes.saved_hooks and is_packable(tensor) else kept(tensor)


def already_released(node: object) -> RuntimeError:
    return RuntimeError(
        f"backward: an earlier backward pass freed what {node} had saved; pass"
        " retain_graph=True to that one to go through the graph a second time"
    )


def overwritten(owner: object, spec: Spec, saved: int, current: int) -> RuntimeError:
    return RuntimeError(
        f"backward: {owner} needs a tensor of shape {spec.shape} that was modified in place after"
        f" it was saved (version {saved}, now {current}); clone it before modifying it"
    )
