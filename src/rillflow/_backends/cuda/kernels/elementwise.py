"""Pointwise kernels in all real dtypes, generated from the same formulas as on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rillflow._backends.array.registry import as_element
from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.formula_math import MATH
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import REAL_DTYPES, converted, register_type
from rillflow._backends.formulas import Attrs, Formula, instruction_count, operand_dtype
from rillflow._backends.loop_order import physical_order
from rillflow._codegen.language import BOOL, F32, Type, Value
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive
from rillflow._core.dtype import DType, Kind, bool_, computing_dtype, float32, float64, int32, int64
from rillflow._core.modes import QUIET
from rillflow._core.promotion import number_spec
from rillflow._core.spec import Spec, make_spec, stride_order
from rillflow._ops.pointwise.arithmetic import floor_divide_p, trunc_divide_p
from rillflow._ops.pointwise.definition import MASK

_DIVISIONS = {floor_divide_p, trunc_divide_p, PRIMITIVES["remainder"], PRIMITIVES["fmod"]}


@dataclass(frozen=True)
class TypedFormula:
    """A formula that first converts its operands, but for a mask, and brings its own `m`.

    Its results are not yet rounded to their dtype, as `elements.as_stored` would.
    """

    formula: Formula
    names: tuple[str, ...]
    element: Type
    numbers: DType
    """What `number_as` must make of the numbers among the operands."""

    def __call__(self, m: Any, *operands: Value, **attrs: Any) -> Any:
        pairs = zip(operands, self.names, strict=True)
        values = [x if name == MASK else converted(x, self.element) for x, name in pairs]
        return self.formula(MATH[self.element], *values, **attrs)


def _typed_formula(
    primitive: Primitive[Any], operands: Sequence[Spec], out: DType, attrs: Attrs
) -> TypedFormula | None:
    if primitive.formula is None or (dtype := operand_dtype(primitive, operands)) is None:
        return None
    if not {dtype, out, *(x.dtype for x in operands)} <= REAL_DTYPES:
        return None
    if out.is_floating_point and not dtype.is_floating_point:
        return None
    element, names = register_type(dtype._numpy), tuple(primitive.operand_names)
    if element == BOOL and primitive is not PRIMITIVES["bitwise_not"]:
        element = register_type(int32._numpy)
    # A comparison rounds a number to the tensor's precision.
    numbers = dtype if out is bool_ else computing_dtype(dtype)
    typed = TypedFormula(primitive.formula, names, element, numbers)
    return None if instruction_count(typed, attrs, names) is None else typed


def typed_formula(
    primitive: Primitive[Any], operands: Sequence[Spec], out: DType, attrs: Attrs
) -> TypedFormula | None:
    """None if kernels lack one of its functions for these dtypes, or it must check its operands."""
    if primitive in _DIVISIONS and not out.is_floating_point:
        return None
    return _typed_formula(primitive, operands, out, attrs)


def _element(dtype: DType, number: Any) -> float:
    element = QUIET.copy().run(as_element, number, dtype)
    return float(element) if dtype.is_floating_point else int(element)


def number_as(x: Number, dtype: DType) -> Number:
    """A number that has its value in `dtype`, once a kernel converts it to that register type."""
    if (x.type is bool and not dtype.is_floating_point) or (x.type is int and dtype is int64):
        return x
    if dtype in (float32, float64) and not issubclass(x.type, complex):
        return x if x.type is float else x.map(float)
    return x.map(functools.partial(_element, dtype), float if dtype.is_floating_point else int)


def _evaluate(*values: Value, formula: Formula, attrs: Attrs, narrowed: tuple[int, ...]) -> Any:
    operands = [x.to(F32) if i in narrowed else x for i, x in enumerate(values)]
    return formula(MATH[F32], *operands, **dict(attrs))


def results_for(
    commands: CommandList, specs: Sequence[Spec], operands: Sequence[Any]
) -> list[Buffer]:
    """New results of one shape, which lie as the operands do."""
    shape = specs[0].shape
    layouts = [x.expand(shape).strides for x in operands if type(x) is Buffer]
    order = physical_order(shape, layouts, stride_order(specs[0].strides))
    return [commands.empty(shape, spec.dtype, order) for spec in specs]


def pointwise(
    commands: CommandList,
    out: Spec | Sequence[Spec],
    operands: Sequence[Buffer | Number],
    into: Sequence[Buffer],
    formula: Formula,
    attrs: Attrs = (),
    *,
    float32_numbers: bool = True,
) -> Any:
    """`formula(m, *values, **attrs)` with float32's `m`, on tensors of any real dtypes.

    A tensor's values have its register type, and each result is converted to its dtype. Numbers are
    F32, or else I64 and F64, as a `TypedFormula` takes them.
    """
    results = into or results_for(commands, [out] if isinstance(out, Spec) else out, operands)
    numbers = tuple(i for i, x in enumerate(operands) if type(x) is Number and float32_numbers)
    given = [number_as(x, float32) if i in numbers else x for i, x in enumerate(operands)]  # type: ignore[arg-type]
    map_elements(
        commands, _evaluate, results, *given, formula=formula, attrs=attrs, narrowed=numbers
    )
    return results[0] if isinstance(out, Spec) else results


def specs_of(operands: Sequence[Buffer | Number]) -> list[Spec]:
    return [
        make_spec(x.shape, x.dtype) if isinstance(x, Buffer) else number_spec(x.type)
        for x in operands
    ]


def _not_zero(divisor: int) -> int:
    if not divisor:
        raise RuntimeError("integers cannot be divided by zero")
    return divisor


def _build(
    primitive: Primitive[Any],
    commands: CommandList,
    out: Any,
    *operands: Any,
    into: Sequence[Buffer] = (),
    **attrs: Any,
) -> Any:
    dtype, options = (out if isinstance(out, Spec) else out[0]).dtype, tuple(attrs.items())
    if (typed := _typed_formula(primitive, specs_of(operands), dtype, options)) is None:
        raise Unsupported
    given = [number_as(x, typed.numbers) if type(x) is Number else x for x in operands]
    if primitive in _DIVISIONS and dtype._kind is Kind.INTEGER:
        if type(given[1]) is not Number:
            raise Unsupported
        given[1] = given[1].map(_not_zero, int)
    return pointwise(commands, out, given, into, typed, options, float32_numbers=False)


for _primitive in PRIMITIVES.values():
    if _primitive.formula is not None:
        builder(_primitive)(functools.partial(_build, _primitive))
