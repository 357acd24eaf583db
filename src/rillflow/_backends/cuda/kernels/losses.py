"""Losses of class indices. A target out of range is reported, and counts as ignored.

Cross entropy reads the logits once in each direction, in their own dtype, and writes nothing of
their size but the gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow._backends.cuda import faults
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import results_for
from rillflow._backends.cuda.kernels.reduction import spread
from rillflow._backends.cuda.kernels.row_norms import scaled
from rillflow._backends.cuda.registry import builder
from rillflow._backends.cuda.row_math import exp, log, peak_and_total, share_of_row
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import POSITION, SUM, Array, Row, joined, lanes_of
from rillflow._backends.elements import Elements
from rillflow._codegen.language import I64, Value, constant, when, where
from rillflow._core.checks import OutOfRange
from rillflow._core.dtype import computing_dtype
from rillflow._core.spec import Spec
from rillflow._ops.loss.classes import nll_backward_p, nll_p
from rillflow._ops.loss.fused_classes import class_losses_backward_p, class_losses_p

_BAD_TARGET = "the target is out of bounds: classes must be from 0 to {1}, got {0}"


def _counts(target: Value, classes: Value, ignored: Value) -> Value:
    return (target != ignored) & (target >= 0) & (target < classes)


def _checked(fault: Any, target: Value, classes: Value, ignored: Value) -> Value:
    counts = _counts(target, classes, ignored)
    faults.require(fault, counts | (target == ignored), target, classes - 1)
    return counts


def _nll(
    row: Row,
    target: Array,
    result: Array,
    log_probs: Elements,
    sizes: Sequence[Value],
    fault: Any,
    *,
    mean: bool,
) -> None:
    row_step, class_step, classes, ignored = sizes

    def terms(target: Value, position: Value) -> tuple[Value, Value]:
        counts = _checked(fault, target, classes, ignored)
        offsets = position.to(I64) * row_step + where(counts, target, 0) * class_step
        picked = joined([*map(log_probs.item, lanes_of(offsets))])
        return where(counts, picked, 0.0), counts.to(I64)

    total, count = row.reduce(SUM, terms, target, POSITION)
    row.store((result, (0.0 - total) / count.to(result.register) if mean else 0.0 - total))


@builder(nll_p)
def _build_nll(
    commands: CommandList, out: Spec, log_probs: Buffer, target: Buffer, *, ignored: int, mean: bool
) -> Buffer:
    result, sizes = commands.empty((), out.dtype), (*log_probs.strides, log_probs.shape[1], ignored)
    fault = faults.check(commands, OutOfRange, _BAD_TARGET, "nll_loss")
    Rows(commands, [0], [target, result]).reduce(_nll, log_probs, sizes, fault, parts=2, mean=mean)
    return result


def _nll_slope(row: Row, target: Array, g: Array, slope: Array, ignored: Value) -> None:
    (count,) = row.reduce(SUM, lambda target: ((target != ignored).to(I64),), target)
    row.store((slope, row.load(g) / count.to(slope.register)))


def _nll_backward(row: Row, result: Array, target: Array, slope: Array, ignored: Value) -> None:
    label, value = _label(row, row.load(target), ignored), -row.load(slope)
    row.fill(result, lambda position: where(position == label, value, 0.0), POSITION)


def _label(row: Row, target: Value, ignored: Value) -> Value:
    """The position of a target that counts, and else -1."""
    return where(_counts(target, row.length.to(I64), ignored), target, -1).to(
        row.tiling.position_type
    )


@builder(nll_backward_p)
def _build_nll_backward(
    commands: CommandList,
    out: Spec,
    g: Buffer,
    target: Buffer,
    *,
    classes: int,
    ignored: int,
    mean: bool,
) -> Buffer:
    result, slope = commands.empty(out.shape, out.dtype), g
    if mean:
        slope = commands.empty((), computing_dtype(out.dtype))
        Rows(commands, [0], [target, g, slope]).reduce(_nll_slope, ignored, parts=1)
    Rows(commands, [1], [result, spread(target, 2, (1,)), slope]).launch(_nll_backward, ignored)
    return result


def _sample_weight(row: Row, weight: Any, counts: Value, target: Value, x: Array) -> Value:
    if weight is None:
        return counts.to(x.register)
    return where(counts, row.gather(weight, where(counts, target, 0)), 0.0)


def _class_losses(row: Row, x: Array, weight: Any, targets: Array, *rest: Any) -> None:
    *results, ignored, smoothing, fault = rest
    target, classes = row.load(targets), row.length.to(I64)
    peak, total = peak_and_total(row, x)
    level, counts = log(total), _counts(target, classes, ignored)
    own = _sample_weight(row, weight, counts, target, x)
    loss = (level - (row.gather(x, where(counts, target, 0)) - peak)) * own
    if smoothing is not None:
        (even,) = row.reduce(SUM, lambda x, w: (scaled(level - (x - peak), w),), x, weight)
        smoothing = smoothing.to(x.register)
        loss = (1.0 - smoothing) * loss + smoothing * (even * share_of_row(row, x.register))
    row.store(*zip(results, (where(counts, loss, 0.0), own, peak, level), strict=True))
    with when(row.rank == 0):
        _checked(fault, target, classes, ignored)


def _samples(
    commands: CommandList, batches: Sequence[Buffer], weight: Any, others: Sequence[Buffer]
) -> Rows:
    ndim = batches[0].ndim
    weight = weight and spread(weight, ndim, (0, *range(2, ndim)))
    return Rows(commands, [1], [*batches, weight, *(spread(x, ndim, (1,)) for x in others)])


@builder(class_losses_p)
def _build_class_losses(
    commands: CommandList,
    out: Sequence[Spec],
    logits: Buffer,
    target: Buffer,
    weight: Buffer | None,
    *,
    ignored: int,
    smoothing: float,
) -> Sequence[Buffer]:
    results = [commands.empty(spec.shape, spec.dtype) for spec in out]
    fault = faults.check(commands, OutOfRange, _BAD_TARGET, "cross_entropy")
    rows = _samples(commands, [logits], weight, [target, *results])
    rows.launch(_class_losses, ignored, smoothing or None, fault)
    return results


def _class_losses_backward(row: Row, x: Array, result: Array, weight: Any, *rest: Any) -> None:
    *arrays, ignored, smoothing = rest
    target, g, peak, level = map(row.load, arrays)
    label = _label(row, target, ignored)
    g = where(label >= 0, g, 0.0)
    total = picked = g * _sample_weight(row, weight, label >= 0, target, x)
    even = constant(0, x.register)
    if smoothing is not None:
        smoothing, weights = smoothing.to(x.register), row.length.to(x.register)
        if weight is not None:
            (weights,) = row.reduce(SUM, lambda w: (w,), weight)
        picked, even = picked * (1.0 - smoothing), g * smoothing * share_of_row(row, x.register)
        total = picked + even * weights

    def grad(x: Value, position: Value, weight: Any) -> Value:
        pulled = exp(x - peak - level) * total - where(position == label, picked, 0.0)
        return pulled if smoothing is None else pulled - scaled(even, weight)

    row.fill(result, grad, x, POSITION, None if smoothing is None else weight)


@builder(class_losses_backward_p)
def _build_class_losses_backward(
    commands: CommandList,
    out: Spec,
    g: Buffer,
    logits: Buffer,
    target: Buffer,
    weight: Buffer | None,
    *statistics: Buffer,
    ignored: int,
    smoothing: float,
    into: Sequence[Buffer] = (),
) -> Buffer:
    (result,) = into or results_for(commands, [out], [logits])
    rows = _samples(commands, [logits, result], weight, [target, g, *statistics])
    rows.launch(_class_losses_backward, ignored, smoothing or None)
    return result
