"""Copies: into another dtype, order or device, and into existing tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core import dialect, folds, sbp
from rillflow._core import dtype as dtypes
from rillflow._core.annotations import (
    Device,
    DeviceLike,
    DType,
    Ints,
    MemoryFormat,
    Operand,
    Shape,
    Spec,
    Tensor,
)
from rillflow._core.batching import writable_with
from rillflow._core.checks import as_number, check_fits, check_rank, describe, spread_ints
from rillflow._core.device import CPU, META, usable_device
from rillflow._core.dispatch.operator import FLOW, METHOD, NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind, as_dtype, computing_dtype
from rillflow._core.duals import is_differentiated
from rillflow._core.spec import format_order, stride_order
from rillflow._core.tensor import shape_only
from rillflow._ops.oneflow_operands import array_beside
from rillflow._ops.pointwise.definition import zero_gradient

_PRESERVE, _CONTIGUOUS = MemoryFormat.preserve_format, MemoryFormat.contiguous_format


def _keeps_sums(source: DType, target: DType) -> bool:
    return source is target or min(source._kind, target._kind) >= Kind.FLOAT


def _copy_signatures(x: Spec, *, dtype: DType, order: Shape | None) -> list[sbp.Signature]:
    linear = [(0,)] if _keeps_sums(x.dtype, dtype) else []
    return sbp.signatures([sbp.labels(x.ndim)], sbp.labels(x.ndim), linear=linear)


@primitive(grad=(lambda g: g,), sbp=_copy_signatures, batch=folds.leading)
def copy_p(x: Spec, *, dtype: DType, order: Shape | None) -> Spec:
    """A copy with its dimensions in `order`, or in the operand's."""
    return x.preserved(dtype) if order is None else x.new(dtype=dtype, order=order)


@primitive(
    grad=(lambda g, x_spec: g.to(x_spec.device),),
    sbp=lambda x, **attrs: [],
    batch=folds.leading,
    jvp=lambda t, device: transfer_p(t[0], device=device),
)
def transfer_p(x: Spec, *, device: Device, non_blocking: bool = False) -> Spec:
    """The tensor on another device: a copy to or from a GPU, or a move to a placement."""
    return x.preserved().on(device)


def _assign_signatures(target: Spec, source: Spec) -> list[sbp.Signature]:
    labels = sbp.labels(target.ndim)
    linear = [(0, 1)] if _keeps_sums(source.dtype, target.dtype) and not source.is_number else []
    return sbp.signatures(
        [labels, sbp.broadcast_labels(source.shape, target.shape)], labels, linear=linear
    )


@primitive(
    grad=(zero_gradient, lambda g: g),
    sbp=_assign_signatures,
    writes_in_place=True,
    batch=folds.broadcasting,
)
def assign_p(target: Spec, source: Spec) -> Spec:
    """The source, in the target's shape and dtype."""
    trailing = zip(reversed(source.shape), reversed(target.shape), strict=False)
    if source.ndim > target.ndim or any(size not in (1, goal) for size, goal in trailing):
        raise RuntimeError(
            f"a source of shape {source.shape} does not fit a target of shape {target.shape}"
        )
    return target.preserved()


@operator(METHOD)
def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite the tensor with `src`, broadcast and converted. For `non_blocking`, see `to`.

    >>> flow.zeros(2, 2).copy_(flow.tensor([1, 2]))
    tensor([[1., 2.],
            [1., 2.]])
    """
    if src is None:
        raise TypeError("src must be a tensor or a number, not None")
    if (converted := array_beside(input, src)) is not src:
        (input.detach() if input.is_leaf else input).copy_(converted)  # OneFlow fills weights so.
        return input
    if isinstance(src, Tensor) and src._spec.device is not input._spec.device:
        src = _moved(src, input.device, non_blocking)
    # If the write is recorded anyway, it zeroes the view's part of the base's gradient by itself.
    redundant = isinstance(src, Tensor) and src.requires_grad and input._view is not None
    return assign_p(input._alias() if redundant else input, src, out=input)


@operator(METHOD | FLOW)
def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to one value."""
    if isinstance(value, Tensor):
        check_rank("value", value, 0)
    else:
        check_fits("value", as_number("value", value), input.dtype)
    target = input
    if not input._spec.is_contiguous and input._spec.is_expanded:
        target = input[tuple(slice(None) if stride else slice(1) for stride in input.stride())]
    copy_(target, value)
    return input


