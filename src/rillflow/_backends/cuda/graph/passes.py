"""The order of a GPU's passes."""

from typing import Any

from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import pointwise
from rillflow._backends.cuda.registry import builder
from rillflow._backends.fusion import Expression, fuse_pointwise, fused_p
from rillflow._core.backend import GraphPasses
from rillflow._core.modes import settings
from rillflow._graph.passes.early_updates import update_early


def graph_passes() -> GraphPasses:
    return GraphPasses(after_hoisting=[fuse_pointwise, update_early] if settings.jit else [])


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
