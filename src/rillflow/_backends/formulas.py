"""Which pointwise formulas the kernel language can compile, for any device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._codegen import vector_math
from rillflow._codegen.language import BOOL, F32, constant, tracing
from rillflow._codegen.target import Target
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import DType, float32
from rillflow._core.promotion import common_dtype, number_spec
from rillflow._ops.pointwise.definition import MASK

Formula = Callable[..., Any]
Attrs = tuple[tuple[str, Any], ...]


@functools.cache
def instruction_count(formula: Formula, attrs: Attrs, names: tuple[str, ...]) -> int | None:
    """How many a formula takes, or None if it uses something that the vector math lacks."""
    with tracing(Target("", "", "")) as function:
        operands = [constant(0, (BOOL if name == MASK else F32) * 4) for name in names]
        try:
            formula(vector_math, *operands, **dict(attrs))
        except (AttributeError, TypeError):
            return None
        return len(function.lines)


def operand_dtype(primitive: Primitive[Any], operands: Sequence[Any]) -> DType | None:
    """That of the operands but for a mask, or None if the mask is a number."""
    named = list(zip(operands, primitive.operand_names, strict=True))
    if any(x.is_number for x, name in named if name == MASK):
        return None
    return common_dtype(x for x, name in named if name != MASK)


def takes_symbolic_numbers(primitive: Primitive[Any], operands: Sequence[Any]) -> bool:
    """Whether a call computes in the same dtype if its numbers are floats, as in a graph."""
    if primitive.formula is None or not any(x and x.is_number for x in operands):
        return True
    floats = [number_spec(float) if x and x.is_number else x for x in operands]
    return operand_dtype(primitive, floats) is operand_dtype(primitive, operands)


def has_vector_kernel(primitive: Primitive[Any], operands: Sequence[Any], attrs: Any) -> bool:
    """Whether a primitive's formula compiles on plain `vector_math`, for these operands' specs."""
    names = tuple(primitive.operand_names)
    return (
        primitive.formula is not None
        and operand_dtype(primitive, operands) is float32
        and instruction_count(primitive.formula, tuple(attrs.items()), names) is not None
    )