@operator(FLOW)
def fill(input: Tensor, value: Operand) -> Tensor:
    """A tensor like `input`, with every element set to one value."""
    return fill_(writable_with(input.clone(), value), value)


@operator(METHOD | FLOW)
def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill_(input, 0)


def _order(input: Tensor, memory_format: MemoryFormat | None) -> Shape | None:
    return None if memory_format in (None, _PRESERVE) else format_order(memory_format, input.ndim)


@operator(FLOW | METHOD)
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy with its own memory, through which gradients flow."""
    return copy_p(input, dtype=input._spec.dtype, order=_order(input, memory_format))


@operator(METHOD)
def contiguous(input: Tensor, memory_format: MemoryFormat = _CONTIGUOUS) -> Tensor:
    """The tensor itself if it lies without gaps in the order asked for, else such a copy."""
    result, spec = input, input._spec
    if not input.is_contiguous(memory_format):
        result = copy_p(input, dtype=spec.dtype, order=format_order(memory_format, input.ndim))
    if spec.example is not None:
        spec.copies_by_layout(input, result)
    return result


@operator(METHOD, planned=False)
def contiguous_(input: Tensor) -> Tensor:
    """OneFlow's `contiguous` in place: the tensor takes new memory, and its views keep the old."""
    if not input.is_contiguous():
        if input.requires_grad and not input.is_leaf:
            raise RuntimeError("input has a history, which cannot move; use contiguous()")
        input.data = input.detach().contiguous()
    return input


