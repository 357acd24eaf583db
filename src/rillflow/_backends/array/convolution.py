"""The primitives that slide a window.

Each works on a view of all the windows, as (batch, channel, *kernel, *output), one block at a
time. Along each dimension a block has a single tap or a single output, whichever makes fewer
blocks. So no block is larger than the image, and no element occurs in one twice.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from rillflow._backends.array.indexing import check_positions, lacks_atomic_add
from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.spec import Shape, Spec
from rillflow._ops.nn.convolution import BIASED, conv_input_grad_p, conv_p, conv_weight_grad_p
from rillflow._ops.nn.patches import fold_p, patches_p
from rillflow._ops.nn.pooling import max_pool_p, pick_p, unpool_p
from rillflow._ops.nn.sliding import Sliding
from rillflow._ops.pointwise.arithmetic import add_p

Subscript: TypeAlias = tuple[Any, ...]


def interior(sliding: Sliding, size: Shape) -> Subscript:
    return ..., *(slice(start, start + n) for start, n in zip(sliding.before, size, strict=True))


def _canvas(xp: Namespace, shape: Shape, dtype: Any, sliding: Sliding, fill: Any = 0) -> Array:
    """An array with room for images of `shape` and their padding."""
    sizes = zip(shape[2:], sliding.before, sliding.after, strict=True)
    return xp.full((*shape[:2], *(n + a + max(b, 0) for n, a, b in sizes)), fill, dtype)


def _canvas_windows(xp: Namespace, canvas: Array, sliding: Sliding, output: Shape) -> Array:
    dims, view = tuple(range(2, canvas.ndim)), xp.lib.stride_tricks.sliding_window_view
    corners = [slice(0, n * step, step) for n, step in zip(output, sliding.stride, strict=True)]
    taps = [slice(None, None, step) for step in sliding.dilation]
    windows = view(canvas, sliding.reach, dims, writeable=True)[..., *corners, *taps]
    return windows.transpose(0, 1, *range(canvas.ndim, windows.ndim), *dims)


def _windows(xp: Namespace, x: Array, sliding: Sliding, output: Shape, fill: Any = 0) -> Array:
    canvas = _canvas(xp, x.shape, x.dtype, sliding, fill)
    canvas[interior(sliding, x.shape[2:])] = x
    return _canvas_windows(xp, canvas, sliding, output)


def _blocks(kernel: Shape, output: Shape) -> Iterator[tuple[Subscript, Subscript, Subscript]]:
    """Each block's subscript in the windows, in a weight and in an output."""

    def along(taps: int, outputs: int) -> list[tuple[slice, slice]]:
        singles = [slice(i, i + 1) for i in range(min(taps, outputs))]
        return [(one, slice(None)) if taps <= outputs else (slice(None), one) for one in singles]

    for block in itertools.product(*map(along, kernel, output)):
        taps, outputs = zip(*block, strict=True)
        yield (..., *taps, *outputs), (..., *taps), (..., *outputs)


def _columns(x: Array, groups: int, rank: int) -> Array:
    """Images or a block as (batch, group, channel and tap, output)."""
    rows, outputs = math.prod(x.shape[1:-rank]) // groups, math.prod(x.shape[-rank:])
    return x.reshape(len(x), groups, rows, outputs)


def _filters(weight: Array, groups: int) -> Array:
    """A weight as (group, filter, channel and tap)."""
    return weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


@array_kernel(conv_p)
def _conv(
    xp: Namespace, out: Spec, x: Array, weight: Array, *, sliding: Sliding, groups: int
) -> Array:
    output = out.shape[2:]
    windows = _windows(xp, x, sliding, output)
    result = xp.zeros(out.shape, windows.dtype)
    for block, taps, outputs in _blocks(sliding.kernel, output):
        sums = _filters(weight[taps], groups) @ _columns(windows[block], groups, len(output))
        result[outputs] += sums.reshape(result[outputs].shape)
    return result


@array_kernel(conv_input_grad_p)
def _conv_input_grad(
    xp: Namespace,
    out: Spec,
    features: Array,
    weight: Array,
    *,
    size: Shape,
    sliding: Sliding,
    groups: int,
) -> Array:
    output = features.shape[2:]
    if not features.size:
        return xp.zeros(out.shape, features.dtype)
    canvas = _canvas(xp, out.shape, features.dtype, sliding)
    windows = _canvas_windows(xp, canvas, sliding, output)
    for block, taps, outputs in _blocks(sliding.kernel, output):
        sums = _filters(weight[taps], groups).mT @ _columns(features[outputs], groups, len(size))
        windows[block] += sums.reshape(windows[block].shape)
    return canvas[interior(sliding, size)].copy()


