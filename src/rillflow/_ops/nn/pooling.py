"""Pooling over sliding windows, and its inverse, in any number of dimensions."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core import dialect, sbp
from rillflow._core.annotations import Ints, Shape, Spec, Tensor
from rillflow._core.autograd.vjp import piecewise_linear
from rillflow._core.checks import (
    FLOATING,
    REAL_NUMERIC,
    as_int,
    as_ints,
    as_number,
    check_dtype,
    check_kind,
    check_not_negative,
    check_positive,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, NN, Form, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import int64
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.sizes import is_symbolic
from rillflow._ops.creation.factories import arange, ones
from rillflow._ops.index.indexing import scatter_p
from rillflow._ops.nn.channel_order import with_batch_first
from rillflow._ops.nn.convolution import conv_p
from rillflow._ops.nn.resampling import Axis, Box, resampled
from rillflow._ops.nn.sliding import (
    PLANES,
    Sliding,
    check_one_for_each,
    check_planes,
    image_spec,
    laid_out_like,
    with_batch,
)
from rillflow._ops.shape.views import replaced


@primitive(
    grad=(
        lambda g, out_1, x_spec, sliding: unpool_p(
            g[0], out_1, size=x_spec.shape[2:], sliding=sliding
        ),
    ),
    sbp=lambda x, sliding: sbp.signatures([PLANES], PLANES, PLANES),
    jvp=lambda t, out_1: (pick_p(t[0], out_1), None),
)
def max_pool_p(x: Spec, *, sliding: Sliding) -> tuple[Spec, Spec]:
    """Each window's largest value and its flat position in the plane.

    Of equal values the first wins, but of NaNs the last.
    """
    check_kind("input", x.dtype, REAL_NUMERIC)
    values = image_spec((*x.shape[:2], *sliding.output_size(x.shape[2:])), x)
    return values, values.preserved(int64)


def _position_signatures(x: Spec, positions: Spec, **attrs: Any) -> list[sbp.Signature]:
    shared = positions.shape[1] != x.shape[1]
    return sbp.signatures([PLANES, PLANES[:1] if shared else PLANES], PLANES, linear=[(0,)])


@primitive(
    grad=(lambda g, positions, x_spec: unpool_p(g, positions, size=x_spec.shape[2:]), None),
    sbp=_position_signatures,
)
def pick_p(x: Spec, positions: Spec) -> Spec:
    """The elements at flat positions in their planes. One channel of positions serves all."""
    return x.new((*x.shape[:2], *positions.shape[2:]))


@primitive(grad=(lambda g, positions: pick_p(g, positions), None), sbp=_position_signatures)
def unpool_p(values: Spec, positions: Spec, *, size: Shape, sliding: Sliding | None = None) -> Spec:
    """The transpose of `pick`: planes of zeros, with each value added at its flat position.

    `sliding` is a hint, that the positions come from `max_pool` with those windows.
    """
    return image_spec((*values.shape[:2], *size), values, positions)


def _sliding(
    rank: int, kernel: Ints, stride: Ints | None, padding: Ints, dilation: Ints = 1
) -> Sliding:
    """Without a stride, windows lie side by side."""
    stride = kernel if stride is None else as_ints("stride", stride) or kernel
    return Sliding.checked(rank, kernel, stride, padding, dilation)


def _pooling(
    x: Tensor, kernel: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Sliding:
    check_planes(x)
    sliding = _sliding(x._spec.ndim - 2, kernel, stride, padding, dilation)
    if any(2 * p > k for p, k in zip(sliding.before, sliding.kernel, strict=True)):
        raise RuntimeError(
            f"padding {sliding.before} must be at most half of kernel_size, {sliding.kernel}"
        )
    if not ceil_mode:
        return sliding
    # Pad for one more, partial window, unless that would start past the input's end.
    steps = zip(sliding.before, sliding.stride, sliding.reach, strict=True)
    return sliding._replace(after=tuple(min(p + s, r) - 1 for p, s, r in steps))


def largest(x: Tensor, sliding: Sliding) -> tuple[Tensor, Tensor]:
    """Each window's largest value, and its position."""
    values, positions = max_pool_p(x, sliding=sliding)
    return piecewise_linear(values), positions


