"""The primitives that slide a window or resample. TOSA wants their channels last."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rillflow._backends.array.resampling import axis_matrix, passes
from rillflow._core.dtype import float32, int32, uint8
from rillflow._core.spec import Shape, Spec
from rillflow._ops.nn.convolution import conv_input_grad_p, conv_p
from rillflow._ops.nn.patches import fold_p, patches_p
from rillflow._ops.nn.pooling import max_pool_p
from rillflow._ops.nn.resampling import Axis, resample_p
from rillflow._ops.nn.sliding import Sliding
from rillflow._ops.shape.views import replaced
from rillflow.export._tosa import functions as m
from rillflow.export._tosa import movement
from rillflow.export._tosa.arithmetic import REARRANGEMENTS, Term, extreme, reduce
from rillflow.export._tosa.ir import Inexpressible, Value, constant, filled
from rillflow.export._tosa.level import MAX_WINDOW
from rillflow.export._tosa.lowerings.table import lowering
from rillflow.export._tosa.movement import move, narrow, pad_along, reshape, take, transpose
from rillflow.export._tosa.refusals import FOR_OPERANDS


def _channels_last(x: Value) -> Value:
    """A signal becomes an image of one row."""
    x = move(x, 1, -1)
    return reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.ndim == 3 else x


def _channels_first(x: Value, shape: Shape) -> Value:
    return move(reshape(x, (shape[0], *shape[2:], shape[1])), -1, 1)


def _as_2d(entries: Shape, missing: int = 1) -> Shape:
    return (missing, *entries) if len(entries) == 1 else entries


def _fitted(x: Value, sliding: Sliding, output: Shape) -> tuple[Value, Shape]:
    """A channels-last input and TOSA's `pad`, such that the windows cover exactly all of them."""
    margins: list[int] = []
    spans = zip(_as_2d(sliding.before, 0), _as_2d(sliding.extent(output)), strict=True)
    for dim, (before, extent) in enumerate(spans, 1):
        start, stop = max(-before, 0), min(extent - before, x.shape[dim])
        if start >= stop:  # The windows see only padding.
            x, before = filled(replaced(x.shape, dim, extent), 0, x.dtype), 0
        else:
            x, before = narrow(x, dim, start, stop - start), max(before, 0)
        margins += [before, extent - before - x.shape[dim]]
    return x, tuple(margins)


def _axis_beyond_level(x: Value, sliding: Sliding, output: Shape) -> int | None:
    for axis, extent in enumerate(sliding.extent(output)):
        before, span = sliding.before[axis], sliding.kernel[axis] * sliding.dilation[axis]
        if (
            max(span, sliding.stride[axis], before, extent - before - x.shape[2 + axis])
            > MAX_WINDOW
        ):
            return axis
    return None


def _with_axis(sliding: Sliding, axis: int, **entries: int) -> Sliding:
    changes: Any = {k: replaced(getattr(sliding, k), axis, n) for k, n in entries.items()}
    return sliding._replace(**changes)