@operator(METHOD)
def _copy_strided(input: Tensor, strides: Shape) -> Tensor:
    """A copy with the given strides, unless they overlap. For the autograd engine."""
    spec = input._spec.restrided(input._spec.shape, strides)
    if spec.is_dense or spec.is_expanded:
        return copy_p(input, dtype=spec.dtype, order=stride_order(strides))
    memory = input.new_zeros(spec.span // spec.dtype.itemsize)
    return memory.as_strided(spec.shape, strides).detach().copy_(input)


@operator(METHOD)
def _upcast(input: Tensor) -> Tensor:
    """Half precision as float32, so that a composite rounds only once."""
    dtype = computing_dtype(input._spec.dtype)
    return input if dtype is input._spec.dtype else input.to(dtype)


def _moved(input: Tensor, device: Device, non_blocking: bool) -> Tensor:
    if input.is_meta:
        raise NotImplementedError(
            "a meta tensor has no elements to copy; to_empty() allocates some"
        )
    if non_blocking and device._backend.has_device_memory and not input._spec.kind:
        return transfer_p(input, device=device, non_blocking=True)
    if device is not META:
        return transfer_p(input, device=device)
    target = shape_only(input._spec.preserved().on(META))
    return target if not input.requires_grad else target.requires_grad_()


def parse_destination(
    args: tuple[Any, ...],
    device: DeviceLike | None,
    dtype: DType | None,
    as_device: Callable[[Any], Device] = usable_device,
) -> tuple[Device | None, DType | None, list[bool]]:
    """The device, dtype and trailing flags in the arguments of `to`."""
    flags = []
    for argument in args:
        if isinstance(argument, Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, bool):
            flags.append(argument)
        elif argument is Tensor:
            continue
        elif isinstance(argument, DType | type):
            dtype = as_dtype(argument)
        elif isinstance(argument, Device | str | int):
            device = argument
        elif argument is not None:
            raise TypeError(f"expected a device, a dtype or a tensor, got {describe(argument)}")
    place = None if device is None else as_device(device)
    return place, None if dtype is None else as_dtype(dtype), flags


@operator(METHOD)
def to(
    input: Tensor,
    *args: Any,
    device: DeviceLike | None = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """The tensor on a device, in a dtype, or like another tensor; itself if it already is.

    With `non_blocking`, a copy from pinned memory to a GPU may end later; other copies have always
    read their source. As in OneFlow's graphs, `to(Tensor)` is the tensor itself, and
    `to(GraphTensor)` its settings.

    >>> flow.tensor([1.7, -1.7]).to(flow.int32)
    tensor([ 1, -1], dtype=rillflow.int32)
    """
    spec = input._spec
    if len(args) == 1 and type(args[0]) is DType and device is None:
        place, dtype = None, args[0]
    elif len(args) == 1 and hasattr(args[0], "_of_tensor"):
        return args[0]._of_tensor(input)
    else:
        place, dtype, flags = parse_destination(args, device, dtype)
        non_blocking, copy = non_blocking or flags[:1] == [True], copy or flags[1:] == [True]
    order = _order(input, memory_format)
    reorders = order is not None and spec.is_channels_last == (memory_format is _CONTIGUOUS)
    if copy or reorders or dtype not in (None, spec.dtype):
        input = copy_p(input, dtype=dtype or spec.dtype, order=order)
    return input if place is None or place is spec.device else _moved(input, place, non_blocking)


def _shorthand(name: str, dtype: DType) -> None:
    def convert(input: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
        return to(input, dtype, memory_format=memory_format)

    convert.__doc__ = f"The tensor as {dtype._name}."
    operator(METHOD, name=name)(convert)


SHORTHANDS = {
    "bool": dtypes.bool_, "byte": dtypes.uint8, "char": dtypes.int8, "short": dtypes.int16,
    "int": dtypes.int32, "long": dtypes.int64, "half": dtypes.float16, "bfloat16": dtypes.bfloat16,
    "float": dtypes.float32, "double": dtypes.float64, "cfloat": dtypes.complex64,
    "cdouble": dtypes.complex128,
}  # fmt: skip
for _name, _dtype in SHORTHANDS.items():
    _shorthand(_name, _dtype)


@operator(FLOW | METHOD)
def cast(input: Tensor, dtype: DType) -> Tensor:
    """OneFlow's name for `input.to(dtype)`."""
    return to(input, as_dtype(dtype))


@operator(NN, planned=False)
def depend(input: Tensor, depend: Tensor | Sequence[Tensor]) -> Tensor:
    """`input` itself. OneFlow's hint that a graph compute `depend` first does nothing here."""
    others = depend if isinstance(depend, list | tuple) else [depend]
    if not all(isinstance(x, Tensor) for x in (input, *others)):
        raise TypeError("depend must be a tensor or a list of them")
    return input


@operator(METHOD)
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """The tensor in another's dtype and on its device.

    Under `oneflow` it takes the other's sbp too: a local tensor is then a shard of a global one.
    """
    if (input.is_global or other.is_global) and dialect.current().type_as_takes_sbp:
        if not other.is_global:
            input = input.to_local()
        elif all(x.dim < input.ndim for x in other.sbp if isinstance(x, sbp.Split)):
            return to(input, other._spec.dtype).to_global(other.placement, other.sbp)
    return to(input, other._spec.device, other._spec.dtype)


@operator(METHOD)
def cpu(input: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    """The tensor in main memory."""
    return to(input, CPU, memory_format=memory_format)


@operator(METHOD)
def cuda(
    input: Tensor,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """The tensor on an NVIDIA GPU, by default the current one. For `non_blocking`, see `to`."""
    if device is not None and Device(device).type != "cuda":
        raise RuntimeError(f"device must be a GPU, got '{device}'")
    place = "cuda" if device is None else device
    return to(input, place, non_blocking=non_blocking, memory_format=memory_format)


@operator(METHOD)
def resize_(
    input: Tensor, *sizes: Ints, size: Ints | None = None, memory_format: MemoryFormat | None = None
) -> Tensor:
    """Lay a new shape, without gaps, over the same memory.

    If that is too small, the tensor moves to a larger copy, whose further elements are unset.
    """
    shape = spread_ints("size", sizes, size)
    if shape == input._spec.shape and memory_format is None:
        return input
    if is_differentiated(input):
        raise RuntimeError("a tensor that requires gradients, or has a tangent, cannot be resized")
    if input._spec.axes:
        raise RuntimeError("under vmap a mapped tensor cannot be resized; use reshape()")
    spec = input._spec.new(shape, order=format_order(memory_format or _CONTIGUOUS, len(shape)))
    source = input._spec.addressable(input)
    available = max(source._storage.nbytes - source._offset, 0) // input.itemsize
    memory = source.as_strided((available,), (1,))
    if spec.numel > available:
        old, memory = memory, input.new_empty(spec.numel)
        memory[:available] = old
    input.data = memory.as_strided(shape, spec.strides)
    return input


@operator(METHOD | FLOW)
def resize_as_(
    input: Tensor, the_template: Tensor, *, memory_format: MemoryFormat | None = None
) -> Tensor:
    """`resize_` to another tensor's shape."""
    return resize_(input, the_template._spec.shape, memory_format=memory_format)