def _coverage(x: Tensor, sliding: Sliding, with_padding: bool) -> Tensor | int:
    """How many positions each window covers, within the input or its padding."""
    counts: Any = 1
    size = x._spec.shape[2:]
    for dim, length in enumerate(sliding.output_size(size)):
        kernel, stride, padding = sliding.kernel[dim], sliding.stride[dim], sliding.before[dim]
        low, high = (-padding, size[dim] + padding) if with_padding else (0, size[dim])
        if low <= -padding and (length - 1) * stride - padding + kernel <= high:
            counts = counts * kernel
        else:
            starts = arange(length, device=x.device) * stride - padding
            covered = (starts + kernel).clamp(max=high) - starts.clamp(min=low)
            counts = counts * covered.view(-1, *[1] * (len(size) - dim - 1))
    return counts


def _resampled_average(x: Tensor, sliding: Sliding, divisor: int, with_padding: bool) -> Tensor:
    size = x._spec.shape[2:]
    is_whole = all(
        k is n or (not is_symbolic(n) and k == n) for k, n in zip(sliding.kernel, size, strict=True)
    )
    if is_whole and not (divisor or any(sliding.before)):
        return x.mean(range(2, x.ndim), keepdim=True)
    axes = []
    for dim, count in enumerate(sliding.output_size(size)):
        before, own = sliding.before[dim], divisor if not dim else int(bool(divisor))
        box = Box(sliding.kernel[dim], sliding.stride[dim], before, before * with_padding, own)
        axes.append(Axis("box", size[dim], count, box=box))
    return piecewise_linear(resampled(x, axes))


def _average(x: Tensor, sliding: Sliding, override: int = 0, with_padding: bool = True) -> Tensor:
    """Window sums are a depthwise convolution with ones, so they share its kernels.

    On a GPU that and the division would take many launches, so there it is a resampling. So it is
    in an export, where runtimes have an operator for it.
    """
    if x.dtype is not int64:
        check_kind("input", x.dtype, FLOATING)
        is_exported = x._spec.example is not None
        if (x._spec.device._backend.has_device_memory or is_exported) and x.numel():
            return _resampled_average(x, sliding, override, bool(with_padding))
    divisor = override or _coverage(x, sliding, with_padding)
    wide, channels = x._upcast(), x._spec.shape[1]
    weight = ones((), dtype=wide.dtype, device=x.device).expand(channels, 1, *sliding.kernel)
    sums = piecewise_linear(conv_p(wide, weight, sliding=sliding, groups=channels))
    return sums.div_(divisor, rounding_mode="trunc" if x.dtype is int64 else None).to(x.dtype)


def _norms(x: Tensor, order: float, sliding: Sliding) -> Tensor:
    if not order:
        raise ValueError("norm_type must not be zero")
    if math.isinf(order):
        sign = 1 if order > 0 else -1
        return largest(x.abs() * sign, sliding)[0] * sign
    means = _average(x._upcast() ** order, sliding)
    sums = means * math.prod(sliding.kernel)
    # The root is infinitely steep at zero. The selection lets no gradient through there.
    norms = sums.where(sums != 0, 0) ** (1 / order)
    return norms.to(x.dtype) if x.is_floating_point() else norms


def _unpooled_size(x: Tensor, sliding: Sliding, output_size: Sequence[int] | None) -> Shape:
    size = sliding.input_size(x._spec.shape[2:])
    if output_size is not None:
        least, given, rank = size, as_ints("output_size", output_size), len(size)
        if len(given) not in (rank, rank + 2):
            raise ValueError(f"output_size must have {rank} or {rank + 2} sizes, got {given}")
        size = given[-rank:]
        if any(abs(n - m) >= s for n, m, s in zip(size, least, sliding.stride, strict=True)):
            raise ValueError(
                f"output_size must differ from {least} by less than the stride, {sliding.stride};"
                f" got {size}"
            )
    check_not_negative("the output's size", size, ValueError)
    return size


