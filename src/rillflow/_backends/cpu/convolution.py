"""Convolution and its gradients, as products over views of windows. Results are channels-last.

In the equations, n is the batch, g the group, c a channel and f a filter of that group; xyz are
positions in the output and uvw positions in the kernel.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.array.convolution import interior
from rillflow._backends.cpu import winograd
from rillflow._backends.cpu.contraction import Epilogue, contract, finish_apart
from rillflow._backends.cpu.elementwise import copy, evaluate, in_order
from rillflow._backends.cpu.images import (
    channels_first,
    channels_last,
    empty_images,
    framed,
    windows,
)
from rillflow._backends.cpu.registry import FLOAT32, always, tuned
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.tiles import LINE_FLOATS
from rillflow._core.spec import Shape, Spec
from rillflow._ops.nn.convolution import conv_input_grad_p, conv_p, conv_weight_grad_p
from rillflow._ops.nn.sliding import Sliding

# Past these, a transposed convolution is quicker by scattering: the ratio of all products to those
# that miss the padding, the channels that leave most of a tile empty, and the ratio of launches.
_MOST_PADDING, _FEW_CHANNELS, _MOST_PHASES = 4, 4, 64


@functools.cache
def for_rank(equation: str, rank: int) -> str:
    return equation.replace("xyz", "xyz"[:rank]).replace("uvw", "uvw"[:rank])


def _by_group(images: np.ndarray, groups: int) -> np.ndarray:
    return images.reshape(*images.shape[:-1], groups, -1)


def _filters(weight: np.ndarray, groups: int) -> np.ndarray:
    """The weight as (g, f, c, *kernel). A depthwise one gets adjacent groups, to vectorise over."""
    if weight.shape[:2] == (groups, 1):
        weight = in_order(weight, (*range(1, weight.ndim), 0))
    return weight.reshape(groups, -1, *weight.shape[1:])


def input_windows(x: np.ndarray, output: Shape, sliding: Sliding, groups: int) -> np.ndarray:
    frame = framed(x, sliding.before, sliding.extent(output))
    return windows(frame, output, sliding.stride, sliding.kernel, sliding.dilation, groups)


def convolve(
    x: np.ndarray,
    weight: np.ndarray,
    result: np.ndarray,
    sliding: Sliding,
    groups: int,
    epilogue: Epilogue | None = None,
) -> None:
    """`result` is (batch, *size, channels)."""
    if winograd.gains(len(x), result.shape[1:-1], weight.shape, sliding, groups):
        return winograd.convolve(x, weight, result, sliding.before, epilogue)
    equation = for_rank("nxyzuvwgc,gfcuvw->nxyzgf", result.ndim - 2)
    sources = input_windows(x, result.shape[1:-1], sliding, groups)
    contract(equation, sources, _filters(weight, groups), _by_group(result, groups), epilogue)


@tuned(conv_p, always, replay=True)
def _conv(
    out: Spec, x: np.ndarray, weight: np.ndarray, *, sliding: Sliding, groups: int
) -> np.ndarray:
    convolve(x, weight, result := empty_images(out.shape), sliding, groups)
    return channels_first(result)


class _Phase(NamedTuple):
    """Along one dimension, the input positions that the same taps reach: every stride-th."""

    positions: slice
    length: int
    taps: slice
    tap_count: int
    start: int  # The output position that meets the first position at the first tap.
    step: int  # How that changes from one tap to the next.


def _phases(size: int, kernel: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    phases, period = [], stride // math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        candidates = range(min(period, kernel))
        tap = next((k for k in candidates if (first + before - k * dilation) % stride == 0), None)
        if tap is not None:
            positions, taps = slice(first, None, stride), slice(tap, None, period)
            length, count = len(range(size)[positions]), len(range(kernel)[taps])
            start, step = (first + before - tap * dilation) // stride, -period * dilation // stride
            phases.append(_Phase(positions, length, taps, count, start, step))
    return phases


@functools.lru_cache(maxsize=1024)
def _phase_plan(size: Shape, sliding: Sliding) -> tuple[list[list[_Phase]], Shape, Shape, bool]:
    """Each dimension's phases, the frame that their windows need, and whether they cover all."""
    phases = list(
        map(_phases, size, sliding.kernel, sliding.stride, sliding.dilation, sliding.before)
    )
    before = tuple(
        -min([0, *(p.start + p.step * (p.tap_count - 1) for p in along)]) for along in phases
    )
    extent = tuple(
        b + max([0, *(p.start + p.length for p in along)])
        for b, along in zip(before, phases, strict=True)
    )
    covered = all(sum(p.length for p in along) == n for along, n in zip(phases, size, strict=True))
    return phases, before, extent, covered


def _plus(m: Any, total: Any, term: Any) -> Any:
    return total + term


