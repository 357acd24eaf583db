"""Graphs on a GPU: pointwise chains are fused, and the interpreter runs the program."""

from typing import Any

from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import pointwise
from rillflow._backends.cuda.registry import builder
from rillflow._backends.fusion import Expression, fuse_pointwise, fused_p
from rillflow._core.backend import GraphPasses

FUSING = GraphPasses(after_hoisting=[fuse_pointwise])


@builder(fused_p)
def _fused(
    commands: CommandList,
    out: Any,
    *operands: Any,
    expression: Expression,
    into: Any = (),
    **attrs: Any,
) -> Any:
    return pointwise(commands, out, operands, into, expression)