def _conv_within_level(
    out: Spec, x: Value, weight: Value, sliding: Sliding, groups: int, axis: int
) -> Value:
    """A long kernel is applied in two halves. Any other meets its windows laid side by side."""
    dim, kernel = 2 + axis, sliding.kernel[axis]
    if kernel <= MAX_WINDOW:
        x = _padded_take(x, dim, _taps(sliding, axis, out.shape[dim]).T.ravel(), 0)
        tiled = _with_axis(sliding, axis, stride=kernel, dilation=1, before=0)
        return _conv(out, x, weight, sliding=tiled, groups=groups)
    parts = []
    for start, size in ((0, kernel // 2), (kernel // 2, kernel - kernel // 2)):
        before = sliding.before[axis] - start * sliding.dilation[axis]
        half = _with_axis(sliding, axis, kernel=size, before=before)
        parts.append(
            Term(_conv(out, x, narrow(weight, dim, start, size), sliding=half, groups=groups))
        )
    return (parts[0] + parts[1]).value


@lowering(conv_p)
def _conv(out: Spec, x: Value, weight: Value, *, sliding: Sliding, groups: int) -> Value:
    if x.dtype is not float32:
        raise Inexpressible(FOR_OPERANDS["integer convolution"])
    if (axis := _axis_beyond_level(x, sliding, out.shape[2:])) is not None:
        return _conv_within_level(out, x, weight, sliding, groups, axis)
    x, margins = _fitted(_channels_last(x), sliding, out.shape[2:])
    weight, zero = _channels_last(weight), filled((1,), 0, float32)
    attrs = {
        "acc_type": float32,
        "dilation": _as_2d(sliding.dilation),
        "pad": margins,
        "stride": _as_2d(sliding.stride),
    }

    def convolved(op: str, x: Value, weight: Value, filters: int) -> Value:
        shape = (out.shape[0], *_as_2d(out.shape[2:]), filters)
        operands = x, weight, filled((filters,), 0, float32)
        return Value(op, shape, float32, operands, (zero, zero), attrs)

    last, channels, filters = x.ndim - 1, weight.shape[-1], out.shape[1] // groups
    if groups > 1 and channels == 1 and x.ndim == 4:
        weight = reshape(move(weight, 0, -1), (*weight.shape[1:3], groups, filters))
        return _channels_first(convolved("depthwise_conv2d", x, weight, out.shape[1]), out.shape)
    pieces = [
        convolved(
            f"conv{x.ndim - 2}d",
            narrow(x, last, group * channels, channels),
            narrow(weight, 0, group * filters, filters),
            filters,
        )
        for group in range(groups)
    ]
    return _channels_first(movement.concat(pieces, last), out.shape)


@lowering(conv_input_grad_p)
def _transposed_conv(
    out: Spec, x: Value, weight: Value, *, size: Shape, sliding: Sliding, groups: int
) -> Value:
    """A convolution of the input spread out by zeros. TOSA's own has no dilation or third axis."""
    x = move(x, 1, -1)
    for dim, stride in enumerate(sliding.stride, 1):
        shape = x.shape
        x = pad_along(reshape(x, (math.prod(shape[: dim + 1]), 1, -1)), 1, 0, stride - 1)
        x = reshape(x, replaced(shape, dim, -1))
        weight = movement.reverse(weight, dim + 1)
    weight = move(reshape(weight, (groups, -1, *weight.shape[1:])), 1, 2)
    weight = reshape(weight, (-1, *weight.shape[2:]))
    before = tuple(r - 1 - b for r, b in zip(sliding.reach, sliding.before, strict=True))
    dense = sliding._replace(stride=(1,) * len(size), before=before)
    return _conv(out, move(x, -1, 1), weight, sliding=dense, groups=groups)


def _taps(sliding: Sliding, axis: int, outputs: int) -> np.ndarray:
    """Each tap's position for each output along one axis. Those in the padding are out of range."""
    taps = np.arange(sliding.kernel[axis])[:, None] * sliding.dilation[axis]
    return taps + np.arange(outputs) * sliding.stride[axis] - sliding.before[axis]


def _padded_take(x: Value, dim: int, taps: np.ndarray, fill: Any) -> Value:
    inside = (taps >= 0) & (taps < x.shape[dim])
    padded = pad_along(x, dim, 0, int(not inside.all()), fill)
    return take(padded, dim, np.where(inside, taps, x.shape[dim]))


def _windows(x: Value, sliding: Sliding, output: Shape, fill: Any) -> Value:
    """As (plane, tap, *output)."""
    x = reshape(x, (-1, 1, *x.shape[2:]))
    for axis, outputs in enumerate(output):
        x = move(_padded_take(x, 2 + axis, _taps(sliding, axis, outputs), fill), 2 + axis, 2)
        x = reshape(x, (x.shape[0], -1, *x.shape[3:]))
    return x


@lowering(patches_p, widens=False)
def _patches(out: Spec, x: Value, *, sliding: Sliding) -> Value:
    return _windows(x, sliding, out.shape[x.ndim :], 0)


def _is_rectified(x: Value) -> bool:
    """Whether it comes from a ReLU, and so holds no -inf."""
    while x.op in REARRANGEMENTS:
        (x,) = x.operands
    bounds = [y.array for y in x.operands if y.array is not None]
    return x.op == "maximum" and any(np.isfinite(bound).all() for bound in bounds)


def _pooled_natively(out: Spec, x: Value, sliding: Sliding) -> Value | None:
    if x.dtype is not float32 or x.ndim > 4 or max(sliding.dilation) > 1:
        return None
    if _axis_beyond_level(x, sliding, out.shape[2:]) is not None:
        return None
    x, margins = _fitted(_channels_last(x), sliding, out.shape[2:])
    attrs = {"kernel": _as_2d(sliding.kernel), "pad": margins, "stride": _as_2d(sliding.stride)}
    shape = (out.shape[0], *_as_2d(out.shape[2:]), out.shape[1])

    def pooled(x: Value) -> Term:
        return Term(Value("max_pool2d", shape, float32, (x,), attrs=attrs))

    best = pooled(x)
    if not _is_rectified(x):  # IREE starts from the lowest finite number.
        has_more = pooled(m.where(Term(x) == -math.inf, 0.0, 1.0).value) > 0
        best = m.where(has_more, best, -math.inf)
    return _channels_first(best.value, out.shape)


@lowering(max_pool_p)
def _max_pool(out: Spec, x: Value, *, sliding: Sliding) -> list[Value]:
    def flat_windows(x: Value, fill: Any) -> Term:
        windows = _windows(x, sliding, out.shape[2:], fill)
        return Term(reshape(windows, (*x.shape[:2], math.prod(sliding.kernel), -1)))

    area = math.prod(x.shape[2:])
    values = flat_windows(x, -math.inf if x.dtype is float32 else 0)
    places = flat_windows(constant(np.arange(area).reshape(1, 1, *x.shape[2:]), int32), area)
    if x.dtype is not float32:  # The lowest int64 would not survive `narrow_int64`.
        least = reduce("min", reshape(x, (*x.shape[:2], 1, -1)), [3])
        values = m.where(places == area, Term(least), values)
    best = extreme(values.value, [2], largest=True)
    # The lowest rank wins: the last NaN, or else the first of the largest.
    ranks = m.where(values != values, ~places, m.where(values == Term(best), places, area))
    rank = Term(reduce("min", ranks.value, [2]))
    position = m.where(rank == area, 0, m.maximum(rank, ~rank))
    return [_pooled_natively(out, x, sliding) or best, position.value]


def _mixed(x: Value, dim: int, matrix: Any) -> Value:
    """A sparse matrix times one dimension: gather each row's few taps, weigh them, and add."""
    matrix = matrix.tocsr()
    counts, size = np.diff(matrix.indptr), x.shape[dim]
    used = np.arange(max(counts.max(), 1)) < counts[:, None]
    taps, weights = np.full(used.shape, size), np.ones(used.shape)
    taps[used], weights[used] = matrix.indices, matrix.data
    rows = pad_along(reshape(x, (math.prod(x.shape[:dim]), size, -1)), 1, 0, int(not used.all()))
    terms = Term(take(rows, 1, taps))
    if (weights != 1).any():
        terms *= Term(constant(weights[..., None], float32))
    return reshape(reduce("sum", terms.value, [2]), replaced(x.shape, dim, len(counts)))


@lowering(fold_p)
def _fold(out: Spec, patches: Value, *, size: Shape, sliding: Sliding) -> Value:
    from scipy.sparse import coo_array

    rank, output = len(size), patches.shape[out.ndim :]
    x = reshape(patches, (-1, *patches.shape[2:]))
    x = transpose(x, (0, *(d + side for d in range(1, rank + 1) for side in (0, rank))))
    x = reshape(x, (-1, *(k * n for k, n in zip(sliding.kernel, output, strict=True))))
    for axis, length in enumerate(size):
        taps = _taps(sliding, axis, output[axis]).ravel()
        (inside,) = np.nonzero((taps >= 0) & (taps < length))
        matrix = coo_array((np.ones(len(inside)), (taps[inside], inside)), (length, len(taps)))
        x = _mixed(x, axis + 1, matrix)
    return x


@lowering(resample_p)
def _resample(out: Spec, x: Value, *, axes: tuple[Axis, ...], transposed: bool) -> Value:
    """With eager mode's own weights. TOSA's `resize` has two filters, and rounds differently."""
    if out.dtype is uint8 and any(not axis.filter.startswith("nearest") for axis in axes):
        raise Inexpressible(FOR_OPERANDS["byte images"])
    areas = np.ones((1,) * x.ndim, np.float32)  # An average is exact only as a sum over a count.
    for dim, axis in passes(axes, transposed):
        matrix = axis_matrix(axis, np.float32)
        if axis.filter == "area" and not transposed:
            matrix = matrix != 0
            areas = areas * np.asarray(matrix.sum(1), np.float32).reshape(
                replaced((1,) * x.ndim, dim, -1)
            )
        x = _mixed(x, dim, matrix.T if transposed else matrix)
    return x if (areas == 1).all() else (Term(x) / Term(constant(areas))).value