@array_kernel(conv_weight_grad_p)
def _conv_weight_grad(
    xp: Namespace, out: Spec, features: Array, x: Array, *, sliding: Sliding, groups: int
) -> Array:
    output = features.shape[2:]
    result = xp.zeros(out.shape, features.dtype)
    if not features.size:
        return result

    def joined(array: Array) -> Array:
        """The batch's columns side by side, so that one product sums over it too."""
        columns = _columns(array, groups, len(output)).transpose(1, 2, 0, 3)
        return columns.reshape(*columns.shape[:2], math.prod(columns.shape[2:]))

    windows = _windows(xp, x, sliding, output)
    for block, taps, outputs in _blocks(sliding.kernel, output):
        sums = joined(features[outputs]) @ joined(windows[block]).mT
        result[taps] += sums.reshape(result[taps].shape)
    return result


def _bind_biased(product: Primitive[Any], call: Call) -> Kernel:
    """The back end's own kernels for the convolution and for the addition."""
    x, weight, bias = call.operands
    per_channel = bias.restrided((*bias.shape, *[1] * (x.ndim - 2)), bias.strides * (x.ndim - 1))
    convolve: Any = Call(product, [x, weight], call.attrs).kernel
    add: Any = Call(add_p, [call.out, per_channel], {}).kernel
    return lambda x, weight, bias: add(convolve(x, weight), bias.reshape(per_channel.shape))


for _product, _biased in BIASED.items():
    _biased.register("array", functools.partial(_bind_biased, _product))


@array_kernel(patches_p)
def _patches(xp: Namespace, out: Spec, x: Array, *, sliding: Sliding) -> Array:
    return _windows(xp, x, sliding, out.shape[x.ndim :]).copy()


@array_kernel(fold_p)
def _fold(xp: Namespace, out: Spec, patches: Array, *, size: Shape, sliding: Sliding) -> Array:
    output = patches.shape[out.ndim :]
    canvas = _canvas(xp, out.shape, patches.dtype, sliding)
    windows = _canvas_windows(xp, canvas, sliding, output)
    for block, _, _ in _blocks(sliding.kernel, output):
        windows[block] += patches[block]
    return canvas[interior(sliding, size)].copy()


@array_kernel(max_pool_p)
def _max_pool(
    xp: Namespace, out: tuple[Spec, Spec], x: Array, *, sliding: Sliding
) -> tuple[Array, Array]:
    """One pass finds the values, and a second their places, by taking the lowest of some ranks.

    An equal value is ranked by its place and a NaN by the complement. Padding ranks last.
    """
    size, shape = x.shape[2:], out[0].shape
    dims, last = tuple(range(2, x.ndim)), math.prod(size)
    lowest = -xp.inf if x.dtype.kind == "f" else xp.iinfo(x.dtype).min
    windows = _windows(xp, x, sliding, shape[2:], lowest)
    places = _windows(xp, xp.arange(last).reshape(1, 1, *size), sliding, shape[2:], last)
    best, ranks = xp.full(shape, lowest, x.dtype), xp.full(shape, last)
    for block, _, outputs in _blocks(sliding.kernel, shape[2:]):
        best[outputs] = xp.maximum(best[outputs], windows[block].max(dims))
    for block, _, outputs in _blocks(sliding.kernel, shape[2:]):
        values, place = windows[block], places[block]
        ranked = xp.where(values == xp.expand_dims(best[outputs], dims), place, last)
        ranked = xp.where(values != values, ~place, ranked)
        ranks[outputs] = xp.minimum(ranks[outputs], ranked.min(dims))
    return best, xp.maximum(ranks, ~ranks) % last  # A dilated window can miss the image: place 0.


@array_kernel(pick_p)
def _pick(xp: Namespace, out: Spec, x: Array, positions: Array) -> Array:
    check_positions(positions, 2, math.prod(x.shape[2:]))
    planes, flat = (a.reshape(*a.shape[:2], math.prod(a.shape[2:])) for a in (x, positions))
    return xp.take_along_axis(planes, flat, 2).reshape(out.shape)


@array_kernel(unpool_p, on_host=lacks_atomic_add)
def _unpool(
    xp: Namespace, out: Spec, values: Array, positions: Array, *, size: Shape, **hints: Any
) -> Array:
    planes, area = math.prod(out.shape[:2]), math.prod(size)
    check_positions(positions, 2, area)
    starts = xp.arange(planes).reshape(*out.shape[:2], *[1] * (values.ndim - 2)) * area
    result = xp.zeros(planes * area, values.dtype)
    xp.add.at(result, (starts + positions).ravel(), values.ravel())
    return result.reshape(out.shape)
