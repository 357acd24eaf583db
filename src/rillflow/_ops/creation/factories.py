"""Tensors from nothing: constants and ranges.

Every factory takes the keywords of `Options`, and has `_like` and `new_` forms where they make
sense.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from rillflow._core import sbp
from rillflow._core.annotations import (
    Device,
    DeviceLike,
    DType,
    Ints,
    Layout,
    MemoryFormat,
    Number,
    Shape,
    Spec,
    Tensor,
)
from rillflow._core.batching import writable_with
from rillflow._core.checks import (
    NUMERIC,
    REAL_NUMERIC,
    as_int,
    as_ints,
    as_number,
    check_fits,
    check_kind,
    check_not_negative,
    describe,
    spread_ints,
)
from rillflow._core.device import usable_device
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind, as_dtype, float64, int64
from rillflow._core.modes import settings
from rillflow._core.promotion import number_dtype
from rillflow._core.sizes import is_symbolic, sym_int
from rillflow._core.spec import dense_strides, format_order, make_spec, stride_order


class Options(TypedDict, total=False):
    """What every factory can be told. `pin_memory` is a hint that does nothing without a GPU.

    With `placement` and `sbp` in place of `device`, the tensor is global.
    """

    dtype: DType | None
    device: DeviceLike | None
    requires_grad: bool
    layout: Layout | None
    pin_memory: bool | None
    memory_format: MemoryFormat | None
    placement: Device | None
    sbp: sbp.Sbp | Sequence[sbp.Sbp] | None


def _sharding(options: Options) -> Device:
    placement: Any = options.get("placement")
    if options.get("device") is not None:
        raise ValueError("device and placement cannot both be given")
    if placement is None or options.get("sbp") is None:
        raise ValueError("placement and sbp must be given together")
    if not hasattr(placement, "_sharding"):
        raise TypeError(f"placement must be a placement, not {describe(placement)}")
    return placement._sharding(options["sbp"])


def requested_dtype(options: Options, model: Tensor | None, default: DType | None) -> DType:
    if (chosen := options.get("dtype")) is not None:
        return as_dtype(chosen)
    return default or (settings.default_dtype if model is None else model._spec.dtype)


class Request:
    """A factory's options, checked and completed by defaults or from a model tensor."""

    def __init__(
        self, options: Options, model: Tensor | None = None, dtype: DType | None = None
    ) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"there is no argument named {min(unknown)!r}")
        if options.get("layout") not in (None, Layout.strided):
            raise RuntimeError(f"layout must be {Layout.strided}, got {options['layout']!r}")
        self.dtype, device = requested_dtype(options, model, dtype), options.get("device")
        if options.get("placement") is not None or options.get("sbp") is not None:
            device = _sharding(options)
        self._options, self._like = options, model
        self._model = model if device is None else None
        self._target: Any = usable_device(device if self._model is None else self._model.device)
        self.device: Device = getattr(self._target, "placement", self._target)

    def place(self, shape: Shape) -> Device:
        """`device`, with the layout over its ranks, so that each makes only its own shard."""
        return self._target if self._model is None else self._model._spec.place_for(shape)

    def order(self, ndim: int, model: Tensor | None = None) -> Shape | None:
        """The order of dimensions in memory, or None for the usual one."""
        memory_format = self._options.get("memory_format")
        if memory_format not in (None, MemoryFormat.preserve_format):
            return format_order(memory_format, ndim)
        if model is None or model._spec.is_contiguous:
            return None
        return stride_order(model._spec.preserved().strides)

    def finish(self, tensor: Tensor, for_each_example: bool = True) -> Tensor:
        """Under `vmap`, a tensor that is made like a mapped one is mapped too."""
        if self._target is not self.device:
            tensor = tensor.to_global(sbp=self._target.sbp)
        if for_each_example:
            tensor = writable_with(tensor, self._like)
        if self._options.get("pin_memory"):
            tensor = tensor.pin_memory()
        if (wanted := self._options.get("requires_grad", False)) is not False:
            tensor.requires_grad = wanted
        return tensor


@primitive(sbp=lambda value, shape, **attrs: sbp.signatures([()], sbp.labels(len(shape))))
def full_p(
    value: Spec | None, *, shape: Shape, dtype: DType, device: Device, order: Shape | None
) -> Spec:
    """With no value, the memory is left as it is."""
    return make_spec(shape, dtype, device, order and dense_strides(shape, order))


