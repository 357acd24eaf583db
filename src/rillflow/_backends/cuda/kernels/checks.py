"""Primitives that only check their operand's values. See `faults`."""

from __future__ import annotations

from rillflow._backends.cuda import faults
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._codegen.language import F64, Value
from rillflow._core.spec import Spec
from rillflow._ops.pointwise.requirements import required_p
from rillflow._ops.random.sampling import parameter_p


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
