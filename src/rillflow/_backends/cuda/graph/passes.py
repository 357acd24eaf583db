"""The order of a GPU's passes."""

from rillflow._backends.cuda.graph.filters import lay_out_filters
from rillflow._backends.cuda.graph.fusion import fuse
from rillflow._backends.cuda.graph.padding import pad_products
from rillflow._backends.cuda.graph.patches import simplify_patches
from rillflow._backends.cuda.graph.updates import join_updates
from rillflow._core.backend import GraphPasses
from rillflow._core.modes import settings
from rillflow._graph.passes.early_updates import update_early


def graph_passes() -> GraphPasses:
    if not settings.jit:
        return GraphPasses()
    return GraphPasses(
        [simplify_patches, lay_out_filters, pad_products], [fuse, update_early, join_updates]
    )