def requested_shape(sizes: tuple[Ints, ...], size: Ints | None) -> Shape:
    """The shape in `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    if not sizes and size is None:
        raise TypeError("size is missing; () makes a 0-d tensor")
    return spread_ints("size", sizes, size)


def _filled(
    value: Number | None, shape: Shape, request: Request, like: Tensor | None = None
) -> Tensor:
    if value is not None:
        check_fits("fill_value", value, request.dtype)
    order, device = request.order(len(shape), like), request.place(shape)
    tensor = full_p(value, shape=shape, dtype=request.dtype, device=device, order=order)
    return request.finish(tensor)


_sparse_zeros: Callable[..., Tensor]


def register_sparse_zeros(function: Callable[..., Tensor]) -> None:
    global _sparse_zeros
    _sparse_zeros = function


def _constant_in_layout(
    value: int | None, shape: Shape, options: Options, model: Tensor | None, like: Tensor | None
) -> Tensor:
    layout = options.get("layout") or (Layout.strided if like is None else like._spec.layout)
    if value or layout is Layout.strided:
        return _filled(value, shape, Request(options, model), like)
    request = Request(options | {"layout": None}, model)
    sparse_dim = (
        None if like is None or like.layout is not layout else len(shape) - like.dense_dim()
    )
    element = writable_with(empty((), dtype=request.dtype, device=request.device), model)
    return request.finish(_sparse_zeros(shape, element, layout, sparse_dim), for_each_example=False)


def _constant(name: str, value: int | None, content: str) -> Any:
    """Publish `name`, `name_like` and `new_name`."""

    def make(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
        return _constant_in_layout(value, requested_shape(sizes, size), options, None, None)

    def like(input: Tensor, **options: Unpack[Options]) -> Tensor:
        return _constant_in_layout(value, input._spec.shape, options, input, input)

    def new(
        input: Tensor, *sizes: Ints, size: Ints | None = None, **options: Unpack[Options]
    ) -> Tensor:
        return _constant_in_layout(value, requested_shape(sizes, size), options, input, None)

    make.__doc__ = f"A tensor of {content}, of the given size."
    like.__doc__ = f"A tensor of {content}, with another's shape, dtype, device and order."
    new.__doc__ = f"A tensor of {content}, with this one's dtype and device."
    operator(FLOW, name=f"{name}_like")(like)
    operator(METHOD, name=f"new_{name}")(new)
    return operator(FLOW, name=name)(make)


empty = _constant("empty", None, "uninitialised memory")
zeros = _constant("zeros", 0, "zeros")
ones = _constant("ones", 1, "ones")


@operator(FLOW)
def full(size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor with one value everywhere.

    >>> flow.full((2,), 7)
    tensor([7, 7])
    """
    value = as_number("fill_value", fill_value)
    return _filled(value, as_ints("size", size), Request(options, dtype=number_dtype(type(value))))


@operator(FLOW)
def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value, with another's shape, dtype, device and order."""
    value = as_number("fill_value", fill_value)
    return _filled(value, input._spec.shape, Request(options, input), input)


