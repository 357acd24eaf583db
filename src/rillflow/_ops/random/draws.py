"""Random numbers, from the counter-based generator Philox4x32-10 (Salmon et al., 2011).

An element's value depends only on the seed, the number of the draw and its own position, so it
is the same however the work is divided. Where a generator draws as PyTorch does, `twisted` takes
Philox's place.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, Unpack

from rillflow._core import folds, sbp
from rillflow._core.annotations import Device, DType, Ints, Shape, Spec, Tensor
from rillflow._core.batching import drawn_per_example
from rillflow._core.checks import (
    FLOATING,
    INEXACT,
    REAL,
    REAL_NUMERIC,
    as_int,
    as_ints,
    check_fits,
    check_kind,
    check_not_negative,
)
from rillflow._core.device import CPU
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import (
    Kind,
    bfloat16,
    bool_,
    computing_dtype,
    float16,
    float32,
    float64,
    int64,
)
from rillflow._core.modes import modes
from rillflow._core.sizes import hint
from rillflow._core.spec import dense_strides, make_spec, stride_order
from rillflow._ops.creation.factories import Options, Request, requested_shape
from rillflow._ops.pointwise.complex_numbers import view_as_complex_p
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.random.generator import (
    Generator,
    chosen,
    twisting,
)
from rillflow._ops.shape.conversion import copy_p
from rillflow._ops.shape.views import detached_view

EXACT_BITS = {bfloat16: 8, float16: 11, float32: 24, float64: 53}
"""A float holds every integer up to two to this power."""

WIDE_RANGE = 2**28
"""An integer from this many values or more takes two of a twister's words."""

_WORD = 0xFFFFFFFF
_FEW_INTEGERS = 8192  # Beyond these, the tuned pointwise kernels are quicker.
_MAX_MODULUS = 2**40  # The remainder of 63 bits by this is even to one part in 2**23.


def philox(counter: tuple[Any, Any], draw: Any, seed: Any) -> list[Any]:
    """Four random 32-bit words. Works on any 64-bit integers: arrays, or a kernel's vectors."""
    a, b, c, d = *counter, draw & _WORD, draw >> 32
    low, high = seed & _WORD, seed >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32) ^ b ^ low, second & _WORD
        c, d = (first >> 32) ^ d ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return [a, b, c, d]


@primitive(sbp=lambda seed, draw, shape, **attrs: sbp.signatures([(), ()], [0][: len(shape)]))
def uniform_p(
    seed: Spec, draw: Spec, *, shape: Shape, dtype: DType, device: Device, first: int
) -> Spec:
    """Floats in [0, 1), or non-negative int64s, from a draw's element `first` on.

    Element i of a float32 result has the top 24 bits of the stream's word i. Wider ones take the
    top 53 or 63 bits of words 2i (the high half) and 2i + 1.
    """
    return make_spec(shape, dtype, device)


@primitive(sbp=lambda *parameters, **attrs: [])
def twisted_p(
    *parameters: Spec,
    generator: weakref.ref[Generator],
    method: str,
    shape: Shape,
    dtype: DType,
    order: Shape | None,
) -> Spec:
    """The next values of a generator's twister, which each call advances.

    `method` names one of the CPU back end's ways to make values of words, and `parameters` are
    its own. As in PyTorch, elements are drawn in their `order` in memory. The reference is weak,
    so that the cache of calls keeps no generator alive.
    """
    return make_spec(shape, dtype, CPU, order and dense_strides(shape, order))


def twisted(
    source: Generator,
    shape: Shape,
    dtype: DType,
    order: Shape | None,
    method: str,
    *parameters: Any,
) -> Tensor:
    if modes.batches:

        def draw(sizes: Shape) -> Tensor:
            whole = (*range(len(sizes)), *(dim + len(sizes) for dim in order)) if order else None
            return twisted(source, (*sizes, *shape), dtype, whole, method, *parameters)

        return drawn_per_example(draw)
    layout = {"shape": shape, "dtype": dtype, "order": order}
    return twisted_p(*parameters, generator=weakref.ref(source), method=method, **layout)


