"""Pointwise primitives, which lower by running their own formulas on TOSA's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._backends.array.registry import as_element
from rillflow._core.dispatch.call import spec_of
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive
from rillflow._core.dtype import bool_, computing_dtype
from rillflow._core.modes import quietly
from rillflow._core.promotion import common_dtype
from rillflow._core.spec import Spec
from rillflow._ops.pointwise.definition import MASK
from rillflow.export._tosa import functions
from rillflow.export._tosa.arithmetic import Term, cast, working_dtype
from rillflow.export._tosa.ir import Value, constant
from rillflow.export._tosa.lowerings.table import Lowering, lowering
from rillflow.export._tosa.movement import expand


def of_formula(
    primitive: Primitive[Any], formula: Callable[..., Any], specs: list[Any]
) -> Lowering:
    """For operands that were these specs and numbers. They are promoted as in eager mode."""
    is_mask = [name == MASK for name in primitive.operand_names]
    common = common_dtype(
        x for x, mask in zip(map(spec_of, specs), is_mask, strict=True) if x and not mask
    )

    def lower(out: Spec, *operands: Any, **attrs: Any) -> list[Value]:
        # A comparison rounds a number to the tensor's precision.
        dtype = common if out.dtype is bool_ else computing_dtype(common)

        def term(x: Any, is_mask: bool) -> Term:
            x = x if isinstance(x, Value) else constant(quietly(as_element, x, dtype))
            return Term(x if is_mask else cast(x, working_dtype(dtype)))

        results = formula(functions, *map(term, operands, is_mask), **attrs)
        results = results if isinstance(results, tuple) else [results]
        return [expand(x.value, out.shape) for x in results]

    return Lowering(lower, widens=False)


@lowering(PRIMITIVES["rsqrt"])
def _rsqrt(out: Spec, x: Value) -> Value:
    return functions.rsqrt(Term(x)).value


@lowering(PRIMITIVES["required"], widens=False)
def _required(out: Spec, x: Value, holds: Value, *, message: str) -> Value:
    requirement = message.removesuffix(", got {}").format("such a value")
    return functions.checked(Term(x), Term(holds), requirement).value
