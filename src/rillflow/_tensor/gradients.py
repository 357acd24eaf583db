"""Asking for gradients: `backward`, `grad`, hooks and detaching."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from rillflow._core import dialect
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.autograd import engine, graph
from rillflow._core.autograd.graph import Edge, Grads, Node
from rillflow._core.batching import Batch, batch_result, into_batch
from rillflow._core.checks import describe
from rillflow._core.dispatch.foreach import at_once
from rillflow._core.dispatch.operator import FLOW, METHOD, PROPERTY, install, operator
from rillflow._core.dispatch.overrides import overridable
from rillflow._core.hooks import RemovableHandle, add_hook
from rillflow._core.modes import modes
from rillflow._ops.creation.factories import ones, zeros
from rillflow._ops.shape.conversion import assign_p


class GradientEdge(NamedTuple):
    """A tensor's edge in the autograd graph. It stands for the tensor without keeping it alive."""

    node: Node
    output_nr: int


Place: TypeAlias = Tensor | GradientEdge
Places: TypeAlias = Place | Iterable[Place] | Mapping[str, Place]
Seeds: TypeAlias = Tensor | Iterable[Tensor | None] | None


def _listed(name: str, places: Any) -> list[Place]:
    if isinstance(places, Tensor):
        return [places]
    places = places.values() if isinstance(places, Mapping) else places
    several = isinstance(places, Iterable) and not isinstance(places, Place)
    items = list(places) if several else [places]
    for item in items:
        if not isinstance(item, Place):
            raise TypeError(f"{name} must be tensors, not {describe(item)}")
    return items


def _edges(name: str, places: Sequence[Place]) -> list[Edge]:
    edges: list[Edge] = []
    for position, place in enumerate(places):
        edge = engine.current_edge(place) if isinstance(place, Tensor) else place
        if edge is None:
            raise RuntimeError(
                f"{name} {position} does not require gradients, nor does anything that went into it"
            )
        edges.append(edge)
    return edges


def _targets(caller: str, inputs: Sequence[Place]) -> list[Edge]:
    if not inputs:
        raise RuntimeError(f"{caller}: inputs must not be empty")
    return _edges(f"{caller}: input", inputs)


def _spec_at(edge: Edge) -> Spec:
    return edge[0].specs[edge[1]]


def _seed(caller: str, output: Spec, given: Tensor | None) -> Tensor:
    if given is None:
        is_implied = not output.dtype.is_complex or dialect.current().has_oneflow_autograd
        if output.numel != 1 or not is_implied:
            raise RuntimeError(
                f"{caller}: an output of shape {output.shape} and {output.dtype} needs its"
                " gradient passed in; only a real scalar's is implied"
            )
        return ones(output.shape, dtype=output.dtype, device=output.device)
    if (given.shape, given.dtype.is_complex) != (output.shape, output.dtype.is_complex):
        raise RuntimeError(
            f"{caller}: a gradient must match its output, {output.dtype} of shape {output.shape};"
            f" got {given.dtype} of shape {given._spec.shape}"
        )
    return given


def _given(caller: str, seeds: Seeds, count: int) -> Grads:
    """What the caller passed as the gradient of each of `count` outputs."""
    if seeds is None:
        return [None] * count
    several = isinstance(seeds, Iterable) and not isinstance(seeds, Tensor)
    given: list[Any] = list(seeds) if several else [seeds]
    for seed in given:
        if not isinstance(seed, Tensor | None):
            raise TypeError(f"{caller}: a gradient must be a tensor or None, not {describe(seed)}")
    if len(given) != count:
        raise RuntimeError(f"{caller}: {count} outputs need as many gradients, got {len(given)}")
    return given


def _seeded(caller: str, roots: Sequence[Edge], given: Grads) -> list[tuple[Edge, Tensor]]:
    pairs = zip(roots, given, strict=True)
    return [(root, _seed(caller, _spec_at(root), seed)) for root, seed in pairs]


# `backward` and `grad` run the user's hooks and Functions, whose exceptions must come out as they
# were raised. So these two are not wrapped as operators, and name themselves.


@overridable
def backward(
    tensors: Places,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Places | None = None,
) -> None:
    """Add the gradient of the tensors to the `grad` of every leaf, or only of `inputs`.

    `create_graph` records the pass itself, for higher derivatives. Saved tensors are freed along
    the way, unless `retain_graph` is true.
    """
    if modes.batches and modes.backward is None:
        raise RuntimeError("backward: under vmap each example has a gradient; use func.grad")
    roots = _edges("backward: output", _listed("backward: outputs", tensors))
    seeds = _seeded("backward", roots, _given("backward", grad_tensors, len(roots)))
    if modes.tracer is not None and modes.backward is None:
        seeds = [(root, modes.tracer.seed_of_backward(seed)) for root, seed in seeds]
    targets = None
    if inputs is not None:
        places = _listed("backward: inputs", inputs)
        targets = _targets("backward", places)
        for place in places:
            if isinstance(place, Tensor):
                graph.retain(place)
    keep_graph = create_graph if retain_graph is None else retain_graph
    engine.accumulate_gradients(seeds, targets, keep_graph=keep_graph, create_graph=create_graph)


