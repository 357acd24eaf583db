"""The handler of batched tensors: fold one axis into the operands, and call the primitive again.

It works below autograd, so gradient rules see one example. Its calls have plans, which hold the
folded calls. `_core/folds.py` says how a primitive gets its rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow import _lazy
from rillflow._core import folds
from rillflow._core.autograd.views import link_to
from rillflow._core.autograd.vjp import Derivative, Product
from rillflow._core.batching import (
    Axis,
    Batch,
    batch_of,
    hide_axis,
    into_batch,
    out_of_batch,
    refuse_escaped,
    show_axis,
    sizes_of,
    with_axes,
)
from rillflow._core.device import META
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.folds import Examples, Fold, Place
from rillflow._core.modes import modes
from rillflow._core.spec import Shape, Spec, stride_order
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import empty
from rillflow._ops.shape.conversion import copy_p
from rillflow._ops.shape.shaping import stack


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x._spec.shape == shape else x.reshape(shape)


def _folded(x: Tensor, place: Place) -> Tensor:
    """Move the first dimension to its place."""
    size = x._spec.shape[0]
    if place.dim:
        x = _shaped(x, (size, *place.shape)).movedim(0, place.dim)
    return _shaped(x, place.folded(size))


def _unfolded(x: Tensor, place: Place, size: int, example: Spec) -> Tensor:
    """The inverse of `_folded`."""
    if place.dim:
        x = _shaped(x, place.apart(size)).movedim(place.dim, 0)
    return _shaped(x, (size, *example.shape))


def _as_inferred(result: Tensor, wanted: Spec) -> Tensor:
    """Copy the examples if need be, so that they allow every view that one alone would."""
    spec = result._spec
    if spec is wanted or (spec.dtype is wanted.dtype and spec.lies_as(wanted)):
        return result
    return copy_p(result, dtype=wanted.dtype, order=stride_order(wanted.strides))


@handler("batched")
class BatchedCall(Call):
    unwraps = True

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        super().__init__(primitive, operands, attrs)
        if self.redispatch is not None:
            return
        self.axis = next(x.axes[-1] for x in self.operands if x and x.axes)
        self.fold = self.fold_for(self.axis)
        if self.fold is None and (steps := primitive.decompose) is not None:
            self.redispatch = lambda operands, out: steps(*operands, **attrs)

    def _placed(self, results: Sequence[Spec]) -> tuple[Spec, ...]:
        self.sizes = sizes_of(self.operands)
        if not all(sizes_of([x]).items() <= self.sizes.items() for x in self.operands):
            refuse_escaped()  # A later batch has its axis now.
        return tuple(with_axes(x, self.sizes) for x in results)

    def _bind(self) -> None:
        return None

    @_lazy.attribute
    def derivative(self) -> Derivative:
        return Derivative(self, _BatchedProduct)

    def fold_for(self, axis: Axis) -> Fold | None:
        primitive, batched = self.primitive, [bool(x and axis in x.axes) for x in self.operands]
        call = Examples(self.sizes[axis], self.operands, batched, self.results, self.attrs)
        if primitive.batch is not None:
            fold = primitive.batch(call)
        elif primitive.formula is not None:
            fold = folds.broadcasting(call)
        else:
            fold = folds.leading(call) if {"dim", "dims"} & self.attrs.keys() else None
        return fold or folds.by_labels(call, primitive.sbp(*self.operands, **self.attrs))

    def _operand(self, x: Any, place: Place | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        if place is None:
            return x._alias() if x._requires_grad else x
        if self.axis in x._spec.axes:
            return _folded(show_axis(x, self.axis), place)
        return _folded(x._alias().expand(self.sizes[self.axis], *x._spec.shape), place)

    def _folded_call(self, fold: Fold, operands: Sequence[Any], **out: Any) -> Sequence[Tensor]:
        given = map(self._operand, operands, fold.operands)
        results = (fold.function or self.primitive)(*given, **fold.attrs, **out)
        return [results] if self.single else results

    def _looped(self, operands: Sequence[Any]) -> list[Tensor]:
        def example(x: Any, i: int) -> Any:
            is_batched = isinstance(x, Tensor) and self.axis in x._spec.axes
            return show_axis(x, self.axis)[i] if is_batched else self._operand(x, None)

        rows = [
            self.primitive(*(example(x, i) for x in operands), **self.attrs)
            for i in range(self.sizes[self.axis])
        ]
        return [stack(rows)] if self.single else list(map(stack, zip(*rows, strict=True)))

    def unwrapped_run(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        size = self.sizes[self.axis]
        if not size and self.window is None:
            nothing = (empty(0, *x.shape, dtype=x.dtype, device=x.device) for x in self.results)
            return [hide_axis(x, self.axis) for x in nothing]
        if (fold := self.fold) is None:
            results = self._looped(operands)
        else:
            made = zip(self._folded_call(fold, operands), fold.results, self.results, strict=True)
            results = [_unfolded(x, place, size, spec) for x, place, spec in made]
        results = [hide_axis(x, self.axis) for x in results]
        return results if self.window else list(map(_as_inferred, results, self.results))

    def run(self, operands: Sequence[Any]) -> Any:
        results = self.unwrapped_run(operands)
        if self.window is not None and self.primitive.grad is not None:
            results[0]._view = link_to(operands[0], ((self.primitive, self.attrs),), modes.grad)
        return results[0] if self.single else tuple(results)

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        """The primitives that write in place have folds that only take views."""
        if any(self.sizes.keys() - set(target._spec.axes) for target in targets):
            raise RuntimeError(
                "under vmap the values differ between examples, but the target is one tensor for"
                " all; make it with new_zeros() or zeros_like() of a mapped one, or map it too"
            )
        assert self.fold is not None
        into = tuple(map(self._operand, (x.data for x in targets), self.fold.results))
        self._folded_call(self.fold, operands, out=into[0] if self.single else into)


class _BatchedProduct(Product):
    """Spares a shared weight a gradient for each example, if the engine would only add them up.

    It then applies the gradient rules to the folded call.
    """

    __slots__ = ("_shortcuts",)

    def __init__(self, derivative: Derivative, needs: tuple[bool, ...]) -> None:
        super().__init__(derivative, needs)
        call: Any = derivative.call
        self._shortcuts: list[tuple[Axis, Callable[[Sequence[Any]], Any]]] = []
        for axis in () if call.primitive.formula else call.sizes:
            fold = call.fold_for(axis)
            if fold and not fold.function and call.sizes[axis]:
                pairs = zip(fold.operands, needs, strict=True)
                if any(needed and place is None for place, needed in pairs):
                    whole = _folded_metadata(call, axis, fold).derivative.product(needs)
                    run = functools.partial(self._for_all_examples, axis, fold, whole)
                    self._shortcuts.append((axis, run))
        if self._shortcuts:
            self.evaluate = self._evaluate

    def _evaluate(self, values: Sequence[Any]) -> Any:
        for axis, run in self._shortcuts:
            if not axis.is_open:
                return run(values)
        return self.plans.run(values)

    def _for_all_examples(
        self, axis: Axis, fold: Fold, whole: Product, values: Sequence[Any]
    ) -> list[Tensor | None]:
        batch: Batch = batch_of(axis)
        places = [*fold.operands, *fold.results]
        given = [*fold.results, *(places[slot] for slot in self.saves)]
        grads = whole.evaluate(
            [
                _folded(out_of_batch(x, batch), place) if place and x is not None else x
                for x, place in zip(values, given, strict=True)
            ]
        )
        return [
            into_batch(_unfolded(grad, place, batch.size, spec), batch)
            if place and grad is not None
            else grad
            for grad, place, spec in zip(
                grads, fold.operands, self.derivative.call.operands, strict=True
            )
        ]


def _folded_metadata(call: BatchedCall, axis: Axis, fold: Fold) -> Call:
    """The folded call, on the meta device."""

    def folded(x: Spec | None, place: Place | None) -> Spec | None:
        if x is None or x.is_number:
            return x
        example = x.new(place.folded(call.sizes[axis])) if place else x
        others = {other: size for other, size in sizes_of([x]).items() if other is not axis}
        return with_axes(example.on(META), others)

    specs = list(map(folded, call.operands, fold.operands))
    return (BatchedCall if sizes_of(specs) else Call)(call.primitive, specs, fold.attrs)
