"""The three convolutions on cuDNN.

Images lie channels-last, which is what the tensor cores read, and results stay so as a private
layout. A weight is copied to that order for each call, unless it lies so already, as one of 1x1
does. Its gradient is copied back, so that optimizers find it in the weight's own order.

Every engine takes equal padding at both ends. So cuDNN gets a *frame*: an image with the rest of
its padding written out, and with a few channels, such as a photograph's three, filled up to 16
bytes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda import cudnn
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import ALIGNMENT, CommandList, Unsupported
from rillflow._backends.cuda.mapping import assign, laid_out, map_elements
from rillflow._backends.cuda.registry import builder, inline
from rillflow._codegen.language import Value, constant
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import DType, float32, float64
from rillflow._core.gpu_switches import gpu_switches
from rillflow._core.modes import settings
from rillflow._core.spec import Shape, Spec, channels_last_order, dense_strides
from rillflow._ops.nn.convolution import BIASED, conv_input_grad_p, conv_p, conv_weight_grad_p
from rillflow._ops.nn.sliding import Sliding

_NEVER = "DOWN_CONVERT_INPUTS", "FFT", "WINOGRAD"
"""The last two would let a value, such as a NaN, reach outputs whose windows do not hold it."""
_LEAST_WORKSPACE_LIMIT, _WORKSPACE_PER_BYTE = 256 << 20, 4


def _forward(graph: Any, image: Any, weight: Any, **geometry: Any) -> list[Any]:
    return [graph.conv_fprop(image=image, weight=weight, **geometry)]


def _input_grad(graph: Any, features: Any, weight: Any, **geometry: Any) -> list[Any]:
    return [graph.conv_dgrad(loss=features, filter=weight, **geometry)]


def _weight_grad(graph: Any, features: Any, image: Any, **geometry: Any) -> list[Any]:
    return [graph.conv_wgrad(loss=features, image=image, **geometry)]


_ROLES: dict[Primitive[Any], tuple[Any, str, str, str]] = {
    conv_p: (_forward, "image", "weight", "features"),
    conv_input_grad_p: (_input_grad, "features", "weight", "image"),
    conv_weight_grad_p: (_weight_grad, "features", "image", "weight"),
}
"""The definition, and the roles of the two operands and the result."""


class _Frame(NamedTuple):
    """The shape that cuDNN sees for a tensor, and where the tensor starts in it."""

    shape: Shape
    starts: Shape

    def overlap(self, frame: Buffer, x: Buffer) -> tuple[Buffer, Buffer]:
        """The parts of the two that correspond. Negative padding leaves some of `x` out."""
        for dim, start in enumerate(self.starts):
            length = max(min(x.shape[dim], self.shape[dim] - start), 0)
            frame, x = frame.narrow(dim, start, length), x.narrow(dim, 0, length)
        return frame, x


def _image_frame(shape: Shape, windows: Shape, sliding: Sliding) -> tuple[_Frame, Shape]:
    """The frame, and the padding that is left to cuDNN."""
    sizes, starts, paddings = [*shape[:2]], [0, 0], []
    for size, count, reach, stride, before, after in zip(
        shape[2:], windows, sliding.reach, sliding.stride, sliding.before, sliding.after,
        strict=True,
    ):  # fmt: skip
        if (size + 2 * before - reach) // stride + 1 == count:
            after = before
        paddings.append(padding := max(min(before, after), 0))
        sizes.append(size + before + after - 2 * padding)
        starts.append(before - padding)
    return _Frame(tuple(sizes), tuple(starts)), tuple(paddings)


def _with_zeros(*channels: Value, count: int) -> tuple[Value, ...]:
    return *channels, *[constant(0, channels[0].type)] * (count - len(channels))


def _channels(x: Buffer) -> list[Buffer]:
    return [x.narrow(1, channel, 1) for channel in range(x.shape[1])]


def _framed(commands: CommandList, x: Buffer, frame: _Frame, order: Shape) -> Buffer:
    if x.shape == frame.shape and not any(frame.starts):
        return laid_out(commands, x, order)
    result = commands.empty(frame.shape, x.dtype, order)
    if x.shape[2:] == frame.shape[2:] and not any(frame.starts):
        map_elements(commands, _with_zeros, _channels(result), *_channels(x), count=frame.shape[1])
        return result
    assign(commands, result, 0.0)
    inside, x = frame.overlap(result, x)
    if x.numel:
        assign(commands, inside, x)
    return result


def _unframed(
    commands: CommandList, x: Buffer, frame: _Frame, shape: Shape, order: Shape
) -> Buffer:
    if x.shape == shape and not any(frame.starts):
        return laid_out(commands, x, order)
    result = commands.empty(shape, x.dtype, order)
    inside, part = frame.overlap(x, result)
    if part.shape != shape:
        assign(commands, result, 0.0)
    if part.numel:
        assign(commands, part, inside)
    return result


def _layout(shape: Shape, dtype: DType, is_channels_last: bool) -> cudnn.Layout:
    """cuDNN has no convolution in one dimension, so that gets a height of 1."""
    shape = (*shape[:2], 1, shape[2]) if len(shape) == 3 else shape
    order = channels_last_order(len(shape)) if is_channels_last else range(len(shape))
    return cudnn.Layout(shape, dense_strides(shape, order), dtype)


def problem_of(
    primitive: Primitive[Any],
    layouts: Sequence[cudnn.Layout],
    sliding: Sliding,
    padding: Shape,
) -> cudnn.Problem:
    """The number of groups follows from the layouts."""
    switches, dtype = gpu_switches.for_convolutions(), layouts[0].dtype
    barred = [*_NEVER]
    if dtype is float32 and not switches.tf32:
        barred.append("TENSOR_CORE")
    if dtype._is_half:
        barred.append("REDUCED_PRECISION_REDUCTION")
    is_deterministic = switches.deterministic or settings.deterministic
    if is_deterministic:
        barred.append("NONDETERMINISTIC")
    extra = int(len(padding) == 1)
    geometry = (
        ("padding", (0,) * extra + padding),
        ("stride", (1,) * extra + sliding.stride),
        ("dilation", (1,) * extra + sliding.dilation),
    )
    limit = max(_LEAST_WORKSPACE_LIMIT, _WORKSPACE_PER_BYTE * sum(x.nbytes for x in layouts))
    timed = None if is_deterministic else switches.timed_engines  # Times differ from run to run.
    inputs, outputs = tuple(layouts[:2]), tuple(layouts[2:])
    return cudnn.Problem(_ROLES[primitive][0], inputs, outputs, geometry, (*barred,), limit, timed)


def _build(
    primitive: Primitive[Any],
    is_channels_last: bool,
    commands: CommandList,
    out: Spec,
    *operands: Buffer,
    sliding: Sliding,
    groups: int,
    **attrs: Any,
) -> Buffer:
    switches, dtype, roles = gpu_switches.for_convolutions(), out.dtype, _ROLES[primitive][1:]
    if not (switches.enabled and dtype.is_floating_point and dtype in cudnn.DATA_TYPES):
        raise Unsupported
    if out.ndim > 5 or (is_channels_last and dtype is float64):
        raise Unsupported
    shapes = dict(zip(roles, (*(x.shape for x in operands), out.shape), strict=True))
    frames = {role: _Frame(shape, (0,) * out.ndim) for role, shape in shapes.items()}
    frames["image"], padding = _image_frame(shapes["image"], shapes["features"][2:], sliding)
    lanes, uses_tensor_cores = ALIGNMENT // dtype.itemsize, dtype._is_half or switches.tf32
    if is_channels_last and uses_tensor_cores and groups == 1 and shapes["image"][1] < lanes:
        for role in "image", "weight":
            count, _, *size = frames[role].shape
            frames[role] = frames[role]._replace(shape=(count, lanes, *size))
    layouts = [_layout(frames[role].shape, dtype, is_channels_last) for role in roles]
    plan = cudnn.plan_for(commands.backend, problem_of(primitive, layouts, sliding, padding))
    if plan is None:
        raise Unsupported
    contiguous = tuple(range(out.ndim))
    order = channels_last_order(out.ndim) if is_channels_last else contiguous
    a, b = (_framed(commands, x, frames[r], order) for x, r in zip(operands, roles, strict=False))
    frame = frames[roles[2]]
    plan.add_to(commands, a, b, result := commands.empty(frame.shape, dtype, order))
    order = contiguous if roles[2] == "weight" else order
    return _unframed(commands, result, frame, out.shape, order)


def _build_biased(
    primitive: Primitive[Any],
    commands: CommandList,
    out: Spec,
    x: Buffer,
    weight: Buffer,
    bias: Buffer,
    **attrs: Any,
) -> Buffer:
    sums = inline(commands, primitive, x, weight, **attrs)
    spatial = out.ndim - 2
    per_channel = bias.view((*bias.shape, *[1] * spatial), (*bias.strides, *[0] * spatial))
    map_elements(commands, operator.add, [sums], sums, per_channel)
    return sums


for _primitive in _ROLES:
    for _is_channels_last in False, True:  # The later one is tried first.
        builder(_primitive)(functools.partial(_build, _primitive, _is_channels_last))
for _primitive, _biased in BIASED.items():
    builder(_biased)(functools.partial(_build_biased, _primitive))
