"""Softmax and its gradient, in any floating dtype: a row at a time, or a stripe of columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.reduction import SUM, Monoid
from rillflow._backends.cpu.registry import always, tuned_for_real
from rillflow._backends.cpu.rows import Rows, row_starts
from rillflow._backends.cpu.runtime.kernel import Kernel, Task
from rillflow._backends.cpu.slabs import STRIPE, Slabs, stripes
from rillflow._backends.elements import BYTES, Elements
from rillflow._backends.formula_math import MATH
from rillflow._codegen.language import (
    F64,
    Pointer,
    Type,
    Value,
    Variable,
    larger,
    loop,
    only_first,
    target,
    vectors,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.spec import Spec
from rillflow._ops.nn.softmax import softmax_backward_p, softmax_p

_PEAK = Monoid(larger, np.fmax, -math.inf)
_FEWEST_COLUMNS, _LONGEST_COLUMN = 8, 4096

Place = tuple[Value, Value | None]
"""A vector's offset, and its count."""

Term = Callable[[Place], Value]


class _Lines(Protocol):
    """The elements that some softmaxes span."""

    def places(self) -> Iterator[Place]:
        """A pass over them."""

    def reduce(self, monoid: Monoid, wide: Type, term: Term, then: Any) -> Callable[[], Value]:
        """A pass that reduces each line. Later ones can ask for `then` of their place's result."""


class _Row:
    def __init__(self, start: Value, length: Value) -> None:
        self._start, self._length = start, length

    def places(self) -> Iterator[Place]:
        return vectors(self._start, self._start + self._length)

    def reduce(self, monoid: Monoid, wide: Type, term: Term, then: Any) -> Callable[[], Value]:
        lanes = Variable(monoid.start(wide))
        for place in self.places():
            value = only_first(place[1], term(place), monoid.neutral).to(wide)
            lanes.value = monoid.combine(lanes.value, value)
        result = then(monoid.of_lanes(lanes.value).splat(target().lanes))
        return lambda: result


class _Columns:
    """Each reduction takes a stripe's worth of scratch memory."""

    _column: Value

    def __init__(
        self, scratch: Pointer, start: Value, length: Value, step: Value, width: Value
    ) -> None:
        self._scratch, self._start = scratch.cast(F64), start
        self._length, self._step, self._width = length, step, width

    def places(self) -> Iterator[Place]:
        for row in loop(0, self._length):
            for column, count in vectors(0, self._width):
                self._column = column
                yield self._start + row * self._step + column, count

    def reduce(self, monoid: Monoid, wide: Type, term: Term, then: Any) -> Callable[[], Value]:
        totals, self._scratch = self._scratch.cast(wide), self._scratch + STRIPE
        for i in loop(0, self._width, target().lanes):
            totals.store(i, monoid.start(wide))
        for place in self.places():
            value = term(place).to(wide)
            totals.store(self._column, monoid.combine(totals.load(self._column), value))
        for i in loop(0, self._width, target().lanes):
            value = then(totals.load(i))
            results = totals.cast(value.type * 1)  # Narrower ones overwrite only what was read.
            results.store(i, value)
        return lambda: results.load(self._column)


def _forward(lines: _Lines, log: bool, result: Elements, x: Elements) -> None:
    element = x.register
    m, keeps_powers = MATH[element], not log and x.dtype.itemsize >= 4  # Or it would round twice.
    peak = lines.reduce(_PEAK, element, lambda place: x.load(*place), lambda peak: peak)

    def power(place: Place) -> Value:
        value: Value = m.exp(x.load(*place) - peak())
        if keeps_powers:
            result.store(place[0], value, place[1])
        return value

    def finish(total: Value) -> Value:
        return m.log(total.to(element)) if log else 1.0 / total.to(element)

    factor = lines.reduce(SUM, F64, power, finish)
    for i, count in lines.places():
        if log:
            value = x.load(i, count) - peak() - factor()
        else:
            value = (result.load(i, count) if keeps_powers else power((i, count))) * factor()
        result.store(i, value, count)


def _backward(lines: _Lines, log: bool, result: Elements, g: Elements, y: Elements) -> None:
    element = y.register

    def term(place: Place) -> Value:
        return g.load(*place) if log else g.load(*place) * y.load(*place)

    total = lines.reduce(SUM, F64, term, lambda total: total.to(element))
    for i, count in lines.places():
        grad, value = g.load(i, count), y.load(i, count)
        grad = grad - MATH[element].exp(value) * total() if log else value * (grad - total())
        result.store(i, grad, count)


@functools.cache
def _kernel(passes: Callable[..., None], log: bool, dtype: np.dtype, by_rows: bool) -> Kernel:
    def rows(task: Task, count: Value, length: Value, per_task: Value, *arrays: Pointer) -> None:
        for start in row_starts(task, count, length, per_task):
            passes(_Row(start, length), log, *(Elements.at(x, dtype) for x in arrays))

    def columns(
        task: Task, outer: Value, length: Value, inner: Value, per_task: Value, *arrays: Pointer
    ) -> None:
        for slab, left, width in stripes(task, outer, inner, per_task):
            lines = _Columns(task.scratch, slab * length * inner + left, length, inner, width)
            passes(lines, log, *(Elements.at(x, dtype) for x in arrays))

    arrays = [BYTES] * (2 if passes is _forward else 3)
    return Kernel(rows if by_rows else columns, ["Int"] * (3 if by_rows else 4) + arrays)


def _run(
    passes: Callable[..., None], operands: Sequence[np.ndarray], dim: int, log: bool
) -> np.ndarray:
    """Columns that are too few to fill a vector, or too long for the cache, are made rows."""
    model = operands[-1]
    slabs = Slabs(model, dim)
    by_rows = slabs.inner < _FEWEST_COLUMNS or model.shape[dim] > _LONGEST_COLUMN
    shares = Rows(model, dim) if by_rows else slabs
    result = empty_in_order(model.shape, shares.order, model.dtype)
    kernel = _kernel(passes, log, model.dtype, by_rows)
    kernel(shares.tasks, *shares.sizes, result, *(in_order(x, shares.order) for x in operands))
    return result


def _work(call: Call) -> float:
    if any(x.dtype is not call.out.dtype for x in call.operands):
        return 0
    return always(call)


@tuned_for_real(softmax_p, _work, replay=True)
def _softmax(out: Spec, x: np.ndarray, *, dim: int, log: bool) -> np.ndarray:
    return _run(_forward, [x], dim, log)


@tuned_for_real(softmax_backward_p, _work, replay=True)
def _softmax_backward(
    out: Spec, g: np.ndarray, y: np.ndarray, *, dim: int, log: bool
) -> np.ndarray:
    return _run(_backward, [g, y], dim, log)