@overridable
def grad(
    outputs: Places,
    inputs: Places,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """The gradient of the outputs for each input, in a tuple, or a dict if `inputs` is one.

    No leaf's `grad` changes. An input that the outputs do not depend on is an error, None with
    `allow_unused`, or zeros with `materialize_grads`. With `is_grads_batched`, `grad_outputs` and
    the results have one more dimension in front, over which the pass is mapped.

    >>> x = flow.tensor(3.0, requires_grad=True)
    >>> (slope,) = flow.autograd.grad(x**3, x, create_graph=True)
    >>> flow.autograd.grad(slope, x)
    (tensor(18.),)
    """
    if not only_inputs:
        raise ValueError("grad: only_inputs must be true; backward() fills in every leaf")
    if materialize_grads and allow_unused is not None and not allow_unused:
        raise ValueError("grad: materialize_grads needs allow_unused to be true or unset")
    roots = _edges("grad: output", _listed("grad: outputs", outputs))
    targets = _targets("grad", _listed("grad: inputs", inputs))
    given = _given("grad", grad_outputs, len(roots))
    keep_graph = create_graph if retain_graph is None else retain_graph

    def one_pass(given: Grads) -> Grads:
        seeds = _seeded("grad", roots, given)
        return engine.find_gradients(
            seeds, targets, keep_graph=keep_graph, create_graph=create_graph
        )

    grads = _in_batches(one_pass, given) if is_grads_batched else one_pass(given)
    for position, spec in enumerate(map(_spec_at, targets)):
        if grads[position] is None and materialize_grads:
            unused = zeros(spec.shape, dtype=spec.dtype, device=spec.device)
            grads[position] = unused.requires_grad_(bool(create_graph))
        elif grads[position] is None and not allow_unused:
            raise RuntimeError(
                f"grad: the outputs do not depend on input {position}; allow_unused=True gives"
                " None for it"
            )
    return dict(zip(inputs, grads, strict=True)) if isinstance(inputs, Mapping) else tuple(grads)


def _in_batches(one_pass: Callable[[Grads], Grads], given: Sequence[Any]) -> Grads:
    sizes = {len(seed) if seed is not None and seed.ndim else 0 for seed in given}
    if len(sizes) != 1 or not (size := sizes.pop()):
        shapes = [None if seed is None else seed._spec.shape for seed in given]
        raise RuntimeError(
            f"grad: batched grad_outputs must share a non-empty first dimension, got {shapes}"
        )
    with Batch(size) as batch:
        grads = one_pass([into_batch(seed, batch) for seed in given])
        return [None if x is None else batch_result(x, batch) for x in grads]


_backward = inspect.unwrap(backward)


def _backward_method(
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add this tensor's gradient to the `grad` of every leaf that went into it.

    >>> x = flow.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    tensor([2., 4.])
    """
    _backward(input, gradient, retain_graph, create_graph, inputs=inputs)


_backward_method.__name__ = _backward_method.__qualname__ = "backward"
install(METHOD, "backward", overridable(_backward_method))


@operator(FLOW | METHOD)
def detach(input: Tensor) -> Tensor:
    """The same elements, outside the autograd graph. Writes through either tensor reach both."""
    return input._spec.primal(input)._alias()


@operator(FLOW | METHOD)
def detach_(input: Tensor) -> Tensor:
    """Take the tensor out of the autograd graph."""
    if input._view is not None:
        raise RuntimeError("a view cannot be detached in place; use detach()")
    if (values := input._spec.primal(input)) is not input:
        input._take_payload(values)
    return graph.attach(input, None)


@operator(METHOD)
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Set `requires_grad`, and return the tensor."""
    input.requires_grad = requires_grad
    return input


def _check_requires_grad(input: Tensor) -> None:
    if not input.requires_grad:
        raise RuntimeError("the tensor does not require gradients")


def gradient_edge(input: Tensor) -> GradientEdge:
    _check_requires_grad(input)
    return GradientEdge(*_edges("input", [input])[0])


@operator(METHOD)
def retain_grad(input: Tensor) -> None:
    """Have `backward` fill in `grad`, although this tensor is not a leaf."""
    _check_requires_grad(input)
    graph.retain(input)


@operator(PROPERTY)
def retains_grad(input: Tensor) -> bool:
    """Whether `retain_grad` is in force."""
    node = input.grad_fn
    return node is not None and node.hooks is not None and input._output in node.hooks.retained


@operator(PROPERTY)
def output_nr(input: Tensor) -> int:
    """Which of its `grad_fn`'s results the tensor is."""
    input._refresh()
    return input._output


@operator(METHOD)
def register_hook(input: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(grad)` whenever this tensor's gradient is ready. What it returns replaces that."""
    node, output = gradient_edge(input)
    return add_hook(node.hooks_of(output), hook)


@operator(METHOD)
def register_post_accumulate_grad_hook(
    input: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook(leaf)` whenever a gradient has been added to this leaf's `grad`."""
    _check_requires_grad(input)
    if not input.is_leaf:
        raise RuntimeError("the tensor must be a leaf")
    return add_hook(input._leaf_state().after_accumulating, hook)


def clear_gradients(leaves: Iterable[Tensor], set_to_none: bool) -> None:
    grads = []
    for leaf in leaves:
        if set_to_none:
            leaf.grad = None
        elif leaf.grad is not None:
            graph.attach(leaf.grad, None)._view = None
            grads.append(leaf.grad)
    if grads and at_once(assign_p, grads, 0, out=[grads]) is None:
        for grad in grads:
            grad.zero_()
