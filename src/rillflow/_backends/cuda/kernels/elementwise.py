"""Pointwise kernels, generated from the same formulas as on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._backends.formulas import Attrs, Formula, has_vector_kernel
from rillflow._backends.loop_order import physical_order
from rillflow._codegen import vector_math
from rillflow._codegen.language import F32, F64, Value
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive
from rillflow._core.promotion import number_spec
from rillflow._core.spec import Spec, make_spec, stride_order


def _evaluate(*values: Value, formula: Formula, attrs: Attrs) -> Any:
    narrowed = [x.to(F32) if x.type.element == F64.element else x for x in values]
    return formula(vector_math, *narrowed, **dict(attrs))


def pointwise(
    commands: CommandList,
    out: Spec | Sequence[Spec],
    operands: Sequence[Buffer | Number],
    into: Sequence[Buffer],
    formula: Formula,
    attrs: Attrs = (),
) -> Any:
    """A formula on float32 and boolean tensors. New results lie as the operands do."""
    specs = [out] if isinstance(out, Spec) else out
    shape = specs[0].shape
    layouts = [x.expand(shape).strides for x in operands if isinstance(x, Buffer)]
    order = physical_order(shape, layouts, stride_order(specs[0].strides))
    results = into or [commands.empty(shape, spec.dtype, order) for spec in specs]
    given = [x if isinstance(x, Buffer) else x.map(float) for x in operands]
    map_elements(commands, _evaluate, results, *given, formula=formula, attrs=attrs)
    return results[0] if isinstance(out, Spec) else results


def _build(
    primitive: Primitive[Any],
    commands: CommandList,
    out: Any,
    *operands: Any,
    into: Sequence[Buffer] = (),
    **attrs: Any,
) -> Any:
    specs = [
        make_spec(x.shape, x.dtype) if isinstance(x, Buffer) else number_spec(x.type)
        for x in operands
    ]
    if primitive.formula is None or not has_vector_kernel(primitive, specs, attrs):
        raise Unsupported
    return pointwise(commands, out, operands, into, primitive.formula, tuple(attrs.items()))


for _primitive in PRIMITIVES.values():
    if _primitive.formula is not None:
        builder(_primitive)(functools.partial(_build, _primitive))