@operator(METHOD)
def new_full(input: Tensor, size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value, with this one's dtype and device."""
    value = as_number("fill_value", fill_value)
    return _filled(value, as_ints("size", size), Request(options, input))


@operator(FLOW, name="new_ones")
def _new_ones(x: Tensor, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """OneFlow's function for `x.new_ones`. By default the result has the shape of `x`."""
    return x.new_ones(x.shape if size is None else size, **options)


@operator(FLOW)
def scalar_tensor(s: Number, **options: Unpack[Options]) -> Tensor:
    """A 0-d tensor of a number, by default in the default floating-point dtype."""
    value = as_number("s", s)
    return _filled(value, (), Request(options))


def _empty_strided(size: Ints, stride: Ints, request: Request) -> Tensor:
    shape, strides = as_ints("size", size), as_ints("stride", stride)
    check_strides(shape, strides)
    count = make_spec(shape, request.dtype, request.device, strides).span // request.dtype.itemsize
    memory = empty(count, dtype=request.dtype, device=request.device)
    return request.finish(memory.as_strided(shape, strides).detach())


def check_strides(shape: Shape, strides: Shape) -> None:
    if len(shape) != len(strides):
        raise RuntimeError(f"size and stride must be equally long, got {shape} and {strides}")
    check_not_negative("stride", strides)


@operator(FLOW)
def empty_strided(size: Ints, stride: Ints, **options: Unpack[Options]) -> Tensor:
    """A tensor of uninitialised memory, with the given strides."""
    return _empty_strided(size, stride, Request(options))


@operator(FLOW)
def empty_permuted(size: Ints, physical_layout: Ints, **options: Unpack[Options]) -> Tensor:
    """A dense tensor of uninitialised memory. `physical_layout` lists dimensions, outermost first.

    >>> flow.empty_permuted((2, 3, 4), (0, 2, 1)).stride()
    (12, 1, 3)
    """
    shape, order = as_ints("size", size), as_ints("physical_layout", physical_layout)
    if sorted(order) != list(range(len(shape))):
        raise RuntimeError(
            f"physical_layout must name each of the {len(shape)} dimensions once, got {order}"
        )
    check_not_negative("size", shape)
    return _empty_strided(shape, dense_strides(shape, order), Request(options))


@operator(METHOD)
def new_empty_strided(
    input: Tensor, size: Ints, stride: Ints, **options: Unpack[Options]
) -> Tensor:
    """`empty_strided`, with this tensor's dtype and device."""
    return _empty_strided(size, stride, Request(options, input))


@primitive(sbp=lambda **attrs: [])
def iota_p(*, count: int, device: Device) -> Spec:
    """0, 1, 2 and so on."""
    return make_spec((count,), int64, device)


@operator(FLOW)
def arange(
    start: float = 0, end: float | None = None, step: float = 1, **options: Unpack[Options]
) -> Tensor:
    """Values from `start` up to, but without, `end`. A single number is the end.

    >>> flow.arange(1, 2, 0.25)
    tensor([1.0000, 1.2500, 1.5000, 1.7500])
    """
    given = (0, start, step) if end is None else (start, end, step)
    first, last, step = (as_number("start, end and step", x) for x in given)
    exact = all(isinstance(x, int) for x in (first, last, step))
    request = Request(options, dtype=int64 if exact else None)
    _check_progression(first, last, step, request.dtype)
    if request.dtype is int64 and not exact:
        return arange(int(first), int(last), int(step), **options)
    count = -((first - last) // step) if exact else math.ceil(min((last - first) / step, 2**64))
    return _progression(first, step, count, request)


def _check_progression(first: Any, last: Any, step: Any, dtype: DType) -> None:
    check_kind("dtype", dtype, REAL_NUMERIC)
    for name, value in ("start", first), ("end", last), ("step", step):
        if isinstance(value, complex) or not abs(value) < math.inf:
            raise RuntimeError(f"{name} must be real and finite, got {value}")
        if isinstance(value, int) or dtype._kind is Kind.INTEGER:
            check_fits(name, value, int64)
    if step == 0 or (last - first) * step < 0:
        raise RuntimeError(f"steps of {step} do not lead from {first} to {last}")


def _progression(first: float, step: float, count: int, request: Request) -> Tensor:
    values = iota_p(count=count, device=request.device)
    if request.dtype._kind is Kind.INTEGER:
        first, step = sym_int(first), sym_int(step)
    elif isinstance(first + step, float):
        values = values.to(float64)
    if is_symbolic(first) or (first, step) != (0, 1):
        values = values * step + first
    return request.finish(values.to(request.dtype))


@operator(FLOW, name="range")
def _closed_range(start: float, end: float, step: float = 1, **options: Unpack[Options]) -> Tensor:
    """Like `arange`, but with `end` included, and floating-point by default."""
    first, last, step = (as_number("start, end and step", x) for x in (start, end, step))
    request = Request(options)
    _check_progression(first, last, step, request.dtype)
    return _progression(first, step, int(min((last - first) / step, 2**64)) + 1, request)


def _spacing_request(start: Number, end: Number, options: Options) -> Request:
    is_complex = isinstance(start + end, complex)
    request = Request(options, dtype=number_dtype(complex if is_complex else float))
    check_kind("dtype", request.dtype, {Kind.COMPLEX} if is_complex else NUMERIC)
    return request


def _evenly_spaced(first: Number, last: Number, steps: int, device: Device) -> Tensor:
    """In double precision. Each half counts from its own end, so that both ends are exact."""
    check_not_negative("steps", steps := as_int("steps", steps))
    position = iota_p(count=steps, device=device).to(float64)
    first, last, step = first + 0.0, last + 0.0, (last - first) / max(steps - 1, 1)
    rising, falling = first + position * step, last - (steps - 1 - position) * step
    return rising.where(position < max(steps // 2, 1), falling)


@operator(FLOW)
def linspace(start: Number, end: Number, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced values, from `start` to `end` inclusive.

    >>> flow.linspace(0, 1, 3)
    tensor([0.0000, 0.5000, 1.0000])
    """
    first, last = as_number("start", start), as_number("end", end)
    request = _spacing_request(first, last, options)
    check_fits("start", first, request.dtype)
    check_fits("end", last, request.dtype)
    if request.dtype._kind is Kind.INTEGER:
        first, last = int(first), int(last)
    return request.finish(_evenly_spaced(first, last, steps, request.device).to(request.dtype))


@operator(FLOW)
def logspace(
    start: Number, end: Number, steps: int, base: float = 10.0, **options: Unpack[Options]
) -> Tensor:
    """The powers of `base` whose exponents `linspace` gives.

    >>> flow.logspace(0, 3, 4, base=2)
    tensor([1., 2., 4., 8.])
    """
    first, last = as_number("start", start), as_number("end", end)
    request = _spacing_request(first, last, options)
    if request.dtype._kind is Kind.INTEGER:
        check_fits("start", first, request.dtype)
        check_fits("end", last, request.dtype)
        first, last = int(first), int(last)
    exponents = _evenly_spaced(first, last, steps, request.device)
    return request.finish(((as_number("base", base) + 0.0) ** exponents).to(request.dtype))


@operator(FLOW)
def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """A matrix of `n` rows with ones on its diagonal and zeros elsewhere."""
    request = Request(options)
    shape = as_int("n", n), as_int("m", n if m is None else m)
    matrix = full_p(0, shape=shape, dtype=request.dtype, device=request.device, order=None)
    matrix.diagonal().fill_(1)
    return request.finish(matrix)
