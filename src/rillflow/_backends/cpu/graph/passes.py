"""The order of the CPU's passes."""

from rillflow._backends.cpu.graph.batch_norm import expand_batch_norm
from rillflow._backends.cpu.graph.epilogues import fuse_epilogues
from rillflow._backends.cpu.graph.half_precision import upcast_half_precision
from rillflow._backends.cpu.graph.packing import pack_weights
from rillflow._backends.cpu.graph.reduction_fusion import fuse_reductions
from rillflow._backends.fusion import fuse_pointwise
from rillflow._core.backend import GraphPasses
from rillflow._core.modes import settings
from rillflow._graph.passes.early_updates import update_early


def graph_passes() -> GraphPasses:
    if not settings.jit:
        return GraphPasses(after_hoisting=[update_early])
    return GraphPasses(
        before_hoisting=[
            upcast_half_precision,
            pack_weights,
            lambda program, weights: expand_batch_norm(program),
        ],
        after_hoisting=[fuse_pointwise, fuse_epilogues, fuse_reductions, update_early],
    )
