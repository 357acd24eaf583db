"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._backends.array.resampling import axis_matrix
from rillflow._core.dtype import float32, float64, int64, uint8
from rillflow._ops.nn.resampling import Axis
from rillflow._ops.nn.sliding import Sliding
from rillflow.export._capture.expressions import build, difference
from rillflow.export._capture.ir import Node, varies
from rillflow.export._onnx import functions as m
from rillflow.export._onnx import sizes
from rillflow.export._onnx.graph import (
    Inexpressible,
    Term,
    cast,
    constant,
    emit,
    emit_several,
    has_opset,
    need_opset,
)
from rillflow.export._onnx.lowerings.table import lowering
from rillflow.export._onnx.movement import iota, moved, pad, reduce, reshape, take, unsqueeze
from rillflow.export._onnx.refusals import BACKWARD, FOR_OPERANDS


def _geometry(sliding: Sliding, **attrs: Any) -> dict[str, Any]:
    if varies((sliding, *attrs.values())):
        raise Inexpressible(FOR_OPERANDS["varying window"])
    return attrs | {
        "kernel_shape": list(sliding.kernel),
        "strides": list(sliding.stride),
        "dilations": list(sliding.dilation),
        "pads": [*sliding.before, *(max(n, 0) for n in sliding.after)],
    }


def _check_floats(x: Term) -> None:
    if not x.is_float:
        raise Inexpressible(FOR_OPERANDS["integer convolution"])


@lowering("conv", "biased_conv")
def _conv(node: Node, x: Term, *weights: Term, sliding: Sliding, groups: int) -> Term:
    _check_floats(x)
    attrs = _geometry(sliding, group=groups)
    if min(sliding.after) < 0:
        x = pad(x, [0] * len(x.shape), [0, 0, *(min(n, 0) for n in sliding.after)])
    return emit("Conv", x, *weights, **attrs)


@lowering("conv_input_grad", "biased_conv_input_grad")
def _transposed(
    node: Node, x: Term, *weights: Term, size: Any, sliding: Sliding, groups: int
) -> Term:
    _check_floats(x)
    _geometry(sliding, group=groups)
    extra = []
    for dim, n in enumerate(x.shape[2:]):
        last = build("mul", difference(n, 1), sliding.stride[dim])
        extent = build("add", last, sliding.reach[dim] - sliding.before[dim])
        extra.append(difference(size[dim], extent))
    attrs = _geometry(
        sliding._replace(after=tuple(build("mul", -1, n) for n in extra)), group=groups
    )
    extra = [max(n, 0) for n in extra]
    if all(n < stride for n, stride in zip(extra, sliding.stride, strict=True)):
        return emit("ConvTranspose", x, *weights, output_padding=extra, **attrs)
    sums = pad(emit("ConvTranspose", x, weights[0], **attrs), [0] * len(x.shape), [0, 0, *extra])
    return sums + unsqueeze(weights[1], *range(1, len(size) + 1)) if weights[1:] else sums


@lowering("max_pool")
def _max_pool(node: Node, x: Term, *, sliding: Sliding) -> list[Term]:
    """Another node gives the positions, if they are needed. ONNX counts them over the batch."""
    plane, x = sizes.product(x.shape[2:]), x if x.is_float else cast(x, float64)
    if sliding.kernel == x.shape[2:] and not any(sliding.before) and set(sliding.dilation) == {1}:
        rows, dims = reshape(x, [*x.shape[:2], plane]), range(2, len(x.shape))
        first = emit("ArgMax", rows, dtype=int64, axis=2, keepdims=0)
        return [reduce("Max", x, dims, True), unsqueeze(first, *dims)]
    attrs = _geometry(sliding)
    if any(n >= k for n, k in zip(sliding.after, sliding.kernel, strict=True)):
        attrs = _geometry(sliding._replace(after=sliding.before), ceil_mode=1)
    _, positions = emit_several("MaxPool", [x], [x.dtype, int64], **attrs)
    return [emit("MaxPool", x, **attrs), m.remainder(positions, sizes.scalar(plane))]


def _padding_after(axis: Axis) -> int:
    """The padding that gives as many windows as the axis has."""
    assert axis.box is not None
    kernel, stride, before, _, _ = axis.box
    for after in () if varies(axis.box) else (before, *range(kernel)):
        room = build("add", axis.source, before + after - kernel)
        if build("add", build("floordiv", room, stride), 1) == axis.target:
            return after
    raise Inexpressible(FOR_OPERANDS["varying window"])