def publish_max_pool(forms: Form, name: str, pool: Callable[..., Any]) -> None:
    """Publish a pooling that has `return_indices`, and its twin that always returns them."""
    position = list(inspect.signature(pool).parameters).index("return_indices")
    own = inspect.unwrap(pool)  # The twin is PyTorch's alone, and so is its order.

    @functools.wraps(own)
    def with_indices(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return own(*replaced(args, position, True), **kwargs)
        return own(*args, **kwargs | {"return_indices": True})

    with_indices.__doc__ = f"`{name}`, which returns the positions whatever `return_indices` is."
    operator(forms, name=name)(pool)
    operator(forms if "1d" in name else NN, name=f"{name}_with_indices")(with_indices)


def _poolings(rank: int) -> None:
    @oneflow_form("dilation", "return_indices ceil_mode data_format")
    def max_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        data_format: str = "channels_first",
    ) -> Any:
        x, unbatch = with_batch_first(input, rank, data_format)
        sliding = _pooling(x, kernel_size, stride, padding, dilation, ceil_mode)
        values, positions = map(unbatch, largest(x, sliding))
        return (values, positions) if return_indices else values

    def avg_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        data_format: str = "channels_first",
    ) -> Tensor:
        x, unbatch = with_batch_first(input, rank, data_format)
        sliding = _pooling(x, kernel_size, stride, padding, 1, ceil_mode)
        if divisor_override is None or (
            dialect.current().has_oneflow_order and not divisor_override
        ):
            return unbatch(_average(x, sliding, with_padding=count_include_pad))
        if not (divisor := as_int("divisor_override", divisor_override)):
            raise RuntimeError("divisor_override must not be zero")
        return unbatch(_average(x, sliding, divisor))

    def lp_pool(
        input: Tensor,
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
    ) -> Tensor:
        x, unbatch = with_batch(input, rank)
        check_one_for_each("kernel_size", kernel_size, rank)
        sliding = _pooling(x, kernel_size, stride, 0, 1, ceil_mode)
        return unbatch(_norms(x, as_number("norm_type", norm_type), sliding))

    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        x, unbatch = with_batch(input, rank)
        check_kind("input", x.dtype, FLOATING)
        check_planes(input)
        check_dtype("indices", indices, int64)
        check_shape("indices", indices, input.shape)
        check_one_for_each("kernel_size", kernel_size, rank)
        size = _unpooled_size(x, _sliding(rank, kernel_size, stride, padding), output_size)
        # Overlapping windows may share their winner, which is written again and not added.
        values, planes = x.flatten(2), x.new_zeros(*x.shape[:2], *size).flatten(2)
        planes = scatter_p(planes, indices.reshape(values.shape), values, dim=2, accumulate=False)
        return unbatch(laid_out_like(planes.view(*x.shape[:2], *size), x))

    example = f"flow.arange({2**rank}.0).view(1{', 2' * rank})"
    max_pool.__doc__ = f"""The largest value in each window of {rank}-d images.

    `return_indices` adds each one's flat position in its plane. With `ceil_mode`, a last window
    may hang over the end. OneFlow's `data_format` may be "channels_last".

    >>> F.max_pool{rank}d({example}, 2).item()
    {2**rank - 1}.0
    """
    avg_pool.__doc__ = f"""The average of each window of {rank}-d images.

    >>> F.avg_pool{rank}d({example}, 2).item()
    {(2**rank - 1) / 2}
    """
    lp_pool.__doc__ = f"""The p-th root of the sum of p-th powers in each window of {rank}-d images.

    A window that `ceil_mode` cuts short is scaled up to full size. Where the sum is zero, so is
    the gradient.
    """
    max_unpool.__doc__ = f"""Put the values of `max_pool{rank}d` back in their places, among zeros.

    `output_size` chooses among the sizes that pool to the input's.

    >>> pooled = F.max_pool{rank}d({example}, 2, return_indices=True)
    >>> F.max_unpool{rank}d(*pooled, 2).flatten()[-2:]
    tensor([0., {2**rank - 1}.])
    """
    publish_max_pool(FLOW | NN, f"max_pool{rank}d", max_pool)
    operator(FLOW | NN if rank == 1 else NN, name=f"avg_pool{rank}d")(avg_pool)
    operator(NN, name=f"lp_pool{rank}d")(lp_pool)
    operator(NN, name=f"max_unpool{rank}d")(max_unpool)


for _rank in (1, 2, 3):
    _poolings(_rank)


@operator(NN)
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by `(k + alpha * m) ** beta`, where m is the mean square of `size` nearby channels.

    >>> F.local_response_norm(flow.tensor([[[3.0], [4.0]]]), 2, alpha=2, beta=0.5, k=0).flatten()
    tensor([1.0000, 0.8000])
    """
    if input.ndim < 3:
        raise ValueError(f"input must have 3 or more dimensions, got shape {input._spec.shape}")
    if not input.numel():
        return input
    check_positive("size", size := as_int("size", size))
    # Windows slide over the channels, and need reach no further than there are any.
    before, after = (min(n, input.shape[1] - 1) for n in (size // 2, (size - 1) // 2))
    sliding = Sliding((before + 1 + after, 1), (1, 1), (1, 1), (before, 0), (after, 0))
    x = input._upcast()
    means = _average((x * x).flatten(2).unsqueeze(1), sliding, size).view(x.shape)
    result = x / (means * alpha + k) ** beta
    return result.to(input.dtype) if input.is_floating_point() else result
