"""Pointwise primitives that check their operands' values, and weights to draw by. See `faults`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._backends.cuda import faults
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.formula_math import MATH
from rillflow._backends.cuda.kernels.elementwise import number_as, results_for, specs_of
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.cuda.registry import builder, inline
from rillflow._backends.elements import REAL_DTYPES, converted, register_type
from rillflow._backends.formulas import Attrs, Formula, operand_dtype
from rillflow._codegen.language import F64, Type, Value, constant, tracing
from rillflow._codegen.target import NVIDIA
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive
from rillflow._core.dtype import Kind, computing_dtype, float64
from rillflow._core.spec import Spec
from rillflow._ops.loss.binary import binary_cross_entropy_p
from rillflow._ops.loss.common import class_indices_p
from rillflow._ops.loss.ctc import durations_p
from rillflow._ops.loss.regression import variances_p
from rillflow._ops.pointwise.arithmetic import floor_divide_p, trunc_divide_p
from rillflow._ops.pointwise.requirements import required_p
from rillflow._ops.random.multinomial import cumulative_shares_p, relative_weights_p
from rillflow._ops.random.sampling import parameter_p
from rillflow._ops.reduce.cumulative import cumsum_p
from rillflow._ops.reduce.reduction import extreme_p


def _holding(x: Value, holds: Value, *fault: Value) -> Value:
    faults.require(fault, holds, x)
    return x


@builder(required_p)
def _required(
    commands: CommandList, out: Spec, x: Buffer, holds: Buffer, *, message: str
) -> Buffer:
    result = commands.empty(out.shape, out.dtype, x.order)
    fault = faults.check(commands, RuntimeError, message, "a check")
    map_elements(commands, _holding, [result], x, holds, *fault)
    return result


def _within(x: Value, *fault: Value, most: float) -> Value:
    real = x if x.type.is_float else x.to(F64)
    faults.require(fault, (real >= 0) & (real <= most), x)
    return x


@builder(parameter_p)
def _parameter(
    commands: CommandList, out: Spec, x: Buffer, *, most: float, requirement: str
) -> Buffer:
    result = commands.empty(out.shape, out.dtype, x.order)
    fault = faults.check(commands, RuntimeError, f"{requirement}, got {{}}", "a random draw")
    map_elements(commands, _within, [result], x, *fault, most=most)
    return result


class _CheckingMath:
    """A formula's `m`, which passes each check to `require(valid, x, error, message)`."""

    def __init__(self, element: Type, require: Callable[..., Any]) -> None:
        self._math, self._require = MATH[element], require

    def __getattr__(self, name: str) -> Any:
        return getattr(self._math, name)

    def checked(
        self, x: Value, valid: Value, requirement: str, error: type[Exception] = RuntimeError
    ) -> Value:
        self._require(valid, x, error, f"{requirement}, got {{}}")
        return x


def _evaluate(*values: Value, formula: Formula, attrs: Attrs, element: Type, count: int) -> Value:
    """The `count` operands are followed by two words for each check."""
    words = iter(values[count:])

    def require(valid: Value, x: Value, *description: Any) -> None:
        faults.require([next(words), next(words)], valid, x)

    operands = [converted(x, element) for x in values[:count]]
    return formula(_CheckingMath(element, require), *operands, **dict(attrs))


def _build_checked(
    primitive: Primitive[Any], formula: Formula, commands: CommandList, out: Spec, *operands: Any,
    into: Sequence[Buffer] = (), **attrs: Any,
) -> Buffer:  # fmt: skip
    dtype = operand_dtype(primitive, specs_of(operands))
    if dtype is None or dtype not in REAL_DTYPES or dtype._kind is Kind.BOOL:
        raise Unsupported
    element, checks = register_type(dtype._numpy), list[Any]()
    with tracing(NVIDIA):  # A trial lists the checks.
        listing = _CheckingMath(element, lambda valid, x, *check: checks.append(check))
        try:
            formula(listing, *[constant(0, element)] * len(operands), **attrs)
        except AttributeError:  # This dtype lacks one of its functions.
            raise Unsupported from None
    words = [x for kind, text in checks for x in faults.check(commands, kind, text, primitive.name)]
    given = [x if type(x) is Buffer else number_as(x, computing_dtype(dtype)) for x in operands]
    results = into or results_for(commands, [out], operands)
    map_elements(
        commands, _evaluate, results, *given, *words,
        formula=formula, attrs=tuple(attrs.items()), element=element, count=len(operands),
    )  # fmt: skip
    return results[0]


def _divided(formula: Formula, m: Any, a: Value, b: Value) -> Value:
    return formula(m, a, m.checked(b, b != 0, "integers cannot be divided by zero"))


def _build_division(
    primitive: Primitive[Any], formula: Formula, commands: CommandList, out: Spec, a: Any, b: Any,
    **into: Any,
) -> Buffer:  # fmt: skip
    if out.dtype._kind is not Kind.INTEGER or type(b) is not Buffer:
        raise Unsupported
    return _build_checked(primitive, formula, commands, out, a, b, **into)


_primitive: Any
for _primitive in (binary_cross_entropy_p, class_indices_p, durations_p, variances_p):
    builder(_primitive)(functools.partial(_build_checked, _primitive, _primitive.formula))
for _primitive in (floor_divide_p, trunc_divide_p, PRIMITIVES["remainder"], PRIMITIVES["fmod"]):
    _formula = functools.partial(_divided, _primitive.formula)
    builder(_primitive)(functools.partial(_build_division, _primitive, _formula))


def _relative(weight: Value, top: Value, *words: Value) -> Value:
    faults.require(words[:2], (weight >= 0) & (weight < math.inf), weight)
    faults.require(words[2:], top != 0, top)
    return weight.to(F64) / top.to(F64)


@builder(relative_weights_p)
def _relative_weights(commands: CommandList, out: Spec, x: Buffer) -> Buffer:
    top = inline(commands, extreme_p, x, dims=(x.ndim - 1,), keepdim=True, largest=True)
    words = [
        word
        for text in (
            "weights must be finite and not negative",
            "a row's largest weight must be positive",
        )
        for word in faults.check(commands, RuntimeError, f"{text}, got {{}}", "multinomial")
    ]
    map_elements(commands, _relative, [result := commands.empty(x.shape, float64)], x, top, *words)
    return result


@builder(cumulative_shares_p)
def _cumulative_shares(commands: CommandList, out: Spec, x: Buffer, **attrs: Any) -> Buffer:
    last = x.ndim - 1
    totals = inline(commands, cumsum_p, _relative_weights(commands, out, x), dim=last)
    result, whole = commands.empty(x.shape, float64), totals.narrow(last, x.shape[last] - 1, 1)
    map_elements(commands, Value.__truediv__, [result], totals, whole)
    return result