def memory_order(like: Tensor) -> Shape | None:
    """A tensor's dimensions from outermost to innermost, or None for the usual order."""
    return None if like._spec.is_contiguous else stride_order(like._spec.preserved().strides)


def philox_draw(shape: Shape, dtype: DType, device: Device, generator: Generator | None) -> Tensor:
    """The next draw of a generator's Philox stream, in float32, float64 or int64."""
    if modes.batches:
        place = getattr(device, "placement", device)
        return drawn_per_example(lambda sizes: philox_draw(sizes + shape, dtype, place, generator))
    source = chosen(generator, device)
    make_spec(tuple(map(hint, shape)), dtype)  # A refused shape must not use up a draw.
    return uniform_p(*source._next_draw(device), shape=shape, dtype=dtype, device=device, first=0)


def draw_uniform(
    shape: Shape,
    dtype: DType,
    device: Device,
    generator: Generator | None,
    order: Shape | None = None,
) -> Tensor:
    """Values in [0, 1), in float32 or float64. Only a twister's depend on the `order` of memory."""
    if source := twisting(generator, device):
        return twisted(source, shape, dtype, order, "uniform")
    return philox_draw(shape, dtype, device, generator)


def with_parts(order: Shape | None) -> Shape | None:
    """The order of a complex tensor's real view."""
    return order and (*order, len(order))


box_muller_p: Primitive[Tensor] = pointwise(
    "box_muller",
    lambda m, radius, turn: m.sqrt(-2.0 * m.log(1.0 - radius)) * m.cos_turns(turn),
    kinds=FLOATING,
)


def uniform_values(
    shape: Shape, dtype: DType, device: Device, generator: Generator | None, order: Shape | None
) -> Tensor:
    check_kind("dtype", dtype, INEXACT)
    if dtype.is_complex:
        pairs = draw_uniform((*shape, 2), dtype.to_real(), device, generator, with_parts(order))
        return detached_view(view_as_complex_p(pairs))
    if source := twisting(generator, device):
        return twisted(source, shape, dtype, order, "uniform")
    values = philox_draw(shape, computing_dtype(dtype), device, generator)
    if not dtype._is_half:
        return values
    steps = 2 ** EXACT_BITS[dtype]  # Rounding to nearest could reach 1.
    return values.mul_(steps).floor_().div_(steps).to(dtype)


def normal_values(
    shape: Shape,
    dtype: DType,
    device: Device,
    generator: Generator | None,
    order: Shape | None = None,
) -> Tensor:
    check_kind("dtype", dtype, INEXACT)
    if dtype.is_complex:
        pairs = normal_values((*shape, 2), dtype.to_real(), device, generator, with_parts(order))
        return detached_view(view_as_complex_p(pairs.mul_(math.sqrt(0.5))))
    if source := twisting(generator, device):
        is_contiguous = not order or make_spec(shape, dtype).follows(order)
        method = "normal" if is_contiguous else "normal_in_pairs"
        return twisted(source, shape, dtype, order, method, 0.0, 1.0)
    radius = philox_draw(shape, computing_dtype(dtype), device, generator)
    turn = philox_draw(shape, computing_dtype(dtype), device, generator)
    return box_muller_p(radius, turn, out=radius).to(dtype)


def _finished(values: Tensor, request: Request, order: Shape | None) -> Tensor:
    if order is not None:
        values = copy_p(values, dtype=values.dtype, order=order)
    return request.finish(values)


