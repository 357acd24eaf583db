"""Complex tensors and their parts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rillflow._core import dialect, folds, sbp
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.autograd.vjp import piecewise_linear
from rillflow._core.checks import check_dtype, check_kind, check_same_dtype
from rillflow._core.dispatch.call import Window
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, PROPERTY, operator
from rillflow._core.dispatch.overrides import NO_OVERRIDE
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import Kind, float32, float64
from rillflow._core.promotion import inexact
from rillflow._core.spec import make_spec
from rillflow._ops.pointwise.definition import check_tensors, pointwise
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.shape.shaping import broadcast_tensors, stack
from rillflow._ops.shape.views import detached_view


@primitive(
    grad=(lambda g: view_as_complex_p(g.clone() if g._offset else g.contiguous()),),
    sbp=lambda x: sbp.signatures(
        [sbp.labels(x.ndim)], sbp.labels(x.ndim + 1, [x.ndim]), linear=[(0,)]
    ),
    batch=folds.leading,
)
def view_as_real_p(x: Spec) -> Window:
    check_kind("input", x.dtype, {Kind.COMPLEX})
    strides = (*(2 * stride for stride in x.strides), 1)
    return Window(make_spec((*x.shape, 2), x.dtype.to_real(), x.device, strides))


@primitive(
    grad=(lambda g: view_as_real_p(g),),
    sbp=lambda x: sbp.signatures(
        [sbp.labels(x.ndim, [x.ndim - 1])], sbp.labels(x.ndim - 1), linear=[(0,)]
    ),
    batch=folds.leading,
)
def view_as_complex_p(x: Spec) -> Window:
    check_dtype("input", x, float32, float64)
    outer = list(zip(x.shape[:-1], x.strides[:-1], strict=True))
    if (
        x.shape[-1:] != (2,)
        or x.strides[-1] != 1
        or any(n > 1 and stride % 2 for n, stride in outer)
    ):
        raise RuntimeError(
            "input must end in a dimension of size 2 and stride 1, and its other strides must be"
            f" even; got shape {x.shape} and strides {x.strides}"
        )
    strides = tuple(stride // 2 for _, stride in outer)
    return Window(make_spec(x.shape[:-1], x.dtype.to_complex(), x.device, strides))


@operator(FLOW)
def view_as_real(input: Tensor) -> Tensor:
    """A view of a complex tensor with a last dimension for the real and imaginary parts."""
    return view_as_real_p(input)


@operator(FLOW)
def view_as_complex(input: Tensor) -> Tensor:
    """A view of pairs of floats as complex numbers."""
    if input.storage_offset() % 2:
        raise RuntimeError(f"input must start at an even offset, got {input.storage_offset()}")
    return view_as_complex_p(input)


@operator(FLOW)
def real(input: Tensor) -> Tensor:
    """A view of the real parts."""
    return view_as_real_p(input).select(-1, 0) if input.dtype.is_complex else input


@operator(FLOW)
def imag(input: Tensor) -> Tensor:
    """A view of a complex tensor's imaginary parts."""
    return view_as_real_p(input).select(-1, 1)


class CallablePart(Tensor):
    """`x.real` or `x.imag` in OneFlow's dialect, whose programs write `x.real()`."""

    __torch_function__ = NO_OVERRIDE

    def __call__(self) -> Tensor:
        return self.as_subclass(Tensor)

    def __repr__(self) -> str:
        return repr(self())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self().__reduce_ex__(protocol)


def _part_property(part: Callable[[Tensor], Tensor]) -> None:
    @functools.wraps(compute := inspect.unwrap(part))
    def get(input: Tensor) -> Tensor:
        result = compute(input)
        is_called = dialect.current().has_oneflow_order and input.dtype.is_complex
        return result.as_subclass(CallablePart) if is_called else result

    operator(PROPERTY)(get)


_part_property(real)
_part_property(imag)


@operator(FLOW)
def complex(real: Tensor, imag: Tensor) -> Tensor:
    """Complex numbers from their parts.

    >>> flow.complex(flow.tensor([3.0]), flow.tensor([4.0])).abs()
    tensor([5.])
    """
    check_same_dtype(real=real, imag=imag)
    check_dtype("real", real, float32, float64)
    return detached_view(view_as_complex_p(stack(broadcast_tensors(real, imag), -1).contiguous()))


@operator(FLOW)
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """Complex numbers from their magnitudes and angles."""
    check_same_dtype(abs=abs, angle=angle)
    check_dtype("abs", abs, float32, float64)
    return complex(piecewise_linear(abs * angle.cos()), abs * angle.sin())


conj_p: Primitive[Tensor] = pointwise(
    "conj", lambda m, x: m.conj(x), (lambda g: conj_p(g),), linear=[(0,)], holomorphic=False
)


@operator(FLOW | METHOD)
def conj(input: Tensor) -> Tensor:
    """The complex conjugate, as a new tensor. A real tensor is its own."""
    return conj_p(input) if input._spec.dtype.is_complex else input


@operator(EVERYWHERE)
def conj_physical(input: Tensor) -> Tensor:
    """The same as `conj`."""
    return conj(input)


@operator(FLOW | METHOD, aliases=["is_neg"])
def is_conj(input: Tensor) -> bool:
    """False, since conjugates and negations are never left pending."""
    check_tensors(input=input)
    return False


@operator(FLOW | METHOD, aliases=["resolve_neg"])
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, since conjugates and negations are never left pending."""
    return input


@operator(FLOW | METHOD)
def angle(input: Tensor) -> Tensor:
    """The angle of each element in the complex plane, from -pi to pi."""
    if input.dtype.is_complex:
        return imag(input).atan2(real(input))
    x = input.to(inexact(input.dtype))
    return x.new_zeros(()).atan2(where_p(x == 0, False, x))
