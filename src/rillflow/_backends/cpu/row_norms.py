"""Layer and RMS norm, in two passes over each row: one sums in float64, and one writes.

A mean far from zero costs no precision. The sums are of distances from the row's first element,
and the mean is subtracted in two float32 parts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.reduction import SUM
from rillflow._backends.cpu.registry import FLOAT32, FUSED_WEIGHT, tuned, tuned_for_real
from rillflow._backends.cpu.rows import Rows, row_starts, row_sums
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Float, Floats, Int, Kernel, Task
from rillflow._backends.cpu.small_reductions import reduce_small
from rillflow._backends.elements import BYTES, Elements
from rillflow._codegen import vector_math
from rillflow._codegen.language import F32, F64, Pointer, Value, constant, larger, target, vectors
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import computing_dtype, float32
from rillflow._core.spec import Spec
from rillflow._ops.nn.row_norms import row_norm_backward_p, row_norm_p

# Each task sums the weight's gradient over its own rows, in float32. This many rows make those
# partial sums small beside the input, and are too few for rounding errors to build up.
_ROWS_PER_PARTIAL_SUM = 32
_FEWEST_TASKS = 8
_LONG_ROW = 256  # Its multiples gain by interleaving, and have no partial vector.

Load = Callable[[Value, Value | None], Value]


class _Row:
    """A row's statistics. With `g`, also the means that its gradient needs."""

    def __init__(
        self, x: Elements, length: Value, eps: Value, centred: bool, g: Load | None = None
    ) -> None:
        self._x, self._centred, zero = x, centred, constant(0.0, F64)
        origin = x.item(0).to(F64) if centred else zero

        def terms(i: Value, count: Value | None) -> list[Value]:
            distance = x.load(i, count).to(F64) - origin
            factors = [distance] if g is None else [distance, g(i, count).to(F64)]
            return [term for factor in factors for term in (factor, factor * distance)]

        share = 1.0 / length.to(F64)
        means = [total * share for total in row_sums(length, 2 if g is None else 4, terms)]
        offset = means[0] if centred else zero
        variance = larger(means[1] - offset * offset, 0.0)
        factor = 1.0 / vector_math.sqrt(variance + eps.to(F64))
        self.factor, self._mean = factor.to(F32), (origin + offset).to(F32)
        self._mean_remainder = (origin - self._mean.to(F64) + offset).to(F32)
        if g is not None:
            self.mean_g = (means[2] if centred else zero).to(F32)
            self.mean_g_by_standard = ((means[3] - means[2] * offset) * factor).to(F32)

    def standard(self, i: Value, count: Value | None) -> Value:
        x = self._x.load(i, count)
        return (x - self._mean - self._mean_remainder if self._centred else x) * self.factor


@functools.cache
def _forward_kernel(centred: bool, dtypes: tuple[np.dtype, ...], interleaved: bool) -> Kernel:
    def body(
        task: Task, rows: Int, length: Int, per_task: Int, eps: Float, *arrays: Pointer
    ) -> None:
        result, x, weight, bias = map(Elements.at, arrays, dtypes)
        for start in row_starts(task, rows, length, per_task):
            row = _Row(x.moved(start), length, eps, centred)
            for i, count in vectors(0, length):
                value = row.standard(i, count) * weight.load(i, count) + bias.load(i, count)
                result.store(start + i, value, count)

    return Kernel(body, more=[BYTES] * len(dtypes), interleaved=interleaved)


@functools.cache
def _backward_kernel(centred: bool) -> Kernel:
    def one_row(
        result: Floats, sums: Floats, g: Floats, x: Floats, weight: Floats, length: Int, eps: Float
    ) -> None:
        inputs = Elements.at(x, FLOAT32)
        row = _Row(inputs, length, eps, centred, lambda i, n: g.load(i, n) * weight.load(i, n))
        for i, count in vectors(0, length):
            grad, standard = g.load(i, count), row.standard(i, count)
            across = grad * weight.load(i, count) - row.mean_g - standard * row.mean_g_by_standard
            result.store(i, across * row.factor, count)
            for at, term in (i, grad * standard), (length + i, grad):
                sums.store(at, sums.load(at, count) + term, count)

    def body(
        task: Task, rows: Int, length: Int, per_task: Int,
        result: Floats, partials: Floats, g: Floats, x: Floats, weight: Floats, eps: Float,
    ) -> None:  # fmt: skip
        sums = partials + task.index * 2 * length
        for i, count in vectors(0, 2 * length):
            sums.store(i, constant(0.0, F32 * target().lanes), count)
        for start in row_starts(task, rows, length, per_task):
            one_row(result + start, sums, g + start, x + start, weight, length, eps)

    return Kernel(body)


def _vector(values: np.ndarray | None, x: np.ndarray, default: float) -> np.ndarray:
    if values is None:
        return replay.constant(np.full(x.shape[-1], default, FLOAT32))
    return in_order(values, (0,))


def _work(call: Call) -> int:
    return FUSED_WEIGHT * call.out.numel * (computing_dtype(call.out.dtype) is float32)


@tuned_for_real(row_norm_p, _work, replay=True)
def row_norm(
    out: Spec,
    x: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    *,
    eps: float,
    centred: bool,
) -> np.ndarray:
    rows = Rows(x, x.ndim - 1)
    arrays = rows.empty(x.dtype), rows.of(x), _vector(weight, x, 1.0), _vector(bias, x, -0.0)
    dtypes, is_long = tuple(array.dtype for array in arrays), not x.shape[-1] % _LONG_ROW
    kernel = _forward_kernel(centred, dtypes, is_long)
    kernel(rows.tasks, *rows.sizes, eps, *arrays)
    return arrays[0]


@tuned(row_norm_backward_p, _work, replay=True)
def _row_norm_backward(
    out: tuple[Spec, ...],
    g: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray | None,
    *,
    eps: float,
    centred: bool,
) -> tuple[np.ndarray, ...]:
    per_task = min(_ROWS_PER_PARTIAL_SUM, -(-x.size // (_FEWEST_TASKS * x.shape[-1])))
    rows = Rows(x, x.ndim - 1, per_task)
    result, partials = rows.empty(), replay.empty((rows.tasks, 2, x.shape[-1]), FLOAT32)
    operands = rows.of(g), rows.of(x), _vector(weight, x, 1.0)
    _backward_kernel(centred)(rows.tasks, *rows.sizes, result, partials, *operands, eps)
    return result, *(reduce_small(SUM, out[1 + i], partials[:, i], (0,)) for i in range(2))