def _distribution(name: str, sample: Callable[..., Tensor], content: str) -> Any:
    """Publish `name` and `name_like`."""

    def make(
        *sizes: Ints,
        size: Ints | None = None,
        generator: Generator | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        request, shape = Request(options), requested_shape(sizes, size)
        order = request.order(len(shape))
        values = sample(shape, request.dtype, request.place(shape), generator, order)
        return _finished(values, request, order)

    def like(
        input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
    ) -> Tensor:
        request, shape = Request(options, input), input._spec.shape
        order = request.order(len(shape), input)
        values = sample(shape, request.dtype, request.place(shape), generator, order)
        return _finished(values, request, order)

    make.__doc__ = f"A tensor of the given size, drawn {content}."
    like.__doc__ = f"A tensor like another, drawn {content}."
    operator(FLOW, name=f"{name}_like")(like)
    return operator(FLOW, name=name)(make)


rand = _distribution("rand", uniform_values, "uniformly from [0, 1)")
randn = _distribution("randn", normal_values, "from the standard normal distribution")


@primitive(
    sbp=lambda bits, *_: sbp.signatures([dims := sbp.labels(bits.ndim), (), ()], dims),
    batch=folds.leading_in_first,
)
def bounded_p(bits: Spec, low: Spec, count: Spec) -> Spec:
    """`low + bits % count`, in one call, for a few int64s that are not negative."""
    return bits.preserved()


def integer_values(
    low: Any,
    high: Any,
    shape: Shape,
    dtype: DType,
    device: Device,
    generator: Generator | None,
    order: Shape | None,
    wide_range: int = WIDE_RANGE,
) -> Tensor:
    """A twister takes two words for each, if there are `wide_range` values or more."""
    low, high = as_int("low", low), as_int("high", high)
    if dtype._kind is not Kind.INTEGER:
        check_kind("dtype", dtype, REAL)
    if low >= high:
        raise RuntimeError(f"low must be less than high, got {low} and {high}")
    if (low < 0 and not dtype.is_signed) or (high > 2 and dtype is bool_):
        raise RuntimeError(f"the values from {low} to {high - 1} do not all fit in {dtype}")
    for holder in dtype, int64:
        check_fits("low", low, holder)
        check_fits("the largest value", high - 1, holder)
    count = high - low
    if source := twisting(generator, device):
        method = "wide_integers" if count >= wide_range else "integers"
        return twisted(source, shape, int64, order, method, low, count).to(dtype)
    bits = philox_draw(shape, int64, device, generator)
    if count <= _MAX_MODULUS:
        is_few = bits.numel() <= _FEW_INTEGERS
        return (bounded_p(bits, low, count) if is_few else bits % count + low).to(dtype)
    # A remainder would favour the small values, so take 64 bits as a fraction of the range.
    more = philox_draw(shape, int64, device, generator)
    return (_high_product(bits >> 31, more >> 31, count) + low).to(dtype)


def _high_product(upper: Tensor, lower: Tensor, count: int) -> Tensor:
    """The top 64 bits of `count` times a number of two 32-bit halves, modulo 2**64."""

    def top(product: Tensor) -> Tensor:
        return product >> 32 & _WORD

    big, small = divmod(count, 2**32)
    first = upper * small + top(lower * small)
    second = lower * big + (first & _WORD)
    return upper * big + top(first) + top(second)


@operator(FLOW)
def randint(
    low: int = 0,
    high: int | Ints | None = None,
    size: Ints | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Integers drawn uniformly from `low` up to, but without, `high`. `low` may be left out.

    >>> flow.randint(10, (2, 3)).shape
    rillflow.Size([2, 3])
    """
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    request = Request(options, dtype=int64)
    shape = as_ints("size", size)
    order = request.order(len(shape))
    values = integer_values(low, high, shape, request.dtype, request.place(shape), generator, order)
    return _finished(values, request, order)


@operator(FLOW)
def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randint`, with another tensor's shape and dtype."""
    request, bounds = Request(options, input), (0, low) if high is None else (low, high)
    shape, order = input._spec.shape, request.order(input.ndim, input)
    values = integer_values(*bounds, shape, request.dtype, request.device, generator, order)
    return _finished(values, request, order)


@operator(FLOW)
def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n`, in a random order."""
    request = Request(options, dtype=int64)
    check_not_negative("n", n := as_int("n", n))
    check_kind("dtype", request.dtype, REAL_NUMERIC)
    check_fits("the largest value", max(n - 1, 0), request.dtype)
    if n - 1 > 2 ** EXACT_BITS.get(request.dtype, 63):
        raise RuntimeError(f"{request.dtype} cannot tell {n} integers apart")
    if not modes.batches and (source := twisting(generator, request.device)):
        order = twisted(source, (n,), int64, None, "permutation")
    else:
        order = philox_draw((n,), int64, request.device, generator).argsort()
    return request.finish(order.to(request.dtype))
