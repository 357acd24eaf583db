"""Reverse mode: one pass over the recorded graph, from the latest node to the earliest."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any

from rillflow._core.autograd.graph import (
    AccumulateGrad,
    Edge,
    Grads,
    Node,
    NodeHooks,
    accumulate,
    edge_of,
)
from rillflow._core.autograd.patch import Patch
from rillflow._core.batching import gradient_for
from rillflow._core.checks import describe
from rillflow._core.modes import modes, settings, switched
from rillflow._core.spec import Shape, Spec
from rillflow._core.tensor import Tensor

_NO_HOOKS = NodeHooks()

_runner: Callable[..., None] | None = None

guards: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
"""Each pass runs inside these. A device adds one once a program has used several of its streams."""


def register_runner(runner: Callable[..., None] | None) -> None:
    """Have each pass go through `runner(nodes, function, *arguments)`, which `compile` needs."""
    global _runner
    _runner = runner


def current_edge(tensor: Tensor) -> Edge | None:
    tensor._refresh()
    return edge_of(tensor)


@functools.lru_cache(maxsize=4096)
def _broadcasts_to(shape: Shape, whole: Shape) -> bool:
    trailing = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, got) for size, got in trailing)


def _fit(grad: Tensor | Patch, spec: Spec, source: Node) -> Tensor:
    """Undo the broadcasting, the promotion, the batching and the sharding of the forward pass."""
    if isinstance(grad, Patch):
        grad = grad.embedded()
    if grad._spec.shape != spec.shape:
        if not _broadcasts_to(spec.shape, grad._spec.shape):
            raise RuntimeError(
                f"backward: {source} returned a gradient of shape {grad._spec.shape} for an input"
                f" of shape {spec.shape}"
            )
        grad = grad.sum_to_size(spec.shape)
    if grad._spec.dtype is not spec.dtype:
        grad = (grad if spec.dtype.is_complex else grad.real).to(spec.dtype)
    if spec.axes or grad._spec.axes:
        grad = gradient_for(grad, spec)
    return grad._spec.grad_for(grad, spec) if grad._spec.kind else grad


def count_consumers(roots: Iterable[Node], earliest: int = 0) -> dict[Node, int]:
    """How many edges lead to each node behind the roots, as far back as sequence `earliest`."""
    consumers = dict.fromkeys(roots, 0)
    stack = list(consumers)
    while stack:
        for edge in stack.pop().edges:
            if edge is not None:
                node = edge[0]
                if node in consumers:
                    consumers[node] += 1
                elif node.sequence >= earliest:
                    consumers[node] = 1
                    if node.edges:
                        stack.append(node)
    return consumers


def leading_to(targets: set[Node], nodes: Iterable[Node]) -> set[Node]:
    """The targets, and the nodes from which a gradient can flow to one."""
    found = set(targets)
    for node in sorted(nodes, key=lambda node: node.sequence):  # Inputs are recorded first.
        if any(edge and edge[0] in found for edge in node.edges):
            found.add(node)
    return found


def _replacement(grad: Tensor | None, changed: Any) -> Tensor | None:
    """What a hook put in a gradient's place, once it is checked."""
    if changed is None:
        return None
    if grad is None:
        raise RuntimeError("backward: a hook cannot replace a gradient that is None")
    if not isinstance(changed, Tensor):
        raise TypeError(f"backward: a hook must return a tensor or None, not {describe(changed)}")
    if (changed.shape, changed.dtype) != (grad.shape, grad.dtype):
        raise RuntimeError(
            f"backward: a hook must keep its gradient {grad.dtype} of shape {grad._spec.shape},"
            f" got {changed.dtype} of shape {changed._spec.shape}"
        )
    return changed


