"""How a tensor under `vmap` is held: the spec of one example, over the storage of them all.

Each `vmap` has an *axis*. A batched tensor names the axes along which it varies, and its *physical*
tensor has a leading dimension for each. Axes have no order among themselves, so transformations
nest in any.

Autograd records batched tensors like any others. A backward pass that starts inside a `vmap` finds
its axis open, and gives a gradient for each example. One that starts after it adds them up.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

from rillflow._core.autograd.graph import Grads, Node, attach, edge_of
from rillflow._core.autograd.views import link_to
from rillflow._core.duals import linear_map
from rillflow._core.modes import modes, switched
from rillflow._core.spec import Shape, Spec, make_spec
from rillflow._core.tensor import Tensor


class Axis:
    """Names a batch dimension. Batches reuse axes, so that specs, calls and plans come again."""

    __slots__ = ("batch", "number")
    batch: Callable[[], Batch | None]

    def __init__(self, number: int) -> None:
        self.number = number

    @property
    def is_open(self) -> bool:
        return (batch := self.batch()) is not None and batch.is_open


_free_axes: list[tuple[int, Axis]] = []
_next_number = itertools.count().__next__


class Batch:
    """The examples of one `vmap`, as a context manager.

    It keeps its axis for as long as a graph leads back into it.
    """

    __slots__ = ("__weakref__", "_outer", "axis", "is_open", "randomness", "reverse_modes", "size")
    _release = staticmethod(functools.partial(heapq.heappush, _free_axes))

    def __init__(self, size: int, randomness: str = "error") -> None:
        self.size, self.randomness, self.is_open = size, randomness, False
        self.reverse_modes = 0
        """How many functions are being recorded for a backward pass inside this batch."""
        try:
            self.axis = heapq.heappop(_free_axes)[1]
        except IndexError:
            self.axis = Axis(_next_number())
        self.axis.batch = weakref.ref(self)

    def __enter__(self) -> Self:
        self._outer, self.is_open = modes.batches, True
        modes.batches = (*self._outer, self)
        return self

    def __exit__(self, *exception: object) -> None:
        modes.batches, self._outer, self.is_open = self._outer, (), False

    def __del__(self) -> None:
        self._release((self.axis.number, self.axis))


def refuse_escaped() -> NoReturn:
    raise RuntimeError("this tensor comes from inside a vmap that has ended; return it instead")


class BatchedSpec(Spec):
    """Its shape and strides are those of one example."""

    __slots__ = ("axes", "physical")
    kind = "batched"
    physical: Spec

    def __init__(self, physical: Spec, axes: tuple[Axis, ...]) -> None:
        shape, strides = physical.shape[len(axes) :], physical.strides[len(axes) :]
        super().__init__(shape, physical.dtype, physical.device, strides)
        self.physical, self.axes = physical, axes

    def to_plain(self, tensor: Tensor) -> NoReturn:
        if not any(axis.is_open for axis in self.axes):
            refuse_escaped()
        raise RuntimeError(
            "under vmap this tensor has a value for each example, so Python can neither read it nor"
            " take a branch or a shape from it; use where() or masked_fill()"
        )

    stored = to_plain

    def grad_for(self, tensor: Tensor, owner: Spec) -> Tensor:
        return self.physical.grad_for(tensor, owner)


@functools.lru_cache(maxsize=4096)
def batched_spec(physical: Spec, axes: tuple[Axis, ...]) -> Spec:
    return BatchedSpec(physical, axes) if axes else physical


def sizes_of(specs: Iterable[Spec | None]) -> dict[Axis, int]:
    """The axes that any of these has, and their sizes."""
    return {axis: x.physical.shape[i] for x in specs if x for i, axis in enumerate(x.axes)}


def with_axes(example: Spec, sizes: dict[Axis, int]) -> Spec:
    """The spec of fresh memory, in which the examples lie one after another."""
    if not sizes:
        return example
    outer = make_spec((*sizes.values(), example.numel), example.dtype)
    physical = example.restrided(
        (*sizes.values(), *example.shape), (*outer.strides[:-1], *example.strides)
    )
    return batched_spec(physical, tuple(sizes))


# These four leave autograd out.


def all_examples(x: Tensor) -> Tensor:
    """The physical tensor."""
    return x._with_spec(x._spec.physical) if x._spec.axes else x


def mapped_like(model: Tensor, physical: Tensor) -> Tensor:
    """The inverse of `all_examples`."""
    axes = model._spec.axes
    return physical._with_spec(batched_spec(physical._spec, axes)) if axes else physical


def hide_axis(x: Tensor, axis: Axis) -> Tensor:
    """Make the first dimension an axis."""
    return x._with_spec(batched_spec(x._spec.physical, (*x._spec.axes, axis)))


def show_axis(x: Tensor, axis: Axis) -> Tensor:
    """Make an axis the first dimension."""
    axes = x._spec.axes
    if axes[-1] is not axis:
        x = all_examples(x).movedim(axes.index(axis), len(axes) - 1)
    rest = tuple([other for other in axes if other is not axis])
    return x._with_spec(batched_spec(x._spec.physical, rest))


class BatchingBackward(Node):
    """Where a gradient enters or leaves a batch."""

    __slots__ = ("_undo",)

    def __init__(self, source: Tensor, result: Tensor, undo: Callable[[Tensor], Tensor]) -> None:
        super().__init__([edge_of(source)], [result._spec])
        self._undo = undo

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return [None if grad is None else self._undo(grad) for grad in grads]


def _recorded(source: Tensor, result: Tensor, undo: Callable[[Tensor], Tensor]) -> Tensor:
    source._refresh()
    if modes.grad and source._requires_grad:
        attach(result, (BatchingBackward(source, result, undo), 0))
    return result


def _crossing(x: Tensor, result: Tensor, batch: Batch, step: Any, inverse: Any) -> Tensor:
    def undo(grad: Tensor) -> Tensor:
        if batch.is_open:
            raise RuntimeError(
                "a backward pass that starts inside vmap cannot leave it; use func.grad or func.vjp"
            )
        return inverse(grad, batch)

    _recorded(x, result, undo)._view = link_to(x, ((step, {"batch": batch}),), modes.grad)
    return result


@linear_map
def into_batch(x: Tensor, batch: Batch) -> Tensor:
    """A view in which the first dimension is the batch."""
    if x._spec.kind == "sparse":
        raise NotImplementedError(
            "vmap: a sparse tensor cannot be mapped; its in_dims must be None"
        )
    return _crossing(x, hide_axis(x, batch.axis), batch, into_batch, out_of_batch)


@linear_map
def out_of_batch(x: Tensor, batch: Batch) -> Tensor:
    """A view in which the batch is the first dimension."""
    if x._spec.kind == "sparse":
        raise NotImplementedError(
            "vmap: a sparse tensor cannot be stacked as a result; return its values() or to_dense()"
        )
    x = _repeated(x, {batch.axis: batch.size})
    return _crossing(x, show_axis(x, batch.axis), batch, out_of_batch, into_batch)


def batch_result(x: Tensor, batch: Batch, dim: int = 0) -> Tensor:
    """`out_of_batch`, for the caller to keep. It holds on to the batch only if it has to."""
    result = out_of_batch(x, batch)
    result = result.movedim(0, dim) if dim else result
    if (link := result._view) and batch.axis in link.base._spec.axes and not x.requires_grad:
        result._view = None
    return result


@linear_map
def _repeated(x: Tensor, sizes: dict[Axis, int]) -> Tensor:
    """The same values for each example. The engine adds their gradients up, if it should."""
    missing = [(axis, size) for axis, size in sizes.items() if axis not in x._spec.axes]
    if not missing:
        return x
    result: Tensor = x._alias()
    for axis, size in missing:
        result = hide_axis(result.expand(size, *x._spec.shape), axis)
    return _recorded(x, result, lambda grad: grad)


def writable_with(target: Tensor, *sources: Any) -> Tensor:
    """A fresh tensor, or a copy of it with room for each example of the sources."""
    for source in sources:
        if isinstance(source, Tensor) and source._spec.axes:
            sizes = sizes_of(x._spec for x in sources if isinstance(x, Tensor))
            is_enough = sizes.keys() <= set(target._spec.axes)
            return target if is_enough else _repeated(target, sizes).clone()
    return target


def writable_with_draws(target: Tensor) -> Tensor:
    """Likewise, for the random numbers that differ between examples."""
    sizes = {x.axis: x.size for x in modes.batches if x.randomness == "different"}
    return target if sizes.keys() <= set(target._spec.axes) else _repeated(target, sizes).clone()


def gradient_for(grad: Tensor, owner: Spec) -> Tensor:
    """A gradient with its owner's axes, and otherwise only open ones.

    So a gradient rule may write any operand's examples into zeros made from its gradient.
    """
    if grad._spec.kind == "sparse":  # Its spec's `grad_for` comes back with the values.
        return grad
    for axis in grad._spec.axes:
        if axis not in owner.axes and not axis.is_open:
            grad = out_of_batch(grad, batch_of(axis)).sum(0)
    return _repeated(grad, sizes_of([owner])) if owner.axes else grad


def batch_of(axis: Axis) -> Batch:
    if (batch := axis.batch()) is None:
        refuse_escaped()
    return batch


def drawn_per_example(draw: Callable[[Shape], Tensor]) -> Tensor:
    """Random numbers under `vmap`. `draw` takes the sizes to put before an example's shape."""
    if modes.tracer is not None and modes.tracer.kind == "recorded":
        modes.tracer.refuse("a plan's key lacks the batches")
    if any(batch.randomness == "error" for batch in modes.batches):
        raise RuntimeError('random numbers under vmap need randomness="different" or "same"')
    varied = [batch for batch in modes.batches if batch.randomness == "different"]
    with switched(batches=()):
        values = draw(tuple(batch.size for batch in varied))
    return values._with_spec(batched_spec(values._spec, tuple(batch.axis for batch in varied)))
