"""Constructors for operators that work element by element.

A formula is `lambda m, *operands, **attrs`, where `m` offers NumPy's and SciPy's function names.
The same formula runs on arrays, and is traced into vector kernels. It may return a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import Any, Literal, Protocol

from rillflow._core import dialect, sbp
from rillflow._core.annotations import DType, Operand, Spec, Tensor
from rillflow._core.autograd.vjp import GradRules
from rillflow._core.checks import ANY, as_number, check_dtype, check_kind, describe
from rillflow._core.dispatch.operator import EVERYWHERE, Form, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind, bool_
from rillflow._core.promotion import common_dtype, inexact
from rillflow._core.spec import broadcast_shapes, channels_last_order, shared_order

MASK = "mask"
"""An operand of this name is boolean, and takes no part in promotion."""


class Promotion(Enum):
    """How the operands' common dtype gives the result's."""

    COMMON = auto()
    INT_TO_FLOAT = auto()
    TO_BOOL = auto()
    COMPLEX_TO_REAL = auto()


COMMON, INT_TO_FLOAT = Promotion.COMMON, Promotion.INT_TO_FLOAT
TO_BOOL, COMPLEX_TO_REAL = Promotion.TO_BOOL, Promotion.COMPLEX_TO_REAL


def result_spec(operands: Sequence[Spec], dtype: DType) -> Spec:
    """A broadcast result, with its dimensions in the order that its operands have theirs."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    first = operands[0]
    if all(x.shape == shape for x in operands):
        if all(x.is_contiguous for x in operands):
            return first.new(shape, dtype)
        if first.ndim == 4 and all(x.follows(channels_last_order(4)) for x in operands):
            return first.new(shape, dtype, channels_last_order(4))
        if first.is_dense and all(x.strides == first.strides for x in operands):
            return first.preserved(dtype)
    return first.new(shape, dtype, shared_order(shape, operands))


def pointwise(
    name: str,
    formula: Callable[..., Any],
    grad: GradRules | None = None,
    *,
    promotion: Promotion = COMMON,
    kinds: Collection[Kind] = ANY,
    linear: Sequence[Sequence[int]] = (),
    results: int = 1,
    names: Sequence[str] = (),
    storage_dtypes: bool = False,
    **record: Any,
) -> Primitive[Any]:
    """A pointwise primitive. `kinds` are the dtypes that it takes; for `linear`, see `sbp`.

    `names` are what the rules call the operands, if not what the formula does. With
    `storage_dtypes` it also takes those that are otherwise for storage only, such as uint32.
    """
    names = names or formula.__code__.co_varnames[1 : formula.__code__.co_argcount]

    def common(operands: Sequence[Spec]) -> DType:
        if None in operands:
            raise TypeError("an operand must be a tensor or a number, not None")
        dtype = common_dtype(x for x, key in zip(operands, names, strict=True) if key != MASK)
        return inexact(dtype) if promotion is INT_TO_FLOAT else dtype

    def promote(*operands: Spec, **attrs: Any) -> list[DType | None]:
        dtype = common(operands)
        # Half precision computes in float32, so a 0-d factor need not be rounded, or overflow.
        spare_scalars = dtype._is_half and promotion is not TO_BOOL
        return [
            None if key == MASK or (spare_scalars and x.ndim == 0) else dtype
            for x, key in zip(operands, names, strict=True)
        ]

    def infer(*operands: Spec, **attrs: Any) -> Spec | tuple[Spec, ...]:
        dtype = common(operands)
        if not (storage_dtypes and dtype._kind in kinds):
            check_kind("input", dtype, kinds)
        if MASK in names:
            check_dtype(MASK, operands[names.index(MASK)], bool_)
        dtype = {TO_BOOL: bool_, COMPLEX_TO_REAL: dtype.to_real()}.get(promotion, dtype)
        spec = result_spec(operands, dtype)
        return spec if results == 1 else (spec,) * results

    def signatures(*operands: Spec, **attrs: Any) -> list[sbp.Signature]:
        shape = broadcast_shapes(*(x.shape for x in operands))
        # A Python number is the same on every rank, so it cannot be a partial sum.
        sums = [group for group in linear if not any(operands[i].is_number for i in group)]
        inputs = [sbp.broadcast_labels(x.shape, shape) for x in operands]
        return sbp.signatures(inputs, *[sbp.labels(len(shape))] * results, linear=sums)

    record = {"holomorphic": True, "writes_in_place": True, **record}
    return Primitive(
        name, names, infer, signatures, grad, promote=promote, formula=formula, **record
    )


def zero_gradient(g: Tensor) -> Tensor:
    """The rule of a function that is flat wherever it is differentiable."""
    return g.new_zeros(()).expand(g.shape)


def as_real(name: str, value: Any) -> float:
    """A setting that must be a real number."""
    number = as_number(name, value)
    if isinstance(number, complex):
        raise RuntimeError(f"{name} must be a real number, got {number}")
    return number


def check_tensors(**operands: object) -> None:
    """Refuse numbers, which a primitive would take."""
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} must be a tensor, not {describe(operand)}")


def check_some_tensor(input: object, other: object) -> None:
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        raise TypeError(f"an operand must be a tensor, got {describe(input)} and {describe(other)}")


class Unary(Protocol):
    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: ...


def unary(
    name: str,
    doc: str,
    formula: Callable[..., Any],
    grad: Callable[..., Any] | None = None,
    *,
    forms: Form = EVERYWHERE,
    aliases: Sequence[str] = (),
    **options: Any,
) -> Unary:
    """A primitive of one operand, and its public operator."""
    primitive = pointwise(name, formula, grad and (grad,), **options)

    def function(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError("input must be a tensor")
        return primitive(input, out=out)

    function.__doc__ = doc
    return operator(forms, name=name, aliases=aliases)(function)


def binary(
    name: str,
    doc: str,
    formula: Callable[..., Any],
    grad: GradRules | None = None,
    *,
    forms: Form = EVERYWHERE,
    aliases: Sequence[str] = (),
    numbers: Literal["both", "either", "other", False] = "either",
    **options: Any,
) -> Binary:
    """A primitive of two operands, and its public operator.

    `numbers` says which operands may be numbers. Under OneFlow's dialect, "other" means "either".
    """
    primitive = pointwise(name, formula, grad, **options)

    def of_operands(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        if not isinstance(input, Tensor) and numbers != "both":
            if numbers == "other" and not dialect.current().takes_number_first:
                check_tensors(input=input)
            check_some_tensor(input, other)
        return primitive(input, other, out=out)

    def of_tensors(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
        check_tensors(input=input, other=other)
        return primitive(input, other, out=out)

    function: Any = of_operands if numbers else of_tensors
    function.__doc__ = doc
    return operator(forms, name=name, aliases=aliases)(function)