def _average_pool(x: Term, axes: Sequence[Axis]) -> Term:
    after = tuple(map(_padding_after, axes))
    kernel, stride, before, margin, divisor = zip(*(axis.box or () for axis in axes), strict=True)
    attrs: dict[str, Any] = {"kernel_shape": kernel, "strides": stride, "pads": before + after}
    if not any(divisor) and (not any(margin) or after == before):
        return emit("AveragePool", x, count_include_pad=int(any(margin)), **attrs)
    sums = emit("AveragePool", x, count_include_pad=1, **attrs) * math.prod(kernel)
    if any(divisor):
        return sums / math.prod(divisor)
    for dim, axis in enumerate(axes):
        starts = iota(axis.target) * stride[dim] - before[dim]
        stops = m.minimum(starts + kernel[dim], sizes.size(build("add", axis.source, margin[dim])))
        covered = cast(stops - m.maximum(starts, -margin[dim]), x.dtype)
        sums = sums / unsqueeze(covered, *range(1, len(axes) - dim))
    return sums


def _resize(x: Term, axes: Sequence[Axis], scales: Sequence[float] | None, **attrs: Any) -> Term:
    nothing = None if has_opset(13) else constant(np.zeros(0), float32)
    if scales is not None:
        return emit("Resize", x, nothing, constant([1, 1, *scales], float32), **attrs)
    shape = sizes.vector([*x.shape[:2], *(axis.target for axis in axes)])
    return emit("Resize", x, nothing, nothing, shape, **attrs)


def _nearest(x: Term, axes: Sequence[Axis]) -> Term:
    """But for whole magnifications, a runtime might round to other pixels than we do."""
    ratios = [
        next((k for k in range(1, 17) if a.target == build("mul", k, a.source)), None) for a in axes
    ]
    if all(k and a.factor in (None, k) for k, a in zip(ratios, axes, strict=True)):
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _resize(x, axes, list(filter(None, ratios)), mode="nearest", **modes)
    real = float64 if x.dtype is float64 else float32
    for dim, axis in enumerate(axes, 2):
        step = sizes.scalar(axis.source, real) / sizes.scalar(axis.target, real)
        step = sizes.scalar(build("truediv", 1, axis.factor), real) if axis.factor else step
        outputs = cast(iota(axis.target), float64) + 0.5 * (axis.filter == "nearest-exact")
        places = cast(cast(outputs * cast(step, float64), float32), int64)
        x = take(x, dim, m.minimum(places, sizes.size(difference(axis.source, 1))))
    return x


def _scales(axes: Sequence[Axis]) -> list[float] | None:
    """The magnifications, if a runtime gets our sizes from them, though it works in float32."""
    scales = [1.0 if a.source == a.target and not a.factor else a.factor for a in axes]
    for scale, (_, source, target, *_) in zip(scales, axes, strict=True):
        if scale is None or varies(scale):
            return None
        if varies(source) and (scale * 256) % 1:
            return None
        if not varies(source) and int(np.float32(scale) * np.float32(source)) != target:
            return None
    return list(filter(None, scales))


def _interpolated(x: Term, axes: Sequence[Axis]) -> Term | None:
    first, scales = axes[0], None
    if any(a.factor for a in axes) and not first.align_corners and not (scales := _scales(axes)):
        return None
    place = "align_corners" if first.align_corners else "half_pixel"
    attrs: dict[str, Any] = {"mode": first.filter, "coordinate_transformation_mode": place}
    if first.antialias:
        if first.align_corners or not varies(tuple(axes)):
            return None
        need_opset(18)
        attrs |= {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
    return _resize(x, axes, scales, **attrs)


def _matrix(axis: Axis, like: Term) -> Term:
    """The weights of an axis, as (source, target)."""
    if not varies(axis):
        real = np.float64 if like.dtype is float64 else np.float32
        return constant(axis_matrix(axis, real).toarray().T, like.dtype)
    if axis.filter != "area":
        raise Inexpressible(FOR_OPERANDS["varying resize"])
    source, target = sizes.size(axis.source), sizes.size(axis.target)
    edges, places = iota(axis.target) * source, unsqueeze(iota(axis.source), 1)
    starts, stops = edges / target, (edges + source + target - 1) / target
    return cast((places >= starts) & (places < stops), like.dtype) / cast(
        stops - starts, like.dtype
    )


@lowering("resample", widens=False)
def _resample(node: Node, x: Term, *, axes: Sequence[Axis], transposed: bool) -> Term:
    kind, rank = axes[0].filter, len(x.shape)
    if transposed:
        raise Inexpressible(BACKWARD)
    if kind.startswith("nearest"):
        return _nearest(x, axes)
    if x.dtype is uint8:
        raise Inexpressible(FOR_OPERANDS["byte images"])
    x = cast(x, float32) if x.dtype._is_half and kind != "box" else x
    if kind == "box":
        return _average_pool(x, axes)
    if kind in ("linear", "cubic") and (result := _interpolated(x, axes)):
        return result
    if kind == "area" and not (varies(tuple(axes)) or any(a.source % a.target for a in axes)):
        kernel = [axis.source // axis.target for axis in axes]
        return emit("AveragePool", x, kernel_shape=kernel, strides=kernel)
    for dim, axis in enumerate(axes, 2):
        x = moved(
            emit("MatMul", moved(x, rank, dim, rank - 1), _matrix(axis, x)), rank, rank - 1, dim
        )
    return x