def _periods(output: Shape, sliding: Sliding) -> list[int]:
    """Along each dimension, how many windows apart two must be not to overlap."""
    steps = zip(output, sliding.reach, sliding.stride, strict=True)
    return [min(count, -(-reach // stride)) for count, reach, stride in steps]


def _gains_by_scattering(
    size: Shape, output: Shape, weight: Shape, sliding: Sliding, groups: int
) -> bool:
    launches, taps = math.prod(_periods(output, sliding)), math.prod(sliding.kernel)
    narrow = weight[1] <= _FEW_CHANNELS and weight[:2] != (groups, 1)
    return (
        math.prod(size) > _MOST_PADDING * math.prod(output + sliding.stride)
        or math.prod(sliding.stride) > _MOST_PHASES * launches
        or (narrow and launches < taps)
    )


def _scatter(
    features: np.ndarray, weight: np.ndarray, out: np.ndarray, sliding: Sliding, groups: int
) -> None:
    """Add each position's products into its window, in blocks whose windows do not overlap."""
    output, rank = features.shape[2:], out.ndim - 2
    spans = zip(sliding.extent(output), sliding.before, out.shape[2:], strict=True)
    canvas = empty_images((*out.shape[:2], *(max(e, b + n) for e, b, n in spans)))
    copy(canvas, 0.0)
    targets = windows(canvas, output, sliding.stride, sliding.kernel, sliding.dilation, groups)
    targets = np.moveaxis(targets, (-2, -1), (1 + rank, 2 + rank))  # As nxyzgcuvw.
    sources = _by_group(channels_last(features), groups)
    filters, periods = weight.reshape(groups, -1, *weight.shape[1:]), _periods(output, sliding)
    equation = for_rank("nxyzgf,gfcuvw->nxyzgcuvw", rank)
    blocks = [[slice(first, None, period) for first in range(period)] for period in periods]
    room = replay.empty(targets[:, *(along[0] for along in blocks)].shape, FLOAT32)
    for positions in itertools.product(*blocks):
        target = targets[:, *positions]
        terms = room[tuple(map(slice, target.shape))]
        contract(equation, sources[:, *positions], filters, terms)
        evaluate(_plus, [target, terms], target.shape, into=[target])
    copy(out, channels_first(canvas)[interior(sliding, out.shape[2:])])


def convolve_transposed(
    features: np.ndarray,
    weight: np.ndarray,
    result: np.ndarray,
    sliding: Sliding,
    groups: int,
    epilogue: Epilogue | None = None,
) -> None:
    """The transpose of `convolve`: one of unit stride for each phase, so it skips the zeros."""
    size = result.shape[1:-1]
    if winograd.gains(len(features), size, weight.shape, sliding, groups):
        before = tuple(2 - n for n in sliding.before)
        return winograd.convolve(features, weight.swapaxes(0, 1), result, before, epilogue, True)
    if _gains_by_scattering(size, features.shape[2:], weight.shape, sliding, groups):
        _scatter(features, weight, channels_first(result), sliding, groups)
        return finish_apart(epilogue)
    phases, before, extent, covered = _phase_plan(size, sliding)
    equation = for_rank("nxyzuvwgf,gfcuvw->nxyzgc", len(size))
    if not covered:
        copy(result, 0.0)
    frame, filters = framed(features, before, extent), _filters(weight, groups)
    for phase in itertools.product(*phases):
        positions, lengths, taps, counts, starts, steps = zip(*phase, strict=True)
        corner = frame[:, *(slice(b + at, None) for b, at in zip(before, starts, strict=True))]
        sources = windows(corner, lengths, (1,) * len(size), counts, steps, groups)
        part = epilogue.part((slice(None), *positions)) if epilogue and covered else None
        target = _by_group(result, groups)[:, *positions]
        contract(equation, sources, filters[..., *taps], target, part)
    if not covered:
        finish_apart(epilogue)


@tuned(conv_input_grad_p, always, replay=True)
def _conv_input_grad(
    out: Spec,
    features: np.ndarray,
    weight: np.ndarray,
    *,
    size: Shape,
    sliding: Sliding,
    groups: int,
) -> np.ndarray:
    convolve_transposed(features, weight, result := empty_images(out.shape), sliding, groups)
    return channels_first(result)


@tuned(conv_weight_grad_p, always, replay=True)
def _conv_weight_grad(
    out: Spec, features: np.ndarray, x: np.ndarray, *, sliding: Sliding, groups: int
) -> np.ndarray:
    """The weight has its taps innermost and the input its channels, so one must be transposed.

    Packing does it to the windows where those are the smaller; otherwise the result is.
    """
    output, rank = features.shape[2:], out.ndim - 2
    if winograd.gains(len(x), output, out.shape, sliding, groups):
        return winograd.weight_grad(features, x, sliding.before)
    sources = input_windows(x, output, sliding, groups)
    grads = _by_group(framed(features, (0,) * rank, output), groups)
    result = replay.empty(out.shape, FLOAT32)
    grouped = result.reshape(groups, -1, *out.shape[1:])
    if out.shape[:2] == (groups, 1):
        sums = replay.empty((*sliding.kernel, groups, 1, 1), FLOAT32)
        contract(for_rank("nxyzuvwgc,nxyzgf->uvwgcf", rank), sources, grads, sums)
        copy(grouped[:, 0, 0], np.moveaxis(sums[..., 0, 0], -1, 0))
    elif out.shape[1] < LINE_FLOATS <= grouped.shape[1]:  # Too few channels to fill vectors.
        sums = replay.empty((groups, *sliding.kernel, out.shape[1], grouped.shape[1]), FLOAT32)
        contract(for_rank("nxyzuvwgc,nxyzgf->guvwcf", rank), sources, grads, sums)
        copy(grouped, np.moveaxis(sums, (-1, -2), (1, 2)))
    elif math.prod(sliding.kernel) == 1 or features.size // out.shape[0] <= 2 * grouped.shape[1]:
        contract(for_rank("nxyzgf,nxyzuvwgc->gfcuvw", rank), grads, sources, grouped)
    else:
        sums = replay.empty((*grouped.shape[:2], *sliding.kernel, out.shape[1]), FLOAT32)
        contract(for_rank("nxyzgf,nxyzuvwgc->gfuvwc", rank), grads, sources, sums)
        copy(grouped, np.moveaxis(sums, -1, 2))
    return result