def _replacements(grads: Sequence[Tensor | None], returned: Any) -> Grads:
    """The gradients after a hook that may return others for all of them."""
    if returned is None:
        return list(grads)
    if not isinstance(returned, tuple | list):
        raise TypeError(f"backward: a hook must return a tuple or None, not {describe(returned)}")
    if len(returned) != len(grads):
        raise RuntimeError(
            f"backward: a hook must return {len(grads)} gradients or None, got {len(returned)}"
        )
    return list(map(_replacement, grads, returned))


def _diagnosed(node: Node, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
    """Run a node under anomaly detection."""
    try:
        results = node.backward(grads, needs)
        for position, grad in enumerate(results if modes.anomaly_checks_nan else ()):
            values = grad.values if isinstance(grad, Patch) else grad
            if values is not None and not values.is_meta and values.isnan().any():
                raise RuntimeError(f"backward: {node} returned nan values for input {position}")
    except Exception:
        unknown = ["  (no record was kept)"]
        origin = "".join(node.metadata.get("traceback_", unknown))
        warnings.warn(f"backward: {node} failed. It was recorded at:\n{origin}", stacklevel=2)
        raise
    return results


class BackwardPass:
    """The state of one backward pass.

    With `targets`, it runs only the nodes that lead to one. If it `captures`, it collects the
    targets' gradients and leaves every leaf's `grad` alone. Hooks may add to `finishers`,
    which are called at its end.
    """

    def __init__(
        self, roots: list[Node], targets: Sequence[Edge] | None, captures: bool, keep_graph: bool
    ) -> None:
        self.keep_graph, self.captures = keep_graph, captures
        self.captured: dict[Edge, Tensor | None] = dict.fromkeys(targets or ())
        # A node that is older than every target cannot lead to one, so a short pass through the
        # end of a long graph stays short.
        goals = {node for node, _ in self.captured}
        self.waiting = count_consumers(roots, min((node.sequence for node in goals), default=0))
        self.wanted = None if targets is None else leading_to(goals, self.waiting)
        self.finishers: list[Callable[[], None]] = []
        self.arrived: dict[Node, list[Any]] = {}
        self.patched: set[Edge] = set()  # Their totals are ours alone, so we may write to them.
        self.ready: list[tuple[int, Node]] = []
        for node in dict.fromkeys(roots):
            if not self.waiting[node]:
                heappush(self.ready, (-node.sequence, node))

    def reaches(self, node: Node | None) -> bool:
        """Whether this pass sends gradients as far as a node."""
        return node in self.waiting and (self.wanted is None or node in self.wanted)

    def _deliver(self, source: Node, edges: Sequence[Edge | None], results: Sequence[Any]) -> None:
        """Add each gradient to those that have arrived along its edge."""
        arrived = self.arrived
        for position, edge in enumerate(edges):
            if edge is None or (grad := results[position]) is None:
                continue
            node, output = edge
            specs = node.specs
            if (grads := arrived.get(node)) is None:
                if grad._spec is specs[0] and len(specs) == 1:
                    arrived[node] = [grad]
                    continue
                grads = arrived[node] = [None] * len(specs)
            if grad._spec is not specs[output]:
                if type(grad) is Patch:
                    if edge in self.patched:
                        grads[output] = grad.add_to(grads[output])
                        continue
                    self.patched.add(edge)
                grad = _fit(grad, specs[output], source)
            earlier = grads[output]
            grads[output] = grad if earlier is None else earlier + grad

    def run(self, seeds: Sequence[tuple[Edge, Tensor]], create_graph: bool) -> None:
        if _runner is None:
            self._run(seeds, create_graph)
        else:
            _runner(self.waiting, self._run, seeds, create_graph)

    def _run(self, seeds: Sequence[tuple[Edge, Tensor]], create_graph: bool) -> None:
        with switched(grad=bool(create_graph), autocast=None, backward=self):
            for edge, grad in seeds:
                self._deliver(edge[0], [edge], [grad])
            self._drain()
            for finish in self.finishers:
                finish()

    def _drain(self) -> None:
        waiting, arrived, ready, keep_graph = (
            self.waiting,
            self.arrived,
            self.ready,
            self.keep_graph,
        )
        careful = self.wanted is not None or modes.anomaly or settings.profiler is not None
        # Leaves go first, which frees their gradients' place and runs their hooks early.
        leaves: list[Node] = []
        while leaves or ready:
            node = leaves.pop() if leaves else heappop(ready)[1]
            edges = node.edges
            if node not in arrived:
                pass
            elif careful or node.hooks:
                self._careful_step(node, arrived.pop(node))
            elif edges:
                self._deliver(node, edges, node.run(arrived.pop(node), keep_graph))
            else:
                node.run(arrived.pop(node), keep_graph)
            for edge in edges:
                if edge is not None and (count := waiting.get(node := edge[0])) is not None:
                    if count > 1:
                        waiting[node] = count - 1
                    elif node.edges:
                        heappush(ready, (-node.sequence, node))
                    else:
                        leaves.append(node)

    def _observe(self, node: Node, hooks: NodeHooks, grads: Grads) -> None:
        """Show a node's finished gradients to the hooks, tensors and callers that asked."""
        for output, grad in enumerate(grads):
            if grad is None:
                continue
            for hook in list(hooks.tensor_hooks.get(output, {}).values()):
                if (changed := _replacement(grad, hook(grad))) is not None:
                    grad = grads[output] = changed
            if output in hooks.retained and (keeper := hooks.retained[output]()) is not None:
                accumulate(keeper, [grad])
            if self.captures and (node, output) in self.captured:
                self.captured[node, output] = grad

    def _careful_step(self, node: Node, grads: Grads) -> None:
        """Run a node with all that is rare: targets, hooks, anomaly detection and the profiler."""
        wanted, hooks = self.wanted, node.hooks or _NO_HOOKS
        if wanted is not None and node not in wanted:
            return
        self._observe(node, hooks, grads)
        edges = [e if e and (wanted is None or e[0] in wanted) else None for e in node.edges]
        needs = [edge is not None for edge in edges]
        if not any(needs) and (self.captures or type(node) is not AccumulateGrad):
            return
        for hook in list(hooks.before.values()):
            grads = _replacements(grads, hook(tuple(grads)))
        if all(grad is None for grad in grads):
            return
        incoming = tuple(grads) if hooks.after else ()
        backward = functools.partial(_diagnosed, node) if modes.anomaly else node.backward
        if settings.profiler is None:
            results = backward(grads, needs)
        else:
            results = settings.profiler.timed(node.name(), grads, lambda: backward(grads, needs))
        if not self.keep_graph:
            node.release()
        for hook in list(hooks.after.values()):
            fitted = tuple(
                None if edge is None or grad is None else _fit(grad, edge[0].specs[edge[1]], node)
                for edge, grad in zip(edges, results, strict=True)
            )
            results = _replacements(fitted, hook(fitted, incoming))
        self._deliver(node, edges, results)


def _run_guarded(state: BackwardPass, *arguments: Any) -> None:
    if not guards:
        return state.run(*arguments)
    with contextlib.ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard())
        state.run(*arguments)


def accumulate_gradients(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: Sequence[Edge] | None,
    *,
    keep_graph: bool,
    create_graph: bool,
) -> None:
    """Send gradients back from `seeds` into every leaf, or only into those among `targets`."""
    state = BackwardPass([edge[0] for edge, _ in seeds], targets, False, keep_graph)
    _run_guarded(state, seeds, create_graph)


def find_gradients(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: Sequence[Edge],
    *,
    keep_graph: bool,
    create_graph: bool,
) -> Grads:
    """Send gradients back from `seeds`, and return what arrives at each target."""
    state = BackwardPass([edge[0] for edge, _ in seeds], targets, True, keep_graph)
    _run_guarded(state, seeds, create_graph)
    return [state.captured[edge] for edge in targets]
